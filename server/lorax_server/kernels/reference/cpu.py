"""What runs on a CPU: the reference kernels, with shortcuts for the two GEMMs that take most of a step."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lorax_server.kernels.interface import Linear
from lorax_server.kernels.reference.kernels import ReferenceKernels
from lorax_server.kernels.reference.lora import host_bands, tiles_of, unpack_a
from lorax_server.layout.batch import Batch, Records
from lorax_server.layout.pages import Pool
from lorax_server.layout.tiles import TILE_RANKS, TILE_WIDTH

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
ONEDNN_ELEMENTS = 1 << 18  # it compiles for each count of rows, which a smaller weight would not repay
FEW_ROWS = range(5, 33)  # oneDNN repacks its second operand, so for these the rows go there and not the weight
SHARING_ROWS = 8  # of a band, on average. With more, the reference's GEMMs are faster


class Cells(NamedTuple):
    """One linear's LoRA work, with a cell for each slice, row and band that has a strip. It holds only addresses."""

    rows: Tensor  # [cells]
    a_tiles: Tensor  # [cells * input tiles]
    foreign: Tensor  # [cells * 16], true for the rows of a strip that are another module's
    # These are in the order of the output's tiles.
    b_cells: Tensor  # the cell of each tile of B
    b_lines: Tensor  # the 16 lines of each of those
    starts: Tensor  # where each tile of the output begins among them


class CpuKernels(ReferenceKernels):
    def __init__(self) -> None:
        self.batch: Batch | None = None
        self.bands: tuple[Records, Records] | None = None  # of the last batch, if it suits the shortcut
        self.cells: dict[int, Cells | None] = {}  # by module. They last until a request joins or leaves

    def gemm(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """torch's own float32 GEMM is MKL's, which on AMD's processors takes up to twice as long as oneDNN's."""
        if not HAS_ONEDNN or x.dtype != torch.float32 or weight.numel() < ONEDNN_ELEMENTS:
            return super().gemm(x, weight, bias)
        y = onednn_gemm(weight, x).T.contiguous() if len(x) in FEW_ROWS else onednn_gemm(x, weight)
        return y if bias is None else y.add_(bias)

    def add_lora(self, y: Tensor, x: Tensor, linear: Linear, pool: Pool, batch: Batch) -> None:
        """In a decode step few rows share a band, so each row takes only its own, and B is read where it lies."""
        if batch is not self.batch:
            self.begin(batch)
        whole_tiles = not any(width % TILE_WIDTH for width in (x.shape[1], *linear.widths))
        if self.bands is None or x.dtype != torch.float32 or not whole_tiles:
            return super().add_lora(y, x, linear, pool, batch)
        if linear.module not in self.cells:
            self.cells[linear.module] = find_cells(linear, pool, *self.bands)
        if cells := self.cells[linear.module]:
            count = cells.rows.shape[0]
            a = pool.pages.view(-1, TILE_RANKS, TILE_WIDTH).index_select(0, cells.a_tiles)
            a *= x.index_select(0, cells.rows).view(-1, 1, TILE_WIDTH)
            shrunk = a.view(count, -1, TILE_RANKS, TILE_WIDTH).sum(1).sum(2)
            shrunk.view(-1).masked_fill_(cells.foreign, 0)
            lines, weights = pool.pages.view(-1, TILE_WIDTH), shrunk.index_select(0, cells.b_cells).view(-1)
            y += F.embedding_bag(cells.b_lines, lines, cells.starts, mode="sum", per_sample_weights=weights).view_as(y)

    def begin(self, batch: Batch) -> None:
        self.batch, (row_adapters, strips) = batch, host_bands(batch)
        if self.bands is None or not all(map(np.array_equal, self.bands, (row_adapters, strips))):
            suits = not batch.shape.prompts and (
                row_adapters["end_band"] - row_adapters["first_band"]
            ).sum() <= SHARING_ROWS * len(strips)
            self.bands, self.cells = (row_adapters.copy(), strips.copy()) if suits else None, {}


def onednn_gemm(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`, by the operator that `torch.compile` uses. The public way copies the weight first."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return result


def find_cells(linear: Linear, pool: Pool, row_adapters: Records, strips: Records) -> Cells | None:
    entries, band = strips[:, linear.module : linear.module + len(linear.widths)], np.arange(len(strips))
    own = (row_adapters["first_band"][:, None] <= band) & (band < row_adapters["end_band"][:, None])
    rows, bands, slices = (own[..., None] & (entries["a"]["start"] >= 0)).nonzero()
    if not len(rows):
        return None
    places, widths = entries[bands, slices], np.array(linear.widths) // TILE_WIDTH
    cell, tile = (np.arange(widths.max()) < widths[slices, None]).nonzero()
    output = (rows * widths.sum() + (widths.cumsum() - widths)[slices])[cell] + tile
    order = output.argsort(kind="stable")
    b_tiles = tiles_of(pool, places["b"], max(linear.widths))[cell, tile][order]
    b_lines = b_tiles[:, None] * TILE_RANKS + np.arange(TILE_RANKS)
    starts = output[order].searchsorted(np.arange(len(row_adapters) * widths.sum())) * TILE_RANKS
    a, foreign = unpack_a(pool, places["a"])
    arrays = rows, tiles_of(pool, a, linear.inputs), foreign, cell[order], b_lines, starts
    return Cells(*(torch.from_numpy(array.ravel()) for array in arrays))
