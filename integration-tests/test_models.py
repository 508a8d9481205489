"""Bases whose answers need more than a case can hold: a real checkpoint, and RoPE that changes with the length."""

import pytest
import torch
import transformers

from .harness import logprobs, serve, token_ids
from .tiny_models import TEXT, Base, build_base, decoder

SHORT_POSITIONS = 40


def assert_matches(model, prompt, answer):
    """Each token is checked on the whole text before it, with no cache, and must be the likeliest or all but."""
    text = prompt + token_ids(answer)
    for length, logprob in enumerate(logprobs(answer), len(prompt)):
        with torch.no_grad():
            theirs = model(torch.tensor([text[:length]])).logits[0, -1].log_softmax(0)
        assert [float(theirs[text[length]]), float(theirs.max())] == pytest.approx([logprob] * 2, abs=1e-3), length


def test_the_real_gpt2_matches_transformers(tmp_path):
    name, prompt = "openai-community/gpt2", "The lighthouse keeper wrote in his log that"
    with serve(name, tmp_path, "--pool-memory", "128MiB", "--host-cache-size", "0") as server:
        answer = server.generate(prompt, max_new_tokens=12)
    ids = transformers.AutoTokenizer.from_pretrained(name)(prompt).input_ids
    assert len(token_ids(answer)) == 12
    assert_matches(transformers.AutoModelForCausalLM.from_pretrained(name), ids, answer)


def test_longrope_follows_each_sequences_own_length(tmp_path):
    factors = {"short_factor": [1 + pair / 8 for pair in range(16)], "long_factor": [2.0 + pair for pair in range(16)]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    torch.manual_seed(0)
    with torch.no_grad():
        options = decoder("phi3", rope_parameters=rope, original_max_position_embeddings=SHORT_POSITIONS)
        model = build_base(Base(options), tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    whole = tokenizer(" ".join([TEXT] * 2)).input_ids

    with serve(tmp_path / "model", tmp_path, "--pool-memory", "16MiB", "--host-cache-size", "0") as server:
        # They begin alike: one stays short, two grow long as they answer, and two are long from the start.
        for length in (20, 36, SHORT_POSITIONS, SHORT_POSITIONS + 1, 60):
            prompt = tokenizer.decode(whole[1:length])
            answer = server.generate(prompt, max_new_tokens=10, ignore_eos_token=True)
            assert answer["details"]["prompt_tokens"] == length
            assert_matches(model, whole[:length], answer)
        assert server.metric("lorax_preemptions_total") == 2
        assert server.metric("lorax_prefix_hit_tokens_total") > 0
