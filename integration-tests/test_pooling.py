"""The server's classifiers match transformers with PEFT, and its embeddings sentence-transformers, under any load."""

import json
import random
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import openai
import peft
import pytest
import torch
import transformers

import lorax
from lorax import _push
from lorax_server.adapters.folder import HEAD_FILES, TEXT_FILES

from .harness import OFFLINE, SMALL, launcher_path, serve, wait_for
from .heads import as_published, edit_json, load_embedder, lora_config, save_adapter, save_embedder
from .tiny_models import EXACT, TEXT, build_tokenizer

CLOSE = {"rtol": 0, "atol": 1e-4}
STEP_TOKENS = 48
# The last ones take several steps. The first of those is the start of the second.
LONG = " ".join(random.Random(0).choices(TEXT.split(), k=60))
TEXTS = ["a?", "The small boat, café 港", LONG[:200], LONG]
MOODS = dict(enumerate(["calm", "rough", "très froid"]))
TAGS = dict(enumerate(["O", "B-BOAT", "I-BOAT", "B-PLACE", "I-PLACE"]))
EMBEDDERS = {
    "last": {"mode": "lasttoken"},
    "mean": {"mode": "mean", "normalise": False, "include_prompt": False, "default_prompt_name": "query"},
    "weighted": {"mode": "weightedmean", "normalise": False},
    "sqrt": {"mode": "mean_sqrt_len_tokens", "normalise": False},
    "max": {"mode": "max", "truncate_dim": 40},
    "chat": {"mode": "mean", "chat": True, "default_prompt_name": "query"},
    "causal": {"mode": "mean", "task": "CAUSAL_LM"},
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("heads")


@pytest.fixture(scope="module")
def models(cases, root):
    """By the name of each one's folder."""
    base, padded = cases.base(), build_tokenizer()
    padded.add_special_tokens({"pad_token": "[PAD]"})
    multi = {"id2label": MOODS, "problem_type": "multi_label_classification"}
    return {
        "moods": save_adapter(base, root / "moods", "SEQ_CLS", id2label=MOODS),
        "reward": save_adapter(base, root / "reward", "SEQ_CLS", num_labels=1),
        "multi": save_adapter(base, root / "multi", "SEQ_CLS", **multi),
        "padded": save_adapter(base, root / "padded", "SEQ_CLS", padded, num_labels=70),
        "tags": save_adapter(base, root / "tags", "TOKEN_CLS", id2label=TAGS),
        **{name: save_embedder(base, root / name, **options) for name, options in EMBEDDERS.items()},
    }


@contextmanager
def small_steps(model, root, cache, *flags, device="cpu"):
    flags = [*SMALL, "--adapter-root", root, "--max-batch-prefill-tokens", STEP_TOKENS, *flags]
    with serve(model, cache, "--max-running-requests", 16, *flags, env=OFFLINE, device=device) as running:
        yield running


@pytest.fixture(scope="module")
def served(cases, root, tmp_path_factory):
    flags = ["--allow-adapter-updates", "--state-dir", tmp_path_factory.mktemp("state")]
    with small_steps(cases.base(), root, tmp_path_factory.mktemp("cache"), *flags) as running:
        yield running


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def ask(server, folder, texts=TEXTS, **fields):
    """The numbers that a model gives for each text, whatever its task."""
    if folder.name == "tags":
        found = post(server, "/classify_batch", inputs=texts, parameters={"adapter_id": str(folder), **fields})
        return [[entity["score"] for entity in entities] for entities in found]
    path, key = ("/v1/embeddings", "embedding") if folder.name in EMBEDDERS else ("/classify", "probs")
    return [entry[key] for entry in post(server, path, model=str(folder), input=texts, **fields)["data"]]


@torch.no_grad()
def logits(model, text, tokenizer=None):
    return model(**(tokenizer or build_tokenizer())(text, return_tensors="pt")).logits[0]


@pytest.mark.parametrize(
    ("name", "activation"),
    [("moods", lambda it: it.softmax(0)), ("reward", lambda it: it), ("multi", torch.sigmoid)],
)
def test_a_classifier_matches_peft(served, models, root, name, activation):
    wanted = torch.stack([logits(models[name], text) for text in TEXTS])
    data = post(served, "/classify", model=str(root / name), input=TEXTS)["data"]
    np.testing.assert_allclose([it["probs"] for it in data], [activation(row).numpy() for row in wanted], **CLOSE)
    assert [it["label"] for it in data] == [models[name].config.id2label[int(row.argmax())] for row in wanted]
    np.testing.assert_allclose(ask(served, root / name, use_activation=False), wanted.numpy(), **CLOSE)


def test_a_classifier_with_an_added_padding_token_passes_over_it(served, models, root):
    texts, tokenizer = ["the [PAD]boat[PAD][PAD]", "[PAD]"], transformers.AutoTokenizer.from_pretrained(root / "padded")
    wanted = [logits(models["padded"], text, tokenizer).numpy() for text in texts]
    np.testing.assert_allclose(ask(served, root / "padded", texts, use_activation=False), wanted, **CLOSE)


def test_a_conversation_is_scored_as_a_reward_model_was_trained_to(served, models, root):
    messages = [{"role": "user", "content": "the boat"}, {"role": "assistant", "content": "left harbour"}]
    with torch.no_grad():
        wanted = models["reward"](**build_tokenizer().apply_chat_template(messages, return_tensors="pt")).logits
    [entry] = post(served, "/classify", model=str(root / "reward"), messages=messages)["data"]
    np.testing.assert_allclose([entry["probs"]], wanted.numpy(), **CLOSE)


def test_a_conversation_that_is_cut_is_scored_as_transformers_cuts_it(served, models, root):
    messages = [{"role": "user", "content": LONG}]
    cut = build_tokenizer().apply_chat_template(messages, return_tensors="pt", truncation=True, max_length=20)
    with torch.no_grad():
        wanted = models["reward"](**cut).logits
    [entry] = post(served, "/classify", model=str(root / "reward"), messages=messages, truncate_prompt_tokens=20)[
        "data"
    ]
    np.testing.assert_allclose([entry["probs"]], wanted.numpy(), **CLOSE)


def test_a_config_with_only_labels_leaves_the_padding_as_it_is(served, models, root):
    folder = shutil.copytree(root / "moods", root / "by-hand")
    (folder / "config.json").write_text(json.dumps({"id2label": MOODS}))
    wanted = [logits(models["moods"], "the boat<pad>").numpy()]
    np.testing.assert_allclose(ask(served, folder, ["the boat<pad>"], use_activation=False), wanted, **CLOSE)


@pytest.mark.parametrize("saved_in", ["tokenizer_config.json", "tokenizer.json"])
def test_a_text_is_cut_on_the_side_that_the_tokenizer_was_saved_with(served, models, root, saved_in):
    tokenizer = build_tokenizer()
    if saved_in == "tokenizer.json":
        tokenizer.truncation_side = "left"
        tokenizer(LONG, truncation=True, max_length=9)
    classifier, embedder = (shutil.copytree(root / name, root / saved_in / name) for name in ("moods", "max"))
    for folder in (classifier, embedder):
        tokenizer.save_pretrained(folder)
        if saved_in == "tokenizer_config.json":
            edit_json(folder / saved_in, truncation_side="left")
    model, tokenizer = load_embedder(embedder), transformers.AutoTokenizer.from_pretrained(classifier)
    model.max_seq_length = 20
    assert tokenizer.truncation_side == "left"

    np.testing.assert_allclose(ask(served, embedder, truncate_prompt_tokens=20), model.encode(TEXTS), **CLOSE)
    native = post(served, "/embed", inputs=LONG, parameters={"adapter_id": str(embedder), "truncate": 20})
    np.testing.assert_allclose(native["embeddings"], model.encode(LONG), **CLOSE)
    for side in (None, "right"):
        tokenizer.truncation_side = side or tokenizer.truncation_side
        wanted = logits(models["moods"], LONG, partial(tokenizer, truncation=True, max_length=20))
        got = ask(served, classifier, [LONG], truncate_prompt_tokens=20, truncation_side=side, use_activation=False)
        np.testing.assert_allclose(got, [wanted.numpy()], **CLOSE)


@pytest.mark.parametrize(("side", "length"), [("right", 40), ("left", 40), ("right", 3)])
def test_a_cut_keeps_the_chat_templates_ending(served, models, root, side, length):
    folder = shutil.copytree(root / "chat", root / f"{side}-{length}" / "chat")
    edit_json(folder / "tokenizer_config.json", model_max_length=length, truncation_side=side)
    edit_json(folder / "1_Pooling/config.json", pooling_mode="lasttoken")
    edit_json(folder / "config_sentence_transformers.json", default_prompt_name=None)
    opens_turn = {"chat_template": {"add_generation_prompt": True}}
    edit_json(folder / "sentence_bert_config.json", processing_kwargs=opens_turn)
    model = load_embedder(folder)
    for name in (None, "query"):
        got = ask(served, folder, truncate_prompt_tokens=-1, prompt_name=name)
        np.testing.assert_allclose(got, model.encode(TEXTS, prompt_name=name, batch_size=1), **CLOSE)
    messages = [{"role": "user", "content": "the boat"}, {"role": "assistant", "content": LONG}]
    fields = {"messages": messages, "add_generation_prompt": True, "truncate_prompt_tokens": -1}
    for name in (None, "query"):
        got = ask(served, folder, None, prompt_name=name, **fields)
        np.testing.assert_allclose(got, model.encode([messages], prompt_name=name), **CLOSE)


@pytest.mark.parametrize("prefix_space", [False, True])
def test_entities_match_the_pipeline_of_transformers(served, models, root, prefix_space):
    model, folder, tokenizer = models["tags"].get_base_model(), root / "tags", build_tokenizer()
    if prefix_space:
        folder = shutil.copytree(folder, root / "spaced")
        tokenizer.backend_tokenizer.pre_tokenizer.add_prefix_space = True
        tokenizer.save_pretrained(folder)
        assert tokenizer(LONG).input_ids != build_tokenizer()(LONG).input_ids
    pipeline = transformers.pipeline("ner", model, tokenizer=tokenizer, aggregation_strategy="simple", device=-1)
    answers = lorax.Client(served.url).classify_batch(TEXTS, str(folder))
    assert len(answers[-1].entities) > 20
    for text, answer in zip(TEXTS, answers, strict=True):
        wanted = [it for it in pipeline(text) if text[it["start"] : it["end"]].strip()]
        words = [(it["entity_group"], text[it["start"] : it["end"]].strip()) for it in wanted]
        assert [(it["entity_group"], text[it["start"] : it["end"]]) for it in answer.entities] == words
        assert [it["word"] for it in answer.entities] == [word.lower() for _, word in words]
        np.testing.assert_allclose([it["score"] for it in answer.entities], [it["score"] for it in wanted], **CLOSE)


@pytest.mark.parametrize("name", EMBEDDERS)
@pytest.mark.parametrize("prompt_name", [None, "query", "document"])
def test_an_adapters_embeddings_match_sentence_transformers(served, models, root, name, prompt_name):
    wanted = models[name].encode(TEXTS, prompt_name=prompt_name, batch_size=1)
    scale = max(1, np.abs(wanted).max())  # some are not normalised
    np.testing.assert_allclose(
        np.divide(ask(served, root / name, prompt_name=prompt_name), scale), wanted / scale, **CLOSE
    )


@pytest.mark.parametrize("prompt_name", [None, "document"])
@pytest.mark.parametrize("first_role", ["user", "system"])
def test_a_conversation_gets_the_prompt_as_in_sentence_transformers(served, models, root, prompt_name, first_role):
    messages = [{"role": first_role, "content": "the boat"}, {"role": "assistant", "content": "left harbour"}]
    got = ask(served, root / "chat", None, messages=messages, prompt_name=prompt_name)
    np.testing.assert_allclose(got, models["chat"].encode([messages], prompt_name=prompt_name), **CLOSE)


@pytest.mark.parametrize("name", ["max", "chat"])
def test_a_special_tokens_name_in_a_text_is_that_token_as_in_sentence_transformers(served, models, root, name):
    texts = ["the </s> boat"]
    np.testing.assert_allclose(ask(served, root / name, texts), models[name].encode(texts), **CLOSE)


def assert_same_under_any_load(server, folders):
    """To the bit on a GPU. A CPU's GEMMs round a little differently for each number of rows."""
    alone = [[ask(server, folder, [text], cache_salt=text)[0] for text in TEXTS] for folder in folders]
    stop, before = threading.Event(), server.metric("lorax_prefix_hit_tokens_total")

    def generate():
        while not stop.is_set():
            server.generate(TEXT, max_new_tokens=300, ignore_eos_token=True)

    with ThreadPoolExecutor(2 + 2 * len(folders)) as pool:
        streams = [pool.submit(generate) for _ in range(2)]
        try:
            wait_for(lambda: server.metric("lorax_batch_current_size") == 2, 60, server)
            mixed = server.metric("lorax_batch_concat", reason="chunking")
            crowded = list(pool.map(lambda folder: ask(server, folder), folders * 2))
        finally:
            stop.set()
    assert [stream.result() for stream in streams] and server.metric("lorax_batch_concat", reason="chunking") > mixed
    assert server.metric("lorax_prefix_hit_tokens_total") - before > len(folders) * STEP_TOKENS / 2
    tolerance = 2e-5 if server.http.get("/info").json()["model_device_type"] == "cpu" else 0
    for first, again in zip(alone * 2, crowded, strict=True):
        np.testing.assert_allclose(np.concatenate(again), np.concatenate(first), rtol=tolerance, atol=tolerance)


def test_answers_are_the_same_with_prefix_hits_and_among_generating_requests(served, models, root):
    assert len(build_tokenizer()(LONG).input_ids) > 2 * STEP_TOKENS
    assert_same_under_any_load(served, [root / name for name in models])


@pytest.mark.gpu
def test_on_a_gpu_answers_are_close_and_keep_their_bits(cases, models, root, tmp_path):
    with small_steps(cases.base(), root, tmp_path, device="cuda") as server:
        wanted = [logits(models["moods"], text).softmax(0).numpy() for text in TEXTS]
        np.testing.assert_allclose(ask(server, root / "moods"), wanted, atol=0.05)
        np.testing.assert_allclose(ask(server, root / "last"), models["last"].encode(TEXTS), atol=0.02)
        native = post(server, "/embed", inputs=LONG, parameters={"adapter_id": str(root / "last")})
        np.testing.assert_allclose(native["embeddings"], models["last"].encode(LONG), atol=0.02)
        assert_same_under_any_load(server, [root / name for name in models])


def test_the_sdk_pushes_and_the_router_takes_each_optional_file_that_the_loader_reads(served):
    [route] = [it["put"] for it in served.http.get("/api-doc/openapi.json").json()["paths"].values() if "put" in it]
    form = route["requestBody"]["content"]["multipart/form-data"]["schema"]
    assert form["properties"].keys() - form["required"] == {*TEXT_FILES, *HEAD_FILES}
    assert {*_push.TEXT_FILES, *_push.EMBEDDER_FILES, "config.json"} == {*TEXT_FILES, *HEAD_FILES}


def test_a_push_brings_labels_and_pooling_with_it(served, models, root):
    client = lorax.Client(served.url)
    for name, adapter in [("saved", root / "multi"), ("live", models["multi"])]:
        client.push_adapter(name, adapter)
        answers = client.classify_texts(TEXTS, name)
        np.testing.assert_allclose([it.probs for it in answers], ask(served, root / "multi"), **CLOSE)
        assert {it.label for it in answers} <= set(MOODS.values())
    client.push_adapter("pushed", root / "max")
    loading = served.http.post("/v1/load_lora_adapter", json={"lora_name": "loaded", "lora_path": str(root / "max")})
    assert loading.status_code == 200, loading.text
    np.testing.assert_allclose(client.embed_many(TEXTS, "pushed"), ask(served, root / "max"), **CLOSE)
    np.testing.assert_allclose(client.embed(TEXTS[1], "loaded").embeddings, ask(served, root / "max")[1], **CLOSE)


@pytest.mark.parametrize("name", ["last", "mean", "chat"])
def test_a_live_sentence_transformer_is_pushed_with_its_pooling_prompts_and_tokenizer(served, models, name):
    client = lorax.Client(served.url)
    client.push_adapter("live-embedder", models[name])
    wanted = models[name].encode(TEXTS, prompt_name="query", batch_size=1)
    np.testing.assert_allclose(client.embed_many(TEXTS, "live-embedder", prompt_name="query"), wanted, **CLOSE)


def test_the_sdk_takes_arrays_and_reads_base64(served, models, root):
    client, texts = lorax.Client(served.url), np.array(TEXTS)
    got = client.embed_many(texts, str(root / "max"), encoding_format="base64")
    np.testing.assert_allclose(got, models["max"].encode(TEXTS, batch_size=1), **CLOSE)
    found = client.classify_batch(texts, str(root / "tags"))
    assert [len(it.entities) for it in found] == list(map(len, ask(served, root / "tags")))


def test_a_language_model_and_its_adapters_embed_when_the_flag_asks(cases, root, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(cases.base(), **EXACT)

    @torch.no_grad()
    def wanted():
        last = model.model(**build_tokenizer()(LONG, return_tensors="pt")).last_hidden_state[0, -1]
        return [(last / last.norm()).numpy()]

    with small_steps(cases.base(), root, tmp_path, "--convert", "embed") as server:
        client, folder = lorax.Client(server.url), root / "generating"
        np.testing.assert_allclose(client.embed_many([LONG]), wanted(), **CLOSE)
        peft.get_peft_model(model, lora_config(folder, "CAUSAL_LM")).save_pretrained(folder)
        np.testing.assert_allclose(client.embed_many([LONG], str(folder)), wanted(), **CLOSE)
        assert server.post("the boat").status_code == 200


def test_a_batch_file_may_embed_and_classify(served, models, root, tmp_path):
    lines = [("/v1/embeddings", "last", "embedding"), ("/classify", "moods", "probs")]
    requests = [
        {"custom_id": name, "url": url, "body": {"model": str(root / name), "input": LONG}} for url, name, _ in lines
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, requests)))
    command = [launcher_path(), "run-batch", "-i", "in", "-o", "out", "--url", served.url]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    results = {it["custom_id"]: it for it in map(json.loads, (tmp_path / "out").read_text().splitlines())}
    for _, name, key in lines:
        got = results[name]["response"]["body"]["data"][0][key]
        np.testing.assert_allclose(got, ask(served, root / name)[-1], **CLOSE)


