"""Prompt logprobs, echo, alternatives, `best_of` and tokenising, against transformers and PEFT."""

import peft
import pytest
import torch
import transformers

from .harness import logprobs, token_ids

CLOSE = {"abs": 1e-3}


@pytest.fixture(scope="module")
def case(cases):
    return cases["rank-16"]


@pytest.fixture(scope="module")
def tokenizer(case):
    return transformers.AutoTokenizer.from_pretrained(case.base)


@pytest.fixture(scope="module")
def reference(case):
    """For each token but the first, the logprobs of the whole vocabulary in its place."""
    base = transformers.AutoModelForCausalLM.from_pretrained(case.base, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, case.adapter).eval()

    @torch.no_grad()
    def rows(ids, temperature=1.0):
        return (model(torch.tensor([ids])).logits[0, :-1] / temperature).log_softmax(-1)

    return rows


def chosen(rows, ids):
    return rows[range(-len(ids), 0), ids].tolist()


def complete(server, case, **body):
    response = server.http.post("/v1/completions", json={"model": case.adapter, "ignore_eos": True} | body)
    assert response.status_code == 200, response.text
    return response.json()["choices"]


def test_the_prefill_has_the_prompts_logprobs_even_when_its_prefix_is_cached(server, case, reference, tokenizer):
    prompt = " ".join([case.prompt] * 8) + " 日本🦜"
    ids = tokenizer(prompt).input_ids
    server.generate(prompt, adapter_id=case.adapter, max_new_tokens=1)
    answer = server.generate(prompt, adapter_id=case.adapter, max_new_tokens=1, decoder_input_details=True)
    first, *rest = prefill = answer["details"]["prefill"]
    assert [token["id"] for token in prefill] == ids
    assert "".join(token["text"] for token in prefill) == tokenizer.decode(ids)
    assert first["logprob"] is None
    assert [token["logprob"] for token in rest] == pytest.approx(chosen(reference(ids), ids[1:]), **CLOSE)


def test_alternatives_are_taken_after_the_temperature_and_leave_out_what_was_filtered(server, case, reference):
    options = {"adapter_id": case.adapter, "max_new_tokens": 8, "ignore_eos_token": True, "seed": 1}
    answer = server.generate(case.prompt, **options, temperature=2.0, top_k=3, return_k_alternatives=5)
    rows = reference(case.prompt_ids + token_ids(answer), temperature=2.0)[-8:]
    for token, row in zip(answer["details"]["tokens"], rows, strict=True):
        kept = row.topk(3)
        assert [other["id"] for other in token["alternative_tokens"]] == kept.indices.tolist()
        expected = kept.values.log_softmax(-1).tolist()
        assert [other["logprob"] for other in token["alternative_tokens"]] == pytest.approx(expected, **CLOSE)


def test_echo_gives_what_lm_eval_reads(server, case, reference, tokenizer):
    ids = case.prompt_ids + case.tokens[:-1]
    (choice,) = complete(server, case, prompt=[ids], echo=True, logprobs=1, max_tokens=1, temperature=0, seed=1234)
    rows, scores = reference(ids + case.tokens[-1:]), choice["logprobs"]
    targets = ids[1:] + case.tokens[-1:]
    assert choice["text"].startswith(tokenizer.decode(ids))
    assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
    assert scores["token_logprobs"][1:] == pytest.approx(chosen(rows, targets), **CLOSE)
    pairs = zip(scores["token_logprobs"][1:], scores["top_logprobs"][1:], strict=True)
    is_greedy = [own == max(top.values()) for own, top in pairs]
    assert is_greedy == (rows.argmax(-1) == torch.tensor(targets)).tolist()
    assert set(is_greedy) == {True, False}


def test_no_new_tokens_scores_a_text_and_finds_each_token_in_it(server, case, reference, tokenizer):
    prompt = case.prompt + " 日本 é"
    encoded = tokenizer(prompt, return_offsets_mapping=True)
    (choice,) = complete(server, case, prompt=prompt, echo=True, logprobs=4, max_tokens=0)
    assert (choice["text"], choice["finish_reason"]) == (prompt, "length")
    assert choice["logprobs"]["text_offset"] == [start for start, _ in encoded.offset_mapping]
    for top, row in zip(choice["logprobs"]["top_logprobs"][1:], reference(encoded.input_ids), strict=True):
        assert list(top.values())[:4] == pytest.approx(row.topk(4).values.tolist(), **CLOSE)


def test_logprobs_on_v1_are_raw_whatever_the_sampler_did(server, case, reference):
    sampler = {"temperature": 3.0, "top_k": 8, "repetition_penalty": 1.5, "logit_bias": {"100": 4}, "seed": 5}
    (choice,) = complete(server, case, prompt=case.prompt, max_tokens=8, logprobs=2, return_token_ids=True, **sampler)
    rows, scores = reference(case.prompt_ids + choice["token_ids"]), choice["logprobs"]
    assert scores["token_logprobs"] == pytest.approx(chosen(rows, choice["token_ids"]), **CLOSE)
    assert [max(top.values()) for top in scores["top_logprobs"]] == pytest.approx(rows[-8:].amax(-1).tolist(), **CLOSE)


