import json
from pathlib import Path

import pytest
from grpc import StatusCode
from huggingface_hub import constants

from lorax_server.loader import models

from .support import adapter_files, base_files, refusal, write_files

INDEX = "model.safetensors.index.json"
SHARDS = {"model-1.safetensors": b"1" * 5000, "model-2.safetensors": b"2" * 7000}


def without(name):
    return {key: content for key, content in base_files().items() if key != name}


def index_of(*names):
    return {INDEX: json.dumps({"weight_map": {f"w{n}": name for n, name in enumerate(names)}}).encode()}


@pytest.mark.parametrize("claimed_size", [None, 0], ids=["sizes listed", "sizes not listed"])
def test_only_the_needed_files_are_downloaded_with_progress_in_bytes(loader, hub, claimed_size):
    needed = without("model.safetensors") | index_of(*SHARDS) | SHARDS | {"generation_config.json": b"{}"}
    spare = dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors", "onnx/model.safetensors"], b"x")
    sha = hub.push("org/base", needed | spare, claimed_size=claimed_size)

    *events, last = loader.fetch("org/base")
    assert sorted(hub.downloads) == sorted(needed)
    assert {path.name: path.read_bytes() for path in Path(last.ready.path).iterdir()} == needed
    assert (last.ready.sha, last.ready.pipeline_tag) == (sha, "text-generation")
    total = sum(len(needed[name]) for name in needed if name not in ("config.json", INDEX))
    assert {(e.progress.phase, e.progress.total, e.progress.in_bytes) for e in events} == {("downloading", total, True)}
    done = [event.progress.done for event in events]
    assert (done[0], done[-1], done) == (0, total, sorted(done))
    assert loader.fetch("org/base") == [last]


FAULTY = {
    "gpt_neox": base_files(model_type="gpt_neox"),
    "no tokenizer.json": without("tokenizer.json"),
    "no config.json": without("config.json"),
    "is an adapter": adapter_files(),
    "no model.safetensors": without("model.safetensors") | {"pytorch_model.bin": b"x"},
    "lacks 'model-3.safetensors'": without("model.safetensors") | SHARDS | index_of(*SHARDS, "model-3.safetensors"),
    "not a valid index": without("model.safetensors") | SHARDS | {INDEX: b"{}"},
}


@pytest.mark.parametrize("words", FAULTY)
def test_a_model_that_cannot_be_served_is_refused_before_its_weights_are_downloaded(loader, hub, work, words):
    hub.push("org/base", FAULTY[words])
    assert words in refusal(loader.fetch, "org/base")
    assert set(hub.downloads) <= {"config.json", INDEX}
    assert words in refusal(loader.fetch, write_files(work / "base", FAULTY[words]))


def test_too_little_disk_space_is_found_before_the_download(loader, hub):
    hub.push("org/base", base_files(), claimed_size=1 << 60)
    assert "of disk space" in refusal(loader.fetch, "org/base")
    assert not hub.downloads


@pytest.mark.parametrize("gated", [False, True])
def test_a_restricted_model_needs_a_token(loader, hub, gated):
    hub.push("org/base", base_files(), token="hf_allowed", gated=gated)
    message = refusal(loader.fetch, "org/base", code=StatusCode.NOT_FOUND)
    assert "HF_TOKEN" in message
    assert ("accept its terms" in message) == gated
    assert loader.fetch("org/base", token="hf_allowed")[-1].HasField("ready")


def test_the_revision_that_is_asked_for_is_fetched(loader, hub):
    hub.push("org/base", base_files())
    sha = hub.push("org/base", base_files(vocab_size=9), branch="v2")
    assert loader.fetch("org/base", revision="v2")[-1].ready.sha == sha


@pytest.mark.parametrize("fault", ["offline", "stalled"])
def test_without_the_hub_a_whole_cached_model_starts_and_a_partial_one_does_not(loader, hub, monkeypatch, fault):
    hub.push("org/base", base_files())
    online = loader.fetch("org/base")[-1].ready
    hub.repos["org/base"].stall = "api"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", fault == "offline")
    monkeypatch.setattr(models, "LOOK_UP_SECONDS_IF_CACHED", 0.2)
    monkeypatch.setattr(models, "LOOK_UP_SECONDS", 0.2)
    (event,) = loader.fetch("org/base")
    assert (event.ready.path, event.ready.sha) == (online.path, online.sha)

    (Path(online.path) / "model.safetensors").unlink()
    code, words = (StatusCode.NOT_FOUND, "HF_HUB_OFFLINE") if fault == "offline" else (StatusCode.ABORTED, "network")
    assert words in refusal(loader.fetch, "org/base", code=code)


def test_overridden_weights_are_checked_and_not_downloaded(loader, hub, base, work):
    hub.push("org/base", base_files())
    assert "no model.safetensors" in refusal(loader.fetch, "org/base", weights_override=str(work))
    write_files(work, without("config.json"))
    assert "no config.json" in refusal(loader.fetch, "org/base", weights_override=str(work))
    loader.fetch("org/base", weights_override=str(base))
    assert sorted(hub.downloads) == ["config.json", "tokenizer.json"]


def test_a_folder_is_used_where_it_is_without_asking_the_hub(loader, hub, work):
    write_files(work / "models" / "base", base_files())
    (event,) = loader.fetch("models/base")
    assert event.ready.path == str(work / "models" / "base")
    assert "--model-id" in refusal(loader.fetch, "./nothing", code=StatusCode.NOT_FOUND)
    (work / "models" / "base" / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(loader.fetch, "models/base")
    assert not hub.authorisations
