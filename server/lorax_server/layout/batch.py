"""What kernels are told about a step: arrays of int32 records in one buffer, which reaches the device in one copy.

Kernels read their work from these arrays, so a captured graph serves any requests that fit its shape. A buffer of zeros
is a batch that touches only page 0, which is what warm-up runs.

Rows are sorted by adapter, those without one first. A *band* is 16 ranks of one adapter, through all its modules.
The step's bands are numbered in row order, so any run of rows uses a run of bands. A *cell* holds the 16 numbers
that shrink makes for one row and one of its bands.

A *page list* is a request's pages in one cache group, and a record gives its start in `Batch.tables`. In a KV group,
lane k of block b is entry `b * lanes + k`. A window group's list lacks the blocks behind the window, and starts where
block 0 would be.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorax_server.layout.pages import MAX_KV_GROUPS, SCAN_ROWS, PageLayout

# These decide the order of sums, and so the bits. None may depend on the batch.
PREFILL_ROWS: Final = 128  # of one tile of prefill attention
KV_TILE: Final = 64  # positions in a tile of keys; tiles start at multiples of it
SPLIT_TOKENS: Final = 256  # split-KV decode cuts a row's context into splits of about this length...
MAX_SPLITS: Final = 32  # ...which grow once there are this many

DECODE_ONLY_ROWS: Final = 64  # up to here, leaving out the idle prefill kernels is worth a graph of its own
MAX_BANDS: Final = 4096  # in one pass
MAX_SCANNED_BANDS: Final = 512  # of one adapter, where a pass cannot be cut finer than SCAN_ROWS
MAX_EXTRAS_INTS: Final = 1 << 18  # in one pass, for adapters' records and the page lists before them
CELLS_PER_ROW: Final = 16  # room for a full step of rank 256; a step that needs more runs in several passes
# Steps of these sizes take shrink's small tiles, unless they have so many cells that those would need a second wave.
HEAVY_ROWS: Final = range(513, 1025)
HEAVY_CELLS: Final = 8192

Records = NDArray[np.void]


def record(*names: str, page_lists: bool = False) -> np.dtype[np.void]:
    """With `page_lists`, it ends with the start of a page list for each KV group."""
    lists: list[Any] = [("page_lists", np.int32, (MAX_KV_GROUPS,))] * page_lists
    return np.dtype([(name, np.int32) for name in names] + lists)


# How many records of each kind the step has.
COUNTS: Final = record("chunks", "prefill_tiles", "splits", "generated", "scans", "scan_tiles", "runs")
# `token` is `-1 - slot` for the token that the slot sampled last. `long_rope` picks LongRoPE's second table.
ROW: Final = record("token", "position", "padding", "long_rope", page_lists=True)
# `cell` is the one that the step's band 0 would have for this row. `extras` is where the adapter's record is in the
# buffer, or 0 if it has no extras; their pages are listed backwards from just before the record.
ROW_ADAPTER: Final = record("first_band", "end_band", "cell", "extras")
# A run of one request's rows. A prefill tile is the same, for at most PREFILL_ROWS prompt rows.
CHUNK: Final = record("first_row", "rows", "position", page_lists=True)
# The positions `start..end` of a generated row's context.
SPLIT: Final = record("row", "start", "end", page_lists=True)
GENERATED: Final = record("row", "first_split", "splits")
# A chunk's prompt rows, for delta nets. They read the state in the page list `source`, or zeros at position 0, and
# leave theirs in `state`. If `snapshot_rows` is not 0, the state after that many rows also goes to `snapshot`.
SCAN: Final = record("first_row", "rows", "position", "source", "state", "snapshot", "snapshot_rows")
# SCAN_ROWS rows of a scan, from its row `offset`.
SCAN_TILE: Final = record("scan", "offset")
# A chunk's generated rows, for delta nets. The state that is stored is the one after `certain_rows`, before any drafts.
RUN: Final = record("first_row", "rows", "certain_rows", "state")
# A strip's first tile, and the first tile of the page that it runs into. Both are -1 for a strip that a band lacks.
PLACE: Final = record("start", "next_page")
# A's second field is `page << 4 | quarters`: the number of that page, and the module's own rows (`tiles.py`).
A_PLACE: Final = record("start", "page_and_quarters")
STRIPS: Final = np.dtype([("a", A_PLACE), ("b", PLACE)])

ARRAYS: Final = {
    "counts": COUNTS,
    "row_adapters": ROW_ADAPTER,
    "rows": ROW,
    "chunks": CHUNK,
    "prefill_tiles": CHUNK,
    "splits": SPLIT,
    "generated": GENERATED,
    "scans": SCAN,
    "scan_tiles": SCAN_TILE,
    "runs": RUN,
}


def ints_in(kind: np.dtype[np.void]) -> int:
    return kind.itemsize // 4


def field_offset(kind: np.dtype[np.void], name: str) -> int:
    assert kind.fields is not None
    return kind.fields[name][1] // 4


def aligned(ints: int) -> int:
    """Kernels are compiled for arrays that start at a multiple of 16 bytes."""
    return -(-ints // 4) * 4


ROW_ADAPTERS_AT: Final = aligned(ints_in(COUNTS))  # whatever the shape, so that the head can find a row's extras


class Lora(Enum):
    """How many bands a tile of rows has. It picks tile shapes, which never change the bits."""

    NONE = 0
    FEW = 1
    MANY = 2
    HEAVY = 3  # many, and most rows have them all, as in a prompt for a high rank. Only for HEAVY_ROWS


class Shape(NamedTuple):
    """All that a forward graph fixes."""

    rows: int
    lora: Lora
    prompts: bool  # whether any row may be a prompt token
    vectors: bool = False  # whether any row's adapter may have vectors for the layers or the final norm


@dataclass(frozen=True)
class Batch:
    """Each of `ARRAYS` is a `[records, ints]` view of `buffer`."""

    shape: Shape
    buffer: Tensor
    cells: int  # that this pass may use
    counts: Tensor
    row_adapters: Tensor
    rows: Tensor
    chunks: Tensor
    prefill_tiles: Tensor
    splits: Tensor
    generated: Tensor
    scans: Tensor
    scan_tiles: Tensor
    runs: Tensor
    # [1 + bands, modules] of STRIPS. Entry 0 is the maximum of the others, so it says what no band targets.
    strips: Tensor
    tables: Tensor  # the memory of `strips`, flat: page lists follow the bands in use, and extras come last

    @cached_property
    def host(self) -> dict[str, Records]:
        """The records that are in use, for the reference kernels."""
        found = {name: getattr(self, name).cpu().numpy().view(kind)[:, 0] for name, kind in ARRAYS.items()}
        return found | {name: found[name][: found["counts"][0][name]] for name in COUNTS.names or ()}

    def column(self, name: str) -> Tensor:
        """One field of every row."""
        return torch.from_numpy(self.host["rows"][name].astype(np.int64)).to(self.buffer.device)


class Limits(NamedTuple):
    """The most that one step holds."""

    rows: int
    slots: int
    generated_rows: int
    positions: int  # of one request
    modules: int
    pages: PageLayout
    dtype: torch.dtype

    @property
    def blocks(self) -> int:
        return -(-self.positions // self.pages.block_tokens)

    @property
    def cells(self) -> int:
        return max(self.rows * CELLS_PER_ROW, max_adapter_bands(self.pages) * self.pages.chunk_grid)

    @property
    def page_list_ints(self) -> int:
        pages, state = self.pages, self.pages.state_pages(self.dtype).count
        windowed_rows = sum(lanes for window, lanes in pages.kv_groups if window) * (
            self.rows // pages.block_tokens + 1
        )
        # Besides its own state, a chunk may name a snapshot to read and one to write.
        return (
            self.slots * (pages.request_pages(self.positions, pages.block_tokens, self.dtype) + 2 * state)
            + windowed_rows
        )


def max_adapter_bands(pages: PageLayout) -> int:
    return MAX_SCANNED_BANDS if pages.state else MAX_BANDS


class BatchLayout:
    """Where each array lies for steps of at most `rows` rows."""

    def __init__(self, rows: int, limits: Limits) -> None:
        self.limits = limits
        chunks, generated = min(rows, limits.slots), min(rows, limits.generated_rows)
        scans = chunks if limits.pages.state else 0
        lengths = {
            "counts": 1,
            "row_adapters": rows,
            "rows": rows,
            "chunks": chunks,
            "prefill_tiles": rows // PREFILL_ROWS + chunks,
            "splits": generated * MAX_SPLITS,
            "generated": generated,
            "scans": scans,
            "scan_tiles": scans and rows // SCAN_ROWS + scans,
            "runs": scans,
        }
        self.spans: dict[str, slice] = {}
        self.tables = 0
        for name, kind in ARRAYS.items():
            self.spans[name] = slice(self.tables, self.tables + ints_in(kind) * lengths[name])
            self.tables = aligned(self.spans[name].stop)
        self.strip_ints = (1 + MAX_BANDS) * limits.modules * ints_in(STRIPS)
        self.size = self.tables + self.strip_ints + limits.page_list_ints + MAX_EXTRAS_INTS

    def batch(self, buffer: Tensor, shape: Shape) -> Batch:
        arrays = {name: buffer[self.spans[name]].view(-1, ints_in(kind)) for name, kind in ARRAYS.items()}
        tables = buffer[self.tables :]
        strips = tables[: self.strip_ints].view(-1, self.limits.modules, ints_in(STRIPS))
        return Batch(shape, buffer, self.limits.cells, strips=strips, tables=tables, **arrays)


def buckets(most: int) -> list[int]:
    """Row counts that get a graph. A large step pays for its padding, so they are no further apart than a tile."""
    found = [4, 16, 32, 64]
    while found[-1] < most:
        # Past 8,192 rows the gaps grow with the step, which keeps the number of graphs in bounds.
        last = found[-1]
        found.append(last + (64 if last < 1024 else 128 if last < 8192 else 1 << last.bit_length() - 5))
    return [*(rows for rows in found if rows < most), most]


def bucket_for(rows: int, choices: Sequence[int]) -> int:
    return choices[bisect_left(choices, rows)]


def sparse_buckets(choices: Sequence[int]) -> list[int]:
    """Those that get a graph for vectors, which are too rare to be worth the start-up time of all: 2ⁿ and 3·2ⁿ."""
    return [rows for rows in choices if rows // (rows & -rows) <= 3 or rows == choices[-1]]


def loras_for(rows: int) -> list[Lora]:
    return [lora for lora in Lora if lora is not Lora.HEAVY or rows in HEAVY_ROWS]


def forward_shapes(limits: Limits) -> list[Shape]:
    """Largest first, so that later graphs find room in the memory of earlier ones."""
    every = buckets(limits.rows)
    plain = [Shape(rows, lora, True) for rows in every for lora in loras_for(rows)]
    decode_only = [shape._replace(prompts=False) for shape in plain if shape.rows <= DECODE_ONLY_ROWS]
    vectors = [Shape(rows, Lora.MANY, True, vectors=True) for rows in sparse_buckets(every)]
    return sorted(decode_only + plain + vectors, key=lambda shape: shape.rows)[::-1]
