"""A tiny random checkpoint of each family, saved as its kind is published.

No learned scalar or vector keeps its initial value, so leaving one out changes the logprobs. The one exception is
Gemma 4's last `layer_scalar`, which the final norm cancels.
"""

import copy
import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from .quantising import FORMATS, save_mxfp4, save_quantised

VOCAB = 384
TEXT = (
    "the small boat left harbour before dawn and its crew counted nets while gulls circled over "
    "cold water near a quiet island where nobody had lit any lamp since winter came early "
    "to these northern fishing villages"
)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
NOT_TEXT = r".*(visual|vision|projector).*"
ROUTER = r".*\.(mlp\.gate|mlp\.router|router\.proj)"
NEVER_QUANTISED = rf"lm_head|.*in_proj_[ab]|.*shared_expert_gate|{ROUTER}|{NOT_TEXT}"
SLIDING, FULL, DELTA = "sliding_attention", "full_attention", "linear_attention"
EXACT = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
Options = dict[str, Any]
Tensors = dict[str, torch.Tensor]
Edit = Callable[[Path], object]


@dataclass(frozen=True)
class Base:
    text: Options  # the decoder's config
    wrapper: Options | None = None  # a multimodal config to put it in
    edits: tuple[Edit, ...] = ()  # applied to the folder before anything is loaded from it
    quantised: str | None = None  # one of FORMATS, or "mxfp4"
    shard_size: str = "1GB"
    fused: bool = False  # experts are saved as transformers holds them, even if the family is published otherwise
    dtype: torch.dtype = torch.float32  # of the checkpoint
    quantised_edits: tuple[Edit, ...] = ()


def edit_tensors(change: Callable[[Tensors], Tensors], file: str = "adapter_model.safetensors") -> Edit:
    def edit(folder: Path) -> None:
        tensors = change(load_file(folder / file))
        save_file({k: t.contiguous().clone() for k, t in tensors.items()}, folder / file)

    return edit


def set_text_config(*dropped: str, **fields: object) -> Edit:
    def edit(folder: Path) -> None:
        config = json.loads((folder / "config.json").read_text())
        text = config.get("text_config", config)
        text.update(fields)
        for name in dropped:
            text.pop(name, None)
        (folder / "config.json").write_text(json.dumps(config, indent=2))

    return edit


def add_draft_layer(folder: Path) -> None:
    """Qwen3.5's checkpoints hold a layer for multi-token prediction, which the decoder does not use."""

    def change(tensors: Tensors) -> Tensors:
        query = min(k for k in tensors if k.endswith(".self_attn.q_proj.weight"))
        layer, hidden = query.removesuffix("self_attn.q_proj.weight"), tensors[query].shape[1]
        shapes = {k.replace(layer, "layers.0."): t.shape for k, t in tensors.items() if layer in k}
        norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        shapes |= {"fc.weight": (hidden, 2 * hidden)} | {f"{n}.weight": (hidden,) for n in norms}
        return tensors | {f"mtp.{k}": 0.1 * torch.randn(shape) for k, shape in shapes.items()}

    edit_tensors(change, "model.safetensors")(folder)
    set_text_config(mtp_num_hidden_layers=1)(folder)


def add_unused_kv(sources: dict[int, int]) -> Edit:
    """Gemma 4's sharing layers hold K and V tensors too, shaped like those of the layer that they read."""

    def change(tensors: Tensors) -> Tensors:
        return tensors | {
            k.replace(f".layers.{source}.", f".layers.{layer}."): torch.randn_like(t)
            for layer, source in sources.items()
            for k, t in tensors.items()
            if re.search(rf"\.layers\.{source}\.self_attn\.[kv]_", k)
        }

    return edit_tensors(change, "model.safetensors")


def to_mixtrals_names(tensors: Tensors) -> Tensors:
    def renamed(name: str) -> str:
        for new, old in {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}.items():
            name = name.replace(f".{new}.", f".{old}.")
        return name

    return {renamed(name): tensor for name, tensor in tensors.items()}


def decoder(model_type: str, **overrides: object) -> Options:
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    return {"model_type": model_type, "tie_word_embeddings": False, **shape, **heads, **overrides}


def layers(*kinds: str) -> Options:
    return {"layer_types": list(kinds), "num_hidden_layers": len(kinds)}


def delta_heads(keys: int, key_size: int, values: int, value_size: int) -> Options:
    counts = {"linear_num_key_heads": keys, "linear_num_value_heads": values}
    return counts | {"linear_key_head_dim": key_size, "linear_value_head_dim": value_size}


