"""Classifiers' heads and sentence-transformers' files: what is read from them, and what is refused."""

import json

import pytest
import torch
import transformers

from lorax_server.adapters.base import Base
from lorax_server.adapters.config import parse_config
from lorax_server.adapters.heads import split_head
from lorax_server.errors import UserError
from lorax_server.model.checkpoint import Checkpoint
from lorax_server.model.config import read_spec
from lorax_server.pb.loader_pb2 import Classifier, Embedder

from .support import adapter_files, base_files, lora, refusal, write_adapter, write_files

SCORE = "base_model.model.score"
HEAD = {f"{SCORE}.weight": torch.ones(2, 96)}
KINDS = ["Transformer", "Pooling", "Normalize"]


def saved(files):
    """As an editor on Windows would save them."""
    return {name: json.dumps(it, indent=1).replace("\n", "\r\n").encode("utf-8-sig") for name, it in files.items()}


def embedder_files(kinds=KINDS, **pooling):
    modules = [
        {"idx": n, "path": f"{n}_{kind}", "type": f"sentence_transformers.{kind}"} for n, kind in enumerate(kinds)
    ]
    return saved({"modules.json": modules, "1_Pooling/config.json": pooling})


def with_files(folder, files):
    (folder / "1_Pooling").mkdir(exist_ok=True)
    return write_files(folder, files)


def test_labels_come_from_the_config_and_only_a_classifiers_version_depends_on_it(loader, work):
    config = saved({"config.json": {"id2label": {"1": "ja", "0": "nej"}, "problem_type": "multi_label_classification"}})
    folder = write_adapter(work / "a", HEAD | {f"{SCORE}.bias": torch.tensor([0.5, 2])}, task_type="TOKEN_CLS")
    plain, named = loader.resolve(folder), loader.resolve(write_files(folder, config))
    assert plain.head.classifier == Classifier(per_token=True, labels=["LABEL_0", "LABEL_1"], bias=[0.5, 2])
    assert (named.head.classifier.labels, named.head.classifier.activation) == (["nej", "ja"], Classifier.SIGMOID)
    assert plain.version != named.version and named.head.headless

    folder = write_adapter(work / "b", task_type="CAUSAL_LM")
    version = loader.resolve(folder).version
    assert loader.resolve(write_files(folder, config)).version == version
    (folder / "config.json").unlink()
    (folder / "config.json").symlink_to(work.parent / "outside the roots")
    assert loader.resolve(folder).version == version


@pytest.mark.parametrize(
    ("tensors", "task", "config", "words"),
    [
        ({}, "SEQ_CLS", {}, "no `score.weight` was saved"),
        (HEAD, "CAUSAL_LM", {}, "is a classifier's head, but"),
        (HEAD | lora(SCORE, outputs=2), "SEQ_CLS", {}, "LoRA on the head"),
        ({f"{SCORE}.weight": torch.ones(2, 95)}, "SEQ_CLS", {}, "this base needs [2, 96]"),
        ({f"{SCORE}.weight": torch.ones(0, 96)}, "SEQ_CLS", {}, "has shape [0, 96]"),
        ({f"{SCORE}.weight": torch.ones(513, 96)}, "TOKEN_CLS", {}, "512 at most"),
        (HEAD | {f"{SCORE}.bias": torch.tensor([0, torch.nan])}, "SEQ_CLS", {}, "score.bias' holds NaN"),
        (HEAD, "SEQ_CLS", {"id2label": {"0": "a"}}, "does not name labels 0 to 1"),
        (HEAD, "SEQ_CLS", {"problem_type": ["ranking"]}, "problem_type ['ranking']"),
    ],
)
def test_a_head_that_cannot_be_served_is_refused_by_its_fault(loader, work, tensors, task, config, words):
    folder = write_files(write_adapter(work / "a", lora() | tensors, task_type=task), saved({"config.json": config}))
    assert words in refusal(loader.resolve, folder)


