"""Times the forward pass alone, as CUDA graphs on random weights, and compares tile shapes. See README.md."""

import argparse
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice, pairwise
from typing import Any

import numpy as np
import reference
import torch
from shapes import AWQ, SHAPES, Shape, model_config
from transformers import AutoConfig

from lorax_server.adapters.adapter import Adapter, ExpertFactors, ExpertPair, Factors
from lorax_server.adapters.packing import ShardLayout
from lorax_server.kernels.gpu import TritonKernels
from lorax_server.kernels.interface import Linear
from lorax_server.kernels.launch import Chip, build_stubs
from lorax_server.kernels.tuning import Tuning
from lorax_server.layout.batch import Batch, BatchLayout, Limits, buckets
from lorax_server.layout.fp8_weight import FP8, FP8_MAX, Fp8Weight
from lorax_server.layout.packed_weight import Packed
from lorax_server.layout.pages import Pool
from lorax_server.layout.plan import Chunks, Resident, Slots
from lorax_server.layout.writer import write_batch
from lorax_server.model import nf4
from lorax_server.model.decoder import Decoder, State
from lorax_server.model.families import FAMILIES
from lorax_server.model.sharding import Sharding
from lorax_server.model.spec import ModelSpec
from lorax_server.model.weights import Weights
from lorax_server.shard.residents import resident_in

POSITIONS = 32768
POOL_BYTES = 12 << 30


@dataclass(frozen=True)
class Load:
    """The requests of one step."""

    mix: str
    decodes: int = 0
    prompts: int = 0
    context: int = 544  # of each decode
    chunk: int = 512  # of each prompt...
    cached: int = 0  # ...after this many tokens

    def __str__(self) -> str:
        decodes = f" {self.decodes} decodes at {self.context}" * bool(self.decodes)
        return self.mix + decodes + f" {self.prompts} prompts of {self.chunk} at {self.cached}" * bool(self.prompts)


def random_weights(spec: ModelSpec, shape: Shape, dtype: torch.dtype, device: torch.device) -> Weights:
    def packed(linear: Linear) -> Linear:
        outputs, inputs = linear.weight.shape
        if shape.fp8:
            codes = torch.randn(outputs, inputs, device=device).mul(80).clamp(-FP8_MAX, FP8_MAX).to(FP8)
            return replace(linear, weight=Fp8Weight(codes, torch.full((1, outputs), 1 / 4096, device=device)))
        group = AWQ["group_size"] if shape.awq else nf4.BLOCK
        weight = Packed.empty(outputs, inputs, "int4" if shape.awq else "nf4", group, None, device)
        weight.codes.random_(-(1 << 15), 1 << 15)
        weight.words.random_(16).add_(torch.tensor(2**-9).view(torch.int32))
        return replace(linear, weight=weight)

    weights = Weights(Sharding(spec), dtype, device, POSITIONS)
    for tensor in weights.tensors:
        tensor.normal_(0, 0.02) if tensor.ndim == 2 else tensor.fill_(1)
    if spec.experts:  # so that each token chooses its own
        weights.embedding.table.normal_()
    if shape.quantised:
        weights.with_linears(packed)
    return weights


