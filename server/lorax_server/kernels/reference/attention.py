"""Attention over paged KV."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lorax_server.kernels.interface import Heads, Norm, RopeTables
from lorax_server.kernels.reference.extras import gains, normed
from lorax_server.layout.batch import Batch
from lorax_server.layout.fp8_weight import FP8_MAX
from lorax_server.layout.pages import Pool


def attend(qkv: Tensor, heads: Heads, pool: Pool, batch: Batch, mean_squares: Tensor | None) -> Tensor:
    chunks, columns, place = batch.host["chunks"], heads.columns, heads.place
    kv, block = pool.kv(place, heads.kv, heads.size), pool.layout.block_tokens
    live = int(chunks[-1]["first_row"] + chunks[-1]["rows"])
    positions, rope_sets = batch.column("position")[:live], batch.column("long_rope")[:live]

    def by_head(first: int, count: int, stride: int = heads.size) -> Tensor:
        return qkv[:live, first:].unfold(1, heads.size, stride)[:, :count]

    def prepared(x: Tensor, norm: Norm | None, which: int) -> Tensor:
        if norm is None or mean_squares is None:
            return rotate(normed(x, norm, pool, batch), heads.rope, rope_sets, positions)
        scale = (mean_squares[:live, which, None] + norm.eps).rsqrt()
        spanned = (x.flatten(1).float() * scale * gains(norm, live, pool, batch)).to(x.dtype)
        return rotate(spanned.view(x.shape), heads.rope, rope_sets, positions)

    queries = prepared(by_head(0, heads.queries, columns.query_stride), heads.query_norm, 0)
    if heads.rope and heads.rope.query_gains is not None:
        queries = queries * heads.rope.query_gains[positions, None, None]
    queries = queries.to(qkv.dtype)
    if columns.keys is not None and columns.values is not None:
        keys, values = prepared(by_head(columns.keys, heads.kv), heads.key_norm, 1), by_head(columns.values, heads.kv)
        if heads.norms_values and heads.key_norm:
            values = F.rms_norm(values.float(), (heads.size,), eps=heads.key_norm.eps)
        page_lists = torch.tensor(batch.host["rows"]["page_lists"][:live, place.group], device=kv.device)
        pages = batch.tables[page_lists + positions // block * place.lanes + place.lane]
        stored = torch.stack([keys, values.float()], 1)
        if heads.kv_scales is not None:
            stored = (stored / heads.kv_scales[:, None, None]).clamp(-FP8_MAX, FP8_MAX)
        kv[pages, :, :, positions % block] = stored.to(kv.dtype)

    out = qkv.new_zeros(len(qkv), heads.queries, heads.size)
    for row, count, start, lists in chunks.tolist():
        end, oldest = start + count, max(start - heads.window + 1, 0) if heads.window else 0
        first, last = (lists[place.group] + it // block * place.lanes + place.lane for it in (oldest, end - 1))
        blocks = kv.index_select(0, batch.tables[first : last + 1 : place.lanes])
        context = blocks.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None, :, oldest % block :][..., : end - oldest, :]
        if heads.kv_scales is not None:
            context = (context.float() * heads.kv_scales.view(2, 1, 1, 1, 1)).to(qkv.dtype)
        visible = None
        if count > 1:
            back = positions[row : row + count, None] - torch.arange(oldest, end, device=kv.device)
            visible = (back >= 0) & (back < (heads.window or end))
        asking = queries[None, row : row + count].transpose(1, 2)
        out[row : row + count] = mix(asking, context[0], context[1], visible, heads)[0].transpose(0, 1)
    if columns.gates is not None:
        out[:live] *= by_head(columns.gates, heads.queries, columns.query_stride).float().sigmoid()
    return out.flatten(1)


def rotate(x: Tensor, rope: RopeTables | None, sets: Tensor, positions: Tensor) -> Tensor:
    """In float32."""
    rotated = x.to(torch.float32, copy=True)
    if rope is not None:
        cos, sin = rope.angles[sets, positions][:, None].unbind(2)
        low, high = (rotated[..., first : first + cos.shape[-1]] for first in (0, rope.rotary_dim // 2))
        low[:], high[:] = low * cos - high * sin, high * cos + low * sin
    return rotated


def mix(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, heads: Heads) -> Tensor:
    # On a GPU, torch's fused kernels are slow to load.
    if heads.cap is None and heads.sinks is None and not queries.is_cuda:
        return F.scaled_dot_product_attention(queries, keys, values, visible, scale=heads.scale, enable_gqa=True)
    keys, values = (it.float().repeat_interleave(heads.queries // heads.kv, 1) for it in (keys, values))
    scores = capped(queries.float() @ keys.mT * heads.scale, heads.cap)
    if visible is not None:
        scores.masked_fill_(~visible, -torch.inf)
    if heads.sinks is not None:
        scores = torch.cat([scores, heads.sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., : keys.shape[2]] @ values


def capped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else torch.tanh(x / cap) * cap
