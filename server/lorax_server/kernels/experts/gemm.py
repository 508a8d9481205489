"""The grouped GEMM: each tile of sorted pairs meets its own expert's weights, with the LoRA term added at its end."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lorax_server.kernels.constants import cdiv
from lorax_server.kernels.experts.lora import ExpertBands, expand_slice
from lorax_server.kernels.experts.routing import SPAN, Routes
from lorax_server.kernels.extras import Extras
from lorax_server.kernels.interface import ExpertLinear
from lorax_server.kernels.launch import Launcher, await_previous, release_next, stay_for_previous
from lorax_server.kernels.linear.dequantise import Code, code_of
from lorax_server.kernels.linear.gemm import GemmTiling, Rows, base_gemm
from lorax_server.kernels.linear.slices import add_rounded, gate
from lorax_server.kernels.lora.strips import band_range, own_bands
from lorax_server.layout.packed_weight import Packed


@triton.jit(do_not_specialize=["factors"])
def grouped_gemm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    code: Code,
    bias: tl.tensor,
    routes: Routes,
    bands: ExpertBands,
    extras: Extras,
    factors: tl.tensor,
    out: tl.tensor,
    GATHER: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
    ROWS_FIRST: tl.constexpr,
    TMA: tl.constexpr,
    BANDS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With GATHER, `x` has a row for each GATHER pairs, and `out` one for each sorted pair. Without, `x` has one for
    each sorted pair, and `out` one for each pair.
    """
    GATED: tl.constexpr = ACTIVATION is not None
    SHAPE: tl.constexpr = (BM, BN) if ROWS_FIRST else (BN, BM)
    ROW_AXIS: tl.constexpr = 1 if ROWS_FIRST else 0  # the axis along which a row's value is repeated
    COLUMN_TILES: tl.constexpr = (WIDTH + BN - 1) // BN
    if bands is None:  # with LoRA, shrink released this kernel only once the sort's results and `x` were ready
        await_previous(PDL)
    tile, first_column = (
        routes.tiles + tl.program_id(0) // COLUMN_TILES * SPAN.ints,
        tl.program_id(0) % COLUMN_TILES * BN,
    )
    expert, first_place, end_place = tl.load(tile + SPAN.expert), tl.load(tile + SPAN.first), tl.load(tile + SPAN.end)
    if first_place < end_place:
        place, column = first_place + tl.arange(0, BM), first_column + tl.arange(0, BN)
        pair = tl.load(routes.order + place, place < end_place, 0)
        inputs = Rows(first_place, end_place, place if GATHER == 0 else pair // GATHER)
        offset = expert * ((1 + GATED) * WIDTH)
        y, second_y = base_gemm(
            x,
            inputs,
            weight,
            code,
            None,
            bias,
            offset,
            first_column,
            WIDTH,
            K,
            GATED,
            BM,
            BN,
            BK,
            STAGES,
            ROWS_FIRST,
            False,
            TMA,
        )
        y, second_y = y.to(out.dtype.element_ty), second_y.to(out.dtype.element_ty)

        release_next(PDL)
        if bands is not None:
            await_previous(PDL)
            first, end = band_range(bands, first_place, end_place, BM)
            own = own_bands(bands, place, end_place)
            term, second_term = tl.zeros(SHAPE, tl.float32), tl.zeros(SHAPE, tl.float32)
            for band in tl.range(first, end, BANDS, num_stages=1):
                term = expand_slice(
                    bands, extras, expert, factors, 0, band, end, own, column, term, WIDTH, BANDS, ROWS_FIRST
                )
                if GATED:
                    second_term = expand_slice(
                        bands, extras, expert, factors, 1, band, end, own, column, second_term, WIDTH, BANDS, ROWS_FIRST
                    )
            y, second_y = add_rounded(y, term), add_rounded(second_y, second_term)
        if GATED:
            y = gate(y, second_y, ACTIVATION)
        row, column = tl.expand_dims(pair if GATHER == 0 else place, ROW_AXIS), tl.expand_dims(column, 1 - ROW_AXIS)
        live = tl.expand_dims(place < end_place, ROW_AXIS) & (column < WIDTH)
        tl.store(out + row.to(tl.int64) * WIDTH + column, y, live)
    stay_for_previous(PDL)


def grouped_gemm(
    launch: Launcher,
    x: Tensor,
    linear: ExpertLinear,
    routes: Routes,
    bands: ExpertBands | None,
    extras: Extras,
    gather: int,
    tiling: GemmTiling,
) -> Tensor:
    """With `bands` it must directly follow their shrink."""
    out, weight, code = x.new_empty(len(routes.order), linear.width), linear.weight, None
    if isinstance(weight, Packed):
        code, weight = code_of(weight, x.dtype, launch.chip), weight.codes
    launch(
        grouped_gemm_kernel,
        (len(routes.tiles) * cdiv(linear.width, tiling.columns),),
        x=x,
        weight=TensorDescriptor.from_tensor(weight, [tiling.columns, tiling.depth]) if tiling.tma else weight,
        code=code,
        bias=linear.bias,
        routes=routes,
        bands=bands,
        extras=None if bands is None else extras,
        factors=linear.factors,
        out=out,
        GATHER=gather,
        K=x.shape[1],
        WIDTH=linear.width,
        ACTIVATION=linear.activation,
        BM=tiling.rows,
        BN=tiling.columns,
        BK=tiling.depth,
        STAGES=tiling.stages,
        ROWS_FIRST=tiling.rows_first,
        TMA=tiling.tma,
        BANDS=tiling.tail.bands,
        num_warps=tiling.warps,
        maxnreg=tiling.registers,
    )
    return out
