"""Streams that think and then obey a schema. The weights are random, so a budget ends each thought."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from client import BenchmarkError, Completion, Streams
from result import Result
from session import Session

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
STREAM_TOKENS = 7000  # more than a stream ever gets to


def endless_list(items: dict[str, Any]) -> dict[str, Any]:
    """A `response_format` that cannot be complete within an answer, which so keeps its length."""
    schema = {"type": "array", "items": items, "minItems": 100_000}
    return {"type": "json_schema", "json_schema": {"name": "list", "schema": schema}}


def step_ms_over(run: Session, streams: Streams, start: int, end: int) -> float:
    """From when the slowest stream has `start` tokens until it has `end`, with the time that the device waits."""

    def seconds_and_steps_at(tokens: int) -> tuple[float, float]:
        streams.reach(tokens)
        metrics = run.server().metrics()
        seconds = metrics["lorax_step_device_seconds_total"] + metrics["lorax_step_idle_seconds_total"]
        return seconds, metrics["lorax_steps_total"]

    (seconds, steps), (later_seconds, later_steps) = seconds_and_steps_at(start), seconds_and_steps_at(end)
    return (later_seconds - seconds) / max(later_steps - steps, 1) * 1e3


def thinking(run: Session) -> Iterator[Result]:
    span = max(run.shape.tokens(200), 16)
    budget = 2 * span
    # The first span ends well before the budget, since streams that began earlier are ahead.
    spans = {"think": (span // 4, span // 4 + span), "obey a schema after thinking": (budget + 2, budget + 2 + span)}

    def measure(completions: list[Completion]) -> list[float]:
        with Streams(run.server().client, completions).running() as streams:
            return [step_ms_over(run, streams, *tokens) for tokens in spans.values()]

    plain = [run.request(None, run.shape.tokens(512), STREAM_TOKENS) for _ in range(run.shape.count(32))]
    sampling = {"response_format": endless_list(PERSON)}
    thinkers = [replace(request, sampling=sampling, thinking_budget=budget) for request in plain]
    *_, last = run.server().client.stream(replace(thinkers[0], new_tokens=budget + 20))
    if "reasoning" in last.data["choices"][0]["delta"]:
        raise BenchmarkError("the budget did not end the thought")
    for phase, before, after in zip(spans, measure(plain), measure(thinkers), strict=True):
        detail = f"{after:.3f} ms against {before:.3f}"
        yield Result(f"Step of 32 streams that {phase}, over the plain step", after / before, "x", 1.05, detail=detail)
