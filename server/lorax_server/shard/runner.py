"""Runs one pass: the decoder, pooling, then the draws. `CpuRunner` does so at once; `GpuRunner` queues it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorax_server.layout.batch import BatchLayout, Limits, Records, Shape, aligned, bucket_for
from lorax_server.layout.extras import SPARE_COLUMNS
from lorax_server.layout.plan import Chunks, Slots
from lorax_server.layout.pooling import Pooled, max_outputs
from lorax_server.layout.writer import KeptExtras, write_batch
from lorax_server.model.decoder import Decoder, State
from lorax_server.sampling import reference
from lorax_server.sampling.choices import Asked, NewRows
from lorax_server.sampling.draws import FIELDS, MAX_ALTERNATIVES, Draws, DrawShape, Sample, Stages, Tables, max_draws

MAILBOXES = 3  # two steps in flight, and one being read


class Outcome(NamedTuple):
    """As in `Tables`, for the pass's draws and then its scores."""

    drawn: NDArray[np.int32]
    alternatives: NDArray[np.int32] | None  # if any were asked for
    ranks: NDArray[np.int32] | None  # of the scores, if there are any
    pooled: list[tuple[int, bytes]]  # as `Pooled.pieces`
    device_seconds: float
    idle_seconds: float


class Mailbox(NamedTuple):
    """The host's side of one pass's copies. Nothing in it is written again until the pass has ended."""

    inputs: Tensor  # the draws that sample, then the batch
    scores: Tensor
    masks: Tensor
    drawn: Tensor
    alternatives: Tensor
    ranks: Tensor


class Event(Protocol):
    """A point in the device's work, as a CUDA event is."""

    def synchronize(self) -> None: ...

    def elapsed_time(self, end_event: Any) -> float:
        """In milliseconds."""


