"""What the kernels that write a linear's output share: how its slices are tiled, and the arithmetic that ends it."""

import math

import triton
import triton.language as tl

from lorax_server.kernels import interface
from lorax_server.kernels.constants import cdiv

GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))
SWIGLU_ALPHA, SWIGLU_LIMIT = tl.constexpr(interface.SWIGLU_ALPHA), tl.constexpr(interface.SWIGLU_LIMIT)


def column_tiles(widths: tuple[int, ...], columns: int) -> int:
    return sum(cdiv(width, columns) for width in widths)


@triton.jit
def place_columns(tile: tl.tensor, widths: tl.tuple, BN: tl.constexpr) -> tl.tuple:
    """No tile spans two slices. Gives the tile's slice, that slice's offset and width, and its first column there."""
    zero = tile * 0
    slice_, offset, width, first_tile = zero, zero, zero + widths[0], zero
    next_offset, next_tile = zero, zero
    for index in tl.static_range(1, len(widths)):
        next_offset += widths[index - 1]
        next_tile += (widths[index - 1] + BN - 1) // BN
        later = tile >= next_tile
        slice_, offset = slice_ + later.to(tl.int32), tl.where(later, next_offset, offset)
        width, first_tile = tl.where(later, widths[index], width), tl.where(later, next_tile, first_tile)
    return slice_, offset, width, (tile - first_tile) * BN


@triton.jit
def add_rounded(base: tl.tensor, term: tl.tensor) -> tl.tensor:
    return (base.to(tl.float32) + term.to(base.dtype).to(tl.float32)).to(base.dtype)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        return x * tl.sigmoid(x)
    else:
        return x * tl.sigmoid(GELU_SLOPE * (x + 0.044715 * x * x * x))


@triton.jit
def gate(first: tl.tensor, second: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "clamped_swiglu":
        capped = tl.minimum(first.to(tl.float32), SWIGLU_LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(second.to(tl.float32), -SWIGLU_LIMIT, SWIGLU_LIMIT, tl.PropagateNan.ALL)
        return (capped * tl.sigmoid(SWIGLU_ALPHA * capped) * (up + 1)).to(first.dtype)
    else:
        return (activated(first.to(tl.float32), ACTIVATION) * second.to(tl.float32)).to(first.dtype)
