"""The base GEMM, with the LoRA term added at its end.

The sum runs through the inputs in order and is never split, so that cuBLASLt can have the same bits. It is
rounded before anything is added to it. The LoRA term is computed here, as the kernel's tail, or handed in.
Packed weights are unpacked in registers, a plane at a time. FP8 operands are multiplied as they are, and then scaled.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lorax_server.kernels.constants import cdiv, constants
from lorax_server.kernels.interface import Linear
from lorax_server.kernels.launch import Launcher, await_previous, release_next
from lorax_server.kernels.linear.dequantise import Code, code_of, load_words, unpack
from lorax_server.kernels.linear.fp8 import Scales, scale_products
from lorax_server.kernels.linear.slices import add_rounded, column_tiles, gate, place_columns
from lorax_server.kernels.lora.strips import Bands, Walk, dot, expand_bands, find_b, load_b, load_shrunk, tile_bands
from lorax_server.layout import fp8_weight
from lorax_server.layout.fp8_weight import Fp8Rows, Fp8Weight
from lorax_server.layout.packed_weight import Packed

GROUP, BLOCK = tl.constexpr(16), tl.constexpr(fp8_weight.BLOCK)


class GemmTiling(NamedTuple):
    rows: int
    columns: int
    depth: int  # of a packed weight, its plane
    stages: int
    warps: int
    rows_first: bool
    tma: bool
    tail: Walk = Walk(0, 0)
    early: bool = False  # load the first band's B before the base GEMM
    registers: int | None = None  # the most for a thread


class Rows(NamedTuple):
    """A tile's rows of a matrix: those from `first` that are before `end`. `places` says where each of them is."""

    first: tl.tensor
    end: tl.tensor
    places: tl.tensor


@triton.jit
def run_of(first: tl.tensor, end: tl.tensor, COUNT: tl.constexpr) -> Rows:
    return Rows(first, end, first + tl.arange(0, COUNT))


