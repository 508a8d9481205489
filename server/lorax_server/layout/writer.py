"""Writes a pass's chunks as the records that `batch.py` describes. All on the host, in numpy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lorax_server.layout.batch import (
    ARRAYS,
    COUNTS,
    KV_TILE,
    MAX_EXTRAS_INTS,
    MAX_SPLITS,
    PREFILL_ROWS,
    SPLIT_TOKENS,
    STRIPS,
    BatchLayout,
    Records,
    ints_in,
)
from lorax_server.layout.pages import MAX_KV_GROUPS, SCAN_ROWS
from lorax_server.layout.plan import Chunks, Ints, Resident, Slots, ints, unroll


class KeptExtras:
    """Keeps adapters' extras at the end of the device's buffer from pass to pass.

    They list an adapter's pages, so with LoRA on experts they can be longer than all the rest of a decode step.
    """

    def __init__(self, largest: BatchLayout) -> None:
        self.room = range(largest.size - MAX_EXTRAS_INTS, largest.size)
        self.end = self.room.start
        # By the array's identity, which is new with every upload. Holding the array keeps that from being reused.
        self.kept: dict[int, tuple[int, NDArray[np.int32]]] = {}

    def write(self, buffer: NDArray[np.int32], residents: Sequence[Resident]) -> tuple[Ints, slice]:
        """Returns where each one's extras start, and what it wrote, which must reach the device before the pass."""
        arrays = [resident.extras for resident in residents]
        if self.end + sum(len(array) for array in arrays if id(array) not in self.kept) > self.room.stop:
            self.end, self.kept = self.room.start, {}  # passes run in order, so the earlier ones have read theirs
        first = self.end
        for array in arrays:
            if len(array) and id(array) not in self.kept:
                self.kept[id(array)] = self.end, array
                buffer[self.end : self.end + len(array)] = array
                self.end += len(array)
        return ints(self.kept[id(array)][0] if len(array) else 0 for array in arrays), slice(first, self.end)


def write_batch(
    buffer: NDArray[np.int32], layout: BatchLayout, chunks: Chunks, slots: Slots, kept_extras: Ints | None = None
) -> int:
    """Fills `buffer`, and returns how much of it the device needs. Without `kept_extras`, that includes the extras."""
    writer = Writer(buffer, layout, chunks, slots)
    writer.strips()
    page_lists = writer.page_lists()
    writer.rows(page_lists)
    writer.prefill_tiles(page_lists)
    writer.splits(page_lists)
    if layout.limits.pages.state:
        writer.recurrent()
    writer.row_adapters(kept_extras)
    return layout.tables + writer.used


