"""From a `StartRequest` to a ready engine: loads the model, tests the kernels, and tells the router what it has."""

import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from lorax_server.errors import UserError
from lorax_server.kernels.reference.cpu import CpuKernels
from lorax_server.layout.batch import max_adapter_bands
from lorax_server.layout.pages import Pool
from lorax_server.layout.tiles import TILE_RANKS
from lorax_server.model.checkpoint import Checkpoint
from lorax_server.model.collectives import Collectives
from lorax_server.model.decoder import Decoder, State
from lorax_server.model.spec import ModelSpec
from lorax_server.model.weights import Weights
from lorax_server.pb import shard_pb2 as pb
from lorax_server.shard import memory
from lorax_server.shard.arena import host_arena
from lorax_server.shard.engine import Engine
from lorax_server.shard.placement import meet
from lorax_server.shard.runner import CpuRunner, Runner
from lorax_server.shard.self_test import self_test
from lorax_server.shard.setup import Setup, is_before_ampere, settle
from lorax_server.shard.tiers import Tiers

FLOPS_PER_BYTE = 250  # of a GPU's tensor cores over its memory, as GEMMs and split-KV attention achieve them


def start(request: pb.StartRequest, kind: str, send: Callable[[pb.StartEvent], None]) -> tuple[Engine, pb.ShardInfo]:
    setup = settle(request, kind, send)
    host_pages = memory.host_cache_pages(setup)
    meet(request.placement, setup.device)

    with ThreadPoolExecutor(1) as background:
        arena = background.submit(host_arena, host_pages, setup.page_bytes, pinned=kind == "cuda")
        try:
            checkpoint = Checkpoint(setup.sharding.whole, Path(setup.request.model_path))
            weights = load_weights(setup, checkpoint)
            if kind == "cuda":
                setup = memory.fit_steps(setup, memory.allowed_gpu_bytes(setup) - mean_bytes(weights))
            runner = gpu_runner(setup, weights) if kind == "cuda" else cpu_runner(setup, weights)
        except torch.OutOfMemoryError as error:
            raise UserError(
                "the model does not fit in the GPU's free memory; stop other programs that use it, "
                "or use a smaller model or a lower `--max-batch-prefill-tokens`"
            ) from error
    engine = Engine(runner, Tiers(setup.sharding, runner.state.pool, arena.result()), setup.limits)
    # A full collection of all that start-up left would stall a step by tens of milliseconds.
    gc.collect()
    gc.freeze()
    return engine, describe(setup, runner, host_pages, checkpoint.headless)


def load_weights(setup: Setup, checkpoint: Checkpoint) -> Weights:
    progress = setup.progress("loading weights", in_bytes=True)
    limits, fp8_inputs = setup.limits, has_fp8_tensor_cores(setup.device)
    weights = Weights(setup.sharding, limits.dtype, setup.device, limits.positions, checkpoint, fp8_inputs)
    if weights.expanded:
        setup.notice(
            f"{len(weights.expanded)} quantised modules, such as {weights.expanded[0]}, are held unquantised, since "
            "their groups do not line up with those of the modules beside them or with this shard's cut"
        )
    weights.load(progress)
    return weights


def has_fp8_tensor_cores(device: torch.device) -> bool:
    return device.type == "cuda" and not is_before_ampere() and torch.cuda.get_device_capability(device) >= (8, 9)


def mean_bytes(weights: Weights) -> int:
    """Over the shards, which must all choose the same size of step."""
    shards = weights.sharding.count
    return int(Collectives(shards).exact_sum(torch.tensor([weights.nbytes], device=weights.device))) // shards


def new_state(setup: Setup, pages: int) -> State:
    limits, device = setup.limits, setup.device
    return State(
        Pool.empty(pages, limits.pages, limits.dtype, device),
        torch.zeros(limits.slots, dtype=torch.int32, device=device),
        torch.zeros(limits.rows, setup.spec.hidden, dtype=limits.dtype, device=device),
    )


