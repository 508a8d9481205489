"""Tile shapes for each kernel, as measured on H100 and H200 with `benchmarks/forward.py`, cut down to fit other chips.

A linear's tiles decide only its speed. Attention's tiles also decide the order of its sums, so they depend on the chip
and the model, and never on the batch.
"""

import torch
import triton

from lorax_server.kernels.attention.tiles import AttentionTiling, padded_size
from lorax_server.kernels.constants import cdiv, next_power_of_2
from lorax_server.kernels.experts.lora import ExpertShrinkTiling
from lorax_server.kernels.interface import DeltaHeads, ExpertLinear, Heads, Linear, Mixture
from lorax_server.kernels.launch import Chip
from lorax_server.kernels.linear.gemm import GemmTiling
from lorax_server.kernels.linear.slices import column_tiles
from lorax_server.kernels.lora.expand import FinishTiling
from lorax_server.kernels.lora.shrink import ShrinkTiling, chunk_width
from lorax_server.kernels.lora.strips import Walk
from lorax_server.kernels.recurrent.scan import ScanTiling
from lorax_server.kernels.recurrent.step import StepTiling
from lorax_server.layout.batch import MAX_SPLITS, PREFILL_ROWS, Lora
from lorax_server.layout.fp8_weight import BLOCK, Fp8Weight
from lorax_server.layout.packed_weight import Packed
from lorax_server.layout.tiles import TILE_RANKS

SMALL_ROWS = 64  # above it cuBLASLt is faster than our GEMM
ROW_TILES = 16, 32, SMALL_ROWS
PACKED_ROWS = 256  # up to here, unpacking a weight for each tile of rows beats writing it out for cuBLASLt
PACKED_ROW_TILES = 8, 16  # of the narrow GEMMs, which use other instructions than wide ones
# Without tensor cores our GEMM is slow beyond a few rows. cuBLASLt then takes blocks of one size, so that a
# row's bits do not depend on the size of a large step.
PLAIN_SMALL_ROWS, PLAIN_CUBLAS_ROWS = 16, 128
LONG_INPUTS = 8192  # of a linear such as the MLP's last, whose few programs each have a long way to go
CROWDED_REGISTERS = 128  # so that eight programs of two warps fit on an SM
# Left alone, ptxas saves registers by waiting for each of NF4's shuffles before it starts the next.
NF4_REGISTERS = 128
HEAVY_SHRINKS = {1: (64, 2, 256, 4), 2: (64, 4, 128, 4), 3: (128, 4, 64, 8)}  # slices: rows, strips, depth, warps
EXPERT_ROW_TILES = (8, 16), (24, 32), (48, 64)  # up to so many pairs for each expert, on average: a tile's rows
SPECIALISED_KEYS = {64: 128, 128: 128, 256: 64}  # in a tile of `prefill_hopper.py`, by the head's size
GLUON_VERSION = "3.6."  # of Triton. That kernel's language is experimental, and changes from one version to the next
SPARE_SHARED_BYTES = 8192  # for barriers, indices and changes of layout


def row_tile(rows: int) -> int:
    return next((tile for tile in ROW_TILES if rows <= tile), SMALL_ROWS)


def narrow_nf4_gemm(linear: Linear, tiling: GemmTiling, share: int) -> GemmTiling:
    """For steps without LoRA. With it, these tiles gain nothing for one adapter, and lose a sixth for many."""
    tiling = tiling._replace(stages=min(tiling.stages, 3 if linear.gated else 4), registers=NF4_REGISTERS)
    if share == 1 and linear.inputs > LONG_INPUTS:  # with the rows first, twice the warps share the look-ups
        return tiling._replace(rows_first=True, warps=4)
    if share <= 4 and tiling.rows == PACKED_ROW_TILES[0]:  # twice the programs spread more evenly, and still fit
        return tiling._replace(columns=16, warps=1)
    return tiling


