"""FP8 activations and FP8 KV, against transformers with hooks that round in the same places."""

import json
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lorax_server.errors import UserError
from lorax_server.layout.fp8_weight import Fp8Weight
from lorax_server.model.checkpoint import Checkpoint
from lorax_server.model.config import read_spec
from lorax_server.model.quantised import SavedLinear
from lorax_server.shard import startup

from .harness import Case
from .in_process import Shards
from .quantising import FORMATS, Format, compressed, save_quantised, to_floats

E4M3 = {"type": "float", "num_bits": 8}
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
PROMPT, NEW_TOKENS = list(range(3, 93)), 4
STATIC_SCALE = 0.1  # as `FORMATS` saves it


def with_inputs(**inputs):
    config = compressed("float-quantized", **E4M3, strategy="channel")
    config["config_groups"]["group_0"]["input_activations"] = E4M3 | inputs
    return replace(FORMATS["fp8-channels"], config=config)


def to_fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def by_group(size, x):
    groups = x.unflatten(-1, (-1, size or x.shape[-1]))
    return to_fp8(groups, (groups.abs().amax(-1, keepdim=True).double() / 448).log2().ceil().exp2().float()).flatten(-2)


BLOCKS = Format(
    {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    lambda it: {"weight": it.codes, "weight_scale_inv": it.scales[::128]},
    {"height": 128, "width": 128},
    to_floats,
)
ATTENTION_TOO = with_inputs(strategy="token", dynamic=True)
ATTENTION_TOO.config["config_groups"]["attention"] = {"targets": ["LlamaAttention"], "input_activations": E4M3}


def static(**inputs):
    return replace(FORMATS["fp8-tensor"], write=lambda it: {"weight": it.codes, "weight_scale": it.scales} | inputs)


# Each format, and how it has a linear's inputs rounded.
ROUNDINGS = {
    "token": (with_inputs(strategy="token", dynamic=True), partial(by_group, None)),
    "tensor": (with_inputs(strategy="tensor", dynamic=True), partial(by_group, None)),
    "blocks": (BLOCKS, partial(by_group, 128)),
    "modelopt": (FORMATS["fp8-modelopt"], partial(to_fp8, scale=STATIC_SCALE)),
    "attention-too": (ATTENTION_TOO, partial(by_group, None)),
    "no-static-scale": (static(), partial(by_group, None)),
    "uncalibrated": (static(input_scale=torch.tensor(0.0)), partial(by_group, None)),
    "weights-only": (FORMATS["fp8-channels"], lambda x: x),
    "unknown-weights-only": (replace(BLOCKS, config=BLOCKS.config | {"activation_scheme": "none"}), lambda x: x),
}


def saved_model(folder, chosen=None):
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 1, "vocab_size": 96, "initializer_range": 0.1, **SHAPE}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("llama", **sizes))
    model.requires_grad_(False).save_pretrained(folder)
    if chosen:
        save_quantised(model, folder, lambda path: path != "lm_head" and chosen)
    return model


def served_error(model, folder, tmp_path, **settings):
    """The mean difference in logprobs. One value that rounds the other way moves a single logprob by more."""
    case = Case(
        name="base",
        base=folder,
        adapter=None,
        prompt="",
        prompt_ids=PROMPT,
        tokens=[],
        logprobs=[],
        tier="",
        refuse_word=None,
    )
    [driver] = Shards([case], tmp_path / "cache", **settings).drivers
    [request] = driver.run(driver.requests([case]), NEW_TOKENS, chunk_tokens=37)
    logits = model(torch.tensor([PROMPT + request.tokens[:-1]]), use_cache=False).logits[0, -NEW_TOKENS:]
    wanted = logits.log_softmax(-1)[range(NEW_TOKENS), request.tokens]
    return float((torch.tensor(request.logprobs) - wanted).abs().mean()), driver


@pytest.fixture
def fp8_tensor_cores(monkeypatch):
    monkeypatch.setattr(startup, "has_fp8_tensor_cores", lambda _: True)


def round_inputs(model, rounding):
    for module in model.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: rounding(*inputs))


@pytest.mark.parametrize("name", ROUNDINGS)
def test_inputs_are_rounded_as_the_checkpoint_asks(tmp_path, fp8_tensor_cores, name):
    (chosen, rounding), folder = ROUNDINGS[name], tmp_path / "model"
    model = saved_model(folder, chosen)
    unrounded, _ = served_error(model, folder, tmp_path)
    round_inputs(model, rounding)
    assert served_error(model, folder, tmp_path)[0] < 1e-3
    assert (unrounded > 1e-2) == ("weights-only" not in name)


