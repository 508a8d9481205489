"""A forked Python must look to its caller as a real one does, or the tests that use one would prove less."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from .forking import forking_python
from .harness import OFFLINE
from .processes import assert_all_end

WAITS = "import os, time; print(os.getpid()); time.sleep(600)"


def start(python, code, *arguments, **options):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([python, "-u", "-X", "faulthandler", "-c", code, *arguments], text=True, **pipes, **options)


@pytest.mark.parametrize("ending", ["pass", "sys.exit(3)", "sys.exit('words')", "1 / 0", "os.kill(os.getpid(), 9)"])
def test_it_starts_and_ends_as_a_real_one_does(tmp_path, ending):
    code = f"import os, sys; print(input(), sys.argv, os.getcwd(), os.environ['OWN']); {ending}"

    def outcome(python):
        with start(python, code, "a b", cwd=tmp_path, env=os.environ | {"OWN": "é"}) as process:
            output, errors = process.communicate("a line\n")
        return process.returncode, output, errors.splitlines()[-1:]

    assert outcome(forking_python(OFFLINE)) == outcome(sys.executable)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_fork_too(number):
    with start(forking_python(OFFLINE), WAITS) as process:
        fork = psutil.Process(int(process.stdout.readline()))
        assert fork.pid != process.pid
        process.send_signal(number)
        assert process.wait() == -number
    assert_all_end([fork])
