"""An FP8 weight that is multiplied by FP8 inputs, on tensor cores that take them. Other FP8 weights are `Packed`.

Each row of the inputs has its own scale for each *block* of inputs, which is all of them or 128, as the weight has.
That scale is a power of two. It costs a float no precision, and it makes the order in which the two scales are applied
immaterial, so that our GEMM and cuBLASLt's can have the same bits.
"""

from dataclasses import dataclass
from typing import Final, NamedTuple

import torch
from torch import Tensor

FP8: Final = torch.float8_e4m3fn
FP8_MAX: Final = 448.0
BLOCK: Final = 128
ALIGNMENT: Final = 16  # of the inputs, for the kernels' loads
# Added to a float32's bits, it carries into the exponent where the mantissa is above FP8_MAX's, which is 1.75 * 2⁸.
CARRY, MAX_EXPONENT = 0x1FFFFF, 8


class Fp8Rows(NamedTuple):
    codes: Tensor  # [rows, inputs]
    scales: Tensor  # [blocks, rows] float32

    def first(self, rows: int) -> "Fp8Rows":
        return Fp8Rows(self.codes[:rows], self.scales[:, :rows].contiguous())

    def dense(self) -> Tensor:
        """Float32."""
        return (self.codes.float().unflatten(1, (len(self.scales), -1)) * self.scales.T[..., None]).flatten(1)


@dataclass(frozen=True)
class Fp8Weight:
    codes: Tensor  # [outputs, inputs]
    scales: Tensor  # [blocks, outputs] float32
    # [1] float32: the inverse of a static scale for the inputs. That scale is a factor of `scales`, and a row's is 1.
    input_gain: Tensor | None = None

    @classmethod
    def empty(cls, outputs: int, inputs: int, blocks: int, static: bool, device: torch.device) -> "Fp8Weight":
        codes, scales = torch.empty(outputs, inputs, dtype=FP8, device=device), torch.empty(blocks, outputs)
        return cls(codes, scales.to(device), torch.empty(1, device=device) if static else None)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    @property
    def blocked(self) -> bool:
        return len(self.scales) > 1

    def dense(self, outputs: slice = slice(None)) -> Tensor:
        """Float32, to be multiplied by `rounded(x).dense()`."""
        return Fp8Rows(self.codes[outputs], self.scales[:, outputs]).dense()

    def rounded(self, x: Tensor) -> Fp8Rows:
        """The inputs that it is multiplied by."""
        blocks = x.float().unflatten(1, (len(self.scales), -1))
        if self.input_gain is None:
            exponents = (blocks.abs().amax(2).view(torch.int32) + CARRY >> 23) - MAX_EXPONENT
            scales = (exponents.clamp(min=1) << 23).view(torch.float32)
            blocks = blocks / scales[..., None]
        else:
            scales, blocks = blocks.new_ones(blocks.shape[:2]), blocks * self.input_gain
        return Fp8Rows(blocks.clamp(-FP8_MAX, FP8_MAX).to(FP8).flatten(1), scales.T.contiguous())
