"""The families that are Llama but for their experts: Mixtral, Qwen3-MoE and gpt-oss."""

from dataclasses import replace

from lorax_server.kernels.interface import SWIGLU_ALPHA, SWIGLU_LIMIT
from lorax_server.model.families.blocks import (
    Config,
    attention,
    by_type,
    decoder,
    experts,
    mlp,
    pre_norm,
    sliding_if_windowed,
    with_qk_norms,
)
from lorax_server.model.files import unsupported
from lorax_server.model.layers import LayerSpec
from lorax_server.model.spec import ModelSpec, Names

MIXTRAL_NAMES = Names(
    respellings=(
        (".block_sparse_moe.", ".mlp."),
        (".w1.", ".gate_proj."),
        (".w3.", ".up_proj."),
        (".w2.", ".down_proj."),
    )
)


def mixtral(config: Config) -> ModelSpec:
    def layer(kind: str) -> LayerSpec:
        block = pre_norm(config, attention(config, kind), None)
        return replace(block, experts=experts(config, config.intermediate_size))

    return decoder(config, by_type(sliding_if_windowed(config), layer), names=MIXTRAL_NAMES)


def qwen3_moe(config: Config) -> ModelSpec:
    def layer(index: int, kind: str) -> LayerSpec:
        mixer = with_qk_norms(config, attention(config, kind, config.attention_bias))
        if index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step:
            return pre_norm(config, mixer, mlp(config))
        routed = replace(experts(config, config.moe_intermediate_size), renormalise=config.norm_topk_prob)
        return replace(pre_norm(config, mixer, None), experts=routed)

    return decoder(config, [layer(*it) for it in enumerate(sliding_if_windowed(config))])


def gpt_oss(config: Config) -> ModelSpec:
    for field, wanted in (("swiglu_alpha", SWIGLU_ALPHA), ("swiglu_limit", SWIGLU_LIMIT)):
        if (found := getattr(config, field, wanted)) != wanted:
            raise unsupported(field, found, str(wanted))
    routed = experts(config, config.intermediate_size, bias=True)
    expert, router = replace(routed.expert, activation="clamped_swiglu"), replace(routed.router, name="mlp.router")
    routed = replace(routed, expert=expert, router=router, inputs_first=True)

    def layer(kind: str) -> LayerSpec:
        mixer = replace(attention(config, kind, config.attention_bias), sinks="self_attn.sinks")
        return replace(pre_norm(config, mixer, None), experts=routed)

    names = Names(respellings=((".attn.", ".self_attn."),))  # as Tinker's adapters have it
    return decoder(config, by_type(config.layer_types, layer), names=names, outgrows_float16=True)
