"""The embedding, with whatever each row's adapter does to it."""

import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.constants import cdiv, next_power_of_2
from lorax_server.kernels.extras import (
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
from lorax_server.kernels.interface import Embedding, LayerEmbedding
from lorax_server.kernels.launch import Launcher, await_previous, release_next
from lorax_server.kernels.lora.strips import RANKS
from lorax_server.kernels.norms import NormArgument, load_gain, norm_argument, standardised
from lorax_server.kernels.records import ROW
from lorax_server.layout.extras import SPARE_COLUMNS, lines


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
def token_of(rows: tl.tensor, last_tokens: tl.tensor, row: tl.tensor) -> tl.tensor:
    token = tl.load(rows + row * ROW.ints + ROW.token)
    return tl.load(last_tokens - 1 - token, mask=token < 0, other=token)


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
    PDL: tl.constexpr,
) -> None:
    # The first kernel of a graph: it releases nothing before the step's inputs have certainly arrived.
    await_previous(PDL)
    release_next(PDL)
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live, token, record = column < WIDTH, token_of(rows, last_tokens, row), record_of(extras, row)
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
        ranks = field(extras, record, EMBEDDING + RANK)
        for first in range(0, ranks if FIRST == 0 else 0, RANKS):
            for rank in tl.static_range(RANKS):
                present = first + rank < ranks
                a = load_row(extras, record, by_token + (first + rank) * TOKEN_LINES, token, present)
                b = load_row(extras, record, by_feature + (first + rank) * LINES, column, live & present)
                x += a.to(tl.float32) * b.to(tl.float32)
        x = adjusted(extras, record, SITE, x, column, live)
    x *= SCALE
    if places is not None and FIRST == 0:
        x += tl.load(places + tl.load(rows + row * ROW.ints + ROW.position) * WIDTH + column, live).to(tl.float32)
    tl.store(out + row * WIDTH + column, x, live)


def embed(launch: Launcher, embedding: Embedding, rows: Tensor, last_tokens: Tensor, extras: Extras) -> Tensor:
    held, width = embedding.table.shape
    out, block = embedding.table.new_empty(len(rows), width), min(next_power_of_2(width), 1024)
    launch(
        embed_kernel,
        (len(rows), cdiv(width, block)),
        table=embedding.table,
        places=embedding.places,
        rows=rows,
        last_tokens=last_tokens,
        extras=extras,
        out=out,
        SITE=embedding.site,
        SCALE=embedding.scale,
        FIRST=embedding.first_token,
        HELD=held,
        WIDTH=width,
        LINES=lines(width),
        TOKEN_LINES=lines(embedding.vocab + SPARE_COLUMNS),
        BLOCK=block,
    )
    return out


@triton.jit
def layer_inputs_kernel(
    projected: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    last_tokens: tl.tensor,
    extras: Extras,
    norm: NormArgument,
    SITE: tl.constexpr,
    PROJECTED_SCALE: tl.constexpr,
    TABLE_SCALE: tl.constexpr,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_previous(PDL)
    release_next(PDL)
    row, layer, column = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    live, token = column < WIDTH, token_of(rows, last_tokens, row)
    at = projected + (row * tl.num_programs(1) + layer) * WIDTH + column
    x = tl.load(at, live, 0.0).to(tl.float32) * PROJECTED_SCALE
    x = standardised(x, norm, live, WIDTH) * load_gain(norm, extras, row, SITE, column, live)
    own = table + (token.to(tl.int64) * tl.num_programs(1) + layer) * WIDTH + column
    tl.store(at, (x + tl.load(own, live & (token < VOCAB), 0.0).to(tl.float32) * TABLE_SCALE) * 0.5**0.5, live)


def layer_inputs(
    launch: Launcher, projected: Tensor, embedding: LayerEmbedding, rows: Tensor, last_tokens: Tensor, extras: Extras
) -> Tensor:
    """In place."""
    out = projected.unflatten(1, (-1, len(embedding.norm.weight)))
    launch(
        layer_inputs_kernel,
        out.shape[:2],
        projected=projected,
        table=embedding.table,
        rows=rows,
        last_tokens=last_tokens,
        extras=extras,
        norm=norm_argument(embedding.norm),
        SITE=embedding.norm.site,
        PROJECTED_SCALE=embedding.projected_scale,
        TABLE_SCALE=embedding.table_scale,
        VOCAB=len(embedding.table),
        WIDTH=out.shape[2],
        BLOCK=next_power_of_2(out.shape[2]),
        num_warps=1,
    )
    return out
