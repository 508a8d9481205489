"""The constants that a launch works out on the host.

Capturing the graphs takes over 100,000 launches, so their cost shows in the time to start. Triton's own `cdiv` and
`next_power_of_2` also work inside kernels, which makes them many times slower than these.
"""

from functools import lru_cache
from typing import Any

import triton.language as tl


def cdiv(count: int, each: int) -> int:
    return -(-count // each)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


@lru_cache(maxsize=None, typed=True)
def constants(*values: object) -> tuple[Any, ...]:
    """The same objects for the same values, so that Triton finds its compiled kernel without comparing them."""
    return tuple(map(tl.constexpr, values))
