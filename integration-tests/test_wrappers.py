"""The hybrid families as people publish and train them: in a multimodal wrapper, quantised, and under other names."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lorax_server import inspection
from lorax_server.adapters.base import Base as ServedBase
from lorax_server.adapters.builder import Builder
from lorax_server.adapters.cache import DiskCache
from lorax_server.adapters.config import parse_config
from lorax_server.adapters.fitting import fit
from lorax_server.adapters.merge import MergePart, Recipe, merge
from lorax_server.errors import UserError
from lorax_server.layout.packed_weight import Packed
from lorax_server.model.checkpoint import Checkpoint
from lorax_server.model.config import read_spec
from lorax_server.model.files import weight_files
from lorax_server.model.tensor_names import check_index

from . import adapter_cases
from .adapter_cases import CONFIG, WEIGHTS, rename
from .harness import Case
from .in_process import Driver, Shards
from .test_adapters import served
from .tiny_models import BASES, DELTA, FULL, GEMMA4_WRAPPER, HYBRID_BASES, VOCAB, build_base, edit_tensors, layers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

QWEN = BASES["qwen3_5-wrapped"]
SHORT_QWEN = replace(QWEN, text=QWEN.text | layers(DELTA, FULL))
SMALL_GEMMA = replace(BASES["gemma4-small"], wrapper=GEMMA4_WRAPPER)
LAYER = "model.layers.0"


@torch.no_grad()
def case_on(base, folder, lora):
    """A new base and adapter, with PEFT's first token for a random prompt."""
    torch.manual_seed(0)
    model = build_base(base, folder / "base")
    adapted = adapter_cases.build_adapter(adapter_cases.Case("case", "hybrid", lora=lora), model, folder / "adapter")
    return answered_by(adapted, folder / "base", folder / "adapter")


@torch.no_grad()
def answered_by(model, base, adapter):
    prompt = torch.randint(4, VOCAB, (70,), generator=torch.Generator().manual_seed(0)).tolist()
    logprob, token = model(torch.tensor([prompt]), use_cache=False).logits[0, -1].log_softmax(0).max(0)
    return Case("case", "hybrid", base, str(adapter), "", prompt, [int(token)], [float(logprob)], None)


def assert_served(case, cache, count=1):
    shards = Shards([case], cache, count)
    shards.assert_match_peft(lambda driver: driver.run(driver.requests([case]), len(case.tokens)))
    return shards


def linears(shards):
    weights = (driver.engine.runner.decoder.weights for driver in shards.drivers)
    return [linear for it in weights for layer in it.layers for linear in layer.linears]


