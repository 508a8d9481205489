"""What an adapter's own history is worth as a drafter, on a real model and with no `prediction`."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from client import JSON, BenchmarkError
from extraction_texts import INSTRUCTION, examples
from launch import Server
from result import Result
from session import Session

HERE = Path(__file__).parent
EARLIER_TEXTS, UNSEEN_TEXTS, CLIENTS, NEW_TOKENS = 200, 30, 40, 48


def chat(server: Server, model: str, text: str) -> dict[str, Any]:
    messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": text}]
    body = {"model": model, "messages": messages, "temperature": 0, "max_tokens": NEW_TOKENS}
    with closing(server.client.connect()) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), JSON)
        answer: dict[str, Any] = json.load(connection.getresponse())
    if "choices" not in answer:
        raise BenchmarkError(f"{model or 'the base model'} failed: {answer}")
    return answer


def extraction(run: Session) -> Iterator[Result]:
    if run.shape.name != "smollm2":
        raise BenchmarkError("it needs --shape smollm2")
    trained, pirate = (run.workspace.adapter_root / name for name in ("extraction", "pirate"))
    shutil.copytree(HERE.parent / "examples/adapters/pirate", pirate, dirs_exist_ok=True)
    if not trained.exists():
        subprocess.run([sys.executable, HERE / "train_extraction.py", run.workspace.model_id, trained], check=True)

    server, unseen = run.server(speculation=True), list(examples("unseen", UNSEEN_TEXTS))
    for name, model in {"extraction adapter": str(trained), "pirate adapter": str(pirate), "base model": ""}.items():
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(partial(chat, server, model), [text for text, _ in examples("history", EARLIER_TEXTS)]))
        server.wait_until_idle()
        before = server.metrics()["lorax_steps_total"]
        answers = [chat(server, model, text) for text, _ in unseen]
        server.wait_until_idle()
        steps = server.metrics()["lorax_steps_total"] - before

        tokens = sum(answer["usage"]["completion_tokens"] for answer in answers)
        rejected = sum(answer["usage"]["completion_tokens_details"]["rejected_prediction_tokens"] for answer in answers)
        texts = [answer["choices"][0]["message"]["content"] for answer in answers]
        right = sum(text == json.dumps(record) for text, (_, record) in zip(texts, unseen, strict=True))
        detail = f"{tokens} tokens in {steps:.0f} steps, with the prompts'; {rejected} drafts rejected; "
        detail += f"{right} of {len(unseen)} answers are the right record; the first is {texts[0]!r}"
        least = 1.8 if model == str(trained) else None
        title = f"Tokens a step for the {name}, after {EARLIER_TEXTS} other texts"
        yield Result(title, tokens / steps, "", least, at_least=True, detail=detail)
