"""Each fault, provoked in the real server while clients keep it busy. The tests share a server, which the last ends."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from .harness import OFFLINE, START_SECONDS, python_running, serve, token_ids, wait_for
from .load import under_load
from .processes import assert_all_end, child, descendants

NVML = runpy.run_path(str(Path(__file__).parents[1] / "server/tests/doctor/nvml_stand_in.py"))
H100 = NVML["H100"]


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    show_card(folder, H100)
    return folder


@pytest.fixture(scope="module")
def server(cases, faults):
    flags = ["--adapter-root", cases.folder, "--adapter-root", faults, "--hang-timeout", "5"]
    flags += ["--speculative-tokens", "0"]  # so that each token is a step that can be slowed
    flags += ["--pool-memory", "128MiB", "--host-cache-size", "64MiB"]
    flags += ["--allow-adapter-updates", "--state-dir", faults / "state"]
    python = python_running("faulty_python.py", faults)
    env = OFFLINE | {"LORAX_PYTHON": python, "FAULTS": str(faults), "CUDA_VISIBLE_DEVICES": "0"}
    with serve(cases.base(), faults / "cache", *flags, env=env) as running:
        yield running


def show_card(faults, card):
    (faults / "draft").write_text(json.dumps(card))
    (faults / "draft").replace(faults / "nvml.json")


def until_health(server, status):
    wait_for(lambda: server.http.get("/health").status_code == status, 60 if status == 503 else START_SECONDS, server)


def findings(server):
    return server.http.get("/diagnostics").json()["findings"]


def test_the_monitor_checks_each_folder_that_the_server_writes_to(server, faults):
    wait_for(lambda: any(finding["check"] == "disk" for finding in findings(server)), 60, server)
    folders = [finding["detail"].split()[0] for finding in findings(server) if finding["check"] == "disk"]
    assert sorted(folders) == [str(faults / "cache"), str(faults / "state")]


def test_logits_that_are_not_finite_fail_that_request_alone(server, cases, faults):
    case = cases["rank-16"]
    wild = shutil.copytree(case.adapter, faults / "wild")
    weights = load_file(wild / "adapter_model.safetensors")
    save_file({name: tensor * 1e30 for name, tensor in weights.items()}, wild / "adapter_model.safetensors")
    with under_load(server, cases) as load:
        for _ in range(5):
            response = server.post(case.prompt, adapter_id=str(wild))
            assert response.status_code == 424 and "not finite" in response.text, response.text
        load.until_all_are_answered()
    assert not load.errors and not load.broken
    assert server.metric("lorax_warnings_total") == 0


def test_a_gpu_that_needs_a_reset_fails_readiness_within_a_minute_and_a_slow_one_is_blamed_on_it(server, cases, faults):
    show_card(faults, NVML["with_fields"]({230: 1}) | {"TotalEccErrors": [2]})
    (faults / "slow").touch()
    try:
        answer = server.generate("Hello", max_new_tokens=12, ignore_eos_token=True)  # at 0.8 tokens a second
    finally:
        (faults / "slow").unlink()
    assert len(token_ids(answer)) == 12
    until_health(server, 503)
    assert "reset required" in server.http.get("/health").text
    assert server.http.get("/live").status_code == 200
    assert [finding["check"] for finding in findings(server)][:3] == ["reset", "ecc", "slow_steps"]
    assert server.metric("lorax_degraded", cause="slow_steps") == server.metric("lorax_warnings_total") == 1
    assert (
        server.output.count("steps are slow") == server.output.count("ERROR GPU 0 (NVIDIA H100 80GB HBM3): reset") == 1
    )

    # The launcher replaces it at once, and the new one need not wait for its next round.
    show_card(faults, H100)
    child(server, "doctor").kill()
    until_health(server, 200)


@pytest.mark.parametrize(("fault", "words"), [("kill", "the loader was killed"), ("suspend", "has not answered")])
def test_a_dead_or_hung_loader_is_restarted_and_no_stream_notices(server, cases, faults, fault, words):
    case = cases["rank-16"]
    restarts, backs = server.metric("lorax_restarts_total", process="loader"), server.output.count("The loader is back")
    with under_load(server, cases) as load:
        getattr(child(server, "loader"), fault)()
        unseen = str(shutil.copytree(case.adapter, faults / fault))
        response = server.post(case.prompt, adapter_id=unseen)
        assert response.status_code == 424 and "loader" in response.text
        assert server.http.get("/health").status_code == 200
        wait_for(lambda: server.output.count("The loader is back") > backs, START_SECONDS, server)
    assert not load.errors and not load.broken
    assert words in server.output and server.metric("lorax_restarts_total", process="loader") == restarts + 1
    answer = server.generate(case.prompt, adapter_id=unseen, max_new_tokens=len(case.tokens), ignore_eos_token=True)
    assert token_ids(answer) == case.tokens


@pytest.mark.parametrize(
    ("fault", "told", "logged"),
    [
        ("kill", "it went away", "the shard was killed"),
        ("cuda-error", "an illegal memory access", "Traceback"),
        ("hang", "a step has not ended", "most recent call first"),
    ],
)
def test_a_failed_shard_fails_its_requests_and_is_restarted(server, cases, faults, fault, told, logged):
    restarts, old = server.metric("lorax_restarts_total", process="shard"), child(server, "shard")
    with under_load(server, cases) as load:
        since = len(server.output)
        if fault == "kill":
            old.kill()
        else:
            (faults / fault).touch()
        until_health(server, 503)
        assert server.http.get("/live").status_code == 200
        until_health(server, 200)
        load.until_all_are_answered()
    assert load.failures() and all(told in message for message in load.failures()), load.errors
    assert not load.broken
    assert logged in server.output[since:] and not old.is_running()
    assert server.metric("lorax_restarts_total", process="shard") == restarts + 1


def test_a_frozen_shard_is_noticed_while_idle_and_one_that_cannot_come_back_ends_the_launcher(server, faults):
    children = descendants(server)
    (faults / "no-start").touch()
    child(server, "shard").suspend()
    assert server.process.wait(START_SECONDS) == 1
    server.stop()
    assert "the shard hung: it has not answered in 5 s" in server.output
    pauses = ["500ms", "1s", "2s", "4s"]
    assert [server.output.count(f"Restarting the shard in {pause}:") for pause in pauses] == [1, 1, 1, 1]
    last = server.output.rpartition("error: giving up after 5 failures in a row: ")[2]
    assert last.startswith("the shard exited with status 1. Its last words:") and "no CUDA-capable device" in last
    assert_all_end(children)
