"""A step's chunks on the host: which slots they belong to, how they are cut into passes, and which graph runs them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorax_server.layout.batch import (
    DECODE_ONLY_ROWS,
    HEAVY_CELLS,
    HEAVY_ROWS,
    MAX_BANDS,
    MAX_EXTRAS_INTS,
    STRIPS,
    Limits,
    Lora,
    Shape,
    bucket_for,
    ints_in,
    sparse_buckets,
)
from lorax_server.layout.tiles import MODULE_STRIPS, QUARTERS, TILE_WIDTH, WHOLE_STRIP

Ints = NDArray[np.int64]
Strips = NDArray[np.int32]  # one adapter's rows of `Batch.strips`: [bands, modules, ints]


class Resident(NamedTuple):
    """An adapter on the device. The base model counts as one with no bands."""

    strips: Strips
    vocab: int
    extras: NDArray[np.int32] = np.empty(0, np.int32)  # their pages, last first, then the record
    record_at: int = 0
    own_head: bool = False
    vectors: bool = False  # for the layers or the final norm

    @classmethod
    def base(cls, modules: int, vocab: int) -> "Resident":
        return cls(np.empty((0, modules, ints_in(STRIPS)), np.int32), vocab)


class Slots:
    """What is known of the request in each slot."""

    def __init__(self, limits: Limits) -> None:
        widths = [limits.blocks * group.lanes for group in limits.pages.kv_groups]
        widths += [limits.pages.state_pages(limits.dtype).count] if limits.pages.state else []
        self.pages = [np.zeros((limits.slots, width), np.int32) for width in widths]  # by cache group, state last
        self.prompt_tokens = np.zeros(limits.slots, np.int64)
        self.long_rope = np.zeros(limits.slots, np.bool_)


class Snapshot(NamedTuple):
    """Pages that hold a copy of a slot's recurrent state, as it is after `position` tokens."""

    position: int
    pages: Ints


