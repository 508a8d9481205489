from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from lorax_server.kernels.reference.kernels import ReferenceKernels
from lorax_server.layout.batch import Lora

from .specs import gpt_oss_spec, mixture_spec
from .world import World, with_packed_weight, worst_row_error

# No width is a multiple of 64, and the factors of an expert run over the ends of pages.
AWKWARD = {"hidden": 136, "mlp": 72, "heads": 1, "kv_heads": 1, "layers": 1}
SPECS = {
    "plain": mixture_spec(renormalise=False, **AWKWARD),
    "shared": mixture_spec(top_k=3, activation="gelu_tanh", shared=True, **AWKWARD),
    "gpt-oss": gpt_oss_spec(**AWKWARD),
}
QWEN_30B = mixture_spec(128, 8, hidden=2048, mlp=768, heads=32, kv_heads=4, head_size=128, layers=1)
ADAPTERS = [
    {"rank": 8, "expert_ranks": (4, 4, 4)},
    {"rank": 16},
    {"rank": 0, "expert_ranks": (20, 0, 35)},
    {"rank": 40, "expert_ranks": (16, 16, 8), "shared": True},
]


def mixed_runs(world, lengths):
    adapters = [0, *(world.add_adapter(**it) for it in ADAPTERS)]
    return [(adapter, 0, length, adapter) for adapter, length in zip(adapters, lengths, strict=True) if length]


def inputs(world, rows):
    """A row's x, its logits, and its shared expert's result."""
    experts = world.spec.layers[0].experts
    x, logits = 2 * world.randn(rows, world.spec.hidden), world.randn(rows, experts.count + bool(experts.mlp_gate))
    return x, logits, world.randn(*x.shape) if experts.mlp_gate else None


def run(kernels, world, given, batch, mixture=None):
    x, logits, shared = given
    return kernels.experts(x, logits, mixture or world.weights.layers[0].routed.mixture, shared, world.pool, batch)


def exact(world, given, runs, mixture):
    """A row and an expert at a time, from the factors themselves, in float64."""
    (path,), (x, logits, shared) = world.spec.experts, (None if it is None else it.double().cpu() for it in given)
    adapters = [world.adapters[adapter] for _, _, length, adapter in runs for _ in range(length)]

    def project(linear, first, x, expert, adapter):
        slices = linear.weight.double().cpu().view(mixture.experts, linear.slices, linear.width, -1)[expert] @ x
        slices += 0 if linear.bias is None else linear.bias.cpu().view(mixture.experts, *slices.shape)[expert]
        for y, pair in zip(slices, adapter.experts.get(path, ())[first:], strict=False):
            if pair:
                y += pair.scale * pair.b[expert % len(pair.b)].double() @ pair.a[expert % len(pair.a)].double() @ x
        return slices

    total = torch.zeros_like(x) if shared is None else shared * logits[:, -1:].sigmoid()
    for row, adapter in enumerate(adapters):
        shares = logits[row, : mixture.experts].softmax(0)
        chosen = sorted(range(mixture.experts), key=lambda expert: -shares[expert])[: mixture.top_k]
        for expert in chosen:
            gate, up = project(mixture.gate_up, 0, x[row], expert, adapter)
            inner = {
                "silu": F.silu(gate) * up,
                "gelu_tanh": F.gelu(gate, approximate="tanh") * up,
                "clamped_swiglu": (up.clamp(-7, 7) + 1) * gate.clamp(max=7) * (1.702 * gate.clamp(max=7)).sigmoid(),
            }[mixture.gate_up.activation]
            weight = shares[expert] / (shares[chosen].sum() if mixture.renormalise else 1)
            weight *= 1 if mixture.scales is None else mixture.scales[expert].item()
            total[row] += weight * project(mixture.down, 2, inner, expert, adapter)[0]
    return total[: len(adapters)].to(world.device)


@pytest.mark.parametrize("name", SPECS)
def test_the_reference_applies_each_rows_own_factors_to_its_experts(name):
    world = World(SPECS[name], torch.float32, "cpu")
    runs, given = mixed_runs(world, [3, 9, 1, 7, 5]), inputs(world, 25)
    wanted = exact(world, given, runs, world.weights.layers[0].routed.mixture)
    assert worst_row_error(run(ReferenceKernels(), world, given, world.batch(runs)), wanted) < 1e-5


