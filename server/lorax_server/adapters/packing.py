"""Lays an adapter out as it will lie in pool pages: strips as `tiles.py` says, then extras as `extras.py` says."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Final, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lorax_server.adapters.adapter import Adapter, ExpertFactors, Factors, Rows, Stack
from lorax_server.adapters.checks import is_finite
from lorax_server.adapters.scratch import Allocate, fresh
from lorax_server.adapters.sharding import shard_of
from lorax_server.adapters.workers import in_order
from lorax_server.errors import UserError
from lorax_server.layout import extras
from lorax_server.layout.batch import MAX_EXTRAS_INTS, max_adapter_bands
from lorax_server.layout.tiles import (
    MODULE_STRIPS,
    QUARTER_RANKS,
    TILE_ELEMENTS,
    TILE_RANKS,
    TILE_WIDTH,
    WHOLE_STRIP,
    shared_ranks,
    strip_count,
    strip_tiles,
)
from lorax_server.model.sharding import Sharding
from lorax_server.model.spec import ModelSpec

RUN_ELEMENTS: Final = 1 << 20  # that a thread packs at a time, and then scans while they are in its cache
PACKERS: Final = 3  # the packed adapter's writers, which run meanwhile, are the rest of `workers.MAX_THREADS`


class NotFinite(Exception):  # noqa: N818
    """A packed value is NaN or infinite, as it was saved or once it was scaled and cast."""


@dataclass(frozen=True)
class Directory:
    """Finds things in an adapter's pages."""

    strips: NDArray[np.int32]  # [modules, ints] of MODULE_STRIPS, with a count of 0 where a module is not targeted
    record: NDArray[np.int32]  # of `extras.py`; empty if it has no extras
    extras_page: int
    rank: int
    vocab: int
    expert_pages: float  # filled by factors that are read only when their expert is chosen


class Pages(NamedTuple):
    """Of every shard in turn. Each shard's begin on a page, and one directory serves them all."""

    directory: Directory
    elements: Tensor
    # Running through it does the packing, so that writing can overlap that. It gives how many elements are done.
    progress: Iterator[int]
    page_elements: int
    shards: int

    def finish(self) -> Tensor:
        for _ in self.progress:
            pass
        return self.elements


class Copy(NamedTuple):
    read: Callable[[], Tensor]
    start: int  # element
    end: int
    scale: float


@dataclass
class SharedStrips:
    """A strip of A and one for each B, of which several modules take some rows."""

    tiles: list[int]
    used: int = 0  # rows


Views = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]


