"""Llama, and the families that differ from it in a few switches."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from lorax_server.model.families.blocks import (
    FULL,
    Config,
    attention,
    by_type,
    decoder,
    fused,
    mlp,
    norm,
    pre_norm,
    sliding_if_windowed,
    with_qk_norms,
)
from lorax_server.model.files import unsupported
from lorax_server.model.layers import Attention, LayerSpec, Mlp, Rope
from lorax_server.model.spec import ModelSpec


def llama(config: Config) -> ModelSpec:
    layer = pre_norm(config, attention(config, bias=config.attention_bias), mlp(config, bias=config.mlp_bias))
    return decoder(config, [layer] * config.num_hidden_layers)


def llama_like(config: Config, layer_types: Sequence[str], mixer: Callable[[str], Attention]) -> ModelSpec:
    return decoder(config, by_type(layer_types, lambda kind: pre_norm(config, mixer(kind), mlp(config))))


def mistral(config: Config) -> ModelSpec:
    # Ministral's checkpoints call themselves Mistral and say which layers slide, and transformers then follows them.
    layer_types = getattr(config, "layer_types", None) or sliding_if_windowed(config)
    return llama_like(config, layer_types, lambda kind: attention(config, kind))


def ministral(config: Config) -> ModelSpec:
    return mistral(config)


def ministral3(config: Config) -> ModelSpec:
    growth, positions = (
        config.rope_parameters[it] for it in ("llama_4_scaling_beta", "original_max_position_embeddings")
    )

    def mixer(kind: str) -> Attention:
        block = attention(config, kind)
        return replace(block, rope=replace(block.rope, query_growth=growth, growth_positions=positions))

    return llama_like(config, sliding_if_windowed(config), mixer)


def qwen2(config: Config) -> ModelSpec:
    return llama_like(config, config.layer_types, lambda kind: attention(config, kind, bias=True, out_bias=False))


def qwen3(config: Config) -> ModelSpec:
    def mixer(kind: str) -> Attention:
        return with_qk_norms(config, attention(config, kind, config.attention_bias))

    return llama_like(config, config.layer_types, mixer)


def phi3(config: Config) -> ModelSpec:
    def layer(kind: str) -> LayerSpec:
        mixer = attention(config, kind)
        query, key, value = (replace(it, name="self_attn.qkv_proj") for it in mixer.inputs)
        mixer = replace(mixer, query=query, key=key, value=value)
        return pre_norm(config, mixer, fused(mlp(config), "mlp.gate_up_proj"))

    return decoder(config, by_type(sliding_if_windowed(config), layer))


def granite(config: Config) -> ModelSpec:
    return granite_like(config, attention(config, bias=config.attention_bias), mlp(config, bias=config.mlp_bias))


def granitemoehybrid(config: Config) -> ModelSpec:
    """Granite 4, in its sizes that have neither Mamba layers nor experts."""
    if config.num_local_experts:
        raise unsupported("num_local_experts", config.num_local_experts, "0")
    if others := set(config.layer_types) - {FULL, "attention"}:
        raise unsupported("layer_types", f"{min(others)} (Mamba)", "attention")
    mixer = attention(config, bias=config.attention_bias)
    ffn = fused(mlp(config, config.shared_intermediate_size), "shared_mlp.input_linear")
    return granite_like(
        config,
        mixer if config.position_embedding_type == "rope" else replace(mixer, rope=Rope()),
        replace(ffn, out=replace(ffn.out, name="shared_mlp.output_linear")),
    )


def granite_like(config: Config, mixer: Attention, ffn: Mlp) -> ModelSpec:
    return decoder(
        config,
        [pre_norm(config, replace(mixer, scale=config.attention_multiplier), ffn)] * config.num_hidden_layers,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def smollm3(config: Config) -> ModelSpec:
    def layer(kind: str, has_rope: bool) -> LayerSpec:
        mixer = attention(config, kind, config.attention_bias)
        return pre_norm(config, mixer if has_rope else replace(mixer, rope=Rope()), mlp(config, bias=config.mlp_bias))

    return decoder(config, list(map(layer, config.layer_types, config.no_rope_layers)))


def olmo3(config: Config) -> ModelSpec:
    def layer(kind: str) -> LayerSpec:
        mixer = attention(config, kind, config.attention_bias)
        query, key, _ = mixer.inputs
        query_norm, key_norm = (
            norm(config, "self_attn.q_norm", query.outputs),
            norm(config, "self_attn.k_norm", key.outputs),
        )
        return LayerSpec(
            replace(mixer, query_norm=query_norm, key_norm=key_norm, norms_span_heads=True),
            mlp(config),
            mixer_norm=None,
            ffn_norm=None,
            mixer_output_norm=norm(config, "post_attention_layernorm"),
            ffn_output_norm=norm(config, "post_feedforward_layernorm"),
        )

    return decoder(config, by_type(config.layer_types, layer))
