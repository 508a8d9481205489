"""`fork_server.py FD`: imports the shard and the loader once, and forks a Python for each call of forked_python.py.

FD is a listening Unix socket. It ends when standard input closes, and each fork ends with its caller.
"""

import faulthandler
import json
import os
import select
import signal
import socket
import sys
import threading
from contextlib import suppress

from lorax_server import rpc

MAX_ORDER_BYTES = 1 << 20


def await_caller(listener):
    """Returns only in a fork."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        caller, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return caller
        caller.close()
    os._exit(0)


def supervise(caller, worker):
    """Passes the caller's signals on to the worker, and the worker's exit status back."""

    def pass_signals_on():
        with suppress(OSError):
            while number := caller.recv(1):
                os.kill(worker, number[0])
        os.killpg(worker, signal.SIGKILL)

    threading.Thread(target=pass_signals_on, daemon=True).start()
    os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)  # until it is reaped, no other group can get its id
    os.killpg(worker, signal.SIGKILL)
    with suppress(OSError):
        caller.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))
    os._exit(0)


def become(order, streams):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(order["cwd"])
    os.environ.clear()
    os.environ.update(order["environment"])
    sys.argv = ["-c", *order["arguments"]]
    faulthandler.enable()


if __name__ == "__main__":
    del sys.path[0]
    with rpc.importing():
        import lorax_server.loader.service
        import lorax_server.shard.service  # noqa: F401

    caller = await_caller(socket.socket(fileno=int(sys.argv[1])))
    message, streams, _, _ = socket.recv_fds(caller, MAX_ORDER_BYTES, 3)
    worker = os.fork()
    os.setpgid(worker, 0)  # by both, since either may run first
    if worker:
        for stream in streams:
            os.close(stream)
        supervise(caller, worker)
    caller.close()
    order = json.loads(message)
    become(order, streams)
    exec(order["code"], {"__name__": "__main__"})
