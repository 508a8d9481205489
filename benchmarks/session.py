"""The one server that a run has at a time, started when a measurement needs it."""

import random
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from http.client import HTTPException
from pathlib import Path

from client import BenchmarkError, Client, Completion
from launch import Server
from reference import Adapter, Workspace
from shapes import Shape

UNSEEN_PREFIX = "unseen-"
PROBE_SECONDS = 15
MOST_FAILURES = 2

Setup = tuple[tuple[str, ...], bool]  # a server's flags, and whether it speculates


@dataclass
class Session:
    workspace: Workspace
    out: Path
    extra_flags: Sequence[str]
    repeats: int
    timeout: int
    started: list[Server] = field(default_factory=list)
    _setup: Setup | None = None  # of the last server, if it is running
    _failures: dict[Setup, int] = field(default_factory=dict)
    _run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:8])

    @property
    def shape(self) -> Shape:
        return self.workspace.shape

    def server(self, *flags: str, speculation: bool = False) -> Server:
        if self._setup != (setup := (flags, speculation)):
            if self._failures.get(setup, 0) >= MOST_FAILURES:
                raise BenchmarkError("skipped, because its server keeps failing")
            self.stop()
            log = self.out / f"server-{len(self.started) + 1}.log"
            try:
                self.started.append(Server(self.workspace, [*flags, *self.extra_flags], log, self.timeout, speculation))
            except BenchmarkError:
                self._failures[setup] = MOST_FAILURES
                raise
            self._setup = setup
        return self.started[-1]

    def small_server(self) -> Server:
        """One whose pool and host cache fill in seconds, and whose disk cache holds every adapter of a run."""
        pool, host, disk = map(self.shape.memory, (8, 4, 24))
        updates = ["--allow-adapter-updates", "--state-dir", str(self.workspace.root / "state")]
        return self.server("--pool-memory", pool, "--host-cache-size", host, "--disk-cache-size", disk, *updates)

    def stop(self) -> None:
        if self._setup is not None:
            self._setup = None
            self.started[-1].stop()

    def recover(self) -> None:
        """After a failure: drops a server that no longer answers, so that the next measurement gets a new one."""
        if self._setup is None:
            return
        server = self.started[-1]
        try:
            Client(server.client.host, server.client.port, PROBE_SECONDS).first_token(self.request(None, 8, 2))
        except (BenchmarkError, HTTPException, OSError):
            print(f"The server no longer answers. {server.log_tail()}", flush=True)
            self._failures[self._setup] = self._failures.get(self._setup, 0) + 1
            self.stop()

    def request(self, adapter: Adapter | None, prompt_tokens: int, new_tokens: int) -> Completion:
        """With a prompt that has not been sent before."""
        prompt = random.choices(range(10, self.shape.prompt_vocab), k=prompt_tokens)
        return Completion(self.workspace.id(adapter), prompt, new_tokens)

    def unseen(self, rank: int, count: int) -> list[Adapter]:
        """Adapters that are new in each run, and so in no cache."""
        return [Adapter(f"{UNSEEN_PREFIX}{self._run_id}-r{rank}-{index}", rank) for index in range(count)]
