"""S3 and GCS against a stand-in. integration-tests/heavy has S3 against a real server."""

import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from grpc import StatusCode

from lorax_server.errors import UserError
from lorax_server.loader import bucket, downloads, sources, stores
from lorax_server.loader.address import Address

from .bucket_stand_in import KEY
from .support import CONFIG, WEIGHTS, adapter_files, base_files, refusal, write_files

both = pytest.mark.parametrize(("source", "url"), [("s3", "s3://models/a"), ("gcs", "gs://models/a")])


@pytest.fixture(autouse=True)
def one_adapter(buckets):
    buckets.put("models/a", adapter_files())


@pytest.fixture
def loader(start_loader):
    names = ("models", "whole", "nothing")
    return start_loader(adapter_roots=[scheme + name for scheme in ("s3://", "gs://") for name in names])


def source_failure(loader, adapter, source="s3"):
    return refusal(loader.resolve, adapter, source, code=StatusCode.ABORTED)


@both
def test_one_download_of_only_the_needed_files_serves_all_callers(loader, buckets, work, source, url, monkeypatch):
    monkeypatch.setattr(bucket, "PIECE_BYTES", 300)
    buckets.put("models/a", {"": b"", "optimizer.pt": b"x", "adapter_model.bin": b"x", "checkpoint-1/x": b"x"})
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: loader.resolve(url, source), range(8)))
    local = loader.resolve(write_files(work / "a", adapter_files()))
    assert {(answer.version, answer.reuse_seconds) for answer in answers} == {(local.version, 60)}
    assert sorted(buckets.downloads) == [CONFIG, WEIGHTS]
    assert not list((loader.cache_dir / "downloads").iterdir())
    assert not loader.hub_cache.exists()


def test_templates_are_found_in_their_subfolder(loader, buckets):
    buckets.put("models/a", {"additional_chat_templates/tool_use.jinja": b"{{ tools }}"})
    (file,) = loader.resolve("s3://models/a", "s3").text_files
    assert file.name == "additional_chat_templates/tool_use.jinja"


@both
def test_only_a_change_to_a_needed_file_is_downloaded_again(loader, buckets, source, url):
    first = loader.resolve(url, source).version
    buckets.put("models/a", {"trainer_state.json": b"{}"})
    assert (loader.resolve(url, source).version, len(buckets.downloads)) == (first, 2)
    buckets.put("models/a", adapter_files(1))
    assert loader.resolve(url, source).version != first


@pytest.mark.parametrize("folder", ["run 1/é+ü", "100%25/a@v1", "%2e%2e/a", "what?/#1&2", "[x]~*"])
@pytest.mark.parametrize(("source", "scheme"), [("s3", "s3://"), ("gcs", "gs://")])
def test_a_key_is_taken_as_it_stands(loader, buckets, work, source, scheme, folder):
    buckets.put(f"models/{folder}", adapter_files(7))
    expected = loader.resolve(write_files(work / "a", adapter_files(7))).version
    assert loader.resolve(f"{scheme}models/{folder}/", source).version == expected


def test_a_bare_id_is_a_bucket_and_prefix_or_lies_in_the_bucket_that_loraxs_variables_name(
    loader, buckets, monkeypatch
):
    buckets.put("whole", adapter_files())
    version = loader.resolve("models/a", "s3").version
    assert loader.resolve("models/a", "gcs").version == loader.resolve("whole", "s3").version == version
    monkeypatch.setenv("PREDIBASE_MODEL_BUCKET", "models")
    assert loader.resolve("a", "s3").version == version
    monkeypatch.setenv("PREDIBASE_MODEL_FOLDER", "team/")
    buckets.put("models/team/a", adapter_files(1))
    assert loader.resolve("a", "s3").version == loader.resolve("s3://models/team/a", "s3").version != version


