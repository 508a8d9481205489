"""Follows an adapter's id to its files, if this caller may have them. Nothing is downloaded until they are opened."""

import logging
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

from lorax_server.adapters.config import CONFIG
from lorax_server.adapters.folder import Folder, Stamp, needed_files
from lorax_server.errors import UserError
from lorax_server.loader.address import SCHEMES, Address, is_bucket_url
from lorax_server.loader.bucket import BucketFolder
from lorax_server.loader.downloads import Downloads, Listing
from lorax_server.loader.errors import NotFoundError, SourceError
from lorax_server.loader.hub import CALLER_HINT, OPERATOR_HINT, Repo, is_offline
from lorax_server.loader.remote import Commit, Remote, is_plain_path
from lorax_server.loader.roots import Roots
from lorax_server.pb import loader_pb2 as pb

log = logging.getLogger(__name__)

REMOTE_REUSE_SECONDS: Final = 60.0  # then both the content and the caller's access are checked again
LOOK_UP_SECONDS: Final = 15.0
REMEMBERED_LISTINGS: Final = 16_384


@dataclass(frozen=True)
class Located:
    identity: Hashable | None  # always means the same content; None while the files may change unnoticed
    open: Callable[[], AbstractContextManager[Folder]]
    stamps: Sequence[Stamp] = ()
    reuse_seconds: float | None = REMOTE_REUSE_SECONDS
    listing: Listing | None = None  # if it may have to be downloaded


class _Listings:
    """The files that each remote adapter had when its source last answered."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._commits: OrderedDict[tuple[str, str, str], Commit] = OrderedDict()

    def get(self, remote: Remote, prefix: str) -> Commit | None:
        key = remote.id, remote.revision, prefix
        with self._lock:
            if key in self._commits:
                self._commits.move_to_end(key)
            return self._commits.get(key)

    def put(self, remote: Remote, prefix: str, commit: Commit | None) -> None:
        key = remote.id, remote.revision, prefix
        with self._lock:
            self._commits.pop(key, None)
            if commit:
                self._commits[key] = commit
            if len(self._commits) > REMEMBERED_LISTINGS:
                self._commits.popitem(last=False)

    def forget_public(self, repo: Repo) -> None:
        """Of every revision, for a repository that may no longer be public."""
        with self._lock:
            for key in [key for key, commit in self._commits.items() if key[0] == repo.id and commit.public]:
                del self._commits[key]


class Sources:
    """Safe on many threads, and holds no lock while it waits for a source."""

    def __init__(
        self,
        roots: Roots,
        hub_cache: Path,
        downloads: Downloads,
        environment: Mapping[str, str],
        check_size: Callable[[str, int], None],
    ) -> None:
        """`check_size` may refuse a file before it is downloaded."""
        self._roots = roots
        self._anywhere = Roots.anywhere(hub_cache)
        self._hub_cache, self._environment, self._check_size = hub_cache, environment, check_size
        self._downloads = downloads
        self._last_listed = _Listings()

    def turn_for(self, adapters: Sequence[Located]) -> AbstractContextManager[None]:
        """Waits until the disk cache can take the downloads of them all. It is held while they are open."""
        return self._downloads.turn_for([located.listing for located in adapters if located.listing])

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
            commit = self._unchanged(repo, prefix) or self._list_on_hub(repo, prefix)
        except (NotFoundError, SourceError) as error:
            if located := self._without_hub(repo, prefix, request.trusted, error):
                return located
            raise
        return self._located(Listing(repo, commit, prefix, request.trusted))

    def _unchanged(self, repo: Repo, prefix: str) -> Commit | None:
        """The last listing, if it still holds for this caller. That takes no call to the Hub's API."""
        last = self._last_listed.get(repo, prefix)
        if last is None or _is_pinned(repo, last):
            return last
        # Asking without a token also shows that a public repository is still public.
        asking = replace(repo, token=False) if last.public else repo
        try:
            return last if asking.current_sha(LOOK_UP_SECONDS, prefix + CONFIG) == last.sha else None
        except NotFoundError:  # a new listing tells more about the cause
            if last.public:
                self._last_listed.forget_public(repo)
            return None

    def _list_on_hub(self, repo: Repo, prefix: str) -> Commit:
        try:
            commit = repo.look_up(LOOK_UP_SECONDS, prefix + CONFIG)
        except NotFoundError:
            self._last_listed.forget_public(repo)
            raise
        if not commit.public:
            self._last_listed.forget_public(repo)
        return self._served_files(repo, commit, prefix)

    def _without_hub(self, repo: Repo, prefix: str, in_flags: bool, error: UserError) -> Located | None:
        """Without the Hub's word on this caller, only what anyone may have is served, and what the flags name."""
        if not (is_offline() or isinstance(error, SourceError)):
            return None
        last, snapshot = self._last_listed.get(repo, prefix), repo.cached_snapshot()
        if last and last.public:
            located = self._located(Listing(repo, last, prefix, in_flags))
        elif (in_flags or is_offline()) and snapshot and os.path.isdir(snapshot / prefix):
            folder = Folder(snapshot / prefix)
            located = Located(_identity(folder), lambda: nullcontext(folder))
        else:
            return None
        if not is_offline():
            log.warning("using the cached copy of %s, because %s", repo.id, error)
        return located

    def _in_bucket(self, address: Address) -> Located:
        """All callers share the server's access, so while the service is down they keep what it listed last."""
        folder = BucketFolder.at(address, self._environment, self._hub_cache)
        try:
            commit = self._served_files(folder, folder.look_up(LOOK_UP_SECONDS), "")
        except SourceError as error:
            if (last := self._last_listed.get(folder, "")) is None:
                raise
            log.warning("using the last known version of %s, because %s", address, error)
            commit = last
        except UserError:
            self._last_listed.put(folder, "", None)
            raise
        return self._located(Listing(folder, commit, ""))

    def _served_files(self, remote: Remote, commit: Commit, prefix: str) -> Commit:
        """Narrows a new listing to the files that are served, checks their sizes, and remembers it."""
        self._last_listed.put(remote, prefix, None)
        entries = {name.removeprefix(prefix).split("/")[0] for name in commit.sizes if name.startswith(prefix)}
        if prefix and not entries:
            raise NotFoundError(f"{remote.id} has no subfolder {prefix!r:.200}; check the adapter id")
        names = [prefix + name for name in needed_files(lambda name: prefix + name in commit.sizes, lambda: entries)]
        commit = remote.with_sizes(commit.only(names))
        for name, size in commit.sizes.items():
            self._check_size(name, size)
        self._last_listed.put(remote, prefix, commit)
        return commit

    def _located(self, listing: Listing) -> Located:
        reuse_seconds = None if _is_pinned(listing.remote, listing.commit) else REMOTE_REUSE_SECONDS
        return Located(listing.identity, lambda: self._downloads.open(listing), (), reuse_seconds, listing)


def _is_pinned(remote: Remote, commit: Commit) -> bool:
    """A commit's files cannot change, and a public one has no caller's access to check."""
    return commit.public and remote.revision == commit.sha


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
