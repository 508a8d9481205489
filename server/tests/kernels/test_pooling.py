"""The kernels that make embeddings and classifiers' outputs, with the records that the host plans for them."""

import numpy as np
import pytest
import torch

from lorax_server.kernels.reference.kernels import ReferenceKernels
from lorax_server.layout.pooling import plan_pooling
from lorax_server.pb.shard_pb2 import Pooling

from .specs import llama_spec

TOKENS = 21


def pooled(world, kernels, states, poolings, adapters, cuts):
    """Each slot's outputs, when its prompt's `states` come in chunks that end at `cuts`."""
    (slots, _, width), outputs = states.shape, [[] for _ in poolings]
    world.slots.prompt_tokens[:] = TOKENS
    totals, out = (torch.full(shape, torch.nan, device=world.device) for shape in ((slots, width), (1 << 16,)))
    for start, end in zip([0, *cuts], cuts, strict=False):
        runs = [(slot, start, end - start, adapter) for slot, adapter in enumerate(adapters)]
        plan = plan_pooling(world.chunks(runs), world.slots, list(enumerate(poolings)), width)
        hidden = states[:, start:end].flatten(0, 1).contiguous()
        for records in filter(len, (plan.folds, plan.labelled)):
            ints = torch.from_numpy(records.view(np.int32).reshape(len(records), -1)).to(world.device)
            if records is plan.folds:
                kernels.fold(hidden, ints, totals, out)
            else:
                kernels.label(hidden, ints, world.pool, world.batch(runs).buffer, out)
        for slot, piece in plan.pieces:
            outputs[slot].append(out[piece].clone())
    return [torch.cat(pieces) for pieces in outputs]


@pytest.mark.parametrize("hidden", [200, 576])
def test_pooling_matches_the_maths_and_keeps_its_bits_wherever_the_prompt_is_cut(target, hidden):
    world, kernels = target.world(llama_spec(hidden=hidden, mlp=128, heads=2, kv_heads=1, head_size=32, vocab=99))
    states, last = world.randn(6, TOKENS, hidden), TOKENS - 1
    kinds = Pooling.SUM, Pooling.SUM, Pooling.WEIGHTED_SUM, Pooling.MAX, Pooling.LABELS, Pooling.LABELS
    poolings = [Pooling(kind=kind, start=start) for kind, start in zip(kinds, (0, last, 4, 2, last, 17), strict=True)]
    adapters = [0] * 4 + [world.add_adapter(8, tokens=list(range(labels))) for labels in (19, 1)]
    heads = [world.adapters[it].rows["lm_head"].values.double().to(world.device) for it in adapters[4:]]
    x, weights = states.double(), torch.arange(5, TOKENS + 1, device=world.device)[:, None]
    wanted = [x[0].sum(0), x[1, last], (x[2, 4:] * weights).sum(0), x[3, 2:].amax(0)]
    wanted += [x[4, last] @ heads[0].T, (x[5, 17:] @ heads[1].T).flatten()]

    for each in (kernels, ReferenceKernels()):
        whole, cut = (pooled(world, each, states, poolings, adapters, cuts) for cuts in ([TOKENS], [3, 4, 19, TOKENS]))
        for got, right in zip(whole, wanted, strict=True):
            torch.testing.assert_close(got.double(), right, rtol=1e-5, atol=1e-4)
        assert all(map(torch.equal, whole, cut))
