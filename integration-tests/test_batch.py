"""`run-batch` and `lorax.launch`, each with a real server. launcher/tests/batch.rs has the bad files and faults."""

import json
import os
import runpy
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import psutil
import pytest

import lorax

from .forking import forking_python
from .harness import OFFLINE, SMALL, launcher_path, serve
from .processes import assert_all_end, child

Hub = runpy.run_path(str(Path(__file__).parents[1] / "server/tests/loader/hub_stand_in.py"))["Hub"]


@pytest.fixture
def environment(tmp_path):
    return OFFLINE | {"LORAX_PYTHON": forking_python(OFFLINE), "DEVICE": "cpu", "CACHE_DIR": str(tmp_path / "cache")}


def test_a_batch_starts_its_server_and_answers_as_peft_does(cases, environment, tmp_path):
    chosen = {case.name: case for case in cases.of("core") if case.adapter and not case.refuse_word}
    greedy = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    bodies = {
        name: {"model": case.adapter, "prompt": case.prompt_ids, "max_tokens": len(case.tokens), **greedy}
        for name, case in chosen.items()
    }
    bodies["slip"] = {"model": "tniy", "prompt": "a"}
    lines = [json.dumps({"custom_id": name, "url": "/v1/completions", "body": body}) for name, body in bodies.items()]
    (tmp_path / "in").write_text("\n".join(lines))
    command = [launcher_path(), "run-batch", "-i", tmp_path / "in", "-o", tmp_path / "out", "--model", cases.base()]
    command += ["--served-model-name", "tiny", "--adapter-root", cases.folder, *SMALL]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0 and "running the batch" in done.stdout, done.stdout + done.stderr

    results = {it["custom_id"]: it for it in map(json.loads, (tmp_path / "out").read_bytes().splitlines())}
    assert "Did you mean `tiny`?" in results.pop("slip")["error"]["message"]
    tokens = {name: it["response"]["body"]["choices"][0]["token_ids"] for name, it in results.items()}
    assert tokens == {name: case.tokens for name, case in chosen.items()} != {}


def test_a_dead_loader_and_a_hub_that_is_down_fail_no_line(cases, tmp_path):
    adapter = Path(cases["rank-16"].adapter)
    models = {f"{kind} {n}": model for n in range(20) for kind, model in [("local", str(adapter)), ("hub", "org/a")]}
    with (tmp_path / "in").open("w") as file:
        for name, model in models.items():
            body = {"model": model, "prompt": "a", "max_tokens": 1}
            print(json.dumps({"custom_id": name, "url": "/v1/completions", "body": body}), file=file)

    def run(*flags):
        command = [launcher_path(), "run-batch", "-i", tmp_path / "in", "-o", tmp_path / "out", "--url", server.url]
        done = subprocess.run([*command, *flags], capture_output=True, text=True)
        results = [json.loads(line) for line in (tmp_path / "out").read_bytes().splitlines()]
        assert [it["error"] for it in results if it["error"]] == []
        return done.returncode, done.stdout + done.stderr, sorted(it["custom_id"] for it in results)

    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        hub.push("org/a", {file.name: file.read_bytes() for file in adapter.iterdir()}, statuses=[503] * 1000)
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path / "hub")}
        with serve(cases.base(), tmp_path / "cache", "--adapter-root", cases.folder, *SMALL, env=env) as server:
            refused = server.post("a", adapter_id="org/a")
            assert (refused.status_code, refused.headers.get("retry-after")) == (424, "1")
            status, _, ids = run("--timeout", "3")
            assert status == 1 and not any(name.startswith("hub") for name in ids)

            hub.repos["org/a"].statuses.clear()
            child(server, "loader").kill()
            status, log, ids = run()
            assert (status, ids) == (0, sorted(models)) and "the loader stopped" in log, log
        hub.shutdown()


def test_launch_gives_a_private_server_and_stops_it(cases, environment, monkeypatch):
    for name, value in (environment | {"LORAX_HOSTNAME": "0.0.0.0", "HTTP_PROXY": "http://127.0.0.1:0"}).items():
        monkeypatch.setenv(name, value)
    case = next(case for case in cases.of("core") if case.adapter and not case.refuse_word)
    with lorax.launch(cases.base(), pool_memory="32MiB", host_cache_size="16MiB") as client:
        client.push_adapter("mine", case.adapter)
        prompts = [case.prompt, [{"role": "user", "content": "Hello"}]]
        text, chat = client.generate_many(prompts, adapter_id="mine", max_new_tokens=2)
        assert text.adapter_version == chat.adapter_version == client.list_adapters()[0].version
        assert httpx.get(f"{client.base_url}/v1/models", trust_env=False).status_code == 401
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{client.base_url}/health", trust_env=False)


def test_a_launched_server_ends_with_a_program_that_is_killed(cases, environment, tmp_path):
    script = "import sys, lorax\nwith lorax.launch(sys.argv[1], pool_memory='32MiB'): sys.stdin.read()"
    command, variables = [sys.executable, "-c", script, cases.base()], os.environ | environment
    variables["TMPDIR"] = str(tmp_path)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, env=variables) as program:
        assert any(b"Listening" in line for line in program.stderr)
        [launcher] = psutil.Process(program.pid).children()
        program.kill()
    assert_all_end([launcher])
