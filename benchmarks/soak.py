"""Shows that a request's answer does not depend on what else the server is doing. See README.md.

Each request runs alone, with the prefix cache off, and again in full steps. Then all run several times over, many at
once, on a server with a small pool, while some clients leave early. On a GPU every token and logprob must be the same
to the bit; on a CPU logprobs may differ by 1e-4. The exit status is 1 on any difference or error, or if the load was
too gentle to count.

With `--speculation` the answers alone, which have none, are compared with those of a server that speculates. It gets
them as predictions: right, wrong, wrong in places, and wrong from halfway.

`--record` saves the requests and their answers alone, and `--against` holds another build to them.
"""

import argparse
import json
import math
import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from http.client import HTTPException
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from client import BenchmarkError, Completion, Streams, Token
from launch import Server, exit_on_sigterm, launcher_path
from reference import Workspace
from speculation import predicting, replaced
from thinking import endless_list

CPU_TOLERANCE = 1e-4
CLIENTS_IN_COMPANY = 8
COUNTERS = {
    "preemptions": "lorax_preemptions_total",
    "prefix hit tokens": "lorax_prefix_hit_tokens_total",
    "adapters evicted from the device": 'lorax_adapter_evictions_total{tier="device"}',
}
DRAFT_COUNTERS = {
    "drafts accepted": "lorax_adapter_accepted_draft_tokens_total",
    "drafts rejected": "lorax_adapter_rejected_draft_tokens_total",
}
FILTERS: list[dict[str, Any]] = [
    {},
    {"top_k": 40},
    {"top_p": 0.9},
    {"top_k": 40, "top_p": 0.8},
    {"top_k": 200, "top_p": 0.9},
    {"min_p": 0.05},
]
PENALTIES: list[dict[str, Any]] = [
    {"repetition_penalty": 1.3},
    {"frequency_penalty": 0.5, "presence_penalty": 0.3},
    {"repetition_penalty": 0.9, "frequency_penalty": 1, "logit_bias": {"40": 4, "300": 3}},
]
ITEMS: list[dict[str, Any]] = [
    {"type": "string", "maxLength": 12},
    {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"], "additionalProperties": False},
    {"anyOf": [{"type": "boolean"}, {"type": "string", "pattern": "^w[0-9]{3}$"}]},
]


@dataclass(frozen=True)
class Visit:
    """One sending of a request under load."""

    request: int
    leave_after: int | None  # tokens; at 0 the client waits `patience` and reads nothing
    patience: float


@dataclass
class Findings:
    """Of every phase so far."""

    tolerance: float
    compared_tokens: int = 0
    differences: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def add_difference(self, text: str) -> None:
        self.differences.append(text)
        if len(self.differences) <= 10:
            print(f"DIFFERENT {text}", flush=True)


def log_uniform(rng: random.Random, low: int, high: int) -> int:
    return min(high, int(math.exp(rng.uniform(math.log(low), math.log(high + 1)))))


def draw_sampling(index: int, rng: random.Random) -> dict[str, Any]:
    """Features take turns, each with its own period, so that even a few requests have them all, in several mixes."""
    sampling: dict[str, Any] = {}
    if index % 2:
        sampling |= {"temperature": rng.choice([0.5, 0.7]), "seed": rng.getrandbits(32)}
        sampling |= FILTERS[index // 2 % len(FILTERS)]
    if index % 3 == 0:
        sampling |= PENALTIES[index // 3 % len(PENALTIES)]
    if index % 5 == 0:
        sampling["response_format"] = endless_list(ITEMS[index // 5 % len(ITEMS)])
    if index % 7 < 2:
        sampling |= {"logprobs": 3, "echo": index % 7 == 1}
    return sampling


def draw_requests(options: argparse.Namespace, workspace: Workspace, rng: random.Random) -> list[Completion]:
    requests: list[Completion] = []
    for _ in range(options.requests):
        length = log_uniform(rng, 1, options.longest_prompt)
        prompt = rng.choices(range(10, workspace.shape.prompt_vocab), k=length)
        adapter = workspace.id(rng.choice([None, *workspace.mixed]))
        if requests and rng.random() < 0.25:
            # It begins like an earlier one: with the same adapter they may share KV, and with another they must not.
            earlier = rng.choice(requests)
            shared = earlier.prompt[: length - 1]
            prompt[: len(shared)] = shared
            adapter = rng.choice([adapter, earlier.adapter])
        new_tokens = log_uniform(rng, min(4, options.longest_answer), options.longest_answer)
        requests.append(Completion(adapter, prompt, new_tokens, draw_sampling(len(requests), rng), logprobs=True))
    return requests


def draw_thinkers(requests: list[Completion], count: int, rng: random.Random) -> list[Completion]:
    """Chats like the longest answers among `requests`. Each thinks until its budget ends, and then obeys a schema."""
    thinkers = []
    for index, like in enumerate(sorted(requests, key=lambda request: -request.new_tokens)[:count]):
        sampling = {name: value for name, value in like.sampling.items() if name not in ("logprobs", "echo")}
        sampling["response_format"] = endless_list(ITEMS[index % len(ITEMS)])
        thinkers.append(replace(like, sampling=sampling, thinking_budget=rng.randrange(like.new_tokens)))
    return thinkers


def draw_visits(requests: list[Completion], rounds: int, rng: random.Random) -> list[Visit]:
    placed = []
    for index, request in enumerate(requests):
        place = rng.random()
        for _ in range(rounds):
            # A small pool forgets a prefix quickly, so some repeats must follow closely to hit it.
            place = place + rng.random() / len(requests) if rng.random() < 0.3 else rng.random()
            leave_after = rng.choice([0, rng.randrange(request.new_tokens)]) if rng.random() < 0.15 else None
            placed.append((place, Visit(index, leave_after, rng.uniform(0, 0.2))))
    return [visit for _, visit in sorted(placed, key=lambda pair: pair[0])]


def with_drafts(requests: list[Completion], answers: list[list[Token]], rng: random.Random) -> list[Completion]:
    """Each request five times: with four predictions, and with none, to draft from what its adapter wrote before."""
    variants = []
    for request, answer in zip(requests, answers, strict=True):
        tokens, places = [token.id for token in answer], list(range(len(answer)))
        for wrong in ([], places, rng.sample(places, len(places) // 4), places[len(places) // 2 :]):
            # Without a salt, the history would put a wrong prediction right.
            salt = {"cache_salt": f"{rng.getrandbits(128):032x}"} if wrong else {}
            variants.append(predicting(replace(request, sampling=request.sampling | salt), replaced(tokens, wrong)))
        variants.append(request)
    return variants


def ask(server: Server, request: Completion, leave_after: int | None = None) -> list[Token]:
    with closing(server.client.stream(request)) as events:
        return [event.token for event in islice(events, leave_after)]


def difference(alone: list[Token], later: list[Token], tolerance: float) -> str | None:
    """Where the answers first part, if they do. `later` is shorter if its client left."""
    for position, (expected, got) in enumerate(zip(alone, later, strict=False)):
        if expected.id != got.id:
            return f"token {position} was {expected.id} and is now {got.id}"
        for index, (wanted, found) in enumerate(zip_longest(expected.logprobs, got.logprobs, fillvalue=math.nan)):
            if not abs(wanted - found) <= tolerance:
                return f"logprob {index} of token {position} was {wanted} and is now {found}"
    return None


def describe(index: int, request: Completion) -> str:
    adapter = Path(request.adapter or "base").name
    sampling = {name: value for name, value in request.sampling.items() if name != "prediction"}
    return f"request {index} ({adapter}, {len(request.prompt)} prompt tokens, {sampling or 'greedy'})"


def step_tokens(flags: list[str], server: Server) -> int:
    """The most in a step, which `/info` does not give."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    names, default = ("--max-batch-prefill-tokens", "--max-num-batched-tokens"), 512 if server.on_cpu else 8192
    parser.add_argument(*names, dest="tokens", type=int, default=default)
    return int(parser.parse_known_args(flags)[0].tokens)


def small_memory(options: argparse.Namespace, server: Server, requests: list[Completion]) -> list[str]:
    """A pool with little to spare beyond the largest request, and a host cache too small for all the adapters."""
    used = {request.adapter for request in requests}
    ids = {server.workspace.id(adapter): adapter for adapter in server.workspace.mixed}
    sizes = {name: server.listing(adapter)["bytes"] for name, adapter in ids.items() if name in used}

    longest_chunk = step_tokens(options.flags, server)
    element_bytes = 1 if re.search(r"--kv-cache-dtype[ =]fp8", " ".join(options.flags)) else server.element_bytes

    def kv_bytes(request: Completion, chunk: int = longest_chunk) -> int:
        tokens = len(request.prompt) + request.new_tokens
        return server.workspace.shape.kv_elements(tokens, chunk) * element_bytes

    largest = max(requests, key=lambda request: kv_bytes(request) + sizes.get(request.adapter, 0))
    pages = server.pages_held(len(largest.prompt) + largest.new_tokens) + 2
    # While its prompt is read, a window also holds a whole chunk.
    needs = pages * server.info["page_bytes"] + kv_bytes(largest) - kv_bytes(largest, 1) + sizes.get(largest.adapter, 0)
    pool = options.pool_memory or f"{needs * 9 // 8 // 1024}KiB"
    host = options.host_cache_size or f"{sum(sizes.values()) * 3 // 4 // 1024}KiB"
    return ["--pool-memory", pool, "--host-cache-size", host]


def run_alone(server: Server, requests: list[Completion]) -> list[list[Token]]:
    answers, began = [], time.perf_counter()
    for request in requests:
        answers.append(ask(server, request))
        show_progress("alone", len(answers), len(requests), began)
    return answers


def write_record(path: Path, server: Server, requests: list[Completion], answers: list[list[Token]]) -> None:
    """Adapters go by name, so that another work folder will do."""
    named = [asdict(request) | {"adapter": request.adapter and Path(request.adapter).name} for request in requests]
    record = {"shape": server.workspace.shape.name, "device": server.info["device_name"]}
    path.write_text(json.dumps(record | {"requests": named, "answers": answers}))


def read_record(path: Path, workspace: Workspace) -> tuple[list[Completion], list[list[Token]]]:
    record = json.loads(path.read_text())
    if record["shape"] != workspace.shape.name:
        sys.exit(f"{path} is a record of --shape {record['shape']}, and this is {workspace.shape.name}.")
    ids = {adapter.name: workspace.id(adapter) for adapter in workspace.mixed}
    requests = [Completion(**request) for request in record["requests"]]
    requests = [replace(request, adapter=request.adapter and ids[request.adapter]) for request in requests]
    return requests, [[Token(*token) for token in answer] for answer in record["answers"]]


def compare_with_record(
    requests: list[Completion], recorded: list[list[Token]], answers: list[list[Token]], findings: Findings
) -> None:
    for index, (request, before, now) in enumerate(zip(requests, recorded, answers, strict=True)):
        findings.compared_tokens += len(now)
        if found := difference(before, now, findings.tolerance):
            findings.add_difference(f"{describe(index, request)}, against the record: {found}")
    print(f"{len(findings.differences)} of {len(requests)} answers differ from the record", flush=True)


def compare(
    server: Server,
    requests: list[Completion],
    answers: list[list[Token]],
    visits: list[Visit],
    clients: int,
    findings: Findings,
) -> None:
    tolerance, errors = findings.tolerance, findings.errors

    def pay(visit: Visit) -> int:
        request = requests[visit.request]
        try:
            if visit.leave_after == 0:
                server.client.abandon(request, visit.patience)
                return 0
            tokens = ask(server, request, visit.leave_after)
        except (BenchmarkError, HTTPException, OSError) as error:
            errors.append(f"{describe(visit.request, request)}: {error}")
            return 0
        if found := difference(answers[visit.request], tokens, tolerance):
            findings.add_difference(f"{describe(visit.request, request)}, under load: {found}")
        return len(tokens)

    began, pool = time.perf_counter(), ThreadPoolExecutor(clients)
    try:
        for done, tokens in enumerate(pool.map(pay, visits), 1):
            findings.compared_tokens += tokens
            show_progress("under load", done, len(visits), began)
            if len(errors) >= clients:
                break  # the server is down or stuck, and waiting for each of the rest would take hours
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def company(server: Server, count: int, rng: random.Random) -> Streams:
    """Streams as long as the context. The requests end as fast as prompts are read, and so would not fill a step."""
    workspace, longest = server.workspace, server.info["max_total_tokens"]
    ids, shape = [None, *workspace.ids(workspace.mixed)], workspace.shape
    prompts = [
        rng.choices(range(10, shape.prompt_vocab), k=log_uniform(rng, 1, shape.tokens(512))) for _ in range(count)
    ]
    return Streams(server.client, [Completion(rng.choice(ids), prompt, longest - len(prompt)) for prompt in prompts])


def mean_batch(before: dict[str, float], after: dict[str, float]) -> float:
    """Requests in a step, between two readings of the metrics."""
    total, steps = (after[name] - before[name] for name in ("lorax_batch_next_size_sum", "lorax_batch_next_size_count"))
    return total / max(steps, 1)


def show_progress(phase: str, done: int, total: int, began: float) -> None:
    if done * 5 // total > (done - 1) * 5 // total:
        print(f"{phase}: {done} of {total} in {time.perf_counter() - began:.0f} s", flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    Workspace.add_options(parser)
    parser.add_argument("--out", type=Path, help="folder for soak.json and the logs (default: in the work folder)")
    sizes = {"requests": 200, "rounds": 5, "concurrency": 45, "longest-prompt": 20_000, "longest-answer": 128}
    for name, default in (sizes | {"timeout": 180}).items():
        parser.add_argument(f"--{name}", type=positive, default=default, help="default: %(default)s")
    about = "more requests, which think and then obey a schema (default: a tenth of --requests, and none with --record)"
    parser.add_argument("--thinkers", type=int, help=about)
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--pool-memory", help="under load (default: an eighth more than the largest request needs)")
    parser.add_argument("--host-cache-size", help="under load (default: three quarters of the adapters)")
    parser.add_argument("--record", type=Path, metavar="FILE", help="save the requests and their answers alone")
    parser.add_argument("--against", type=Path, metavar="FILE", help="take a record's requests, and expect its answers")
    parser.add_argument("--alone", action="store_true", help="stop once each request has run alone")
    about = "under load, speculate; each round then sends every request with five kinds of draft"
    parser.add_argument("--speculation", action="store_true", help=about)
    parser.add_argument("flags", nargs="*", help="after --, more flags for both servers")
    options = parser.parse_args()
    if options.alone and not (options.record or options.against):
        parser.error("--alone compares nothing; add --record or --against")
    if options.thinkers is None:  # a record may be of a build that has no thinking budget
        options.thinkers = 0 if options.record else options.requests // 10
    return options


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def compare_in_company(
    options: argparse.Namespace,
    server: Server,
    requests: list[Completion],
    answers: list[list[Token]],
    findings: Findings,
) -> float:
    """Returns the mean number of requests in a step."""
    once = [Visit(index, None, 0) for index in range(len(requests))]
    with company(server, options.concurrency - 1, random.Random(options.seed)).running() as streams:
        before = server.metrics()
        compare(server, requests, answers, once, CLIENTS_IN_COMPANY, findings)
        batch = mean_batch(before, server.metrics())
        try:
            streams.advance(1)
        except BenchmarkError as error:
            findings.errors.append(str(error))
    return batch


def soak(options: argparse.Namespace, workspace: Workspace, out: Path) -> dict[str, Any]:
    rng = random.Random(options.seed)
    requests, recorded = draw_requests(options, workspace, rng), None
    requests += draw_thinkers(requests, options.thinkers, random.Random(options.seed))
    if options.against:
        requests, recorded = read_record(options.against, workspace)
    server = Server(workspace, ["--prefix-caching", "false", *options.flags], out / "soak-alone.log", options.timeout)
    try:
        answers = run_alone(server, requests)
        findings = Findings(CPU_TOLERANCE if server.on_cpu else 0.0)
        if options.record:
            write_record(options.record, server, requests, answers)
        if recorded:
            compare_with_record(requests, recorded, answers, findings)
        if options.alone:
            return asdict(findings) | {"device": server.info["device_name"]}
        batches = {}
        if not options.speculation:  # full steps have no room for drafts
            batches["in company"] = compare_in_company(options, server, requests, answers, findings)
        flags = [*small_memory(options, server, requests), "--poison-freed-pages", *options.flags]
    finally:
        server.stop()

    counted, one_by_one = COUNTERS, []
    if options.speculation:
        requests, answers = with_drafts(requests, answers, rng), [answer for answer in answers for _ in range(5)]
        # A request alone gets the longest drafts. The stride meets every kind of draft with every kind of sampling.
        counted, one_by_one = COUNTERS | DRAFT_COUNTERS, [Visit(index, None, 0) for index in range(0, len(requests), 3)]
    visits = draw_visits(requests, options.rounds, rng)
    server = Server(workspace, flags, out / "soak-loaded.log", options.timeout, options.speculation)
    try:
        compare(server, requests, answers, one_by_one, 1, findings)
        before = server.metrics()
        compare(server, requests, answers, visits, options.concurrency, findings)
        try:
            metrics = server.metrics()
            counters = {name: metrics[series] for name, series in counted.items()}
            batches["with a small pool"] = mean_batch(before, metrics)
        except (BenchmarkError, HTTPException, OSError) as error:
            counters = {}
            findings.errors.append(f"the counters could not be read: {error}. {server.log_tail()}")
    finally:
        server.stop()
    left = sum(visit.leave_after is not None for visit in visits)
    report = asdict(findings) | {"counters": counters, "requests_in_a_step": batches}
    return report | {"device": server.info["device_name"], "flags": flags, "sent": len(visits), "left_early": left}


def describe_load(report: dict[str, Any], concurrency: int) -> bool:
    """Prints it, and returns whether it was hard enough to count."""
    counters = report["counters"]
    missing = [name for name in counters.keys() & DRAFT_COUNTERS.keys() or counters if not counters[name]]
    thin = report["requests_in_a_step"].get("in company", concurrency) <= concurrency - 1
    print(f"{report['sent']} requests under load, of which {report['left_early']} left early.")
    print(", ".join(f"{count:,.0f} {name}" for name, count in report["counters"].items()) + ".")
    means = ", ".join(f"{mean:.1f} {phase}" for phase, mean in report["requests_in_a_step"].items())
    print(f"Requests in a step, on average: {means}.")
    if thin:
        print(
            "The steps were not full; lower --concurrency, or give the server more memory or a higher --max-num-seqs."
        )
    if missing:
        print(f"There were no {' and no '.join(missing)}; lower --pool-memory, or raise --longest-answer or --rounds.")
    return not (missing or thin)


def main() -> int:
    options = parse_options()
    exit_on_sigterm()
    launcher_path()
    workspace = Workspace.from_options(options)
    out = options.out or workspace.root / "out"
    out.mkdir(parents=True, exist_ok=True)
    workspace.make(workspace.mixed)
    try:
        report = soak(options, workspace, out)
    except (BenchmarkError, HTTPException, OSError) as error:
        sys.exit(f"The soak could not run: {error}\nThe servers' logs are in {out}")

    if options.alone and not options.against:
        print(f"Recorded in {options.record}")
        return 0
    for message in report["errors"][:5]:
        print(f"ERROR {message}")
    print(f"{report['compared_tokens']:,} tokens compared, with logprobs to within {report['tolerance']:g}.")
    hard_enough = options.alone or describe_load(report, options.concurrency)
    report["passed"] = hard_enough and not (report["differences"] or report["errors"])
    (out / "soak.json").write_text(json.dumps(report, indent=1) + "\n")
    verdict = "PASSED" if report["passed"] else "FAILED"
    print(f"{verdict}: {len(report['differences'])} differences, {len(report['errors'])} errors. Details are in {out}")
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
