import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaForCausalLM

from lorax_server.errors import UserError
from lorax_server.model.checkpoint import Checkpoint
from lorax_server.model.config import read_spec
from lorax_server.model.sharding import Sharding
from lorax_server.model.weights import Weights
from lorax_server.pb import shard_pb2 as pb
from lorax_server.shard.memory import fit_steps
from lorax_server.shard.setup import settle
from lorax_server.shard.startup import start
from lorax_server.sizes import GIB


def started(folder, events=None, **fields):
    request = pb.StartRequest(model_path=str(folder), **{"pool_bytes": 1 << 20, "host_cache_bytes": 0} | fields)
    return start(request, "cpu", (events if events is not None else []).append)[1]


def edit_config(**fields):
    def edit(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))

    return edit


def compress(layout, weights=None, **fields):
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"all": {"weights": weights}}}
    return edit_config(quantization_config=config | fields)


def edit_tensors(changes):
    def edit(folder):
        tensors = load_file(folder / "model.safetensors") | changes
        save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, folder / "other")
        (folder / "other").replace(folder / "model.safetensors")

    return edit


def truncate(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])


def test_a_small_pool_limits_the_context_and_says_so(model):
    events = []
    page_bytes = started(model.folder).page_bytes
    info = started(model.folder, events, pool_bytes=2 * page_bytes + 5)
    assert (info.device_pages, info.max_total_tokens) == (2, 2 * info.block_tokens)
    assert any("not the model's 256" in event.notice for event in events)


@pytest.mark.parametrize(("dtype", "promised"), [("", True), ("bfloat16", False), ("float16", False)])
def test_on_a_cpu_the_same_answer_is_promised_in_float32_alone(model, dtype, promised):
    events = []
    assert started(model.folder, events, dtype=dtype).deterministic == promised
    assert any("may vary" in event.notice for event in events) != promised


@pytest.mark.parametrize(
    ("spare_gib", "fields", "rows"),
    [(60, {}, 8192), (4, {}, 2048), (4, {"max_step_tokens": 4096}, 4096), (4, {"max_running_requests": 3000}, 3000)],
)
def test_a_gpu_that_the_weights_nearly_fill_gets_smaller_steps_by_default(model, monkeypatch, spare_gib, fields, rows):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    setup = settle(pb.StartRequest(model_path=str(model.folder), **fields), "cuda", print)
    assert fit_steps(setup, spare_gib * GIB).limits.rows == rows


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
@pytest.mark.parametrize(("asked", "rows"), [(16384, 16384), (100, 100), (1 << 20, 64512)])
def test_the_size_of_a_step_is_honoured_as_far_as_the_kernels_can_address(model, monkeypatch, kind, asked, rows):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    events = []
    setup = settle(pb.StartRequest(model_path=str(model.folder), max_step_tokens=asked), kind, events.append)
    assert setup.limits.rows == rows
    assert any(f"not the {asked}" in event.notice for event in events) == (rows != asked)


def test_a_step_above_the_default_size_runs(model):
    assert started(model.folder, max_step_tokens=16384).max_step_tokens == 16384


@pytest.mark.parametrize(("family", "words"), [("qwen3_5_text", "delta nets"), ("gemma4_text", "wider than 256")])
def test_turing_is_told_at_the_start_which_layers_it_cannot_run(tmp_path, monkeypatch, family, words):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    with pytest.raises(UserError, match=f"{words}, which need a GPU from Ampere on"):
        settle(pb.StartRequest(model_path=str(tmp_path)), "cuda", print)


