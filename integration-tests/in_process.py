"""Runs shards in the test's own process, where they start at once, and drives them as the scheduler would.

Several shards are threads, each with a `Driver` that sends it the same commands.
"""

import math
import threading
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from pathlib import Path
from queue import SimpleQueue

import pytest
import torch

from lorax_server.adapters.base import Base
from lorax_server.adapters.builder import Builder
from lorax_server.adapters.cache import DiskCache
from lorax_server.adapters.folder import Folder
from lorax_server.model import collectives
from lorax_server.pb import shard_pb2 as pb
from lorax_server.shard import startup

from .harness import Case

STATE, WINDOW = pb.CacheGroup.STATE, pb.CacheGroup.WINDOW
POOL_BYTES = 32 << 20


class Threads:
    """Stands in for torch.distributed."""

    def __init__(self, count):
        self.tensors, self.barrier, self.own = [None] * count, threading.Barrier(count, timeout=60), threading.local()

    def exchanged(self, tensor):
        self.tensors[self.own.shard] = tensor
        self.own.exchanges += 1
        self.barrier.wait()
        tensors = torch.stack(self.tensors)
        self.barrier.wait()
        return tensors

    def all_reduce(self, tensor):
        tensor.copy_(self.exchanged(tensor).sum(0))

    def all_gather_into_tensor(self, out, tensor):
        out.copy_(self.exchanged(tensor).flatten(0, 1))

    def each(self, work):
        """What `work(shard)` returns on each shard."""

        def run(shard):
            self.own.shard, self.own.exchanges = shard, 0
            return work(shard)

        with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(len(self.tensors)) as pool:
            patch.setattr(collectives, "dist", self)
            patch.setattr(startup, "meet", lambda *_: None)
            return list(pool.map(run, range(len(self.tensors))))


@dataclass
class Request:
    case: Case
    slot: int
    tokens: list[int] = field(default_factory=list)  # generated so far
    logprobs: list[float] = field(default_factory=list)
    alternatives: list[dict[int, float]] = field(default_factory=list)
    position: int = 0  # of its next row
    seated: bool = False
    decoding: bool = False  # its last token was sampled in its last chunk, and so is still on the device
    held: dict[tuple[int, int], list[int]] = field(default_factory=dict)  # by group and block; a state is block 0