def test_a_base_without_a_head_embeds_on_two_shards_and_does_not_generate(cases, root, tmp_path):
    base = tmp_path / "base"
    save_embedder(cases.base("qwen3"), base, "lasttoken", adapter=False)
    as_published(base)
    model, tokenizer = load_embedder(base), transformers.AutoTokenizer.from_pretrained(base)
    tuned = save_adapter(base, root / "tuned", "FEATURE_EXTRACTION")
    classifier = save_adapter(base, root / "on-embedder", "SEQ_CLS", num_labels=2)

    with small_steps(base, root, tmp_path / "cache", "--num-shard", 2, "--served-model-name", "base") as server:
        create = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").embeddings.create

        def embed(texts, model="base", **options):
            return [it.embedding for it in create(model=model, input=texts, **options).data]  # it asks for base64

        np.testing.assert_allclose(embed(TEXTS), model.encode(TEXTS), **CLOSE)
        short = model.encode(TEXTS, truncate_dim=32, normalize_embeddings=True)
        np.testing.assert_allclose(embed(TEXTS, dimensions=32), short, **CLOSE)
        with pytest.raises(openai.BadRequestError, match="the limit is 150"):
            embed([LONG * 2])
        cut = embed([LONG * 2], extra_body={"truncate_prompt_tokens": -1})
        np.testing.assert_allclose(cut, model.encode([LONG * 2]), **CLOSE)

        with torch.no_grad():
            last = tuned(**tokenizer(LONG, return_tensors="pt")).last_hidden_state[0, -1]
        np.testing.assert_allclose(embed(LONG, str(root / "tuned")), [(last / last.norm()).numpy()], **CLOSE)
        wanted = [logits(classifier, LONG, tokenizer).softmax(0).numpy()]
        np.testing.assert_allclose(ask(server, root / "on-embedder", [LONG]), wanted, **CLOSE)

        assert "the base model has no language-model head" in server.post("the boat").json()["error"]
        assert server.http.get("/startup").status_code == 200
