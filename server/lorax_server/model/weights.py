"""The tensors that the decoder uses, and how a checkpoint fills them."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import repeat

import torch
from torch import Tensor

from lorax_server.kernels.operands import Embedding, Head, Linear, Norm
from lorax_server.kernels.packed import Packed
from lorax_server.model.checkpoint import Checkpoint
from lorax_server.model.parts import Cut, Part
from lorax_server.model.quantised import ALL
from lorax_server.model.repacking import pack, room_for
from lorax_server.model.spec import Activation, Projection

READERS = 8
PACKERS = 4  # each needs device memory for a few copies of one weight's codes


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    out: Linear
    attention_output_norm: Norm | None
    mlp_norm: Norm
    gate_up: Linear
    down: Linear
    mlp_output_norm: Norm | None

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.qkv, self.out, self.gate_up, self.down


class Weights:
    """One rank's. Every tensor is allocated before any is read, so that what reading needs leaves no holes."""

    def __init__(
        self, part: Part, dtype: torch.dtype, device: torch.device, checkpoint: Checkpoint | None = None
    ) -> None:
        """Without a checkpoint they are dense, and `tensors` are left for the caller to fill."""
        if checkpoint:  # first, since the wrong config could ask for more memory than there is
            checkpoint.refuse_leftovers()
        self.part, self.spec, self.dtype, self.device, self.checkpoint = part, part.spec, dtype, device, checkpoint
        self.tensors: list[Tensor] = []
        self.packed: list[Packed] = []
        self.expanded: list[str] = []  # modules that were saved quantised, and cannot stay so
        self._fills: list[Callable[[Checkpoint], object]] = []
        spec, names = self.spec, self.spec.names
        table = self._dense(names.embedding, part.tokens)
        places = self._dense(names.position_embedding) if names.position_embedding else None
        scale = torch.tensor(spec.embedding_scale, dtype=dtype).item()  # rounded, as it was in training
        self.embedding = Embedding(table, part.tokens.start, spec.vocab, spec.sites[names.embedding], scale, places)
        head = table if self._is_tied() else self._dense(names.head, part.tokens)
        self.head = Head(head, spec.vocab, spec.sites[names.head], spec.logit_cap)
        self.final_norm = self._norm(names.final_norm)
        self.layers = [self._layer(index) for index in range(spec.layers)]

    def _is_tied(self) -> bool:
        """As in transformers, a saved head that differs from the embedding counts."""
        tables, checkpoint = (self.spec.names.embedding, self.spec.names.head), self.checkpoint
        if self.spec.tied_head and checkpoint and all(map(checkpoint.has, tables)):
            return torch.equal(*map(checkpoint.weight, tables))
        return self.spec.tied_head

    def _empty(self, *shape: int) -> Tensor:
        self.tensors.append(torch.empty(shape, dtype=self.dtype, device=self.device))
        return self.tensors[-1]

    def _dense(self, path: str, rows: slice = ALL) -> Tensor:
        count, *rest = self.spec.shapes[path]
        tensor = self._empty(count if rows is ALL else rows.stop - rows.start, *rest)
        self._fills.append(partial(_fill_weight, path, Cut(rows, ALL), tensor))
        return tensor

    def _norm(self, path: str) -> Norm:
        spec, bias = self.spec, None
        if spec.layer_norms:
            bias = self._empty(spec.norms[path])
            self._fills.append(partial(_fill_bias, path, ALL, bias))
        return Norm(self._dense(path), bias, spec.norm_eps, spec.norm_offset, spec.sites[path])

    def _linear(self, layer: int, group: tuple[Projection, ...], activation: Activation | None = None) -> Linear:
        widths, paths = [it.outputs for it in group], [self.spec.path(layer, it.name) for it in group]
        module = self.spec.sites[paths[0]]
        cuts = [self.part.cut(module + index) for index in range(len(group))]
        bias = self._empty(sum(widths)).zero_() if group[0].bias else None
        if bias is not None and cuts[0].adds_bias:
            self._fills += map(partial, repeat(_fill_bias), paths, (cut.rows for cut in cuts), bias.split(widths))

        saved = [found for path in paths if self.checkpoint and (found := self.checkpoint.quantised(path))]
        if len(saved) == len(group) and (packed := room_for(saved, cuts, self.device)) is not None:
            self.packed.append(packed)
            self._fills.append(lambda _: pack(saved, cuts, packed))
            return Linear(packed, bias, tuple(widths), module, activation)
        self.expanded += [it.path for it in saved]
        weight = self._empty(sum(widths), group[0].inputs)
        self._fills += map(partial, repeat(_fill_weight), paths, cuts, weight.split(widths))
        return Linear(weight, bias, tuple(widths), module, activation)

    def _layer(self, index: int) -> Layer:
        spec, names = self.spec, self.spec.names

        def optional_norm(name: str | None) -> Norm | None:
            return self._norm(spec.path(index, name)) if name else None

        return Layer(
            self._norm(spec.path(index, names.attention_norm)),
            self._linear(index, spec.qkv),
            optional_norm(names.query_norm),
            optional_norm(names.key_norm),
            self._linear(index, spec.out),
            optional_norm(names.attention_output_norm),
            self._norm(spec.path(index, names.mlp_norm)),
            self._linear(index, spec.gate_up, spec.activation),
            self._linear(index, spec.down),
            optional_norm(names.mlp_output_norm),
        )

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors) + sum(weight.nbytes for weight in self.packed)

    @property
    def step_bytes(self) -> int:
        """What one decode step reads: everything but the embedding table, unless that is also the head."""
        return self.nbytes - self.embedding.table.nbytes * (self.head.weight is not self.embedding.table)

    def samples(self, count: int) -> list[int]:
        """The first `count` layers of each kind. Layers of a kind take the same kernels."""
        kinds: dict[object, list[int]] = {}
        for index, layer in enumerate(self.layers):
            weights = (linear.weight for linear in layer.linears)
            kind = tuple((it.coding, it.group, it.order is None) if isinstance(it, Packed) else None for it in weights)
            kinds.setdefault(kind, []).append(index)
        return sorted(index for indices in kinds.values() for index in indices[:count])

    def load(self, progress: Callable[[int, int], None]) -> None:
        checkpoint = self.checkpoint
        assert checkpoint is not None
        with ThreadPoolExecutor(PACKERS if self.packed else READERS) as readers:
            for done, _ in enumerate(readers.map(lambda fill: fill(checkpoint), self._fills), 1):
                progress(self.nbytes * done // len(self._fills), self.nbytes)


def _fill_bias(path: str, rows: slice, bias: Tensor, checkpoint: Checkpoint) -> None:
    bias.copy_(checkpoint.bias(path)[rows])


def _fill_weight(path: str, cut: Cut, weight: Tensor, checkpoint: Checkpoint) -> None:
    saved = checkpoint.weight(path, cut.rows, cut.columns)
    weight[: len(saved)].copy_(saved)
    weight[len(saved) :].zero_()
