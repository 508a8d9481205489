"""Device functions that read an adapter's extras (`extras.py`) out of the pool.

A `record` of 0 stands for an adapter without extras, whose fields all read as -1.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.constants import constants
from lorax_server.kernels.records import ROW_ADAPTER
from lorax_server.layout import batch
from lorax_server.layout import extras as layout
from lorax_server.layout.pages import Pool

LINE, LINE_IDS = tl.constexpr(layout.LINE), tl.constexpr(layout.LINE_IDS)
EMBEDDING, HEAD, VECTORS = map(tl.constexpr, (layout.EMBEDDING, layout.HEAD, layout.VECTORS))
ROW_COUNT, ROW_IDS, ROWS = map(tl.constexpr, (layout.ROW_COUNT, layout.ROW_IDS, layout.ROWS))
RANK, BY_FEATURE, BY_TOKEN = map(tl.constexpr, (layout.RANK, layout.BY_FEATURE, layout.BY_TOKEN))
FIRST, SECOND = tl.constexpr(layout.FIRST), tl.constexpr(layout.SECOND)
ROW_ADAPTERS_AT = tl.constexpr(batch.ROW_ADAPTERS_AT)


class Extras(NamedTuple):
    """The step's adapters, as a kernel argument."""

    pool: Tensor
    words: Tensor  # the pool, as int32
    buffer: Tensor  # `Batch.buffer`
    PAGE_LINES: tl.constexpr
    LINE_WORDS: tl.constexpr


def extras_of(pool: Pool, buffer: Tensor) -> Extras:
    sizes = pool.pages.shape[1] // layout.LINE, layout.LINE * pool.pages.itemsize // 4
    return Extras(pool.pages, pool.pages.view(torch.int32), buffer, *constants(*sizes))


@triton.jit
def record_of(extras: Extras, row: tl.tensor) -> tl.tensor:
    return tl.load(extras.buffer + ROW_ADAPTERS_AT + row * ROW_ADAPTER.ints + ROW_ADAPTER.extras)


@triton.jit
def field(extras: Extras, record: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.load(extras.buffer + record + index, record > 0, -1)


@triton.jit
def locate(extras: Extras, record: tl.tensor, line: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Which of the pool's lines it is."""
    page = tl.load(extras.buffer + record - 1 - line // extras.PAGE_LINES, live, 0)
    return page.to(tl.int64) * extras.PAGE_LINES + line % extras.PAGE_LINES


@triton.jit
def load_row(extras: Extras, record: tl.tensor, line: tl.tensor, feature: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Features of the row that starts at `line`; zero where not `live`."""
    return tl.load(
        extras.pool + locate(extras, record, line + feature // LINE, live) * LINE + feature % LINE, live, 0.0
    )


@triton.jit
def load_ids(extras: Extras, record: tl.tensor, line: tl.tensor, index: tl.tensor, live: tl.tensor) -> tl.tensor:
    at = locate(extras, record, line + index // LINE_IDS, live) * extras.LINE_WORDS + index % LINE_IDS
    return tl.load(extras.words + at, live, -1)


@triton.jit
def vector_line(extras: Extras, record: tl.tensor, site: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    return field(extras, record, VECTORS + 2 * site + WHICH)


@triton.jit
def load_vector(
    extras: Extras, record: tl.tensor, site: tl.tensor, WHICH: tl.constexpr, feature: tl.tensor, live: tl.tensor
) -> tl.tuple:
    """Whether the adapter has it, and its values in float32."""
    line = vector_line(extras, record, site, WHICH)
    return line >= 0, load_row(extras, record, line, feature, live & (line >= 0)).to(tl.float32)


@triton.jit
def adjusted(
    extras: Extras, record: tl.tensor, site: tl.tensor, y: tl.tensor, feature: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """A module's output after the adapter's vectors. Without any, it keeps its bits."""
    gained, gain = load_vector(extras, record, site, FIRST, feature, live)
    shifted, shift = load_vector(extras, record, site, SECOND, feature, live)
    wide = y.to(tl.float32)
    wide = tl.where(gained, wide + wide * gain, wide)
    return tl.where(shifted, wide + shift, wide).to(y.dtype)
