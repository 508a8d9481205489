"""Device functions that find LoRA strips in the pool and multiply by them.

A band is exactly one 16-deep step of the tensor cores, and a step of zero products leaves the accumulator as it was.
So a tile of rows can walk all its rows' bands together, and no row's bits depend on which others are there.
That needs every B to be finite, which the loader checks: 0 * inf would reach other adapters' rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.records import A_PLACE, PLACE, ROW_ADAPTER, STRIPS
from lorax_server.layout import tiles

RANKS = tl.constexpr(tiles.TILE_RANKS)
WIDTH = tl.constexpr(tiles.TILE_WIDTH)
QUARTERS, QUARTER_RANKS, WHOLE_STRIP = map(tl.constexpr, (tiles.QUARTERS, tiles.QUARTER_RANKS, tiles.WHOLE_STRIP))
A, B = tl.constexpr(STRIPS.a), tl.constexpr(STRIPS.b)


class Bands(NamedTuple):
    """One linear's view of the step's adapters, as a kernel argument."""

    pool: Tensor
    strips: Tensor  # `Batch.strips`, from this linear's first module
    rows: Tensor  # `Batch.row_adapters`
    shrunk: Tensor  # [slices, cells, 16]
    CELLS: tl.constexpr
    STRIDE: tl.constexpr  # from one band's entry in `strips` to the next
    PAGE_TILES: tl.constexpr


class Walk(NamedTuple):
    """How a kernel goes through a tile's bands."""

    bands: int  # at a time
    buffers: int


@triton.jit
def band_range(bands: Bands, first_row: tl.tensor, rows: tl.tensor, BM: tl.constexpr) -> tl.tuple:
    """The first and the end of the bands that a tile of rows uses."""
    last_row = tl.minimum(first_row + BM, rows) - 1
    first = tl.load(bands.rows + first_row * ROW_ADAPTER.ints + ROW_ADAPTER.first_band)
    return first, tl.load(bands.rows + last_row * ROW_ADAPTER.ints + ROW_ADAPTER.end_band)


