"""Draws the README's chart from a run: `python benchmarks/chart.py RESULTS.json > docs/throughput.svg`."""

import argparse
import json
from html import escape
from pathlib import Path
from typing import Any

LABELS = {
    "none": "no adapter",
    "1xr16": "one of rank 16",
    "1xr256": "one of rank 256",
    "32xr16": "32 of rank 16",
    "mixed": "8 of ranks 8 to 256",
}
OURS, VLLM, SGLANG = "lorax-server", "vLLM 0.26.0", "SGLang 0.5.17"
PEERS = {VLLM: "vllm_figures.json", SGLANG: "sglang_figures.json"}
COLOURS = {OURS: "#1f6feb", VLLM: "#9aa4af", SGLANG: "#d4a72c"}
NOTES = {
    OURS: "through HTTP, with speculation off.",
    VLLM: "Python API, default LoRA tiles, the best of the settings tried. LoRA is off with no adapter.",
    SGLANG: "Python API, csgmv LoRA kernels, Triton attention, no prefill graphs. LoRA is off with no adapter.",
}
WIDTH, LEFT, TOP, LONGEST, BAR, GAP = 720, 150, 62, 500, 17, 12


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.0f}" height="{BAR - 2}" fill="{colour}"/>'


def bursts(results: dict[str, Any], device: str) -> dict[str, list[float]]:
    """Each server's figure for each mix. A peer is left out unless it ran the same shape on the same type of GPU."""
    servers = {OURS: [results["table"][mix]["burst"]["figure"] for mix in LABELS]}
    for name, file in PEERS.items():
        shapes = json.loads(Path(__file__).with_name(file).read_text())
        if recorded := shapes.get(results["shape"], {}).get("devices", {}).get(device):
            servers[name] = [recorded[mix]["burst"] for mix in LABELS]
    return servers


def chart(results: dict[str, Any]) -> str:
    device = results["servers"][0]["device_name"]
    servers = bursts(results, device)
    scale, group = LONGEST / max(map(max, servers.values())), BAR * len(servers) + GAP
    bottom = TOP + group * len(LABELS)
    height = bottom + group  # the notes take a line for each server
    title = f"Tokens/s in a burst of 64 requests: the {results['shape']} shape on one {device}"
    parts = [f'<rect width="{WIDTH}" height="{height}" fill="white"/>', text(12, 22, title, 'font-weight="bold"')]
    for row, label in enumerate(LABELS.values()):
        parts.append(text(LEFT - 10, TOP + group * row + (group - GAP) / 2 + 4, label, 'text-anchor="end"'))
    for index, (name, figures) in enumerate(servers.items()):
        colour, x = COLOURS[name], LEFT + 150 * index
        parts += [bar(x, 34, BAR, colour), text(x + BAR + 6, 46, name)]
        for row, figure in enumerate(figures):
            y = TOP + group * row + BAR * index
            parts += [bar(LEFT, y, figure * scale, colour), text(LEFT + figure * scale + 6, y + 12, f"{figure:,.0f}")]
        parts.append(text(12, bottom + BAR * index + 12, f"{name}: {NOTES[name]}", 'font-size="11" fill="#57606a"'))
    size = f'width="{WIDTH}" height="{height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, *parts, "</svg>"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="of a run with every mix's burst")
    print(chart(json.loads(parser.parse_args().results.read_text())))
