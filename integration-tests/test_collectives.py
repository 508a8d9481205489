"""The first of several shards exchanges through a real process group of one: NCCL, inside CUDA graphs, on a GPU.

That is as near as one card gets. It hears itself in place of the other shards, so its answers are not the model's. They
must equal those that it gives with plain copies for exchanges, and with no graphs.
"""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from lorax_server.adapters.base import Base
from lorax_server.adapters.builder import Builder
from lorax_server.adapters.cache import DiskCache
from lorax_server.adapters.folder import Folder
from lorax_server.model import collectives
from lorax_server.pb import shard_pb2 as pb
from lorax_server.shard import startup

from .in_process import POOL_BYTES, Driver
from .test_adapters import served


class Copies:
    def all_reduce(self, tensor):
        tensor.mul_(2)

    def all_gather_into_tensor(self, out, tensor):
        out.view(-1, *tensor.shape).copy_(tensor)


class GroupOfOne:
    """A sum over one rank changes nothing, so its loss would not show. This one also adds a gathered copy."""

    calls = 0

    def all_reduce(self, tensor):
        dist.all_reduce(tensor)
        self.all_gather_into_tensor(other := torch.empty_like(tensor), tensor.contiguous())
        tensor.add_(other)

    def all_gather_into_tensor(self, out, tensor):
        self.calls += 1
        for piece in out.split(len(tensor)):
            dist.all_gather_into_tensor(piece, tensor)


@pytest.fixture
def alone_in_its_group(monkeypatch):
    join, threads = dist.init_process_group, torch.get_num_threads()
    monkeypatch.setattr(dist, "init_process_group", lambda *args, **rest: join(*args, **rest | {"world_size": 1}))
    for prefix in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{prefix}_SOCKET_IFNAME", "lo")
    yield
    torch.set_num_threads(threads)
    if dist.is_initialized():
        dist.destroy_process_group()


# Two shards reduce, and four gather.
@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.usefixtures("alone_in_its_group")
def test_a_process_group_gives_the_bits_of_plain_copies(cases, tmp_path, monkeypatch, device, count):
    chosen, dtype = served(cases, "llama")[:4], "bfloat16" if device == "cuda" else "float32"
    base = Base(chosen[0].base, chosen[0].base, count)
    builder = Builder(base, DiskCache(tmp_path, base, getattr(torch, dtype), None), 1 << 30)
    packed = {case.name: builder.build(Folder(Path(case.adapter))) for case in chosen if case.adapter}
    place = pb.Placement(index=0, count=count, meeting_file=str(tmp_path / "meeting"))
    settings = {"model_path": str(chosen[0].base), "dtype": dtype, "placement": place, "max_step_tokens": 64}

    def start(exchanges, eager):
        monkeypatch.setattr(collectives, "dist", exchanges)
        request = pb.StartRequest(eager=eager, pool_bytes=POOL_BYTES, host_cache_bytes=0, **settings)
        return Driver(*startup.start(request, device, lambda _: None), packed)

    def answers(driver):
        return [(it.tokens, it.logprobs) for it in driver.run(driver.requests(chosen), 8, chunk_tokens=5)]

    driver = start(group := GroupOfOne(), eager=False)
    assert dist.get_backend() == ("nccl" if device == "cuda" else "gloo")
    calls = group.calls
    through_the_group = answers(driver)
    assert (group.calls == calls) == (device == "cuda"), "on a GPU, and only there, steps replay their exchanges"

    monkeypatch.setattr(startup, "meet", lambda *_: None)
    assert through_the_group == answers(start(Copies(), eager=True))
