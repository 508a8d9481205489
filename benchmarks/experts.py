"""Scenarios for mixtures of experts."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from client import BenchmarkError
from large_models import GB, SMALL_CARD_BYTES, capped_server
from launch import Server, step_ms
from reference import MIXES
from result import Result
from session import Session

EIGHT = MIXES["8xr16"]
ROUTING_STEPS = 32
SPARE_POOL_BYTES = 1 * GB  # beside the adapters, for the KV of a batch of 32


def routing(run: Session) -> Iterator[Result]:
    """Uneven routing would flatter every figure. The server does not count experts, so transformers decodes."""
    experts, top_k = run.shape.experts
    if not experts:
        raise BenchmarkError("it needs a --shape with experts")
    run.stop()  # transformers needs the card
    batch, device = run.shape.count(32), "cpu" if run.shape.token_divisor > 1 else "cuda"
    prompts = [run.request(None, run.shape.tokens(512), 1).prompt for _ in range(batch)]
    order = {"folder": run.workspace.model_id, "device": device, "prompts": prompts, "steps": ROUTING_STEPS}
    command = [sys.executable, str(Path(__file__).with_name("transformers_routing.py"))]
    done = subprocess.run(command, input=json.dumps(order), capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"transformers failed:\n{done.stderr[-2000:]}")
    counts, even = json.loads(done.stdout.splitlines()[-1]), experts * (1 - (1 - top_k / experts) ** batch)
    name = f"Distinct experts that a layer reads at batch {batch}, over even routing"
    detail = f"{fmean(counts):.1f} of {experts} on average ({min(counts)} to {max(counts)}), against {even:.1f}"
    yield Result(name, fmean(counts) / even, "x", 0.9, at_least=True, detail=detail)


def eight_adapters(run: Session, server: Server, where: str) -> Result:
    flags = {"batch_sizes": run.shape.count(32), "repeats": run.repeats}
    [plain], [adapted] = (server.bench(mix, "decode", **flags) for mix in ([], EIGHT))
    detail = f"{step_ms(adapted):.2f} ms against {step_ms(plain):.2f}, {where}"
    return Result("Eight adapters at batch 32, over none", step_ms(adapted) / step_ms(plain), "x", 1.25, detail=detail)


def small_card_adapters(run: Session) -> Iterator[Result]:
    """If the pool under the cap cannot hold all eight adapters, their step is timed without the cap."""
    server, used = (run.server(), None) if run.shape.token_divisor > 1 else capped_server(run, SMALL_CARD_BYTES)
    server.client.first_token(run.request(EIGHT[0], run.shape.tokens(2048), 8))
    pool, each = server.info["pool_bytes"], server.listing(EIGHT[0])["bytes"]
    room = max(pool - SPARE_POOL_BYTES / run.shape.memory_divisor, 0) // each
    detail = f"the pool has {pool / GB:.2f} GB, an adapter takes {each / GB:.2f}, and the KV is left 1"
    yield Result("Rank-16 adapters that fit under the cap", room, "", len(EIGHT), at_least=True, detail=detail)
    if room >= len(EIGHT):
        yield eight_adapters(run, server, "under the cap")
    if used:
        yield Result("GPU memory under the cap", used(), " GB", SMALL_CARD_BYTES / GB)
    if room < len(EIGHT):
        yield eight_adapters(run, run.server(), "without the cap")
