"""Qwen3.5, and its successors of the same `model_type`: gated delta nets among gated attention."""

from dataclasses import replace

from lorax_server.model.families.blocks import (
    Config,
    activation,
    attention,
    by_type,
    decoder,
    experts,
    mlp,
    norm,
    pre_norm,
    with_qk_norms,
)
from lorax_server.model.files import unsupported
from lorax_server.model.layers import Attention, DeltaNet, Experts, LayerSpec, Mlp, Projection, Split
from lorax_server.model.spec import ModelSpec, Names


def qwen3_5_text(config: Config) -> ModelSpec:
    return hybrid(config, mlp(config), None)


def qwen3_5_moe_text(config: Config) -> ModelSpec:
    shared = mlp(config, config.shared_expert_intermediate_size, prefix="mlp.shared_expert.")
    gate = Projection("mlp.shared_expert_gate", config.hidden_size, 1)
    return hybrid(config, shared, replace(experts(config, config.moe_intermediate_size), mlp_gate=gate))


def hybrid(config: Config, ffn: Mlp, routed: Experts | None) -> ModelSpec:
    def layer(kind: str) -> LayerSpec:
        mixer = delta_net(config) if kind == "linear_attention" else gated_attention(config, kind)
        return replace(pre_norm(config, mixer, ffn, offset=1.0), experts=routed)

    names = Names(unused=(*Names().unused, "mtp."))  # a layer that drafts tokens for speculation
    return decoder(config, by_type(config.layer_types, layer), norm_offset=1.0, names=names)


def gated_attention(config: Config, kind: str) -> Attention:
    block = with_qk_norms(config, attention(config, kind, config.attention_bias), offset=1.0)
    return replace(block, query=replace(block.query, outputs=2 * block.query.outputs), gated_query=True)


def delta_net(config: Config) -> DeltaNet:
    if activation(config, "hidden_act") != "silu":
        raise unsupported("hidden_act", config.hidden_act, "silu")
    hidden, key_heads, heads = config.hidden_size, config.linear_num_key_heads, config.linear_num_value_heads
    keys, values = key_heads * config.linear_key_head_dim, heads * config.linear_value_head_dim

    def by_value_head(name: str, outputs: int) -> Projection:
        return Projection(f"linear_attn.in_proj_{name}", hidden, outputs, False, Split.OUTPUTS, heads)

    key = Projection("linear_attn.in_proj_qkv", hidden, keys, False, Split.KEYS, key_heads)
    return DeltaNet(
        query=replace(key, alias="linear_attn.in_proj_q"),
        key=replace(key, alias="linear_attn.in_proj_k"),
        value=replace(by_value_head("qkv", values), alias="linear_attn.in_proj_v"),
        gate=by_value_head("z", values),
        beta=by_value_head("b", heads),
        decay=by_value_head("a", heads),
        out=Projection("linear_attn.out_proj", values, hidden, False, Split.INPUTS, heads),
        norm=norm(config, "linear_attn.norm", config.linear_value_head_dim),
        taps=config.linear_conv_kernel_dim,
        convolution="linear_attn.conv1d",
        log_rate="linear_attn.A_log",
        decay_bias="linear_attn.dt_bias",
    )
