"""Scenarios that time the server's start, and say where the time went."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import psutil
from client import BenchmarkError
from launch import Server
from reference import Workspace
from result import Result
from session import Session

TARGET_SECONDS = 30
# Each phase after the first, by the words that begin it in the log.
PHASES = {
    "loading weights": "weights",
    "compiling kernels": "kernels",
    "capturing graphs": "graphs",
    "Loaded in": "the rest",
}


def phases(server: Server) -> str:
    log, begins = server.log.read_text(errors="replace"), {"imports and checks": server.started_at}
    for words, name in PHASES.items():
        if line := re.search(rf"^(\S+)Z +INFO {words}", log, re.MULTILINE):
            begins[name] = datetime.fromisoformat(f"{line[1]}+00:00").timestamp()
    spans = zip(begins, pairwise([*begins.values(), server.ready_at]), strict=True)
    return ", ".join(f"{name} {end - begin:.1f}" for name, (begin, end) in spans) if len(begins) > 1 else "no phases"


def start_to_ready(case: str, server: Server, detail: str) -> Result:
    seconds = server.ready_at - server.started_at
    return Result(f"Start to ready, {case}", seconds, " s", TARGET_SECONDS, detail=phases(server) + detail)


def use_an_empty_kernel_cache(workspace: Workspace) -> None:
    """A kernel that is first needed after the start would leave no trace in a cache that has it already."""
    cache = workspace.root / "triton"
    shutil.rmtree(cache, ignore_errors=True)
    os.environ["TRITON_CACHE_DIR"] = str(cache)


def compiled_between(start: float, end: float) -> int:
    """Kernels that Triton added to its cache."""
    kernels = Path(os.environ["TRITON_CACHE_DIR"]).glob("*/*.cubin")
    return sum(start <= kernel.stat().st_mtime <= end for kernel in kernels)


def startup(run: Session) -> Iterator[Result]:
    server = run.server()
    late = compiled_between(server.ready_at, time.time())
    yield Result("Kernels compiled after ready", late, "", 0, detail="over all that this server was sent")
    detail = ""
    if early := compiled_between(server.started_at, server.ready_at):
        detail = f"; {server.ready_at - server.started_at:.1f} s with {early} kernels to compile"
        run.stop()
        server = run.server()
    yield start_to_ready("kernels cached", server, detail)


def file_system(path: Path) -> str:
    mounts = [it for it in psutil.disk_partitions(all=True) if path.is_relative_to(it.mountpoint)]
    return str(max(reversed(mounts), key=lambda it: len(it.mountpoint)).fstype)


def drop_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())  # pages that are not yet written would stay
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cold_start(run: Session) -> Iterator[Result]:
    if run.shape.hub_id:
        raise BenchmarkError("it needs a --shape of random weights")
    if not run.started:
        run.server()  # fills Triton's cache
    run.stop()
    folder = run.workspace.model_folder.resolve()
    for path in folder.glob("*.safetensors"):
        drop_from_page_cache(path)
    yield start_to_ready("weights dropped from the page cache", run.server(), f"; on {file_system(folder)}")
