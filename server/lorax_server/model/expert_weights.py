"""Fills a layer's stacked experts from a checkpoint, which has modules for each expert or tensors fused over all."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lorax_server.layout.packed_weight import Packed
from lorax_server.model.checkpoint import Checkpoint
from lorax_server.model.fp8 import MADE_SCHEME, MadeFp8
from lorax_server.model.layers import Experts
from lorax_server.model.quantised import ALL, Fp8, Mxfp4, PackQuantized, SavedLinear
from lorax_server.model.repacking import pack, room_for
from lorax_server.model.sharding import Cut
from lorax_server.model.spec import FUSED_EXPERTS


@dataclass(frozen=True)
class StackedLinear:
    """A shard's cut of every expert's down projection, or of its gate and then its up. Each of those is a *piece*."""

    path: str  # of the experts
    experts: Experts  # whole
    inner: slice
    is_down: bool

    @property
    def fused(self) -> str:
        return f"{self.path}.{FUSED_EXPERTS[self.is_down]}"

    def modules(self) -> list[str]:
        """The pieces' paths, where each is saved as a module."""
        own = [self.experts.expert.out] if self.is_down else self.experts.expert.inputs
        return [f"{self.path}.{number}.{it.name}" for number in range(self.experts.count) for it in own]

    @property
    def cut(self) -> Cut:
        """Of one piece."""
        return Cut(slice(0, self.experts.expert.out.outputs), self.inner) if self.is_down else Cut(self.inner, ALL)

    def pieces_of(self, outputs: Tensor) -> tuple[Tensor, ...]:
        """One expert's share of a fused tensor, with its outputs first."""
        if self.is_down:
            return (outputs,)
        return (outputs[::2], outputs[1::2]) if self.experts.inputs_first else outputs.tensor_split(2)

    def dense_pieces(self, checkpoint: Checkpoint) -> Iterator[Tensor]:
        """Of a fused tensor that is saved dense."""
        for expert in checkpoint.weight(self.fused):
            yield from self.pieces_of(expert.T if self.experts.inputs_first else expert)

    def quantised(self, checkpoint: Checkpoint) -> tuple[list[SavedLinear], list[Cut]]:
        """The pieces that are, and their cuts."""
        if checkpoint.is_by_expert(self.path):
            saved = [found for path in self.modules() if (found := checkpoint.quantised(path))]
            return saved, [self.cut] * len(saved)
        scheme, down = checkpoint.spec.quantisation, self.experts.expert.out
        numbers, pieces = range(self.experts.count), range(1 if self.is_down else 2)
        outputs, inputs = (down.outputs, down.inputs) if self.is_down else (down.inputs, down.outputs)
        if checkpoint.spec.made == "fp8":
            dense = ({"weight": piece} for piece in self.dense_pieces(checkpoint))
            saved = [MadeFp8(self.fused, it.get, outputs, inputs, MADE_SCHEME) for it in dense]
            return saved, [self.cut] * len(saved)
        if not (scheme and (fused := checkpoint.fused_quantised(self.fused))):
            return [], []

        def read(number: int, piece: int | None, word: str) -> Tensor | None:
            if word not in fused:
                return None
            return fused[word][number] if piece is None else self.pieces_of(fused[word][number])[piece]

        if scheme.method == "mxfp4":
            saved = [Mxfp4(self.fused, partial(read, n, it), outputs, inputs, scheme) for n in numbers for it in pieces]
            return saved, [self.cut] * len(saved)
        # A block of FP8 scales may span gate and up, so these are cut from one module.
        kind = Fp8 if scheme.method == "fp8" else PackQuantized
        whole = [kind(self.fused, partial(read, n, None), len(pieces) * outputs, inputs, scheme) for n in numbers]
        rows = self.cut.rows
        cuts = [Cut(slice(rows.start + it * outputs, rows.stop + it * outputs), self.cut.columns) for it in pieces]
        return [it for it in whole for _ in pieces], cuts * len(whole)

    def room(self, checkpoint: Checkpoint, device: torch.device) -> tuple[Packed | None, list[str]]:
        """Where the pieces can stay quantised, or else the paths of those that are saved so and cannot."""
        saved, cuts = self.quantised(checkpoint.keeping_files())
        # The grouped GEMM reads all experts' inputs in their own order, so it cannot follow GPTQ's act-order.
        in_order = all((it.group_of.diff() >= 0).all() for it in saved)
        if len(saved) == len(self.modules()) and in_order and (packed := room_for(saved, cuts, device)) is not None:
            return packed, []
        return None, list(dict.fromkeys(it.path for it in saved))

    def fill(self, weight: Tensor | Packed, checkpoint: Checkpoint) -> None:
        checkpoint, (rows, columns, _) = checkpoint.keeping_files(), self.cut
        if isinstance(weight, Packed):
            pack(*self.quantised(checkpoint), weight)
            return
        if checkpoint.is_by_expert(self.path):
            pieces = (checkpoint.weight(path, rows, columns) for path in self.modules())
        elif checkpoint.fused_quantised(self.fused):
            pieces = (it.dense(cut.rows, cut.columns) for it, cut in zip(*self.quantised(checkpoint), strict=True))
        else:
            pieces = (piece[rows, columns] for piece in self.dense_pieces(checkpoint))
        for own, piece in zip(weight.split(rows.stop - rows.start), pieces, strict=True):
            own.copy_(piece)

    def fill_bias(self, bias: Tensor, checkpoint: Checkpoint) -> None:
        """Of the shards that share the down projection's sum, only the first has its bias."""
        pieces = [
            piece[self.cut.rows] for it in checkpoint.weight(f"{self.fused}_bias") for piece in self.pieces_of(it)
        ]
        bias.copy_(torch.cat(pieces) * (not self.is_down or self.inner.start == 0))
