"""Every tensor of a PEFT folder is applied, known to be redundant, or refused by name."""

import json
import os
import zipfile
from pathlib import Path

import pytest
import torch

from lorax_server.adapters import config
from lorax_server.adapters.base import Base
from lorax_server.adapters.builder import adapter_in
from lorax_server.adapters.folder import Folder
from lorax_server.adapters.packed_file import PackedAdapter
from lorax_server.errors import UserError

from .support import BASE_CONFIG, CONFIG, EMBEDDING, TOKENIZER, WEIGHTS, Q, lora, read_factors, refusal, write_adapter

A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"
PREFIX = "base_model.model."


def assert_serves_plain_lora(answer, spec, tensors=None):
    ((module, (a, b)),) = read_factors(answer.packed_path, spec).items()
    tensors = tensors or lora()
    assert (module, answer.rank) == ((0, 0), 4)
    assert torch.equal(a[:4, :96], tensors[A].float())
    assert torch.equal(b[:96, :4], tensors[B].float() * 2)


@pytest.mark.parametrize(
    "options",
    [
        {"r": 5, "lora_alpha": 2.5},
        {"r": 130, "use_rslora": True},
        {"r": 4, "rank_pattern": {"k_proj": 2, r"layers\.1\.mlp\.up_proj": 20, "up_proj": 9}},
        {"r": 4, "alpha_pattern": {r"^model\.layers\.0\..*v_proj": 3, "v_proj": 40}, "use_rslora": True},
        {"r": 4, "velora_config": {}},
        {"r": 4, "monteclora_config": {}},
    ],
)
def test_each_module_gets_the_update_that_peft_computes(loader, spec, work, options):
    import peft
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**BASE_CONFIG))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options))
    model.eval().save_pretrained(work / "a", save_embedding_layers=False)

    found = read_factors(loader.resolve(work / "a").packed_path, spec)
    assert len(found) == 14
    for (layer, index), (a, b) in found.items():
        module = model.get_submodule(PREFIX + spec.path(layer, spec.layers[0].projections[index].name))
        basis = torch.eye(module.in_features)
        expected = (module(basis) - module.base_layer(basis)).T
        torch.testing.assert_close((b @ a)[: expected.shape[0], : expected.shape[1]], expected)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (".weight", ".default.weight"),
        (".weight", ".my-adapter.weight"),
        (PREFIX, ""),
        (PREFIX, f"_orig_mod.{PREFIX}_orig_mod."),
        (".self_attn.", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn."),
        ("model.layers", "model.language_model.layers"),
        ("model.layers", "language_model.model.layers"),
    ],
)
def test_other_tools_spellings_mean_the_same(loader, spec, work, old, new):
    tensors = {name.replace(old, new): tensor for name, tensor in lora().items()}
    assert_serves_plain_lora(loader.resolve(write_adapter(work / "a", tensors)), spec)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("pickled", [False, True])
def test_any_float_type_is_read_from_either_file_format(loader, spec, work, dtype, pickled):
    tensors = {name: tensor.to(dtype) for name, tensor in lora().items()}
    folder = write_adapter(work / "a", tensors)
    if pickled:
        (folder / WEIGHTS).unlink()
        torch.save({name: tensor.T.contiguous().T for name, tensor in tensors.items()}, folder / "adapter_model.bin")
    assert_serves_plain_lora(loader.resolve(folder), spec, tensors)


def test_a_header_that_leaves_the_tensors_unaligned_is_read(loader, spec, work):
    content = (write_adapter(work / "a") / WEIGHTS).read_bytes()
    length = int.from_bytes(content[:8], "little")
    shifted = (length + 1).to_bytes(8, "little") + content[8 : 8 + length] + b" " + content[8 + length :]
    (work / "a" / WEIGHTS).write_bytes(shifted)
    assert_serves_plain_lora(loader.resolve(work / "a"), spec)


