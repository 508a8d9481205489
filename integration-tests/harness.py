"""Starts the real `lorax-launcher` and talks to it over HTTP."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from .forking import forking_python

START_SECONDS = 400
READY = re.compile(r"Ready at (http://[\w.\[\]:]+:\d+)")
DEVICE_FLAGS = {
    "cpu": ["--device", "cpu"],
    "cuda": ["--device", "cuda", "--dtype", "bfloat16"],
    "float16": ["--device", "cuda", "--dtype", "float16"],
    "turing": ["--device", "cuda"],  # whatever the card is, the shards take it for one
}
SMALL = ["--pool-memory", "32MiB", "--host-cache-size", "16MiB"]
OFFLINE = {"HF_HUB_OFFLINE": "1"}
LAUNCHERS_VARIABLES = {"LOG_LEVEL", "XDG_STATE_HOME"}  # no library reads these as it is imported


def launcher_path() -> Path:
    path = Path(os.environ.get("LORAX_LAUNCHER") or Path(sys.executable).with_name("lorax-launcher")).absolute()
    assert path.is_file(), f"there is no {path}; install the package, or set LORAX_LAUNCHER"
    return path


@dataclass(frozen=True)
class Case:
    """A record of adapter_cases.py, with absolute paths."""

    name: str
    tier: str
    base: Path
    adapter: str | None
    prompt: str
    prompt_ids: list[int]
    tokens: list[int]
    logprobs: list[float]
    refuse_word: str | None


class Cases:
    def __init__(self, folder: Path):
        self.folder = folder
        self.all = [
            Case(**row | {"base": folder / row["base"], "adapter": row["adapter"] and str(folder / row["adapter"])})
            for row in json.loads((folder / "cases.json").read_text())
        ]

    def __getitem__(self, name: str) -> Case:
        return {case.name: case for case in self.all}[name]

    def base(self, name: str = "llama") -> Path:
        return self.folder / "bases" / name

    def of(self, tier: str, base: str = "llama") -> list[Case]:
        chosen = [case for case in self.all if case.tier == tier and case.base.name == base]
        assert chosen, f"there is no {tier} case on {base}"
        return chosen


class Server:
    """A launcher process. `output` is all that it has printed so far, on either stream."""

    forked = False

    def __init__(self, arguments, env=None, cwd=None):
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        if python := environment.get("LORAX_PYTHON"):
            environment["LORAX_PYTHON"] = os.path.abspath(python)  # the server may start in another directory
        self.process = subprocess.Popen(
            [launcher_path(), *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment | (env or {}),
            cwd=cwd,
            text=True,
            errors="replace",
        )
        self.output = ""
        self.http = httpx.Client(timeout=180, trust_env=False, limits=httpx.Limits(max_connections=None))
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self.output += line

    def wait_until_ready(self):
        wait_for(lambda: READY.search(self.output) or self.process.poll() is not None, START_SECONDS, self)
        if not (ready := READY.search(self.output)):
            self._reader.join(5)
            raise AssertionError(f"the launcher exited with {self.process.returncode}:\n{self.output}")
        self.url = self.http.base_url = ready[1]

    def stop(self):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
        self._reader.join(5)

    def post(self, prompt: str, **parameters) -> httpx.Response:
        return self.http.post("/generate", json={"inputs": prompt, "parameters": parameters})

    def generate(self, prompt: str, **parameters) -> dict:
        """The body of a successful `/generate`, with details."""
        response = self.post(prompt, details=True, **parameters)
        assert response.status_code == 200, f"{response.text}\n{self}"
        return response.json()

    def stream(self, prompt: str, **parameters) -> Iterator[dict]:
        """The events of `/generate_stream`. Closing the iterator drops the connection."""
        body = {"inputs": prompt, "parameters": parameters}
        with self.http.stream("POST", "/generate_stream", json=body) as response:
            assert response.status_code == 200, response.read()
            assert response.headers["content-type"].startswith("text/event-stream")
            for line in response.iter_lines():
                if line.startswith("data:"):
                    yield json.loads(line.removeprefix("data:"))

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the series of `name` that have these labels."""
        series = re.findall(rf"^{name}(\{{.*\}})? (\S+)$", self.http.get("/metrics").text, re.MULTILINE)
        return sum(float(value) for has, value in series if all(f'{k}="{v}"' in has for k, v in labels.items()))

    def __str__(self):
        return f"the launcher's last output:\n{self.output[-4000:]}"


def python_running(script: str, folder: Path) -> str:
    """A value for LORAX_PYTHON that hands the launcher's arguments to one of the scripts here."""
    python = folder / "python"
    python.write_text(f"#!/bin/sh\nexec '{sys.executable}' -u '{Path(__file__).with_name(script)}' \"$@\"\n")
    python.chmod(0o755)
    return str(python)


@contextmanager
def serve(model, cache_dir: Path, *flags, device="cpu", env=None, cwd=None, forked=True) -> Iterator[Server]:
    """A server that is ready, on a free port of the loopback interface.

    On the CPU, and with no variables for them, its children are forked from a Python that has done their imports.
    A test that looks at them as processes passes `forked=False`.
    """
    for_children = {name: value for name, value in (env or {}).items() if name not in LAUNCHERS_VARIABLES}
    forked = forked and device == "cpu" and for_children.keys() <= {*OFFLINE}
    if forked:
        env = (env or {}) | {"LORAX_PYTHON": forking_python(for_children)}
    where = ["--port", "0", "--hostname", "127.0.0.1", "--cache-dir", cache_dir]
    with tempfile.TemporaryDirectory() as folder:
        if device == "turing":
            env = (env or {}) | {"LORAX_PYTHON": python_running("turing_python.py", Path(folder))}
        server = Server(["--model-id", model, *where, "--poison-freed-pages", *DEVICE_FLAGS[device], *flags], env, cwd)
        server.forked = forked
        try:
            server.wait_until_ready()
            yield server
        finally:
            server.stop()


def wait_for(condition: Callable[[], object], seconds: float, context: object = ""):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s; {context}"
        time.sleep(0.05)


def token_ids(answer: dict) -> list[int]:
    return [token["id"] for token in answer["details"]["tokens"]]


def logprobs(answer: dict) -> list[float]:
    return [token["logprob"] for token in answer["details"]["tokens"]]
