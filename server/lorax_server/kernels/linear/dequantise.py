"""Turns packed weights (`packed_weight.py`) into dense ones: a tile at a time inside our GEMM, or whole for cuBLASLt.

Both use `unpack`, so they multiply by the same bits.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.constants import cdiv, constants
from lorax_server.kernels.launch import Chip, Launcher, await_previous, release_next
from lorax_server.layout import packed_weight
from lorax_server.layout.packed_weight import Packed

ZERO_MASK, EXPONENT_SHIFT = tl.constexpr(packed_weight.ZERO_MASK), tl.constexpr(packed_weight.EXPONENT_SHIFT)
CODINGS = "int4", "int8", "fp8", "fp4", "nf4"  # a tuple that is passed to a kernel cannot hold a string
INT4, INT8, FP8, FP4, NF4 = map(tl.constexpr, range(len(CODINGS)))
ROWS, COLUMNS = tl.constexpr(32), tl.constexpr(1024)
NF4_BITS = np.array(packed_weight.NF4_VALUES, np.float32).view(np.uint32)
OWN_NF4_VALUE = tl.constexpr(
    " ".join(f"setp.eq.u32 is, lane, {lane}; selp.b32 own, {bits}, own, is;" for lane, bits in enumerate(NF4_BITS))
)


class Code(NamedTuple):
    """All of a `Packed` but its codes, as a kernel argument."""

    words: Tensor
    CODING: tl.constexpr
    PLANES: tl.constexpr
    PLANE: tl.constexpr
    GROUP: tl.constexpr
    WIDTH: tl.constexpr  # of the codes
    OUTPUTS: tl.constexpr
    PAIRED: tl.constexpr  # whether to work on two 16-bit floats at a time, in assembly


def code_of(weight: Packed, dtype: torch.dtype, chip: Chip) -> Code:
    paired = weight.coding != "int8" and dtype.itemsize == 2 and not triton.knobs.runtime.interpret
    paired &= chip.tensor_cores or weight.coding != "nf4"  # Turing cannot round two floats at once
    layout = constants(
        CODINGS.index(weight.coding),
        weight.planes,
        weight.plane,
        weight.group,
        weight.codes.shape[1],
        len(weight),
        paired,
    )
    return Code(weight.words, *layout)


@triton.constexpr_function
def paired_assembly(bfloat: bool, plane: int) -> str:
    """Four bits set into the mantissa of a power of two, `magic`, are that number plus the code, with no conversion."""
    kind, magic, one = ("bf16x2", "4300", "3F80") if bfloat else ("f16x2", "6400", "3C00")
    return f"""{{
        .reg .b32 code, one, nothing;
        mov.b32 one, 0x{one}{one};
        mov.b32 nothing, 0x80008000;
        shr.u32 code, $1, {4 * plane};
        lop3.b32 code, code, 0x000F000F, 0x{magic}{magic}, 0xEA;
        fma.rn.{kind} code, code, one, $2;
        fma.rn.{kind} $0, code, $3, nothing;
    }}"""


@triton.constexpr_function
def paired_float_assembly(bfloat: bool, plane: int) -> str:
    """An e2m1 code, set where a wider float's exponent meets its mantissa, is its value over a power of two, `big`."""
    kind, shift, big = ("bf16x2", 6, "7E80") if bfloat else ("f16x2", 9, "7400")
    return f"""{{
        .reg .b32 code, sign, big, nothing;
        mov.b32 big, 0x{big}{big};
        mov.b32 nothing, 0x80008000;
        shl.b32 sign, $1, {12 - 4 * plane};
        shr.u32 code, $1, {4 * plane};
        and.b32 code, code, 0x00070007;
        shl.b32 code, code, {shift};
        lop3.b32 code, sign, 0x80008000, code, 0xEA;
        fma.rn.{kind} code, code, big, nothing;
        fma.rn.{kind} $0, code, $2, nothing;
    }}"""


