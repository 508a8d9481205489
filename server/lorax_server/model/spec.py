"""What a base model is, as plain data. Shard and loader both derive their shapes from it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from lorax_server.model.quantisation import Quantisation
from lorax_server.tiles import TILE_ELEMENTS, strip_tiles

MIN_BLOCK_TOKENS = 16
MAX_HEAD_SIZE = 256

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Projection:
    """A linear module of a layer, as checkpoints and PEFT name it. Those that share a name are one fused module."""

    name: str  # under the layer, such as "self_attn.q_proj"
    inputs: int
    outputs: int
    bias: bool = False


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...] = ()  # one for each pair of a head's features that turns; the rest stay
    gain: float = 1.0  # of queries and keys alike
    long_frequencies: tuple[float, ...] | None = None  # for every token of a sequence past `ModelSpec.short_positions`


@dataclass(frozen=True)
class Attention:
    rope: Rope
    window: int | None = None  # the positions that a token sees, its own among them


@dataclass(frozen=True)
class Names:
    """Module paths in transformers' model. Those after `layers` are under a layer, and `None` is a module it lacks."""

    embedding: str = "model.embed_tokens"
    position_embedding: str | None = None
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layers: str = "model.layers"
    attention_norm: str = "input_layernorm"
    query_norm: str | None = None
    key_norm: str | None = None
    attention_output_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    mlp_output_norm: str | None = None
    unused: tuple[str, ...] = ("rotary_emb.inv_freq",)  # parts of the names of saved tensors that text does not need


@dataclass(frozen=True)
class ModelSpec:
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    positions: int
    attention: tuple[Attention, ...]  # for each layer

    # Projections that read the same input are multiplied as one. An MLP with no gate has one in `gate_up`.
    qkv: tuple[Projection, ...]
    out: tuple[Projection, ...]
    gate_up: tuple[Projection, ...]
    down: tuple[Projection, ...]

    norm_eps: float
    layer_norms: bool = False  # norms subtract the mean and add a bias
    norm_offset: float = 0.0  # added to a norm's saved weight
    activation: Activation = "silu"
    embedding_scale: float = 1.0
    score_scale: float | None = None  # `None`: one over the root of the head size
    score_cap: float | None = None
    logit_cap: float | None = None
    short_positions: int | None = None  # see `Rope.long_frequencies`
    tied_head: bool = False

    names: Names = Names()
    saved_transposed: bool = False  # the layers' linear weights are saved as [inputs, outputs]
    saved_dtype: str | None = None
    outgrows_float16: bool = False  # its activations can be too large for that type
    quantisation: Quantisation | None = None

    def __post_init__(self) -> None:
        sizes = (self.layers, self.heads, self.kv_heads, self.vocab, self.positions)
        windows = (kind.window for kind in self.attention if kind.window is not None)
        if min(*sizes, *windows, *(min(p.inputs, p.outputs) for p in self.projections)) <= 0:
            raise ValueError("every size must be above zero")
        if self.heads % self.kv_heads or self.head_size % 2 or self.head_size > MAX_HEAD_SIZE:
            raise ValueError(
                f"the key-value heads must divide the heads, and the head size must be even and {MAX_HEAD_SIZE} at most"
            )

    @property
    def default_dtype(self) -> str:
        """On a GPU that has both 16-bit types."""
        return "float16" if self.saved_dtype == "float16" and not self.outgrows_float16 else "bfloat16"

    @property
    def layers(self) -> int:
        return len(self.attention)

    @property
    def projections(self) -> tuple[Projection, ...]:
        """A layer's projections. An adapter's directory lists them in this order."""
        return self.qkv + self.out + self.gate_up + self.down

    @property
    def modules(self) -> int:
        """How many projections all the layers have. They are numbered layer by layer."""
        return self.layers * len(self.projections)

    def path(self, layer: int, name: str) -> str:
        return f"{self.names.layers}.{layer}.{name}"

    @cached_property
    def linears(self) -> dict[str, dict[int, Projection]]:
        """Each linear module of the layers by its path, and its projections by their number among all layers'."""
        found: dict[str, dict[int, Projection]] = {}
        for number, projection in enumerate(self.projections * self.layers):
            found.setdefault(self.path(number // len(self.projections), projection.name), {})[number] = projection
        return found

    @cached_property
    def norms(self) -> dict[str, int]:
        """Each norm's width, by its path."""
        names = self.names
        wide = (names.attention_norm, names.attention_output_norm, names.mlp_norm, names.mlp_output_norm)
        widths = dict.fromkeys(wide, self.hidden) | dict.fromkeys((names.query_norm, names.key_norm), self.head_size)
        paths = {self.path(n, name): width for n in range(self.layers) for name, width in widths.items() if name}
        return paths | {names.final_norm: self.hidden}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each module's weight, by its path. A linear's is `[outputs, inputs]`."""
        shapes: dict[str, tuple[int, ...]] = {path: (width,) for path, width in self.norms.items()}
        for path, parts in self.linears.items():
            shapes[path] = sum(part.outputs for part in parts.values()), parts[min(parts)].inputs
        if self.names.position_embedding:
            shapes[self.names.position_embedding] = self.positions, self.hidden
        return shapes | dict.fromkeys((self.names.embedding, self.names.head), (self.vocab, self.hidden))

    @cached_property
    def biased(self) -> frozenset[str]:
        linears = (path for path, parts in self.linears.items() if parts[min(parts)].bias)
        return frozenset([*linears, *(self.norms if self.layer_norms else ())])

    @cached_property
    def sites(self) -> dict[str, int]:
        """Numbers the modules for which an adapter may have vectors (`extras.py`). A fused one has a run of them."""
        others = (self.names.embedding, self.names.head, *self.norms)
        numbered = enumerate(others, self.modules)
        return {path: min(parts) for path, parts in self.linears.items()} | {path: site for site, path in numbered}

    @property
    def kv_elements_per_token(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_size

    @cached_property
    def block_tokens(self) -> int:
        """Tokens in a KV block: more than the minimum only where a page could not hold a strip."""
        widest = max(max(p.inputs, p.outputs) for p in self.projections)
        tokens = MIN_BLOCK_TOKENS
        while tokens * self.kv_elements_per_token < strip_tiles(widest) * TILE_ELEMENTS:
            tokens *= 2
        return tokens

    @property
    def page_tiles(self) -> int:
        return -(-self.block_tokens * self.kv_elements_per_token // TILE_ELEMENTS)

    @property
    def page_elements(self) -> int:
        return self.page_tiles * TILE_ELEMENTS
