"""The tensors that the decoder uses, and how a checkpoint fills them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lorax_server.kernels.interface import (
    Columns,
    DeltaHeads,
    Embedding,
    ExpertLinear,
    Head,
    Heads,
    LayerEmbedding,
    Linear,
    Mixture,
    Norm,
    Vector,
)
from lorax_server.layout.extras import EXPERT_INTS
from lorax_server.layout.fp8_weight import Fp8Weight
from lorax_server.layout.packed_weight import Packed
from lorax_server.model.checkpoint import Checkpoint
from lorax_server.model.expert_weights import StackedLinear
from lorax_server.model.fp8 import fill_fp8, fp8_room_for
from lorax_server.model.layers import Activation, Attention, DeltaNet, Experts, Mlp, NormSpec, Projection
from lorax_server.model.quantised import ALL, SavedLinear
from lorax_server.model.repacking import pack, room_for
from lorax_server.model.rope import rope_tables
from lorax_server.model.sharding import Cut, Sharding

READERS = 8
PACKERS = 4  # each needs device memory for a few copies of one weight's codes
NORMED_ROWS = 4096  # of the embedding, widened to float32 at a time


@dataclass(frozen=True)
class Sublayer:
    # One linear, but for a delta net whose last two input projections are not quantised as the others are.
    inputs: tuple[Linear, ...]
    out: Linear


class Apart(NamedTuple):
    """As `ExpertNorms`."""

    router: Norm
    input: Norm
    output: Norm
    mlp_output: Norm


@dataclass(frozen=True)
class Routed:
    router: Linear  # a shared expert's gate is one more output
    mixture: Mixture
    norms: Apart | None


@dataclass(frozen=True)
class Layer:
    heads: Heads | DeltaHeads
    mixer: Sublayer
    ffn: Sublayer | None
    routed: Routed | None
    injection: Sublayer | None
    mixer_norm: Norm | None
    mixer_output_norm: Norm | None
    ffn_norm: Norm | None
    ffn_output_norm: Norm | None
    injection_output_norm: Norm | None
    output_scale: Tensor | None

    @property
    def linears(self) -> tuple[Linear, ...]:
        sublayers = filter(None, (self.mixer, self.ffn, self.injection))
        dense = tuple(linear for it in sublayers for linear in (*it.inputs, it.out))
        return (*dense, self.routed.router) if self.routed else dense

    @property
    def expert_linears(self) -> tuple[ExpertLinear, ...]:
        return (self.routed.mixture.gate_up, self.routed.mixture.down) if self.routed else ()


class Weights:
    """One shard's. Every tensor is allocated before any is read, so that what reading needs leaves no holes."""

    def __init__(
        self,
        sharding: Sharding,
        dtype: torch.dtype,
        device: torch.device,
        positions: int,
        checkpoint: Checkpoint | None = None,
        fp8_inputs: bool = False,
    ) -> None:
        """Without a checkpoint they are dense, and `tensors` are left for the caller to fill.

        `fp8_inputs` says that the device can round inputs to FP8, where the checkpoint asks for that.
        """
        if checkpoint:  # first, since the wrong config could ask for more memory than there is
            checkpoint.refuse_leftovers()
        self.sharding, self.spec, self.checkpoint = sharding, sharding.spec, checkpoint
        self.dtype, self.device, self.fp8_inputs = dtype, device, fp8_inputs
        self.tensors: list[Tensor] = []
        self.packed: list[Packed | Fp8Weight] = []
        self.expanded: list[str] = []  # modules that were saved quantised, and cannot stay so
        self._fills: list[Callable[[Checkpoint], object]] = []
        self._rope_tables = cache(partial(rope_tables, positions=positions, device=device))

        spec, names, tokens = self.spec, self.spec.names, sharding.tokens
        table = self._dense(names.embedding, tokens)
        places = self._dense(names.position_embedding) if names.position_embedding else None
        scale = self._rounded(spec.embedding_scale)
        self.embedding = Embedding(table, tokens.start, spec.vocab, spec.sites[names.embedding], scale, places)
        tied = (checkpoint.is_tied() if checkpoint else spec.tied_head) and spec.embedding_norm_eps is None
        head = table if tied else self._dense(names.head, tokens)
        self.head = Head(head, spec.vocab, spec.sites[names.head], spec.logit_scale, spec.logit_cap)
        self.final_norm = self._norm(spec.final_norm)
        self.layer_embedding: tuple[Linear, LayerEmbedding] | None = None
        if own := spec.per_layer_embedding:
            scales = self._rounded(own.norm.width**0.5), spec.hidden**-0.5
            embedding = LayerEmbedding(self._dense(own.table), *scales, self._norm(own.norm))
            self.layer_embedding = self._linear([len(spec.modules) - 1]), embedding
        self.layers = [self._layer(index) for index in range(len(spec.layers))]

    def _rounded(self, scale: float) -> float:
        """To the model's type, as transformers rounds it."""
        return torch.tensor(scale, dtype=self.dtype).item()

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        self.tensors.append(torch.empty(shape, dtype=dtype or self.dtype, device=self.device))
        return self.tensors[-1]

    def _dense(self, path: str, rows: slice = ALL, dtype: torch.dtype | None = None) -> Tensor:
        count, *rest = self.spec.shapes[path]
        tensor = self._empty(count if rows is ALL else rows.stop - rows.start, *rest, dtype=dtype)
        self._fills.append(partial(_fill_weight, path, Cut(rows, ALL), tensor))
        return tensor

    def _norm(self, norm: NormSpec, layer: int | None = None) -> Norm:
        if norm.name is None:
            ones = torch.ones(norm.width, dtype=self.dtype, device=self.device)
            return Norm(ones, None, norm.eps, 0.0, self.spec.spare_site)
        path, bias = norm.name if layer is None else self.spec.path(layer, norm.name), None
        if norm.centred:
            bias = self._empty(norm.width)
            self._fills.append(partial(_fill_bias, path, ALL, bias))
        return Norm(self._dense(path, self.sharding.vector(path)), bias, norm.eps, norm.offset, self.spec.sites[path])

    def _optional_norm(self, norm: NormSpec | None, layer: int) -> Norm | None:
        return self._norm(norm, layer) if norm else None

    def _linear(self, modules: Sequence[int], activation: Activation | None = None) -> Linear:
        slices, cuts = [self.spec.modules[it] for it in modules], [self.sharding.cut(it) for it in modules]
        widths = [it.outputs for it in slices]
        bias = self._empty(sum(widths)).zero_() if any(it.bias for it in slices) else None
        if bias is not None and cuts[0].adds_bias:
            biases = zip(slices, cuts, bias.split(widths), strict=True)
            self._fills += [partial(_fill_bias, it.name, cut.rows, own) for it, cut, own in biases if it.bias]

        saved = [found for it in slices if self.checkpoint and (found := self.checkpoint.quantised(it.name))]
        if len(saved) == len(slices) and (packed := self._quantised(saved, cuts)) is not None:
            self.packed.append(packed)
            return Linear(packed, bias, tuple(widths), modules[0], activation)
        self.expanded += [it.path for it in saved]
        weight = self._empty(sum(widths), slices[0].inputs)
        self._fills += map(partial, [_fill_weight] * len(cuts), (it.name for it in slices), cuts, weight.split(widths))
        return Linear(weight, bias, tuple(widths), modules[0], activation)

    def _quantised(self, saved: Sequence[SavedLinear], cuts: Sequence[Cut]) -> Packed | Fp8Weight | None:
        if self.fp8_inputs and (weight := fp8_room_for(saved, cuts, self.device)) is not None:
            self._fills.append(lambda _: fill_fp8(saved, cuts, weight))
            return weight
        if (packed := room_for(saved, cuts, self.device)) is not None:
            self._fills.append(lambda _: pack(saved, cuts, packed))
        return packed

    def _numbers(self, layer: int, projections: Sequence[Projection]) -> range:
        first = self.spec.sites[self.spec.path(layer, projections[0].name)]
        return range(first, first + len(projections))

    def _sublayer(self, layer: int, block: Attention | DeltaNet | Mlp) -> Sublayer:
        numbers = self._numbers(layer, block.inputs)
        groups: list[Sequence[int]] = [numbers]
        if isinstance(block, DeltaNet) and self.checkpoint and (self.spec.quantisation or self.spec.made):
            saved = [self.checkpoint.quantised(self.spec.modules[it].name) for it in numbers]
            if len(list(groupby(saved, lambda it: it and (it.coding, it.group_of.tolist())))) > 1:
                groups = [numbers[:-2], numbers[-2:]]
        activation = block.activation if isinstance(block, Mlp) else None
        inputs = tuple(self._linear(group, activation) for group in groups)
        return Sublayer(inputs, self._linear(self._numbers(layer, [block.out])))

    def _mixture(self, layer: int, experts: Experts) -> Mixture:
        path, down, count = self.spec.path(layer, experts.name), experts.expert.out, experts.count
        inner, factors = self.sharding.expert_features(path), self.spec.expert_records[path].start

        def stacked(is_down: bool, outputs: int, inputs: int) -> tuple[Tensor | Packed, Tensor | None]:
            saved, packed, bias = StackedLinear(path, self.sharding.whole.experts[path], inner, is_down), None, None
            if self.checkpoint and (self.spec.quantisation or self.spec.made):
                packed, expanded = saved.room(self.checkpoint, self.device)
                self.packed += [] if packed is None else [packed]
                self.expanded += expanded
            weight = self._empty(count * outputs, inputs) if packed is None else packed
            self._fills.append(partial(saved.fill, weight))
            if down.bias:
                bias = self._empty(count * outputs)
                self._fills.append(partial(saved.fill_bias, bias))
            return weight, bias

        gate_up = stacked(False, 2 * down.inputs, down.outputs)
        return Mixture(
            experts=count,
            top_k=experts.top_k,
            renormalise=experts.renormalise,
            gate_up=ExpertLinear(*gate_up, down.inputs, factors, experts.expert.activation),
            down=ExpertLinear(*stacked(True, down.outputs, down.inputs), down.outputs, factors + 2 * EXPERT_INTS),
            scales=self._dense(self.spec.path(layer, experts.scales)) if experts.scales else None,
        )

    def _routed(self, layer: int, experts: Experts) -> Routed:
        apart = None
        if norms := experts.norms:
            gain, path = self._empty(self.spec.hidden), self.spec.path(layer, norms.router_gain)
            self._fills.append(lambda saved: gain.copy_(saved.weight(path).float() * len(gain) ** -0.5))
            named = (self._norm(it, layer) for it in (norms.input, norms.output, norms.mlp_output))
            apart = Apart(Norm(gain, None, norms.input.eps, 0.0, self.spec.spare_site), *named)
        return Routed(self._linear(self._numbers(layer, experts.inputs)), self._mixture(layer, experts), apart)

    def _heads(self, layer: int, block: Attention) -> Heads:
        keys = block.query.outputs if block.key else None
        values = block.query.outputs + block.key.outputs if block.key and block.value else keys
        before_gate = sum(it.outputs for it in block.inputs[:-1])
        gates = block.head_size if block.gated_query else before_gate if block.gate else None
        sinks = None
        if block.sinks:
            own = self.sharding.span(self.sharding.whole.attentions[layer].heads, block.heads)
            sinks = self._dense(self.spec.path(layer, block.sinks), own, torch.float32)
        return Heads(
            queries=block.heads,
            kv=self.spec.kv_heads(layer),
            size=block.head_size,
            columns=Columns(block.query.outputs // block.heads, keys, values, gates),
            place=self.spec.kv_places[layer],
            rope=self._rope_tables(block.rope),
            scale=block.scale,
            cap=block.cap,
            window=block.window,
            query_norm=self._optional_norm(block.query_norm, layer),
            key_norm=self._optional_norm(block.key_norm, layer),
            norms_span_heads=block.norms_span_heads,
            norms_values=block.norms_values,
            sinks=sinks,
            kv_scales=self._kv_scales(layer if block.kv_layer is None else block.kv_layer),
        )

    def _kv_scales(self, layer: int) -> Tensor | None:
        if not self.spec.pages.fp8_kv:
            return None
        path = self.spec.path(layer, self.spec.attentions[layer].query.name).rpartition(".")[0]
        return torch.tensor(self.checkpoint.kv_scales(path) if self.checkpoint else [1.0, 1.0], device=self.device)

    def _delta_heads(self, layer: int, net: DeltaNet) -> DeltaHeads:
        def vector(name: str) -> Vector:
            path = self.spec.path(layer, name)
            return Vector(self._dense(path, self.sharding.vector(path), torch.float32), self.spec.sites[path])

        convolution, path = self._empty(net.taps, net.channels), self.spec.path(layer, net.convolution)
        channels = [self.sharding.cut(module).rows for module in self._numbers(layer, net.inputs)[:3]]
        self._fills.append(
            lambda saved: convolution.copy_(torch.cat([saved.weight(path, it) for it in channels])[:, 0].T)
        )
        return DeltaHeads(
            key_heads=net.key_heads,
            value_heads=net.value_heads,
            key_size=net.key_size,
            value_size=net.value_size,
            first_head=list(self.spec.delta_nets).index(layer) * net.value_heads,
            convolution=convolution,
            log_rate=vector(net.log_rate),
            decay_bias=vector(net.decay_bias),
            norm=self._norm(net.norm, layer),
        )

    def _layer(self, index: int) -> Layer:
        layer, mixer = self.spec.layers[index], self.spec.layers[index].mixer
        return Layer(
            heads=self._heads(index, mixer) if isinstance(mixer, Attention) else self._delta_heads(index, mixer),
            mixer=self._sublayer(index, mixer),
            ffn=self._sublayer(index, layer.ffn) if layer.ffn else None,
            routed=self._routed(index, layer.experts) if layer.experts else None,
            injection=self._sublayer(index, layer.injection) if layer.injection else None,
            mixer_norm=self._optional_norm(layer.mixer_norm, index),
            mixer_output_norm=self._optional_norm(layer.mixer_output_norm, index),
            ffn_norm=self._optional_norm(layer.ffn_norm, index),
            ffn_output_norm=self._optional_norm(layer.ffn_output_norm, index),
            injection_output_norm=self._optional_norm(layer.injection_output_norm, index),
            output_scale=self._dense(self.spec.path(index, layer.output_scale)) if layer.output_scale else None,
        )

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors) + sum(weight.nbytes for weight in self.packed)

    @property
    def expert_bytes(self) -> int:
        return sum(linear.weight.nbytes for layer in self.layers for linear in layer.expert_linears)

    @property
    def step_bytes(self) -> int:
        """What a decode step of one row reads: not the experts that it passes over, nor a table that is no head."""
        tables = [self.embedding.table, *([self.layer_embedding[1].table] if self.layer_embedding else [])]
        mixtures = (layer.routed.mixture for layer in self.layers if layer.routed)
        idle = sum((it.gate_up.weight.nbytes + it.down.weight.nbytes) * (1 - it.top_k / it.experts) for it in mixtures)
        return self.nbytes - round(idle) - sum(table.nbytes for table in tables if table is not self.head.weight)

    def samples(self) -> list[int]:
        """A layer of each kind, and those whose KV they read. Layers of a kind take the same kernels."""
        kinds: dict[object, int] = {}
        for index, (spec, layer) in enumerate(zip(self.spec.layers, self.layers, strict=True)):
            kinds.setdefault((spec, *map(_coding, layer.linears), *map(_coding, layer.expert_linears)), index)
        attentions = (self.spec.attentions.get(index) for index in kinds.values())
        return sorted({*kinds.values(), *(it.kv_layer for it in attentions if it and it.kv_layer is not None)})

    def sample_linears(self) -> list[Linear]:
        """One of each shape and coding."""
        linears = [linear for index in self.samples() for linear in self.layers[index].linears]
        linears += self.layer_embedding[:1] if self.layer_embedding else ()
        return list({(it.weight.shape, it.bias is None, _coding(it)): it for it in linears}.values())

    def with_linears(self, change: Callable[[Any], Any]) -> None:
        """Replaces the linears of mixers, MLPs and experts, for tests and benchmarks that have no checkpoint."""

        def changed(sublayer: Sublayer) -> Sublayer:
            return replace(sublayer, inputs=tuple(map(change, sublayer.inputs)), out=change(sublayer.out))

        for index, layer in enumerate(self.layers):
            if routed := layer.routed:
                gate_up, down = map(change, layer.expert_linears)
                routed = replace(routed, mixture=replace(routed.mixture, gate_up=gate_up, down=down))
            ffn = layer.ffn and changed(layer.ffn)
            self.layers[index] = replace(layer, mixer=changed(layer.mixer), ffn=ffn, routed=routed)

    def load(self, progress: Callable[[int, int], None]) -> None:
        checkpoint = self.checkpoint
        assert checkpoint is not None
        with ThreadPoolExecutor(PACKERS if self.packed else READERS) as readers:
            for done, _ in enumerate(readers.map(lambda fill: fill(checkpoint), self._fills), 1):
                progress(self.nbytes * done // len(self._fills), self.nbytes)
        if (eps := self.spec.embedding_norm_eps) is not None:  # it depends on the token alone
            for rows in self.embedding.table.split(NORMED_ROWS):
                rows.copy_(F.rms_norm(rows.float(), rows.shape[1:], eps=eps))


def _coding(linear: Linear | ExpertLinear) -> object:
    weight = linear.weight
    if isinstance(weight, Fp8Weight):
        return weight.blocked, weight.input_gain is None
    return (weight.coding, weight.group, weight.order is None) if isinstance(weight, Packed) else None


def _fill_bias(path: str, rows: slice, bias: Tensor, checkpoint: Checkpoint) -> None:
    bias.copy_(checkpoint.bias(path)[rows])


def _fill_weight(path: str, cut: Cut, weight: Tensor, checkpoint: Checkpoint) -> None:
    saved = checkpoint.weight(path, cut.rows, cut.columns)
    weight[: len(saved)].copy_(saved)
    weight[len(saved) :].zero_()
