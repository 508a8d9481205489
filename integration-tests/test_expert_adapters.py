"""How the loader reads LoRA on experts: what it refuses, what it stores once, and how it merges and describes it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from lorax_server import inspection
from lorax_server.adapters import packing
from lorax_server.adapters.base import Base
from lorax_server.adapters.builder import Builder, pack_checked
from lorax_server.adapters.cache import DiskCache
from lorax_server.adapters.config import parse_config
from lorax_server.adapters.fitting import fit
from lorax_server.adapters.merge import MergePart, Recipe, merge
from lorax_server.adapters.packing import Layout
from lorax_server.errors import UserError

from .adapter_cases import CONFIG, EIGHT, NEW_TOKENS, SIX, WEIGHTS, greedy
from .in_process import Driver, Shards
from .test_adapters import served
from .test_experts import reference
from .tiny_models import EXPERT_BASES

P = "base_model.model.model.layers.0.mlp.experts"
UNMARKED = {"lora_B_layout": None, "unsloth_fused_expert_lora": None, "auto_mapping": {"unsloth_fixed": True}}
GROUPED = {"lora_B_layout": "grouped_by_expert"}
OTHER_LAYOUT = r"in a layout that is not served; .*experts\.N\.gate_proj.*experts\.gate_up_projs\.N"


def config_of(case, **fields):
    return parse_config(json.dumps(json.loads((Path(case.adapter) / CONFIG).read_text()) | fields).encode())


def fitted(case, change=lambda tensors: tensors, **fields):
    tensors = change(load_file(Path(case.adapter) / WEIGHTS))
    return fit(tensors, config_of(case, **fields), {}, Base(case.base, case.base))


def updates(adapter):
    return [it.scale * it.b[:] @ it.a[:] for own in adapter.experts.values() for it in own if it]


def assert_same(one, other):
    assert updates(one)
    torch.testing.assert_close(updates(one), updates(other))


def without(piece):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if piece not in name}


def adding(name, *shape):
    return lambda tensors: tensors | {name: torch.ones(shape)}


def changing(name, change):
    return lambda tensors: tensors | {name: change(tensors[name])}


def renaming(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


def detail(**parameters):
    return {"unsloth_fused_expert_lora": {"parameters": parameters}}


@pytest.mark.parametrize(
    "fields",
    [
        GROUPED,
        {"auto_mapping": GROUPED | {"unsloth_fixed": True}},
        {"unsloth_fused_expert_lora": GROUPED},
        detail(gate_up_proj=GROUPED, down_proj=GROUPED) | {"lora_B_layout": "rank_major"},
        {"auto_mapping": detail(**{"mlp.experts.gate_up_proj": GROUPED, "mlp.experts.down_proj": GROUPED})},
    ],
)
def test_unsloths_packing_is_read_wherever_the_config_gives_it(cases, fields):
    case = cases["qwen3_moe-both-parameters"]
    assert_same(fitted(case, EIGHT.grouped, **UNMARKED | fields), fitted(case))


def test_each_parameter_may_have_its_own_packing(cases):
    def group_down(tensors):
        return tensors | without("base_layer")(EIGHT.grouped(tensors))

    case = cases["qwen3_moe-both-parameters"]
    assert_same(fitted(case, group_down, lora_B_layout="rank_major", **detail(down_proj=GROUPED)), fitted(case))


@pytest.mark.parametrize("name", ["qwen3_moe-per-expert", "qwen3_moe-router"])
def test_unsloths_mark_alone_is_no_obstacle_without_fused_tensors(cases, name):
    assert fitted(cases[name], **UNMARKED).rank


def square(cases, change, version, **fields):
    """Only `gate_up_proj`, where it has as many outputs as inputs."""

    def alone(tensors):
        return {k.replace(".base_layer", ""): t for k, t in change(tensors).items() if "base_layer" in k}

    case = cases["qwen3_moe-odd-both-parameters"]
    return fitted(case, alone, target_parameters=["gate_up_proj"], peft_version=version, **fields)


def test_swapped_roles_are_told_by_the_shapes_or_else_by_the_version(cases):
    case = cases["qwen3_moe-odd-both-parameters"]
    for version in (None, "0.18.1", "0.22.0"):
        assert_same(fitted(case, SIX.swapped, peft_version=version), fitted(case))
        assert_same(fitted(case, peft_version=version), fitted(case))
    for old, new in (("0.17.1", "0.19.1"), ("0.18.1", "0.19.2.dev0@abc"), ("0.19.0", "0.22.0")):
        assert_same(square(cases, SIX.swapped, old), square(cases, dict, new))


@pytest.mark.parametrize("version", [None, "0.18.2.dev0@abc", "0.19.0.dev0", "0.19.1.dev0@abc", "new", 19])
def test_a_square_weight_without_a_certain_version_is_refused_until_the_config_settles_it(cases, version):
    with pytest.raises(UserError, match=r'peft_version.*"lora_roles": "swapped"'):
        square(cases, dict, version)
    for change, roles in ((SIX.swapped, "swapped"), (dict, "usual")):
        assert_same(square(cases, change, version, lora_roles=roles), square(cases, dict, "0.22.0"))


def test_on_gpt_oss_a_later_peft_does_not_settle_a_square_weight(tmp_path):
    """Its down_proj is square. From PEFT 0.19.0 on, the roles follow an attribute that transformers 4 lacks."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_local_experts": 8}
    transformers.GptOssConfig(**sizes).save_pretrained(tmp_path)
    usual = {f"{P}.lora_A.weight": torch.randn(16, 32), f"{P}.lora_B.weight": torch.randn(32, 16)}

    def read(tensors, **fields):
        fields |= {"peft_type": "LORA", "r": 2, "target_parameters": ["down_proj"]}
        return fit(tensors, parse_config(json.dumps(fields).encode()), {}, Base(tmp_path, None))

    wanted = read(usual, peft_version="0.18.1")
    for version in ("0.19.0", "0.22.0"):
        with pytest.raises(UserError, match=r'"lora_roles": "swapped".*transformers 4'):
            read(usual, peft_version=version)
        assert_same(read(EIGHT.swapped(usual), peft_version=version, lora_roles="swapped"), wanted)
        assert_same(read(usual, peft_version=version, lora_roles="usual"), wanted)
    with pytest.raises(UserError, match="lora_roles 'other'"):
        read(usual, lora_roles="other")


