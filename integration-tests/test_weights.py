"""What each shard holds of a checkpoint: quantised in any format, or saved under other names."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from lorax_server.adapters.base import Base
from lorax_server.errors import UserError
from lorax_server.layout.packed_weight import Packed
from lorax_server.model.checkpoint import Checkpoint
from lorax_server.model.config import read_spec
from lorax_server.model.sharding import Sharding
from lorax_server.model.suitability import quantised_as
from lorax_server.model.weights import Weights

from .quantising import (
    FORMATS,
    Format,
    compressed,
    gptq_format,
    pack_quantized_format,
    rewrite,
    save_quantised,
    to_floats,
)

SHAPE = {"hidden_size": 128, "intermediate_size": 320, "num_attention_heads": 4, "num_key_value_heads": 2}


def saved_model(folder, choose, family="llama"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=2, vocab_size=96, pad_token_id=0, **SHAPE)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    model.save_pretrained(folder / "quantised")
    save_quantised(model, folder / "quantised", choose)
    model.save_pretrained(folder / "dense")


def layers_only(name):
    return lambda path: path != "lm_head" and FORMATS[name]


def load(folder, index=0, count=1, asked=""):
    spec = quantised_as(asked, read_spec(folder))
    weights = Weights(Sharding(spec, index, count), torch.float32, torch.device("cpu"), 1, Checkpoint(spec, folder))
    weights.load(lambda *_: None)
    return weights


def load_and_compare(folder, *shard):
    got, wanted = load(folder / "quantised", *shard), load(folder / "dense", *shard)
    for ours, theirs in zip(got.layers, wanted.layers, strict=True):
        for linear, dense in zip(ours.linears, theirs.linears, strict=True):
            weight = linear.weight
            if isinstance(weight, Packed):
                weight = weight.dense(torch.float32)[:, slice(None) if weight.order is None else weight.order.argsort()]
            assert torch.equal(weight, dense.weight)
    assert torch.equal(got.head.weight, wanted.head.weight)
    return got


@pytest.mark.parametrize("family", ["llama", "phi3"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_stays_packed_and_means_its_dequantised_weights_on_any_shard(tmp_path, name, family):
    saved_model(tmp_path, layers_only(name), family)
    assert len(load_and_compare(tmp_path).packed) == 8
    for shard in [(1, 2), (0, 4), (3, 4)]:
        # An order runs through all the inputs, so a shard that has only some of them has ragged groups.
        assert len(load_and_compare(tmp_path, *shard).packed) == (4 if "act-order" in name else 8)


def test_nf4_made_at_the_start_is_what_a_saved_one_holds_for_shards_and_the_loader(tmp_path):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("phi3", num_hidden_layers=1, vocab_size=96, pad_token_id=0, **SHAPE)
    model, (dense, saved) = transformers.AutoModelForCausalLM.from_config(config), (tmp_path / it for it in "ab")
    for folder in (dense, saved):
        model.save_pretrained(folder)
    save_quantised(model, saved, layers_only("nf4"))

    for shard in [(0, 1), (1, 2)]:
        made, read = load(dense, *shard, "bitsandbytes-nf4"), load(saved, *shard, "bitsandbytes-nf4")
        assert len(made.packed) == 4
        for ours, theirs in zip(made.packed, read.packed, strict=True):
            assert torch.equal(ours.dense(torch.float32), theirs.dense(torch.float32))
        assert torch.equal(made.head.weight, read.head.weight)
    base, path = Base(dense, dense, quantisation="bitsandbytes-nf4"), "model.layers.0.mlp.down_proj"
    assert torch.equal(base.checkpoint().weight(path), model.get_submodule(path).weight)  # as DoRA's norms need
    assert base.identity != Base(dense, dense).identity
    with pytest.raises(UserError, match=r"is bitsandbytes, but the checkpoint is not quantised.*bitsandbytes-nf4"):
        load(dense, asked="bitsandbytes")


@pytest.mark.parametrize("bits", [4, 8])
def test_a_symmetric_gptq_file_in_the_second_format_is_read_so_whatever_its_config_says(tmp_path, bits):
    second = gptq_format(bits, 32, version=2, symmetric=True)
    mislabelled = replace(second, config=gptq_format(bits, 32, symmetric=True).config)
    saved_model(tmp_path, lambda path: path != "lm_head" and mislabelled)
    assert len(load_and_compare(tmp_path).packed) == 8


def test_modules_may_differ_in_bits_or_be_left_out(tmp_path):
    def choose(path):
        if "0.mlp.down" in path or "1.self_attn.k" in path:
            return None
        return FORMATS["gptq-8-bit" if "1.mlp" in path or path == "lm_head" else "gptq-act-order"]

    saved_model(tmp_path, choose)
    weights = load_and_compare(tmp_path)
    assert [weight.coding for weight in weights.packed] == ["int4"] * 4 + ["int8"] * 2
    assert weights.expanded == ["model.layers.1.self_attn.q_proj", "model.layers.1.self_attn.v_proj"]
    assert weights.samples() == [0, 1]


def edited(folder, **changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for part, change in changes.items():
        name = f"model.layers.0.self_attn.o_proj.{part}"
        tensors[name] = change(tensors.get(name))
    save_file({name: it.contiguous() for name, it in tensors.items() if it is not None}, folder / "model.safetensors")
    return folder


def test_a_bias_of_zeros_that_the_model_lacks_is_passed_over(tmp_path):
    saved_model(tmp_path, layers_only("gptq-8-bit"))
    edited(tmp_path / "quantised", bias=lambda _: torch.zeros(128))
    assert load_and_compare(tmp_path).layers[0].mixer.out.bias is None


def test_the_zero_points_of_quantised_kv_are_passed_over(tmp_path):
    saved_model(tmp_path, layers_only("fp8-channels"))
    zeros = {f"model.layers.0.self_attn.{it}_zero_point": torch.zeros(1) for it in "qkv"}
    tensors = load_file(tmp_path / "quantised/model.safetensors") | zeros
    rewrite(tmp_path / "quantised", tensors, FORMATS["fp8-channels"].config)
    load_and_compare(tmp_path)


@pytest.mark.parametrize("index", [torch.zeros(128), -torch.ones(128), torch.zeros(0)], ids=["0", "-1", "empty"])
def test_a_placeholder_for_the_order_of_inputs_means_their_own(tmp_path, index):
    saved_model(tmp_path, layers_only("gptq-8-bit"))
    edited(tmp_path / "quantised", g_idx=lambda _: index.int())
    load_and_compare(tmp_path)


def gptq_zero_points(folder, name, word, **settings):
    """Those that are read from a checkpoint with this packed word, as it lies in the file."""
    saved_model(folder, layers_only(name))
    word = int.from_bytes(bytes.fromhex(word), "little", signed=True)
    changes = {"qzeros": lambda it: torch.full_like(it, word), "qweight": torch.zeros_like, "scales": torch.ones_like}
    folder = edited(folder / "quantised", **changes)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    weight = Checkpoint(read_spec(folder), folder).weight("model.layers.0.self_attn.o_proj")
    return (-weight[: 32 // config["quantization_config"]["bits"], 0]).tolist()


@pytest.mark.parametrize(
    ("name", "writer", "word", "zeros"),
    [
        # What GPTQModel 7.7.0 packs. In the first format, a 0 borrows from the next zero point.
        ("gptq-act-order", ["gptqmodel:7.7.0"], "3fef0df7", [0, 5, 0, 0, 15, 1, 8, 0]),
        ("gptq-act-order", "gptqmodel:0.9.10-dev0", "3fef0df7", [0, 5, 0, 0, 15, 1, 8, 0]),
        ("gptq-8-bit", ["optimum:2.3.1", "gptqmodel:7.7.0"], "ffc6feff", [0, 200, 255, 0]),
        ("gptq-v2-one-group", None, "50001f08", [0, 5, 0, 0, 15, 1, 8, 0]),
        # Its later source does not borrow.
        ("gptq-act-order", ["gptqmodel:7.10.0"], "4fff0ef7", [0, 5, 0, 0, 15, 1, 8, 0]),
        ("gptq-8-bit", ["gptqmodel:8.0.0"], "ffc7feff", [0, 200, 255, 0]),
        # All writers agree on a 0 in a word's last field.
        ("gptq-act-order", None, "40200ef7", [1, 5, 1, 3, 15, 1, 8, 0]),
    ],
)
def test_gptq_zero_points_of_0_are_read_as_the_named_writer_saves_them(tmp_path, name, writer, word, zeros):
    assert gptq_zero_points(tmp_path, name, word, meta={"quantizer": writer}) == zeros


@pytest.mark.parametrize("word", ["3fef0df7", "4fff0ef7", "f4ffffff"], ids=["borrowing", "wrapping", "overwriting"])
@pytest.mark.parametrize("meta", [None, {"quantizer": ["optimum:1.24.0", "auto_gptq:0.7.1"]}])
def test_gptq_zero_points_of_0_from_any_other_writer_are_refused(tmp_path, word, meta):
    with pytest.raises(UserError, match=r"o_proj.qzeros has zero points of 0.*gptq_v2"):
        gptq_zero_points(tmp_path, "gptq-act-order", word, meta=meta)


def test_the_early_name_of_compressed_tensors_settings_is_read(tmp_path):
    saved_model(tmp_path, layers_only("w4a16"))
    file = tmp_path / "quantised/config.json"
    file.write_text(file.read_text().replace("quantization_config", "compression_config"))
    assert len(load_and_compare(tmp_path).packed) == 8


@pytest.mark.parametrize("block", [None, (64, 32)])
def test_fp8_is_read_as_transformers_writes_it(tmp_path, block):
    settings = transformers.FineGrainedFP8Config(weight_block_size=block)
    fields = {"model_type": "llama", "quantization_config": settings.to_dict(), **SHAPE}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    path, weight = "model.layers.0.mlp.up_proj", torch.randn(320, 128) * torch.rand(5, 4).kron(torch.ones(64, 32))
    tensors = Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert({f"{path}.weight": weight})
    save_file(tensors, tmp_path / "model.safetensors")
    # Three bits of mantissa round by a sixteenth at most.
    torch.testing.assert_close(Checkpoint(read_spec(tmp_path), tmp_path).weight(path), weight, rtol=0.063, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"qzeros": lambda _: None}, "no tensor model.layers.0.self_attn.o_proj.qzeros"),
        ({"qweight": lambda it: it[:12]}, "3 bits a weight"),
        ({"qweight": lambda it: it.short()}, "qweight is torch.int16"),
        ({"scales": lambda it: it[:, :64]}, r"scales is .* of shape \[4, 64\]"),
        ({"scales": lambda it: it.to(torch.uint8)}, "scales is torch.uint8"),
        ({"g_idx": lambda it: it + 1}, "groups that have no scale"),
        ({"bias": lambda _: torch.ones(128)}, "o_proj.bias, for which its config.json has no place"),
    ],
)
def test_a_quantised_tensor_that_does_not_fit_is_refused_by_name(tmp_path, changes, words):
    saved_model(tmp_path, layers_only("gptq-act-order"))
    with pytest.raises(UserError, match=words):
        load(edited(tmp_path / "quantised", **changes))


def test_a_shard_count_that_does_not_divide_the_model_gets_those_that_do(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **SHAPE}))
    with pytest.raises(UserError, match=r"3 shards cannot share; set `--num-shard` to one of 1, 2, 4$"):
        Sharding(read_spec(tmp_path), 0, 3)


def blocks_beside_groups(folder):
    """The MLP's width is 320, so its last block of 128 is short. Returns a config group for each format."""
    blocks = Format(
        compressed("float-quantized", type="float", num_bits=8, strategy="block", block_structure=[128, 128]),
        lambda it: {"weight": it.codes, "weight_scale": it.scales[::128]},
        {"height": 128, "width": 128},
        to_floats,
    )
    groups = pack_quantized_format(4, 32, symmetric=True)
    saved_model(folder, lambda path: blocks if ".mlp." in path else path != "lm_head" and groups)
    return [it.config["config_groups"]["group_0"] | {"format": it.config["format"]} for it in (blocks, groups)]


