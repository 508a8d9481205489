"""The long-lived tensors that kernels work on, and the interface that the Triton and the reference kernels offer."""

from dataclasses import dataclass
from typing import Final, NamedTuple, Protocol

from torch import Tensor

from lorax_server.layout.batch import Batch
from lorax_server.layout.fp8_weight import Fp8Weight
from lorax_server.layout.packed_weight import Packed
from lorax_server.layout.pages import KvPlace, Pool

MAX_SLICES: Final = 8
# "clamped_swiglu" is `gate * sigmoid(ALPHA * gate) * (up + 1)`, with the gate capped and up clamped at LIMIT.
SWIGLU_ALPHA: Final = 1.702
SWIGLU_LIMIT: Final = 7.0
UNIT_EPS: Final = 1e-6  # under the root, where a delta net gives its queries and keys unit length

Weight = Tensor | Packed | Fp8Weight


@dataclass(frozen=True)
class Linear:
    """Projections of one input, stacked. Each is a *slice* of the output, with its own LoRA factors."""

    weight: Weight  # [sum(widths), inputs]
    bias: Tensor | None
    widths: tuple[int, ...]
    module: int  # the first slice's number in `ModelSpec.modules`, which is also its site
    activation: str | None = None  # of the first slice: "silu" or "gelu_tanh"

    def __post_init__(self) -> None:
        assert len(self.widths) <= MAX_SLICES

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]

    @property
    def gated(self) -> bool:
        """Whether it has two slices and returns `activation(first) * second`."""
        return self.activation is not None and len(self.widths) == 2

    @property
    def output_widths(self) -> tuple[int, ...]:
        return self.widths[:1] if self.gated else self.widths


@dataclass(frozen=True)
class ExpertLinear:
    """One linear of every expert, stacked. With an activation, each has a gate's outputs and then an up's."""

    weight: Tensor | Packed  # [experts * slices * width, inputs]
    bias: Tensor | None
    width: int
    factors: int  # where an adapter's record describes its LoRA on the first slice, as in `extras.py`
    activation: str | None = None  # "silu", "gelu_tanh" or "clamped_swiglu"

    @property
    def slices(self) -> int:
        return 1 if self.activation is None else 2


@dataclass(frozen=True)
class Mixture:
    """A row goes to the `top_k` experts with the highest logits. Of equal ones, the lower number wins.

    Their weights are from a float32 softmax, over those experts if `renormalise` and else over all.
    """

    experts: int
    top_k: int
    renormalise: bool
    gate_up: ExpertLinear
    down: ExpertLinear
    scales: Tensor | None = None  # of each expert's weight


@dataclass(frozen=True)
class Norm:
    """`x / sqrt(mean(x²) + eps) * (offset + weight)`. With a bias, `x` is centred first and the bias added last."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    offset: float
    site: int  # of an adapter's vectors, as in `extras.py`


class Update(NamedTuple):
    """What a sublayer does to the residual stream: it becomes `(residual + scale * norm(change)) * output_scale`."""

    change: Tensor
    norm: Norm | None = None
    scale: float = 1.0
    output_scale: Tensor | None = None  # [1]


@dataclass(frozen=True)
class Embedding:
    """With several shards, each has a run of the tokens, and the first also adds all that is not in the table."""

    table: Tensor
    first_token: int
    vocab: int
    site: int
    scale: float = 1.0
    places: Tensor | None = None  # a row to add for each position


@dataclass(frozen=True)
class LayerEmbedding:
    """Each layer's input is `(norm(projected * projected_scale) + table[token] * table_scale) / sqrt(2)`."""

    table: Tensor  # [vocab, layers * width]
    table_scale: float
    projected_scale: float
    norm: Norm


@dataclass(frozen=True)
class Head:
    weight: Tensor  # of this shard's tokens
    vocab: int
    site: int
    scale: float = 1.0
    cap: float | None = None  # after the scale, logits become `cap * tanh(logits / cap)`


class RopeTables(NamedTuple):
    """Feature i of a head is paired with feature `i + rotary_dim / 2`, and the first pairs rotate."""

    angles: Tensor  # [sets, positions, 2, pairs] float32: cosines, then sines
    rotary_dim: int
    query_gains: Tensor | None  # [positions] float32


class Columns(NamedTuple):
    """Where things start in a row of an attention layer's input. Queries start at 0."""

    query_stride: int  # from one head's query to the next, and from one gate to the next
    keys: int | None  # `None`: another layer stores the KV that this one reads
    values: int | None
    gates: int | None  # the result is multiplied by their sigmoid


