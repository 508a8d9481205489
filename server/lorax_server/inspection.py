"""`lorax-launcher inspect`: runs the loader's own checks on one adapter, and describes it.

The launcher passes its flags as one JSON argument.
"""

import json
import logging
import os
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Final

import huggingface_hub
import torch
from torch import Tensor

from lorax_server.adapters.base import Base
from lorax_server.adapters.builder import adapter_in, pack_checked
from lorax_server.adapters.config import CONFIG, parse_json
from lorax_server.adapters.folder import Folder
from lorax_server.adapters.names import Form, Role, expert_module, normalise
from lorax_server.adapters.packing import Layout
from lorax_server.adapters.space import DiskSpace
from lorax_server.adapters.weights import parse_weights
from lorax_server.errors import UserError
from lorax_server.loader.downloads import Downloads
from lorax_server.loader.hub import hub_cache, prepare_library
from lorax_server.loader.models import fetch_model, has_weights
from lorax_server.loader.roots import Roots
from lorax_server.loader.sources import Sources
from lorax_server.loader.tokenizer import build_tokenizer
from lorax_server.model.spec import ModelSpec
from lorax_server.pb import loader_pb2 as pb
from lorax_server.sizes import size_text

EXIT_STATUS: Final = {True: 0, False: 1, None: 3}  # by `fits`; 2 is for bad flags
UNCOMPARED: Final = (
    "without the model's weights, saved weights and biases count as trained; "
    "any that equal the model's take no memory when served"
)


@dataclass
class Target:
    name: str  # a module's path, with `*` for its layer
    modules: int
    ranks: list[int]


@dataclass
class Report:
    """A field is None if the checks stopped before it."""

    adapter: str
    model: str
    fits: bool | None = None
    problem: str | None = None
    version: str | None = None
    trained_on: str | None = None
    task: str | None = None
    labels: list[str] | None = None
    rank: int | None = None
    targets: list[Target] | None = None
    parameters: int | None = None
    file_bytes: int | None = None
    dtype: str | None = None
    pool_bytes: int | None = None
    features: list[str] | None = None
    added_tokens: list[str] | None = None
    text_files: list[str] | None = None
    notes: list[str] = field(default_factory=list)


def inspect(flags: Mapping[str, Any]) -> Report:
    report = Report(flags["adapter"], flags["model_id"])
    token, cache, subject = huggingface_hub.get_token(), flags["hub_cache"] or "", "the model"
    model = pb.FetchModelRequest(
        model_id=report.model, revision=flags["revision"], source=flags["source"], hub_cache=cache, token=token
    )
    adapter = pb.ResolveRequest(id=report.adapter, source=flags["adapter_source"], token=token, trusted=True)
    try:
        *_, fetched = fetch_model(model, with_weights=False)
        path = Path(fetched.ready.path)
        base = Base(path, path if has_weights(path) else None, tokenizer=build_tokenizer(path, report.model).json)
        report.dtype = flags["dtype"] or base.spec.default_dtype
        subject = "the adapter"
        with tempfile.TemporaryDirectory() as temporary:
            hub = hub_cache(cache)
            # Nothing is refused before it is downloaded, since the report describes even an adapter that does not fit.
            downloads = Downloads(DiskSpace(Path(temporary), sys.maxsize), lambda config: None)
            sources = Sources(Roots.anywhere(hub), hub, downloads, os.environ, lambda name, size: None)
            with sources.locate(adapter).open() as folder:
                _judge(folder, base, report)
        if not has_weights(path) and {"modules_to_save", "bias"} & set(report.features or ()):
            report.notes.append(UNCOMPARED)
    except UserError as error:
        report.problem = f"{subject} cannot be read: {error}"
    return report


