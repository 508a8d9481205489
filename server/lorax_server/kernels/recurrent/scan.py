"""The delta rule for prompt rows, as a chunked scan in four kernels.

Within a tile of rows, let G be the running sum of g, and D[i, j] = exp(G[i] - G[j]) for j <= i. From the state S at the
tile's start:

    T = (I + strictly lower(beta D ∘ K Kᵀ))⁻¹ diag(beta)       U = T (V - exp(G) ∘ K S)
    P = D ∘ Q Kᵀ                                              O = exp(G) ∘ Q S + P U
                                                              S = exp(G[last]) S + Kᵀ (exp(G[last] - G) ∘ U)

`convolve` makes Q, K and V, and `solve` the left side, both for all tiles at once. `scan` runs the right side through
a chunk's tiles in order. `finish` applies the output norm, and writes the tails, which `convolve` has read by then.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.extras import Extras
from lorax_server.kernels.interface import DeltaHeads
from lorax_server.kernels.launch import Launcher, await_previous, release_next
from lorax_server.kernels.norms import NormArgument, load_gain, norm_argument
from lorax_server.kernels.records import COUNTS, SCAN, SCAN_TILE
from lorax_server.kernels.recurrent.state import (
    Net,
    Window,
    convolved,
    find_matrix,
    find_tail,
    gated_norm,
    head_columns,
    load_decay,
    load_gates,
    store_tail,
    unit_length,
)
from lorax_server.layout.batch import Batch
from lorax_server.layout.pages import SCAN_ROWS

ROWS = tl.constexpr(SCAN_ROWS)
LEVELS = tl.constexpr(SCAN_ROWS.bit_length() - 1)
FLOAT16_MAX = tl.constexpr(torch.finfo(torch.float16).max)
SPARE_TILES = 8  # programs beyond those that one long prompt needs. They loop when a step has more tiles still
MAX_SCAN_PROGRAMS = 32  # for each head, likewise


class ScanTiling(NamedTuple):
    values: int  # features of a value head, for each program of the scan
    stages: int
    warps: int


class Prepared(NamedTuple):
    """What `convolve` and `solve` leave for each row."""

    query: Tensor  # [rows, key heads, key size]
    key: Tensor
    value: Tensor  # [rows, value heads, value size]
    solved: Tensor  # [rows, value heads, ROWS]: T
    scores: Tensor  # the same: P
    decays: Tensor  # [rows, value heads] float32: G


@triton.jit
def inverse(lower: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Of `I + lower`, for a strictly lower triangle. Each round inverts diagonal blocks of twice the size.

    That is forward substitution by blocks. A power series takes as many dots, but overflows where keys repeat.
    """
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    result = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        corner, blocks = tl.where((i ^ j) >> level == 1, -lower, 0.0).to(DTYPE), result.to(DTYPE)
        result = tl.dot(
            tl.dot(blocks, corner, input_precision="ieee").to(DTYPE), blocks, result, input_precision="ieee"
        )
    return result


@triton.jit
def read_tile(net: Net, scans: tl.tensor, tile: tl.tensor, tables: tl.tensor, unit: tl.tensor) -> tl.tuple:
    """A tile's scan, its offset there, and the rows that its convolution may read."""
    scan = scans + tl.load(tile + SCAN_TILE.scan) * SCAN.ints
    tail = find_tail(net, tables + tl.load(scan + SCAN.source), unit)
    window = Window(tl.load(scan + SCAN.first_row), tail, tl.load(scan + SCAN.position) > 0)
    return scan, tl.load(tile + SCAN_TILE.offset), window