@pytest.mark.parametrize(
    ("name", "change", "fields", "words"),
    [
        ("both-parameters", dict, UNMARKED, '"lora_B_layout": "grouped_by_expert"'),
        ("both-parameters", dict, {"lora_B_layout": "diagonal"}, "lora_B_layout 'diagonal'"),
        ("both-parameters", dict, {"lora_A_layout": "rank_major"}, "lora_A_layout 'rank_major'"),
        ("both-parameters", dict, GROUPED | {"auto_mapping": {"lora_B_layout": "rank_major"}}, "two different values"),
        ("both-parameters", dict, {"target_parameters": None}, "target_parameters .* names 0"),
        ("both-parameters", dict, {"target_parameters": ["down_proj"]}, "target_parameters .* names 1"),
        ("both-parameters", without("base_layer"), {}, "target_parameters .* names 2"),
        ("both-parameters", without("experts.lora_"), {"target_parameters": ["gate_up_proj"]}, "does not match"),
        ("both-parameters", dict, {"target_parameters": ["gate_up_proj", "down_proj_bias"]}, "a bias of the experts"),
        ("both-parameters", without(f"{P}.lora_B"), {}, "no matching lora_B"),
        ("both-parameters", dict, {"rank_pattern": {"down_proj": 8}}, "has rank 4, but r and rank_pattern"),
        ("both-parameters", changing(f"{P}.lora_A.weight", lambda it: it[:-1]), {}, r"has shape \[31, 32\]"),
        ("both-parameters", changing(f"{P}.lora_A.weight", lambda it: it[0, 0]), {}, r"has shape \[\]"),
        ("both-parameters", adding(f"{P}.base_layer.down_proj_bias", 8, 128), {}, "more than lora_A and lora_B"),
        ("down-only", dict, {"target_parameters": ["experts.gate_up_proj"]}, "has shape"),
        ("per-expert", renaming("0.mlp.experts.7.", "0.mlp.experts.8."), {}, "experts.8.down_proj', which the base"),
        ("per-expert", renaming("0.mlp.experts.7.", "0.mlp.experts.07."), {}, OTHER_LAYOUT),
        ("per-expert", renaming(".3.up_proj.", ".3.gate_up_proj."), {}, OTHER_LAYOUT),
        ("tinker", renaming(".w1.", ".linear_fc1."), {}, OTHER_LAYOUT),
        ("tinker", renaming(".w1.lora_A.weight", ".lora_gate_A"), {}, OTHER_LAYOUT),
        ("tinker", renaming(".w1.", ".gate_up_proj."), {}, "in two layouts"),
        ("per-expert", renaming(".3.down_proj.", ".down_projs.3."), {}, "in two layouts"),
        ("both-parameters", EIGHT.listed, {}, "gate_up_projs.0.lora_B.weight' .* which rows are gate's"),
        ("per-expert", renaming("0.mlp.experts.7.", "0.mlp.experts."), {}, "in two layouts"),
        ("per-expert", adding(f"{P}.3.w1.lora_A.weight", 4, 128), {}, "mean the same but hold different values"),
        ("per-expert", adding(f"{P}.3.up_proj.lora_magnitude_vector", 32), {}, "more than lora_A and lora_B"),
        ("per-expert", dict, {"use_dora": True}, "use_dora, which is not served on experts"),
        ("tinker", changing(f"{P}.w1.lora_B.weight", lambda it: it[:4]), {}, r"needs \[8, 32, 4\]"),
        ("tinker", dict, {"rank_pattern": {"w2": 2}}, "w2.lora_A.weight' has rank 4"),
    ],
)
def test_what_is_uncertain_or_does_not_fit_is_refused_with_its_cause(cases, name, change, fields, words):
    with pytest.raises(UserError, match=words):
        fitted(cases[f"qwen3_moe-{name}"], change, **fields)


