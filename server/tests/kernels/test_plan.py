from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from lorax_server.layout.batch import KV_TILE, MAX_EXTRAS_INTS, MAX_SPLITS, BatchLayout, Lora, buckets, forward_shapes
from lorax_server.layout.pages import PageLayout, StateShape
from lorax_server.layout.plan import Resident
from lorax_server.layout.writer import KeptExtras, split_tokens

from .specs import llama_spec, qwen_spec
from .world import World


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


def test_every_context_is_covered_by_few_enough_splits_of_whole_tiles():
    context = np.arange(1, 140_000)
    size = split_tokens(context)
    assert (size % KV_TILE == 0).all()
    assert (size * MAX_SPLITS >= context).all()


def test_a_step_above_the_default_size_has_graphs_that_pad_it_little():
    rows = np.array(buckets(32768))
    assert rows[-1] == 32768 and len(rows) < len(buckets(8192)) + 40
    assert (np.diff(rows)[rows[:-1] >= 2048] <= rows[:-1][rows[:-1] >= 2048] // 16).all()


def test_passes_cut_a_delta_nets_prompt_only_on_the_grid():
    world = World(qwen_spec(), torch.float32, "cpu", pages=6000, rows=512)
    world.slots.prompt_tokens[:2] = 400, 10
    adapter = world.add_adapter(lambda layer, name: 8000 * (layer == 0 and name == "b"))
    passes = list(world.chunks([(0, 64, 343, adapter), (1, 0, 150, adapter)]).passes(world.slots, world.limits))
    pieces = [piece for it in passes for piece in zip(it.slots, it.starts, it.lengths, strict=True)]
    assert all(it.cells <= world.limits.cells for it in passes) and len(passes) > 7
    assert all(start % 64 == 0 or start >= world.slots.prompt_tokens[slot] for slot, start, _ in pieces)
    assert [sum(length for slot, _, length in pieces if slot == own) for own in (0, 1)] == [343, 150]


def test_passes_keep_a_draft_whole_or_leave_it_out():
    world = World(qwen_spec(), torch.float32, "cpu", pages=6000, rows=512)
    world.slots.prompt_tokens[:] = 1
    adapter = world.add_adapter(lambda layer, name: 8000 * (layer == 0 and name == "b"))
    chunks = world.chunks([(slot, 5, length, adapter) for slot, length in enumerate([10, 50, 30, 90])])
    passes = replace(chunks, drafts=chunks.lengths - 1).passes(world.slots, world.limits)
    pieces = [piece for it in passes for piece in zip(it.slots, it.lengths, it.draws, strict=True)]
    assert pieces == [(0, 10, 10), (1, 50, 50), (2, 30, 30), (3, 1, 1)]


@pytest.mark.parametrize(
    ("full", "windowed", "window", "widest"),
    [
        pytest.param([4096] * 10, [4096] * 52, 1024, 21504, id="gemma-3-27b"),
        pytest.param([4096] * 10, [8192] * 50, 1024, 21504, id="gemma-4-31b"),
        pytest.param([2048] * 4, [1024] * 20, 512, 10752, id="gemma-4-e4b"),
        pytest.param([], [2048] * 32, 4096, 14336, id="mistral"),
    ],
)
def test_a_long_request_holds_little_more_than_its_windows_and_full_layers_need(full, windowed, window, widest):
    layers = [*((window, size) for size in windowed), *((None, size) for size in full)]
    pages = PageLayout.of(layers, None, 16 * widest)
    held = pages.request_pages(32_000, 1, torch.bfloat16) * pages.page_elements
    assert 1 <= held / (32_000 * sum(full) + window * sum(windowed)) <= 1.15

    spans = sorted((*place[::2], place.offset, size) for place, (_, size) in zip(pages.places, layers, strict=True))
    assert all(a[:2] != b[:2] or a[2] + a[3] <= b[2] for a, b in pairwise(spans)), "two layers overlap"
    assert max(offset + size for *_, offset, size in spans) * pages.block_tokens <= pages.page_elements


def test_qwens_state_takes_little_more_than_its_matrices():
    pages = PageLayout.of([(None, 2048)] * 8, StateShape(24 * 32, 128 * 128, 3 * 384), 16 * 12288)
    assert 1 < pages.state_pages(torch.bfloat16).count * pages.page_elements * 2 / (24 * 32 * 128 * 128 * 4) < 1.05


def test_an_adapters_extras_are_sent_once_and_stay_right_however_adapters_come_and_go():
    world, random = World(llama_spec(), torch.float32, "cpu"), np.random.default_rng(0)
    layout = BatchLayout(world.limits.rows, world.limits)
    kept, device = KeptExtras(layout), np.zeros(layout.size, np.int32)

    def uploaded():
        extras = random.integers(1 << 20, size=random.integers(1, MAX_EXTRAS_INTS // 3), dtype=np.int32)
        return Resident(world.residents[0].strips, 8, extras)

    def sent(residents):
        host = np.full(layout.size, -1, np.int32)
        starts, new = kept.write(host, residents)
        device[new] = host[new]
        for start, resident in zip(starts, residents, strict=True):
            assert np.array_equal(device[start : start + len(resident.extras)], resident.extras)
        return new.stop - new.start

    adapters = [uploaded() for _ in range(5)]
    for _ in range(40):
        adapters[random.integers(5)] = uploaded()
        step = [world.residents[0], *(adapters[index] for index in random.permutation(5)[:3])]
        sent(step)
        assert sent(step) == 0
