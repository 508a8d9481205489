"""Finds each filtered row's cut: the thresholds under which its tokens are dropped. With no sort, and exactly.

A small top-k, and the top-p within it, come from a list of the likeliest tokens. Any other threshold is searched for,
four bits of the key at a time: `tally` weighs what lies above each of 16 candidates, and `narrow` keeps the highest
candidate that still has enough above it.
"""

import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.launch import Launcher, await_previous, release_next
from lorax_server.sampling import draws as layout
from lorax_server.sampling.draws import Stages
from lorax_server.sampling.spans import (
    CUT,
    DRAW,
    SPAN,
    above_thresholds,
    is_filtered,
    is_processed,
    likeliest,
    load_float,
    load_logits,
    load_threshold,
    nearness,
    ordered,
    row_of,
    sizes_of,
    store_float,
    token_of,
)

SHORTLIST = tl.constexpr(layout.SHORTLIST)
FIRST_SHIFT = tl.constexpr(28)


@triton.jit
def count_equal(source: tl.tensor, value: tl.tensor, vocab: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    counts = tl.zeros((512,), tl.int32)
    for start in range(0, COLUMNS, 512):
        counts += (load_logits(source, start + tl.arange(0, 512), vocab, COLUMNS) == value).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def shortlist_kernel(
    logits: tl.tensor,
    processed: tl.tensor,
    draws: tl.tensor,
    cuts: tl.tensor,
    peaks: tl.tensor,
    COLUMNS: tl.constexpr,
    SPANS: tl.constexpr,
    PADDED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Begins each cut. A threshold that is still to be searched for, or is not asked for, is 0."""
    row = tl.program_id(0)
    draw, cut = draws + row * DRAW.ints, cuts + row * CUT.ints
    wanted = is_filtered(draw)
    await_previous(PDL)
    release_next(PDL)
    if wanted:
        source, vocab = row_of(logits, processed, is_processed(draw), row, COLUMNS), tl.load(draw + DRAW.vocab)
        top_k, top_p = tl.load(draw + DRAW.top_k), load_float(draw + DRAW.top_p)
        inverse_temperature, gap = load_float(draw + DRAW.inverse_temperature), load_float(draw + DRAW.min_p_gap)
        listed = (top_k > 0) & (top_k <= SHORTLIST)
        sort_keys, following = likeliest(
            peaks, source, vocab, cut, False, tl.where(listed, top_k, 1), SHORTLIST, COLUMNS, SPANS, PADDED
        )
        logit = tl.load(source + token_of(sort_keys), sort_keys > 0, float("-inf"))
        top, last = tl.max(logit), tl.min(tl.where(sort_keys > 0, logit, float("inf")))
        threshold = last
        if listed & (top_p > 0):
            weight = tl.exp((logit - top) * inverse_temperature)
            total = tl.sum(weight)
            if following >> 31 == ordered(last).to(tl.int64):
                # Top-k also keeps the tokens that tie with its last, so they share in the mass.
                unlisted = count_equal(source, last, vocab, COLUMNS) - tl.sum((logit == last).to(tl.int32))
                total += unlisted.to(tl.float32) * tl.exp((last - top) * inverse_temperature)
            threshold = tl.max(tl.where(tl.cumsum(weight, 0) >= total * top_p, logit, last))
        tl.store(cut + CUT.top_k, tl.where(listed, ordered(threshold).to(tl.int32, bitcast=True), 0))
        tl.store(cut + CUT.top_p, 0)
        tl.store(cut + CUT.typical_p, 0)
        tl.store(cut + CUT.min_p, tl.where(gap > 0, ordered(top - gap).to(tl.int32, bitcast=True), 0))
        store_float(cut + CUT.top, top)
        tl.store(cut + CUT.centre, 0)


@triton.jit
def is_searched(draw: tl.tensor, THRESHOLD: tl.constexpr) -> tl.tensor:
    top_k = tl.load(draw + DRAW.top_k)
    if CUT.top_k == THRESHOLD:
        return top_k > SHORTLIST
    elif CUT.top_p == THRESHOLD:
        return (tl.load(draw + DRAW.top_p) != 0) & ((top_k == 0) | (top_k > SHORTLIST))
    else:
        return tl.load(draw + DRAW.typical_p) != 0


@triton.jit
def centre_kernel(
    logits: tl.tensor,
    processed: tl.tensor,
    draws: tl.tensor,
    cuts: tl.tensor,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The mean, measured from the top, of the logits that the other filters keep."""
    row = tl.program_id(0)
    draw, cut = draws + row * DRAW.ints, cuts + row * CUT.ints
    wanted = is_searched(draw, CUT.typical_p)
    await_previous(PDL)
    release_next(PDL)
    if wanted:
        source, vocab = row_of(logits, processed, is_processed(draw), row, COLUMNS), tl.load(draw + DRAW.vocab)
        top, inverse_temperature = load_float(cut + CUT.top), load_float(draw + DRAW.inverse_temperature)
        masses, moments = tl.zeros((2 * SPAN,), tl.float32), tl.zeros((2 * SPAN,), tl.float32)
        for start in range(0, COLUMNS, 2 * SPAN):
            logit = load_logits(source, start + tl.arange(0, 2 * SPAN), vocab, COLUMNS)
            weight = tl.where(above_thresholds(logit, cut), tl.exp((logit - top) * inverse_temperature), 0.0)
            masses += weight
            moments += weight * tl.where(weight > 0, logit - top, 0.0)
        store_float(cut + CUT.centre, tl.sum(moments) / tl.sum(masses))


@triton.jit(do_not_specialize=["shift"])
def tally_kernel(
    logits: tl.tensor,
    processed: tl.tensor,
    draws: tl.tensor,
    cuts: tl.tensor,
    tallies: tl.tensor,
    shift: tl.tensor,
    THRESHOLD: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(1)
    draw, cut, span = draws + row * DRAW.ints, cuts + row * CUT.ints, row * tl.num_programs(0) + tl.program_id(0)
    wanted = is_searched(draw, THRESHOLD)
    await_previous(PDL)
    release_next(PDL)
    if wanted:
        threshold = load_threshold(cut, THRESHOLD)
        # Soon most spans have nothing between the last round's chosen candidate and the next. Their tallies are known.
        chosen = ((threshold >> shift.to(tl.uint32) >> 4) & 15).to(tl.int32)
        known = (shift < FIRST_SHIFT) & (chosen < 15)
        settled = tl.load(tallies + span * 16 + chosen, known, 0.0)
        known &= settled == tl.load(tallies + span * 16 + chosen + 1, known, 0.0)
        tl.debug_barrier()
        digit = tl.arange(0, 16)
        if known:
            tl.store(tallies + span * 16 + digit, settled + tl.zeros((16,), tl.float32))
        else:
            source, vocab = row_of(logits, processed, is_processed(draw), row, COLUMNS), tl.load(draw + DRAW.vocab)
            logit = load_logits(source, tl.program_id(0) * SPAN + tl.arange(0, SPAN), vocab, COLUMNS)
            key = ordered(logit)
            if CUT.top_k == THRESHOLD:
                weight = tl.where(logit > float("-inf"), 1.0, 0.0)
            else:
                weight = tl.exp((logit - load_float(cut + CUT.top)) * load_float(draw + DRAW.inverse_temperature))
                if CUT.top_p == THRESHOLD:
                    weight = tl.where(key >= load_threshold(cut, CUT.top_k), weight, 0.0)
                else:
                    weight, key = tl.where(above_thresholds(logit, cut), weight, 0.0), nearness(logit, cut)
            candidates = threshold + (digit.to(tl.uint32) << shift.to(tl.uint32))
            above = tl.sum(tl.where(key[None, :] >= candidates[:, None], weight[None, :], 0.0), 1)
            tl.store(tallies + span * 16 + digit, above)


@triton.jit(do_not_specialize=["shift"])
def narrow_kernel(
    draws: tl.tensor,
    cuts: tl.tensor,
    tallies: tl.tensor,
    shift: tl.tensor,
    THRESHOLD: tl.constexpr,
    SPANS: tl.constexpr,
    PADDED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    row, span, digit = tl.program_id(0), tl.arange(0, PADDED), tl.arange(0, 16)
    draw, cut = draws + row * DRAW.ints, cuts + row * CUT.ints
    wanted = is_searched(draw, THRESHOLD)
    await_previous(PDL)
    if wanted:
        above = tl.load(tallies + (row * SPANS + span)[:, None] * 16 + digit[None, :], (span < SPANS)[:, None], 0.0)
        totals = tl.sum(above, 0)
        if CUT.top_k == THRESHOLD:
            goal = tl.load(draw + DRAW.top_k).to(tl.float32)
        elif shift == FIRST_SHIFT:
            goal = tl.max(totals) * load_float(draw + (DRAW.top_p if CUT.top_p == THRESHOLD else DRAW.typical_p))
            store_float(cut + CUT.goal, goal)
        else:
            goal = load_float(cut + CUT.goal)
        chosen = tl.max(tl.where((totals >= goal) & (totals > 0), digit, 0))
        threshold = tl.load(cut + THRESHOLD)
        tl.debug_barrier()
        tl.store(cut + THRESHOLD, threshold | (chosen << shift))


def find_cuts(
    launch: Launcher, logits: Tensor, processed: Tensor, draws: Tensor, cuts: Tensor, peaks: Tensor, stages: Stages
) -> None:
    """`peaks` must be those of the processed logits."""
    rows, columns = logits.shape
    spans, padded = sizes_of(columns)
    tallies = logits.new_empty(rows, spans, 16)
    shared = {"logits": logits, "processed": processed, "draws": draws, "cuts": cuts, "COLUMNS": columns}

    def search(threshold: int) -> None:
        for shift in range(FIRST_SHIFT.value, -1, -4):
            searched = {"tallies": tallies, "shift": shift, "THRESHOLD": threshold}
            launch(tally_kernel, (spans, rows), **shared, **searched)
            launch(narrow_kernel, (rows,), draws=draws, cuts=cuts, **searched, SPANS=spans, PADDED=padded)

    launch(shortlist_kernel, (rows,), **shared, peaks=peaks, SPANS=spans, PADDED=padded, num_warps=1)
    if stages >= Stages.ALL:
        search(CUT.top_k)
    if stages >= Stages.NUCLEUS:
        search(CUT.top_p)
    if stages >= Stages.ALL:
        launch(centre_kernel, (rows,), **shared, num_warps=8)
        search(CUT.typical_p)
