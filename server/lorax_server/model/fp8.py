"""FP8 linears whose inputs are rounded too, and FP8 weights that are made from dense ones at the start."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from lorax_server.layout.fp8_weight import ALIGNMENT, BLOCK, FP8, FP8_MAX, Fp8Weight
from lorax_server.model.quantisation import Quantisation
from lorax_server.model.quantised import Fp8, SavedLinear
from lorax_server.model.sharding import Cut

MADE_SCHEME = Quantisation("fp8", activations="dynamic")


class MadeFp8(Fp8):
    """From a dense "weight", with a scale for each output."""

    def settle(self) -> None:
        self.coding, self.group_of = "fp8", torch.zeros(self.inputs, dtype=torch.long)

    @cached_property
    def output_scales(self) -> Tensor:
        low, high = self.tensor("weight", self.outputs, self.inputs).aminmax(dim=1, keepdim=True)
        return (torch.maximum(-low, high).float() / FP8_MAX).clamp(min=torch.finfo().tiny)

    def scales(self) -> Tensor:
        return self.output_scales

    def codes(self, rows: slice, columns: slice, device: torch.device) -> Tensor:
        weight = self.tensor("weight", self.outputs, self.inputs)[rows, columns].to(device)
        return (weight / self.scales()[rows].to(device)).to(FP8).view(torch.uint8)


def fp8_room_for(modules: Sequence[SavedLinear], cuts: Sequence[Cut], device: torch.device) -> Fp8Weight | None:
    """`None` unless the checkpoint asks for FP8 inputs, and this cut has one block of scales or whole ones of 128."""
    if not all(isinstance(it, Fp8) and it.scheme.activations for it in modules):
        return None
    groups = torch.stack([it.group_of[cuts[0].columns] for it in modules])
    inputs, starts = groups.shape[1], groups.diff().any(0).nonzero() + 1
    if inputs % (BLOCK if len(starts) else ALIGNMENT) or (starts % BLOCK).any():
        return None
    outputs, static = sum(cut.rows.stop - cut.rows.start for cut in cuts), bool(_static_scale(modules))
    return Fp8Weight.empty(outputs, inputs, inputs // BLOCK if len(starts) else 1, static, device)


def fill_fp8(modules: Sequence[SavedLinear], cuts: Sequence[Cut], into: Fp8Weight) -> None:
    first, width = 0, into.shape[1] // len(into.scales)
    for module, (rows, columns, _) in zip(modules, cuts, strict=True):
        codes = module.codes(rows, columns, into.codes.device)
        own = slice(first, first := first + len(codes))
        into.codes[own] = codes.view(FP8)
        into.scales[:, own] = module.scales_and_zeros()[0][rows][:, module.group_of[columns][::width]].T
    if into.input_gain is not None and (scale := _static_scale(modules)):
        into.scales.mul_(scale)
        into.input_gain.fill_(1 / scale)


def _static_scale(modules: Sequence[SavedLinear]) -> float | None:
    """The modules share their inputs, so the widest range serves them all. Without one, each token has its own."""
    return max(filter(None, (it.input_scale() for it in modules if isinstance(it, Fp8))), default=None)
