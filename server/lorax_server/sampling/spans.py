"""What the sampling kernels share: reading a draw and its logits, and ranking tokens.

A row of logits is cut into fixed *spans*, one program each, whose results are joined in order. A token's *sort key* is
one integer that is higher for a higher logit and, among equals, for a lower id. A *peak* is the highest sort key in a
group of tokens, so the likeliest few can be found by reading only their groups.
"""

import triton
import triton.language as tl

from lorax_server.kernels.constants import cdiv, next_power_of_2
from lorax_server.kernels.records import offsets
from lorax_server.layout.batch import record
from lorax_server.sampling import draws

SPAN = tl.constexpr(2048)
GROUP = tl.constexpr(256)
LAST_ID = tl.constexpr(2**31 - 1)
DRAW, DRAWN = offsets(draws.DRAW), offsets(draws.DRAWN)

# A filtered row's *cut*. The thresholds are `ordered` keys: of logits, or for typical-p of their `nearness`.
CUT = offsets(record("top_k", "top_p", "typical_p", "min_p", "top", "centre", "goal"))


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
def is_processed(draw: tl.tensor) -> tl.tensor:
    return (tl.load(draw + DRAW.biased) | tl.load(draw + DRAW.repetition) | tl.load(draw + DRAW.mask)) != 0


@triton.jit
def is_filtered(draw: tl.tensor) -> tl.tensor:
    return (
        tl.load(draw + DRAW.top_k)
        | tl.load(draw + DRAW.top_p)
        | tl.load(draw + DRAW.min_p_gap)
        | tl.load(draw + DRAW.typical_p)
    ) != 0


@triton.jit
def row_of(
    logits: tl.tensor, processed: tl.tensor, takes_processed: tl.tensor, row: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    return tl.where(takes_processed, processed, logits) + row.to(tl.int64) * COLUMNS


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
def load_threshold(cut: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    return tl.load(cut + WHICH).to(tl.uint32, bitcast=True)


@triton.jit
def above_thresholds(logit: tl.tensor, cut: tl.tensor) -> tl.tensor:
    threshold = tl.maximum(
        tl.maximum(load_threshold(cut, CUT.top_k), load_threshold(cut, CUT.top_p)), load_threshold(cut, CUT.min_p)
    )
    return ordered(logit) >= threshold


@triton.jit
def nearness(logit: tl.tensor, cut: tl.tensor) -> tl.tensor:
    """A token's surprise differs from the entropy by as much as its logit does from their mean, the centre."""
    return ordered(0.0 - tl.abs(logit - load_float(cut + CUT.top) - load_float(cut + CUT.centre)))


@triton.jit
def apply_filters(logit: tl.tensor, cut: tl.tensor) -> tl.tensor:
    kept = above_thresholds(logit, cut) & (nearness(logit, cut) >= load_threshold(cut, CUT.typical_p))
    return tl.where(kept, logit, float("-inf"))


@triton.jit
def sort_key_of(logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    """0 for a token that has no chance."""
    sort_key = (ordered(logit).to(tl.int64) << 31) | (token ^ LAST_ID).to(tl.int64)
    return tl.where(logit > float("-inf"), sort_key, 0)


@triton.jit
def token_of(sort_key: tl.tensor) -> tl.tensor:
    return tl.where(sort_key > 0, (sort_key & LAST_ID).to(tl.int32) ^ LAST_ID, 0)


@triton.jit
def store_peaks(peaks: tl.tensor, logit: tl.tensor, token: tl.tensor) -> None:
    """For the program of one span."""
    span = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    found = tl.max(tl.reshape(sort_key_of(logit, token), (SPAN // GROUP, GROUP)), 1)
    tl.store(peaks + span * (SPAN // GROUP) + tl.arange(0, SPAN // GROUP), found)


@triton.jit
def likeliest(
    peaks: tl.tensor,
    source: tl.tensor,
    vocab: tl.tensor,
    cut: tl.tensor,
    filtered: tl.tensor,
    count: tl.tensor,
    PLACES: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPANS: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tuple:
    """For one row's program: its `count` highest sort keys in order, padded with 0, and the highest that is left."""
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
        if filtered:
            logit = apply_filters(logit, cut)
        sort_keys = sort_key_of(logit, token)
        left = tl.where(group == home, tl.max(tl.where(sort_keys < best, sort_keys, 0)), left)
    return found, tl.max(left)
