"""The embedding, with whatever each row's adapter does to it. A row without extras only takes the short way through."""

import triton
import triton.language as tl
from torch import Tensor

from lorax_server.extras import SPARE_COLUMNS, lines
from lorax_server.kernels.arguments import cdiv, next_power_of_2
from lorax_server.kernels.launch import Launcher, await_previous, release_next
from lorax_server.kernels.operands import Embedding
from lorax_server.kernels.paged import (
    BY_FEATURE,
    BY_TOKEN,
    EMBEDDING,
    RANK,
    ROW_COUNT,
    ROW_IDS,
    ROWS,
    Extras,
    adjusted,
    field,
    load_ids,
    load_row,
    record_of,
)
from lorax_server.kernels.strips import RANKS


@triton.jit
def find_token(extras: Extras, record: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Which of the adapter's own rows is the token's, or -1."""
    count, ids = field(extras, record, EMBEDDING + ROW_COUNT), field(extras, record, EMBEDDING + ROW_IDS)
    low, high = count * 0, count
    while low < high:
        middle = (low + high) // 2
        below = load_ids(extras, record, ids, middle, low < high) < token
        low, high = tl.where(below, middle + 1, low), tl.where(below, high, middle)
    return tl.where(load_ids(extras, record, ids, low, low < count) == token, low, -1)


@triton.jit
def embed_kernel(
    table: tl.tensor,
    places: tl.tensor,
    rows: tl.tensor,
    last_tokens: tl.tensor,
    extras: Extras,
    out: tl.tensor,
    SITE: tl.constexpr,
    SCALE: tl.constexpr,
    FIRST: tl.constexpr,
    HELD: tl.constexpr,
    WIDTH: tl.constexpr,
    LINES: tl.constexpr,
    TOKEN_LINES: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    # The first kernel of a graph: it releases nothing before the step's inputs have certainly arrived.
    await_previous(HOPPER)
    release_next(HOPPER)
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live, token, record = column < WIDTH, tl.load(rows + row * 4), record_of(extras, row)
    token = tl.load(last_tokens - 1 - token, mask=token < 0, other=token)
    held = (token >= FIRST) & (token < FIRST + HELD)
    x = tl.load(table + (token - FIRST).to(tl.int64) * WIDTH + column, live & held, 0.0).to(tl.float32)
    if record > 0:
        own = find_token(extras, record, token)
        if own >= 0:
            line = field(extras, record, EMBEDDING + ROWS) + own * LINES
            x = load_row(extras, record, line, column, live & (FIRST == 0)).to(tl.float32)
        by_feature, by_token = (
            field(extras, record, EMBEDDING + BY_FEATURE),
            field(extras, record, EMBEDDING + BY_TOKEN),
        )
        for first in range(0, field(extras, record, EMBEDDING + RANK) if FIRST == 0 else 0, RANKS):
            for rank in tl.static_range(RANKS):
                a = load_row(extras, record, by_token + (first + rank) * TOKEN_LINES, token, record > 0)
                b = load_row(extras, record, by_feature + (first + rank) * LINES, column, live)
                x += a.to(tl.float32) * b.to(tl.float32)
        x = adjusted(extras, record, SITE, x, column, live)
    x *= SCALE
    if places is not None and FIRST == 0:
        x += tl.load(places + tl.load(rows + row * 4 + 1) * WIDTH + column, live).to(tl.float32)
    tl.store(out + row * WIDTH + column, x, live)


def embed(launch: Launcher, embedding: Embedding, rows: Tensor, last_tokens: Tensor, extras: Extras) -> Tensor:
    held, width = embedding.table.shape
    out, block = embedding.table.new_empty(len(rows), width), min(next_power_of_2(width), 1024)
    launch(
        embed_kernel,
        (len(rows), cdiv(width, block)),
        *(embedding.table, embedding.places, rows, last_tokens, extras, out, embedding.site, embedding.scale),
        *(embedding.first_token, held, width, lines(width), lines(embedding.vocab + SPARE_COLUMNS), block),
    )
    return out
