"""What surrounds the head's GEMM: picking its rows, adapters' own heads, and the logits' scale and soft cap.

Rows go in tiles of 16. In each tile the first row of an adapter does the work for all of that adapter's rows, so a
replaced head is read once for the tile, and the programs of the other rows end at once.
"""

import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.constants import cdiv, next_power_of_2
from lorax_server.kernels.extras import (
    BY_FEATURE,
    BY_TOKEN,
    FIRST,
    HEAD,
    LINE,
    RANK,
    ROW_COUNT,
    ROW_IDS,
    ROWS,
    SECOND,
    Extras,
    adjusted,
    field,
    load_ids,
    load_row,
    locate,
    record_of,
    vector_line,
)
from lorax_server.kernels.launch import Launcher, await_previous, release_next
from lorax_server.kernels.linear.slices import tanh
from lorax_server.kernels.lora.strips import RANKS, dot
from lorax_server.layout.extras import lines
from lorax_server.layout.tiles import TILE_RANKS, strip_count

TILE_ROWS = tl.constexpr(16)
OWN_ROWS = tl.constexpr(64)  # of an adapter's, multiplied at a time
SPAN = tl.constexpr(256)  # columns that LoRA is added to at a time
RESCALE_BLOCK = tl.constexpr(2048)


@triton.jit
def gather_kernel(
    table: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # The first kernel of a graph: it releases nothing before the step's inputs have certainly arrived.
    await_previous(PDL)
    release_next(PDL)
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(table + tl.load(rows + row * STRIDE) * WIDTH + column, mask=column < WIDTH)
    tl.store(out + row * WIDTH + column, values, mask=column < WIDTH)


def gather(launch: Launcher, table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows[:, 0]]`"""
    width = table.shape[1]
    out = table.new_empty(len(rows), width)
    block = next_power_of_2(width)
    launch(
        gather_kernel, (len(rows),), table=table, rows=rows, out=out, STRIDE=rows.stride(0), WIDTH=width, BLOCK=block
    )
    return out


@triton.jit
def adapter_rows(extras: Extras, rows: tl.tensor, STRIDE: tl.constexpr) -> tl.tuple:
    """The record that this program works for (0: none), its tile's rows, and which of them have that record."""
    own, count = tl.program_id(1), tl.num_programs(1)
    member = own // TILE_ROWS * TILE_ROWS + tl.arange(0, TILE_ROWS)
    record = record_of(extras, tl.load(rows + own * STRIDE))
    same = (member < count) & (record_of(extras, tl.load(rows + member * STRIDE, member < count, 0)) == record)
    return tl.where(tl.min(tl.where(same, member, count)) == own, record, 0), member, same


@triton.jit
def own_rows_kernel(
    x: tl.tensor,
    extras: Extras,
    rows: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
    LINES: tl.constexpr,
    SHRINK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiplies by the adapter's own rows of the head, into their tokens' columns; or if SHRINK, by its A."""
    await_previous(PDL)
    release_next(PDL)
    record, member, same = adapter_rows(extras, rows, STRIDE)
    count = field(extras, record, HEAD + (RANK if SHRINK else ROW_COUNT))
    first_line = field(extras, record, HEAD + (BY_FEATURE if SHRINK else ROWS))
    k = tl.arange(0, LINE)[None, :]
    for first in range(tl.program_id(0) * OWN_ROWS, count, tl.num_programs(0) * OWN_ROWS):
        index, total = first + tl.arange(0, OWN_ROWS), tl.zeros((OWN_ROWS, TILE_ROWS), tl.float32)
        live = index < count
        for step in tl.range(0, LINES, num_stages=5):
            line = locate(extras, record, first_line + index * LINES + step, live)
            weights = tl.load(extras.pool + line[:, None] * LINE + k, live[:, None], 0.0)
            inputs = tl.load(x + member[:, None] * K + step * LINE + k, same[:, None] & (step * LINE + k < K), 0.0)
            total = dot(weights, inputs, total, False)
        column = index if SHRINK else load_ids(extras, record, field(extras, record, HEAD + ROW_IDS), index, live)
        tl.store(out + member[None, :] * COLUMNS + column[:, None], total, live[:, None] & same[None, :])


@triton.jit
def own_terms_kernel(
    shrunk: tl.tensor,
    extras: Extras,
    rows: tl.tensor,
    logits: tl.tensor,
    STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    LINES: tl.constexpr,
    SITE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Adds `shrunk @ B.T`, then applies the head's vectors."""
    await_previous(PDL)
    release_next(PDL)
    record, member, same = adapter_rows(extras, rows, STRIDE)
    rank, by_token = field(extras, record, HEAD + RANK), field(extras, record, HEAD + BY_TOKEN)
    gain, shift = vector_line(extras, record, SITE, FIRST), vector_line(extras, record, SITE, SECOND)
    end = tl.where((rank > 0) | (gain >= 0) | (shift >= 0), COLUMNS, 0)
    for first in range(tl.program_id(0) * SPAN, end, tl.num_programs(0) * SPAN):
        column, term = (first + tl.arange(0, SPAN))[None, :], tl.zeros((TILE_ROWS, SPAN), tl.float32)
        for band in range(0, rank, RANKS):
            r = band + tl.arange(0, RANKS)
            b = load_row(
                extras, record, by_token + r[:, None] * LINES, column, (column < LINES * LINE) & (r < rank)[:, None]
            )
            inputs = tl.load(shrunk + member[:, None] * DEPTH + r[None, :], same[:, None] & (r < rank)[None, :], 0.0)
            term = tl.dot(inputs, b, term, input_precision="ieee")
        at, live = logits + member[:, None] * COLUMNS + column, same[:, None] & (column < COLUMNS)
        tl.store(at, adjusted(extras, record, SITE, tl.load(at, live) + term, column, column < COLUMNS), live)


def apply_own_heads(launch: Launcher, x: Tensor, rows: Tensor, logits: Tensor, site: int, extras: Extras) -> None:
    (count, width), columns, sms = x.shape, logits.shape[1], launch.chip.sms
    shrunk = x.new_empty(count, strip_count(width) * TILE_RANKS)
    for out, programs in ((logits, 3 * sms), (shrunk, 4)):
        launch(
            own_rows_kernel,
            (programs, count),
            x=x,
            extras=extras,
            rows=rows,
            out=out,
            STRIDE=rows.stride(0),
            COLUMNS=out.shape[1],
            K=width,
            LINES=lines(width),
            SHRINK=out is shrunk,
        )
    launch(
        own_terms_kernel,
        (sms, count),
        shrunk=shrunk,
        extras=extras,
        rows=rows,
        logits=logits,
        STRIDE=rows.stride(0),
        COLUMNS=columns,
        DEPTH=shrunk.shape[1],
        LINES=lines(columns),
        SITE=site,
    )


@triton.jit
def rescale_kernel(
    logits: tl.tensor, COLUMNS: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr, PDL: tl.constexpr
) -> None:
    await_previous(PDL)
    release_next(PDL)
    column = tl.program_id(0) * RESCALE_BLOCK + tl.arange(0, RESCALE_BLOCK)
    at = logits + tl.program_id(1) * COLUMNS + column
    logit = tl.load(at, column < COLUMNS) * SCALE
    tl.store(at, logit if CAP is None else tanh(logit / CAP) * CAP, column < COLUMNS)


def rescale(launch: Launcher, logits: Tensor, scale: float, cap: float | None) -> None:
    rows, columns = logits.shape
    grid = (cdiv(columns, RESCALE_BLOCK.value), rows)
    launch(rescale_kernel, grid, logits=logits, COLUMNS=columns, SCALE=scale, CAP=cap)
