"""The server and the SDK, each installed from a git URL into an environment of its own, away from the checkout."""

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


def published(folder):
    """The URL of a repository with the SDK and only the sdist's files, so that one build shows that both are whole."""
    run(sys.executable, "-m", "maturin", "sdist", "--out", folder, cwd=ROOT)
    [sdist] = folder.glob("*.tar.gz")
    run("tar", "--extract", "--file", sdist, cwd=folder)
    repository = folder / sdist.name.removesuffix(".tar.gz")
    shutil.copytree(ROOT / "clients/python", repository / "clients/python")
    shutil.copy(ROOT / ".gitignore", repository)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message", "Publish"]):
        run("git", *command, cwd=repository, GIT_CONFIG_GLOBAL=os.devnull)
    return f"git+{repository.as_uri()}"


@pytest.mark.timeout(1800)
def test_a_wheel_built_from_a_git_url_has_its_notices_and_serves_an_adapter_to_the_sdk_alone(tmp_path, monkeypatch):
    for name in ("PYTHONPATH", "LORAX_PYTHON"):
        monkeypatch.delenv(name, raising=False)
    url = published(tmp_path)
    # To save time, it shares the checkout's compiled crates and borrows torch and the rest from this environment.
    build = {"MATURIN_PEP517_ARGS": "--profile dev", "CARGO_TARGET_DIR": str(ROOT / "target")}
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", url, cwd=tmp_path, **build)
    [wheel] = tmp_path.glob("*.whl")
    python = installed(tmp_path / "server", "--no-deps", wheel)
    packages = Path(run(python, "-c", SHOW_PACKAGES, cwd=tmp_path))
    [notices] = packages.glob("lorax_server-*.dist-info/licenses/THIRD-PARTY-NOTICES.txt")
    assert notices.read_bytes() == (ROOT / notices.name).read_bytes()
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    found = run(python, "-c", "import lorax_server; print(lorax_server.__file__)", cwd=tmp_path)
    assert Path(found).is_relative_to(tmp_path)

    client = installed(tmp_path / "client", f"{url}#subdirectory=clients/python")
    shutil.copytree(ROOT / "examples/adapters/pirate", tmp_path / "pirate")
    monkeypatch.setenv("LORAX_LAUNCHER", str(python.with_name("lorax-launcher")))
    flags = ["--pool-memory", "256MiB", "--host-cache-size", "0"]
    with serve(MODEL, tmp_path / "cache", *flags, cwd=tmp_path, forked=False) as server:
        assert run(client, "-c", ASK, server.url, cwd=tmp_path, no_proxy="127.0.0.1").startswith("Arr")
