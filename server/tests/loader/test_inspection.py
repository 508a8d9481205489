import json

import pytest
import torch

from lorax_server import inspection

from .support import CONFIG, WEIGHTS, Q, adapter_files, base_files, lora, refusal, write_adapter
from .test_heads import SCORE, embedder_files, saved, with_files


@pytest.fixture
def run(hub, tmp_path, capsys):
    hub.push("org/base", base_files())

    def run(adapter, source="local", as_json=True, **flags):
        defaults = {"model_id": "org/base", "revision": None, "source": "hub", "dtype": None, "json": as_json}
        defaults |= {"adapter": str(adapter), "adapter_source": source, "hub_cache": str(tmp_path / "hub")}
        status = inspection.main(json.dumps(defaults | flags))
        output = capsys.readouterr().out
        return status, json.loads(output) if as_json else output

    return run


def test_the_report_agrees_with_the_server_and_no_weights_are_downloaded(run, loader, spec, hub, work):
    tensors = lora() | lora(Q.replace(".0.", ".1."), rank=20) | lora(Q.replace("q_", "v_"), outputs=32)
    folder = write_adapter(work / "a", tensors, rank_pattern={"1.self_attn.q_proj": 20}, base_model_name_or_path="x/y")
    status, report = run(folder, dtype="float32")
    served = loader.resolve(folder)
    assert (status, report["fits"], report["problem"], report["trained_on"]) == (0, True, None, "x/y")
    assert (report["version"], report["rank"]) == (served.version, 20)
    assert report["pool_bytes"] == served.pages * spec.pages.page_elements * 4 == 2 * run(folder)[1]["pool_bytes"]
    assert (report["parameters"], report["file_bytes"]) == (24 * 192 + 4 * 128, (folder / WEIGHTS).stat().st_size)
    assert report["targets"] == [
        {"name": "model.layers.*.self_attn.q_proj", "modules": 2, "ranks": [4, 20]},
        {"name": "model.layers.*.self_attn.v_proj", "modules": 1, "ranks": [4]},
    ]
    assert " ".join(report) == (
        "adapter model fits problem version trained_on task labels rank targets parameters file_bytes dtype pool_bytes "
        "features added_tokens text_files notes"
    )
    assert sorted(hub.downloads) == ["config.json", "tokenizer.json"]


def named(*labels, **config):
    return saved({"config.json": {"id2label": dict(enumerate(labels)), **config}})


@pytest.mark.parametrize(
    ("task_type", "outputs", "files", "task", "labels"),
    [
        ("CAUSAL_LM", 0, {}, "generation", None),
        ("SEQ_CLS", 2, named("calm", "très froid"), "classification", "2: calm, très froid"),
        ("SEQ_CLS", 1, {}, "regression", "1: LABEL_0"),
        ("SEQ_CLS", 2, named("x", "y", problem_type="regression"), "regression", "2: x, y"),
        ("TOKEN_CLS", 9, named(*"abcdefghi"), "token classification", "9: a, b, c, d, e, f, g, h ..."),
        ("FEATURE_EXTRACTION", 0, {}, "generation, embeddings (last token, normalised)", None),
        (None, 0, embedder_files(["Transformer", "Pooling"], pooling_mode="max"), "generation, embeddings (max)", None),
        (None, 0, embedder_files(pooling_mode="cls"), "generation, no embeddings", None),
    ],
)
def test_the_task_and_the_labels_are_the_heads(run, work, task_type, outputs, files, task, labels):
    head = {f"{SCORE}.weight": torch.ones(outputs, 96)} if outputs else {}
    folder = with_files(write_adapter(work / "a", lora() | head, task_type=task_type), files)
    status, text = run(folder, as_json=False)
    rows = {line[:14].strip(): line[14:] for line in text.splitlines()}
    assert (status, rows["Task"].partition(", since")[0], rows.get("Labels")) == (0, task, labels)


def test_one_that_does_not_fit_is_still_described(run, work):
    status, text = run(write_adapter(work / "a", lora(inputs=64), base_model_name_or_path="x\x1b[2J"), as_json=False)
    assert status == 1
    assert "q_proj  1 of rank 4" in text
    assert "\x1b" not in text
    assert text.splitlines()[-1].startswith("Fits          no: tensor")
    (work / "a" / CONFIG).write_text("{")
    status, report = run(work / "a")
    assert (status, report["rank"], "not valid JSON" in report["problem"]) == (1, 4, True)


def test_overflow_depends_on_the_type(run, work):
    folder = write_adapter(work / "a", lora_alpha=1e6)
    assert (run(folder)[0], run(folder, dtype="float16")[0]) == (0, 1)


def test_what_needs_the_models_weights_is_sized_without_them(run, work, base):
    extras = {f"{Q}.lora_magnitude_vector": torch.ones(96), "model.norm.weight": torch.full([96], 3.0)}
    folder = write_adapter(work / "a", lora() | extras, use_dora=True)
    (status, without), (_, exact) = run(folder), run(folder, model_id=str(base))
    assert (status, without["features"]) == (0, ["modules_to_save", "use_dora"])
    assert (without["pool_bytes"], len(without["notes"]), exact["notes"]) == (exact["pool_bytes"], 1, [])


def test_what_cannot_be_read_gets_no_verdict(run, hub, work, monkeypatch):
    hub.push("org/a", adapter_files(), token="hf_allowed")
    for (status, report), words in [
        (run("org/a", "hub"), "HF_TOKEN"),
        (run(work / "nothing"), "the adapter cannot be read"),
        (run(write_adapter(work / "a"), model_id="org/nothing"), "the model cannot be read"),
    ]:
        assert (status, report["fits"], words in report["problem"]) == (3, None, True)
    monkeypatch.setenv("HF_TOKEN", "hf_allowed")
    assert run("org/a", "hub")[0] == 0


def test_it_does_not_cost_a_server_its_cached_model(run, loader, hub, work):
    whole = loader.fetch("org/base")[-1].ready.path
    hub.push("org/base", base_files() | {"README.md": b"newer"})
    assert run(write_adapter(work / "a"))[0] == 0
    hub.repos["org/base"].statuses = [500] * 3
    assert loader.fetch("org/base")[-1].ready.path == whole


def test_a_rank_that_no_step_can_hold_is_refused_before_it_is_stored(run, loader, work):
    highest, higher = (write_adapter(work / str(rank), lora(rank=rank), r=rank) for rank in (65_536, 65_537))
    assert (run(highest)[0], loader.resolve(highest).rank) == (0, 65_536)
    status, report = run(higher)
    assert (status, report["problem"]) == (1, refusal(loader.resolve, higher))
    assert "rank 65,537" in report["problem"]
    assert "65,536 at most" in report["problem"]
