"""An adapter's own tokenizer, chat template and end tokens apply to its requests, and to no others."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch
import transformers

from .harness import token_ids
from .text_files import with_files

AS_WRITTEN = "{{ bos_token }}{{ messages[0].content }}"
ADDED = ["<tool>", "</tool>", "<note>"]


def chat(server, model, content, **fields):
    body = {"model": model, "messages": [{"role": "user", "content": content}], "return_token_ids": True}
    return server.http.post("/v1/chat/completions", json=body | {"max_tokens": 12} | fields)


def choice_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def tokens_of(server, model, prompt):
    response = server.http.post("/tokenize", json={"model": model, "prompt": prompt})
    assert response.status_code == 200, response.text
    return response.json()["tokens"]


def spellings(tokenizer, tokens):
    """A random model may end in the middle of a character, which the server leaves out."""
    text = tokenizer.decode(tokens)
    return text, text.removesuffix("\ufffd")


@pytest.fixture(scope="module")
def tokenizer(cases):
    return transformers.AutoTokenizer.from_pretrained(cases["added-tokens"].adapter)


@pytest.mark.parametrize("saved_as", ["tokenizer.json", "added_tokens.json", "added_tokens_decoder"])
def test_own_template_added_tokens_and_end_token_beside_base_requests(server, cases, scratch, tokenizer, saved_as):
    case, plain = cases["added-tokens"], cases["llama-base"]
    ids = dict(zip(ADDED, tokenizer.convert_tokens_to_ids(ADDED), strict=True))
    end = next(place for place, token in enumerate(case.tokens) if token in ids.values())
    config = {"eos_token": tokenizer.decode(case.tokens[end])}
    files = {"chat_template.jinja": AS_WRITTEN, "tokenizer_config.json": config}
    if saved_as == "added_tokens_decoder":
        config[saved_as] = {token: {"content": text} for text, token in ids.items()}
    else:
        files[saved_as] = ids if saved_as == "added_tokens.json" else Path(case.adapter, saved_as).read_text()
    adapter = with_files(case, scratch / f"own-{saved_as}", files)

    with ThreadPoolExecutor(3) as pool:
        own = pool.submit(chat, server, adapter, case.prompt, temperature=0, split_special_tokens=False)
        native = pool.submit(server.generate, case.prompt, adapter_id=adapter, max_new_tokens=12)
        base = pool.submit(server.generate, plain.prompt, max_new_tokens=len(plain.tokens))
    choice = choice_of(own.result())
    assert own.result().json()["prompt_token_ids"] == case.prompt_ids
    assert (choice["token_ids"], choice["finish_reason"]) == (case.tokens[: end + 1], "stop")
    assert choice["message"]["content"] in spellings(tokenizer, case.tokens[:end])
    assert token_ids(native.result()) == case.tokens[: end + 1]
    assert native.result()["details"]["finish_reason"] == "eos_token"
    assert token_ids(base.result()) == plain.tokens

    base_tokenizer = transformers.AutoTokenizer.from_pretrained(cases.base())
    question = [{"role": "user", "content": case.prompt}]
    expected = base_tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    assert chat(server, None, case.prompt, max_tokens=1).json()["prompt_token_ids"] == expected


def test_added_tokens_are_spelt_and_may_be_sent_as_ids_to_their_adapter_only(server, cases, tokenizer):
    case = cases["added-tokens"]
    body = {"prompt": case.prompt_ids, "temperature": 0, "max_tokens": len(case.tokens)}
    own = choice_of(server.http.post("/v1/completions", json=body | {"model": case.adapter}))
    assert own["text"] in spellings(tokenizer, case.tokens) and any(it in own["text"] for it in ADDED)
    refused = server.http.post("/v1/completions", json=body)
    assert refused.status_code == 400 and "vocabulary" in refused.text


def test_a_generation_config_gives_the_end_tokens_and_sampling_defaults(server, cases, scratch):
    case = cases["rank-1"]
    end = case.tokens.index(case.tokens[5])
    generation = {"eos_token_id": [2, case.tokens[end]], "do_sample": False}
    files = {"generation_config.json": generation, "chat_template.json": {"chat_template": AS_WRITTEN}}
    adapter = with_files(case, scratch / "own-generation", files)
    assert choice_of(chat(server, adapter, case.prompt))["token_ids"] == case.tokens[: end + 1]
    assert choice_of(chat(server, adapter, case.prompt, ignore_eos=True))["token_ids"] == case.tokens


def test_suppressed_tokens_are_never_written_but_in_a_trainers_rollout(server, cases, scratch):
    case = cases["rank-1"]
    suppressed = case.tokens[2:4]
    adapter = with_files(case, scratch / "suppressing", {"generation_config.json": {"suppress_tokens": suppressed}})
    base = transformers.AutoModelForCausalLM.from_pretrained(case.base)
    settings = {"max_new_tokens": 6, "suppress_tokens": suppressed, "do_sample": False}
    written = peft.PeftModel.from_pretrained(base, case.adapter).generate(torch.tensor([case.prompt_ids]), **settings)
    expected = written[0, len(case.prompt_ids) :].tolist()
    assert expected != case.tokens[:6]

    def completion(**fields):
        body = {"model": adapter, "prompt": case.prompt_ids, "max_tokens": 6, "temperature": 0} | fields
        return choice_of(server.http.post("/v1/completions", json=body | {"return_token_ids": True}))["token_ids"]

    assert token_ids(server.generate(case.prompt, adapter_id=adapter, max_new_tokens=6)) == completion() == expected
    assert completion(return_tokens_as_token_ids=True) == case.tokens[:6]
    assert completion(logit_bias=dict.fromkeys(suppressed, 0)) == case.tokens[:6]


def test_a_changed_template_serves_the_next_request(server, cases, scratch):
    adapter = with_files(cases["rank-1"], scratch / "own-changing", {})
    for template in ("a", "b"):
        Path(adapter, "chat_template.jinja").write_text(template)
        assert (
            chat(server, adapter, "x", max_tokens=1).json()["prompt_token_ids"] == tokens_of(server, None, template)[1:]
        )


BROKEN = {
    "tokenizer": ("tokenizer.json", {"added_tokens": [], "model": {"type": "BPE"}}),
    "config": ("tokenizer_config.json", '{"eos_token": '),
    "unknown-end": ("tokenizer_config.json", {"eos_token": "<nowhere>"}),
    "template-list": ("tokenizer_config.json", {"chat_template": [1]}),
    "gap-in-ids": ("added_tokens.json", {"<note>": 386}),
    "token-map": ("special_tokens_map.json", []),
    "generation": ("generation_config.json", "temperature = 1"),
    "generation-value": ("generation_config.json", {"top_k": "many"}),
    "template": ("chat_template.jinja", "{% for %}"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_file_fails_its_adapter_by_name(server, cases, scratch, fault):
    name, content = BROKEN[fault]
    response = chat(server, with_files(cases["added-tokens"], scratch / f"broken-{fault}", {name: content}), "a")
    assert response.status_code == 424 and name in response.json()["error"]["message"], response.text


def repeating(times, statement):
    return f"{{% set ns = namespace(x='x') %}}{{% for _ in range({times}) %}}{statement}{{% endfor %}}"


RUNAWAY = {
    "time": repeating(99999, "{% for _ in range(99999) %}{% set ns.y = 'y' * 4096 %}{% endfor %}"),
    "memory": repeating(99, "{% set ns.x = ns.x ~ ns.x %}"),
    "json": repeating(99, "{% set ns.x = [ns.x, ns.x] %}") + "{{ ns.x | tojson(indent=999) }}",
    "stack": repeating(99999, "{% set ns.x = [[[[ns.x]]]] %}"),
}


@pytest.mark.parametrize("resource", RUNAWAY)
def test_a_runaway_template_fails_alone(server, cases, scratch, resource):
    template = "{% if messages[0].content == 'run' %}" + RUNAWAY[resource] + "{% endif %}a"
    adapter = with_files(cases["rank-1"], scratch / f"runaway-{resource}", {"chat_template.jinja": template})
    response = chat(server, adapter, "run")
    assert response.status_code in (400, 424) and "limits on its time and memory" in response.text, response.text
    assert choice_of(chat(server, adapter, "stay", max_tokens=1))


def test_a_grammar_is_built_for_the_adapters_own_vocabulary(server, cases, tokenizer):
    note = tokenizer.convert_tokens_to_ids("<note>")
    schema = {
        "type": "object",
        "properties": {"a": {"const": "<note>"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    fields = {"response_format": {"type": "json_object", "schema": schema}, "max_tokens": 200, "temperature": 0}
    choice = choice_of(chat(server, cases["added-tokens"].adapter, "a", logit_bias={note: 100}, **fields))
    assert json.loads(choice["message"]["content"]) == {"a": "<note>"} and note in choice["token_ids"]
