"""What each shard holds of a checkpoint's experts, dense or quantised, in each form in which they are saved."""

import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lorax_server.errors import UserError
from lorax_server.layout.packed_weight import Packed
from lorax_server.model.checkpoint import Checkpoint
from lorax_server.model.config import read_spec
from lorax_server.model.safetensors_file import SafetensorsFile
from lorax_server.model.tensor_names import check_index

from .quantising import FORMATS, pack_quantized_format, rewrite, save_quantised
from .test_weights import SHAPE, load
from .tiny_models import edit_tensors

P = "model.layers.0.mlp.experts"
SHARDS = (0, 1), (1, 2), (3, 4)


def saved_dense(folder, experts=3, width=192):
    torch.manual_seed(0)
    sizes = {"num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    config = transformers.AutoConfig.for_model("qwen3_moe", num_hidden_layers=1, vocab_size=96, **SHAPE | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    model.save_pretrained(folder, save_original_format=False)
    return model


def saved_both(folder, choose, **sizes):
    model = saved_dense(folder / "quantised", **sizes)
    save_quantised(model, folder / "quantised", lambda path: ".experts." in path and choose(path))
    model.save_pretrained(folder / "dense", save_original_format=False)


def load_and_compare(folder, *shard):
    got, wanted = load(folder / "quantised", *shard), load(folder / "dense", *shard)
    for ours, theirs in zip(got.layers, wanted.layers, strict=True):
        for linear, dense in zip(ours.expert_linears, theirs.expert_linears, strict=True):
            weight = linear.weight
            assert torch.equal(weight.dense(torch.float32) if isinstance(weight, Packed) else weight, dense.weight)
    return got


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_means_its_dequantised_experts_on_any_shard(tmp_path, name):
    saved_both(tmp_path, lambda _: FORMATS[name])
    for shard in SHARDS:
        weights = load_and_compare(tmp_path, *shard)
        assert (len(weights.packed), len(weights.expanded)) == ((0, 9) if "act-order" in name else (2, 0))


@pytest.mark.parametrize("fused", [True, False])
def test_fp8_made_at_the_start_rounds_each_expert_and_spares_the_router(tmp_path, fused):
    model = saved_dense(tmp_path / "unused")
    model.save_pretrained(tmp_path / "model", save_original_format=not fused)
    [layer], mlp = load(tmp_path / "model", asked="fp8").layers, model.model.layers[0].mlp
    assert torch.equal(layer.routed.router.weight, mlp.gate.weight)
    for linear, dense in zip(layer.expert_linears, (mlp.experts.gate_up_proj, mlp.experts.down_proj), strict=True):
        scales = dense.abs().amax(2, keepdim=True) / 448
        wanted = ((dense / scales).to(torch.float8_e4m3fn).float() * scales).flatten(0, 1)
        torch.testing.assert_close(linear.weight.dense(torch.float32), wanted, rtol=2**-14, atol=0)


def test_an_expert_that_was_left_dense_keeps_its_projection_dense(tmp_path):
    saved_both(tmp_path, lambda path: not path.endswith("1.down_proj") and FORMATS["awq"])
    edit = edit_tensors(lambda tensors: tensors | {f"{P}.1.down_proj.weight": dense[1]}, "model.safetensors")
    dense = load_file(tmp_path / "dense/model.safetensors")[f"{P}.down_proj"]
    edit(tmp_path / "quantised")
    weights = load_and_compare(tmp_path)
    assert (len(weights.packed), weights.expanded) == (1, [f"{P}.0.down_proj", f"{P}.2.down_proj"])


@pytest.mark.parametrize("block", [None, (128, 64)])
def test_fused_fp8_experts_are_read_as_transformers_writes_them(tmp_path, block):
    """A block of 128 outputs spans gate and up."""
    saved_dense(tmp_path / "quantised")
    shutil.copytree(tmp_path / "quantised", tmp_path / "dense")
    settings, tensors = (
        transformers.FineGrainedFP8Config(weight_block_size=block),
        load_file(tmp_path / "dense/model.safetensors"),
    )
    fused = {name: tensor for name, tensor in tensors.items() if tensor.ndim == 3}
    written = Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert(fused)
    written |= {k: t.bfloat16().float() for k, t in written.items() if "scale" in k}  # which `Packed` holds exactly
    rewrite(tmp_path / "quantised", tensors | written, settings.to_dict())
    for name, weight in fused.items():
        scales = written[f"{name}_scale_inv"]
        fused[name] = written[name].float() * scales.kron(torch.ones(block or weight.shape[1:]))
    edit_tensors(lambda dense: dense | fused, "model.safetensors")(tmp_path / "dense")
    check_index(read_spec(tmp_path / "quantised"), "", tensors | written)
    assert [len(load_and_compare(tmp_path, *shard).packed) for shard in SHARDS] == [2] * 3


def test_fused_4_bit_experts_are_each_experts_tensors_stacked(tmp_path):
    chosen = pack_quantized_format(4, 32, symmetric=True)
    saved_both(tmp_path, lambda _: chosen)
    saved = load_file(tmp_path / "quantised/model.safetensors")
    tensors = {name: tensor for name, tensor in saved.items() if not name.startswith(P)}
    for fused, pieces in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
        for word in ("packed", "scale"):
            each = [torch.cat([saved[f"{P}.{n}.{it}.weight_{word}"] for it in pieces]) for n in range(3)]
            tensors[f"{P}.{fused}_{word}"] = torch.stack(each)
    rewrite(tmp_path / "quantised", tensors, chosen.config)
    check_index(read_spec(tmp_path / "quantised"), "", tensors)
    assert [len(load_and_compare(tmp_path, *shard).packed) for shard in SHARDS] == [2] * 3


def test_mxfp4_is_read_as_transformers_dequantises_it(cases, tmp_path):
    torch.manual_seed(0)
    folder = shutil.copytree(cases.base("gpt_oss-mxfp4"), tmp_path / "quantised")
    shutil.copytree(cases.base("gpt_oss"), tmp_path / "dense")
    tensors, dense = load_file(folder / "model.safetensors"), {}
    for name in [it.removesuffix("_blocks") for it in tensors if it.endswith("_blocks")]:
        blocks, scales = tensors[f"{name}_blocks"].random_(), tensors[f"{name}_scales"].random_(100, 140)
        dense[name] = convert_moe_packed_tensors(blocks, scales)
    edit_tensors(lambda _: tensors, "model.safetensors")(folder)
    edit_tensors(lambda others: others | dense, "model.safetensors")(tmp_path / "dense")
    for shard in SHARDS:
        assert [it.coding for it in load_and_compare(tmp_path, *shard).packed] == ["fp4"] * 4


@pytest.mark.parametrize(
    ("base", "name", "change", "words"),
    [
        ("gpt_oss-mxfp4", "down_proj_scales", None, f"has no tensor {P}.down_proj_scales"),
        ("gpt_oss-mxfp4", "gate_up_proj_bias", None, f"has no tensor {P}.gate_up_proj_bias"),
        ("gpt_oss-mxfp4", "down_proj_blocks", lambda it: it[:7], "does not fit 8 experts"),
        ("gpt_oss-mxfp4", "gate_up_proj_blocks", lambda it: it[:, :, :3], "does not fit a 128 by 128 mxfp4 weight"),
        ("gpt_oss-mxfp4", "down_proj_scales", lambda it: it | 255, "hold NaN"),
        ("gpt_oss", "down_proj_blocks", lambda _: torch.zeros(1), "as `quantization_config`"),
        ("gpt_oss", "down_projs.0.bias", lambda _: torch.zeros(1), "its layout is not served"),
        ("qwen3_moe", "7.up_proj.weight", None, f"has no tensor {P}.7.up_proj.weight"),
        ("qwen3_moe", "8.up_proj.weight", lambda _: torch.zeros(32, 128), "8.up_proj.weight, for which"),
        ("qwen3_moe", "down_proj", lambda _: torch.zeros(8, 128, 32), "experts.down_proj, for which"),
        ("qwen3_moe-fused", "3.up_proj.weight", lambda _: torch.zeros(32, 128), "3.up_proj.weight, for which"),
    ],
)
def test_experts_that_do_not_fit_are_refused_by_name_and_by_the_index_if_it_can(
    cases, tmp_path, base, name, change, words
):
    folder, name = shutil.copytree(cases.base(base), tmp_path / "base"), f"{P}.{name}"
    tensors = load_file(folder / "model.safetensors")
    saved = tensors.pop(name, None)
    tensors |= {name: change(saved)} if change else {}
    edit_tensors(lambda _: tensors, "model.safetensors")(folder)
    with pytest.raises(UserError, match=words):
        load(folder)
    if change is None or saved is None:
        with pytest.raises(UserError, match=words):
            check_index(read_spec(folder), folder, tensors)


def test_more_experts_cost_no_more_parsing_or_opening_of_files(tmp_path, monkeypatch):
    def calls(experts):
        saved_both(tmp_path / str(experts), lambda _: FORMATS["awq"], experts=experts, width=32)
        with monkeypatch.context() as patch:
            spies = [mock.create_autospec(it, side_effect=it) for it in (SafetensorsFile.__init__, SafetensorsFile.map)]
            patch.setattr(SafetensorsFile, "__init__", spies[0])
            patch.setattr(SafetensorsFile, "map", spies[1])
            load(tmp_path / str(experts) / "quantised")
        return [it.call_count for it in spies]

    parsed, opened = calls(2)
    assert parsed == 1 and calls(16) == [1, opened]


def test_a_file_that_is_replaced_while_it_loads_is_refused(cases, tmp_path):
    folder = shutil.copytree(cases.base("qwen3_moe"), tmp_path / "base")
    checkpoint = Checkpoint(read_spec(folder), folder)
    shutil.copy(cases.base("qwen3_moe-fused") / "model.safetensors", folder)
    with pytest.raises(UserError, match="changed while it was being read"):
        checkpoint.weight("model.norm")