def test_on_gpt_oss_a_stacked_gate_up_proj_is_refused_as_its_order_is_open(cases):
    with pytest.raises(UserError, match=r"gate_up_proj\.lora_B\.weight' .* which rows are gate's.*gate_proj and"):
        fitted(cases["gpt_oss-both-parameters"], EIGHT.megatron)


@pytest.mark.parametrize("stated", [None, "alternating"])
def test_a_stacked_gate_up_proj_is_refused_until_the_config_settles_its_order(cases, stated):
    with pytest.raises(UserError, match='put "lora_gate_up_rows": "halves"'):
        fitted(cases["gemma4-experts-megatron"], lora_gate_up_rows=stated)


def test_listed_experts_may_differ_in_rank_or_have_none(cases):
    def thin(tensors):
        for _, _, b in EIGHT.whole_pairs(tensors):
            b[3] = b[1, :, 2:] = 0
        return tensors

    def listed(tensors):
        found = without("_projs.3.")(EIGHT.listed(tensors))
        return found | {k: t[:2] if "lora_A" in k else t[:, :2] for k, t in found.items() if "_projs.1." in k}

    case, patterns = (
        cases["gpt_oss-both-parameters"],
        {"rank_pattern": {r".*_projs\.1": 2}, "alpha_pattern": {r".*_projs\.1": 8}},
    )
    assert_same(fitted(case, listed, **patterns), fitted(case, thin))


def test_a_model_without_experts_refuses_lora_on_them(cases):
    with pytest.raises(UserError, match="experts', which the base model lacks"):
        fitted(replace(cases["qwen3_moe-down-only"], base=cases.base("qwen3")))


def test_a_value_that_is_not_finite_is_refused_by_its_expert(cases):
    case = cases["qwen3_moe-per-expert"]
    adapter = fitted(case, changing(f"{P}.5.up_proj.lora_B.weight", lambda it: it * torch.nan))
    with pytest.raises(UserError, match=r"lora_B of 'model\.layers\.0\.mlp\.experts\.5\.up_proj' holds NaN"):
        pack_checked(Layout(Base(case.base, None).spec, adapter), adapter, torch.float32).finish()


def test_a_routers_patterns_are_matched_with_its_weight_as_in_peft(cases):
    patterns = {"mlp.gate": 1000, r"0\.mlp\.gate\.weight": 4}
    assert [it.scale for it in fitted(cases["qwen3_moe-router"], alpha_pattern=patterns).factors.values()] == [0.5, 2]


@pytest.mark.parametrize("name", ["qwen3_moe-tinker", "qwen3_moe-fused-equal-copies", "gemma4-experts-megatron"])
@pytest.mark.parametrize("as_trained", [False, True])
def test_a_factor_that_the_experts_share_is_stored_once(cases, name, as_trained):
    case = replace(cases[name], adapter=cases.folder / "originals" / name) if as_trained else cases[name]
    for own in fitted(case).experts.values():
        assert [(it.a.shape[0], it.b.shape[0]) for it in own] == [(1, 8), (1, 8), (8, 1)]


@pytest.mark.parametrize("name", ["gpt_oss-unsloth-listed", "qwen3_5_moe-fused-megatron"])
def test_a_pair_for_both_gate_and_up_has_its_a_stored_once(cases, name):
    assert [gate.a is up.a for gate, up, _ in fitted(cases[name]).experts.values()] == [True, True]


