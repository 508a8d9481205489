"""What the attention kernels share: their view of a layer, and the online softmax over tiles of keys."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.constants import constants, next_power_of_2
from lorax_server.kernels.interface import Heads
from lorax_server.kernels.launch import Chip
from lorax_server.kernels.linear.slices import tanh
from lorax_server.layout import fp8_weight
from lorax_server.layout.pages import Pool

LOG2_E, FP8_MAX = tl.constexpr(math.log2(math.e)), tl.constexpr(fp8_weight.FP8_MAX)


class AttentionTiling(NamedTuple):
    """All but `stages` and `programs` order sums, so they follow the chip and the model but never the batch."""

    rows: int
    keys: int  # divides KV_TILE for generated rows
    stages: int
    warps: int
    value_blocks: int = 1  # programs that share a head's values
    specialised: bool = False  # whether it is for `prefill_hopper.py`
    programs: int = 0  # of split-KV decode, for each KV head
    reduced: int = 0  # splits that its reduction loads at a time


class Cache(NamedTuple):
    """One layer's keys and values and the shape of its heads, as a kernel argument."""

    kv: Tensor  # as bytes, if FP8
    scales: Tensor  # `Heads.kv_scales`; `kv` again, if not FP8
    FP8: tl.constexpr
    CONVERTS: tl.constexpr  # whether the GPU has instructions for FP8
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


def cache_of(heads: Heads, pool: Pool, qkv: Tensor, chip: Chip) -> Cache:
    place, columns, fp8 = heads.place, heads.columns, heads.kv_scales is not None
    kv = pool.kv(place, heads.kv, heads.size)
    kv = kv.view(torch.int8) if fp8 else kv
    coding = kv if heads.kv_scales is None else heads.kv_scales, *constants(fp8, fp8 and chip.fp8)
    paging = constants(kv.stride(0), pool.layout.block_tokens, place.group, place.lanes, heads.window or 0)
    shape = constants(heads.queries, heads.kv, heads.size, padded_size(heads))
    scales = constants((heads.cap or heads.scale) / math.log(2), heads.scale / heads.cap if heads.cap else 0)
    inputs = constants(qkv.stride(0), columns.query_stride, columns.gates or 0)
    return Cache(kv, *coding, *paging, *shape, *scales, *inputs)


@triton.jit
def as_stored(x: tl.tensor, cache: Cache, is_value: tl.tensor) -> tl.tensor:
    """To FP8 by integer arithmetic, which any GPU can do. It rounds to the nearest even code, and saturates."""
    if cache.FP8:
        size = tl.minimum(tl.abs(x / tl.load(cache.scales + is_value.to(tl.int32))), FP8_MAX)
        bits = (size * 2.0**-120).to(tl.int32, bitcast=True)  # which now has the exponent of an e4m3
        return (((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) | (x.to(tl.int32, bitcast=True) >> 24 & 0x80)).to(tl.int8)
    else:
        return x


@triton.jit
def load_stored(at: tl.tensor, live: tl.tensor, cache: Cache) -> tl.tensor:
    """FP8 becomes float16, which is the cheapest to convert it to, and is not yet scaled."""
    stored = tl.load(at, live, 0)
    if cache.CONVERTS:
        return stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif cache.FP8:
        return (stored.to(tl.int16) << 7 & ~0x4000).to(tl.int16).to(tl.float16, bitcast=True) * 256
    else:
        return stored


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
    TO_VALUES: tl.constexpr = cache.KV * cache.BLOCK * cache.SIZE
    # Under a window a query may see nothing of its first tiles, and a finite start lets it pass through them.
    top, mass = tl.full((BM,), -1e30 if WINDOWED else float("-inf"), tl.float32), tl.zeros((BM,), tl.float32)
    if WINDOWED:
        start = tl.maximum(start, tl.maximum(oldest, 0) // BN * BN)
    mixed, d = tl.zeros((BM, VALUES), tl.float32), tl.arange(0, cache.PADDED)[None, :]
    if cache.FP8:
        query, key_scale = query.to(tl.float16), tl.load(cache.scales)
    for first in tl.range(start, end, BN, num_stages=STAGES):
        key = tl.multiple_of(first, BN) + tl.arange(0, BN)
        block = key // cache.BLOCK
        listed, held = block * cache.BLOCK < end, key < end
        if WINDOWED:
            listed, held = listed & ((block + 1) * cache.BLOCK > oldest), held & (key >= oldest)
        page = tl.load(pages + block * cache.LANES, listed, 0).to(tl.int64)
        keys = cache.kv + (page * cache.PAGE + (kv_head * cache.BLOCK + key % cache.BLOCK) * cache.SIZE)[:, None]
        live = held[:, None] if cache.SIZE == cache.PADDED else held[:, None] & (d < cache.SIZE)
        scores = tl.dot(query, tl.trans(load_stored(keys + d, live, cache)), input_precision="ieee")
        if cache.FP8:
            scores *= key_scale
        if cache.SQUASH != 0:
            scores = tanh(scores * cache.SQUASH)
        if WINDOWED:
            scores = tl.where(key[None, :] >= oldest + tl.arange(0, BM)[:, None] * STEP, scores, float("-inf"))
        if STEP == 0 or first + BN - 1 > position:
            scores = tl.where(key[None, :] <= position + tl.arange(0, BM)[:, None] * STEP, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * cache.SCALE)
        weights, decay = tl.exp2(tl.fma(scores, cache.SCALE, -new_top[:, None])), tl.exp2(top - new_top)
        if VALUES == cache.PADDED:
            values = load_stored(keys + d + TO_VALUES, live, cache)
        else:
            own = first_value + tl.arange(0, VALUES)[None, :]
            values = load_stored(keys + own + TO_VALUES, held[:, None] & (own < cache.SIZE), cache)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        top, mass = new_top, tl.fma(mass, decay, tl.sum(weights, 1))
    if WINDOWED:
        mass = tl.where(mass == 0, 1.0, mass)  # it saw nothing, and `top` says so
    if cache.FP8:
        mixed *= tl.load(cache.scales + 1)
    return mixed * (1.0 / mass)[:, None], top + tl.log2(mass)
