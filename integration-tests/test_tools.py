"""Tool calls, reasoning and structured outputs through the real grammar, as the `openai` package reads them."""

import json
import re
from pathlib import Path

import jsonschema
import openai
import pytest

from .text_files import with_files


def function(name, item):
    """Each has a definition called `Item`."""
    properties = {"item": {"$ref": "#/$defs/Item"}}
    parameters = {"type": "object", "properties": properties, "required": ["item"], "$defs": {"Item": item}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [
    function("paint", {"enum": ["rouge 🦜", "青"]}),
    function("count", {"type": "integer", "minimum": 1, "maximum": 9}),
    {"type": "function", "function": {"name": "now"}},
]
SCHEMAS = {tool["function"]["name"]: tool["function"].get("parameters", {"maxProperties": 0}) for tool in TOOLS}


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=server.http, max_retries=0)


def calls_of(choice):
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    return choice.message.content, calls, choice.finish_reason


def ask(server, **fields):
    """Content, calls and finish reason of each choice, which are the same in a stream."""
    request = {"model": "", "messages": [{"role": "user", "content": "Go"}], "tools": TOOLS, "seed": 1} | fields
    chat = client_of(server).chat.completions
    whole = [calls_of(choice) for choice in chat.create(**request).choices]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat.create(**request, stream=True):
        state.handle_chunk(chunk)
    streamed = sorted(state.current_completion_snapshot.choices, key=lambda choice: choice.index)
    assert [calls_of(choice) for choice in streamed] == whole
    return whole


@pytest.fixture(scope="module")
def terse(server):
    """Any token that the grammar allows, but for spaces. The tools' descriptions would fill this model's context."""
    fit = {"truncate_prompt_tokens": 16}
    spaces = [server.http.post("/tokenize", json={"prompt": space}).json()["tokens"][-1] for space in " \n\r\t"]
    return {"logit_bias": dict.fromkeys(spaces, -100), "temperature": 50, "max_tokens": 250, "extra_body": fit}


@pytest.mark.parametrize("parallel", [False, True])
def test_required_calls_obey_each_tools_own_definitions(server, terse, parallel):
    choices = ask(server, tool_choice="required", parallel_tool_calls=parallel, n=12, **terse)
    finished = [calls for content, calls, reason in choices if content is None and reason == "tool_calls"]
    assert len(finished) == sum(reason != "length" for *_, reason in choices)
    for name, arguments in (call for calls in finished for call in calls):
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])
    assert {name for calls in finished for name, _ in calls} == SCHEMAS.keys()
    assert min(map(len, finished)) == 1 and (max(map(len, finished)) > 1) == parallel


def test_a_named_function_is_called_once(server, terse):
    for content, calls, reason in ask(
        server, tool_choice={"type": "function", "function": {"name": "paint"}}, n=3, **terse
    ):
        [(name, arguments)] = calls
        assert (content, name, reason) == (None, "paint", "tool_calls")
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])


def test_with_a_response_format_the_model_either_answers_or_calls(server, terse):
    schema = function("", {"type": "boolean"})["function"]["parameters"] | {"additionalProperties": False}
    answer = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    choices = ask(server, response_format=answer, parallel_tool_calls=False, n=12, **terse)
    assert {reason for *_, reason in choices} == {"stop", "tool_calls"}
    for content, calls, _ in choices:
        [(name, text)] = calls or [(None, content)]
        jsonschema.validate(json.loads(text), SCHEMAS.get(name, schema))


@pytest.fixture(scope="module")
def thinker(cases, scratch):
    """Its template opens the thought. The weights are random, so only a budget ends it."""
    template = Path(__file__).with_name("templates").joinpath("thinking.jinja").read_text()
    template += "{% if enable_thinking is not false %}<think>{% endif %}"
    return with_files(cases["rank-1"], scratch / "thinker", {"chat_template.jinja": template})


ITEM = function("", {"type": "boolean"})["function"]["parameters"] | {"additionalProperties": False}
CONSTRAINTS = {
    "json": (ITEM, r'\{\s*"item"\s*:\s*(true|false)\s*\}'),
    "regex": (r"^\d{2}/é\w$", r"[0-9]{2}/é[0-9A-Za-z_]"),
    "choice": (["a.b", "(c)/\n\\d"], r"a\.b|\(c\)/\n\\d"),
    "grammar": ('root ::= "[" ("x" | "yz") "]"', r"\[(x|yz)\]"),
}


@pytest.mark.parametrize("kind", CONSTRAINTS)
def test_an_answer_obeys_its_constraint_after_the_thought_and_a_completion_at_once(server, thinker, kind):
    (constraint, expected), client = CONSTRAINTS[kind], client_of(server)
    fields = {"model": thinker, "n": 3, "seed": 1, "temperature": 50, "max_tokens": 200}
    extra = {"structured_outputs": {kind: constraint}, "thinking_token_budget": 7}
    answer = client.chat.completions.create(messages=[{"role": "user", "content": "Go"}], **fields, extra_body=extra)
    assert all(choice.message.reasoning and choice.finish_reason == "stop" for choice in answer.choices)
    # A character that is under way is finished first.
    assert 3 * 7 <= answer.usage.completion_tokens_details.reasoning_tokens <= 3 * (7 + 3)
    raw = client.completions.create(prompt="Go", **fields, extra_body={f"guided_{kind}": constraint})
    for text in [choice.message.content for choice in answer.choices] + [choice.text for choice in raw.choices]:
        assert re.fullmatch(expected, text)


def test_a_required_call_comes_after_the_thought(server, thinker, terse):
    fields = terse | {"extra_body": terse["extra_body"] | {"thinking_token_budget": 5}, "parallel_tool_calls": False}
    for content, [(name, arguments)], reason in ask(server, model=thinker, tool_choice="required", n=3, **fields):
        assert (content, reason) == (None, "tool_calls")
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])


def test_an_output_that_breaks_a_keyword_of_no_grammar_is_an_error(server):
    def pair_of(*values):
        schema = {"type": "array", "items": {"enum": values}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
        fields = {"response_format": {"type": "json_schema", "schema": schema}, "max_tokens": 200, "temperature": 50}
        return [server.http.post("/v1/completions", json=fields | {"prompt": "a", "seed": seed}) for seed in range(6)]

    assert all("`uniqueItems` fails" in answer.json()["error"]["message"] for answer in pair_of(1))
    passed = [json.loads(it.json()["choices"][0]["text"]) for it in pair_of(1, 2, 3) if it.is_success]
    assert passed and all(len(set(pair)) == 2 for pair in passed)


def test_a_real_model_whose_template_knows_no_tools_makes_a_sensible_call(smol):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    weather = {"type": "function", "function": {"name": "get_weather", "parameters": city}}
    question = [{"role": "user", "content": "What is the weather in Paris?"}]
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0, "max_tokens": 40}
    answer = client_of(smol).chat.completions.create(model="", messages=question, tools=[weather], **fields)
    _, [(name, arguments)], reason = calls_of(answer.choices[0])
    assert (name, json.loads(arguments), reason) == ("get_weather", {"city": "Paris"}, "tool_calls")
