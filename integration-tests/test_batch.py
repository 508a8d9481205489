"""`run-batch` and `lorax.launch`, each on a server of its own. launcher/tests/batch.rs has the bad files and faults."""

import json
import os
import subprocess
import sys

import httpx
import psutil
import pytest

import lorax

from .forking import forking_python
from .harness import OFFLINE, SMALL, launcher_path
from .processes import assert_all_end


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
