"""Times the forward pass alone, as CUDA graphs on random weights, and compares tile shapes. See docs/bench.md."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import reference
import torch
from transformers import LlamaConfig
from weights import AWQ, model_config

from lorax_server.kernels.batch import Batch, BatchLayout, Limits, Shape, bucket_for, buckets, max_cells
from lorax_server.kernels.gpu import TritonKernels
from lorax_server.kernels.launch import Chip, build_stubs
from lorax_server.kernels.operands import Linear, Pool
from lorax_server.kernels.packed import Packed
from lorax_server.kernels.plan import Chunks, Resident, Slots, Strips, locate_strips, write_batch
from lorax_server.kernels.tuning import Tuning
from lorax_server.model.decoder import Decoder, State
from lorax_server.model.families import llama
from lorax_server.model.parts import Part
from lorax_server.model.spec import ModelSpec
from lorax_server.model.weights import Weights
from lorax_server.tiles import strip_count, strip_tiles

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


def random_weights(spec: ModelSpec, awq: bool, dtype: torch.dtype, device: torch.device) -> Weights:
    def packed(linear: Linear) -> Linear:
        outputs, inputs = linear.weight.shape
        weight = Packed.empty(outputs, inputs, "int4", AWQ["group_size"], None, device)
        weight.codes.random_(-(1 << 15), 1 << 15)
        weight.words.random_(16).add_(torch.tensor(2**-9).view(torch.int32))
        return replace(linear, weight=weight)

    weights = Weights(Part(spec), dtype, device)
    for tensor in weights.tensors:
        tensor.normal_(0, 0.02) if tensor.ndim == 2 else tensor.fill_(1)
    for index, layer in enumerate(weights.layers if awq else ()):
        qkv, out, gate_up, down = map(packed, layer.linears)
        weights.layers[index] = replace(layer, qkv=qkv, out=out, gate_up=gate_up, down=down)
    return weights


class Bench:
    def __init__(self, shape: reference.Shape) -> None:
        dtype, device = torch.bfloat16, torch.device("cuda")
        self.spec = spec = llama(LlamaConfig.from_dict(model_config(shape)))
        self.limits = Limits(8192, 256, 512, POSITIONS // spec.block_tokens, spec.modules)
        pages = POOL_BYTES // (spec.page_elements * dtype.itemsize)
        weights = random_weights(spec, shape.awq, dtype, device)
        pool = Pool(torch.empty(pages, spec.page_elements, dtype=dtype, device=device), spec.block_tokens)
        pool.pages.normal_(0, 0.02)
        self.kernels = TritonKernels(Chip.of(device), dtype, max_cells(self.limits), device)
        self.decoder = Decoder(weights, self.kernels, POSITIONS)
        last_tokens = torch.zeros(self.limits.slots, dtype=torch.int32, device=device)
        self.state = State(pool, last_tokens, pool.pages.new_zeros(self.limits.rows, spec.hidden))

    def strips(self, rank: int, first_page: int) -> tuple[Strips, int]:
        """An adapter on every projection, made of whatever the pool holds from `first_page` on, and its end."""
        if rank == 0:
            return np.empty((0, self.limits.modules, 4), np.int32), first_page
        widths = np.array([(p.inputs, p.outputs) for p in self.spec.projections] * self.spec.layers)
        tiles = np.vectorize(strip_tiles)(widths) * strip_count(rank)
        directory = np.column_stack([tiles.cumsum().reshape(-1, 2) - tiles, np.full(len(tiles), strip_count(rank))])
        pages = range(first_page, first_page - int(-tiles.sum() // self.spec.page_tiles))
        return locate_strips(directory, widths, pages, self.spec.page_tiles), pages.stop

    def batch(self, load: Load) -> Batch:
        count, page, strips = load.decodes + load.prompts, 0, []
        for rank in ([adapter.rank for adapter in reference.MIXES[load.mix]] or [0])[:count]:
            adapter, page = self.strips(rank, page)
            strips.append(Resident(adapter, self.spec.vocab))
        slots = Slots(self.limits.slots, self.limits.blocks, self.spec.block_tokens)
        starts = np.array([load.context - 1] * load.decodes + [load.cached] * load.prompts)
        lengths = np.array([1] * load.decodes + [load.chunk] * load.prompts)
        slots.prompt_tokens[load.decodes :] = POSITIONS
        for slot, blocks in enumerate(-(-(starts + lengths) // self.spec.block_tokens)):
            slots.pages[slot, :blocks], page = np.arange(page, page + blocks), page + blocks
        assert page <= len(self.state.pool.pages), f"{load} does not fit the pool"

        order = np.argsort(np.arange(count) % len(strips), kind="stable")
        starts, lengths = starts[order], lengths[order]
        tokens = np.random.default_rng(0).integers(0, self.spec.vocab, lengths.sum())
        chunks = Chunks(order, starts, lengths, lengths.cumsum() - lengths, order, order % len(strips), tokens, strips)
        rows = bucket_for(chunks.rows, buckets(self.limits.rows))
        layout = BatchLayout(rows, self.limits)
        buffer = np.zeros(layout.size, np.int32)
        write_batch(buffer, layout, chunks, slots)
        shape = Shape(rows, chunks.lora(), bool(load.prompts))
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


def changed(tuning: Tuning, change: str) -> Tuning:
    """`change` reads like `matmul:stages=7,depth=64`, for all linears, or like `matmul.3:...`, for the last."""
    target, _, assignments = change.partition(":")
    method, _, index = target.partition(".")
    fields = {name: int(value) for name, value in (pair.split("=") for pair in assignments.split(","))}
    first_modules = (0, 3, 4, 6)

    def choose(subject: Linear, *arguments: Any) -> Any:
        tiling = getattr(tuning, method)(subject, *arguments)
        return tiling._replace(**fields) if not index or subject.module % 7 == first_modules[int(index)] else tiling

    variant = Tuning(tuning.chip, torch.bfloat16)
    setattr(variant, method, choose)
    return variant


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=reference.SHAPES, default="llama3-8b")
    parser.add_argument("--mixes", nargs="+", choices=reference.MIXES, default=list(reference.MIXES))
    parser.add_argument("--steps", nargs="+", default=["1+0", "32+0", "63+1", "0+16"], help="decodes+prompts")
    parser.add_argument("--layers", type=int, default=8, help="how many to run; times are scaled to the whole model")
    parser.add_argument("--try", dest="changes", nargs="+", default=[], help=changed.__doc__)
    options = parser.parse_args()

    torch.cuda.set_stream(torch.cuda.Stream())
    shape = reference.SHAPES[options.shape]
    bench = Bench(replace(shape, layers=options.layers))
    kernels, linears = bench.kernels, bench.decoder.weights.layers[0].linears
    tunings = [kernels.tuning, *(changed(kernels.tuning, change) for change in options.changes)]
    steps = [[Load(mix, *map(int, step.split("+"))) for mix in options.mixes] for step in options.steps]
    batches = {load: bench.batch(load) for loads in steps for load in loads}
    row_counts = sorted({batch.shape.rows for batch in batches.values()})

    def forward(load: Load, tuning: Tuning, layers: int | None = None) -> None:
        kernels.tuning = tuning
        bench.decoder.forward(batches[load], bench.state, layers)

    def everything() -> None:
        kernels.tuning = tunings[0]
        kernels.admit_library(linears, row_counts)
        for load in batches:
            for tuning in tunings:
                forward(load, tuning, 1)

    build_stubs(kernels.launch.compile(everything, lambda *_: None))
    everything()
    print(torch.cuda.get_device_name(), "- ms without the head (and over the first mix): now", *options.changes)
    for loads in steps:
        micros = graph_micros([partial(forward, load, tuning) for load in loads for tuning in tunings])
        table = np.reshape(micros, (len(loads), -1)) * shape.layers / options.layers / 1e3
        for load, row in zip(loads, table, strict=True):
            print(f"{load!s:56}", *(f"{ms:8.3f} ({ms / table[0, 0]:.3f})" for ms in row), flush=True)


if __name__ == "__main__":
    main()
