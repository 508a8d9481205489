"""Compiles what a server would, for an absent GPU. Triton caches the results on disk.

It prints JSON: the kernels that each model launches, and the memory that each compiled variant leaves spare.
"""

import argparse
import gc
import json
from dataclasses import replace

import torch
import triton
from specs import gemma4_spec, gemma_spec, gpt2_spec, gpt_oss_spec, llama_spec, mixture_spec, olmo_spec, qwen_spec
from triton.backends.compiler import GPUTarget
from variants import Recorder, chosen

from lorax_server.kernels.gpu import TritonKernels
from lorax_server.kernels.interface import ExpertLinear
from lorax_server.kernels.launch import Chip, Launcher
from lorax_server.layout.batch import BatchLayout, Limits, Shape
from lorax_server.layout.extras import SPARE_COLUMNS
from lorax_server.layout.fp8_weight import BLOCK, Fp8Weight
from lorax_server.layout.packed_weight import Packed
from lorax_server.layout.pages import Pool
from lorax_server.model.decoder import Decoder, State
from lorax_server.model.sharding import Sharding
from lorax_server.model.weights import Weights
from lorax_server.sampling.draws import FIELDS, Tables
from lorax_server.sampling.kernels import sample
from lorax_server.shard.graphs import graph_shapes

CHIPS = {75: Chip(75, 72, 65_536), 80: Chip(80, 108, 166_912), 89: Chip(89, 58, 101_376), 90: Chip(90, 132, 232_448)}
CHIPS |= {100: Chip(100, 148, 232_448), 120: Chip(120, 170, 101_376)}
MODELS = {
    "gemma": gemma_spec(hidden=2304, mlp=9216, heads=8, kv_heads=4, head_size=256, layers=1, vocab=256000),
    "gpt2": gpt2_spec(hidden=768, mlp=3072, heads=12, kv_heads=12, head_size=64, layers=1, vocab=50257),
    "tiny": llama_spec(layers=1),
    "smollm2": llama_spec(hidden=576, mlp=1536, heads=9, kv_heads=3, head_size=64, layers=1, vocab=49152),
    "qwen2-7b": llama_spec(hidden=3584, mlp=18944, heads=28, kv_heads=4, head_size=128, layers=1, vocab=152064),
    "llama3-8b": llama_spec(hidden=4096, mlp=14336, heads=32, kv_heads=8, head_size=128, layers=1, vocab=128256),
    "qwen3.5": qwen_spec(16, 32, 128, 128, hidden=4096, mlp=12288, heads=16, kv_heads=4, head_size=256),
    "gemma4": gemma4_spec(hidden=2560, mlp=10240, heads=8, kv_heads=2, head_size=512),
    "olmo": olmo_spec(hidden=4096, mlp=11008, heads=32, kv_heads=32, head_size=128, layers=1),
    "qwen3-moe": mixture_spec(128, 8, hidden=2048, mlp=768, heads=32, kv_heads=4, head_size=128, layers=1),
    "gpt-oss": gpt_oss_spec(count=32, top_k=4, hidden=2880, mlp=2880, heads=64, kv_heads=8, head_size=64, layers=1),
    "half-70b": llama_spec(hidden=8192, mlp=14336, heads=32, kv_heads=4, head_size=128, layers=1, vocab=128256),
}
TENSOR_MEMORY_COLUMNS = 512  # of an SM, on the chips that have any
MIXED_CODINGS = [("int8", 32, True), ("fp8", 0, False), ("int4", 128, False), ("nf4", 64, False)]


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
    """But for AWQ, each linear takes another coding, and one has its inputs out of order."""
    codings = iter([("int4", 128, False)] * 4 if kind == "awq" else MIXED_CODINGS)

    def packed(linear):
        if (own := next(codings, None)) is None:
            return linear
        coding, group, shuffled = own
        order = torch.arange(linear.inputs) if shuffled else None
        return replace(linear, weight=Packed.empty(*linear.weight.shape, coding, group, order, weights.device))

    weights.with_linears(packed)


def in_fp8(weights):
    """The mixer has a static scale, and the MLP has blocks."""

    def rounded(linear):
        in_mlp = linear.module >= weights.layers[0].ffn.inputs[0].module
        blocks = linear.inputs // BLOCK if in_mlp else 1
        return replace(linear, weight=Fp8Weight.empty(*linear.weight.shape, blocks, not in_mlp, weights.device))

    weights.with_linears(rounded)


