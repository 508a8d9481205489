"""What the sampling kernels share: reading a draw and its logits, and ranking tokens.

A row of logits is cut into fixed *spans*, one program each, whose results are joined in order. A token's *rank* is one
integer that is higher for a higher logit and, among equals, for a lower id. A *peak* is the highest rank in a group of
tokens, so the likeliest few can be found by reading only their groups.
"""

import triton
import triton.language as tl

from lorax_server.kernels.arguments import cdiv, next_power_of_2
from lorax_server.sampling import draws

SPAN = tl.constexpr(2048)
GROUP = tl.constexpr(256)
LAST_ID = tl.constexpr(2**31 - 1)
FIELDS = tl.constexpr(draws.FIELDS)


def place_of(field: str) -> tl.constexpr:
    assert draws.DRAW.fields is not None
    return tl.constexpr(draws.DRAW.fields[field][1] // 4)


SLOT, NOISE, VOCAB, TARGET = map(place_of, ("slot", "noise", "vocab", "target"))
BIASED, REPETITION, FREQUENCY, PRESENCE = map(place_of, ("biased", "repetition", "frequency", "presence"))
MASK, COLDNESS, TOP_K, TOP_P = map(place_of, ("mask", "coldness", "top_k", "top_p"))
MIN_P_GAP, TYPICAL_P, RAW, ALTERNATIVES = map(place_of, ("min_p_gap", "typical_p", "raw", "alternatives"))

# A filtered row's *cut* is CUT int32s. The floors are `ordered` keys: of logits, or for typical-p of their `nearness`.
K_FLOOR, P_FLOOR, TYPICAL_FLOOR, MIN_P_FLOOR, TOP, CENTRE, GOAL, CUT = map(tl.constexpr, range(8))


def sizes_of(columns: int) -> tuple[int, int]:
    """The spans in a row, and the power of two that holds them."""
    spans = cdiv(columns, SPAN.value)
    return spans, next_power_of_2(spans)


@triton.jit
def load_float(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def store_float(pointer: tl.tensor, value: tl.tensor) -> None:
    tl.store(pointer, value.to(tl.int32, bitcast=True))


@triton.jit
def is_steered(draw: tl.tensor) -> tl.tensor:
    return (tl.load(draw + BIASED) | tl.load(draw + REPETITION) | tl.load(draw + MASK)) != 0


@triton.jit
def is_filtered(draw: tl.tensor) -> tl.tensor:
    return (tl.load(draw + TOP_K) | tl.load(draw + TOP_P) | tl.load(draw + MIN_P_GAP) | tl.load(draw + TYPICAL_P)) != 0


@triton.jit
def row_of(
    logits: tl.tensor, steered: tl.tensor, takes_steered: tl.tensor, row: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    return tl.where(takes_steered, steered, logits) + row.to(tl.int64) * COLUMNS


@triton.jit
def load_logits(source: tl.tensor, token: tl.tensor, vocab: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    # A load that was masked by `vocab` could not be vectorised.
    return tl.where(token < vocab, tl.load(source + token, token < COLUMNS, 0.0), float("-inf"))


@triton.jit
def ordered(values: tl.tensor) -> tl.tensor:
    """Unsigned integers in the same order as the floats."""
    bits = (values + 0.0).to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) | -0x80000000)).to(tl.uint32, bitcast=True)


@triton.jit
def load_floor(cut: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    return tl.load(cut + WHICH).to(tl.uint32, bitcast=True)


@triton.jit
def above_floors(logit: tl.tensor, cut: tl.tensor) -> tl.tensor:
    floor = tl.maximum(tl.maximum(load_floor(cut, K_FLOOR), load_floor(cut, P_FLOOR)), load_floor(cut, MIN_P_FLOOR))
    return ordered(logit) >= floor


@triton.jit
def nearness(logit: tl.tensor, cut: tl.tensor) -> tl.tensor:
    """A token's surprise differs from the entropy by as much as its logit does from their mean, the centre."""
    return ordered(0.0 - tl.abs(logit - load_float(cut + TOP) - load_float(cut + CENTRE)))


@triton.jit
def sift(logit: tl.tensor, cut: tl.tensor) -> tl.tensor:
    kept = above_floors(logit, cut) & (nearness(logit, cut) >= load_floor(cut, TYPICAL_FLOOR))
    return tl.where(kept, logit, float("-inf"))


@triton.jit
def rank_of(logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    """0 for a token that has no chance."""
    rank = (ordered(logit).to(tl.int64) << 31) | (token ^ LAST_ID).to(tl.int64)
    return tl.where(logit > float("-inf"), rank, 0)


@triton.jit
def token_of(rank: tl.tensor) -> tl.tensor:
    return tl.where(rank > 0, (rank & LAST_ID).to(tl.int32) ^ LAST_ID, 0)


@triton.jit
def store_peaks(peaks: tl.tensor, logit: tl.tensor, token: tl.tensor) -> None:
    """For the program of one span."""
    span = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    found = tl.max(tl.reshape(rank_of(logit, token), (SPAN // GROUP, GROUP)), 1)
    tl.store(peaks + span * (SPAN // GROUP) + tl.arange(0, SPAN // GROUP), found)


@triton.jit
def likeliest(
    peaks: tl.tensor,
    source: tl.tensor,
    vocab: tl.tensor,
    cut: tl.tensor,
    sifted: tl.tensor,
    count: tl.tensor,
    PLACES: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPANS: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tuple:
    """For the program of one row: its `count` highest ranks in order, padded with 0, and the highest that is left."""
    GROUPS: tl.constexpr = SPANS * (SPAN // GROUP)
    group, place = tl.arange(0, PADDED * (SPAN // GROUP)), tl.arange(0, PLACES)
    left = tl.load(peaks + tl.program_id(0) * GROUPS + group, group < GROUPS, 0)
    found = tl.zeros((PLACES,), tl.int64)
    for index in range(count):
        best = tl.max(left)
        found = tl.where(place == index, best, found)
        home = token_of(best) // GROUP
        token = home * GROUP + tl.arange(0, GROUP)
        logit = load_logits(source, token, vocab, COLUMNS)
        if sifted:
            logit = sift(logit, cut)
        ranks = rank_of(logit, token)
        left = tl.where(group == home, tl.max(tl.where(ranks < best, ranks, 0)), left)
    return found, tl.max(left)
