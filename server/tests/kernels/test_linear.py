from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from lorax_server.adapters.adapter import Factors
from lorax_server.kernels.gpu import gemm_shape
from lorax_server.kernels.launch import build_stubs
from lorax_server.kernels.linear import dequantise
from lorax_server.kernels.linear.fp8 import round_inputs
from lorax_server.kernels.reference.kernels import ReferenceKernels
from lorax_server.kernels.tuning import LONG_INPUTS
from lorax_server.layout.batch import Lora, loras_for
from lorax_server.layout.fp8_weight import Fp8Weight
from lorax_server.model.sharding import Sharding

from .specs import llama_spec, qwen_spec
from .world import World, with_fp8_weight, with_packed_weight, worst_row_error

# No width is a multiple of 64, the MLP is wide enough for shrink to split its sum, and strips cross pages.
AWKWARD = llama_spec(hidden=200, mlp=584, heads=3, kv_heads=1, head_size=40, bias=True)
LLAMA_8B = llama_spec(hidden=4096, mlp=14336, heads=32, kv_heads=8, head_size=128)
QWEN2_7B = llama_spec(hidden=3584, mlp=18944, heads=28, kv_heads=4, head_size=128)  # its MLP has tiles of its own
FP8_WIDTHS = llama_spec(hidden=256, mlp=384, heads=3, kv_heads=1, head_size=128, bias=True)
FP8_SUMS = 5e-3  # Hopper's tensor cores keep only about 14 bits of a sum of FP8 products


def sparse(layer, name):
    return {"q": 24, "v": 3, "up": 40}.get(name, 0) * layer


def mixed_runs(world, lengths, ranks=(8, sparse, 16, 70)):
    adapters = [0, *map(world.add_adapter, ranks)]
    return [(slot, 0, length, adapter) for slot, (length, adapter) in enumerate(zip(lengths, adapters, strict=True))]


def exact(world, x, linear, runs):
    """From the factors themselves, in float64."""
    base = x, linear.weight
    if isinstance(linear.weight, Fp8Weight):
        base = linear.weight.rounded(x).dense(), linear.weight.dense()
    y = F.linear(*(it.double() for it in base), None if linear.bias is None else linear.bias.double())
    lengths = [length for _, _, length, _ in runs]
    for (*_, adapter), inputs, outputs in zip(runs, x.double().split(lengths), y.split(lengths), strict=True):
        for module, own in enumerate(outputs.split(linear.widths, 1), linear.module):
            if pair := world.adapters[adapter].factors.get(world.spec.modules[module].name):
                own += inputs @ pair.a.to(inputs).T @ pair.b[Sharding(world.spec).cut(module).rows].to(inputs).T
    return F.silu(y.chunk(2, 1)[0]) * y.chunk(2, 1)[1] if linear.gated else y


def test_the_reference_applies_each_rows_own_factors():
    world = World(AWKWARD, torch.float32, "cpu")
    runs = mixed_runs(world, [3, 70, 1, 9, 60])
    for linear in (linear for layer in world.weights.layers for linear in layer.linears):
        x = world.randn(143, linear.inputs)
        y = ReferenceKernels().linear(x, linear, world.pool, world.batch(runs))
        assert worst_row_error(y, exact(world, x, linear, runs)) < 1e-5


@pytest.mark.parametrize(
    ("lengths", "lora", "cublas"),
    [
        ([2, 1, 3, 1, 4], Lora.MANY, False),
        ([2, 1, 3, 1, 4], Lora.FEW, False),
        ([2, 1, 3, 1, 4], Lora.NONE, False),
        ([20, 1, 9, 1, 14], Lora.MANY, False),
        ([70, 9, 30, 2, 20], Lora.MANY, False),
        ([70, 9, 30, 2, 20], Lora.HEAVY, False),
        ([70, 9, 30, 2, 20], Lora.MANY, True),
        ([70, 9, 30, 2, 20], Lora.FEW, True),
        ([70, 9, 30, 2, 20], Lora.NONE, True),
    ],
)
def test_linears_match_the_reference(target, lengths, lora, cublas):
    world, kernels = target.world(AWKWARD)
    batch, rows = world.batch(mixed_runs(world, lengths), padding=3, lora=lora), sum(lengths)
    for linear in world.weights.layers[1].linears:
        x = world.randn(rows + 3, linear.inputs)
        x[rows:] = torch.nan
        if cublas:
            kernels.cublas_shapes.add(gemm_shape(linear, len(x)))
        got, wanted = (each.linear(x, linear, world.pool, batch)[:rows] for each in (kernels, ReferenceKernels()))
        assert worst_row_error(got, wanted) < target.tolerance
    assert not kernels.tickets.any()


