"""Prepares a grammar and tries to compile it, in a process of its own with little time, memory and stack.

A grammar is a stranger's program. One that passes here cannot hang the shard or bring it down, and no Python code
parses it there.
"""

import json
import resource
import runpy
import subprocess
import sys
import threading
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from os.path import dirname, join
from subprocess import PIPE
from typing import Any, NamedTuple

from lorax_server.sampling.guidance import GrammarError, Tokenizer, load
from lorax_server.sampling.schema import prepare

CPU_SECONDS = 2
MEMORY_BYTES = 768 << 20  # of address space
STACK_BYTES = 1 << 20  # less than any of the shard's threads has
POLL_SECONDS = 0.05
REFUSED = 3  # the exit status with which the output is a reason, and not the grammar
START = "import sys; sys.path.append(sys.argv[1]); from lorax_server.sampling.trial import main; main(sys.argv[2])"


class Prepared(NamedTuple):
    grammars: bytes  # as llguidance is to be given them
    needs_check: bool  # they allow more than their JSON Schemas do


def try_grammars(grammars: str, library_path: str, is_wanted: Callable[[], bool]) -> Prepared:
    """The trial is killed if `is_wanted` turns false."""
    command = [sys.executable, "-I", "-S", "-c", START, dirname(dirname(dirname(__file__))), library_path]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as trial, ThreadPoolExecutor(1) as thread:
        exchange = thread.submit(trial.communicate, grammars.encode())
        while is_wanted():
            if wait([exchange], POLL_SECONDS).done:
                break
        else:
            trial.kill()
            raise GrammarError("nobody waits for it any more")
    output, errors = exchange.result()
    if trial.returncode == REFUSED:
        raise GrammarError(output.decode())
    if trial.returncode < 0:
        raise GrammarError("it takes too much time or memory to compile; make it smaller, or lower its bounds")
    if trial.returncode:
        raise RuntimeError(f"the trial of a grammar failed: {errors.decode(errors='replace')[-1000:]}")
    return Prepared(output[1:], bool(output[0]))


def prepare_all(grammars: list[dict[str, Any]], library_path: str) -> Prepared:
    needs_check = False
    for grammar in grammars:
        if "json_schema" in grammar:
            grammar["json_schema"], is_looser = prepare(grammar["json_schema"])
            needs_check |= is_looser
        elif "name" in grammar:  # the first is the router's own, and has no name
            grammar["lark_grammar"] = as_lark(grammar["lark_grammar"], library_path)
    return Prepared(json.dumps({"grammars": grammars}).encode(), needs_check)


def as_lark(lark_or_gbnf: str, library_path: str) -> str:
    """Runs llguidance's converter by its path, since this process has no site packages."""
    convert = runpy.run_path(join(dirname(library_path), "gbnf_to_lark.py"))["any_to_lark"]
    try:
        return str(convert(lark_or_gbnf))
    except Exception as error:
        raise GrammarError(f"it has no `start:` rule, as Lark does, and is not GBNF: {str(error)[:200]}") from None


def main(library_path: str) -> None:
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: CPU_SECONDS, resource.RLIMIT_AS: MEMORY_BYTES}
    for kind, limit in limits.items():
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, limit))
    tokenizer = Tokenizer(load(library_path), bytes(range(256)), array("I", [1] * 256 + [0]).tobytes(), [256])
    threading.stack_size(STACK_BYTES)
    try:
        prepared = prepare_all(json.load(sys.stdin.buffer)["grammars"], library_path)
        ThreadPoolExecutor(1).submit(tokenizer.compile, prepared.grammars).result()
    except GrammarError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.exit(REFUSED)
    sys.stdout.buffer.write(bytes([prepared.needs_check]) + prepared.grammars)
