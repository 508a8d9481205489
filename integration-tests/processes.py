"""Finds a launcher's children, for tests that watch them or do them harm."""

import psutil

from .harness import wait_for


def launcher_of(server):
    assert not server.forked, "its children only stand in for the real ones; pass forked=False to serve()"
    return psutil.Process(server.process.pid)


def descendants(server, at_least=3):
    launcher = launcher_of(server)
    wait_for(lambda: len(launcher.children(recursive=True)) >= at_least, 30, server)
    return launcher.children(recursive=True)


def children(server, role):
    return [it for it in launcher_of(server).children() if f"lorax_server.{role}" in it.cmdline()]


def count_children(server, role):
    """A forked child has one stand-in, so this holds for any server."""
    return sum(f"lorax_server.{role}" in it.cmdline() for it in psutil.Process(server.process.pid).children())


def child(server, role):
    (process,) = children(server, role)
    return process


def assert_all_end(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_for(lambda: not any(map(alive, processes)), 30, processes)
