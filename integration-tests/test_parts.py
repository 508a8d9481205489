"""Every base and its adapters give PEFT's answers when cut into ranks.

Ranks are threads here, which start at once. `test_shards.py` runs a few bases in real processes.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import pytest
import torch

from lorax_server.adapters import fitting
from lorax_server.adapters.base import Base
from lorax_server.adapters.builder import Builder
from lorax_server.adapters.cache import DiskCache
from lorax_server.adapters.folder import Folder
from lorax_server.model import collectives
from lorax_server.pb import shard_pb2 as pb
from lorax_server.shard import startup

from . import adapter_cases
from .harness import Case
from .test_adapters import served

KV_PAGES = 8


class Threads:
    """Stands in for torch.distributed."""

    def __init__(self, count):
        self.parts, self.barrier, self.own = [None] * count, threading.Barrier(count, timeout=60), threading.local()

    def exchanged(self, part):
        self.parts[self.own.rank] = part
        self.own.exchanges += 1
        self.barrier.wait()
        parts = torch.stack(self.parts)
        self.barrier.wait()
        return parts

    def all_reduce(self, part):
        part.copy_(self.exchanged(part).sum(0))

    def all_gather_into_tensor(self, out, part):
        out.copy_(self.exchanged(part).flatten(0, 1))


def answer(engine, case, packed, new_tokens):
    """The prompt in one step, and then a step for each further token."""
    reports, length = SimpleQueue(), len(case.prompt_ids)

    def commands():
        if packed:
            pages = range(KV_PAGES, KV_PAGES + packed.pages)
            yield pb.Command(upload=pb.Upload(adapter=0, packed_path=str(packed.path), device_pages=pages))
            assert reports.get(timeout=60).copy.error == ""
        admission = pb.Admission(adapter=0 if packed else None, prompt_tokens=length)
        blocks = range(KV_PAGES)
        first = {
            "admissions": [admission],
            "block_slots": [0] * KV_PAGES,
            "block_indices": blocks,
            "block_pages": blocks,
        }
        for start, tokens in [(0, case.prompt_ids), *((length + n, [-1]) for n in range(new_tokens - 1))]:
            chunk = {"chunk_slots": [0], "chunk_starts": [start], "chunk_lengths": [len(tokens)], "tokens": tokens}
            step = pb.Step(**chunk, chunk_samples=[True], **({} if start else first))
            yield pb.Command(step=step)

    engine.run(commands(), reports.put)
    steps = [reports.get_nowait().step for _ in range(new_tokens)]
    return [step.tokens[0] for step in steps], [step.logprobs[0] for step in steps]


def assert_ranks_match_peft(chosen, count, cache, monkeypatch, new_tokens=3):
    folder, threads = chosen[0].base, Threads(count)
    base = Base(folder, folder, count)
    builder = Builder(base, DiskCache(cache, base, torch.float32, None), 1 << 30)
    packed_files = [case.adapter and builder.build(Folder(Path(case.adapter))) for case in chosen]
    monkeypatch.setattr(collectives, "dist", threads)
    monkeypatch.setattr(startup, "meet", lambda *_: None)
    request = {"model_path": str(folder), "pool_bytes": 16 << 20, "host_cache_bytes": 0, "max_running_requests": 1}
    ranks = [pb.StartRequest(rank=pb.Rank(index=rank, count=count), **request) for rank in range(count)]
    engines = [startup.start(rank, "cpu", lambda _: None)[0] for rank in ranks]

    def run(rank):
        threads.own.rank, answers, exchanges = rank, [], set()
        for case, packed in [(chosen[0], None), *zip(chosen, packed_files, strict=True)]:
            threads.own.exchanges = 0
            answers.append(answer(engines[rank], case, packed, new_tokens))
            exchanges.add(threads.own.exchanges)
        assert len(exchanges) == 1, "an adapter needs more exchanges between ranks than the base does"
        return answers[1:]

    with ThreadPoolExecutor(count) as pool:
        first, *others = pool.map(run, range(count))
    assert others == [first] * (count - 1)
    for case, (tokens, logprobs) in zip(chosen, first, strict=True):
        assert tokens == case.tokens[:new_tokens], case.name
        assert logprobs == pytest.approx(case.logprobs[:new_tokens], abs=1e-3), case.name


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("base", [name for name in adapter_cases.BASES if name != "llama"])
def test_the_cases_of_each_base_match_peft_on_several_ranks(cases, tmp_path, monkeypatch, base, count):
    # So that DoRA reads these small weights in several pieces, as it reads real ones.
    monkeypatch.setattr(fitting, "BLOCK_ROWS", 20)
    monkeypatch.setattr(fitting, "READ_ROWS", 60)
    assert_ranks_match_peft(served(cases, base), count, tmp_path, monkeypatch)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_vocabulary_may_divide_unevenly_and_grow_into_the_last_ranks_padding(tmp_path, monkeypatch):
    shape = {"hidden_size": 160, "intermediate_size": 200, "num_attention_heads": 5, "num_key_value_heads": 1}
    (case,) = (it for it in adapter_cases.CASES if it.name == "added-tokens-lora")
    assert adapter_cases.VOCAB % 5
    torch.manual_seed(0)
    with torch.no_grad():
        model = adapter_cases.build_base(adapter_cases.decoder("llama", **shape), tmp_path / "base", "1GB")
        record = adapter_cases.build_case(case, model, tmp_path)
    record |= {"base": tmp_path / "base", "adapter": str(tmp_path / record["adapter"])}
    assert_ranks_match_peft([Case(**record)], 5, tmp_path, monkeypatch, adapter_cases.NEW_TOKENS)
