"""Versions, freshness and the disk cache."""

import errno
import fcntl
import json
import os
import shutil
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save

from lorax_server.adapters import builder, space
from lorax_server.adapters import folder as folder_module
from lorax_server.adapters.folder import Folder, Stamp
from lorax_server.adapters.packed_file import DamagedFileError, PackedAdapter
from lorax_server.adapters.scratch import Scratch
from lorax_server.errors import UserError
from lorax_server.loader import resolver

from .support import (
    EMBEDDING,
    WEIGHTS,
    adapter_files,
    base_files,
    lora,
    read_factors,
    refusal,
    write_adapter,
    write_files,
)


def count_calls(monkeypatch, owner, name, pause=0.0):
    calls, original = [], getattr(owner, name)

    def counted(*arguments):
        calls.append(name)
        time.sleep(pause)
        return original(*arguments)

    monkeypatch.setattr(owner, name, counted)
    return calls


def holds(stamp):
    status = os.stat(stamp.path)
    now = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return now == (stamp.inode, stamp.size, stamp.mtime_ns, stamp.ctime_ns)


def test_the_version_follows_the_content_and_not_the_path(loader, work, monkeypatch):
    monkeypatch.setattr(folder_module, "HASH_CHUNK_BYTES", 500)
    first = loader.resolve(write_adapter(work / "a"))
    assert loader.resolve(write_adapter(work / "b")).packed_path == first.packed_path
    versions = {first.version, loader.resolve(write_adapter(work / "c", lora_alpha=9)).version}
    original = (work / "a" / WEIGHTS).read_bytes()
    for offset in range(len(original) - 4, 300, -400):  # the low byte of a float, in every chunk
        (work / "a" / WEIGHTS).write_bytes(original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :])
        version = loader.resolve(work / "a").version
        assert version not in versions
        versions.add(version)


def test_a_file_under_the_other_formats_name_is_refused_even_if_its_bytes_are_cached(loader, work):
    safe, pickled = write_adapter(work / "safe"), write_adapter(work / "pickled")
    (pickled / WEIGHTS).unlink()
    torch.save(lora(), pickled / "adapter_model.bin")
    assert loader.resolve(safe).rank == loader.resolve(pickled).rank == 4
    (safe / WEIGHTS).rename(safe / "adapter_model.bin")
    (pickled / "adapter_model.bin").rename(pickled / WEIGHTS)
    assert "adapter_model.bin is damaged" in refusal(loader.resolve, safe)
    assert "written by torch.save" in refusal(loader.resolve, pickled)


def test_an_unchanged_folder_is_not_read_again(loader, work, monkeypatch, settled):
    reads = count_calls(monkeypatch, Folder, "read")
    first = loader.resolve(write_adapter(work / "a"))
    assert loader.resolve(work / "a") == first
    assert len(reads) == 1
    assert not first.HasField("reuse_seconds")