def test_redundant_tensors_and_trainer_leftovers_are_accepted(loader, spec, work):
    redundant = {
        f"{Q}.lora_A.default.weight": lora()[A],
        f"{PREFIX}model.embed_tokens.weight": EMBEDDING.bfloat16(),
        f"{PREFIX}lm_head.base_layer.weight": EMBEDDING,
        f"{PREFIX}lm_head.original_module.weight": EMBEDDING + 1,
    }
    folder = write_adapter(work / "a", lora() | redundant, bias="all", init_lora_weights="Gaussian", use_dora=False)
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    (folder / "optimizer.pt").write_text("leftover")
    (folder / "adapter_model.bin").write_text("stale")
    assert_serves_plain_lora(loader.resolve(folder), spec)


@pytest.mark.parametrize("block", ["layers.1", "1.mlp", "1.mlp.up_proj"])
@torch.no_grad()
def test_a_saved_block_has_its_trained_biases_when_all_biases_are_saved(tmp_path, block):
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**BASE_CONFIG, mlp_bias=True)
    )
    model.save_pretrained(tmp_path)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=[block], bias="all"))
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight += 3 if "modules_to_save" in name else 1
    model.save_pretrained(tmp_path / "a", save_embedding_layers=False)

    folder = Folder(tmp_path / "a")
    vectors = adapter_in(folder, folder.read(), Base(tmp_path, tmp_path)).vectors
    assert [vectors[f"model.layers.{layer}.mlp.up_proj"][1].unique().tolist() for layer in (0, 1)] == [[1], [3]]


def test_a_byte_order_mark_crlf_and_an_unusual_path_are_fine(loader, spec, work):
    folder = write_adapter(work / "mon modèle @1")
    text = json.dumps(json.loads((folder / CONFIG).read_text()), indent=1).replace("\n", "\r\n")
    (folder / CONFIG).write_bytes(text.encode("utf-8-sig"))
    assert_serves_plain_lora(loader.resolve("./mon modèle @1/"), spec)


def test_unknown_fields_are_logged_if_they_are_set(loader, work, caplog):
    loader.resolve(write_adapter(work / "a", use_later=True, use_never=False))
    assert "use_later" in caplog.text
    assert "use_never" not in caplog.text


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *((field, True) for field in ("use_dora", "lora_bias", "use_qalora")),
        *((field, [1]) for field in ("trainable_token_indices", "alora_invocation_tokens", "layer_replication")),
        *((field, {"x": 1}) for field in ("use_bdlora", "arrow_config", "kasa_config")),
        *(("init_lora_weights", init) for init in ("pissa_niter_4", "OLoRA", "corda", "astra", "lora_ga", "loftq", [])),
        *(("r", rank) for rank in (8, 0, "4", None)),
        ("target_parameters", "mlp.experts.down_proj"),
        ("peft_type", "IA3"),
        ("lora_alpha", float("nan")),
        ("use_rslora", "false"),
        ("rank_pattern", {"q_proj": 2}),
        ("rank_pattern", {"(": 4}),
        ("alpha_pattern", ["q_proj"]),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_field(loader, work, field, value):
    message = refusal(loader.resolve, write_adapter(work / "a", **{field: value}))
    assert f" {field}" in message
    assert CONFIG in message


@pytest.mark.parametrize("key", [r"(?:.|..|.?.)*(.*)(.*)\3\4\d\d", "(?:(?:.?){60000}){60000}x"])
def test_a_pattern_that_needs_endless_time_or_memory_is_refused(loader, work, monkeypatch, key):
    monkeypatch.setattr(config, "PATTERN_SECONDS", 0.3)
    assert "alpha_pattern" in refusal(loader.resolve, write_adapter(work / "a", alpha_pattern={key: 1}))