def test_an_a_that_gate_and_up_share_is_stored_once_and_no_rank_is_padded(cases):
    def share(tensors):
        return {k: tensors[k.replace("up_proj.lora_A", "gate_proj.lora_A")] for k in tensors if ".experts." in k}

    case = cases["mixtral-per-expert"]
    spec, named = Base(case.base, None).spec, renaming("w3", "up_proj")
    adapter = fitted(case, lambda tensors: share(renaming("w1", "gate_proj")(named(tensors))))
    layers, experts, rank, factors, padded_width = 2, 4, 4, 5, 128
    assert Layout(spec, adapter).elements == layers * experts * rank * factors * padded_width


@pytest.mark.parametrize("name", ["qwen3_moe-per-expert", "qwen3_moe-peft-0.18", "qwen3_moe-odd-some-experts"])
def test_packing_a_few_experts_at_a_time_gives_the_same_pages(cases, monkeypatch, name):
    def pages():
        return Layout(Base(cases[name].base, None).spec, fitted(cases[name]), 2).pack(torch.float32).finish()

    whole = pages()
    monkeypatch.setattr(packing, "RUN_ELEMENTS", 1600)
    assert torch.equal(pages(), whole)


def parts_of(chosen):
    return [MergePart(case.name, "", fitted(case), config_of(case)) for case in chosen]


@torch.no_grad()
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("count", [1, 2])
def test_cat_of_several_layouts_is_the_weighted_sum_of_pefts_merges(cases, tmp_path, count):
    names, weights = ("tinker", "unsloth-grouped", "per-expert", "gate-up-only", "router"), (0.5, -0.4, 0.6, 0.3, 0.7)
    chosen, plain = [cases[f"qwen3_moe-{it}"] for it in names], cases["qwen3_moe-base"]
    model, before = reference(cases, plain), reference(cases, plain).state_dict()
    for case, weight in zip(chosen, weights, strict=True):
        for name, merged in reference(cases, case).merge_and_unload().named_parameters():
            model.get_parameter(name).add_(merged - before[name], alpha=weight)
    tokens, logprobs = next(
        found for n in range(8, 16) if len((found := greedy(model, ids := plain.prompt_ids[:n]))[0]) > 3
    )
    case = replace(plain, name="merged", prompt_ids=ids, tokens=tokens, logprobs=logprobs)

    base = Base(plain.base, plain.base, count)
    adapter = merge(parts_of(chosen), Recipe(weights, "cat", 1, "total"), base)
    packed = Builder(base, DiskCache(tmp_path, base, torch.float32, None), 1 << 30).store("0" * 64, adapter)

    def script(idle):
        driver = Driver(idle.engine, idle.info, {case.name: packed})
        return driver.run(driver.requests([case]), min(len(tokens), NEW_TOKENS))

    Shards([plain], tmp_path, count).assert_match_peft(script)


def test_cat_keeps_what_every_part_shares(cases):
    def merged(name):
        case = cases[f"qwen3_moe-{name}"]
        adapter = merge(parts_of([case] * 2), Recipe((1, 1), "cat", 1, "total"), Base(case.base, None))
        return adapter.experts["model.layers.0.mlp.experts"]

    assert [(it.a.shape[0], it.b.shape[0], it.rank) for it in merged("tinker")] == [(1, 8, 8), (1, 8, 8), (8, 1, 8)]
    gate, up, down = merged("gate-up-only")
    assert gate.a is up.a and down is None


def test_only_cat_merges_lora_on_experts(cases):
    case = cases["qwen3_moe-down-only"]
    with pytest.raises(UserError, match=r"'qwen3_moe-down-only' has LoRA on experts.*`ties`.*use `cat`"):
        merge(parts_of([case] * 2), Recipe((1, 1), "ties", 0.5, "total"), Base(case.base, None))


@pytest.mark.parametrize("name", EXPERT_BASES)
def test_inspect_passes_each_layout_with_no_weights_and_gives_its_rank(cases, tmp_path, name):
    folder = shutil.copytree(cases.base(name), tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    flags = {"model_id": str(folder), "revision": None, "source": "hub", "dtype": None, "adapter_source": "local"}
    for case in (it for it in served(cases, name) if it.adapter):
        report = inspection.inspect(flags | {"adapter": case.adapter, "hub_cache": str(tmp_path / "hub")})
        assert (report.fits, report.problem, report.rank) == (True, None, fitted(case).rank), case.name
