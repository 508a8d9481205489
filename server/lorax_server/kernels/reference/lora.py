"""LoRA, from the strips in the pool."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lorax_server.kernels.interface import Linear
from lorax_server.layout.batch import PLACE, STRIPS, Batch, Records
from lorax_server.layout.pages import Pool
from lorax_server.layout.tiles import QUARTER_RANKS, QUARTERS, TILE_RANKS, TILE_WIDTH, strip_tiles

LORA_ROWS = 64  # taken at a time: each of them is multiplied by the bands of all


def host_bands(batch: Batch) -> tuple[Records, Records]:
    """The batch's `row_adapters`, and the strips of its bands as `[bands, modules]`."""
    rows = batch.host["row_adapters"]
    return rows, batch.strips[1 : 1 + rows["end_band"][-1]].cpu().numpy().view(STRIPS)[..., 0]


def add_lora(y: Tensor, x: Tensor, linear: Linear, pool: Pool, batch: Batch) -> None:
    row_adapters, strips = host_bands(batch)
    for start in range(0, len(x), LORA_ROWS):
        rows = slice(start, start + LORA_ROWS)
        add_rows_lora(y[rows], x[rows], linear, pool, row_adapters[rows], strips)


def add_rows_lora(y: Tensor, x: Tensor, linear: Linear, pool: Pool, rows: Records, strips: Records) -> None:
    """`y += x @ A.T @ B.T`, as two GEMMs over all these rows' bands, with other rows' bands zeroed in between."""
    first, end = rows["first_band"][:, None], rows["end_band"][:, None]
    low, high = first[0, 0], end[-1, 0]
    for module, outputs in enumerate(y.split_with_sizes(linear.widths, 1), linear.module):
        bands = low + np.flatnonzero(strips[low:high, module]["a"]["start"] >= 0)
        if len(bands):
            places, band = strips[bands, module], bands.repeat(TILE_RANKS)
            a, foreign = unpack_a(pool, places["a"])
            others = torch.from_numpy((band < first) | (band >= end) | foreign.ravel()).to(x.device)
            shrunk = F.linear(x, gather_strips(pool, a, x.shape[1])).masked_fill_(others, 0)
            outputs += shrunk @ gather_strips(pool, places["b"], outputs.shape[1])


def unpack_a(pool: Pool, places: Records) -> tuple[Records, NDArray[np.bool_]]:
    """Strips of A as `PLACE`s, and `[strips, 16]` of whether a row is another module's."""
    page, quarters = np.divmod(places["page_and_quarters"], 1 << QUARTERS)
    unpacked = np.stack([places["start"], page * pool.layout.page_tiles], 1).view(PLACE)[:, 0]
    return unpacked, (quarters[:, None] >> np.arange(TILE_RANKS) // QUARTER_RANKS) % 2 == 0


def gather_strips(pool: Pool, places: Records, features: int) -> Tensor:
    """`[strips * 16, features]`"""
    lines = tiles_of(pool, places, features)[:, None] * TILE_RANKS + np.arange(TILE_RANKS)[:, None]
    gathered = pool.pages.view(-1, TILE_WIDTH).index_select(0, torch.from_numpy(lines.ravel()).to(pool.pages.device))
    return gathered.view(len(places) * TILE_RANKS, -1)[:, :features]


def tiles_of(pool: Pool, places: Records, features: int) -> NDArray[np.integer[Any]]:
    """`[strips, tiles]` of the pool's tiles."""
    start, next_page, page_tiles = places["start"][:, None], places["next_page"][:, None], pool.layout.page_tiles
    tile, room = np.arange(strip_tiles(features)), page_tiles - start % page_tiles
    return np.where(tile < room, start, next_page - room) + tile
