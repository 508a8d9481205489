"""Build the models of tiny_models.py, PEFT adapters for them, and the answers a server must give.

    python -m integration-tests.adapter_cases OUT_DIR [BASE ...]

Seeded and offline. OUT_DIR/cases.json lists the cases; its paths are relative to OUT_DIR.
`tokens` and `logprobs` are PEFT's unmerged float32 greedy output with EOS ignored. Each token
wins by MARGIN or more, and the bare base model would have chosen otherwise at least once.
Compare logprobs too (within 1e-3 in float32): some faults keep the tokens.
A case with a `refuse_word` has no tokens: its error should contain that word, in any letter case.
Tier `core` is plain LoRA on Llama, `extended` the rest of PEFT's LoRA, `families` the other classic bases,
`hybrid` everything on HYBRID_BASES, and `experts` everything on EXPERT_BASES. There, every choice of experts wins by
ROUTER_MARGIN or more, which is ample in float32. An adapter in another trainer's layout is converted from PEFT's once
its answer is recorded. OUT_DIR/originals keeps PEFT's, and the dense form of each quantised base with experts.
The answers for a quantised base are those of a dense model of its dequantised weights.
"""

import argparse
import copy
import json
import multiprocessing
import os
import random
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from .expert_layouts import NUMBERED, PROJECTIONS, Layouts
from .routing import narrowest_lead
from .tiny_models import (
    BASES,
    CLASSIC_BASES,
    EXPERT_BASES,
    HYBRID_BASES,
    NOT_TEXT,
    QUANTISED,
    TEXT,
    VOCAB,
    Edit,
    Options,
    Tensors,
    build_base,
    build_tokenizer,
    edit_tensors,
)

NEW_TOKENS, MARGIN = 12, 0.15
ROUTER_MARGIN = 0.002  # in logits, between the last expert that is chosen and the first that is left out
RANK, ALPHA = 8, 16  # unless a case says otherwise
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


@dataclass(frozen=True)
class Case:
    name: str
    tier: str
    base: str = "llama"
    lora: Options | None = field(default_factory=dict)  # LoraConfig arguments; None: no adapter
    dtype: torch.dtype = torch.float32  # of the saved adapter
    added_tokens: tuple[str, ...] = ()
    kept_tokens: int = VOCAB  # fewer than the base has: resized to a tokenizer that leaves rows unused
    prompt_words: int = 10  # at least; up to 9 more
    convert: bool = False  # save a PiSSA or OLoRA adapter as plain LoRA of twice the rank
    training: tuple[Edit, ...] = ()  # applied to the folder before the answer is recorded
    edits: tuple[Edit, ...] = ()  # applied to the folder once the answer is recorded
    refuse_word: str | None = None


def rename(old: str, new: str) -> Edit:
    return edit_tensors(lambda tensors: {k.replace(old, new, 1): t for k, t in tensors.items()})


def set_config(**fields: object) -> Edit:
    def edit(folder: Path) -> None:
        config = json.loads((folder / CONFIG).read_text()) | fields
        (folder / CONFIG).write_text(json.dumps(config, indent=2))

    return edit


def to_bin(folder: Path) -> None:
    torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()


def truncate(folder: Path) -> None:
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-1000])


