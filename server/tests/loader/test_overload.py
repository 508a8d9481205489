"""Work that nobody waits for stops, and slow or large loads leave room for the others."""

import queue
import re
import resource
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import torch

from lorax_server import sizes
from lorax_server.adapters import budget, builder, cancellation, merge, packing
from lorax_server.loader import hub as hub_module
from lorax_server.loader import resolver, service, sources, stores
from lorax_server.pb import loader_pb2 as pb
from lorax_server.pb import loader_pb2_grpc

from .support import Client, adapter_files, base_files, lora, refusal, write_adapter, write_files

LAYERS = 48


@pytest.fixture
def ended(monkeypatch):
    """Gets the id of each call as the loader stops working on it."""
    ids, resolve = queue.Queue(), resolver.Resolver.resolve

    def watched(self, request):
        try:
            return resolve(self, request)
        finally:
            ids.put(request.id)

    monkeypatch.setattr(resolver.Resolver, "resolve", watched)
    return ids


@pytest.fixture
def deep(start_loader, tmp_path):
    """Starts a loader on a base with many layers, so that a build has many steps."""
    folder = write_files(tmp_path / "deep", base_files(num_hidden_layers=LAYERS))
    return lambda: start_loader(model_path=str(folder))


def deep_adapter(folder, seed):
    modules = [lora(f"base_model.model.model.layers.{n}.self_attn.q_proj", seed=seed) for n in range(LAYERS)]
    return write_adapter(folder, {name: tensor for module in modules for name, tensor in module.items()})


def merge_of(folders, weight=1.0, strategy="linear"):
    parts = [{"id": str(folder), "source": "local"} for folder in folders]
    return pb.Merge(parts=parts, weights=[weight] * len(parts), strategy=strategy, density=1)


def begin(loader, adapter, source="local", **fields):
    return loader.stub.Resolve.future(pb.ResolveRequest(id=str(adapter), source=source, **fields), timeout=60)


def leave(loader, call):
    """Calls on one connection arrive in order, so the next one's answer shows that the loader has heard."""
    call.cancel()
    refusal(loader.resolve, "next", "nowhere")


def wait_for_end(ended, adapter):
    while ended.get(timeout=20) != str(adapter):
        pass


class Gate:
    """Holds up every call of a function until it is opened."""

    def __init__(self, monkeypatch, owner, name):
        self.calls, self.reached, self.opened, original = [], threading.Event(), threading.Event(), getattr(owner, name)

        def gated(*arguments):
            self.calls.append(None)
            self.reached.set()
            self.opened.wait(20)
            return original(*arguments)

        monkeypatch.setattr(owner, name, gated)


@pytest.mark.parametrize("stall", ["hub api", "hub weights", "bucket list", "bucket weights"])
def test_a_cancelled_call_stops_waiting_for_its_source_and_leaves_nothing(
    start_loader, hub, buckets, ended, monkeypatch, stall
):
    monkeypatch.setattr(sources, "LOOK_UP_SECONDS", 600)
    monkeypatch.setattr(stores, "SILENCE_SECONDS", 600)
    service, step = stall.split()
    hub.push("org/a", adapter_files(), stall=step)
    buckets.put("models/a", adapter_files())
    buckets.faults[step] = ["stall"]
    server, adapter = (hub, ("org/a", "hub")) if service == "hub" else (buckets, ("s3://models/a", "s3"))
    loader = start_loader(adapter_roots=["s3://models"])
    call = begin(loader, *adapter)
    assert server.stalled.acquire(timeout=30)
    call.cancel()
    wait_for_end(ended, adapter[0])
    assert not list(loader.cache_dir.glob("downloads/*"))
    server.released.set()
    assert loader.resolve(*adapter).rank == 4


def test_a_cancelled_download_hangs_up(loader, hub):
    hub.push("org/a", adapter_files(), trickle=True)
    call = begin(loader, "org/a", "hub")
    assert hub.stalled.acquire(timeout=30)
    call.cancel()
    assert hub.hung_up.wait(20)


def test_a_download_goes_on_while_any_of_its_callers_waits(loader, hub, monkeypatch):
    hub.push("org/a", adapter_files(), stall="weights")
    first = begin(loader, "org/a", "hub")
    assert hub.stalled.acquire(timeout=30)
    joined, wait = threading.Event(), cancellation.wait
    monkeypatch.setattr(cancellation, "wait", lambda *arguments: joined.set() or wait(*arguments))
    second = begin(loader, "org/a", "hub")
    assert joined.wait(30)
    leave(loader, first)
    time.sleep(0.5)  # in which a download that was wrongly cancelled would end
    hub.released.set()
    assert (second.result().rank, len(hub.downloads)) == (4, 2)


@pytest.mark.parametrize(("owner", "step"), [(merge, "_combined"), (packing, "_copy")], ids=["merging", "packing"])
def test_a_cancelled_build_stops_at_its_next_step(deep, work, ended, monkeypatch, owner, step):
    monkeypatch.setattr(packing, "RUN_ELEMENTS", 1)
    loader, gate = deep(), Gate(monkeypatch, owner, step)
    recipe = merge_of([deep_adapter(work / str(seed), seed) for seed in range(2)])
    call = begin(loader, "merge", merge=recipe)
    assert gate.reached.wait(30)
    leave(loader, call)
    gate.opened.set()
    wait_for_end(ended, "merge")
    assert len(gate.calls) < LAYERS / 2
    assert [path.name for path in (loader.cache_dir / "images").iterdir()] == ["lock"]
    assert loader.resolve("merge", merge=recipe).rank == 4


