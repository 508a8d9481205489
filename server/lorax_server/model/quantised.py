"""The formats in which quantised linears are saved, each read as codes, scales and zeros.

Bits and group sizes are taken from the tensors' shapes, since a checkpoint may choose them module by module.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Final

import torch
from torch import Tensor

from lorax_server.errors import UserError
from lorax_server.layout.packed_weight import Coding, decoded, planes_of
from lorax_server.model.quantisation import MXFP4_GROUP, Quantisation

# The last words of the names that stand for a module's weight, and of those that describe activations or KV.
WEIGHT_SUFFIXES: Final = {"qweight", "qzeros", "scales", "g_idx"}
WEIGHT_SUFFIXES.update(f"weight_{it}" for it in ("packed", "scale", "scale_inv", "zero_point", "g_idx", "shape"))
WEIGHT_SUFFIXES.update(
    f"weight_{it}" for it in ("absmax", "quant_map", "nested_absmax", "nested_quant_map", "quant_state")
)
RANGE_SUFFIXES: Final = {"activation_scale", "input_scale", "input_scale_ub", "input_zero_point", "output_scale"}
RANGE_SUFFIXES.update(f"{it}_scale" for it in ("q", "k", "v", "kv", "prob"))
RANGE_SUFFIXES.update(f"{it}_zero_point" for it in "qkv")

# By method: what follows the name of a tensor that is fused over experts, and the word by which it is read.
FUSED_SUFFIXES: Final = {
    "mxfp4": {"_blocks": "blocks", "_scales": "scales"},
    "fp8": {"": "weight", "_scale_inv": "weight_scale_inv"},
    "compressed-tensors": {"_packed": "weight_packed", "_scale": "weight_scale"},
}

AWQ_NIBBLES: Final = [0, 4, 1, 5, 2, 6, 3, 7]  # which nibble of a word holds each of its eight outputs
Read = Callable[[str], Tensor | None]  # a module's tensor, by the last word of its name
ALL: Final = slice(None)


class SavedLinear(ABC):
    """One module. Its files are read only as far as they are asked for."""

    coding: Coding
    group_of: Tensor  # [inputs]

    def __init__(self, path: str, read: Read, outputs: int, inputs: int, scheme: Quantisation) -> None:
        self.path, self.read, self.outputs, self.inputs, self.scheme = path, read, outputs, inputs, scheme
        self.settle()

    @abstractmethod
    def settle(self) -> None:
        """Sets `coding` and `group_of`."""

    @abstractmethod
    def codes(self, rows: slice, columns: slice, device: torch.device) -> Tensor:
        """`[outputs, inputs]` of bytes."""

    @abstractmethod
    def scales_and_zeros(self) -> tuple[Tensor, Tensor]:
        """Both `[outputs, groups]`."""

    def dense(self, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        scales, zeros = (it[rows][:, self.group_of[columns]] for it in self.scales_and_zeros())
        return decoded(self.codes(rows, columns, torch.device("cpu")), self.coding, scales.float(), zeros)

    @property
    def bits(self) -> int:
        return 16 // planes_of(self.coding)

    def words(self, count: int) -> int:
        return -(-count * self.bits // 32)

    def tensor(self, name: str, *shape: int | None, dtype: torch.dtype | None = None) -> Tensor:
        """`None` in the shape is any size, and for `dtype` any floating-point type."""
        if (tensor := self.read(name)) is None:
            raise UserError(f"the model has no tensor {self.path}.{name}; download or save it again")
        fits = tensor.ndim == len(shape) and all(it in (None, n) for it, n in zip(shape, tensor.shape, strict=True))
        typed = tensor.dtype == dtype if dtype else tensor.is_floating_point()
        if not (fits and typed and tensor.numel()):
            raise UserError(
                f"tensor {self.path}.{name} is {tensor.dtype} of shape {list(tensor.shape)}, which does not fit a "
                f"{self.outputs} by {self.inputs} {self.scheme.method} weight; use the config that was saved with it"
            )
        return tensor

    def settle_bits(self, words: int) -> None:
        if words not in (-(-self.inputs // 8), -(-self.inputs // 4)):
            raise UserError(f"{self.path} has {32 * words / self.inputs:.3g} bits a weight; use a model with 4 or 8")
        self.coding = "int8" if words == -(-self.inputs // 4) else "int4"

    def blocks_of(self, length: int, what: str, count: int, stated: tuple[int, ...]) -> Tensor:
        """Which of `count` scales each of `length` inputs or outputs has. A short last block hides their size."""
        sizes = [size for size in stated if count > 1 and -(-length // size) == count]
        if len(sizes) > 1 or (not sizes and length % count):
            raise UserError(
                f"{self.path} has {count} scales for {length} {what}, and quantization_config does not settle how many "
                "share each; use the config that was saved with it, or quantise the model with one size of block"
            )
        return torch.arange(length) // (sizes[0] if sizes else length // count)

    def settle_groups(self, groups: int, index_name: str = "") -> None:
        # Some tools save an index that is empty, all -1 or all 0 for inputs that are in order.
        if index_name and (index := self.read(index_name)) is not None and (index > 0).any():
            self.group_of = self.tensor(index_name, self.inputs, dtype=index.dtype).long()
            if not 0 <= self.group_of.min() <= self.group_of.max() < groups:
                raise UserError(f"tensor {self.path}.{index_name} names groups that have no scale; save it again")
        else:
            self.group_of = self.blocks_of(self.inputs, "inputs", groups, self.scheme.groups)

    def unpacked(self, words: Tensor, span: slice, count: int, device: torch.device | None = None) -> Tensor:
        """`span` of the `count` codes that lie along the last axis of `words`, lowest bits first."""
        (start, stop, _), per_word = span.indices(count), 32 // self.bits
        codes = words[:, start // per_word : -(-stop // per_word)].to(device).contiguous().flatten().view(torch.uint8)
        codes = (torch.stack([codes & 15, codes >> 4], -1) if self.bits == 4 else codes).view(len(words), -1)
        return self.in_order(codes)[:, start % per_word :][:, : stop - start]

    def in_order(self, codes: Tensor) -> Tensor:
        return codes


class Awq(SavedLinear):
    """AutoAWQ's GEMM layout: outputs are packed, and shuffled within each word."""

    def settle(self) -> None:
        self.coding = "int4"
        self.settle_groups(len(self.tensor("scales", None, self.outputs)))

    def in_order(self, codes: Tensor) -> Tensor:
        return codes.view(len(codes), -1, 8)[..., AWQ_NIBBLES].flatten(1)

    def codes(self, rows: slice, columns: slice, device: torch.device) -> Tensor:
        words = self.tensor("qweight", self.inputs, self.words(self.outputs), dtype=torch.int32)
        return self.unpacked(words[columns], rows, self.outputs, device).T

    def scales_and_zeros(self) -> tuple[Tensor, Tensor]:
        scales = self.tensor("scales", None, self.outputs)
        words = self.tensor("qzeros", len(scales), self.words(self.outputs), dtype=torch.int32)
        return scales.T, self.unpacked(words, ALL, self.outputs).T


