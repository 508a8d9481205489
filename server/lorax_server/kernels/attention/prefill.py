"""Attention for prompt rows: each program takes a tile of one request's rows through its whole context."""

import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.attention.tiles import (
    AttentionTiling,
    Cache,
    attend_range,
    load_queries,
    sink_share,
    store_result,
)
from lorax_server.kernels.launch import Launcher, await_previous, release_next
from lorax_server.kernels.records import CHUNK, COUNTS
from lorax_server.layout.batch import PREFILL_ROWS, Batch

SPARE_TILES = 8  # programs beyond those that one long prompt needs. They loop when a step has more tiles still


@triton.jit(do_not_specialize=["lane"])
def prefill_kernel(
    qkv: tl.tensor,
    cache: Cache,
    counts: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    lane: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    PIECES: tl.constexpr,
    VALUES: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    VALUE_BLOCKS: tl.constexpr = cache.PADDED // VALUES
    head, first_value = tl.program_id(0) // VALUE_BLOCKS, tl.program_id(0) % VALUE_BLOCKS * VALUES
    count = tl.load(counts + COUNTS.prefill_tiles)
    await_previous(PDL)
    release_next(PDL)
    for piece in range(tl.program_id(1), count * PIECES, tl.num_programs(1)):
        tile, skipped = tiles + piece // PIECES * CHUNK.ints, piece % PIECES * BM
        size = tl.minimum(tl.load(tile + CHUNK.rows) - skipped, BM)
        if size > 0:
            m, d = tl.arange(0, BM)[:, None], first_value + tl.arange(0, VALUES)[None, :]
            row, start = tl.load(tile + CHUNK.first_row) + skipped + m, tl.load(tile + CHUNK.position) + skipped
            pages = tables + tl.load(tile + CHUNK.page_lists + cache.GROUP) + lane
            query, kv_head = load_queries(qkv, cache, row, head, m < size), head // (cache.QUERIES // cache.KV)
            end, oldest = start + size, start - cache.WINDOW + 1
            mixed, log_mass = attend_range(
                cache, pages, kv_head, query, 0, end, start, oldest, first_value, VALUES, 1, BN, STAGES
            )
            if sinks is not None:
                mixed *= sink_share(sinks, head, log_mass)[:, None]
            store_result(qkv, cache, out, row, head, d, mixed, (m < size) & (d < cache.SIZE))


def prefill(
    launch: Launcher,
    qkv: Tensor,
    cache: Cache,
    lane: int,
    sinks: Tensor | None,
    batch: Batch,
    out: Tensor,
    tiling: AttentionTiling,
) -> None:
    tiles, pieces = min(len(batch.prefill_tiles), len(qkv) // PREFILL_ROWS + SPARE_TILES), PREFILL_ROWS // tiling.rows
    launch(
        prefill_kernel,
        (cache.QUERIES.value * tiling.value_blocks, tiles * pieces),
        qkv=qkv,
        cache=cache,
        counts=batch.counts,
        tiles=batch.prefill_tiles,
        tables=batch.tables,
        lane=lane,
        sinks=sinks,
        out=out,
        PIECES=pieces,
        VALUES=cache.PADDED.value // tiling.value_blocks,
        BM=tiling.rows,
        BN=tiling.keys,
        STAGES=tiling.stages,
        num_warps=tiling.warps,
    )
