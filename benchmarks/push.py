"""How long a training loop waits for the first token of new weights, and whether their push fails any rollout."""

import json
import os
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path
from statistics import median

from client import BenchmarkError, Client
from reference import Adapter
from result import Result
from session import Session

NAME = "pushed"
PUSHES = 5
ROLLOUTS = 256
FILES = {"config": "adapter_config.json", "weights": "adapter_model.safetensors"}


def versions(run: Session) -> list[Adapter]:
    """Unlike those of any other scenario, so that no cache has them."""
    return [replace(adapter, name=f"{adapter.name}-{NAME}") for adapter in run.unseen(16, PUSHES)]


def send(client: Client, files: dict[str, bytes]) -> str:
    """Returns the version."""
    boundary, pieces = uuid.uuid4().hex, []
    for field, content in files.items():
        head = f'--{boundary}\r\nContent-Disposition: form-data; name="{field}"; filename="{FILES[field]}"\r\n\r\n'
        pieces += [head.encode(), content, b"\r\n"]
    pieces.append(f"--{boundary}--\r\n".encode())
    headers = {"Content-Type": f"multipart/form-data; boundary={boundary}"}
    with closing(client.connect()) as connection:
        connection.request("PUT", f"/adapters/{NAME}", pieces, headers | {"Content-Length": str(sum(map(len, pieces)))})
        response = connection.getresponse()
        text = response.read().decode()
    if response.status != 200:
        raise BenchmarkError(f"the push got {response.status}: {text}")
    return str(json.loads(text)["version"])


def files_of(run: Session, adapter: Adapter) -> dict[str, bytes]:
    return {field: (run.workspace.folder(adapter) / name).read_bytes() for field, name in FILES.items()}


def push_among_rollouts(run: Session, client: Client, files: dict[str, bytes]) -> Result:
    """Replaces the adapter that the rollouts name, once half of them have begun."""
    count, begun, failures = run.shape.count(ROLLOUTS), threading.Semaphore(0), []

    def roll_out(seed: int) -> float:
        sampling = {"temperature": 0.7, "seed": seed, "return_tokens_as_token_ids": True}
        request = replace(run.request(None, 16, run.shape.tokens(192)), adapter=NAME, sampling=sampling, logprobs=True)
        try:
            for index, _ in enumerate(client.stream(request)):
                if index == 0:
                    begun.release()
        except (BenchmarkError, HTTPException, OSError) as error:
            failures.append(str(error))
            begun.release()
        return time.perf_counter()

    with ThreadPoolExecutor(count) as pool:
        rollouts = [pool.submit(roll_out, seed) for seed in range(count)]
        for _ in range(count // 2):
            begun.acquire(timeout=client.timeout)
        send(client, files)
        pushed = time.perf_counter()
    detail = f"{sum(rollout.result() > pushed for rollout in rollouts)} of {count} ended after the push"
    return Result("Rollouts that a push fails", len(failures), "", 0, detail="; ".join([detail, *failures[:1]]))


def write_durably_ms(folder: Path, content: bytes) -> float:
    """What the disk alone asks of any push."""
    with tempfile.TemporaryFile(dir=folder) as file:
        began = time.perf_counter()
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        return (time.perf_counter() - began) * 1e3


def push(run: Session) -> Iterator[Result]:
    client = run.small_server().client
    os.sync()  # or else the pushes would wait for the weights that this run has just written
    totals, pushes = [], []
    for adapter in versions(run):
        files = files_of(run, adapter)
        request = replace(run.request(None, 8, 1), adapter=NAME)
        began = time.perf_counter()
        version = send(client, files)
        pushes.append((time.perf_counter() - began) * 1e3)
        totals.append((client.first_token(request).arrived - began) * 1e3)
        [listed] = [entry for entry in json.loads(client.get("/adapters"))["adapters"] if entry["id"] == NAME]
        if (listed["version"], listed["tier"]) != (version, "device"):
            raise BenchmarkError(f"version {version} was pushed and should have answered, but the server has {listed}")
    weights, trials = files["weights"], " ".join(f"{total:.0f}" for total in totals)
    detail = f"{len(weights) / 1e6:.1f} MB; trials {trials}; the push alone {median(pushes):.0f} ms, "
    detail += f"a plain write and fsync {write_durably_ms(run.workspace.root, weights):.0f}"
    yield Result("From the start of a push to its first token", median(totals), " ms", 400, detail=detail)
    yield push_among_rollouts(run, client, files_of(run, versions(run)[0]))
