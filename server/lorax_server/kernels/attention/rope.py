"""Before attention: the norms of queries, keys and values, RoPE, and the write to the KV cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.attention.tiles import Cache, as_stored
from lorax_server.kernels.constants import cdiv, next_power_of_2
from lorax_server.kernels.extras import Extras
from lorax_server.kernels.interface import Heads
from lorax_server.kernels.launch import Launcher, await_previous, release_next
from lorax_server.kernels.norms import NormArgument, load_gain, norm_argument, site_of
from lorax_server.kernels.records import ROW
from lorax_server.layout.batch import Batch

TILE_FEATURES = 2048  # of the heads that one program takes


@triton.jit(do_not_specialize=["lane", "query_site", "key_site"])
def rope_kernel(
    qkv: tl.tensor,
    cache: Cache,
    rows: tl.tensor,
    tables: tl.tensor,
    lane: tl.tensor,
    angles: tl.tensor,
    query_gains: tl.tensor,
    mean_squares: tl.tensor,
    extras: Extras,
    query_norm: NormArgument,
    query_site: tl.tensor,
    key_norm: NormArgument,
    key_site: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    ALL: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    POSITIONS: tl.constexpr,
    PAIRS: tl.constexpr,
    DISTANCE: tl.constexpr,
    HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Rewrites queries in place, and writes keys and values to the row's block.

    Its heads are the queries', the keys' and the values', ALL together. The first PAIRS pairs of features rotate.
    """
    HALF: tl.constexpr = cache.SIZE // 2
    release_next(PDL)
    row, d = tl.program_id(0), tl.arange(0, cache.PADDED // 2)[None, :]
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    record = rows + row * ROW.ints
    position, real = tl.load(record + ROW.position), tl.load(record + ROW.padding) == 0
    pages = tables + tl.load(record + ROW.page_lists + cache.GROUP) + lane
    page = tl.load(pages + position // cache.BLOCK * cache.LANES, real, 0)
    is_query, is_value = head < cache.QUERIES, head >= cache.QUERIES + cache.KV
    kv_head = (head - cache.QUERIES) % cache.KV
    column = tl.where(is_query, head * cache.QUERY_STRIDE, tl.where(is_value, VALUES, KEYS) + kv_head * cache.SIZE)

    first, second = d, d + HALF
    if angles is not None:
        cosines = angles + (tl.load(record + ROW.long_rope) * POSITIONS + position) * 2 * PAIRS + d
        cos, sin = tl.load(cosines, d < PAIRS, 1.0), tl.load(cosines + PAIRS, d < PAIRS, 0.0)
        if DISTANCE < HALF:  # the features past `rotary_dim` are paired up too, and go through an angle of 0
            first, second = tl.where(d < DISTANCE, d, d + DISTANCE), tl.where(d < DISTANCE, d + DISTANCE, d + HALF)
    if query_norm is not None:
        # A norm that spans the heads has weights for each.
        query_at = 0 if mean_squares is None else head * cache.SIZE
        key_at = 0 if mean_squares is None else kv_head * cache.SIZE
        of_query = d < HALF if mean_squares is None else is_query & (d < HALF)
        of_key = d < HALF if mean_squares is None else (head >= cache.QUERIES) & (d < HALF)
        low_gain = tl.where(
            is_query,
            load_gain(query_norm, extras, row, query_site, query_at + first, of_query),
            load_gain(key_norm, extras, row, key_site, key_at + first, of_key),
        )
        high_gain = tl.where(
            is_query,
            load_gain(query_norm, extras, row, query_site, query_at + second, of_query),
            load_gain(key_norm, extras, row, key_site, key_at + second, of_key),
        )

    await_previous(PDL)
    at, live = qkv + row * cache.WIDTH + column, (head < ALL) & (d < HALF) & real
    low, high = tl.load(at + first, live, 0.0).to(tl.float32), tl.load(at + second, live, 0.0).to(tl.float32)
    if query_norm is not None:
        if mean_squares is None:
            mean_square = (tl.sum(low * low + high * high, 1) / cache.SIZE)[:, None]
        else:
            mean_square = tl.load(mean_squares + row * 2 + (head >= cache.QUERIES).to(tl.int32))
        scale = tl.rsqrt(mean_square + query_norm.EPS)
        low_value, high_value = (low * scale, high * scale) if NORMS_VALUES else (low, high)
        low = tl.where(is_value, low_value, (low * scale * low_gain).to(qkv.dtype.element_ty).to(tl.float32))
        high = tl.where(is_value, high_value, (high * scale * high_gain).to(qkv.dtype.element_ty).to(tl.float32))
    if angles is not None:
        low, high = tl.where(is_value, low, low * cos - high * sin), tl.where(is_value, high, high * cos + low * sin)
    if query_gains is not None:
        gain = tl.where(is_query, tl.load(query_gains + position), 1.0)
        low, high = low * gain, high * gain
    within = ((head - cache.QUERIES) * cache.BLOCK + position % cache.BLOCK) * cache.SIZE
    stored = cache.kv + page.to(tl.int64) * cache.PAGE + within
    tl.store(at + first, low, live & is_query)
    tl.store(at + second, high, live & is_query)
    tl.store(stored + first, as_stored(low, cache, is_value), live & (head >= cache.QUERIES))
    tl.store(stored + second, as_stored(high, cache, is_value), live & (head >= cache.QUERIES))


def rope_and_store(
    launch: Launcher, qkv: Tensor, cache: Cache, heads: Heads, batch: Batch, extras: Extras, mean_squares: Tensor | None
) -> None:
    rope, columns, key_norm = heads.rope, heads.columns, heads.key_norm or heads.query_norm
    count, each = (
        heads.queries + 2 * heads.kv * (columns.keys is not None),
        min(TILE_FEATURES // cache.PADDED.value, 16),
    )
    launch(
        rope_kernel,
        (len(qkv), cdiv(count, each)),
        qkv=qkv,
        cache=cache,
        rows=batch.rows,
        tables=batch.tables,
        lane=heads.place.lane,
        angles=rope and rope.angles,
        query_gains=rope and rope.query_gains,
        mean_squares=mean_squares,
        extras=extras if heads.query_norm else None,
        query_norm=norm_argument(heads.query_norm),
        query_site=site_of(heads.query_norm),
        key_norm=norm_argument(key_norm),
        key_site=site_of(key_norm),
        KEYS=columns.keys or 0,
        VALUES=columns.values or 0,
        ALL=count,
        NORMS_VALUES=heads.norms_values,
        POSITIONS=rope.angles.shape[1] if rope else 0,
        PAIRS=rope.angles.shape[3] if rope else 0,
        DISTANCE=rope.rotary_dim // 2 if rope else 0,
        HEADS=each,
    )


@triton.jit
def mean_squares_kernel(
    qkv: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_previous(PDL)
    release_next(PDL)
    row, of_keys, column = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    width = tl.where(of_keys == 0, QUERIES, KEYS)
    x = tl.load(qkv + row * WIDTH + of_keys * QUERIES + column, column < width, 0.0).to(tl.float32)
    tl.store(out + row * 2 + of_keys, tl.sum(x * x) / width)


def mean_squares(launch: Launcher, qkv: Tensor, heads: Heads) -> Tensor:
    out, queries = qkv.new_empty(len(qkv), 2, dtype=torch.float32), heads.queries * heads.size
    launch(
        mean_squares_kernel,
        out.shape,
        qkv=qkv,
        out=out,
        WIDTH=qkv.stride(0),
        QUERIES=queries,
        KEYS=heads.kv * heads.size,
        BLOCK=next_power_of_2(queries),
    )
    return out