def halve_inputs(tensors: Tensors) -> Tensors:
    return {k: t[:, : t.shape[1] // 2] if "lora_A" in k else t for k, t in tensors.items()}


def one_nan(tensors: Tensors) -> Tensors:
    tensors[max(tensors)][-1, -1] = torch.nan
    return tensors


def to_prefix_tuning(folder: Path) -> None:
    peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4).save_pretrained(folder)
    save_file({"prompt_embeddings": torch.randn(4, 3 * 2 * 64)}, folder / WEIGHTS)


def train_dt_bias(tensors: Tensors) -> Tensors:
    """With `bias="all"`, older releases of PEFT train and save whatever has "bias" in its name. All of them load it."""
    gates = {k.removesuffix("in_proj_a.lora_B.weight"): len(t) for k, t in tensors.items() if "in_proj_a.lora_B" in k}
    return tensors | {f"{module}dt_bias": torch.randn(heads) - 1 for module, heads in gates.items()}


def qkv_blocks(tensors: Tensors, widths: tuple[int, ...]) -> Iterator[tuple[str, str, torch.Tensor, torch.Tensor]]:
    """For q, k and v of each delta net: its module, its letter, its third of A, and its block on B's diagonal."""
    for key in [k for k in tensors if k.endswith("in_proj_qkv.lora_A.weight")]:
        a, b = tensors[key].chunk(3), tensors[key.replace("lora_A", "lora_B")].split(widths)
        for part, letter in enumerate("qkv"):
            yield key.removesuffix(".lora_A.weight"), letter, a[part], b[part].chunk(3, 1)[part]


def separate_qkv(name: str, base: str, targets: object) -> Case:
    """Tinker trains `in_proj_q`, `in_proj_k` and `in_proj_v`, each with its own A.

    PEFT gives the answer for the equivalent: `in_proj_qkv` at three times the rank, with a block-diagonal B.
    """
    text = BASES[base].text
    keys, values = (text[f"linear_num_{it}_heads"] * text[f"linear_{it}_head_dim"] for it in ("key", "value"))

    def block_diagonal(tensors: Tensors) -> Tensors:
        blocks: dict[str, list[torch.Tensor]] = {}
        for module, _, _, b in qkv_blocks(tensors, (keys, keys, values)):
            blocks.setdefault(f"{module}.lora_B.weight", []).append(b)
        return tensors | {key: torch.block_diag(*three) for key, three in blocks.items()}

    def split(tensors: Tensors) -> Tensors:
        apart = {k: t for k, t in tensors.items() if "in_proj_qkv" not in k}
        for module, letter, a, b in qkv_blocks(tensors, (keys, keys, values)):
            apart |= {f"{module[:-3]}{letter}.lora_A.weight": a, f"{module[:-3]}{letter}.lora_B.weight": b}
        return apart

    lora = on("in_proj_qkv", "in_proj_z", "out_proj", "q_proj", "down_proj")
    lora |= {"rank_pattern": {"in_proj_qkv": 3 * RANK}, "alpha_pattern": {"in_proj_qkv": 3 * ALPHA}}
    edits = edit_tensors(split), set_config(rank_pattern={}, alpha_pattern={}, target_modules=targets)
    return hybrid(name, base, lora, training=(edit_tensors(block_diagonal),), edits=edits)


def on(*modules: str, **options: object) -> Options:
    return {"target_modules": list(modules), **options}


def refusal(name: str, word: str, *edits: Edit, **lora: object) -> Case:
    return Case(name, "refuse", lora=lora, edits=edits, refuse_word=word)


def extended(name: str, lora: Options, base: str = "llama", **options: Any) -> Case:
    return Case(name, "extended", base, lora, **options)


def hybrid(name: str, base: str, lora: Options | None, **options: Any) -> Case:
    """Its prompt is long enough for a prefix hit: a block, or one chunk of a delta net's scan."""
    return Case(f"{base}-{name}", "hybrid", base, lora, **{"prompt_words": 64} | options)


def routed(name: str, base: str, lora: Options | None, **options: Any) -> Case:
    """As `hybrid`, with a prompt no longer than a hit needs, since each token is a chance of a close call."""
    words = 64 if base.startswith("qwen3_5") else 32 if base.startswith("gemma4") else 16
    return Case(f"{base}-{name}", "experts", base, lora, **{"prompt_words": words} | options)


def fused(*modules: str, only: str | None = None, r: int = 4, **options: object) -> Options:
    """LoRA on both of the experts' parameters, or on one, beside these modules."""
    names = [only] if only else ["down_proj", "gate_up_proj"]  # the order here has no effect
    return on(*modules, target_parameters=[f"experts.{name}" for name in names], r=r, **options)


def separable(*modules: str) -> Options:
    """Twice the rank and alpha on `gate_up_proj`, which `Layouts.separate` divides between gate and up."""
    return fused(*modules, rank_pattern={"gate_up_proj": 8}, alpha_pattern={"gate_up_proj": 2 * ALPHA})


def plain_config(**fields: object) -> Edit:
    """The config of a trainer that knows nothing of fused parameters."""

    def edit(folder: Path) -> None:
        config = json.loads((folder / CONFIG).read_text())
        kept = ("peft_type", "task_type", "base_model_name_or_path", "r", "lora_alpha", "bias")
        (folder / CONFIG).write_text(json.dumps({name: config[name] for name in kept} | fields, indent=2))

    return edit


def per_expert(name: str, base: str, layouts: Layouts, *training: Any, **config: object) -> Case:
    names, renamed = (NUMBERED, [rename(".mlp.", ".block_sparse_moe.")]) if "mixtral" in base else (PROJECTIONS, [])
    edits = edit_tensors(partial(layouts.by_expert, names=names)), *renamed
    edits += (plain_config(target_modules=["q_proj", "v_proj", *names], **config),)
    training = tuple(map(edit_tensors, (layouts.separate, *training)))
    return routed(name, base, separable("q_proj", "v_proj"), training=training, edits=edits)


def tinker(base: str, layouts: Layouts, *edits: Edit) -> Case:
    lora = separable("q_proj", "k_proj", "v_proj", "o_proj", "lm_head")
    training = edit_tensors(layouts.separate), edit_tensors(layouts.share_outer)
    edits = edit_tensors(layouts.tinker), plain_config(target_modules="all-linear"), *edits
    return routed("tinker", base, lora, training=training, edits=edits)


def megatron(base: str, *training: Any) -> Case:
    config = plain_config(target_modules=["down_proj", "gate_up_proj", "q_proj"], lora_gate_up_rows="halves")
    edits = edit_tensors(EIGHT.megatron), config
    return routed("megatron", base, fused("q_proj"), training=tuple(map(edit_tensors, training)), edits=edits)


def head_as_embedding(tensors: Tensors) -> Tensors:
    """Tinker's converter gives a tied head's factors the embedding's name."""
    return {
        k.replace(".lm_head.", ".model.language_model.embed_tokens."): t for k, t in tensors.items() if ".lora_" in k
    }


def saved(*modules: str) -> Options:
    return QV | {"modules_to_save": list(modules)}


QV = on("q_proj", "v_proj")
PATTERNS = {"rank_pattern": {"k_proj": 2, r"layers\.1\.mlp\.up_proj": 20}}
PATTERNS |= {"alpha_pattern": {r"^model\.layers\.0\..*v_proj": 3, "v_proj": 40, "gate_proj": 5}}
NORMS = ["input_layernorm", "post_attention_layernorm", "model.norm"]
VOCAB_LAYERS = ["embed_tokens", "lm_head"]
TRAINED_ROWS = {"trainable_token_indices": list(range(VOCAB - 1, 259, -2))}
ADDED = ("<tool>", "</tool>", "<note>")
DORA = {"use_dora": True}
FOUR, SIX, EIGHT = Layouts(4), Layouts(6), Layouts(8)
GROUPED = edit_tensors(EIGHT.grouped), set_config(**EIGHT.unsloth_marker("grouped_by_expert"))
PEFT_018 = set_config(peft_version="0.18.1")
EXPERT_PATTERNS = {"rank_pattern": {"experts.gate_up_proj": 6, r"1\.mlp\.experts\.down_proj": 2}}
EXPERT_PATTERNS |= {"alpha_pattern": {"experts.down_proj": 5}}
# fmt: off
CASES = [
    *(Case(f"{b}-base", "core" if b == "llama" else "families", b, None) for b in CLASSIC_BASES),
    *(Case(f"{b}-all-linear", "core" if b == "llama" else "families", b) for b in CLASSIC_BASES),
    *(Case(f"{b}-long", "families", b, prompt_words=70) for b in ("mistral", "gemma2", "gemma3")),
    *(Case(f"rank-{r}", "core", lora={"r": r}) for r in (1, 3, 16, 24, 64, 256)),
    Case("rank-8-qv", "core", lora=QV | {"lora_dropout": 0.1}, prompt_words=70),
    Case("regex-targets", "core", lora={"target_modules": r".*\.[02]\..*\.(k|o|up)_proj"}),
    Case("rslora", "core", lora={"r": 32, "use_rslora": True}),
    Case("rank-alpha-patterns", "core", lora=PATTERNS),
    Case("some-layers", "core", lora=on("v_proj", "down_proj", layers_to_transform=[0, 2])),
    Case("excluded-modules", "core", lora={"exclude_modules": ["k_proj", "1.mlp.gate_proj"]}),
    Case("saved-fp16", "core", dtype=torch.float16),
    Case("saved-bf16", "core", dtype=torch.bfloat16),
    Case("saved-bin", "core", edits=(to_bin,)),
    Case("keys-with-default", "core", edits=(rename(".weight", ".default.weight"),)),
    Case("keys-without-prefix", "core", edits=(rename("base_model.model.", ""),)),
    Case("newer-config", "core", edits=(set_config(use_later=False, later_config=None, run="7"),)),
    Case("pissa-converted", "core", lora={"init_lora_weights": "pissa"} | QV, convert=True),
    *(extended(f"{b}-dora", DORA, b) for b in QUANTISED),
    extended("dora", DORA),
    extended("lora-on-vocab", on("q_proj", *VOCAB_LAYERS)),
    extended("saved-vocab", saved(*VOCAB_LAYERS)),
    extended("saved-norms", saved(*NORMS)),
    extended("added-tokens", saved(*VOCAB_LAYERS), added_tokens=ADDED),
    extended("trainable-tokens", QV | TRAINED_ROWS),
    extended("trainable-tokens-tied", QV | TRAINED_ROWS, "llama3"),
    extended("lora-bias", QV | {"lora_bias": True}, "qwen2"),
    extended("bias-all", QV | {"bias": "all"}, "qwen2"),
    extended("fused-qkv", on("qkv_proj"), "phi3"),
    extended("fan-in-fan-out", on("c_attn", "attn.c_proj", fan_in_fan_out=True), "gpt2"),
    extended("dora-on-vocab", on("v_proj", *VOCAB_LAYERS, **DORA)),
    extended("only-vocab", on(*VOCAB_LAYERS, r=130)),
    extended("bias-on-head", on("up_proj", "lm_head", lora_bias=True)),
    extended("saved-linears", saved("0.self_attn.k_proj", "1.mlp")),
    extended("added-tokens-lora", on("q_proj", *VOCAB_LAYERS), added_tokens=ADDED),
    extended("fewer-tokens", QV, kept_tokens=360),
    extended("trainable-both", QV | {"trainable_token_indices": {"embed_tokens": [290, 261], "lm_head": [5, 300, 41]}}),
    extended("trainable-added-tied", QV | {"trainable_token_indices": [386, 384, 385]}, "llama3", added_tokens=ADDED),
    extended("tied-lora-on-embedding", on("v_proj", "embed_tokens"), "llama3"),
    extended("tied-saved-head", saved("lm_head"), "llama3"),
    extended("tied-together", QV | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, "llama3"),
    extended("dora-biases", DORA | {"bias": "lora_only"}, "qwen2"),
    extended("saved-head-norms", saved("q_norm", "k_norm"), "qwen3"),
    extended("scaled-embedding", on("v_proj", *VOCAB_LAYERS), "gemma2"),
    extended("offset-norms", QV | TRAINED_ROWS | {"modules_to_save": ["q_norm", "post_feedforward_layernorm"]},
             "gemma3"),
    extended("dora-fused", DORA, "phi3"),
    extended("dora-transposed", DORA | {"bias": "all"}, "gpt2"),
    extended("saved-transposed", on("c_attn", modules_to_save=["c_fc", "ln_f"]), "gpt2"),
    refusal("wrong-hidden-size", "shape", edit_tensors(halve_inputs)),
    refusal("truncated", "safetensors", truncate),
    refusal("no-weights", "safetensors", edit_tensors(lambda _: {})),
    refusal("bad-number", "NaN", edit_tensors(one_nan)),
    refusal("not-lora", "PREFIX_TUNING", to_prefix_tuning),
    refusal("missing-config", CONFIG, lambda folder: (folder / CONFIG).unlink()),
    refusal("unknown-module", "query_key_value", rename("q_proj", "query_key_value"),
            set_config(target_modules=["query_key_value", "v_proj"]), **QV),
    # PEFT loads these two by redoing the decomposition and rewriting the shared base weights.
    refusal("unconverted-svd", "pissa", init_lora_weights="pissa", **QV),
    refusal("unconverted-qr", "olora", init_lora_weights="olora", **QV),
    refusal("activated", "alora", set_config(alora_invocation_tokens=[3, 270])),

    *(hybrid("base", b, None) for b in HYBRID_BASES),
    *(hybrid("all-linear", b, {}) for b in HYBRID_BASES),
    *(hybrid("long", b, {}, prompt_words=130) for b in ("qwen3_5", "gemma4-small")),
    *(hybrid("dora", b, DORA) for b in ("qwen3_5", "qwen3_5-awq", "gemma4-small", "gemma4-large", "granitemoehybrid",
                                        "olmo3", "muse_glimmer")),
    *(hybrid("lora-on-vocab", b, on("q_proj", *VOCAB_LAYERS))
      for b in ("qwen3_5-wrapped", "gemma4-small", "ministral3", "granite", "muse_glimmer")),
    hybrid("saved-vocab", "muse_glimmer", saved(*VOCAB_LAYERS)),
    hybrid("saved-norms", "qwen3_5", saved("linear_attn.norm", "q_norm", "input_layernorm", "model.norm")),
    hybrid("saved-norms", "gemma4-small", saved("per_layer_projection_norm", "post_per_layer_input_norm", "k_norm")),
    hybrid("saved-norms", "olmo3", saved("q_norm", "k_norm", "post_feedforward_layernorm")),
    hybrid("saved-norms", "muse_glimmer", saved("post_attention_layernorm", "language_model.norm")),
    hybrid("bias-all", "qwen3_5", {"bias": "all"}, training=(edit_tensors(train_dt_bias),)),
    *(hybrid("bias-all", b, on("k_proj", bias="all")) for b in ("gemma4_unified", "granitemoehybrid-nope")),
    hybrid("wrapper-keys", "qwen3_5", {}, edits=(rename("model.layers.", "model.language_model.layers."),)),
    hybrid("text-keys", "qwen3_5-wrapped", {}, edits=(rename("model.language_model.layers.", "model.layers."),)),
    # transformers 4 nested a wrapper's modules the other way round.
    hybrid("old-keys", "mistral3", {}, edits=(rename("model.language_model.layers.", "language_model.model.layers."),)),
    hybrid("vision-too", "qwen3_5-wrapped", {"exclude_modules": None}),
    separate_qkv("separate-qkv", "qwen3_5", "all-linear"),
    separate_qkv("separate-qkv", "qwen3_5-wrapped",
                 ["in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z", "out_proj", "q_proj", "down_proj"]),
    hybrid("tinker-converted", "qwen3_5-wrapped", on("q_proj", "lm_head"),
           edits=(edit_tensors(head_as_embedding), plain_config(target_modules=["embed_tokens", "q_proj"]))),

    *(routed("base", b, None) for b in EXPERT_BASES),
    *(routed("all-linear", b, {}) for b in EXPERT_BASES),
    *(routed("both-parameters", b, fused("q_proj")) for b in EXPERT_BASES),
    *(routed("gate-up-only", b, fused(only="gate_up_proj", r=RANK)) for b in ("qwen3_moe", "gpt_oss")),
    routed("down-only", "qwen3_moe", fused(only="down_proj", r=3)),
    routed("rank-40", "qwen3_moe", fused(r=40)),
    routed("long", "gpt_oss", fused("v_proj", r=16), prompt_words=70),
    *(routed("rank-pattern", b, fused(**EXPERT_PATTERNS)) for b in ("qwen3_moe", "qwen3_5_moe")),
    routed("router", "qwen3_moe", on(target_parameters=["mlp.gate.weight"])),
    routed("router", "gpt_oss", on(target_parameters=["mlp.router.weight"])),
    routed("router", "gemma4-experts", on("router.proj")),
    per_expert("per-expert", "mixtral", FOUR),
    *(per_expert("per-expert", b, EIGHT) for b in ("qwen3_moe", "qwen3_moe-fused")),
    per_expert("equal-copies", "qwen3_moe-fused", EIGHT, EIGHT.share_outer),
    per_expert("some-experts", "qwen3_moe-odd", SIX, SIX.thin_out, rank_pattern={r"experts\.1\..*": 2},
               alpha_pattern={r"experts\.1\..*": ALPHA // 2}),
    routed("peft-0.18", "qwen3_moe", fused(), edits=(edit_tensors(EIGHT.swapped), PEFT_018)),
    routed("peft-0.18", "qwen3_moe-odd", fused(), edits=(edit_tensors(SIX.swapped), PEFT_018)),
    routed("peft-0.18", "gpt_oss", fused(), edits=(PEFT_018,)),  # its weights do have their inputs first
    *(routed("unsloth-grouped", b, fused("q_proj"), edits=GROUPED) for b in ("qwen3_moe", "qwen3_5_moe-fused")),
    routed("unsloth-rank-major", "gemma4-experts", fused(), edits=(set_config(**EIGHT.unsloth_marker("rank_major")),)),
    routed("unsloth-listed", "gpt_oss",
           on("q_proj", target_parameters=["experts.gate_up_proj", "experts.down_proj", "mlp.router.weight"]),
           edits=(edit_tensors(EIGHT.listed), plain_config(auto_mapping={"unsloth_fixed": True}))),
    megatron("qwen3_5_moe-fused"),
    megatron("gemma4-experts", EIGHT.share_outer),
    tinker("qwen3_moe", EIGHT),
    tinker("gpt_oss-mxfp4", Layouts(8, interleaved=True), rename(".self_attn.", ".attn.")),
]
# fmt: on


def pretend_to_train(model: Any, dtype: torch.dtype) -> None:
    """Move every trainable tensor by a similar amount, whatever the rank and scale."""
    for name, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        if ".lora_B." in name or ".lora_embedding_A." in name:
            layer = model.get_submodule(name.split(".lora_")[0])
            size = 0.6 if ".lora_B." in name else 0.2
            std = size / layer.scaling["default"] / layer.r["default"] ** 0.5
        else:
            std = 0.3 * float(weight.square().mean().sqrt())
        weight.copy_((weight + std * torch.randn_like(weight)).to(dtype))


def build_adapter(case: Case, base: Any, folder: Path) -> Any:
    """Save the adapter and return what PEFT loads back from the folder."""
    defaults = {"r": RANK, "lora_alpha": ALPHA, "target_modules": "all-linear"}
    defaults |= {"exclude_modules": NOT_TEXT} if hasattr(base.config, "text_config") else {}
    config = peft.LoraConfig(task_type="CAUSAL_LM", **copy.deepcopy(defaults | (case.lora or {})))
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    initial = folder.with_name(f"{folder.name}-initial") if case.convert else None
    if initial:
        model.save_pretrained(initial)
        set_config(init_lora_weights=True)(initial)
    pretend_to_train(model, case.dtype)
    probe = torch.arange(1, case.kept_tokens, 9)[None]
    trained = model(probe).logits
    resized = base.config.get_text_config().vocab_size != VOCAB
    conversion = {"path_initial_model_for_weight_conversion": initial and str(initial)}
    model.save_pretrained(folder, save_embedding_layers=resized or "auto", **conversion)
    if initial:
        shutil.rmtree(initial)
    (folder / "README.md").unlink()
    edit_tensors(lambda tensors: {k: t.to(case.dtype) for k, t in tensors.items()})(folder)
    set_config(base_model_name_or_path=f"bases/{case.base}")(folder)
    for edit in case.training:
        edit(folder)
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), folder).eval()
    unchanged = torch.allclose(loaded(probe).logits, trained, atol=2e-3)
    assert unchanged != bool(case.training), f"{case.name}: lost in saving or in loading"
    return loaded


def greedy(model: Any, prompt: list[int]) -> tuple[list[int], list[float]]:
    """Decode without a cache, stopping short at the first close call."""
    tokens: list[int] = []
    logprobs: list[float] = []
    while len(tokens) < NEW_TOKENS:
        logits = model(torch.tensor([prompt + tokens]), use_cache=False).logits[0, -1]
        (best, second), (token, _) = logits.log_softmax(-1).topk(2)
        if best - second < MARGIN:
            break
        tokens.append(int(token))
        logprobs.append(round(float(best), 6))
    return tokens, logprobs


def routes_clearly(base: str, model: Any, ids: list[int]) -> bool:
    return base not in EXPERT_BASES or narrowest_lead(model, ids) >= ROUTER_MARGIN


def starting_clearly(base: str, build: Callable[[], Any]) -> Any:
    """Every prompt opens with the same token, so a close call there needs other weights."""
    while not routes_clearly(base, model := build(), [1]):
        pass
    return model


def find_answer(case: Case, model: Any, base: Any, tokenizer: Any) -> Options:
    """Try prompts until the output is clear-cut, varied and shows the adapter at work."""
    rng = random.Random(case.name)
    for _ in range(500):
        words = rng.choices(TEXT.split(), k=case.prompt_words + rng.randrange(10))
        prompt = " ".join(words) + "".join(case.added_tokens)
        ids = tokenizer(prompt).input_ids
        if case.kept_tokens <= max(ids) < VOCAB or not routes_clearly(case.base, model, ids):
            continue
        tokens, logprobs = greedy(model, ids)
        if len(tokens) < NEW_TOKENS or len(set(tokens)) < NEW_TOKENS * 2 // 3:
            continue
        if (case.added_tokens and max(tokens) < VOCAB) or not routes_clearly(case.base, model, ids + tokens):
            continue
        if case.lora is not None:
            plain = base(torch.tensor([ids + tokens])).logits[0, len(ids) - 1 : -1].log_softmax(-1)
            gap = (plain[range(NEW_TOKENS), tokens] - torch.tensor(logprobs)).abs().max()
            assert gap > 0.05, f"{case.name}: the adapter has no effect"
            if plain.argmax(-1).tolist() == tokens:
                continue
        return {"prompt": prompt, "prompt_ids": ids, "tokens": tokens, "logprobs": logprobs}
    raise AssertionError(f"{case.name}: no prompt gave a clear answer")


def build_case(case: Case, base: Any, out: Path) -> Options:
    adapter = None if case.lora is None else f"adapters/{case.name}"
    folder, tokenizer = out / f"adapters/{case.name}", build_tokenizer()
    shutil.rmtree(folder, ignore_errors=True)
    if case.added_tokens:
        tokenizer.add_tokens(list(case.added_tokens))
        tokenizer.save_pretrained(folder)
        base = copy.deepcopy(base)
        base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        for layer in (base.get_input_embeddings(), base.get_output_embeddings()):
            layer.weight[VOCAB:].normal_(0, 1.5 * float(layer.weight.std()))
    if case.kept_tokens < VOCAB:
        base = copy.deepcopy(base)
        base.resize_token_embeddings(case.kept_tokens)
    model = starting_clearly(case.base, partial(build_adapter, case, base, folder)) if adapter else base
    answer = {"prompt": TEXT, "prompt_ids": tokenizer(TEXT).input_ids, "tokens": [], "logprobs": []}
    if case.refuse_word is None:
        answer = find_answer(case, model, base, tokenizer)
    if case.edits and case.base in EXPERT_BASES:
        shutil.copytree(folder, out / "originals" / case.name, dirs_exist_ok=True)
    for edit in case.edits:
        edit(folder)
    head = {"name": case.name, "tier": case.tier, "base": f"bases/{case.base}", "adapter": adapter}
    return head | answer | {"refuse_word": case.refuse_word}


@torch.no_grad()
def build_base_and_cases(out: Path, name: str) -> list[Options]:
    torch.manual_seed(zlib.crc32(name.encode()))
    base, records = starting_clearly(name, partial(build_base, BASES[name], out / "bases" / name)), []
    if name in EXPERT_BASES and BASES[name].quantised:
        base.save_pretrained(out / "originals" / name, save_original_format=False)
    for case in (case for case in CASES if case.base == name):
        torch.manual_seed(zlib.crc32(case.name.encode()))
        records.append(build_case(case, base, out))
    return records


def main(out: Path, bases: list[str]) -> None:
    warnings.filterwarnings("ignore", module="peft")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    # Forked workers inherit the imports, which take longer than most bases do.
    with ProcessPoolExecutor(min(len(os.sched_getaffinity(0)), 16), multiprocessing.get_context("fork")) as pool:
        records = [record for built in pool.map(partial(build_base_and_cases, out), bases) for record in built]
    (out / "cases.json").write_text(json.dumps(records, indent=1) + "\n")
    print(f"{len(records)} cases in {out / 'cases.json'}")


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or PEFT would read adapters onto a GPU
    parser = argparse.ArgumentParser(description="Build adapter test cases and their answers.")
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    parser.add_argument("bases", nargs="*", default=list(BASES), metavar="BASE", help="default: all")
    main(**vars(parser.parse_args()))
