"""What each kernel means, in plain PyTorch. The GPU's kernels and the CPU's shortcuts are tested against it."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lorax_server import extras
from lorax_server.kernels.batch import Batch, Lora
from lorax_server.kernels.operands import Embedding, Head, Heads, Linear, Norm, Pool
from lorax_server.kernels.packed import Packed
from lorax_server.kernels.twin_extras import rows_with_extras
from lorax_server.tiles import TILE_RANKS, TILE_WIDTH, strip_tiles

Ints = NDArray[np.integer[Any]]

LORA_ROWS = 64  # taken at a time: each of them is multiplied by the bands of all


class Twins:
    """Implements `Kernels`."""

    deterministic = True  # to 1e-4, which is all that is promised on a CPU

    def embed(self, embedding: Embedding, last_tokens: Tensor, pool: Pool, batch: Batch) -> Tensor:
        tokens, (held, hidden), first = batch.rows[:, 0], embedding.table.shape, embedding.first_token == 0
        tokens = torch.where(tokens < 0, last_tokens[(-1 - tokens).clamp(min=0)], tokens).long()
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
            x += embedding.places[batch.rows[:, 1]]
        return x.to(embedding.table.dtype)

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
        if update is not None:
            residual += normed(update, update_norm, pool, batch)
        out.copy_(normed(residual, norm, pool, batch))

    def linear(self, x: Tensor, linear: Linear, pool: Pool, batch: Batch) -> Tensor:
        if isinstance(weight := linear.weight, Packed):
            y = self.product(x if weight.order is None else x[:, weight.order], weight.dense(x.dtype), linear.bias)
        else:
            y = self.product(x, weight, linear.bias)
        if batch.shape.lora is not Lora.NONE:
            self.add_lora(y, x, linear, pool, batch)
        for listed, own in rows_with_extras(len(x), pool, batch.buffer) if batch.shape.vectors else ():
            for site, part in enumerate(y.split(list(linear.widths), 1), linear.module):
                part[listed] = own.adjusted(part[listed], site)
        if linear.activation is None:
            return y
        first, *second = y.float().split(list(linear.widths), 1)
        first = F.silu(first) if linear.activation == "silu" else F.gelu(first, approximate="tanh")
        return (first * second[0] if second else first).to(x.dtype)

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def add_lora(self, y: Tensor, x: Tensor, linear: Linear, pool: Pool, batch: Batch) -> None:
        row_bands, strips = host_bands(batch)
        for start in range(0, len(x), LORA_ROWS):
            rows = slice(start, start + LORA_ROWS)
            add_rows_lora(y[rows], x[rows], linear, pool, row_bands[rows], strips)

    def attend(self, qkv: Tensor, heads: Heads, pool: Pool, batch: Batch) -> Tensor:
        kv, chunks = pool.kv(heads), batch.chunks[: int(batch.counts[3])].tolist()
        live = chunks[-1][0] + chunks[-1][1]
        _, positions, pages, angle_sets = batch.rows[:live].unbind(1)
        queries, keys, values = qkv[:live].unflatten(1, (-1, heads.size)).split([heads.queries, heads.kv, heads.kv], 1)
        angles = heads.rotary[angle_sets, positions]
        queries = rotate(normed(queries, heads.query_norm, pool, batch), angles, heads.turned)
        keys = rotate(normed(keys, heads.key_norm, pool, batch), angles, heads.turned)
        kv[pages, :, :, positions % pool.block_tokens] = torch.stack([keys, values], 1)

        out = qkv.new_zeros(len(qkv), heads.queries, heads.size)
        for row, count, start, page_list in chunks:
            end = start + count
            blocks = kv.index_select(0, batch.tables[page_list : page_list - (-end // kv.shape[3])])
            context = blocks.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None, :, :end]
            visible = None
            if count > 1 or heads.window:
                back = positions[row : row + count, None] - torch.arange(end, device=kv.device)
                visible = (back >= 0) & (back < (heads.window or end))
            asking = queries[None, row : row + count].transpose(1, 2)
            out[row : row + count] = mix(asking, context[0], context[1], visible, heads)[0].transpose(0, 1)
        return out.flatten(1)

    def gather(self, hidden: Tensor, rows: Tensor) -> Tensor:
        return hidden[rows[:, 0]]

    def head_product(self, x: Tensor, head: Head) -> Tensor:
        spare = head.vocab + extras.SPARE_COLUMNS - len(head.weight)
        return F.pad(self.product(x.float(), head.weight.float(), None), (0, spare), value=torch.nan)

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
        return capped(logits, head.cap)


def normed(x: Tensor, norm: Norm | None, pool: Pool, batch: Batch) -> Tensor:
    """Over the last axis. The first is the batch's rows."""
    if norm is None:
        return x

    def apply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        gain = weight.float() + norm.offset if norm.offset else weight.float()
        if bias is None:
            return F.rms_norm(x.float(), weight.shape, gain, norm.eps).to(x.dtype)
        return F.layer_norm(x.float(), weight.shape, gain, bias.float(), norm.eps).to(x.dtype)

    y = apply(x, norm.weight, norm.bias)
    for rows, own in rows_with_extras(len(x), pool, batch.buffer) if batch.shape.vectors else ():
        weight, bias = (own.vector(norm.site, which, x.shape[-1]) for which in (extras.FIRST, extras.SECOND))
        y[rows] = apply(x[rows], norm.weight if weight is None else weight, norm.bias if bias is None else bias)
    return y


