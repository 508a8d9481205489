from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch

from lorax_server.kernels.twins import Twins

from .world import gemma_spec, gpt2_spec, llama_spec, phi3_spec, worst_row_error


def qkv_width(spec):
    return sum(projection.outputs for projection in spec.qkv)


@pytest.mark.parametrize(
    ("family", "heads", "kv_heads", "size"),
    [
        *((llama_spec, *shape) for shape in [(4, 2, 32), (3, 1, 96), (3, 3, 40), (2, 2, 4)]),
        *((gemma_spec, *shape) for shape in [(2, 1, 256), (2, 2, 40)]),
        (gpt2_spec, 2, 2, 64),
        (phi3_spec, 2, 2, 96),
    ],
)
def test_attention_matches_the_twin(target, family, heads, kv_heads, size):
    spec = family(heads=heads, kv_heads=kv_heads, head_size=size)
    world, kernels = target.world(spec)
    # (prompt, already cached, now): a first chunk, a later one, a long decode, a recomputation that crosses the end of
    # its prompt, and a prompt of one token.
    requests = [(200, 0, 131), (150, 77, 73), (300, 530, 1), (20, 15, 9), (1, 0, 1)]
    kv = world.pool.kv(world.heads[1])
    for slot, (prompt, cached, now) in enumerate(requests):
        world.admit(slot, prompt, cached + now)
        for position in range(cached):
            block, place = divmod(position, spec.block_tokens)
            kv[world.slots.pages[slot, block], :, :, place] = world.randn(2, kv_heads, size)
    runs = [(slot, cached, now, 0) for slot, (_, cached, now) in enumerate(requests)]
    batch, qkv = world.batch(runs, padding=2), world.randn(217, qkv_width(spec))
    twin_pool = replace(world.pool, pages=world.pool.pages.clone())

    got = kernels.attend(qkv.clone(), world.heads[1], world.pool, batch)
    wanted, twin_kv = Twins().attend(qkv, world.heads[1], twin_pool, batch), twin_pool.kv(world.heads[1])

    assert worst_row_error(got[:215], wanted[:215]) < target.tolerance
    torch.testing.assert_close(kv, twin_kv, equal_nan=True, atol=target.tolerance, rtol=target.tolerance)
    assert world.pool.kv(world.heads[0]).isnan().all()


@pytest.mark.parametrize("family", [llama_spec, partial(gemma_spec, window=1000)], ids=["whole", "window"])
def test_chunking_and_company_do_not_change_a_rows_bits(gpu, family):
    spec = family(hidden=256, heads=32, kv_heads=8, head_size=128, layers=1)
    world, kernels = gpu.world(spec, pages=2000, rows=10240, blocks=640)
    prompt, total = 9000, 9040
    qkv, (heads,), pool = world.randn(total, qkv_width(spec)), world.heads, world.pool
    for slot in range(3):
        world.admit(slot, prompt, total)
    batch = world.batch([(0, 0, total, 0)])
    whole = kernels.attend(qkv.clone(), heads, pool, batch)
    wanted = Twins().attend(qkv, heads, replace(pool, pages=pool.pages.clone()), batch)
    assert worst_row_error(whole, wanted) < gpu.tolerance

    cuts = [0, 1, 17, 64, 193, 1000, 5003, 8999, 9001, 9002, 9030, total]
    for start, end in pairwise(cuts):
        batch = world.batch([(2, 0, 5, 0), (1, start, end - start, 0)], padding=3)
        rows = torch.cat([qkv[:5], qkv[start:end], qkv[:3]])
        assert torch.equal(kernels.attend(rows, heads, pool, batch)[5:-3], whole[start:end]), (start, end)
