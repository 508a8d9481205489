"""The base's tokenizer is transformers' own, and an adapter's is reduced to its tokens."""

import codecs
import json

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from lorax_server.adapters.base import Base
from lorax_server.adapters.text import own_text
from lorax_server.adapters.tokenizer import BaseTokenizer
from lorax_server.errors import UserError
from lorax_server.loader.tokenizer import build_tokenizer

from .support import base_files, write_files

PROMPT = "<s>[INST] Hi"
SPECIAL = ["<unk>", "<s>", "</s>"]


def llama_2():
    """As Llama 2's is published, with a normaliser that puts a space after each special token."""
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁[Hi", "▁[", "▁H", "▁Hi"]
    vocabulary, merges = {piece: id for id, piece in enumerate(pieces)}, [("▁", "["), ("▁", "H"), ("▁H", "i")]
    made = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    made.decoder = decoders.Sequence(steps)
    made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    made.add_special_tokens(SPECIAL)
    return made.to_str().encode()


def checkpoint(folder, config, files):
    own = {"config.json": base_files()["config.json"], "tokenizer_config.json": json.dumps(config).encode()}
    return write_files(folder, own | files)


def ids_of(content, text=PROMPT):
    return Tokenizer.from_buffer(content).encode(text).ids


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False}
    return checkpoint(tmp_path_factory.mktemp("llama"), config, {"tokenizer.json": llama_2()})


@pytest.fixture(scope="module")
def built(llama):
    return build_tokenizer(llama, "org/base")


@pytest.fixture
def base_tokenizer(built):
    return BaseTokenizer(built.json, llama_2())


def reduced(base_tokenizer, fields):
    return json.loads(base_tokenizer.reduce(json.dumps(fields).encode()) or "{}")


def test_the_ids_and_the_end_token_are_autotokenizers(llama, built):
    assert ids_of(built.json) == transformers.AutoTokenizer.from_pretrained(llama)(PROMPT).input_ids
    assert ids_of(built.json) != ids_of(llama_2())
    assert built.named_tokens["eos_token"] == "</s>"  # which no file says


@pytest.mark.parametrize(("base", "trained"), [("Qwen2", "GPT2"), ("Qwen3_5", "Qwen2")])
def test_the_steps_of_the_class_that_a_checkpoint_names_are_kept_for_its_adapter(base_tokenizer, base, trained):
    built, own = (getattr(transformers, f"{it}Tokenizer")().backend_tokenizer.to_str() for it in (base, trained))
    own, byte_level = json.loads(own), BaseTokenizer(built.encode(), b"")
    assert reduced(byte_level, own)["steps"] == {name: own[name] for name in ("normalizer", "pre_tokenizer")}
    assert reduced(byte_level, json.loads(built)) == {}
    with pytest.raises(UserError, match="`pre_tokenizer`"):
        reduced(base_tokenizer, json.loads(llama_2()) | {"pre_tokenizer": own["pre_tokenizer"]})


def test_byte_order_marks_change_nothing(llama, built, tmp_path):
    write_files(tmp_path, {file.name: codecs.BOM_UTF8 + file.read_bytes() for file in llama.iterdir()})
    assert build_tokenizer(tmp_path, "org/base") == built


def test_a_checkpoints_code_is_never_run(tmp_path):
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    code = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    checkpoint(tmp_path, config, {"tokenizer.json": llama_2(), "own.py": code})
    assert not build_tokenizer(tmp_path, "org/base").json  # so its tokenizer.json is used as it is
    assert not (tmp_path / "ran").exists()


def test_a_vocabulary_with_merges_is_fetched_and_built(loader, hub, work):
    pieces = {piece: id for id, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "Hi"])}
    files = base_files() | {"vocab.json": json.dumps(pieces).encode(), "merges.txt": b"#version: 0.2\nH i\n"}
    files["tokenizer_config.json"] = b'{"tokenizer_class": "GPT2Tokenizer"}'
    hub.push("org/spare", files)
    loader.fetch("org/spare")
    assert "merges.txt" not in hub.downloads

    del files["tokenizer.json"]
    hub.push("org/base", files)
    folder = work / loader.fetch("org/base")[-1].ready.path
    expected = transformers.AutoTokenizer.from_pretrained(folder)(PROMPT).input_ids
    assert ids_of(build_tokenizer(folder, "org/base").json) == expected
    assert expected[-1] == pieces["Hi"]


