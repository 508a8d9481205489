"""Follows an adapter's id to its files, if this caller may have them. Nothing is downloaded until they are opened."""

import logging
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

from lorax_server.adapters.config import CONFIG
from lorax_server.adapters.folder import Folder, Stamp, needed_files
from lorax_server.errors import UserError
from lorax_server.loader.address import SCHEMES, Address, is_bucket_url
from lorax_server.loader.bucket import BucketFolder
from lorax_server.loader.downloads import Downloads
from lorax_server.loader.errors import NotFoundError, SourceError
from lorax_server.loader.hub import CALLER_HINT, OPERATOR_HINT, Repo, is_offline
from lorax_server.loader.remote import Commit, Remote, is_plain_path
from lorax_server.loader.roots import Roots
from lorax_server.pb import loader_pb2 as pb

log = logging.getLogger(__name__)

REMOTE_REUSE_SECONDS: Final = 60.0  # then both the content and the caller's access are checked again
LOOK_UP_SECONDS: Final = 15.0
DOWNLOAD_SECONDS: Final = 900.0
REMEMBERED_LISTINGS: Final = 16_384


@dataclass(frozen=True)
class Located:
    identity: Hashable | None  # always means the same content; None while the files may change unnoticed
    open: Callable[[], AbstractContextManager[Folder]]
    stamps: Sequence[Stamp] = ()
    reuse_seconds: float | None = REMOTE_REUSE_SECONDS


