"""Scores texts with transformers and PEFT, in float32 and in bfloat16. `accuracy.py` runs this, and sends the order."""

import json
import sys
from typing import Any

import peft
import torch
import transformers

BATCH = 4


def logprobs(model: Any, texts: list[list[int]], device: str) -> list[list[float]]:
    """Of each token but the first, from one forward pass."""
    found = []
    for tokens in torch.tensor(texts, device=device).split(BATCH):
        for logits, text in zip(model(input_ids=tokens[:, :-1], use_cache=False).logits, tokens, strict=True):
            found.append(logits.float().log_softmax(-1).gather(1, text[1:, None])[:, 0].tolist())
    return found


@torch.no_grad()
def score(order: dict[str, Any], dtype: str) -> dict[str, list[list[float]]]:
    """The model is loaded anew for each type, since some of its constants are rounded to that type."""
    device, found = order["device"], {}
    options = {"dtype": getattr(torch, dtype), "device_map": device}
    base = transformers.AutoModelForCausalLM.from_pretrained(order["model"], **options)
    for name, (adapter, texts) in order["batches"].items():
        model: Any = peft.PeftModel.from_pretrained(base, adapter, torch_device=device) if adapter else base
        found[name] = logprobs(model, texts, device)
        if adapter:
            model.unload()
    return found


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False  # a delta net has a convolution
    given = json.load(sys.stdin)
    print(json.dumps({dtype: score(given, dtype) for dtype in ("bfloat16", "float32")}))
