"""Tests that need outside programs. `make test-heavy` installs those and runs them.

LORAX_TOOLS  the folder that holds the programs, each in a folder of its own; by default, `tools` in this virtualenv
"""

import os
import shutil
import sys
from pathlib import Path

import pytest

from ..harness import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parent.parent.parent / "examples/adapters"


@pytest.fixture(scope="session")
def tools() -> Path:
    return Path(os.environ.get("LORAX_TOOLS") or Path(sys.prefix) / "tools").absolute()


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    """SmolLM2 behind an API key, started in `folder`, where tests may add to the example adapters."""
    folder = tmp_path_factory.mktemp("smol")
    shutil.copytree(EXAMPLES, folder / "examples/adapters")
    flags = ["--preloaded-adapter-ids", "./examples/adapters/pirate", "./examples/adapters/json", "--api-key", "a-key"]
    flags += ["--pool-memory", "256MiB", "--host-cache-size", "64MiB"]
    with serve(MODEL, tmp_path_factory.mktemp("cache"), *flags, cwd=folder) as running:
        running.folder, running.api_key, running.model = folder, "a-key", MODEL
        running.http.headers["Authorization"] = "Bearer a-key"
        yield running