@pytest.mark.parametrize(
    ("coding", "group", "shuffled"),
    [
        *[("int4", 128, False), ("int4", 32, True), ("int4", 0, False)],
        *[("int8", 64, True), ("fp8", 128, False), ("nf4", 64, False)],
    ],
)
def test_packed_weights_give_the_product_of_what_their_codes_mean(target, coding, group, shuffled):
    world, kernels = target.world(AWKWARD)
    runs, layer = mixed_runs(world, [2, 3], ranks=[24]), world.weights.layers[1]
    batch = world.batch(runs)
    for dense in (*layer.mixer.inputs, *layer.ffn.inputs):
        (linear, meant), x = with_packed_weight(dense, coding, group, shuffled), world.randn(5, dense.inputs)
        wanted = exact(world, x, replace(dense, weight=meant), runs)
        for each in (kernels, ReferenceKernels()):
            assert worst_row_error(each.linear(x, linear, world.pool, batch), wanted) < target.tolerance
        assert torch.equal(dequantise.dense(kernels.launch, linear.weight, x.dtype), linear.weight.dense(x.dtype))


@pytest.mark.parametrize("rows", [5, 12])
def test_nf4_weights_do_too_in_the_tiles_for_steps_without_lora(interpreter, rows):
    for mlp, long in ((200, False), (LONG_INPUTS + 64, True)):
        world, kernels = interpreter.world(llama_spec(hidden=64, mlp=mlp, heads=1, kv_heads=1, layers=1, bias=True))
        ffn, runs = world.weights.layers[0].ffn, [(0, 0, rows, 0)]
        dense = ffn.out if long else ffn.inputs[0]
        (linear, meant), x = with_packed_weight(dense, "nf4", 64), world.randn(rows, dense.inputs)
        assert kernels.tuning.gemm(linear, rows, Lora.NONE).rows_first == long
        got = kernels.linear(x, linear, world.pool, world.batch(runs))
        assert worst_row_error(got, exact(world, x, replace(dense, weight=meant), runs)) < interpreter.tolerance


@pytest.mark.parametrize("scales", ["token", "block", "static"])
def test_inputs_round_to_fp8_as_the_reference_rounds_them(ada, scales):
    world, kernels = ada.world(FP8_WIDTHS)
    weight = with_fp8_weight(world.weights.layers[0].ffn.out, scales == "block", scales == "static").weight
    x = world.randn(6, 384) * world.randn(6, 384).mul(2).exp()
    x[0], x[1, 0], x[2, 0], x[3] = 0, 448 * 64, 450 * 64, x[3] * 1e-4
    got, wanted = round_inputs(kernels.launch, x, weight), weight.rounded(x)
    assert torch.equal(got.scales, wanted.scales) and torch.equal(got.dense(), wanted.dense())
    if scales != "static":  # the least power of two that loses nothing to saturation
        assert wanted.scales[0, 1:3].tolist() == [64, 128]
        assert worst_row_error(wanted.dense()[1:], x[1:]) < 2**-4


@pytest.mark.parametrize("scales", ["token", "block", "static"])
@pytest.mark.parametrize("lengths", [[2, 3], [40, 31]])
def test_fp8_products_take_rounded_inputs_and_lora_takes_them_as_they_are(ada, scales, lengths):
    world, kernels = ada.world(FP8_WIDTHS)
    runs, layer = mixed_runs(world, lengths, ranks=[24]), world.weights.layers[1]
    batch, tolerance = world.batch(runs), ada.tolerance + FP8_SUMS * (ada.device == "cuda")
    for dense in (*layer.ffn.inputs, layer.ffn.out):
        linear = with_fp8_weight(dense, scales == "block", scales == "static")
        x = world.randn(sum(lengths), linear.inputs)
        for each in (kernels, ReferenceKernels()):
            got = each.linear(x, linear, world.pool, batch)
            assert worst_row_error(got, exact(world, x, linear, runs)) < tolerance


