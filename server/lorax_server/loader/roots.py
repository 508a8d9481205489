"""Decides which local paths and buckets a request may read. Links are resolved first."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from lorax_server.errors import UserError
from lorax_server.loader.address import Address, is_bucket_url
from lorax_server.loader.errors import NotFoundError, OutsideRootsError

log = logging.getLogger(__name__)

REMEDY = "move the adapter under one of them, or start the server with --adapter-root for its folder"


class Roots:
    def __init__(self, roots: Sequence[Path], buckets: Sequence[Address], hub_cache: Path) -> None:
        self._roots = [root.absolute() for root in roots]
        self._buckets = buckets
        self._hub_cache = hub_cache

    @classmethod
    def of_flags(cls, roots: Sequence[str], hub_cache: Path) -> "Roots":
        """Folders and buckets each keep their default until a root of their kind is given."""
        try:
            buckets = [Address.parse(root) for root in roots if is_bucket_url(root)]
        except UserError as error:
            raise UserError(f"--adapter-root: {error}") from None
        folders = [Path(root).expanduser() for root in roots if not is_bucket_url(root)]
        for missing in (folder for folder in folders if not os.path.isdir(folder)):
            log.warning("the --adapter-root %r is not a folder yet; check the path if it should be", str(missing))
        return cls(folders or [Path.cwd(), hub_cache], buckets, hub_cache)

    def check_bucket(self, address: Address) -> None:
        if self._buckets and not any(map(address.is_under, self._buckets)):
            raise OutsideRootsError(f"the address is outside the adapter roots; {REMEDY}")

    def find(self, adapter_id: str) -> tuple[Path, Path]:
        """The folder as named, and as resolved. What lies outside is refused before anything is said about it."""
        if "\0" in adapter_id:
            raise NotFoundError("a path cannot hold a NUL character; check the adapter id")
        candidates = [Path(adapter_id).absolute()]
        if not adapter_id.startswith(("/", ".")):
            candidates.append(self._hub_cache / adapter_id)
        allowed = [(path, real) for path in candidates if self._contains(real := _real(path))]
        if not allowed:
            raise OutsideRootsError(f"the path is outside the adapter roots; {REMEDY}")
        for path, real in allowed:
            if os.path.isdir(real):
                return path, real
            if os.path.isfile(real):
                raise UserError("the path is a file; name the folder that holds adapter_config.json")
        raise NotFoundError("there is no such folder on the server; check the path")

    def has_folder(self, path: str) -> bool:
        return os.path.isdir(path) and self._contains(_real(Path(path)))

    def follow(self, file: Path) -> Path:
        """Where a file of a resolved folder really is."""
        target = _real(file)
        if self._contains(target) or _is_blob_of_snapshot(target, file):
            return target
        raise OutsideRootsError(f"{file.name} is a link that leads outside the adapter roots; {REMEDY}")

    def _contains(self, real: Path) -> bool:
        # Roots are resolved each time: one may be a link that a deployment moves, or may not exist yet.
        return any(real.is_relative_to(_real(root)) for root in self._roots)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike `Path.resolve`, it never raises on a loop of links


def _is_blob_of_snapshot(target: Path, file: Path) -> bool:
    """A Hub cache's `models--*/snapshots/` hold only links, to blobs kept beside them or shared by the whole cache."""
    for snapshots in file.parents:
        repo = snapshots.parent
        if snapshots.name == "snapshots" and repo.name.startswith("models--"):
            return target.is_relative_to(repo / "blobs") or target.is_relative_to(repo.parent / "blobs")
    return False
