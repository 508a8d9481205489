"""The checks that need torch. They take the whole card for a moment, so a server runs them before it loads a model."""

import time
from collections.abc import Callable

import torch

from lorax_server.doctor.findings import Finding
from lorax_server.doctor.nvml import Gpu
from lorax_server.doctor.speeds import MATMUL, MEMORY, UPLOAD, judge, peak_flops

COPY_BYTES = 256 << 20  # well over any card's cache
UPLOAD_BYTES = 32 << 20
MATRIX_SIDE = 4096
SECONDS = 0.1  # for each measure: long enough for an idle card's clocks to rise
CALLS = 8


def uuid_of(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


def describe_torch() -> Finding:
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU alone"
    return Finding("torch", "ok", f"torch {torch.__version__}, built for {build}")


def cannot_use_gpu(error: Exception) -> Finding:
    remedy = "install a CUDA build of torch"
    if torch.version.cuda:
        remedy = (
            "check that `nvidia-smi` shows a healthy GPU, that CUDA_VISIBLE_DEVICES names it and that its driver "
            f"supports CUDA {torch.version.cuda} (if not, update the driver or install torch for an older CUDA)"
        )
    return Finding("torch", "fail", f"torch cannot use the GPU ({first_line(error)})", remedy)


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:200]


def time_card(index: int, gpu: Gpu) -> list[Finding]:
    device, card = torch.device("cuda", index), torch.cuda.get_device_properties(index)
    measures = [
        (MEMORY, memory_speed, gpu.peak_memory_bytes_per_second()),
        (MATMUL, matmul_speed, peak_flops(gpu, (card.major, card.minor), card.multi_processor_count)),
        (UPLOAD, upload_speed, gpu.peak_link_bytes_per_second()),
    ]
    findings = []
    for measure, speed, peak in measures:
        try:
            findings.append(judge(measure, speed(device), peak))
        except RuntimeError as error:
            findings.append(not_timed(measure.check, error))
        # After each, or cuBLAS's workspace would settle in a large freed block and keep all of it.
        torch.cuda.empty_cache()
    return [finding.about(gpu.label) for finding in findings]


def not_timed(check: str, error: RuntimeError) -> Finding:
    cause = first_line(error)
    if any(words in cause for words in ("out of memory", "ALLOC_FAILED", "busy or unavailable")):
        remedy = "if a server is running on it, read that server's `/diagnostics`"
        return Finding(check, "unknown", "the card is too full or busy to be timed", remedy)
    return Finding(check, "fail", f"timing it failed: {cause}", "reset the GPU, or use another node")


def memory_speed(device: torch.device) -> float:
    source = torch.zeros(COPY_BYTES // 4, dtype=torch.float32, device=device)
    target = torch.empty_like(source)
    return 2 * COPY_BYTES / best_seconds(lambda: torch.neg(source, out=target), device)


def matmul_speed(device: torch.device) -> float:
    matrix = torch.full((MATRIX_SIDE, MATRIX_SIDE), 1 / 64, dtype=torch.float16, device=device)
    product = torch.empty_like(matrix)
    return 2 * MATRIX_SIDE**3 / best_seconds(lambda: torch.mm(matrix, matrix.T, out=product), device)


def upload_speed(device: torch.device) -> float:
    source = torch.zeros(UPLOAD_BYTES, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device=device)
    return UPLOAD_BYTES / best_seconds(lambda: target.copy_(source, non_blocking=True), device)


def best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """For one call, in the fastest round. The first call loads its kernel, and is left out."""

    def run(calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize(device)
        return (time.perf_counter() - began) / calls

    run(1)
    rounds = [run(CALLS)]
    while sum(rounds) * CALLS < SECONDS:
        rounds.append(run(CALLS))
    return min(rounds)
