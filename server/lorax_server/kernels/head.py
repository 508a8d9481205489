"""What surrounds the head's base product: picking its rows, adapters' own heads, and the soft cap.

Rows go in tiles of 16. In each tile the first row of an adapter does the work for all of that adapter's rows, so a
replaced head is read once for the tile, and the programs of the other rows end at once.
"""

import triton
import triton.language as tl
from torch import Tensor

from lorax_server.extras import lines
from lorax_server.kernels.arguments import cdiv, next_power_of_2
from lorax_server.kernels.launch import Launcher, await_previous, release_next
from lorax_server.kernels.paged import (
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
    VECTORS,
    Extras,
    adjusted,
    field,
    load_ids,
    load_row,
    locate,
    record_of,
)
from lorax_server.kernels.slices import tanh
from lorax_server.kernels.strips import RANKS, product
from lorax_server.tiles import TILE_RANKS, strip_count

TILE_ROWS = tl.constexpr(16)
OWN_ROWS = tl.constexpr(64)  # of an adapter's, multiplied at a time
SPAN = tl.constexpr(256)  # columns that LoRA is added to at a time
CAP_BLOCK = tl.constexpr(2048)


@triton.jit
def gather_kernel(
    table: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    # The first kernel of a graph: it releases nothing before the step's inputs have certainly arrived.
    await_previous(HOPPER)
    release_next(HOPPER)
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(table + tl.load(rows + row * STRIDE) * WIDTH + column, mask=column < WIDTH)
    tl.store(out + row * WIDTH + column, values, mask=column < WIDTH)


def gather(launch: Launcher, table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows[:, 0]]`"""
    width = table.shape[1]
    out = table.new_empty(len(rows), width)
    launch(gather_kernel, (len(rows),), table, rows, out, rows.stride(0), width, next_power_of_2(width))
    return out


@triton.jit
def fellows(extras: Extras, rows: tl.tensor, STRIDE: tl.constexpr) -> tl.tuple:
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
    HOPPER: tl.constexpr,
) -> None:
    """Multiplies by the adapter's own rows of the head, into their tokens' columns; or if SHRINK, by its A."""
    await_previous(HOPPER)
    release_next(HOPPER)
    record, member, same = fellows(extras, rows, STRIDE)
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
            total = product(weights, inputs, total, False)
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
    HOPPER: tl.constexpr,
) -> None:
    """Adds `shrunk @ B.T`, then applies the head's vectors."""
    await_previous(HOPPER)
    release_next(HOPPER)
    record, member, same = fellows(extras, rows, STRIDE)
    rank, by_token = field(extras, record, HEAD + RANK), field(extras, record, HEAD + BY_TOKEN)
    gain, shift = field(extras, record, VECTORS + 2 * SITE + FIRST), field(extras, record, VECTORS + 2 * SITE + SECOND)
    end = tl.where((rank > 0) | (gain >= 0) | (shift >= 0), COLUMNS, 0)
    for first in range(tl.program_id(0) * SPAN, end, tl.num_programs(0) * SPAN):
        column, term = (first + tl.arange(0, SPAN))[None, :], tl.zeros((TILE_ROWS, SPAN), tl.float32)
        for band in range(0, rank, RANKS):
            r = band + tl.arange(0, RANKS)
            b = load_row(
                extras, record, by_token + r[:, None] * LINES, column, (column < LINES * LINE) & (r >= 0)[:, None]
            )
            inputs = tl.load(shrunk + member[:, None] * DEPTH + r[None, :], same[:, None], 0.0)
            term = tl.dot(inputs, b, term, input_precision="ieee")
        at, live = logits + member[:, None] * COLUMNS + column, same[:, None] & (column < COLUMNS)
        tl.store(at, adjusted(extras, record, SITE, tl.load(at, live) + term, column, column < COLUMNS), live)


def apply_own_heads(launch: Launcher, x: Tensor, rows: Tensor, logits: Tensor, site: int, extras: Extras) -> None:
    (count, width), columns, processors = x.shape, logits.shape[1], launch.chip.processors
    shrunk = x.new_empty(count, strip_count(width) * TILE_RANKS)
    for out, programs in ((logits, 3 * processors), (shrunk, 4)):
        sizes = (rows.stride(0), out.shape[1], width, lines(width))
        launch(own_rows_kernel, (programs, count), x, extras, rows, out, *sizes, out is shrunk)
    sizes = (rows.stride(0), columns, shrunk.shape[1], lines(columns))
    launch(own_terms_kernel, (processors, count), shrunk, extras, rows, logits, *sizes, site)


@triton.jit
def cap_kernel(logits: tl.tensor, COLUMNS: tl.constexpr, CAP: tl.constexpr, HOPPER: tl.constexpr) -> None:
    await_previous(HOPPER)
    release_next(HOPPER)
    column = tl.program_id(0) * CAP_BLOCK + tl.arange(0, CAP_BLOCK)
    at = logits + tl.program_id(1) * COLUMNS + column
    tl.store(at, tanh(tl.load(at, column < COLUMNS) / CAP) * CAP, column < COLUMNS)


def cap(launch: Launcher, logits: Tensor, limit: float) -> None:
    rows, columns = logits.shape
    launch(cap_kernel, (cdiv(columns, CAP_BLOCK.value), rows), logits, columns, limit)