@pytest.mark.parametrize(
    ("name", "lengths", "lora"),
    [
        ("plain", [2, 1, 1, 2, 3], Lora.MANY),
        ("plain", [3, 0, 0, 0, 0], Lora.NONE),
        ("shared", [1, 9, 1, 9, 4], Lora.FEW),
        ("gpt-oss", [20, 50, 5, 20, 30], Lora.MANY),
        ("plain", [20, 300, 5, 20, 70], Lora.MANY),
    ],
)
def test_experts_match_the_reference(ampere, name, lengths, lora):
    world, kernels = ampere.world(SPECS[name])
    batch, rows = world.batch(mixed_runs(world, lengths), padding=3, lora=lora), sum(lengths)
    given = inputs(world, rows + 3)
    given[0][rows:], given[1][rows:] = torch.nan, torch.nan
    got, wanted = (run(each, world, given, batch)[:rows] for each in (kernels, ReferenceKernels()))
    assert worst_row_error(got, wanted) < 2 * ampere.tolerance


def test_equal_logits_choose_the_lower_experts(ampere):
    world, kernels = ampere.world(SPECS["plain"])
    runs, (x, logits, _) = [(0, 0, 2, 0)], inputs(world, 2)
    logits[0], logits[1] = 1, torch.tensor([0, 2, 0, 2, 0, 2])
    mixture = world.weights.layers[0].routed.mixture
    wanted = exact(world, (x, logits.double() - 1e-9 * torch.arange(6, device=x.device), None), runs, mixture)
    for each in (kernels, ReferenceKernels()):
        assert worst_row_error(run(each, world, (x, logits, None), world.batch(runs)), wanted) < 2 * ampere.tolerance


def test_a_row_that_overflows_harms_no_other(ampere):
    world, kernels = ampere.world(SPECS["plain"])
    batch, given = world.batch(mixed_runs(world, [1, 3, 0, 0, 1])), inputs(world, 5)
    clean = run(kernels, world, given, batch)
    given[0][2], given[1][2] = torch.inf, torch.nan
    got = run(kernels, world, given, batch)
    assert torch.equal(got[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])
    assert got[2].isnan().all()


@pytest.mark.parametrize(("coding", "group"), [("fp4", 32), ("int4", 32), ("fp8", 128)])
def test_packed_experts_give_what_their_codes_mean(ampere, coding, group):
    world, kernels = ampere.world(gpt_oss_spec(count=3, **AWKWARD))
    runs, given, dense = mixed_runs(world, [2, 3, 0, 0, 0]), inputs(world, 5), world.weights.layers[0].routed.mixture
    (gate_up, first), (down, second) = (with_packed_weight(it, coding, group) for it in (dense.gate_up, dense.down))
    meant = replace(dense, gate_up=replace(gate_up, weight=first), down=replace(down, weight=second))
    for each in (kernels, ReferenceKernels()):
        got = run(each, world, given, world.batch(runs), replace(dense, gate_up=gate_up, down=down))
        assert worst_row_error(got, exact(world, given, runs, meant)) < 2 * ampere.tolerance


def differing_steps(target, spec, lengths, sizes, **room):
    """Steps whose bits are not those of the same rows in a large one."""
    world, kernels = target.world(spec, **room)
    runs, given = mixed_runs(world, lengths), inputs(world, sum(lengths))
    adapters = torch.tensor([adapter for _, _, length, adapter in runs for _ in range(length)])
    together, differing = run(kernels, world, given, world.batch(runs)), []
    for size in sizes:
        for rows in (torch.randperm(len(adapters))[:size].sort().values, torch.arange(size) + lengths[0]):
            own, counts = adapters[rows].unique(return_counts=True)
            batch = world.batch([(int(it), 0, int(count), int(it)) for it, count in zip(own, counts, strict=True)])
            got = run(kernels, world, [None if it is None else it[rows] for it in given], batch)
            differing += [] if torch.equal(got, together[rows]) else [(size, batch.shape.lora)]
    base = world.batch(runs[:1])
    alone = run(kernels, world, [None if it is None else it[: lengths[0]] for it in given], base)
    return differing + ([] if torch.equal(alone, together[: lengths[0]]) else [(lengths[0], Lora.NONE)])


def test_experts_give_a_row_the_same_bits_in_any_small_step(exact_interpreter):
    spec = mixture_spec(3, hidden=40, mlp=24, heads=1, kv_heads=1, layers=1)
    assert differing_steps(exact_interpreter, spec, [4, 20, 2, 8, 8], [1, 7]) == []


def test_experts_give_a_row_the_same_bits_in_any_step(gpu):
    room = {"pages": 6000, "rows": 4096, "positions": 2048}
    assert differing_steps(gpu, QWEN_30B, [1400, 1400, 100, 500, 600], [1, 32, 300, 1000], **room) == []
