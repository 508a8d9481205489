"""Real servers give the same answers with drafts as without. `test_families.py` has drafts on every base."""

import pytest

from .harness import OFFLINE, serve
from .test_adapters import all_at_once, served
from .test_families import SCHEDULED, on_gpu

NEW_TOKENS = 48
BASES = (*SCHEDULED, "qwen3_moe")
SCHEMA = {"type": "array", "items": {"enum": ["north by northwest", "south"]}, "minItems": 999}
# So hot that no answer repeats itself, and so can be drafted only from a prediction or a grammar.
HOT = {"temperature": 3, "seed": 1}
SETTINGS = [
    HOT,
    HOT | {"top_p": 0.95, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "bad_words": ["the", "a b"]},
    HOT | {"response_format": {"type": "json_schema", "json_schema": {"name": "list", "schema": SCHEMA}}},
]


def complete(server, case, settings, **more):
    body = {"model": case.adapter or "", "prompt": case.prompt_ids, "max_tokens": NEW_TOKENS, "ignore_eos": True}
    response = server.http.post(
        "/v1/completions", json=body | settings | more | {"logprobs": 0, "return_token_ids": True}
    )
    assert response.status_code == 200, response.text
    [choice], counts = response.json()["choices"], response.json()["usage"]["completion_tokens_details"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"], counts["accepted_prediction_tokens"]


@pytest.mark.parametrize(
    ("base", "device", "count"),
    [(SCHEDULED[0], "cpu", 2), *(on_gpu(base, "cuda", 1) for base in BASES), on_gpu(SCHEDULED[0], "cuda", 2)],
)
def test_predictions_change_no_answer(cases, tmp_path, base, device, count):
    flags = ["--pool-memory", "32MiB", "--host-cache-size", "0", "--max-batch-prefill-tokens", "128"]
    flags += ["--num-shard", count, "--collectives", "gloo"] if count > 1 else []
    requests = list(zip(served(cases, base) * len(SETTINGS), SETTINGS, strict=False))
    where = {"device": device, "cwd": cases.folder, "env": OFFLINE}
    with serve(cases.base(base), tmp_path, *flags, "--speculative-tokens", 0, **where) as server:
        wanted = [complete(server, *request) for request in requests]
    assert not any(accepted for *_, accepted in wanted)

    def predicting(index):
        tokens = [token ^ (place % 11 == 10) for place, token in enumerate(wanted[index][0])]
        return complete(server, *requests[index], prediction={"type": "content", "content": tokens})

    with serve(cases.base(base), tmp_path, *flags, **where) as server:
        alone = list(map(predicting, range(len(requests))))
        assert any(accepted for *_, accepted in alone) and server.metric("lorax_adapter_rejected_draft_tokens_total")
        together = all_at_once(predicting, range(len(requests)))
    for (tokens, logprobs, _), expected in zip(alone + together, wanted * 2, strict=True):
        assert (tokens, logprobs) == (expected[0], pytest.approx(expected[1], abs=1e-4 if device == "cpu" else 0))
