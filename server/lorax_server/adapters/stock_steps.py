"""The steps that some releases of transformers put in place of a byte-level checkpoint's own.

A trainer saves the tokenizer that it ran, so an adapter may have any of these, and must be served with it.
"""

import json
from functools import cache
from typing import Any, Final

from transformers import GPT2Tokenizer, Qwen2Tokenizer

STEPS: Final = "normalizer", "pre_tokenizer"
# What `fix_mistral_regex=True` gives.
TEKKEN_PATTERN: Final = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@cache
def stock_steps() -> list[dict[str, Any]]:
    """Each has STEPS, as a `tokenizer.json` does. Granite's config names GPT-2's class, and Qwen3.5's names Qwen2's."""
    gpt2, qwen2 = (json.loads(kind().backend_tokenizer.to_str()) for kind in (GPT2Tokenizer, Qwen2Tokenizer))
    split, to_bytes = qwen2["pre_tokenizer"]["pretokenizers"]
    tekken = {"type": "Sequence", "pretokenizers": [split | {"pattern": {"Regex": TEKKEN_PATTERN}}, to_bytes]}
    return [{name: it.get(name) for name in STEPS} for it in (gpt2, qwen2, {"pre_tokenizer": tekken})]