def test_files_written_a_moment_ago_are_not_trusted_to_stay_the_same(loader, work, monkeypatch):
    assert not Stamp("", 1, 1, 0, time.time_ns() // 10**9 * 10**9).is_settled()
    assert Stamp("", 1, 1, 0, time.time_ns() - 3 * 10**9).is_settled()
    monkeypatch.setattr(Stamp, "is_settled", lambda _: False)
    reads = count_calls(monkeypatch, Folder, "read")
    write_adapter(work / "a")
    answers = [loader.resolve(work / "a") for _ in range(2)]
    assert len(reads) == 2
    assert all(answer.HasField("reuse_seconds") and answer.reuse_seconds == 0 for answer in answers)


@pytest.mark.parametrize("change", ["rewrite", "add a file", "move the link"])
def test_any_change_that_matters_breaks_a_stamp(loader, work, change):
    (work / "latest").symlink_to(write_adapter(work / "a"))
    time.sleep(0.05)  # more than a tick of the file system's clock
    stamps = loader.resolve("./latest").stamps
    assert all(map(holds, stamps))
    if change == "rewrite":
        (work / "a" / WEIGHTS).write_bytes((work / "a" / WEIGHTS).read_bytes()[:-4] + bytes(4))
    elif change == "add a file":
        (work / "a" / "added_tokens.json").write_text("{}")
    else:
        (work / "latest").unlink()
        (work / "latest").symlink_to(write_adapter(work / "b"))
    assert not all(map(holds, stamps))


@pytest.mark.parametrize("size", [100, 100_000])
def test_a_file_that_changes_under_the_reader_is_an_error(work, size):
    folder = Folder(write_adapter(work / "a"))
    os.truncate(work / "a" / WEIGHTS, size)
    with pytest.raises(UserError, match="changed while it was being read"):
        folder.read()


def test_one_build_serves_concurrent_callers(loader, work, monkeypatch, settled):
    reads, packs = (
        count_calls(monkeypatch, Folder, "read"),
        count_calls(monkeypatch, builder, "pack_checked", pause=0.2),
    )
    folders = [write_adapter(work / "a"), write_adapter(work / "copy")]
    with ThreadPoolExecutor(16) as pool:
        assert len({answer.packed_path for answer in pool.map(loader.resolve, folders * 8)}) == 1
    assert (len(reads), len(packs)) == (2, 1)


def test_builds_never_see_each_others_memory(loader, spec, work, monkeypatch):
    count_calls(monkeypatch, builder, "pack_checked", pause=0.02)
    adapters = [lora(rank=rank, seed=rank) for rank in range(20, 0, -1)]
    folders = [write_adapter(work / str(n), tensors, r=20 - n) for n, tensors in enumerate(adapters)]
    with ThreadPoolExecutor(3) as pool:
        for answer, tensors in zip(pool.map(loader.resolve, folders), adapters, strict=True):
            a, _ = read_factors(answer.packed_path, spec)[0, 0]
            expected = torch.zeros_like(a)
            expected[: answer.rank, :96] = next(iter(tensors.values()))
            assert torch.equal(a, expected)


def test_spare_scratch_memory_is_reused_in_a_crowd_and_freed_after_it():
    scratch = Scratch(64)
    with scratch.borrow() as first:
        kept = first(8).obj
        with scratch.borrow() as second:
            spare = weakref.ref(second(8).obj)
        with scratch.borrow() as third:
            assert third(8).obj is spare() is not kept
    del second, third
    with scratch.borrow() as later:
        assert later(8).obj is kept and spare() is None


def test_builds_that_exceed_the_memory_budget_take_turns(start_loader, work, monkeypatch):
    monkeypatch.setattr(builder, "MAX_BUDGET_BYTES", 1000)
    loader, inside, original = start_loader(), [], builder.pack_checked

    def alone(*arguments):
        inside.append(None)
        time.sleep(0.02)
        assert len(inside) == 1
        inside.pop()
        return original(*arguments)

    monkeypatch.setattr(builder, "pack_checked", alone)
    folders = [write_adapter(work / str(seed), lora(seed=seed)) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert len({answer.version for answer in pool.map(loader.resolve, folders)}) == 6


def test_launchers_share_packed_adapters_only_for_the_same_base_and_dtype(start_loader, work, tmp_path, monkeypatch):
    packs = count_calls(monkeypatch, builder, "pack_checked")
    deeper = write_files(tmp_path / "deeper", base_files(num_hidden_layers=3))
    loaders = [start_loader(), start_loader(), start_loader(dtype="bfloat16"), start_loader(model_path=str(deeper))]
    write_adapter(work / "a")
    answers = [loader.resolve(work / "a") for loader in loaders]
    assert len({answer.version for answer in answers}) == 1
    assert len({answer.packed_path for answer in answers}) == len(packs) == 3


def keeps_rows(answer):
    with PackedAdapter(answer.packed_path) as packed:
        return len(packed.directory.record) > 0


def test_what_was_redundant_for_one_base_is_checked_again_for_another(start_loader, work, tmp_path):
    other = base_files() | {"model.safetensors": save({"model.embed_tokens.weight": -EMBEDDING})}
    write_adapter(work / "a", lora() | {"base_model.model.model.embed_tokens.weight": EMBEDDING})
    first = start_loader()
    second = start_loader(model_path=str(write_files(tmp_path / "other", other)))
    assert [keeps_rows(loader.resolve(work / "a")) for loader in (first, second)] == [False, True]
    (tmp_path / "other/model.safetensors").write_bytes(base_files()["model.safetensors"] + b" ")
    assert "restart the server" in refusal(second.resolve, write_adapter(work / "b", {"lm_head.weight": EMBEDDING}))


def test_a_saved_copy_is_compared_with_the_weights_that_are_served_and_not_with_leftovers(start_loader, work, tmp_path):
    name, files = "model.embed_tokens.weight", base_files()
    files["model-old.safetensors"] = files.pop("model.safetensors")
    files["part.safetensors"] = save({name: -EMBEDDING})
    files["model.safetensors.index.json"] = json.dumps({"weight_map": {name: "part.safetensors"}}).encode()
    loader = start_loader(model_path=str(write_files(tmp_path / "other", files)))
    assert keeps_rows(loader.resolve(write_adapter(work / "a", lora() | {name: EMBEDDING})))
    assert not keeps_rows(loader.resolve(write_adapter(work / "b", lora() | {name: -EMBEDDING})))


@pytest.mark.parametrize("damage", ["header", "page", "folder"])
def test_a_damaged_packed_adapter_is_rebuilt(loader, spec, work, settled, damage):
    packed = Path(loader.resolve(write_adapter(work / "a")).packed_path)
    content = packed.read_bytes()
    if damage == "folder":
        shutil.rmtree(loader.cache_dir)
    elif damage == "header":
        packed.write_bytes(content[:50])
    else:
        packed.write_bytes(content[:-1] + b"x")
        with pytest.raises(DamagedFileError):
            read_factors(packed, spec)
    assert Path(loader.resolve(work / "a").packed_path).read_bytes() == content


def test_eviction_takes_the_least_recently_used_and_skips_locked_packed_adapters(start_loader, work, monkeypatch):
    monkeypatch.setattr(space, "GRACE_SECONDS", 0)
    loader = start_loader(disk_cache_bytes=65_000)  # three packed adapters of 20 KiB

    def use(seed):
        time.sleep(0.02)
        return Path(loader.resolve(write_adapter(work / str(seed), lora(seed=seed))).packed_path)

    locked, reused, _ = use(0), use(1), use(2)
    with locked.open("rb") as pin:
        fcntl.flock(pin, fcntl.LOCK_SH)
        use(1)
        newest = use(3)
        assert set(locked.parent.glob("*.image")) == {locked, reused, newest}
    last = use(4)
    assert set(locked.parent.glob("*.image")) == {reused, newest, last}


def test_an_adapter_that_is_refused_as_it_is_packed_evicts_nothing(start_loader, work, monkeypatch):
    monkeypatch.setattr(space, "GRACE_SECONDS", 0)
    loader = start_loader(disk_cache_bytes=25_000)  # one packed adapter
    kept = Path(loader.resolve(write_adapter(work / "a")).packed_path)
    diverged = {name: tensor * torch.nan for name, tensor in lora().items()}
    assert "NaN" in refusal(loader.resolve, write_adapter(work / "b", diverged))
    assert {path.name for path in kept.parent.iterdir()} == {kept.name, "lock"}


def test_a_packed_adapter_just_handed_out_is_spared_until_its_user_can_lock_it(start_loader, work, monkeypatch):
    monkeypatch.setattr(space, "GRACE_SECONDS", 600)
    loader = start_loader(disk_cache_bytes=25_000)
    first = loader.resolve(write_adapter(work / "a"))
    loader.resolve(write_adapter(work / "b", lora(seed=1)))
    assert os.path.exists(first.packed_path)


def test_the_cap_holds_to_the_byte_when_packed_adapters_come_faster_than_they_may_go(start_loader, work, monkeypatch):
    monkeypatch.setattr(space, "GRACE_SECONDS", 0.1)
    loader = start_loader(disk_cache_bytes=3 * 20_480 - 1)  # three packed adapters, but for one byte of a header
    for seed in range(6):
        loader.resolve(write_adapter(work / str(seed), lora(seed=seed)))
        assert len(list(loader.cache_dir.rglob("*.image"))) == min(seed + 1, 2)


def test_what_a_dead_writer_left_is_removed_but_not_a_live_ones_file(start_loader, tmp_path):
    packed_files = write_files(
        tmp_path / "cache" / "images", {"dead.partial": b"x", "live.partial": b"x", "notes": b"x"}
    )
    with (packed_files / "live.partial").open("rb") as writer:
        fcntl.flock(writer, fcntl.LOCK_SH)
        start_loader(disk_cache_bytes=0)
    assert {path.name for path in packed_files.iterdir()} == {"live.partial", "notes", "lock"}


def test_an_adapter_larger_than_the_cache_names_the_flag(start_loader, work):
    assert "--disk-cache-size" in refusal(start_loader(disk_cache_bytes=1000).resolve, write_adapter(work / "a"))


def test_an_adapter_too_large_for_memory_is_refused_before_it_is_fetched_read_or_packed(
    start_loader, hub, work, monkeypatch
):
    monkeypatch.setattr(resolver, "process_memory_bytes", lambda: 40 << 10)
    reads, packs = count_calls(monkeypatch, Folder, "read"), count_calls(monkeypatch, builder, "pack_checked")
    loader = start_loader()
    hub.push("org/a", adapter_files(), claimed_size=1 << 20)
    assert "takes 1 MiB, and this server has the memory to load 10 KiB" in refusal(loader.resolve, "org/a", "hub")
    assert f"{WEIGHTS} takes" in refusal(loader.resolve, write_adapter(work / "a", lora(rank=16), r=16))
    assert not (hub.downloads or reads)
    assert "the adapter takes 16 KiB" in refusal(loader.resolve, write_adapter(work / "padded"))
    assert not packs


def test_an_unusable_cache_folder_names_the_flag(start_loader, base):
    assert "--cache-dir" in refusal(start_loader, cache_dir=str(base / "config.json"))


def test_a_full_disk_fails_that_request_alone_and_leaves_nothing(loader, spec, work, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    cached = loader.resolve(write_adapter(work / "a"))
    write_adapter(work / "b", lora(seed=1))
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", full)
        assert "is full" in refusal(loader.resolve, work / "b")
        assert loader.resolve(work / "a").version == cached.version
    assert not list(loader.cache_dir.rglob("*.partial"))
    a, _ = read_factors(loader.resolve(work / "b").packed_path, spec)[0, 0]
    assert torch.equal(a[:4, :96], next(iter(lora(seed=1).values())))
