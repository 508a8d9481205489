"""Starts the real server, reads its gauges, and points `lorax-launcher bench` at it."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from client import BenchmarkError, Client, Completion
from reference import Adapter, Workspace

READY = re.compile(r"Ready at http://([\w.]+):(\d+)\D")
START_SECONDS = 900
STOP_SECONDS = 20
GAUGE_TOKENS = 8  # that a request may generate before the gauges are read
# The load generator's defaults, which a small shape scales down: requests, clients, prompt tokens and new tokens.
SIZES = {
    "prefill": (32, 32, 512, 1),
    "decode": (32, 32, 512, 64),
    "burst": (64, 64, 512, 128),
    "steady": (256, 64, 512, 128),
    "crowd": (512, 256, 192, 128),
    "chat": (64, 64, 256, 128),
    "rollout": (256, 256, 256, 256),
}

Row = dict[str, Any]
"""A row of `lorax-launcher bench --json`."""


def step_ms(row: Row) -> float:
    """A decode row's step, free of the noise of subtracting its prefill."""
    if not row["full_batch_gap_ms"]:
        raise BenchmarkError(f"the {row['requests']} streams never ran all at once, so they show no full step")
    return float(row["full_batch_gap_ms"])


def launcher_path() -> Path:
    path = Path(os.environ.get("LORAX_LAUNCHER") or Path(sys.executable).with_name("lorax-launcher")).absolute()
    if not path.is_file():
        sys.exit(f"There is no {path}; run `pip install .` with this Python, or set LORAX_LAUNCHER.")
    return path


