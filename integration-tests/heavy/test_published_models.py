"""A published checkpoint that is too large for `make test` answers as it does in transformers."""

import torch
import transformers

from ..harness import serve, token_ids
from ..reference import assert_greedy_answer_of

GRANITE = "ibm-granite/granite-4.0-350m"


def test_the_real_granite_4_matches_transformers(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    question = [{"role": "user", "content": "Why does a lighthouse flash? Answer in two sentences."}]
    chat = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    prompts = ["The lighthouse keeper wrote in his log that", chat]
    with serve(GRANITE, tmp_path, "--pool-memory", "128MiB", "--host-cache-size", "0") as server:
        answers = [server.generate(prompt, max_new_tokens=16, ignore_eos_token=True) for prompt in prompts]
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(token_ids(answer)) == 16
        assert_greedy_answer_of(model, tokenizer(prompt).input_ids, answer, prompt)
