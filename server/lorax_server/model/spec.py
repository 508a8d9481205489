"""What a base model is, as plain data. Shard and loader both derive their shapes from it."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Final, Literal

from lorax_server.layout import extras
from lorax_server.layout.pages import KvPlace, PageLayout, StateShape
from lorax_server.layout.tiles import TILE_ELEMENTS, strip_tiles
from lorax_server.model.layers import Attention, DeltaNet, Experts, LayerSpec, NormSpec, Projection
from lorax_server.model.quantisation import Quantisation

# The modules of multimodal models that text does not pass. An adapter may have them even where its base has not.
NOT_TEXT: Final = (
    *("visual.", "vision_tower.", "vision_embedder.", "vision_adapter.", "vision_projection.", "embed_vision."),
    *("audio_tower.", "embed_audio.", "multi_modal_projector."),
)
FUSED_EXPERTS: Final = "gate_up_proj", "down_proj"


@dataclass(frozen=True)
class Names:
    """Module paths in transformers' model."""

    embedding: str = "model.embed_tokens"
    position_embedding: str | None = None
    head: str = "lm_head"
    layers: str = "model.layers"
    unused: tuple[str, ...] = ("rotary_emb.inv_freq", *NOT_TEXT)  # no tensor with one of these in its name is read
    respellings: tuple[tuple[str, str], ...] = ()  # pieces of names in older files, and what they are now

    def respelt(self, name: str) -> str:
        for old, new in self.respellings:
            name = name.replace(old, new)
        return name

    def needs(self, tensor: str) -> bool:
        return not any(piece in tensor for piece in self.unused)


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Gemma 4's input to each layer: `(norm(projection(embedding) / sqrt(hidden)) + table * sqrt(width)) / sqrt(2)`."""

    table: str
    projection: Projection
    norm: NormSpec  # as wide as one layer's input


