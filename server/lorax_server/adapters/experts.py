"""Reads LoRA on experts, as any of its trainers saves it.

With P for the experts' module, E experts and rank r, the forms are:

    fused      PEFT's `target_parameters`. A is `[E * r, inputs]` and B is `[outputs, r * E]`. No key names the
               parameter: a lone one is at P, and of two, `gate_up_proj` is at `P.base_layer`.
    by expert  An ordinary pair at each `P.N.gate_proj`, `up_proj` and `down_proj`.
    listed     Unsloth's, for gpt-oss in 4 bits. An ordinary pair at each `P.gate_up_projs.N` and `down_projs.N`.
    stacked    A is `[E, r, inputs]` and B is `[E, outputs, r]`. A factor that the experts share has 1 in place of E.
               Tinker's are at `P.w1`, `w3` and `w2`, and Megatron-Bridge's at `P.gate_up_proj` and `down_proj`.

A wrong guess would give fluent, wrong answers, so what the files leave open is refused.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Final, NamedTuple

import torch
from torch import Tensor

from lorax_server.adapters.adapter import ExpertFactors, ExpertPair, Factors, LazyStack, Stack
from lorax_server.adapters.checks import Module, Saved, checked_factors, factor_pair, wrong_rank
from lorax_server.adapters.config import CONFIG, LoraConfig
from lorax_server.adapters.names import EXPERT_PROJECTIONS, Form, expert_module
from lorax_server.adapters.unsloth import groups_by_expert
from lorax_server.adapters.workers import spread
from lorax_server.errors import UserError
from lorax_server.model.layers import Experts
from lorax_server.model.spec import FUSED_EXPERTS, ModelSpec

GATE_UP, DOWN = FUSED_EXPERTS
GATE, UP, _ = EXPERT_PROJECTIONS
# Whether a form's trainer alternates gate's and up's rows in one B. PEFT follows the model's weight.
INTERLEAVES: Final = {Form.LISTED: True, Form.STACKED: False}


class Pair(NamedTuple):
    a: Saved
    b: Saved
    target: str  # a fused parameter, or a projection
    number: int | None  # of its expert, if it is for one
    trained_as: str  # what the config's patterns saw
    rank: float = 0  # by the config
    alpha: float = 0


def fit_experts(modules: Mapping[str, Module], config: LoraConfig, spec: ModelSpec) -> dict[str, ExpertFactors]:
    if modules and (config.dora or config.b_bias):
        field = "use_dora" if config.dora else "lora_bias"
        raise UserError(f"{CONFIG} sets {field}, which is not served on experts; train without it, or without them")
    forms, layers = _by_layer(modules)
    fused = [path for path, form in forms.items() if form is Form.FUSED]
    layers |= {path: _with_parameters(layers[path], config) for path in fused}
    names = [pair.trained_as for pairs in layers.values() for pair in pairs]
    settings = zip(config.rank.of(names), config.alpha.of(names), strict=True)
    layers = {path: [Pair(*it[:-2], *next(settings)) for it in pairs] for path, pairs in layers.items()}
    swapped = bool(fused) and _roles_are_swapped([it for path in fused for it in layers[path]], spec, config)

    def read(form: Form, pairs: Sequence[Pair], experts: Experts) -> ExpertPair:
        if form is Form.FUSED:
            return _fused(pairs[0], experts, config, swapped)
        return _stacked(pairs[0], experts, config) if form is Form.STACKED else _by_expert(pairs, experts, config)

    def fit_layer(path: str) -> ExpertFactors:
        experts, targets = spec.experts[path], _by_target(layers[path], forms[path], spec.experts[path], config)
        found = {target: read(forms[path], pairs, experts) for target, pairs in targets.items()}
        gate, up = found.get(GATE), found.get(UP)
        if both := found.get(GATE_UP):
            gate, up = _gate_and_up(both, experts)
        elif gate and up and _equal(gate.a, up.a):
            up = replace(up, a=gate.a)
        return gate, up, found.get(DOWN)

    paths = [path for path in spec.experts if path in layers]
    return dict(zip(paths, spread(fit_layer, paths), strict=True))


def _by_layer(modules: Mapping[str, Module]) -> tuple[dict[str, Form], dict[str, list[Pair]]]:
    forms: dict[str, Form] = {}
    layers: dict[str, list[Pair]] = defaultdict(list)
    for path, module in modules.items():
        place, pair = expert_module(path), factor_pair(module)
        assert place and pair
        if forms.setdefault(place.experts, place.form) is not place.form:
            raise _two_layouts(layers[place.experts][0].a, pair[0])
        layers[place.experts].append(Pair(*pair, place.name, place.number, pair[0].trained_as))
    return forms, layers


def _by_target(pairs: Sequence[Pair], form: Form, experts: Experts, config: LoraConfig) -> dict[str, list[Pair]]:
    targets: dict[str, list[Pair]] = defaultdict(list)
    for pair in pairs:
        targets[pair.target].append(pair)
    if both := targets.get(GATE_UP):
        if apart := targets.get(GATE) or targets.get(UP):
            raise _two_layouts(both[0].a, apart[0].a)
        if INTERLEAVES.get(form, experts.inputs_first) != experts.inputs_first:
            raise UserError(
                f"tensor {both[0].b.name!r:.200} does not show which rows are gate's and which are up's, as this "
                f"layout's trainer and this model order them differently; save it as separate pairs for {GATE} and "
                f"{UP}, or merge the adapter into its base"
            )
        if form is Form.STACKED and config.fields.get("lora_gate_up_rows") != "halves":
            raise UserError(
                f"tensor {both[0].b.name!r:.200} does not show whether all of gate's rows come before up's; put "
                f'"lora_gate_up_rows": "halves" in {CONFIG} if they do, as with Megatron-Bridge at an '
                f"expert_tensor_parallel_size of 1, and otherwise save it as separate pairs for {GATE} and {UP}"
            )
    return targets


def _two_layouts(one: Saved, other: Saved) -> UserError:
    return UserError(
        f"tensors {one.name!r:.200} and {other.name!r:.200} give the same experts LoRA in two layouts; "
        "save one adapter to a folder"
    )


def _with_parameters(pairs: Sequence[Pair], config: LoraConfig) -> list[Pair]:
    """PEFT nests a wrapper for each targeted parameter, the first that the module declares innermost."""
    pairs = sorted(pairs, key=lambda it: not it.target)
    module = pairs[-1].trained_as.removesuffix(".base_layer")
    if any(config.targets_parameter(f"{module}.{name}_bias") for name in FUSED_EXPERTS):
        raise UserError(f"target_parameters in {CONFIG} has a bias of the experts; train on their weights alone")
    targets = [name for name in FUSED_EXPERTS if config.targets_parameter(f"{module}.{name}")]
    if len(targets) != len(pairs) or pairs[-1].target:
        raise UserError(
            f"target_parameters in {CONFIG} names {len(targets)} of the parameters of {module!r:.200}, which does not "
            f"match the tensors that are saved for it, such as {pairs[0].a.name!r:.200}; make it list those that were "
            f'trained, of "experts.{GATE_UP}" and "experts.{DOWN}"'
        )
    return [it._replace(target=name, trained_as=f"{module}.{name}") for it, name in zip(pairs, targets, strict=True)]


def _widths(target: str, experts: Experts) -> tuple[int, int]:
    """Inputs and outputs."""
    down = experts.expert.out
    if target == DOWN:
        return down.inputs, down.outputs
    return down.outputs, 2 * down.inputs if target == GATE_UP else down.inputs


def _roles_are_swapped(pairs: Sequence[Pair], spec: ModelSpec, config: LoraConfig) -> bool:
    """Whether A spans the outputs, as it does where PEFT mistook the order of a 3-D weight's axes."""
    experts = next(iter(spec.experts.values()))
    for pair in pairs:
        inputs, outputs = _widths(pair.target, experts)
        if inputs != outputs:
            return pair.a.tensor.shape[1:] + pair.b.tensor.shape[:1] == (outputs, inputs)
    if (stated := config.fields.get("lora_roles")) is not None:
        if stated not in ("swapped", "usual"):
            raise UserError(f"{CONFIG} has lora_roles {stated!r:.80}; make it swapped or usual")
        return bool(stated == "swapped")
    if (swapped := _swapped_by(str(config.fields.get("peft_version")), experts)) is not None:
        return swapped
    when = "PEFT 0.19.0 or earlier"
    if experts.inputs_first:
        when = "PEFT 0.19.0 and transformers 5, or with a later PEFT and transformers 4"
    raise UserError(
        f"tensor {pairs[0].a.name!r:.200} is for a square weight, so neither its shape nor peft_version shows whether "
        f'A and B have swapped roles; put "lora_roles": "swapped" in {CONFIG} if it was trained with {when}, and '
        '"lora_roles": "usual" if not'
    )


