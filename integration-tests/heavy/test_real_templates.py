"""The chat templates that `trl` installs, each as an adapter's own, on a tiny model with random weights.

transformers renders the expected prompts, and parses the outputs with trl's `response_template`s.
"""

import ast
import copy
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import jsonschema
import pytest
import torch
import transformers

from ..harness import OFFLINE, serve
from ..text_files import with_files

# Real tokenizers have these as special tokens, which a grammar must still be able to write.
SPECIAL = ["<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|eom|>"]
SPECIAL += ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"]
SPECIAL += ['<|"|>', "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|tool_call|>", "<|/tool_call|>"]
# For a template of each format: how its model opens a call of `paint`, and trl's description of its outputs.
FORMATS = {
    "qwen3": ("<tool_call>", "qwen3_template"),
    "qwen3_5_think": ("<tool_call>", "qwen3_5_template"),
    "glm4moe": ("<tool_call>", "glm4moe_template"),
    "gemma4_v10": ("<|tool_call>", "gemma4_template"),
    "gptoss": ("<|channel|>commentary to=functions.", "gptoss_template"),
    "muse_glimmer": ("<atem:function_calls>", None),
    "llama3_1": ('{"name": "paint", "parameters":', None),
    "mistral_nemo": ("[TOOL_CALLS][", None),
    "mistral_medium_3_5": ("[TOOL_CALLS]", None),
    "phi4_mini": ("functools[", None),
    "olmo3_instruct": ("<function_calls>", None),
    "olmo3_think": ("<function_calls>", None),
    "lfm2_v2": ("<|tool_call_start|>[", None),
}


@pytest.fixture(scope="module")
def trl(tools):
    return tools / "trl/trl"


@pytest.fixture(scope="module")
def base(cases, tmp_path_factory):
    """The tiny Llama, with a longer context and a token for each marker."""
    folder = shutil.copytree(cases.base(), tmp_path_factory.mktemp("base") / "llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.add_tokens(sorted({opening for opening, _ in FORMATS.values()} - set(SPECIAL)))
    tokenizer.save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, max_position_embeddings=8192)
    torch.manual_seed(0)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tokenizer(base):
    return transformers.AutoTokenizer.from_pretrained(base)


@pytest.fixture(scope="module")
def server(base, cases, trl, tmp_path_factory):
    """`server.adapter(name)` is an adapter with that template."""
    root = tmp_path_factory.mktemp("adapters")

    @cache
    def adapter(name):
        template = (trl / f"chat_templates/{name}.jinja").read_text()
        return with_files(cases["rank-1"], root / name, {"chat_template.jinja": template})

    flags = ["--adapter-root", root, "--pool-memory", "128MiB", "--host-cache-size", "16MiB"]
    with serve(base, tmp_path_factory.mktemp("cache"), *flags, env=OFFLINE) as running:
        running.adapter = adapter
        yield running


