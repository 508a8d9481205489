import numpy as np
import pytest
import torch

from lorax_server.kernels.batch import KV_TILE, MAX_PARTS, Lora, buckets, forward_shapes
from lorax_server.kernels.plan import part_tokens

from .world import World, llama_spec


@pytest.mark.parametrize(
    ("rows_by_rank", "wanted"),
    [
        ([(0, 40)], Lora.NONE),
        ([(0, 9), (16, 23)], Lora.FEW),
        ([(16, 1), (8, 1)], Lora.MANY),
        ([(16, 200), (8, 200)], Lora.FEW),
        ([(32, 400)], Lora.MANY),
        ([(0, 500), (64, 1)], Lora.MANY),
        ([(16, 30), (256, 700)], Lora.HEAVY),
        ([(16, 700), (256, 30)], Lora.MANY),
        ([(512, 512)], Lora.MANY),
        ([(256, 1025)], Lora.MANY),
    ],
)
def test_the_lean_variant_is_for_steps_with_no_crowded_tile(rows_by_rank, wanted):
    world = World(llama_spec(), torch.float32, "cpu")
    runs = [(slot, 0, rows, rank and world.add_adapter(rank)) for slot, (rank, rows) in enumerate(rows_by_rank)]
    assert world.chunks(runs).lora() is wanted


@pytest.mark.parametrize("most", [24, 512, 513, 1000, 1025, 1200])
def test_a_step_of_any_size_has_a_graph(most):
    world = World(llama_spec(), torch.float32, "cpu", rows=most)
    graphs = set(forward_shapes(world.limits))
    for adapter in (0, world.add_adapter(16), world.add_adapter(256)):
        steps = (world.chunks([(0, 0, rows, adapter)]) for rows in range(1, most + 1))
        assert {step.shape(world.slots, buckets(most)) for step in steps} <= graphs


def test_every_context_is_covered_by_few_enough_parts_of_whole_tiles():
    context = np.arange(1, 140_000)
    size = part_tokens(context)
    assert (size % KV_TILE == 0).all()
    assert (size * MAX_PARTS >= context).all()
