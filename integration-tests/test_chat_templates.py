"""Chat templates against transformers' `apply_chat_template`. Ours are adapters' own, on the tiny base."""

import copy
import itertools
import json
from pathlib import Path

import jinja2
import pytest
import transformers

from .conftest import SMOL
from .text_files import with_files

TEMPLATES = {path.stem: path.read_text() for path in Path(__file__).with_name("templates").glob("*.jinja")}
ODD = '  l\'été <b>&amp; "日本" a\\b\tnaïve 🦜\x7f\nlast a\x1f \n'
WEATHER = {
    "name": "weather",
    "description": "The weather <now> in a city's centre, in °C.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Such as 東京", "enum": ["Zürich", "l'Aquila"]},
            "days": {"type": "array", "items": {"type": "number", "minimum": 1e-07}, "default": None},
        },
        "required": ["city"],
        "additionalProperties": False,
    },
}
TOOLS = [{"type": "function", "function": WEATHER}, {"type": "function", "function": {"name": "now"}}]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*arguments, content=None):
    calls = [{"name": "weather", "arguments": each} for each in arguments]
    return say("assistant", content, tool_calls=[{"id": "a1b2c3d4e", "type": "function", "function": f} for f in calls])


RESULT = say("tool", '{"°C": 21.5}', tool_call_id="a1b2c3d4e")
CITY = {"days": [1, 2.0], "city": "Zürich", "exact": True}
THOUGHT = say("assistant", "<think>\nHm.\n</think>\n\nSo: ")
CONVERSATIONS = {
    "question": {"messages": [say("user", ODD)]},
    "system": {"messages": [say("system", " Be brief. "), say("user", "a"), THOUGHT, say("user", "b")]},
    "out-of-turn": {"messages": [say("user", "a"), say("user", "STOP"), say("user", "b")]},
    "no-prompt": {"messages": [say("user", "a"), say("assistant", "b", reasoning="c")], "add_generation_prompt": False},
    "continued": {"messages": [say("user", "a"), say("assistant", "It is ")], "continue_final_message": True},
    "variables": {
        "messages": [say("system", "a"), say("user", "b")],
        "chat_template_kwargs": {"enable_thinking": False, "today": "Monday", "allow_system": 1, "bos_token": "^"},
    },
    "one-call": {"messages": [say("user", "a"), calling(CITY), RESULT], "tools": TOOLS},
    "two-calls": {"messages": [say("user", "a"), calling(CITY, {}, content="b"), RESULT, RESULT], "tools": TOOLS},
}
VARIABLES = {
    "text": ODD,
    "data": {
        "z": [ODD, "it's", 'a "b"', {}, []],
        "items": {"nested": [True, False]},
        "nothing": None,
        "numbers": [0, -3, 2**63, 1.0, -0.5, 1e-07, 0.0001, 1e15, 1.5e16, 1e100],
    },
}


def expected_tokens(tokenizer, request):
    options = {key: value for key, value in request.items() if key not in ("messages", "chat_template_kwargs")}
    options.setdefault("add_generation_prompt", "continue_final_message" not in options)
    variables = request.get("chat_template_kwargs", {})
    return tokenizer.apply_chat_template(request["messages"], **options, **variables)["input_ids"]