def _swapped_by(peft_version: str, experts: Experts) -> bool | None:
    """`None` if the version leaves it open.

    Up to 0.18, PEFT took every 3-D weight to have its inputs first. Since then it asks the module's `is_transposed`,
    which gpt-oss lacks in transformers 4, and which 0.19.0 read the wrong way round.
    """
    if not (found := re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})(\.dev)?", peft_version)):
        return None
    version = tuple(map(int, found.groups()[:3]))
    if found[4] and (0, 18, 0) < version <= (0, 19, 1):  # a build between releases may or may not have a change
        return None
    if experts.inputs_first:
        return False if version < (0, 19, 0) else None
    return version <= (0, 19, 0)


def _fused(pair: Pair, experts: Experts, config: LoraConfig, swapped: bool) -> ExpertPair:
    count, saved = experts.count, pair.a.tensor
    inputs, outputs = _widths(pair.target, experts)[:: -1 if swapped else 1]
    rank = (len(saved) // count if saved.ndim == 2 else 0) or int(pair.rank)
    a, b = pair.a.shaped(count * rank, inputs).unflatten(0, (count, rank)), pair.b.shaped(outputs, count * rank)
    if rank != pair.rank:
        raise wrong_rank(pair.a, rank, pair.rank)
    if rank > 1 and groups_by_expert(config.fields, pair.target):  # at rank 1 the two packings are the same
        b = b.unflatten(1, (count, rank)).transpose(0, 1)
    else:
        b = b.unflatten(1, (rank, count)).permute(2, 0, 1)
    a, b = (b.mT, a.mT) if swapped else (a, b)
    return ExpertPair(_once(a), _once(b), config.scale(pair.alpha, rank))


def _gate_and_up(both: ExpertPair, experts: Experts) -> tuple[ExpertPair, ExpertPair]:
    """They keep the very same A."""
    b, width = both.b, experts.expert.out.inputs

    def part(rows: slice) -> ExpertPair:
        if isinstance(b, Tensor):
            return replace(both, b=_once(b[:, rows]))
        return replace(both, b=LazyStack((b.shape[0], width, both.rank), lambda some: b[some][:, rows]))

    if experts.inputs_first:
        return part(slice(0, None, 2)), part(slice(1, None, 2))
    return part(slice(width)), part(slice(width, None))


def _stacked(pair: Pair, experts: Experts, config: LoraConfig) -> ExpertPair:
    count, (inputs, outputs) = experts.count, _widths(pair.target, experts)
    rank = (pair.a.tensor.shape[1] if pair.a.tensor.ndim == 3 else 0) or int(pair.rank)
    a, b = (
        saved.shaped(1 if saved.tensor.shape[:1] == (1,) else count, *shape)
        for saved, shape in ((pair.a, (rank, inputs)), (pair.b, (outputs, rank)))
    )
    if rank != pair.rank:
        raise wrong_rank(pair.a, rank, pair.rank)
    return ExpertPair(_once(a), _once(b), config.scale(pair.alpha, rank))


def _by_expert(pairs: Sequence[Pair], experts: Experts, config: LoraConfig) -> ExpertPair:
    count, (inputs, outputs) = experts.count, _widths(pairs[0].target, experts)
    found: list[Factors | None] = [None] * count
    for pair in pairs:
        a, b = checked_factors(pair.a, pair.b, pair.rank, inputs, outputs)
        found[pair.number or 0] = Factors(a, b, config.scale(pair.alpha, int(pair.rank)))
    present = [it for it in found if it]
    if len(present) == count and len({(it.rank, it.scale) for it in present}) == 1:
        return ExpertPair(_stack([it.a for it in present]), _stack([it.b for it in present]), present[0].scale)

    # Zeros fill each expert up to the highest rank, and the scales go into B.
    rank = max(it.rank for it in present)

    def padded(factors: Sequence[Tensor | None], *shape: int) -> Tensor:
        out = torch.zeros(len(factors), *shape)
        for place, factor in zip(out, factors, strict=True):
            if factor is not None:
                place[: factor.shape[0], : factor.shape[1]] = factor
        return out

    a_shape, b_shape = (rank, inputs), (outputs, rank)
    return ExpertPair(
        LazyStack((count, *a_shape), lambda some: padded([it.a if it else None for it in found[some]], *a_shape)),
        LazyStack(
            (count, *b_shape),
            lambda some: padded([it.b.float() * it.scale if it else None for it in found[some]], *b_shape),
        ),
    )


def _stack(factors: list[Tensor]) -> Stack:
    if all(torch.equal(factors[0], it) for it in factors[1:]):
        return factors[0][None]
    return LazyStack((len(factors), *factors[0].shape), lambda some: torch.stack(factors[some]))


def _once(stack: Tensor) -> Tensor:
    """Only the first expert's factor, if all the others are copies of it."""
    first = stack[:1]
    return first if torch.equal(first, stack[-1:]) and torch.equal(first.expand_as(stack), stack) else stack


def _equal(one: Stack, other: Stack) -> bool:
    each = (slice(number, number + 1) for number in range(one.shape[0]))
    return one.shape == other.shape and all(torch.equal(one[it], other[it]) for it in each)
