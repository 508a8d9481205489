"""Attention for prompt rows on Hopper, with warp specialisation. It computes what `prefill.py` does.

A softmax takes about half as long as the two products around it, and in `prefill.py` the tensor cores wait for it. Here
one warpgroup only copies tiles into shared memory, and two others take half the rows each. Each of those works out a
tile's softmax while the tensor cores multiply the tile before it by its values, or serve the other half.

That needs asynchronous `wgmma`, which Triton offers only in Gluon, its lower-level language.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, warpgroup_mma, warpgroup_mma_wait

from lorax_server.kernels.attention.tiles import AttentionTiling, Cache, sink_share, store_result
from lorax_server.kernels.launch import Launcher, await_previous, release_next
from lorax_server.kernels.linear.slices import tanh
from lorax_server.kernels.records import CHUNK, COUNTS
from lorax_server.layout.batch import PREFILL_ROWS, Batch
from lorax_server.layout.pages import MIN_BLOCK_TOKENS

HALF = gl.constexpr(PREFILL_ROWS // 2)
RUN = gl.constexpr(MIN_BLOCK_TOKENS)  # positions that are sure to lie in one page
WARPS, THREADS = gl.constexpr(4), gl.constexpr(128)  # of a warpgroup
# A thread's registers. The three warpgroups start with equal shares of the SM's, and then trade.
REGISTERS, ATTENDING_REGISTERS, COPYING_REGISTERS = 168, gl.constexpr(232), gl.constexpr(40)


class Ring(NamedTuple):
    """Buffers in shared memory, each with a barrier that says it is full and one that says it has been read."""

    buffers: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    read: gl.shared_memory_descriptor


class Work(NamedTuple):
    """An *item* is one head of one tile of rows. The programs take them in turn."""

    qkv: gl.tensor
    tiles: gl.tensor
    items: gl.tensor
    q: Ring
    k: Ring
    v: Ring


@gluon.jit
def new_ring(DTYPE: gl.constexpr, STAGES: gl.constexpr, ROWS: gl.constexpr, SIZE: gl.constexpr) -> Ring:
    buffers = gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, SIZE], gl.NVMMASharedLayout(128, 16))
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    read = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), THREADS)
        mbarrier.init(read.index(stage), 2)
    return Ring(buffers, full, read)


@gluon.jit
def await_room(ring: Ring, turn: gl.tensor) -> gl.shared_memory_descriptor:
    STAGES: gl.constexpr = ring.buffers.shape[0]
    mbarrier.wait(ring.read.index(turn % STAGES), (turn // STAGES + 1) & 1)
    return ring.buffers.index(turn % STAGES)


@gluon.jit
def signal_full(ring: Ring, turn: gl.tensor) -> None:
    """Once the copies so far have landed."""
    async_copy.mbarrier_arrive(ring.full.index(turn % ring.buffers.shape[0]), increment_count=False)


@gluon.jit
def await_full(ring: Ring, turn: gl.tensor) -> gl.shared_memory_descriptor:
    STAGES: gl.constexpr = ring.buffers.shape[0]
    mbarrier.wait(ring.full.index(turn % STAGES), (turn // STAGES) & 1)
    return ring.buffers.index(turn % STAGES)


@gluon.jit
def signal_read(ring: Ring, turn: gl.tensor) -> None:
    mbarrier.arrive(ring.read.index(turn % ring.buffers.shape[0]))


@gluon.jit
def place_of(work: Work, cache: Cache, item: gl.tensor) -> gl.tuple:
    """The item's record, its rows' first position and their number, and where its first tile of keys starts."""
    BN: gl.constexpr = work.k.buffers.shape[1]
    tile = work.tiles + item // cache.QUERIES * CHUNK.ints
    start = gl.load(tile + CHUNK.position)
    first = gl.maximum(start - cache.WINDOW + 1, 0) // BN * BN if cache.WINDOW > 0 else start * 0
    return tile, start, gl.load(tile + CHUNK.rows), first


@gluon.constexpr_function
def by_rows(size: int) -> gl.BlockedLayout:
    """Each thread has 16 bytes of a row."""
    return gl.BlockedLayout([1, 8], [256 // size, size // 8], [WARPS.value, 1], [1, 0])


@gluon.jit
def copy_tile(
    ring: Ring, turn: gl.tensor, cache: Cache, kv: gl.tensor, pages: gl.tensor, first: gl.tensor, seen: gl.tuple
) -> None:
    """Positions outside `seen` become zeros."""
    RUNS: gl.constexpr = ring.buffers.shape[1] // RUN
    LAYOUT: gl.constexpr = by_rows(cache.SIZE)
    oldest, end = seen
    n = gl.arange(0, RUN, gl.SliceLayout(1, LAYOUT))[:, None]
    kv += n * cache.SIZE + gl.arange(0, cache.SIZE, gl.SliceLayout(0, LAYOUT))[None, :]
    found = gl.tuple([])  # before the wait, which hides their loads
    for run in gl.static_range(RUNS):
        key = first + run * RUN
        found += (gl.load(pages + key // cache.BLOCK * cache.LANES, (key < end) & (key + RUN > oldest), 0),)
    buffer = await_room(ring, turn)
    for run in gl.static_range(RUNS):
        key = first + run * RUN
        source = kv + (found[run].to(gl.int64) * cache.PAGE + key % cache.BLOCK * cache.SIZE)
        held = (n < end - key) & (n >= oldest - key) if cache.WINDOW > 0 else n < end - key
        async_copy.async_copy_global_to_shared(buffer.slice(run * RUN, RUN), source, held)
    signal_full(ring, turn)


@gluon.jit
def copy_items(work: Work, cache: Cache, tables: gl.tensor) -> None:
    BN: gl.constexpr = work.k.buffers.shape[1]
    LAYOUT: gl.constexpr = by_rows(cache.SIZE)
    turn = 0
    for item in range(gl.program_id(0), work.items, gl.num_programs(0)):
        tile, start, size, first = place_of(work, cache, item)
        head, pages = item % cache.QUERIES, tables + gl.load(tile + CHUNK.page_lists + cache.GROUP)
        m = gl.arange(0, RUN, gl.SliceLayout(1, LAYOUT))[:, None]
        source = work.qkv + (gl.load(tile + CHUNK.first_row) + m) * cache.WIDTH + head * cache.QUERY_STRIDE
        source += gl.arange(0, cache.SIZE, gl.SliceLayout(0, LAYOUT))[None, :]
        buffer = await_room(work.q, item // gl.num_programs(0))
        for row in gl.static_range(0, 2 * HALF, RUN):
            async_copy.async_copy_global_to_shared(buffer.slice(row, RUN), source + row * cache.WIDTH, m < size - row)
        signal_full(work.q, item // gl.num_programs(0))

        keys = cache.kv + head // (cache.QUERIES // cache.KV) * (cache.BLOCK * cache.SIZE)
        values = keys + cache.KV * cache.BLOCK * cache.SIZE
        seen = start - cache.WINDOW + 1 if cache.WINDOW > 0 else first, start + size
        # In the order in which they are wanted: a tile's values after the next tile's keys.
        for key in range(first, start + size + BN, BN):
            if key < start + size:
                copy_tile(work.k, turn, cache, keys, pages, key, seen)
            if key > first:
                copy_tile(work.v, turn - 1, cache, values, pages, key - BN, seen)
            turn += 1
        turn -= 1


@gluon.jit
def weigh(
    scores: gl.tensor, cache: Cache, key: gl.tensor, position: gl.tensor, top: gl.tensor, mass: gl.tensor
) -> gl.tuple:
    """One step of the online softmax, for keys from `key` on and rows from `position` on."""
    LAYOUT: gl.constexpr = scores.type.layout
    BN: gl.constexpr = scores.shape[1]
    if cache.SQUASH != 0:
        scores = tanh(scores * cache.SQUASH)
    # Both count from `key`.
    own = gl.arange(0, BN, gl.SliceLayout(0, LAYOUT))[None, :]
    rows = gl.arange(0, HALF, gl.SliceLayout(1, LAYOUT))[:, None] + (position - key)
    if key + BN - 1 > position:
        scores = gl.where(own <= rows, scores, float("-inf"))
    if cache.WINDOW > 0 and key <= position + HALF - 1 - cache.WINDOW:
        scores = gl.where(own > rows - cache.WINDOW, scores, float("-inf"))
    new_top = gl.maximum(top, gl.max(scores, 1) * cache.SCALE)
    weights, decay = gl.exp2(gl.fma(scores, cache.SCALE, -new_top[:, None])), gl.exp2(top - new_top)
    return weights, decay, new_top, gl.fma(mass, decay, gl.sum(weights, 1))


@gluon.jit
def attend_items(work: Work, cache: Cache, ends: gl.tuple, WHICH: gl.constexpr) -> None:
    """For one half of each item's rows."""
    BN: gl.constexpr = work.k.buffers.shape[1]
    DTYPE: gl.constexpr = work.qkv.dtype.element_ty
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, BN, 16])
    MIXED: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, cache.SIZE, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, MIXED, 2)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, MIXED)
    STORED: gl.constexpr = by_rows(cache.SIZE)
    out, sinks, SINKS = ends
    unset, turn = gl.zeros([HALF, BN], gl.float32, SCORES), 0
    for item in range(gl.program_id(0), work.items, gl.num_programs(0)):
        tile, start, size, first = place_of(work, cache, item)
        head, position, row = item % cache.QUERIES, start + WHICH * HALF, gl.load(tile + CHUNK.first_row)
        query = await_full(work.q, item // gl.num_programs(0)).slice(WHICH * HALF, HALF)
        # Under a window a query may see nothing of its first tiles, and a finite start lets it pass through them.
        top = gl.full([HALF], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
        mixed = gl.zeros([HALF, cache.SIZE], gl.float32, MIXED)

        scores = warpgroup_mma(query, await_full(work.k, turn).permute((1, 0)), unset, use_acc=False, is_async=True)
        scores = warpgroup_mma_wait(0, [scores])
        signal_read(work.k, turn)
        weights, decay, top, mass = weigh(scores, cache, first, position, top, gl.zeros_like(top))
        operand = gl.convert_layout(weights.to(DTYPE), OPERAND)
        for key in range(first + BN, start + size, BN):
            keys = await_full(work.k, turn + 1).permute((1, 0))
            scoring = warpgroup_mma(query, keys, unset, use_acc=False, is_async=True)
            mixing = warpgroup_mma(operand, await_full(work.v, turn), mixed, is_async=True)
            scores = warpgroup_mma_wait(1, [scoring])
            signal_read(work.k, turn + 1)
            weights, decay, top, mass = weigh(scores, cache, key, position, top, mass)
            # This wait ends at once. It is a loop, over which ptxas does not lift the next wait to before the softmax.
            await_full(work.v, turn)
            mixed, operand, weights = warpgroup_mma_wait(0, [mixing, operand, weights])
            signal_read(work.v, turn)
            mixed *= gl.convert_layout(decay, BY_ROW)[:, None]
            operand = gl.convert_layout(weights.to(DTYPE), OPERAND)
            turn += 1
        signal_read(work.q, item // gl.num_programs(0))
        mixing = warpgroup_mma(operand, await_full(work.v, turn), mixed, is_async=True)
        mixed, operand = warpgroup_mma_wait(0, [mixing, operand])
        signal_read(work.v, turn)
        turn += 1

        share = 1.0 / mass
        if SINKS:
            share *= sink_share(sinks, head, top + gl.log2(mass))
        mixed *= gl.convert_layout(share, BY_ROW)[:, None]
        m = WHICH * HALF + gl.arange(0, HALF, gl.SliceLayout(1, STORED))[:, None]
        d = gl.arange(0, cache.SIZE, gl.SliceLayout(0, STORED))[None, :]
        mixed = gl.convert_layout(mixed if cache.GATES > 0 else mixed.to(DTYPE), STORED)
        store_result(work.qkv, cache, out, row + m, head, d, mixed, m < size)


@gluon.jit(do_not_specialize=["lane"])
def hopper_prefill_kernel(
    qkv: gl.tensor,
    cache: Cache,
    counts: gl.tensor,
    tiles: gl.tensor,
    tables: gl.tensor,
    lane: gl.tensor,
    sinks: gl.tensor,
    out: gl.tensor,
    SINKS: gl.constexpr,
    BN: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = qkv.dtype.element_ty
    items = gl.load(counts + COUNTS.prefill_tiles) * cache.QUERIES
    queries = new_ring(DTYPE, 1, 2 * HALF, cache.SIZE)
    keys, values = new_ring(DTYPE, STAGES, BN, cache.SIZE), new_ring(DTYPE, STAGES, BN, cache.SIZE)
    work, ends = Work(qkv, tiles, items, queries, keys, values), (out, sinks, SINKS)
    await_previous(PDL)
    release_next(PDL)
    gl.warp_specialize(
        [
            (attend_items, (work, cache, ends, 0)),
            (attend_items, (work, cache, ends, 1)),
            (copy_items, (work, cache, tables + lane)),
        ],
        [WARPS, WARPS],
        [ATTENDING_REGISTERS, COPYING_REGISTERS],
    )


def hopper_prefill(
    launch: Launcher,
    qkv: Tensor,
    cache: Cache,
    lane: int,
    sinks: Tensor | None,
    batch: Batch,
    out: Tensor,
    tiling: AttentionTiling,
) -> None:
    launch(
        hopper_prefill_kernel,
        (launch.chip.sms,),
        qkv=qkv,
        cache=cache,
        counts=batch.counts,
        tiles=batch.prefill_tiles,
        tables=batch.tables,
        lane=lane,
        sinks=out if sinks is None else sinks,
        out=out,
        SINKS=sinks is not None,
        BN=tiling.keys,
        STAGES=tiling.stages,
        num_warps=WARPS.value,
        maxnreg=REGISTERS,
    )