def as_clients_send(request):
    request = copy.deepcopy(request)
    for call in (call for message in request["messages"] for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return request


def assert_renders_as(tokenizer, server, model, request):
    def ask():
        return server.http.post("/tokenize", json=as_clients_send(request) | {"model": model})

    try:
        # The date may change between the two.
        before, response, after = expected_tokens(tokenizer, request), ask(), expected_tokens(tokenizer, request)
    except jinja2.TemplateError as refusal:
        assert type(refusal) is jinja2.TemplateError, "the template itself is at fault"
        response = ask()
        assert response.status_code == 400 and response.json()["error"]["message"].endswith(f": {refusal}")
        return
    assert response.status_code == 200, response.text
    tokens = response.json()["tokens"]
    expected = after if tokens == after else before
    assert tokenizer.decode(tokens) == tokenizer.decode(expected)
    assert tokens == expected


@pytest.fixture(scope="module")
def saved(cases, scratch):
    """By template, an adapter to which transformers has saved it, and the tokenizer that it loads from there."""
    adapters = {}
    for name, template in TEMPLATES.items():
        folder = with_files(cases["rank-1"], scratch / f"template-{name}", {})
        transformers.AutoTokenizer.from_pretrained(cases.base(), chat_template=template).save_pretrained(folder)
        assert Path(folder, "chat_template.jinja").read_text() == template
        adapters[name] = transformers.AutoTokenizer.from_pretrained(folder), folder
    return adapters


@pytest.fixture(scope="module")
def smol_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


# The first refuses a second call, and the second drops the text beside a call.
HELPED = [("headers", "two-calls"), ("brackets", "two-calls")]
PAIRS = itertools.product(["headers", "thinking", "brackets", "turns"], CONVERSATIONS)


@pytest.mark.parametrize(("template", "conversation"), HELPED)
def test_what_a_template_would_refuse_or_drop_still_reaches_the_prompt(server, saved, template, conversation):
    tokenizer, adapter = saved[template]
    request = as_clients_send(CONVERSATIONS[conversation]) | {"model": adapter}
    request["messages"][1]["content"] = "Wait."
    prompt = tokenizer.decode(server.http.post("/tokenize", json=request).json()["tokens"])
    assert "Wait." in prompt and prompt.count("21.5") == 2


@pytest.mark.parametrize(("template", "conversation"), [pair for pair in PAIRS if pair not in HELPED])
def test_a_template_renders_or_refuses_as_in_transformers(server, saved, template, conversation):
    tokenizer, adapter = saved[template]
    assert_renders_as(tokenizer, server, adapter, CONVERSATIONS[conversation])


@pytest.mark.parametrize("conversation", [name for name, request in CONVERSATIONS.items() if "tools" not in request])
def test_smollm2s_template_renders_as_in_transformers(smol, smol_tokenizer, conversation):
    assert_renders_as(smol_tokenizer, smol, None, CONVERSATIONS[conversation])


def test_values_and_methods_are_pythons(server, saved):
    tokenizer, adapter = saved["python"]
    assert_renders_as(tokenizer, server, adapter, {"messages": [say("user", "a")], "chat_template_kwargs": VARIABLES})


NAMED = [{"name": "default", "template": TEMPLATES["turns"]}, {"name": "tool_use", "template": TEMPLATES["thinking"]}]
LAYOUTS = {
    "in-the-config": ({"chat_template": TEMPLATES["headers"]}, {}),
    "named-list": ({"chat_template": NAMED}, {}),
    "file-over-config": ({"chat_template": "no"}, {"chat_template.jinja": TEMPLATES["turns"].replace("\n", "\r\n")}),
    "token-map": (
        {"chat_template": TEMPLATES["headers"]},
        {"special_tokens_map.json": {"eos_token": {"content": "<|turn|>", "lstrip": False, "normalized": False}}},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_template_is_found_where_transformers_finds_it(server, cases, scratch, layout):
    fields, files = LAYOUTS[layout]
    config = json.loads((cases.base() / "tokenizer_config.json").read_text()) | fields
    files = files | {"tokenizer_config.json": config, "tokenizer.json": (cases.base() / "tokenizer.json").read_text()}
    adapter = with_files(cases["rank-1"], scratch / f"layout-{layout}", files)
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    for conversation in ("question", "one-call"):
        assert_renders_as(tokenizer, server, adapter, CONVERSATIONS[conversation])


def test_the_bases_template_gives_every_route_the_same_prompt_with_one_bos(server, cases):
    tokenizer = transformers.AutoTokenizer.from_pretrained(cases.base())
    request = CONVERSATIONS["question"]
    expected = expected_tokens(tokenizer, request)
    assert expected.count(tokenizer.bos_token_id) == 1
    assert_renders_as(tokenizer, server, None, request)
    chat = server.http.post("/v1/chat/completions", json=request | {"max_tokens": 1, "return_token_ids": True})
    assert chat.json()["prompt_token_ids"] == expected
    native = server.generate(ODD, apply_chat_template=True, max_new_tokens=1, decoder_input_details=True)
    assert [token["id"] for token in native["details"]["prefill"]] == expected