class Runner(ABC):
    """Both devices go through the same buffers and copies, so tests without a GPU cover them."""

    row_buckets: Sequence[int] | None = None  # without them, nothing is padded
    draw_buckets: Sequence[int] | None = None

    def __init__(self, decoder: Decoder, sample: Sample, state: State, limits: Limits) -> None:
        self.decoder, self.sample, self.state, self.limits = decoder, sample, state, limits
        self.layout = cache(partial(BatchLayout, limits=limits))
        self.max_draws = max_draws(limits)
        self.tables = Tables.new(state.last_tokens, self.max_draws, decoder.spec.vocab + SPARE_COLUMNS)
        self.draw_ints = aligned(FIELDS * self.max_draws)
        # All zero, it describes a batch that touches page 0 only and draws nothing, which is what warm-up runs.
        self.buffer = state.last_tokens.new_zeros(self.draw_ints + self.layout(limits.rows).size)
        self.batch_buffer = self.buffer[self.draw_ints :]
        self.extras = KeptExtras(self.layout(limits.rows))
        self.totals = state.hidden.new_empty(limits.slots, decoder.spec.hidden, dtype=torch.float32)  # pooled so far
        self.outputs = self.totals.new_empty(max_outputs(limits, decoder.spec.hidden))
        self.mailboxes: SimpleQueue[Mailbox] = SimpleQueue()
        scores = (FIELDS * (limits.rows + self.max_draws),)
        drawn, alternatives = (limits.rows, 2), (limits.rows, MAX_ALTERNATIVES, 2)
        shapes = self.buffer.shape, scores, self.tables.masks.shape, drawn, alternatives, (limits.rows,)
        for _ in range(MAILBOXES):
            self.mailboxes.put(Mailbox(*(self.host_tensor(shape, torch.int32) for shape in shapes)))
        self.ended = self.record_event()

    @abstractmethod
    def on_device(self) -> AbstractContextManager[Any]:
        """Within it, torch's work joins the passes' queue."""

    @abstractmethod
    def record_event(self) -> Event: ...

    @abstractmethod
    def run(self, shape: Shape | DrawShape) -> None: ...

    def host_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Pinned for a GPU, so that a copy to or from it is only queued."""
        return torch.empty(shape, dtype=dtype, pin_memory=self.buffer.is_cuda)

    def launch(self, shape: Shape | DrawShape, layers: Sequence[int] | None = None) -> None:
        """Launches a shape's kernels one by one."""
        if isinstance(shape, Shape):
            self.decoder.forward(self.layout(shape.rows).batch(self.batch_buffer, shape), self.state, layers)
        else:
            draws = self.buffer[: FIELDS * shape.rows].view(-1, FIELDS)
            logits = self.decoder.logits(draws, self.state, self.batch_buffer if shape.own_heads else None)
            self.sample(logits, draws, shape.stages, self.tables)

    def to_device(self, array: NDArray[np.generic]) -> Tensor:
        values = torch.from_numpy(array)
        # torch keeps pinned memory from reuse until the copy from it has run.
        pinned = self.host_tensor(values.shape, values.dtype).copy_(values)
        return pinned.to(self.buffer.device, non_blocking=True)

    def admit(self, new_rows: NewRows) -> None:
        with self.on_device():
            new_rows.write(self.tables, self.to_device)

    def pool(self, pooled: Pooled) -> list[tuple[int, Tensor]]:
        """Queues the pooling of the last forward pass. The pieces are on the host once that has run."""

        def on_device(records: Records) -> Tensor:
            return self.to_device(records.view(np.int32).reshape(len(records), -1))

        kernels, hidden = self.decoder.kernels, self.state.hidden
        if len(pooled.folds):
            kernels.fold(hidden, on_device(pooled.folds), self.totals, self.outputs)
        if len(pooled.labelled):
            kernels.label(hidden, on_device(pooled.labelled), self.state.pool, self.batch_buffer, self.outputs)
        outputs = self.host_tensor((pooled.size,), torch.float32).copy_(self.outputs[: pooled.size], non_blocking=True)
        return [(entry, outputs[piece]) for entry, piece in pooled.pieces]

    def submit(self, chunks: Chunks, slots: Slots, asked: Asked, pooled: Pooled | None) -> Callable[[], Outcome]:
        """Returns a function that waits for the pass. Those must be called in order, each once, on another thread.

        With a grammar among the draws it waits for the pass before, but only once the forward pass is queued.
        """
        mailbox, forward = self.mailboxes.get(), chunks.shape(slots, self.row_buckets)
        inputs, sampled = mailbox.inputs.numpy(), len(asked.draws)
        batch = inputs[self.draw_ints :]
        extras, new_extras = self.extras.write(batch, chunks.residents)
        used = self.draw_ints + write_batch(batch, self.layout(forward.rows), chunks, slots, extras)
        rows = self.write_draws(inputs, asked.draws)
        alternatives = bool(asked.alternatives.any())

        def draw(shape: DrawShape, first: int, count: int) -> None:
            self.run(shape)
            self.ended = self.record_event()
            mailbox.drawn[first : first + count].copy_(self.tables.drawn[:count], non_blocking=True)
            if alternatives:
                mailbox.alternatives[first : first + count].copy_(self.tables.alternatives[:count], non_blocking=True)

        with self.on_device():
            self.buffer[:used].copy_(mailbox.inputs[:used], non_blocking=True)
            if new_extras.stop > new_extras.start:
                self.batch_buffer[new_extras].copy_(mailbox.inputs[self.draw_ints :][new_extras], non_blocking=True)
            previous, began = self.ended, self.record_event()
            self.run(forward)
            pieces = self.pool(pooled) if pooled else []
            if asked.masks is not None:
                masked = asked.masks.count
                asked.masks.write(mailbox.masks.numpy().view(np.uint32))
                self.tables.masks[:masked].copy_(mailbox.masks[:masked], non_blocking=True)
            if sampled:
                draw(DrawShape(rows, asked.stages, chunks.own_heads), 0, sampled)
            for first in range(0, len(asked.scores), self.max_draws):
                scores, place = asked.scores[first : first + self.max_draws], mailbox.scores[FIELDS * first :]
                rows = self.write_draws(place.numpy(), scores)
                self.buffer[: FIELDS * rows].copy_(place[: FIELDS * rows], non_blocking=True)
                draw(DrawShape(rows, Stages.PLAIN, chunks.own_heads), sampled + first, len(scores))
                mailbox.ranks[first : first + len(scores)].copy_(self.tables.ranks[: len(scores)], non_blocking=True)
            if not len(asked.entries):
                self.ended = self.record_event()
            events = previous, began, self.ended, self.record_event()
        return partial(self.collect, mailbox, asked, alternatives, pieces, *events)

    def write_draws(self, buffer: NDArray[np.int32], draws: Draws) -> int:
        """Returns their number with the padding."""
        rows = bucket_for(len(draws), self.draw_buckets) if self.draw_buckets else len(draws)
        buffer[: FIELDS * len(draws)] = draws.view(np.int32)
        buffer[FIELDS * len(draws) : FIELDS * rows] = 0
        return rows

    def collect(
        self, mailbox: Mailbox, asked: Asked, has_alternatives: bool, pieces: list[tuple[int, Tensor]], *events: Event
    ) -> Outcome:
        (previous, began, ended, copied), count = events, len(asked.entries)
        copied.synchronize()
        drawn = mailbox.drawn.numpy()[:count].copy()
        alternatives = mailbox.alternatives.numpy()[:count].copy() if has_alternatives else None
        ranks = mailbox.ranks.numpy()[: len(asked.scores)].copy() if len(asked.scores) else None
        pooled = [(entry, values.numpy().tobytes()) for entry, values in pieces]
        self.mailboxes.put(mailbox)
        return Outcome(
            drawn, alternatives, ranks, pooled, began.elapsed_time(ended) / 1e3, previous.elapsed_time(began) / 1e3
        )

    def poison(self, pages: list[int]) -> None:
        """Returns once the pages hold NaN."""
        with self.on_device():
            self.state.pool.pages.view(torch.int32)[pages] = -1  # NaN in every type, also a state's float32
            self.record_event().synchronize()


class Moment(NamedTuple):
    seconds: float

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end_event: "Moment") -> float:
        return (end_event.seconds - self.seconds) * 1e3


class CpuRunner(Runner):
    def __init__(self, decoder: Decoder, state: State, limits: Limits) -> None:
        super().__init__(decoder, reference.sample, state, limits)

    def on_device(self) -> AbstractContextManager[Any]:
        return torch.inference_mode()

    def record_event(self) -> Event:
        return Moment(time.perf_counter())

    def run(self, shape: Shape | DrawShape) -> None:
        self.launch(shape)