@pytest.mark.parametrize("key", ["(?:q{60000}){60000}", "(?:q_prox){e<=1}", "[[:alpha:]]_proj", "proj"])
def test_a_pattern_that_peft_would_not_match_changes_nothing(loader, spec, work, key):
    assert_serves_plain_lora(loader.resolve(write_adapter(work / "a", alpha_pattern={key: 1})), spec)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({A: torch.ones(4, 64)}, "lora_A.weight' has shape [4, 64], but this base needs [4, 96]"),
        ({B: torch.ones(96, 5)}, "lora_B.weight' has shape [96, 5]"),
        ({A: torch.ones(0)}, "has shape [0], but this base needs [4, 96]"),
        ({A: torch.ones(4, 96, dtype=torch.int8)}, "I8"),
        ({A: torch.ones(4, 96).index_fill(1, torch.tensor(95), -torch.inf)}, "q_proj.lora_A.weight' holds NaN"),
        ({B: torch.ones(96, 4).index_fill(0, torch.tensor(50), torch.nan)}, "q_proj.lora_B.weight' holds NaN"),
        ({A.replace("q_proj", "o_proj"): torch.ones(4, 96)}, "o_proj.lora_A.weight' has no matching lora_B"),
        ({f"{Q}.lora_A.other.weight": torch.ones(4, 96)}, "different values"),
        (lora(Q.replace(".0.", ".2.")), "'model.layers.2.self_attn.q_proj', which the base model lacks"),
        (lora(f"{PREFIX}model.norm"), "does not apply to 'model.norm', which is a norm"),
        (lora(f"{PREFIX}model.embed_tokens", inputs=8), "which is an embedding"),
        (lora(f"{PREFIX}lm_head", outputs=9), "has a shape for 9 tokens and the base has 8"),
        ({f"{PREFIX}model.embed_tokens.lora_embedding_A": torch.ones(4, 8)}, "no matching lora_embedding_B"),
        ({f"{PREFIX}lm_head.modules_to_save.default.weight": EMBEDDING / 0}, "a row of 'lm_head' holds NaN"),
        ({f"{PREFIX}lm_head.weight": torch.ones(8, 64)}, "has shape [8, 64]"),
        ({f"{PREFIX}lm_head.weight": torch.ones(1033, 96)}, "adds 1025 tokens to the base's, and the limit is 1024"),
        ({f"{PREFIX}lm_head.weight": torch.ones(9, 96), f"{PREFIX}model.embed_tokens.weight": EMBEDDING}, "has shape"),
        ({f"{PREFIX}model.embed_tokens.token_adapter.trainable_tokens_delta": torch.ones(1, 96)}, "token_indices"),
        ({f"{Q}.base_layer.bias": torch.ones(96)}, "which has none in the base model"),
        ({f"{Q}.lora_B.bias": torch.ones(96)}, "needs lora_bias"),
        ({f"{Q}.lora_magnitude_vector.weight": torch.ones(96)}, "needs use_dora"),
        ({Q.replace("q_proj", "o_proj.lora_magnitude_vector"): torch.ones(96)}, "no matching lora_A"),
        ({f"{Q}.lora_E": torch.ones(4, 1)}, "lora_E' does not belong to LoRA"),
        ({"é" * 20_000: torch.ones(1)}, "does not belong to LoRA"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_refused_by_name(loader, work, extra, words):
    assert words in refusal(loader.resolve, write_adapter(work / "a", lora() | extra))
    assert not list(loader.cache_dir.rglob("*.image"))


def test_values_that_overflow_the_serving_type_are_refused(start_loader, work):
    folder = write_adapter(work / "a", lora() | {B: torch.full((96, 4), 40_000.0)})
    assert "lora_B.weight' overflows" in refusal(start_loader(dtype="float16").resolve, folder)
    assert start_loader(dtype="bfloat16").resolve(folder).rank == 4


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (WEIGHTS, b"", "is empty"),
        (WEIGHTS, b"<html>Not found</html>", "cannot be read"),
        (WEIGHTS, b"\x02\0\0\0\0\0\0\0[]", "malformed"),
        (WEIGHTS, b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (CONFIG, b"{", "not valid JSON"),
        (CONFIG, b"[]", "JSON object"),
        ("tokenizer.json", b'{"added_tokens": [3]}', "added tokens"),
    ],
)
def test_a_broken_file_is_refused_by_name(loader, work, name, content, words):
    (write_adapter(work / "a") / name).write_bytes(content)
    message = refusal(loader.resolve, work / "a")
    assert name in message
    assert words in message


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("tokenizer.json", TOKENIZER | {"added_tokens": [{"id": 8, "content": "<tool>"}]}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"8": {"content": "<tool>"}}}),
        ("added_tokens.json", {"<tool>": 8}),
    ],
)
def test_added_tokens_are_refused_until_they_have_rows(loader, work, name, fields):
    loader.resolve(write_adapter(work / "a"))
    (work / "a" / name).write_text(json.dumps(fields))
    assert "added tokens with no weights, such as '<tool>'" in refusal(loader.resolve, work / "a")
    answer = loader.resolve(write_adapter(work / "a", lora() | {f"{PREFIX}lm_head.weight": torch.ones(9, 96)}))
    assert (answer.vocab_size, [file.name for file in answer.text_files]) == (9, [name])