def test_large_merges_wait_for_each_other_and_a_local_adapter_waits_for_none(deep, work, ended, monkeypatch):
    monkeypatch.setattr(builder, "MAX_BUDGET_BYTES", 1_000_000)  # a merge takes 900 kB, and one of its parts 150 kB
    loader, gate = deep(), Gate(monkeypatch, merge, "_check_tokenizers")
    parts = [deep_adapter(work / str(seed), seed) for seed in range(2)]
    calls = [begin(loader, "merge", merge=merge_of(parts, 1 + n / 100)) for n in range(12)]
    assert gate.reached.wait(30)
    assert loader.resolve(parts[0]).rank == 4
    assert not any(call.done() for call in calls)
    for call in calls:
        leave(loader, call)
    gate.opened.set()
    for _ in calls:
        wait_for_end(ended, "merge")
    assert len(gate.calls) == 1


def test_the_queue_for_memory_takes_small_loads_before_large_ones_and_adapters_before_merges():
    memory, order = budget.Budget(1000), []

    def load(name, *request):
        with memory.take(*request):
            order.append(name)

    loads = [("large merge", 900, True), ("large", 900, False), ("small merge", 200, True), ("small", 200, False)]
    with ThreadPoolExecutor(len(loads)) as pool, memory.take(250), memory.take(900):
        for count, arguments in enumerate(loads, 1):
            pool.submit(load, *arguments)
            while len(memory._queue) < count and not order:
                time.sleep(0.001)
    assert order == ["small", "large", "small merge", "large merge"]


def test_abandoned_requests_to_the_hub_hold_a_bounded_number_of_threads(loader, hub, work, ended, monkeypatch):
    monkeypatch.setattr(hub_module, "_threads", threading.Semaphore(2))
    hub.push("org/a", adapter_files(), stall="api")
    for _ in range(2):
        call = begin(loader, "org/a", "hub")
        assert hub.stalled.acquire(timeout=30)
        call.cancel()
    assert "unanswered" in refusal(loader.resolve, "org/a", "hub", code=grpc.StatusCode.ABORTED)
    assert loader.resolve(write_adapter(work / "a")).rank == 4


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": "4096"}),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "4096", "other/memory.max": "1"}),
        ("4:memory:/a\n1:cpu:/\n0::/", {"memory/a/memory.limit_in_bytes": "4096"}),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "4096"}),
    ],
    ids=["a container", "a systemd slice", "version 1", "version 1 in a container"],
)
def test_the_memory_limit_is_the_least_of_this_cgroups_and_those_above(tmp_path, monkeypatch, membership, limits):
    for name, limit in limits.items():
        write_files((tmp_path / name).parent, {Path(name).name: f"{limit}\n".encode()})
    monkeypatch.setattr(sizes, "PROCESS", write_files(tmp_path / "proc", {"cgroup": f"{membership}\n".encode()}))
    monkeypatch.setattr(sizes, "CGROUPS", tmp_path)
    assert sizes.host_memory_bytes() == 4096


def test_merges_that_together_need_thrice_the_memory_limit_are_all_built(work, tmp_path):
    shape = {"hidden_size": 1536, "intermediate_size": 4608, "num_hidden_layers": 8}
    base = write_files(tmp_path / "wide", base_files(**shape))
    modules = [lora(f"base_model.model.model.layers.{n}.mlp.up_proj", 192, 1536, 4608) for n in range(8)]
    tensors = {name: tensor.to(torch.bfloat16) for module in modules for name, tensor in module.items()}
    part = write_adapter(work / "a", tensors, r=192)  # 18 MiB. A merge of two takes ten times that to build
    with tempfile.TemporaryDirectory() as sockets:
        command = [sys.executable, "-m", "lorax_server.loader", "--socket", f"{sockets}/loader"]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
            channel = grpc.insecure_channel(f"unix:{sockets}/loader", [("grpc.max_reconnect_backoff_ms", 200)])
            grpc.channel_ready_future(channel).result(120)
            used = 1024 * int(re.search(r"VmData:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
            resource.prlimit(process.pid, resource.RLIMIT_DATA, (used + (700 << 20),) * 2)
            loader = Client(loader_pb2_grpc.LoaderStub(channel), base, tmp_path / "cache", tmp_path / "hub")
            loader.configure(disk_cache_bytes=200 << 20)
            calls = [begin(loader, "merge", merge=merge_of([part] * 2, 1 + n / 100, "cat")) for n in range(12)]
            assert loader.resolve(write_adapter(work / "b", modules[0], r=192)).rank == 192
            assert [call.result().rank for call in calls] == [384] * 12
            assert "the merge takes" in refusal(loader.resolve, "merge", merge=merge_of([part] * 8, 1, "cat"))


def test_a_loader_that_has_not_been_configured_yet_gives_no_verdict(start_loader, work, monkeypatch):
    monkeypatch.setattr(service, "Resolver", lambda _: None)
    assert "try again" in refusal(start_loader().resolve, write_adapter(work / "a"), code=grpc.StatusCode.ABORTED)
