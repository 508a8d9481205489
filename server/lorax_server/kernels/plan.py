"""Turns a step's chunks into the arrays that `batch.py` describes. All on the host, in numpy."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorax_server.kernels.batch import (
    DECODE_ONLY_ROWS,
    HEAVY_CELLS,
    HEAVY_ROWS,
    KV_TILE,
    MAX_BANDS,
    MAX_EXTRAS_INTS,
    MAX_PARTS,
    PART_TOKENS,
    PROMPT_ROWS,
    BatchLayout,
    Lora,
    Shape,
    bucket_for,
    sparse_buckets,
)
from lorax_server.tiles import TILE_WIDTH

Ints = NDArray[np.int64]
Strips = NDArray[np.int32]  # one adapter's part of `Batch.strips`: [bands, modules, 4]


class Resident(NamedTuple):
    """An adapter on the device. The base model counts as one with no bands."""

    strips: Strips
    vocab: int
    extras: NDArray[np.int32] = np.empty(0, np.int32)  # their pages, last first, then the record
    record_at: int = 0
    own_head: bool = False
    vectors: bool = False  # for the layers or the final norm


class Slots:
    """What is known of the request in each slot."""

    def __init__(self, slots: int, blocks: int, block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self.pages = np.zeros((slots, blocks), np.int32)
        self.prompt_tokens = np.zeros(slots, np.int64)
        self.long_rope = np.zeros(slots, np.bool_)


@dataclass(frozen=True)
class Chunks:
    """Runs of consecutive tokens, one for each slot in a pass, sorted by adapter."""

    slots: Ints
    starts: Ints
    lengths: Ints
    token_starts: Ints  # into `tokens`
    entries: Ints  # where the chunk's sampled token goes in the step's result; -1 if it samples none
    adapters: Ints  # into `residents`
    tokens: Ints
    residents: Sequence[Resident]

    @property
    def rows(self) -> int:
        return int(self.lengths.sum())

    @property
    def samples(self) -> int:
        return int((self.entries >= 0).sum())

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
            adapters=adapters - adapters[0],
            residents=self.residents[adapters[0] : adapters[-1] + 1],
        )

    def passes(self, max_cells: int) -> Iterator["Chunks"]:
        """Itself, or pieces of it where ranks are so high that the LoRA workspace would overflow."""
        listed = sum(len(resident.extras) for resident in self.residents) <= MAX_EXTRAS_INTS
        if listed and self.bands.sum() <= MAX_BANDS and self.cells <= max_cells:
            yield self
        else:
            middle = self.rows // 2
            yield from self.between(0, middle).passes(max_cells)
            yield from self.between(middle, self.rows).passes(max_cells)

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

    directory: [modules, 3] of A's first tile, B's first tile and strip count, counted from the adapter's start
    widths:    [modules, 2] of inputs and outputs
    """
    band = np.arange(directory[:, 2].max(initial=0))[:, None, None]
    present = band < directory[:, 2:]
    tile = np.where(present, directory[:, :2] + band * -(-widths // TILE_WIDTH), 0)
    page_starts = np.array([*pages, pages[-1]]) * page_tiles
    page, place = np.divmod(tile, page_tiles)
    pairs = np.stack([page_starts[page] + place, page_starts[page + 1]], -1)
    return np.where(present, pairs.reshape(*tile.shape[:2], 4), -1).astype(np.int32)


def write_batch(buffer: NDArray[np.int32], layout: BatchLayout, chunks: Chunks, slots: Slots) -> int:
    """Fills `buffer`, and returns how much of it the device needs."""

    def write(name: str, *columns: NDArray[Any]) -> NDArray[np.int32]:
        """Returns the entries that are left over."""
        entries = buffer[layout.spans[name]].reshape(-1, 4)
        for index, column in enumerate(columns):
            entries[: len(column), index] = column
        return entries[len(columns[0]) :]

    tables = buffer[layout.tables :]
    bands = chunks.bands
    total_bands = int(bands.sum())
    strips = tables[: (1 + total_bands) * layout.limits.modules * 4].reshape(1 + total_bands, -1, 4)
    np.concatenate([resident.strips for resident in chunks.residents], out=strips[1:])
    strips[1:].max(0, initial=-1, out=strips[0])

    blocks = -(-(chunks.starts + chunks.lengths) // slots.block_tokens)
    page_lists = strips.size + blocks.cumsum() - blocks
    owner, block = unroll(blocks)
    tables[strips.size : strips.size + len(block)] = slots.pages[chunks.slots[owner], block]

    first_rows = chunks.lengths.cumsum() - chunks.lengths
    write("chunks", first_rows, chunks.lengths, chunks.starts, page_lists)

    chunk, offset = unroll(chunks.lengths)
    slot, position = chunks.slots[chunk], chunks.starts[chunk] + offset
    tokens = chunks.tokens[chunks.token_starts[chunk] + offset]
    page = slots.pages[slot, position // slots.block_tokens]
    padding = write("rows", np.where(tokens < 0, -1 - slot, tokens), position, page, slots.long_rope[slot])
    padding[:] = 0, 0, -1, 0

    used, records = layout.tables + strips.size + len(block), np.zeros(len(bands), np.int64)
    for index, resident in enumerate(chunks.residents):
        if len(resident.extras):
            buffer[used : used + len(resident.extras)], records[index] = resident.extras, used + resident.record_at
            used += len(resident.extras)

    own = bands[chunks.adapters][chunk]
    end_band, end_cell = bands.cumsum()[chunks.adapters][chunk], own.cumsum()
    padding = write("row_bands", end_band - own, end_band, end_cell - end_band, records[chunks.adapters][chunk])
    padding[:] = total_bands, total_bands, end_cell[-1] - total_bands, 0

    prompt_rows = np.clip(slots.prompt_tokens[chunks.slots] - chunks.starts, 0, chunks.lengths)
    owner, item = unroll(-(-prompt_rows // PROMPT_ROWS))
    longest_first = np.argsort(-(chunks.starts[owner] + item * PROMPT_ROWS), kind="stable")
    owner, skipped = owner[longest_first], item[longest_first] * PROMPT_ROWS
    sizes = np.minimum(prompt_rows[owner] - skipped, PROMPT_ROWS)
    write("prompt_items", first_rows[owner] + skipped, sizes, chunks.starts[owner] + skipped, page_lists[owner])

    generated = np.flatnonzero(offset >= prompt_rows[chunk])
    context = position[generated] + 1
    part_size = part_tokens(context)
    parts = -(-context // part_size)
    write("generated", generated, parts.cumsum() - parts, parts)
    owner, part = unroll(parts)
    row, start = generated[owner], part * part_size[owner]
    write("parts", row, start, np.minimum(start + part_size[owner], context[owner]), page_lists[chunk[row]])

    buffer[layout.spans["counts"]] = len(sizes), len(row), len(generated), len(chunks.slots)
    return used


def part_tokens(context: Ints) -> Ints:
    """Cuts each context into near-equal parts of whole tiles. A function of that context alone."""
    parts = np.minimum(-(-context // PART_TOKENS), MAX_PARTS)
    return -(-context // (parts * KV_TILE)) * KV_TILE


def ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int64)


def unroll(counts: Ints) -> tuple[Ints, Ints]:
    """For counts [2, 0, 1]: owners [0, 0, 2] and offsets [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
