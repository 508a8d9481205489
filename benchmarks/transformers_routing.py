"""Decodes random prompts with transformers, and counts the experts that each step reads. `experts.py` runs this."""

import json
import sys
from typing import Any

import torch
import transformers


@torch.no_grad()
def distinct_experts(folder: str, device: str, prompts: list[list[int]], steps: int) -> list[int]:
    """For each layer of each greedy step after the prompts'."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map=device)
    output = model(input_ids=torch.tensor(prompts, device=device), logits_to_keep=1)
    counts: list[int] = []
    for path, module in model.named_modules():
        if path.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[1].unique())))
    for _ in range(steps):
        output = model(input_ids=output.logits.argmax(-1), past_key_values=output.past_key_values)
    return counts


if __name__ == "__main__":
    print(json.dumps(distinct_experts(**json.load(sys.stdin))))
