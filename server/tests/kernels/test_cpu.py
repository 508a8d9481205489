import pytest
import torch
import torch.nn.functional as F

from lorax_server.kernels.reference.cpu import ONEDNN_ELEMENTS, CpuKernels

from .specs import llama_spec
from .test_linear import AWKWARD, exact, mixed_runs
from .world import World, worst_row_error

# Its pages hold 8 tiles, so strips of 3 and 5 cross them.
WHOLE_TILES = llama_spec(hidden=192, mlp=320, heads=2, kv_heads=1, head_size=64, bias=True)


def decoding(spec):
    world = World(spec, torch.float32, "cpu")
    world.slots.prompt_tokens[:] = 0
    return world, mixed_runs(world, [2, 1, 3, 1, 4])


@pytest.mark.parametrize("spec", [WHOLE_TILES, AWKWARD], ids=["shortcut", "reference"])
def test_each_row_gets_its_own_factors_as_requests_come_and_go(spec):
    (world, runs), kernels = decoding(spec), CpuKernels()
    same_shape = (3, 0, 1, world.add_adapter(16))  # as runs[3], but in other pages
    for step in (runs, runs, runs[1:], [runs[2]], [runs[3]], [same_shape]):
        batch = world.batch(step)
        for linear in (linear for layer in world.weights.layers for linear in layer.linears):
            x = world.randn(batch.shape.rows, linear.inputs)
            assert worst_row_error(kernels.linear(x, linear, world.pool, batch), exact(world, x, linear, step)) < 1e-5
        assert bool(kernels.cells) == (spec is WHOLE_TILES)


def test_a_poisoned_page_or_an_overflow_harms_only_its_own_rows():
    (world, runs), kernels = decoding(WHOLE_TILES), CpuKernels()
    x, linear = world.randn(11, 192), world.weights.layers[1].mixer.inputs[0]

    def harmed():
        finite = kernels.linear(x, linear, world.pool, world.batch(runs)).isfinite().all(1)
        return (~finite).nonzero().flatten().tolist()

    assert harmed() == []
    world.pool.pages[world.residents[3].strips[0, linear.module, 2] // world.pool.layout.page_tiles] = torch.nan
    x[4] = torch.inf
    assert harmed() == [4, 6]


@pytest.mark.parametrize("rows", [1, 8, 70])
def test_a_large_gemm_is_as_precise_as_float32(rows):
    x, weight, bias = torch.randn(rows, 520), torch.randn(600, 520), torch.randn(600)
    assert weight.numel() >= ONEDNN_ELEMENTS
    wanted = F.linear(x.double(), weight.double(), bias.double())
    assert worst_row_error(CpuKernels().gemm(x, weight, bias), wanted) < 1e-6
