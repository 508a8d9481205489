"""From a `StartRequest` to a ready engine: settles the defaults, loads the model, and shares out the memory."""

import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from lorax_server.errors import UserError
from lorax_server.kernels.batch import Limits, forward_shapes
from lorax_server.kernels.cpu import CpuKernels
from lorax_server.kernels.operands import Pool
from lorax_server.model.checkpoint import Checkpoint
from lorax_server.model.collectives import Collectives
from lorax_server.model.config import read_spec
from lorax_server.model.decoder import Decoder, State
from lorax_server.model.parts import Part
from lorax_server.model.spec import ModelSpec
from lorax_server.model.weights import Weights
from lorax_server.pb import shard_pb2 as pb
from lorax_server.shard.arena import host_arena
from lorax_server.shard.engine import Engine
from lorax_server.shard.ranks import meet
from lorax_server.shard.runner import CpuRunner, Runner
from lorax_server.shard.tiers import Tiers
from lorax_server.sizes import host_memory_bytes, size_text

GIB = 1 << 30
CPU_POOL_BYTES = 2 * GIB
# What the driver takes for a layer of one graph, and for all graphs at the least, with some to spare.
GRAPH_LAYER_BYTES, MIN_GRAPH_BYTES = 160 << 10, 640 << 20
MAX_CONTEXT_BYTES = GIB  # of the GPU's memory in use outside torch, any more is another program's
# With less than this beside the weights, the largest steps' workspace and graphs would take much of the pool.
CRAMPED_BYTES, CRAMPED_STEP_TOKENS = 8 * GIB, 2048
FLOPS_PER_BYTE = 250  # of a GPU's tensor cores over its memory, as GEMMs and split-KV attention achieve them


@dataclass(frozen=True)
class Defaults:
    step_tokens: int
    step_tokens_while_streaming: int
    slots: int
    host_cache_bytes: int  # at most; never above a quarter of the memory


DEFAULTS = {"cpu": Defaults(512, 128, 64, GIB), "cuda": Defaults(8192, 768, 256, 8 * GIB)}


@dataclass(frozen=True)
class Setup:
    """What is settled before any memory is taken."""

    request: pb.StartRequest
    part: Part
    device: torch.device
    dtype: torch.dtype
    positions: int
    limits: Limits
    send: Callable[[pb.StartEvent], None]

    @property
    def spec(self) -> ModelSpec:
        return self.part.spec

    @property
    def page_bytes(self) -> int:
        return self.spec.page_elements * self.dtype.itemsize

    def progress(self, phase: str, in_bytes: bool = False) -> Callable[[int, int], None]:
        def report(done: int, total: int) -> None:
            self.send(pb.StartEvent(progress=pb.Progress(phase=phase, done=done, total=total, in_bytes=in_bytes)))

        report(0, 0)
        return report


def start(request: pb.StartRequest, kind: str, send: Callable[[pb.StartEvent], None]) -> tuple[Engine, pb.ShardInfo]:
    setup, defaults = settle(request, kind, send), DEFAULTS[kind]
    host_pages = host_cache_bytes(request, defaults) // setup.part.ranks // setup.page_bytes
    meet(request.rank, setup.device)

    with ThreadPoolExecutor(1) as background:
        arena = background.submit(host_arena, host_pages, setup.page_bytes, pinned=kind == "cuda")
        try:
            weights = load_weights(setup)
            if kind == "cuda":
                setup = fit_steps(setup, allowed_bytes(request) - mean_bytes(weights))
            runner = gpu_runner(setup, weights) if kind == "cuda" else cpu_runner(setup, weights)
        except torch.OutOfMemoryError as error:
            raise UserError(
                "the model does not fit in the GPU's free memory; stop other programs that use it, "
                "or use a smaller model or a lower `--max-batch-prefill-tokens`"
            ) from error
    spec, limits, pool = setup.spec, setup.limits, runner.state.pool
    engine = Engine(runner, Tiers(setup.part, pool, arena.result()), limits)
    # A full collection of all that start-up left would stall a step by tens of milliseconds.
    gc.collect()
    gc.freeze()

    return engine, pb.ShardInfo(
        dtype=str(setup.dtype).removeprefix("torch."),
        vocab_size=spec.vocab,
        max_total_tokens=context_limit(setup, len(pool.pages)),
        block_tokens=spec.block_tokens,
        page_bytes=setup.page_bytes,
        device_pages=len(pool.pages),
        host_pages=host_pages,
        slots=limits.slots,
        max_step_tokens=limits.rows,
        max_step_tokens_while_streaming=min(defaults.step_tokens_while_streaming, limits.rows),
        double_cost_position=double_cost_position(spec),
        max_step_generated_tokens=limits.generated_rows,
        deterministic=runner.decoder.kernels.deterministic,
        weight_bytes=weights.step_bytes,
        short_positions=spec.short_positions,
        cache_groups=[pb.CacheGroup(kind=pb.CacheGroup.FULL, pages=1)],
        chunk_grid=1,
        replay_double_cost_position=replay_double_cost_position(spec),
    )


