"""Merges adapters by LoRAX's formulas, so that weights which were tuned there carry over.

Each module merges the parts that target it. `cat` is the exact `sum(w * scale * B @ A)`. The other strategies are a
function f of one factor from each part, and give `scale * f(B) @ f(A)` with the first part's scale.
Only `cat` takes LoRA on experts, whose layouts factor the same update in different ways.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final

import numpy as np
import torch
from torch import Tensor

from lorax_server.adapters import cancellation
from lorax_server.adapters.adapter import Adapter, ExpertFactors, ExpertPair, Factors, LazyStack, Stack
from lorax_server.adapters.base import Base
from lorax_server.adapters.checks import is_finite, non_finite
from lorax_server.adapters.config import LoraConfig
from lorax_server.adapters.tokenizer import tokenize_alike
from lorax_server.adapters.workers import spread
from lorax_server.errors import UserError

STRATEGIES: Final = ("linear", "ties", "dare_linear", "dare_ties", "cat")
FORMULAS: Final = 1  # hashed into every merge's version: raise it with any change to a result


@dataclass(frozen=True)
class Recipe:
    weights: tuple[float, ...]
    strategy: str
    density: float
    sign_method: str

    def version(self, parts: Sequence[str]) -> str:
        """Of the merge of these versions."""
        fields = FORMULAS, list(parts), self.weights, self.strategy, self.density, self.sign_method
        return hashlib.sha256(repr(fields).encode()).hexdigest()


@dataclass(frozen=True)
class MergePart:
    name: str
    version: str
    adapter: Adapter
    config: LoraConfig


def merge(parts: Sequence[MergePart], recipe: Recipe, base: Base) -> Adapter:
    """It has the first part's tokenizer and template files, and embeds as that does."""
    _check_tokenizers(parts)
    for part in parts:
        cancellation.check()
        _check_plain(part)
        if part.adapter.experts and recipe.strategy != "cat":
            raise UserError(
                f"{part.name!r:.200} has LoRA on experts, for which the `merge_strategy` `{recipe.strategy}` is not "
                "defined; use `cat`"
            )
    first = parts[0]
    paths = list(dict.fromkeys(path for part in parts for path in part.adapter.factors))
    scales = {} if recipe.strategy == "cat" else _first_scales(parts, paths)

    def merge_module(path: str) -> Factors:
        chosen = [index for index, part in enumerate(parts) if path in part.adapter.factors]
        pairs = [parts[index].adapter.factors[path] for index in chosen]
        weights = torch.tensor([recipe.weights[index] for index in chosen], dtype=torch.float64).float()
        if recipe.strategy == "cat":
            scaled = [pair.b.float() * (weight * pair.scale) for pair, weight in zip(pairs, weights, strict=True)]
            return Factors(torch.cat([pair.a.float() for pair in pairs]), torch.cat(scaled, 1))
        # The seeds leave out the merge's weights, so that tuning those does not change the masks.
        seeds = [f"{[part.version for part in parts]} {index} {path}" for index in chosen]
        a = _combined([pair.a for pair in pairs], weights, recipe, [f"{seed} A" for seed in seeds])
        b = _combined([pair.b for pair in pairs], weights, recipe, [f"{seed} B" for seed in seeds])
        return Factors(a, b, scales[path])

    factors = dict(zip(paths, spread(merge_module, paths), strict=True))
    if not all(is_finite(pair.a) and is_finite(pair.b) for pair in factors.values()):
        raise UserError("the merge overflows to infinity; use smaller `weights`")
    own, experts = first.adapter, {path: _cat_experts(parts, recipe.weights, path) for path in base.spec.experts}
    experts = {path: pairs for path, pairs in experts.items() if any(pairs)}
    return Adapter(factors, own.vocab, added_tokens=own.added_tokens, text=own.text, experts=experts, head=own.head)


def _cat_experts(parts: Sequence[MergePart], weights: Sequence[float], path: str) -> ExpertFactors:
    """A factor stays shared, by the experts or by gate and up, if it is shared in every part."""
    layers = [part.adapter.experts.get(path, (None, None, None)) for part in parts]

    def cat(projection: int) -> ExpertPair | None:
        pairs = [(pair, weight) for own, weight in zip(layers, weights, strict=True) if (pair := own[projection])]
        if not pairs:
            return None
        a = _side_by_side([(pair.a, 1.0) for pair, _ in pairs], 1)
        return ExpertPair(a, _side_by_side([(pair.b, weight * pair.scale) for pair, weight in pairs], 2))

    gate, up, down = map(cat, range(3))
    same_a = all((own[0] and own[0].a) is (own[1] and own[1].a) for own in layers)
    return gate, replace(up, a=gate.a) if gate and up and same_a else up, down


