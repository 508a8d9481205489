"""The server and the SDK, each installed from its package into an environment of its own, away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from ..harness import serve
from ..manual import ROOT
from .conftest import MODEL

SHOW_PACKAGES = "import sysconfig; print(sysconfig.get_path('purelib'))"
ASK = """
import importlib.util, sys
from lorax import Client

assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("lorax_server")
prompt = "<|im_start|>user\\nWho are you?<|im_end|>\\n<|im_start|>assistant\\n"
print(Client(sys.argv[1]).generate(prompt, adapter_id="./pirate", max_new_tokens=2).generated_text)
"""


def run(*command, cwd, **variables):
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def installed(folder, *arguments):
    """The Python of a new environment."""
    run(sys.executable, "-m", "venv", folder, cwd=folder.parent)
    run(folder / "bin/pip", "install", "--constraint", ROOT / "constraints.txt", *arguments, cwd=folder)
    return folder / "bin/python"


@pytest.mark.timeout(1800)
def test_a_wheel_built_from_the_sdist_serves_an_adapter_to_the_sdk_alone(tmp_path, monkeypatch):
    for name in ("PYTHONPATH", "LORAX_PYTHON"):
        monkeypatch.delenv(name, raising=False)
    run(sys.executable, "-m", "maturin", "sdist", "--out", tmp_path, cwd=ROOT)
    [sdist] = tmp_path.glob("*.tar.gz")
    # With the archive's own old dates, cargo would take whatever the checkout last built for up to date.
    run("tar", "--extract", "--touch", "--file", sdist, cwd=tmp_path)
    unpacked = tmp_path / sdist.name.removesuffix(".tar.gz")
    # To save time, it shares the checkout's compiled crates and borrows torch and the rest from this environment.
    build = {"MATURIN_PEP517_ARGS": "--profile dev", "CARGO_TARGET_DIR": str(ROOT / "target")}
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", unpacked, cwd=tmp_path, **build)
    [wheel] = tmp_path.glob("*.whl")
    python = installed(tmp_path / "server", "--no-deps", wheel)
    Path(run(python, "-c", SHOW_PACKAGES, cwd=tmp_path), "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    found = run(python, "-c", "import lorax_server; print(lorax_server.__file__)", cwd=tmp_path)
    assert Path(found).is_relative_to(tmp_path)

    shutil.copytree(ROOT / "clients/python", tmp_path / "source")
    client = installed(tmp_path / "client", tmp_path / "source")
    shutil.copytree(ROOT / "examples/adapters/pirate", tmp_path / "pirate")
    monkeypatch.setenv("LORAX_LAUNCHER", str(python.with_name("lorax-launcher")))
    flags = ["--pool-memory", "256MiB", "--host-cache-size", "0"]
    with serve(MODEL, tmp_path / "cache", *flags, cwd=tmp_path, forked=False) as server:
        assert run(client, "-c", ASK, server.url, cwd=tmp_path, no_proxy="127.0.0.1").startswith("Arr")
