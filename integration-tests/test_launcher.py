"""The launcher as a process: how it starts, how it fails and how it ends."""

import json
import os
import re
import runpy
import shutil
import signal
import socket
import subprocess
import threading
from pathlib import Path

import httpx
import pytest

from .forking import forking_python
from .harness import OFFLINE, SMALL, START_SECONDS, Server, serve, token_ids, wait_for
from .load import under_load
from .processes import assert_all_end, child, descendants


@pytest.fixture
def launch(cases, tmp_path):
    """Starts a launcher without waiting for it. Later flags win over these."""
    servers = []

    def start(*flags, env=None, cwd=None, forked=False):
        env = {"LORAX_PYTHON": forking_python(OFFLINE)} if forked else env
        where = ["--hostname", "127.0.0.1", "--port", "0", "--cache-dir", tmp_path / "cache"]
        arguments = ["--model-id", cases.base(), "--device", "cpu", *where, *SMALL, *flags]
        servers.append(Server(arguments, OFFLINE | (env or {}), cwd))
        servers[-1].forked = forked
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def fake_python(tmp_path):
    """The environment in which both children run this shell script instead."""

    def write(script):
        path = tmp_path / "python"
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return {"LORAX_PYTHON": str(path)}

    return write


def exit_status(server):
    status = server.process.wait(START_SECONDS)
    server.stop()  # reads the rest of the output
    return status


def test_the_printed_curl_line_works(server):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    wait_for(lambda: "Try: curl" in server.output, 5, server)
    command = re.search(r"Try: (curl .*)", server.output)[1]
    answer = subprocess.run(command, shell=True, check=True, capture_output=True, env=os.environ | {"no_proxy": "*"})
    assert "generated_text" in json.loads(answer.stdout)


def test_the_loader_sees_no_gpu_and_sockets_are_private(server):
    assert child(server, "loader").environ()["CUDA_VISIBLE_DEVICES"] == ""
    for role in ["shard", "loader"]:
        assert Path(child(server, role).cmdline()[-1]).parent.stat().st_mode & 0o777 == 0o700


