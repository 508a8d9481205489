"""A launcher that is stopped keeps its locks. Here the test holds them, which looks the same to the loader."""

import fcntl
import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from grpc import StatusCode

from lorax_server.adapters import space
from lorax_server.loader import bucket
from lorax_server.loader import hub as hub_module

from .support import WEIGHTS, adapter_files, base_files, refusal, write_files


@contextmanager
def held(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def test_starts_and_loads_go_on_without_the_disk_caches_lock(start_loader, hub, work, monkeypatch, caplog):
    monkeypatch.setattr(space, "LOCK_SECONDS", 0.1)
    monkeypatch.setattr(space, "GRACE_SECONDS", 0)
    loader = start_loader(disk_cache_bytes=45_000)
    hub.push("org/a", adapter_files(9))
    with held(loader.cache_dir / "images/lock"):
        assert loader.resolve("org/a", "hub").rank == 4
        for seed in range(4):
            assert loader.resolve(write_files(work / str(seed), adapter_files(seed))).rank == 4
        assert len(list(loader.cache_dir.rglob("*.image"))) == 2, "the cap still holds"
        assert caplog.text.count("going on without it") == 1, "only the first load waits"
        assert start_loader().resolve(work / "0").rank == 4


def test_a_download_that_a_stopped_launcher_is_evicting_is_fetched_again(start_loader, hub):
    hub.push("org/a", adapter_files())
    loader = start_loader()
    version = loader.resolve("org/a", "hub").version
    with held(next(loader.cache_dir.glob("downloads/*/owner"))):
        assert start_loader().resolve("org/a", "hub").version == version
    assert hub.downloads.count(WEIGHTS) == 2


@pytest.fixture
def bucket_lock(loader, buckets):
    """Of a model whose weights must be downloaded again."""
    buckets.put("models/base", base_files())
    loader.fetch("s3://models/base")
    next(loader.hub_cache.rglob("model.safetensors")).unlink()
    return next(loader.hub_cache.rglob("lock"))


def test_a_stopped_download_of_a_buckets_model_is_an_error_that_names_the_lock(loader, bucket_lock, monkeypatch):
    monkeypatch.setattr(bucket, "LOCK_STALL_SECONDS", 0.1)
    with held(bucket_lock):
        assert str(bucket_lock) in refusal(loader.fetch, "s3://models/base", code=StatusCode.ABORTED)


def test_one_that_makes_progress_is_waited_for(loader, bucket_lock, monkeypatch):
    monkeypatch.setattr(bucket, "LOCK_STALL_SECONDS", 0.05)
    partial, pauses = bucket_lock.with_name("model.safetensors.partial"), []

    def pause_in_which_the_other_writes(_):
        time.sleep(0.06)
        pauses.append(None)
        os.utime(partial, (len(pauses), len(pauses)))

    partial.touch()
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=pause_in_which_the_other_writes)
    monkeypatch.setattr(bucket, "time", clock)
    with ThreadPoolExecutor(1) as pool:
        with held(bucket_lock):
            waiting = pool.submit(loader.fetch, "s3://models/base")
            while len(pauses) < 3 and not waiting.done():
                time.sleep(0.01)
        assert waiting.result()[-1].HasField("ready")


def test_a_lock_in_the_hub_cache_delays_no_request_and_fails_a_flags_adapter_by_name(loader, hub, monkeypatch):
    files = adapter_files()
    hub.push("org/a", files)
    with held(loader.hub_cache / ".locks/models--org--a" / f"{hashlib.sha256(files[WEIGHTS]).hexdigest()}.lock"):
        assert loader.resolve("org/a", "hub").rank == 4
        monkeypatch.setattr(hub_module, "STALL_SECONDS", 0.3)
        assert ".locks" in refusal(loader.resolve, "org/a", "hub", trusted=True, code=StatusCode.ABORTED)