def test_without_fp8_tensor_cores_inputs_stay_as_they_are(tmp_path):
    model = saved_model(tmp_path / "model", BLOCKS)
    assert served_error(model, tmp_path / "model", tmp_path)[0] < 1e-3


KV_ONLY = [
    {"quant_method": "compressed-tensors", "config_groups": {}, "kv_cache_scheme": E4M3 | {"strategy": "tensor"}},
    {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"},
]


@pytest.mark.parametrize("kv_only", [None, *KV_ONLY], ids=lambda it: it["quant_method"] if it else "plain")
def test_fp8_made_at_the_start_has_a_scale_for_each_output_and_each_token(tmp_path, fp8_tensor_cores, kv_only):
    model = saved_model(tmp_path / "model")
    if kv_only:
        model.config.quantization_config = kv_only
        scales = {f"model.layers.0.self_attn.{it}_scale": torch.tensor(0.5) for it in "kv"}
        model.config.save_pretrained(tmp_path / "model")
        save_file(model.state_dict() | scales, tmp_path / "model/model.safetensors")
    for weight in (it.weight for it in model.model.modules() if isinstance(it, torch.nn.Linear)):
        weight.copy_(to_fp8(weight, weight.abs().amax(1, keepdim=True) / 448))
    round_inputs(model, partial(by_group, None))
    error, driver = served_error(model, tmp_path / "model", tmp_path, quantisation="fp8")
    assert error < 1e-3
    assert [type(it) for it in driver.engine.runner.decoder.weights.packed] == [Fp8Weight] * 4


@pytest.mark.parametrize("made", ["fp8", "nf4"])
def test_reading_some_rows_as_dora_does_quantises_only_those(tmp_path, made):
    saved_model(tmp_path)
    checkpoint, path = Checkpoint(replace(read_spec(tmp_path), made=made), tmp_path), "model.layers.0.mlp.up_proj"
    whole = checkpoint.quantised(path).dense()
    with mock.patch.object(SavedLinear, "dense", autospec=True, side_effect=SavedLinear.dense) as dense:
        assert torch.equal(checkpoint.weight(path, slice(500, 600), slice(8, 99)), whole[500:, 8:99])
    assert dense.call_args.args[0].outputs == 12


@pytest.mark.parametrize("scales", [None, (0.004, 0.5)], ids=["plain", "calibrated"])
def test_fp8_kv_rounds_keys_after_rope_and_values_by_the_checkpoints_scales(tmp_path, scales):
    folder = tmp_path / "model"
    model = saved_model(folder, FORMATS["fp8-modelopt"])
    if scales:  # the keys' is so small that they saturate
        names = (f"model.layers.0.self_attn.{it}_proj.{it}_scale" for it in "kv")
        tensors = {name: it.clone() for name, it in load_file(folder / "model.safetensors").items()}
        save_file(tensors | dict(zip(names, map(torch.tensor, scales), strict=True)), folder / "model.safetensors")
    unrounded, _ = served_error(model, folder, tmp_path, fp8_kv=True)

    def attention(module, query, keys, values, _mask, **options):
        keys, values = map(to_fp8, (keys, values), scales or (1, 1))
        return transformers.AttentionInterface()["sdpa"](module, query, keys, values, None, **options)

    transformers.AttentionInterface.register("fp8_kv", attention)
    model.set_attn_implementation("fp8_kv")
    assert served_error(model, folder, tmp_path, fp8_kv=True)[0] < 1e-3 < unrounded


@pytest.mark.parametrize(("algorithm", "activations"), [("FP8", "static"), ("FP8_PER_CHANNEL_PER_TOKEN", "dynamic")])
def test_modelopt_may_describe_itself_only_in_a_file_of_its_own(tmp_path, algorithm, activations):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    file = tmp_path / "hf_quant_config.json"
    file.write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm}}))
    assert read_spec(tmp_path).quantisation.activations == activations
    file.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    with pytest.raises(UserError, match=r"hf_quant_config.json has quant_algo 'nvfp4'.*fp8.*delete that file"):
        read_spec(tmp_path)
    file.write_text("[]")
    with pytest.raises(UserError, match=r"hf_quant_config.json has quant_algo 'none'"):
        read_spec(tmp_path)
    file.unlink()
    transformers.LlamaConfig(quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"}).save_pretrained(
        tmp_path
    )
    with pytest.raises(UserError, match=r"'s config.json has quantization_config quant_algo 'nvfp4'"):
        read_spec(tmp_path)
