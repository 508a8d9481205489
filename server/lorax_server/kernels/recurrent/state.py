"""What the delta net's kernels share: finding a head's state, its convolution, its gates and its output norm.

Each value head has a tail of its own, with copies of the queries and keys that it shares with other heads. So no
program writes state that another one reads.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels import interface
from lorax_server.kernels.constants import constants, next_power_of_2
from lorax_server.kernels.extras import FIRST, Extras
from lorax_server.kernels.interface import DeltaHeads
from lorax_server.kernels.norms import NormArgument, load_own
from lorax_server.layout.pages import Pool

UNIT_EPS = tl.constexpr(interface.UNIT_EPS)


class Net(NamedTuple):
    """One layer's delta net and its inputs, as a kernel argument."""

    qkvz: Tensor
    ba: Tensor
    convolution: Tensor
    log_rate: Tensor
    decay_bias: Tensor
    pool: Tensor
    floats: Tensor  # the pool, as float32
    QKVZ_STRIDE: tl.constexpr
    BA_STRIDE: tl.constexpr
    KEY_HEADS: tl.constexpr
    HEADS: tl.constexpr  # of values
    KEY: tl.constexpr  # a head's size
    VALUE: tl.constexpr
    PADDED_KEY: tl.constexpr
    PADDED_VALUE: tl.constexpr
    TAPS: tl.constexpr
    PADDED_TAPS: tl.constexpr
    PADDED_TAIL: tl.constexpr  # the width of one of its rows
    PAGE: tl.constexpr  # elements
    PAGE_FLOATS: tl.constexpr
    MATRICES_PER_PAGE: tl.constexpr
    TAILS_PER_PAGE: tl.constexpr
    FIRST_TAIL_PAGE: tl.constexpr


def net_of(qkvz: Tensor, ba: Tensor, heads: DeltaHeads, pool: Pool) -> Net:
    key, value, taps = heads.key_size, heads.value_size, len(heads.convolution)
    floats, pages = pool.pages.view(torch.float32), pool.layout.state_pages(pool.pages.dtype)
    tensors = qkvz, ba, heads.convolution, heads.log_rate.values, heads.decay_bias.values, pool.pages, floats
    shape = constants(qkvz.stride(0), ba.stride(0), heads.key_heads, heads.value_heads, key, value)
    padding = constants(padded(key), padded(value), taps, next_power_of_2(taps - 1), padded(2 * key + value))
    per_page = pages.matrices_per_page, pages.tails_per_page
    paging = constants(pool.pages.shape[1], floats.shape[1], *per_page, pages.first_tail_page)
    return Net(*tensors, *shape, *padding, *paging)


def padded(features: int) -> int:
    return max(next_power_of_2(features), 16)


