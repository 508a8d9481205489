"""Tests the kernels at the start, on this device and this torch, with the model's own weights.

A probe request with a random adapter runs a prompt and then a generated row, through a layer of each kind and the head.
Alone, each of its kernels is compared with the reference kernel on the same inputs. In a full step, its result is
compared with the one that it gave alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, islice
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from lorax_server.adapters.adapter import Adapter, ExpertFactors, ExpertPair, Factors
from lorax_server.adapters.packing import Layout
from lorax_server.errors import UserError
from lorax_server.kernels.interface import Kernels
from lorax_server.kernels.reference.kernels import ReferenceKernels
from lorax_server.layout.batch import bucket_for
from lorax_server.layout.pages import Pool
from lorax_server.layout.plan import Chunks, Resident, Slots
from lorax_server.layout.writer import write_batch
from lorax_server.model.collectives import Collectives
from lorax_server.model.decoder import Decoder
from lorax_server.model.layers import Experts
from lorax_server.model.spec import ModelSpec
from lorax_server.sampling.draws import FIELDS
from lorax_server.shard.residents import resident_in
from lorax_server.shard.runner import Runner

PROMPT_TOKENS = 70  # more than a delta net's tile
FILLER_TOKENS = 512
BASE, PROBE, OTHER = range(3)  # adapters, in the order of their rows
RANKS = {PROBE: 16, OTHER: 32}
# Relative errors. Rounding gives a tenth of these at most, and a lost LoRA term several times more.
WRONG = {2: 0.1, 4: 0.01}  # by the bytes of an element
CPU_ROUNDING = 1e-4


def self_test(runner: Runner) -> bool:
    """Whether the probe gave the same bits alone and in a full step, or on a CPU, all but. A wrong result raises."""
    with runner.on_device():
        bench = Bench(runner)
        kernels, tolerance = runner.decoder.kernels, WRONG[runner.limits.dtype.itemsize]
        checked = Checked(kernels, replace(bench.state.pool, pages=bench.state.pool.pages.clone()), tolerance)
        alone, crowded = bench.probe(cast(Kernels, checked), checked.limit), bench.probe(kernels)
        errors = list(map(relative_error, crowded, alone))
    # With experts, a last bit can change one row's choice and so all its result. The prompt's many rows even that out.
    if not (error := errors[0] if bench.weights.spec.experts else max(errors)) <= tolerance:
        raise wrong_result("a request's result in a full step", "its result alone", error)
    return max(errors) <= (0 if runner.buffer.is_cuda else CPU_ROUNDING)


def relative_error(got: Tensor, wanted: Tensor) -> float:
    """Where `wanted` is finite: logits have spare columns, and a model may overflow float16."""
    finite = wanted.isfinite()
    got, wanted = got.double().where(finite, 0), wanted.double().where(finite, 0)
    return float(((got - wanted).norm() / wanted.norm().clamp(min=1e-30)).nan_to_num(torch.inf))


def wrong_result(what: str, against: str, error: float) -> UserError:
    return UserError(
        f"the self-test failed: {what} differs from {against} by {error:.0%}, so answers would be wrong on this device "
        f"with torch {torch.__version__}; install the versions in constraints.txt, and run `lorax-launcher doctor`"
    )


class Checked:
    """Stands in for `Kernels`. Each call also goes to the reference kernels, which have a pool of their own."""

    def __init__(self, kernels: Kernels, pool: Pool, tolerance: float) -> None:
        self.kernels, self.reference, self.pool, self.tolerance = kernels, ReferenceKernels(), pool, tolerance
        self.rows = 0

    def limit(self, rows: int) -> None:
        """The rows after these are padding."""
        self.rows = rows

    def __getattr__(self, name: str) -> Callable[..., Tensor | None]:
        return partial(self.call, name)

    def call(self, name: str, *arguments: Any) -> Tensor | None:
        copies = [
            self.pool if isinstance(it, Pool) else it.clone() if isinstance(it, Tensor) else it for it in arguments
        ]
        result, wanted = getattr(self.kernels, name)(*arguments), getattr(self.reference, name)(*copies)
        got = result
        if name == "add_norm":
            (_, _, _, got, *_), (_, _, _, wanted, *_) = arguments, copies
        if not (error := relative_error(got[: self.rows], wanted[: self.rows])) <= self.tolerance:
            raise wrong_result(f"the kernel `{name}`", "its reference", error)
        if name == "head_gemm":
            got.masked_fill_(wanted.isnan(), torch.nan)  # or whatever its spare columns hold would count next
        return cast(Tensor | None, result)


def random_adapter(spec: ModelSpec, layers: list[int], rank: int, generator: torch.Generator) -> Adapter:
    """Its term in each linear is about as large as the base's. It has LoRA on the head too."""

    def factors(outputs: int, inputs: int, *, of_a: Sequence[int] = (), of_b: Sequence[int] = ()) -> Factors:
        a, b = (torch.randn(shape, generator=generator) for shape in ((*of_a, rank, inputs), (*of_b, outputs, rank)))
        return Factors(a * inputs**-0.5, b, rank**-0.5)

    def of_experts(experts: Experts) -> ExpertFactors:
        """They share the factors that are as wide as the model, which keeps the adapter small."""
        each, (hidden, width) = [experts.count], (spec.hidden, experts.expert.out.inputs)
        inputs = (factors(width, hidden, of_a=[1], of_b=each) for _ in range(2))
        pairs = *inputs, factors(hidden, width, of_a=each, of_b=[1])
        return tuple(ExpertPair(it.a, it.b, it.scale) for it in pairs)

    routed = {spec.path(n, it.name): of_experts(it) for n in layers if (it := spec.layers[n].experts)}
    paths = [spec.path(layer, it.name) for layer in layers for it in spec.layers[layer].projections]
    dense = {path: factors(*spec.shapes[path]) for path in dict.fromkeys([*paths, spec.names.head])}
    return Adapter(dense, spec.vocab, experts=routed)


