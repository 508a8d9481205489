"""Amounts of bytes: how many this process may use, and how one is written in a message."""

import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

GIB = 1 << 30
CGROUPS = Path("/sys/fs/cgroup")
PROCESS = Path("/proc/self")
# Each limit, and the field of /proc/self/status that counts against it.
RLIMITS = {resource.RLIMIT_AS: "VmSize", resource.RLIMIT_DATA: "VmData"}


def host_memory_bytes() -> int:
    """What the server's processes may use together."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _cgroup_limit_files():
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(file.read_text()))
    return min(limits)


def process_memory_bytes() -> int:
    """The same, but no more than this process's own limits (`ulimit -v` and `-d`) leave it."""
    limits = [host_memory_bytes()]
    for kind, field in RLIMITS.items():
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            used = re.search(rf"{field}:\s*(\d+) kB", _process_file("status"))
            limits.append(max(0, limit - (1024 * int(used[1]) if used else 0)))
    return min(limits)


def _cgroup_limit_files() -> Iterator[Path]:
    """Of this process's cgroup and all above it, in both versions. Outside a container, the root's sets no limit."""
    for controller, folder, name in (
        ("", CGROUPS, "memory.max"),
        ("memory", CGROUPS / "memory", "memory.limit_in_bytes"),
    ):
        found = re.search(rf"^\d+:{controller}:/(.*)$", _process_file("cgroup"), re.MULTILINE)
        own = PurePosixPath(found[1] if found else "")
        yield from (folder / group / name for group in (own, *own.parents))


def _process_file(name: str) -> str:
    with suppress(OSError):
        return (PROCESS / name).read_text(errors="replace")
    return ""


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"
