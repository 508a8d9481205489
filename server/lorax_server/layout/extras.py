"""How an adapter's *extras* lie in pool pages: all that it has besides LoRA factors of the layers' linears.

They follow its strips, as arrays whose rows are zero-padded to whole *lines* of 64 elements. Lines are counted from the
start of the page in which the extras begin. An array may run through any number of pages, so each line is looked up.

The *record* is a list of int32 that says at which line each array starts, or -1 for one that the adapter lacks:

    EMBEDDING, HEAD   the fields below, for each of the two vocabulary layers
    VECTORS           two for each site of `ModelSpec.sites`: FIRST and SECOND
    then              for each layer with experts, EXPERT_FACTORS for their gate, up and down projections

For a norm, the two vectors replace its weight and its bias, and for a delta net's decay FIRST replaces it.
Any other module's output `y` becomes
`y + y * FIRST + SECOND`: DoRA's gain is close to one, and keeps more of its bits with that one taken off.
"""

from typing import Final

import numpy as np

from lorax_server.layout.tiles import TILE_WIDTH

LINE: Final = TILE_WIDTH
LINE_IDS: Final = LINE // 2  # int32 in a line of ids, which is all that fit when elements are 16 bits wide
SPARE_COLUMNS: Final = 1024  # past the base's vocabulary, for adapters' added tokens

EMBEDDING: Final = 0
HEAD: Final = 6
VECTORS: Final = 12

ROW_COUNT: Final = 0  # not a line: how many tokens have a row of their own
ROW_IDS: Final = 1  # those tokens, in rising order
ROWS: Final = 2  # [ROW_COUNT, hidden]
RANK: Final = 3  # not a line: no more than the hidden size
BY_FEATURE: Final = 4  # [RANK, hidden]: the head's A, or the embedding's B transposed
BY_TOKEN: Final = 5  # [RANK, vocab + SPARE_COLUMNS]: the other factor

FIRST: Final = 0
SECOND: Final = 1

# A factor of the experts is an array with a row for each expert and rank: of A, or of B transposed. Ranks are not
# padded. `stride` is the lines from one expert's rows to the next's, and 0 for a factor that they all share.
EXPERT_ARRAY: Final = np.dtype([("line", np.int32), ("stride", np.int32)])
EXPERT_FACTORS: Final = np.dtype([("rank", np.int32), ("a", EXPERT_ARRAY), ("b", EXPERT_ARRAY)])
EXPERT_PROJECTIONS: Final = 3
EXPERT_INTS: Final = EXPERT_FACTORS.itemsize // 4


def lines(features: int) -> int:
    return -(-features // LINE)
