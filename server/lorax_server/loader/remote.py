"""What the Hub and buckets have in common: files that are listed as of one moment, then downloaded as listed."""

import errno
import os
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Final

from lorax_server.errors import UserError
from lorax_server.sizes import size_text

PROGRESS_SECONDS: Final = 0.2


@dataclass(frozen=True)
class Commit:
    sha: str  # for a bucket, a hash of its listing
    sizes: dict[str, int]  # of every file; 0 where the Hub does not say
    public: bool = False
    pipeline_tag: str | None = None
    etags: dict[str, str] = field(default_factory=dict)  # in a bucket, whose files can change under their names

    def only(self, names: Sequence[str]) -> "Commit":
        etags = {name: self.etags[name] for name in names if name in self.etags}
        return replace(self, sizes={name: self.sizes[name] for name in names}, etags=etags)


@dataclass(frozen=True, kw_only=True)
class Remote(ABC):
    id: str
    revision: str = "main"
    cache: Path  # where downloads go
    is_in_disk_cache: bool = False  # else `cache` is the Hub cache

    @abstractmethod
    def look_up(self, seconds: float, gated_file: str) -> Commit:
        """Lists the files, if the caller may read `gated_file`."""

    @abstractmethod
    def download(self, commit: Commit, names: Sequence[str]) -> Generator[tuple[int, int], None, None]:
        """Fetches those that the cache lacks into `snapshot`, yielding bytes done and in all (0 if unknown).

        Closing the generator abandons the downloads.
        """

    @property
    @abstractmethod
    def _folder(self) -> Path:
        """Its part of the cache."""

    @abstractmethod
    def _explain(self, error: BaseException) -> UserError:
        """What a library's error means, and its remedy."""

    def with_sizes(self, commit: Commit) -> Commit:
        """Asks for the sizes that the listing left out."""
        return commit

    def in_disk_cache(self, folder: Path) -> "Remote":
        """The same, downloading into a folder that has room for the files as they were listed, and no more."""
        return replace(self, cache=folder, is_in_disk_cache=True)

    @property
    def cache_flag(self) -> str:
        return "--cache-dir" if self.is_in_disk_cache else "--huggingface-hub-cache"

    def snapshot(self, commit: Commit) -> Path:
        return self._folder / "snapshots" / commit.sha

    def cached_snapshot(self) -> Path | None:
        """Where this revision pointed when it was last downloaded."""
        sha = self.revision
        with suppress(OSError, ValueError):
            sha = (self._folder / "refs" / self.revision).read_text().strip()
        snapshot = self._folder / "snapshots" / sha
        return snapshot if os.path.isdir(snapshot) else None

    def remember(self, commit: Commit) -> None:
        """Lets `cached_snapshot` find the commit. The Hub's library does this only for downloads by branch name."""
        if self.revision == commit.sha or self.cached_snapshot() == self.snapshot(commit):
            return
        ref, partial = self._folder / "refs" / self.revision, self._folder / f".{uuid.uuid4().hex}"
        with suppress(OSError):  # the cache may be read-only
            ref.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(commit.sha)
            partial.replace(ref)

    def missing(self, commit: Commit, names: Sequence[str]) -> list[str]:
        """Weights of the wrong length count too. Other files may have been edited on purpose."""

        def is_whole(name: str) -> bool:
            file, size = self.snapshot(commit) / name, commit.sizes[name]
            return file.is_file() and (not name.endswith((".safetensors", ".bin")) or size in (0, file.stat().st_size))

        return [name for name in names if not is_whole(name)]

    def _check_space(self, needed: int) -> None:
        self.cache.mkdir(parents=True, exist_ok=True)
        if needed > (free := shutil.disk_usage(self.cache).free):
            raise UserError(
                f"{self.id} needs {size_text(needed)} of disk space, but the disk that holds {self.cache} is too full, "
                f"with {size_text(free)} free; free some space, or point {self.cache_flag} at a larger disk"
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """A library's own messages are not passed on: they may quote a signed URL or a key."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            raise self._disk_fault(error) or self._explain(error) from None

    def _disk_fault(self, error: BaseException) -> UserError | None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return UserError(f"the disk that holds {self.cache} is full ({error.strerror}); free some space")
        if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            return UserError(
                f"cannot write to {self.cache} ({error.strerror}); point {self.cache_flag} at a writable folder"
            )
        return None


def is_plain_path(text: str) -> bool:
    """Whether joining it to a folder stays inside that folder."""
    return text.isprintable() and "\\" not in text and all(part not in ("", ".", "..") for part in text.split("/"))
