"""Causal attention over KV blocks in the pool, with rotary positions, and optionally a window and a soft cap.

Prompt tokens and generated tokens take different kernels, and each always takes its own:

- A prompt row walks its context in tiles at absolute positions. A tile that it may not see changes nothing, so its
  bits do not depend on where its chunk began.
- A generated row's context is cut into parts by its own length. Each part is a program, and `merge` joins them.

Loads are masked, since the unwritten end of a block may hold NaN.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels import batch as sizes
from lorax_server.kernels.arguments import cdiv, constants, next_power_of_2
from lorax_server.kernels.batch import Batch
from lorax_server.kernels.launch import Launcher, await_previous, release_next, stay_for_previous
from lorax_server.kernels.norms import NormArgument, load_gain, norm_arguments
from lorax_server.kernels.operands import Heads
from lorax_server.kernels.paged import Extras
from lorax_server.kernels.slices import tanh

MAX_PARTS = tl.constexpr(sizes.MAX_PARTS)


class AttentionTiling(NamedTuple):
    """It orders sums, so it follows the chip and the model but never the batch."""

    rows: int
    keys: int  # divides KV_TILE for generated rows
    stages: int
    warps: int


class Cache(NamedTuple):
    """One layer's keys and values and the shape of its heads, as a kernel argument."""

    kv: Tensor
    PAGE: tl.constexpr  # elements
    BLOCK: tl.constexpr  # tokens
    QUERIES: tl.constexpr
    KV: tl.constexpr
    SIZE: tl.constexpr
    PADDED: tl.constexpr  # see `padded_size`
    SCALE: tl.constexpr  # of scores, for powers of two
    SQUASH: tl.constexpr  # with a soft cap, scores are `tanh(product * SQUASH)`; else 0