def prompt_of(server, name, **request):
    """Sent as clients send it, with each call's arguments in a string."""
    request = copy.deepcopy(request)
    for call in (call for message in request["messages"] for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    answer = server.http.post("/tokenize", json=request | {"model": server.adapter(name)})
    assert answer.status_code in (200, 400), answer.text
    return answer.json().get("tokens"), answer.json().get("error", {}).get("message")


def say(role, word, **more):
    return {"role": role, "content": f"It is {word}.", **more}


def calling(*words, content=""):
    function = [{"name": f"get_{word}", "arguments": {"city": f"{word}_city"}} for word in words]
    calls = [
        {"id": word.ljust(9, "0"), "type": "function", "function": it} for word, it in zip(words, function, strict=True)
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(word):
    return say("tool", f"{word}_result", tool_call_id=word.ljust(9, "0"))


def tool(word):
    parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
    return {
        "type": "function",
        "function": {"name": f"get_{word}", "description": f"{word}_about", "parameters": parameters},
    }


RAIN = ["rain_about", "wind_about", "rain_city", "rain_result"]
TOOLS = [tool("rain"), tool("wind")]
# Each with the words that its prompt must hold.
CONVERSATIONS = {
    "turns": ([say("user", "one"), say("assistant", "two"), say("user", "three")], None, ["one.", "two.", "three."]),
    "system": ([say("system", "zero"), say("user", "one")], None, ["zero.", "one."]),
    "call": ([say("user", "one"), calling("rain"), result("rain")], TOOLS, ["one.", *RAIN]),
    "loop": (
        [
            *(say("system", "zero"), say("user", "one"), calling("rain", "wind", content="It is two.")),
            *(result("rain"), result("wind"), say("assistant", "three"), say("user", "four")),
        ],
        TOOLS,
        ["zero.", "one.", "two.", "three.", "four.", *RAIN, "wind_city", "wind_result"],
    ),
}


def test_every_part_reaches_every_template_and_one_that_needs_no_help_gets_none(server, tokenizer, trl):
    paths, faults, unhelped, refused = sorted(trl.glob("chat_templates/*.jinja")), [], 0, []
    for path in paths:
        for name, (messages, tools, words) in CONVERSATIONS.items():
            try:
                options = {"chat_template": path.read_text(), "add_generation_prompt": True, "tokenize": False}
                theirs = tokenizer.apply_chat_template(messages, tools, **options)
            except Exception as error:
                theirs = str(error)
            tokens, refusal = prompt_of(server, path.stem, messages=messages, tools=tools)
            ours = refusal or tokenizer.decode(tokens)
            if all(word in theirs for word in words):
                unhelped += 1
                faults += [(path.stem, name, ours, theirs)] * (ours != theirs)
            elif refusal:
                # Only a template's own refusal of system messages is passed on.
                refused.append((path.stem, name))
                faults += [(path.stem, name, refusal)] * ("System role not supported" not in refusal)
            elif missing := [word for word in words if word not in ours]:
                faults.append((path.stem, name, missing))
    print(f"{len(paths)} templates: {unhelped} prompts needed no help; refused: {refused}")
    assert not faults, "\n".join(map(repr, faults))
    assert len(paths) > 200 and unhelped > 500


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("qwen3", "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3_8", "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3_thinking_2507", "assistant\n<think>\n\n</think>\n\n"),
        ("smollm3", "assistant\n<think>\n\n</think>\n"),
        ("gptoss", "<|start|>assistant<|channel|>analysis<|message|><|end|><|start|>assistant"),
        ("mistral_medium_3_5", '"none"}[/MODEL_SETTINGS][INST]It is one.[/INST]'),
        ("qwen2_5", "assistant\n"),
    ],
)
def test_an_effort_of_none_leaves_no_room_for_a_thought(server, tokenizer, name, ending):
    tokens, refusal = prompt_of(server, name, messages=[say("user", "one")], reasoning_effort="none")
    assert (refusal or tokenizer.decode(tokens)).endswith(ending)


