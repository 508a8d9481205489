"""The reference kernels, assembled into the `Kernels` interface."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lorax_server.kernels.interface import (
    DeltaHeads,
    Embedding,
    Head,
    Heads,
    LayerEmbedding,
    Linear,
    Mixture,
    Norm,
    Update,
)
from lorax_server.kernels.reference.attention import attend, capped
from lorax_server.kernels.reference.experts import experts, gated
from lorax_server.kernels.reference.extras import normed, rows_with_extras
from lorax_server.kernels.reference.lora import add_lora
from lorax_server.kernels.reference.pooling import fold, label
from lorax_server.kernels.reference.recurrent import delta_rule
from lorax_server.layout import extras
from lorax_server.layout.batch import Batch, Lora
from lorax_server.layout.fp8_weight import Fp8Weight
from lorax_server.layout.packed_weight import Packed
from lorax_server.layout.pages import Pool

WIDENED_ELEMENTS = 1 << 24  # of a weight that is dequantised or widened to float32 at a time


class ReferenceKernels:
    """Implements `Kernels`."""

    deterministic = True  # to 1e-4, which is all that is promised on a CPU

    def embed(self, embedding: Embedding, last_tokens: Tensor, pool: Pool, batch: Batch) -> Tensor:
        tokens, (held, hidden), first = tokens_of(batch, last_tokens), embedding.table.shape, embedding.first_token == 0
        index = tokens - embedding.first_token
        x = embedding.table[index % held].float().masked_fill((index // held != 0)[:, None], 0)
        for rows, own in rows_with_extras(len(x), pool, batch.buffer):
            if (ids := own.row_ids(extras.EMBEDDING)) is not None:
                replaced = rows[torch.isin(tokens[rows], ids)]
                places = torch.searchsorted(ids, tokens[replaced])
                x[replaced] = own.read(extras.EMBEDDING + extras.ROWS, places, hidden).float() * first
            if first and (factors := own.factors(extras.EMBEDDING, hidden, embedding.vocab + extras.SPARE_COLUMNS)):
                x[rows] += factors[1][:, tokens[rows]].T.float() @ factors[0].float()
            x[rows] = own.adjusted(x[rows], embedding.site)
        x *= embedding.scale
        if first and embedding.places is not None:
            x += embedding.places[batch.column("position")]
        return x.to(embedding.table.dtype)

    def layer_inputs(
        self, projected: Tensor, embedding: LayerEmbedding, last_tokens: Tensor, pool: Pool, batch: Batch
    ) -> Tensor:
        shape = len(projected), -1, len(embedding.norm.weight)
        x = normed(projected.view(shape).float() * embedding.projected_scale, embedding.norm, pool, batch)
        own = embedding.table[tokens_of(batch, last_tokens)].view(shape).float() * embedding.table_scale
        return ((x + own) * 0.5**0.5).to(projected.dtype)

    def add_norm(
        self, update: Update | None, residual: Tensor, norm: Norm | None, out: Tensor, pool: Pool, batch: Batch
    ) -> None:
        if update is not None:
            total = residual.float().add_(normed(update.change, update.norm, pool, batch), alpha=update.scale)
            residual.copy_(total if update.output_scale is None else total * update.output_scale)
        out.copy_(normed(residual, norm, pool, batch))

    def linear(self, x: Tensor, linear: Linear, pool: Pool, batch: Batch, factor: Tensor | None = None) -> Tensor:
        if isinstance(weight := linear.weight, Packed):
            inputs, bias = x if weight.order is None else x[:, weight.order], linear.bias
            blocks = row_blocks(weight.shape)
            y = torch.cat(
                [self.gemm(inputs, weight.dense(x.dtype, it), None if bias is None else bias[it]) for it in blocks], 1
            )
        elif isinstance(weight, Fp8Weight):
            inputs = weight.rounded(x).dense()
            y = torch.cat([self.gemm(inputs, weight.dense(it), None) for it in row_blocks(weight.shape)], 1)
            y = (y if linear.bias is None else y + linear.bias).to(x.dtype)
        else:
            y = self.gemm(x, weight, linear.bias)
        if batch.shape.lora is not Lora.NONE:
            self.add_lora(y, x, linear, pool, batch)
        for listed, own in rows_with_extras(len(x), pool, batch.buffer) if batch.shape.vectors else ():
            for site, outputs in enumerate(y.split(list(linear.widths), 1), linear.module):
                outputs[listed] = own.adjusted(outputs[listed], site)
        if linear.activation is None:
            return y
        first, *second = y.split(list(linear.widths), 1)
        return gated(first, second[0] if second else factor, linear.activation).to(x.dtype)

    def gemm(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def add_lora(self, y: Tensor, x: Tensor, linear: Linear, pool: Pool, batch: Batch) -> None:
        add_lora(y, x, linear, pool, batch)

    def mean_squares(self, qkv: Tensor, heads: Heads) -> Tensor:
        queries, keys, _ = qkv.float().square().split([heads.queries * heads.size, *[heads.kv * heads.size] * 2], 1)
        return torch.stack([queries.mean(1), keys.mean(1)], 1)

    def attend(self, qkv: Tensor, heads: Heads, pool: Pool, batch: Batch, mean_squares: Tensor | None = None) -> Tensor:
        return attend(qkv, heads, pool, batch, mean_squares)

    def delta_rule(self, qkvz: Tensor, ba: Tensor, heads: DeltaHeads, pool: Pool, batch: Batch) -> Tensor:
        return delta_rule(qkvz, ba, heads, pool, batch)

    def experts(
        self, x: Tensor, logits: Tensor, mixture: Mixture, shared: Tensor | None, pool: Pool, batch: Batch
    ) -> Tensor:
        return experts(x, logits, mixture, shared, pool, batch, self.gemm)

    def fold(self, hidden: Tensor, folds: Tensor, totals: Tensor, out: Tensor) -> None:
        fold(hidden, folds, totals, out)

    def label(self, hidden: Tensor, labelled: Tensor, pool: Pool, buffer: Tensor, out: Tensor) -> None:
        label(hidden, labelled, pool, buffer, out)

    def gather(self, hidden: Tensor, rows: Tensor) -> Tensor:
        return hidden[rows[:, 0]]

    def head_gemm(self, x: Tensor, head: Head) -> Tensor:
        logits = x.new_full((len(x), head.vocab + extras.SPARE_COLUMNS), torch.nan, dtype=torch.float32)
        for block in [slice(len(head.weight))] if x.dtype == torch.float32 else row_blocks(head.weight.shape):
            logits[:, block] = self.gemm(x.float(), head.weight[block].float(), None)
        return logits

    def finish_logits(
        self, logits: Tensor, x: Tensor, rows: Tensor, head: Head, pool: Pool, buffer: Tensor | None
    ) -> Tensor:
        x, width, dtype = x.float(), x.shape[1], x.dtype
        for listed, own in () if buffer is None else rows_with_extras(rows[:, 0], pool, buffer):
            if (ids := own.row_ids(extras.HEAD)) is not None:
                replacements = own.read(extras.HEAD + extras.ROWS, len(ids), width)
                logits[listed[:, None], ids] = F.linear(x[listed], replacements.float())
            if factors := own.factors(extras.HEAD, width, logits.shape[1]):
                logits[listed] += F.linear(x[listed], factors[0].float()).to(dtype).float() @ factors[1].float()
            logits[listed] = own.adjusted(logits[listed], head.site)
        return capped(logits if head.scale == 1 else logits * head.scale, head.cap)


def tokens_of(batch: Batch, last_tokens: Tensor) -> Tensor:
    tokens = batch.column("token")
    return torch.where(tokens < 0, last_tokens[(-1 - tokens).clamp(min=0)], tokens)


def row_blocks(shape: torch.Size) -> list[slice]:
    rows, each = shape[0], max(WIDENED_ELEMENTS // shape[1], 1)
    return [slice(first, min(first + each, rows)) for first in range(0, rows, each)]