@triton.jit(do_not_specialize=["query_site", "key_site"])
def rotate_kernel(
    qkv: tl.tensor,
    cache: Cache,
    rows: tl.tensor,
    rotary: tl.tensor,
    extras: Extras,
    query_norm: NormArgument,
    query_site: tl.tensor,
    key_norm: NormArgument,
    key_site: tl.tensor,
    POSITIONS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Norms and rotates queries in place, and writes keys likewise, and plain values, to the row's block."""
    HALF: tl.constexpr = cache.SIZE // 2
    ALL: tl.constexpr = cache.QUERIES + 2 * cache.KV
    release_next(HOPPER)
    row, d = tl.program_id(1), tl.arange(0, cache.PADDED // 2)[None, :]
    head = tl.program_id(0) * HEADS + tl.arange(0, HEADS)[:, None]
    position, page, angle_set = tl.load(rows + row * 4 + 1), tl.load(rows + row * 4 + 2), tl.load(rows + row * 4 + 3)
    angles = rotary + (angle_set * POSITIONS + position) * cache.SIZE + d
    cos, sin = tl.load(angles, d < HALF), tl.load(angles + HALF, d < HALF)
    first, second = d, d + HALF
    if PAIRS > 0 and PAIRS < HALF:  # the features that do not turn are paired up too, and go through an angle of 0
        first, second = tl.where(d < PAIRS, d, d + PAIRS), tl.where(d < PAIRS, d + PAIRS, d + HALF)
    is_query, turned = head < cache.QUERIES, head < cache.QUERIES + cache.KV
    if query_norm is not None:
        low_gain = tl.where(
            is_query,
            load_gain(query_norm, extras, row, query_site, first, d < HALF),
            load_gain(key_norm, extras, row, key_site, first, d < HALF),
        )
        high_gain = tl.where(
            is_query,
            load_gain(query_norm, extras, row, query_site, second, d < HALF),
            load_gain(key_norm, extras, row, key_site, second, d < HALF),
        )
    await_previous(HOPPER)
    at, live = qkv + (row * ALL + head) * cache.SIZE, (head < ALL) & (d < HALF) & (page >= 0)
    low, high = tl.load(at + first, live, 0.0).to(tl.float32), tl.load(at + second, live, 0.0).to(tl.float32)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / cache.SIZE + query_norm.EPS)[:, None]
        low = tl.where(turned, (low * scale * low_gain).to(qkv.dtype.element_ty).to(tl.float32), low)
        high = tl.where(turned, (high * scale * high_gain).to(qkv.dtype.element_ty).to(tl.float32), high)
    low, high = tl.where(turned, low * cos - high * sin, low), tl.where(turned, high * cos + low * sin, high)
    within = ((head - cache.QUERIES) * cache.BLOCK + position % cache.BLOCK) * cache.SIZE
    stored = cache.kv + page.to(tl.int64) * cache.PAGE + within
    tl.store(at + first, low, live & is_query)
    tl.store(at + second, high, live & is_query)
    tl.store(stored + first, low, live & (head >= cache.QUERIES))
    tl.store(stored + second, high, live & (head >= cache.QUERIES))


@triton.jit
def load_queries(qkv: tl.tensor, cache: Cache, row: tl.tensor, head: tl.tensor, live: tl.tensor) -> tl.tensor:
    d = tl.arange(0, cache.PADDED)[None, :]
    return tl.load(qkv + (row * (cache.QUERIES + 2 * cache.KV) + head) * cache.SIZE + d, live & (d < cache.SIZE), 0.0)


@triton.jit
def attend_range(
    cache: Cache,
    pages: tl.tensor,
    kv_head: tl.tensor,
    query: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    position: tl.tensor,
    oldest: tl.tensor,
    STEP: tl.constexpr,
    BN: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """Attends over positions `start..end`. Query i sees from `oldest + i * STEP` to `position + i * STEP`.

    Returns the values' weighted mean, and the base-2 logarithm of the softmax's denominator.
    """
    BM: tl.constexpr = query.shape[0]
    # Under a window a query may see nothing of its first tiles, and a finite start lets it pass through them.
    top, mass = tl.full((BM,), float("-inf") if oldest is None else -1e30, tl.float32), tl.zeros((BM,), tl.float32)
    if oldest is not None:
        start = tl.maximum(start, tl.maximum(oldest, 0) // BN * BN)
    mixed, d = tl.zeros((BM, cache.PADDED), tl.float32), tl.arange(0, cache.PADDED)[None, :]
    for first in tl.range(start, end, BN, num_stages=STAGES):
        key = tl.multiple_of(first, BN) + tl.arange(0, BN)
        page = tl.load(pages + key // cache.BLOCK, key // cache.BLOCK * cache.BLOCK < end, 0).to(tl.int64)
        at = cache.kv + (page * cache.PAGE + (kv_head * cache.BLOCK + key % cache.BLOCK) * cache.SIZE)[:, None] + d
        live = (key < end)[:, None] if cache.SIZE == cache.PADDED else (key < end)[:, None] & (d < cache.SIZE)
        scores = tl.dot(query, tl.trans(tl.load(at, live, 0.0)), input_precision="ieee")
        if cache.SQUASH != 0:
            scores = tanh(scores * cache.SQUASH)
        if oldest is not None:
            scores = tl.where(key[None, :] >= oldest + tl.arange(0, BM)[:, None] * STEP, scores, float("-inf"))
        if STEP == 0 or first + BN - 1 > position:
            scores = tl.where(key[None, :] <= position + tl.arange(0, BM)[:, None] * STEP, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * cache.SCALE)
        weights, decay = tl.exp2(tl.fma(scores, cache.SCALE, -new_top[:, None])), tl.exp2(top - new_top)
        values = tl.load(at + cache.KV * cache.BLOCK * cache.SIZE, live, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        top, mass = new_top, tl.fma(mass, decay, tl.sum(weights, 1))
    if oldest is not None:
        mass = tl.where(mass == 0, 1.0, mass)  # it saw nothing, and `top` says so
    return mixed * (1.0 / mass)[:, None], top + tl.log2(mass)


@triton.jit(do_not_specialize=["window"])
def prompt_kernel(
    qkv: tl.tensor,
    cache: Cache,
    counts: tl.tensor,
    items: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    window: tl.tensor,
    PIECES: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    STAGES: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    head, count = tl.program_id(0), tl.load(counts)
    await_previous(HOPPER)
    release_next(HOPPER)
    for piece in range(tl.program_id(1), count * PIECES, tl.num_programs(1)):
        item, skipped = items + piece // PIECES * 4, piece % PIECES * BM
        size = tl.minimum(tl.load(item + 1) - skipped, BM)
        if size > 0:
            m, d = tl.arange(0, BM)[:, None], tl.arange(0, cache.PADDED)[None, :]
            row, start, pages = tl.load(item) + skipped + m, tl.load(item + 2) + skipped, tables + tl.load(item + 3)
            query, kv_head = load_queries(qkv, cache, row, head, m < size), head // (cache.QUERIES // cache.KV)
            oldest = None if window is None else start - window + 1
            mixed, _ = attend_range(cache, pages, kv_head, query, 0, start + size, start, oldest, 1, BN, STAGES)
            at = out + (row * cache.QUERIES + head) * cache.SIZE + d
            tl.store(at, mixed, (m < size) & (d < cache.SIZE))


@triton.jit(do_not_specialize=["window"])
def part_kernel(
    qkv: tl.tensor,
    cache: Cache,
    counts: tl.tensor,
    parts: tl.tensor,
    tables: tl.tensor,
    part_out: tl.tensor,
    part_mass: tl.tensor,
    rows: tl.tensor,
    window: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    STAGES: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """The query heads that share a KV head are the rows of one tile."""
    GROUP: tl.constexpr = cache.QUERIES // cache.KV
    release_next(HOPPER)
    kv_head, count = tl.program_id(0), tl.load(counts + 1)
    member, d = tl.arange(0, BM), tl.arange(0, cache.PADDED)[None, :]
    head, live = kv_head * GROUP + member, member < GROUP
    for part in range(tl.program_id(1), count, tl.num_programs(1)):
        row, start, end = tl.load(parts + part * 4), tl.load(parts + part * 4 + 1), tl.load(parts + part * 4 + 2)
        pages = tables + tl.load(parts + part * 4 + 3)
        oldest = None if window is None else tl.load(rows + row * 4 + 1) - window + 1
        await_previous(HOPPER)
        query = load_queries(qkv, cache, row, head[:, None], live[:, None])
        mixed, log_mass = attend_range(cache, pages, kv_head, query, start, end, end - 1, oldest, 0, BN, STAGES)
        at = part * cache.QUERIES + head
        tl.store(part_out + at[:, None] * cache.PADDED + d, mixed, live[:, None])
        tl.store(part_mass + at, log_mass, live)
    stay_for_previous(HOPPER)


@triton.jit
def merge_kernel(
    cache: Cache,
    counts: tl.tensor,
    generated: tl.tensor,
    part_out: tl.tensor,
    part_mass: tl.tensor,
    out: tl.tensor,
    HOPPER: tl.constexpr,
) -> None:
    release_next(HOPPER)
    head = tl.program_id(0)
    for index in range(tl.program_id(1), tl.load(counts + 2), tl.num_programs(1)):
        entry = generated + index * 4
        row, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        await_previous(HOPPER)
        part, d = tl.arange(0, MAX_PARTS), tl.arange(0, cache.PADDED)
        at = (first + part) * cache.QUERIES + head
        log_mass = tl.load(part_mass + at, part < count, float("-inf"))
        outs = tl.load(part_out + at[:, None] * cache.PADDED + d[None, :], (part < count)[:, None], 0.0)
        weights = tl.exp2(log_mass - tl.max(log_mass))
        mixed = tl.sum(outs * weights[:, None], 0) / tl.sum(weights)
        tl.store(out + (row * cache.QUERIES + head) * cache.SIZE + d, mixed, d < cache.SIZE)
    stay_for_previous(HOPPER)


def padded_size(heads: Heads) -> int:
    return max(next_power_of_2(heads.size), 16)


def attend(
    launch: Launcher,
    qkv: Tensor,
    kv: Tensor,
    heads: Heads,
    batch: Batch,
    extras: Extras | None,
    prompt: AttentionTiling,
    part: AttentionTiling,
) -> Tensor:
    rows, padded = len(qkv), padded_size(heads)
    scales = ((heads.cap or heads.scale) / math.log(2), heads.scale / heads.cap if heads.cap else 0)
    cache = Cache(kv, *constants(kv.stride(0), kv.shape[3], heads.queries, heads.kv, heads.size, padded, *scales))
    out = qkv.new_empty(rows, heads.queries * heads.size)
    launch(
        rotate_kernel,
        (cdiv(heads.queries + 2 * heads.kv, 16), rows),
        *(qkv, cache, batch.rows, heads.rotary, extras if heads.query_norm else None),
        *(*norm_arguments(heads.query_norm), *norm_arguments(heads.key_norm)),
        *(heads.rotary.shape[1], heads.turned // 2, 16),
    )

    if batch.shape.prompts:
        # Room for the usual step; programs loop when a step has more items.
        items, pieces = min(len(batch.prompt_items), rows // sizes.PROMPT_ROWS + 8), sizes.PROMPT_ROWS // prompt.rows
        launch(
            prompt_kernel,
            (heads.queries, items * pieces),
            *(qkv, cache, batch.counts, batch.prompt_items, batch.tables, out, heads.window),
            *(pieces, prompt.rows, prompt.keys, prompt.stages),
            num_warps=prompt.warps,
        )

    part_out = qkv.new_empty(len(batch.parts), heads.queries, padded, dtype=torch.float32)
    part_mass = qkv.new_empty(len(batch.parts), heads.queries, dtype=torch.float32)
    launch(
        part_kernel,
        (heads.kv, min(max(4 * len(batch.generated), 2 * sizes.MAX_PARTS), 512)),
        *(qkv, cache, batch.counts, batch.parts, batch.tables, part_out, part_mass, batch.rows, heads.window),
        *(part.rows, part.keys, part.stages),
        num_warps=part.warps,
    )
    launch(
        merge_kernel,
        (heads.queries, min(len(batch.generated), 64)),
        *(cache, batch.counts, batch.generated, part_out, part_mass, out),
        num_warps=1,
    )
    return out