@triton.jit
def load_tile(
    matrix: tl.tensor,
    rows: Rows,
    k: tl.tensor,
    K: tl.constexpr,
    BK: tl.constexpr,
    TMA: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """WHOLE says that no tile reaches past K. TMA takes only a run of rows."""
    if TMA:
        return matrix.load([rows.first, k])
    else:
        held, column = (rows.first + tl.arange(0, rows.places.shape[0]) < rows.end)[:, None], tl.arange(0, BK)[None, :]
        live = held if WHOLE else held & (k + column < K)
        return tl.load(matrix + rows.places[:, None].to(tl.int64) * K + column + k, live, 0.0)


@triton.jit
def add_last(total: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """A plain add would let the compiler use the bias as the accumulator of a one-step GEMM, which rounds otherwise."""
    return tl.fma(total, 1.0, bias.to(tl.float32))


@triton.jit
def add_block(
    total: tl.tensor,
    x_tile: tl.tensor,
    inputs: Rows,
    weight: tl.tensor,
    outputs: Rows,
    scales: Scales,
    block: tl.tensor,
    K: tl.constexpr,
    ROWS_FIRST: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """Adds the scaled product of one block of FP8 inputs."""
    part = dot(load_tile(weight, outputs, block * BLOCK, K, BLOCK, TMA, True), x_tile, tl.zeros_like(total), ROWS_FIRST)
    return tl.fma(part, scale_products(scales, block, inputs.places, inputs.end, outputs.places, ROWS_FIRST), total)


@triton.jit
def base_gemm(
    x: tl.tensor,
    inputs: Rows,
    weight: tl.tensor,
    code: Code,
    scales: Scales,
    bias: tl.tensor,
    offset: tl.tensor,
    first_column: tl.tensor,
    width: tl.tensor,
    K: tl.constexpr,
    GATED: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
    ROWS_FIRST: tl.constexpr,
    X_TMA: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tuple:
    """A tile of `x @ weight.T + bias` in float32, for the slice of `width` outputs at `offset`; and if GATED, the same
    tile of the next slice.
    """
    SHAPE: tl.constexpr = (BM, BN) if ROWS_FIRST else (BN, BM)
    COLUMN_AXIS: tl.constexpr = 0 if ROWS_FIRST else 1  # the axis along which a column's value is repeated
    own = run_of(offset + first_column, offset + width, BN)
    next_ = run_of(offset + width + first_column, offset + width + width, BN)
    live = own.places < own.end
    total, second = tl.zeros(SHAPE, tl.float32), tl.zeros(SHAPE, tl.float32)
    if scales is not None and scales.BLOCKED:
        for block in tl.range(0, K // BLOCK, num_stages=STAGES):
            x_tile = load_tile(x, inputs, block * BLOCK, K, BLOCK, X_TMA, True)
            total = add_block(total, x_tile, inputs, weight, own, scales, block, K, ROWS_FIRST, TMA)
            if GATED:
                second = add_block(second, x_tile, inputs, weight, next_, scales, block, K, ROWS_FIRST, TMA)
    elif code is None:
        for k in tl.range(0, K, BK, num_stages=STAGES):
            x_tile = load_tile(x, inputs, k, K, BK, X_TMA, K % BK == 0)
            total = dot(load_tile(weight, own, k, K, BK, TMA, K % BK == 0), x_tile, total, ROWS_FIRST)
            if GATED:
                second = dot(load_tile(weight, next_, k, K, BK, TMA, K % BK == 0), x_tile, second, ROWS_FIRST)
        if scales is not None:
            total *= scale_products(scales, 0, inputs.places, inputs.end, own.places, ROWS_FIRST)
            if GATED:
                second *= scale_products(scales, 0, inputs.places, inputs.end, next_.places, ROWS_FIRST)
    else:
        for block in tl.range(0, code.WIDTH, BK, num_stages=STAGES):
            k = block * code.PLANES
            codes = load_tile(weight, own, block, code.WIDTH, BK, TMA, True)
            words = load_words(code, own.places, live, k)
            if GATED:
                second_words = load_words(code, next_.places, live, k)
                second_codes = load_tile(weight, next_, block, code.WIDTH, BK, TMA, True)
            for p in tl.static_range(code.PLANES):
                x_tile = load_tile(x, inputs, k + p * BK, K, BK, X_TMA, code.WIDTH * code.PLANES == K)
                total = dot(unpack(codes, words, code, p, x_tile.dtype), x_tile, total, ROWS_FIRST)
                if GATED:
                    second = dot(unpack(second_codes, second_words, code, p, x_tile.dtype), x_tile, second, ROWS_FIRST)
    if bias is not None:
        total = add_last(total, tl.expand_dims(tl.load(bias + own.places, live), COLUMN_AXIS))
        if GATED:
            second = add_last(second, tl.expand_dims(tl.load(bias + next_.places, live), COLUMN_AXIS))
    return total, second


@triton.jit(do_not_specialize=["rows"])
def gemm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    code: Code,
    scales: Scales,
    bias: tl.tensor,
    bands: Bands,
    terms: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    widths: tl.tuple,
    STRIDE: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
    ROWS_FIRST: tl.constexpr,
    TMA: tl.constexpr,
    BANDS: tl.constexpr,
    BUFFERS: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    GATED: tl.constexpr = ACTIVATION is not None
    SHAPE: tl.constexpr = (BM, BN) if ROWS_FIRST else (BN, BM)
    ROW_AXIS: tl.constexpr = 1 if ROWS_FIRST else 0  # the axis along which a row's value is repeated
    # Programs that run together cover a block of GROUP row tiles by a few column tiles, which L2 can hold.
    row_tiles = tl.cdiv(rows, BM)
    per_group = tl.num_programs(0) // row_tiles * GROUP
    group, member = tl.program_id(0) // per_group * GROUP, tl.program_id(0) % per_group
    height = tl.minimum(row_tiles - group, GROUP)
    first_row = (group + member % height) * BM
    slice_, offset, width, first_column = place_columns(member // height, widths, BN)
    row, column = first_row + tl.arange(0, BM), first_column + tl.arange(0, BN)

    # With LoRA, this kernel was released only once shrink had seen `x` ready, so it need not wait until its end.
    if bands is not None:
        first, end, own = tile_bands(bands, slice_, first_row, rows, BM, GATED)
        if EARLY:
            early_b = load_b(bands, find_b(bands, slice_, first, end, 1), column, width)
            if GATED:
                second_early_b = load_b(bands, find_b(bands, 1, first, end, 1), column, width)
    elif terms is None:
        await_previous(PDL)

    inputs = run_of(first_row, rows, BM)
    total, second = base_gemm(
        x,
        inputs,
        weight,
        code,
        scales,
        bias,
        offset,
        first_column,
        width,
        K,
        GATED,
        BM,
        BN,
        BK,
        STAGES,
        ROWS_FIRST,
        TMA,
        TMA,
    )
    y, second_y = total.to(out.dtype.element_ty), second.to(out.dtype.element_ty)

    release_next(PDL)
    if bands is not None:
        await_previous(PDL)
        term, second_term = tl.zeros(SHAPE, tl.float32), tl.zeros(SHAPE, tl.float32)
        if EARLY:
            term = dot(early_b, load_shrunk(bands, slice_, first, end, own, 1), term, ROWS_FIRST)
            if GATED:
                second_term = dot(second_early_b, load_shrunk(bands, 1, first, end, own, 1), second_term, ROWS_FIRST)
            first += 1
        if first < end:
            term, second_term = expand_bands(
                bands, slice_, first, end, own, column, width, term, second_term, GATED, BANDS, BUFFERS, ROWS_FIRST
            )
        y, second_y = add_rounded(y, term), add_rounded(second_y, second_term)

    row, column = tl.expand_dims(row, ROW_AXIS), tl.expand_dims(column, 1 - ROW_AXIS)
    live, at = (row < rows) & (column < width), row * STRIDE + offset + column
    if terms is not None:
        await_previous(PDL)
        y = add_rounded(y, tl.load(terms + at, live))
    if GATED:
        y = gate(y, second_y, ACTIVATION)
    tl.store(out + at, y, live)


def gemm(
    launch: Launcher,
    x: Tensor | Fp8Rows,
    dtype: torch.dtype,
    linear: Linear,
    tiling: GemmTiling,
    bands: Bands | None = None,
    terms: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """With `bands` it must directly follow their shrink; with `terms`, of a linear that is not gated, their expand."""
    weight, code, scales = linear.weight, None, None
    if isinstance(weight, Packed):
        code, weight = code_of(weight, dtype, launch.chip), weight.codes
    if isinstance(x, Fp8Rows):
        assert isinstance(weight, Fp8Weight)
        scales = Scales(x.scales, weight.scales, *constants(len(weight), weight.blocked))
        x, weight = x.codes, weight.codes
    assert isinstance(weight, Tensor)
    rows, inputs = x.shape
    out = x.new_empty(rows, sum(linear.output_widths), dtype=dtype) if out is None else out
    launch(
        gemm_kernel,
        (cdiv(rows, tiling.rows) * column_tiles(linear.output_widths, tiling.columns),),
        x=TensorDescriptor.from_tensor(x, [tiling.rows, tiling.depth]) if tiling.tma else x,
        weight=TensorDescriptor.from_tensor(weight, [tiling.columns, tiling.depth]) if tiling.tma else weight,
        code=code,
        scales=scales,
        bias=linear.bias,
        bands=bands,
        terms=terms,
        out=out,
        rows=rows,
        widths=constants(*linear.output_widths),
        STRIDE=out.stride(0),
        K=inputs,
        ACTIVATION=linear.activation,
        BM=tiling.rows,
        BN=tiling.columns,
        BK=tiling.depth,
        STAGES=tiling.stages,
        ROWS_FIRST=tiling.rows_first,
        TMA=tiling.tma,
        BANDS=tiling.tail.bands,
        BUFFERS=tiling.tail.buffers,
        EARLY=tiling.early,
        num_warps=tiling.warps,
        maxnreg=tiling.registers,
    )
    return out
