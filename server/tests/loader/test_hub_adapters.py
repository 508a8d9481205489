import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc import StatusCode
from huggingface_hub import constants

from lorax_server.adapters import space
from lorax_server.loader import downloads, resolver, sources
from lorax_server.loader import hub as hub_module

from .hub_stand_in import Hub
from .support import CONFIG, WEIGHTS, adapter_files, refusal, write_files

TOKEN = "hf_the_callers_secret"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(hub_module, "RETRY_PAUSES", (0, 0))


def not_found(loader, adapter, **fields):
    return refusal(loader.resolve, adapter, "hub", code=StatusCode.NOT_FOUND, **fields)


def source_failure(loader, adapter, **fields):
    return refusal(loader.resolve, adapter, "hub", code=StatusCode.ABORTED, **fields)


def test_one_anonymous_download_of_only_the_needed_files_serves_all_callers(loader, hub, work):
    hub.push("org/a", adapter_files() | {"optimizer.pt": b"x", "adapter_model.bin": b"x"})
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: loader.resolve("org/a", "hub"), range(8)))
    local = loader.resolve(write_files(work / "a", adapter_files()))
    assert {(answer.version, answer.reuse_seconds) for answer in answers} == {(local.version, 60)}
    assert sorted(hub.downloads) == [CONFIG, WEIGHTS]
    assert set(hub.authorisations) == {None}


def test_revisions_and_subfolders_name_their_own_content(loader, hub, work):
    versions = [loader.resolve(write_files(work / str(n), adapter_files(n))).version for n in range(4)]
    old = hub.push("org/a", adapter_files(0))
    assert loader.resolve("org/a", "hub").version == versions[0]
    hub.push("org/a", adapter_files(1))
    hub.push("org/a", adapter_files(2) | adapter_files(3, "runs/é 1/"), branch="refs/pr/1")
    ids = [f"org/a@{old}", "org/a", "org/a@refs/pr/1", "org/a/runs/é 1@refs/pr/1"]
    assert [loader.resolve(name, "hub").version for name in ids] == versions


@pytest.mark.parametrize(
    ("adapter", "words"),
    [
        ("org/nothing", "org/nothing was not found"),
        ("org/a@v9", "no revision 'v9'"),
        ("org/a@../../x", "is not a revision"),
        ("org/a@", "is not a revision"),
        ("org/a/nothing", "no subfolder"),
        ("org/a/../b", "not a subfolder"),
        ("my adapter", "not a Hub id"),
    ],
)
def test_a_wrong_id_says_which_part_is_wrong(loader, hub, adapter, words):
    hub.push("org/a", adapter_files())
    assert words in not_found(loader, adapter)


def test_a_name_without_an_owner_is_not_found_without_asking_the_hub(loader, hub):
    assert "not a Hub id" in not_found(loader, "policy")
    assert not hub.authorisations


def test_a_folder_named_without_its_dot_gets_directions_if_it_is_under_a_root(start_loader, work, tmp_path):
    write_files(work / "adapters" / "a", adapter_files())
    loader = start_loader()
    assert "start the id with `./`" in not_found(loader, "adapters/a")
    for path in ("./adapters/a", work / "adapters" / "a"):
        assert "set `adapter_source` to `local`" in not_found(loader, path)
    assert "./" not in not_found(loader, "adapters/b")
    assert "./" not in not_found(start_loader(adapter_roots=[str(tmp_path / "elsewhere")]), "adapters/a")


def test_a_repository_of_checkpoints_gets_directions(loader, hub):
    hub.push("org/a", adapter_files(prefix="checkpoint-5/"))
    assert "such as checkpoint-5" in refusal(loader.resolve, "org/a", "hub")


@pytest.mark.parametrize("gated", [False, True])
def test_every_caller_is_checked_even_once_the_adapter_is_cached(loader, hub, tmp_path, gated):
    sha = hub.push("org/a", adapter_files(), token=TOKEN, gated=gated)
    assert loader.resolve("org/a", "hub", token=TOKEN) == loader.resolve("org/a", "hub", token=TOKEN)
    assert len(hub.downloads) == 2
    for adapter in ("org/a", f"org/a@{sha}"):
        assert "api_token" in not_found(loader, adapter)
        assert ("gated" in not_found(loader, adapter, token="hf_someone_else")) == gated
    hub.repos["org/a"].statuses = [503] * 3
    source_failure(loader, "org/a")
    assert not list(tmp_path.rglob(WEIGHTS)), "a copy on disk could be named by its path"