@triton.constexpr_function
def paired_byte_assembly(bfloat: bool, plane: int) -> str:
    """The same for an e4m3 code. In float16, `big` is a factor of the scale, which would otherwise be subnormal."""
    kind, shift = ("bf16x2", 4) if bfloat else ("f16x2", 7)
    moved = f"shl.b32 code, $1, {shift};" if plane == 0 else f"shr.u32 code, $1, {8 - shift};"
    return f"""{{
        .reg .b32 code, sign, big, nothing;
        mov.b32 big, 0x7B807B80;
        mov.b32 nothing, 0x80008000;
        shl.b32 sign, $1, {8 - 8 * plane};
        {moved}
        and.b32 code, code, {0x007F007F << shift};
        lop3.b32 code, sign, 0x80008000, code, 0xEA;
        {"fma.rn.bf16x2 code, code, big, nothing;" if bfloat else ""}
        fma.rn.{kind} $0, code, $2, nothing;
    }}"""


@triton.constexpr_function
def paired_nf4_assembly(bfloat: bool, plane: int) -> str:
    """Each thread of a warp holds one of NF4's values, and a shuffle looks a code up. It reads five bits, so threads
    16 apart hold the same value. ptxas moves the choice of that value out of the loop.
    """
    return f"""{{
        .reg .b32 lane, own, low, high;
        .reg .pred is;
        mov.u32 lane, %laneid;
        and.b32 lane, lane, 15;
        mov.b32 own, 0;
        {OWN_NF4_VALUE.value}
        shr.u32 low, $1, {4 * plane};
        shr.u32 high, $1, {16 + 4 * plane};
        shfl.sync.idx.b32 low, own, low, 31, -1;
        shfl.sync.idx.b32 high, own, high, 31, -1;
        mul.rn.f32 low, low, $2;
        mul.rn.f32 high, high, $3;
        cvt.rn.{"bf16x2" if bfloat else "f16x2"}.f32 $0, high, low;
    }}"""


@triton.jit
def as_scale(exponent: tl.tensor) -> tl.tensor:
    return (exponent & 255) << EXPONENT_SHIFT


