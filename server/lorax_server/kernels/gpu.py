"""The Triton kernels, assembled into the `Kernels` interface."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lorax_server.kernels.attention.decode import decode
from lorax_server.kernels.attention.prefill import prefill
from lorax_server.kernels.attention.rope import mean_squares, rope_and_store
from lorax_server.kernels.attention.tiles import AttentionTiling, cache_of
from lorax_server.kernels.constants import constants
from lorax_server.kernels.embedding import embed, layer_inputs
from lorax_server.kernels.experts.gemm import grouped_gemm
from lorax_server.kernels.experts.lora import expert_shrink, list_bands
from lorax_server.kernels.experts.routing import combine, route
from lorax_server.kernels.extras import Extras, extras_of
from lorax_server.kernels.head import apply_own_heads, gather, rescale
from lorax_server.kernels.interface import (
    MAX_SLICES,
    DeltaHeads,
    Embedding,
    Head,
    Heads,
    LayerEmbedding,
    Linear,
    Mixture,
    Norm,
    Update,
    Weight,
)
from lorax_server.kernels.launch import Chip, Launcher
from lorax_server.kernels.linear.cublas import cublas_gemm, cublas_gives, prefer_cublaslt
from lorax_server.kernels.linear.dequantise import dense, reorder
from lorax_server.kernels.linear.epilogue import epilogue
from lorax_server.kernels.linear.fp8 import round_inputs
from lorax_server.kernels.linear.gemm import gemm
from lorax_server.kernels.lora.expand import expand, finish
from lorax_server.kernels.lora.shrink import shrink
from lorax_server.kernels.lora.strips import Bands
from lorax_server.kernels.norms import add_norm
from lorax_server.kernels.pooling import fold, label
from lorax_server.kernels.recurrent.scan import scan
from lorax_server.kernels.recurrent.state import net_of
from lorax_server.kernels.recurrent.step import step
from lorax_server.kernels.tuning import PACKED_ROW_TILES, ROW_TILES, Tuning
from lorax_server.layout.batch import Batch, Lora
from lorax_server.layout.extras import SPARE_COLUMNS
from lorax_server.layout.fp8_weight import FP8, Fp8Rows, Fp8Weight
from lorax_server.layout.packed_weight import Packed
from lorax_server.layout.pages import Pool
from lorax_server.layout.tiles import TILE_RANKS


class GemmShape(NamedTuple):
    weight: torch.Size
    biased: bool
    rows: int
    fp8_blocks: int  # 0: the operands are not FP8


class TritonKernels:
    """Implements `Kernels`."""

    def __init__(self, chip: Chip, dtype: torch.dtype, cells: int, device: torch.device) -> None:
        self.launch = Launcher(chip)
        self.tuning, self.dtype = Tuning(chip, dtype), dtype
        self.tickets = torch.zeros(MAX_SLICES * cells, dtype=torch.int32, device=device)
        self.cublas_shapes: set[GemmShape] = set()
        self.deterministic = True

    def admit_cublas(self, linears: Iterable[Linear], row_counts: Sequence[int]) -> list[GemmShape]:
        """Lets cuBLASLt serve each large GEMM in which it gives our bits in every row. Returns the others.

        It also clears `deterministic` if our own kernel's bits differ between small steps and large ones.
        """
        prefer_cublaslt()
        large = [rows for rows in row_counts if rows > self.tuning.small_rows]
        if self.tuning.cublas_rows:
            self.deterministic = not large
            return []
        refused: list[GemmShape] = []
        for linear in linears if large else ():
            x, weight, bias = self.random_operands(linear, max(large))
            ours = self.own_gemm(x, weight, bias)
            self.compare_tiles(x, weight, bias, ours, ROW_TILES)
            if isinstance(linear.weight, Packed):
                apart = self.own_gemm(first_rows(x, ROW_TILES[-1]), dense(self.launch, linear.weight, self.dtype), bias)
                self.compare_tiles(x, linear.weight, bias, apart, {*PACKED_ROW_TILES, *ROW_TILES})
            for rows in large:
                if self.launch.compiling or cublas_gives(ours[:rows], first_rows(x, rows), weight, bias):
                    self.cublas_shapes.add(gemm_shape(linear, rows))
                else:
                    refused.append(gemm_shape(linear, rows))
        self.cublas_shapes.difference_update(refused)
        return refused

    def random_operands(self, linear: Linear, rows: int) -> tuple[Tensor | Fp8Rows, Tensor | Fp8Weight, Tensor | None]:
        """Real weights could be sparse enough to hide the order of the sum."""
        weight = torch.randn(linear.weight.shape, dtype=self.dtype, device=self.tickets.device)
        bias = None if linear.bias is None else torch.randn_like(linear.bias)
        x = weight.new_empty(rows, linear.inputs).normal_(0, linear.inputs**-0.5)
        if not isinstance(linear.weight, Fp8Weight):
            return x, weight, bias
        rounded = Fp8Weight(weight.to(FP8), torch.rand_like(linear.weight.scales))
        return round_inputs(self.launch, x, rounded), rounded, bias

    def compare_tiles(
        self, x: Tensor | Fp8Rows, weight: Weight, bias: Tensor | None, expected: Tensor, tiles: Iterable[int]
    ) -> None:
        for rows in tiles:
            small = self.own_gemm(first_rows(x, rows), weight, bias)
            self.deterministic &= self.launch.compiling or torch.equal(small, expected[:rows])

    def embed(self, embedding: Embedding, last_tokens: Tensor, pool: Pool, batch: Batch) -> Tensor:
        return embed(self.launch, embedding, batch.rows, last_tokens, extras_of(pool, batch.buffer))

    def layer_inputs(
        self, projected: Tensor, embedding: LayerEmbedding, last_tokens: Tensor, pool: Pool, batch: Batch
    ) -> Tensor:
        return layer_inputs(self.launch, projected, embedding, batch.rows, last_tokens, extras_of(pool, batch.buffer))

    def add_norm(
        self, update: Update | None, residual: Tensor, norm: Norm | None, out: Tensor, pool: Pool, batch: Batch
    ) -> None:
        add_norm(self.launch, update, residual, norm, out, vectors_of(pool, batch))

    def linear(self, x: Tensor, linear: Linear, pool: Pool, batch: Batch, factor: Tensor | None = None) -> Tensor:
        if batch.shape.vectors or (linear.activation and not linear.gated):
            y = self.adapted_gemm(x, replace(linear, activation=None), pool, batch)
            return epilogue(self.launch, y, linear, vectors_of(pool, batch), factor)
        return self.adapted_gemm(x, linear, pool, batch)

    def adapted_gemm(self, x: Tensor, linear: Linear, pool: Pool, batch: Batch) -> Tensor:
        launch, tuning, rows, lora = self.launch, self.tuning, len(x), batch.shape.lora
        inputs = self.base_inputs(x, linear.weight)
        bands = None if lora is Lora.NONE else bands_of(linear, pool, batch)
        if bands is not None:
            shrink(launch, x, bands, self.tickets, tuning.shrink(linear, rows, lora))
        if rows > tuning.small_rows:
            return finish(launch, self.large_gemm(inputs, linear), linear, bands, tuning.finish(linear, rows, lora))
        tiling = tuning.gemm(linear, rows, lora)
        if bands is not None and (walk := tuning.expand(linear, rows, lora)):
            terms = expand(launch, rows, linear, bands, tiling.rows, walk)
            return gemm(launch, inputs, self.dtype, linear, tiling, terms=terms)
        return gemm(launch, inputs, self.dtype, linear, tiling, bands)

    def base_inputs(self, x: Tensor, weight: Weight) -> Tensor | Fp8Rows:
        if isinstance(weight, Fp8Weight):
            return round_inputs(self.launch, x, weight)
        return reorder(self.launch, x, weight.order) if isinstance(weight, Packed) and weight.order is not None else x

    def large_gemm(self, x: Tensor | Fp8Rows, linear: Linear) -> Tensor:
        weight, bias, block, rows = linear.weight, linear.bias, self.tuning.cublas_rows, row_count(x)
        if isinstance(weight, Packed):
            if rows <= self.tuning.packed_rows:
                return self.own_gemm(x, weight, bias)
            weight = dense(self.launch, weight, self.dtype)
        if not block and gemm_shape(linear, rows) not in self.cublas_shapes:
            return self.own_gemm(x, weight, bias)
        if self.launch.compiling:
            return self.tickets.new_empty(rows, len(weight), dtype=self.dtype)
        return cublas_gemm(x, weight, bias, self.dtype, block)

    def own_gemm(self, x: Tensor | Fp8Rows, weight: Weight, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
        plain = Linear(weight, bias, (len(weight),), 0)
        return gemm(self.launch, x, self.dtype, plain, self.tuning.gemm(plain, row_count(x), Lora.NONE), out=out)

    def mean_squares(self, qkv: Tensor, heads: Heads) -> Tensor:
        return mean_squares(self.launch, qkv, heads)

    def attend(self, qkv: Tensor, heads: Heads, pool: Pool, batch: Batch, mean_squares: Tensor | None = None) -> Tensor:
        cache, lane, out = (
            cache_of(heads, pool, qkv, self.launch.chip),
            heads.place.lane,
            qkv.new_empty(len(qkv), heads.queries * heads.size),
        )
        # Always with the extras: a second variant could lay out its norms' sums in another order.
        rope_and_store(self.launch, qkv, cache, heads, batch, extras_of(pool, batch.buffer), mean_squares)
        if batch.shape.prompts:
            tiling = self.tuning.prefill_attention(heads)
            prefill_for(tiling)(self.launch, qkv, cache, lane, heads.sinks, batch, out, tiling)
        tiling = self.tuning.decode_attention(heads, len(batch.generated))
        decode(self.launch, qkv, cache, lane, heads.sinks, batch, out, tiling)
        return out

    def delta_rule(self, qkvz: Tensor, ba: Tensor, heads: DeltaHeads, pool: Pool, batch: Batch) -> Tensor:
        net, extras = net_of(qkvz, ba, heads, pool), extras_of(pool, batch.buffer)
        out = qkvz.new_empty(len(qkvz), heads.value_heads * heads.value_size)
        if batch.shape.prompts:
            scan(self.launch, net, heads, batch, extras, out, self.tuning.scan(heads))
        step(self.launch, net, heads, batch, extras, out, self.tuning.delta_step(heads))
        return out

    def experts(
        self, x: Tensor, logits: Tensor, mixture: Mixture, shared: Tensor | None, pool: Pool, batch: Batch
    ) -> Tensor:
        launch, tuning, lora, extras = self.launch, self.tuning, batch.shape.lora, extras_of(pool, batch.buffer)
        tile_rows, cells = tuning.expert_rows(mixture, len(x)), batch.cells * mixture.top_k
        routes = route(launch, logits, mixture, batch, tile_rows)
        listed = None if lora is Lora.NONE else list_bands(launch, routes, mixture, batch, extras)
        for linear, gather_by in ((mixture.gate_up, mixture.top_k), (mixture.down, 0)):
            bands = None
            if listed is not None:
                tiling = tuning.expert_shrink(linear, tile_rows, len(routes.tiles), lora)
                bands = expert_shrink(launch, x, linear, routes, listed, extras, cells, gather_by, tile_rows, tiling)
            x = grouped_gemm(
                launch, x, linear, routes, bands, extras, gather_by, tuning.grouped_gemm(linear, tile_rows, lora)
            )
        return combine(launch, x, shared, routes)

    def fold(self, hidden: Tensor, folds: Tensor, totals: Tensor, out: Tensor) -> None:
        fold(self.launch, hidden, folds, totals, out)

    def label(self, hidden: Tensor, labelled: Tensor, pool: Pool, buffer: Tensor, out: Tensor) -> None:
        label(self.launch, hidden, labelled, extras_of(pool, buffer), out)

    def gather(self, hidden: Tensor, rows: Tensor) -> Tensor:
        return gather(self.launch, hidden, rows)

    def head_gemm(self, x: Tensor, head: Head) -> Tensor:
        logits = x.new_empty(len(x), head.vocab + SPARE_COLUMNS, dtype=torch.float32)
        return self.own_gemm(x, head.weight, None, logits)

    def finish_logits(
        self, logits: Tensor, x: Tensor, rows: Tensor, head: Head, pool: Pool, buffer: Tensor | None
    ) -> Tensor:
        if buffer is not None:
            apply_own_heads(self.launch, x, rows, logits, head.site, extras_of(pool, buffer))
        if head.cap or head.scale != 1:
            rescale(self.launch, logits, head.scale, head.cap or None)
        return logits


def prefill_for(tiling: AttentionTiling) -> Callable[..., None]:
    if not tiling.specialised:
        return prefill
    from lorax_server.kernels.attention.prefill_hopper import hopper_prefill  # other versions of Triton cannot

    return hopper_prefill


def vectors_of(pool: Pool, batch: Batch) -> Extras | None:
    return extras_of(pool, batch.buffer) if batch.shape.vectors else None


def gemm_shape(linear: Linear, rows: int) -> GemmShape:
    blocks = len(linear.weight.scales) if isinstance(linear.weight, Fp8Weight) else 0
    return GemmShape(linear.weight.shape, linear.bias is not None, rows, blocks)


def row_count(x: Tensor | Fp8Rows) -> int:
    return len(x.codes if isinstance(x, Fp8Rows) else x)


def first_rows(x: Tensor | Fp8Rows, rows: int) -> Tensor | Fp8Rows:
    return x.first(rows) if isinstance(x, Fp8Rows) else x[:rows]


def bands_of(linear: Linear, pool: Pool, batch: Batch) -> Bands:
    shrunk = pool.pages.new_empty(len(linear.widths), batch.cells, TILE_RANKS)
    sizes = constants(batch.cells, batch.strips.stride(0), pool.layout.page_tiles)
    return Bands(pool.pages, batch.strips[0, linear.module :], batch.row_adapters, shrunk, *sizes)
