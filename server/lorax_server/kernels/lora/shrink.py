"""The first half of LoRA: `x @ A.T`, for each row and each band of its adapter.

A tile of rows treats its bands' A strips as weight rows, and keeps only each row's own results. The sum over the
inputs is cut into chunks that depend on the width alone, and the chunks' sums are added in order. One program may take
them all, or each may go to its own program with an integer ticket choosing who adds them up: the bits are the same.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.constants import cdiv, next_power_of_2
from lorax_server.kernels.launch import Launcher, await_previous, release_next
from lorax_server.kernels.lora.strips import (
    RANKS,
    Bands,
    any_strip,
    band_range,
    dot,
    find_a,
    load_strips,
    own_bands,
    own_quarters,
    own_ranks,
)
from lorax_server.kernels.records import ROW_ADAPTER
from lorax_server.layout.tiles import TILE_RANKS


class ShrinkTiling(NamedTuple):
    rows: int
    strips: int
    depth: int  # divides 256
    stages: int
    warps: int
    programs: int  # for each tile of rows
    split: bool  # a program for each chunk
    rows_first: bool


def chunk_width(inputs: int) -> int:
    return max(512, cdiv(inputs, 16 * 256) * 256)


@triton.jit(do_not_specialize=["rows"])
def shrink_kernel(
    x: tl.tensor,
    bands: Bands,
    partials: tl.tensor,
    tickets: tl.tensor,
    rows: tl.tensor,
    K: tl.constexpr,
    SLICES: tl.constexpr,
    PADDED_SLICES: tl.constexpr,
    CHUNK: tl.constexpr,
    SPLITS: tl.constexpr,
    BM: tl.constexpr,
    STRIPS: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
    ROWS_FIRST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    first_row = tl.program_id(1) * BM
    row, lane, k = first_row + tl.arange(0, BM), tl.arange(0, STRIPS * RANKS), tl.arange(0, BK)
    first, end = band_range(bands, first_row, rows, BM)
    own_first, own_end, own_cell = own_bands(bands, row, rows)
    slices = tl.arange(0, PADDED_SLICES)
    targeted = tl.max(tl.load(any_strip(bands, slices), slices < SLICES, -1)) >= 0
    items = tl.where(targeted, tl.cdiv((end - first) * SLICES, STRIPS) * SPLITS, 0)
    # A tile has no more bands than cells, so its first cell numbers its tickets apart from other tiles'.
    tickets += (tl.load(bands.rows + first_row * ROW_ADAPTER.ints + ROW_ADAPTER.cell) + first) * SLICES
    await_previous(PDL)
    release_next(PDL)

    SHAPE: tl.constexpr = (BM, STRIPS * RANKS) if ROWS_FIRST else (STRIPS * RANKS, BM)
    ROW_AXIS: tl.constexpr = 1 if ROWS_FIRST else 0  # the axis along which a row's value is repeated
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        group, split = item // SPLITS, item % SPLITS
        strip = group * STRIPS + lane // RANKS
        band, slice_ = first + strip // SLICES, strip % SLICES
        strips, each = find_a(bands, band, end, slice_), group * STRIPS + tl.arange(0, STRIPS)
        quarters = own_quarters(bands, first + each // SLICES, end, each % SLICES)

        total, chunk = tl.zeros(SHAPE, tl.float32), tl.zeros(SHAPE, tl.float32)
        for offset in tl.range(0, K if SPLITS == 1 else CHUNK, BK, num_stages=STAGES):
            column = split * CHUNK + offset + k
            a_tile = load_strips(bands, strips, column, K)
            x_tile = tl.load(x + row[:, None] * K + column[None, :], (row < rows)[:, None] & (column < K)[None, :], 0.0)
            chunk = dot(a_tile, x_tile, chunk, ROWS_FIRST)
            if SPLITS == 1 and K > CHUNK and (offset + BK) % CHUNK == 0:
                total += chunk
                chunk = tl.zeros(SHAPE, tl.float32)

        band = tl.expand_dims(band, 1 - ROW_AXIS)
        own = (tl.expand_dims(own_first, ROW_AXIS) <= band) & (band < tl.expand_dims(own_end, ROW_AXIS))
        cell = tl.expand_dims(slice_ * bands.CELLS, 1 - ROW_AXIS) + tl.expand_dims(own_cell, ROW_AXIS) + band
        rank = tl.expand_dims(lane % RANKS, 1 - ROW_AXIS)
        kept = own_ranks(quarters, tl.expand_dims(lane, 1 - ROW_AXIS))
        if SPLITS == 1:
            tl.store(bands.shrunk + cell * RANKS + rank, tl.where(kept, total + chunk, 0.0), own)
        else:
            sums = partials + cell * (SPLITS * RANKS) + rank
            tl.store(sums + split * RANKS, chunk, own)
            tl.debug_barrier()
            if tl.atomic_add(tickets + group, 1, sem="acq_rel") == SPLITS - 1:
                for other in tl.static_range(SPLITS):
                    total += tl.load(sums + other * RANKS, own, 0.0, cache_modifier=".cg")
                tl.store(bands.shrunk + cell * RANKS + rank, tl.where(kept, total, 0.0), own)
                tl.store(tickets + group, 0)


def shrink(
    launch: Launcher,
    x: Tensor,
    bands: Bands,
    tickets: Tensor,
    tiling: ShrinkTiling,
) -> None:
    """Fills `bands.shrunk`. `tickets` has one for each slice and cell, and is all zero before and after."""
    rows, inputs = x.shape
    slices, cells, _ = bands.shrunk.shape
    chunk = chunk_width(inputs)
    splits = cdiv(inputs, chunk) if tiling.split else 1
    partials = x.new_empty(slices, cells, splits, TILE_RANKS, dtype=torch.float32) if splits > 1 else None
    launch(
        shrink_kernel,
        (tiling.programs, cdiv(rows, tiling.rows)),
        x=x,
        bands=bands,
        partials=partials,
        tickets=tickets,
        rows=rows,
        K=inputs,
        SLICES=slices,
        PADDED_SLICES=next_power_of_2(slices),
        CHUNK=chunk,
        SPLITS=splits,
        BM=tiling.rows,
        STRIPS=tiling.strips,
        BK=tiling.depth,
        STAGES=tiling.stages,
        ROWS_FIRST=tiling.rows_first,
        num_warps=tiling.warps,
    )
