"""Brings a listed adapter's files to this machine: its config first, and the rest only if that is accepted.

Downloads lie in the disk cache and count against its cap. A public adapter's stays until it is evicted, and any other
is removed once it is read. Only a public adapter that a flag names goes to the Hub cache, where nothing is removed.
"""

import hashlib
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Final

from lorax_server.adapters import cancellation
from lorax_server.adapters.budget import Budget
from lorax_server.adapters.config import CONFIG
from lorax_server.adapters.folder import Folder
from lorax_server.adapters.space import DiskSpace
from lorax_server.loader.errors import SourceError
from lorax_server.loader.remote import Commit, Remote

DOWNLOAD_SECONDS: Final = 900.0
# Of the cap, for this launcher's running downloads. Stalled ones then cannot push every packed adapter out.
SHARE_OF_DISK_CACHE: Final = 0.5
BLOCK_BYTES: Final = 4096  # a file takes whole blocks of the disk


@dataclass(frozen=True)
class Listing:
    """A remote adapter as of one moment, for one caller."""

    remote: Remote
    commit: Commit  # with only the files that are served
    prefix: str  # its subfolder, with a `/` after it
    in_flags: bool = False

    @property
    def identity(self) -> Hashable:
        """Always means the same content."""
        content = tuple(self.commit.etags.items()) or self.commit.sha
        # A flag's adapter must reach the Hub cache, under its own revision, even if a request has loaded it before.
        return self.remote.id, self.prefix, content, self.commit.public and self.in_flags and self.remote.revision

    @property
    def names(self) -> list[str]:
        return list(self.commit.sizes)

    @property
    def uses_hub_cache(self) -> bool:
        """A private adapter never does, since a request could name it there by its path."""
        return self.commit.public and (self.in_flags or not self.remote.missing(self.commit, self.names))

    def disk_bytes(self, names: Sequence[str]) -> int:
        return sum(-(-self.commit.sizes[name] // BLOCK_BYTES) * BLOCK_BYTES for name in names)

    def into(self, folder: Path) -> "Listing":
        return replace(self, remote=self.remote.in_disk_cache(folder))

    def path(self, name: str) -> Path:
        return self.remote.snapshot(self.commit) / name

    def download(self, names: Sequence[str]) -> None:
        deadline = time.monotonic() + DOWNLOAD_SECONDS
        with closing(self.remote.download(self.commit, names)) as progress:
            for _ in progress:
                cancellation.check()
                if time.monotonic() > deadline:
                    raise SourceError(
                        f"{self.remote.id} took over {DOWNLOAD_SECONDS:g} s to download; use a local copy"
                    )


@dataclass
class _Copy:
    users: int = 0
    cleanup: ExitStack = field(default_factory=ExitStack)
    path: Path | None = None


class Downloads:
    def __init__(self, space: DiskSpace, check_config: Callable[[Path], None]) -> None:
        self._space, self._check_config = space, check_config
        self._running = Budget(int(space.capacity * SHARE_OF_DISK_CACHE))
        self._lock = threading.Lock()
        self._copies: dict[Hashable, _Copy] = {}
        self._once = cancellation.SingleFlight[Path]()

    def turn_for(self, listings: Sequence[Listing]) -> AbstractContextManager[None]:
        """Is held around `open`. A merge's parts take one turn together, or two merges could wait for each other."""
        sizes = {it.identity: it.disk_bytes(it.names) for it in listings if not it.uses_hub_cache}
        self._space.check_fits("the download", sum(sizes.values()))
        return self._running.take(sum(sizes.values()))

    @contextmanager
    def open(self, listing: Listing) -> Iterator[Folder]:
        """One copy serves all who need it at that moment."""
        with self._lock:
            copy = self._copies.setdefault(listing.identity, _Copy())
            copy.users += 1

        def fetch() -> Path:
            copy.path = copy.path or self._fetch(listing, copy.cleanup)
            return copy.path

        try:
            yield Folder(self._once.run(listing.identity, fetch))
        finally:
            with self._lock:
                copy.users -= 1
                if is_last := not copy.users:
                    del self._copies[listing.identity]
            if is_last:
                copy.cleanup.close()

    def _fetch(self, listing: Listing, cleanup: ExitStack) -> Path:
        config, size = listing.prefix + CONFIG, listing.disk_bytes(listing.names)
        if listing.uses_hub_cache:
            self._fetch_config(listing)
            listing.download(listing.names)
            if listing.in_flags:
                listing.remote.remember(listing.commit)  # for a start while the Hub is down
            return listing.path(listing.prefix)

        key = hashlib.sha256(repr(listing.identity).encode()).hexdigest()[:40] if listing.commit.public else None
        with ExitStack() as unless_fetched, ExitStack() as config_folder:
            # In a folder of its own, so that no room is made for an adapter that its config rules out.
            checked = None
            if not (key and self._space.has_download(key, size)):
                folder = config_folder.enter_context(self._space.download_folder(listing.disk_bytes([config])))
                checked = self._fetch_config(listing.into(folder))
            listing = listing.into(unless_fetched.enter_context(self._space.download_folder(size, key)))
            if checked:
                with self._space.writing():
                    listing.path(listing.prefix).mkdir(parents=True, exist_ok=True)
                    checked.replace(listing.path(config))
            config_folder.close()
            listing.download(listing.names)
            cleanup.enter_context(unless_fetched.pop_all())
        return listing.path(listing.prefix)

    def _fetch_config(self, listing: Listing) -> Path:
        config = listing.prefix + CONFIG
        listing.download([config])
        self._check_config(listing.path(config))
        return listing.path(config)
