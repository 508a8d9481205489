"""How LoRA factors lie in pool pages. The loader writes this layout and the kernels read it.

A *tile* is 16 ranks by 64 features: `[16, 64]` of A or of B transposed, zero-padded both ways. Each
rank's row is then a whole cache line, which is what lets a kernel gather from many tiles at full speed.
A *strip* is the run of tiles that holds 16 ranks of one module's A or B. A factor of rank r is
ceil(r / 16) strips, lowest ranks first.

Where a module's last strips would be half empty or more, it shares them with other modules of the same widths. Each
has a half or a quarter of every tile's rows, the same in A and in B. Kernels still multiply by whole tiles: shrink
gives zeros for the rows of the other modules, so their B adds nothing.

An adapter's strips follow each other with no gaps, and that sequence is cut into pages. A page is
at least as long as the widest strip, so a strip lies in one page or two.
"""

from typing import Final

import numpy as np

TILE_RANKS: Final = 16
TILE_WIDTH: Final = 64
TILE_ELEMENTS: Final = TILE_RANKS * TILE_WIDTH
QUARTERS: Final = 4  # a number with a bit for each says which of a strip's rows are a module's own
QUARTER_RANKS: Final = TILE_RANKS // QUARTERS
WHOLE_STRIP: Final = (1 << QUARTERS) - 1

# An adapter's strips of one module: how many there are, and the tiles at which those of A and of B start, counted
# from the adapter's own start. The last one may lie apart from the others, and have only some `quarters`.
MODULE_STRIPS: Final = np.dtype(
    [("count", np.int32), ("first", np.int32, 2), ("last", np.int32, 2), ("quarters", np.int32)]
)


def strip_count(rank: int) -> int:
    return -(-rank // TILE_RANKS)


def shared_ranks(rank: int) -> int:
    """The rows that a factor of this rank takes in a shared strip, or 0 if all its strips are its own.

    A share never straddles the middle of a tile, where some tensor cores round their sum.
    """
    rest = -(-(rank % TILE_RANKS) // QUARTER_RANKS) * QUARTER_RANKS
    return rest if rest <= TILE_RANKS // 2 else 0


def strip_tiles(features: int) -> int:
    return -(-features // TILE_WIDTH)