def yarn(theta: float, factor: float, original: int, **more: object) -> Options:
    rope = {"rope_type": "yarn", "rope_theta": theta, "factor": factor, "beta_fast": 32.0, "beta_slow": 1.0}
    return rope | {"original_max_position_embeddings": original, **more}


def wrapper(model_type: str, vision: Options, **more: object) -> Options:
    return {"model_type": model_type, "vision_config": vision, **more}


# fmt: off
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "low_freq_factor": 1.0,
               "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 32, "sliding_window": 8, "tie_word_embeddings": True}
QUANTISED = ("awq", "gptq-act-order", "w4a16", "fp8-blocks", "nf4-nested")
CLASSIC_BASES = {
    "llama": Base(decoder("llama", num_hidden_layers=3)),
    "llama3": Base(decoder("llama", rope_parameters=LLAMA3_ROPE, tie_word_embeddings=True), shard_size="300KB"),
    "mistral": Base(decoder("mistral", sliding_window=8)),
    "qwen2": Base(decoder("qwen2")),
    "qwen3": Base(decoder("qwen3", head_dim=64)),
    "gemma2": Base(decoder("gemma2", attn_logit_softcapping=3.0, final_logit_softcapping=20.0, **GEMMA)),
    "gemma3": Base(decoder("gemma3_text", layer_types=[SLIDING, FULL], **GEMMA)),
    "phi3": Base(decoder("phi3")),
    "gpt2": Base({"model_type": "gpt2", "n_embd": 128, "n_head": 4, "n_layer": 2, "n_positions": 512}),
    **{name: Base(decoder("qwen2" if name == "awq" else "llama"), quantised=name) for name in QUANTISED},
}

VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
QWEN3_5_WRAPPER = wrapper("qwen3_5", {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2,
                                      "patch_size": 2, "num_position_embeddings": 4, "out_hidden_size": 128})
GEMMA4_WRAPPER = wrapper("gemma4", VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 4})
UNIFIED_WRAPPER = wrapper("gemma4_unified", {"patch_size": 2, "mm_embed_dim": 32, "mm_posemb_size": 4,
                                             "output_proj_dims": 32})
MISTRAL3_WRAPPER = wrapper("mistral3", VISION | {"model_type": "pixtral", "head_dim": 16, "image_size": 8},
                           image_token_index=VOCAB + 9)
GLIMMER_WRAPPER = wrapper("muse_glimmer", VISION | {"pos_emb_height": 2, "pos_emb_width": 2}, out_hidden_size=128,
                          projector_hidden_size=32)
QWEN3_5 = {"head_dim": 64, **delta_heads(2, 32, 4, 32), **layers(DELTA, DELTA, DELTA, FULL),
           "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
                               "mrope_interleaved": True, "mrope_section": [3, 3, 2]}}
GEMMA4 = {"head_dim": 32, "global_head_dim": 64, "sliding_window": 8, "tie_word_embeddings": True,
          "final_logit_softcapping": 30.0}
K_IS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_LARGE = decoder("gemma4_text", hidden_size_per_layer_input=0, vocab_size_per_layer_input=VOCAB,
                       **GEMMA4 | K_IS_V | layers(SLIDING, SLIDING, FULL))
GRANITE = {"embedding_multiplier": 12.0, "attention_multiplier": 0.25, "residual_multiplier": 0.6,
           "logits_scaling": 4.0, "tie_word_embeddings": True}
GRANITE4 = decoder("granitemoehybrid", num_local_experts=0, num_experts_per_tok=0, shared_intermediate_size=192,
                   **GRANITE | layers(FULL, FULL))
