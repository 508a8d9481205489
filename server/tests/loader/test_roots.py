import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import pytest
from grpc import StatusCode

from lorax_server.pb import loader_pb2 as pb
from lorax_server.pb import loader_pb2_grpc

from .support import CONFIG, WEIGHTS, Client, adapter_files, refusal, write_adapter, write_files


def denial(loader, path):
    return refusal(loader.resolve, path, code=StatusCode.PERMISSION_DENIED)


def test_outside_the_roots_the_answer_does_not_tell_what_exists(loader, work, tmp_path):
    write_adapter(tmp_path / "work-too")
    (work / "link").symlink_to(tmp_path / "work-too")
    (work / "dangling").symlink_to(tmp_path / "nothing")
    paths = [tmp_path / "work-too", tmp_path / "nothing", "../work-too", "x/../../work-too", "./link", "./dangling"]
    (message,) = {denial(loader, path) for path in paths}
    assert "--adapter-root" in message


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS, "tokenizer.json"])
def test_a_link_inside_the_folder_may_not_lead_outside(loader, work, tmp_path, name):
    write_adapter(tmp_path / "outside")
    (write_adapter(work / "a") / name).unlink(missing_ok=True)
    (work / "a" / name).symlink_to(tmp_path / "outside" / name)
    assert name in denial(loader, work / "a")


def test_given_roots_replace_the_defaults_and_may_be_links(start_loader, work, tmp_path):
    write_adapter(tmp_path / "volume" / "a")
    (tmp_path / "mounted").symlink_to(tmp_path / "volume")
    loader = start_loader(adapter_roots=["../mounted"])
    assert loader.resolve(tmp_path / "volume" / "a").version == loader.resolve(tmp_path / "mounted" / "a").version
    denial(loader, write_adapter(work / "a"))


def test_a_server_that_others_can_reach_has_only_the_roots_that_are_named(start_loader, work, tmp_path):
    loader = start_loader(named_roots_only=True)
    denial(loader, write_adapter(work / "a"))
    denial(loader, write_adapter(tmp_path / "hub" / "a"))
    assert start_loader(named_roots_only=True, adapter_roots=[str(work)]).resolve("./a").rank == 4


def test_stored_adapters_and_private_downloads_cannot_be_named_by_path(start_loader, work, tmp_path):
    loader = start_loader(adapter_roots=[str(tmp_path)], state_dir="state")
    stored = write_adapter(work / "state" / "folders" / "a")
    (work / "link").symlink_to(stored)
    for path in (stored, "./link", write_adapter(loader.cache_dir / "downloads" / "a")):
        denial(loader, path)
    assert loader.resolve(stored, trusted=True).rank == 4


def test_a_stored_adapter_whose_files_have_changed_is_refused_alone_and_in_a_merge(loader, work, settled):
    folder = write_adapter(work / "stored")
    version = loader.resolve(folder).version
    assert loader.resolve(folder, version=version).version == version
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-64] + bytes(64))
    assert loader.resolve(folder).version != version

    part = pb.ResolveRequest(id=str(folder), source="local", version=version)
    merge = pb.Merge(parts=[part, part], weights=[1, 2], strategy="linear", density=1, majority_sign_method="total")
    for fields in ({"version": version}, {"merge": merge}):
        assert f"were stored as {version[:12]};" in refusal(loader.resolve, folder, **fields)


def test_a_root_that_is_missing_gets_a_warning_and_works_once_it_is_there(start_loader, work, tmp_path, caplog):
    loader = start_loader(adapter_roots=[str(work), str(tmp_path / "later")])
    [warning] = (record.getMessage() for record in caplog.records if "--adapter-root" in record.getMessage())
    assert "later" in warning
    assert loader.resolve(write_adapter(tmp_path / "later" / "a")).rank == 4


def test_the_operators_adapters_may_be_anywhere(loader, tmp_path):
    assert loader.resolve(write_adapter(tmp_path / "outside"), trusted=True).rank == 4
    denial(loader, tmp_path / "outside")


def test_a_snapshot_in_a_hub_cache_works_even_as_the_only_root(start_loader, hub, tmp_path):
    sha = hub.push("org/a", adapter_files())
    version = start_loader().resolve("org/a", "hub", trusted=True).version
    snapshot = tmp_path / "hub" / "models--org--a" / "snapshots" / sha
    assert (snapshot / WEIGHTS).is_symlink()
    assert start_loader().resolve(f"models--org--a/snapshots/{sha}").version == version

    confined = start_loader(adapter_roots=[str(snapshot)])
    assert confined.resolve(snapshot).version == version
    (snapshot / WEIGHTS).unlink()
    (snapshot / WEIGHTS).symlink_to(write_adapter(tmp_path / "outside") / WEIGHTS)
    denial(confined, snapshot)


@pytest.mark.parametrize("path", ["./nothing", "nothing", "./loop", "./a\0b", "./" + "é" * 2000])
def test_inside_the_roots_what_is_missing_is_not_found(loader, work, path):
    (work / "loop").symlink_to("loop")
    assert "check the" in refusal(loader.resolve, path, code=StatusCode.NOT_FOUND)


@pytest.mark.parametrize("source", ["pbase", "ftp"])
def test_other_sources_are_refused_by_name(loader, source):
    assert f"source '{source}'" in refusal(loader.resolve, "bucket/a", source)


def test_the_process_serves_from_its_working_directory_until_its_input_closes(base, work, tmp_path):
    write_files(work / "a", adapter_files())
    with tempfile.TemporaryDirectory() as sockets:
        command = [sys.executable, "-m", "lorax_server.loader", "--socket", f"{sockets}/loader"]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
            channel = grpc.insecure_channel(f"unix:{sockets}/loader", [("grpc.max_reconnect_backoff_ms", 200)])
            grpc.channel_ready_future(channel).result(120)
            loader = Client(loader_pb2_grpc.LoaderStub(channel), base, tmp_path / "cache", tmp_path / "hub")
            assert loader.configure().resolve("./a").rank == 4
            assert "obstore" not in Path(f"/proc/{process.pid}/maps").read_text(), "it is imported on first use"
    assert process.returncode == 0
