"""What the kernels that write a linear's output share: how its slices are tiled, and the arithmetic that ends it."""

import math

import triton
import triton.language as tl

from lorax_server.kernels.arguments import cdiv

GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


def column_tiles(widths: tuple[int, ...], columns: int) -> int:
    return sum(cdiv(width, columns) for width in widths)


def three(widths: tuple[int, ...]) -> tuple[int, ...]:
    return (*widths, 0, 0)[:3]


@triton.jit
def place_columns(tile: tl.tensor, W0: tl.constexpr, W1: tl.constexpr, W2: tl.constexpr, BN: tl.constexpr) -> tl.tuple:
    """No tile spans two slices. Gives the tile's slice, that slice's offset and width, and its first column there."""
    END0: tl.constexpr = (W0 + BN - 1) // BN
    END1: tl.constexpr = END0 + (W1 + BN - 1) // BN
    slice_ = (tile >= END0).to(tl.int32) + (tile >= END1).to(tl.int32)
    offset = tl.where(slice_ == 0, 0, tl.where(slice_ == 1, W0, W0 + W1))
    width = tl.where(slice_ == 0, W0, tl.where(slice_ == 1, W1, W2))
    return slice_, offset, width, (tile - tl.where(slice_ == 0, 0, tl.where(slice_ == 1, END0, END1))) * BN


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
    return (activated(first.to(tl.float32), ACTIVATION) * second.to(tl.float32)).to(first.dtype)