GRANITE4_LAYER_NAMES = set_text_config(layer_types=["attention", "attention"])
# The families with unequal layers, and their contemporaries.
HYBRID_BASES = {
    "qwen3_5": Base(decoder("qwen3_5_text", **QWEN3_5)),
    "qwen3_5-wrapped": Base(decoder("qwen3_5_text", tie_word_embeddings=True, **QWEN3_5 | delta_heads(2, 32, 6, 16)),
                            QWEN3_5_WRAPPER, (add_draft_layer,)),
    "qwen3_5-awq": Base(decoder("qwen3_5_text", **QWEN3_5 | layers(DELTA, FULL)), quantised="awq"),
    "gemma4-small": Base(
        decoder("gemma4_text", num_key_value_heads=1, hidden_size_per_layer_input=32, vocab_size_per_layer_input=VOCAB,
                num_kv_shared_layers=2, use_double_wide_mlp=True,
                **GEMMA4 | layers(SLIDING, FULL, SLIDING, SLIDING, FULL)),
        edits=(add_unused_kv({3: 2, 4: 1}),)),
    # This config names the global heads outright. The others have `per_layer_config`.
    "gemma4-large": Base(GEMMA4_LARGE, GEMMA4_WRAPPER,
                         (set_text_config("per_layer_config", global_head_dim=64, num_global_key_value_heads=1),)),
    "gemma4-awq": Base(GEMMA4_LARGE, quantised="awq"),
    "gemma4_unified": Base(
        decoder("gemma4_unified_text", attention_bias=True, num_kv_shared_layers=1,
                **GEMMA4 | K_IS_V | layers(SLIDING, FULL, FULL)),
        UNIFIED_WRAPPER),
    "ministral": Base(decoder("ministral", head_dim=32, sliding_window=8, **layers(FULL, SLIDING, SLIDING))),
    # Every prompt is longer than the original context of 8, so the query scale acts.
    "ministral3": Base(
        decoder("ministral3", head_dim=64,
                rope_parameters=yarn(1e6, 64.0, 8, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)),
        MISTRAL3_WRAPPER),
    "mistral3": Base(decoder("mistral", head_dim=64, sliding_window=None), MISTRAL3_WRAPPER),
    "granite": Base(decoder("granite", **GRANITE)),
    "granitemoehybrid": Base(GRANITE4 | {"position_embedding_type": "rope"}, edits=(GRANITE4_LAYER_NAMES,)),
    "granitemoehybrid-nope": Base(GRANITE4 | {"position_embedding_type": "nope", "attention_bias": True},
                                  edits=(GRANITE4_LAYER_NAMES,)),
    "smollm3": Base(decoder("smollm3", num_hidden_layers=4, tie_word_embeddings=True)),
    "olmo3": Base(
        decoder("olmo3", sliding_window=8, **layers(SLIDING, SLIDING, FULL),
                rope_parameters={SLIDING: {"rope_type": "default", "rope_theta": 5e5}, FULL: yarn(5e5, 8.0, 64)})),
    "muse_glimmer": Base(decoder("muse_glimmer_text", head_dim=32, sliding_window=8, num_hidden_layers=4),
                         GLIMMER_WRAPPER),
}

ROUTED = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MIXTRAL = decoder("mixtral", num_local_experts=4, intermediate_size=96)
QWEN3_MOE = decoder("qwen3_moe", head_dim=64, norm_topk_prob=True, **ROUTED)
QWEN3_5_MOE = decoder("qwen3_5_moe_text", shared_expert_intermediate_size=64, **QWEN3_5 | ROUTED | layers(DELTA, FULL))
GPT_OSS = decoder("gpt_oss", head_dim=64, intermediate_size=128, num_local_experts=8, num_experts_per_tok=4,
                  sliding_window=8, rope_parameters=yarn(1.5e5, 8.0, 64, truncate=False), **layers(SLIDING, FULL))
GEMMA4_EXPERTS = GEMMA4_LARGE | layers(SLIDING, FULL) | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2,
                                                         "moe_intermediate_size": 32}