class Sources:
    """Safe on many threads, and holds no lock while it waits for a source."""

    def __init__(
        self,
        roots: Roots,
        hub_cache: Path,
        downloads: Path,
        environment: Mapping[str, str],
        check_size: Callable[[str, int], None],
    ) -> None:
        """`check_size` may refuse a file before it is downloaded."""
        self._roots = roots
        self._anywhere = Roots.anywhere(hub_cache)
        self._hub_cache, self._environment, self._check_size = hub_cache, environment, check_size
        self._downloads = Downloads(downloads)
        self._seen_public: set[str] = set()
        self._lock = threading.Lock()
        self._last_listed: OrderedDict[Address, Located] = OrderedDict()

    def locate(self, request: pb.ResolveRequest) -> Located:
        source, roots = request.source.lower(), self._anywhere if request.trusted else self._roots
        if source in SCHEMES:
            address = Address.of(request.id, source, self._environment)
            roots.check_bucket(address, self._environment)
            return self._in_bucket(address)
        if source not in ("local", "hub"):
            fault = "is Predibase's service, which is not supported" if source == "pbase" else "is unknown"
            raise UserError(f"the adapter source {source!r:.40} {fault}; use `hub`, `local`, `s3` or `gcs`")
        if is_bucket_url(request.id):
            raise NotFoundError(
                f"it is in a bucket, but the source is `{source}`; set `adapter_source` to `s3` or `gcs`"
            )
        if source == "local":
            return _in_folder(request.id, roots, request.version or None)
        try:
            return self._on_hub(request)
        except NotFoundError as error:
            if not roots.has_folder(request.id):
                raise
            is_path = request.id.startswith(("/", "."))
            remedy = "set `adapter_source` to `local`" if is_path else "start the id with `./`"
            raise NotFoundError(f"{error}. For the server's folder of that name, {remedy}") from None

    def _on_hub(self, request: pb.ResolveRequest) -> Located:
        """The id is `owner/name`, then optionally `/subfolder`, then optionally `@revision`."""
        path, at, revision = request.id.partition("@")
        parts = path.rstrip("/").split("/")
        if len(parts) < 2:
            raise NotFoundError("it is not a Hub id such as `owner/name`, and a local path starts with `/` or `.`")
        repo = Repo(
            id="/".join(parts[:2]),
            revision=revision if at else "main",
            cache=self._hub_cache,
            token=request.token or False,
            token_hint=OPERATOR_HINT if request.trusted else CALLER_HINT,
        )
        prefix = "".join(f"{part}/" for part in parts[2:])
        if not is_plain_path(prefix + CONFIG):
            raise NotFoundError(f"{prefix!r:.200} is not a subfolder of {repo.id}; check the adapter id")
        try:
            commit = repo.look_up(LOOK_UP_SECONDS, prefix + CONFIG)
        except UserError as error:
            # Without the Hub's word on this caller, the cache serves only what anyone may have.
            unguarded = request.trusted or repo.id in self._seen_public
            use_cache = is_offline() or (isinstance(error, SourceError) and unguarded)
            if isinstance(error, NotFoundError):
                self._seen_public.discard(repo.id)
            if use_cache and (snapshot := repo.cached_snapshot()) and os.path.isdir(snapshot / prefix):
                if not is_offline():
                    log.warning("using the cached copy of %s, because %s", repo.id, error)
                folder = Folder(snapshot / prefix)
                return Located(_identity(folder), lambda: nullcontext(folder))
            raise
        (self._seen_public.add if commit.public else self._seen_public.discard)(repo.id)
        return self._listed(repo, commit, prefix)

    def _in_bucket(self, address: Address) -> Located:
        """All callers share the server's access, so while the service is down they keep what it listed last."""
        try:
            folder = BucketFolder.at(address, self._environment, self._hub_cache)
            located = self._listed(folder, folder.look_up(LOOK_UP_SECONDS), "")
        except SourceError as error:
            with self._lock:
                if (last := self._last_listed.get(address)) is None:
                    raise
            log.warning("using the last known version of %s, because %s", address, error)
            return last
        except UserError:
            with self._lock:
                self._last_listed.pop(address, None)
            raise
        with self._lock:
            self._last_listed[address] = located
            self._last_listed.move_to_end(address)
            if len(self._last_listed) > REMEMBERED_LISTINGS:
                self._last_listed.popitem(last=False)
        return located

    def _listed(self, remote: Remote, commit: Commit, prefix: str) -> Located:
        entries = {name.removeprefix(prefix).split("/")[0] for name in commit.sizes if name.startswith(prefix)}
        if prefix and not entries:
            raise NotFoundError(f"{remote.id} has no subfolder {prefix!r:.200}; check the adapter id")
        names = [prefix + name for name in needed_files(lambda name: prefix + name in commit.sizes, lambda: entries)]
        commit = commit.only(names)
        for name, size in commit.sizes.items():
            self._check_size(name, size)
        identity = remote.id, prefix, tuple(commit.etags.items()) or commit.sha
        if commit.public and not remote.missing(commit, names):
            remote.remember(commit)

        def download(into: Remote) -> Path:
            deadline = time.monotonic() + DOWNLOAD_SECONDS
            with closing(into.download(commit, names)) as progress:
                for _ in progress:
                    if time.monotonic() > deadline:
                        raise SourceError(f"{into.id} took over {DOWNLOAD_SECONDS:g} s to download; use a local copy")
            return into.snapshot(commit) / prefix

        def download_to(passing: Path) -> Path:
            if not commit.public:
                return download(replace(remote, cache=passing, cache_flag="--cache-dir"))
            path = download(remote)
            remote.remember(commit)
            return path

        @contextmanager
        def opened() -> Iterator[Folder]:
            with self._downloads.shared(identity, download_to) as path:
                yield Folder(path)

        return Located(identity, opened)


def _in_folder(adapter_id: str, roots: Roots, version: str | None) -> Located:
    named, real = roots.find(adapter_id)
    try:
        # The folder's own stamp shows a file being added, or a link such as `latest` being moved.
        own = Stamp.of(named, real.stat())
        folder = Folder(real, roots.follow, version)
    except OSError as error:
        raise UserError(f"the folder cannot be read ({error.strerror}); check its permissions") from None
    reuse_seconds = None if folder.settled and own.is_settled() else 0.0
    return Located(_identity(folder), lambda: nullcontext(folder), [own, *folder.stamps.values()], reuse_seconds)


def _identity(folder: Folder) -> Hashable | None:
    return (*folder.stamps.values(), folder.recorded_version) if folder.settled else None
