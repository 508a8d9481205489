"""Shares a number of bytes, of memory or of disk, among the loads that run at once."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

from lorax_server.adapters import cancellation

MERGES_AT_ONCE: Final = 2  # each already keeps several cores busy
# A large load lets later ones pass it for this long, and so does a merge. A large merge does so for twice as long.
YIELD_SECONDS: Final = 30.0


class Budget:
    """A quarter is reserved for small adapters, so they never wait for a large one or a merge. All queue for the rest.

    A load that needs more than that rest takes all of it, and so runs beside small adapters only.
    """

    def __init__(self, total: int) -> None:
        self._sizes = {"reserved": total // 4, "common": total - total // 4}
        self._free = dict(self._sizes)
        self._changed = threading.Condition()
        self._queue: set[tuple[float, int]] = set()
        self._arrivals = itertools.count()

    @contextmanager
    def take(self, size: int, is_merge: bool = False) -> Iterator[None]:
        with self._changed:
            pool, taken = self._wait_for(size, is_merge)
            self._free[pool] -= taken
        try:
            yield
        finally:
            with self._changed:
                self._free[pool] += taken
                self._changed.notify_all()

    def _wait_for(self, size: int, is_merge: bool) -> tuple[str, int]:
        common, is_large = self._sizes["common"], size > self._sizes["reserved"]
        needed = min(max(size, common // MERGES_AT_ONCE if is_merge else 0), common)
        turn = time.monotonic() + YIELD_SECONDS * (is_large + is_merge), next(self._arrivals)
        self._queue.add(turn)
        try:
            while True:
                cancellation.check()
                if not is_merge and size <= self._free["reserved"]:
                    return "reserved", size
                if needed <= self._free["common"] and turn == min(self._queue):
                    return "common", needed
                self._changed.wait(cancellation.POLL_SECONDS)
        finally:
            self._queue.remove(turn)
            self._changed.notify_all()