@triton.jit
def find_matrix(net: Net, pages: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """`[KEY, VALUE]` float32. `unit` is a value head's number among those of all the layers."""
    page = tl.load(pages + unit // net.MATRICES_PER_PAGE).to(tl.int64)
    return net.floats + page * net.PAGE_FLOATS + unit % net.MATRICES_PER_PAGE * (net.KEY * net.VALUE)


@triton.jit
def find_tail(net: Net, pages: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """`[TAPS - 1, 2 * KEY + VALUE]`: the head's last queries, keys and values before the convolution, oldest first."""
    page = tl.load(pages + net.FIRST_TAIL_PAGE + unit // net.TAILS_PER_PAGE).to(tl.int64)
    return net.pool + page * net.PAGE + unit % net.TAILS_PER_PAGE * ((net.TAPS - 1) * (2 * net.KEY + net.VALUE))


@triton.jit
def head_columns(net: Net, head: tl.tensor) -> tl.tuple:
    """Where a value head's query, key, value and output gate start in a row of `qkvz`."""
    KEYS: tl.constexpr = net.KEY_HEADS * net.KEY
    query, value = head // (net.HEADS // net.KEY_HEADS) * net.KEY, 2 * KEYS + head * net.VALUE
    return query, KEYS + query, value, value + net.HEADS * net.VALUE


class Window(NamedTuple):
    """The rows that a convolution may read: a chunk's own, and before them those of a tail."""

    first_row: tl.tensor
    tail: tl.tensor
    has_tail: tl.tensor  # else zeros come before the chunk


@triton.jit
def load_inputs(
    net: Net,
    window: Window,
    offset: tl.tensor,
    column: tl.tensor,
    tail_column: tl.tensor,
    d: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    """Features `column + d` of the chunk's row `offset`, which is in the tail if it is negative."""
    own = net.qkvz + (window.first_row + offset) * net.QKVZ_STRIDE + column
    earlier = window.tail + (offset + net.TAPS - 1) * (2 * net.KEY + net.VALUE) + tail_column
    return tl.load(tl.where(offset >= 0, own, earlier) + d, live & ((offset >= 0) | window.has_tail), 0.0)


@triton.jit
def convolved(
    net: Net,
    window: Window,
    offset: tl.tensor,
    column: tl.tensor,
    tail_column: tl.constexpr,
    d: tl.tensor,
    width: tl.constexpr,
    live: tl.tensor,
) -> tl.tensor:
    """A head's query, key or value after the convolution and SiLU, in float32. Zero where it is not `live`."""
    CHANNELS: tl.constexpr = 2 * net.KEY_HEADS * net.KEY + net.HEADS * net.VALUE
    live &= d < width
    # As many addresses as inputs, or the compiler would move each tile of inputs into the weights' layout.
    total, weights = tl.zeros(live.shape, tl.float32), net.convolution + column + tl.broadcast_to(d, live.shape)
    for tap in tl.static_range(net.TAPS):
        x = load_inputs(net, window, offset + tap - (net.TAPS - 1), column, tail_column, d, live)
        weight = tl.load(weights + tap * CHANNELS, d < width, 0.0)
        total = tl.fma(x.to(tl.float32), weight.to(tl.float32), total)
    return total * tl.sigmoid(total)


@triton.jit
def store_tail(net: Net, window: Window, head: tl.tensor, rows: tl.tensor, into: tl.tensor) -> None:
    """Writes the tail that follows the chunk's first `rows`. It may replace the one in `window`."""
    back, feature = tl.arange(0, net.PADDED_TAPS)[:, None], tl.arange(0, net.PADDED_TAIL)[None, :]
    query, key, value, _ = head_columns(net, head)
    column = tl.where(feature < net.KEY, query, tl.where(feature < 2 * net.KEY, key - net.KEY, value - 2 * net.KEY))
    live = (back < net.TAPS - 1) & (feature < 2 * net.KEY + net.VALUE)
    inputs = load_inputs(net, window, rows - (net.TAPS - 1) + back, column, 0, feature, live)
    tl.debug_barrier()
    tl.store(into + back * (2 * net.KEY + net.VALUE) + feature, inputs, live)


@triton.jit
def unit_length(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + UNIT_EPS)


@triton.jit
def load_decay(
    net: Net, extras: Extras, row: tl.tensor, head: tl.tensor, rate_site: tl.tensor, bias_site: tl.tensor
) -> tl.tuple:
    """A head's `exp(log_rate)` and `decay_bias`: the base's, or those of the row's adapter."""
    rate = tl.exp(load_own(net.log_rate, extras, row, rate_site, FIRST, head, head >= 0))
    return rate, load_own(net.decay_bias, extras, row, bias_site, FIRST, head, head >= 0)


@triton.jit
def load_gates(
    net: Net, row: tl.tensor, head: tl.tensor, rate: tl.tensor, bias: tl.tensor, live: tl.tensor
) -> tl.tuple:
    """`beta`, and the logarithm `g` of the state's decay. Both are 0 for a row that is not `live`."""
    at = net.ba + row * net.BA_STRIDE + head
    b, a = tl.load(at, live, 0.0).to(tl.float32), tl.load(at + net.HEADS, live, 0.0).to(tl.float32) + bias
    softplus = tl.maximum(a, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(a)))
    return tl.where(live, tl.sigmoid(b), 0.0), tl.where(live, -rate * softplus, 0.0)


@triton.jit
def gated_norm(x: tl.tensor, z: tl.tensor, gain: tl.tensor, norm: NormArgument, WIDTH: tl.constexpr) -> tl.tensor:
    wide = z.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / WIDTH + norm.EPS) * gain * (wide * tl.sigmoid(wide))
