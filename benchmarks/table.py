"""The reference table: each workload on each mix, beside its floor, its target and vLLM's figure."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from launch import Row, Server
from reference import MIXES, Workspace
from result import Result, markdown

WORKLOADS = {
    "decode1": "Decode 1, ms",
    "decode32": "Decode 32, ms",
    "prefill": "Prefill, ms",
    "burst": "Burst, tokens/s",
    "steady": "Steady, tokens/s",
    "crowd": "Crowd, tokens/s",
    "long_prefill": "Long prefill, ms",
    "long_decode": "Long decode, ms",
    "chat": "Chat, tokens/s",
    "rollout": "Rollout, tokens/s",
}
REFERENCE = ("decode1", "decode32", "prefill", "burst", "steady")
THROUGHPUTS = ("burst", "steady")  # those that have targets


@dataclass(frozen=True)
class Targets:
    decode: dict[str, float]  # the most that a mix may take, over our time with no adapter
    prefill: dict[str, float] = field(default_factory=dict)
    throughput: dict[str, float] = field(default_factory=dict)  # the least, over vLLM's best for the mix
    base: dict[str, float] = field(default_factory=dict)  # the most with no adapter, over vLLM with LoRA off
    decode1: dict[str, float] = field(default_factory=dict)  # where batch 1 differs from `decode`
    burst_over_base: dict[str, float] = field(default_factory=dict)  # the least, over vLLM's with LoRA off
    cached_prompts: bool = False  # whether decode is timed on them, as vLLM's was

    def over_none(self, workload: str) -> dict[str, float]:
        return {"prefill": self.prefill, "decode1": self.decode | self.decode1, "decode32": self.decode}.get(
            workload, {}
        )


LLAMA_TARGETS = Targets(
    decode={"1xr16": 1.06, "1xr256": 1.15, "32xr16": 1.25, "mixed": 1.27},
    prefill={"1xr16": 1.08, "1xr256": 1.22, "32xr16": 1.08, "mixed": 1.15},
    throughput={"none": 1.0, "1xr16": 1.2, "1xr256": 1.5, "32xr16": 1.9, "mixed": 2.4},
    base={"decode1": 1.0, "decode32": 1.0, "prefill": 1.03, "long_prefill": 1.05, "long_decode": 1.0},
    burst_over_base={"32xr16": 0.94, "1xr256": 0.9, "mixed": 0.87},
)
EXPERT_TARGETS = Targets(
    decode={"1xr16": 1.1, "8xr16": 1.15},
    decode1={"1xr16": 1.2},
    prefill={"1xr16": 1.3, "8xr16": 1.3},
    throughput={"none": 1.0, "8xr16": 1.3},
    base={"decode1": 1.0, "decode32": 1.0, "prefill": 1.1},
)
TARGETS = {
    "llama3-8b-fp8": Targets(
        decode={},
        throughput={"none": 1.05},
        base={"decode1": 1 / 1.1, "decode32": 1 / 1.1, "prefill": 1.05},
        burst_over_base={"32xr16": 0.85},
        cached_prompts=True,
    ),
    "llama3-8b-nf4": Targets(decode={}, cached_prompts=True),
    "qwen3-1.7b": Targets(decode={}, cached_prompts=True),
    "qwen3-moe": EXPERT_TARGETS,
    "qwen3.5-moe": EXPERT_TARGETS,
    "gpt-oss-20b": Targets(decode={"8xr16": 1.25}),
    "qwen3.5-9b": Targets(
        decode={"1xr16": 1.08, "32xr16": 1.22},
        throughput={"none": 1.0, "1xr16": 1.15},
        base={"decode1": 1.0, "decode32": 1.0, "prefill": 1.1},
    ),
    "gemma4-e4b": Targets(decode={"1xr16": 1.12, "32xr16": 1.35}),
}


@dataclass
class Table:
    workspace: Workspace
    rows: dict[str, dict[str, Row]] = field(default_factory=dict)  # by mix, then workload
    vllm: dict[str, dict[str, float]] = field(default_factory=dict)

    def measure(self, server: Server, mix: str, workload: str, repeats: int) -> None:
        recorded = json.loads(Path(__file__).with_name("vllm_figures.json").read_text())
        self.vllm = recorded.get(self.workspace.shape.name, {}).get("devices", {}).get(server.info["device_name"], {})
        kind, flags = self.settings(workload)
        [row] = server.bench(MIXES[mix], kind, repeats=repeats, **flags)
        self.rows.setdefault(mix, {})[workload] = row
        print(self.line(mix, workload), flush=True)

    @property
    def goals(self) -> Targets:
        return TARGETS.get(self.workspace.shape.name, LLAMA_TARGETS)

    def settings(self, workload: str) -> tuple[str, dict[str, object]]:
        """The load generator's workload, and its flags."""
        shape = self.workspace.shape
        if workload == "long_prefill":
            return "prefill", {"requests": 1, "prompt_tokens": shape.tokens(30_000)}
        if workload == "long_decode":
            return "decode", {
                "batch_sizes": shape.count(12),
                "prompt_tokens": shape.tokens(8000),
                "cached_prompts": True,
            }
        if batch := workload.partition("decode")[2]:
            return "decode", {"batch_sizes": shape.count(int(batch)), "cached_prompts": self.goals.cached_prompts}
        return workload, {}

    def ours(self, mix: str, workload: str) -> float | None:
        return self.rows.get(mix, {}).get(workload, {}).get("figure")

    def theirs(self, mix: str, workload: str) -> float | None:
        return self.vllm.get(mix, {}).get(workload)

    def floor(self, mix: str, workload: str) -> float | None:
        """Over no adapter: in bytes read for decode, in the projections' arithmetic for prefill."""
        if workload == "prefill" and MIXES[mix]:
            return 1 + fmean(map(self.workspace.arithmetic, MIXES[mix])) / self.workspace.arithmetic(None)
        floor = self.rows[mix][workload]["floor"]
        return floor["over_base"] if floor and MIXES[mix] else None

    def line(self, mix: str, workload: str) -> str:
        row = self.rows[mix][workload]
        parts = [f"{mix:<7} {workload:<9} {self.cell(mix, workload)} {row['unit']}"]
        if gap := row["full_batch_gap_ms"]:
            parts.append(f"full-batch gap {gap:.2f}")
        if theirs := self.theirs(mix, workload):
            parts.append(f"vLLM {number(theirs, workload)}")
        parts.append("trials " + " ".join(number(trial, workload) for trial in row["trials"]))
        return "; ".join(parts)

    def cell(self, mix: str, workload: str) -> str:
        if (figure := self.ours(mix, workload)) is None:
            return ""
        return cell(figure, workload, mix != "none" and self.ours("none", workload), self.floor(mix, workload))

    def targets(self) -> list[Result]:
        """Those that the shape has, and whose two figures are both known."""
        results, targets = [], self.goals
        for mix, rows in self.rows.items():
            for workload, row in rows.items():
                if workload in THROUGHPUTS:
                    against, other, limit = "vLLM", self.theirs(mix, workload), targets.throughput.get(mix)
                elif mix == "none":
                    against, other, limit = "vLLM", self.theirs(mix, workload), targets.base.get(workload)
                else:
                    limits = targets.over_none(workload)
                    against, other, limit = "no adapter", self.ours("none", workload), limits.get(mix)
                # Noise can make a decode figure, being a difference, negative; it then meets no target.
                if limit and other and other > 0 and row["figure"] > 0:
                    name = f"{mix} {workload}, over {against}"
                    results.append(Result(name, row["figure"] / other, "x", limit, at_least=workload in THROUGHPUTS))
            if (
                "burst" in rows
                and (base := self.theirs("none", "burst"))
                and (limit := targets.burst_over_base.get(mix))
            ):
                name = f"{mix} burst, over vLLM with no adapter"
                results.append(Result(name, rows["burst"]["figure"] / base, "x", limit, at_least=True))
        return results

    def render(self, device: str) -> str:
        workloads = [workload for workload in WORKLOADS if any(workload in rows for rows in self.rows.values())]
        titles = [WORKLOADS[workload] for workload in workloads]
        lines = [[mix, *(self.cell(mix, workload) for workload in workloads)] for mix in self.rows]
        tables = [markdown([f"{self.workspace.shape.name}, {device}, speculation off", *titles], lines)]

        gaps = {mix: {w: row["full_batch_gap_ms"] for w, row in rows.items()} for mix, rows in self.rows.items()}
        if decodes := [workload for workload in workloads if "decode" in workload]:
            tables.append(plain_table("Gap while the whole batch streams", gaps, decodes))
        if self.vllm:
            tables.append(plain_table("vLLM, as recorded", self.vllm, workloads))
        return "\n\n".join(tables)


def plain_table(title: str, figures: dict[str, dict[str, float]], workloads: list[str]) -> str:
    def text(mix: str, workload: str) -> str:
        figure, base = figures[mix].get(workload), figures.get("none", {}).get(workload)
        return cell(figure, workload, mix != "none" and base, None) if figure else ""

    lines = [[mix, *(text(mix, workload) for workload in workloads)] for mix in figures]
    return markdown([title, *(WORKLOADS[workload] for workload in workloads)], lines)


def cell(figure: float, workload: str, base: float | None, floor: float | None) -> str:
    notes = [f"{figure / base:.3f}x"] if base else []
    notes += [f"floor {floor:.3f}x"] if floor else []
    return number(figure, workload) + (f" ({', '.join(notes)})" if notes else "")


def number(figure: float, workload: str) -> str:
    return f"{figure:.2f}" if "decode" in workload else f"{figure:,.0f}"