def in_mxfp4(linear):
    if not isinstance(linear, ExpertLinear):
        return linear
    return replace(linear, weight=Packed.empty(*linear.weight.shape, "fp4", 32, None, linear.weight.device))


def start(spec, launch, form=None):
    """Launches what a server does as it starts. No weight is ever filled, so this takes little memory.

    `mixers` and `mxfp4` leave out the dense linears, the head and sampling. `fp8` and `awq` have FP8 KV.
    """
    chip = launch.chip
    spec = replace(spec, kv_per_element=2) if form in ("fp8", "awq") else spec
    dtype = torch.bfloat16 if chip.tensor_cores and form != "awq" else torch.float16  # as AWQ is published
    limits, device = Limits(8192, 256, 512, 1024, len(spec.modules), spec.pages, dtype), torch.device("cpu")
    kernels, weights = TritonKernels(chip, dtype, limits.cells, device), Weights(Sharding(spec), dtype, device, 1024)
    kernels.launch = launch
    if form in ("quantised", "awq"):
        quantise(weights, form)
    if form == "fp8":
        in_fp8(weights)
    if form == "mxfp4":
        weights.with_linears(in_mxfp4)
        form = "mixers"
    decoder, buffer = Decoder(weights, kernels), torch.empty(BatchLayout(limits.rows, limits).size, dtype=torch.int32)
    hidden = torch.empty(limits.rows, spec.hidden, dtype=dtype)
    state = State(Pool.empty(1, spec.pages, dtype, device), torch.empty(limits.slots, dtype=torch.int32), hidden)
    tables = Tables.new(state.last_tokens, limits.slots, spec.vocab + SPARE_COLUMNS)
    if form == "mixers":
        kernels.adapted_gemm = lambda x, linear, *_: x.new_empty(len(x), sum(linear.output_widths))

    if chip.tensor_cores and form != "mixers":
        kernels.admit_cublas(weights.sample_linears(), [128])
    for shape in graph_shapes(limits):
        if isinstance(shape, Shape):
            decoder.forward(BatchLayout(shape.rows, limits).batch(buffer, shape), state)
        elif form != "mixers":
            draws = buffer[: FIELDS * shape.rows].view(-1, FIELDS)
            logits = decoder.logits(draws, state, buffer if shape.own_heads else None)
            sample(kernels.launch, logits, draws, shape.stages, tables)
    outputs = torch.empty(spec.hidden)
    kernels.fold(hidden, buffer[None], outputs, outputs)
    kernels.label(hidden, buffer[None], state.pool, buffer, outputs)


def compile_model(spec, chip, form=None):
    """Every variant."""
    triton.runtime.driver.set_active(AbsentDriver(chip.capability))
    launch = Launcher(chip)
    return launch.compile(lambda: start(spec, launch, form), lambda *_: None)


def compile_variants(variants, chip):
    triton.runtime.driver.set_active(AbsentDriver(chip.capability))
    launch = Launcher(chip)

    def work():
        for variant in variants:
            launch(variant.kernel, variant.grid, **variant.arguments)

    return launch.compile(work, lambda *_: None)


def main(capability, models, every):
    chip, launched, variants, compiled = CHIPS[capability], {}, {}, []
    for argument in models:
        model, _, form = argument.partition(":")
        start(MODELS[model], recorder := Recorder(chip), form)
        launched[argument] = sorted({variant.kernel.__name__ for variant in recorder.variants.values()})
        variants |= recorder.variants
        compiled += compile_model(MODELS[model], chip, form) if every else []
    spare = [
        {
            "name": kernel.name,
            "shared_bytes": chip.shared_bytes - kernel.metadata.shared,
            "tensor_columns": TENSOR_MEMORY_COLUMNS - (kernel.metadata.tmem_size or 0),
        }
        for kernel in compiled or compile_variants(chosen(variants.values()), chip)
    ]
    print(json.dumps({"launched": launched, "spare": spare}))


if __name__ == "__main__":
    gc.freeze()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=CHIPS)
    parser.add_argument("models", nargs="+", metavar="MODEL[:FORM]")
    parser.add_argument("--every", action="store_true", help="every variant, and not only those of variants.py")
    triton.knobs.compilation.store_binary_only = triton.knobs.compilation.disable_line_info = True
    torch.randn = torch.empty  # no kernel runs, and filling the operands of the start's checks would take minutes
    main(**vars(parser.parse_args()))
