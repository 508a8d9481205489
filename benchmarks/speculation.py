"""What speculation gains, with the acceptance set by passing the known answer as `prediction`, some tokens replaced.

Random weights fall into loops, and an adapter's history remembers an answer. So that only the prediction is of use, the
requests sample at temperature 1, and each trial has a `cache_salt` of its own.
"""

import json
import random
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from client import JSON, BenchmarkError, Completion
from launch import Server
from reference import RANK_16
from result import Result
from session import Session

ADAPTERS = RANK_16[:8]
BLOCK_TOKENS = 64  # a multiple of every model's block, so that all of a prompt but its last token is cached


class Batch(NamedTuple):
    requests: int
    adapters: int = 1
    context: int = 512


# The share of the prediction's tokens that are replaced, and the least gain.
CASES = {
    "Batch 1, every draft right": (Batch(1), 0.0, 4.0),
    "Batch 1, one token in five replaced": (Batch(1), 0.2, 2.3),
    "Batch 8 on eight adapters, one in five replaced": (Batch(8, adapters=8), 0.2, 2.0),
    "Batch 1 at 8,000 tokens of context, one in five replaced": (Batch(1, context=8000), 0.2, 1.8),
    "Batch 1, all drafts wrong": (Batch(1), 1.0, 0.98),
    "Batch 32, all drafts wrong": (Batch(32), 1.0, 0.98),
    "Batch 256, all drafts wrong": (Batch(256, context=128), 1.0, 0.98),
}


def replaced(answer: list[int], places: list[int]) -> list[int]:
    """The answer, with another token in each of these places."""
    wrong = set(places)
    return [abs(token - 1) if place in wrong else token for place, token in enumerate(answer)]


def predicting(request: Completion, tokens: list[int]) -> Completion:
    return replace(request, sampling=request.sampling | {"prediction": {"type": "content", "content": tokens}})


def requests_of(run: Session, batch: Batch) -> list[Completion]:
    prompt_tokens = max(run.shape.tokens(batch.context) // BLOCK_TOKENS, 1) * BLOCK_TOKENS + 1
    count = batch.requests if batch.requests <= len(ADAPTERS) else run.shape.count(batch.requests)
    new_tokens, sampling = max(run.shape.tokens(256), 32), {"temperature": 1, "stream": False, "return_token_ids": True}
    requests = []
    for seed in range(count):
        prompt = random.Random(seed).choices(range(10, run.shape.prompt_vocab), k=prompt_tokens)
        adapter = run.workspace.id(ADAPTERS[seed % batch.adapters])
        requests.append(Completion(adapter, prompt, new_tokens, sampling | {"seed": seed}))
    return requests


def answer_together(server: Server, requests: list[Completion]) -> tuple[float, list[list[int]]]:
    """Gives the seconds that they took, and their answers. One thread sends all, so they start within milliseconds."""
    with ExitStack() as stack:
        calls = [(stack.enter_context(closing(server.client.connect())), it.route, it.body()) for it in requests]
        began = time.perf_counter()
        for connection, route, body in calls:
            connection.request("POST", route, body, JSON)
        bodies = [connection.getresponse().read() for connection, *_ in calls]
        seconds = time.perf_counter() - began
    answers = [json.loads(body) for body in bodies]
    if failed := next((answer for answer in answers if "choices" not in answer), None):
        raise BenchmarkError(f"a request failed: {failed}")
    return seconds, [answer["choices"][0]["token_ids"] for answer in answers]


def decode(server: Server, requests: list[Completion], repeats: int) -> tuple[float, list[list[int]]]:
    """Gives the median tokens/s after cached prompts, and the answers."""
    trials = []
    for _ in range(repeats):
        salted = [replace(it, sampling=it.sampling | {"cache_salt": uuid.uuid4().hex}) for it in requests]
        answer_together(server, [replace(request, new_tokens=1) for request in salted])
        trials.append(answer_together(server, salted))
    answers = trials[0][1]
    if any(later != answers for _, later in trials):
        raise BenchmarkError("the answers differ between trials")
    return sum(map(len, answers)) / median(seconds for seconds, _ in trials), answers


def speculation(run: Session) -> Iterator[Result]:
    batches = {batch: requests_of(run, batch) for batch, *_ in CASES.values()}
    without = {batch: decode(run.server(), requests, run.repeats) for batch, requests in batches.items()}
    server, rng = run.server(speculation=True), random.Random(0)
    for name, (batch, share, least) in CASES.items():
        plain_speed, known = without[batch]
        predictions = [replaced(it, rng.sample(range(len(it)), round(share * len(it)))) for it in known]
        before = server.metrics()
        speed, answers = decode(server, list(map(predicting, batches[batch], predictions)), run.repeats)
        if answers != known:
            raise BenchmarkError(f"speculation changed an answer, in the case: {name}")
        counted = {series: value - before[series] for series, value in server.metrics().items()}
        accepted, rejected = (counted[f"lorax_adapter_{kind}_draft_tokens_total"] for kind in ("accepted", "rejected"))
        steps = counted["lorax_steps_total"]
        detail = f"{speed:,.0f} tokens/s against {plain_speed:,.0f}; {accepted:.0f} drafts accepted and {rejected:.0f} "
        detail += f"rejected in {steps:.0f} steps, of {counted['lorax_step_device_seconds_total'] / steps * 1e3:.2f} ms"
        yield Result(f"{name}, over speculation off", speed / plain_speed, "x", least, at_least=True, detail=detail)