def mix(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, heads: Heads) -> Tensor:
    if heads.cap is None:
        return F.scaled_dot_product_attention(queries, keys, values, visible, scale=heads.scale, enable_gqa=True)
    keys, values = (it.float().repeat_interleave(heads.queries // heads.kv, 1) for it in (keys, values))
    scores = capped(queries.float() @ keys.mT * heads.scale, heads.cap)
    return (scores if visible is None else scores.masked_fill(~visible, -torch.inf)).softmax(-1) @ values


def capped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else torch.tanh(x / cap) * cap


def host_bands(batch: Batch) -> tuple[Ints, Ints]:
    """The batch's `row_bands`, and the strips of its bands."""
    row_bands = batch.row_bands.cpu().numpy()
    return row_bands, batch.strips[1 : 1 + row_bands[-1, 1]].cpu().numpy()


def add_rows_lora(y: Tensor, x: Tensor, linear: Linear, pool: Pool, row_bands: Ints, strips: Ints) -> None:
    """`y += x @ A.T @ B.T`, as two products over all these rows' bands, with other rows' bands zeroed in between."""
    first, end = row_bands[0, 0], row_bands[-1, 1]
    for module, part in enumerate(y.split_with_sizes(linear.widths, 1), linear.module):
        bands = first + np.flatnonzero(strips[first:end, module, 0] >= 0)
        if len(bands):
            places, band = strips[bands, module], bands.repeat(TILE_RANKS)
            others = torch.from_numpy((band < row_bands[:, :1]) | (band >= row_bands[:, 1:2])).to(x.device)
            shrunk = F.linear(x, gather_strips(pool, places[:, :2], x.shape[1])).masked_fill_(others, 0)
            part += shrunk @ gather_strips(pool, places[:, 2:], part.shape[1])


def gather_strips(pool: Pool, places: Ints, features: int) -> Tensor:
    """`[strips * 16, features]`"""
    lines = tiles_of(pool, places, features)[:, None] * TILE_RANKS + np.arange(TILE_RANKS)[:, None]
    gathered = pool.pages.view(-1, TILE_WIDTH).index_select(0, torch.from_numpy(lines.ravel()).to(pool.pages.device))
    return gathered.view(len(places) * TILE_RANKS, -1)[:, :features]


def tiles_of(pool: Pool, places: Ints, features: int) -> Ints:
    """`[strips, tiles]` of the pool's tiles, given where each strip starts and the page that it runs into."""
    start, next_page, page_tiles = places[:, :1], places[:, 1:], pool.page_tiles
    tile, room = np.arange(strip_tiles(features)), page_tiles - start % page_tiles
    return np.where(tile < room, start, next_page - room) + tile


def rotate(x: Tensor, angles: Tensor, turned: int) -> Tensor:
    cos, sin = angles[:, None, :, : turned // 2].unbind(2)
    low, high, rest = x.float().split([turned // 2, turned // 2, x.shape[-1] - turned], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).to(x.dtype)
