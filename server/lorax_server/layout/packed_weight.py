"""How a quantised weight lies in memory, whatever format it was saved in.

A weight is `(code - zero) * scale`, where a *group* of consecutive inputs shares one zero and one scale.

Codes are 16-bit integers that hold one code from each of 4 or 2 *planes*. A plane is a run of consecutive inputs within
one group, so a shift and a mask turn a tile of integers into a tile of weights in their own order, and the GEMM
sums them as it would sum dense weights.

A *word* is a group's scale as a float32 whose lowest 9 bits hold the zero. That leaves 16-bit scales exact.
In "fp4", a group is a plane, has no zero, and has a power of two as its scale. A word holds four groups' exponents.
In "nf4", a code chooses one of `NF4_VALUES`, and a word is the whole float32 scale.
"""

import math
from dataclasses import dataclass
from typing import Final, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Coding = Literal["int4", "int8", "fp8", "fp4", "nf4"]

WIDEST_PLANE: Final = 64
NARROWEST_PLANE: Final = 16  # one step of the tensor cores
ZERO_MASK: Final = 511
EXPONENT_SHIFT: Final = 23  # in a float32
FP4_VALUES: Final = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # of e2m1 codes. Bit 3 is the sign
# fmt: off
NF4_VALUES: Final = (  # QLoRA's quantiles of a normal distribution
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)
# fmt: on


@dataclass(frozen=True)
class Packed:
    codes: Tensor  # [outputs, padded inputs / planes] int16
    words: Tensor  # [groups, outputs] int32
    coding: Coding
    group: int
    inputs: int
    order: Tensor | None = None  # [inputs] int32: the input that each column is for, where groups are not runs of them

    @classmethod
    def empty(
        cls, outputs: int, inputs: int, coding: Coding, group: int, order: Tensor | None, device: torch.device
    ) -> "Packed":
        """A `group` of 0 is all the inputs."""
        block = math.gcd(group, WIDEST_PLANE) * planes_of(coding)
        padded = -(-inputs // block) * block
        codes = torch.empty(outputs, padded // planes_of(coding), dtype=torch.int16, device=device)
        inputs_per_word = block if coding == "fp4" else group or padded
        words = torch.empty(-(-padded // inputs_per_word), outputs, dtype=torch.int32, device=device)
        return cls(codes, words, coding, group or padded, inputs, None if order is None else order.int().to(device))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.codes), self.inputs))

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.words.nbytes

    @property
    def planes(self) -> int:
        return planes_of(self.coding)

    @property
    def plane(self) -> int:
        return math.gcd(self.group, WIDEST_PLANE)

    def fill(self, first: int, codes: Tensor, scales: Tensor, zeros: Tensor) -> None:
        """From output `first` on. `codes` are `[outputs, inputs]` bytes, and the other two `[outputs, groups]`."""
        rows = slice(first, first + len(codes))
        padded = F.pad(codes, (0, self.codes.shape[1] * self.planes - self.inputs))
        planes = padded.reshape(len(codes), -1, self.planes, self.plane)
        halves = planes[:, :, ::2] | planes[:, :, 1::2] << 4 if self.planes == 4 else planes
        self.codes[rows].view(torch.uint8).view(len(codes), -1, self.plane, 2).copy_(halves.transpose(2, 3))
        words = scales.float().contiguous().view(torch.int32)
        if self.coding == "fp4":
            words = F.pad(words >> EXPONENT_SHIFT, (0, -words.shape[1] % 4)).byte().view(torch.int32)
        elif self.coding != "nf4":
            words = (words + ZERO_MASK // 2) & ~ZERO_MASK | zeros.int()
        self.words[:, rows] = F.pad(words, (0, len(self.words) - words.shape[1])).T

    def dense(self, dtype: torch.dtype, outputs: slice = slice(None)) -> Tensor:
        """What the kernels multiply by, with columns in `order`."""
        halves = self.codes[outputs].view(torch.uint8).unflatten(1, (-1, self.plane, 2)).transpose(2, 3)
        codes = (torch.stack([halves & 15, halves >> 4], 3) if self.planes == 4 else halves).flatten(1)
        words = self.words.T[outputs]
        if self.coding == "fp4":
            words = words.flatten().contiguous().view(torch.uint8).view(len(words), -1).int() << EXPONENT_SHIFT
        words = words[:, torch.arange(self.inputs, device=codes.device) // self.group]
        scales = (words if self.coding == "nf4" else words & ~ZERO_MASK).view(torch.float32)
        if self.coding in ("int4", "fp4"):  # they multiply in `dtype`, for speed
            scales = scales.to(dtype).float()
        elif self.coding == "fp8":  # likewise. Its scales are so small that they could be subnormal in float16
            scales = (scales * 256).to(dtype).float() / 256
        return decoded(codes[:, : self.inputs], self.coding, scales, words & ZERO_MASK).to(dtype)


def planes_of(coding: Coding) -> int:
    return 4 if coding in ("int4", "fp4", "nf4") else 2


def decoded(codes: Tensor, coding: Coding, scales: Tensor, zeros: Tensor) -> Tensor:
    if coding == "nf4":
        return torch.tensor(NF4_VALUES, device=codes.device)[codes.long()] * scales
    if coding == "fp4":
        values = torch.tensor(FP4_VALUES, device=codes.device)
        return torch.cat([values, -values])[codes.long()] * scales
    return ((codes.view(torch.float8_e4m3fn) if coding == "fp8" else codes).float() - zeros) * scales
