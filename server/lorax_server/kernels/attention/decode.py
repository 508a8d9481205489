"""Split-KV attention for generated rows: a program for each split of a row's context, and then their reduction."""

import torch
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
from lorax_server.kernels.launch import Launcher, await_previous, release_next, stay_for_previous
from lorax_server.kernels.records import COUNTS, GENERATED, ROW, SPLIT
from lorax_server.layout import batch as layout
from lorax_server.layout.batch import Batch

MAX_SPLITS = tl.constexpr(layout.MAX_SPLITS)
REDUCED_FEATURES = 128  # of a head, by one warp


@triton.jit(do_not_specialize=["lane"])
def split_kv_kernel(
    qkv: tl.tensor,
    cache: Cache,
    counts: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    tables: tl.tensor,
    lane: tl.tensor,
    means: tl.tensor,
    log_masses: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The query heads that share a KV head are the rows of one tile."""
    SHARING: tl.constexpr = cache.QUERIES // cache.KV
    release_next(PDL)
    kv_head, count = tl.program_id(0), tl.load(counts + COUNTS.splits)
    member, d = tl.arange(0, BM), tl.arange(0, cache.PADDED)[None, :]
    head, live = kv_head * SHARING + member, member < SHARING
    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        split = splits + index * SPLIT.ints
        row, start, end = tl.load(split + SPLIT.row), tl.load(split + SPLIT.start), tl.load(split + SPLIT.end)
        pages = tables + tl.load(split + SPLIT.page_lists + cache.GROUP) + lane
        oldest = tl.load(rows + row * ROW.ints + ROW.position) - cache.WINDOW + 1
        await_previous(PDL)
        query = load_queries(qkv, cache, row, head[:, None], live[:, None])
        mixed, log_mass = attend_range(
            cache, pages, kv_head, query, start, end, end - 1, oldest, 0, cache.PADDED, 0, BN, STAGES
        )
        at = index * cache.QUERIES + head
        tl.store(means + at[:, None] * cache.PADDED + d, mixed, live[:, None])
        tl.store(log_masses + at, log_mass, live)
    stay_for_previous(PDL)


@triton.jit
def reduce_splits_kernel(
    qkv: tl.tensor,
    cache: Cache,
    counts: tl.tensor,
    generated: tl.tensor,
    means: tl.tensor,
    log_masses: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    FEATURES: tl.constexpr,
    UNROLL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The splits are added one after another, so UNROLL changes no bit."""
    BLOCKS: tl.constexpr = cache.PADDED // FEATURES
    release_next(PDL)
    head, d = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * FEATURES + tl.arange(0, FEATURES)
    for index in range(tl.program_id(1), tl.load(counts + COUNTS.generated), tl.num_programs(1)):
        record = generated + index * GENERATED.ints
        row, first = tl.load(record + GENERATED.row), tl.load(record + GENERATED.first_split)
        count = tl.load(record + GENERATED.splits)
        await_previous(PDL)
        at, every = first * cache.QUERIES + head, tl.arange(0, MAX_SPLITS)
        top = tl.max(tl.load(log_masses + at + every * cache.QUERIES, every < count, float("-inf")))
        mixed, mass = tl.zeros((FEATURES,), tl.float32), 0.0
        for start in range(0, count, UNROLL):
            for split in tl.static_range(UNROLL):
                own, live = at + (start + split) * cache.QUERIES, start + split < count
                weight = tl.exp2(tl.load(log_masses + own, live, float("-inf")) - top)
                mixed, mass = tl.fma(tl.load(means + own * cache.PADDED + d, live, 0.0), weight, mixed), mass + weight
        mixed /= mass
        if sinks is not None:
            mixed *= sink_share(sinks, head, top + tl.log2(mass))
        store_result(qkv, cache, out, row, head, d, mixed, d < cache.SIZE)
    stay_for_previous(PDL)


def decode(
    launch: Launcher,
    qkv: Tensor,
    cache: Cache,
    lane: int,
    sinks: Tensor | None,
    batch: Batch,
    out: Tensor,
    tiling: AttentionTiling,
) -> None:
    queries, padded = cache.QUERIES.value, cache.PADDED.value
    means = qkv.new_empty(len(batch.splits), queries, padded, dtype=torch.float32)
    log_masses = qkv.new_empty(len(batch.splits), queries, dtype=torch.float32)
    launch(
        split_kv_kernel,
        (cache.KV.value, tiling.programs),
        qkv=qkv,
        cache=cache,
        counts=batch.counts,
        splits=batch.splits,
        rows=batch.rows,
        tables=batch.tables,
        lane=lane,
        means=means,
        log_masses=log_masses,
        BM=tiling.rows,
        BN=tiling.keys,
        STAGES=tiling.stages,
        num_warps=tiling.warps,
    )
    features = min(padded, REDUCED_FEATURES)
    launch(
        reduce_splits_kernel,
        (queries * padded // features, min(len(batch.generated), 128)),
        qkv=qkv,
        cache=cache,
        counts=batch.counts,
        generated=batch.generated,
        means=means,
        log_masses=log_masses,
        sinks=sinks,
        out=out,
        FEATURES=features,
        UNROLL=tiling.reduced,
        num_warps=1,
    )
