"""What a request downloads is checked early, and counts against the disk cache's cap."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc import StatusCode

from lorax_server.adapters import space
from lorax_server.pb import loader_pb2 as pb

from .support import CONFIG, WEIGHTS, adapter_files, refusal, write_adapter, write_files

IA3 = {CONFIG: b'{"peft_type": "IA3"}'}


@pytest.fixture(autouse=True)
def no_grace(monkeypatch):
    monkeypatch.setattr(space, "GRACE_SECONDS", 0)


def stored_bytes(*folders):
    return sum(file.stat().st_size for folder in folders for file in folder.rglob("*") if file.is_file())


def packed_files(loader):
    return set(loader.cache_dir.rglob("*.image"))


@pytest.mark.parametrize("caller", [{}, {"trusted": True}, {"token": "hf_secret"}], ids=["public", "flag", "private"])
def test_a_hub_adapters_config_is_checked_before_its_weights_are_downloaded(loader, hub, caller):
    hub.push("org/a", adapter_files() | IA3, token=caller.get("token"))
    assert "peft_type 'IA3'" in refusal(loader.resolve, "org/a", "hub", **caller)
    assert hub.downloads == [CONFIG]
    assert stored_bytes(loader.cache_dir) == 0


def test_so_is_that_of_a_merges_part_in_a_bucket(start_loader, buckets):
    buckets.put("models/a", adapter_files() | IA3)
    merge = pb.Merge(parts=[{"id": "s3://models/a", "source": "s3"}] * 2, weights=[1, 1], strategy="cat")
    assert "peft_type 'IA3'" in refusal(start_loader(adapter_roots=["s3://models"]).resolve, "merge", merge=merge)
    assert set(buckets.downloads) == {CONFIG}


def test_an_adapter_that_its_config_rules_out_evicts_nothing(start_loader, hub, work):
    loader = start_loader(disk_cache_bytes=60_000)
    loader.resolve(write_adapter(work / "a"))
    before = packed_files(loader)
    hub.push("org/a", IA3 | {WEIGHTS: bytes(50_000)})
    refusal(loader.resolve, "org/a", "hub")
    assert packed_files(loader) == before


def test_downloads_stay_under_the_cap_whether_they_are_served_or_refused(start_loader, hub):
    loader = start_loader(disk_cache_bytes=100_000)
    for seed in range(8):
        hub.push(f"org/good-{seed}", adapter_files(seed))
        hub.push(f"org/bad-{seed}", adapter_files() | {WEIGHTS: bytes([seed]) * 30_000})
        assert loader.resolve(f"org/good-{seed}", "hub").rank == 4
        assert "cannot be read" in refusal(loader.resolve, f"org/bad-{seed}", "hub")
        assert stored_bytes(loader.cache_dir, loader.hub_cache) <= 100_000
    assert not loader.hub_cache.exists()


def test_a_download_larger_than_the_cap_is_refused_before_it_begins(start_loader, hub, buckets):
    files = adapter_files() | {WEIGHTS: bytes(200_000)}
    hub.push("org/a", files)
    hub.push("org/unsized", files, claimed_size=0)
    buckets.put("models/a", files)
    loader = start_loader(disk_cache_bytes=100_000, adapter_roots=["s3://models"])
    for adapter in [("org/a", "hub"), ("org/unsized", "hub"), ("s3://models/a", "s3")]:
        assert "--disk-cache-size" in refusal(loader.resolve, *adapter)
    assert not (hub.downloads or buckets.downloads)


def test_a_file_that_is_longer_than_listed_is_not_written(loader, hub):
    hub.push("org/a", adapter_files(), claimed_size=10)
    assert "longer than listed" in refusal(loader.resolve, "org/a", "hub", code=StatusCode.ABORTED)
    assert stored_bytes(loader.cache_dir, loader.hub_cache) == 0


def test_a_running_download_counts_for_every_launcher_and_is_not_evicted(start_loader, buckets, work):
    settings = {"disk_cache_bytes": 45_000, "adapter_roots": ["s3://models", str(work)]}  # two packed adapters
    first, second = start_loader(**settings), start_loader(**settings)
    buckets.put("models/a", adapter_files(9))
    buckets.faults["weights"] = ["stall"]
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(first.resolve, "s3://models/a", "s3")
        assert buckets.stalled.acquire(timeout=30)
        for seed in range(2):
            second.resolve(write_files(work / str(seed), adapter_files(seed)))
        held = len(packed_files(second))
        buckets.released.set()
        assert (held, waiting.result().rank) == (1, 4)


def test_an_adapter_is_served_if_the_cache_can_hold_its_download_or_its_packed_file_but_not_both(start_loader, hub):
    hub.push("org/a", adapter_files())
    loader = start_loader(disk_cache_bytes=21_000)
    assert loader.resolve("org/a", "hub").rank == 4
    assert stored_bytes(loader.cache_dir, loader.hub_cache) <= 21_000


def test_a_public_download_serves_a_restart_and_new_merges(start_loader, hub):
    hub.push("org/a", adapter_files())
    version = start_loader().resolve("org/a", "hub").version
    restarted = start_loader()
    assert restarted.resolve("org/a", "hub").version == version
    restarted.resolve(
        "merge", merge=pb.Merge(parts=[{"id": "org/a", "source": "hub"}] * 2, weights=[1, 2], strategy="cat")
    )
    assert sorted(hub.downloads) == [CONFIG, WEIGHTS]


def test_the_hub_cache_is_read_and_nothing_in_it_is_removed(start_loader, hub, work):
    hub.push("org/a", adapter_files())
    operator = start_loader()
    operator.resolve("org/a", "hub", trusted=True)
    files = set(operator.hub_cache.rglob("*"))
    shutil.rmtree(operator.cache_dir)
    loader = start_loader(disk_cache_bytes=21_000)
    assert loader.resolve("org/a", "hub").rank == 4
    loader.resolve(write_files(work / "b", adapter_files(1)))
    assert (sorted(hub.downloads), set(loader.hub_cache.rglob("*"))) == ([CONFIG, WEIGHTS], files)


def test_what_the_first_release_left_is_counted_and_evicted_and_a_users_folder_is_not(start_loader, work, tmp_path):
    old = write_files(tmp_path / "cache/images", {f"{'0' * 64}-{'0' * 16}.image": b"LORAXIMG" + bytes(20_000)})
    (old_file,) = old.iterdir()
    own = write_files(tmp_path / "cache/downloads/2024-12", {"notes": b"x", "owner": b"me"})
    for path in (old_file, own):
        os.utime(path, (0, 0))
    loader = start_loader(disk_cache_bytes=30_000)
    assert old_file.exists()
    loader.resolve(write_adapter(work / "a"))
    assert not old_file.exists()
    assert (own / "notes").exists()
