"""Keeps the disk cache under `--disk-cache-size`. Several launchers may share its folder.

It holds packed adapters, which are files, and downloads, which are folders with their full size in their name.
An entry's modification time is its last use. Whoever needs an entry to stay holds a shared `flock` on it.
"""

import errno
import fcntl
import logging
import math
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Final, NamedTuple

from lorax_server.adapters import cancellation
from lorax_server.errors import UserError
from lorax_server.sizes import size_text

log = logging.getLogger(__name__)

# Every release that shares the folder counts and evicts files by these names, so they must not change.
PACKED_FOLDER: Final = "images"
PACKED_SUFFIX: Final = ".image"
PARTIAL: Final = ".partial"  # an entry that is of no use once its owner has gone
DOWNLOADS_FOLDER: Final = "downloads"
DOWNLOAD_LOCK: Final = "owner"
DOWNLOAD_NAME: Final = re.compile(rf"[0-9a-f]{{32,}}-([0-9]+)({re.escape(PARTIAL)})?")  # its key and its size

DEFAULT_SHARE_OF_FREE_SPACE: Final = 0.25
# A packed adapter that was just handed out is spared for this long, which is ample for its user to lock it.
GRACE_SECONDS: Final = 1.0
# Rather than pass the cap, a writer waits this long for spared entries to become free.
PATIENCE_SECONDS: Final = 2.0
# The folder's lock is held for one scan. A launcher that holds it for longer than this has been stopped or frozen.
LOCK_SECONDS: Final = 5.0
LOCK_POLL_SECONDS: Final = 0.002


class _Entry(NamedTuple):
    path: str
    size: int
    used_at: float
    is_download: bool
    is_partial: bool


