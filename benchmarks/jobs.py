"""Work with no reader waiting on each token: many classifiers at once, and a batch file."""

import json
import random
import struct
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median

from client import BenchmarkError
from launch import SIZES, Server, launcher_path
from reference import RANK_16, Adapter, Workspace
from result import Result
from session import Session

LABELS = 8
TEXT_TOKENS, TEXTS, CLIENTS = 128, 1024, 256
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def job_adapters(run: Session) -> list[Adapter]:
    return RANK_16[: max(run.shape.count(len(RANK_16)), 2)]


def classifier_of(workspace: Workspace, adapter: Adapter) -> str:
    """The adapter's LoRA under a random head of its own. Returns its id."""
    source, folder = workspace.folder(adapter), workspace.adapter_root / f"classifier-{adapter.name}"
    if not (folder / CONFIG).exists():
        folder.mkdir(exist_ok=True)
        content, hidden = memoryview((source / WEIGHTS).read_bytes()), workspace.shape.hidden
        start = 8 + int.from_bytes(content[:8], "little")
        header, size, draw = json.loads(bytes(content[8:start])), len(content) - start, random.Random(adapter.name)
        head = struct.pack(f"<{LABELS * hidden}f", *(draw.gauss(0, hidden**-0.5) for _ in range(LABELS * hidden)))
        entry = {"dtype": "F32", "shape": [LABELS, hidden], "data_offsets": [size, size + len(head)]}
        text = json.dumps(header | {"base_model.model.score.weight": entry}).encode()
        text += b" " * (-len(text) % 8)
        with (folder / WEIGHTS).open("wb") as file:
            file.writelines([len(text).to_bytes(8, "little"), text, content[start:], head])
        (folder / CONFIG).write_text(json.dumps(json.loads((source / CONFIG).read_text()) | {"task_type": "SEQ_CLS"}))
    return str(folder)


def texts_per_second(server: Server, models: Sequence[str], count: int) -> float:
    """Each request has one new text, and the models take turns, so every step holds all of them."""
    shape = server.workspace.shape
    requests = (
        {"model": models[n % len(models)], "input": server.new_prompt(shape.tokens(TEXT_TOKENS))} for n in range(count)
    )
    bodies, clients = iter([json.dumps(request) for request in requests]), shape.count(CLIENTS)

    def send(_: int) -> None:
        with closing(server.client.connect()) as connection:
            for body in bodies:
                connection.request("POST", "/classify", body, {"Content-Type": "application/json"})
                response = connection.getresponse()
                answer = response.read()
                if response.status != 200 or json.loads(answer)["data"][0]["num_classes"] != LABELS:
                    raise BenchmarkError(f"/classify gave {response.status}: {answer[:300]!r}")

    with ThreadPoolExecutor(clients) as pool:
        began = time.perf_counter()
        list(pool.map(send, range(clients)))
        return count / (time.perf_counter() - began)


def classifiers(run: Session) -> Iterator[Result]:
    with ThreadPoolExecutor(8) as pool:
        models = list(pool.map(lambda adapter: classifier_of(run.workspace, adapter), job_adapters(run)))
    server, count = run.server(), run.shape.count(TEXTS)
    texts_per_second(server, models, len(models))  # loads them
    trials = [[texts_per_second(server, some, count) for some in (models[:1], models)] for _ in range(run.repeats)]
    one, many = map(median, zip(*trials, strict=True))
    name = f"Texts a second on {len(models)} classifiers, over that on one"
    yield Result(name, many / one, "x", 0.9, at_least=True, detail=f"{many:,.0f} against {one:,.0f}")


def crowd_lines(run: Session, server: Server) -> Iterator[str]:
    """With the lengths that loadgen/src/workload.rs gives the `crowd` workload."""
    requests, _, prompt_tokens, new_tokens = SIZES["crowd"]
    models = run.workspace.ids(job_adapters(run))
    for n in range(run.shape.count(requests)):
        prompt = max((64 + 389 * n % 257) * run.shape.tokens(prompt_tokens) // 192, 1)
        new = max((64 + 101 * n % 129) * run.shape.tokens(new_tokens) // 128, 1)
        body = {"model": models[n % len(models)], "prompt": server.new_prompt(prompt), "max_tokens": new}
        body |= {"temperature": 0, "ignore_eos": True}
        yield json.dumps({"custom_id": n, "url": "/v1/completions", "body": body})


def batch_tokens_per_second(run: Session, server: Server) -> float:
    """From the start of the command to its exit."""
    with tempfile.TemporaryDirectory(dir=run.workspace.root) as folder:
        requests, results = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        requests.write_text("\n".join(crowd_lines(run, server)))
        url, began = f"http://{server.client.host}:{server.client.port}", time.perf_counter()
        command = [str(launcher_path()), "run-batch", "-i", str(requests), "-o", str(results), "--url", url]
        done = subprocess.run([*command, "--timeout", str(run.timeout)], capture_output=True, text=True)
        seconds = time.perf_counter() - began
        lines = [] if done.returncode else [json.loads(line) for line in results.read_text().splitlines()]
    if failures := [line["error"] for line in lines if line["error"]] if lines else [done.stdout + done.stderr]:
        raise BenchmarkError(f"`lorax-launcher run-batch` failed: {failures[0]}")
    return float(sum(line["response"]["body"]["usage"]["completion_tokens"] for line in lines) / seconds)


def batch_file(run: Session) -> Iterator[Result]:
    server = run.server()
    [crowd] = server.bench(job_adapters(run), "crowd", repeats=run.repeats)
    rate = median(batch_tokens_per_second(run, server) for _ in range(run.repeats))
    detail = f"{rate:,.0f} tokens/s against {crowd['figure']:,.0f}, on {len(job_adapters(run))} adapters"
    yield Result("Throughput of run-batch, over the crowd workload's", rate / crowd["figure"], "x", 0.95, True, detail)
