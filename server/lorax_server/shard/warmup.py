"""Compiles and tries every kernel before the pool is sized, so that nothing compiles while serving."""

import logging
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from lorax_server.kernels.gpu import TritonKernels
from lorax_server.kernels.launch import Chip, build_stubs
from lorax_server.layout.batch import Limits
from lorax_server.layout.pooling import FOLD, LABELLED, Pooled
from lorax_server.model.decoder import Decoder, State
from lorax_server.model.weights import Weights
from lorax_server.sampling.kernels import sample
from lorax_server.shard.graphs import GpuRunner

log = logging.getLogger(__name__)


def warm_up(
    weights: Weights,
    state: State,
    limits: Limits,
    progress: Callable[[str], Callable[[int, int], None]],
) -> tuple[GpuRunner, int]:
    """Returns the runner, and the bytes to set aside for its largest step."""
    device, linears = weights.device, weights.sample_linears()
    kernels = TritonKernels(Chip.of(device), weights.dtype, limits.cells, device)
    runner = GpuRunner(Decoder(weights, kernels), partial(sample, kernels.launch), state, limits)
    samples = weights.samples()
    torch.cuda.synchronize()

    def try_shapes() -> None:
        for shape in runner.shapes:
            # A layer's first norm has another form where a layer comes before it, so the smallest steps run two rounds.
            runner.launch(shape, samples * 2 if shape.rows == runner.row_buckets[0] else samples)
        runner.pool(Pooled(np.zeros(1, FOLD), np.zeros(1, LABELLED), [], 1))

    def admit() -> None:
        if refused := kernels.admit_cublas(linears, runner.row_buckets):
            log.info(
                "cuBLASLt sums in another order for %d of the large GEMMs, which take the Triton kernel: %s",
                len(refused),
                ", ".join(f"{it.rows}x{it.weight[1]}x{it.weight[0]}" for it in refused[:8]),
            )

    def everything() -> None:
        admit()
        try_shapes()

    with torch.cuda.stream(runner.stream):
        report = progress("compiling kernels")
        build_stubs(kernels.launch.compile(everything, report))
        admit()
        torch.cuda.empty_cache()
        held = torch.cuda.memory_reserved()
        try_shapes()
        runner.launch(runner.shapes[0], samples * 2)
    torch.cuda.synchronize()
    workspace = torch.cuda.memory_reserved() - held
    torch.cuda.empty_cache()
    return runner, workspace + workspace // 4