@triton.jit
def load_words(code: Code, row: tl.tensor, live: tl.tensor, k: tl.tensor) -> tl.tuple:
    """The rows' words for each plane of the block of codes that starts at input `k`.

    In one load, since Triton leaves a load with fewer elements than threads to a few threads, in several rounds.
    """
    if code.CODING == FP4:
        four = tl.load(code.words + k // (4 * code.PLANE) * code.OUTPUTS + row, live, 0)
        return as_scale(four), as_scale(four >> 8), as_scale(four >> 16), as_scale(four >> 24)
    else:
        COUNT: tl.constexpr = 2 if code.GROUP % (code.PLANES * code.PLANE // 2) == 0 else 4
        group = (k + tl.arange(0, COUNT) * (code.PLANES * code.PLANE // COUNT)) // code.GROUP
        words = tl.load(code.words + group[None, :] * code.OUTPUTS + row[:, None], live[:, None], 0)
        if COUNT == 4:
            even, odd = tl.split(tl.reshape(words, (row.shape[0], 2, 2)))
            even, odd = tl.split(even), tl.split(odd)
            return even[0], odd[0], even[1], odd[1]
        elif code.PLANES == 4:
            first, second = tl.split(words)
            return first, first, second, second
        else:
            return tl.split(words)


@triton.constexpr_function
def nf4_constant(index: int) -> float:
    return packed_weight.NF4_VALUES[index]


@triton.jit
def nf4_value(code: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Chooses among COUNT values by the code's lowest bits, a bit at a time, so that no lookup leaves the registers."""
    if COUNT == 1:
        return tl.full(code.shape, nf4_constant(FIRST), tl.float32)
    else:
        HALF: tl.constexpr = COUNT // 2
        return tl.where((code & HALF) != 0, nf4_value(code, FIRST + HALF, HALF), nf4_value(code, FIRST, HALF))


@triton.jit
def unpack(codes: tl.tensor, words: tl.tuple, code: Code, P: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """[rows, PLANE] weights: plane P of a block of codes."""
    word = words[P][:, None]
    scale, zero = (word & ~ZERO_MASK).to(tl.float32, bitcast=True), word & ZERO_MASK
    BFLOAT: tl.constexpr = tl.bfloat16 == DTYPE
    if code.PAIRED and code.CODING == NF4:
        operands = [codes, word.to(tl.float32, bitcast=True)]
        return tl.inline_asm_elementwise(paired_nf4_assembly(BFLOAT, P), "=r,r,r,r", operands, DTYPE.value, True, 2)
    elif code.CODING == NF4:
        return (nf4_value(codes >> 4 * P, 0, 16) * word.to(tl.float32, bitcast=True)).to(DTYPE)
    elif code.PAIRED and code.CODING == FP4:
        scale = scale.to(DTYPE)
        return tl.inline_asm_elementwise(
            paired_float_assembly(BFLOAT, P), "=r,r,r", [codes, scale], scale.dtype, True, 2
        )
    elif code.PAIRED and code.CODING == FP8:
        scale = (scale if BFLOAT else scale * 256).to(DTYPE)
        return tl.inline_asm_elementwise(
            paired_byte_assembly(BFLOAT, P), "=r,r,r", [codes, scale], scale.dtype, True, 2
        )
    elif code.PAIRED:
        offset = (zero + (0xC300 if BFLOAT else 0xE400)).to(tl.int16).to(DTYPE, bitcast=True)  # -(magic + zero)
        operands = [codes, offset, scale.to(DTYPE)]
        return tl.inline_asm_elementwise(paired_assembly(BFLOAT, P), "=r,r,r,r", operands, offset.dtype, True, 2)
    elif code.CODING == FP4:
        own = codes >> 4 * P
        half = (((own & 8) << 12) | ((own & 7) << 9)).to(tl.int16).to(tl.float16, bitcast=True)
        return (half.to(tl.float32) * 2.0**14 * scale.to(DTYPE).to(tl.float32)).to(DTYPE)
    elif code.CODING == INT4:
        return ((((codes >> 4 * P) & 15) - zero).to(tl.float32) * scale.to(DTYPE).to(tl.float32)).to(DTYPE)
    elif code.CODING == INT8:
        return ((((codes >> 8 * P) & 255) - zero).to(tl.float32) * scale).to(DTYPE)
    else:
        # Moved into a float16's fields, an e4m3 is worth a 256th of itself. Only Ada and later could convert it.
        high = codes << 8 if P == 0 else codes
        half = ((high & -0x8000) | ((high & 0x7F00) >> 1)).to(tl.int16).to(tl.float16, bitcast=True)
        return (half.to(tl.float32) * (scale * 256).to(DTYPE).to(tl.float32)).to(DTYPE)


@triton.jit
def dense_kernel(codes: tl.tensor, code: Code, out: tl.tensor, K: tl.constexpr, PDL: tl.constexpr) -> None:
    row, lane = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, code.PLANE)[None, :]
    live, at = row < code.OUTPUTS, row.to(tl.int64)[:, None]
    tile = tl.load(codes + at * code.WIDTH + tl.program_id(0) * code.PLANE + lane, live[:, None], 0)
    k = tl.program_id(0) * code.PLANES * code.PLANE
    words = load_words(code, row, live, k)
    await_previous(PDL)
    release_next(PDL)
    for p in tl.static_range(code.PLANES):
        column = k + p * code.PLANE + lane
        weights = unpack(tile, words, code, p, out.dtype.element_ty)
        tl.store(out + at * K + column, weights, live[:, None] & (column < K))


def dense(launch: Launcher, weight: Packed, dtype: torch.dtype) -> Tensor:
    """`Packed.dense`"""
    out = weight.codes.new_empty(weight.shape, dtype=dtype)
    grid = (weight.codes.shape[1] // weight.plane, cdiv(len(weight), ROWS.value))
    launch(dense_kernel, grid, codes=weight.codes, code=code_of(weight, dtype, launch.chip), out=out, K=weight.inputs)
    return out


@triton.jit
def reorder_kernel(x: tl.tensor, order: tl.tensor, out: tl.tensor, K: tl.constexpr, PDL: tl.constexpr) -> None:
    start, column = tl.program_id(1) * K, tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    source = tl.load(order + column, column < K, 0)
    await_previous(PDL)
    release_next(PDL)
    tl.store(out + start + column, tl.load(x + start + source), column < K)


def reorder(launch: Launcher, x: Tensor, order: Tensor) -> Tensor:
    """`x[:, order]`"""
    out = torch.empty_like(x)
    launch(reorder_kernel, (cdiv(len(order), COLUMNS.value), len(x)), x=x, order=order, out=out, K=len(order))
    return out
