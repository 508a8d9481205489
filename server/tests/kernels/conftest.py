"""Each kernel test runs on the GPU in bfloat16 or, without one, under the interpreter in float16.

On the GPU it runs a second time in float16, with the tiles and products that would be chosen for Turing.
"""

from dataclasses import dataclass, replace

import pytest
import torch
from triton.runtime.interpreter import interpreter_builder

from lorax_server.kernels.gpu import TritonKernels
from lorax_server.kernels.launch import Chip

from .world import World

INTERPRETED_CHIP = Chip(capability=80, processors=8, shared_bytes=240_000)  # the interpreter has no overlapped launches

# The interpreter would spend a fifth of its time on overflow checks, whose results it reads only in debug mode.
interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=interpreter_builder.options.debug)


@dataclass(frozen=True)
class Target:
    device: str
    dtype: torch.dtype
    tolerance: float  # of a row's relative error: a few roundings in `dtype`
    chip: Chip | None = None  # whose choices are made, if not the device's own

    def world(self, spec, **sizes):
        world = World(spec, self.dtype, self.device, **sizes)
        chip = self.chip or Chip.of(world.device)
        return world, TritonKernels(chip, self.dtype, world.cells, world.device)


GPU = pytest.param(Target("cuda", torch.bfloat16, 1.2e-2), id="gpu", marks=pytest.mark.gpu)
INTERPRETER = pytest.param(
    Target("cpu", torch.float16, 2e-3, INTERPRETED_CHIP), id="interpreter", marks=pytest.mark.interpreted
)
TURING = pytest.param(Target("cuda", torch.float16, 2e-3, Chip(75, 72, 65_536)), id="turing", marks=pytest.mark.gpu)


@pytest.fixture(params=[GPU, TURING, INTERPRETER])
def target(request):
    return request.param


@pytest.fixture(params=[GPU])
def gpu(request):
    return request.param


@pytest.fixture(params=[INTERPRETER])
def interpreter(request):
    return request.param