class Driver:
    """A scheduler with no policy: the test says what runs. Every page that it does not hold is full of NaN."""

    def __init__(self, engine, info, packed):
        self.engine, self.info, self.groups = engine, info, list(enumerate(info.cache_groups))
        self.free, self.holders = deque(), Counter()
        self.freed_window_blocks = self.hit_tokens = 0
        self.alternatives = 0  # to ask for with each token
        self.accepted = self.rejected = 0
        self.prefixes = {}  # by case: the blocks and the snapshot from which its prompt can resume
        self.release(self.hold(range(info.device_pages)))
        self.handles = {name: handle for handle, name in enumerate(packed)}
        for name, file in packed.items():
            upload = pb.Upload(
                adapter=self.handles[name], packed_path=str(file.path), device_pages=self.take(file.pages)
            )
            assert self.ask(upload=upload).copy.error == ""

    def ask(self, **command):
        reports = SimpleQueue()
        self.engine.run([pb.Command(**command)], reports.put)
        if isinstance(report := reports.get(timeout=60), Exception):
            raise report
        return report

    def take(self, count):
        return self.hold([self.free.popleft() for _ in range(count)])

    def hold(self, pages):
        self.holders.update(pages)
        return pages

    def release(self, pages):
        self.holders.subtract(pages)
        if freed := [page for page in pages if not self.holders[page]]:
            self.free += reversed(freed)  # so that a block's pages are not always in order
            self.engine.run([pb.Command(poison=pb.Poison(pages=freed))], None)

    def requests(self, cases):
        return [Request(case, slot) for slot, case in enumerate(cases)]

    def first_block(self, group, position):
        """The first that a row at `position` reads."""
        return max(position - group.window + 1, 0) // self.info.block_tokens if group.kind == WINDOW else 0

    def prefix_end(self, case):
        grid = math.lcm(self.info.chunk_grid, self.info.block_tokens)
        return (len(case.prompt_ids) - 1) // grid * grid

    def assign(self, step, request, number, block, pages):
        request.held[number, block] = pages
        for index, page in enumerate(pages, block * len(pages)):
            step.block_groups.append(number)
            step.block_slots.append(request.slot)
            step.block_indices.append(index)
            step.block_pages.append(page)

    def admit(self, step, request):
        case, request.seated = request.case, True
        step.admissions.add(slot=request.slot, adapter=self.handles.get(case.name), prompt_tokens=len(case.prompt_ids))
        step.admissions[-1].sampling.alternatives = self.alternatives
        for (number, block), pages in self.prefixes.get(case.name, {}).items():
            if self.info.cache_groups[number].kind == STATE:
                step.restores.add(slot=request.slot, position=request.position, pages=pages)
            else:
                self.assign(step, request, number, block, self.hold(pages))
        self.hit_tokens += request.position

    def reserve(self, step, request, end):
        for number, group in self.groups:
            last = 0 if group.kind == STATE else (end - 1) // self.info.block_tokens
            for block in range(self.first_block(group, request.position), last + 1):
                if (number, block) not in request.held:
                    self.assign(step, request, number, block, self.take(group.pages))

    def cache_prefix(self, step, request):
        end = self.prefix_end(request.case)
        prefix = self.prefixes[request.case.name] = {}
        for number, group in self.groups:
            if group.kind == STATE:
                prefix[number, 0] = self.take(group.pages)
                step.snapshots.add(slot=request.slot, position=end, pages=prefix[number, 0])
            else:
                for block in range(self.first_block(group, end), end // self.info.block_tokens):
                    prefix[number, block] = self.hold(request.held[number, block])

    def free_behind_windows(self, request):
        for number, block in list(request.held):
            if block < self.first_block(self.info.cache_groups[number], request.position):
                self.release(request.held.pop((number, block)))
                self.freed_window_blocks += 1

    def step(self, requests, chunk_tokens, cache_prefixes, drafts_of):
        """A chunk of each request that the step has room for."""
        step, sampling = pb.Step(), []
        for request in requests:
            case, text = request.case, request.case.prompt_ids + request.tokens
            if not request.seated:
                request.position = self.prefix_end(case) if case.name in self.prefixes else 0
            start, end = request.position, min(request.position + chunk_tokens, len(text))
            drafts = drafts_of(request) if request.decoding and end == len(text) else []
            if len(step.tokens) + end - start + len(drafts) > self.info.max_step_tokens:
                continue
            if not request.seated:
                self.admit(step, request)
            self.reserve(step, request, end + len(drafts))
            if cache_prefixes and start < self.prefix_end(case) <= end:
                self.cache_prefix(step, request)
            step.chunk_slots.append(request.slot)
            step.chunk_starts.append(start)
            step.chunk_lengths.append(end - start + len(drafts))
            step.chunk_drafts.append(len(drafts))
            step.chunk_samples.append(end == len(text))
            step.tokens.extend(
                ([*text[start : end - 1], -1] if request.decoding and end == len(text) else text[start:end]) + drafts
            )
            request.position, request.decoding = end, end == len(text)
            sampling += [(request, len(drafts))] * request.decoding
        result = self.ask(step=step).step
        alternatives = zip(result.alternative_tokens, result.alternative_logprobs, strict=True)
        sampled, has_state = [], any(group.kind == STATE for _, group in self.groups)
        for (request, drafted), accepted in zip_longest(sampling, result.accepted, fillvalue=0):
            sampled += [request] * (1 + accepted)
            request.position += 0 if has_state else accepted
            self.accepted, self.rejected = self.accepted + accepted, self.rejected + drafted - accepted
        for request, token, logprob in zip(sampled, result.tokens, result.logprobs, strict=True):
            request.tokens.append(token)
            request.logprobs.append(logprob)
            request.alternatives.append(dict(islice(alternatives, self.alternatives)))
        for request in requests:
            self.free_behind_windows(request)

    def run(self, requests, new_tokens, chunk_tokens=None, cache_prefixes=False, drafts_of=lambda _: []):
        """Steps until each has `new_tokens`, and takes its pages away. Running it again resumes it, as if preempted."""
        grid = self.info.chunk_grid
        chunk_tokens = math.ceil((chunk_tokens or self.info.max_step_tokens) / grid) * grid
        while running := [request for request in requests if len(request.tokens) < new_tokens]:
            self.step(running, chunk_tokens, cache_prefixes, drafts_of)
        for request in requests:
            self.release([page for pages in request.held.values() for page in pages])
            request.held, request.seated, request.decoding = {}, False, False
        return requests

    def speculate(self, cases, new_tokens):
        """Drafts the right answers, but for every fifth token, which is another one in each slot."""

        def drafts_of(request):
            places = range(len(request.tokens), new_tokens - 1)[:4]
            return [request.case.tokens[at] ^ ((at + request.slot) % 5 == 0) for at in places]

        requests = self.run(self.requests(cases), new_tokens, drafts_of=drafts_of)
        assert self.accepted and self.rejected
        return requests

    def forget_prefixes(self):
        self.release([page for prefix in self.prefixes.values() for pages in prefix.values() for page in pages])
        self.prefixes.clear()


class Shards:
    """One base in `count` shards on the CPU, with the adapters of `cases` in the pool."""

    def __init__(self, cases, cache, count=1, dtype="float32", **settings):
        folder, self.cases, self.threads = cases[0].base, cases, Threads(count)
        base = Base(folder, folder, count)
        builder = Builder(base, DiskCache(cache, base, getattr(torch, dtype), None), 1 << 30)
        self.packed = {case.name: builder.build(Folder(Path(case.adapter))) for case in cases if case.adapter}
        settings |= {"model_path": str(folder), "dtype": dtype, "pool_bytes": POOL_BYTES, "host_cache_bytes": 0}

        def start(shard):
            request = pb.StartRequest(placement=pb.Placement(index=shard, count=count), **settings)
            return Driver(*startup.start(request, "cpu", lambda _: None), self.packed)

        self.drivers = self.threads.each(start)
        self.info = self.drivers[0].info

    def assert_match_peft(self, script):
        """`script` takes a driver, and returns the requests that it ran."""
        first, *others = self.threads.each(lambda shard: script(self.drivers[shard]))
        assert first and others == [first] * len(others), "the shards disagree"
        for request in first:
            case, length = request.case, len(request.tokens)
            assert request.tokens == case.tokens[:length], case.name
            assert request.logprobs == pytest.approx(case.logprobs[:length], abs=1e-3), case.name
