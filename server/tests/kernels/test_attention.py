from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch

from lorax_server.kernels.reference.kernels import ReferenceKernels

from .specs import (
    gemma4_spec,
    gemma_spec,
    gpt2_spec,
    gpt_oss_spec,
    llama_spec,
    muse_spec,
    olmo_spec,
    phi3_spec,
    qwen_spec,
)
from .world import worst_row_error


def attend(kernels, qkv, heads, pool, batch):
    mean_squares = kernels.mean_squares(qkv, heads) if heads.norms_span_heads else None
    return kernels.attend(qkv.clone(), heads, pool, batch, mean_squares)


def random_qkv(world, rows, layer):
    return world.randn(rows, sum(world.weights.layers[layer].mixer.inputs[0].widths))


def assert_matches_the_reference(target, spec, layer=1):
    world, kernels = target.world(spec)
    heads, block_tokens = world.heads[layer], spec.pages.block_tokens
    if spec.pages.fp8_kv:  # so narrow a range that some values saturate
        heads.kv_scales.copy_(torch.tensor([0.3, 2**-7]))
    # (prompt, already cached, now): a first chunk, a later one, a long decode, a replay that crosses the end of its
    # prompt, and a prompt of one token.
    requests = [(200, 0, 131), (150, 77, 73), (300, 530, 1), (20, 15, 9), (1, 0, 1)]
    kv, place = world.pool.kv(heads.place, heads.kv, heads.size), heads.place
    for slot, (prompt, cached, now) in enumerate(requests):
        world.admit(slot, prompt, cached + now)
        # Whatever lies behind the window stays NaN, as a page that was freed may be.
        oldest = max(cached - heads.window + 1, 0) if heads.window else 0
        positions = torch.arange(oldest, cached + now * (heads.columns.keys is None))
        pages = world.slots.pages[place.group][slot, (positions // block_tokens * place.lanes + place.lane).numpy()]
        kv[pages, :, :, positions % block_tokens] = world.randn(len(positions), 2, heads.kv, heads.size).to(kv.dtype)
    runs = [(slot, cached, now, 0) for slot, (_, cached, now) in enumerate(requests)]
    batch, qkv, other_pool = world.batch(runs, padding=2), random_qkv(world, 217, layer), world.copy_of_pool()

    got, wanted = (
        attend(kernels, qkv, heads, world.pool, batch),
        attend(ReferenceKernels(), qkv, heads, other_pool, batch),
    )

    assert worst_row_error(got[:215], wanted[:215]) < target.tolerance
    if spec.pages.fp8_kv:
        ours, theirs = (it.pages.view(torch.uint8) for it in (world.pool, other_pool))
        assert (ours != theirs).sum() <= 2  # RoPE's last bit may decide a tie
        return
    tolerances = {"atol": target.tolerance, "rtol": target.tolerance}
    torch.testing.assert_close(world.pool.pages, other_pool.pages, equal_nan=True, **tolerances)


@pytest.mark.parametrize(
    ("family", "heads", "kv_heads", "size"),
    [
        *((llama_spec, *shape) for shape in [(4, 2, 32), (3, 1, 96), (3, 3, 40), (2, 2, 4)]),
        *((gemma_spec, *shape) for shape in [(2, 1, 256), (2, 2, 40)]),
        (gpt2_spec, 2, 2, 64),
        (phi3_spec, 2, 2, 96),
        (olmo_spec, 2, 1, 40),
        (muse_spec, 2, 1, 32),
        (qwen_spec, 2, 1, 64),
    ],
)
def test_attention_matches_the_reference(target, family, heads, kv_heads, size):
    assert_matches_the_reference(target, family(heads=heads, kv_heads=kv_heads, head_size=size))


@pytest.mark.parametrize(("layer", "size"), [(0, 512), (1, 32)], ids=["keys-as-values", "shared-kv"])
def test_gemma_4s_attention_matches_the_reference(ampere, layer, size):
    assert_matches_the_reference(ampere, gemma4_spec(heads=2, kv_heads=1, head_size=size), layer)


@pytest.mark.parametrize("layer", [0, 1], ids=["whole", "window"])
def test_sinks_take_their_share_of_the_softmax(ampere, layer):
    assert_matches_the_reference(ampere, gpt_oss_spec(heads=4, kv_heads=2, head_size=32), layer)


@pytest.mark.parametrize(
    ("family", "size", "layer"),
    [(llama_spec, 128, 1), (gpt_oss_spec, 64, 0), (gpt_oss_spec, 64, 1), (gemma_spec, 128, 0)],
)
def test_more_of_the_sizes_that_hopper_specialises_match_the_reference(gpu, family, size, layer):
    assert_matches_the_reference(gpu, family(heads=4, kv_heads=2, head_size=size), layer)


@pytest.mark.parametrize("family", [llama_spec, gemma_spec])
def test_attention_over_fp8_kv_matches_the_reference(target, family):
    spec = family(heads=2, kv_heads=1, head_size=40)
    fp8 = replace(spec, kv_per_element=2)
    assert (fp8.pages.page_elements, fp8.pages.block_tokens) == (spec.pages.page_elements, 2 * spec.pages.block_tokens)
    assert_matches_the_reference(target, fp8)


def test_a_block_may_take_several_pages(target):
    spec = gemma_spec(heads=1, kv_heads=1)
    spec = replace(spec, layers=spec.layers + spec.layers[1:] * 2)
    assert [group.lanes for group in spec.pages.kv_groups] == [1, 3]
    assert_matches_the_reference(target, spec, layer=3)


def differing_chunks(target, spec, prompt, cuts, **sizes):
    """Those between `cuts` whose bits, beside another request's rows, are not those of the whole request alone."""
    world, kernels = target.world(spec, **sizes)
    total, layer = cuts[-1], len(spec.layers) - 1
    qkv, heads, pool = random_qkv(world, total, layer), world.heads[layer], world.pool
    world.admit(0, prompt, total)
    world.admit(1, prompt, total)
    world.admit(2, 2, 5)
    batch = world.batch([(0, 0, total, 0)])
    whole, wanted = (
        attend(kernels, qkv, heads, pool, batch),
        attend(ReferenceKernels(), qkv, heads, world.copy_of_pool(), batch),
    )
    assert worst_row_error(whole, wanted) < target.tolerance

    differing = []
    for start, end in pairwise(cuts):
        batch = world.batch([(2, 0, 5, 0), (1, start, end - start, 0)], padding=3)
        rows = torch.cat([qkv[:5], qkv[start:end], qkv[:3]])
        if not torch.equal(attend(kernels, rows, heads, pool, batch)[5:-3], whole[start:end]):
            differing.append((start, end))
    return differing


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        (llama_spec, {"heads": 32, "kv_heads": 8, "head_size": 128, "layers": 1}),
        (partial(gemma_spec, window=1000), {"heads": 32, "kv_heads": 8, "head_size": 128, "layers": 1}),
        (qwen_spec, {"heads": 16, "kv_heads": 4, "head_size": 256}),
        (lambda **sizes: replace(llama_spec(**sizes), kv_per_element=2), {"heads": 8, "head_size": 128, "layers": 1}),
    ],
    ids=["whole", "window", "gated", "fp8"],
)
def test_chunking_and_company_do_not_change_a_rows_bits(gpu, family, sizes):
    cuts = [0, 1, 17, 64, 193, 1000, 5003, 8999, 9001, 9002, 9030, 9040]
    assert differing_chunks(gpu, family(hidden=256, **sizes), 9000, cuts, pages=2000, rows=10240, positions=10240) == []