class Tuning:
    def __init__(self, chip: Chip, dtype: torch.dtype) -> None:
        self.chip = chip
        self.itemsize = dtype.itemsize
        self.small_rows = SMALL_ROWS if chip.tensor_cores else PLAIN_SMALL_ROWS
        self.packed_rows = PACKED_ROWS if chip.tensor_cores else PLAIN_SMALL_ROWS
        self.cublas_rows = None if chip.tensor_cores else PLAIN_CUBLAS_ROWS

    def room(self, width: int, share: int = 1) -> int:
        """How deep operands of this total width can be buffered, with `share` programs on an SM."""
        return (self.chip.shared_bytes - SPARE_SHARED_BYTES) // share // (width * self.itemsize)

    def fit(self, width: int, depth: int, stages: int, share: int = 1) -> tuple[int, int]:
        """The largest depth and number of stages, up to those given, that there is room for."""
        room = self.room(width, share)
        while depth > TILE_RANKS and depth * min(stages, 3) > room:
            depth //= 2
        return depth, max(min(stages, room // depth), 1)

    def walk(self, width: int, bands: int, buffers: int, share: int = 1) -> Walk:
        depth, buffers = self.fit(width, bands * TILE_RANKS, buffers, share)
        return Walk(depth // TILE_RANKS, buffers)

    def gemm(self, linear: Linear, rows: int, lora: Lora) -> GemmTiling:
        tiling = self.wide_gemm(linear, rows, lora)
        if not isinstance(linear.weight, Fp8Weight):
            return tiling
        # The same bytes in a stage. On Hopper every tile must have 64 rows or columns for `wgmma`, since `mma` sums FP8
        # with more bits.
        depth = tiling.depth * self.itemsize
        if not linear.weight.blocked:
            return tiling._replace(depth=depth)
        if rows > SMALL_ROWS:  # a block's sum needs as many registers again as the total
            return tiling._replace(columns=min(tiling.columns, 128), depth=BLOCK, stages=min(tiling.stages, 4))
        return tiling._replace(depth=BLOCK, stages=max(min(tiling.stages * depth // BLOCK, 10), 1))

    def wide_gemm(self, linear: Linear, rows: int, lora: Lora) -> GemmTiling:
        """For inputs in the activations' type."""
        packed = linear.weight if isinstance(linear.weight, Packed) else None
        if not self.chip.tensor_cores:
            tile, depth = 4 if rows <= 4 else 16, 32 if packed is None else packed.plane
            return GemmTiling(tile, 32, depth, 1, 4, False, False, tail=Walk(1, 1))
        tma = self.chip.hopper and linear.inputs * self.itemsize % 16 == 0
        if rows > SMALL_ROWS and packed is None:
            columns = 256 if self.chip.hopper and self.itemsize == 2 else 64
            return GemmTiling(128, columns, *self.fit(128 + columns, 64, 4), 8, True, tma)
        tile, sides = row_tile(rows), 1 + linear.gated
        # Unpacking is bound by instructions. Narrow tiles use every SM, and synchronous `mma` in place of `wgmma`.
        columns = 32 if packed is not None and tile == 16 else 64
        # All programs must be resident at once: a second wave would read the weights with most of the chip idle.
        programs = column_tiles(linear.output_widths, columns)
        wanted = cdiv(programs, self.chip.sms)
        share = min(wanted, 8 if columns == 32 else 2)
        # Short buffers let a third program in. They pay only where that leaves no second wave, as in Qwen2-7B's MLP.
        lean = wanted == 3 and linear.gated and packed is None and tile < 64 and self.room(tile + 128, 3) >= 3 * 64
        if lean:
            tiling = GemmTiling(tile, 64, 64, 3, 4, False, tma)
        elif packed is None:
            # With LoRA, its kernels need their share of the SM's memory too.
            stages = 5 if share > 1 else 9 if linear.inputs > LONG_INPUTS and lora is Lora.NONE else 6
            tiling = GemmTiling(tile, 64, *self.fit(tile + 64 * sides, 128, stages, share), 4, False, tma)
        else:
            tile = next((narrow for narrow in PACKED_ROW_TILES if rows <= narrow), tile)
            tiling = self.packed_gemm(linear, packed, tile, columns, share, lora)
            if packed.coding == "nf4" and columns == 32 and lora is Lora.NONE:
                tiling = narrow_nf4_gemm(linear, tiling, share)
        if lora is Lora.NONE or self.expand(linear, rows, lora):
            return tiling
        bands, buffers = (2, 2) if lora is Lora.FEW else (2, 3) if lean else (4, 3) if share > 1 else (8, 4)
        tail = self.walk((tile + columns) * sides, bands, buffers, share)
        # Where half the SMs would be idle, two programs share the rows, and each walks only its own rows' bands.
        if lora is Lora.MANY and tile == SMALL_ROWS and packed is None and 2 * programs <= self.chip.sms:
            stages = min(tiling.stages, 6 if linear.inputs > LONG_INPUTS else 4)
            tiling = tiling._replace(rows=SMALL_ROWS // 2, stages=stages)
        return tiling._replace(tail=tail, early=lora is Lora.FEW and packed is None)

    def packed_gemm(
        self, linear: Linear, packed: Packed, tile: int, columns: int, share: int, lora: Lora
    ) -> GemmTiling:
        """Without TMA: each of its loads brings its own barriers, which take more instructions than the unpacking."""
        registers = CROWDED_REGISTERS if share > 4 else None
        if lora is not Lora.NONE:  # shrink needs room beside it, where it runs long or three programs leave none
            share = share * (2 if linear.inputs > LONG_INPUTS else 1) + (share == 3)
        # A stage holds a plane of codes with its words, and the inputs of every plane in those codes.
        buffers = self.room(tile * packed.planes + columns * (1 + linear.gated) * 9 // 8, share) // packed.plane
        stages = max(min(buffers + (columns == 32), 8), 1)  # narrow GEMMs keep one stage in registers
        return GemmTiling(tile, columns, packed.plane, stages, columns // 16, False, False, registers=registers)

    def shrink(self, linear: Linear, rows: int, lora: Lora) -> ShrinkTiling:
        slices, chunks = len(linear.widths), cdiv(linear.inputs, chunk_width(linear.inputs))
        tile = row_tile(rows)
        if not self.chip.tensor_cores:
            split = rows <= SMALL_ROWS
            return ShrinkTiling(16, 2, 32, 1, 4, self.chip.sms if split else 4, split, rows_first=False)
        if tile == 16 and lora is Lora.FEW and isinstance(linear.weight, Packed):  # lean, to fit among its programs
            return ShrinkTiling(
                16, 1, *self.fit(32, 128, 6, share=2), 4, chunks * cdiv(slices, 3), split=True, rows_first=False
            )
        if rows <= SMALL_ROWS:
            wanted = (64, 5) if tile > 16 else (256, 3) if lora is Lora.FEW else (128, 3)
            depth, stages = self.fit(tile + 64, *wanted, share=1 if wanted[0] == 256 else 2)
            programs = chunks * cdiv(slices, 4) if lora is Lora.FEW else self.chip.sms
            return ShrinkTiling(tile, 4, depth, stages, 4, programs, split=True, rows_first=False)
        if lora is Lora.FEW:
            if rows > 2048:
                return ShrinkTiling(32, 4, *self.fit(32 + 64, 128, 4), 4, 4, split=False, rows_first=False)
            return ShrinkTiling(64, 4, *self.fit(64 + 64, 128, 3, 2), 4, 2 * chunks, split=True, rows_first=False)
        if rows > 1024:
            return ShrinkTiling(128, 8, *self.fit(128 + 128, 64, 4), 8, 2 * slices, split=False, rows_first=True)
        if lora is Lora.HEAVY:  # tiles that grow with the slices, so that the busy programs make one wave
            tile, strips, depth, warps = HEAVY_SHRINKS[min(slices, 3)]
            depth, stages = self.fit(tile + strips * TILE_RANKS, depth, 4)
            return ShrinkTiling(tile, strips, depth, stages, warps, 48, split=False, rows_first=True)
        if linear.inputs > LONG_INPUTS:
            return ShrinkTiling(64, 2, *self.fit(64 + 32, 64, 4), 4, 2 * self.chip.sms, True, rows_first=True)
        return ShrinkTiling(64, 2, *self.fit(64 + 32, 256, 4), 4, 16 * slices, split=False, rows_first=True)

    def expand(self, linear: Linear, rows: int, lora: Lora) -> Walk | None:
        """Where there is one, expand runs beside the base GEMM, on SMs that it leaves idle."""
        half_idle = 2 * column_tiles(linear.widths, 64) <= self.chip.sms and not linear.gated
        if lora is not Lora.MANY or rows > 32 or not half_idle or not self.chip.tensor_cores:
            return None
        return self.walk(row_tile(rows) + 64, 8, 3, share=3)

    def finish(self, linear: Linear, rows: int, lora: Lora) -> FinishTiling:
        if lora is Lora.NONE:
            return FinishTiling(4, 512, 4)
        if not self.chip.tensor_cores:
            return FinishTiling(32, 64, 4, Walk(1, 1))
        if lora is Lora.FEW:
            return FinishTiling(16, 128, 4, Walk(1, 1), span=8, held=(1, 0))  # a deeper walk costs registers
        if linear.gated:  # two sums leave no registers for a larger tile
            return FinishTiling(64, 64, 4, self.walk(256, 2, 2, share=2))
        # Sixteen bands of shrink's results, and three stages of B and of the base GEMM's result.
        if rows > 1024 and self.room(1) >= 256 * (128 + 3 * 64) + 3 * 128 * 64:
            return FinishTiling(128, 64, 8, Walk(2, 3), span=16, held=(4, 16))
        return FinishTiling(64, 128, 4, self.walk(192, 2, 3, share=2))

    def prefill_attention(self, heads: Heads) -> AttentionTiling:
        size = padded_size(heads)
        if not self.chip.tensor_cores:
            return AttentionTiling(32 if size <= 128 else 16, 16, 1, 8)
        plain = heads.size in SPECIALISED_KEYS and self.itemsize == 2 and heads.kv_scales is None
        if plain and self.chip.capability == 90 and triton.__version__.startswith(GLUON_VERSION):
            return AttentionTiling(PREFILL_ROWS, SPECIALISED_KEYS[size], 2, 4, specialised=True)
        # One program's sums for a head of 512 would not fit in registers, so two programs take half the values each.
        if size > 256 and self.itemsize == 2 and self.room(size) >= 64 + 3 * 32:
            return AttentionTiling(64, 32, 2, 4, value_blocks=2)
        for rows, keys, warps in ((128, 128, 8), (128, 64, 8), (64, 32, 4)):
            # The queries, and two stages each of keys and values. Wider sums would not fit in registers.
            if rows + 4 * keys <= self.room(size) and rows * size * self.itemsize <= 32768:
                return AttentionTiling(rows, keys, 3, warps)
        return AttentionTiling(16, 16, 2 if self.room(size) >= 5 * 16 else 1, 4)

    def decode_attention(self, heads: Heads, rows: int) -> AttentionTiling:
        """`rows` is the most generated rows that the step may have."""
        sharing, size = next_power_of_2(heads.queries // heads.kv), padded_size(heads)
        if not self.chip.tensor_cores:
            tiling = AttentionTiling(sharing, 16, 1, 4)
        elif size > 256 and self.room(size) >= max(sharing, 16) + 3 * 64:  # few programs, so each is wide
            tiling = AttentionTiling(max(sharing, 16), 64, 2, 8)
        else:
            tiling = AttentionTiling(max(sharing, 16), min(64, max(16384 // (size * self.itemsize), 16)), 2, 4)
        programs = min(max(4 * rows, 2 * MAX_SPLITS), 512)
        # Deeper buffers pay where there are too few programs to hide a load, or where a tile has half the bytes.
        if self.chip.capability == 90 and size <= 256 and (rows <= 16 or heads.kv_scales is not None):
            tiling, programs = tiling._replace(stages=5), max(programs, 8 * MAX_SPLITS)
        return tiling._replace(programs=programs, reduced=8 if rows <= 16 else 4)

    def scan(self, heads: DeltaHeads) -> ScanTiling:
        """A stage holds a tile's queries, keys and values, and its two square matrices."""
        values = min(max(next_power_of_2(heads.value_size), 16), 64)
        return ScanTiling(values, 2 if self.room(2 * heads.key_size + values + 2 * 64) >= 3 * 64 else 1, 4)

    def delta_step(self, heads: DeltaHeads) -> StepTiling:
        return StepTiling(4)

    def expert_rows(self, mixture: Mixture, rows: int) -> int:
        """Of a tile of one expert's pairs."""
        mean = rows * mixture.top_k / mixture.experts
        largest = 64 if isinstance(mixture.gate_up.weight, Packed) or not self.chip.hopper else 128
        return next((tile for most, tile in EXPERT_ROW_TILES if mean <= most), largest)

    def grouped_gemm(self, linear: ExpertLinear, tile: int, lora: Lora) -> GemmTiling:
        sides, weight = linear.slices, linear.weight
        tail = Walk(0 if lora is Lora.NONE else 1 if lora is Lora.FEW else 2, 1)
        if isinstance(weight, Packed):
            buffers = self.room(tile * weight.planes + 64 * sides * 9 // 8, 3) // weight.plane
            return GemmTiling(tile, 64, weight.plane, max(min(buffers, 4), 1), 4, False, False, tail)
        tma = self.chip.hopper and weight.shape[1] * self.itemsize % 16 == 0
        if tile > SMALL_ROWS:  # LoRA's terms need as many registers again as the GEMM's sums
            columns = (256 if lora is Lora.NONE else 128) // sides
            share = 1 if lora is Lora.NONE else 2
            tiling = GemmTiling(tile, columns, *self.fit(tile + columns * sides, 64, 4, share), 8, True, tma, tail)
            return tiling._replace(registers=None if lora is Lora.NONE else CROWDED_REGISTERS)
        # With LoRA, short buffers let in more programs, whose loads go on while one of them looks up its factors.
        depth, share = (128, 2) if lora is Lora.NONE or tile > ROW_TILES[0] else (64, 3)
        return GemmTiling(tile, 64, *self.fit(tile + 64 * sides, depth, 4, share), 4, False, tma, tail)

    def expert_shrink(self, linear: ExpertLinear, tile: int, tiles: int, lora: Lora) -> ExpertShrinkTiling:
        if tile > SMALL_ROWS:
            strips = 2 if lora is Lora.FEW else 4
            depth, stages = self.fit(tile + strips * TILE_RANKS, 64, 4, share=2)
            return ExpertShrinkTiling(strips, depth, stages, 8, programs=1, rows_first=True)
        programs = 1 if lora is Lora.FEW else min(cdiv(2 * self.chip.sms, tiles), 4)
        depth, stages = self.fit(tile + 64, 128, 5, share=2)
        return ExpertShrinkTiling(4, depth, stages, 4, programs, rows_first=False)
