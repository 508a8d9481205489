"""Settings and spellings that the adapter cases do not cover, each against transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lorax_server.model.config import read_spec

from .test_engine import PROMPT, assert_next_tokens, prefill, running

SHAPE = {"hidden_size": 96, "intermediate_size": 80, "num_attention_heads": 2, "num_key_value_heads": 1}
SHAPE |= {"num_hidden_layers": 2, "vocab_size": 99, "max_position_embeddings": 64, "pad_token_id": 0}
GEMMA3 = SHAPE | {"head_dim": 32, "sliding_window": 5, "sliding_window_pattern": 2, "rope_local_base_freq": 50.0}
GEMMA3 |= {"rope_theta": 900.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
YARN = {"factor": 4.0, "original_max_position_embeddings": 16}
ROUTED = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
# Written out as they are, so that old spellings reach the server unconverted.
CONFIGS = {
    "old-linear": {"model_type": "llama", "rope_theta": 300.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
    "old-yarn": {"model_type": "qwen2", "torch_dtype": "float32", "rope_scaling": {"type": "yarn", **YARN}},
    "new-yarn": {
        "model_type": "qwen3",
        "head_dim": 96,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 70.0, "beta_fast": 4, "truncate": False, **YARN},
    },
    "later-layers-slide": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 3,
        "max_window_layers": 1,
    },
    "no-window": {"model_type": "mistral", "sliding_window": None, "head_dim": 256},
    "partial-rope": {"model_type": "phi3", "partial_rotary_factor": 0.75, "sliding_window": 7},
    "biases": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "old-gemma3": {"model_type": "gemma3_text", **GEMMA3},
    "mixtral-window": {"model_type": "mixtral", "num_local_experts": 3, "sliding_window": 4},
    "some-layers-dense": {"model_type": "qwen3_moe", "mlp_only_layers": [0], "norm_topk_prob": False, **ROUTED},
    "shared-expert": {
        "model_type": "qwen3_5_moe_text",
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "shared_expert_intermediate_size": 40,
        **ROUTED,
    },
    "gpt-oss": {"model_type": "gpt_oss", "num_local_experts": 6, "sliding_window": 4},
    "experts-beside-the-mlp": {
        "model_type": "gemma4_text",
        "enable_moe_block": True,
        "top_k_experts": 3,
        "vocab_size_per_layer_input": 99,
        **ROUTED,
    },
}


def saved(fields, folder, kind=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    (folder / "config.json").write_text(json.dumps(fields))
    model = kind.from_config(transformers.AutoConfig.from_pretrained(folder)).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.normal_(0, weight.shape[1] ** -0.5 if weight.ndim > 1 else 1)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(fields))
    model.folder = folder
    return model


def assert_served_alike(model):
    layout, step = read_spec(model.folder).pages, prefill([None])
    counts = [-(-len(PROMPT) // layout.block_tokens) * group.lanes for group in layout.kv_groups]
    counts += [layout.state_pages(torch.float32).count] if layout.state else []
    step.block_groups[:] = [group for group, count in enumerate(counts) for _ in range(count)]
    step.block_indices[:] = [index for count in counts for index in range(count)]
    step.block_slots[:], step.block_pages[:] = [0] * sum(counts), range(sum(counts))
    with running(model) as call:
        assert_next_tokens(call(step=step).step, [model])


@pytest.mark.parametrize("name", CONFIGS)
def test_a_setting_is_computed_as_transformers_computes_it(tmp_path, name):
    assert_served_alike(saved(SHAPE | CONFIGS[name], tmp_path))


@pytest.mark.parametrize("parent", ["language_model.model.", "model.language_model."])
def test_gemma3_is_served_from_a_multimodal_checkpoint(tmp_path, parent):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    fields = {"model_type": "gemma3", "text_config": GEMMA3, "vision_config": vision | {"image_size": 32}}
    model = saved(fields | {"mm_tokens_per_image": 4}, tmp_path, transformers.AutoModelForImageTextToText)
    tensors = load_file(tmp_path / "model.safetensors")
    assert any("vision_tower" in name for name in tensors)
    spelt = {
        name.replace("language_model.model.", "model.language_model.").replace(
            "model.language_model.", parent
        ): it.clone()
        for name, it in tensors.items()
    }
    save_file(spelt, tmp_path / "model.safetensors")
    assert_served_alike(model)
