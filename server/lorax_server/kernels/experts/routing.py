"""Chooses each row's experts, sorts the pairs by expert, and at the end adds each row's results."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.constants import cdiv, next_power_of_2
from lorax_server.kernels.interface import Mixture
from lorax_server.kernels.launch import Launcher, await_previous, release_next
from lorax_server.kernels.records import ROW, offsets
from lorax_server.layout.batch import Batch, record

# The sorted pairs `first..end` of one expert. As a tile, it has the first BM of them, and is idle if there are none.
SPAN = offsets(record("expert", "first", "end"))
LOWEST = tl.constexpr(-3e38)
SORT_BLOCKS = 512, 4096  # pairs that the sort takes at a time, in small steps and in large ones
COMBINED_COLUMNS = tl.constexpr(1024)


class Routes(NamedTuple):
    weights: Tensor  # [rows, top_k + 1] float32. The last is the shared expert's, if it has a gate
    order: Tensor  # [pairs] int32: the pair at each sorted place
    spans: Tensor  # [experts] of SPAN
    tiles: Tensor  # of SPAN


@triton.jit
def route_kernel(
    logits: tl.tensor,
    rows: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    SHARED_GATE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A padding row chooses expert number EXPERTS, which the sort leaves out."""
    release_next(PDL)
    row, expert, slot = tl.program_id(0), tl.arange(0, PADDED), tl.arange(0, PADDED_K)
    real, own = tl.load(rows + row * ROW.ints + ROW.padding) == 0, logits + row * (EXPERTS + SHARED_GATE)
    await_previous(PDL)
    logit = tl.load(own + expert, expert < EXPERTS, float("-inf")).to(tl.float32)
    shares = tl.exp(logit - tl.max(logit))
    # Logits that are not finite still choose distinct experts, and make the row's weights NaN.
    left = tl.where(expert < EXPERTS, tl.where(logit > LOWEST, logit, LOWEST), float("-inf"))
    choices = tl.zeros((PADDED_K,), tl.int32)
    for index in tl.static_range(TOP_K):
        best = tl.min(tl.where(left == tl.max(left), expert, PADDED))
        choices, left = tl.where(slot == index, best, choices), tl.where(expert == best, float("-inf"), left)
    weight = tl.where(slot < TOP_K, tl.exp(tl.load(own + choices).to(tl.float32) - tl.max(logit)), 0.0)
    weight /= tl.sum(weight) if RENORMALISE else tl.sum(shares)
    if scales is not None:
        weight *= tl.load(scales + choices).to(tl.float32)
    tl.store(chosen + row * TOP_K + slot, tl.where(real, choices, EXPERTS), slot < TOP_K)
    tl.store(weights + row * (TOP_K + 1) + slot, weight, slot < TOP_K)
    if SHARED_GATE:
        tl.store(weights + row * (TOP_K + 1) + TOP_K, tl.sigmoid(tl.load(own + EXPERTS).to(tl.float32)))


@triton.jit
def first_tile(expert: tl.tensor, first: tl.tensor, BM: tl.constexpr) -> tl.tensor:
    """Where an expert's tiles start in the list, given where its pairs do. Either bound leaves room for all earlier."""
    return tl.minimum(first, first // BM + expert)


@triton.jit
def store_span(at: tl.tensor, expert: tl.tensor, first: tl.tensor, end: tl.tensor, live: tl.tensor) -> None:
    tl.store(at + SPAN.expert, expert, live)
    tl.store(at + SPAN.first, first, live)
    tl.store(at + SPAN.end, end, live)


@triton.jit(do_not_specialize=["pairs", "tile_count"])
def sort_pairs_kernel(
    chosen: tl.tensor,
    routes: Routes,
    pairs: tl.tensor,
    tile_count: tl.tensor,
    BM: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A counting sort, with a program for each expert. Each reads all the choices, so none needs another's count."""
    release_next(PDL)
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    await_previous(PDL)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pairs, BLOCK):
        earlier += (tl.load(chosen + start + lane, start + lane < pairs, expert) < expert).to(tl.int32)
    first = tl.sum(earlier)
    end = first
    for start in range(0, pairs, BLOCK):
        own = (tl.load(chosen + start + lane, start + lane < pairs, -1) == expert).to(tl.int32)
        tl.store(routes.order + end + tl.cumsum(own, 0) - 1, start + lane, own > 0)
        end += tl.sum(own)
    store_span(routes.spans + expert * SPAN.ints, expert, first, end, expert >= 0)

    own_first = first_tile(expert, first, BM)
    own_end = tl.where(expert == tl.num_programs(0) - 1, tile_count, first_tile(expert + 1, end, BM))
    for start in range(own_first, own_end, 128):
        tile = start + tl.arange(0, 128)
        store_span(routes.tiles + tile * SPAN.ints, expert, first + (tile - own_first) * BM, end, tile < own_end)


def route(launch: Launcher, logits: Tensor, mixture: Mixture, batch: Batch, tile_rows: int) -> Routes:
    rows, experts, top_k = len(logits), mixture.experts, mixture.top_k
    pairs, ints = rows * top_k, batch.rows.new_empty
    tiles = ints(min(pairs, pairs // tile_rows + experts), SPAN.ints)
    routes = Routes(ints(rows, top_k + 1, dtype=torch.float32), ints(pairs), ints(experts, SPAN.ints), tiles)
    chosen, block = ints(pairs), SORT_BLOCKS[pairs > SORT_BLOCKS[0]]
    launch(
        route_kernel,
        (rows,),
        logits=logits,
        rows=batch.rows,
        scales=mixture.scales,
        chosen=chosen,
        weights=routes.weights,
        EXPERTS=experts,
        PADDED=next_power_of_2(experts),
        TOP_K=top_k,
        PADDED_K=next_power_of_2(top_k),
        RENORMALISE=mixture.renormalise,
        SHARED_GATE=logits.shape[1] - experts,
        num_warps=1,
    )
    launch(
        sort_pairs_kernel,
        (experts,),
        chosen=chosen,
        routes=routes,
        pairs=pairs,
        tile_count=len(tiles),
        BM=tile_rows,
        BLOCK=block,
        num_warps=block // 512,
    )
    return routes


@triton.jit
def combine_kernel(
    results: tl.tensor,
    shared: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    row, column = tl.program_id(0), tl.program_id(1) * COMBINED_COLUMNS + tl.arange(0, COMBINED_COLUMNS)
    live, own, total = column < WIDTH, weights + row * (TOP_K + 1), tl.zeros((COMBINED_COLUMNS,), tl.float32)
    await_previous(PDL)
    for slot in tl.static_range(TOP_K):
        result = tl.load(results + (row.to(tl.int64) * TOP_K + slot) * WIDTH + column, live)
        total = tl.fma(result.to(tl.float32), tl.load(own + slot), total)
    if shared is not None:
        total = tl.fma(tl.load(shared + row * WIDTH + column, live).to(tl.float32), tl.load(own + TOP_K), total)
    tl.store(out + row * WIDTH + column, total, live)


def combine(launch: Launcher, results: Tensor, shared: Tensor | None, routes: Routes) -> Tensor:
    rows, width = len(routes.weights), results.shape[1]
    out, grid = results.new_empty(rows, width), (rows, cdiv(width, COMBINED_COLUMNS.value))
    top_k = len(results) // rows
    launch(
        combine_kernel, grid, results=results, shared=shared, weights=routes.weights, out=out, TOP_K=top_k, WIDTH=width
    )
    return out
