"""Names for the fields of the int32 records that kernels read (`layout/batch.py`).

A kernel finds field `position` of record `i` at `rows + i * ROW.ints + ROW.position`.
"""

from collections import namedtuple
from typing import Any

import numpy as np
import triton.language as tl

from lorax_server.layout import batch


def offsets(kind: np.dtype[np.void]) -> Any:
    """A constant with each field's offset, and the record's length as `ints`. Triton's cache key covers them all."""
    found = {name: batch.field_offset(kind, name) for name in kind.names or ()} | {"ints": batch.ints_in(kind)}
    constant = tl.constexpr(namedtuple("Offsets", found)(**found))
    vars(constant).update(found)  # the compiler reads attributes of the value, and the interpreter of the constant
    return constant


COUNTS, ROW, ROW_ADAPTER, CHUNK = map(offsets, (batch.COUNTS, batch.ROW, batch.ROW_ADAPTER, batch.CHUNK))
SPLIT, GENERATED, PLACE, STRIPS = map(offsets, (batch.SPLIT, batch.GENERATED, batch.PLACE, batch.STRIPS))
A_PLACE = offsets(batch.A_PLACE)
SCAN, SCAN_TILE, RUN = map(offsets, (batch.SCAN, batch.SCAN_TILE, batch.RUN))
