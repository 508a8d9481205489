"""GRPO with TRL, sampling from a running server. It rewards capital letters, so the model learns to shout.

Needs `pip install trl peft requests`, and `lorax-launcher --allow-adapter-updates` running in the same directory.
"""

import argparse
from typing import Any

import trl.generation.vllm_client
import trl.generation.vllm_generation
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of Japan?", "Why do birds sing?", "Name a fruit.", "How deep is the sea?"]
SAMPLES = 4  # of each question

# TRL insists that the vllm package is installed, though it uses none of it to sync an adapter to a server.
for module in (trl.generation.vllm_client, trl.generation.vllm_generation):
    module.is_vllm_available = lambda min_version=None: True


def capitals(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    texts = [message["content"] for [message] in completions]
    return [sum(map(str.isupper, text)) / max(len(text), 1) for text in texts]


def train(url: str, steps: int, tokens: int, folder: str) -> GRPOTrainer:
    config = GRPOConfig(
        output_dir=folder,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        temperature=0.7,
        max_completion_length=tokens,
        num_generations=SAMPLES,
        per_device_train_batch_size=SAMPLES,
        max_steps=steps,
        learning_rate=1e-3,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        MODEL,
        reward_funcs=capitals,
        args=config,
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": it}]} for it in QUESTIONS]),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules=["o_proj", "down_proj"], task_type="CAUSAL_LM"),
    )
    trainer.train()
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://localhost:3000")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--tokens", type=int, default=16, help="of each sample")
    parser.add_argument("--folder", default="grpo-output", help="which must be under an adapter root of the server")
    arguments = parser.parse_args()
    train(**vars(arguments)).save_model()
    print(f"The adapter is in {arguments.folder}")


if __name__ == "__main__":
    main()