@dataclass(frozen=True)
class Heads:
    """One layer's attention."""

    queries: int
    kv: int
    size: int
    columns: Columns
    place: KvPlace
    rope: RopeTables | None
    scale: float  # of the scores
    cap: float | None = None
    window: int | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    norms_span_heads: bool = False  # see `Kernels.mean_squares`
    norms_values: bool = False  # over each head, with no weight
    sinks: Tensor | None = None  # for each head, a score that joins the softmax and has no value
    kv_scales: Tensor | None = None  # [2] float32: with FP8 KV, what keys and values are divided by before they round


class Vector(NamedTuple):
    """One that an adapter may replace."""

    values: Tensor
    site: int


@dataclass(frozen=True)
class DeltaHeads:
    """One layer's gated delta net.

    Queries, keys and values pass a causal depthwise convolution and SiLU. Queries and keys get unit length, and
    queries a further `key_size ** -0.5`. Each value head has a state S, and its result is `norm(Sᵀq) * silu(z)`:

        beta = sigmoid(b);  g = -exp(log_rate) * softplus(a + decay_bias);  S = exp(g) S;  S += k (beta (v - Sᵀk))ᵀ
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    first_head: int  # among the value heads of all the delta nets, which make up a request's state
    convolution: Tensor  # [taps, queries + keys + values]; the last tap is the row's own
    log_rate: Vector  # [value_heads] float32
    decay_bias: Vector
    norm: Norm


class Kernels(Protocol):
    """Batch-invariant: a row's result depends on its own request alone. Padding rows may come out as anything."""

    deterministic: bool

    def embed(self, embedding: Embedding, last_tokens: Tensor, pool: Pool, batch: Batch) -> Tensor:
        """Looks up each row's token, which is `last_tokens[slot]` where the batch has `-1 - slot`."""

    def layer_inputs(
        self, projected: Tensor, embedding: LayerEmbedding, last_tokens: Tensor, pool: Pool, batch: Batch
    ) -> Tensor:
        """`[rows, layers, width]`"""

    def add_norm(
        self, update: Update | None, residual: Tensor, norm: Norm | None, out: Tensor, pool: Pool, batch: Batch
    ) -> None:
        """Applies `update` to `residual` in place, and writes `norm` of that to `out`."""

    def linear(self, x: Tensor, linear: Linear, pool: Pool, batch: Batch, factor: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`, plus `x @ A.T @ B.T` for each row's adapter. Both are rounded, then their sum.

        An `Fp8Weight` takes `x` rounded to FP8, and A takes it as it is.
        The adapter's vectors apply next, and the activation last. `factor` multiplies an activation that has no gate.
        """

    def mean_squares(self, qkv: Tensor, heads: Heads) -> Tensor:
        """Float32 `[rows, 2]`, of all a row's queries and of all its keys, for norms that span the heads."""

    def attend(self, qkv: Tensor, heads: Heads, pool: Pool, batch: Batch, mean_squares: Tensor | None = None) -> Tensor:
        """Norms and rotates queries and keys, stores keys and values, and attends causally. May overwrite `qkv`."""

    def delta_rule(self, qkvz: Tensor, ba: Tensor, heads: DeltaHeads, pool: Pool, batch: Batch) -> Tensor:
        """Moves each request's state through its rows. The two inputs may be columns of one tensor."""

    def experts(
        self, x: Tensor, logits: Tensor, mixture: Mixture, shared: Tensor | None, pool: Pool, batch: Batch
    ) -> Tensor:
        """The weighted sum of each row's experts, each with the row's LoRA, rounded as in `linear`.

        `shared` is added too, times the sigmoid of one more column of `logits`.
        """

    def fold(self, hidden: Tensor, folds: Tensor, totals: Tensor, out: Tensor) -> None:
        """Pools rows into `totals`, float32 `[slots, hidden]`, as the records of `layout/pooling.py` say."""

    def label(self, hidden: Tensor, labelled: Tensor, pool: Pool, buffer: Tensor, out: Tensor) -> None:
        """Multiplies rows by their classifiers' heads, in float32. `buffer` is the batch's."""

    def gather(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """`hidden[rows[:, 0]]`"""

    def head_gemm(self, x: Tensor, head: Head) -> Tensor:
        """Float32 `[rows, vocab + SPARE_COLUMNS]`, whose first columns are `x @ head.weight.T`."""

    def finish_logits(
        self, logits: Tensor, x: Tensor, rows: Tensor, head: Head, pool: Pool, buffer: Tensor | None
    ) -> Tensor:
        """Applies adapters' own heads, if given the batch's `buffer`, then scale and cap. May overwrite `logits`."""
