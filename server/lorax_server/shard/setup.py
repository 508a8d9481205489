"""What is settled from a `StartRequest` and the model's config, before any memory is taken."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from lorax_server.layout.batch import Limits
from lorax_server.model.config import read_spec
from lorax_server.model.sharding import Sharding
from lorax_server.model.spec import ModelSpec
from lorax_server.model.suitability import checked_sharding
from lorax_server.pb import shard_pb2 as pb
from lorax_server.sizes import GIB

MAX_GRID_ROWS = 65535  # some kernels have a program for each row, along an axis that CUDA limits to this
MIN_GENERATED_ROWS = 64  # so that a server with few slots has room for drafts


@dataclass(frozen=True)
class Defaults:
    step_tokens: int
    step_tokens_while_streaming: int
    slots: int
    host_cache_bytes: int  # at most; never above a quarter of the memory


DEFAULTS = {"cpu": Defaults(512, 128, 64, GIB), "cuda": Defaults(8192, 768, 256, 8 * GIB)}


@dataclass(frozen=True)
class Setup:
    request: pb.StartRequest
    sharding: Sharding
    device: torch.device
    limits: Limits
    send: Callable[[pb.StartEvent], None]

    @property
    def spec(self) -> ModelSpec:
        return self.sharding.spec

    @property
    def defaults(self) -> Defaults:
        return DEFAULTS[self.device.type]

    @property
    def step_tokens_while_streaming(self) -> int:
        return min(self.defaults.step_tokens_while_streaming, self.limits.rows)

    @property
    def page_bytes(self) -> int:
        return self.spec.pages.page_elements * self.limits.dtype.itemsize

    def notice(self, text: str) -> None:
        self.send(pb.StartEvent(notice=text))

    def progress(self, phase: str, in_bytes: bool = False) -> Callable[[int, int], None]:
        def report(done: int, total: int) -> None:
            self.send(pb.StartEvent(progress=pb.Progress(phase=phase, done=done, total=total, in_bytes=in_bytes)))

        report(0, 0)
        return report


def settle(request: pb.StartRequest, kind: str, send: Callable[[pb.StartEvent], None]) -> Setup:
    turing = kind == "cuda" and is_before_ampere()
    sharding = checked_sharding(read_spec(Path(request.model_path)), request, turing)
    default_dtype = "float32" if kind == "cpu" else "float16" if turing else sharding.spec.default_dtype
    dtype = getattr(torch, request.dtype or default_dtype)
    if request.fp8_kv:
        sharding = replace(sharding, whole=replace(sharding.whole, kv_per_element=dtype.itemsize))
    spec, defaults = sharding.spec, DEFAULTS[kind]
    asked = request.max_step_tokens or defaults.step_tokens
    slots = min(request.max_running_requests or defaults.slots, asked)  # every running request has a row in each step
    rows = min(max(asked, least_step_tokens(spec, slots)), most_step_tokens(spec))
    positions = request.max_total_tokens or spec.positions
    generated_rows = max(2 * min(slots, rows), MIN_GENERATED_ROWS)
    limits = Limits(rows, min(slots, rows), generated_rows, positions, len(spec.modules), spec.pages, dtype)
    setup = Setup(request, sharding, torch.device(kind), limits, send)
    if request.max_step_tokens and rows != asked:
        bound = "the most that the kernels can address" if rows < asked else "the least that its delta nets allow"
        setup.notice(
            f"a step has up to {rows} tokens, not the {asked} that were asked for: for this model that is {bound}"
        )
    if dtype == torch.float16 and spec.outgrows_float16:
        setup.notice(
            "this model can overflow float16, which fails the request; serve it in bfloat16, on Ampere or later"
        )
    return setup


def least_step_tokens(spec: ModelSpec, slots: int) -> int:
    """A delta net's prompt moves on only by whole tiles, so there must be room for one beside all the streams."""
    return slots + spec.pages.chunk_grid - 1


def most_step_tokens(spec: ModelSpec) -> int:
    """Kernels index a step's activations with int32."""
    sublayers = {sublayer for layer in spec.layers for sublayer in layer.sublayers}
    stacked = (sum(it.outputs for it in sublayer.inputs) for sublayer in sublayers)
    routed = (it.top_k * max(spec.hidden, it.expert.out.inputs) for it in spec.experts.values())
    widest = max(*stacked, *routed, *(it.outputs for it in spec.modules))
    return min((2**31 - 1) // widest, MAX_GRID_ROWS) // 1024 * 1024


def is_before_ampere() -> bool:
    return not torch.cuda.is_bf16_supported(including_emulation=False)
