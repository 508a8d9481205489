"""Makes the reference model and adapters, starts the server, and measures it over HTTP. See README.md.

The exit status is 1 if something could not be measured. A missed target is a result, not a failure.
"""

import argparse
import json
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from client import BenchmarkError
from launch import exit_on_sigterm, launcher_path
from reference import DENSE_MIXES, EXPERT_MIXES, MIXES, Workspace
from result import Result, markdown
from scenarios import SCENARIOS
from session import UNSEEN_PREFIX, Session
from shapes import SHAPES
from starting import use_an_empty_kernel_cache
from table import REFERENCE, WORKLOADS, Table

# These need a certain device or shape.
BY_NAME_ONLY = ["peft", "small-card", "quantised", "window", "accuracy", "resume", "long-requests"]
BY_NAME_ONLY += ["never-seen", "routing", "small-card-adapters", "speed-up", "extraction"]


@dataclass
class Report:
    """Saved after every measurement, so that a run which is cut short loses nothing."""

    session: Session
    table: Table
    results: list[Result] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def measuring(self, name: str) -> Iterator[None]:
        """A failure is recorded, and the run goes on."""
        began = time.perf_counter()
        try:
            yield
        except Exception as error:
            self.failures[name] = str(error) if isinstance(error, BenchmarkError) else traceback.format_exc()
            print(f"FAILED {name}: {self.failures[name]}", flush=True)
            self.session.recover()
        self.seconds[name] = round(time.perf_counter() - began, 1)
        self.save()

    def run_scenario(self, name: str) -> None:
        with self.measuring(name):
            for result in SCENARIOS[name].measure(self.session):
                self.results.append(result)
                print(result, flush=True)

    def save(self) -> None:
        report = {
            "shape": self.session.shape.name,
            "extra_flags": self.session.extra_flags,
            "servers": [server.info for server in self.session.started],
            "table": self.table.rows,
            "vllm": self.table.vllm,
            "targets": [asdict(result) | {"met": result.met} for result in self.table.targets() + self.results],
            "failures": self.failures,
            "seconds": self.seconds,
        }
        (self.session.out / "results.json").write_text(json.dumps(report, indent=1) + "\n")

    def print(self) -> None:
        if self.table.rows:
            print("\n" + self.table.render(self.session.started[0].info["device_name"]))
        if results := self.table.targets() + self.results:
            print("\n" + markdown(["", "Measured", "Target", "", "Detail"], [result.cells() for result in results]))
        if self.failures:
            print(f"\nNot measured: {', '.join(self.failures)}")
        print(f"\nResults and logs are in {self.session.out}", flush=True)


def some_of(choices: Collection[str], outside_all: Collection[str] = ()) -> Callable[[str], list[str]]:
    """Parses a list such as `a,b`, `all` or `all,-b`, into the order of `choices`."""

    def parse(text: str) -> list[str]:
        words = set(filter(None, text.split(",")))
        if unknown := {word.removeprefix("-") for word in words} - {*choices, "all"}:
            raise argparse.ArgumentTypeError(f"no {', '.join(sorted(unknown))}; choose from {', '.join(choices)}")
        if "all" in words:
            words |= set(choices) - set(outside_all)
        return [choice for choice in choices if choice in words and f"-{choice}" not in words]

    return parse


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog="A list reads like a,b or all or all,-b or ''.")
    Workspace.add_options(parser)
    parser.add_argument("--out", type=Path, help="folder for results.json and the logs (default: in the work folder)")
    parser.add_argument("--mixes", type=some_of(MIXES), help=f"{', '.join(MIXES)} (default: by the shape)")
    parser.add_argument(
        "--workloads",
        type=some_of(WORKLOADS, outside_all=set(WORKLOADS) - set(REFERENCE)),
        default="all",
        help=f"{', '.join(WORKLOADS)} (default: all, which is the first {len(REFERENCE)})",
    )
    parser.add_argument(
        "--scenarios",
        type=some_of(SCENARIOS, outside_all=BY_NAME_ONLY),
        default="",
        help=f"{', '.join(SCENARIOS)}; all leaves out {', '.join(BY_NAME_ONLY)} (default: none)",
    )
    parser.add_argument("--repeats", type=int, default=3, help="trials for each figure (default: 3)")
    parser.add_argument("--steady-repeats", type=int, help="trials for steady, the longest (default: --repeats)")
    parser.add_argument("--timeout", type=int, default=120, help="seconds that a request may take (default: 120)")
    parser.add_argument("--make-only", action="store_true", help="write the weights and stop")
    parser.add_argument("flags", nargs="*", help="after --, more flags for the server")
    options = parser.parse_args()
    if options.mixes is None:
        options.mixes = EXPERT_MIXES if SHAPES[options.shape].experts[0] else DENSE_MIXES
    if options.steady_repeats is None:
        options.steady_repeats = options.repeats
    if min(options.repeats, options.steady_repeats, options.timeout) < 1:
        parser.error("--repeats, --steady-repeats and --timeout must be at least 1")
    return options


def measure(options: argparse.Namespace, report: Report) -> None:
    if "unused" in options.scenarios:  # it needs a server that has seen no adapter
        report.run_scenario("unused")
    for workload in options.workloads:
        repeats = options.steady_repeats if workload == "steady" else options.repeats
        for mix in options.mixes:
            if workload != "decode1" or len(MIXES[mix]) <= 1:
                with report.measuring(f"{mix} {workload}"):
                    report.table.measure(report.session.server(), mix, workload, repeats)
    for name in options.scenarios:
        if name != "unused":
            report.run_scenario(name)


def main() -> int:
    options = parse_options()
    exit_on_sigterm()
    workspace = Workspace.from_options(options)
    session = Session(workspace, options.out or workspace.root / "out", options.flags, options.repeats, options.timeout)
    if not options.make_only:
        launcher_path()  # a missing binary should not wait for the weights
        session.out.mkdir(parents=True, exist_ok=True)

    for stale in workspace.adapter_root.glob(f"{UNSEEN_PREFIX}*"):
        shutil.rmtree(stale)
    adapters = [adapter for mix in options.mixes if options.workloads for adapter in MIXES[mix]]
    workspace.make(adapters + [adapter for name in options.scenarios for adapter in SCENARIOS[name].adapters(session)])
    if options.make_only:
        return 0

    if "startup" in options.scenarios:
        use_an_empty_kernel_cache(workspace)
    report = Report(session, Table(workspace))
    try:
        measure(options, report)
    finally:
        try:
            report.print()
        finally:
            session.stop()
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
