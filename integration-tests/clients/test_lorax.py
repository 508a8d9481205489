"""Programs written for lorax-client. They run on the SDK, and in `make test-heavy` on lorax-client 0.6.3 itself."""

import asyncio
import inspect
import json

import pytest

from lorax import AsyncClient, Client, MergedAdapters, errors
from lorax.types import FinishReason, ResponseFormat

SCHEMA = {
    "type": "object",
    "properties": {"port": {"enum": ["north", "south"]}, "open": {"type": "boolean"}},
    "required": ["port", "open"],
    "additionalProperties": False,
}


@pytest.fixture(params=[Client, AsyncClient])
def call(request, server):
    """Calls a method of either client. A stream comes as a list."""

    async def finish(result):
        return [event async for event in result] if inspect.isasyncgen(result) else await result

    def call(method, *args, key=server.api_key, **kwargs):
        client = request.param(server.url, {"Authorization": f"Bearer {key}"}, None, 180)
        client.max_retries = 0  # the SDK's; lorax-client never repeats a refused request
        result = getattr(client, method)(*args, **kwargs)
        if request.param is AsyncClient:
            return asyncio.run(finish(result))
        return list(result) if inspect.isgenerator(result) else result

    return call


def ids(tokens):
    return [token.id for token in tokens]


@pytest.mark.parametrize("name", ["llama-base", "rank-16"])
def test_an_answer_and_its_stream_match_peft(call, cases, name):
    case = cases[name]
    options = {"max_new_tokens": len(case.tokens), "ignore_eos_token": True}
    answer = call("generate", case.prompt, case.adapter, "local", **options)
    assert ids(answer.details.tokens) == case.tokens
    assert [token.logprob for token in answer.details.tokens] == pytest.approx(case.logprobs, abs=1e-3)
    assert (answer.details.finish_reason, answer.details.prompt_tokens) == (FinishReason.Length, len(case.prompt_ids))

    events = call("generate_stream", case.prompt, case.adapter, "local", **options)
    assert ids(event.token for event in events) == case.tokens
    assert "".join(event.token.text for event in events if not event.token.special) == answer.generated_text
    assert [event.generated_text for event in events] == [None] * (len(events) - 1) + [answer.generated_text]
    assert events[-1].details.generated_tokens == len(case.tokens)


def test_details_hold_the_prompt_and_alternatives(call, cases):
    case = cases["rank-3"]
    options = {"max_new_tokens": 4, "decoder_input_details": True, "return_k_alternatives": 3}
    details = call("generate", case.prompt, case.adapter, **options).details
    assert ids(details.prefill) == case.prompt_ids
    assert details.prefill[0].logprob is None and all(token.logprob < 0 for token in details.prefill[1:])
    assert [len(token.alternative_tokens) for token in details.tokens] == [3] * 4
    assert ids(token.alternative_tokens[0] for token in details.tokens) == case.tokens[:4]
    assert call("generate", case.prompt, max_new_tokens=1, details=False).details is None


def test_sampling_follows_the_seed_and_best_of_keeps_the_best(call):
    options = {"temperature": 1.5, "top_k": 50, "top_p": 0.95, "typical_p": 0.9, "repetition_penalty": 1.2}
    first, again, other = (call("generate", "the boat", max_new_tokens=12, seed=n, **options) for n in (7, 7, 8))
    assert ids(first.details.tokens) == ids(again.details.tokens) != ids(other.details.tokens)
    assert first.details.seed == 7

    winner = call("generate", "the boat", max_new_tokens=6, best_of=2, do_sample=True).details
    [loser] = winner.best_of_sequences
    means = [sum(token.logprob for token in it.tokens) / it.generated_tokens for it in (winner, loser)]
    assert means[0] >= means[1]


def test_stop_truncate_and_full_text(call, cases):
    case = cases["llama-base"]
    whole = call("generate", case.prompt, max_new_tokens=12).generated_text
    stop = whole[2:5]
    answer = call("generate", case.prompt, max_new_tokens=12, stop_sequences=[stop], return_full_text=True)
    assert answer.generated_text == case.prompt + whole[: whole.index(stop) + len(stop)]
    assert answer.details.finish_reason == FinishReason.StopSequence
    assert call("generate", "the boat " * 3000, truncate=5, max_new_tokens=1).details.prompt_tokens == 5


def test_output_obeys_a_schema(call):
    answer = call("generate", "the boat", response_format={"type": "json_object", "schema": SCHEMA})
    events = call("generate_stream", "the boat", response_format=ResponseFormat(type="json_object", schema=SCHEMA))
    assert events[-1].generated_text == answer.generated_text
    value = json.loads(answer.generated_text)
    assert value.keys() == {"port", "open"} and value["port"] in ("north", "south")


def test_a_merge_that_weighs_one_adapter_alone_is_that_adapter(call, cases):
    case = cases["rank-16"]
    merge = MergedAdapters(ids=[case.adapter, case.adapter], weights=[0.25, 0.75], density=0)
    answer = call("generate", case.prompt, merged_adapters=merge, max_new_tokens=12, ignore_eos_token=True)
    assert ids(answer.details.tokens) == case.tokens


@pytest.mark.parametrize("method", ["generate", "generate_stream"])
def test_each_failure_raises_its_error(call, cases, method):
    for options, error, words in [
        ({"max_new_tokens": 100_000}, errors.ValidationError, "2048"),
        ({"watermark": True}, errors.ValidationError, "watermark"),
        ({"response_format": {"type": "json_object", "schema": {"type": "boat"}}}, errors.ValidationError, "boat"),
        ({"adapter_id": str(cases.folder / "absent")}, errors.GenerationError, "absent"),
        ({"adapter_id": cases["truncated"].adapter}, errors.GenerationError, cases["truncated"].refuse_word),
        ({"key": "wrong"}, errors.UnknownError, "401"),
    ]:
        with pytest.raises(error, match=words):
            call(method, "the boat", **options)


def test_a_full_server_raises_overloaded(call, full):
    with full():
        for method in ("generate", "generate_stream"):
            with pytest.raises(errors.OverloadedError):
                call(method, "the boat", max_new_tokens=1)


@pytest.mark.parametrize(("method", "words"), [("embed", "not made for embeddings"), ("classify", "no classifier")])
def test_a_task_that_the_base_lacks_is_refused_by_name(call, method, words):
    with pytest.raises(errors.ValidationError, match=words):
        call(method, "the boat")