def _judge(folder: Folder, base: Base, report: Report) -> None:
    """Describes the files before it checks them, since that helps most when they do not fit."""
    try:
        report.file_bytes = folder.weights_bytes
        content = folder.read()
        report.version = content.version
        with suppress(UserError):
            trained_on = parse_json(CONFIG, content.config).get("base_model_name_or_path")
            report.trained_on = trained_on if isinstance(trained_on, str) else None
        with suppress(UserError):
            tensors = parse_weights(folder.weights_name, content.weights)
            report.parameters = sum(tensor.numel() for tensor in tensors.values())
            report.targets = _targets(tensors, base.spec)
            report.rank = max((target.ranks[-1] for target in report.targets), default=0)

        adapter, dtype = adapter_in(folder, content, base), getattr(torch, str(report.dtype))
        report.features, report.text_files = list(adapter.features), list(adapter.text)
        report.task, report.labels = _task(adapter.head), list(adapter.head.classifier.labels)
        report.added_tokens = list(adapter.added_tokens.values())
        layout = Layout(base.spec, adapter)
        pack_checked(layout, adapter, dtype).finish()
        report.pool_bytes = (
            -(-layout.elements // base.spec.pages.page_elements) * base.spec.pages.page_elements * dtype.itemsize
        )
        report.fits = True
    except UserError as error:
        report.fits, report.problem = False, str(error)


def _task(head: pb.Head) -> str:
    tasks = [] if head.headless else ["generation"]
    if head.HasField("classifier"):
        regression = head.classifier.activation == pb.Classifier.NONE
        tasks += [
            "token classification" if head.classifier.per_token else "regression" if regression else "classification"
        ]
    elif head.HasField("embedder"):
        mode = pb.Embedder.Mode.Name(head.embedder.mode).lower().replace("_", " ")
        tasks += [f"embeddings ({mode}{', normalised' * head.embedder.normalise})"]
    elif head.cannot_embed:
        tasks += [f"no embeddings, since {head.cannot_embed}"]
    return ", ".join(tasks)


def _targets(tensors: Mapping[str, Tensor], spec: ModelSpec) -> list[Target]:
    ranks: dict[str, dict[str, int]] = defaultdict(dict)
    for name, tensor in tensors.items():
        found = normalise(name)
        if found.role in (Role.A, Role.EMBEDDING_A) and tensor.ndim:
            rank, place = len(tensor), expert_module(spec.names.respelt(found.module))
            if place and place.form is Form.FUSED and place.experts in spec.experts:
                rank //= spec.experts[place.experts].count
            elif place and tensor.ndim == 3:
                rank = tensor.shape[1]
            ranks[re.sub(r"\.\d+(?=\.|$)", ".*", found.module)][found.module] = rank
    return [Target(name, len(each), sorted(set(each.values()))) for name, each in sorted(ranks.items())]


def _rows(report: Report) -> Iterator[tuple[str, object]]:
    yield "Adapter", report.adapter
    yield "Model", report.model
    yield "Trained on", report.trained_on
    yield "Version", report.version
    yield "Task", report.task
    if labels := report.labels:
        yield "Labels", f"{len(labels)}: {', '.join(labels[:8])}{' ...' * (len(labels) > 8)}"
    width = max((len(target.name) for target in report.targets or ()), default=0)
    for index, target in enumerate(report.targets or ()):
        ranks = ", ".join(map(str, target.ranks))
        yield "" if index else "Targets", f"{target.name:{width}}  {target.modules} of rank {ranks}"
    yield "Also uses", ", ".join(report.features or ())
    if tokens := report.added_tokens:
        yield "Added tokens", f"{len(tokens)}: {' '.join(tokens[:8])}{' ...' * (len(tokens) > 8)}"
    yield "Own files", ", ".join(report.text_files or ())
    if report.file_bytes is not None:
        count = f", {report.parameters:,} parameters" if report.parameters else ""
        yield "File", size_text(report.file_bytes) + count
    if report.pool_bytes is not None:
        yield "In the pool", f"{size_text(report.pool_bytes)} in {report.dtype}"
    yield from (("Note", note) for note in report.notes)
    yield "Fits", {True: "yes", False: f"no: {report.problem}", None: f"unknown: {report.problem}"}[report.fits]


def render(report: Report) -> str:
    """Names come from files that anyone may have written, so control characters are spelt out."""
    lines = (f"{label:14}{value}" for label, value in _rows(report) if value)
    return "\n".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)


def main(argument: str) -> int:
    logging.basicConfig(format="%(levelname)s %(message)s")
    prepare_library()
    flags = json.loads(argument)
    report = inspect(flags)
    print(json.dumps(asdict(report), indent=2) if flags["json"] else render(report))
    return EXIT_STATUS[report.fits]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
