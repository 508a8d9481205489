"""Scenarios about what a request keeps in the pool: windows, prefixes, and the KV that a preemption takes away."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

from client import BenchmarkError, Streams
from reference import Adapter
from result import Result
from session import Session
from shapes import FULL

TURNS, SPARE_TOKENS = 4, 64
# Each has a queue of its own in the scheduler, and takes little of the pool.
WATCHED, INTRUDING = (Adapter(f"qv-{index}", 16, ("q_proj", "v_proj")) for index in range(2))


def window(run: Session) -> Iterator[Result]:
    server, tokens = run.server(), run.shape.tokens(32_000)
    held = server.pages_held(tokens) * server.info["page_bytes"]
    needed, whole = (run.shape.kv_elements(tokens, chunk) * server.element_bytes for chunk in (1, tokens))
    if held < 0.99 * needed:
        raise BenchmarkError(f"the server says that it holds {held} bytes, and the request needs {needed}")
    detail = f"{held / 1e6:,.1f} MB against {needed / 1e6:,.1f}; {whole / 1e6:,.1f} if no window were freed"
    name = f"Pool held by a decoding {tokens:,}-token request, over the KV that it needs"
    yield Result(name, held / needed, "x", 1.15, detail=detail)


def chat(run: Session) -> Iterator[Result]:
    """At the full size, the third turn's prompt ends on a block, which leaves the most to compute again."""
    server, history = run.server(), run.shape.tokens(8000)
    answer, message = run.shape.tokens(128), run.shape.tokens(100)
    request = replace(run.request(None, history - (TURNS - 1) * (answer + message) + message, answer), logprobs=True)
    for _ in range(TURNS - 1):
        said = [event.token.id for event in server.client.stream(request)]
        request = replace(request, prompt=request.prompt + said + run.request(None, message, 1).prompt)
    computed = server.tokens_computed(replace(request, new_tokens=1))
    name = f"Tokens computed for the fourth turn of a chat with a {len(request.prompt) - message:,}-token history"
    detail = f"the last answer has {answer}, and the new message {message}"
    yield Result(name, computed, "", answer + message + SPARE_TOKENS, detail=detail)


def resume(run: Session) -> Iterator[Result]:
    """Two requests of one queue generate side by side, and a prompt that the pool has no room for preempts the newer.

    It must be the pool that is short. Fewer slots would also bound the replayed rows in a step, and hide the cost.
    """
    if set(run.shape.layer_types) != {FULL}:
        raise BenchmarkError("it needs a --shape with full attention in every layer")
    server, tokens = run.server("--pool-memory", run.shape.memory(3)), run.shape.tokens(8000)
    token_bytes = run.shape.kv_elements(1) * server.element_bytes
    if server.info["pool_bytes"] < 2.5 * tokens * token_bytes:
        raise BenchmarkError("it needs a --shape with no more KV for each token than llama3-8b has")
    longest = min(server.info["max_total_tokens"] - 8, 3 * tokens)
    oldest, victim = (Streams(server.client, [run.request(None, 8, longest)]) for _ in range(2))
    watched = Streams(server.client, [run.request(WATCHED, 8, longest) for _ in range(run.shape.count(4))])
    for adapter in (WATCHED, INTRUDING):
        server.client.first_token(run.request(adapter, 8, 1))

    with ExitStack() as until_the_end:
        with oldest.running(), victim.running():
            victim.advance(tokens)
            until_the_end.enter_context(watched.running()).advance(16)
            before = server.metrics()
            room = sum(before[f'lorax_pool_pages{{holds="{it}"}}'] for it in ("nothing", "cached_prefix"))
            prompt_tokens = int(room * server.info["page_bytes"] // token_bytes) + tokens // 4
            intrusion = server.client.first_token(run.request(INTRUDING, prompt_tokens, 1))
            generated = len(victim.arrivals[0])
            victim.advance(1)
            resumed, after = victim.arrivals[0][generated], server.metrics()
            watched.advance(2)
        watched.advance(8)
        began = time.perf_counter()
        watched.advance(run.shape.tokens(256))
        usual = median(gap for gap, _ in watched.gaps(began, time.perf_counter()))

    preemptions, replayed = (
        after[it] - before[it] for it in ("lorax_preemptions_total", "lorax_recomputed_tokens_total")
    )
    if preemptions != 1 or replayed < tokens:
        raise BenchmarkError(
            f"one request should have been replayed, and {preemptions:.0f} were: {replayed:.0f} tokens"
        )
    gaps = [gap for gap, _ in watched.gaps(intrusion.arrived, resumed)]
    detail = f"longest {max(gaps) * 1e3:.1f} ms, median {median(gaps) * 1e3:.1f}, usual {usual * 1e3:.2f}; "
    detail += f"{replayed:,.0f} tokens replayed in {resumed - intrusion.arrived:.2f} s"
    name = f"Longest gap while a request resumes after {tokens:,} generated tokens, over the usual step"
    yield Result(name, max(gaps) / usual, "x", 6, detail=detail)
