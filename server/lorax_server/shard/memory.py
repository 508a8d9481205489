"""Shares out the memory: the host cache, the size of a step, and the pool."""

from bisect import bisect_right
from dataclasses import replace

import torch

from lorax_server.errors import UserError
from lorax_server.layout.batch import forward_shapes
from lorax_server.shard.setup import Setup, least_step_tokens
from lorax_server.sizes import GIB, host_memory_bytes, size_text

CPU_POOL_BYTES = 2 * GIB
# What the driver takes for a sublayer of one graph, and for all graphs at the least, with some to spare.
GRAPH_SUBLAYER_BYTES, MIN_GRAPH_BYTES = 80 << 10, 640 << 20
MAX_CONTEXT_BYTES = GIB  # of the GPU's memory in use outside torch, any more is another program's
# With less than this beside the weights, the largest steps' workspace and graphs would take much of the pool.
CRAMPED_BYTES, CRAMPED_STEP_TOKENS = 8 * GIB, 2048


def host_cache_pages(setup: Setup) -> int:
    """Of this shard."""
    request, memory = setup.request, host_memory_bytes()
    size = (
        request.host_cache_bytes
        if request.HasField("host_cache_bytes")
        else min(setup.defaults.host_cache_bytes, memory // 4)
    )
    if size > memory:
        raise UserError(
            f"a host cache of {size_text(size)} is more than the {size_text(memory)} "
            "that this process may use; lower `--host-cache-size`"
        )
    return size // setup.sharding.count // setup.page_bytes


def allowed_gpu_bytes(setup: Setup) -> int:
    return int(torch.cuda.mem_get_info()[1] * (setup.request.cuda_memory_fraction or 1))


def fit_steps(setup: Setup, spare_bytes: int) -> Setup:
    if setup.request.max_step_tokens or spare_bytes >= CRAMPED_BYTES:
        return setup
    rows = max(CRAMPED_STEP_TOKENS, least_step_tokens(setup.spec, setup.limits.slots))
    return replace(setup, limits=setup.limits._replace(rows=rows))


def cpu_pool_pages(setup: Setup) -> int:
    return pool_pages(setup, CPU_POOL_BYTES, host_memory_bytes())


def gpu_pool_pages(setup: Setup, workspace_bytes: int) -> int:
    """All that the largest step's workspace and the graphs will leave."""
    free, total = torch.cuda.mem_get_info()
    used = min(total - free, torch.cuda.memory_reserved() + MAX_CONTEXT_BYTES)
    sublayers = sum(len(layer.sublayers) for layer in setup.spec.layers) + 2 * len(setup.spec.experts)
    graphs = max(GRAPH_SUBLAYER_BYTES * sublayers * len(forward_shapes(setup.limits)), MIN_GRAPH_BYTES)
    available = min(free, allowed_gpu_bytes(setup) - used) - workspace_bytes - graphs
    return pool_pages(setup, available, available)


def request_pages(setup: Setup, tokens: int) -> int:
    """Enough for what the scheduler reserves for a request of this length. Beside a window, that is a small chunk."""
    pages = setup.spec.pages
    chunk = -(-setup.step_tokens_while_streaming // pages.chunk_grid) * pages.chunk_grid
    return pages.request_pages(tokens, chunk, setup.limits.dtype)


def pool_pages(setup: Setup, default: int, available: int) -> int:
    request = setup.request
    if not request.HasField("pool_bytes"):
        size, remedy = default, "free some memory, raise `--cuda-memory-fraction` or use a smaller model"
    elif (size := request.pool_bytes) <= available:
        remedy = "raise `--pool-memory`"
    else:
        raise UserError(
            f"`--pool-memory` is {size_text(size)}, but only {size_text(max(available, 0))} is free beside the model; "
            "lower it or leave it out"
        )
    tokens = request.max_total_tokens or setup.spec.pages.block_tokens
    if (needed := request_pages(setup, tokens) * setup.page_bytes) > size:
        shorten = "lower `--max-total-tokens`, or " if tokens > setup.spec.pages.block_tokens else ""
        raise UserError(
            f"the pool would be {size_text(max(size, 0))}, and a request of {tokens} tokens needs {size_text(needed)}; "
            f"{shorten}{remedy}"
        )
    return size // setup.page_bytes


def context_limit(setup: Setup, pages: int) -> int:
    positions = setup.limits.positions
    tokens = bisect_right(range(1, positions + 1), pages, key=lambda length: request_pages(setup, length))
    if tokens < positions:
        setup.notice(f"the pool holds {tokens} tokens, so requests are limited to that and not the model's {positions}")
    return tokens