@pytest.mark.parametrize(("rows", "rank"), [(12, 8), (70, 24), (260, 24)])
def test_other_steps_multiply_by_packed_weights_too(target, rows, rank):
    world, kernels = target.world(AWKWARD)
    runs, dense = mixed_runs(world, [rows - 3, 3], ranks=[rank]), world.weights.layers[1].mixer.out
    (linear, meant), x = with_packed_weight(dense, "int4", 32, True), world.randn(rows, dense.inputs)
    got = kernels.linear(x, linear, world.pool, world.batch(runs))
    assert worst_row_error(got, exact(world, x, replace(dense, weight=meant), runs)) < target.tolerance


@pytest.mark.parametrize("lengths", [[2, 1, 3, 1, 4], [40, 9, 10, 2, 20]])
def test_each_of_a_delta_nets_six_slices_gets_its_own_factors(ampere, lengths):
    world, kernels = ampere.world(qwen_spec(hidden=72, value_heads=3, value_size=24))
    ranks = (8, lambda _, name: {"a": 20}.get(name, 0), lambda _, name: {"z": 3}.get(name, 0), 16)
    runs, (linear,) = mixed_runs(world, lengths, ranks), world.weights.layers[0].mixer.inputs
    x = world.randn(sum(lengths), linear.inputs)
    got, wanted = kernels.linear(x, linear, world.pool, world.batch(runs)), exact(world, x, linear, runs)
    assert len(linear.widths) == 6
    for columns in (slice(-6), slice(-6, None)):
        assert worst_row_error(got[:, columns], wanted[:, columns]) < 2 * ampere.tolerance


def test_shrink_gives_the_same_bits_split_or_not(target, monkeypatch):
    world, kernels = target.world(AWKWARD)
    batch, linear = world.batch(mixed_runs(world, [2, 1, 3, 1, 4])), world.weights.layers[1].ffn.out
    x, tiling = world.randn(11, linear.inputs), kernels.tuning.shrink(linear, 11, Lora.MANY)
    results = []
    for split in (True, False):
        monkeypatch.setattr(kernels.tuning, "shrink", lambda *_, split=split: tiling._replace(split=split))
        results.append(kernels.linear(x, linear, world.pool, batch))
    assert torch.equal(*results)


@pytest.mark.parametrize(("rank", "rows", "lora"), [(8, 2, Lora.FEW), (3, 2, Lora.MANY), (24, 70, Lora.MANY)])
def test_a_shared_strip_gives_the_bits_of_one_that_is_padded_with_zeros(target, rank, rows, lora):
    world, kernels = target.world(AWKWARD)
    shared, extra = world.add_adapter(rank), -rank % 16
    pairs = world.adapters[shared].factors.items()
    factors = {path: Factors(F.pad(it.a, (0, 0, 0, extra)), F.pad(it.b, (0, extra)), it.scale) for path, it in pairs}
    padded = world.upload(replace(world.adapters[shared], factors=factors))
    for layer in world.weights.layers:  # one has the first rows of the strips, and one has later ones
        linear, results = layer.ffn.out, []
        x = world.randn(rows, linear.inputs)
        for adapter in (shared, padded):
            results.append(kernels.linear(x, linear, world.pool, world.batch([(0, 0, rows, adapter)], lora=lora)))
        assert torch.equal(*results)


def test_a_module_that_no_adapter_targets_is_the_base_models(target):
    world, kernels = target.world(AWKWARD)
    runs, linear = mixed_runs(world, [2, 5], ranks=[sparse]), world.weights.layers[1].ffn.out
    x = world.randn(7, linear.inputs)
    adapted, plain = (kernels.linear(x, linear, world.pool, world.batch(runs, lora=lora)) for lora in (None, Lora.NONE))
    assert torch.equal(adapted, plain)


def test_a_row_that_overflows_harms_no_other(target):
    world, kernels = target.world(AWKWARD)
    batch, linear = world.batch(mixed_runs(world, [2, 1, 3, 1, 4])), world.weights.layers[1].mixer.inputs[0]
    x = world.randn(11, linear.inputs)
    before = kernels.linear(x, linear, world.pool, batch)
    x[4] = torch.inf
    changed = (kernels.linear(x, linear, world.pool, batch) != before).any(1)
    assert changed.nonzero().flatten().tolist() == [4]


