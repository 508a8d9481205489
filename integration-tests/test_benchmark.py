"""The reference benchmark, rehearsed on its tiny shape. What it measures here means nothing; that it runs does."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import load_file

from .forking import forking_python

RUN = Path(__file__).parents[1] / "benchmarks" / "run.py"


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("benchmark")


def run(work, *options, shape="tiny", forked=True):
    command = [sys.executable, RUN, "--shape", shape, "--work", work, "--repeats", "1", *options]
    python = {"LORAX_PYTHON": forking_python()} if forked else {}
    done = subprocess.run(command, env=os.environ | python, capture_output=True, text=True)
    results = work / shape / "out" / "results.json"
    assert results.exists(), done.stdout + done.stderr
    return done, json.loads(results.read_text())


@pytest.fixture(scope="module")
def rehearsal(work):
    """Its scenarios time the start and measure the processes, so those are real."""
    return run(work, "--scenarios", "all", "--", "--device", "cpu", forked=False)


def test_every_cell_of_the_table_is_measured(rehearsal):
    done, results = rehearsal
    assert done.returncode == 0, done.stdout + done.stderr
    several = {"decode32", "prefill", "burst", "steady"}
    single = {"decode1", *several}
    measured = {mix: set(rows) for mix, rows in results["table"].items()}
    assert measured == {"none": single, "1xr16": single, "1xr256": single, "32xr16": several, "mixed": several}
    floors = {mix: rows["decode32"]["floor"]["over_base"] for mix, rows in results["table"].items()}
    assert 1 == floors["none"] < floors["1xr16"] < floors["32xr16"] < floors["1xr256"] < floors["mixed"]
    assert "| mixed " in done.stdout


def test_every_scenario_is_measured(rehearsal):
    _, results = rehearsal
    assert results["failures"] == {}
    assert {"unused", "context", "loading", "startup", "tiers", "push", "overload", "zipf"} <= set(results["seconds"])
    assert sum("38 new adapters" in target["name"] for target in results["targets"]) == 2


def test_the_phases_of_a_start_add_up(rehearsal):
    warm, cold = (target for target in rehearsal[1]["targets"] if target["name"].startswith("Start to ready"))
    for start in (warm, cold):
        phases = dict(phase.rsplit(" ", 1) for phase in start["detail"].partition(";")[0].split(", "))
        assert list(phases) == ["imports and checks", "weights", "the rest"]
        assert sum(map(abs, map(float, phases.values()))) == pytest.approx(start["measured"], abs=0.16)
    assert re.search(r"; on \S+$", cold["detail"])


@pytest.mark.parametrize(
    "name", ["Pool bytes", "Prefills for eight samples", "Tokens computed", "Requests beyond", "Growth of"]
)
def test_the_targets_that_involve_no_timing_are_met(rehearsal, name):
    targets = [target for target in rehearsal[1]["targets"] if target["name"].startswith(name)]
    assert targets and all(target["met"] for target in targets), targets


def test_the_weights_are_random_and_differ_between_adapters(rehearsal, work):
    layer = load_file(work / "tiny" / "model" / "model-00003-of-00004.safetensors")
    assert layer["model.layers.0.input_layernorm.weight"].eq(1).all()
    assert layer["model.layers.0.mlp.down_proj.weight"].float().std() == pytest.approx(0.11, rel=0.05)
    first, second = (
        load_file(work / "tiny/adapters" / name / "adapter_model.safetensors") for name in ("r16-0", "r16-1")
    )
    assert len(first) == 2 * 7 * 2
    assert all(tensor.any() and not torch.equal(tensor, second[name]) for name, tensor in first.items())


def draw(results):
    return subprocess.check_output([sys.executable, RUN.with_name("chart.py"), results], text=True)


@pytest.mark.parametrize(
    ("device", "peers"), [("NVIDIA H200", ["vllm", "sglang"]), ("NVIDIA H100 80GB HBM3", ["vllm"]), ("another", [])]
)
def test_the_chart_shows_each_burst_beside_the_peers_that_ran_on_that_card(rehearsal, tmp_path, device, peers):
    results = rehearsal[1] | {"shape": "llama3-8b", "servers": [{"device_name": device}]}
    (tmp_path / "results.json").write_text(json.dumps(results))
    texts = ElementTree.fromstring(draw(tmp_path / "results.json")).itertext()
    expected = [rows["burst"]["figure"] for rows in results["table"].values()]
    for peer in peers:
        recorded = json.loads(RUN.with_name(f"{peer}_figures.json").read_text())["llama3-8b"]["devices"][device]
        expected += [recorded[mix]["burst"] for mix in results["table"]]
    assert sorted(it for it in texts if re.fullmatch(r"[\d,]+", it)) == sorted(f"{it:,.0f}" for it in expected)


def test_the_readmes_chart_is_drawn_from_the_recorded_figures():
    assert draw(RUN.with_name("h200_results.json")) == (RUN.parents[1] / "docs/throughput.svg").read_text()


def test_peft_is_timed_beside_the_server(rehearsal, work):
    done, results = run(work, "--workloads", "", "--scenarios", "peft", "--", "--device", "cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    [target] = results["targets"]
    assert "PEFT" in target["name"] and target["measured"] > 0


def test_the_workloads_outside_the_table_are_measured_by_name_on_an_fp8_base(work):
    workloads = ["crowd", "long_prefill", "long_decode", "chat", "rollout"]
    options = ["--mixes", "1xr16", "--workloads", ",".join(workloads)]
    done, results = run(work, *options, "--", "--device", "cpu", shape="tiny-fp8")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = results["table"]["1xr16"]
    assert list(rows) == workloads and rows["long_decode"]["cached_prompts"]
    layer, name = load_file(work / "tiny-fp8/model/model-00003-of-00004.safetensors"), "model.layers.0.mlp.up_proj"
    assert layer[f"{name}.weight"].dtype == torch.float8_e4m3fn
    assert (layer[f"{name}.weight"].float() * layer[f"{name}.weight_scale"]).std() == pytest.approx(0.11, rel=0.05)


def test_a_preempted_request_is_timed_as_it_resumes(rehearsal, work):
    done, results = run(work, "--workloads", "", "--scenarios", "resume", "--", "--device", "cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    [target] = results["targets"]
    assert "resumes after 500 generated tokens" in target["name"] and target["measured"] > 0


def test_a_mixture_is_measured_with_a_floor_of_the_experts_that_a_step_reads(work):
    options = ["--workloads", "decode1,decode32", "--scenarios", "never-seen,routing,small-card-adapters"]
    done, results = run(work, *options, "--", "--device", "cpu", shape="tiny-gpt-oss")
    assert done.returncode == 0, done.stdout + done.stderr
    assert list(results["table"]) == ["none", "1xr16", "8xr16"]
    [info], experts = results["servers"], load_file(work / "tiny-gpt-oss/model/model-00003-of-00004.safetensors")
    weights = 2 * sum(2 * tensor[0].numel() for name, tensor in experts.items() if name.endswith("_blocks"))
    assert info["experts"] == {"count": 8, "top_k": 2, "bytes_each": weights * 17 // 32}
    floors = {name: row["floor"]["bytes"] - info["weight_bytes"] for name, row in results["table"]["none"].items()}
    assert floors["decode32"] - 8 * floors["decode1"] == pytest.approx((6 - 8 * 0.75**8) * weights * 17 / 32, abs=1)
    none, adapted = (results["table"][mix]["decode1"]["floor"]["bytes"] for mix in ("none", "1xr16"))
    saved = load_file(work / "tiny-gpt-oss/adapters/r16-0/adapter_model.safetensors")
    read = sum(4 * tensor.numel() * (2 / 8 if ".experts." in name else 1) for name, tensor in saved.items())
    assert read <= adapted - none < read + info["page_bytes"]
    [routing] = (it for it in results["targets"] if it["name"].startswith("Distinct experts"))
    assert 0.8 < routing["measured"] < 1.1


def test_a_server_that_cannot_start_is_reported_and_not_tried_again(rehearsal, work):
    done, results = run(work, "--mixes", "none", "--workloads", "prefill,burst", "--", "--pool-memory", "plenty")
    assert done.returncode == 1
    assert "plenty" in results["failures"]["none prefill"]
    assert "skipped" in results["failures"]["none burst"]
