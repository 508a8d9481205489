"""What the attention kernels share: their view of a layer, and the online softmax over tiles of keys."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.constants import constants, next_power_of_2
from lorax_server.kernels.interface import Heads
from lorax_server.kernels.linear.slices import tanh
from lorax_server.layout.pages import Pool

LOG2_E = tl.constexpr(math.log2(math.e))


class AttentionTiling(NamedTuple):
    """It orders sums, so it follows the chip and the model but never the batch."""

    rows: int
    keys: int  # divides KV_TILE for generated rows
    stages: int
    warps: int
    value_blocks: int = 1  # programs that share a head's values


class Cache(NamedTuple):
    """One layer's keys and values and the shape of its heads, as a kernel argument."""

    kv: Tensor
    PAGE: tl.constexpr  # elements
    BLOCK: tl.constexpr  # tokens
    GROUP: tl.constexpr  # its cache group
    LANES: tl.constexpr
    WINDOW: tl.constexpr  # 0: none
    QUERIES: tl.constexpr
    KV: tl.constexpr
    SIZE: tl.constexpr
    PADDED: tl.constexpr  # see `padded_size`
    SCALE: tl.constexpr  # of scores, for powers of two
    SQUASH: tl.constexpr  # with a soft cap, scores are `tanh(q·k * SQUASH)`; else 0
    WIDTH: tl.constexpr  # of a row of the layer's input
    QUERY_STRIDE: tl.constexpr
    GATES: tl.constexpr  # their first column; 0: none


def padded_size(heads: Heads) -> int:
    return max(next_power_of_2(heads.size), 16)


def cache_of(heads: Heads, pool: Pool, qkv: Tensor) -> Cache:
    place, columns = heads.place, heads.columns
    paging = constants(pool.layout.page_elements, pool.layout.block_tokens, place.group, place.lanes, heads.window or 0)
    shape = constants(heads.queries, heads.kv, heads.size, padded_size(heads))
    scales = constants((heads.cap or heads.scale) / math.log(2), heads.scale / heads.cap if heads.cap else 0)
    inputs = constants(qkv.stride(0), columns.query_stride, columns.gates or 0)
    return Cache(pool.kv(place, heads.kv, heads.size), *paging, *shape, *scales, *inputs)


@triton.jit
def load_queries(qkv: tl.tensor, cache: Cache, row: tl.tensor, head: tl.tensor, live: tl.tensor) -> tl.tensor:
    d = tl.arange(0, cache.PADDED)[None, :]
    return tl.load(qkv + row * cache.WIDTH + head * cache.QUERY_STRIDE + d, live & (d < cache.SIZE), 0.0)


@triton.jit
def sink_share(sinks: tl.tensor, head: tl.tensor, log_mass: tl.tensor) -> tl.tensor:
    """What is left of the softmax once the head's sink has joined it. `log_mass` is in base 2."""
    return 1.0 / (1.0 + tl.exp2(tl.load(sinks + head).to(tl.float32) * LOG2_E - log_mass))


@triton.jit
def store_result(
    qkv: tl.tensor,
    cache: Cache,
    out: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    d: tl.tensor,
    mixed: tl.tensor,
    live: tl.tensor,
) -> None:
    if cache.GATES > 0:
        gate = tl.load(qkv + row * cache.WIDTH + cache.GATES + head * cache.QUERY_STRIDE + d, live, 0.0)
        mixed *= tl.sigmoid(gate.to(tl.float32))
    tl.store(out + (row * cache.QUERIES + head) * cache.SIZE + d, mixed, live)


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
    first_value: tl.tensor,
    VALUES: tl.constexpr,
    STEP: tl.constexpr,
    BN: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """Attends over positions `start..end`. Query i sees up to `position + i * STEP`, and under a window from
    `oldest + i * STEP`. `pages` points at this layer's lane of block 0.

    Returns the weighted mean of VALUES features of the values, and the base-2 logarithm of the softmax's denominator.
    """
    BM: tl.constexpr = query.shape[0]
    WINDOWED: tl.constexpr = cache.WINDOW > 0
    # Under a window a query may see nothing of its first tiles, and a finite start lets it pass through them.
    top, mass = tl.full((BM,), -1e30 if WINDOWED else float("-inf"), tl.float32), tl.zeros((BM,), tl.float32)
    if WINDOWED:
        start = tl.maximum(start, tl.maximum(oldest, 0) // BN * BN)
    mixed, d = tl.zeros((BM, VALUES), tl.float32), tl.arange(0, cache.PADDED)[None, :]
    for first in tl.range(start, end, BN, num_stages=STAGES):
        key = tl.multiple_of(first, BN) + tl.arange(0, BN)
        block = key // cache.BLOCK
        listed, held = block * cache.BLOCK < end, key < end
        if WINDOWED:
            listed, held = listed & ((block + 1) * cache.BLOCK > oldest), held & (key >= oldest)
        page = tl.load(pages + block * cache.LANES, listed, 0).to(tl.int64)
        keys = cache.kv + (page * cache.PAGE + (kv_head * cache.BLOCK + key % cache.BLOCK) * cache.SIZE)[:, None]
        live = held[:, None] if cache.SIZE == cache.PADDED else held[:, None] & (d < cache.SIZE)
        scores = tl.dot(query, tl.trans(tl.load(keys + d, live, 0.0)), input_precision="ieee")
        if cache.SQUASH != 0:
            scores = tanh(scores * cache.SQUASH)
        if WINDOWED:
            scores = tl.where(key[None, :] >= oldest + tl.arange(0, BM)[:, None] * STEP, scores, float("-inf"))
        if STEP == 0 or first + BN - 1 > position:
            scores = tl.where(key[None, :] <= position + tl.arange(0, BM)[:, None] * STEP, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * cache.SCALE)
        weights, decay = tl.exp2(tl.fma(scores, cache.SCALE, -new_top[:, None])), tl.exp2(top - new_top)
        if VALUES == cache.PADDED:
            values = tl.load(keys + d + cache.KV * cache.BLOCK * cache.SIZE, live, 0.0)
        else:
            own = first_value + tl.arange(0, VALUES)[None, :]
            values = tl.load(keys + own + cache.KV * cache.BLOCK * cache.SIZE, held[:, None] & (own < cache.SIZE), 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        top, mass = new_top, tl.fma(mass, decay, tl.sum(weights, 1))
    if WINDOWED:
        mass = tl.where(mass == 0, 1.0, mass)  # it saw nothing, and `top` says so
    return mixed * (1.0 / mass)[:, None], top + tl.log2(mass)
