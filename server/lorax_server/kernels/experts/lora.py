"""LoRA on experts: lists the bands of the sorted pairs, finds their factors among the adapters' extras, and shrinks."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.constants import constants
from lorax_server.kernels.experts.routing import SPAN, Routes
from lorax_server.kernels.extras import LINE, Extras, field, locate
from lorax_server.kernels.interface import ExpertLinear, Mixture
from lorax_server.kernels.launch import Launcher, await_previous, release_next
from lorax_server.kernels.lora.strips import RANKS, band_range, dot, load_shrunk, own_bands
from lorax_server.kernels.records import ROW_ADAPTER, offsets
from lorax_server.layout import batch as layout
from lorax_server.layout import extras as extras_layout
from lorax_server.layout.batch import Batch, record
from lorax_server.layout.tiles import TILE_RANKS

FACTORS, ARRAY = offsets(extras_layout.EXPERT_FACTORS), offsets(extras_layout.EXPERT_ARRAY)
PROJECTIONS = tl.constexpr(extras_layout.EXPERT_PROJECTIONS)
BAND = offsets(record("extras", "first_rank"))  # its adapter's record
MAX_BANDS = tl.constexpr(layout.MAX_BANDS)  # of one expert, whose bands are numbered from a multiple of it
LISTED_PAIRS = tl.constexpr(128)


class ExpertBands(NamedTuple):
    """As `Bands` is for a dense linear, for the sorted pairs."""

    table: Tensor  # of BAND
    rows: Tensor  # [pairs] of ROW_ADAPTER
    shrunk: Tensor  # [slices, cells, 16]
    CELLS: tl.constexpr


class ExpertShrinkTiling(NamedTuple):
    strips: int
    depth: int
    stages: int
    warps: int
    programs: int  # that share a tile's strips
    rows_first: bool


@triton.jit(do_not_specialize=["factors"])
def list_bands_kernel(
    routes: Routes,
    row_adapters: tl.tensor,
    extras: Extras,
    factors: tl.tensor,
    table: tl.tensor,
    pair_adapters: tl.tensor,
    TOP_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_previous(PDL)
    release_next(PDL)
    span = routes.spans + tl.program_id(0) * SPAN.ints
    first, end, listed = tl.load(span + SPAN.first), tl.load(span + SPAN.end), tl.program_id(0) * MAX_BANDS
    for start in range(first, end, LISTED_PAIRS):
        place = start + tl.arange(0, LISTED_PAIRS)
        live, follows = place < end, (place < end) & (place > first)
        pair, previous = tl.load(routes.order + place, live, 0), tl.load(routes.order + place - 1, follows, 0)
        row = row_adapters + pair // TOP_K * ROW_ADAPTER.ints
        adapter = tl.load(row + ROW_ADAPTER.extras, live, 0)
        begins = adapter != tl.load(
            row_adapters + previous // TOP_K * ROW_ADAPTER.ints + ROW_ADAPTER.extras, follows, 0
        )
        rank = tl.zeros((LISTED_PAIRS,), tl.int32)
        for projection in tl.static_range(PROJECTIONS):
            rank = tl.maximum(rank, field(extras, adapter, factors + projection * FACTORS.ints + FACTORS.rank))
        count = tl.cdiv(rank, RANKS)
        new = tl.where(begins, count, 0)
        end_band = listed + tl.cumsum(new, 0)
        # A row's adapter has at least as many dense bands, so a pair takes its cells from TOP_K times the row's.
        dense_first, dense_end = tl.load(row + ROW_ADAPTER.first_band), tl.load(row + ROW_ADAPTER.end_band)
        cell = (tl.load(row + ROW_ADAPTER.cell) + dense_first) * TOP_K + pair % TOP_K * (dense_end - dense_first)
        own = pair_adapters + place * ROW_ADAPTER.ints
        tl.store(own + ROW_ADAPTER.first_band, end_band - count, live)
        tl.store(own + ROW_ADAPTER.end_band, end_band, live)
        tl.store(own + ROW_ADAPTER.cell, cell - (end_band - count), live)
        for index in range(tl.max(new)):
            band = table + (end_band - count + index) * BAND.ints
            tl.store(band + BAND.extras, adapter, index < new)
            tl.store(band + BAND.first_rank, index * RANKS, index < new)
        listed += tl.sum(new)


def list_bands(
    launch: Launcher, routes: Routes, mixture: Mixture, batch: Batch, extras: Extras
) -> tuple[Tensor, Tensor]:
    """`ExpertBands.table` and `ExpertBands.rows`, which serve both of the layer's GEMMs."""
    table = routes.order.new_empty(mixture.experts * layout.MAX_BANDS, BAND.ints)
    pair_adapters = routes.order.new_empty(len(routes.order), ROW_ADAPTER.ints)
    launch(
        list_bands_kernel,
        (mixture.experts,),
        routes=routes,
        row_adapters=batch.row_adapters,
        extras=extras,
        factors=mixture.gate_up.factors,
        table=table,
        pair_adapters=pair_adapters,
        TOP_K=mixture.top_k,
    )
    return table, pair_adapters