def settle(request: pb.StartRequest, kind: str, send: Callable[[pb.StartEvent], None]) -> Setup:
    part = Part(read_spec(Path(request.model_path)), request.rank.index, request.rank.count or 1)
    spec, defaults = part.spec, DEFAULTS[kind]
    check_quantisation(request.quantisation, spec)
    if request.max_total_tokens > spec.positions:
        raise UserError(
            f"`--max-total-tokens` is {request.max_total_tokens}, but the model has {spec.positions} positions; "
            "lower it or leave it out"
        )
    positions = request.max_total_tokens or spec.positions
    rows = min(request.max_step_tokens or defaults.step_tokens, defaults.step_tokens)
    slots = min(request.max_running_requests or defaults.slots, rows)  # every running request has a row in each step
    blocks = -(-positions // spec.block_tokens)
    limits = Limits(rows, slots, 2 * slots, blocks, spec.modules)
    dtype = choose_dtype(request, spec, kind)
    if dtype == torch.float16 and spec.outgrows_float16:
        notice = "this model can overflow float16, which fails the request; serve it in bfloat16, on Ampere or later"
        send(pb.StartEvent(notice=notice))
    return Setup(request, part, torch.device(kind), dtype, positions, limits, send)


def check_quantisation(expected: str, spec: ModelSpec) -> None:
    """compressed-tensors is a container for what several methods make, so it passes for any."""
    found = spec.quantisation.method if spec.quantisation else None
    if expected and found not in (expected, "compressed-tensors"):
        raise UserError(
            f"`--quantize` is {expected}, but the checkpoint is {found or 'not quantised'}, and weights are not "
            f"quantised at start; remove the flag, or use a checkpoint that was saved as {expected}"
        )


def load_weights(setup: Setup) -> Weights:
    progress = setup.progress("loading weights", in_bytes=True)
    checkpoint = Checkpoint(setup.part.whole, Path(setup.request.model_path))
    weights = Weights(setup.part, setup.dtype, setup.device, checkpoint)
    if weights.expanded:
        notice = (
            f"{len(weights.expanded)} quantised modules, such as {weights.expanded[0]}, are held unquantised, since "
            "their groups do not line up with those of the modules beside them or with this shard's part"
        )
        setup.send(pb.StartEvent(notice=notice))
    weights.load(progress)
    return weights


def allowed_bytes(request: pb.StartRequest) -> int:
    return int(torch.cuda.mem_get_info()[1] * (request.cuda_memory_fraction or 1))


def mean_bytes(weights: Weights) -> int:
    """Over the ranks, which must all choose the same size of step."""
    ranks = weights.part.ranks
    return int(Collectives(ranks).exact_sum(torch.tensor([weights.nbytes], device=weights.device))) // ranks


def fit_steps(setup: Setup, spare_bytes: int) -> Setup:
    if setup.request.max_step_tokens or spare_bytes >= CRAMPED_BYTES:
        return setup
    return replace(setup, limits=setup.limits._replace(rows=max(CRAMPED_STEP_TOKENS, setup.limits.slots)))


def host_cache_bytes(request: pb.StartRequest, defaults: Defaults) -> int:
    memory = host_memory_bytes()
    if not request.HasField("host_cache_bytes"):
        return min(defaults.host_cache_bytes, memory // 4)
    if request.host_cache_bytes > memory:
        raise UserError(
            f"a host cache of {size_text(request.host_cache_bytes)} is more than the {size_text(memory)} "
            "that this process may use; lower `--host-cache-size`"
        )
    return request.host_cache_bytes


def double_cost_position(spec: ModelSpec) -> int:
    """Where a prompt token's attention takes as long as its linears, which do their arithmetic about twice as fast."""
    weights = sum(projection.inputs * projection.outputs for projection in spec.projections)
    return weights // (4 * spec.heads * spec.head_size)


def replay_double_cost_position(spec: ModelSpec) -> int:
    """Where reading a generated row's keys and values takes as long as a prompt row's linears."""
    weights = sum(projection.inputs * projection.outputs for projection in spec.projections)
    return max(weights // (2 * FLOPS_PER_BYTE * spec.kv_heads * spec.head_size), 1)


def choose_dtype(request: pb.StartRequest, spec: ModelSpec, kind: str) -> torch.dtype:
    if kind == "cpu":
        name = request.dtype or "float32"
    elif torch.cuda.is_bf16_supported(including_emulation=False):
        name = request.dtype or spec.default_dtype
    elif (name := request.dtype or "float16") == "bfloat16":
        raise UserError("this GPU has no bfloat16; pass `--dtype float16`")
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def new_state(setup: Setup, pages: int) -> State:
    slots, device = setup.limits.slots, setup.device
    return State(
        new_pool(setup, pages),
        torch.zeros(slots, dtype=torch.int32, device=device),
        torch.zeros(setup.limits.rows, setup.spec.hidden, dtype=setup.dtype, device=device),
    )


def new_pool(setup: Setup, pages: int) -> Pool:
    return Pool(
        torch.empty(pages, setup.spec.page_elements, dtype=setup.dtype, device=setup.device), setup.spec.block_tokens
    )


def pool_pages(setup: Setup, default: int, available: int) -> int:
    if not setup.request.HasField("pool_bytes"):
        size, remedy = default, "free some memory, raise `--cuda-memory-fraction` or use a smaller model"
    elif (size := setup.request.pool_bytes) <= available:
        remedy = "raise `--pool-memory`"
    else:
        raise UserError(
            f"`--pool-memory` is {size_text(size)}, but only {size_text(max(available, 0))} is free beside the model; "
            "lower it or leave it out"
        )
    needed = setup.limits.blocks if setup.request.max_total_tokens else 1
    if size // setup.page_bytes < needed:
        raise UserError(
            f"the pool would be {size_text(max(size, 0))}, and a request of {needed * setup.spec.block_tokens} tokens "
            f"needs {size_text(needed * setup.page_bytes)}; {'lower `--max-total-tokens`, or ' * (needed > 1)}{remedy}"
        )
    return size // setup.page_bytes


def context_limit(setup: Setup, pages: int) -> int:
    tokens = min(setup.positions, pages * setup.spec.block_tokens)
    if tokens < setup.positions:
        notice = (
            f"the pool holds {tokens} tokens, so requests are limited to that and not the model's {setup.positions}"
        )
        setup.send(pb.StartEvent(notice=notice))
    return tokens


def cpu_runner(setup: Setup, weights: Weights) -> Runner:
    state = new_state(setup, pool_pages(setup, CPU_POOL_BYTES, host_memory_bytes()))
    kernels = CpuKernels()
    if setup.dtype != torch.float32:
        kernels.deterministic = False
        notice = "in 16 bits on a CPU, an answer may vary with the load; pass `--dtype float32` if it must not"
        setup.send(pb.StartEvent(notice=notice))
    return CpuRunner(Decoder(weights, kernels, setup.positions), state, setup.limits)


def gpu_runner(setup: Setup, weights: Weights) -> Runner:
    from lorax_server.shard.warmup import warm_up  # imports Triton, which a machine without a GPU may lack

    runner, workspace = warm_up(weights, new_state(setup, 1), setup.positions, setup.limits, setup.progress)
    free, total = torch.cuda.mem_get_info()
    used = min(total - free, torch.cuda.memory_reserved() + MAX_CONTEXT_BYTES)
    graphs = max(GRAPH_LAYER_BYTES * setup.spec.layers * len(forward_shapes(setup.limits)), MIN_GRAPH_BYTES)
    available = min(free, allowed_bytes(setup.request) - used) - workspace - graphs
    runner.state = replace(runner.state, pool=new_pool(setup, pool_pages(setup, available, available)))
    if not runner.decoder.kernels.deterministic:
        notice = "this GPU rounds differently in small and large steps, so an answer may vary a little with the load"
        setup.send(pb.StartEvent(notice=notice))
    if not setup.request.eager:
        runner.capture(setup.progress("capturing graphs"))
    return runner
