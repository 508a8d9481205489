"""Checks finished JSON against its whole schema, in processes that are kept between checks.

A schema is a stranger's program, so each check has little time and memory, and one that passes them ends its process.
"""

import subprocess
import sys
from contextlib import suppress
from queue import Empty, SimpleQueue
from subprocess import DEVNULL, PIPE

START = "import sys; sys.path[:] = sys.argv[1:]; from lorax_server.sampling.check_worker import main; main()"


class Checker:
    """For any number of threads. Each check that runs at once has a process."""

    def __init__(self) -> None:
        self.idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()

    def breach(self, json_schema: str, text: str) -> str:
        """What is wrong with `text`, or nothing."""
        worker, fields = self.take(), [json_schema.encode(), text.encode()]
        assert worker.stdin and worker.stdout
        with suppress(BrokenPipeError):
            worker.stdin.write(b"%d %d\n" % (len(fields[0]), len(fields[1])) + b"".join(fields))
            worker.stdin.flush()
            if reply := worker.stdout.readline():
                self.idle.put(worker)
                return reply.decode().strip()
        with suppress(BrokenPipeError), worker:
            worker.kill()
        return "checking it takes too much time or memory"

    def take(self) -> "subprocess.Popen[bytes]":
        with suppress(Empty):
            while (worker := self.idle.get_nowait()).poll() is not None:
                pass
            return worker
        command = [sys.executable, "-I", "-S", "-c", START, *sys.path]
        return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
