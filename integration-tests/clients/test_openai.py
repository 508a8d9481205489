"""The `openai` package, with only its address changed."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest
import transformers

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what it says of `completions.create`

MESSAGES = [{"role": "system", "content": "quiet gulls"}, {"role": "user", "content": "where the boat left"}]
GREEDY = {"temperature": 0, "extra_body": {"ignore_eos": True, "return_token_ids": True}}


class Tide(pydantic.BaseModel):
    port: Literal["north", "south"]
    rising: bool


class Lamp(pydantic.BaseModel):
    lit: bool


TOOLS = [openai.pydantic_function_tool(Tide), openai.pydantic_function_tool(Lamp)]


def totals(usage):
    """Without the cached tokens, which a repeated request has more of."""
    assert 0 <= usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens
    return usage.prompt_tokens, usage.completion_tokens, usage.total_tokens


@pytest.fixture(scope="module")
def options(server):
    return {"base_url": f"{server.url}/v1", "api_key": server.api_key, "max_retries": 0}


@pytest.fixture(scope="module")
def client(options):
    # Strict, so that every answer is checked against the package's own types.
    with openai.OpenAI(**options, _strict_response_validation=True) as client:
        yield client


@pytest.fixture(scope="module")
def lenient(options):
    """For what OpenAI's own answers would fail too: the nulls in a completion's chunks and first echoed token."""
    with openai.OpenAI(**options) as client:
        yield client


@pytest.fixture(scope="module")
def case(cases):
    return cases["rank-16"]


def test_a_completion_and_its_stream_match_peft(client, lenient, case):
    request = {"model": case.adapter, "prompt": case.prompt, "max_tokens": len(case.tokens), **GREEDY}
    answer = client.completions.create(**request, logprobs=2)
    [choice] = answer.choices
    assert (choice.token_ids, choice.finish_reason, answer.model) == (case.tokens, "length", case.adapter)
    assert choice.logprobs.token_logprobs == pytest.approx(case.logprobs, abs=1e-3)
    assert [max(top.values()) for top in choice.logprobs.top_logprobs] == choice.logprobs.token_logprobs
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(case.prompt_ids), len(case.tokens))

    *chunks, last = lenient.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    assert (last.choices, totals(last.usage)) == ([], totals(answer.usage))


def test_echo_scores_a_prompt_of_token_ids(lenient, case):
    request = {"model": case.adapter, "prompt": case.prompt_ids + case.tokens, "max_tokens": 0}
    scores = lenient.completions.create(**request, echo=True, logprobs=1).choices[0].logprobs.token_logprobs
    assert scores[0] is None
    assert scores[len(case.prompt_ids) :] == pytest.approx(case.logprobs, abs=1e-3)


def test_a_chat_is_the_completion_of_what_transformers_renders(client, case):
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.base)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    [plain] = client.completions.create(model=case.adapter, prompt=prompt, max_tokens=8, logprobs=0, **GREEDY).choices

    request = {"model": case.adapter, "messages": MESSAGES, "max_completion_tokens": 8, **GREEDY}
    answer = client.chat.completions.create(**request, logprobs=True, top_logprobs=3)
    [choice] = answer.choices
    assert (answer.prompt_token_ids, choice.token_ids) == (prompt, plain.token_ids)
    assert (choice.message.role, choice.message.content) == ("assistant", plain.text)
    assert [it.logprob for it in choice.logprobs.content] == pytest.approx(plain.logprobs.token_logprobs, abs=1e-4)
    for entry in choice.logprobs.content:
        assert len(entry.top_logprobs) == 3 and entry.top_logprobs[0].bytes == entry.bytes

    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices[0].finish_reason == "length"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == plain.text
    assert (last.choices, totals(last.usage)) == ([], totals(answer.usage))


def test_the_async_client_gathers_the_samples_of_a_stream(options, case):
    request = {"model": case.adapter, "messages": MESSAGES, "max_tokens": 8, "n": 3, "seed": 1, "temperature": 2}

    async def ask():
        async with openai.AsyncOpenAI(**options) as client:
            whole = await client.chat.completions.create(**request)
            streamed = [""] * 3
            async for chunk in await client.chat.completions.create(**request, stream=True):
                for choice in chunk.choices:
                    streamed[choice.index] += choice.delta.content or ""
            plain = await client.completions.create(model=case.adapter, prompt=case.prompt, max_tokens=4, **GREEDY)
            with pytest.raises(openai.NotFoundError):
                await client.chat.completions.create(model=f"{case.adapter}-absent", messages=MESSAGES, stream=True)
        assert plain.choices[0].token_ids == case.tokens[:4]
        return [choice.message.content for choice in whole.choices], streamed

    whole, streamed = asyncio.run(ask())
    assert whole == streamed and len(set(whole)) == 3


def test_structured_output_parses_into_a_model(client, case):
    request = {"model": case.adapter, "messages": MESSAGES, "response_format": Tide, "seed": 3}
    parsed = client.chat.completions.parse(**request).choices[0].message.parsed
    with client.chat.completions.stream(**request) as stream:
        assert isinstance(parsed, Tide) and stream.get_final_completion().choices[0].message.parsed == parsed


@pytest.mark.parametrize(
    "tool_choice", ["required", {"type": "function", "function": {"name": "Lamp"}}], ids=["any", "one"]
)
def test_a_tool_is_called_and_its_result_can_be_sent_back(client, case, tool_choice):
    request = {"model": case.adapter, "tools": TOOLS, "temperature": 0}
    forced = {"messages": MESSAGES, "tool_choice": tool_choice, "parallel_tool_calls": False}
    [choice] = client.chat.completions.parse(**request, **forced).choices
    [call] = choice.message.tool_calls
    assert type(call.function.parsed_arguments).__name__ == call.function.name
    assert choice.finish_reason == "tool_calls" and (tool_choice == "required" or call.function.name == "Lamp")

    with client.chat.completions.stream(**request, **forced) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.id and streamed.function == call.function

    result = {"role": "tool", "tool_call_id": call.id, "content": json.dumps({"done": True})}
    history = [*MESSAGES, choice.message, result]
    [reply] = client.chat.completions.create(**request, messages=history, tool_choice="auto", max_tokens=4).choices
    assert reply.message.content and not reply.message.tool_calls


def test_models_lists_the_base_and_then_adapters(client, case):
    client.completions.create(model=case.adapter, prompt="the", max_tokens=1)
    base, *adapters = client.models.list()
    assert (base.id, client.models.retrieve("tiny").id) == ("tiny", "tiny")
    assert {model.id: model.parent for model in adapters}[case.adapter] == "tiny"


@pytest.mark.parametrize("stream", [False, True])
def test_each_failure_raises_its_error(client, cases, full, stream):
    def ask(client, **changes):
        client.chat.completions.create(**{"model": "tiny", "messages": MESSAGES, "stream": stream} | changes)

    unusable = {"type": "json_schema", "json_schema": {"name": "it", "schema": {"type": "boat"}}}
    for changes, error, words in [
        ({"max_tokens": 100_000}, openai.BadRequestError, "2048"),
        ({"temperature": -1}, openai.BadRequestError, "temperature"),
        ({"response_format": unusable}, openai.BadRequestError, "boat"),
        ({"model": str(cases.folder / "absent")}, openai.NotFoundError, "absent"),
        ({"model": str(cases.folder.parent / "outside")}, openai.PermissionDeniedError, "--adapter-root"),
    ]:
        with pytest.raises(error) as caught:
            ask(client, **changes)
        assert words in caught.value.body["message"]
    with pytest.raises(openai.AuthenticationError):
        ask(client.with_options(api_key="wrong"))
    with full(), pytest.raises(openai.RateLimitError):
        ask(client)