def test_text_files_are_part_of_the_version_and_kept_unless_they_are_the_bases(loader, base, work):
    plain = loader.resolve(write_adapter(work / "a"))
    (work / "a" / "tokenizer.json").write_bytes((base / "tokenizer.json").read_bytes())
    padding = {"pad_token": "[PAD]", "added_tokens_decoder": {"8": {"content": "[PAD]"}}}
    (work / "a" / "tokenizer_config.json").write_text(json.dumps(padding))
    answer = loader.resolve(work / "a")

    (file,) = answer.text_files
    assert answer.version != plain.version
    assert json.loads(Path(answer.packed_path).read_bytes()[file.offset : file.offset + file.length]) == padding
    assert (file.name, answer.vocab_size) == ("tokenizer_config.json", 8)


@pytest.mark.parametrize("indices", [[1, 1], [1, 8], [-1, 2], [1], {"lm_head": [1, 2]}, "12"])
def test_token_indices_must_name_each_trained_row_once(loader, work, indices):
    rows = {f"{PREFIX}model.embed_tokens.token_adapter.trainable_tokens_delta": torch.ones(2, 96)}
    assert "trainable_token" in refusal(
        loader.resolve, write_adapter(work / "a", rows, trainable_token_indices=indices)
    )


def test_a_saved_vocabulary_layer_takes_room_only_for_the_rows_that_differ(loader, work):
    table = EMBEDDING.index_fill(0, torch.tensor(3), 1)
    answer = loader.resolve(write_adapter(work / "a", {f"{PREFIX}lm_head.weight": table}))
    with PackedAdapter(answer.packed_path) as packed:
        assert packed.data_bytes == (128 + 64) * 4  # one padded row, and a line for its id


def test_a_pickle_never_runs_code(loader, work):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(work / "ran"),)

    (write_adapter(work / "a") / WEIGHTS).unlink()
    torch.save(lora() | {"extra": MakesAFolder()}, work / "a" / "adapter_model.bin")
    assert "adapter_model.bin" in refusal(loader.resolve, work / "a")
    assert not (work / "ran").exists()


def test_a_small_pickle_may_not_stand_for_large_tensors(loader, work):
    file = write_adapter(work / "a", r=4096) / "adapter_model.bin"
    (work / "a" / WEIGHTS).unlink()
    torch.save({A: torch.ones(1).expand(4096, 96), B: torch.ones(1).expand(96, 4096)}, file)
    assert "no dense values" in refusal(loader.resolve, work / "a")

    torch.save({A: torch.ones(4096, 96), B: torch.ones(96, 4096)}, work / "plain")
    with zipfile.ZipFile(work / "plain") as plain, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as deflated:
        for name in plain.namelist():
            deflated.writestr(name, plain.read(name))
    assert "adapter_model.bin is damaged" in refusal(loader.resolve, work / "a")


