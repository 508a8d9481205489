"""Watches, and can overrule, the experts that a transformers model chooses. Every router calls `torch.topk`."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

MAX_ROUNDS = 8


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


class Explanation(NamedTuple):
    swaps: tuple[Swap, ...]
    error: float  # the largest of any logprob
    widest: float  # the most by which an expert that was taken trails one that was left out, in logits


@torch.no_grad()
def explain(
    model: torch.nn.Module, text: list[int], observed: list[dict[int, float]], goal: float, close: float
) -> Explanation:
    """Looks for close calls which, decided the other way, make `model` give the logprobs that were observed.

    `observed` has some tokens' logprobs after each of the last positions of `text`. A call is close if the logits are
    within `close`. Each round adds one swap to the set that fits best so far, until the error is within `goal`.
    """
    rows, tokens = zip(*((row, token) for row, it in enumerate(observed, -len(observed)) for token in it), strict=True)
    wanted = torch.tensor([logprob for it in observed for logprob in it.values()])

    def attempt(swaps: tuple[Swap, ...]) -> tuple[float, Explanation, list[Routed]]:
        with watch_routers(swaps) as calls:
            logits = model(torch.tensor([text]), use_cache=False).logits[0]
        errors = (logits.log_softmax(-1)[list(rows), list(tokens)] - wanted).abs()
        widest = max(0.0, *(-float(call.leads().min()) for call in calls))
        return float(errors.sum()), Explanation(swaps, float(errors.max()), widest), calls

    best = None
    frontier, tried = [attempt(())], set()
    for _ in range(MAX_ROUNDS):
        frontier.sort(key=lambda it: -it[0])
        _, found, calls = frontier.pop()
        best = min(best or found, found, key=lambda it: it.error)
        if best.error <= goal:
            break
        for router, call in enumerate(calls):
            for position, place, taken in ((call.leads() >= 0) & (call.leads() <= close)).nonzero().tolist():
                swaps = *found.swaps, Swap(router, position, int(call.chosen[position, place]), taken)
                if frozenset(swaps) not in tried and (more := attempt(swaps))[1].widest <= close:
                    frontier.append(more)
                tried.add(frozenset(swaps))
        if not frontier:
            break
    return best
