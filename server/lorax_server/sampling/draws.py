"""What the sampler is given: a record for each row of logits, and tables that stay on the device.

A *draw* is one row. It samples a token or, given a target, only says how likely that one is.

A chunk with drafts has a draw for the row before them and one for each, in a row. Each draw is made as if the drafts
before it had been sampled, and *counts* only if they were. So the tokens are those that one step each would give.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Final, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorax_server.layout.batch import Limits, buckets

MAX_ALTERNATIVES: Final = 32
SHORTLIST: Final = 64  # up to this top-k, picking the likeliest tokens one by one beats a search
MAX_TOKEN_COUNT: Final = 2**15 - 1
PROCESSED_RANGE: Final = 1e30  # processed logits are clamped to it, so that no temperature makes them overflow
MIN_SLICE_ROWS: Final = 64  # of a prompt that is scored: each slice reads the whole head

# Zero is off in every field, so a record of zeros is a padding row.
DRAW: Final = np.dtype(
    [
        ("row", np.int32),  # of the forward pass
        ("slot", np.int32),
        ("noise", np.uint64),  # the key that it is made from
        ("vocab", np.int32),  # past it, the row's logits hold anything
        ("target", np.int32),  # a token, plus one
        ("depth", np.int32),  # how many draws of its chunk come before it
        ("draft", np.int32),  # the token that it must draw for the next draw to count, plus one
        # These process the logits.
        ("biased", np.int32),
        ("repetition", np.float32),  # 1 where only the next two apply
        ("frequency", np.float32),
        ("presence", np.float32),
        ("mask", np.int32),  # a row of `Tables.masks`, plus one
        # These filter them.
        ("inverse_temperature", np.float32),  # 0 is greedy
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p_gap", np.float32),  # how far under the top a logit may lie
        ("typical_p", np.float32),
        # These say what is reported.
        ("raw", np.int32),
        ("alternatives", np.int32),
    ]
)
FIELDS: Final = DRAW.itemsize // 4
DRAWN: Final = np.dtype([("token", np.int32), ("logprob", np.float32)])
Draws = NDArray[np.void]


class Stages(IntEnum):
    """Which kernels a sampling graph has. Each adds to the one before; a row skips those that it does not need."""

    PLAIN = 0  # temperature, alternatives and scoring
    SHORTLIST = 1  # all logit processing, min-p, and a top-k within SHORTLIST with any top-p
    NUCLEUS = 2  # top-p without top-k
    ALL = 3  # a larger top-k, and typical-p


class DrawShape(NamedTuple):
    """All that a sampling graph fixes."""

    rows: int
    stages: Stages
    own_heads: bool  # whether any row's adapter may change the head


@dataclass(frozen=True)
class Tables:
    """The addresses never change, so graphs can hold them. A slot's row holds anything unless its request uses it."""

    last_tokens: Tensor  # [slots] int32
    token_counts: Tensor  # [slots, columns] int16: 0 for a token not seen yet, else 1 more than its count in the output
    biases: Tensor  # [slots, columns] float32
    masks: Tensor  # [draws, columns / 32] int32: a bit for each token that is allowed
    drawn: Tensor  # [draws] of DRAWN, as int32
    alternatives: Tensor  # [draws, MAX_ALTERNATIVES] of the same; -inf once none is left
    ranks: Tensor  # [draws] int32: of a target, with 1 for the likeliest token

    @classmethod
    def new(cls, last_tokens: Tensor, draws: int, columns: int) -> "Tables":
        slots, new = len(last_tokens), last_tokens.new_empty
        return cls(
            last_tokens,
            new(slots, columns, dtype=torch.int16),
            new(slots, columns, dtype=torch.float32),
            new(draws, -(-columns // 32)),
            new(draws, 2),
            new(draws, MAX_ALTERNATIVES, 2),
            new(draws),
        )


# Takes logits and as many draws, `[rows, FIELDS]` int32. A draw that counts updates its slot's tables.
Sample = Callable[[Tensor, Tensor, Stages, Tables], None]


def counting(draws: Draws, tokens: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Which draws count, given the tokens that they chose. Those of the others may be anything."""
    missed = draws["draft"] != tokens + 1
    misses_before = missed.cumsum() - missed
    counts: NDArray[np.bool_] = misses_before == misses_before[np.arange(len(draws)) - draws["depth"]]
    return counts


def max_draws(limits: Limits) -> int:
    """At a time. This bounds the memory that logits take, however long a prompt is scored."""
    return max(limits.slots, min(limits.rows, MIN_SLICE_ROWS))


def draw_shapes(limits: Limits) -> list[DrawShape]:
    return [
        DrawShape(rows, stages, own_heads)
        for rows in reversed(buckets(max_draws(limits)))
        for stages in reversed(Stages)
        for own_heads in (True, False)
    ]