def test_a_pickle_from_before_torch_used_archives_is_read(loader, spec, work):
    (write_adapter(work / "a") / WEIGHTS).unlink()
    torch.save(lora(), work / "a" / "adapter_model.bin", _use_new_zipfile_serialization=False)
    assert_serves_plain_lora(loader.resolve(work / "a"), spec)


def test_folders_that_are_nearly_an_adapter_get_directions(loader, base, work):
    for step in (90, 100):
        write_adapter(work / "run" / f"checkpoint-{step}")
    assert "such as checkpoint-100" in refusal(loader.resolve, work / "run")
    assert "name the folder" in refusal(loader.resolve, work / "run" / "checkpoint-90" / WEIGHTS)
    assert "whole model" in refusal(loader.resolve, base, trusted=True)
    (work / "run" / "checkpoint-90" / WEIGHTS).unlink()
    assert f"no {WEIGHTS}" in refusal(loader.resolve, work / "run" / "checkpoint-90")
    os.mkfifo(work / "run" / "checkpoint-90" / WEIGHTS)
    assert "not a regular file" in refusal(loader.resolve, work / "run" / "checkpoint-90")


def test_two_adapters_in_one_file_are_not_served_as_their_sum(loader, work):
    tensors = {
        name.replace(".weight", f".{adapter}.weight"): tensor
        for adapter, module in (("sql", Q), ("legal", Q.replace("q_proj", "o_proj")))
        for name, tensor in lora(module).items()
    }
    assert "several adapters, ['legal', 'sql']" in refusal(loader.resolve, write_adapter(work / "a", tensors))


@pytest.mark.parametrize(
    ("given", "shown"),
    [("org/base", "org/base"), ("", None), (None, None), (7, None), ("a\ud800" + "b" * 400, "a?" + "b" * 298)],
    ids=["a name", "empty", "null", "a number", "long and malformed"],
)
def test_the_base_that_a_config_names_is_reported_also_from_the_disk_cache(start_loader, work, given, shown):
    write_adapter(work / "a", base_model_name_or_path=given)
    for loader in (start_loader(), start_loader()):
        answer = loader.resolve(work / "a")
        assert (answer.base_model_name if answer.HasField("base_model_name") else None) == shown


@pytest.mark.parametrize(
    ("files", "tool"),
    [
        (["adapter_config.json", "adapters.safetensors"], "MLX"),
        (["sql-f16.gguf"], "llama.cpp"),
        (["pytorch_lora_weights.safetensors"], "diffusers"),
        (["adapter_config.json", "pytorch_adapter.bin"], "AdapterHub"),
    ],
)
def test_another_tools_folder_is_named_as_such(loader, work, files, tool):
    for name in files:
        (work / name).write_text("{}")
    assert tool in refusal(loader.resolve, work)
    assert loader.resolve(write_adapter(work)).rank, "beside PEFT's files, they are ignored"


def test_a_heads_factors_under_the_embeddings_name_are_the_heads_only_on_a_tied_base(tmp_path):
    def targets(**base):
        (tmp_path / "config.json").write_text(json.dumps(BASE_CONFIG | base))
        tensors = lora(f"{PREFIX}model.embed_tokens", outputs=(BASE_CONFIG | base)["vocab_size"])
        folder = Folder(write_adapter(tmp_path / "a", tensors))
        return list(adapter_in(folder, folder.read(), Base(tmp_path, None)).factors)

    assert targets() == ["lm_head"]
    for unclear in ({"tie_word_embeddings": False}, {"vocab_size": BASE_CONFIG["hidden_size"]}):
        with pytest.raises(UserError, match="which is an embedding"):
            targets(**unclear)