def test_best_of_picks_the_highest_mean_logprob_on_both_apis(server, case, reference):
    def mean(ids, temperature=1.0):
        return sum(chosen(reference(case.prompt_ids + ids, temperature), ids)) / len(ids)

    answer = server.generate(case.prompt, adapter_id=case.adapter, max_new_tokens=8, temperature=5.0, best_of=2)
    (loser,) = answer["details"]["best_of_sequences"]
    winners_mean = mean(token_ids(answer), 5.0)
    assert sum(logprobs(answer)) / len(logprobs(answer)) == pytest.approx(winners_mean, **CLOSE)
    assert winners_mean >= mean(token_ids({"details": loser}), 5.0) - 1e-3

    winners = set()
    for seed in range(0, 16, 2):
        body = {"prompt": case.prompt, "max_tokens": 4, "temperature": 5.0, "seed": seed, "return_token_ids": True}
        samples = [choice["token_ids"] for choice in complete(server, case, n=2, **body)]
        (best,) = complete(server, case, best_of=2, **body)
        assert best["token_ids"] == max(samples, key=mean)
        winners.add(samples.index(best["token_ids"]))
    assert winners == {0, 1}


@pytest.mark.parametrize("add_special_tokens", [True, False])
def test_tokenize_and_detokenize_agree_with_transformers(server, tokenizer, add_special_tokens):
    text, option = "the  small boat\n日本 🦜" + tokenizer.eos_token, {"add_special_tokens": add_special_tokens}
    expected = tokenizer(text, return_offsets_mapping=True, **option)
    pieces = server.http.post("/tokenize", json={"inputs": text} | option).json()
    assert [(piece["id"], piece["text"], (piece["start"], piece["stop"])) for piece in pieces] == list(
        zip(expected.input_ids, expected.tokens(), expected.offset_mapping, strict=True)
    )
    assert server.http.post("/tokenize", json={"prompt": text} | option).json()["tokens"] == expected.input_ids
    decoded = server.http.post("/detokenize", json={"tokens": expected.input_ids}).json()
    assert decoded == {"prompt": tokenizer.decode(expected.input_ids)}


def test_a_rollout_has_the_samplers_logprobs_and_its_prompt_the_models(server, case, reference):
    params = {"temperature": 0.7, "seed": 1, "max_tokens": 6, "ignore_eos": True, "logprobs": 0, "prompt_logprobs": 1}
    body = {"model": case.adapter, "token_ids": case.prompt_ids, "sampling_params": params}
    answer = server.http.post("/inference/v1/generate", json=body).json()
    (choice,) = answer["choices"]
    expected = chosen(reference(case.prompt_ids + choice["token_ids"], 0.7), choice["token_ids"])
    assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == pytest.approx(expected, **CLOSE)

    first, *positions = answer["prompt_logprobs"]
    assert first is None and {len(position) for position in positions} >= {2}
    for position, token, row in zip(positions, case.prompt_ids[1:], reference(case.prompt_ids), strict=True):
        assert next(iter(position)) == str(token) and position[str(int(row.argmax()))]["rank"] == 1
        assert position[str(token)]["rank"] == 1 + (row > row[token]).sum()
        assert [it["logprob"] for it in position.values()] == pytest.approx(
            row[[*map(int, position)]].tolist(), **CLOSE
        )


def test_bad_words_are_ruled_out_as_transformers_does_it(server, case, reference, tokenizer):
    def generate(**fields):
        body = {"prompt": case.prompt_ids, "max_tokens": 12, "return_token_ids": True, "temperature": 0}
        return complete(server, case, **body, **fields)[0]["token_ids"]

    def spellings(word):
        return [tokenizer(it + word.lstrip(" "), add_special_tokens=False).input_ids for it in ("", " ")]

    free = generate()
    for length in (1, 2):
        runs = (free[start : start + length] for start in range(len(free) - length))
        word = next(text for run in runs if (text := tokenizer.decode(run)).strip() and run in spellings(text))
        tokens, processor = generate(bad_words=[word]), transformers.NoBadWordsLogitsProcessor(spellings(word))
        rows = reference(case.prompt_ids + tokens)[-len(tokens) :]
        # A word does not begin in the prompt.
        allowed = [processor(torch.tensor([[-1] * 9 + tokens[:at]]), row[None]) for at, row in enumerate(rows)]
        assert free != tokens == [int(row.argmax()) for row in allowed]

    only = {"prompt": case.prompt, "structured_outputs": {"regex": "q"}, "bad_words": ["q"]}
    assert "rules out every token" in server.http.post("/v1/completions", json=only).text