@triton.jit
def find_ranks(
    bands: ExpertBands,
    extras: Extras,
    expert: tl.tensor,
    band: tl.tensor,
    end: tl.tensor,
    factors: tl.tensor,
    WHICH: tl.constexpr,
    FEATURES: tl.constexpr,
) -> tl.tuple:
    """For each lane, one rank's row of A or of B transposed: its first line in the pool, or -1 if there is no such
    rank; how many of its lines are in that page; and the first line of the next page.
    """
    LINES: tl.constexpr = (FEATURES + LINE - 1) // LINE
    entry = bands.table + band * BAND.ints
    adapter = tl.load(entry + BAND.extras, band < end, 0)
    rank = tl.load(entry + BAND.first_rank, band < end, 0) + tl.arange(0, band.shape[0]) % RANKS
    live = rank < field(extras, adapter, factors + FACTORS.rank)
    line = field(extras, adapter, factors + WHICH + ARRAY.line) + rank * LINES
    line += expert * field(extras, adapter, factors + WHICH + ARRAY.stride)
    room = extras.PAGE_LINES - line % extras.PAGE_LINES
    start = tl.where(live, locate(extras, adapter, line, live), -1).to(tl.int32)
    return start, room, locate(extras, adapter, line + room, live & (room < LINES)).to(tl.int32)


@triton.jit
def load_ranks(extras: Extras, found: tl.tuple, feature: tl.tensor, FEATURES: tl.constexpr) -> tl.tensor:
    """[lanes, features], given what `find_ranks` says; zero where there is no rank."""
    start, room, next_page, feature = found[0][:, None], found[1][:, None], found[2][:, None], feature[None, :]
    line = feature // LINE
    line += tl.where(line < room, start, next_page - room)
    return tl.load(extras.pool + line.to(tl.int64) * LINE + feature % LINE, (start >= 0) & (feature < FEATURES), 0.0)


@triton.jit
def expand_slice(
    bands: ExpertBands,
    extras: Extras,
    expert: tl.tensor,
    factors: tl.tensor,
    SLICE: tl.constexpr,
    band: tl.tensor,
    end: tl.tensor,
    own: tl.tuple,
    column: tl.tensor,
    total: tl.tensor,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    ROWS_FIRST: tl.constexpr,
) -> tl.tensor:
    """Adds `shrunk @ B.T` over COUNT bands to `total`."""
    lanes = band + tl.arange(0, COUNT * RANKS) // RANKS
    found = find_ranks(bands, extras, expert, lanes, end, factors + SLICE * FACTORS.ints, FACTORS.b, WIDTH)
    b = tl.trans(load_ranks(extras, found, column, WIDTH))
    return dot(b, load_shrunk(bands, SLICE, band, end, own, COUNT), total, ROWS_FIRST)


