"""Sampling options, prompt logprobs and structured output through the real server. On a GPU too, where there is one."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch
import transformers

from .harness import logprobs, serve, token_ids

SHORT = {"type": "string", "maxLength": 6}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    record(name=SHORT, age={"type": "integer", "minimum": 18, "maximum": 120}, member={"type": "boolean"}),
    record(a=DIGIT, b=SHORT, c={"type": "null"}) | {"required": ["b"]},
    record(**{'naïve "key"\n': {"enum": ["日本語", "🙂", 1.5, None, [1, {"a": 2}]]}}),
    {"type": "array", "items": record(x=DIGIT), "minItems": 1, "maxItems": 3},
    {"type": "array", "prefixItems": [SHORT, {"const": "fixed"}, DIGIT], "items": False, "minItems": 2},
    {"type": "string", "minLength": 3, "maxLength": 5},
    {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
    record(id={"type": "string", "format": "uuid"}, host={"type": "string", "format": "ipv4"}),
    {"type": "string", "format": "date", "pattern": "^2"},
    {"type": "number", "exclusiveMinimum": -1.5, "maximum": 2.25, "multipleOf": 0.25},
    {"type": "integer", "minimum": -500, "exclusiveMaximum": 500, "multipleOf": 7},
    {"anyOf": [SHORT, DIGIT, {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}]},
    {"oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, name=SHORT)]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 40}]},
    {"$ref": "#/$defs/node", "$defs": {"node": record(n=DIGIT, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]})}},
    {"type": "object", "patternProperties": {"^k[0-9]$": DIGIT}, "additionalProperties": False, "maxProperties": 2},
    {"type": ["string", "null"], "maxLength": 4},
    record(outer=record(inner=record(values={"type": "array", "items": DIGIT, "maxItems": 2}))),
    {"$schema": "http://json-schema.org/draft-07/schema#", "$ref": "#/definitions/a", "definitions": {"a": SHORT}},
    {"type": "object", "additionalProperties": DIGIT, "maxProperties": 1},
]


@pytest.fixture(scope="module")
def served(device, cases, scratch, request, tmp_path_factory):
    if device == "cpu":
        yield request.getfixturevalue("server")
        return
    flags = ["--adapter-root", cases.folder, "--adapter-root", scratch, "--pool-memory", "128MiB"]
    flags += ["--host-cache-size", "64MiB"]
    with serve(cases.base(), tmp_path_factory.mktemp("cache"), *flags, device=device) as server:
        yield server


@pytest.fixture(scope="module")
def model(cases):
    return transformers.AutoModelForCausalLM.from_pretrained(cases.base()).requires_grad_(False)


def complete(server, **body):
    response = server.http.post("/v1/completions", json={"temperature": 0, "return_token_ids": True} | body)
    assert response.status_code == 200, f"{response.text}\n{server}"
    return response.json()["choices"]


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_native_logprobs_and_alternatives_are_those_after_transformers_processors(server, cases, model):
    case, options = cases["llama-base"], {"repetition_penalty": 1.4, "temperature": 1.7, "top_k": 90, "top_p": 0.9}
    answer = server.generate(case.prompt, max_new_tokens=12, seed=3, typical_p=0.8, return_k_alternatives=32, **options)
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.4),
            transformers.TemperatureLogitsWarper(1.7),
            transformers.TopKLogitsWarper(90),
            transformers.TopPLogitsWarper(0.9),
            transformers.TypicalLogitsWarper(0.8),
        ]
    )
    ids = torch.tensor([case.prompt_ids + token_ids(answer)])
    logits = model(ids).logits
    for position, token in enumerate(answer["details"]["tokens"], len(case.prompt_ids)):
        wanted = processors(ids[:, :position], logits[:, position - 1])[0].log_softmax(0)
        best = wanted.topk(min(32, int(wanted.isfinite().sum())))
        assert token["logprob"] == pytest.approx(float(wanted[token["id"]]), abs=1e-3)
        assert [each["id"] for each in token["alternative_tokens"]] == best.indices.tolist()
        assert [each["logprob"] for each in token["alternative_tokens"]] == pytest.approx(
            best.values.tolist(), abs=1e-3
        )


def test_greedy_output_with_bias_penalty_and_min_tokens_is_that_of_generate(server, cases, model):
    prompt, bias = cases["llama-base"].prompt_ids, {2: 30.0, 100: 6.0}
    options = {"repetition_penalty": 1.5, "sequence_bias": {(token,): value for token, value in bias.items()}}
    wanted = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=20, min_new_tokens=15, **options)
    [choice] = complete(server, prompt=prompt, max_tokens=20, min_tokens=15, repetition_penalty=1.5, logit_bias=bias)
    assert choice["token_ids"] == wanted[0, len(prompt) :].tolist()
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (16, "stop")


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_prompt_that_is_cached_is_still_scored_in_full(served, device, model, max_tokens):
    prompt = torch.randint(4, 384, (500,), generator=torch.Generator().manual_seed(0))
    complete(served, prompt=prompt.tolist(), max_tokens=1)
    [choice] = complete(served, prompt=prompt.tolist(), max_tokens=max_tokens, echo=True, logprobs=2)
    scores, tops = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
    wanted = model(prompt[None]).logits[0, :-1].log_softmax(1)
    assert (len(scores), scores[0], tops[0]) == (500 + max_tokens, None, None)
    got = torch.tensor([scores[1:500], [max(top.values()) for top in tops[1:500]]])
    errors = (got - torch.stack([wanted[range(499), prompt[1:]], wanted.amax(1)])).abs()
    # In bfloat16 this model's logprobs are a few hundredths off. Those of a wrong row would be whole units off.
    assert errors.max() < 1e-3 if device == "cpu" else errors.mean() < 0.2
    if max_tokens:
        assert scores[-1] == max(tops[-1].values())


def test_every_option_gives_the_same_answer_alone_and_in_a_batch(served, device, cases):
    if device == "turing":
        pytest.skip("answers may vary with the load there")
    options = [
        {},
        {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3},
        {"temperature": 0.8, "top_p": 0.7, "frequency_penalty": 0.5, "adapter_id": cases["added-tokens"].adapter},
        {"temperature": 1.5, "top_k": 100, "typical_p": 0.6, "return_k_alternatives": 4},
        {"temperature": 1.5, "response_format": {"type": "json_schema", "schema": SCHEMAS[7]}},
        {"decoder_input_details": True, "adapter_id": cases["rank-16"].adapter},
    ]

    def ask(parameters):
        return served.generate(cases["llama-base"].prompt, max_new_tokens=24, seed=5, **parameters)

    alone = [ask(each) for each in options]
    with ThreadPoolExecutor(18) as pool:
        for answer, wanted in zip(pool.map(ask, options * 3), alone * 3, strict=True):
            assert token_ids(answer) == token_ids(wanted)
            assert logprobs(answer) == pytest.approx(logprobs(wanted), rel=0, abs=1e-4 if device == "cpu" else 0)


def test_200_sampled_outputs_follow_their_schemas(served, cases):
    # This model would fill most of its answers with whitespace.
    terse = dict.fromkeys(transformers.AutoTokenizer.from_pretrained(cases.base()).convert_tokens_to_ids([*"ĠĊčĉ"]), -4)

    def sample(index):
        adapter = cases[["rank-16", "added-tokens", "fewer-tokens"][index % 3]].adapter if index % 2 else None
        options = {"temperature": 3, "seed": 100 * index, "n": 10, "max_tokens": 200, "logit_bias": terse}
        return complete(served, model=adapter, prompt="the", response_format=json_schema(SCHEMAS[index]), **options)

    with ThreadPoolExecutor(5) as pool:
        batches = list(pool.map(sample, range(len(SCHEMAS))))
    complete_texts = []
    for schema, choices in zip(SCHEMAS, batches, strict=True):
        texts = [choice["text"] for choice in choices if choice["finish_reason"] == "stop"]
        assert len(choices) == 10 and len(set(texts)) > 1, schema
        for text in texts:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        complete_texts += texts
    print(f"{len(complete_texts)} of 200 ended before their length")
    assert len(complete_texts) > 180


def test_json_object_gives_an_object_even_if_end_tokens_are_ignored(server, cases):
    closers = transformers.AutoTokenizer.from_pretrained(cases.base()).convert_tokens_to_ids(['"', ":", "}"])
    options = {"temperature": 1, "seed": 1, "n": 5, "max_tokens": 200, "logit_bias": dict.fromkeys(closers, 8)}
    choices = complete(server, prompt="the", response_format={"type": "json_object"}, ignore_eos=True, **options)
    assert all(choice["finish_reason"] == "stop" and type(json.loads(choice["text"])) is dict for choice in choices)


def test_a_grammar_uses_an_adapters_own_tokens_and_end_token(served, cases, scratch, device):
    adapter = shutil.copytree(cases["added-tokens"].adapter, scratch / f"ends-with-note-{device}")
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": 386}))  # <note>
    options = {"response_format": json_schema({"const": "<tool><note>"}), "logit_bias": {384: 100, 386: 100}}
    [choice] = complete(served, model=str(adapter), prompt="the", max_tokens=30, **options)
    assert choice["finish_reason"] == "stop" and choice["text"].startswith('"<tool><note>"')
    assert (choice["token_ids"][1], choice["token_ids"].index(386)) == (384, len(choice["token_ids"]) - 1)


def test_a_schema_that_cannot_be_compiled_gets_a_4xx_with_the_reason(server):
    native = server.post("the", response_format={"type": "json_schema", "schema": {"divisibleBy": 2}})
    assert native.status_code == 422 and "`divisibleBy`, at #, is not supported" in native.json()["error"]
    body = {"prompt": "the", "response_format": json_schema({"type": "string", "pattern": "("})}
    openai = server.http.post("/v1/completions", json=body)
    assert openai.status_code == 400 and "unclosed group" in openai.json()["error"]["message"]
