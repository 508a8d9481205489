"""Rounds a linear's inputs to FP8, as `fp8_weight.py` defines it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.constants import cdiv, next_power_of_2
from lorax_server.kernels.launch import Launcher, await_previous, release_next
from lorax_server.layout import fp8_weight
from lorax_server.layout.fp8_weight import Fp8Rows, Fp8Weight

CARRY, MAX_EXPONENT = tl.constexpr(fp8_weight.CARRY), tl.constexpr(fp8_weight.MAX_EXPONENT)
BLOCKS_EACH = 16  # for each program, where a row has several


class Scales(NamedTuple):
    """Of an FP8 GEMM's two operands, as a kernel argument."""

    rows: Tensor
    columns: Tensor
    OUTPUTS: tl.constexpr
    BLOCKED: tl.constexpr


@triton.jit
def scale_products(
    scales: Scales, block: tl.tensor, row: tl.tensor, rows: tl.tensor, column: tl.tensor, ROWS_FIRST: tl.constexpr
) -> tl.tensor:
    """They are exact, since a row's scale is a power of two."""
    by_row = tl.load(scales.rows + block * rows + row, row < rows, 0.0)
    by_column = tl.load(scales.columns + block * scales.OUTPUTS + column, column < scales.OUTPUTS, 0.0)
    return by_row[:, None] * by_column[None, :] if ROWS_FIRST else by_column[:, None] * by_row[None, :]


@triton.jit(do_not_specialize=["rows"])
def round_inputs_kernel(
    x: tl.tensor,
    input_gain: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
    EACH: tl.constexpr,
    PADDED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row has BLOCKS of WIDTH inputs, and a program takes EACH of them."""
    release_next(PDL)
    row, block, k = tl.program_id(0), tl.program_id(1) * EACH + tl.arange(0, EACH), tl.arange(0, PADDED)[None, :]
    at, live = (row * BLOCKS + block)[:, None] * WIDTH + k, (block < BLOCKS)[:, None] & (k < WIDTH)
    await_previous(PDL)
    wide = tl.load(x + at, live, 0.0).to(tl.float32)
    if input_gain is None:
        largest = tl.max(tl.abs(wide), 1).to(tl.int32, bitcast=True)
        exponent = tl.maximum(((largest + CARRY) >> 23) - MAX_EXPONENT, 1)
        scale = (exponent << 23).to(tl.float32, bitcast=True)
        gain = ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
    else:
        scale, gain = tl.full((EACH,), 1.0, tl.float32), tl.load(input_gain)
    tl.store(codes + at, (wide * gain).to(tl.float8e4nv), live)  # the conversion saturates
    tl.store(scales + block * rows + row, scale, block < BLOCKS)


def round_inputs(launch: Launcher, x: Tensor, weight: Fp8Weight) -> Fp8Rows:
    """`Fp8Weight.rounded`"""
    (rows, inputs), blocks = x.shape, len(weight.scales)
    out = Fp8Rows(torch.empty_like(x, dtype=fp8_weight.FP8), x.new_empty(blocks, rows, dtype=torch.float32))
    each, padded = BLOCKS_EACH if weight.blocked else 1, next_power_of_2(inputs // blocks)
    launch(
        round_inputs_kernel,
        (rows, cdiv(blocks, each)),
        x=x,
        input_gain=weight.input_gain,
        codes=out.codes,
        scales=out.scales,
        rows=rows,
        BLOCKS=blocks,
        WIDTH=inputs // blocks,
        EACH=each,
        PADDED=padded,
        num_warps=min(max(each * padded // 1024, 1), 16),
    )
    return out
