"""Bases that need more than a case can hold: a real checkpoint, RoPE that changes with the length, and a full pool."""

import peft
import pytest
import torch
import transformers

from .harness import OFFLINE, logprobs, serve, token_ids
from .quantising import to_nf4
from .tiny_models import FULL, SLIDING, TEXT, Base, build_base, decoder, layers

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


def test_a_base_that_is_quantised_at_the_start_is_also_the_one_that_dora_is_normed_by(cases, tmp_path):
    case, flags = cases["dora"], ["--quantize", "bitsandbytes-nf4", "--pool-memory", "32MiB", "--host-cache-size", "0"]
    with serve(case.base, tmp_path, *flags, cwd=cases.folder, env=OFFLINE) as server:
        answer = server.generate(case.prompt, adapter_id=case.adapter, max_new_tokens=4, ignore_eos_token=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(case.base, dtype=torch.float32)
    for module in model.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = to_nf4(module.weight.data).weight
    assert_matches(peft.PeftModel.from_pretrained(model, case.adapter).eval(), case.prompt_ids, answer)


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


def test_a_context_that_the_pool_shortens_can_be_filled_on_a_model_with_windows(tmp_path):
    """The shard works out the context, and the scheduler what a request reserves. They must count a window alike."""
    torch.manual_seed(0)
    with torch.no_grad():
        options = decoder("gemma3_text", head_dim=32, sliding_window=8, **layers(SLIDING, FULL))
        build_base(Base(options), tmp_path / "model")

    with serve(tmp_path / "model", tmp_path, "--pool-memory", "256KiB", "--host-cache-size", "0") as server:
        context = server.http.get("/info").json()["max_total_tokens"]
        assert 256 < context < options["max_position_embeddings"]
        body = {"model": "", "prompt": [10] * (context - 4), "max_tokens": 4, "ignore_eos": True}
        response = server.http.post("/v1/completions", json=body)
    assert response.status_code == 200, response.text
    assert response.json()["usage"]["total_tokens"] == context
