from itertools import pairwise

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from lorax_server.kernels.reference import recurrent
from lorax_server.kernels.reference.kernels import ReferenceKernels
from lorax_server.layout.plan import Snapshot, ints

from .specs import qwen_spec
from .world import worst_row_error

QWEN_9B = {"key_heads": 16, "value_heads": 32, "key_size": 128, "value_size": 128}


def slow_decays(heads):
    """So that a row still depends on those of earlier tiles."""
    heads.log_rate.values.copy_(torch.linspace(-5, 0, heads.value_heads))
    heads.convolution.normal_(0, 0.5)
    return heads


def random_inputs(world, rows):
    return world.randn(rows, sum(world.weights.layers[0].mixer.inputs[0].widths))


def delta_rule(kernels, inputs, heads, pool, batch):
    return kernels.delta_rule(inputs, inputs[:, -2 * heads.value_heads :], heads, pool, batch)


def new_snapshot(world, position):
    return Snapshot(position, ints(world.take(world.slots.pages[-1].shape[1])))


@pytest.mark.parametrize("rule", [recurrent.recurrence, recurrent.chunked])
def test_the_references_match_transformers(rule):
    torch.manual_seed(0)
    q, k = torch.nn.functional.normalize(torch.randn(2, 3, 50, 16), dim=-1)
    state, v, beta, g = torch.randn(3, 16, 8), torch.randn(3, 50, 8), torch.rand(3, 50), -torch.rand(3, 50) / 9
    by_row = (it.transpose(0, 1)[None] for it in (q, k, v, g, beta))
    wanted, wanted_state = torch_recurrent_gated_delta_rule(*by_row, initial_state=state[None], output_final_state=True)
    got, got_state = rule(state, q * 16**-0.5, k, v, beta, g)
    assert worst_row_error(got, wanted[0].transpose(0, 1)) < 1e-5
    assert worst_row_error(got_state, wanted_state[0]) < 1e-5


def assert_matches_the_reference(target, spec, inputs_of=random_inputs, tolerance=None):
    world, kernels = target.world(spec, pages=1200)
    heads, vectors = slow_decays(world.heads[1]), world.add_adapter(0, vectors=True)
    for slot, prompt in enumerate([130, 70, 1, 66]):
        world.admit(slot, prompt, 1)
    snapshot, other_pool = new_snapshot(world, 64), world.copy_of_pool()
    # A snapshot in mid-chunk, a replay that crosses the end of its prompt, and a prompt shorter than the convolution.
    # Then a prompt's last two tokens, generated rows, and a start from the snapshot.
    first = world.batch([(0, 0, 128, 0), (2, 0, 1, 0), (1, 0, 73, vectors)], padding=2, snapshots={0: snapshot})
    second = world.batch([(0, 128, 2, 0), (2, 1, 2, 0), (3, 64, 3, 0), (1, 73, 1, vectors)], restores={3: snapshot})
    for batch, rows in ((first, 202), (second, 8)):
        inputs = inputs_of(world, batch.shape.rows)
        got = delta_rule(kernels, inputs, heads, world.pool, batch)
        wanted = delta_rule(ReferenceKernels(), inputs, heads, other_pool, batch)
        assert worst_row_error(got[:rows], wanted[:rows]) < (tolerance or 2 * target.tolerance)
    assert torch.equal(*(pool.pages.view(torch.int32) == -1 for pool in (world.pool, other_pool))), "wrote elsewhere"


@pytest.mark.parametrize(("key_heads", "value_heads", "key_size", "value_size"), [(1, 2, 128, 128), (2, 2, 24, 40)])
def test_the_delta_rule_matches_the_reference(ampere, key_heads, value_heads, key_size, value_size):
    assert_matches_the_reference(ampere, qwen_spec(key_heads, value_heads, key_size, value_size, layers=3))


def test_the_scan_stays_stable_where_one_token_repeats(ampere):
    """The hardest case, in which each of a tile's 64 rows may add an error of float16's last bit."""

    def repeated(world, rows):
        inputs = random_inputs(world, 1).repeat(rows, 1)
        inputs[:, -4:] = torch.tensor([9, 9, -9, -9])  # all of each update, and no decay
        return inputs

    assert_matches_the_reference(ampere, qwen_spec(layers=3), repeated, 64 * 2**-10)


def test_drafts_leave_the_state_as_it_was_and_get_the_bits_of_any_generated_row(target):
    world, kernels = target.world(qwen_spec(layers=3))
    heads, inputs, wrong = slow_decays(world.heads[1]), random_inputs(world, 9), random_inputs(world, 2)
    for each in (kernels, ReferenceKernels()):
        for slot in range(2):
            world.admit(slot, 2, 1)
        wanted = delta_rule(each, inputs, heads, world.pool, world.batch([(0, 0, 9, 0)]))
        delta_rule(each, inputs[:2], heads, world.pool, world.batch([(1, 0, 2, 0)]))
        # Two of four drafts are right, and run again before the next step's one.
        first = world.batch([(1, 2, 5, 0)], drafts=ints([4]))
        got = delta_rule(each, torch.cat([inputs[2:5], wrong]), heads, world.pool, first)[:3]
        again = delta_rule(each, inputs[3:7], heads, world.pool, world.batch([(1, 3, 4, 0)], drafts=ints([1])))
        last = delta_rule(each, inputs[6:], heads, world.pool, world.batch([(1, 6, 3, 0)]))
        got, wanted = torch.cat([got, again, last]), torch.cat([wanted[2:5], wanted[3:7], wanted[6:]])
        assert torch.equal(got, wanted) if each is kernels else worst_row_error(got, wanted) < target.tolerance


def differing_chunks(target, spec, prompt, cuts, snapshot_at, **sizes):
    """Those between `cuts` whose bits, beside other requests' rows, are not those of the whole request alone.

    Last comes the rest of the request from a snapshot.
    """
    world, kernels = target.world(spec, **sizes)
    heads, total, pool = slow_decays(world.heads[0]), cuts[-1], world.pool
    inputs, snapshot = random_inputs(world, total), new_snapshot(world, snapshot_at)
    for slot, tokens in enumerate([prompt, prompt, 2]):
        world.admit(slot, tokens, 1)
    whole = delta_rule(kernels, inputs, heads, pool, world.batch([(0, 0, total, 0)], snapshots={0: snapshot}))
    wanted = delta_rule(ReferenceKernels(), inputs, heads, world.copy_of_pool(), world.batch([(0, 0, total, 0)]))
    assert worst_row_error(whole, wanted) < 2 * target.tolerance

    differing = []
    for start, end, restores in [*((*it, {}) for it in pairwise(cuts)), (snapshot_at, total, {1: snapshot})]:
        batch = world.batch([(2, 0, 3, 0), (1, start, end - start, 0)], padding=3, restores=restores)
        rows = torch.cat([inputs[:3], inputs[start:end], inputs[:3]])
        if not torch.equal(delta_rule(kernels, rows, heads, pool, batch)[3:-3], whole[start:end]):
            differing.append((start, end))
    return differing


def test_chunking_company_and_snapshots_do_not_change_a_rows_bits(gpu):
    spec, cuts = qwen_spec(**QWEN_9B, head_size=256, kv_heads=4), [0, 64, 192, 1024, 3968, 4001, 4002, 4030]
    assert differing_chunks(gpu, spec, 4000, cuts, 1984, pages=1000, rows=4096, positions=4096) == []