def test_a_port_in_use_is_reported_before_python_starts(launch, fake_python, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server = launch("--port", port, env=fake_python(f"touch {tmp_path}/started"))
        assert exit_status(server) == 1
    assert f"port {port}" in server.output and "--port" in server.output
    assert not (tmp_path / "started").exists()


@pytest.mark.parametrize("flags", [["--embedding-dim", "8"], ["--ngrok-authtoken", "hunter2"]])
def test_a_flag_that_is_not_built_is_refused_by_name(launch, flags):
    server = launch(*flags)
    assert exit_status(server) == 2
    assert f"`{flags[0]}` is refused" in server.output
    assert "Listening" not in server.output and "hunter2" not in server.output


def test_a_missing_model_is_named_and_leaves_nothing_behind(launch, tmp_path):
    server = launch("--model-id", tmp_path / "no-such-model")
    children = descendants(server)
    assert exit_status(server) == 1
    assert re.search(r"error: .*no-such-model", server.output), server
    assert "Traceback" not in server.output
    assert_all_end(children)


def test_flags_that_contradict_the_model_stop_the_start_before_its_weights_are_downloaded(launch, cases, tmp_path):
    with runpy.run_path(str(Path(__file__).parents[1] / "server/tests/loader/hub_stand_in.py"))["Hub"]() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        hub.push("org/base", {file.name: file.read_bytes() for file in cases.base().iterdir()})
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
        server = launch(
            "--model-id", "org/base", "--download-dir", tmp_path / "hub", "--max-total-tokens", 513, env=env
        )
        status = exit_status(server)
        hub.shutdown()
    assert (status, hub.downloads) == (1, ["config.json"]), server
    assert "the model has 512 positions" in server.output


def test_a_missing_default_adapter_stops_the_start(launch, tmp_path):
    server = launch("--adapter-id", tmp_path / "no-such-adapter", forked=True)
    assert exit_status(server) == 1
    assert re.search(r"error: .*no-such-adapter", server.output), server
    assert "Ready" not in server.output


def test_download_only_needs_no_port_and_exits(launch, cases):
    server = launch("--download-only", "--env")
    assert exit_status(server) == 0, server
    assert f"is in {cases.base()}" in server.output
    assert re.search(r"Packages: .*torch \d", server.output), server
    assert "Listening" not in server.output


def test_a_child_that_dies_at_start_has_its_last_words_shown(launch, fake_python):
    server = launch(env=fake_python("printf 'not UTF-8: \\377\\nImportError: libcudnn is missing' >&2; exit 3"))
    assert exit_status(server) == 1
    assert re.search(r"error: the \w+ exited with status 3.*\n.*not UTF-8.*\n.*libcudnn is missing", server.output)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_while_starting_it_is_live_but_not_healthy_and_a_signal_ends_everything(launch, fake_python, number):
    server = launch(env=fake_python("sleep 600 & wait"))
    processes = descendants(server, at_least=5)
    sockets = [Path(p.cmdline()[-1]) for p in processes if "--socket" in p.cmdline()]
    wait_for(lambda: "Listening" in server.output, 5, server)
    url = "http://" + re.search(r"Listening on (\S+)", server.output)[1]
    assert httpx.get(f"{url}/live", trust_env=False).status_code == 200
    health = httpx.get(f"{url}/health", trust_env=False)
    assert health.status_code == 503 and "checking the device" in health.text

    server.process.send_signal(number)
    assert exit_status(server) == 0, server
    assert_all_end(processes)
    assert sockets and not any(path.parent.exists() for path in sockets)


def test_sigkill_leaves_no_child_even_one_that_is_hung_and_no_folder(launch, cases):
    server = launch("--adapter-root", cases.folder)
    server.wait_until_ready()
    with under_load(server, cases) as load:
        children = descendants(server)
        folder = Path(child(server, "shard").cmdline()[-1]).parent
        child(server, "shard").suspend()
        server.process.kill()
        assert_all_end(children)
    assert load.broken and not folder.exists()


def test_sigterm_fails_readiness_lets_running_requests_finish_and_exits_0(launch, cases):
    server = launch("--adapter-root", cases.folder)
    server.wait_until_ready()
    children, shard = descendants(server), child(server, "shard")
    with under_load(server, cases) as load:
        shard.suspend()  # so that every client is sure to have a request in the server
        in_server = ["lorax_batch_current_size", "lorax_queue_length"]
        wait_for(lambda: sum(map(server.metric, in_server)) == len(load.threads), 30, server)
        answered = list(load.answered)
        server.process.terminate()
        wait_for(lambda: server.http.get("/health").status_code == 503, 10, server)
        shard.resume()
        server.process.wait(START_SECONDS)
    assert load.answered == [count + 1 for count in answered] and not load.failures()
    assert exit_status(server) == 0, server
    assert_all_end(children)


def test_a_cap_on_the_batch_lowers_the_limit_that_clients_are_told(launch):
    server = launch("--max-batch-total-tokens", 40, forked=True)
    server.wait_until_ready()
    [model] = server.http.get("/v1/models").json()["data"]
    assert (server.http.get("/info").json()["max_total_tokens"], model["max_model_len"]) == (40, 40)
    for tokens, status in [(39, 200), (40, 400)]:
        body = {"prompt": [5], "max_tokens": tokens, "ignore_eos": True}
        assert server.http.post("/v1/completions", json=body).status_code == status


def test_overriding_weights_are_the_ones_served(launch, cases, tmp_path):
    shutil.copytree(cases.base(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    root = ["--adapter-root", cases.folder]
    server = launch("--model-id", tmp_path / "model", "--weights-cache-override", cases.base(), *root, forked=True)
    server.wait_until_ready()
    case = cases["rank-16"]
    parameters = {"adapter_id": case.adapter, "max_new_tokens": len(case.tokens), "ignore_eos_token": True}
    assert token_ids(server.generate(case.prompt, **parameters)) == case.tokens


def test_a_second_launcher_serves_its_own_default_adapter_from_an_awkward_place(server, cases, tmp_path):
    """Beside the shared server, in a folder whose files would shadow imports, with a TMPDIR too long for a socket."""
    for module in ["random", "runpy", "torch", "lorax_server"]:
        (tmp_path / f"{module}.py").write_text("raise SystemExit('imported from the working directory')")
    (long := tmp_path / ("t" * 120)).mkdir()
    env = OFFLINE | {"TMPDIR": str(long), "HOSTNAME": "pod-7", "HF_TOKEN": "", "HF_HUB_CACHE": "", "DTYPE": ""}
    case = cases["rank-16"]
    flags = [*SMALL, "--adapter-id", case.adapter, "--json-output"]
    parameters = {"max_new_tokens": len(case.tokens), "ignore_eos_token": True}
    with serve(cases.base(), tmp_path / "cache", *flags, env=env, cwd=tmp_path) as second:
        assert token_ids(second.generate(case.prompt, **parameters)) == case.tokens
        assert token_ids(server.generate(case.prompt, **parameters)) != case.tokens
    assert all("level" in json.loads(line) for line in second.output.splitlines())
    assert server.http.get("/health").status_code == 200