def exit_on_sigterm() -> None:
    """Lets `finally` blocks stop the server when a time limit ends the run."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))


class Server:
    """Ready once constructed. Its flags are the defaults, but for where things are and `flags`.

    Speculation is off unless it is asked for, since random weights fall into loops, which flatter any drafter.
    """

    def __init__(
        self, workspace: Workspace, flags: Sequence[str], log: Path, timeout: int, speculation: bool = False
    ) -> None:
        self.workspace, self.log, self.timeout = workspace, log, timeout
        command = [str(launcher_path()), "--model-id", workspace.model_id, "--hostname", "127.0.0.1", "--port", "0"]
        command += ["--adapter-root", str(workspace.adapter_root), "--cache-dir", str(workspace.root / "cache")]
        command += ["--quantize", workspace.shape.quantize] if workspace.shape.quantize else []
        flags = flags if speculation else ["--speculative-tokens", "0", *flags]
        keys = ("API_KEY", "VLLM_API_KEY", "ADMIN_KEY")
        environment = {name: value for name, value in os.environ.items() if name not in keys}
        print(f"Starting the server with {' '.join(flags) or 'default flags'}; its log is {log}", flush=True)
        self.started_at = time.time()
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [*command, *flags], stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
            )
        try:
            self.client = Client(*self._wait_for_address(), timeout)
            self.ready_at = time.time()
            self.info: dict[str, Any] = json.loads(self.client.get("/info"))
        except BaseException:
            self.stop()
            raise
        print(f"Ready in {self.ready_at - self.started_at:.1f} s on {self.info['device_name']}", flush=True)

    def _wait_for_address(self) -> tuple[str, int]:
        while not (ready := READY.search(self.log.read_text(errors="replace"))):
            if self.process.poll() is not None or time.time() > self.started_at + START_SECONDS:
                raise BenchmarkError(f"the server did not start. {self.log_tail()}")
            time.sleep(0.05)
        return ready[1], int(ready[2])

    def log_tail(self) -> str:
        return f"Its log ends:\n{self.log.read_text(errors='replace')[-3000:]}"

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    @property
    def on_cpu(self) -> bool:
        return bool(self.info["model_device_type"] == "cpu")

    @property
    def element_bytes(self) -> int:
        return 4 if self.info["model_dtype"].endswith("float32") else 2

    @property
    def pool_pages(self) -> int:
        return int(self.info["pool_bytes"] // self.info["page_bytes"])

    def new_prompt(self, tokens: int) -> list[int]:
        return random.choices(range(10, self.workspace.shape.prompt_vocab), k=tokens)

    def wait_until_idle(self) -> None:
        """A client that has left keeps its request running for a moment."""
        deadline = time.monotonic() + self.timeout
        while (metrics := self.metrics())["lorax_queue_length"] + metrics["lorax_batch_current_size"]:
            if time.monotonic() > deadline:
                raise BenchmarkError("the server still has requests, though every client has left")
            time.sleep(0.01)

    def pages_held(self, tokens: int) -> int:
        """By a request that is decoding at about this length. Windows and recurrent state make it no simple product."""
        self.wait_until_idle()
        prompt = self.new_prompt(max(tokens - GAUGE_TOKENS, 1))
        new_tokens = min(self.info["max_total_tokens"] - len(prompt), 512)
        with closing(self.client.stream(Completion(None, prompt, new_tokens))) as events:
            next(events), next(events)
            metrics = self.metrics()
        self.wait_until_idle()
        if metrics["lorax_batch_current_size"] != 1:
            raise BenchmarkError("the request had ended before its pages were counted")
        return int(metrics['lorax_pool_pages{holds="kv"}'])

    def tokens_computed(self, request: Completion) -> int:
        self.wait_until_idle()
        before = self.metrics()["lorax_step_tokens_total"]
        self.client.first_token(request)
        self.wait_until_idle()
        return int(self.metrics()["lorax_step_tokens_total"] - before)

    def prefix_grain(self) -> int:
        """The most that a repeated prompt computes again: a block, or a chunk of a delta net's scan."""
        request = Completion(None, self.new_prompt(256), 1)
        self.client.first_token(request)
        return self.tokens_computed(request)

    def listing(self, adapter: Adapter) -> dict[str, Any]:
        """The adapter's entry in `GET /adapters`."""
        entries: list[dict[str, Any]] = json.loads(self.client.get("/adapters"))["adapters"]
        for entry in entries:
            if entry["id"] == self.workspace.id(adapter):
                return entry
        raise BenchmarkError(f"GET /adapters does not list {self.workspace.id(adapter)}")

    def metrics(self) -> dict[str, float]:
        """Each series as it is spelt, and each name as the sum of its series. Absent counters are zero."""
        values = Counters()
        for name, labels, value in re.findall(r"^(\w+)(\{.*\})? (\S+)$", self.client.get("/metrics"), re.MULTILINE):
            values[name] += float(value)
            if labels:
                values[name + labels] = float(value)
        return values

    def bench(self, adapters: Sequence[Adapter], workload: str, **flags: object) -> list[Row]:
        """Runs one workload on one mix. A keyword is a flag of `lorax-launcher bench`."""
        shape = self.workspace.shape
        requests, clients, prompt_tokens, new_tokens = SIZES[workload]
        settings = {
            "url": f"http://{self.client.host}:{self.client.port}",
            "model": self.info["model_id"],
            "workloads": workload,
            "vocab_size": shape.prompt_vocab,
            "prompt_tokens": shape.tokens(prompt_tokens),
            "new_tokens": shape.tokens(new_tokens),
            "requests": shape.count(requests),
            "clients": shape.count(clients),
            "timeout": self.timeout,
            "json": "-",
        }
        command = [str(launcher_path()), "bench"]
        for name, value in (settings | flags).items():
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            if value is not False:
                command += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
        with tempfile.NamedTemporaryFile("w") as mix:
            if adapters:
                print(*self.workspace.ids(adapters), sep="\n", file=mix, flush=True)
                command += ["--no-base", "--mix", f"mix=@{mix.name}"]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise BenchmarkError(f"`lorax-launcher bench` failed:\n{done.stderr[-2000:]}")
        rows: list[Row] = json.loads(done.stdout)["rows"]
        return rows


class Counters(dict[str, float]):
    def __missing__(self, name: str) -> float:
        return 0.0