def describe(folder, groups):
    config = {"quant_method": "compressed-tensors", "config_groups": dict(zip("abc", groups, strict=False))}
    rewrite(folder / "quantised", load_file(folder / "quantised/model.safetensors"), config)


@pytest.mark.parametrize("order", [1, -1])
def test_each_module_takes_the_stated_size_of_block_that_fits_it(tmp_path, order):
    describe(tmp_path, blocks_beside_groups(tmp_path)[::order])
    assert len(load_and_compare(tmp_path).packed) == 8


def test_a_size_of_block_that_the_config_leaves_open_is_refused(tmp_path):
    blocks, groups = blocks_beside_groups(tmp_path)
    near = blocks | {"weights": blocks["weights"] | {"block_structure": [112, 112]}}
    for stated in ([groups], [blocks, groups, near]):
        describe(tmp_path, stated)
        with pytest.raises(UserError, match=r"mlp\.\w+ has 3 scales for 320 \w+puts, .* does not settle"):
            load(tmp_path / "quantised")


def test_fp8_blocks_have_transformers_default_size_if_the_config_gives_none(tmp_path):
    blocks_beside_groups(tmp_path)
    assert transformers.FineGrainedFP8Config().weight_block_size == (128, 128)
    rewrite(tmp_path / "quantised", load_file(tmp_path / "quantised/model.safetensors"), {"quant_method": "fp8"})
    load_and_compare(tmp_path)
