"""Watches, and can overrule, the experts that a transformers model chooses. Every family's router calls `torch.topk`."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor


class Swap(NamedTuple):
    """A token takes one expert in place of another."""

    router: int  # counted in the order of the calls
    position: int
    dropped: int
    taken: int


class Routed(NamedTuple):
    logits: Tensor  # [positions, experts]
    chosen: Tensor  # [positions, top_k]

    def leads(self) -> Tensor:
        """`[positions, top_k, experts]`: how far each chosen expert is ahead of each that was left out."""
        left_out = self.logits.scatter(1, self.chosen, -torch.inf)
        return self.logits.gather(1, self.chosen)[:, :, None] - left_out[:, None]


@contextmanager
def watch_routers(swaps: Collection[Swap] = ()) -> Iterator[list[Routed]]:
    calls: list[Routed] = []

    def topk(scores: Tensor, k: int, dim: int = -1) -> tuple[Tensor, Tensor]:
        chosen = scores.topk(k, dim).indices
        for router, position, dropped, taken in swaps:
            if router == len(calls) and taken not in chosen[position]:
                chosen[position, chosen[position] == dropped] = taken
        are_logits = scores.min() < 0  # as gpt-oss's are; the others choose after their softmax
        calls.append(Routed(scores if are_logits else scores.log(), chosen))
        return scores.gather(dim, chosen), chosen

    with mock.patch.object(torch, "topk", topk):
        yield calls


def narrowest_lead(model: torch.nn.Module, ids: list[int]) -> float:
    with watch_routers() as calls:
        model(torch.tensor([ids]), use_cache=False)
    return min(float(call.leads().min()) for call in calls)