PAINT = {
    "type": "object",
    "properties": {
        "colour": {"$ref": "#/$defs/Colour"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "Coats": {"type": "integer", "minimum": 1, "maximum": 9},
        "gloss": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "walls": {"type": "array", "items": {"$ref": "#/$defs/Wall"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["colour", "code", "walls"],
    "additionalProperties": False,
    "$defs": {
        "Colour": {"type": "string", "enum": ["rouge é", "7"]},
        "Wall": {
            "type": "object",
            "properties": {"id": {"type": "string", "maxLength": 2}},
            "additionalProperties": False,
        },
    },
}
SCHEMAS = {"paint": PAINT, "paint_all": {"type": "object", "properties": {}, "additionalProperties": False}}


def ask(server, tokenizer, name, bias, **fields):
    """Any token that the grammar allows, but rarely whitespace."""
    functions = [{"name": name, "description": "", "parameters": it, "strict": True} for name, it in SCHEMAS.items()]
    bias = dict.fromkeys((tokenizer.convert_tokens_to_ids(space) for space in "ĠĊčĉ"), -5) | bias
    request = {
        "model": server.adapter(name),
        "messages": [say("user", "one")],
        "tools": [{"type": "function", "function": function} for function in functions],
        "truncate_prompt_tokens": 8,
        "return_token_ids": True,
        "logit_bias": bias,
        "temperature": 2,
        "max_tokens": 700,
        "seed": 1,
    }
    answer = server.http.post("/v1/chat/completions", json=request | fields)
    assert answer.status_code == 200, answer.text
    return answer.json()["choices"]


def calls_of(choice):
    assert choice["finish_reason"] == "tool_calls" and not choice["message"]["content"], choice["message"]
    calls = [
        (it["function"]["name"], json.loads(it["function"]["arguments"])) for it in choice["message"]["tool_calls"]
    ]
    for name, arguments in calls:
        jsonschema.validate(arguments, SCHEMAS[name])
    return calls


def in_each_format(check, names=FORMATS):
    """All at once, so that they share the model's steps."""
    with ThreadPoolExecutor(len(names)) as threads:
        runs = {name: threads.submit(check, name) for name in names}
    assert not {name: run.exception() for name, run in runs.items() if run.exception()}


def test_a_forced_call_obeys_its_schema_in_the_models_own_format(server, tokenizer):
    def check(name):
        for choice in ask(server, tokenizer, name, {}, tool_choice="paint", thinking_token_budget=4, n=2):
            assert [function for function, _ in calls_of(choice)] == ["paint"]
            assert "reasoning" in choice["message"] or name not in ("qwen3_5_think", "olmo3_think")

    in_each_format(check)


def test_required_calls_may_be_several(server, tokenizer):
    subset = {"mode": "required", "tools": [{"type": "function", "function": {"name": "paint_all"}}]}
    fields = {"tool_choice": {"type": "allowed_tools", "allowed_tools": subset}, "reasoning_effort": "none"}

    def check(name):
        no_end = {tokenizer.eos_token_id: -100} | {tokenizer.convert_tokens_to_ids(it): -100 for it in "]/"}
        [choice] = ask(server, tokenizer, name, no_end, max_tokens=250 if "muse" in name else 90, **fields)
        calls = [call["function"] for call in choice["message"]["tool_calls"]]
        assert len(calls) > 1 and calls[0]["name"] == calls[1]["name"] == "paint_all", choice["message"]

    in_each_format(check, [name for name in FORMATS if name != "gptoss"])


def test_under_auto_a_strict_call_obeys_its_schema_once_it_opens(server, tokenizer):
    def check(name):
        opening = {tokenizer.convert_tokens_to_ids(FORMATS[name][0]): 100}
        [choice] = ask(server, tokenizer, name, opening, parallel_tool_calls=False, thinking_token_budget=2)
        assert len(calls_of(choice)) == 1

    in_each_format(check)


def test_with_tools_and_a_schema_the_model_either_calls_or_answers(server, tokenizer):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "additionalProperties": False}
    fields = {"structured_outputs": {"json": schema}, "parallel_tool_calls": False, "thinking_token_budget": 2}
    reasons = set()

    def check(name):
        for choice in ask(server, tokenizer, name, {}, n=3, **fields):
            reasons.add(choice["finish_reason"])
            if choice["finish_reason"] == "stop":
                jsonschema.validate(json.loads(choice["message"]["content"]), schema)
            else:
                assert calls_of(choice)

    in_each_format(check, ["glm4moe", "gptoss", "llama3_1", "muse_glimmer", "qwen3_5_think"])
    assert reasons == {"stop", "tool_calls"}


def response_template(trl, name):
    """Evaluates that one assignment, since importing the module needs all that trl trains with."""
    source = ast.parse((trl / "chat_template_utils.py").read_text())
    [value] = [it.value for it in source.body if isinstance(it, ast.Assign) and ast.unparse(it.targets[0]) == name]
    return eval(ast.unparse(value), {"_XML_INLINE_VALUE_PARSER": {"name": "text"}})


@pytest.mark.parametrize("name", [name for name, (_, described) in FORMATS.items() if described])
def test_transformers_reads_the_same_call_from_the_same_tokens(server, tokenizer, trl, name):
    """With one argument of each plain type, and whitespace wherever the template has it."""
    properties = {"code": PAINT["properties"]["code"], "coats": PAINT["properties"]["Coats"]}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    tools = [{"type": "function", "function": {"name": "paint", "description": "", "parameters": parameters}}]
    fields = {"tools": tools, "tool_choice": "paint", "reasoning_effort": "none"}
    prompt, _ = prompt_of(server, name, messages=[say("user", "one")], reasoning_effort="none")
    for choice in ask(server, tokenizer, name, {tokenizer.convert_tokens_to_ids("Ġ"): 5}, **fields):
        text = tokenizer.decode(choice["token_ids"][:-1]) + ("<|call|>" if name == "gptoss" else "")
        described = response_template(trl, FORMATS[name][1])
        [theirs] = tokenizer.parse_response(text, described, prefix=tokenizer.decode(prompt), tools=tools)["tool_calls"]
        [ours] = choice["message"]["tool_calls"]
        assert ours["function"] | {"arguments": json.loads(ours["function"]["arguments"])} == theirs["function"], text
