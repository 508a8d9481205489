"""The models that can be measured, as plain data. transformers turns a shape's config into its tensors."""

from dataclasses import dataclass, field, replace
from typing import Any

AWQ: dict[str, Any] = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}
FP8: dict[str, Any] = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": E4M3 | {"strategy": "channel", "dynamic": False},
            "input_activations": E4M3 | {"strategy": "token", "dynamic": True},
        }
    },
}
MXFP4: dict[str, Any] = {"quant_method": "mxfp4"}
FULL, SLIDING, DELTA = "full_attention", "sliding_attention", "linear_attention"


@dataclass(frozen=True)
class Shape:
    """A model of random weights, unless `hub_id` names a real one."""

    name: str
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    vocab: int
    family: dict[str, Any] = field(default_factory=dict)  # how its config differs from a Llama's
    pattern: tuple[str, ...] = (FULL,)  # of its layers, repeated
    positions: int = 32_768
    std: float = 0.02
    hub_id: str | None = None
    awq: bool = False  # 4 bits, in groups of 128
    mxfp4: bool = False  # its experts are
    fp8: bool = False  # scaled by channel, with activations scaled by token
    quantize: str | None = None  # the server's flag, which quantises the weights of `plain` at the start
    plain: str | None = None  # the same model in 16 bits, whose adapters this one uses
    # A small shape rehearses the same scenarios, with their sizes divided by these.
    token_divisor: int = 1
    count_divisor: int = 1
    memory_divisor: int = 1

    def tokens(self, full_size: int) -> int:
        return max(1, full_size // self.token_divisor)

    def count(self, full_size: int) -> int:
        return max(1, full_size // self.count_divisor)

    def memory(self, gibibytes: int) -> str:
        return f"{gibibytes * 1024 // self.memory_divisor}MiB"

    @property
    def quantised(self) -> bool:
        """Whether its linears are, outside any experts."""
        return self.awq or self.fp8 or self.quantize is not None

    @property
    def prompt_vocab(self) -> int:
        """Prompts are random token ids below this."""
        return min(self.vocab, 30_000)

    @property
    def experts(self) -> tuple[int, int]:
        """How many a layer has, and how many of them a token takes."""
        count = self.family.get("num_experts", self.family.get("num_local_experts", 0))
        return count, self.family.get("num_experts_per_tok", 0)

    @property
    def layer_types(self) -> list[str]:
        return [self.pattern[layer % len(self.pattern)] for layer in range(self.layers)]

    def kv_elements(self, tokens: int, chunk: int = 1) -> int:
        """The keys and values that a chunk of rows reads, if it ends a sequence of `tokens`."""
        family, total = self.family, 0
        head = family.get("head_dim", self.hidden // self.heads)
        for kind in self.layer_types[: self.layers - family.get("num_kv_shared_layers", 0)]:
            if kind == SLIDING:
                total += 2 * self.kv_heads * head * min(tokens, family["sliding_window"] + chunk - 1)
            elif kind == FULL:
                heads = family.get("num_global_key_value_heads", self.kv_heads)
                total += 2 * heads * family.get("global_head_dim", head) * tokens
        return total


def model_config(shape: Shape) -> dict[str, Any]:
    config: dict[str, Any] = {
        "model_type": "llama",
        "hidden_size": shape.hidden,
        "intermediate_size": shape.mlp,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocab,
        "max_position_embeddings": shape.positions,
        "torch_dtype": "bfloat16",
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config |= shape.family or LLAMA
    config |= {"layer_types": shape.layer_types} if len(shape.pattern) > 1 else {}
    quantisation = AWQ if shape.awq else MXFP4 if shape.mxfp4 else FP8 if shape.fp8 else None
    return config | ({"quantization_config": quantisation} if quantisation else {})


def tiny(name: str, shape: Shape, **family: object) -> Shape:
    """For rehearsal on a CPU. Its std gives activations the size that 0.02 gives them at the full width."""
    sizes: dict[str, Any] = {"hidden": 128, "mlp": 256, "heads": 4, "kv_heads": 2, "vocab": 512, "std": 0.11}
    sizes |= {"token_divisor": 16, "count_divisor": 4, "memory_divisor": 1024}
    pattern = shape.pattern[-2:]
    layers = 4 if "num_kv_shared_layers" in family else 2
    return replace(shape, name=name, layers=layers, pattern=pattern, family=shape.family | family, **sizes)


# fmt: off
LLAMA = {"architectures": ["LlamaForCausalLM"], "hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 5e5}
QWEN3_5 = {"model_type": "qwen3_5_text", "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
           "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
           "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
                               "mrope_section": [11, 11, 10], "mrope_interleaved": True}}
GEMMA = {"tie_word_embeddings": True, "head_dim": 256, "sliding_window": 512}
GEMMA2 = GEMMA | {"model_type": "gemma2", "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
GEMMA3 = GEMMA | {"model_type": "gemma3_text"}
GEMMA4 = GEMMA | {"model_type": "gemma4_text", "global_head_dim": 512, "final_logit_softcapping": 30.0}
GEMMA4_E4B = GEMMA4 | {"num_kv_shared_layers": 18, "hidden_size_per_layer_input": 256}
GEMMA4_31B = GEMMA4 | {"sliding_window": 1024, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True,
                       "num_global_key_value_heads": 4}
QWEN3 = {"model_type": "qwen3", "head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 5e5}
QWEN3_MOE = QWEN3 | {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8,
                     "moe_intermediate_size": 768, "norm_topk_prob": True}
QWEN3_5_MOE = QWEN3_5 | {"model_type": "qwen3_5_moe_text", "num_experts": 256, "num_experts_per_tok": 8,
                         "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
GPT_OSS = {"model_type": "gpt_oss", "head_dim": 64, "sliding_window": 128, "num_local_experts": 32,
           "num_experts_per_tok": 4}
FIVE_TO_ONE = (*[SLIDING] * 5, FULL)

SHAPES = {shape.name: shape for shape in (
    Shape("llama3-8b", 4096, 14336, 32, 32, 8, 128_256),
    Shape("llama3-8b-awq", 4096, 14336, 32, 32, 8, 128_256, awq=True, plain="llama3-8b"),
    Shape("llama3-8b-fp8", 4096, 14336, 32, 32, 8, 128_256, fp8=True, plain="llama3-8b"),
    Shape("llama3-8b-nf4", 4096, 14336, 32, 32, 8, 128_256, quantize="bitsandbytes-nf4", plain="llama3-8b"),
    # A quarter of the layers and of the head, so that every part of a step takes a quarter of the time.
    Shape("llama3-8b-quarter", 4096, 14336, 8, 32, 8, 32_064, memory_divisor=4),
    Shape("llama3-70b-awq", 8192, 28672, 80, 64, 8, 128_256, std=0.014, awq=True),
    Shape("qwen2-7b", 3584, 18944, 28, 28, 4, 152_064),
    Shape("qwen3-1.7b", 2048, 6144, 28, 16, 8, 151_936, QWEN3),
    Shape("smollm2", 576, 1536, 30, 9, 3, 49_152, hub_id="HuggingFaceTB/SmolLM2-135M-Instruct"),
    Shape("qwen3.5-9b", 4096, 12288, 32, 16, 4, 248_320, QWEN3_5, (DELTA, DELTA, DELTA, FULL)),
    Shape("gemma4-e4b", 2560, 10240, 42, 8, 2, 262_144, GEMMA4_E4B, FIVE_TO_ONE),
    Shape("gemma4-31b-awq", 5376, 21504, 60, 32, 16, 262_144, GEMMA4_31B, FIVE_TO_ONE, 65_536, std=0.014, awq=True),
    # Qwen3-30B-A3B with 24 of its 48 layers, and Qwen3.5-35B-A3B with 12 of its 40.
    Shape("qwen3-moe", 2048, 6144, 24, 32, 4, 151_936, QWEN3_MOE),
    Shape("qwen3.5-moe", 2048, 512, 12, 16, 2, 248_320, QWEN3_5_MOE, (DELTA, DELTA, DELTA, FULL)),
    Shape("gpt-oss-20b", 2880, 2880, 24, 64, 8, 201_088, GPT_OSS, (SLIDING, FULL), 131_072, mxfp4=True),
    # Gemma-3-27B's layers and window, with narrow widths.
    Shape("gemma3-27b-narrow", 256, 512, 62, 2, 1, 32_768, GEMMA3 | {"head_dim": 128, "sliding_window": 1024},
          FIVE_TO_ONE, std=0.08),
    # A few layers of the 7B, 9B and 12B models, for the soak. Its prompts are up to 40 times these windows.
    Shape("mistral-short", 4096, 14336, 8, 32, 8, 32_768, {"model_type": "mistral", "sliding_window": 512}, (SLIDING,)),
    Shape("gemma2-short", 3584, 14336, 6, 16, 8, 256_000, GEMMA2, (SLIDING, FULL)),
    Shape("gemma3-short", 3840, 15360, 6, 16, 8, 262_144, GEMMA3, FIVE_TO_ONE),
)}
TINY_GEMMA = {"head_dim": 32, "sliding_window": 32}
TINY_DELTA = {"head_dim": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32,
              "linear_value_head_dim": 32}
TINY_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHAPES |= {shape.name: shape for shape in (
    tiny("tiny", SHAPES["llama3-8b"]),
    replace(tiny("tiny-fp8", SHAPES["llama3-8b-fp8"]), plain="tiny"),
    replace(tiny("tiny-nf4", SHAPES["llama3-8b-nf4"]), plain="tiny"),
    tiny("tiny-qwen3", SHAPES["qwen3-1.7b"], head_dim=32),
    tiny("tiny-qwen3.5", SHAPES["qwen3.5-9b"], **TINY_DELTA),
    tiny("tiny-qwen3-moe", SHAPES["qwen3-moe"], **TINY_EXPERTS, head_dim=32),
    tiny("tiny-qwen3.5-moe", SHAPES["qwen3.5-moe"], **TINY_DELTA, **TINY_EXPERTS, shared_expert_intermediate_size=64),
    tiny("tiny-gpt-oss", SHAPES["gpt-oss-20b"], sliding_window=32, num_local_experts=8, num_experts_per_tok=2),
    tiny("tiny-gemma4", SHAPES["gemma4-e4b"], **TINY_GEMMA, global_head_dim=64, num_kv_shared_layers=2,
         hidden_size_per_layer_input=32, vocab_size_per_layer_input=512),
    tiny("tiny-gemma4-awq", SHAPES["gemma4-31b-awq"], **TINY_GEMMA, global_head_dim=64, num_global_key_value_heads=1),
    tiny("tiny-mistral", SHAPES["mistral-short"], sliding_window=32),
    tiny("tiny-gemma2", SHAPES["gemma2-short"], **TINY_GEMMA, query_pre_attn_scalar=32),
    tiny("tiny-gemma3", SHAPES["gemma3-short"], **TINY_GEMMA, query_pre_attn_scalar=32),
)}
# fmt: on
