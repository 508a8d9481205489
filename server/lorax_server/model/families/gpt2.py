"""GPT-2."""

from dataclasses import replace

from lorax_server.model.families.blocks import Config, activation, require, saved_dtype
from lorax_server.model.layers import Attention, LayerSpec, Mlp, NormSpec, Projection, Rope, Split
from lorax_server.model.spec import ModelSpec, Names


def gpt2(config: Config) -> ModelSpec:
    require(config, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    hidden, heads, inner = config.n_embd, config.n_head, config.n_inner or 4 * config.n_embd
    qkv = Projection("attn.c_attn", hidden, hidden, True, Split.OUTPUTS, heads)
    mixer = Attention(
        head_size=hidden // heads,
        query=qkv,
        key=qkv,
        value=qkv,
        out=Projection("attn.c_proj", hidden, hidden, True, Split.INPUTS, heads),
        rope=Rope(),
        scale=(hidden // heads) ** -0.5 if config.scale_attn_weights else 1.0,
    )
    ffn = Mlp(
        (Projection("mlp.c_fc", hidden, inner, True, Split.OUTPUTS, inner),),
        Projection("mlp.c_proj", inner, hidden, True, Split.INPUTS, inner),
        activation(config, "activation_function"),
    )
    norm = NormSpec("transformer.ln_f", hidden, config.layer_norm_epsilon, centred=True)
    return ModelSpec(
        hidden=hidden,
        vocab=config.vocab_size,
        positions=config.n_positions,
        layers=(LayerSpec(mixer, ffn, replace(norm, name="ln_1"), replace(norm, name="ln_2")),) * config.n_layer,
        final_norm=norm,
        tied_head=config.tie_word_embeddings,
        names=Names(
            embedding="transformer.wte",
            position_embedding="transformer.wpe",
            layers="transformer.h",
            unused=(".attn.bias", ".attn.masked_bias"),
        ),
        saved_transposed=True,
        saved_dtype=saved_dtype(config),
    )
