"""bitsandbytes' NF4, which QLoRA trains on: read from a checkpoint, or made from dense weights at the start.

A weight is flattened, and then cut into blocks that share a scale. So a block may run from one output into the next.
"""

import json
import math
from abc import abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from lorax_server.errors import UserError
from lorax_server.layout.packed_weight import NF4_VALUES
from lorax_server.model.quantised import SavedLinear

BLOCK = 64  # bitsandbytes' default


class Blocks(SavedLinear):
    block: int

    def settle(self) -> None:
        self.coding = "nf4"
        self.group_of = torch.arange(self.inputs) // math.gcd(self.inputs, self.block)

    @abstractmethod
    def block_scales(self) -> Tensor:
        """Float32."""

    def scales_and_zeros(self) -> tuple[Tensor, Tensor]:
        starts = torch.arange(0, self.outputs * self.inputs, math.gcd(self.inputs, self.block))
        scales = self.block_scales()[starts // self.block].view(self.outputs, -1)
        return scales, torch.tensor(0).expand_as(scales)


class Nf4(Blocks):
    """Two codes to a byte, with the high nibble first. *Nested* scales are themselves quantised, to 8 bits."""

    def settle(self) -> None:
        try:
            state = json.loads(self.tensor("weight_quant_state", None, dtype=torch.uint8).numpy().tobytes())
            self.block, shape = int(state["blocksize"]), state["shape"]
            self.nested = None
            if "nested_offset" in state:
                self.nested = int(state["nested_blocksize"]), float(state["nested_offset"])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"cannot read the quant_state of {self.path} ({error!r}); save the model again") from error
        if shape != [self.outputs, self.inputs] or min(self.block, self.nested[0] if self.nested else 1) < 1:
            raise UserError(
                f"{self.path} was quantised with shape {shape} in blocks of {self.block}, but the model's config.json "
                f"implies {[self.outputs, self.inputs]}; use the config that was saved with these weights"
            )
        if not torch.allclose(self.tensor("weight_quant_map", 16).float(), torch.tensor(NF4_VALUES)):
            raise UserError(f"the quant_map of {self.path} does not hold NF4's values; save the model again")
        super().settle()

    def block_scales(self) -> Tensor:
        blocks = -(-self.outputs * self.inputs // self.block)
        if self.nested is None:
            return self.tensor("weight_absmax", blocks).float()
        (size, offset), codes = self.nested, self.tensor("weight_absmax", blocks, dtype=torch.uint8).long()
        scales = self.tensor("weight_nested_absmax", -(-blocks // size)).float().repeat_interleave(size)[:blocks]
        return self.tensor("weight_nested_quant_map", 256).float()[codes] * scales + offset

    def codes(self, rows: slice, columns: slice, device: torch.device) -> Tensor:
        count, storage = self.outputs * self.inputs, self.read("weight")
        dtype = torch.uint8 if storage is None else storage.dtype  # `bnb_4bit_quant_storage` only retypes the bytes
        saved = self.tensor("weight", -(-count // (2 * dtype.itemsize)), 1, dtype=dtype)
        pairs = saved.flatten().view(torch.uint8).to(device)
        return torch.stack([pairs >> 4, pairs & 15], -1).flatten()[:count].view(self.outputs, -1)[rows, columns]


class MadeNf4(Blocks):
    """From a dense "weight", as transformers loads it with `load_in_4bit` and no double quantisation."""

    block = BLOCK

    def blocks(self, device: torch.device | None = None) -> Tensor:
        weight = self.tensor("weight", self.outputs, self.inputs).to(device).flatten()
        return F.pad(weight, (0, -len(weight) % BLOCK)).view(-1, BLOCK)

    def block_scales(self) -> Tensor:
        return self.blocks().abs().amax(1).float()

    def codes(self, rows: slice, columns: slice, device: torch.device) -> Tensor:
        blocks, values = self.blocks(device), torch.tensor(NF4_VALUES, device=device)
        scaled = blocks * blocks.abs().amax(1, keepdim=True).float().clamp(min=1e-38).reciprocal()
        scaled = scaled.flatten()[: self.outputs * self.inputs].view(self.outputs, -1)[rows, columns]
        return torch.bucketize(scaled.contiguous(), (values[:-1] + values[1:]) / 2, out_int32=True).byte()
