"""Fixtures shared by the end-to-end tests.

LORAX_LAUNCHER  the binary to test; by default the one beside this Python
LORAX_CASES     a folder that adapter_cases.py has already filled; by default target/cases, which is built again
                when the helper modules here or their libraries change
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from .harness import DEVICE_FLAGS, OFFLINE, Cases, serve

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPOSITORY = Path(__file__).parent.parent
CASE_PACKAGES = ["peft", "safetensors", "tokenizers", "torch", "transformers"]


def digest_of_case_sources() -> str:
    scripts = [it.read_text() for it in sorted(Path(__file__).parent.glob("*.py")) if not it.match("test_*")]
    packages = [metadata.version(name) for name in CASE_PACKAGES]
    return hashlib.sha256(repr([scripts, packages]).encode()).hexdigest()[:16]


@pytest.fixture(scope="session")
def cases() -> Cases:
    if prebuilt := os.environ.get("LORAX_CASES"):
        return Cases(Path(prebuilt).resolve())
    folder = REPOSITORY.resolve() / "target/cases" / digest_of_case_sources()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.parent.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "cases.json").exists():
            shutil.rmtree(folder.parent)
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
    with serve(cases.base(), tmp_path_factory.mktemp("cache"), *flags, env=OFFLINE, forked=False) as running:
        yield running


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    """A real model, fetched by its Hub id, which can read the example adapters."""
    flags = ["--pool-memory", "256MiB", "--host-cache-size", "64MiB"]
    with serve(SMOL, tmp_path_factory.mktemp("cache"), *flags, cwd=REPOSITORY, forked=False) as running:
        yield running
