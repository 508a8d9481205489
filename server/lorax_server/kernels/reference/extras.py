"""Reads adapters' extras out of the pool, and applies the norms whose weights they may replace."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lorax_server.kernels.interface import Norm
from lorax_server.layout import extras
from lorax_server.layout.batch import ROW_ADAPTER, ROW_ADAPTERS_AT, Batch, field_offset, ints_in
from lorax_server.layout.pages import Pool


@dataclass(frozen=True)
class OwnExtras:
    """One adapter's. A `layer` is `extras.EMBEDDING` or `extras.HEAD`."""

    pool: Pool
    buffer: Tensor
    record: int

    def field(self, index: int) -> int:
        return int(self.buffer[self.record + index])

    def read(self, line_field: int, rows: int | Tensor, features: int) -> Tensor:
        """The first so many rows of an array, or those listed."""
        return self.read_from(self.field(line_field), rows, features)

    def read_from(self, first_line: int, rows: int | Tensor, features: int) -> Tensor:
        device, per_row, per_page = self.buffer.device, extras.lines(features), self.pool.pages.shape[1] // extras.LINE
        rows = torch.arange(rows, device=device) if isinstance(rows, int) else rows
        line = first_line + rows[:, None] * per_row + torch.arange(per_row, device=device)
        line = self.buffer[self.record - 1 - line // per_page].long() * per_page + line % per_page
        return self.pool.pages.view(-1, extras.LINE)[line].flatten(1)[:, :features]

    def vector(self, site: int, which: int, features: int) -> Tensor | None:
        field = extras.VECTORS + 2 * site + which
        return self.read(field, 1, features)[0] if self.field(field) >= 0 else None

    def adjusted(self, y: Tensor, site: int) -> Tensor:
        gain, shift = (self.vector(site, which, y.shape[1]) for which in (extras.FIRST, extras.SECOND))
        wide = y.float() if gain is None else y.float() + y.float() * gain
        return (wide if shift is None else wide + shift).to(y.dtype)

    def row_ids(self, layer: int) -> Tensor | None:
        if (count := self.field(layer + extras.ROW_COUNT)) <= 0:
            return None
        lines = self.read(layer + extras.ROW_IDS, -(-count // extras.LINE_IDS), extras.LINE)
        return lines.view(torch.int32)[:, : extras.LINE_IDS].flatten()[:count].long()

    def factors(self, layer: int, hidden: int, columns: int) -> tuple[Tensor, Tensor] | None:
        if (rank := self.field(layer + extras.RANK)) <= 0:
            return None
        return self.read(layer + extras.BY_FEATURE, rank, hidden), self.read(layer + extras.BY_TOKEN, rank, columns)

    def expert_factors(self, at: int, slice_: int, expert: int, inputs: int, outputs: int) -> tuple[Tensor, ...]:
        """One expert's A and its B transposed, or nothing."""
        fields = self.buffer[self.record + at + slice_ * extras.EXPERT_INTS :][: extras.EXPERT_INTS]
        rank, *arrays = fields.cpu().numpy().view(extras.EXPERT_FACTORS).tolist()[0]
        sizes = zip(arrays, (inputs, outputs), strict=True) if rank > 0 else ()
        return tuple(self.read_from(line + expert * stride, rank, features) for (line, stride), features in sizes)


def rows_with_extras(rows: Tensor | int, pool: Pool, buffer: Tensor) -> Iterator[tuple[Tensor, OwnExtras]]:
    """For each adapter that has extras, which of the batch's first so many rows, or of those listed, are its."""
    rows = torch.arange(rows, device=buffer.device) if isinstance(rows, int) else rows
    records = buffer[ROW_ADAPTERS_AT + ints_in(ROW_ADAPTER) * rows + field_offset(ROW_ADAPTER, "extras")]
    for record in set(records.tolist()) - {0}:
        yield (records == record).nonzero()[:, 0], OwnExtras(pool, buffer, record)


def own_values(base: Tensor, site: int, rows: int, pool: Pool, batch: Batch) -> Tensor:
    """Float32 `[rows, features]`: the base's vector, or that of each row's adapter."""
    values = base.float().repeat(rows, 1)
    for listed, own in rows_with_extras(rows, pool, batch.buffer) if batch.shape.vectors else ():
        if (vector := own.vector(site, extras.FIRST, len(base))) is not None:
            values[listed] = vector.float()
    return values


def gains(norm: Norm, rows: int, pool: Pool, batch: Batch) -> Tensor:
    return own_values(norm.weight, norm.site, rows, pool, batch) + norm.offset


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