class Bench:
    """A small pool with two adapters, pages for the probe, and pages that all the other requests share."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.weights, self.limits = runner, runner.decoder.weights, runner.limits
        spec, limits, generator = self.weights.spec, runner.limits, torch.Generator().manual_seed(0)
        self.layers, self.slots, pages = self.weights.samples(), Slots(limits), count()
        self.prompt = min(PROMPT_TOKENS, limits.rows, limits.positions - 1) or 1
        self.filler = min(FILLER_TOKENS, limits.positions)
        for slots, tokens in ((slice(1), self.prompt + 1), (slice(1, None), self.filler)):
            self.slots.prompt_tokens[slots] = self.prompt if slots.start is None else tokens
            blocks = -(-min(tokens, limits.positions) // limits.pages.block_tokens)
            widths = [blocks * it.lanes for it in limits.pages.kv_groups] + [self.slots.pages[-1].shape[1]]
            for table, width in zip(self.slots.pages, widths, strict=False):
                table[slots, :width] = list(islice(pages, width))

        self.residents = [Resident.base(limits.modules, spec.vocab)]
        contents: dict[int, Tensor] = {}
        for rank in RANKS.values():
            packed = Layout(spec, random_adapter(spec, self.layers, rank, generator)).pack(limits.dtype)
            own = {next(pages): piece for piece in packed.finish().split(limits.pages.page_elements)}
            self.residents.append(resident_in(list(own), packed.directory, spec))
            contents |= own
        pool = Pool.empty(next(pages), limits.pages, limits.dtype, self.weights.device)
        pool.pages.zero_()
        for page, piece in contents.items():
            pool.pages[page, : len(piece)] = piece
        self.state, self.buffer = replace(runner.state, pool=pool), torch.zeros_like(runner.batch_buffer)
        held = range(spec.vocab)[self.weights.sharding.tokens]
        self.tokens = np.random.default_rng(0).integers(held.start, held.stop, max(self.filler, self.prompt + 1))

    def probe(self, kernels: Kernels, limit_alone: Callable[[int], None] | None = None) -> list[Tensor]:
        """The hidden states of its prompt and of its generated row, and that row's logits.

        It runs alone if given `limit_alone`, which is told how many rows each step has.
        """
        decoder, results = Decoder(self.weights, kernels, Collectives()), []
        for start, rows in [(0, self.prompt), (self.prompt, 1)][: self.limits.positions]:
            chunks = self.chunks(start, rows, full=limit_alone is None)
            shape = chunks.shape(self.slots, self.runner.row_buckets)
            layout, host = self.runner.layout(shape.rows), np.empty(len(self.buffer), np.int32)
            used = write_batch(host, layout, chunks, self.slots)
            self.buffer[:used] = torch.from_numpy(host[:used])
            if limit_alone:
                limit_alone(rows)
            decoder.forward(layout.batch(self.buffer, shape), self.state, self.layers)
            first = int(chunks.lengths[: chunks.slots.argmin()].sum())
            results.append(self.state.hidden[first : first + rows].clone())
        rows = self.runner.max_draws if limit_alone is None else 1
        draws = self.buffer.new_full((bucket_for(rows, self.runner.draw_buckets or [rows]), FIELDS), first)
        logits = decoder.logits(draws, self.state, self.buffer)
        return [*results, logits[:1, : len(self.weights.head.weight)].clone()]

    def chunks(self, start: int, rows: int, full: bool) -> Chunks:
        """The probe's rows, in slot 0, and if `full`, prompts before and after them for the rest of the step."""
        runs, room = [(PROBE, 0, start, rows)], self.limits.rows - rows if full else 0
        for slot in range(1, self.limits.slots):
            if length := min(self.filler, room, max(self.limits.rows // 3, 1)):
                runs.append((BASE if slot % 2 else OTHER, slot, 0, length))
                room -= length
        adapters, slots, starts, lengths = np.array(sorted(runs)).T
        used, adapters = np.unique(adapters, return_inverse=True)
        residents = [self.residents[adapter] for adapter in used]
        return Chunks(slots, starts, lengths, starts, np.full(len(runs), -1), adapters, self.tokens, residents)
