"""What kernels are told about a step: views of one int32 buffer, which reaches the device in one copy.

Kernels read their work from these tensors, so a captured graph serves any requests that fit its shape.

Rows are sorted by adapter, those without one first. A *band* is 16 ranks of one adapter, through all its modules.
The step's bands are numbered in row order, so any run of rows uses a run of bands. A *cell* holds the 16 numbers
that shrink makes for one row and one of its bands.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Final, NamedTuple

from torch import Tensor

# These decide the order of sums, and so the bits. None may depend on the batch.
PROMPT_ROWS: Final = 128  # of one item of prompt attention
KV_TILE: Final = 64  # positions in a tile of keys; tiles start at multiples of it
PART_TOKENS: Final = 256  # a generated row attends to its context in parts of about this length...
MAX_PARTS: Final = 32  # ...which grow once there are this many

DECODE_ONLY_ROWS: Final = 64  # up to here, leaving out the idle prompt kernel is worth a graph of its own
MAX_BANDS: Final = 4096  # in one pass
MAX_EXTRAS_INTS: Final = 1 << 18  # in one pass, for adapters' records and the page lists before them
ROW_BANDS_AT: Final = 4  # in the buffer, whatever the shape, so that the head can find a row's record
CELLS_PER_ROW: Final = 16  # room for a full step of rank 256; a step that needs more runs in several passes
# Steps of these sizes take shrink's small tiles, unless they have so many cells that those would need a second wave.
HEAVY_ROWS: Final = range(513, 1025)
HEAVY_CELLS: Final = 8192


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
    shape: Shape
    buffer: Tensor
    cells: int  # that this pass may use
    counts: Tensor  # [4]: prompt items, parts, generated rows, chunks
    # [rows, 4]: token, position, the page for its KV (-1: a padding row), and which set of rotary angles it takes
    rows: Tensor
    # [rows, 4]: first band, end of its bands, the cell that its band 0 would have, and where its adapter's record is in
    # `buffer` (0: it has no extras). The pages of those extras are listed backwards from just before the record.
    row_bands: Tensor
    chunks: Tensor  # [*, 4]: first row, rows, first position, start of its page list in `tables`
    prompt_items: Tensor  # [*, 4]: the same, for at most PROMPT_ROWS prompt tokens
    parts: Tensor  # [*, 4]: row, first position, end position, start of its page list in `tables`
    generated: Tensor  # [*, 4]: row, first part, parts
    # [1 + bands, modules, 4]: where A's strip starts, the first tile of the page that it runs into, and the same for
    # B. All -1 for a strip that the band lacks. Entry 0 is the maximum of the others, so it says what no band targets.
    strips: Tensor
    tables: Tensor  # the memory of `strips`, flat: page lists follow the bands in use, and records follow those


class Limits(NamedTuple):
    """The most that one step holds."""

    rows: int
    slots: int
    generated_rows: int
    blocks: int  # of one request
    modules: int  # layers times projections


class BatchLayout:
    """Where each array lies for steps of at most `rows` rows."""

    def __init__(self, rows: int, limits: Limits) -> None:
        self.limits = limits
        chunks, generated = min(rows, limits.slots), min(rows, limits.generated_rows)
        entries = {
            "counts": 1,
            "row_bands": rows,
            "rows": rows,
            "chunks": chunks,
            "prompt_items": rows // PROMPT_ROWS + chunks,
            "parts": generated * MAX_PARTS,
            "generated": generated,
        }
        self.spans: dict[str, slice] = {}
        self.tables = 0
        for name, count in entries.items():
            self.spans[name] = slice(self.tables, self.tables + 4 * count)
            self.tables += 4 * count
        self.strip_ints = (1 + MAX_BANDS) * limits.modules * 4
        self.size = self.tables + self.strip_ints + limits.slots * limits.blocks + MAX_EXTRAS_INTS

    def batch(self, buffer: Tensor, shape: Shape) -> Batch:
        def entries(name: str) -> Tensor:
            return buffer[self.spans[name]].view(-1, 4)

        tables = buffer[self.tables :]
        return Batch(
            shape,
            buffer,
            max_cells(self.limits),
            buffer[self.spans["counts"]],
            entries("rows"),
            entries("row_bands"),
            entries("chunks"),
            entries("prompt_items"),
            entries("parts"),
            entries("generated"),
            tables[: self.strip_ints].view(-1, self.limits.modules, 4),
            tables,
        )


def max_cells(limits: Limits) -> int:
    return max(limits.rows * CELLS_PER_ROW, MAX_BANDS)


def buckets(most: int) -> list[int]:
    """Row counts that get a graph. A large step pays for its padding, so they are no further apart than a tile."""
    found = [4, 16, 32, 64]
    while found[-1] < most:
        found.append(found[-1] + (64 if found[-1] < 1024 else 128))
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
