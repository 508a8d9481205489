"""Fixtures shared by the end-to-end tests.

LORAX_LAUNCHER  the binary to test; by default the one beside this Python
LORAX_CASES     a folder that adapter_cases.py has already filled; by default it is built once per run
"""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest

from .harness import DEVICE_FLAGS, OFFLINE, Cases, serve

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPOSITORY = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def cases(tmp_path_factory) -> Cases:
    if prebuilt := os.environ.get("LORAX_CASES"):
        return Cases(Path(prebuilt).resolve())
    own = tmp_path_factory.getbasetemp()
    run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own  # workers share what the first of them builds
    folder = run / "cases"
    with (run / "cases.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "cases.json").exists():
            command = [sys.executable, "-m", "integration-tests.adapter_cases", folder]
            subprocess.run(command, check=True, cwd=REPOSITORY)
    return Cases(folder)


@pytest.fixture(
    scope="module", params=[it if it == "cpu" else pytest.param(it, marks=pytest.mark.gpu) for it in DEVICE_FLAGS]
)
def device(request):
    return request.param


@pytest.fixture(scope="session")
def scratch(tmp_path_factory) -> Path:
    """An adapter root of `server` that tests may write to."""
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture(scope="session")
def server(cases, scratch, tmp_path_factory):
    """The tiny Llama on the CPU, with room for every case at once."""
    flags = ["--adapter-root", cases.folder, "--adapter-root", scratch, "--pool-memory", "128MiB"]
    flags += ["--host-cache-size", "64MiB"]
    with serve(cases.base(), tmp_path_factory.mktemp("cache"), *flags, env=OFFLINE) as running:
        yield running


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    """A real model, fetched by its Hub id, which can read the example adapters."""
    flags = ["--pool-memory", "256MiB", "--host-cache-size", "64MiB"]
    with serve(SMOL, tmp_path_factory.mktemp("cache"), *flags, cwd=REPOSITORY) as running:
        yield running