@triton.jit
def own_bands(bands: Bands, row: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """Each row's first band, the end of its bands, and the cell that its band 0 would have."""
    entry, live = bands.rows + row * ROW_ADAPTER.ints, row < rows
    first, end = tl.load(entry + ROW_ADAPTER.first_band, live, 0), tl.load(entry + ROW_ADAPTER.end_band, live, 0)
    return first, end, tl.load(entry + ROW_ADAPTER.cell, live, 0)


@triton.jit
def any_strip(bands: Bands, slice_: tl.tensor) -> tl.tensor:
    """Points at a number that is -1 if no band of the step targets the slice."""
    return bands.strips + slice_ * STRIPS.ints + A + A_PLACE.start


@triton.jit
def tile_bands(
    bands: Bands, slice_: tl.tensor, first_row: tl.tensor, rows: tl.tensor, BM: tl.constexpr, GATED: tl.constexpr
) -> tl.tuple:
    """`band_range`, empty if no band targets the slice (nor, if GATED, the next), and `own_bands`."""
    first, end = band_range(bands, first_row, rows, BM)
    targeted = (tl.load(any_strip(bands, slice_)) >= 0) | (tl.load(any_strip(bands, slice_ + GATED)) >= 0)
    return first, tl.where(targeted, end, first), own_bands(bands, first_row + tl.arange(0, BM), rows)


@triton.jit
def strips_entry(bands: Bands, band: tl.tensor, slice_: tl.tensor) -> tl.tensor:
    return bands.strips + (1 + band) * bands.STRIDE + slice_ * STRIPS.ints


@triton.jit
def find_a(bands: Bands, band: tl.tensor, end: tl.tensor, slice_: tl.tensor) -> tl.tuple:
    """Where each band's strip starts, and the page that it runs into. It starts at -1 from `end` on, or if absent.

    A strip may hold other modules' ranks too, so products with it must pass through `own_quarters` and `own_ranks`.
    """
    entry = strips_entry(bands, band, slice_) + A
    start, page = (
        tl.load(entry + A_PLACE.start, band < end, -1),
        tl.load(entry + A_PLACE.page_and_quarters, band < end, -1),
    )
    return start, (page >> QUARTERS) * bands.PAGE_TILES


@triton.jit
def own_quarters(bands: Bands, band: tl.tensor, end: tl.tensor, slice_: tl.tensor) -> tl.tensor:
    """The quarters of a few strips of A, end to end in one number. A flag for each rank would take many registers."""
    tl.static_assert(band.shape[0] * QUARTERS <= 32)
    fields = tl.load(strips_entry(bands, band, slice_) + A + A_PLACE.page_and_quarters, band < end, 0)
    return tl.sum((fields & WHOLE_STRIP) << (tl.arange(0, band.shape[0]) * QUARTERS))


@triton.jit
def own_ranks(quarters: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Whether each of those strips' rows is their modules' own."""
    return (quarters >> (lane // QUARTER_RANKS)) & 1 != 0


@triton.jit
def find_b(bands: Bands, slice_: tl.tensor, band: tl.tensor, end: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """As `find_a`, for each rank of the COUNT bands from `band` on."""
    which = band + tl.arange(0, COUNT * RANKS) // RANKS
    entry = strips_entry(bands, which, slice_) + B
    return tl.load(entry + PLACE.start, which < end, -1), tl.load(entry + PLACE.next_page, which < end, -1)


@triton.jit
def load_strips(bands: Bands, strips: tl.tuple, feature: tl.tensor, features: tl.tensor) -> tl.tensor:
    """[ranks, features], given what `find_a` or `find_b` says of each rank; zero where there is no strip."""
    start, next_page, feature = strips[0][:, None], strips[1][:, None], feature[None, :]
    room, tile = bands.PAGE_TILES - start % bands.PAGE_TILES, feature // WIDTH
    tile += tl.where(tile < room, start, next_page - room)
    within = (tl.arange(0, start.shape[0]) % RANKS * WIDTH)[:, None] + feature % WIDTH
    return tl.load(bands.pool + tile.to(tl.int64) * (RANKS * WIDTH) + within, (start >= 0) & (feature < features), 0.0)


@triton.jit
def load_b(bands: Bands, strips: tl.tuple, column: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.trans(load_strips(bands, strips, column, width))


@triton.jit
def load_shrunk(
    bands: Bands, slice_: tl.tensor, band: tl.tensor, end: tl.tensor, own: tl.tuple, COUNT: tl.constexpr
) -> tl.tensor:
    """[rows, COUNT * 16] of shrink's results for the bands from `band` on; zero where a band is not the row's."""
    first, last, cell = own
    k = tl.arange(0, COUNT * RANKS)
    which = (band + k // RANKS)[None, :]
    at = ((cell + band + slice_ * bands.CELLS) * RANKS)[:, None] + k[None, :]
    return tl.load(bands.shrunk + at, (first[:, None] <= which) & (which < tl.minimum(last, end)[:, None]), 0.0)


@triton.jit
def dot(by_column: tl.tensor, by_row: tl.tensor, total: tl.tensor, ROWS_FIRST: tl.constexpr) -> tl.tensor:
    """Adds the product of [columns, k] and [rows, k] to `total`, which is [rows, columns] or else its transpose.

    Hopper's `wgmma` needs 64 rows in its left operand, so in a small step the weights go on the left.
    """
    if ROWS_FIRST:
        return tl.dot(by_row, tl.trans(by_column), total, input_precision="ieee")
    else:
        return tl.dot(by_column, tl.trans(by_row), total, input_precision="ieee")


@triton.jit
def expand_bands(
    bands: Bands,
    slice_: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    own: tl.tuple,
    column: tl.tensor,
    width: tl.tensor,
    total: tl.tensor,
    second: tl.tensor,
    GATED: tl.constexpr,
    COUNT: tl.constexpr,
    BUFFERS: tl.constexpr,
    ROWS_FIRST: tl.constexpr,
) -> tl.tuple:
    """Adds `shrunk @ B.T` over bands `first..end` to `total`, and if GATED the next slice's to `second`."""
    # Half of the stages go to the look-up that each load of B depends on.
    for band in tl.range(first, end, COUNT, num_stages=2 * BUFFERS - 1):
        b = load_b(bands, find_b(bands, slice_, band, end, COUNT), column, width)
        total = dot(b, load_shrunk(bands, slice_, band, end, own, COUNT), total, ROWS_FIRST)
        if GATED:
            b = load_b(bands, find_b(bands, slice_ + 1, band, end, COUNT), column, width)
            second = dot(b, load_shrunk(bands, slice_ + 1, band, end, own, COUNT), second, ROWS_FIRST)
    return total, second
