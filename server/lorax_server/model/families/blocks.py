"""The blocks that families are assembled from, each read from a transformers config as Llama spells it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Final

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lorax_server.model.files import unsupported
from lorax_server.model.layers import (
    Activation,
    Attention,
    DeltaNet,
    Experts,
    LayerSpec,
    Mlp,
    NormSpec,
    Projection,
    Rope,
    Split,
)
from lorax_server.model.spec import ModelSpec

Config = Any  # each family's class has fields of its own

ACTIVATIONS: Final[dict[str, Activation]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
ROPE_TYPES: Final = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
PARTIAL_ROPE_FAMILIES: Final = (
    "phi3",
    "qwen3_5_text",
    "qwen3_5_moe_text",
)  # the others' models ignore the share, or fail on it
FULL, SLIDING = "full_attention", "sliding_attention"


def decoder(config: Config, layers: Sequence[LayerSpec], norm_offset: float = 0.0, **switches: Any) -> ModelSpec:
    require(config, is_causal=True)
    stretched = any(isinstance(it.mixer, Attention) and it.mixer.rope.long_frequencies for it in layers)
    return ModelSpec(
        hidden=config.hidden_size,
        vocab=config.vocab_size,
        positions=positions(config),
        layers=tuple(layers),
        final_norm=norm(config, "model.norm", offset=norm_offset),
        short_positions=config.rope_parameters["original_max_position_embeddings"] if stretched else None,
        tied_head=config.tie_word_embeddings,
        saved_dtype=saved_dtype(config),
        **switches,
    )


def by_type(layer_types: Sequence[str], build: Callable[[str], LayerSpec]) -> list[LayerSpec]:
    kinds = {kind: build(kind) for kind in set(layer_types)}
    return [kinds[kind] for kind in layer_types]


def pre_norm(config: Config, mixer: Attention | DeltaNet, ffn: Mlp | None, offset: float = 0.0) -> LayerSpec:
    before_mixer, before_ffn = "input_layernorm", "post_attention_layernorm"
    return LayerSpec(mixer, ffn, norm(config, before_mixer, offset=offset), norm(config, before_ffn, offset=offset))


def norm(config: Config, name: str | None, width: int | None = None, offset: float = 0.0) -> NormSpec:
    return NormSpec(name, width or config.hidden_size, config.rms_norm_eps, offset)


def mlp(
    config: Config,
    width: int | None = None,
    bias: bool = False,
    activation_field: str = "hidden_act",
    prefix: str = "mlp.",
) -> Mlp:
    hidden, width = config.hidden_size, width or config.intermediate_size
    inputs = tuple(Projection(f"{prefix}{it}_proj", hidden, width, bias, Split.OUTPUTS, width) for it in ("gate", "up"))
    out = Projection(f"{prefix}down_proj", width, hidden, bias, Split.INPUTS, width)
    return Mlp(inputs, out, activation(config, activation_field))


def experts(config: Config, width: int, bias: bool = False) -> Experts:
    router = Projection("mlp.gate", config.hidden_size, config.num_experts, bias)
    expert = mlp(config, width, bias, prefix="")
    return Experts("mlp.experts", config.num_experts, config.num_experts_per_tok, expert, router)


def fused(block: Mlp, name: str) -> Mlp:
    """Its gate and up are saved as one module."""
    return replace(block, inputs=tuple(replace(it, name=name) for it in block.inputs))


def attention(config: Config, layer_type: str = FULL, bias: bool = False, out_bias: bool | None = None) -> Attention:
    if layer_type not in (FULL, SLIDING):
        raise unsupported("layer_types", layer_type, f"{FULL}, {SLIDING}")
    hidden, heads, kv_heads = config.hidden_size, config.num_attention_heads, config.num_key_value_heads
    size = getattr(config, "head_dim", None) or hidden // heads
    window = int(config.sliding_window) if layer_type == SLIDING else None
    out_bias = bias if out_bias is None else out_bias
    return Attention(
        head_size=size,
        query=Projection("self_attn.q_proj", hidden, heads * size, bias, Split.OUTPUTS, heads),
        key=Projection("self_attn.k_proj", hidden, kv_heads * size, bias, Split.KEYS, kv_heads),
        value=Projection("self_attn.v_proj", hidden, kv_heads * size, bias, Split.KEYS, kv_heads),
        out=Projection("self_attn.o_proj", heads * size, hidden, out_bias, Split.INPUTS, heads),
        rope=rope(config, layer_type if layer_type in config.rope_parameters else None, size),
        scale=size**-0.5,
        window=None if window is None or window >= positions(config) else window,
    )


def with_qk_norms(config: Config, block: Attention, offset: float = 0.0) -> Attention:
    query_norm, key_norm = (norm(config, f"self_attn.{it}_norm", block.head_size, offset) for it in "qk")
    return replace(block, query_norm=query_norm, key_norm=key_norm)


def sliding_if_windowed(config: Config) -> list[str]:
    return [FULL if config.sliding_window is None else SLIDING] * int(config.num_hidden_layers)


def rope(config: Config, layer_type: str | None, head_size: int) -> Rope:
    settings = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if (kind := settings.get("rope_type", "default")) not in ROPE_TYPES:
        raise unsupported("rope_type", kind, ", ".join(ROPE_TYPES))
    # Where RoPE is set by type of layer, transformers drops a scaling that is given for the whole model.
    stated = config.rope_parameters.get("rope_type", "default")
    if layer_type == FULL and stated not in ("default", kind):
        raise ValueError(f"rope_parameters must say which layers have {stated}: put its settings under {FULL!r}")
    share = settings.get("partial_rotary_factor", 1)
    if share != 1 and kind != "proportional" and config.model_type not in PARTIAL_ROPE_FAMILIES:
        raise unsupported("partial_rotary_factor", share, "1")
    if settings["rope_theta"] <= 0:
        raise ValueError("rope_theta must be above zero")
    if kind == "default":
        width = int(head_size * share)
        frequencies = (1 / settings["rope_theta"] ** (torch.arange(0, width, 2).float() / width)).tolist()
        return Rope(tuple(frequencies), 2 * len(frequencies))
    short, gain = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    long, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=1 << 40, layer_type=layer_type)
    rotating = short[short != 0] if kind == "proportional" else short
    return Rope(
        tuple(rotating.tolist()), 2 * len(short), float(gain), tuple(long.tolist()) if kind == "longrope" else None
    )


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
