"""Trains an adapter that extracts JSON from short texts, with PEFT. It takes a few minutes on one CPU core."""

import argparse
import json
from pathlib import Path

import peft
import torch
import transformers
from extraction_texts import INSTRUCTION, examples

EXAMPLES, BATCH, LEARNING_RATE = 120, 2, 2e-3
NOT_TRAINED = -100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    base = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    targets = ["q_proj", "v_proj", "o_proj", "down_proj"]
    model = peft.get_peft_model(
        base, peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=targets)
    )
    optimiser = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], LEARNING_RATE)
    schedule = transformers.get_linear_schedule_with_warmup(optimiser, 4, EXAMPLES // BATCH)
    for index, (text, record) in enumerate(examples("train", EXAMPLES), 1):
        messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": text}]
        prompt = tokenizer(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        reply = tokenizer(json.dumps(record) + tokenizer.eos_token).input_ids
        labels = [NOT_TRAINED] * len(prompt.input_ids) + reply
        loss = model(torch.tensor([prompt.input_ids + reply]), labels=torch.tensor([labels])).loss
        loss.backward()
        if index % BATCH == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            schedule.step()
            optimiser.zero_grad()
        if index % 20 == 0:
            print(f"{index} of {EXAMPLES} examples, loss {loss.item():.2f}", flush=True)
    model.save_pretrained(str(options.folder), save_embedding_layers=False)


if __name__ == "__main__":
    main()