@pytest.mark.parametrize(
    ("packed", "odd_rows"), [(packed, rows) for packed in (False, True) for rows in (None, *[8] * packed, 16, 32, 64)]
)
def test_the_check_at_the_start_finds_any_one_tile_that_rounds_differently(interpreter, monkeypatch, packed, odd_rows):
    world, kernels = interpreter.world(llama_spec(hidden=128, mlp=128, heads=2, kv_heads=1, head_size=64))
    linear = world.weights.layers[0].mixer.inputs[0]
    if packed:
        linear, _ = with_packed_weight(linear, "int4", 128)

    def own_gemm(x, weight, bias):
        return x[:, :1] + (len(x) == odd_rows and torch.is_tensor(weight) != packed)

    monkeypatch.setattr(kernels, "own_gemm", own_gemm)
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", lambda: "Cublaslt")
    kernels.admit_cublas([linear], [16, 128])
    assert kernels.deterministic == (odd_rows is None)


@pytest.mark.parametrize("inputs", [48, 72, 128])
def test_a_bias_is_added_last_also_where_one_tile_holds_all_the_inputs(gpu, inputs):
    world, kernels = gpu.world(AWKWARD)
    x, weight, bias = world.randn(128, inputs), world.randn(4000, inputs), world.randn(4000)
    large = kernels.own_gemm(x, weight, bias)
    assert torch.equal(kernels.own_gemm(x[:64], weight, bias), large[:64])


@pytest.mark.parametrize("kind", ["dense", "int4", "nf4", "qwen2", "fp8", "fp8-blocks"])
def test_a_row_has_the_same_bits_in_any_step(gpu, kind):
    spec = QWEN2_7B if kind == "qwen2" else LLAMA_8B
    world, kernels = gpu.world(spec, pages=2000, rows=4096, positions=4096)
    lengths, linears = [700, 900, 300, 1000, 1196], world.weights.layers[1].linears
    runs = mixed_runs(world, lengths, ranks=(8, sparse, 16, 256))
    meant = linears
    if kind.startswith("fp8"):
        if not kernels.launch.chip.fp8:
            pytest.skip("this GPU has no FP8 tensor cores")
        meant = linears = [with_fp8_weight(linear, blocked=kind == "fp8-blocks") for linear in linears]
    if group := {"int4": 128, "nf4": 64}.get(kind):
        linears, weights = zip(*(with_packed_weight(linear, kind, group) for linear in linears), strict=True)
        meant = [replace(linear, weight=weight) for linear, weight in zip(linears, weights, strict=True)]
    adapter_of = [adapter for _, _, length, adapter in runs for _ in range(length)]
    windows = [(5, 1), (1000, 1), (4000, 3), (1595, 12), (1590, 30), (2870, 64), (1850, 128), (600, 512)]
    windows += [(100, 12), (2750, 768), (1500, 2048)]
    inputs = [world.randn(4096, linear.inputs) for linear in linears]
    steps = []
    for first, rows in windows:
        window = adapter_of[first : first + rows]
        part = [(adapter, 0, window.count(adapter), adapter) for adapter in sorted(set(window))]
        loras = [lora for lora in loras_for(rows) if lora is not Lora.NONE or set(window) == {0}]
        steps += [(slice(first, first + rows), world.batch(part, lora=lora)) for lora in loras]

    def run(rows, batch):
        return [kernels.linear(x[rows], linear, world.pool, batch) for x, linear in zip(inputs, linears, strict=True)]

    assert not kernels.admit_cublas(linears, [4096, *(rows for _, rows in windows)]), "the two forms are not compared"
    whole = (slice(None), world.batch(runs))
    build_stubs(kernels.launch.compile(lambda: [run(*step) for step in (whole, *steps)], lambda *_: None))

    together = run(*whole)
    for x, linear, y in zip(inputs, meant, together, strict=True):
        assert worst_row_error(y, exact(world, x, linear, runs)) < gpu.tolerance + FP8_SUMS * kind.startswith("fp8")
    assert kernels.deterministic
    for rows, batch in steps:
        same = [torch.equal(alone, y[rows]) for alone, y in zip(run(rows, batch), together, strict=True)]
        assert all(same), (rows, batch.shape, same)