def cpu_runner(setup: Setup, weights: Weights) -> Runner:
    kernels = CpuKernels()
    runner = CpuRunner(Decoder(weights, kernels), new_state(setup, memory.cpu_pool_pages(setup)), setup.limits)
    kernels.deterministic = self_test(runner) and setup.limits.dtype == torch.float32 and not setup.request.fp8_kv
    if setup.request.fp8_kv:  # rounding turns a difference in the last bit into a whole step of FP8
        setup.notice("with FP8 KV on a CPU, an answer may vary with the load; remove `--kv-cache-dtype` if it must not")
    elif setup.limits.dtype != torch.float32:
        setup.notice("in 16 bits on a CPU, an answer may vary with the load; pass `--dtype float32` if it must not")
    elif not kernels.deterministic:
        setup.notice("torch rounds differently in small and large steps, so an answer may vary a little with the load")
    return runner


def gpu_runner(setup: Setup, weights: Weights) -> Runner:
    from lorax_server.shard.warmup import warm_up  # imports Triton, which a machine without a GPU may lack

    runner, workspace = warm_up(weights, new_state(setup, 1), setup.limits, setup.progress)
    runner.decoder.kernels.deterministic &= self_test(runner)
    if not runner.decoder.kernels.deterministic:
        setup.notice(
            "this GPU rounds differently in small and large steps, so an answer may vary a little with the load"
        )
    torch.cuda.empty_cache()
    pool = Pool.empty(memory.gpu_pool_pages(setup, workspace), setup.limits.pages, setup.limits.dtype, setup.device)
    runner.state = replace(runner.state, pool=pool)
    if not setup.request.eager:
        runner.capture(setup.progress("capturing graphs"))
    return runner


def describe(setup: Setup, runner: Runner, host_pages: int, headless: bool) -> pb.ShardInfo:
    spec, limits, device_pages = setup.spec, setup.limits, len(runner.state.pool.pages)
    groups = [
        pb.CacheGroup(kind=pb.CacheGroup.WINDOW if window else pb.CacheGroup.FULL, pages=lanes, window=window)
        for window, lanes in spec.pages.kv_groups
    ]
    if spec.pages.state:
        groups.append(pb.CacheGroup(kind=pb.CacheGroup.STATE, pages=spec.pages.state_pages(limits.dtype).count))
    weights, experts = runner.decoder.weights, None
    if own := next(iter(spec.experts.values()), None):
        experts = pb.Experts(count=own.count, top_k=own.top_k, bytes_each=weights.expert_bytes // own.count)
    return pb.ShardInfo(
        dtype=str(limits.dtype).removeprefix("torch."),
        vocab_size=spec.vocab,
        max_total_tokens=memory.context_limit(setup, device_pages),
        block_tokens=spec.pages.block_tokens,
        page_bytes=setup.page_bytes,
        device_pages=device_pages,
        host_pages=host_pages,
        slots=limits.slots,
        max_step_tokens=limits.rows,
        max_step_tokens_while_streaming=setup.step_tokens_while_streaming,
        double_cost_position=double_cost_position(spec),
        replay_double_cost_position=replay_double_cost_position(spec),
        max_step_generated_tokens=limits.generated_rows,
        max_step_sampled_tokens=runner.max_draws,
        step_sizes=runner.row_buckets,
        deterministic=runner.decoder.kernels.deterministic,
        weight_bytes=weights.step_bytes,
        experts=experts,
        short_positions=spec.short_positions,
        cache_groups=groups,
        chunk_grid=spec.pages.chunk_grid,
        max_adapter_rank=max_adapter_bands(spec.pages) * TILE_RANKS,
        headless=headless,
    )


def linear_weights(spec: ModelSpec) -> int:
    """Those that one token is multiplied by."""
    routed = sum(own.top_k * it.inputs * it.outputs for own in spec.experts.values() for it in own.projections)
    return routed + sum(it.inputs * it.outputs for it in spec.modules)


def double_cost_position(spec: ModelSpec) -> int:
    """Where a prompt token's attention takes as long as its linears, which do their arithmetic about twice as fast."""
    return linear_weights(spec) // (4 * sum(it.heads * it.head_size for it in spec.attentions.values()))


def replay_double_cost_position(spec: ModelSpec) -> int:
    """Where reading a generated row's keys and values takes as long as a prompt row's linears."""
    keys = sum(spec.kv_heads(layer) * it.head_size for layer, it in spec.attentions.items())
    return max(linear_weights(spec) // (2 * FLOPS_PER_BYTE * keys), 1)