@pytest.mark.parametrize(
    ("in_config", "own", "token"),
    [
        (None, {}, 7),
        (None, {"tokenizer_config.json": {"pad_token": {"content": "3"}}}, 3),
        (None, {"config.json": {"pad_token_id": None}}, None),
        (None, {"config.json": {"pad_token_id": 2}}, 2),
        (None, {"config.json": {"problem_type": "regression"}}, 7),
        (5, {}, 5),
        (5, {"config.json": {"problem_type": "regression"}}, 5),
        (5, {"config.json": {"pad_token_id": None}}, 5),
        (5, {"config.json": {"text_config": {"pad_token_id": 2}}}, 2),
    ],
)
def test_padding_that_no_config_names_is_the_tokenizers_as_in_training(work, in_config, own, token):
    files = base_files(pad_token_id=in_config) | saved({"tokenizer_config.json": {"pad_token": "</s>"}})
    config = parse_config(b'{"peft_type": "LORA", "r": 4, "lora_alpha": 8, "task_type": "SEQ_CLS"}')
    found = split_head(HEAD, config, saved(own), Base(write_files(work, files), None))[1].described.classifier
    assert (found.pad_token if found.HasField("pad_token") else None) == token


def test_a_merge_of_classifiers_is_refused(loader, work):
    part = {"id": str(write_adapter(work / "a", lora() | HEAD, task_type="SEQ_CLS")), "source": "local"}
    merge = {"parts": [part, part], "weights": [1, 1], "strategy": "cat"}
    assert "a classifier's head" in refusal(loader.resolve, "both", merge=merge)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (embedder_files([*KINDS[:2], "Dense"]), "Transformer, Pooling, Dense"),
        (embedder_files(pooling_mode="cls"), "pools by 'cls'"),
        (embedder_files(pooling_mode_mean_tokens=True, pooling_mode_max_tokens=True), "pools by ['mean', 'max']"),
        ({"modules.json": embedder_files()["modules.json"]}, "there is no 1_Pooling/config.json"),
        ({"modules.json": b"[1"}, "save them again"),
    ],
)
def test_pooling_that_cannot_be_followed_leaves_an_adapter_that_only_generates(loader, work, files, words):
    head = loader.resolve(with_files(write_adapter(work / "a"), files)).head
    assert words in head.cannot_embed and not head.headless


def test_the_files_of_a_base_and_of_an_adapter_are_fetched_from_the_hub(loader, hub):
    hub.push("org/base", base_files() | embedder_files(pooling_mode="lasttoken"))
    hub.push("org/a", adapter_files() | embedder_files(KINDS[:2], pooling_mode="max"))
    assert loader.fetch("org/base")[-1].ready.head.embedder == Embedder(normalise=True, width=96, dimensions=96)
    assert loader.resolve("org/a", "hub").head.embedder == Embedder(mode=Embedder.MAX, width=96, dimensions=96)


def test_names_without_their_first_word_are_an_embedders_unless_the_config_says_that_it_generates(loader, work):
    bare = lora("base_model.model.layers.0.self_attn.q_proj")
    head = loader.resolve(write_adapter(work / "a", bare)).head
    assert head.headless and head.embedder.normalise
    folder = write_adapter(work / "b", bare, task_type="CAUSAL_LM")
    message = refusal(loader.resolve, folder)
    assert "the base model lacks" in message and "make that FEATURE_EXTRACTION" in message
    head = loader.resolve(with_files(folder, embedder_files(pooling_mode="max"))).head
    assert head.headless and head.embedder.mode == Embedder.MAX


def test_a_base_that_must_embed_and_cannot_is_refused(work):
    folder = with_files(work, base_files() | embedder_files([*KINDS[:2], "Dense"]))
    with pytest.raises(UserError, match=r"ask for embeddings.*Dense"):
        Base(folder, None, embeds=True)


@pytest.mark.parametrize("kind", ["Sequence", "Token"])
def test_a_whole_classifier_is_refused_as_one(work, kind):
    config = transformers.AutoConfig.from_pretrained(write_files(work, base_files()))
    getattr(transformers, f"AutoModelFor{kind}Classification").from_config(config).save_pretrained(work / "whole")
    with pytest.raises(UserError, match=r"is a whole classifier.*SEQ_CLS"):
        Checkpoint(read_spec(work / "whole"), work / "whole").refuse_leftovers()
