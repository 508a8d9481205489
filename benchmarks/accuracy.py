"""How far our logprobs are from those of transformers in float32, beside how far its own bfloat16 is."""

import json
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from client import BenchmarkError, Client, Completion
from reference import RANK_16
from result import Result
from session import Session

REQUESTS, PROMPT_TOKENS, NEW_TOKENS = 8, 768, 256


def scored(client: Client, request: Completion) -> tuple[list[int], list[float]]:
    """The prompt and the answer, and the logprob of each of their tokens but the first."""
    tokens = [event.token for event in client.stream(request)]
    of_prompt = tokens[0].logprobs[1 : len(request.prompt)]
    return request.prompt + [token.id for token in tokens], of_prompt + [token.logprobs[0] for token in tokens]


def mean_error(found: list[list[float]], exact: list[list[float]], span: slice) -> float:
    rows = zip(found, exact, strict=True)
    return fmean(abs(one - other) for row, right in rows for one, other in zip(row[span], right[span], strict=True))


def accuracy(run: Session) -> Iterator[Result]:
    """Answers are sampled, since greedy ones would favour the tokens that we overrate."""
    if run.shape.quantised:
        raise BenchmarkError("it needs a --shape that is not quantised")
    server, length, new_tokens = run.server(), run.shape.tokens(PROMPT_TOKENS), run.shape.tokens(NEW_TOKENS)
    adapters, texts, ours = {"no adapter": None, "a rank-16 adapter": RANK_16[0]}, {}, {}
    for name, adapter in adapters.items():
        draws = [{"temperature": 1, "seed": seed, "echo": True} for seed in range(REQUESTS)]
        requests = [replace(run.request(adapter, length, new_tokens), sampling=it, logprobs=True) for it in draws]
        with ThreadPoolExecutor(REQUESTS) as pool:
            answers = list(pool.map(scored, [server.client] * REQUESTS, requests))
        texts[name], ours[name] = [text for text, _ in answers], [logprobs for _, logprobs in answers]
    run.stop()  # transformers needs the card

    order = {"model": run.workspace.model_id, "device": server.info["model_device_type"]}
    order["batches"] = {name: [run.workspace.id(adapters[name]), batch] for name, batch in texts.items()}
    command = [sys.executable, str(Path(__file__).with_name("transformers_logprobs.py"))]
    done = subprocess.run(command, input=json.dumps(order), capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"transformers failed:\n{done.stderr[-2000:]}")
    theirs = json.loads(done.stdout.splitlines()[-1])
    for name in adapters:
        exact, rounded = theirs["float32"][name], theirs["bfloat16"][name]
        for kind, span in {"prompt": slice(length - 1), "generated": slice(length - 1, None)}.items():
            error, allowed = mean_error(ours[name], exact, span), mean_error(rounded, exact, span)
            title = f"Logprob error of {kind} tokens with {name}, over that of transformers in bfloat16"
            detail = f"{error:.5f} against {allowed:.5f}, on average over {REQUESTS * len(exact[0][span]):,} tokens"
            yield Result(title, error / allowed, "x", 1.2, detail=detail)
