"""Scenarios for large shapes and small cards. Each starts servers of its own, and means something only on a GPU."""

import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import psutil
import pynvml
from client import BenchmarkError, Streams
from launch import Server, step_ms
from reference import RANK_16, RANK_256, Adapter
from result import Result
from session import Session

GB = 1e9
SMALL_CARD_BYTES, LARGE_CARD_BYTES = 20 * GB, 80 * GB
LONG_PREFILL_SECONDS = 600
LEAST_SPEED_UP = {"llama3-8b-awq": 1.5, "llama3-8b-nf4": 1.3}  # over bfloat16; any other must at least match it
COPY_SPEED = """
import torch
from triton.testing import do_bench
source, target = torch.empty(2, 1 << 30, dtype=torch.uint8, device="cuda")
print(2 * source.nbytes / do_bench(lambda: target.copy_(source)) * 1e3)
"""


def decode_ms(run: Session, adapters: Sequence[Adapter], batch: int, *flags: str) -> float:
    [row] = run.server(*flags).bench(adapters, "decode", batch_sizes=batch, repeats=run.repeats)
    return step_ms(row)


@contextmanager
def peak_host_bytes() -> Iterator[list[int]]:
    """Of all the processes that this one has started, mapped files included."""
    peak, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            with suppress(psutil.Error):
                peak[0] = max(peak[0], sum(it.memory_info().rss for it in psutil.Process().children(recursive=True)))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()


def quantised(run: Session) -> Iterator[Result]:
    """The host cache is off, so that the peak is that of loading."""
    if not run.shape.quantised:
        raise BenchmarkError("it needs a quantised --shape")
    run.stop()
    flags = ("--host-cache-size", "0")
    copy_speed = float(subprocess.run([sys.executable, "-c", COPY_SPEED], capture_output=True, check=True).stdout)
    with peak_host_bytes() as peak:
        step_bytes = run.server(*flags).info["weight_bytes"]
    weights = step_bytes + 2 * run.shape.vocab * run.shape.hidden
    yield Result("Host memory at its peak while starting", peak[0] / GB, " GB", weights / GB)
    if run.shape.name == "llama3-8b-awq":
        yield Result("Weights in memory", weights / GB, " GB", 6.5)

    plain = {batch: decode_ms(run, [], batch, *flags) for batch in (1, 16)}
    speed = step_bytes / plain[1] * 1e3
    detail = f"{plain[1]:.2f} ms, so {speed / GB:,.0f} GB/s against {copy_speed / GB:,.0f}"
    yield Result("Weights read in decode, over the copy bandwidth", speed / copy_speed, "x", 0.5, True, detail)
    for batch, without in plain.items():
        low, high = (decode_ms(run, [adapter], batch, *flags) for adapter in (RANK_16[0], RANK_256))
        detail = f"{low:.2f} ms against {high:.2f}, and {without:.2f} with none"
        yield Result(f"Rank 16 at batch {batch}, over rank 256", low / high, "x", 1, detail=detail)
        if run.shape.name == "llama3-70b-awq":
            yield Result(f"Rank 16 at batch {batch}, over none", low / without, "x", 1.08)
            yield Result(f"Rank 256 at batch {batch}, over none", high / without, "x", 1.35)

    if run.shape.plain:
        yield over_bfloat16(run, plain[1])


def over_bfloat16(run: Session, quantised_ms: float) -> Result:
    run.stop()
    dense = replace(run, workspace=run.workspace.plain)
    dense.workspace.make([])
    try:
        step = decode_ms(dense, [], 1)
    finally:
        dense.stop()
    least, detail = LEAST_SPEED_UP.get(run.shape.name, 1), f"{quantised_ms:.2f} ms against {step:.2f}"
    return Result("Decode at batch 1, over bfloat16's speed", step / quantised_ms, "x", least, True, detail)


def speed_up(run: Session) -> Iterator[Result]:
    if not run.shape.plain:
        raise BenchmarkError("it needs a quantised --shape of llama3-8b")
    yield over_bfloat16(run, decode_ms(run, [], 1))


def capped_server(run: Session, cap: float) -> tuple[Server, Callable[[], float]]:
    """Also gives what reads its GPU memory, in GB. That is the first GPU's, so nothing else may be using it."""
    run.stop()
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    before = pynvml.nvmlDeviceGetMemoryInfo(card)
    server = run.server("--cuda-memory-fraction", str(min(cap / before.total, 1)))
    return server, lambda: (pynvml.nvmlDeviceGetMemoryInfo(card).used - before.used) / GB


def long_requests(run: Session) -> Iterator[Result]:
    """The first must still be decoding when the last has been prefilled."""
    count, tokens, rehearsal = 8, run.shape.tokens(32_000), run.shape.token_divisor > 1
    server, used = (run.server(), None) if rehearsal else capped_server(run, LARGE_CARD_BYTES)
    new_tokens = server.info["max_total_tokens"] - tokens
    client = replace(server.client, timeout=LONG_PREFILL_SECONDS)
    before, began = server.metrics(), time.perf_counter()
    with Streams(client, [run.request(None, tokens, new_tokens) for _ in range(count)]).running():
        after, seconds = server.metrics(), time.perf_counter() - began
    if after["lorax_preemptions_total"] > before["lorax_preemptions_total"]:
        raise BenchmarkError("a request was preempted, so the pool did not hold them all")
    held = after['lorax_pool_pages{holds="kv"}'] * server.info["page_bytes"]
    detail = f"{held / GB:.1f} GB of a pool of {server.info['pool_bytes'] / GB:.1f}; prefilled in {seconds:.0f} s"
    name = f"Requests of {tokens:,} tokens that decode at once"
    yield Result(name, after["lorax_batch_current_size"], "", count, at_least=True, detail=detail)
    if used:
        yield Result("GPU memory meanwhile", used(), " GB", LARGE_CARD_BYTES / GB)


def small_card(run: Session) -> Iterator[Result]:
    server, used = capped_server(run, SMALL_CARD_BYTES)
    request = replace(run.request(None, run.shape.tokens(8000), 1), logprobs=True, sampling={"echo": True})
    if len(server.client.first_token(request).token.logprobs) < len(request.prompt):
        raise BenchmarkError("the answer lacks some of the prompt's logprobs")
    name = f"GPU memory under a cap, after logprobs for a {len(request.prompt):,}-token prompt"
    yield Result(name, used(), " GB", SMALL_CARD_BYTES / GB, detail=f"pool {server.info['pool_bytes'] / GB:.1f} GB")
