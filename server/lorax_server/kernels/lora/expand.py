"""The second half of LoRA, `shrunk @ B.T`, where it is not the tail of the GEMM. All three give the same bits.

`expand` makes the term alone, beside a small step's base GEMM. `finish` adds it to the result of a large step's.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.constants import cdiv, constants
from lorax_server.kernels.interface import Linear
from lorax_server.kernels.launch import Launcher, await_previous, release_next
from lorax_server.kernels.linear.slices import add_rounded, column_tiles, gate, place_columns
from lorax_server.kernels.lora.strips import Bands, Walk, dot, expand_bands, find_b, load_b, load_shrunk, tile_bands

COLUMNS = tl.constexpr(64)


class FinishTiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    walk: Walk = Walk(0, 0)
    span: int = 1  # column tiles for each program
    # A tile with at most this many bands keeps shrink's results at hand, and pipelines its span instead. 0: never.
    held: tuple[int, int] = (0, 0)


@triton.jit(do_not_specialize=["rows"])
def expand_kernel(
    bands: Bands,
    out: tl.tensor,
    rows: tl.tensor,
    widths: tl.tuple,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    BM: tl.constexpr,
    BANDS: tl.constexpr,
    BUFFERS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    row = tl.arange(0, BM)[None, :]
    for tile in range(tl.program_id(0), TILES, tl.num_programs(0)):
        slice_, offset, width, first_column = place_columns(tl.cast(tile, tl.int32), widths, COLUMNS)
        first, end, own = tile_bands(bands, slice_, 0, rows, BM, False)
        column, term = first_column + tl.arange(0, COLUMNS), tl.zeros((COLUMNS, BM), tl.float32)
        await_previous(PDL)
        term, _ = expand_bands(bands, slice_, first, end, own, column, width, term, term, False, BANDS, BUFFERS, False)
        tl.store(out + row * WIDTH + offset + column[:, None], term, (row < rows) & (column < width)[:, None])


def expand(launch: Launcher, rows: int, linear: Linear, bands: Bands, row_tile: int, walk: Walk) -> Tensor:
    """The rounded LoRA term for at most `row_tile` rows."""
    out, tiles = bands.shrunk.new_empty(rows, len(linear.weight)), column_tiles(linear.widths, COLUMNS.value)
    # The base GEMM starts only when all these programs have, so there are few enough to be resident together.
    programs = cdiv(tiles, cdiv(tiles, launch.chip.sms))
    launch(
        expand_kernel,
        (programs,),
        bands=bands,
        out=out,
        rows=rows,
        widths=constants(*linear.widths),
        WIDTH=out.shape[1],
        TILES=tiles,
        BM=row_tile,
        BANDS=walk.bands,
        BUFFERS=walk.buffers,
    )
    return out


@triton.jit
def finish_span(
    base: tl.tensor,
    bands: Bands,
    out: tl.tensor,
    place: tl.tuple,
    tile: tl.tuple,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    SPAN: tl.constexpr,
    HELD: tl.constexpr,
    BANDS: tl.constexpr,
    BUFFERS: tl.constexpr,
) -> None:
    GATED: tl.constexpr = ACTIVATION is not None
    OUTPUTS: tl.constexpr = WIDTH // 2 if GATED else WIDTH
    STAGES: tl.constexpr = 3 if HELD > 0 else 1
    first_row, rows, slice_, offset, width, first_column = place
    m, n = tl.arange(0, BM)[:, None], tl.arange(0, BN)
    if bands is not None:
        first, end, own = tile
    if HELD > 0:
        shrunk, strips = load_shrunk(bands, slice_, first, end, own, HELD), find_b(bands, slice_, first, end, HELD)
        if GATED:
            second_shrunk = load_shrunk(bands, 1, first, end, own, HELD)
            second_strips = find_b(bands, 1, first, end, HELD)

    steps = tl.minimum(SPAN, tl.cdiv(width - first_column, BN)) if SPAN > 1 else 1
    for step in tl.range(0, steps, num_stages=STAGES):
        start = first_column + step * BN
        column = start + n
        live = (first_row + m < rows) & (column < width)[None, :]
        source = base + (first_row * WIDTH + offset + start) + (m * WIDTH + n[None, :])
        y = tl.load(source, live)
        if GATED:
            second_y = tl.load(source + OUTPUTS, live)
        if bands is not None:
            term, second_term = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
            if HELD > 0:
                term = dot(load_b(bands, strips, column, width), shrunk, term, True)
                if GATED:
                    second_term = dot(load_b(bands, second_strips, column, width), second_shrunk, second_term, True)
            else:
                term, second_term = expand_bands(
                    bands, slice_, first, end, own, column, width, term, second_term, GATED, BANDS, BUFFERS, True
                )
            y = add_rounded(y, term)
            if GATED:
                second_y = add_rounded(second_y, second_term)
        if GATED:
            y = gate(y, second_y, ACTIVATION)
        tl.store(out + (first_row * OUTPUTS + offset + start) + (m * OUTPUTS + n[None, :]), y, live)


@triton.jit(do_not_specialize=["rows"])
def finish_kernel(
    base: tl.tensor,
    bands: Bands,
    out: tl.tensor,
    rows: tl.tensor,
    widths: tl.tuple,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    SPAN: tl.constexpr,
    HELD: tl.constexpr,
    MOST_HELD: tl.constexpr,
    BANDS: tl.constexpr,
    BUFFERS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    GATED: tl.constexpr = ACTIVATION is not None
    first_row = tl.program_id(1) * BM
    slice_, offset, width, first_column = place_columns(tl.program_id(0), widths, BN * SPAN)
    place = first_row, rows, slice_, offset, width, first_column
    if bands is not None:
        tile = tile_bands(bands, slice_, first_row, rows, BM, GATED)
        count = tile[1] - tile[0]
    await_previous(PDL)
    release_next(PDL)

    if bands is None:
        finish_span(base, None, out, place, None, WIDTH, ACTIVATION, BM, BN, SPAN, 0, 0, 0)
    elif GATED or count > 0:  # otherwise the base GEMM's result is already right
        if HELD > 0 and count <= HELD:
            finish_span(base, bands, out, place, tile, WIDTH, ACTIVATION, BM, BN, SPAN, HELD, 0, 0)
        elif MOST_HELD > 0 and count <= MOST_HELD:
            finish_span(base, bands, out, place, tile, WIDTH, ACTIVATION, BM, BN, SPAN, MOST_HELD, 0, 0)
        else:
            finish_span(base, bands, out, place, tile, WIDTH, ACTIVATION, BM, BN, SPAN, 0, BANDS, BUFFERS)


def finish(launch: Launcher, base: Tensor, linear: Linear, bands: Bands | None, tiling: FinishTiling) -> Tensor:
    """Adds the LoRA term to `base` in place. A gated linear is gated in the same pass, into a new tensor."""
    if bands is None and not linear.gated:
        return base
    rows = len(base)
    out = base.new_empty(rows, linear.widths[0]) if linear.gated else base
    launch(
        finish_kernel,
        (column_tiles(linear.output_widths, tiling.columns * tiling.span), cdiv(rows, tiling.rows)),
        base=base,
        bands=bands,
        out=out,
        rows=rows,
        widths=constants(*linear.output_widths),
        WIDTH=base.shape[1],
        ACTIVATION=linear.activation,
        BM=tiling.rows,
        BN=tiling.columns,
        SPAN=tiling.span,
        HELD=tiling.held[0],
        MOST_HELD=tiling.held[1],
        BANDS=tiling.walk.bands,
        BUFFERS=tiling.walk.buffers,
        num_warps=tiling.warps,
    )
    return out
