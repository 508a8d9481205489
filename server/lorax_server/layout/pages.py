"""How keys, values and recurrent state lie in the pool's equal pages.

Layers that keep a request's past in the same way form a *cache group*: full attention, one window, or recurrent state.
A *block* is `block_tokens` positions of every layer in a KV group. It takes one or more pages, its *lanes*, and each
layer has a fixed place in one of them, as `[2, kv heads, block_tokens, head size]`. With FP8 KV the pages are the
same, so adapters do not notice it, and a block has more positions.

A request's recurrent state is a list of pages. The first ones hold a float32 matrix for each value head of each delta
net, and the others each head's *tail*: the last inputs of its convolution, in the activations' type.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Final, NamedTuple

import torch
from torch import Tensor

from lorax_server.layout.fp8_weight import FP8
from lorax_server.layout.tiles import TILE_ELEMENTS

MIN_BLOCK_TOKENS: Final = 16
MAX_KV_GROUPS: Final = 2  # full attention, and one size of window
LANE_WASTE: Final = 1.06  # a block may take this many times the bytes of its KV, if that saves lanes
SCAN_ROWS: Final = 64  # prompt rows that a delta net scans at a time, from a position that is a multiple of it


class KvGroup(NamedTuple):
    window: int | None
    lanes: int


class KvPlace(NamedTuple):
    """Where a layer's keys and values are."""

    group: int
    lanes: int  # of that group
    lane: int
    offset: int  # in the page, in elements for each token


class StateShape(NamedTuple):
    """Of one request's recurrent state."""

    heads: int  # of all the delta nets
    matrix: int  # elements for each head
    tail: int


@dataclass(frozen=True)
class StatePages:
    """How many matrices or tails a page holds, and how the state's pages divide between them."""

    matrices_per_page: int
    tails_per_page: int
    first_tail_page: int
    count: int


@dataclass(frozen=True)
class PageLayout:
    block_tokens: int
    page_elements: int
    kv_groups: tuple[KvGroup, ...]
    places: tuple[KvPlace, ...]  # of each layer that stores KV
    state: StateShape | None
    fp8_kv: bool = False

    @classmethod
    def of(
        cls, layers: Sequence[tuple[int | None, int]], state: StateShape | None, least_elements: int
    ) -> "PageLayout":
        """`layers` gives the window, and the elements for each token, of every layer that stores KV."""
        windows = sorted({window for window, _ in layers}, key=lambda window: window or 0)
        if not 0 < len(windows) <= MAX_KV_GROUPS:
            raise ValueError("some layers must have attention, and those with a window must have the same one")
        sizes = [[size for window, size in layers if window == own] for own in windows]
        capacity = lane_capacity(sizes)
        filled = [fill_lanes(group, capacity) for group in sizes]
        groups = tuple(KvGroup(window, spots[-1][0] + 1) for window, spots in zip(windows, filled, strict=True))
        remaining = [iter(spots) for spots in filled]
        numbers = (windows.index(window) for window, _ in layers)
        places = tuple(KvPlace(number, groups[number].lanes, *next(remaining[number])) for number in numbers)

        least_elements = max(least_elements, *((2 * state.matrix, state.tail) if state else (0,)))
        tokens = MIN_BLOCK_TOKENS
        while tokens * capacity < least_elements:
            tokens *= 2
        return cls(tokens, -(-tokens * capacity // TILE_ELEMENTS) * TILE_ELEMENTS, groups, places, state)

    def with_kv_per_element(self, count: int) -> "PageLayout":
        return replace(self, block_tokens=self.block_tokens * count, fp8_kv=count > 1)

    @property
    def page_tiles(self) -> int:
        return self.page_elements // TILE_ELEMENTS

    @property
    def chunk_grid(self) -> int:
        """Chunks of a prompt start at multiples of it."""
        return SCAN_ROWS if self.state else 1

    def state_pages(self, dtype: torch.dtype) -> StatePages:
        if self.state is None:
            return StatePages(0, 0, 0, 0)
        heads, matrix, tail = self.state
        matrices, tails = self.page_elements * dtype.itemsize // 4 // matrix, self.page_elements // tail
        first_tail_page = -(-heads // matrices)
        return StatePages(matrices, tails, first_tail_page, first_tail_page - (-heads // tails))

    def request_pages(self, tokens: int, step_tokens: int, dtype: torch.dtype) -> int:
        """The most that a request of this length holds at once, when its chunks have at most `step_tokens`."""
        blocks = -(-tokens // self.block_tokens)
        pages = self.state_pages(dtype).count
        for window, lanes in self.kv_groups:
            pages += lanes * min(blocks, (window + step_tokens) // self.block_tokens + 2 if window else blocks)
        return pages


def fill_lanes(sizes: Sequence[int], capacity: int) -> list[tuple[int, int]]:
    """Each layer's lane and offset."""
    spots, lane, offset = [], 0, 0
    for size in sizes:
        if offset + size > capacity:
            lane, offset = lane + 1, 0
        spots.append((lane, offset))
        offset += size
    return spots


def lane_capacity(groups: Sequence[Sequence[int]]) -> int:
    """A page's elements for each token: the most that wastes little of any group's last lane."""

    def waste(capacity: int) -> float:
        return max(LANE_WASTE, *((fill_lanes(it, capacity)[-1][0] + 1) * capacity / sum(it) for it in groups))

    widest = max(map(max, groups))
    choices = {total for sizes in groups for total in accumulate(sizes) if total >= widest}
    return min(choices, key=lambda capacity: (waste(capacity), -capacity))


@dataclass(frozen=True)
class Pool:
    """Equal pages. Each holds adapter tiles, a lane of a KV block, or a piece of a recurrent state."""

    pages: Tensor  # [pages, elements]
    layout: PageLayout

    @classmethod
    def empty(cls, pages: int, layout: PageLayout, dtype: torch.dtype, device: torch.device) -> "Pool":
        return cls(torch.empty(pages, layout.page_elements, dtype=dtype, device=device), layout)

    def kv(self, place: KvPlace, kv_heads: int, head_size: int) -> Tensor:
        """One layer's place in every page, as `[pages, 2, kv heads, block_tokens, head size]`."""
        tokens, pages = self.layout.block_tokens, self.pages.view(FP8) if self.layout.fp8_kv else self.pages
        head = tokens * head_size
        # Kernels are compiled for the first stride, which a plain view would make up in a pool of one page.
        strides = (pages.shape[1], kv_heads * head, head, head_size, 1)
        return pages.as_strided((len(pages), 2, kv_heads, tokens, head_size), strides, place.offset * tokens)
