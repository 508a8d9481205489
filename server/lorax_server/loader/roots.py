"""Decides which local paths and buckets a request may read. Links are resolved first."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from lorax_server.adapters.space import DOWNLOADS_FOLDER
from lorax_server.errors import UserError
from lorax_server.loader.address import Address, is_bucket_url
from lorax_server.loader.errors import NotFoundError, OutsideRootsError
from lorax_server.pb import loader_pb2 as pb

log = logging.getLogger(__name__)

REMEDY = "move the adapter under one of them, or start the server with --adapter-root for its folder"


class Roots:
    def __init__(
        self, roots: Sequence[Path], buckets: Sequence[Address] | None, hub_cache: Path, closed: Sequence[Path] = ()
    ) -> None:
        """`buckets` of None allows every bucket. `closed` folders are refused even under a root."""
        self._roots = [root.absolute() for root in roots]
        self._buckets = buckets
        self._hub_cache = hub_cache
        self._closed = [folder.absolute() for folder in closed]

    @classmethod
    def anywhere(cls, hub_cache: Path) -> "Roots":
        """For the adapters that the operator names."""
        return cls([Path("/")], None, hub_cache)

    @classmethod
    def of_settings(cls, settings: pb.ConfigureRequest, hub_cache: Path) -> "Roots":
        roots = settings.adapter_roots
        try:
            buckets = [Address.parse(root) for root in roots if is_bucket_url(root)]
        except UserError as error:
            raise UserError(f"--adapter-root: {error}") from None
        folders = [Path(root).expanduser() for root in roots if not is_bucket_url(root)]
        for missing in (folder for folder in folders if not os.path.isdir(folder)):
            log.warning("the --adapter-root %r is not a folder yet; check the path if it should be", str(missing))
        if not folders and not settings.named_roots_only:
            folders = [Path.cwd(), hub_cache]
        # Stored adapters and private downloads lie in these. A path to one would skip the checks on its name or token.
        closed = [Path(settings.cache_dir) / DOWNLOADS_FOLDER]
        if settings.state_dir:
            closed.append(Path(settings.state_dir) / "folders")
        return cls(folders, buckets, hub_cache, closed)

    def check_bucket(self, address: Address, environment: Mapping[str, str]) -> None:
        if self._buckets is None or any(map(address.is_under, self._buckets)):
            return
        named = environment.get("PREDIBASE_MODEL_BUCKET", "").removeprefix("s3://").strip("/")
        if not (named and f"{address}/".startswith(f"s3://{named}/")):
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
        is_closed = any(real.is_relative_to(_real(folder)) for folder in self._closed)
        return not is_closed and any(real.is_relative_to(_real(root)) for root in self._roots)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike `Path.resolve`, it never raises on a loop of links


def _is_blob_of_snapshot(target: Path, file: Path) -> bool:
    """A Hub cache's `models--*/snapshots/` hold only links, to blobs kept beside them or shared by the whole cache."""
    for snapshots in file.parents:
        repo = snapshots.parent
        if snapshots.name == "snapshots" and repo.name.startswith("models--"):
            return target.is_relative_to(repo / "blobs") or target.is_relative_to(repo.parent / "blobs")
    return False