class Layout:
    """Where everything will go, which is known before any memory is taken."""

    def __init__(self, spec: ModelSpec, adapter: Adapter, shards: int = 1) -> None:
        shardings = [Sharding(spec, index, shards) for index in range(shards)]
        self._shards = [ShardLayout(it.spec, shard_of(adapter, it)) for it in shardings]
        self._page, each = shardings[0].spec.pages.page_elements, self._shards[0].elements
        self._stride = -(-each // self._page) * self._page
        self.elements = self._stride * (shards - 1) + each
        _check_fits_a_step(self._shards[0].directory, self._stride // self._page, spec)

    def pack(self, dtype: torch.dtype, allocate: Allocate = fresh) -> Pages:
        elements = torch.frombuffer(allocate(self.elements * dtype.itemsize), dtype=dtype)
        outs = zip(self._shards, elements.split(self._stride), strict=True)
        progress = (index * self._stride + done for index, (shard, out) in enumerate(outs) for done in shard.pack(out))
        return Pages(self._shards[0].directory, elements, progress, self._page, len(self._shards))


class ShardLayout:
    def __init__(self, spec: ModelSpec, adapter: Adapter) -> None:
        self._spec, self._adapter, self.elements = spec, adapter, 0
        self._strips: list[Copy] = []
        self._arrays: list[Copy] = []
        self._ids: list[Copy] = []
        self._shared: dict[tuple[int, ...], SharedStrips] = {}  # the latest, by a share's ranks and the strips' tiles
        strips = self._place_strips()
        self._expert_elements = 0
        self._extras_page = self.elements // spec.pages.page_elements
        record = self._place_extras()
        expert_pages = self._expert_elements / spec.pages.page_elements
        self.directory = Directory(strips, record, self._extras_page, adapter.rank, adapter.vocab, expert_pages)

    def _take(self, copies: list[Copy], source: Tensor, elements: int, scale: float = 1.0) -> int:
        copies.append(Copy(lambda: source, self.elements, self.elements + elements, scale))
        self.elements += elements
        return copies[-1].start

    def _place_strips(self) -> NDArray[np.int32]:
        directory, factors = np.zeros(len(self._spec.modules), MODULE_STRIPS), self._adapter.factors
        for path, slices in self._spec.linears.items():
            pair, widths, fused = factors.get(path), [it.outputs for it in slices.values()], {}
            bs = () if not pair else pair.b.split(widths) if len(widths) > 1 else (pair.b,)
            for index, (module, projection) in enumerate(slices.items()):
                if own := factors.get(projection.alias or ""):  # a merge may have both spellings
                    own = _summed([own, *([replace(pair, b=bs[index])] if pair else [])])
                    directory[[module]] = self._place_factors(own.a, [own.b], own.scale)
                elif pair:
                    fused[module] = bs[index]
            if pair and fused:
                directory[list(fused)] = self._place_factors(pair.a, list(fused.values()), pair.scale)
        for (share, *widths), shared in self._shared.items():
            for row in range(shared.used, TILE_RANKS, share):
                for tile, tiles in zip(shared.tiles, widths, strict=True):
                    self._fill_rows(tile, row, torch.zeros(1).expand(share, tiles * TILE_WIDTH), 1.0)
        self._strips.sort(key=lambda copy: copy.start)
        return directory.view(np.int32).reshape(len(directory), -1)

    def _place_factors(self, a: Tensor, bs: list[Tensor], scale: float) -> NDArray[np.void]:
        """MODULE_STRIPS for each B. The slices of a fused module have the same A."""
        rank, factors, scales = a.shape[0], [a, *(b.T for b in bs)], [1.0, *[scale] * len(bs)]
        widths, count, share = [strip_tiles(it.shape[1]) for it in factors], strip_count(rank), shared_ranks(rank)
        own = count - bool(share)
        first = [self._reserve(own * tiles) for tiles in widths]
        last, quarters = [tile + (own - 1) * tiles for tile, tiles in zip(first, widths, strict=True)], WHOLE_STRIP
        for tile, factor, times in zip(first, factors, scales, strict=True) if own else ():
            self._fill_rows(tile, 0, _rows(factor, 0, own * TILE_RANKS), times)
        if share:
            shared = self._shared.get(key := (share, *widths))
            if shared is None or shared.used == TILE_RANKS:
                shared = self._shared[key] = SharedStrips([self._reserve(tiles) for tiles in widths])
            for tile, factor, times in zip(shared.tiles, factors, scales, strict=True):
                self._fill_rows(tile, shared.used, _rows(factor, own * TILE_RANKS, share), times)
            last, quarters = shared.tiles, (1 << share // QUARTER_RANKS) - 1 << shared.used // QUARTER_RANKS
            shared.used += share
        entries = [(count, (first[0], first[n]), (last[0], last[n]), quarters) for n in range(1, len(factors))]
        return np.array(entries, MODULE_STRIPS)

    def _reserve(self, tiles: int) -> int:
        self.elements += tiles * TILE_ELEMENTS
        return self.elements // TILE_ELEMENTS - tiles

    def _fill_rows(self, tile: int, row: int, factor: Tensor, scale: float) -> None:
        """`factor` is `[ranks, features]`, of whole strips or of the rows of one from `row` on."""
        end = tile + strip_count(factor.shape[0]) * strip_tiles(factor.shape[1])
        self._strips.append(Copy(lambda: factor, tile * TILE_ELEMENTS + row * TILE_WIDTH, end * TILE_ELEMENTS, scale))

    def _line(self, element: int) -> int:
        return (element - self._extras_page * self._spec.pages.page_elements) // extras.LINE

    def _place_array(self, array: Tensor, scale: float = 1.0) -> int:
        return self._line(self._take(self._arrays, array, _array_lines(array) * extras.LINE, scale))

    def _place_experts(self, factors: ExpertFactors) -> NDArray[np.int32]:
        def place(stack: Stack, rank_axis: int, scale: float = 1.0) -> tuple[int, int]:
            """A few experts at a time, so that a lazy stack is never whole in memory."""
            count, first = stack.shape[0], self.elements
            each = stack.shape[rank_axis] * extras.lines(stack.shape[3 - rank_axis]) * extras.LINE
            for start in range(0, count, step := max(RUN_ELEMENTS // each, 1)):
                end = min(start + step, count)
                read = partial(lambda some: stack[some].transpose(1, rank_axis), slice(start, end))
                self._arrays.append(Copy(read, first + start * each, first + end * each, scale))
            self.elements += count * each
            self._expert_elements += count * each * (count > 1)
            return self._line(first), each // extras.LINE * (count > 1)

        fields = np.full(len(factors), -1, extras.EXPERT_FACTORS)
        for index, pair in enumerate(factors):
            if pair:
                same_a = index and (before := factors[index - 1]) and before.a is pair.a
                fields[index] = (
                    pair.rank,
                    fields[index - 1]["a"] if same_a else place(pair.a, 1),
                    place(pair.b, 2, pair.scale),
                )
        return fields.view(np.int32)

    def _place_extras(self) -> NDArray[np.int32]:
        spec, adapter = self._spec, self._adapter
        record = np.full(spec.record_ints, -1, np.int32)
        for path, factors in adapter.experts.items():
            record[spec.expert_records[path]] = self._place_experts(factors)
        for path, vectors in adapter.vectors.items():
            widths = [it.outputs for it in spec.linears.get(path, {}).values()]
            for which, vector in enumerate(vectors):
                if vector is not None:
                    whole = self._by_token(vector[None]) if path == spec.names.head else vector[None]
                    for site, own in enumerate(whole.split(widths or whole.shape[1], 1), spec.sites[path]):
                        record[extras.VECTORS + 2 * site + which] = self._place_array(own)

        layers = {extras.EMBEDDING: spec.names.embedding, extras.HEAD: spec.names.head}
        own_rows: list[tuple[int, Rows]] = []
        for at, path in layers.items():
            if pair := adapter.factors.get(path):
                by_feature, by_token = (pair.a, pair.b.T) if at == extras.HEAD else (pair.b.T, pair.a)
                pair = _no_deeper_than_wide(Factors(by_feature, by_token.T, pair.scale))
                record[at + extras.RANK] = pair.rank
                record[at + extras.BY_FEATURE] = self._place_array(pair.a)
                record[at + extras.BY_TOKEN] = self._place_array(self._by_token(pair.b.T), pair.scale)
            if rows := adapter.rows.get(path):
                shared = own_rows and own_rows[0][1] is rows  # as a tied head's are
                record[at + extras.ROWS] = record[extras.ROWS] if shared else self._place_array(rows.values)
                own_rows.append((at, rows))
        for at, rows in own_rows:
            elements = -(-len(rows.ids) // extras.LINE_IDS) * extras.LINE
            record[at + extras.ROW_COUNT] = len(rows.ids)
            record[at + extras.ROW_IDS] = self._line(self._take(self._ids, rows.ids, elements))
        return record if self._arrays else record[:0]

    def _by_token(self, array: Tensor) -> Tensor:
        return F.pad(array, (0, self._spec.vocab + extras.SPARE_COLUMNS - array.shape[1]))

    def pack(self, elements: Tensor) -> Iterator[int]:
        """See `Pages.progress`."""

        @torch.inference_mode()  # it holds for one thread, and `elements` may have been made in it
        def fill(run: list[tuple[Copy, Views]]) -> int:
            for copy, views in run:
                _copy(*views(copy.read(), elements, copy.start), copy.scale)
            if not is_finite(elements[run[0][0].start : run[-1][0].end]):
                raise NotFinite
            return run[-1][0].end

        copies: list[tuple[Copy, Views]] = [(it, _strip_views) for it in self._strips]
        copies += [(it, _array_views) for it in self._arrays]
        run_tiles = -(-RUN_ELEMENTS // TILE_ELEMENTS)  # so that all that share a strip are in one run
        runs = [list(run) for _, run in groupby(copies, lambda pair: pair[0].start // TILE_ELEMENTS // run_tiles)]
        yield from in_order(fill, runs, min(PACKERS, len(runs)))
        for read, start, *_ in self._ids:
            ids = read()
            padded = F.pad(ids.int(), (0, -len(ids) % extras.LINE_IDS)).view(-1, extras.LINE_IDS)
            lines = elements[start : start + len(padded) * extras.LINE].view(torch.int32).view(len(padded), -1)
            lines.zero_()[:, : extras.LINE_IDS] = padded
        elements[self.elements :] = 0
        yield len(elements)


def expert_bands(directory: Directory, spec: ModelSpec) -> int:
    ranks = directory.record[spec.vectors_end :].view(extras.EXPERT_FACTORS)["rank"]
    return strip_count(int(ranks.max(initial=0)))


def _check_fits_a_step(directory: Directory, pages: int, spec: ModelSpec) -> None:
    bands = max(directory.strips.view(MODULE_STRIPS)["count"].max(), expert_bands(directory, spec))
    if bands > (most := max_adapter_bands(spec.pages)):
        raise UserError(f"it has rank {directory.rank:,}; use one of rank {most * TILE_RANKS:,} at most")
    if pages - directory.extras_page + len(directory.record) > MAX_EXTRAS_INTS:
        raise UserError("its experts and vocabulary layers take too many of this model's pages; merge it into its base")


def _summed(pairs: list[Factors]) -> Factors:
    if len(pairs) == 1:
        return pairs[0]
    return Factors(torch.cat([it.a.float() for it in pairs]), torch.cat([it.b.float() * it.scale for it in pairs], 1))


def _no_deeper_than_wide(pair: Factors) -> Factors:
    """The same update at a rank of at most its inputs, which bounds the head's workspace."""
    inputs = pair.a.shape[1]
    return pair if pair.rank <= inputs else Factors(torch.eye(inputs), pair.b.float() @ pair.a.float(), pair.scale)


def _rows(factor: Tensor, first: int, count: int) -> Tensor:
    """At most `count` of its rows. Even a view of them all would cost a turn at the GIL."""
    return factor if first == 0 and count >= factor.shape[0] else factor[first : first + count]


def _strip_views(factor: Tensor, out: Tensor, start: int) -> tuple[Tensor, Tensor]:
    """`factor`, which is `[rank, features]`, and its place in `out`, both as `[strips, tiles, ranks, 64]`."""
    rank, features = factor.shape
    ranks = shared_ranks(rank) or TILE_RANKS
    if rank % ranks or features % TILE_WIDTH:
        factor = F.pad(factor, (0, -features % TILE_WIDTH, 0, -rank % ranks))
    shape, (down, across) = (strip_count(rank), strip_tiles(features), ranks, TILE_WIDTH), factor.stride()
    strides = shape[1] * TILE_ELEMENTS, TILE_ELEMENTS, TILE_WIDTH, 1
    return (
        factor.as_strided(shape, (ranks * down, TILE_WIDTH * across, down, across)),
        out.as_strided(shape, strides, int(out.storage_offset()) + start),
    )


def _array_lines(array: Tensor) -> int:
    return array.shape[:-1].numel() * extras.lines(array.shape[-1])


def _array_views(array: Tensor, out: Tensor, start: int) -> tuple[Tensor, Tensor]:
    *rows, features = array.shape
    padded = out[start : start + _array_lines(array) * extras.LINE].view(*rows, -1)
    padded[..., features:] = 0
    return array, padded[..., :features]


def _copy(source: Tensor, out: Tensor, scale: float) -> None:
    """Either way the product is taken in float32 and rounded once."""
    if scale == 1:
        out.copy_(source)
    elif source.dtype == out.dtype:
        out.copy_(source).mul_(scale)  # twice as fast as one pass, in which the transposition prevents vector code
    else:
        torch.mul(source.float(), scale, out=out)
