"""Models with the kinds of layer that the families have, at any size."""

from dataclasses import replace

from lorax_server.model.layers import Attention, DeltaNet, Experts, LayerSpec, Mlp, NormSpec, Projection, Rope, Split
from lorax_server.model.spec import ModelSpec, Names, PerLayerEmbedding


def rope(rotary_dim, theta=1e4):
    return Rope(tuple(theta ** (-2 * pair / rotary_dim) for pair in range(rotary_dim // 2)), rotary_dim // 2 * 2)


def norm(name, width, offset=0.0):
    return NormSpec(name, width, 1e-5, offset)


def llama_spec(hidden=128, mlp=256, heads=4, kv_heads=2, head_size=32, layers=2, vocab=384, bias=False):
    def by_head(name, count):
        return Projection(name, hidden, count * head_size, bias, Split.OUTPUTS, count)

    query, key, value = by_head("q", heads), by_head("k", kv_heads), by_head("v", kv_heads)
    out = Projection("o", heads * head_size, hidden, bias)
    mixer = Attention(head_size, query, key, value, out, rope(head_size), head_size**-0.5)
    inputs = Projection("gate", hidden, mlp, bias), Projection("up", hidden, mlp, bias)
    ffn = Mlp(inputs, Projection("down", mlp, hidden, bias), "silu")
    layer = LayerSpec(mixer, ffn, norm("norm0", hidden), norm("norm2", hidden))
    return ModelSpec(hidden, vocab, 32768, (layer,) * layers, norm("model.norm", hidden))


def with_mixers(spec, *changes):
    """Each layer's attention gets the next of `changes`. A model with fewer layers takes the last ones."""
    changes = changes[-len(spec.layers) :] * len(spec.layers)
    layers = (replace(it, mixer=replace(it.mixer, **change)) for it, change in zip(spec.layers, changes, strict=False))
    return replace(spec, layers=tuple(layers))


def with_layers(spec, **change):
    return replace(spec, layers=tuple(replace(layer, **change) for layer in spec.layers))


def qk_norms(size, offset=0.0):
    return {"query_norm": norm("q_norm", size, offset), "key_norm": norm("k_norm", size, offset)}


def sandwiched(spec, offset):
    roles = ("mixer_norm", "mixer_output_norm", "ffn_norm", "ffn_output_norm")
    norms = {role: norm(f"norm{index}", spec.hidden, offset) for index, role in enumerate(roles)}
    return with_layers(spec, ffn=replace(spec.layers[0].ffn, activation="gelu_tanh"), **norms)


def gemma_spec(window=40, **sizes):
    """Every switch that Gemma 2 or 3 has, and a head of which only some features rotate."""
    spec = sandwiched(llama_spec(**sizes), 1.0)
    size = spec.attentions[0].head_size
    shared = qk_norms(size, 1.0) | {"scale": 0.2, "cap": 5.0}
    spec = with_mixers(spec, shared, shared | {"rope": rope(size // 4 * 2), "window": window})
    return replace(spec, embedding_scale=3.0, logit_cap=2.0)


def gemma4_spec(**sizes):
    """Keys that serve as values, proportional RoPE, per-layer inputs, and a layer that reads another's KV."""
    spec = sandwiched(llama_spec(**sizes), 0.0)
    size, hidden = spec.attentions[0].head_size, spec.hidden
    proportional = replace(rope(size), frequencies=rope(size).frequencies[: size // 8])
    own = qk_norms(size) | {"value": None, "norms_values": True, "rope": proportional}
    spec = with_mixers(spec, own, own | {"key": None, "key_norm": None, "kv_layer": 0})
    injection = Mlp((Projection("inject", hidden, 24),), Projection("injected", 24, hidden), "gelu_tanh")
    spec = with_layers(spec, injection=injection, injection_output_norm=norm("norm4", hidden), output_scale="scalar")
    projection = Projection("model.by_layer", hidden, 24 * len(spec.layers))
    return replace(spec, per_layer_embedding=PerLayerEmbedding("model.table", projection, norm("model.layer_norm", 24)))


def olmo_spec(**sizes):
    """Norms only after each sublayer, and over all heads at once. It has Ministral's and Granite's scales too."""
    spec = with_layers(sandwiched(llama_spec(**sizes), 0.0), mixer_norm=None, ffn_norm=None)
    mixer = spec.attentions[0]
    norms = {"query_norm": norm("q_norm", mixer.query.outputs), "key_norm": norm("k_norm", mixer.key.outputs)}
    growing = replace(mixer.rope, query_growth=0.3, growth_positions=50)
    spec = with_mixers(spec, norms | {"norms_span_heads": True, "rope": growing})
    return replace(spec, residual_scale=0.6, logit_scale=0.25)


def muse_spec(**sizes):
    """A gate of its own, norms with no weight, and no RoPE."""
    spec = llama_spec(**sizes)
    mixer = spec.attentions[0]
    norms = dict.fromkeys(("query_norm", "key_norm"), norm(None, mixer.head_size))
    return with_mixers(spec, norms | {"gate": replace(mixer.query, name="attention_gate"), "rope": Rope()})


def qwen_spec(key_heads=1, value_heads=2, key_size=32, value_size=32, **sizes):
    """Delta nets, and then a layer of attention with a gate beside each query."""
    spec = llama_spec(**sizes)
    hidden, last = spec.hidden, spec.layers[-1]

    def by_head(name, count, size):
        return Projection(name, hidden, count * size, False, Split.OUTPUTS, count)

    key, value = by_head("qkv", key_heads, key_size), by_head("qkv", value_heads, value_size)
    gates = by_head("z", value_heads, value_size), by_head("b", value_heads, 1), by_head("a", value_heads, 1)
    out = Projection("out", value.outputs, hidden)
    net = DeltaNet(key, key, value, *gates, out, norm("norm", value_size), 4, "conv", "A_log", "dt_bias")
    query, size = replace(last.mixer.query, outputs=2 * last.mixer.query.outputs), last.mixer.head_size
    gated = replace(last.mixer, query=query, gated_query=True, rope=rope(size // 4), **qk_norms(size, 1.0))
    return replace(spec, layers=(*[replace(last, mixer=net)] * (len(spec.layers) - 1), replace(last, mixer=gated)))


def mixture_spec(count=6, top_k=2, activation="silu", renormalise=True, shared=False, **sizes):
    """Its experts are as wide as `mlp`. With `shared` the MLP stays, as a shared expert, and weights have scales."""
    spec = llama_spec(**sizes)
    ffn, router = spec.layers[0].ffn, Projection("router", spec.hidden, count)
    experts = Experts("experts", count, top_k, replace(ffn, activation=activation), router, renormalise)
    if shared:
        experts = replace(experts, mlp_gate=Projection("shared_gate", spec.hidden, 1), scales="scales")
    return with_layers(spec, ffn=ffn if shared else None, experts=experts)


def gpt_oss_spec(**sizes):
    """Sinks and a window, biases everywhere, and the clamped activation."""
    spec = mixture_spec(activation="clamped_swiglu", bias=True, **sizes)
    return with_mixers(spec, {"sinks": "sinks"}, {"sinks": "sinks", "window": 40})


def phi3_spec(**sizes):
    """With LongRoPE's second set of angles."""
    spec = llama_spec(**sizes)
    size = spec.attentions[0].head_size
    long = replace(rope(size), gain=1.2, long_frequencies=rope(size, 1e6).frequencies)
    return replace(with_mixers(spec, {"rope": long}), short_positions=180)


def gpt2_spec(**sizes):
    spec = llama_spec(bias=True, **sizes)
    layer = spec.layers[0]
    fused = {role: replace(getattr(layer.mixer, role), name="qkv") for role in ("query", "key", "value")}
    spec = with_layers(
        with_mixers(spec, fused | {"rope": Rope()}),
        ffn=replace(layer.ffn, inputs=layer.ffn.inputs[:1], activation="gelu_tanh"),
        mixer_norm=replace(layer.mixer_norm, centred=True),
        ffn_norm=replace(layer.ffn_norm, centred=True),
    )
    final_norm = replace(spec.final_norm, centred=True)
    return replace(spec, positions=1024, final_norm=final_norm, names=Names(position_embedding="places"))
