"""Starts a server that lives as long as a `with` block."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import urllib.request
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Final

import httpx

from lorax.client import Client
from lorax.errors import LaunchError, ValidationError

READY: Final = re.compile(r"Ready at (http://127\.0\.0\.1:\d+)")
STOP_SECONDS: Final = 10
LAST_LINES: Final = 20
# These would open the server to others, or lock its own client out.
ACCESS: Final = ("host", "hostname", "api_key", "admin_key", "keys_file")


@contextmanager
def launch(model: str | os.PathLike[str], *, quiet: bool = False, **flags: Any) -> Iterator[Client]:
    """Start a private server for `model`, give its client, and stop it when the block ends or this process dies.

    `flags` are those of `lorax-launcher`, such as `max_model_len=4096`, `eager=True` or `lora_modules={"sql": path}`.
    Adapters may be pushed, and last as long as the server unless `state_dir` is given. The start's progress goes to
    standard error unless `quiet`.
    """
    if given := flags.keys() & ACCESS:
        raise ValidationError(f"the server is private, so `{min(given)}` cannot be set; run `lorax-launcher` instead")
    key = secrets.token_hex(16)
    # Other users can read a command line, but not an environment.
    environment = {name: value for name, value in os.environ.items() if name.lower() not in ACCESS} | {"API_KEY": key}
    with ExitStack() as stack:
        state_dir = stack.enter_context(tempfile.TemporaryDirectory(prefix="lorax-state-"))
        flags = {"port": 0, "allow_adapter_updates": True, "state_dir": state_dir} | flags
        command = [_launcher(), f"--model-id={os.fspath(model)}", "--hostname=127.0.0.1", "--stop-with-stdin"]
        command += [word for name, value in flags.items() for word in _words(name, value)]
        url = stack.enter_context(_running(command, environment, quiet))
        # A proxy cannot reach this machine's loopback, and must not see the key.
        direct = httpx.Client(trust_env=False, limits=httpx.Limits()) if urllib.request.getproxies() else None
        session = direct and stack.enter_context(direct)
        yield stack.enter_context(Client(url, timeout=None, session=session, api_key=key))


def _launcher() -> str:
    beside = Path(sys.executable).with_name("lorax-launcher")  # a notebook's PATH often lacks its own environment
    found = shutil.which(os.environ.get("LORAX_LAUNCHER") or str(beside if beside.is_file() else beside.name))
    if found is None:
        raise LaunchError("there is no `lorax-launcher`; install lorax-server, or set LORAX_LAUNCHER to its path")
    return found


def _words(name: str, value: Any) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if isinstance(value, bool) and name in ("prefix_caching", "enable_prefix_caching", "sharded"):
        return [f"{flag.replace('enable-', '')}={value}"]  # False is not their default
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, Mapping):
        if name not in ("lora_modules", "lora_paths"):
            return [f"{flag}={json.dumps(value)}"]
        value = [f"{adapter}={path}" for adapter, path in value.items()]
    return [f"{flag}={item}" for item in (value if isinstance(value, list | tuple) else [value])]


@contextmanager
def _running(command: list[str], environment: dict[str, str], quiet: bool) -> Iterator[str]:
    """The server's URL, once it is ready."""
    process = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # interrupting a cell must not stop the server
    )
    assert process.stdin and process.stdout
    reader = threading.Thread(target=deque, args=[process.stdout, 0], daemon=True)  # discards the later lines
    try:
        url = _read_until_ready(process.stdout, quiet)
        reader.start()
        yield url
    finally:
        process.terminate()
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        if reader.is_alive():
            reader.join()
        process.stdin.close()
        process.stdout.close()


def _read_until_ready(output: IO[str], quiet: bool) -> str:
    last: deque[str] = deque(maxlen=LAST_LINES)
    for line in output:
        if not quiet:
            print(line, end="", file=sys.stderr)
        if ready := READY.search(line):
            return ready[1]
        last.append(line)
    raise LaunchError(f"the server did not start. Its log ends:\n{''.join(last)}")