@triton.jit(do_not_specialize=["first_head"])
def delta_convolve_kernel(
    net: Net,
    counts: tl.tensor,
    scans: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    prepared: Prepared,
    first_head: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    SHARING: tl.constexpr = net.HEADS // net.KEY_HEADS
    head, count = tl.program_id(0), tl.load(counts + COUNTS.scan_tiles)
    m, k, v = (
        tl.arange(0, ROWS)[:, None],
        tl.arange(0, net.PADDED_KEY)[None, :],
        tl.arange(0, net.PADDED_VALUE)[None, :],
    )
    query_at, key_at, value_at, _gate_at = head_columns(net, head)
    await_previous(PDL)
    release_next(PDL)
    for index in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        scan, first, window = read_tile(net, scans, tiles + index * SCAN_TILE.ints, tables, first_head + head)
        offset, row, live = first + m, window.first_row + first + m, first + m < tl.load(scan + SCAN.rows)
        value = convolved(net, window, offset, value_at, 2 * net.KEY, v, net.VALUE, live)
        tl.store(prepared.value + (row * net.HEADS + head) * net.VALUE + v, value, live & (v < net.VALUE))
        if head % SHARING == 0:
            shared = (row * net.KEY_HEADS + head // SHARING) * net.KEY + k
            query = unit_length(convolved(net, window, offset, query_at, 0, k, net.KEY, live))
            tl.store(prepared.query + shared, query * net.KEY**-0.5, live & (k < net.KEY))
            key = unit_length(convolved(net, window, offset, key_at, net.KEY, k, net.KEY, live))
            tl.store(prepared.key + shared, key, live & (k < net.KEY))


@triton.jit(do_not_specialize=["rate_site", "bias_site"])
def delta_solve_kernel(
    net: Net,
    counts: tl.tensor,
    scans: tl.tensor,
    tiles: tl.tensor,
    prepared: Prepared,
    extras: Extras,
    rate_site: tl.tensor,
    bias_site: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    head, count = tl.program_id(0), tl.load(counts + COUNTS.scan_tiles)
    m, k, key_head = tl.arange(0, ROWS), tl.arange(0, net.PADDED_KEY)[None, :], head // (net.HEADS // net.KEY_HEADS)
    await_previous(PDL)
    release_next(PDL)
    # Most programs go round once, so pipelining and hoisting would only cost registers.
    for index in tl.range(tl.program_id(1), count, tl.num_programs(1), num_stages=1, disable_licm=True):
        tile = tiles + index * SCAN_TILE.ints
        scan, offset = scans + tl.load(tile + SCAN_TILE.scan) * SCAN.ints, tl.load(tile + SCAN_TILE.offset) + m
        first_row = tl.load(scan + SCAN.first_row)
        row, live = first_row + offset, offset < tl.load(scan + SCAN.rows)
        own, shared = (row * net.HEADS + head)[:, None], (row * net.KEY_HEADS + key_head)[:, None] * net.KEY + k
        query = tl.load(prepared.query + shared, live[:, None] & (k < net.KEY), 0.0)
        key = tl.load(prepared.key + shared, live[:, None] & (k < net.KEY), 0.0)
        rate, bias = load_decay(net, extras, first_row, head, rate_site, bias_site)
        beta, g = load_gates(net, row, head, rate, bias, live)
        total = tl.cumsum(g, 0)
        tl.store(prepared.decays + row * net.HEADS + head, total, live)
        decay = tl.exp(tl.where(m[:, None] >= m[None, :], total[:, None] - total[None, :], float("-inf")))
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * decay
        tl.store(prepared.scores + own * ROWS + m[None, :], scores, live[:, None])
        overlaps = tl.dot(key, tl.trans(key), input_precision="ieee") * decay * beta[:, None]
        at = prepared.solved + own * ROWS + m[None, :]
        solved = inverse(tl.where(m[:, None] > m[None, :], overlaps, 0.0), at.dtype.element_ty) * beta[None, :]
        tl.store(at, solved, live[:, None])


@triton.jit(do_not_specialize=["first_head"])
def delta_scan_kernel(
    net: Net,
    counts: tl.tensor,
    scans: tl.tensor,
    tables: tl.tensor,
    prepared: Prepared,
    out: tl.tensor,
    first_head: tl.tensor,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """S, U and O are held transposed, so that the left operand of every dot is one that is in registers already."""
    BLOCKS: tl.constexpr = net.PADDED_VALUE // VALUES
    DTYPE: tl.constexpr = out.dtype.element_ty
    head, v = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * VALUES + tl.arange(0, VALUES)
    m, k, count = tl.arange(0, ROWS), tl.arange(0, net.PADDED_KEY), tl.load(counts + COUNTS.scans)
    cell, in_matrix = k[None, :] * net.VALUE + v[:, None], (k < net.KEY)[None, :] & (v < net.VALUE)[:, None]
    key_head, unit = head // (net.HEADS // net.KEY_HEADS), first_head + head
    await_previous(PDL)
    release_next(PDL)
    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        scan = scans + index * SCAN.ints
        first_row, rows = tl.load(scan + SCAN.first_row), tl.load(scan + SCAN.rows)
        source = find_matrix(net, tables + tl.load(scan + SCAN.source), unit)
        state = tl.load(source + cell, in_matrix & (tl.load(scan + SCAN.position) > 0), 0.0)
        # The rows up to the snapshot, if there is one, and then the rest.
        middle = tl.load(scan + SCAN.snapshot_rows)
        for half in range(tl.where(middle > 0, 0, 1), 2):
            start, end = tl.where(half == 0, 0, middle), tl.where(half == 0, middle, rows)
            for offset in tl.range(start, end, ROWS, num_stages=STAGES):
                row, live = first_row + offset + m, offset + m < rows
                own, shared = (row * net.HEADS + head)[:, None], (row * net.KEY_HEADS + key_head)[:, None] * net.KEY
                in_key, in_value = live[:, None] & (k < net.KEY)[None, :], live[:, None] & (v < net.VALUE)[None, :]
                query = tl.load(prepared.query + shared + k[None, :], in_key, 0.0)
                key = tl.load(prepared.key + shared + k[None, :], in_key, 0.0)
                value = tl.load(prepared.value + own * net.VALUE + v[None, :], in_value, 0.0)
                solved = tl.load(prepared.solved + own * ROWS + m[None, :], live[:, None], 0.0)
                scores = tl.load(prepared.scores + own * ROWS + m[None, :], live[:, None], 0.0)
                total = tl.load(prepared.decays + row * net.HEADS + head, live, 0.0)
                last = tl.load(prepared.decays + (first_row + tl.minimum(offset + ROWS, rows) - 1) * net.HEADS + head)

                rounded, decay = state.to(DTYPE), tl.exp(total)[None, :]
                missing = (
                    tl.trans(value).to(tl.float32) - tl.dot(rounded, tl.trans(key), input_precision="ieee") * decay
                )
                missing = tl.clamp(missing, -FLOAT16_MAX, FLOAT16_MAX, tl.PropagateNan.ALL).to(solved.dtype)
                updates = tl.dot(missing, tl.trans(solved), input_precision="ieee")
                result = tl.dot(rounded, tl.trans(query), input_precision="ieee") * decay
                result = tl.dot(updates.to(DTYPE), tl.trans(scores), result, input_precision="ieee")
                faded = (updates * tl.exp(last - total)[None, :]).to(DTYPE)
                state = tl.dot(faded, key, state * tl.exp(last), input_precision="ieee")
                tl.store(out + own * net.VALUE + v[None, :], tl.trans(result.to(DTYPE)), in_value)
            pages = tables + tl.load(scan + tl.where(half == 0, SCAN.snapshot, SCAN.state))
            tl.store(find_matrix(net, pages, unit) + cell, state, in_matrix)


@triton.jit(do_not_specialize=["first_head", "norm_site"])
def delta_finish_kernel(
    net: Net,
    counts: tl.tensor,
    scans: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    extras: Extras,
    norm: NormArgument,
    first_head: tl.tensor,
    norm_site: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    head, count = tl.program_id(0), tl.load(counts + COUNTS.scan_tiles)
    m, v, unit = tl.arange(0, ROWS)[:, None], tl.arange(0, net.PADDED_VALUE)[None, :], first_head + head
    _query_at, _key_at, _value_at, gate_at = head_columns(net, head)
    await_previous(PDL)
    release_next(PDL)
    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        scan, first, window = read_tile(net, scans, tiles + index * SCAN_TILE.ints, tables, unit)
        rows, row = tl.load(scan + SCAN.rows), window.first_row + first + m
        at, live = out + (row * net.HEADS + head) * net.VALUE + v, (first + m < rows) & (v < net.VALUE)
        z = tl.load(net.qkvz + row * net.QKVZ_STRIDE + gate_at + v, live, 0.0)
        gain = load_gain(norm, extras, window.first_row, norm_site, v, v < net.VALUE)
        tl.store(at, gated_norm(tl.load(at, live, 0.0).to(tl.float32), z, gain, norm, net.VALUE), live)
        if first + ROWS == tl.load(scan + SCAN.snapshot_rows):
            store_tail(net, window, head, first + ROWS, find_tail(net, tables + tl.load(scan + SCAN.snapshot), unit))
        if first + ROWS >= rows:
            store_tail(net, window, head, rows, find_tail(net, tables + tl.load(scan + SCAN.state), unit))


def scan(
    launch: Launcher, net: Net, heads: DeltaHeads, batch: Batch, extras: Extras, out: Tensor, tiling: ScanTiling
) -> None:
    rows, count = len(out), heads.value_heads
    queries, keys = (out.new_empty(rows, heads.key_heads, heads.key_size) for _ in range(2))
    # Where a token repeats, T's rounding errors add up over the tile. Its entries are at most 1, so it takes float16
    # in place of bfloat16, for three more bits.
    scores = out.new_empty(rows, count, SCAN_ROWS)
    solved = torch.empty_like(scores, dtype=torch.float32 if out.dtype == torch.float32 else torch.float16)
    decays = out.new_empty(rows, count, dtype=torch.float32)
    prepared = Prepared(queries, keys, torch.empty_like(out), solved, scores, decays)
    by_tile = (count, min(len(batch.scan_tiles), rows // SCAN_ROWS + SPARE_TILES))
    shared = {"net": net, "counts": batch.counts, "scans": batch.scans}
    launch(
        delta_convolve_kernel,
        by_tile,
        **shared,
        tiles=batch.scan_tiles,
        tables=batch.tables,
        prepared=prepared,
        first_head=heads.first_head,
        num_warps=8,
    )
    launch(
        delta_solve_kernel,
        by_tile,
        **shared,
        tiles=batch.scan_tiles,
        prepared=prepared,
        extras=extras,
        rate_site=heads.log_rate.site,
        bias_site=heads.decay_bias.site,
    )
    launch(
        delta_scan_kernel,
        (count * net.PADDED_VALUE.value // tiling.values, min(len(batch.scans), MAX_SCAN_PROGRAMS)),
        **shared,
        tables=batch.tables,
        prepared=prepared,
        out=out,
        first_head=heads.first_head,
        VALUES=tiling.values,
        STAGES=tiling.stages,
        num_warps=tiling.warps,
    )
    launch(
        delta_finish_kernel,
        by_tile,
        **shared,
        tiles=batch.scan_tiles,
        tables=batch.tables,
        out=out,
        extras=extras,
        norm=norm_argument(heads.norm),
        first_head=heads.first_head,
        norm_site=heads.norm.site,
        num_warps=8,
    )
