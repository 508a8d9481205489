"""Scenarios for quantised shapes and small cards. Each starts servers of its own, and all need a GPU."""

import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import psutil
import pynvml
from client import BenchmarkError
from launch import step_ms
from reference import RANK_16, RANK_256, SHAPES, Adapter, Workspace
from result import Result
from session import Session

GB = 1e9
SMALL_CARD_BYTES = 20 * GB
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
    if not run.shape.awq:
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

    if run.shape.name == "llama3-8b-awq":
        run.stop()
        dense = replace(run, workspace=Workspace(run.workspace.root.with_name("llama3-8b"), SHAPES["llama3-8b"]))
        dense.workspace.make([])
        try:
            step = decode_ms(dense, [], 1)
        finally:
            dense.stop()
        detail = f"{plain[1]:.2f} ms against {step:.2f}"
        yield Result("Decode at batch 1, over bfloat16's speed", step / plain[1], "x", 1.5, True, detail)


def small_card(run: Session) -> Iterator[Result]:
    """It reads the memory of the first GPU, so nothing else may be using that."""
    run.stop()
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    before = pynvml.nvmlDeviceGetMemoryInfo(card)
    server = run.server("--cuda-memory-fraction", str(SMALL_CARD_BYTES / before.total))
    request = replace(run.request(None, run.shape.tokens(8000), 1), logprobs=True, sampling={"echo": True})
    if len(server.client.first_token(request).token.logprobs) < len(request.prompt):
        raise BenchmarkError("the answer lacks some of the prompt's logprobs")
    used = pynvml.nvmlDeviceGetMemoryInfo(card).used - before.used
    name = f"GPU memory under a cap, after logprobs for a {len(request.prompt):,}-token prompt"
    yield Result(name, used / GB, " GB", SMALL_CARD_BYTES / GB, detail=f"pool {server.info['pool_bytes'] / GB:.1f} GB")