def _side_by_side(scaled: Sequence[tuple[Stack, float]], rank_axis: int) -> Stack:
    shape = [max(it.shape[0] for it, _ in scaled), *scaled[0][0].shape[1:]]
    shape[rank_axis] = sum(it.shape[rank_axis] for it, _ in scaled)

    def read(some: slice) -> Tensor:
        count = len(range(shape[0])[some])
        pieces = (it[some if it.shape[0] > 1 else slice(1)].float() * scale for it, scale in scaled)
        return torch.cat([it.expand(count, -1, -1) for it in pieces], rank_axis)

    return LazyStack(tuple(shape), read)


def _combined(factors: Sequence[Tensor], weights: Tensor, recipe: Recipe, seeds: Sequence[str]) -> Tensor:
    stack = torch.stack([factor.float().flatten() for factor in factors])
    if recipe.strategy != "linear" and recipe.density < 1:
        for row, seed in zip(stack, seeds, strict=True):
            row *= (
                _largest(row, recipe.density) if recipe.strategy == "ties" else _drawn(len(row), recipe.density, seed)
            )
    voters: Tensor | int = 1
    if recipe.strategy.endswith("ties"):
        votes = stack if recipe.sign_method == "total" else stack.sign()
        agrees = stack.sign() == torch.where(votes.sum(0, dtype=torch.float64) >= 0, 1.0, -1.0)
        stack, voters = stack * agrees, agrees.sum(0).clamp(min=1)
    return ((stack * weights[:, None]).sum(0) / voters).view(factors[0].shape)


def _largest(values: Tensor, density: float) -> Tensor:
    """Marks that share of them, by magnitude. Equal ones, of which 16-bit files have many, go by position."""
    sizes, count = values.abs(), int(density * len(values))
    if not count:
        return torch.zeros_like(values, dtype=torch.bool)
    least = float(np.partition(sizes.numpy(), -count)[-count])
    above, level = sizes > least, sizes == least
    return above | (level & (level.cumsum(0) <= count - above.sum()))


def _drawn(count: int, density: float, seed: str) -> Tensor:
    """NumPy promises that the raw stream never changes, so replicas agree whatever they have installed."""
    stream = np.random.PCG64(int.from_bytes(hashlib.sha256(seed.encode()).digest(), "little"))
    return torch.from_numpy(stream.random_raw(count) < np.uint64(int(density * 2**64)))


def _first_scales(parts: Sequence[MergePart], paths: Sequence[str]) -> dict[str, float]:
    """Where the first part does not target a module, the scale that its config would have given it."""
    _check_ranks([(part, part.config.rank.default) for part in parts], "")
    for path in paths:
        ranks = [(part, pair.rank) for part in parts if (pair := part.adapter.factors.get(path))]
        _check_ranks(ranks, f" in {path}")
    config, own = parts[0].config, parts[0].adapter.factors
    scales = {path: pair.scale for path, pair in own.items()}
    if others := [path for path in paths if path not in own]:
        for path, alpha, rank in zip(others, config.alpha.of(others), config.rank.of(others), strict=True):
            if rank < 1:
                raise UserError(f"the config of {parts[0].name!r:.200} gives {path} rank {rank}, so it has no scale")
            scales[path] = config.scale(alpha, int(rank))
    return scales


def _check_ranks(ranks: Sequence[tuple[MergePart, float]], where: str) -> None:
    first, expected = ranks[0]
    for part, rank in ranks:
        if rank != expected:
            raise UserError(
                f"{first.name!r:.200} has rank {expected:g}{where} and {part.name!r:.200} has rank {rank:g}; "
                "merge adapters of equal rank, or use the `merge_strategy` `cat`, which takes any"
            )


def _check_plain(part: MergePart) -> None:
    adapter = part.adapter
    if adapter.features or adapter.vectors or adapter.rows:
        raise UserError(
            f"{part.name!r:.200} uses {' and '.join(adapter.features) or 'more than A and B'}, which a merge cannot "
            "express; merge only adapters that are plain LoRA"
        )
    # Checked before merging, since pruning could drop the very values that are not finite.
    if not all(is_finite(pair.a) and is_finite(pair.b) for pair in adapter.factors.values()):
        raise UserError(f"in {part.name!r:.200}, {non_finite(adapter, torch.float32)}")


def _check_tokenizers(parts: Sequence[MergePart]) -> None:
    def added(part: MergePart) -> dict[int, str]:
        """Tokens past the last row, such as a trainer's padding, mean nothing to the weights."""
        return {token: text for token, text in part.adapter.added_tokens.items() if token < part.adapter.vocab}

    first = parts[0]
    for part in parts:
        if added(part) != added(first) or not tokenize_alike(part.adapter.text, first.adapter.text):
            raise UserError(
                f"{first.name!r:.200} and {part.name!r:.200} have different tokenizers; "
                "merge only adapters that were trained with the same one"
            )