class Gptq(SavedLinear):
    """Inputs are packed. With act-order, a group is any set of them."""

    def settle(self) -> None:
        self.settle_bits(len(self.tensor("qweight", None, self.outputs, dtype=torch.int32)))
        self.settle_groups(len(self.tensor("scales", None, self.outputs)), "g_idx")

    def codes(self, rows: slice, columns: slice, device: torch.device) -> Tensor:
        words = self.tensor("qweight", None, self.outputs, dtype=torch.int32)
        return self.unpacked(words.T[rows], columns, self.inputs, device)

    def scales_and_zeros(self) -> tuple[Tensor, Tensor]:
        scales = self.tensor("scales", None, self.outputs)
        words = self.tensor("qzeros", len(scales), self.words(self.outputs), dtype=torch.int32)
        return scales.T, self.zero_points(words).T

    def zero_points(self, words: Tensor) -> Tensor:
        """`[groups, outputs]`. See `ZeroPoints` for the ways in which they are stored."""
        stored = self.unpacked(words, ALL, self.outputs)
        # The middle code everywhere is a symmetric model in the second format, even if its config does not say so.
        if self.scheme.zero_points == "exact" or (stored == 1 << self.bits - 1).all():
            return stored
        wrapping = (stored + 1) & (2**self.bits - 1)
        if self.scheme.zero_points == "wrapping":
            return wrapping
        borrowing = self.unpacked(words + (0x11111111 if self.bits == 4 else 0x01010101), ALL, self.outputs)
        if self.scheme.zero_points == "unknown" and not torch.equal(borrowing, wrapping):
            raise UserError(
                f"tensor {self.path}.qzeros has zero points of 0, which GPTQ tools store in different ways (AutoGPTQ "
                "overwrites their neighbours), and config.json does not say which way; if GPTQModel wrote it, add "
                '"meta": {"quantizer": ["gptqmodel:VERSION"]} to quantization_config, and otherwise quantise the '
                "model again with sym=True or in the gptq_v2 format"
            )
        return borrowing


