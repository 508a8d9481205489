"""The Triton kernels, assembled into the `Kernels` interface."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from lorax_server.extras import SPARE_COLUMNS
from lorax_server.kernels.adjust import adjust
from lorax_server.kernels.arguments import constants
from lorax_server.kernels.attention import attend
from lorax_server.kernels.batch import Batch, Lora
from lorax_server.kernels.embedding import embed
from lorax_server.kernels.expand import expand, finish
from lorax_server.kernels.head import apply_own_heads, cap, gather
from lorax_server.kernels.launch import Chip, Launcher
from lorax_server.kernels.matmul import matmul
from lorax_server.kernels.norms import add_norm
from lorax_server.kernels.operands import Embedding, Head, Heads, Linear, Norm, Pool
from lorax_server.kernels.packed import Packed
from lorax_server.kernels.paged import Extras, extras_of
from lorax_server.kernels.shrink import shrink
from lorax_server.kernels.strips import Bands
from lorax_server.kernels.tuning import PACKED_ROW_TILES, ROW_TILES, Tuning
from lorax_server.kernels.unpack import dense, reorder
from lorax_server.tiles import TILE_RANKS

Product = tuple[torch.Size, bool, int]  # weight shape, whether there is a bias, rows


class TritonKernels:
    """Implements `Kernels`."""

    def __init__(self, chip: Chip, dtype: torch.dtype, cells: int, device: torch.device) -> None:
        self.launch = Launcher(chip)
        self.tuning, self.dtype = Tuning(chip, dtype), dtype
        self.tickets = torch.zeros(3 * cells, dtype=torch.int32, device=device)
        self.library_products: set[Product] = set()
        self.deterministic = True

    def admit_library(self, linears: Iterable[Linear], row_counts: Sequence[int]) -> list[Product]:
        """Lets cuBLAS serve each large product in which it gives our bits in every row. Returns the others.

        It also clears `deterministic` if our own kernel's bits differ between small steps and large ones.
        """
        if "Cublaslt" not in str(torch.backends.cuda.preferred_blas_library()):
            torch.backends.cuda.preferred_blas_library("cublaslt")
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)  # no split sums
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)
        large = [rows for rows in row_counts if rows > self.tuning.small_rows]
        if self.tuning.library_rows:
            self.deterministic = not large
            return []
        refused: list[Product] = []
        for linear in linears if large else ():
            # Random operands, since real weights could be sparse enough to hide the order of the sum.
            weight = torch.randn(linear.weight.shape, dtype=self.dtype, device=self.tickets.device)
            bias = None if linear.bias is None else torch.randn_like(linear.bias)
            x = weight.new_empty(max(large), linear.inputs).normal_(0, linear.inputs**-0.5)
            ours = self.own_product(x, weight, bias)
            self.compare_tiles(x, weight, bias, ours, ROW_TILES)
            if isinstance(linear.weight, Packed):
                apart = self.own_product(x[: ROW_TILES[-1]], dense(self.launch, linear.weight, self.dtype), bias)
                self.compare_tiles(x, linear.weight, bias, apart, {*PACKED_ROW_TILES, *ROW_TILES})
            for rows in large:
                if self.launch.compiling or torch.equal(F.linear(x[:rows], weight, bias), ours[:rows]):
                    self.library_products.add(product_of(linear, rows))
                else:
                    refused.append(product_of(linear, rows))
        self.library_products.difference_update(refused)
        return refused

    def compare_tiles(
        self, x: Tensor, weight: Tensor | Packed, bias: Tensor | None, expected: Tensor, tiles: Iterable[int]
    ) -> None:
        for rows in tiles:
            small = self.own_product(x[:rows], weight, bias)
            self.deterministic &= self.launch.compiling or torch.equal(small, expected[:rows])

    def embed(self, embedding: Embedding, last_tokens: Tensor, pool: Pool, batch: Batch) -> Tensor:
        return embed(self.launch, embedding, batch.rows, last_tokens, extras_of(pool, batch.buffer))

    def add_norm(
        self,
        update: Tensor | None,
        update_norm: Norm | None,
        residual: Tensor,
        norm: Norm,
        out: Tensor,
        pool: Pool,
        batch: Batch,
    ) -> None:
        add_norm(self.launch, update, update_norm, residual, norm, out, vectors_of(pool, batch))

    def linear(self, x: Tensor, linear: Linear, pool: Pool, batch: Batch) -> Tensor:
        if batch.shape.vectors or (linear.activation and not linear.gated):
            y = self.adapted_product(x, replace(linear, activation=None), pool, batch)
            return adjust(self.launch, y, linear, vectors_of(pool, batch))
        return self.adapted_product(x, linear, pool, batch)

    def adapted_product(self, x: Tensor, linear: Linear, pool: Pool, batch: Batch) -> Tensor:
        launch, tuning, rows, lora = self.launch, self.tuning, len(x), batch.shape.lora
        order = linear.weight.order if isinstance(linear.weight, Packed) else None
        inputs = x if order is None else reorder(launch, x, order)
        bands = None if lora is Lora.NONE else bands_of(linear, pool, batch)
        if bands is not None:
            shrink(launch, x, bands, self.tickets, tuning.shrink(linear, rows, lora))
        if rows > tuning.small_rows:
            return finish(launch, self.large_product(inputs, linear), linear, bands, tuning.finish(linear, rows, lora))
        tiling = tuning.matmul(linear, rows, lora)
        if bands is not None and (walk := tuning.expand(linear, rows, lora)):
            return matmul(launch, inputs, linear, tiling, terms=expand(launch, rows, linear, bands, tiling.rows, walk))
        return matmul(launch, inputs, linear, tiling, bands)

    def large_product(self, x: Tensor, linear: Linear) -> Tensor:
        weight, bias, block = linear.weight, linear.bias, self.tuning.library_rows
        if isinstance(weight, Packed):
            if len(x) <= self.tuning.packed_rows:
                return self.own_product(x, weight, bias)
            weight = dense(self.launch, weight, x.dtype)
        if not block and product_of(linear, len(x)) not in self.library_products:
            return self.own_product(x, weight, bias)
        if self.launch.compiling:
            return x.new_empty(len(x), len(weight))
        return in_blocks(x, weight, bias, block) if block else F.linear(x, weight, bias)

    def own_product(self, x: Tensor, weight: Tensor | Packed, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
        plain = Linear(weight, bias, (len(weight),), 0)
        return matmul(self.launch, x, plain, self.tuning.matmul(plain, len(x), Lora.NONE), out=out)

    def attend(self, qkv: Tensor, heads: Heads, pool: Pool, batch: Batch) -> Tensor:
        tilings = self.tuning.prompt_attention(heads), self.tuning.part_attention(heads)
        return attend(self.launch, qkv, pool.kv(heads), heads, batch, vectors_of(pool, batch), *tilings)

    def gather(self, hidden: Tensor, rows: Tensor) -> Tensor:
        return gather(self.launch, hidden, rows)

    def head_product(self, x: Tensor, head: Head) -> Tensor:
        logits = x.new_empty(len(x), head.vocab + SPARE_COLUMNS, dtype=torch.float32)
        return self.own_product(x, head.weight, None, logits)

    def finish_logits(
        self, logits: Tensor, x: Tensor, rows: Tensor, head: Head, pool: Pool, buffer: Tensor | None
    ) -> Tensor:
        if buffer is not None:
            apply_own_heads(self.launch, x, rows, logits, head.site, extras_of(pool, buffer))
        if head.cap:
            cap(self.launch, logits, head.cap)
        return logits


def in_blocks(x: Tensor, weight: Tensor, bias: Tensor | None, block: int) -> Tensor:
    """The library's product, with every call of the same shape."""
    padded = F.pad(x, (0, 0, 0, -len(x) % block)) if len(x) % block else x
    out = x.new_empty(len(padded), len(weight))
    for rows, into in zip(padded.split(block), out.split(block), strict=True):
        torch.mm(rows, weight.T, out=into) if bias is None else torch.addmm(bias, rows, weight.T, out=into)
    return out[: len(x)]


def vectors_of(pool: Pool, batch: Batch) -> Extras | None:
    return extras_of(pool, batch.buffer) if batch.shape.vectors else None


def product_of(linear: Linear, rows: int) -> Product:
    return linear.weight.shape, linear.bias is not None, rows


def bands_of(linear: Linear, pool: Pool, batch: Batch) -> Bands:
    shrunk = pool.pages.new_empty(len(linear.widths), batch.cells, TILE_RANKS)
    sizes = constants(batch.cells, batch.strips.stride(0), pool.page_tiles)
    return Bands(pool.pages, batch.strips[0, linear.module :], batch.row_bands, shrunk, *sizes)