def split_tokens(context: Ints) -> Ints:
    """Cuts each context into near-equal splits of whole tiles. A function of that context alone."""
    splits = np.minimum(-(-context // SPLIT_TOKENS), MAX_SPLITS)
    return -(-context // (splits * KV_TILE)) * KV_TILE


class Writer:
    def __init__(self, buffer: NDArray[np.int32], layout: BatchLayout, chunks: Chunks, slots: Slots) -> None:
        self.buffer, self.layout, self.chunks, self.slots = buffer, layout, chunks, slots
        self.tables, self.used = buffer[layout.tables :], 0
        buffer[layout.spans["counts"]] = 0
        self.counts = buffer[layout.spans["counts"]].view(COUNTS)
        self.bands = chunks.bands
        self.first_rows = chunks.lengths.cumsum() - chunks.lengths
        self.prompt_rows = np.clip(slots.prompt_tokens[chunks.slots] - chunks.starts, 0, chunks.lengths)
        self.chunk, self.offset = unroll(chunks.lengths)  # of each row
        self.position = chunks.starts[self.chunk] + self.offset

    def write(self, name: str, **fields: NDArray[Any]) -> Records:
        """Returns the records that are left over."""
        records, count = self.buffer[self.layout.spans[name]].view(ARRAYS[name]), len(next(iter(fields.values())))
        written = records[:count]
        for field, values in fields.items():
            written[field] = values
        if name in (COUNTS.names or ()):
            self.counts[name] = count
        return records[count:]

    def append(self, values: NDArray[Any]) -> int:
        """Adds to `Batch.tables`, and returns where."""
        start, self.used = self.used, self.used + len(values)
        self.tables[start : self.used] = values
        return start

    def strips(self) -> None:
        entries = 1 + int(self.bands.sum())
        self.used = entries * self.layout.limits.modules * ints_in(STRIPS)
        strips = self.tables[: self.used].reshape(entries, -1, ints_in(STRIPS))
        np.concatenate([resident.strips for resident in self.chunks.residents], out=strips[1:])
        strips[1:].max(0, initial=-1, out=strips[0])

    def page_lists(self) -> Ints:
        """Lists the blocks that each chunk reads. Returns the lists' starts, as `[chunks, MAX_KV_GROUPS]`."""
        chunks, pages = self.chunks, self.layout.limits.pages
        starts = np.zeros((len(chunks.slots), MAX_KV_GROUPS), np.int64)
        end_blocks = -(-(chunks.starts + chunks.lengths) // pages.block_tokens)
        for group, (window, lanes) in enumerate(pages.kv_groups):
            first = np.maximum(chunks.starts - (window or 1 << 40) + 1, 0) // pages.block_tokens * lanes
            counts = end_blocks * lanes - first
            owner, entry = unroll(counts)
            start = self.append(self.slots.pages[group][chunks.slots[owner], first[owner] + entry])
            starts[:, group] = start + counts.cumsum() - counts - first
        return starts

    def rows(self, page_lists: Ints) -> None:
        chunks, chunk = self.chunks, self.chunk
        self.write(
            "chunks", first_row=self.first_rows, rows=chunks.lengths, position=chunks.starts, page_lists=page_lists
        )
        slot, tokens = chunks.slots[chunk], chunks.tokens[chunks.token_starts[chunk] + self.offset]
        padding = self.write(
            "rows",
            token=np.where(tokens < 0, -1 - slot, tokens),
            position=self.position,
            padding=np.zeros(1, np.int32),
            long_rope=self.slots.long_rope[slot],
            page_lists=page_lists[chunk],
        )
        padding.view(np.int32)[:] = 0
        padding["padding"] = 1

    def row_adapters(self, kept_extras: Ints | None) -> None:
        extras = np.zeros(len(self.bands), np.int64)
        for index, resident in enumerate(self.chunks.residents):
            if len(resident.extras):
                start = self.layout.tables + self.append(resident.extras) if kept_extras is None else kept_extras[index]
                extras[index] = start + resident.record_at
        adapter = self.chunks.adapters[self.chunk]
        own, end_band = self.bands[adapter], self.bands.cumsum()[adapter]
        end_cell = own.cumsum()
        padding = self.write(
            "row_adapters",
            first_band=end_band - own,
            end_band=end_band,
            cell=end_cell - end_band,
            extras=extras[adapter],
        )
        padding[:] = end_band[-1], end_band[-1], end_cell[-1] - end_band[-1], 0

    def prefill_tiles(self, page_lists: Ints) -> None:
        if not self.prompt_rows.any():
            return
        starts = self.chunks.starts
        owner, tile = unroll(-(-self.prompt_rows // PREFILL_ROWS))
        longest_first = np.argsort(-(starts[owner] + tile * PREFILL_ROWS), kind="stable")
        owner, skipped = owner[longest_first], tile[longest_first] * PREFILL_ROWS
        self.write(
            "prefill_tiles",
            first_row=self.first_rows[owner] + skipped,
            rows=np.minimum(self.prompt_rows[owner] - skipped, PREFILL_ROWS),
            position=starts[owner] + skipped,
            page_lists=page_lists[owner],
        )

    def splits(self, page_lists: Ints) -> None:
        generated = np.flatnonzero(self.offset >= self.prompt_rows[self.chunk])
        context = self.position[generated] + 1
        tokens = split_tokens(context)
        splits = -(-context // tokens)
        self.write("generated", row=generated, first_split=splits.cumsum() - splits, splits=splits)
        owner, split = unroll(splits)
        row, start = generated[owner], split * tokens[owner]
        end = np.minimum(start + tokens[owner], context[owner])
        self.write("splits", row=row, start=start, end=end, page_lists=page_lists[self.chunk[row]])

    def recurrent(self) -> None:
        chunks, prompt_rows, pages = self.chunks, self.prompt_rows, self.slots.pages[-1]
        state = self.append(pages[chunks.slots].ravel()) + np.arange(len(chunks.slots)) * pages.shape[1]
        stepped = chunks.lengths > prompt_rows
        first_rows, rows = self.first_rows + prompt_rows, chunks.lengths - prompt_rows
        certain = (chunks.certain_rows - prompt_rows)[stepped]
        self.write(
            "runs", first_row=first_rows[stepped], rows=rows[stepped], certain_rows=certain, state=state[stepped]
        )

        scanned = np.flatnonzero(prompt_rows)
        source, (snapshot, snapshot_rows) = state[scanned], np.zeros((2, len(scanned)), np.int64)
        for index, chunk in enumerate(scanned):
            slot, start = int(chunks.slots[chunk]), int(chunks.starts[chunk])
            if (restored := chunks.restores.get(slot)) and restored.position == start:
                source[index] = self.append(restored.pages)
            if (taken := chunks.snapshots.get(slot)) and start < taken.position <= start + prompt_rows[chunk]:
                snapshot[index], snapshot_rows[index] = self.append(taken.pages), taken.position - start
        self.write(
            "scans",
            first_row=self.first_rows[scanned],
            rows=prompt_rows[scanned],
            position=chunks.starts[scanned],
            source=source,
            state=state[scanned],
            snapshot=snapshot,
            snapshot_rows=snapshot_rows,
        )
        scan, tile = unroll(-(-prompt_rows[scanned] // SCAN_ROWS))
        self.write("scan_tiles", scan=scan, offset=tile * SCAN_ROWS)