@pytest.mark.parametrize(
    ("family", "has_bfloat16", "dtype", "warned"),
    [
        ("llama", True, torch.float16, False),
        ("gemma3_text", True, torch.bfloat16, False),
        ("gemma3_text", False, torch.float16, True),
    ],
)
def test_a_config_saved_in_float16_is_followed_unless_the_family_overflows_it(
    tmp_path, monkeypatch, family, has_bfloat16, dtype, warned
):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, "torch_dtype": "float16"}))
    events = []
    assert settle(pb.StartRequest(model_path=str(tmp_path)), "cuda", events.append).limits.dtype == dtype
    assert any("overflow float16" in event.notice for event in events) == warned


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_total_tokens": 257}, "the model has 256 positions"),
        ({"max_total_tokens": 256, "pool_bytes": 40_000}, "lower `--max-total-tokens`, or raise `--pool-memory`"),
        ({"quantisation": "awq"}, "`--quantize` is awq, but the checkpoint is not quantised"),
        ({"pool_bytes": 10}, "raise `--pool-memory`"),
        ({"pool_bytes": 1 << 60}, "`--pool-memory` is"),
        ({"host_cache_bytes": 1 << 60}, "lower `--host-cache-size`"),
    ],
)
def test_a_setting_that_cannot_be_met_names_its_flag(model, fields, words):
    with pytest.raises(UserError, match=words):
        started(model.folder, **fields)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (edit_config(model_type="mamba"), "model_type 'mamba'.*one of: llama"),
        (edit_config(hidden_act="gelu"), "hidden_act 'gelu'"),
        (
            edit_config(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}),
            "rope_type 'dynamic'",
        ),
        (edit_config(quantization_config={"quant_method": "eetq"}), "'eetq'.*one of: awq, gptq"),
        (edit_config(quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True}), "'fp4'.*nf4"),
        (edit_config(quantization_config={"quant_method": "bitsandbytes", "load_in_8bit": True}), "load_in_8bit"),
        (edit_config(quantization_config={"quant_method": "awq", "version": "GEMV"}), "version 'gemv'"),
        (edit_config(quantization_config={"quant_method": "gptq", "bits": 3}), "bits 3"),
        (edit_config(quantization_config={"quant_method": "gptq", "checkpoint_format": "marlin"}), "'marlin'"),
        (compress("pack-quantized", transform_config={"a": 1}), "transform"),
        (compress("pack-quantized", sparsity_config={"format": "sparse-24-bitmask"}), "'sparse-24-bitmask'"),
        (compress("int-quantized", {"type": "int", "num_bits": 8}), "'int-quantized'.*pack-quantized"),
        (compress("nvfp4-pack-quantized", {"type": "float", "num_bits": 4}), "num_bits 4"),
        (edit_config(model_type="dbrx"), "model_type 'dbrx'.*qwen3"),
        (edit_config(intermediate_size=208), r"gate_proj.weight has shape \[200, 72\]"),
        (edit_config(num_key_value_heads=2), "must divide"),
        (edit_config(num_hidden_layers=0), "above zero"),
        (edit_config(num_hidden_layers=1), "a tensor model.layers.1.* no place"),
        (
            edit_config(
                model_type="olmo3",
                rope_parameters={"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0},
                layer_types=["full_attention"] * 2,
            ),
            "which layers have yarn",
        ),
        (edit_config(is_causal=False), "is_causal"),
        (edit_tensors({"model.layers.0.mlp.up_proj.qweight": torch.ones(1)}), "qweight.*`quantization_config`"),
        (edit_tensors({"model.norm.weight": None}), "no tensor model.norm.weight"),
        (edit_tensors({"model.norm.weight": torch.ones(72, dtype=torch.int8)}), "is torch.int8"),
        (truncate, "cannot read .*model.safetensors"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_with_the_cause(model, tmp_path, edit, words):
    folder = shutil.copytree(model.folder, tmp_path / "model")
    edit(folder)
    with pytest.raises(UserError, match=words):
        started(folder)


@pytest.mark.parametrize("saved", ["embedding", "head", "both, equal", "both, different"])
def test_a_tied_model_gets_the_head_that_transformers_gives_it(model, tmp_path, saved):
    folder = shutil.copytree(model.folder, tmp_path / "model")
    edit_config(tie_word_embeddings=True)(folder)
    changes = {
        "embedding": {"lm_head.weight": None},
        "head": {"model.embed_tokens.weight": None},
        "both, equal": {"lm_head.weight": model.model.embed_tokens.weight},
    }
    edit_tensors(changes.get(saved, {}))(folder)
    spec, theirs = read_spec(folder), LlamaForCausalLM.from_pretrained(folder)
    weights = Weights(Sharding(spec), torch.float32, "cpu", 1, Checkpoint(spec, folder))
    weights.load(lambda *_: None)
    assert torch.equal(weights.head.weight, theirs.lm_head.weight)
    assert torch.equal(weights.embedding.table, theirs.model.embed_tokens.weight)
    assert (weights.head.weight is weights.embedding.table) == (saved != "both, different")