@triton.jit(do_not_specialize=["factors"])
def expert_shrink_kernel(
    x: tl.tensor,
    routes: Routes,
    bands: ExpertBands,
    extras: Extras,
    factors: tl.tensor,
    GATHER: tl.constexpr,
    K: tl.constexpr,
    SLICES: tl.constexpr,
    BM: tl.constexpr,
    STRIPS: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
    ROWS_FIRST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`x` has a row for each GATHER pairs, or if that is 0, for each sorted pair."""
    # The GEMM that follows needs only what the sort wrote and `x`. Before the first GEMM, those were ready when
    # `list_bands` released this kernel.
    if GATHER > 0:
        release_next(PDL)
    await_previous(PDL)
    if GATHER == 0:
        release_next(PDL)
    tile = routes.tiles + tl.program_id(0) * SPAN.ints
    expert, first_place, end_place = tl.load(tile + SPAN.expert), tl.load(tile + SPAN.first), tl.load(tile + SPAN.end)
    if first_place < end_place:
        SHAPE: tl.constexpr = (BM, STRIPS * RANKS) if ROWS_FIRST else (STRIPS * RANKS, BM)
        ROW_AXIS: tl.constexpr = 1 if ROWS_FIRST else 0  # the axis along which a row's value is repeated
        place, lane, k = first_place + tl.arange(0, BM), tl.arange(0, STRIPS * RANKS), tl.arange(0, BK)
        live = place < end_place
        row = place if GATHER == 0 else tl.load(routes.order + place, live, 0) // GATHER
        first, end = band_range(bands, first_place, end_place, BM)
        own_first, own_end, own_cell = own_bands(bands, place, end_place)
        for group in range(tl.program_id(1), tl.cdiv((end - first) * SLICES, STRIPS), tl.num_programs(1)):
            strip = group * STRIPS + lane // RANKS
            band, slice_ = first + strip // SLICES, strip % SLICES
            found = find_ranks(bands, extras, expert, band, end, factors + slice_ * FACTORS.ints, FACTORS.a, K)
            total = tl.zeros(SHAPE, tl.float32)
            for offset in tl.range(0, K, BK, num_stages=STAGES):
                column = offset + k
                inputs = x + row.to(tl.int64)[:, None] * K + column[None, :]
                x_tile = tl.load(inputs, live[:, None] & (column < K)[None, :], 0.0)
                total = dot(load_ranks(extras, found, column, K), x_tile, total, ROWS_FIRST)
            band = tl.expand_dims(band, 1 - ROW_AXIS)
            own = (tl.expand_dims(own_first, ROW_AXIS) <= band) & (band < tl.expand_dims(own_end, ROW_AXIS))
            cell = tl.expand_dims(slice_ * bands.CELLS, 1 - ROW_AXIS) + tl.expand_dims(own_cell, ROW_AXIS) + band
            tl.store(bands.shrunk + cell * RANKS + tl.expand_dims(lane % RANKS, 1 - ROW_AXIS), total, own)


def expert_shrink(
    launch: Launcher,
    x: Tensor,
    linear: ExpertLinear,
    routes: Routes,
    listed: tuple[Tensor, Tensor],
    extras: Extras,
    cells: int,
    gather: int,
    tile_rows: int,
    tiling: ExpertShrinkTiling,
) -> ExpertBands:
    bands = ExpertBands(*listed, x.new_empty(linear.slices, cells, TILE_RANKS), *constants(cells))
    launch(
        expert_shrink_kernel,
        (len(routes.tiles), tiling.programs),
        x=x,
        routes=routes,
        bands=bands,
        extras=extras,
        factors=linear.factors,
        GATHER=gather,
        K=x.shape[1],
        SLICES=linear.slices,
        BM=tile_rows,
        STRIPS=tiling.strips,
        BK=tiling.depth,
        STAGES=tiling.stages,
        ROWS_FIRST=tiling.rows_first,
        num_warps=tiling.warps,
    )
    return bands