def test_tokens_reach_neither_errors_nor_logs_nor_the_disk(loader, hub, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    hub.push("org/a", adapter_files(), token=TOKEN)
    loader.resolve("org/a", "hub", token=TOKEN)
    messages = [
        not_found(loader, "org/nothing", token=TOKEN),  # the stand-in quotes the header in its error
        refusal(loader.resolve, "org/a", "hub", token=f"{TOKEN}\nX: y"),
    ]

    def crash(*_):
        raise KeyError(f"Bearer {TOKEN}")

    monkeypatch.setattr(resolver.Resolver, "resolve", crash)
    messages.append(refusal(loader.resolve, "org/a", "hub", token=TOKEN, code=StatusCode.INTERNAL))
    assert "Bearer [token]" in caplog.text
    assert TOKEN not in "".join([*messages, caplog.text])
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


def test_passing_faults_are_retried_and_lasting_ones_reported(loader, hub):
    hub.push("org/a", adapter_files(), statuses=[503, 429, 503, 429, 502])
    assert "answered 503" in source_failure(loader, "org/a")
    assert loader.resolve("org/a", "hub").rank == 4


@pytest.mark.parametrize("in_flags", [False, True])
def test_a_dropped_connection_and_a_download_that_fails_once_are_retried(loader, hub, in_flags):
    hub.push("org/a", adapter_files(), statuses=[0], weights_statuses=[503], truncations=1)
    assert loader.resolve("org/a", "hub", trusted=in_flags).rank == 4
    hub.push("org/b", adapter_files(1), weights_statuses=[503] * 3)
    assert "answered 503" in source_failure(loader, "org/b", trusted=in_flags)


def test_the_pause_that_the_hub_asks_for_is_kept_or_else_reported(loader, hub):
    hub.push("org/a", adapter_files(), statuses=[429], retry_after=1)
    start = time.monotonic()
    assert loader.resolve("org/a", "hub").rank == 4
    assert time.monotonic() - start >= 1
    hub.push("org/b", adapter_files(), statuses=[429], retry_after=300)
    assert "answered 429" in source_failure(loader, "org/b")


def test_nothing_is_retried_after_its_deadline(loader, hub, monkeypatch):
    monkeypatch.setattr(sources, "LOOK_UP_SECONDS", 0.1)
    monkeypatch.setattr(hub_module, "RETRY_PAUSES", (0.6, 0.6))
    hub.push("org/a", adapter_files(), statuses=[503] * 3)
    source_failure(loader, "org/a")
    time.sleep(1)
    assert len(hub.authorisations) <= 1


def test_a_truncated_download_is_an_error_and_is_not_kept(loader, hub):
    hub.push("org/a", adapter_files(), truncations=3)
    assert "cut short" in source_failure(loader, "org/a")
    assert loader.resolve("org/a", "hub").rank == 4


def test_a_token_goes_neither_to_the_host_of_the_files_nor_by_a_cookie_to_the_next_caller(loader, hub):
    with Hub() as cdn:
        threading.Thread(target=cdn.serve_forever, args=[0.01], daemon=True).start()
        cdn.push("org/a", adapter_files())
        hub.push("org/a", adapter_files(), token=TOKEN, cdn=cdn)
        assert loader.resolve("org/a", "hub", token=TOKEN).rank == 4
        cdn.shutdown()
    assert (cdn.downloads, set(cdn.authorisations)) == ([WEIGHTS], {None})
    assert set(hub.cookies) == {None}


@pytest.mark.parametrize("in_flags", [False, True])
def test_weights_that_were_cut_short_on_disk_are_downloaded_again(start_loader, hub, tmp_path, in_flags):
    hub.push("org/a", adapter_files())
    version = start_loader().resolve("org/a", "hub", trusted=in_flags).version
    next(tmp_path.rglob(WEIGHTS)).write_bytes(b"cut")
    assert start_loader().resolve("org/a", "hub", trusted=in_flags).version == version
    assert sorted(hub.downloads) == [CONFIG, WEIGHTS, WEIGHTS]


def test_a_start_removes_the_private_copy_of_a_dead_launcher_but_not_of_a_live_one(start_loader, hub, monkeypatch):
    monkeypatch.setattr(space, "GRACE_SECONDS", -1)
    hub.push("org/a", adapter_files(), token=TOKEN, stall="weights")
    loader = start_loader()
    dead = write_files(loader.cache_dir / "downloads" / f"{'0' * 32}-9.partial", adapter_files() | {"owner": b""})
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(loader.resolve, "org/a", "hub", token=TOKEN)
        assert hub.stalled.acquire(timeout=30)
        start_loader()
        assert (dead.exists(), len(list(dead.parent.iterdir()))) == (False, 1)
        hub.released.set()
        assert waiting.result().rank == 4


def test_a_token_that_is_revoked_stops_working(loader, hub):
    hub.push("org/a", adapter_files(), token=TOKEN)
    assert loader.resolve("org/a", "hub", token=TOKEN).reuse_seconds == 60
    hub.repos["org/a"].token = "hf_a_newer_one"
    not_found(loader, "org/a", token=TOKEN)


def test_a_repository_that_turns_private_is_not_served_from_the_hub_cache(loader, hub):
    sha = hub.push("org/a", adapter_files())
    loader.resolve("org/a", "hub")
    hub.repos["org/a"].token = TOKEN
    not_found(loader, f"org/a@{sha}")
    hub.repos["org/a"].statuses = [503] * 3
    source_failure(loader, "org/a")


@pytest.mark.parametrize(
    ("stall", "module", "deadline", "words"),
    [
        ("api", sources, "LOOK_UP_SECONDS", "check the network"),
        ("weights", hub_module, "STALL_SECONDS", "stalled"),
        ("weights", downloads, "DOWNLOAD_SECONDS", "took over"),
    ],
)
def test_every_wait_has_a_deadline(loader, hub, monkeypatch, stall, module, deadline, words):
    monkeypatch.setattr(module, deadline, 0.3)
    hub.push("org/a", adapter_files(), stall=stall)
    assert words in source_failure(loader, "org/a")


def test_stalled_downloads_delay_nobody_else(loader, hub, work):
    slow = [f"org/slow-{n}" for n in range(110)]  # more than an HTTP client has connections by default
    for seed, name in enumerate(slow):
        hub.push(name, adapter_files(seed), stall="weights")
    hub.push("org/quick", adapter_files())
    with ThreadPoolExecutor(len(slow)) as pool:
        waiting = [pool.submit(loader.resolve, name, "hub") for name in slow]
        assert all(hub.stalled.acquire(timeout=30) for _ in slow)
        assert loader.resolve("org/quick", "hub").rank == 4
        assert loader.resolve(write_files(work / "a", adapter_files(999))).rank == 4
        assert not any(future.done() for future in waiting)
        hub.released.set()
        assert len({future.result().version for future in waiting}) == len(slow)


def test_while_the_hub_is_down_the_cache_serves_only_what_is_known_to_be_open(start_loader, hub):
    hub.push("org/a", adapter_files())
    loader, restarted = start_loader(), start_loader()
    version = loader.resolve("org/a", "hub").version
    loader.resolve("org/a", "hub", trusted=True)
    hub.repos["org/a"].statuses = [503] * 9
    assert loader.resolve("org/a", "hub").version == version
    assert restarted.resolve("org/a", "hub", trusted=True).version == version
    source_failure(restarted, "org/a")


def test_offline_the_cache_stands_in_for_the_hub(start_loader, hub, monkeypatch):
    hub.push("org/a", adapter_files())
    version = start_loader().resolve("org/a", "hub", trusted=True).version
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.authorisations.clear()
    assert start_loader().resolve("org/a", "hub").version == version
    assert "HF_HUB_OFFLINE" in not_found(start_loader(), "org/b")
    assert not hub.authorisations