class DiskSpace:
    def __init__(self, cache_dir: Path, capacity: int | None) -> None:
        self.packed, self._downloads = cache_dir.absolute() / PACKED_FOLDER, cache_dir.absolute() / DOWNLOADS_FOLDER
        self._threads = threading.Lock()
        self._lock_is_stuck = False
        with self.writing(), self.exclusive():
            if capacity is None:
                held = sum(entry.size for entry in self._entries())
                capacity = int((shutil.disk_usage(self.packed).free + held) * DEFAULT_SHARE_OF_FREE_SPACE)
            self.capacity = capacity
            self.make_room(0)

    def check_fits(self, what: str, size: int) -> None:
        if size > self.capacity:
            raise UserError(
                f"{what} needs {size_text(size)}, but the whole disk cache is {size_text(self.capacity)}; "
                "use a smaller adapter, or raise --disk-cache-size"
            )

    @contextmanager
    def partial_file(self, size: int) -> Iterator[BinaryIO]:
        """A new file, locked so that it is not taken for abandoned, and of its full size so that others count it."""
        path = self.packed / f"{uuid.uuid4().hex}{PARTIAL}"
        with path.open("xb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                file.truncate(size)
                yield file
            finally:
                path.unlink(missing_ok=True)

    def has_download(self, key: str, size: int) -> bool:
        return os.path.isdir(self._downloads / f"{key}-{size}")

    @contextmanager
    def download_folder(self, size: int, key: str | None = None) -> Iterator[Path]:
        """Room for `size` bytes. With a `key` the folder stays until it is evicted, and may hold files already."""
        with ExitStack() as cleanup:
            with self.writing(), self.room_for(0 if key and self.has_download(key, size) else size):
                folder = None
                if key:
                    with suppress(BlockingIOError, PermissionError):  # being evicted, or another user's
                        folder = cleanup.enter_context(_locked(self._downloads / f"{key}-{size}"))
                if folder is None:
                    folder = cleanup.enter_context(_locked(self._downloads / f"{uuid.uuid4().hex}-{size}{PARTIAL}"))
                    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            try:
                yield folder
            except BaseException:
                cleanup.close()
                with suppress(OSError), self.exclusive():
                    _evict(str(folder), is_download=True)  # it would count as whole
                raise

    @contextmanager
    def room_for(self, size: int) -> Iterator[int]:
        """Like `exclusive`, once there is room or no hope of it. Gives the bytes that will be left under the cap."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            with self.exclusive():
                spare, wait = self.make_room(size)
                if spare >= 0 or time.monotonic() + wait > deadline:
                    yield spare
                    return
            cancellation.sleep(wait)

    def make_room(self, size: int, evict: bool = True) -> tuple[int, float]:
        """Evicts the least recently used. Entries in use are skipped, so they alone can exceed the cap.

        Returns the bytes left under the cap, and the seconds until an entry that was spared may go.
        """
        entries = sorted(self._entries(), key=lambda entry: entry.used_at)
        spare = self.capacity - size - sum(entry.size for entry in entries)
        now, wait = time.time(), math.inf
        for entry in entries:
            is_new = abs(now - entry.used_at) < GRACE_SECONDS
            if entry.is_partial:
                # Unless it is locked, its owner has died. A new one may have been made without the folder's lock.
                goes = not (is_new and (entry.is_download or self._lock_is_stuck))
            else:
                goes = evict and spare < 0
                if goes and is_new and not entry.is_download:
                    goes, wait = False, min(wait, entry.used_at + GRACE_SECONDS - now)
            if goes:
                with suppress(OSError):
                    _evict(entry.path, entry.is_download)
                    spare += entry.size
        return spare, wait

    def _entries(self) -> Iterator[_Entry]:
        with os.scandir(self.packed) as files:
            for file in files:
                if file.name.endswith((PACKED_SUFFIX, PARTIAL)):
                    with suppress(FileNotFoundError):
                        status = file.stat()
                        yield _Entry(file.path, status.st_size, status.st_mtime, False, file.name.endswith(PARTIAL))
        with suppress(FileNotFoundError), os.scandir(self._downloads) as folders:
            for folder in folders:
                if named := DOWNLOAD_NAME.fullmatch(folder.name):  # anything else is not ours
                    with suppress(FileNotFoundError):
                        yield _Entry(folder.path, int(named[1]), folder.stat().st_mtime, True, bool(named[2]))

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Orders changes to the folder among threads and launchers. It is never held while a file is written.

        Among launchers it only keeps the count exact, so work goes on without it while another never lets go.
        """
        self.packed.mkdir(parents=True, exist_ok=True)  # the cache is disposable, so it may have been deleted
        with self._threads, (self.packed / "lock").open("ab") as lock:
            deadline = time.monotonic() + (0 if self._lock_is_stuck else LOCK_SECONDS)
            while not (is_locked := try_lock(lock)) and time.monotonic() < deadline:
                time.sleep(LOCK_POLL_SECONDS)
            if not (is_locked or self._lock_is_stuck):
                log.warning("another launcher has held %s for %g s; going on without it", lock.name, LOCK_SECONDS)
            self._lock_is_stuck = not is_locked
            yield

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            folder = self.packed.parent
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise UserError(
                    f"the disk that holds {folder} is full ({error.strerror}); "
                    "free some space, lower --disk-cache-size or move --cache-dir"
                ) from error
            raise UserError(
                f"cannot write to {folder} ({error.strerror}); point --cache-dir at a writable folder"
            ) from error


def try_lock(file: BinaryIO) -> bool:
    """Takes an exclusive `flock` if it is free. A blocking call could wait for ever on a process that was stopped."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _locked(download: Path) -> Iterator[Path]:
    download.mkdir(0o700, parents=True, exist_ok=True)
    with (download / DOWNLOAD_LOCK).open("a+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        os.utime(download)
        yield download


def _evict(path: str, is_download: bool) -> None:
    """Raises `BlockingIOError` if the entry is in use."""
    with open(os.path.join(path, DOWNLOAD_LOCK), "ab") if is_download else open(path, "r+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if is_download:
            shutil.rmtree(path)
        else:
            os.unlink(path)
