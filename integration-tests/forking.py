"""Spares a server's children their imports, which are most of the cost of starting a tiny model."""

import atexit
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent


def forking_python(env=None) -> str:
    """A value for LORAX_PYTHON. Libraries read variables on import, so each `env` has its own fork server."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
    environment.pop("PYTEST_CURRENT_TEST", None)
    return _start(frozenset(environment.items()))


def launchers_python(environment) -> str:
    """The one that the launcher would choose, which need not be the one that runs the tests."""
    beside = Path(environment.get("LORAX_LAUNCHER") or sys.executable).with_name("python3")
    return os.path.abspath(shutil.which(environment.get("LORAX_PYTHON") or (beside if beside.is_file() else "python3")))


@cache
def _start(variables) -> str:
    environment, folder = dict(variables), Path(tempfile.mkdtemp(dir="/tmp"))  # a socket's path must be short
    python = launchers_python(environment)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen()
        command = [python, "-u", HERE / "fork_server.py", str(listener.fileno())]
        server = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=environment)
    atexit.register(shutil.rmtree, folder)
    atexit.register(server.communicate)

    caller = [python, "-I", "-S", HERE / "forked_python.py", folder / "socket"]
    (folder / "python").write_text(f'#!/bin/sh\nexec {shlex.join(map(str, caller))} "$@"\n')
    (folder / "python").chmod(0o755)
    return str(folder / "python")
