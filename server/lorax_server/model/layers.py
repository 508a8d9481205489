"""What one layer of a decoder is, as plain data: its mixer, its feed-forward and its norms.

Names are under the layer, as checkpoints and PEFT spell them. `sharded` gives what one of `count` shards runs.
"""

from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal

MAX_HEAD_SIZE = 512
MAX_DELTA_HEAD_SIZE = 128

Activation = Literal["silu", "gelu_tanh", "clamped_swiglu"]


class Split(Enum):
    """How tensor parallelism cuts a projection."""

    NONE = "every shard has all of it"
    OUTPUTS = "each shard has some outputs"
    KEYS = "likewise, but where there are fewer pieces than shards, several shards have each"
    INPUTS = "each shard has some inputs, and its result is a partial sum"


@dataclass(frozen=True)
class Projection:
    """A linear module, or one slice of its outputs where several projections share a name."""

    name: str
    inputs: int
    outputs: int
    bias: bool = False
    split: Split = Split.NONE
    pieces: int = 1  # that a cut must keep whole: heads, or an MLP's features
    alias: str | None = None  # under which some trainers give this slice a LoRA of its own

    def divides(self, count: int) -> bool:
        shared = self.split is Split.KEYS and count % self.pieces == 0
        return self.split is Split.NONE or shared or self.pieces % count == 0

    def sharded(self, count: int) -> "Projection":
        share = min(count, self.pieces)
        if self.split is Split.INPUTS:
            return replace(self, inputs=self.inputs // share, pieces=self.pieces // share)
        return replace(self, outputs=self.outputs // share, pieces=self.pieces // share)


@dataclass(frozen=True)
class NormSpec:
    """RMSNorm with a gain of `offset + weight`, or if `centred`, LayerNorm."""

    name: str | None  # `None`: it has no weight
    width: int
    eps: float
    offset: float = 0.0
    centred: bool = False


@dataclass(frozen=True)
class Rope:
    """Feature i of a head is paired with feature `i + rotary_dim / 2`. Pairs without a frequency do not rotate."""

    frequencies: tuple[float, ...] = ()
    rotary_dim: int = 0
    gain: float = 1.0  # of queries and keys alike
    long_frequencies: tuple[float, ...] | None = None  # for every token of a sequence past `ModelSpec.short_positions`
    # Queries are multiplied by `1 + query_growth * log(1 + position // growth_positions)`.
    query_growth: float = 0.0
    growth_positions: int = 1


@dataclass(frozen=True)
class Attention:
    head_size: int
    query: Projection  # with `gated_query`, each head's query is followed by its gate
    key: Projection | None  # `None`: it reads the KV of the layer `kv_layer`
    value: Projection | None  # `None`: the keys serve as values, before their norm and RoPE
    out: Projection
    rope: Rope
    scale: float  # of the scores
    window: int | None = None  # the positions that a token sees, its own among them
    cap: float | None = None  # scores become `cap * tanh(scores / cap)`
    # Over each head, or with `norms_span_heads`, over all the heads at once.
    query_norm: NormSpec | None = None
    key_norm: NormSpec | None = None
    norms_span_heads: bool = False
    norms_values: bool = False  # over each head, with no weight
    # The result is multiplied by the sigmoid of a gate, which is a projection of its own or lies beside each query.
    gate: Projection | None = None
    gated_query: bool = False
    kv_layer: int | None = None
    sinks: str | None = None  # for each head, a saved score that joins the softmax and has no value

    def __post_init__(self) -> None:
        if (self.key and self.heads % max(self.key.pieces, 1)) or self.head_size % 2 or self.head_size > MAX_HEAD_SIZE:
            raise ValueError(
                f"the key-value heads must divide the heads, and the head size must be even and {MAX_HEAD_SIZE} at most"
            )

    @property
    def heads(self) -> int:
        return self.query.pieces

    @property
    def inputs(self) -> tuple[Projection, ...]:
        return tuple(it for it in (self.query, self.key, self.value, self.gate) if it)

    @property
    def norms(self) -> tuple[NormSpec | None, ...]:
        return self.query_norm, self.key_norm

    def sharded(self, count: int) -> "Attention":
        query, key = self.query.sharded(count), self.key and self.key.sharded(count)
        query_norm, key_norm = self.norms
        if self.norms_span_heads and query_norm and key_norm and key:
            query_norm, key_norm = replace(query_norm, width=query.outputs), replace(key_norm, width=key.outputs)
        return replace(
            self,
            query=query,
            key=key,
            value=self.value and self.value.sharded(count),
            gate=self.gate and self.gate.sharded(count),
            out=self.out.sharded(count),
            query_norm=query_norm,
            key_norm=key_norm,
        )


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet: a short causal convolution, and then a matrix of state for each value head."""

    query: Projection
    key: Projection
    value: Projection
    gate: Projection  # of the output norm
    beta: Projection
    decay: Projection
    out: Projection
    norm: NormSpec
    taps: int
    convolution: str
    log_rate: str  # `A_log`
    decay_bias: str  # `dt_bias`

    def __post_init__(self) -> None:
        heads_fit = self.key_heads > 0 and self.value_heads > 0 and self.value_heads % self.key_heads == 0
        if not heads_fit or max(self.key_size, self.value_size) > MAX_DELTA_HEAD_SIZE or self.taps < 2:
            raise ValueError(
                f"a delta net's key heads must divide its value heads, their sizes must be {MAX_DELTA_HEAD_SIZE} at "
                "most, and its convolution must have two taps or more"
            )

    @property
    def key_heads(self) -> int:
        return self.key.pieces

    @property
    def value_heads(self) -> int:
        return self.value.pieces

    @property
    def key_size(self) -> int:
        return self.key.outputs // self.key_heads

    @property
    def value_size(self) -> int:
        return self.value.outputs // self.value_heads

    @property
    def channels(self) -> int:
        """That pass the convolution."""
        return 2 * self.key.outputs + self.value.outputs

    @property
    def inputs(self) -> tuple[Projection, ...]:
        return self.query, self.key, self.value, self.gate, self.beta, self.decay

    @property
    def norms(self) -> tuple[NormSpec | None, ...]:
        return (self.norm,)

    def sharded(self, count: int) -> "DeltaNet":
        query, key, value, gate, beta, decay, out = (it.sharded(count) for it in (*self.inputs, self.out))
        return replace(self, query=query, key=key, value=value, gate=gate, beta=beta, decay=decay, out=out)


@dataclass(frozen=True)
class Mlp:
    """`out(activation(first) * second)` for two inputs, and `out(activation(first))` for one."""

    inputs: tuple[Projection, ...]
    out: Projection
    activation: Activation

    def sharded(self, count: int) -> "Mlp":
        return replace(self, inputs=tuple(it.sharded(count) for it in self.inputs), out=self.out.sharded(count))


@dataclass(frozen=True)
class ExpertNorms:
    """Gemma 4's experts and their router each have a norm of x. They and the MLP have one each before their sum."""

    router_gain: str  # a saved vector, which over `sqrt(hidden)` is the weight of the router's norm
    input: NormSpec
    output: NormSpec
    mlp_output: NormSpec


@dataclass(frozen=True)
class Experts:
    """A mixture of experts. If the layer has an MLP too, the result is their sum."""

    name: str
    count: int
    top_k: int
    expert: Mlp  # each of them, with names under `{name}.{number}`
    router: Projection
    renormalise: bool = True  # the softmax is over the chosen experts alone
    mlp_gate: Projection | None = None  # the MLP is a shared expert, and is multiplied by the sigmoid of this
    scales: str | None = None  # a saved factor of each expert's weight in the sum
    norms: ExpertNorms | None = None
    inputs_first: bool = False  # a fused weight is `[experts, inputs, outputs]`, with gate and up interleaved

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= self.count:
            raise ValueError("a token must choose at least one expert, and no more than there are")

    @property
    def inputs(self) -> tuple[Projection, ...]:
        return self.router, *filter(None, [self.mlp_gate])

    @property
    def projections(self) -> tuple[Projection, ...]:
        """An expert's gate, up and down."""
        return *self.expert.inputs, self.expert.out

    def sharded(self, count: int) -> "Experts":
        return replace(self, expert=self.expert.sharded(count))


@dataclass(frozen=True)
class LayerSpec:
    """Each sublayer adds `output_norm(sublayer(norm(x)))` to x. A norm that is `None` changes nothing."""

    mixer: Attention | DeltaNet
    ffn: Mlp | None  # `None`: it has experts alone
    mixer_norm: NormSpec | None
    ffn_norm: NormSpec | None
    mixer_output_norm: NormSpec | None = None
    ffn_output_norm: NormSpec | None = None
    experts: Experts | None = None  # share the MLP's norms
    # A third sublayer, whose activation is multiplied by the layer's share of `ModelSpec.per_layer_embedding`.
    injection: Mlp | None = None
    injection_output_norm: NormSpec | None = None
    output_scale: str | None = None  # a saved number that x is multiplied by at the layer's end

    @property
    def sublayers(self) -> tuple[Attention | DeltaNet | Mlp, ...]:
        return self.mixer, *filter(None, [self.ffn, self.injection])

    @property
    def projections(self) -> tuple[Projection, ...]:
        """All but those of the experts themselves."""
        dense = tuple(it for sublayer in self.sublayers for it in (*sublayer.inputs, sublayer.out))
        return dense + self.experts.inputs if self.experts else dense

    @property
    def all_projections(self) -> tuple[Projection, ...]:
        return self.projections + self.experts.projections if self.experts else self.projections

    @property
    def norms(self) -> tuple[NormSpec, ...]:
        own = self.mixer_norm, self.mixer_output_norm, self.ffn_norm, self.ffn_output_norm, self.injection_output_norm
        apart = self.experts and self.experts.norms
        of_experts = (apart.input, apart.output, apart.mlp_output) if apart else ()
        return tuple(norm for norm in (*own, *self.mixer.norms, *of_experts) if norm)

    def sharded(self, count: int) -> "LayerSpec":
        ffn, experts = self.ffn and self.ffn.sharded(count), self.experts and self.experts.sharded(count)
        return replace(self, mixer=self.mixer.sharded(count), ffn=ffn, experts=experts)
