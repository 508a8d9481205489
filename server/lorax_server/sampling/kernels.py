"""Draws a token from each row of logits, with no sort and no floating-point atomic.

`process_logits` applies bias, penalties and mask, and `filters.py` finds what the filters keep. `block_argmax` picks
each span's best token, and `sample` the best of those. `accept` records the draws that count. Graphs differ only in
which of these they launch, so a row gets the same bits in all.

Draws and tables come from the host before the graph starts; anything else is read only after `await_previous`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.launch import Launcher, await_previous, release_next
from lorax_server.kernels.records import offsets
from lorax_server.layout.batch import record
from lorax_server.sampling import draws as layout
from lorax_server.sampling import noise
from lorax_server.sampling.draws import Stages, Tables
from lorax_server.sampling.filters import find_cuts
from lorax_server.sampling.spans import (
    CUT,
    DRAW,
    DRAWN,
    GROUP,
    LAST_ID,
    SPAN,
    apply_filters,
    is_filtered,
    is_processed,
    likeliest,
    load_float,
    load_logits,
    row_of,
    sizes_of,
    store_float,
    store_peaks,
    token_of,
)

MAX_ALTERNATIVES = tl.constexpr(layout.MAX_ALTERNATIVES)
MAX_TOKEN_COUNT = tl.constexpr(layout.MAX_TOKEN_COUNT)
PROCESSED_RANGE = tl.constexpr(layout.PROCESSED_RANGE)
# What a span offers: its best score with that token, and the top and mass of the logits that are reported.
# For a target, also how many of its tokens rank above that.
CANDIDATE = offsets(record("score", "token", "top", "mass", "above"))
LOWEST = tl.constexpr(-3e38)  # the top of a span that keeps nothing: -inf would make NaN of its differences
STRIDE = tl.constexpr(noise.STRIDE)
FIRST_MULTIPLIER = tl.constexpr(noise.FIRST_MULTIPLIER)
SECOND_MULTIPLIER = tl.constexpr(noise.SECOND_MULTIPLIER)
UNIFORM_BITS = tl.constexpr(noise.UNIFORM_BITS)
UNIFORM_STEP = tl.constexpr(2.0**-noise.UNIFORM_BITS)


@triton.jit
def counted(seen: tl.tensor) -> tl.tensor:
    """An entry of `Tables.token_counts`, once its token has been sampled again."""
    return tl.minimum(tl.maximum(seen, 1) + 1, MAX_TOKEN_COUNT)


@triton.jit
def process_logits_kernel(
    logits: tl.tensor,
    processed: tl.tensor,
    draws: tl.tensor,
    token_counts: tl.tensor,
    biases: tl.tensor,
    masks: tl.tensor,
    peaks: tl.tensor,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes the rows that are processed to `processed`, and the peaks of those that are filtered."""
    draw, token = draws + tl.program_id(1) * DRAW.ints, tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    processes, filters = is_processed(draw), is_filtered(draw)
    await_previous(PDL)
    release_next(PDL)
    if processes | filters:
        first, vocab, live = tl.program_id(1).to(tl.int64) * COLUMNS, tl.load(draw + DRAW.vocab), token < COLUMNS
        logit = load_logits(logits + first, token, vocab, COLUMNS)
        if processes:
            own, allowed = tl.load(draw + DRAW.slot).to(tl.int64) * COLUMNS, token < vocab
            if tl.load(draw + DRAW.biased) != 0:
                logit += tl.load(biases + own + token, live, 0.0)
            if tl.load(draw + DRAW.repetition) != 0:
                seen, repetition = (
                    tl.load(token_counts + own + token, live, 0).to(tl.int32),
                    load_float(draw + DRAW.repetition),
                )
                for back in range(tl.load(draw + DRAW.depth)):
                    draft = tl.load(draw - (back + 1) * DRAW.ints + DRAW.draft) - 1
                    seen = tl.where(token == draft, counted(seen), seen)
                logit = tl.where(seen > 0, tl.where(logit < 0, logit * repetition, logit / repetition), logit)
                penalty = (seen - 1).to(tl.float32) * load_float(draw + DRAW.frequency) + load_float(
                    draw + DRAW.presence
                )
                logit = tl.where(seen > 1, logit - penalty, logit)
            mask = tl.load(draw + DRAW.mask)
            if mask != 0:
                words = tl.load(masks + (mask - 1) * ((COLUMNS + 31) // 32) + (token >> 5), live, 0)
                allowed &= ((words >> (token & 31)) & 1) != 0
            logit = tl.where(allowed, tl.minimum(tl.maximum(logit, -PROCESSED_RANGE), PROCESSED_RANGE), float("-inf"))
            tl.store(processed + first + token, logit, live)
        if filters:
            store_peaks(peaks, logit, token)


@triton.jit
def gumbel(draw: tl.tensor, token: tl.tensor) -> tl.tensor:
    bits = tl.load((draw + DRAW.noise).to(tl.pointer_type(tl.uint64))) + token.to(tl.uint64) * STRIDE
    bits = (bits ^ (bits >> 30)) * FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 27)) * SECOND_MULTIPLIER
    bits = (bits ^ (bits >> 31)) >> (64 - UNIFORM_BITS)
    return -tl.log(-tl.log((bits.to(tl.int32).to(tl.float32) + 0.5) * UNIFORM_STEP))