@dataclass(frozen=True)
class Chunks:
    """Runs of consecutive tokens, one for each slot in a pass, sorted by adapter."""

    slots: Ints
    starts: Ints
    lengths: Ints
    token_starts: Ints  # into `tokens`
    entries: Ints  # where the chunk's first sampled token goes in the step's result; -1 if it samples none
    adapters: Ints  # into `residents`
    tokens: Ints
    residents: Sequence[Resident]
    restores: dict[int, Snapshot] = field(default_factory=dict)  # by slot: what the chunk at its position starts from
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # by slot: what is to be taken
    drafts: Ints | None = None  # how many of each chunk's last tokens are drafts, if any has some

    @property
    def rows(self) -> int:
        return int(self.lengths.sum())

    @cached_property
    def draws(self) -> Ints:
        """How many tokens each chunk samples."""
        return (self.entries >= 0) + (self.lengths - self.certain_rows)

    @property
    def certain_rows(self) -> Ints:
        """Those before its drafts."""
        return self.lengths if self.drafts is None else self.lengths - self.drafts

    @property
    def bands(self) -> Ints:
        return np.array([len(resident.strips) for resident in self.residents])

    @property
    def cells(self) -> int:
        return int((self.bands[self.adapters] * self.lengths).sum())

    @property
    def own_heads(self) -> bool:
        return any(resident.own_head for resident in self.residents)

    def between(self, first_row: int, end_row: int) -> "Chunks":
        ends = self.lengths.cumsum()
        skipped = np.maximum(first_row - (ends - self.lengths), 0)
        lengths = self.lengths - skipped - np.maximum(ends - end_row, 0)
        kept = lengths > 0
        adapters = self.adapters[kept]
        return replace(
            self,
            slots=self.slots[kept],
            starts=(self.starts + skipped)[kept],
            lengths=lengths[kept],
            token_starts=(self.token_starts + skipped)[kept],
            entries=np.where(ends <= end_row, self.entries, -1)[kept],
            drafts=None if self.drafts is None else np.where(ends <= end_row, self.drafts, 0)[kept],
            adapters=adapters - adapters[0],
            residents=self.residents[adapters[0] : adapters[-1] + 1],
        )

    def passes(self, slots: Slots, limits: Limits) -> Iterator["Chunks"]:
        """Itself, or pieces of it where ranks are so high that the LoRA workspace would overflow."""
        listed = sum(len(resident.extras) for resident in self.residents) <= MAX_EXTRAS_INTS
        if listed and self.bands.sum() <= MAX_BANDS and self.cells <= limits.cells:
            yield self
        elif self.drafts is not None and len(self.slots) == 1:
            yield from replace(self, lengths=self.certain_rows, drafts=None).passes(slots, limits)
        else:
            middle = self.middle(slots, limits.pages.chunk_grid)
            yield from self.between(0, middle).passes(slots, limits)
            yield from self.between(middle, self.rows).passes(slots, limits)

    def middle(self, slots: Slots, grid: int) -> int:
        """The row nearest to the middle before which it may be cut: in a prompt only on the grid, and no draft."""
        chunk, offset = unroll(self.lengths)
        position = self.starts[chunk] + offset
        on_grid = (position % grid == 0) | (position >= slots.prompt_tokens[self.slots[chunk]])
        cuts = np.flatnonzero(on_grid & (offset < self.certain_rows[chunk]))[1:]
        return int(cuts[np.abs(cuts - self.rows // 2).argmin()])

    def shape(self, slots: Slots, buckets: Sequence[int] | None = None) -> Shape:
        """With `buckets`, the one of `forward_shapes` that it runs as. Without, it is not padded."""
        vectors = any(resident.vectors for resident in self.residents)
        if buckets is None:
            return Shape(self.rows, self.lora(), self.has_prompts(slots), vectors)
        if vectors:
            return Shape(bucket_for(self.rows, sparse_buckets(buckets)), Lora.MANY, True, vectors)
        rows = bucket_for(self.rows, buckets)
        return Shape(rows, self.lora(), rows > DECODE_ONLY_ROWS or self.has_prompts(slots))

    def lora(self) -> Lora:
        bands = self.bands
        if not bands.any():
            return Lora.NONE
        if self.rows in HEAVY_ROWS and self.cells > HEAVY_CELLS:
            return Lora.HEAVY
        # A tile of rows walks every band of every adapter in it. One crowded tile would hold up a lean kernel.
        row_ends, first_rows = np.bincount(self.adapters, self.lengths).cumsum(), np.arange(0, self.rows, 64)
        first, last = np.searchsorted(row_ends, [first_rows, np.minimum(first_rows + 63, self.rows - 1)], "right")
        walked = bands.cumsum()[last] - (bands.cumsum() - bands)[first]
        return Lora.FEW if walked.mean() <= 1.5 and walked.max() <= 3 else Lora.MANY

    def has_prompts(self, slots: Slots) -> bool:
        return bool((self.starts < slots.prompt_tokens[self.slots]).any())


def locate_strips(directory: NDArray[np.int32], widths: Ints, pages: Sequence[int], page_tiles: int) -> Strips:
    """Where an adapter's strips are once it lies in `pages`.

    directory: [modules, ints] of MODULE_STRIPS
    widths:    [modules, 2] of inputs and outputs
    """
    modules = directory.view(MODULE_STRIPS)[:, 0]
    band, count = np.arange(modules["count"].max(initial=0))[:, None, None], modules["count"][:, None]
    tile = np.where(band < count - 1, modules["first"] + band * -(-widths // TILE_WIDTH), modules["last"])
    quarters = np.where(band < count - 1, WHOLE_STRIP, modules["quarters"][:, None])[..., 0]
    numbers, (page, place) = np.array([*pages, pages[-1]]), np.divmod(tile, page_tiles)
    start, following = numbers[page] * page_tiles + place, numbers[page + 1]
    fields = start[..., 0], following[..., 0] << QUARTERS | quarters, start[..., 1], following[..., 1] * page_tiles
    return np.where(band < count, np.stack(fields, -1), -1).astype(np.int32)


def ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int64)


def unroll(counts: Ints) -> tuple[Ints, Ints]:
    """For counts [2, 0, 1]: owners [0, 0, 2] and offsets [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
