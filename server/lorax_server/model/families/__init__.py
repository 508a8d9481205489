"""Each family of models, as a function from its transformers config to a `ModelSpec`, named for its `model_type`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Final

from lorax_server.model.families import gemma, gpt2, llama, mixtures, qwen3_5
from lorax_server.model.families.blocks import Config, saved_dtype
from lorax_server.model.files import unsupported
from lorax_server.model.spec import ModelSpec

Family = Callable[[Config], ModelSpec]

TEXT_FAMILIES: Final[dict[str, Family]] = {
    family.__name__: family
    for family in (
        *(llama.llama, llama.mistral, llama.ministral, llama.ministral3, llama.qwen2, llama.qwen3, llama.phi3),
        *(llama.granite, llama.granitemoehybrid, llama.smollm3, llama.olmo3, qwen3_5.qwen3_5_text),
        *(gemma.gemma2, gemma.gemma3_text, gemma.gemma4_text, gemma.gemma4_unified_text, gemma.muse_glimmer_text),
        *(mixtures.mixtral, mixtures.qwen3_moe, mixtures.gpt_oss, qwen3_5.qwen3_5_moe_text, gpt2.gpt2),
    )
}
WRAPPERS: Final = ("gemma3", "gemma4", "gemma4_unified", "mistral3", "muse_glimmer", "qwen3_5", "qwen3_5_moe")


def wrapped(config: Config) -> ModelSpec:
    """The language model of a multimodal one."""
    text = config.text_config
    if text.model_type not in TEXT_FAMILIES:
        raise unsupported("text_config model_type", text.model_type, ", ".join(TEXT_FAMILIES))
    spec = TEXT_FAMILIES[text.model_type](text)
    return replace(
        spec,
        saved_dtype=saved_dtype(config) or spec.saved_dtype,
        tied_head=spec.tied_head or bool(getattr(config, "tie_word_embeddings", False)),
        logit_cap=None if config.model_type == "gemma3" else spec.logit_cap,  # its own head has no cap
    )


FAMILIES: Final[dict[str, Family]] = TEXT_FAMILIES | dict.fromkeys(WRAPPERS, wrapped)