@triton.jit
def reported_scale(draw: tl.tensor) -> tl.tensor:
    """What logits are multiplied by in the softmax that logprobs come from."""
    inverse_temperature = load_float(draw + DRAW.inverse_temperature)
    return tl.where((inverse_temperature > 0) & (tl.load(draw + DRAW.raw) == 0), inverse_temperature, 1.0)


@triton.jit
def block_argmax_kernel(
    logits: tl.tensor,
    processed: tl.tensor,
    draws: tl.tensor,
    cuts: tl.tensor,
    peaks: tl.tensor,
    candidates: tl.tensor,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each span's best score, with that token; and of the logits that are reported, its top, mass and peaks."""
    row, token = tl.program_id(1), tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    draw, first = draws + row * DRAW.ints, row.to(tl.int64) * COLUMNS
    vocab, inverse_temperature, scale = (
        tl.load(draw + DRAW.vocab),
        load_float(draw + DRAW.inverse_temperature),
        reported_scale(draw),
    )
    processes, filters = is_processed(draw), is_filtered(draw)
    reports_raw, alternatives = tl.load(draw + DRAW.raw) != 0, tl.load(draw + DRAW.alternatives)
    target = tl.load(draw + DRAW.target)
    await_previous(PDL)
    release_next(PDL)
    if vocab > 0:
        raw = load_logits(logits + first, token, vocab, COLUMNS)
        logit = raw
        if processes:
            logit = load_logits(processed + first, token, vocab, COLUMNS)
        if filters:
            logit = apply_filters(logit, cuts + row * CUT.ints)
        reported = tl.where(reports_raw, raw, logit)
        top = tl.maximum(tl.max(reported), LOWEST)
        # 0 * raw is NaN for a logit that is not finite, and carries that into the logprob.
        mass = tl.sum(tl.exp((reported - top) * scale) + tl.where(token < vocab, raw, 0.0) * 0.0)
        if alternatives > 0:
            store_peaks(peaks, reported, token)
        at = candidates + (row * tl.num_programs(0) + tl.program_id(0)) * CANDIDATE.ints
        if target > 0:
            own = tl.load(logits + first + target - 1)
            above = (raw > own) | ((raw == own) & (token < target - 1))
            tl.store(at + CANDIDATE.above, tl.sum(above.to(tl.int32)))
        score = logit
        if inverse_temperature > 0:
            score = logit * inverse_temperature + gumbel(draw, token)
        best = tl.max(score)
        winner = tl.min(tl.where(score == best, token, LAST_ID))
        store_float(at + CANDIDATE.score, best)
        tl.store(at + CANDIDATE.token, winner)
        store_float(at + CANDIDATE.top, top)
        store_float(at + CANDIDATE.mass, mass)


@triton.jit
def sample_kernel(
    logits: tl.tensor,
    processed: tl.tensor,
    draws: tl.tensor,
    cuts: tl.tensor,
    peaks: tl.tensor,
    candidates: tl.tensor,
    drawn: tl.tensor,
    alternatives: tl.tensor,
    ranks: tl.tensor,
    COLUMNS: tl.constexpr,
    SPANS: tl.constexpr,
    PADDED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, span = tl.program_id(0), tl.arange(0, PADDED)
    draw = draws + row * DRAW.ints
    vocab, target = tl.load(draw + DRAW.vocab), tl.load(draw + DRAW.target)
    scale, count = reported_scale(draw), tl.load(draw + DRAW.alternatives)
    not_raw = tl.load(draw + DRAW.raw) == 0
    source, filtered = (
        row_of(logits, processed, is_processed(draw) & not_raw, row, COLUMNS),
        is_filtered(draw) & not_raw,
    )
    await_previous(PDL)
    release_next(PDL)
    if vocab > 0:
        at, live = candidates + (row * SPANS + span) * CANDIDATE.ints, span < SPANS
        score = tl.where(live, tl.load(at + CANDIDATE.score, live, 0).to(tl.float32, bitcast=True), float("-inf"))
        tops = tl.where(live, tl.load(at + CANDIDATE.top, live, 0).to(tl.float32, bitcast=True), float("-inf"))
        masses, top = tl.load(at + CANDIDATE.mass, live, 0).to(tl.float32, bitcast=True), tl.max(tops)
        log_mass = tl.log(tl.sum(masses * tl.exp((tops - top) * scale)))
        winner = tl.min(tl.where(score == tl.max(score), tl.load(at + CANDIDATE.token, live, LAST_ID), LAST_ID))
        token = tl.where(target > 0, target - 1, tl.where(winner < vocab, winner, 0))
        tl.store(drawn + row * DRAWN.ints + DRAWN.token, token)
        store_float(drawn + row * DRAWN.ints + DRAWN.logprob, (tl.load(source + token) - top) * scale - log_mass)
        if target > 0:
            tl.store(ranks + row, 1 + tl.sum(tl.load(at + CANDIDATE.above, live, 0)))
        if count > 0:
            sort_keys, _ = likeliest(
                peaks, source, vocab, cuts + row * CUT.ints, filtered, count, MAX_ALTERNATIVES, COLUMNS, SPANS, PADDED
            )
            out, others = (
                alternatives + (row * MAX_ALTERNATIVES + tl.arange(0, MAX_ALTERNATIVES)) * DRAWN.ints,
                token_of(sort_keys),
            )
            tl.store(out + DRAWN.token, others)
            store_float(
                out + DRAWN.logprob, (tl.load(source + others, sort_keys > 0, float("-inf")) - top) * scale - log_mass
            )


@triton.jit
def accept_kernel(
    draws: tl.tensor,
    drawn: tl.tensor,
    last_tokens: tl.tensor,
    token_counts: tl.tensor,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The program of a chunk's first draw goes through those that count, so that no two write to one slot."""
    row = tl.program_id(0)
    draw = draws + row * DRAW.ints
    slot, penalised = tl.load(draw + DRAW.slot), tl.load(draw + DRAW.repetition) != 0
    counts = (tl.load(draw + DRAW.vocab) > 0) & ((tl.load(draw + DRAW.target) | tl.load(draw + DRAW.depth)) == 0)
    await_previous(PDL)
    while counts:
        token = tl.load(drawn + row * DRAWN.ints + DRAWN.token)
        tl.store(last_tokens + slot, token)
        if penalised:
            seen = token_counts + slot.to(tl.int64) * COLUMNS + token
            tl.store(seen, counted(tl.load(seen).to(tl.int32)).to(tl.int16))
        counts = tl.load(draws + row * DRAW.ints + DRAW.draft) == token + 1
        row += 1


def sample(launch: Launcher, logits: Tensor, draws: Tensor, stages: Stages, tables: Tables) -> None:
    rows, columns = logits.shape
    spans, padded = sizes_of(columns)
    cuts, candidates = draws.new_empty(rows, CUT.ints), draws.new_empty(rows, spans, CANDIDATE.ints)
    peaks = draws.new_empty(rows, spans * SPAN.value // GROUP.value, dtype=torch.int64)
    processes = stages >= Stages.SHORTLIST
    processed = torch.empty_like(logits) if processes else logits
    shared = {"logits": logits, "processed": processed, "draws": draws, "peaks": peaks, "COLUMNS": columns}
    if processes:
        settings = {"token_counts": tables.token_counts, "biases": tables.biases, "masks": tables.masks}
        launch(process_logits_kernel, (spans, rows), **shared, **settings)
        find_cuts(launch, logits, processed, draws, cuts, peaks, stages)
    launch(block_argmax_kernel, (spans, rows), **shared, cuts=cuts, candidates=candidates)
    launch(
        sample_kernel,
        (rows,),
        **shared,
        cuts=cuts,
        candidates=candidates,
        drawn=tables.drawn,
        alternatives=tables.alternatives,
        ranks=tables.ranks,
        SPANS=spans,
        PADDED=padded,
        num_warps=1,
    )
    by_slot = {"last_tokens": tables.last_tokens, "token_counts": tables.token_counts}
    launch(accept_kernel, (rows,), draws=draws, drawn=tables.drawn, **by_slot, COLUMNS=columns, num_warps=1)