@dataclass(frozen=True)
class ModelSpec:
    hidden: int
    vocab: int
    positions: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec  # its name is a whole path

    embedding_scale: float = 1.0
    embedding_norm_eps: float | None = None  # of a norm, with no weight, that the embedding's rows pass before LoRA
    per_layer_embedding: PerLayerEmbedding | None = None
    residual_scale: float = 1.0  # of what each sublayer adds
    logit_scale: float = 1.0
    logit_cap: float | None = None  # after the scale, logits become `cap * tanh(logits / cap)`
    short_positions: int | None = None  # see `Rope.long_frequencies`
    tied_head: bool = False

    names: Names = Names()
    saved_transposed: bool = False  # the layers' linear weights are saved as [inputs, outputs]
    saved_dtype: str | None = None
    outgrows_float16: bool = False  # its activations can be too large for that type
    quantisation: Quantisation | None = None  # as it is saved
    made: Literal["nf4", "fp8"] | None = None  # its linears are saved dense, and rounded to this as they are read
    kv_per_element: int = 1  # with more, KV is FP8, and this many values take the room of one activation

    def __post_init__(self) -> None:
        windows = (it.window for it in self.attentions.values() if it.window is not None)
        widths = (min(it.inputs, it.outputs) for layer in self.layers for it in layer.all_projections)
        if min(len(self.layers), self.vocab, self.positions, *windows, *widths) <= 0:
            raise ValueError("every size must be above zero")

    def sharded(self, count: int) -> "ModelSpec":
        return replace(self, layers=tuple(layer.sharded(count) for layer in self.layers))

    @property
    def default_dtype(self) -> Literal["float16", "bfloat16"]:
        """On a GPU that has both 16-bit types."""
        return "float16" if self.saved_dtype == "float16" and not self.outgrows_float16 else "bfloat16"

    def path(self, layer: int, name: str) -> str:
        return f"{self.names.layers}.{layer}.{name}"

    @cached_property
    def attentions(self) -> dict[int, Attention]:
        return {index: it.mixer for index, it in enumerate(self.layers) if isinstance(it.mixer, Attention)}

    @cached_property
    def delta_nets(self) -> dict[int, DeltaNet]:
        return {index: it.mixer for index, it in enumerate(self.layers) if isinstance(it.mixer, DeltaNet)}

    @cached_property
    def experts(self) -> dict[str, Experts]:
        """By path."""
        return {self.path(index, it.experts.name): it.experts for index, it in enumerate(self.layers) if it.experts}

    @cached_property
    def expert_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of both forms in which experts are saved: linear modules for each, and tensors that are fused over all."""
        shapes: dict[str, tuple[int, ...]] = {}
        for path, experts in self.experts.items():
            for number, it in product(range(experts.count), experts.projections):
                shapes[f"{path}.{number}.{it.name}"] = it.outputs, it.inputs
            width, order = experts.expert.out.inputs, -1 if experts.inputs_first else 1
            for name, shape in zip(FUSED_EXPERTS, [(2 * width, self.hidden), (self.hidden, width)], strict=True):
                shapes[f"{path}.{name}"] = experts.count, *shape[::order]
                if experts.expert.out.bias:
                    shapes[f"{path}.{name}_bias"] = experts.count, shape[0]
        return shapes

    @cached_property
    def modules(self) -> tuple[Projection, ...]:
        """Every projection but the experts', under its whole path. An adapter's directory has them in this order."""
        found = [
            replace(it, name=self.path(index, it.name), alias=it.alias and self.path(index, it.alias))
            for index, layer in enumerate(self.layers)
            for it in layer.projections
        ]
        return *found, *([self.per_layer_embedding.projection] if self.per_layer_embedding else [])

    @cached_property
    def linears(self) -> dict[str, dict[int, Projection]]:
        """Each saved linear module by its path, and its slices by their numbers."""
        found: dict[str, dict[int, Projection]] = {}
        for number, projection in enumerate(self.modules):
            found.setdefault(projection.name, {})[number] = projection
        return found

    @cached_property
    def delicate(self) -> frozenset[str]:
        """The linears that FP8 checkpoints leave dense, as they are easily harmed: routers, and delta nets' gates."""
        gates = [(n, it) for n, net in self.delta_nets.items() for it in (net.beta, net.decay)]
        routers = [(n, it) for n, layer in enumerate(self.layers) if layer.experts for it in layer.experts.inputs]
        return frozenset(self.path(layer, it.name) for layer, it in gates + routers)

    @cached_property
    def aliases(self) -> dict[str, int]:
        """The number of each slice that has an alias, by that path."""
        return {it.alias: number for number, it in enumerate(self.modules) if it.alias}

    @cached_property
    def norms(self) -> dict[str, NormSpec]:
        """Those that have a weight, by path."""
        layers = enumerate(self.layers)
        found = {self.path(index, norm.name): norm for index, layer in layers for norm in layer.norms if norm.name}
        outer = [self.final_norm, *([self.per_layer_embedding.norm] if self.per_layer_embedding else [])]
        return found | {norm.name: norm for norm in outer if norm.name}

    @cached_property
    def vectors(self) -> dict[str, int]:
        """The width of each vector that an adapter may replace, by path: norms' weights, and delta nets' decays."""
        nets = self.delta_nets.items()
        decays = {self.path(n, name): it.value_heads for n, it in nets for name in (it.log_rate, it.decay_bias)}
        return {path: norm.width for path, norm in self.norms.items()} | decays

    @cached_property
    def _fixed_vectors(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for index, layer in enumerate(self.layers):
            widths = {layer.output_scale: 1}
            if attention := self.attentions.get(index):
                widths[attention.sinks] = attention.heads
            if experts := layer.experts:
                widths[experts.scales] = experts.count
                widths[experts.norms.router_gain if experts.norms else None] = self.hidden
            found |= {self.path(index, name): width for name, width in widths.items() if name}
        return found

    @cached_property
    def fixed(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the weights that no adapter may change, by path."""
        found: dict[str, tuple[int, ...]] = {
            self.path(index, net.convolution): (net.channels, 1, net.taps) for index, net in self.delta_nets.items()
        }
        found |= {path: (width,) for path, width in self._fixed_vectors.items()}
        if self.names.position_embedding:
            found[self.names.position_embedding] = self.positions, self.hidden
        if self.per_layer_embedding:
            found[self.per_layer_embedding.table] = self.vocab, self.per_layer_embedding.projection.outputs
        return found

    @cached_property
    def bare(self) -> frozenset[str]:
        """The paths that name a tensor, where all the others name a module that has a `weight`."""
        fused = (path for path in self.expert_shapes if path.rpartition(".")[0] in self.experts)
        return frozenset([*self._fixed_vectors, *self.vectors.keys() - self.norms.keys(), *fused])

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every weight but the experts', by its path. A linear's is `[outputs, inputs]`."""
        shapes = self.fixed | {path: (width,) for path, width in self.vectors.items()}
        for path, slices in self.linears.items():
            shapes[path] = sum(it.outputs for it in slices.values()), slices[min(slices)].inputs
        return shapes | dict.fromkeys((self.names.embedding, self.names.head), (self.vocab, self.hidden))

    def shape(self, path: str) -> tuple[int, ...]:
        return self.shapes.get(path) or self.expert_shapes[path]

    @cached_property
    def biased(self) -> frozenset[str]:
        norms = (path for path, norm in self.norms.items() if norm.centred)
        return frozenset([*norms, *(it.name for it in self.modules if it.bias)])

    @cached_property
    def sites(self) -> dict[str, int]:
        """Numbers the modules for which an adapter may have vectors (`extras.py`). A fused one has a run of them."""
        numbered = enumerate((self.names.embedding, self.names.head, *self.vectors), len(self.modules))
        return {path: min(slices) for path, slices in self.linears.items()} | {path: site for site, path in numbered}

    @property
    def spare_site(self) -> int:
        """The last site, for norms that have no weight. No adapter has a vector for it."""
        return len(self.modules) + 2 + len(self.vectors)

    @cached_property
    def expert_records(self) -> dict[str, slice]:
        """Where an adapter's record describes its factors for each layer's experts, by their path (`extras.py`)."""
        each = extras.EXPERT_PROJECTIONS * extras.EXPERT_INTS
        starts = range(self.vectors_end, self.record_ints, each)
        return {path: slice(start, start + each) for path, start in zip(self.experts, starts, strict=True)}

    @property
    def vectors_end(self) -> int:
        return extras.VECTORS + 2 * (self.spare_site + 1)

    @property
    def record_ints(self) -> int:
        return self.vectors_end + len(self.experts) * extras.EXPERT_PROJECTIONS * extras.EXPERT_INTS

    @cached_property
    def pages(self) -> PageLayout:
        """A page holds the widest strip, so that a strip lies in one page or two."""
        kv = [(it.window, 2 * it.key.outputs) for it in self.attentions.values() if it.key]
        state = None
        if nets := list(self.delta_nets.values()):
            net = nets[0]
            tail = (net.taps - 1) * (2 * net.key_size + net.value_size)
            state = StateShape(len(nets) * net.value_heads, net.key_size * net.value_size, tail)
        of_experts = (it.expert.out for it in self.experts.values())
        widest = max(max(it.inputs, it.outputs) for it in (*self.modules, *of_experts))
        return PageLayout.of(kv, state, strip_tiles(widest) * TILE_ELEMENTS).with_kv_per_element(self.kv_per_element)

    @cached_property
    def kv_places(self) -> dict[int, KvPlace]:
        """For each layer that has attention."""
        own = dict(zip((n for n, it in self.attentions.items() if it.key), self.pages.places, strict=True))
        return {n: own[n if it.kv_layer is None else it.kv_layer] for n, it in self.attentions.items()}

    def kv_heads(self, layer: int) -> int:
        attention = self.attentions[layer]
        return attention.key.pieces if attention.key else self.kv_heads(attention.kv_layer or 0)
