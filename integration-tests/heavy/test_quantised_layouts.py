"""The tests' writers of quantised weights give the very bits that the formats' makers do.

With `test_weights.py`, which reads what those writers wrote, this checks our reading of each layout.
"""

import importlib
import sys
from types import ModuleType

import pytest
import torch

from lorax_server.model.nf4 import MadeNf4, Nf4
from lorax_server.model.quantisation import Quantisation

from ..quantising import FORMATS


@pytest.fixture
def makers(monkeypatch, tools):
    """Imports a module without its parent packages' own imports, which need CUDA or an old transformers."""
    folder, before = tools / "quantisers", set(sys.modules)
    monkeypatch.syspath_prepend(folder)

    def load(name):
        parts = name.split(".")
        for depth in range(1, len(parts)):
            package = sys.modules.setdefault(".".join(parts[:depth]), ModuleType(parts[depth - 1]))
            package.__path__ = [str(folder.joinpath(*parts[:depth]))]
        return importlib.import_module(name)

    yield load
    for name in sys.modules.keys() - before:
        if name.partition(".")[0] in ("awq", "auto_gptq"):
            del sys.modules[name]


def rounded(name):
    torch.manual_seed(0)
    it, tensors = FORMATS[name].tensors(torch.randn(96, 256))
    linear = torch.nn.Linear(256, 96, bias=False)
    linear.weight.data = it.weight
    return it, tensors, linear


def assert_same(ours, theirs):
    assert {name for name, tensor in ours.items() if torch.equal(tensor, theirs[name].to(tensor.dtype))} == set(ours)


def test_awq_is_as_autoawq_packs_it(makers):
    it, tensors, linear = rounded("awq")
    kind = makers("awq.modules.linear.gemm").WQLinear_GEMM
    assert_same(tensors, kind.from_linear(linear, 4, 32, scales=it.scales.T, zeros=it.zeros.T).state_dict())


@pytest.mark.parametrize(("name", "group"), [("gptq-act-order", 32), ("gptq-8-bit", 64)])
def test_gptq_is_as_autogptq_packs_it(makers, name, group):
    it, tensors, linear = rounded(name)
    theirs = makers("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(it.bits, group, 256, 96, bias=False)
    theirs.pack(linear, it.scales, it.zeros.float(), it.group_of.int())
    assert_same(tensors, theirs.state_dict())


@pytest.mark.parametrize("name", ["w4a16", "w4a16-zeros-act-order", "w8a16-channels", "fp8-channels"])
def test_compressed_tensors_compresses_to_the_same(makers, name):
    library = makers("compressed_tensors")
    it, tensors, _ = rounded(name)
    config = FORMATS[name].config
    scheme = library.quantization.QuantizationScheme(**config["config_groups"]["group_0"])
    compressor = library.compressors.BaseCompressor.get_value_from_registry(config["format"])
    # This version no longer takes an order, so it is given the inputs sorted, and its codes are put back.
    order = it.group_of.argsort(stable=True)
    given = {"weight": it.weight[:, order], "weight_scale": it.scales}
    if not scheme.weights.symmetric:
        given["weight_zero_point"] = (it.zeros - 2 ** (it.bits - 1)).to(torch.int8)
    theirs = compressor.compress(given, scheme)
    if tensors.pop("weight_g_idx", None) is not None:
        helpers = library.compressors.pack_quantized.helpers
        codes = helpers.unpack_from_int32(theirs["weight_packed"], it.bits, it.weight.shape)
        theirs["weight_packed"] = helpers.pack_to_int32(codes[:, order.argsort()], it.bits)
    assert_same(tensors, theirs)


@pytest.fixture(scope="module")
def bnb(tools):
    """It is forgotten afterwards, or PEFT would take it for installed. It would compile its code for odd shapes."""
    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
        patch.syspath_prepend(tools / "quantisers")
        yield importlib.import_module("bitsandbytes.functional")
    del sys.modules["bitsandbytes"]


@pytest.mark.parametrize("name", ["nf4", "nf4-nested"])
def test_bitsandbytes_reads_the_same_nf4_weight(bnb, name):
    it, tensors, _ = rounded(name)
    codes = tensors.pop("weight")
    state = bnb.QuantState.from_dict(tensors, torch.device("cpu"))
    assert torch.equal(bnb.dequantize_4bit(codes, state), it.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(96, 256), (48, 80), (7, 9)], ids=["whole-blocks", "blocks-span-outputs", "odd"])
def test_nf4_weights_that_we_read_or_make_are_bitsandbytes_to_the_bit(bnb, shape, dtype):
    torch.manual_seed(0)
    weight, scheme = torch.randn(shape).to(dtype), Quantisation("bitsandbytes")
    weight[1] = 0
    made = MadeNf4("made", {"weight": weight}.get, *shape, scheme).dense().to(dtype)
    assert torch.equal(made, bnb.dequantize_4bit(*bnb.quantize_4bit(weight, quant_type="nf4")))

    for options in ({}, {"compress_statistics": True}, {"blocksize": 128, "quant_storage": torch.bfloat16}):
        codes, state = bnb.quantize_4bit(weight, quant_type="nf4", **options)
        saved = {f"weight_{name.partition('.')[0]}": tensor for name, tensor in state.as_dict(packed=True).items()}
        read = Nf4("read", (saved | {"weight": codes}).get, *shape, scheme).dense().to(dtype)
        assert torch.equal(read, bnb.dequantize_4bit(codes, state)), options