class PackQuantized(SavedLinear):
    """compressed-tensors' integers: inputs are packed, and codes and zeros alike are offset to be unsigned."""

    def settle(self) -> None:
        self.settle_bits(self.tensor("weight_packed", self.outputs, None, dtype=torch.int32).shape[1])
        self.settle_groups(self.scales().shape[1], "weight_g_idx")

    def scales(self) -> Tensor:
        if (scale := self.read("weight_scale")) is not None and scale.numel() == 1:
            return scale.view(1, 1).expand(self.outputs, 1)
        return self.tensor("weight_scale", self.outputs, None)

    def codes(self, rows: slice, columns: slice, device: torch.device) -> Tensor:
        words = self.tensor("weight_packed", self.outputs, None, dtype=torch.int32)
        return self.unpacked(words[rows], columns, self.inputs, device)

    def scales_and_zeros(self) -> tuple[Tensor, Tensor]:
        scales, middle, zeros = self.scales(), 1 << self.bits - 1, self.read("weight_zero_point")
        if zeros is None:
            return scales, torch.tensor(middle).expand_as(scales)
        if zeros.dtype == torch.int8 and zeros.numel() in (1, scales.numel()):  # not every version packs them
            return scales, (zeros.int().reshape(len(zeros), -1) + middle).expand_as(scales)
        words = self.tensor("weight_zero_point", self.words(self.outputs), scales.shape[1], dtype=torch.int32)
        return scales, self.unpacked(words.T, ALL, self.outputs).T


class Fp8(SavedLinear):
    """e4m3, with a scale for the tensor, for each output, or for each block."""

    def settle(self) -> None:
        self.coding = "fp8"
        self.settle_groups(self.scales().shape[1])

    def scales(self) -> Tensor:
        name = "weight_scale" if self.read("weight_scale_inv") is None else "weight_scale_inv"  # both multiply
        if (scale := self.read(name)) is not None and scale.ndim < 2 and scale.numel() in (1, self.outputs):
            return scale.view(-1, 1)
        return self.tensor(name, None, None)

    def input_scale(self) -> float | None:
        """The static one, if the checkpoint asks for that and has calibrated it."""
        name = "input_scale" if self.read("activation_scale") is None else "activation_scale"
        if self.scheme.activations != "static" or (saved := self.read(name)) is None:
            return None
        scale = float(self.tensor(name, *saved.shape).max())
        return scale if 0 < scale < math.inf else None

    def codes(self, rows: slice, columns: slice, device: torch.device) -> Tensor:
        weight = self.tensor("weight", self.outputs, self.inputs, dtype=torch.float8_e4m3fn)
        return weight.view(torch.uint8)[rows, columns].to(device)

    def scales_and_zeros(self) -> tuple[Tensor, Tensor]:
        scales = self.scales()
        scales = scales[self.blocks_of(self.outputs, "outputs", len(scales), self.scheme.block_outputs)]
        return scales, torch.tensor(0).expand_as(scales)


class Mxfp4(SavedLinear):
    """e2m1 codes, two to a byte with the low nibble first, and for each 32 inputs the exponent of a power of two."""

    def settle(self) -> None:
        self.coding = "fp4"
        self.settle_groups(self.exponents().shape[1])

    def exponents(self) -> Tensor:
        return self.tensor("scales", self.outputs, -(-self.inputs // MXFP4_GROUP), dtype=torch.uint8)

    def codes(self, rows: slice, columns: slice, device: torch.device) -> Tensor:
        pairs = self.tensor("blocks", *self.exponents().shape, MXFP4_GROUP // 2, dtype=torch.uint8)[rows].to(device)
        return torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)[:, : self.inputs][:, columns]

    def scales_and_zeros(self) -> tuple[Tensor, Tensor]:
        scales = self.exponents().view(torch.float8_e8m0fnu).float()
        if scales.sum().isnan():
            raise UserError(f"the scales of {self.path} hold NaN; download or save the model again")
        return scales, torch.tensor(0).expand_as(scales)
