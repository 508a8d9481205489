"""Scenarios about staying up: a full server, many requests, and no false alarms."""

import re
import resource
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from statistics import median

from client import JSON, ROUTE, BenchmarkError, Client, Completion
from result import Result
from session import Session

STREAM_TOKENS = 7000  # more than a stream gets to while the probes are timed
ROUNDS = 5
WARNING = re.compile(r"steps are slow.*|.{,24} times this card's floor.*|.{,14} is costing throughput.*")


def crowd(run: Session) -> Iterator[Result]:
    """One thread does it all, so that no probe waits for the GIL."""
    server = run.server()
    client, limit = server.client, server.info["max_concurrent_requests"]
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    times: dict[str, list[float]] = {"/health": [], "/metrics": []}
    refusals = []
    with ExitStack() as stack:
        streams = []
        for _ in range(limit):
            connection = stack.enter_context(closing(client.connect()))
            connection.request("POST", ROUTE, run.request(None, 8, STREAM_TOKENS).body(), JSON)
            connection.sock.setblocking(False)
            streams.append(connection.sock)
        until_in_server(run, limit)
        for _ in range(run.shape.count(100)):
            discard_events(streams)
            refusals.append(is_turned_away(client, run.request(None, 8, 1)))
            for path, taken in times.items():
                began = time.perf_counter()
                client.get(path)
                taken.append((time.perf_counter() - began) * 1e3)
    until_in_server(run, 0)
    name = f"Requests beyond {limit:,} open streams that get 429 with Retry-After"
    yield Result(name, 100 * sum(refusals) / len(refusals), "%", 100, at_least=True, detail=f"of {len(refusals)}")
    for path, taken in times.items():
        yield Result(f"Slowest {path} meanwhile", max(taken), " ms", 100, detail=f"median {median(taken):.1f} ms")


def until_in_server(run: Session, requests: int) -> None:
    deadline = time.monotonic() + run.timeout
    while True:
        metrics = run.server().metrics()
        if (found := metrics["lorax_queue_length"] + metrics["lorax_batch_current_size"]) == requests:
            return
        if time.monotonic() > deadline:
            raise BenchmarkError(f"the server should have {requests} requests, and has {found:.0f}")
        time.sleep(0.05)


def discard_events(streams: list[socket.socket]) -> None:
    for stream in streams:
        with suppress(BlockingIOError):
            stream.recv(1 << 20)


def is_turned_away(client: Client, request: Completion) -> bool:
    with closing(client.connect()) as connection:
        connection.request("POST", ROUTE, request.body(), JSON)
        response = connection.getresponse()
        return response.status == 429 and response.getheader("Retry-After", "").isdigit()


def memory(run: Session) -> Iterator[Result]:
    """The prompts are too short for the prefix cache, which would otherwise be filling all the while."""
    server, requests = run.server(), run.shape.tokens(20_000) // ROUNDS
    sizes = []
    for _ in range(1 + ROUNDS):  # the first warms up
        server.bench([], "steady", requests=requests, prompt_tokens=8, new_tokens=2, repeats=1)
        sizes.append(resident_mebibytes(server.process.pid))
    name = f"Growth of the processes' memory over {ROUNDS * requests:,} requests"
    yield Result(name, sizes[-1] - sizes[0], " MiB", 16, detail=", ".join(f"{size:,.1f}" for size in sizes))


def resident_mebibytes(launcher: int) -> float:
    """With its children."""
    kibibytes = 0
    for path in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            fields = dict(re.findall(r"^(Pid|PPid|VmRSS):\s+(\d+)", path.read_text(errors="replace"), re.MULTILINE))
            if str(launcher) in (fields.get("Pid"), fields.get("PPid")):
                kibibytes += int(fields.get("VmRSS", 0))
    if not kibibytes:
        raise BenchmarkError("/proc does not show the server's memory")
    return kibibytes / 1024


def warnings(run: Session) -> Iterator[Result]:
    if not run.started:
        raise BenchmarkError("this scenario reads the logs of the others; choose some")
    found = [line for server in run.started for line in WARNING.findall(server.log.read_text(errors="replace"))]
    yield Result("Warnings about speed during the whole run", len(found), "", 0, detail="; ".join(found[:3]))
