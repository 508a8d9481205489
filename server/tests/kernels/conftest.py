"""Where kernel tests run.

Those that take `gpu` run there in both 16-bit types. Those that take `target` also run with the tiles and GEMMs
that would be chosen for Turing or, without a GPU, under the interpreter in float16.
"""

from dataclasses import dataclass

import pytest
import torch
import triton

from lorax_server.kernels.gpu import TritonKernels
from lorax_server.kernels.launch import Chip

from .interpreter import prepare
from .world import World

INTERPRETED_CHIP = Chip(capability=80, sms=8, shared_bytes=240_000)  # the interpreter has no PDL

if triton.knobs.runtime.interpret:
    prepare()


@dataclass(frozen=True)
class Target:
    device: str
    dtype: torch.dtype
    tolerance: float  # of a row's relative error: a few roundings in `dtype`
    chip: Chip | None = None  # whose choices are made, if not the device's own

    def world(self, spec, **sizes):
        world = World(spec, self.dtype, self.device, **sizes)
        chip = self.chip or Chip.of(world.device)
        return world, TritonKernels(chip, self.dtype, world.limits.cells, world.device)


GPU = pytest.param(Target("cuda", torch.bfloat16, 1.2e-2), id="gpu", marks=pytest.mark.gpu)
FLOAT16 = pytest.param(Target("cuda", torch.float16, 2e-3), id="float16", marks=pytest.mark.gpu)
INTERPRETER = pytest.param(
    Target("cpu", torch.float16, 2e-3, INTERPRETED_CHIP), id="interpreter", marks=pytest.mark.interpreted
)
# In float32 no later rounding hides a change in the order of a sum.
EXACT = pytest.param(Target("cpu", torch.float32, 1e-5, INTERPRETED_CHIP), id="exact", marks=pytest.mark.interpreted)
TURING = pytest.param(Target("cuda", torch.float16, 2e-3, Chip(75, 72, 65_536)), id="turing", marks=pytest.mark.gpu)


@pytest.fixture(params=[GPU, FLOAT16, TURING, INTERPRETER])
def target(request):
    return request.param


@pytest.fixture(params=[GPU, FLOAT16])
def gpu(request):
    return request.param


@pytest.fixture(params=[GPU, FLOAT16, INTERPRETER])
def ampere(request):
    """For the kinds of layer that Turing does not run."""
    return request.param


@pytest.fixture(params=[GPU, FLOAT16, INTERPRETER])
def ada(request):
    """For FP8 tensor cores. The interpreter stands in for them."""
    if request.param.device == "cuda" and not Chip.of(torch.device("cuda")).fp8:
        pytest.skip("this GPU has no FP8 tensor cores")
    return request.param


@pytest.fixture(params=[EXACT])
def exact_interpreter(request):
    return request.param


@pytest.fixture(params=[INTERPRETER])
def interpreter(request):
    return request.param
