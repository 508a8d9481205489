"""The families that have a norm before and after each sublayer: Gemma 2, 3 and 4, and Muse Glimmer."""

from dataclasses import replace

from lorax_server.model.families.blocks import (
    FULL,
    Config,
    activation,
    attention,
    by_type,
    decoder,
    mlp,
    norm,
    require,
    with_qk_norms,
)
from lorax_server.model.layers import Attention, ExpertNorms, Experts, LayerSpec, Mlp, Projection, Rope
from lorax_server.model.spec import ModelSpec, Names, PerLayerEmbedding


def sandwich(config: Config, mixer: Attention, offset: float, mlp_width: int | None = None) -> LayerSpec:
    return LayerSpec(
        mixer,
        mlp(config, mlp_width, activation_field="hidden_activation"),
        mixer_norm=norm(config, "input_layernorm", offset=offset),
        mixer_output_norm=norm(config, "post_attention_layernorm", offset=offset),
        ffn_norm=norm(config, "pre_feedforward_layernorm", offset=offset),
        ffn_output_norm=norm(config, "post_feedforward_layernorm", offset=offset),
    )


def gemma_like(config: Config, layers: list[LayerSpec], norm_offset: float) -> ModelSpec:
    scale, cap = config.hidden_size**0.5, config.final_logit_softcapping
    return decoder(config, layers, norm_offset, embedding_scale=scale, logit_cap=cap, outgrows_float16=True)


def gemma_attention(config: Config, kind: str) -> Attention:
    require(config, use_bidirectional_attention=False)
    return replace(attention(config, kind, config.attention_bias), scale=config.query_pre_attn_scalar**-0.5)


def gemma2(config: Config) -> ModelSpec:
    def layer(kind: str) -> LayerSpec:
        return sandwich(config, replace(gemma_attention(config, kind), cap=config.attn_logit_softcapping), 1.0)

    return gemma_like(config, by_type(config.layer_types, layer), 1.0)


def gemma3_text(config: Config) -> ModelSpec:
    def layer(kind: str) -> LayerSpec:
        return sandwich(config, with_qk_norms(config, gemma_attention(config, kind), 1.0), 1.0)

    return gemma_like(config, by_type(config.layer_types, layer), 1.0)


def gemma4_unified_text(config: Config) -> ModelSpec:
    """Gemma 4 without per-layer inputs."""
    first_sharing = config.num_hidden_layers - config.num_kv_shared_layers
    last_of_kind = {kind: index for index, kind in enumerate(config.layer_types[: max(first_sharing, 0)])}
    layers, unused = [], list(Names().unused)
    for index, kind in enumerate(config.layer_types):
        mixer = with_qk_norms(config, attention(config.per_layer_config[index], kind, config.attention_bias))
        mixer, width = replace(mixer, scale=1.0, norms_values=True), config.intermediate_size
        if config.attention_k_eq_v and kind == FULL:
            mixer = replace(mixer, value=None)
        if index >= first_sharing:
            mixer = replace(mixer, key=None, value=None, key_norm=None, kv_layer=last_of_kind[kind])
            width *= 1 + config.use_double_wide_mlp
            unused += [f"layers.{index}.self_attn.{name}" for name in ("k_proj.", "v_proj.", "k_norm.")]
        layers.append(replace(sandwich(config, mixer, 0.0, width), output_scale="layer_scalar"))
    return replace(gemma_like(config, layers, 0.0), names=Names(unused=tuple(unused)))


def gemma4_text(config: Config) -> ModelSpec:
    spec, hidden, width = gemma4_unified_text(config), config.hidden_size, config.hidden_size_per_layer_input
    if config.enable_moe_block:
        routed = gemma4_experts(config)
        spec = replace(spec, layers=tuple(replace(it, experts=routed) for it in spec.layers))
    if not width:
        return spec
    if config.vocab_size_per_layer_input != config.vocab_size:
        raise ValueError("vocab_size_per_layer_input must equal vocab_size")
    gate, out = Projection("per_layer_input_gate", hidden, width), Projection("per_layer_projection", width, hidden)
    injection = Mlp((gate,), out, activation(config, "hidden_activation"))
    output_norm = norm(config, "post_per_layer_input_norm")
    return replace(
        spec,
        layers=tuple(replace(it, injection=injection, injection_output_norm=output_norm) for it in spec.layers),
        per_layer_embedding=PerLayerEmbedding(
            table="model.embed_tokens_per_layer",
            projection=Projection("model.per_layer_model_projection", hidden, len(spec.layers) * width),
            norm=norm(config, "model.per_layer_projection_norm", width),
        ),
    )


def gemma4_experts(config: Config) -> Experts:
    names = "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2", "post_feedforward_layernorm_1"
    return Experts(
        name="experts",
        count=config.num_experts,
        top_k=config.top_k_experts,
        expert=mlp(config, config.moe_intermediate_size, activation_field="hidden_activation", prefix=""),
        router=Projection("router.proj", config.hidden_size, config.num_experts),
        scales="router.per_expert_scale",
        norms=ExpertNorms("router.scale", *(norm(config, name) for name in names)),
    )


def muse_glimmer_text(config: Config) -> ModelSpec:
    def layer(kind: str, has_rope: bool) -> LayerSpec:
        mixer = attention(config, kind, config.attention_bias)
        mixer = replace(
            mixer,
            rope=mixer.rope if has_rope else Rope(),
            scale=mixer.scale * config.qk_scale_factor,
            query_norm=norm(config, None, mixer.head_size),
            key_norm=norm(config, None, mixer.head_size),
            gate=replace(mixer.query, name="self_attn.gate_proj", bias=False),
        )
        block = sandwich(config, mixer, 1.0)
        after_mixer, after_ffn = (
            it and replace(it, eps=config.post_norm_eps) for it in (block.mixer_output_norm, block.ffn_output_norm)
        )
        return replace(block, mixer_output_norm=after_mixer, ffn_output_norm=after_ffn)

    return decoder(
        config,
        list(map(layer, config.layer_types, config.layer_rope_theta)),
        embedding_norm_eps=config.rms_norm_eps,
        logit_scale=config.output_multiplier,
        logit_cap=config.final_logit_softcapping,
    )