@pytest.mark.parametrize(
    ("adapter", "source", "words"),
    [
        ("s3://nothing/a", "s3", "no bucket s3://nothing"),
        ("gs://nothing/a", "gcs", "no bucket gs://nothing"),
        ("s3://models/b", "s3", "no files under s3://models/b/"),
        (f"s3://models/a/{WEIGHTS}", "s3", "name a folder"),
        ("s3://", "s3", "not the name of a bucket"),
        ("s3://me@host:1/a", "s3", "not the name of a bucket"),
        ("s3://../a", "s3", "not the name of a bucket"),
        ("s3://models/b/../a", "s3", "not a folder"),
        ("s3://models//a", "s3", "not a folder"),
        ("s3://models/a\n", "s3", "not a folder"),
        ("s3://models/" + "a" * 2000, "s3", "not a folder"),
        ("s3://models/a", "hub", "`adapter_source`"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_id_says_which_part_is_wrong(loader, adapter, source, words):
    assert words in refusal(loader.resolve, adapter, source, code=StatusCode.NOT_FOUND)


def test_a_folder_that_is_nearly_an_adapter_gets_directions(loader, buckets):
    buckets.put("models/run", adapter_files(prefix="checkpoint-5/") | adapter_files(prefix="checkpoint-40/"))
    assert "such as checkpoint-40" in refusal(loader.resolve, "s3://models/run", "s3")
    buckets.put("models/a", {WEIGHTS: b""})
    assert "is empty" in refusal(loader.resolve, "s3://models/a", "s3")


def test_no_bucket_is_read_unless_it_is_a_root_or_loraxs_variable_names_it(start_loader, buckets, monkeypatch):
    loader = start_loader()
    for adapter in [("s3://models/a", "s3"), ("models/a", "s3"), ("gs://models/a", "gcs")]:
        assert "--adapter-root" in refusal(loader.resolve, *adapter, code=StatusCode.PERMISSION_DENIED)
    monkeypatch.setenv("PREDIBASE_MODEL_BUCKET", "models")
    for adapter in [("s3://models-too/a", "s3"), ("gs://models/a", "gcs")]:
        refusal(loader.resolve, *adapter, code=StatusCode.PERMISSION_DENIED)
    assert not buckets.requests
    assert loader.resolve("a", "s3").rank == loader.resolve("s3://models/a", "s3").rank == 4


def test_a_bucket_root_opens_only_what_is_under_it(start_loader, buckets, work):
    buckets.put("models/ab", adapter_files())
    loader = start_loader(adapter_roots=["s3://models/a/"])
    buckets.requests.clear()
    outside = [("s3://models/ab", "s3"), ("s3://models", "s3"), ("nothing/a", "s3"), ("gs://models/a", "gcs")]
    (message,) = {refusal(loader.resolve, *adapter, code=StatusCode.PERMISSION_DENIED) for adapter in outside}
    assert "--adapter-root" in message
    assert not buckets.requests
    assert loader.resolve("models/a", "s3").rank == loader.resolve("s3://models/ab", "s3", trusted=True).rank == 4
    assert loader.resolve(write_files(work / "a", adapter_files())).rank == 4, "folders keep their default"
    assert "--adapter-root" in refusal(start_loader, adapter_roots=["s3://"])


@both
def test_wrong_credentials_are_named_and_not_quoted(loader, monkeypatch, caplog, source, url):
    caplog.set_level(logging.DEBUG)
    loader.resolve(url, source)
    for name in ("AWS_ACCESS_KEY_ID", "GOOGLE_BEARER_TOKEN"):
        monkeypatch.setenv(name, "a-mistyped-key")
    stores._store.cache_clear()
    message = refusal(loader.resolve, url, source)  # the stand-in quotes the key in its error
    assert "403 InvalidAccessKeyId" in message
    assert "server's credentials" in message
    assert "a-mistyped-key" not in message + caplog.text


@both
def test_a_callers_token_is_never_sent_to_a_bucket(loader, buckets, source, url):
    loader.resolve(url, source, token="hf_the_callers_secret")
    assert "hf_the" not in "".join(buckets.requests)


@both
def test_passing_faults_are_retried_and_lasting_ones_reported(loader, buckets, source, url):
    for call, status in [("list", 429), ("list", 503), ("weights", 429), ("weights", 503)]:
        buckets.faults[call] = [status] * (1 + stores.RETRIES)
        assert f"answered {status}" in source_failure(loader, url, source)
    buckets.faults = {"list": [429, 503], "weights": [503, "cut", 429]}
    assert loader.resolve(url, source).rank == 4
    assert buckets.faults == {"list": [], "weights": []}


@both
def test_a_truncated_download_is_an_error_and_is_not_kept(loader, buckets, source, url):
    buckets.faults["weights"] = ["cut"] * (1 + stores.RETRIES)
    assert "cut short" in source_failure(loader, url, source)
    assert not list((loader.cache_dir / "downloads").iterdir())
    assert loader.resolve(url, source).rank == 4


@pytest.mark.parametrize("change", ["rewrite", "delete"])
def test_a_file_that_changes_between_its_pieces_is_an_error(loader, buckets, monkeypatch, change):
    monkeypatch.setattr(bucket, "PIECE_BYTES", 1000)
    monkeypatch.setattr(bucket, "PARALLEL_PIECES", 1)
    rewrite, delete = lambda: buckets.put("models/a", adapter_files(1)), buckets.objects.clear
    buckets.faults["weights"] = [None, rewrite if change == "rewrite" else delete]
    assert "changed while it was being read" in source_failure(loader, "s3://models/a", "s3")


@both
def test_an_endpoint_that_refuses_connections_is_not_called_slow(loader, buckets, source, url):
    buckets.shutdown()
    buckets.socket.shutdown(socket.SHUT_RDWR)
    assert "the connection failed" in source_failure(loader, url, source)


def test_a_bucket_in_another_region_names_the_variable(loader, buckets):
    buckets.faults["list"] = [301]
    assert "AWS_REGION" in refusal(loader.resolve, "s3://models/a", "s3")


@pytest.mark.parametrize(
    ("call", "module", "deadline", "words"),
    [
        ("list", sources, "LOOK_UP_SECONDS", "stalled"),
        ("weights", stores, "SILENCE_SECONDS", "stalled"),
        ("weights", downloads, "DOWNLOAD_SECONDS", "took over"),
    ],
)
def test_every_wait_has_a_deadline(loader, buckets, monkeypatch, call, module, deadline, words):
    monkeypatch.setattr(module, deadline, 0.2)
    buckets.faults[call] = ["stall"] * 9
    assert words in source_failure(loader, "s3://models/a")


def test_stalled_downloads_delay_nobody_else(loader, buckets, monkeypatch):
    monkeypatch.setattr(stores, "SILENCE_SECONDS", 600)
    slow = [f"models/slow-{n}" for n in range(20)]
    for seed, name in enumerate(slow):
        buckets.put(name, adapter_files(seed))
    buckets.faults["weights"] = ["stall"] * len(slow)
    with ThreadPoolExecutor(len(slow)) as pool:
        waiting = [pool.submit(loader.resolve, name, "s3") for name in slow]
        assert all(buckets.stalled.acquire(timeout=30) for _ in slow)
        assert loader.resolve("s3://models/a", "s3").rank == 4
        assert not any(future.done() for future in waiting)
        buckets.released.set()
        assert len({future.result().version for future in waiting}) == len(slow)


def test_while_the_service_is_down_the_last_version_is_served_unless_it_was_deleted(loader, buckets, caplog):
    version = loader.resolve("s3://models/a", "s3").version
    buckets.faults["list"] = [503] * (1 + stores.RETRIES)
    assert loader.resolve("s3://models/a", "s3").version == version
    assert "last known version" in caplog.text
    buckets.objects.clear()
    refusal(loader.resolve, "s3://models/a", "s3", code=StatusCode.NOT_FOUND)
    buckets.faults["list"] = [503] * (1 + stores.RETRIES)
    source_failure(loader, "s3://models/a")


@pytest.mark.parametrize("variable", stores.S3_ENDPOINTS[:2])
def test_the_endpoint_may_be_given_as_the_aws_tools_take_it(loader, buckets, monkeypatch, variable):
    monkeypatch.setenv("S3_ENDPOINT_URL", "")
    monkeypatch.setenv(variable, f"{buckets.url}/")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", f"{KEY}\n")
    assert loader.resolve("s3://models/a", "s3").rank == 4
    monkeypatch.setenv(variable, buckets.url.removeprefix("http://"))
    assert "is not a URL" in refusal(loader.resolve, "s3://models/a", "s3")


def test_an_r2_account_gives_the_endpoint_unless_a_url_does():
    keys = {"R2_ACCOUNT_ID": "abc", "AWS_ACCESS_KEY_ID": KEY}
    config, options = stores._s3_settings(keys)
    assert (config["aws_endpoint_url_s3"], config["region"]) == ("https://abc.r2.cloudflarestorage.com", "auto")
    assert not options
    assert stores._s3_settings(keys | {"S3_ENDPOINT_URL": "http://x"})[0]["aws_endpoint_url_s3"] == "http://x"


def test_keys_come_from_a_profile_when_no_variable_has_them(buckets, tmp_path):
    (tmp_path / "keys").write_text(f"[work]\naws_access_key_id = {KEY}\naws_secret_access_key = 100%\n")
    environment = {"S3_ENDPOINT_URL": buckets.url, "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "keys")}
    config = stores.store_for(Address.parse("s3://models"), environment | {"AWS_PROFILE": "work"}).config
    assert (config["access_key_id"], config["secret_access_key"]) == (KEY, "100%")
    with pytest.raises(Exception, match="AWS_PROFILE has no keys"):
        stores.store_for(Address.parse("s3://models"), environment | {"AWS_PROFILE": "play"})


def test_a_base_model_is_downloaded_once_and_starts_while_the_service_is_down(loader, buckets):
    needed = base_files() | {"additional_chat_templates/tool_use.jinja": b"{{ tools }}"}
    buckets.put("models/base", needed | {"pytorch_model.bin": b"x"})
    *events, last = loader.fetch("models/base", source="s3")
    assert {name: Path(last.ready.path, name).read_bytes() for name in needed} == needed
    assert events[-1].progress.done == events[-1].progress.total > 0

    buckets.put("models/base", {"README.md": b"x"})
    assert loader.fetch("s3://models/base") == [last]
    buckets.faults["list"] = [503] * (1 + stores.RETRIES)
    assert loader.fetch("s3://models/base") == [last]
    assert sorted(buckets.downloads) == sorted(Path(name).name for name in needed)

    buckets.put("models/base", base_files(vocab_size=9))
    assert b'"vocab_size": 9' in (Path(loader.fetch("s3://models/base")[-1].ready.path) / "config.json").read_bytes()
    assert "is an adapter" in refusal(loader.fetch, "gs://models/a")
    assert "--revision" in refusal(loader.fetch, "s3://models/base", revision="v1")


@pytest.mark.parametrize("kind", stores.UNREAD_GOOGLE_CREDENTIALS)
def test_a_kind_of_google_credentials_that_obstore_cannot_read_is_named(monkeypatch, tmp_path, kind):
    (tmp_path / "credentials.json").write_text(f'{{"type": "{kind}"}}')
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "credentials.json"))
    monkeypatch.delenv("GOOGLE_BEARER_TOKEN", raising=False)
    stores._store.cache_clear()
    with pytest.raises(UserError, match=f"`{kind}`, which obstore cannot read"):
        stores.store_for(Address.of("gs://models/a", "gcs", {}), {})
