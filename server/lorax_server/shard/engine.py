"""The serving loop: one thread queues each command as it comes, and another reports steps as they end."""

import threading
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from lorax_server.layout.batch import Limits
from lorax_server.layout.plan import Chunks, Resident, Slots, Snapshot, ints
from lorax_server.layout.pooling import plan_pooling
from lorax_server.pb import shard_pb2 as pb
from lorax_server.sampling.choices import Asked, Choices, NewRows
from lorax_server.sampling.grammars import Grammars
from lorax_server.shard.results import Results
from lorax_server.shard.runner import Outcome, Runner
from lorax_server.shard.tiers import Tiers

Send = Callable[[pb.Report | Exception], None]

BASE = -1  # in place of a handle. It sorts first, as rows without an adapter must


class Pass(NamedTuple):
    wait: Callable[[], Outcome]
    asked: Asked
    ends_step: int | None  # the step's id, on its last pass


class Engine:
    def __init__(self, runner: Runner, tiers: Tiers, limits: Limits) -> None:
        self.runner, self.tiers, self.limits = runner, tiers, limits
        self.slots = Slots(limits)
        self.handles = np.full(limits.slots, BASE, np.int64)  # of each slot's adapter
        self.poolings: dict[int, pb.Pooling] = {}  # by slot
        self.grammars = Grammars()
        self.choices = Choices(limits.slots, self.grammars)
        self.base = Resident.base(limits.modules, runner.decoder.spec.vocab)

    def run(self, commands: Iterable[pb.Command], send: Send) -> None:
        passes: SimpleQueue[Pass | None] = SimpleQueue()
        reporter = threading.Thread(target=self.report, args=(passes, send), daemon=True)
        reporter.start()
        try:
            for command in commands:
                match command.WhichOneof("command"):
                    case "step":
                        self.step(command.step, passes.put)
                    case "stage":
                        self.tiers.stage(command.stage, send)
                    case "upload":
                        self.tiers.upload(command.upload, send)
                    case "evict":
                        self.tiers.evict(command.evict)
                    case "poison":
                        self.runner.poison(list(command.poison.pages))
                    case "forget":
                        self.grammars.forget(command.forget)
        finally:
            passes.put(None)
        reporter.join()

    def step(self, step: pb.Step, queue: Callable[[Pass], None]) -> None:
        new_rows = NewRows([], [])
        for admission in step.admissions:
            slot = admission.slot
            handle = self.handles[slot] = admission.adapter if admission.HasField("adapter") else BASE
            self.slots.prompt_tokens[slot] = admission.prompt_tokens
            self.slots.long_rope[slot] = admission.long_rope
            if admission.HasField("pooling"):
                self.poolings[slot] = admission.pooling
            self.choices.admit(admission, self.resident(handle).vocab, new_rows)
        if new_rows.token_counts or new_rows.biases:
            self.runner.admit(new_rows)
        if step.block_pages:
            self.write_blocks(step)

        whole = self.chunks(step)
        pieces, samples = list(whole.passes(self.slots, self.limits)), int(whole.draws.sum())
        poolings, hidden = [(slot, self.poolings[slot]) for slot in step.pooled_slots], self.runner.decoder.spec.hidden
        for chunks in pieces:
            asked = self.choices.ask(chunks, step.scorings, samples, step.look_ahead)
            pooled = plan_pooling(chunks, self.slots, poolings, hidden) if poolings else None
            wait = self.runner.submit(chunks, self.slots, asked, pooled)
            queue(Pass(wait, asked, step.id if chunks is pieces[-1] else None))

    def write_blocks(self, step: pb.Step) -> None:
        groups, slots, indices, pages = map(
            ints, (step.block_groups, step.block_slots, step.block_indices, step.block_pages)
        )
        for group, table in enumerate(self.slots.pages):
            own = groups == group
            table[slots[own], indices[own]] = pages[own]

    def chunks(self, step: pb.Step) -> Chunks:
        slots, lengths, samples = ints(step.chunk_slots), ints(step.chunk_lengths), ints(step.chunk_samples)
        handles, adapters = np.unique(self.handles[slots], return_inverse=True)
        order, drafts = np.argsort(adapters, kind="stable"), ints(step.chunk_drafts) if step.chunk_drafts else None
        draws = samples if drafts is None else samples + drafts
        return Chunks(
            slots=slots[order],
            starts=ints(step.chunk_starts)[order],
            lengths=lengths[order],
            token_starts=(lengths.cumsum() - lengths)[order],
            entries=np.where(samples, draws.cumsum() - draws, -1)[order],
            adapters=adapters[order],
            tokens=ints(step.tokens),
            residents=[self.resident(handle) for handle in handles.tolist()],
            restores={it.slot: Snapshot(it.position, ints(it.pages)) for it in step.restores},
            snapshots={it.slot: Snapshot(it.position, ints(it.pages)) for it in step.snapshots},
            drafts=None if drafts is None else drafts[order],
        )

    def resident(self, handle: int) -> Resident:
        return self.base if handle == BASE else self.tiers.resident[handle]

    def report(self, passes: SimpleQueue[Pass | None], send: Send) -> None:
        results = Results(self.limits.rows)
        try:
            while finished := passes.get():
                results.add(finished.asked, finished.wait())
                if finished.ends_step is not None:
                    send(pb.Report(step=results.take(finished.ends_step)))
        except Exception as error:
            send(error)