@pytest.mark.parametrize("name", ["LlamaTokenizer", "GPT2Tokenizer"])
def test_files_that_give_no_vocabulary_stop_the_start(tmp_path, name):
    checkpoint(tmp_path, {"tokenizer_class": name}, {"tokenizer.model": b"not a model"})
    with pytest.raises(UserError, match="cannot build a tokenizer"):
        build_tokenizer(tmp_path, "org/base")


def test_a_copy_adds_nothing_however_it_was_saved(base_tokenizer, llama, tmp_path):
    older = json.loads(llama_2())
    older["model"]["merges"] = [" ".join(merge) for merge in older["model"]["merges"]]
    del older["model"]["ignore_merges"]
    assert reduced(base_tokenizer, older) == {}

    tokenizer = transformers.AutoTokenizer.from_pretrained(llama, pad_token="<unk>")
    tokenizer.add_bos_token = tokenizer.add_eos_token = True
    assert tokenizer("Hi", padding="max_length", max_length=3, truncation=True).input_ids[-1] == 2
    tokenizer.save_pretrained(tmp_path)
    assert base_tokenizer.reduce((tmp_path / "tokenizer.json").read_bytes()) == b""


def test_only_the_tokens_that_differ_are_kept(base_tokenizer, built):
    own = Tokenizer.from_buffer(built.json)
    own.add_tokens(["<tool>"])
    own.post_processor = None
    found = reduced(base_tokenizer, json.loads(own.to_str()))
    assert ([token["content"] for token in found.pop("added_tokens")], found) == (["<tool>"], {"prefix": []})

    renamed = json.loads(llama_2().replace(b"</s>", b"<|im_end|>"))
    assert reduced(base_tokenizer, renamed)["model"]["vocab"]["<|im_end|>"] == 2


@pytest.mark.parametrize("kind", [transformers.GPT2Tokenizer, transformers.Qwen2Tokenizer])
def test_a_byte_level_tokenizer_may_add_a_prefix_space(tmp_path, kind):
    pieces = {piece: id for id, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    folder = write_files(tmp_path, base_files())
    kind(vocab=pieces, merges=[]).save_pretrained(folder)
    base = Base(folder, None, tokenizer=build_tokenizer(folder, "org/base").json)
    kind.from_pretrained(folder, add_prefix_space=True).save_pretrained(tmp_path / "own")
    files = {file.name: file.read_bytes() for file in (tmp_path / "own").iterdir()}
    assert json.loads(own_text(files, base, True)["tokenizer.json"]) == {"prefix_space": True}

    del files["tokenizer.json"]
    with pytest.raises(UserError, match="sets `add_prefix_space`"):
        own_text(files, base, True)


def test_any_other_prefix_space_is_refused_by_name(base_tokenizer, llama):
    own = transformers.AutoTokenizer.from_pretrained(llama, add_prefix_space=False)
    with pytest.raises(UserError, match=r"another `add_prefix_space`.*merge it into the base"):
        base_tokenizer.reduce(own.backend_tokenizer.to_str().encode())


TEXT = {"Sequence": {"id": "A", "type_id": 0}}
OTHER_STEPS = {
    "normalizer": {"type": "Replace", "pattern": {"String": "a"}, "content": "a" * 100},
    "pre_tokenizer": {"type": "Split", "pattern": {"Regex": "(a+)+(?=b)"}, "behavior": "Isolated", "invert": False},
    "decoder": {"type": "Replace", "pattern": {"String": "a"}, "content": "a" * 100},
    "post_processor": {"type": "TemplateProcessing", "single": [TEXT, TEXT], "pair": [], "special_tokens": {}},
    "model.dropout": 0.5,
    "model.type": "WordPiece",
}


@pytest.mark.parametrize("step", OTHER_STEPS)
def test_a_step_that_is_not_the_bases_is_refused_by_name(base_tokenizer, step):
    fields = json.loads(llama_2())
    (fields["model"] if "." in step else fields)[step.removeprefix("model.")] = OTHER_STEPS[step]
    with pytest.raises(UserError, match=f"`{step}` in its tokenizer.json is not the base model's"):
        reduced(base_tokenizer, fields)


def test_a_file_that_would_take_too_much_memory_is_refused(base_tokenizer):
    with pytest.raises(UserError, match="4,000,000 values"):
        base_tokenizer.reduce(b'{"added_tokens": [' + b"[]," * 2_000_000)  # never closed, so never parsed
    fields = json.loads(llama_2())
    fields["model"]["vocab"]["a" * 2000] = 300
    with pytest.raises(UserError, match="1,024 bytes each"):
        reduced(base_tokenizer, fields)
