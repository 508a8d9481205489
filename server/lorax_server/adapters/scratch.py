"""Memory that one build after another reuses.

Touching fresh memory for the first time can cost more than hashing and packing together, most of all in a virtual
machine. One arena is kept for good. Builds that run beside its user get spare ones, which are kept until no build runs.
What does not fit an arena gets fresh memory.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

Allocate = Callable[[int], memoryview]

ALIGNMENT = 64
MAX_IDLE_ARENAS = 4


def fresh(size: int) -> memoryview:
    return np.empty(size, np.uint8).data  # numpy asks for huge pages, so there are fewer faults


class Scratch:
    def __init__(self, size: int) -> None:
        self._arena = np.ones(size, np.uint8).data
        self._idle, self._borrowers = [self._arena], 0
        self._lock = threading.Lock()

    @contextmanager
    def borrow(self) -> Iterator[Allocate]:
        """What is allocated holds anything at first, and must not be used after the block."""
        with self._lock:
            rest = arena = self._idle.pop() if self._idle else fresh(len(self._arena))
            self._borrowers += 1

        def allocate(size: int) -> memoryview:
            nonlocal rest
            if size > len(rest):
                return fresh(size)
            piece, rest = rest[:size], rest[size + -size % ALIGNMENT :]
            return piece

        try:
            yield allocate
        finally:
            with self._lock:
                self._borrowers -= 1
                if not self._borrowers:
                    self._idle = [self._arena]
                elif arena is self._arena or len(self._idle) < MAX_IDLE_ARENAS:
                    self._idle.append(arena)
