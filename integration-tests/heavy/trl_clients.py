"""TRL against the server at the first argument. test_trainers.py runs this where TRL is installed."""

import asyncio
import os
import sys
from unittest.mock import Mock

import aiohttp
import torch
from train_grpo import MODEL, capitals, train
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_trainer import AsyncGRPOConfig, AsyncRolloutLoop, select_adapter_sync

URL, TEMPERATURE, CLOSE = sys.argv[1], 0.7, 1e-3

trainer = train(URL, steps=3, tokens=8, folder="grpo")
model, tokenizer = trainer.model.eval(), trainer.processing_class
steps = [line for line in trainer.state.log_history if "reward" in line]
gaps = [line["sampling/sampling_logp_difference/max"] for line in steps]
print("TRL's largest gap to our logprobs at each step:", gaps)
assert len(gaps) == 3 and max(gaps) < CLOSE
assert steps[0]["grad_norm"] > 0, "the later steps must sample from an adapter that has moved"

# TRL itself would only warn that its ratios are biased.
try:
    trainer.vllm_generation.vllm_client.generate([[1, 2]], top_p=0.9, max_tokens=1, logprobs=0)
except Exception as error:
    assert "`top_p` would bias" in str(error), error
else:
    raise AssertionError("a filter was taken in silence")


@torch.no_grad()
def gap(turn, temperature=TEMPERATURE):
    logits = model(torch.tensor([turn.prompt_ids + turn.output_ids])).logits[0, len(turn.prompt_ids) - 1 : -1]
    expected = (logits / temperature).log_softmax(-1)[range(len(turn.output_ids)), turn.output_ids]
    return (expected - torch.tensor(turn.output_log_probs)).abs().max().item()


config = AsyncGRPOConfig(
    "async", vllm_server_base_url=URL, temperature=TEMPERATURE, max_completion_length=8, bf16=False, report_to="none"
)
client = AsyncVLLMClient(URL, timeout=120)
client.wait_for_server_ready()
assert (client.get_dtype(), client.get_max_model_len()) == ("torch.float32", 512)
assert select_adapter_sync(client.get_server_info(), model, config)
model.save_pretrained("async/v1")

# The queues and counters that it would share with its trainer's process.
shared = {name: Mock() for name in ("rollout_buffer", "token_allowance", "heartbeat_value", "failed_event")}
shared |= {"exception_info_queue": Mock(), "metrics_queue": Mock(), "model_version_value": Mock(value=1)}
loop = AsyncRolloutLoop(
    config, MODEL, trainer.train_dataset, [capitals], tokenizer, [tokenizer.eos_token_id], lora_name="async", **shared
)


async def roll_out():
    async with aiohttp.ClientSession() as loop.session:
        await loop._check_sampling_replay()
        client.pause()
        client.load_lora_adapter("async-v1", os.path.abspath("async/v1"))
        turn = asyncio.create_task(loop.generate_one_turn(tokenizer("Once upon a time").input_ids))
        await asyncio.wait([turn], timeout=1)
        assert not turn.done(), "the pause should hold it"
        client.resume()
        return await turn


turn = asyncio.run(roll_out())
print("The async client's gap:", gap(turn), "and to raw logprobs:", gap(turn, 1.0))
assert gap(turn) < CLOSE < gap(turn, 1.0)
with model.disable_adapter():
    assert gap(turn) > CLOSE
