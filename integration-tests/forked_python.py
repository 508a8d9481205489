"""`forked_python.py SOCKET ARGUMENT...`: run in place of Python by the launcher, it has fork_server.py do the work.

The fork gets this process's streams, folder, environment and signals, and its exit becomes this process's. It is not
the launcher's child, so a test that suspends, limits or measures processes needs real ones.
"""

import json
import os
import signal
import socket
import sys

RUNS_A_MODULE = ["-u", "-X", "faulthandler", "-c"]

if __name__ == "__main__":
    _, path, *arguments = sys.argv
    if arguments[: len(RUNS_A_MODULE)] != RUNS_A_MODULE:
        os.execv(sys.executable, [sys.executable, *arguments])
    code, *arguments = arguments[len(RUNS_A_MODULE) :]
    order = {"code": code, "arguments": arguments, "cwd": os.getcwd(), "environment": dict(os.environ)}

    fork = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    fork.connect(path)
    socket.send_fds(fork, [json.dumps(order).encode()], [0, 1, 2])
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: fork.send(bytes([number])))
    status = int(fork.recv(16))
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)