class Bench:
    def __init__(self, shape: Shape) -> None:
        dtype, device, config = torch.bfloat16, torch.device("cuda"), model_config(replace(shape, awq=False, fp8=False))
        self.spec = spec = FAMILIES[config["model_type"]](AutoConfig.for_model(**config))
        self.limits = Limits(8192, 256, 512, POSITIONS, len(spec.modules), spec.pages, dtype)
        weights = random_weights(spec, shape, dtype, device)
        pool = Pool.empty(POOL_BYTES // (spec.pages.page_elements * dtype.itemsize), spec.pages, dtype, device)
        pool.pages.normal_(0, 0.02)
        self.kernels = TritonKernels(Chip.of(device), dtype, self.limits.cells, device)
        self.decoder = Decoder(weights, self.kernels)
        last_tokens = torch.zeros(self.limits.slots, dtype=torch.int32, device=device)
        self.state = State(pool, last_tokens, pool.pages.new_zeros(self.limits.rows, spec.hidden))

    def resident(self, rank: int, pages: Iterator[int]) -> Resident:
        """An adapter on every projection but routers, made of whatever the next pages hold."""
        if rank == 0:
            return Resident.base(self.limits.modules, self.spec.vocab)
        spec, routers = self.spec, {it.router.name for it in self.spec.experts.values()}

        def factors(outputs: int, inputs: int, *experts: int) -> tuple[torch.Tensor, torch.Tensor]:
            empty = partial(torch.empty, device="meta")
            return empty(*experts, rank, inputs), empty(*experts, outputs, rank)

        adapted = (path for path in spec.linears if not path.endswith(tuple(routers)))
        dense = {path: Factors(*factors(*spec.shapes[path])) for path in adapted}
        experts: dict[str, ExpertFactors] = {
            path: tuple(ExpertPair(*factors(it.outputs, it.inputs, own.count)) for it in own.projections)
            for path, own in spec.experts.items()
        }
        layout = ShardLayout(spec, Adapter(dense, spec.vocab, experts=experts))
        own_pages = list(islice(pages, -(-layout.elements // spec.pages.page_elements)))
        return resident_in(own_pages, layout.directory, spec)

    def batch(self, load: Load) -> Batch:
        requests, pages, slots = load.decodes + load.prompts, count(), Slots(self.limits)
        ranks = ([adapter.rank for adapter in reference.MIXES[load.mix]] or [0])[:requests]
        residents = [self.resident(rank, pages) for rank in ranks]
        starts = np.array([load.context - 1] * load.decodes + [load.cached] * load.prompts)
        lengths = np.array([1] * load.decodes + [load.chunk] * load.prompts)
        slots.prompt_tokens[load.decodes :] = POSITIONS
        for slot, blocks in enumerate(-(-(starts + lengths) // self.spec.pages.block_tokens)):
            widths = [blocks * group.lanes for group in self.spec.pages.kv_groups] + [slots.pages[-1].shape[1]]
            for table, width in zip(slots.pages, widths, strict=False):
                table[slot, :width] = list(islice(pages, width))
        assert next(pages) <= len(self.state.pool.pages), f"{load} does not fit the pool"

        order = np.argsort(np.arange(requests) % len(ranks), kind="stable")
        starts, lengths, adapters = starts[order], lengths[order], order % len(ranks)
        tokens = np.random.default_rng(0).integers(0, self.spec.vocab, lengths.sum())
        chunks = Chunks(order, starts, lengths, lengths.cumsum() - lengths, order, adapters, tokens, residents)
        shape = chunks.shape(slots, buckets(self.limits.rows))
        layout = BatchLayout(shape.rows, self.limits)
        buffer = np.zeros(layout.size, np.int32)
        write_batch(buffer, layout, chunks, slots)
        return layout.batch(torch.from_numpy(buffer).to(self.state.hidden.device), shape)


def graph_micros(works: Sequence[Callable[[], object]], repeats: int = 5) -> list[float]:
    """The median time of each as a graph. They take turns, since the clock sags under load."""
    graphs, memory = [], torch.cuda.graph_pool_handle()
    for work in works:
        graphs.append(torch.cuda.CUDAGraph())
        graphs[-1].capture_begin(memory)
        work()
        graphs[-1].capture_end()
    marks = [torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))]
    for graph in graphs * (1 + repeats):
        graph.replay()
        marks.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
    marks[-1].synchronize()
    times = [before.elapsed_time(after) * 1e3 for before, after in pairwise(marks)][len(graphs) :]
    return [statistics.median(times[index :: len(graphs)]) for index in range(len(graphs))]


def kernel_micros(work: Callable[[], object]) -> dict[str, float]:
    """By kernel, longest first. With PDL a kernel's time includes its wait for the one before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    times = {event.key[:24]: event.device_time_total for event in profile.key_averages() if event.device_time_total}
    return dict(sorted(times.items(), key=lambda pair: -pair[1]))


def changed(tuning: Tuning, change: str) -> Tuning:
    """`change` reads like `gemm:stages=7,depth=64`, for all linears, or like `gemm.4096x14336:...`, for one shape."""
    target, _, assignments = change.partition(":")
    method, _, shape = target.partition(".")
    fields = {name: int(value) for name, value in (pair.split("=") for pair in assignments.split(","))}

    def choose(subject: Linear, *arguments: Any) -> Any:
        tiling = getattr(tuning, method)(subject, *arguments)
        if isinstance(tiling, int):
            return fields["rows"]
        return tiling._replace(**fields) if not shape or "x".join(map(str, subject.weight.shape)) == shape else tiling

    variant = Tuning(tuning.chip, torch.bfloat16)
    setattr(variant, method, choose)
    return variant


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama3-8b")
    parser.add_argument("--mixes", nargs="+", choices=reference.MIXES, default=list(reference.MIXES))
    parser.add_argument("--steps", nargs="+", default=["1+0", "32+0", "63+1", "0+16"], help="decodes+prompts")
    parser.add_argument(
        "--layers", type=int, help="how many to run (default: all); times are scaled to the whole model"
    )
    parser.add_argument("--profile", action="store_true", help="also print each kernel's microseconds")
    parser.add_argument("--try", dest="changes", nargs="+", default=[], help=changed.__doc__)
    options = parser.parse_args()

    torch.cuda.set_stream(torch.cuda.Stream())
    shape = SHAPES[options.shape]
    layers = options.layers or shape.layers
    bench = Bench(replace(shape, layers=layers))
    kernels, linears = bench.kernels, bench.decoder.weights.sample_linears()
    tunings = [kernels.tuning, *(changed(kernels.tuning, change) for change in options.changes)]
    steps = [[Load(mix, *map(int, step.split("+"))) for mix in options.mixes] for step in options.steps]
    batches = {load: bench.batch(load) for loads in steps for load in loads}
    row_counts = sorted({batch.shape.rows for batch in batches.values()})

    def forward(load: Load, tuning: Tuning, layers: list[int] | None = None) -> None:
        kernels.tuning = tuning
        bench.decoder.forward(batches[load], bench.state, layers)

    def everything() -> None:
        kernels.tuning = tunings[0]
        kernels.admit_cublas(linears, row_counts)
        for load in batches:
            for tuning in tunings:
                forward(load, tuning, bench.decoder.weights.samples() * 2)

    build_stubs(kernels.launch.compile(everything, lambda *_: None))
    everything()
    print(torch.cuda.get_device_name(), "- ms without the head (and over the first mix): now", *options.changes)
    for loads in steps:
        micros = graph_micros([partial(forward, load, tuning) for load in loads for tuning in tunings])
        table = np.reshape(micros, (len(loads), -1)) * shape.layers / layers / 1e3
        for load, row in zip(loads, table, strict=True):
            print(f"{load!s:56}", *(f"{ms:8.3f} ({ms / table[0, 0]:.3f})" for ms in row), flush=True)
            if options.profile:
                times = kernel_micros(partial(forward, load, tunings[0]))
                print("   ", *(f"{name} {time:.0f};" for name, time in times.items()), flush=True)


if __name__ == "__main__":
    main()
