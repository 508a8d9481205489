"""The manual's command lines, each of which starts a program. test_manual.py has its links and requests."""

import json
import re
import shlex
import socket
from contextlib import contextmanager

import pytest

from ..harness import serve
from ..manual import ROOT, commands
from .conftest import MODEL

PIRATE = "./examples/adapters/pirate"
TOOLS = {shlex.split(command.text)[1]: command for command in commands("tool")}
SERVERS = commands("server")
EXAMPLES = "examples/README.md"  # its server is started for the training loop


@contextmanager
def started(command, folder):
    """With its own flags, but on a free port, with little memory, and with no other service to reach."""
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        text = re.sub(r"localhost:\d+", f"127.0.0.1:{unheard.getsockname()[1]}", command.text)
        text = text.replace("lorax-launcher serve ", "lorax-launcher --model ")  # the harness's flags come first
        flags = [*shlex.split(text)[1:], "--port", "0", "--pool-memory", "256MiB", "--host-cache-size", "64MiB"]
        with serve(MODEL, folder, *flags, cwd=ROOT, env={"XDG_STATE_HOME": str(folder)}) as server:
            yield server


def test_each_tool_has_a_test_below():
    assert sorted(TOOLS) == ["bench", "doctor", "examples/train_live.py", "inspect", "run-batch"]
    assert len(TOOLS) == len(commands("tool"))


@pytest.mark.parametrize("command", [it for it in SERVERS if it.page != EXAMPLES], ids=lambda command: command.page)
def test_each_server_starts_and_serves_an_adapter(command, tmp_path):
    with started(command, tmp_path) as server:
        answer = server.generate("Who are you?", adapter_id=PIRATE, apply_chat_template=True, max_new_tokens=2)
    assert answer["generated_text"].startswith("Arr")


def test_the_training_loop_leaves_its_adapter_on_the_server(tmp_path):
    loop = TOOLS["examples/train_live.py"]
    [command] = [it for it in SERVERS if it.page == EXAMPLES]
    with started(command, tmp_path) as server:
        assert loop.run(server.url, f"--url {server.url} --steps 1").startswith("version ")
        assert server.post("Hello", adapter_id="shout", max_new_tokens=1).status_code == 200


def test_inspect_prints_what_is_shown():
    assert TOOLS["inspect"].run("") == TOOLS["inspect"].shown


def test_the_doctor_runs(tmp_path):
    assert "torch" in TOOLS["doctor"].run("", CACHE_DIR=str(tmp_path))


def test_bench_measures_each_mix(smol):
    sizes = "--workloads burst --prompt-tokens 8 --new-tokens 2 --requests 2 --repeats 1"
    table = TOOLS["bench"].run(smol.url, sizes, API_KEY=smol.api_key)
    assert all(mix in table for mix in ("base", "pirate", "both"))


def test_the_example_batch_is_answered(smol, tmp_path):
    TOOLS["run-batch"].run("", f"--url {smol.url} -o {tmp_path}/out", API_KEY=smol.api_key)
    results = {it["custom_id"]: it for it in map(json.loads, (tmp_path / "out").read_bytes().splitlines())}
    assert [it["error"] for it in results.values()] == [None] * 3
    assert results["pirate-1"]["response"]["body"]["choices"][0]["message"]["content"].startswith("Arr")
