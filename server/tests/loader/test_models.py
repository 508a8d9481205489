import json
import re
from itertools import cycle
from pathlib import Path

import pytest
import torch
import transformers
from grpc import StatusCode
from huggingface_hub import constants

from lorax_server.loader import models

from .support import BASE_CONFIG, adapter_files, base_files, refusal, write_files

INDEX = "model.safetensors.index.json"
SHARDS = {"model-1.safetensors": b"1" * 5000, "model-2.safetensors": b"2" * 7000}


def without(name):
    return {key: content for key, content in base_files().items() if key != name}


with torch.device("meta"):
    TENSORS = list(
        transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**BASE_CONFIG)).state_dict()
    )


def index_of(*files, tensors=TENSORS, more=None):
    return {INDEX: json.dumps({"weight_map": dict(zip(tensors, cycle(files))) | (more or {})}).encode()}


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
    "nvfp4": base_files() | {"hf_quant_config.json": b'{"quantization": {"quant_algo": "NVFP4"}}'},
}


@pytest.mark.parametrize("words", FAULTY)
def test_a_model_that_cannot_be_served_is_refused_before_its_weights_are_downloaded(loader, hub, work, words):
    hub.push("org/base", FAULTY[words])
    assert words in refusal(loader.fetch, "org/base")
    assert set(hub.downloads) <= {"config.json", "hf_quant_config.json", INDEX}
    assert words in refusal(loader.fetch, write_files(work / "base", FAULTY[words]))


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ([*TENSORS, "score.weight"], "score.weight, for which its config.json has no place"),
        ([*TENSORS, "model.layers.2.mlp.up_proj.weight"], "layers.2.mlp.up_proj.weight, for which"),
        ([*TENSORS, f"{UP}.weight_scale"], "`quantization_config`"),
        ([name for name in TENSORS if name != f"{UP}.weight"], f"no tensor {UP}.weight"),
    ],
)
def test_an_index_that_does_not_fit_the_config_is_refused_before_the_download(loader, hub, tensors, words):
    hub.push("org/base", without("model.safetensors") | SHARDS | index_of(*SHARDS, tensors=tensors))
    assert words in refusal(loader.fetch, "org/base")
    assert sorted(hub.downloads) == ["config.json", INDEX]


def test_an_index_may_lack_a_tied_head_and_have_what_a_quantiser_adds(loader, hub):
    tensors = [name for name in TENSORS if name not in ("lm_head.weight", f"{UP}.weight")]
    tensors += [f"{UP}.{suffix}" for suffix in ("qweight", "qzeros", "scales", "g_idx", "bias")]
    config = base_files(quantization_config={"quant_method": "gptq"})["config.json"]
    files = without("model.safetensors") | {"config.json": config, "hf_quant_config.json": b"{}"}
    hub.push("org/base", files | SHARDS | index_of(*SHARDS, tensors=tensors))
    assert loader.fetch("org/base")[-1].HasField("ready")


def test_files_without_a_tensor_of_the_language_model_are_not_downloaded(loader, hub, monkeypatch):
    index = index_of(*SHARDS, more={"model.vision_tower.ln_pre.weight": "vision.safetensors"})
    hub.push("org/base", without("model.safetensors") | SHARDS | index | {"vision.safetensors": b"x"})
    online = loader.fetch("org/base")[-1].ready
    assert {name for name in hub.downloads if name.endswith(".safetensors")} == set(SHARDS)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert loader.fetch("org/base")[-1].ready.path == online.path


@pytest.mark.parametrize(
    ("config", "start", "words"),
    [
        ({}, {"placement": {"count": 4}}, "`--num-shard` to one of 1, 2$"),
        ({}, {"quantisation": "awq"}, "`--quantize` is awq"),
        ({"max_position_embeddings": 99}, {"max_total_tokens": 100}, "has 99 positions"),
        ({}, {"dtype": "bfloat16"}, "no bfloat16"),
        ({"model_type": "qwen3_5_text", "num_hidden_layers": 4}, {}, "delta nets, which need a GPU from Ampere on"),
    ],
)
def test_a_model_that_does_not_suit_the_flags_or_the_gpu_is_refused_before_the_download(
    loader, hub, config, start, words
):
    hub.push("org/base", base_files(**config))
    assert re.search(words, refusal(loader.fetch, "org/base", start=start, device={"before_ampere": True}))
    assert hub.downloads == ["config.json"]
    assert loader.fetch("org/base")[-1].HasField("ready")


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
