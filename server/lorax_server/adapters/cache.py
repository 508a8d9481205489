"""The disk tier: a capped folder of packed adapters that several launchers may share.

A file's modification time is its last use. Whoever needs a file to stay holds a shared `flock` on it.
"""

import errno
import fcntl
import hashlib
import math
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Final

import torch

from lorax_server.adapters.adapter import Adapter
from lorax_server.adapters.base import Base
from lorax_server.adapters.packed_file import FORMAT, DamagedFileError, PackedAdapter, TextFile, write_packed
from lorax_server.adapters.packing import Pages
from lorax_server.errors import UserError
from lorax_server.sizes import size_text

DEFAULT_SHARE_OF_FREE_SPACE: Final = 0.25
# A packed adapter that was just handed out is spared for this long, which is ample for its user to lock it.
GRACE_SECONDS: Final = 1.0
# Rather than pass the cap, a writer waits this long for spared packed adapters to become free.
PATIENCE_SECONDS: Final = 2.0
HEADERS_BYTES: Final = 1 << 20  # more than the headers of all the packed adapters that are being written
PARTIAL: Final = ".partial"


@dataclass(frozen=True)
class CachedAdapter:
    version: str
    path: Path
    pages: int
    rank: int
    vocab: int
    text_files: tuple[TextFile, ...]
    base_model_name: str | None

    @classmethod
    def read(cls, version: str, path: Path, now_at: Path | None = None) -> "CachedAdapter":
        with PackedAdapter(now_at or path) as packed:
            directory = packed.directory
            return cls(
                version,
                path,
                packed.pages,
                directory.rank,
                directory.vocab,
                tuple(packed.text_files),
                packed.base_model_name,
            )


class DiskCache:
    def __init__(self, cache_dir: Path, base: Base, dtype: torch.dtype, capacity: int | None) -> None:
        self.folder = cache_dir.absolute() / "images"
        self.spec, self.dtype = base.spec, dtype
        layout = (FORMAT, str(dtype), base.identity)
        self._layout = hashlib.sha256(repr(layout).encode()).hexdigest()[:16]
        with self._writing(), self._exclusive():
            if capacity is None:
                held = sum(status.st_size for _, status in self._files())
                capacity = int((shutil.disk_usage(self.folder).free + held) * DEFAULT_SHARE_OF_FREE_SPACE)
            self.capacity = capacity
            self._make_room(0)

    def find(self, version: str) -> CachedAdapter | None:
        path = self._path(version)
        with suppress(OSError):
            os.utime(path)
        try:
            return CachedAdapter.read(version, path)
        except DamagedFileError:
            return None

    def check_fits(self, size: int) -> None:
        if size > self.capacity:
            raise UserError(
                f"the adapter needs {size_text(size)}, but the whole disk cache is {size_text(self.capacity)}; "
                "use a smaller adapter, or raise --disk-cache-size"
            )

    def store(self, version: str, pages: Pages, adapter: Adapter) -> CachedAdapter:
        path, partial = self._path(version), self.folder / f"{uuid.uuid4().hex}{PARTIAL}"
        size = pages.elements.nbytes + sum(map(len, adapter.text.values()))
        with self._writing(), ExitStack() as cleanup:
            with self._exclusive():
                spare, _ = self._make_room(size, evict=False)
                file = cleanup.enter_context(_claimed(partial, size)) if spare >= 0 else None
            if file is None:
                # Packing may yet refuse the adapter, so where it will cost others their place, that comes first.
                pages = pages._replace(progress=iter([len(pages.finish())]))
                with self._room_for(size) as spare:
                    file = cleanup.enter_context(_claimed(partial, size))
            write_packed(file.fileno(), pages, adapter)
            packed = CachedAdapter.read(version, path, partial)
            with self._room_for(0) if spare < HEADERS_BYTES else self._exclusive():  # `size` left out the header
                if not path.exists():  # else another launcher was quicker, and its file may already be locked
                    partial.rename(path)
        return packed

    def _path(self, version: str) -> Path:
        return self.folder / f"{version}-{self._layout}.image"

    @contextmanager
    def _room_for(self, size: int) -> Iterator[int]:
        """Like `_exclusive`, once there is room or no hope of it. Gives the bytes that will be left under the cap."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            with self._exclusive():
                spare, wait = self._make_room(size)
                if spare >= 0 or time.monotonic() + wait > deadline:
                    yield spare
                    return
            time.sleep(wait)

    def _make_room(self, size: int, evict: bool = True) -> tuple[int, float]:
        """Evicts the least recently used. Files in use are skipped, so they alone can exceed the cap.

        Returns the bytes left under the cap, and the seconds until a packed adapter that was spared may go.
        """
        files = sorted(self._files(), key=lambda file: file[1].st_mtime_ns)
        spare = self.capacity - size - sum(status.st_size for _, status in files)
        now, wait = time.time(), math.inf
        for path, status in files:
            abandoned = path.endswith(PARTIAL)  # unless it is locked, its writer has died
            if abandoned or (evict and spare < 0):
                with suppress(OSError), open(path, "r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if abandoned or abs(now - status.st_mtime) >= GRACE_SECONDS:
                        os.unlink(path)
                        spare += status.st_size
                    else:
                        wait = min(wait, status.st_mtime + GRACE_SECONDS - now)
        return spare, wait

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        with os.scandir(self.folder) as entries:
            for entry in entries:
                if entry.name.endswith((".image", PARTIAL)):
                    with suppress(FileNotFoundError):
                        yield entry.path, entry.stat()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Orders changes to the folder among threads and launchers. It is never held while a file is written."""
        self.folder.mkdir(parents=True, exist_ok=True)  # the cache is disposable, so it may have been deleted
        with (self.folder / "lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise UserError(
                    f"the disk that holds {self.folder} is full ({error.strerror}); "
                    "free some space, lower --disk-cache-size or move --cache-dir"
                ) from error
            raise UserError(
                f"cannot write to {self.folder} ({error.strerror}); point --cache-dir at a writable folder"
            ) from error


@contextmanager
def _claimed(partial: Path, size: int) -> Iterator[BinaryIO]:
    """A new file, locked so that it is not taken for abandoned, and of its full size so that other writers count it."""
    with partial.open("xb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH)
            file.truncate(size)
            yield file
        finally:
            partial.unlink(missing_ok=True)
