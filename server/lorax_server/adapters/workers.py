"""Spreads work on an adapter's bytes over the cores. Reading, hashing and copying all release the GIL."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Final, TypeVar

from lorax_server.adapters import cancellation

Item = TypeVar("Item")
Result = TypeVar("Result")

# More threads than this queue for memory bandwidth and for the GIL, and hold up the running streams' steps.
MAX_THREADS: Final = 6
THREADS: Final = min(MAX_THREADS, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 4)


def in_order(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """Begins each item as it comes, on threads of its own, so that a slow disk or a huge adapter blocks no other.

    Once the work is cancelled, no further item is begun.
    """
    work = cancellation.inherited(work)
    if min(THREADS, threads) <= 1:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(min(THREADS, threads)) as pool:
        yield from pool.map(work, items)


def spread(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Maps `work` over `items`, with one run of them for each thread."""
    threads = min(THREADS, len(items)) or 1
    bounds = [len(items) * thread // threads for thread in range(threads + 1)]

    def work_through(run: tuple[int, int]) -> list[Result]:
        return list(map(cancellation.inherited(work), items[run[0] : run[1]]))

    runs = in_order(work_through, pairwise(bounds), threads)
    return [result for run in runs for result in run]
