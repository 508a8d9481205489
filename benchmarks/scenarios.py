"""What the reference table does not show: long contexts, cold adapters, full memory and the like.

A scenario yields each result as it is measured. Sizes are for the full shapes; `Shape` scales them down.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from statistics import median

from accuracy import accuracy
from caches import INTRUDING, WATCHED, chat, resume, window
from client import BenchmarkError, Completion, Event, Streams
from endurance import crowd, memory, warnings
from experts import EIGHT, routing, small_card_adapters
from extraction import extraction
from jobs import batch_file, classifiers, job_adapters
from large_models import long_requests, quantised, small_card, speed_up
from launch import Server, step_ms
from new_adapters import new_adapters, unseen_copies
from push import push, versions
from reference import EVERY_MIX, RANK_16, RANK_256, Adapter
from result import Result
from session import Session
from shapes import Shape
from speculation import ADAPTERS, speculation
from starting import cold_start, startup
from thinking import thinking

NARROW = [Adapter("qv-0", 16, ("q_proj", "v_proj")), Adapter("k-0", 48, ("k_proj",))]
FOOTPRINTS = [RANK_16[0], RANK_256, *NARROW, Adapter("down-0", 32, ("down_proj",))]
FOOTPRINTS += [Adapter(f"r{rank}-0", rank) for rank in (4, 8, 24)]
EXPERT_FOOTPRINTS = [Adapter("r4-0", 4), Adapter("r8-0", 8), RANK_16[0]]
STREAM_TOKENS = 7000  # more than a background stream ever gets to
OVERLAP_TOKENS = 48  # enough that the first stream of a batch is still running when the last one begins


def decode_32(run: Session, **flags: object) -> float:
    batch, tokens = run.shape.count(32), max(run.shape.tokens(128), OVERLAP_TOKENS)
    [row] = run.server().bench([], "decode", batch_sizes=batch, new_tokens=tokens, repeats=run.repeats, **flags)
    return step_ms(row)


def background(run: Session, count: int) -> Streams:
    client = run.server().client
    return Streams(client, [run.request(None, run.shape.tokens(512), STREAM_TOKENS) for _ in range(count)])


def first_token_ms(run: Session, server: Server, adapter: Adapter) -> float:
    event = server.client.first_token(run.request(adapter, 8, 1))
    return (event.arrived - event.sent) * 1e3


def unused(run: Session) -> Iterator[Result]:
    if run.server().metrics()["lorax_adapter_loads_total"]:
        raise BenchmarkError("this server has loaded adapters already")
    before = decode_32(run)
    run.server().bench(EVERY_MIX, "prefill", requests=1, repeats=1)
    after = decode_32(run)
    detail = f"{before:.3f} ms, then {after:.3f} with {len(EVERY_MIX)} loaded"
    yield Result("Adapters loaded but unused, over none", after / before, "x", 1.01, detail=detail)


def idle(run: Session) -> Iterator[Result]:
    server = run.server()
    with background(run, run.shape.count(32)).running() as streams:
        before = server.metrics()
        streams.advance(run.shape.tokens(200))
        after = server.metrics()
    names = ("steps_total", "step_tokens_total", "step_device_seconds_total", "step_idle_seconds_total")
    steps, tokens, busy, waiting = (after[f"lorax_{name}"] - before[f"lorax_{name}"] for name in names)
    detail = f"{busy / steps * 1e3:.3f} ms busy, {waiting / steps * 1e3:.3f} idle, {tokens / steps:.1f} tokens a step"
    yield Result("Device idle between decode steps", 100 * waiting / (busy + waiting), "%", 3, detail=detail)


def sampling(run: Session) -> Iterator[Result]:
    greedy = decode_32(run)
    cases = {
        "top-k and top-p": {"top_k": 50, "top_p": 0.9, "logprobs": 0},
        "top-p alone": {"top_p": 0.9, "logprobs": 0},
        "top-k, top-p and five alternatives": {"top_k": 50, "top_p": 0.9, "logprobs": 5},
    }
    for name, flags in cases.items():
        step = decode_32(run, temperature=0.8, **flags)
        detail = f"{step:.3f} ms against {greedy:.3f}"
        yield Result(f"Sampling with logprobs, {name}, over greedy", step / greedy, "x", 1.05, detail=detail)


def context(run: Session) -> Iterator[Result]:
    lengths = [run.shape.tokens(length) for length in (512, 7900, 8300, 20_000, 32_000)]
    short, *rows = run.server().bench(RANK_16[:1], "decode", batch_sizes=1, prompt_tokens=lengths, repeats=1)
    # The KV is read at the device's peak bandwidth if that is known, else as fast as the short step reads.
    ms_per_byte = (short["floor"]["ms"] or step_ms(short)) / short["floor"]["bytes"]
    for row in rows:
        reading = (row["floor"]["bytes"] - short["floor"]["bytes"]) * ms_per_byte
        name = f"Decode at {row['prompt_tokens']:,} tokens, over the short step plus its KV"
        detail = f"{step_ms(row):.2f} ms against {step_ms(short):.2f} + {reading:.2f}"
        yield Result(name, step_ms(row) / (step_ms(short) + reading), "x", 1.25, detail=detail)


def sweep(run: Session) -> Iterator[Result]:
    rates = {}
    for batch in dict.fromkeys(map(run.shape.count, (1, 8, 32, 64, 128, 256))):
        # Short prompts, and answers that grow with the batch, because a larger one takes more steps to fill.
        lengths = {"prompt_tokens": run.shape.tokens(128), "new_tokens": OVERLAP_TOKENS + batch}
        [row] = run.server().bench(RANK_16[:1], "decode", batch_sizes=batch, repeats=1, **lengths)
        rates[batch] = batch / step_ms(row) * 1e3
        print(f"  batch {batch}: {step_ms(row):.2f} ms, {rates[batch]:,.0f} tokens/s", flush=True)
    least = min(larger / smaller for smaller, larger in pairwise(rates.values()))
    detail = "tokens/s: " + ", ".join(f"{rate:,.0f} at {batch}" for batch, rate in rates.items())
    yield Result("Least gain in throughput from a larger batch", least, "x", 1, at_least=True, detail=detail)


def disturb(run: Session, name: str, request: Completion, limit: float) -> tuple[Result, float]:
    """Sends `request` among running streams. Gives their longest gap until its first token, and the seconds to that."""
    with background(run, 8).running() as streams:
        began = time.perf_counter()
        streams.advance(run.shape.tokens(64))
        quiet = streams.gaps(began, time.perf_counter())
        event = run.server().client.first_token(request)
        streams.advance(2)
    gaps = streams.gaps(event.sent, event.arrived)
    (longest, ended), usual = max(gaps), median(gap for gap, _ in quiet)
    detail = (
        f"longest {longest * 1e3:.1f} ms at {ended - event.sent:.2f} of {event.arrived - event.sent:.2f} s, "
        f"median {median(gap for gap, _ in gaps) * 1e3:.1f}; before it {max(quiet)[0] * 1e3:.1f} and {usual * 1e3:.1f}"
    )
    result = Result(f"Longest gap {name}, over the usual step", longest / usual, "x", limit, detail=detail)
    return result, event.arrived - event.sent


def worst_of(trials: Sequence[Result]) -> Result:
    worst = max(trials, key=lambda trial: trial.measured)
    return replace(worst, detail=f"the worst of {', '.join(f'{it.measured:.2f}' for it in trials)}: {worst.detail}")


def loading(run: Session) -> Iterator[Result]:
    requests = [run.request(adapter, 8, 1) for adapter in run.unseen(256, run.repeats)]
    yield worst_of([disturb(run, "while a rank-256 adapter loads", request, 2)[0] for request in requests])


def never_seen(run: Session) -> Iterator[Result]:
    server, gaps, waits = run.server(), [], []
    for adapter in run.unseen(16, run.repeats):
        before = server.metrics()
        gap, seconds = disturb(run, "while a never-seen adapter loads", run.request(adapter, 8, 1), 3)
        after, series = server.metrics(), 'lorax_adapter_load_seconds_sum{{from="{}"}}'.format
        detail = ", ".join(
            f"{after[series(it)] - before[series(it)]:.2f} from {it}" for it in ("source", "disk", "host")
        )
        gaps.append(gap)
        waits.append(Result("First token of a never-seen rank-16 adapter", seconds, " s", 1.5, detail=detail))
    yield from map(worst_of, (waits, gaps))


def long_prompt(run: Session) -> Iterator[Result]:
    tokens = run.shape.tokens(20_000)
    yield disturb(run, f"beside a {tokens:,}-token prompt", run.request(None, tokens, 1), 6)[0]


def shared_prompt(run: Session) -> Iterator[Result]:
    server, tokens, samples, new_tokens = run.server(), run.shape.tokens(16_000), 8, 4
    request, grain = run.request(None, tokens, new_tokens), server.prefix_grain()
    requests = [replace(request, sampling={"temperature": 1, "seed": seed}) for seed in range(samples)]
    before = server.metrics()["lorax_step_tokens_total"]
    with ThreadPoolExecutor(samples) as pool:
        firsts: list[Event] = list(pool.map(server.client.first_token, requests))
    computed = server.metrics()["lorax_step_tokens_total"] - before
    once = tokens + samples * (grain + new_tokens)  # each sample has its own last block
    detail = f"{computed:,.0f} tokens; every sample began within {max(e.arrived - e.sent for e in firsts):.2f} s"
    yield Result("Prefills for eight samples of one prompt", computed / tokens, "", once / tokens, detail=detail)


def footprints(run: Session) -> list[Adapter]:
    return EXPERT_FOOTPRINTS if run.shape.experts[0] else FOOTPRINTS


def footprint(run: Session) -> Iterator[Result]:
    server = run.server()
    for adapter in footprints(run):
        first_token_ms(run, server, adapter)
        tensors, pool = run.workspace.elements(adapter) * server.element_bytes, server.listing(adapter)["bytes"]
        targets = "all" if len(adapter.targets) > 2 else " and ".join(adapter.targets)
        name, limit = f"Pool bytes over tensors, rank {adapter.rank} on {targets}", 1.1
        limit += 0 if run.shape.experts[0] else server.info["page_bytes"] / tensors
        yield Result(name, pool / tensors, "x", limit, detail=f"{pool / 1e6:.1f} MB")


def peft(run: Session) -> Iterator[Result]:
    server, adapters, tokens = run.server(), RANK_16[:8], run.shape.tokens(64)
    if not server.on_cpu:
        raise BenchmarkError("this scenario compares CPUs; add `-- --device cpu`")
    [row] = server.bench(adapters, "burst", requests=8, prompt_tokens=tokens, new_tokens=tokens, repeats=run.repeats)
    command = [sys.executable, str(Path(__file__).with_name("peft_in_turn.py")), run.workspace.model_id]
    command += [*run.workspace.ids(adapters), "--tokens", str(tokens), "--repeats", str(run.repeats)]
    theirs = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    name, detail = "8 clients on 8 adapters, over PEFT in turn", f"{row['figure']:.1f} tokens/s against {theirs:.1f}"
    yield Result(name, row["figure"] / theirs, "x", 3, at_least=True, detail=detail)


def tiers(run: Session) -> Iterator[Result]:
    server, adapters = run.small_server(), run.unseen(16, 3)

    def first_tokens(tier: str | None) -> tuple[float, str]:
        if tier and (found := {server.listing(adapter)["tier"] for adapter in adapters}) != {tier}:
            raise BenchmarkError(f"the adapters should now be in the {tier} tier, but are in {sorted(found)}")
        before = server.metrics()
        took = median(first_token_ms(run, server, adapter) for adapter in adapters)
        after, series = server.metrics(), 'lorax_adapter_load_seconds_sum{{from="{}"}}'.format
        spent = {source: after[series(source)] - before[series(source)] for source in ("source", "disk", "host")}
        return took, ", ".join(f"{s / len(adapters) * 1e3:.1f} from {source}" for source, s in spent.items() if s)

    def fill_the_pool() -> None:
        prompts = server.pool_pages * 5 // 4 // server.pages_held(run.shape.tokens(2048))
        server.bench([], "prefill", requests=prompts, prompt_tokens=run.shape.tokens(2048), repeats=1)

    def result(source: str, measured: tuple[float, str], limit: float) -> Result:
        took, loads = measured
        name = f"First token from {source}, beyond resident"
        return Result(name, took - resident, " ms", limit, detail=f"{took:.1f} ms against {resident:.1f}; {loads}")

    first_token_ms(run, server, RANK_16[0])  # whatever a server does only for its first adapter is not the tier's
    from_folder = first_tokens(None)
    resident, _ = first_tokens("device")
    yield result("a folder never seen", from_folder, 100)
    fill_the_pool()
    yield result("the host tier", first_tokens("host"), 5)
    for adapter in EVERY_MIX:  # more than the host cache holds
        first_token_ms(run, server, adapter)
    fill_the_pool()
    yield result("the disk tier", first_tokens("disk"), 50)


def overload(run: Session) -> Iterator[Result]:
    server = run.small_server()
    fit = server.pool_pages // server.pages_held(run.shape.tokens(512) + run.shape.tokens(128))
    [fitting] = server.bench([], "burst", requests=fit, repeats=1)
    before = server.metrics()["lorax_preemptions_total"]
    [crowded] = server.bench([], "burst", requests=4 * fit, repeats=1)
    preemptions = server.metrics()["lorax_preemptions_total"] - before
    name, ratio = "Throughput at 4x the pool's KV, over a load that fits", crowded["figure"] / fitting["figure"]
    detail = f"{crowded['figure']:,.0f} tokens/s against {fitting['figure']:,.0f} for {fit} requests"
    yield Result(name, ratio, "x", 0.9, at_least=True, detail=f"{detail}; {preemptions:.0f} preemptions")


def many_adapters(shape: Shape) -> list[Adapter]:
    return [replace(NARROW[0], name=f"qv-{index}") for index in range(shape.count(1000))]


def zipf(run: Session) -> Iterator[Result]:
    server, adapters = run.small_server(), many_adapters(run.shape)
    flags = {"zipf": 1, "repeats": 1, "requests": run.shape.count(1024)}
    [few] = server.bench(adapters[: run.shape.count(32)], "steady", **flags)
    before = server.metrics()
    [many] = server.bench(adapters, "steady", **flags)
    after, series = server.metrics(), 'lorax_adapter_hits_total{{tier="{}"}}'.format
    # Before the clock starts each adapter is asked for once, which is at most one miss each.
    misses = sum(after[series(tier)] - before[series(tier)] for tier in ("host", "disk")) - len(adapters)
    name = f"Throughput on {len(adapters):,} adapters by Zipf, over {run.shape.count(32)} resident"
    detail = f"{many['figure']:,.0f} tokens/s against {few['figure']:,.0f}; "
    detail += f"at least {max(misses, 0):.0f} of {flags['requests']:,} timed requests had their adapter brought in"
    yield Result(name, many["figure"] / few["figure"], "x", 0.9, at_least=True, detail=detail)


@dataclass(frozen=True)
class Scenario:
    measure: Callable[[Session], Iterator[Result]]
    adapters: Callable[[Session], Sequence[Adapter]] = lambda _: ()


# In the order they run: those on the default server, then those on the small one, then those with their own.
SCENARIOS = {
    "unused": Scenario(unused, lambda _: EVERY_MIX),
    "idle": Scenario(idle),
    "sampling": Scenario(sampling),
    "thinking": Scenario(thinking),
    "context": Scenario(context, lambda _: RANK_16[:1]),
    "sweep": Scenario(sweep, lambda _: RANK_16[:1]),
    "loading": Scenario(loading, lambda run: run.unseen(256, run.repeats)),
    "never-seen": Scenario(never_seen, lambda run: run.unseen(16, run.repeats)),
    "new-adapters": Scenario(new_adapters, unseen_copies),
    "long-prompt": Scenario(long_prompt),
    "shared-prompt": Scenario(shared_prompt),
    "chat": Scenario(chat),
    "window": Scenario(window),
    "footprint": Scenario(footprint, footprints),
    "peft": Scenario(peft, lambda _: RANK_16[:8]),
    "crowd": Scenario(crowd),
    "classifiers": Scenario(classifiers, job_adapters),
    "batch": Scenario(batch_file, job_adapters),
    "memory": Scenario(memory),
    "accuracy": Scenario(accuracy, lambda _: RANK_16[:1]),
    "startup": Scenario(startup),
    "cold-start": Scenario(cold_start),
    "tiers": Scenario(tiers, lambda run: [*run.unseen(16, 3), *EVERY_MIX]),
    "push": Scenario(push, versions),
    "overload": Scenario(overload),
    "zipf": Scenario(zipf, lambda run: many_adapters(run.shape)),
    "speculation": Scenario(speculation, lambda _: ADAPTERS),
    "extraction": Scenario(extraction),
    "resume": Scenario(resume, lambda _: [WATCHED, INTRUDING]),
    "long-requests": Scenario(long_requests),
    "small-card": Scenario(small_card),
    "small-card-adapters": Scenario(small_card_adapters, lambda _: EIGHT),
    "routing": Scenario(routing),
    "quantised": Scenario(quantised, lambda _: [RANK_16[0], RANK_256]),
    "speed-up": Scenario(speed_up),
    "warnings": Scenario(warnings),
}
