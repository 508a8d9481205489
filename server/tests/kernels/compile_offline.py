"""`compile_offline.py MODEL CAPABILITY [quantised|awq]`: compiles all that a server would, for an absent GPU."""

import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from world import gemma_spec, gpt2_spec, llama_spec

from lorax_server.extras import SPARE_COLUMNS
from lorax_server.kernels.batch import BatchLayout, Limits, Shape, max_cells
from lorax_server.kernels.gpu import TritonKernels
from lorax_server.kernels.launch import Chip
from lorax_server.kernels.operands import Pool
from lorax_server.kernels.packed import Packed
from lorax_server.model.decoder import Decoder, State
from lorax_server.model.parts import Part
from lorax_server.model.weights import Weights
from lorax_server.sampling.draws import FIELDS, Tables
from lorax_server.sampling.kernels import sample
from lorax_server.shard.graphs import graph_shapes

CHIPS = {75: Chip(75, 72, 65_536), 80: Chip(80, 108, 166_912), 89: Chip(89, 58, 101_376), 90: Chip(90, 132, 232_448)}
MODELS = {
    "gemma": gemma_spec(hidden=2304, mlp=9216, heads=8, kv_heads=4, head_size=256, layers=1, vocab=256000),
    "gpt2": gpt2_spec(hidden=768, mlp=3072, heads=12, kv_heads=12, head_size=64, layers=1, vocab=50257),
    "tiny": llama_spec(layers=1),
    "smollm2": llama_spec(hidden=576, mlp=1536, heads=9, kv_heads=3, head_size=64, layers=1, vocab=49152),
    "qwen2-7b": llama_spec(hidden=3584, mlp=18944, heads=28, kv_heads=4, head_size=128, layers=1, vocab=152064),
    "llama3-8b": llama_spec(hidden=4096, mlp=14336, heads=32, kv_heads=8, head_size=128, layers=1, vocab=128256),
    "half-70b": llama_spec(hidden=8192, mlp=14336, heads=32, kv_heads=4, head_size=128, layers=1, vocab=128256),
}


class AbsentDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def quantise(weights, kind):
    """But for AWQ, three linears each take another coding, one has its inputs out of order, and the last is dense."""

    def packed(linear, coding, group, shuffled=False):
        order = torch.arange(linear.inputs) if shuffled else None
        return replace(linear, weight=Packed.empty(*linear.weight.shape, coding, group, order, weights.device))

    (layer,) = weights.layers
    if kind == "awq":
        linears = {name: packed(getattr(layer, name), "int4", 128) for name in ("qkv", "out", "gate_up", "down")}
        weights.layers = [replace(layer, **linears)]
        return
    qkv, out = packed(layer.qkv, "int8", 32, shuffled=True), packed(layer.out, "fp8", 0)
    weights.layers = [replace(layer, qkv=qkv, out=out, gate_up=packed(layer.gate_up, "int4", 128))]


def compile_decoder(spec, chip, quantised=None):
    """No weight is ever filled, so this takes little memory."""
    triton.runtime.driver.set_active(AbsentDriver(chip.capability))
    limits, device = Limits(8192, 256, 512, 16, len(spec.projections)), torch.device("cpu")
    dtype = torch.bfloat16 if chip.tensor_cores and quantised != "awq" else torch.float16  # as AWQ is published
    kernels, weights = TritonKernels(chip, dtype, max_cells(limits), device), Weights(Part(spec), dtype, device)
    if quantised:
        quantise(weights, quantised)
    decoder, buffer = Decoder(weights, kernels, 1024), torch.empty(BatchLayout(limits.rows, limits).size).int()
    pool = Pool(torch.empty(1, spec.page_elements, dtype=dtype), spec.block_tokens)
    state = State(pool, torch.empty(limits.slots).int(), torch.empty(limits.rows, spec.hidden, dtype=dtype))
    tables = Tables.new(state.last_tokens, limits.slots, spec.vocab + SPARE_COLUMNS)

    def work():
        if chip.tensor_cores:
            kernels.admit_library(weights.layers[0].linears, [128])
        for shape in graph_shapes(limits):
            if isinstance(shape, Shape):
                decoder.forward(BatchLayout(shape.rows, limits).batch(buffer, shape), state)
            else:
                draws = buffer[: FIELDS * shape.rows].view(-1, FIELDS)
                logits = decoder.logits(draws, state, buffer if shape.own_heads else None)
                sample(kernels.launch, logits, draws, shape.stages, tables)

    return kernels.launch.compile(work, lambda *_: None)


if __name__ == "__main__":
    chip = CHIPS[int(sys.argv[2])]
    for kernel in compile_decoder(MODELS[sys.argv[1]], chip, *sys.argv[3:]):
        print(kernel.name, chip.shared_bytes - kernel.metadata.shared)
