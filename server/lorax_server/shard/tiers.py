"""Moves adapters from disk to the host and on to the device, on threads and a stream that steps never wait for."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue

import numpy as np
import torch
from torch import Tensor

from lorax_server.adapters.packed_file import DamagedFileError, PackedAdapter
from lorax_server.adapters.packing import Directory
from lorax_server.errors import UserError
from lorax_server.layout.pages import Pool
from lorax_server.layout.plan import Resident
from lorax_server.model.sharding import Sharding
from lorax_server.pb import shard_pb2 as pb
from lorax_server.shard.residents import resident_in

COPIERS = 2  # for each tier, so that a small adapter need not wait for a large one
READERS = 4  # more would hold up the steps
# A step's own inputs share the copy engine, so no more than a millisecond or two of work is queued on it at a time.
BURST_BYTES = 64 << 20


@dataclass(frozen=True)
class Staged:
    directory: Directory
    pages: Sequence[int]


class Tiers:
    """The router never names an adapter in a command while a copy or step that conflicts with it is in flight."""

    def __init__(self, sharding: Sharding, pool: Pool, arena: Tensor) -> None:
        self.spec, self.shard = sharding.spec, sharding.index
        self.device_pages, self.host_pages = pool.pages.view(torch.uint8), arena
        self.burst_pages = max(BURST_BYTES // arena.shape[1], 1)
        self.staged: dict[int, Staged] = {}
        self.resident: dict[int, Resident] = {}
        self.stream = torch.cuda.Stream() if pool.pages.is_cuda else None
        self.copiers = {tier: ThreadPoolExecutor(COPIERS) for tier in (pb.TIER_HOST, pb.TIER_DEVICE)}
        self.readers = ThreadPoolExecutor(READERS)
        # Made now, since pinning memory holds up every launch while it lasts.
        self.buffers: SimpleQueue[Tensor] = SimpleQueue()
        for _ in range(COPIERS):
            shape = (self.burst_pages, arena.shape[1])
            self.buffers.put(torch.empty(shape, dtype=torch.uint8, pin_memory=pool.pages.is_cuda))

    def stage(self, command: pb.Stage, send: Callable[[pb.Report | Exception], None]) -> None:
        def copy() -> None:
            with self.open(command.packed_path, len(command.host_pages)) as packed:
                self.read(packed, 0, self.host_pages, command.host_pages)
            self.staged[command.adapter] = Staged(packed.directory, list(command.host_pages))

        self.begin(copy, pb.CopyResult(adapter=command.adapter, tier=pb.TIER_HOST), send)

    def upload(self, command: pb.Upload, send: Callable[[pb.Report | Exception], None]) -> None:
        staged, pages = self.staged.get(command.adapter), list(command.device_pages)

        def copy() -> None:
            if staged is None:
                resident = resident_in(pages, self.stream_from_disk(command.packed_path, pages), self.spec)
            else:
                resident = self.copy_from_host(staged, pages)
            self.resident[command.adapter] = resident

        self.begin(copy, pb.CopyResult(adapter=command.adapter, tier=pb.TIER_DEVICE), send)

    def evict(self, command: pb.Evict) -> None:
        (self.staged if command.tier == pb.TIER_HOST else self.resident).pop(command.adapter, None)

    def begin(
        self, copy: Callable[[], None], result: pb.CopyResult, send: Callable[[pb.Report | Exception], None]
    ) -> None:
        def run() -> None:
            try:
                copy()
            except (DamagedFileError, OSError, UserError) as error:
                result.error, result.damaged = str(error), isinstance(error, DamagedFileError)
            except Exception as error:
                send(error)
                return
            send(pb.Report(copy=result))

        self.copiers[result.tier].submit(run)

    def copy_from_host(self, staged: Staged, pages: Sequence[int]) -> Resident:
        first, *rest = self.bursts(len(pages))
        self.to_device(self.host_pages, staged.pages[first], pages[first])
        resident = resident_in(pages, staged.directory, self.spec)  # while the longest burst is on its way
        self.wait_for_device()
        for burst in rest:
            self.to_device(self.host_pages, staged.pages[burst], pages[burst])
            self.wait_for_device()
        return resident

    def stream_from_disk(self, path: str, pages: Sequence[int]) -> Directory:
        buffer = self.buffers.get()
        try:
            with self.open(path, len(pages)) as packed:
                for burst in self.bursts(len(pages)):
                    count = len(pages[burst])
                    self.read(packed, burst.start, buffer, range(count))
                    self.to_device(buffer, range(count), pages[burst])
                    self.wait_for_device()
        finally:
            self.buffers.put(buffer)
        return packed.directory

    def open(self, path: str, pages: int) -> PackedAdapter:
        packed, expected = PackedAdapter(path), (pages, self.host_pages.shape[1], len(self.spec.modules))
        if (packed.pages, packed.page_bytes, len(packed.directory.strips)) != expected:
            packed.close()
            raise UserError(
                "the adapter was prepared for a model of another shape; "
                "give the weights and the model the same config.json"
            )
        return packed

    def bursts(self, pages: int) -> Iterator[slice]:
        return (slice(first, first + self.burst_pages) for first in range(0, pages, self.burst_pages))

    def read(self, packed: PackedAdapter, first: int, memory: Tensor, pages: Sequence[int]) -> None:
        """A task for each reader, since making one for each page would keep the GIL from a step."""
        into = memory.numpy()

        def share(reader: int) -> None:
            for index in range(reader, len(pages), READERS):
                packed.read_page(first + index, into[pages[index]].data, self.shard)

        reads = [self.readers.submit(share, reader) for reader in range(min(READERS, len(pages)))]
        # All must have ended before a failure gives the pages back.
        for error in [read.exception() for read in reads]:
            if error:
                raise error

    def to_device(self, source: Tensor, source_pages: Sequence[int], pages: Sequence[int]) -> None:
        copies = (
            (self.device_pages[target : target + count], source[origin : origin + count])
            for origin, target, count in runs(source_pages, pages)
        )
        if self.stream:
            with torch.cuda.stream(self.stream):
                for into, run in copies:
                    into.copy_(run, non_blocking=True)
        else:
            # torch would give this thread an OpenMP team for good, and with more threads than cores every team
            # sleeps between operations instead of spinning, which doubles a step.
            for into, run in copies:
                np.copyto(into.numpy(), run.numpy())

    def wait_for_device(self) -> None:
        if self.stream:
            self.stream.synchronize()


def runs(origins: Sequence[int], targets: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Joins page copies that are consecutive at both ends into (origin, target, count)."""
    first = 0
    for end in range(1, len(origins) + 1):
        if end == len(origins) or (origins[end], targets[end]) != (origins[end - 1] + 1, targets[end - 1] + 1):
            yield origins[first], targets[first], end - first
            first = end