EXPERT_BASES = {
    "mixtral": Base(MIXTRAL),
    "mixtral-fused": Base(MIXTRAL, fused=True),
    "qwen3_moe": Base(QWEN3_MOE),
    "qwen3_moe-fused": Base(QWEN3_MOE, fused=True),
    # One layer is dense, the weights are not rescaled, `gate_up_proj` is square, and no count is a power of two.
    "qwen3_moe-odd": Base(QWEN3_MOE | {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": False,
                                       "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 64}),
    "qwen3_5_moe": Base(QWEN3_5_MOE),
    "qwen3_5_moe-fused": Base(QWEN3_5_MOE, QWEN3_5_WRAPPER | {"model_type": "qwen3_5_moe"}, (add_draft_layer,),
                              fused=True),
    "gpt_oss": Base(GPT_OSS, dtype=torch.bfloat16),
    "gpt_oss-mxfp4": Base(GPT_OSS, quantised="mxfp4", dtype=torch.bfloat16),
    "gemma4-experts": Base(GEMMA4_EXPERTS),
    "qwen3_moe-fp8": Base(QWEN3_MOE | {"moe_intermediate_size": 128}, quantised="fp8-blocks"),
    "qwen3_moe-gptq": Base(QWEN3_MOE | {"moe_intermediate_size": 64}, quantised="gptq"),
    "mixtral-awq": Base(MIXTRAL, quantised="awq",
                        quantised_edits=(edit_tensors(to_mixtrals_names, "model.safetensors"),)),
    "gemma4-experts-w4a16": Base(GEMMA4_EXPERTS | {"moe_intermediate_size": 256}, quantised="w4a16"),
}
# fmt: on
BASES = CLASSIC_BASES | HYBRID_BASES | EXPERT_BASES


def build_tokenizer() -> Any:
    """Byte-level BPE whose merges spell the words of TEXT from left to right."""
    special = ["<pad>", "<s>", "</s>", "<|turn|>"]
    pieces = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    steps = [("Ġ" + word[:i], word[i]) for word in TEXT.split() for i in range(len(word))]
    merges = list(dict.fromkeys(steps))[: VOCAB - len(pieces)]
    pieces += [left + right for left, right in merges]
    assert len(pieces) == VOCAB
    bpe = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    bpe.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    bpe.add_special_tokens(special)
    roles = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.TokenizersBackend(tokenizer_object=bpe, chat_template=CHAT_TEMPLATE, **roles)


def randomise(model: Any) -> None:
    """Gives activations of unit size, and logits of spread 3."""
    config, decoder = model.config.get_text_config(), model.get_decoder()
    width, final_norm = config.hidden_size, getattr(decoder, "norm", None) or decoder.ln_f
    scaled_embedding = config.model_type.startswith("gemma")
    embedding_std = width**-0.5 if scaled_embedding else 0.5 / getattr(config, "embedding_multiplier", 1)
    logit_scale = getattr(config, "output_multiplier", 1) / getattr(config, "logits_scaling", 1)
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, weight in [*model.named_parameters(), *scalars]:
        if re.fullmatch(NOT_TEXT, name):
            continue
        if "embed_tokens_per_layer" in name:
            weight.normal_(0, config.hidden_size_per_layer_input**-0.5)
        elif any(part in name for part in ("embed_tokens", "wte", "wpe", "lm_head")):
            weight.normal_(0, embedding_std)
        elif re.fullmatch(rf"{ROUTER}\.weight", name):  # logits of spread 2; Gemma's router scales its own input
            weight.normal_(0, 2 if scaled_embedding else 2 * width**-0.5)
        elif name.endswith("proj_bias"):
            weight.normal_(0, 0.3)
        elif name.endswith("sinks"):
            weight.normal_(2, 1)
        elif config.model_type == "gpt_oss" and weight.ndim == 3:  # inputs first, and large enough to meet the clamps
            weight.normal_(0, (3.5 if "gate_up" in name else 0.2) * weight.shape[1] ** -0.5)
        elif weight.ndim > 1:
            weight.normal_(0, weight.shape[0 if ".c_" in name else -1] ** -0.5)
        elif weight is final_norm.weight:
            # Gains of either sign stop a tied head from echoing its input token. The initial gain is 1.
            weight.normal_(float(weight[0]) - 1, 3 / embedding_std / width**0.5 / logit_scale)
        elif name.endswith("A_log"):  # some heads forget at once, others over hundreds of tokens
            weight.copy_(torch.linspace(-4, 1, len(weight))[torch.randperm(len(weight))])
        elif name.endswith("dt_bias"):
            weight.normal_(-2, 0.5)
        elif name.endswith("layer_scalar"):
            weight.uniform_(0.5, 0.9)
        else:
            weight += 0.2 * torch.randn_like(weight)
            if config.model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
                weight *= 1.5 * len(weight) ** -0.5  # its attention has no scale of its own


def auto_class(base: Base) -> Any:
    return transformers.AutoModelForImageTextToText if base.wrapper else transformers.AutoModelForCausalLM


def build_base(base: Base, folder: Path) -> Any:
    """Saves a random model, and returns what transformers loads from the folder, with quantised weights rounded."""
    options = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | base.text
    if base.wrapper:
        options = base.wrapper | {"tie_word_embeddings": options["tie_word_embeddings"], "text_config": options}
    auto = auto_class(base)
    model = auto.from_config(transformers.AutoConfig.for_model(**copy.deepcopy(options)), dtype=torch.float32)
    randomise(model)
    shutil.rmtree(folder, ignore_errors=True)
    as_published = not (base.quantised or base.fused)
    model.to(base.dtype).save_pretrained(folder, max_shard_size=base.shard_size, save_original_format=as_published)
    build_tokenizer().save_pretrained(folder)
    for edit in base.edits:
        edit(folder)
    model, report = auto.from_pretrained(folder, output_loading_info=True, **EXACT)
    assert not report["missing_keys"], f"{folder.name}: {report}"
    if base.quantised == "mxfp4":
        save_mxfp4(model, folder)
    elif base.quantised:
        save_quantised(model, folder, lambda path: not re.fullmatch(NEVER_QUANTISED, path) and FORMATS[base.quantised])
    for edit in base.quantised_edits:
        edit(folder)
    return model
