"""Each family of models, as a function from its transformers config to a `ModelSpec`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Final

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lorax_server.model.files import unsupported
from lorax_server.model.spec import Activation, Attention, ModelSpec, Names, Projection, Rope

Config = Any  # each family's class has fields of its own

ACTIVATIONS: Final[dict[str, Activation]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
ROPE_TYPES: Final = ("default", "linear", "llama3", "yarn", "longrope")
LAYER_TYPES: Final = ("full_attention", "sliding_attention")
QK_NORMS: Final[dict[str, Any]] = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}


def llama(config: Config) -> ModelSpec:
    return llama_like(config, qkv_bias=config.attention_bias, out_bias=config.attention_bias, mlp_bias=config.mlp_bias)


def mistral(config: Config) -> ModelSpec:
    # Ministral's checkpoints say which layers slide, and transformers then follows them.
    return llama_like(config, layer_types=getattr(config, "layer_types", None) or sliding_if_windowed(config))


def qwen2(config: Config) -> ModelSpec:
    return llama_like(config, qkv_bias=True, layer_types=config.layer_types)


def qwen3(config: Config) -> ModelSpec:
    spec = llama_like(config, config.attention_bias, config.attention_bias, layer_types=config.layer_types)
    return replace(spec, names=replace(spec.names, **QK_NORMS))


def phi3(config: Config) -> ModelSpec:
    spec = llama_like(config, layer_types=sliding_if_windowed(config))
    return replace(
        spec,
        qkv=tuple(replace(part, name="self_attn.qkv_proj") for part in spec.qkv),
        gate_up=tuple(replace(part, name="mlp.gate_up_proj") for part in spec.gate_up),
    )


def gemma2(config: Config) -> ModelSpec:
    require(config, use_bidirectional_attention=False)
    bias = config.attention_bias
    return replace(
        llama_like(config, bias, bias, layer_types=config.layer_types, activation_field="hidden_activation"),
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        score_scale=config.query_pre_attn_scalar**-0.5,
        score_cap=config.attn_logit_softcapping,
        logit_cap=config.final_logit_softcapping,
        outgrows_float16=True,
        names=Names(
            attention_output_norm="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            mlp_output_norm="post_feedforward_layernorm",
        ),
    )


def gemma3_text(config: Config) -> ModelSpec:
    spec = gemma2(config)
    return replace(spec, score_cap=None, names=replace(spec.names, **QK_NORMS))


def gemma3(config: Config) -> ModelSpec:
    spec = gemma3_text(config.text_config)
    names = replace(spec.names, unused=(*spec.names.unused, "vision_tower.", "multi_modal_projector."))
    return replace(spec, logit_cap=None, names=names, saved_dtype=saved_dtype(config))


def gpt2(config: Config) -> ModelSpec:
    require(config, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    hidden, mlp = config.n_embd, config.n_inner or 4 * config.n_embd
    return ModelSpec(
        hidden=hidden,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_size=hidden // config.n_head,
        vocab=config.vocab_size,
        positions=config.n_positions,
        attention=(Attention(Rope()),) * config.n_layer,
        qkv=(Projection("attn.c_attn", hidden, hidden, True),) * 3,
        out=(Projection("attn.c_proj", hidden, hidden, True),),
        gate_up=(Projection("mlp.c_fc", hidden, mlp, True),),
        down=(Projection("mlp.c_proj", mlp, hidden, True),),
        norm_eps=config.layer_norm_epsilon,
        layer_norms=True,
        activation=activation(config, "activation_function"),
        score_scale=None if config.scale_attn_weights else 1.0,
        tied_head=config.tie_word_embeddings,
        names=Names(
            embedding="transformer.wte",
            position_embedding="transformer.wpe",
            final_norm="transformer.ln_f",
            layers="transformer.h",
            attention_norm="ln_1",
            mlp_norm="ln_2",
            unused=(".attn.bias", ".attn.masked_bias"),
        ),
        saved_transposed=True,
        saved_dtype=saved_dtype(config),
    )


# By `model_type`.
FAMILIES: Final[dict[str, Callable[[Config], ModelSpec]]] = {
    family.__name__: family for family in (llama, mistral, qwen2, qwen3, phi3, gemma2, gemma3_text, gemma3, gpt2)
}


def llama_like(
    config: Config,
    qkv_bias: bool = False,
    out_bias: bool = False,
    mlp_bias: bool = False,
    layer_types: list[str] | None = None,
    activation_field: str = "hidden_act",
) -> ModelSpec:
    require(config, is_causal=True)
    hidden, mlp = config.hidden_size, config.intermediate_size
    head_size = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    queries, keys = config.num_attention_heads * head_size, config.num_key_value_heads * head_size
    layer_types = layer_types or ["full_attention"] * config.num_hidden_layers
    kinds = {kind: attention(config, kind, head_size) for kind in set(layer_types)}
    stretched = any(kind.rope.long_frequencies for kind in kinds.values())
    return ModelSpec(
        hidden=hidden,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        vocab=config.vocab_size,
        positions=positions(config),
        attention=tuple(kinds[kind] for kind in layer_types),
        qkv=(
            Projection("self_attn.q_proj", hidden, queries, qkv_bias),
            Projection("self_attn.k_proj", hidden, keys, qkv_bias),
            Projection("self_attn.v_proj", hidden, keys, qkv_bias),
        ),
        out=(Projection("self_attn.o_proj", queries, hidden, out_bias),),
        gate_up=(Projection("mlp.gate_proj", hidden, mlp, mlp_bias), Projection("mlp.up_proj", hidden, mlp, mlp_bias)),
        down=(Projection("mlp.down_proj", mlp, hidden, mlp_bias),),
        norm_eps=config.rms_norm_eps,
        activation=activation(config, activation_field),
        short_positions=config.rope_parameters["original_max_position_embeddings"] if stretched else None,
        tied_head=config.tie_word_embeddings,
        saved_dtype=saved_dtype(config),
    )


def sliding_if_windowed(config: Config) -> list[str]:
    return [LAYER_TYPES[config.sliding_window is not None]] * int(config.num_hidden_layers)


def attention(config: Config, layer_type: str, head_size: int) -> Attention:
    if layer_type not in LAYER_TYPES:
        raise unsupported("layer_types", layer_type, ", ".join(LAYER_TYPES))
    window = int(config.sliding_window) if layer_type == "sliding_attention" else None
    return Attention(rope(config, layer_type if layer_type in config.rope_parameters else None, head_size), window)


def rope(config: Config, layer_type: str | None, head_size: int) -> Rope:
    settings = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if (kind := settings.get("rope_type", "default")) not in ROPE_TYPES:
        raise unsupported("rope_type", kind, ", ".join(ROPE_TYPES))
    if (share := settings.get("partial_rotary_factor", 1)) != 1 and config.model_type != "phi3":
        raise unsupported("partial_rotary_factor", share, "1")
    if settings["rope_theta"] <= 0:
        raise ValueError("rope_theta must be above zero")
    if kind == "default":
        turned = int(head_size * share)
        return Rope(tuple((1 / settings["rope_theta"] ** (torch.arange(0, turned, 2).float() / turned)).tolist()))
    short, gain = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    long, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=1 << 40, layer_type=layer_type)
    return Rope(tuple(short.tolist()), float(gain), tuple(long.tolist()) if kind == "longrope" else None)


def positions(config: Config) -> int:
    """Qwen's users switch YaRN on by adding its settings, and leave `max_position_embeddings` as it was."""
    settings, stated = config.rope_parameters, int(config.max_position_embeddings)
    if settings.get("rope_type") != "yarn":
        return stated
    return max(stated, int(settings["original_max_position_embeddings"] * (settings.get("factor") or 1)))


def activation(config: Config, field: str) -> Activation:
    if (name := getattr(config, field)) not in ACTIVATIONS:
        raise unsupported(field, name, ", ".join(ACTIVATIONS))
    return ACTIVATIONS[name]


def saved_dtype(config: Config) -> str | None:
    return str(config.dtype).removeprefix("torch.") if config.dtype else None


def require(config: Config, **switches: bool) -> None:
    for field, wanted in switches.items():
        if bool(getattr(config, field, wanted)) != wanted:
            raise unsupported(field, not wanted, str(wanted).lower())