@pytest.mark.parametrize("form", ["awq", "gptq-8-bit", "w4a16", "fp8-blocks"])
def test_a_quantised_qwen3_5_stays_packed_but_for_the_delta_nets_two_small_linears(tmp_path, form):
    case = case_on(replace(SHORT_QWEN, quantised=form), tmp_path, {})
    for count in (1, 2):
        shards = assert_served(case, tmp_path / f"cache-{count}", count)
        dense = [it.widths for it in linears(shards) if not isinstance(it.weight, Packed)]
        assert dense == [(6 // count, 6 // count)] * count


@pytest.mark.parametrize(
    ("base", "form"), [(SMALL_GEMMA, "w4a16"), (SMALL_GEMMA, "fp8-channels"), (BASES["gemma4-large"], "awq")]
)
def test_a_quantised_gemma4_stays_packed(tmp_path, base, form):
    case = case_on(replace(base, quantised=form), tmp_path, {})
    for count in (1, 2):
        shards = assert_served(case, tmp_path / f"cache-{count}", count)
        assert {type(it.weight) for it in linears(shards)} == {Packed}


def test_ministral3_is_served_in_the_fp8_that_its_maker_publishes(tmp_path):
    assert_served(case_on(replace(BASES["ministral3"], quantised="fp8-mistral"), tmp_path, {}), tmp_path / "cache")


def copied(case, folder):
    base, adapter = shutil.copytree(case.base, folder / "base"), shutil.copytree(case.adapter, folder / "adapter")
    return replace(case, base=base, adapter=str(adapter))


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def test_the_quantisers_settings_may_be_in_the_text_config(tmp_path):
    edit = {"quantization_config": {"quant_method": "awq", "group_size": 64}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": edit}))
    assert read_spec(tmp_path).quantisation.groups == (64,)


@pytest.mark.parametrize("parent", ["model.language_model.language_model.language_model.", "language_model.model."])
def test_the_language_model_is_found_however_it_was_nested(cases, tmp_path, parent):
    case = copied(cases["qwen3_5-wrapped-all-linear"], tmp_path)

    def nest(tensors):
        assert any("model.language_model.layers." in name for name in tensors)
        return {name.replace("model.language_model.", parent, 1): it for name, it in tensors.items()}

    edit_tensors(nest, "model.safetensors")(case.base)
    edit_tensors(nest)(Path(case.adapter))
    assert_served(case, tmp_path / "cache")


def test_tinkers_name_for_the_head_is_read(cases, tmp_path):
    case = copied(cases["qwen3_5-wrapped-lora-on-vocab"], tmp_path)
    rename("lm_head.lora_", "model.unembed_tokens.lora_")(Path(case.adapter))
    assert any("unembed_tokens" in name for name in load_file(Path(case.adapter) / WEIGHTS))
    assert_served(case, tmp_path / "cache")


def test_a_wrapper_that_claims_a_tied_head_gets_the_one_that_it_saved(cases, tmp_path):
    """Mistral Small 3's config leaves the field out, and its class's default is true."""
    case = copied(cases["mistral3-all-linear"], tmp_path)
    edit_config(case.base, tie_word_embeddings=True)
    assert read_spec(case.base).tied_head
    assert_served(case, tmp_path / "cache")


def test_a_model_starts_without_the_files_that_text_does_not_need(cases, tmp_path):
    case = copied(cases["qwen3_5-wrapped-all-linear"], tmp_path)
    tensors = load_file(case.base / "model.safetensors")
    files = {name: next((it for it in ("mtp", "visual") if it in name), "text") + ".safetensors" for name in tensors}
    assert len(set(files.values())) == 3
    text = {name: it for name, it in tensors.items() if files[name] == "text.safetensors"}
    save_file(text, case.base / "text.safetensors")
    (case.base / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (case.base / "model.safetensors").unlink()
    assert_served(case, tmp_path / "cache")


@pytest.mark.parametrize("name", BASES)
def test_the_names_of_each_base_pass_as_an_index(cases, name):
    spec = read_spec(cases.base(name))
    names = [it for file in weight_files(cases.base(name), lambda _: True) for it in load_file(file)]
    check_index(spec, name, names)
    with pytest.raises(UserError, match="has no tensor"):
        check_index(spec, name, [it for it in names if not re.search(r"\.1\.(mlp|shared_mlp|block_sparse_moe)\.", it)])


def fitted(folder, tensors, **config):
    parsed = parse_config(json.dumps({"peft_type": "LORA", "r": 2} | config).encode())
    lora = {f"{LAYER}.mlp.up_proj.lora_A.weight": torch.ones(2, 128)}
    lora[f"{LAYER}.mlp.up_proj.lora_B.weight"] = torch.ones(256, 2)
    return fit(lora | tensors, parsed, {}, ServedBase(folder, folder))


@pytest.mark.parametrize(
    ("base", "path", "suffix"),
    [
        ("qwen3_5", f"{LAYER}.linear_attn.conv1d", ".weight"),
        ("gemma4-small", f"{LAYER}.layer_scalar", ""),
        ("gemma4-small", "model.embed_tokens_per_layer", ".weight"),
    ],
)
def test_a_weight_that_all_adapters_share_may_be_saved_but_not_changed(cases, base, path, suffix):
    folder = cases.base(base)
    own = Checkpoint(read_spec(folder), folder).weight(path)
    adapter = fitted(folder, {path + suffix: own.bfloat16()})
    assert (adapter.features, adapter.vectors) == ((), {})
    with pytest.raises(UserError, match=f"changes '{path}', which all adapters share"):
        fitted(folder, {path + suffix: own + 0.1})


@pytest.mark.parametrize(
    ("base", "shapes", "words"),
    [
        ("qwen3_5", {f"{LAYER}.linear_attn.conv1d.lora_A.weight": (2, 256, 4)}, "which all adapters share"),
        ("qwen3_5", {f"{LAYER}.linear_attn.in_proj_q.lora_magnitude_vector": (64,)}, "a slice of a fused module"),
        ("gemma4-small", {"model.embed_tokens_per_layer.lora_embedding_A": (2, VOCAB)}, "which all adapters share"),
        ("gemma4-small", {"model.embed_tokens.weight": (VOCAB + 1, 128)}, "the per-layer embedding has no rows"),
        ("muse_glimmer", {"model.embed_tokens.token_adapter.trainable_tokens_delta": (1, 128)}, "a normed embedding"),
    ],
)
def test_what_a_family_cannot_apply_is_refused_by_its_tensor(cases, base, shapes, words):
    [(name, shape)] = shapes.items()
    with pytest.raises(UserError, match=f"tensor '{name}' .*{words}"):
        fitted(cases.base(base), {name: torch.ones(shape)})


def test_gemma4_without_per_layer_inputs_takes_added_tokens(cases):
    assert (
        fitted(cases.base("gemma4-large"), {"model.embed_tokens.weight": torch.ones(VOCAB + 1, 128)}).vocab == VOCAB + 1
    )


def test_a_wrappers_adapter_fits_a_checkpoint_of_its_language_model_alone(cases):
    towers = ("vision_tower.encoder.layers.0.mlp.up_proj.linear", "embed_audio.embedding_projection")
    tensors = {f"base_model.model.model.{it}.lora_A.weight": torch.ones(2, 8) for it in towers}
    assert list(fitted(cases.base("gemma4-small"), tensors).factors) == [f"{LAYER}.mlp.up_proj"]


@torch.no_grad()
@pytest.mark.parametrize("count", [1, 2])
def test_a_merge_of_fused_and_separate_qkv_is_the_sum_of_both(cases, tmp_path, count):
    chosen, weights = [cases[f"qwen3_5-{it}"] for it in ("all-linear", "separate-qkv")], (0.7, -0.4)
    folder = chosen[0].base
    base, parts = ServedBase(folder, folder, count), []
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for case, weight in zip(chosen, weights, strict=True):
        tensors, config = load_file(Path(case.adapter) / WEIGHTS), (Path(case.adapter) / CONFIG).read_bytes()
        parts.append(MergePart(case.name, "", fit(tensors, parse_config(config), {}, base), parse_config(config)))
        for name in (it.removesuffix(".lora_A.weight") for it in tensors if "lora_A" in it):
            rows = {"_q": slice(64), "_k": slice(64, 128), "_v": slice(128, None)}.get(name[-2:])
            module = model.get_submodule((name[:-1] + "qkv" if rows else name).removeprefix("base_model.model."))
            update = tensors[f"{name}.lora_B.weight"] @ tensors[f"{name}.lora_A.weight"]
            module.weight[rows or slice(None)] += weight * adapter_cases.ALPHA / adapter_cases.RANK * update
    merged = merge(parts, Recipe(weights, "cat", 1, "total"), base)
    assert {f"{LAYER}.linear_attn.in_proj_{it}" for it in ("qkv", "q")} <= merged.factors.keys()

    packed = Builder(base, DiskCache(tmp_path, base, torch.float32, None), 1 << 30).store("0" * 64, merged)
    case, shards = answered_by(model, folder, None), Shards([cases["qwen3_5-base"]], tmp_path, count)

    def script(idle):
        driver = Driver(idle.engine, idle.info, {case.name: packed})
        return driver.run(driver.requests([case]), 1)

    shards.assert_match_peft(script)


@pytest.mark.parametrize("name", [name for name in HYBRID_BASES if "awq" not in name])
def test_inspect_passes_each_familys_adapters_with_no_weights_and_refuses_anothers(cases, tmp_path, name):
    folder = shutil.copytree(cases.base(name), tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    flags = {"model_id": str(folder), "revision": None, "source": "hub", "dtype": None, "adapter_source": "local"}

    def inspect(case):
        return inspection.inspect(flags | {"adapter": case.adapter, "hub_cache": str(tmp_path / "hub")})

    for case in (it for it in served(cases, name) if it.adapter):
        report = inspect(case)
        assert (report.fits, report.problem, report.rank) == (True, None, adapter_cases.RANK), case.name
        assert report.pool_bytes > 0
    assert inspect(cases["phi3-all-linear"]).fits is False
