"""Pools final hidden states into embeddings, and multiplies them by classifiers' heads (`layout/pooling.py`).

They are launched after a pass's graph, and only if the pass has such a request. So they need no graphs of their own.
"""

import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.constants import cdiv
from lorax_server.kernels.extras import HEAD, LINE, ROW_COUNT, ROWS, Extras, field, locate, record_of
from lorax_server.kernels.launch import Launcher, await_previous
from lorax_server.kernels.records import offsets
from lorax_server.layout import pooling as layout
from lorax_server.layout.extras import lines

FOLD, LABELLED = offsets(layout.FOLD), offsets(layout.LABELLED)
WEIGHTED_SUM, MAX = tl.constexpr(layout.WEIGHTED_SUM), tl.constexpr(layout.MAX)
FEATURES = tl.constexpr(128)  # that one program folds
UNROLL = tl.constexpr(8)  # rows whose loads are in flight together
LABELS = tl.constexpr(8)  # that are multiplied at a time...
SPAN_LINES = tl.constexpr(8)  # ...over this many lines of features


@triton.jit
def fold_kernel(
    hidden: tl.tensor, folds: tl.tensor, totals: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, PDL: tl.constexpr
) -> None:
    """One row at a time, so that the bits do not depend on where a prompt is cut into chunks."""
    await_previous(PDL)
    own, feature = folds + tl.program_id(1) * FOLD.ints, tl.program_id(0) * FEATURES + tl.arange(0, FEATURES)
    rows, kind, live = tl.load(own + FOLD.rows), tl.load(own + FOLD.kind), feature < WIDTH
    source, position = hidden + tl.load(own + FOLD.first_row) * WIDTH + feature, tl.load(own + FOLD.position)
    kept, resumes = totals + tl.load(own + FOLD.slot) * WIDTH + feature, tl.load(own + FOLD.resumes) != 0
    total = tl.where(resumes, tl.load(kept, live & resumes, 0.0), tl.where(kind == MAX, float("-inf"), 0.0))
    for first in range(0, rows, UNROLL):
        for offset in tl.static_range(UNROLL):
            row = first + offset
            x = tl.load(source + row * WIDTH, live & (row < rows), 0.0).to(tl.float32)
            weight = tl.where(kind == WEIGHTED_SUM, position + row + 1, 1).to(tl.float32)
            folded = tl.where(kind == MAX, tl.maximum(total, x, tl.PropagateNan.ALL), total + x * weight)
            total = tl.where(row < rows, folded, total)
    tl.store(kept, total, live)
    at = tl.load(own + FOLD.out)
    tl.store(out + at + feature, total, live & (at >= 0))


def fold(launch: Launcher, hidden: Tensor, folds: Tensor, totals: Tensor, out: Tensor) -> None:
    width = hidden.shape[1]
    grid = (cdiv(width, FEATURES.value), len(folds))
    launch(fold_kernel, grid, hidden=hidden, folds=folds, totals=totals, out=out, WIDTH=width)


@triton.jit
def label_kernel(
    hidden: tl.tensor,
    labelled: tl.tensor,
    extras: Extras,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    LINES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_previous(PDL)
    own = labelled + tl.program_id(0) * LABELLED.ints
    row, at = tl.load(own + LABELLED.row), tl.load(own + LABELLED.out)
    record = record_of(extras, row)
    count, first_line = field(extras, record, HEAD + ROW_COUNT), field(extras, record, HEAD + ROWS)
    within = tl.arange(0, LINE)[None, None, :]
    for first in range(0, count, LABELS):
        index, total = first + tl.arange(0, LABELS), tl.zeros((LABELS, SPAN_LINES, LINE), tl.float32)
        for first_step in range(0, LINES, SPAN_LINES):
            step = (first_step + tl.arange(0, SPAN_LINES))[None, :, None]
            live, feature = (index < count)[:, None, None] & (step < LINES), step * LINE + within
            line = locate(extras, record, first_line + index[:, None, None] * LINES + step, live)
            weights = tl.load(extras.pool + line * LINE + within, live, 0.0).to(tl.float32)
            total += weights * tl.load(hidden + row * WIDTH + feature, feature < WIDTH, 0.0).to(tl.float32)
        tl.store(out + at + index, tl.sum(tl.sum(total, 2), 1), index < count)


def label(launch: Launcher, hidden: Tensor, labelled: Tensor, extras: Extras, out: Tensor) -> None:
    width = hidden.shape[1]
    sizes = {"WIDTH": width, "LINES": lines(width)}
    launch(label_kernel, (len(labelled),), hidden=hidden, labelled=labelled, extras=extras, out=out, **sizes)
