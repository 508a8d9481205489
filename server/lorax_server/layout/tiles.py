"""How LoRA factors lie in pool pages. The loader writes this layout and the kernels read it.

A *tile* is 16 ranks by 64 features: `[16, 64]` of A or of B transposed, zero-padded both ways. Each
rank's row is then a whole cache line, which is what lets a kernel gather from many tiles at full speed.
A *strip* is the run of tiles that holds 16 ranks of one module's A or B. A factor of rank r is
ceil(r / 16) strips, lowest ranks first.

An adapter's strips follow each other with no gaps, and that sequence is cut into pages. A page is
at least as long as the widest strip, so a strip lies in one page or two.
"""

from typing import Final

TILE_RANKS: Final = 16
TILE_WIDTH: Final = 64
TILE_ELEMENTS: Final = TILE_RANKS * TILE_WIDTH


def strip_count(rank: int) -> int:
    return -(-rank // TILE_RANKS)


def strip_tiles(features: int) -> int:
    return -(-features // TILE_WIDTH)
