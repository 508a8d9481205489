"""Memory that one build after another reuses.

Touching fresh memory for the first time can cost more than hashing and packing together, most of all in a virtual
machine. A build that finds the arena taken, or too small, uses fresh memory instead.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

Allocate = Callable[[int], memoryview]

ALIGNMENT = 64


def fresh(size: int) -> memoryview:
    return np.empty(size, np.uint8).data  # numpy asks for huge pages, so there are fewer faults


class Scratch:
    def __init__(self, size: int) -> None:
        self._arena = np.ones(size, np.uint8).data
        self._taken = threading.Lock()

    @contextmanager
    def borrow(self) -> Iterator[Allocate]:
        """What is allocated holds anything at first, and must not be used after the block."""
        if not self._taken.acquire(blocking=False):
            yield fresh
            return
        rest = self._arena

        def allocate(size: int) -> memoryview:
            nonlocal rest
            if size > len(rest):
                return fresh(size)
            piece, rest = rest[:size], rest[size + -size % ALIGNMENT :]
            return piece

        try:
            yield allocate
        finally:
            self._taken.release()
