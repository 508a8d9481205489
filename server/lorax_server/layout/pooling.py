"""What is made of a pass's final hidden states besides logits: embeddings, and classifiers' outputs.

Both kernels write float32 into one flat array, each record at its `out`.
"""

from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np

from lorax_server.layout import extras
from lorax_server.layout.batch import Limits, Records, record
from lorax_server.layout.plan import Chunks, Slots
from lorax_server.pb import shard_pb2 as pb

MAX_LABELS: Final = 4096  # of a classifier of sequences
MAX_TOKEN_LABELS: Final = 512  # of one that labels every token, whose outputs for a full step must fit in the array

# Rows that are folded into their slot's total, in order. `position` is the first row's. Unless `resumes`, the total
# starts afresh. `out` is -1 until the prompt's last row.
FOLD: Final = record("first_row", "rows", "position", "slot", "kind", "resumes", "out")
# A row that is multiplied by its adapter's own rows of the head, of which a classifier has one for each label.
LABELLED: Final = record("row", "out")
WEIGHTED_SUM: Final = pb.Pooling.WEIGHTED_SUM
MAX: Final = pb.Pooling.MAX


class Pooled(NamedTuple):
    """What is wanted of one pass."""

    folds: Records
    labelled: Records
    pieces: list[tuple[int, slice]]  # an entry of the step's result, and the outputs that are appended to it
    size: int


def max_outputs(limits: Limits, hidden: int) -> int:
    return limits.rows * MAX_TOKEN_LABELS + limits.slots * max(hidden, MAX_LABELS)


def plan_pooling(chunks: Chunks, slots: Slots, poolings: Sequence[tuple[int, pb.Pooling]], hidden: int) -> Pooled:
    """`poolings` has the slot and the settings of each entry of the step's result."""
    folds, labelled, pieces, size = [], [np.zeros((0, 2), np.int32)], [], 0
    chunk_of = {slot: chunk for chunk, slot in enumerate(chunks.slots.tolist())}
    starts, lengths = chunks.starts.tolist(), chunks.lengths.tolist()
    row_ends = chunks.lengths.cumsum().tolist()
    for entry, (slot, pooling) in enumerate(poolings):
        if (chunk := chunk_of.get(slot)) is None:
            continue
        start, end = max(starts[chunk], pooling.start), starts[chunk] + lengths[chunk]
        if (rows := end - start) <= 0:
            continue
        first_row = row_ends[chunk] - rows
        if pooling.kind == pb.Pooling.LABELS:
            resident = chunks.residents[chunks.adapters[chunk]]
            labels, offsets = int(resident.extras[resident.record_at + extras.HEAD + extras.ROW_COUNT]), np.arange(rows)
            labelled.append(np.stack([first_row + offsets, size + labels * offsets], 1).astype(np.int32))
            outputs = rows * labels
        else:
            outputs = hidden if end == slots.prompt_tokens[slot] else 0
            folds.append((first_row, rows, start, slot, pooling.kind, start > pooling.start, size if outputs else -1))
        pieces.append((entry, slice(size, size + outputs)))
        size += outputs
    return Pooled(np.array(folds, FOLD), np.concatenate(labelled).view(LABELLED)[:, 0], pieces, size)
