"""The disk tier: packed adapters by version, in the folder that `space.py` keeps under its cap."""

import hashlib
import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import torch

from lorax_server.adapters.adapter import Adapter
from lorax_server.adapters.base import Base
from lorax_server.adapters.packed_file import FORMAT, DamagedFileError, PackedAdapter, TextFile, write_packed
from lorax_server.adapters.packing import Pages
from lorax_server.adapters.space import PACKED_SUFFIX, DiskSpace
from lorax_server.pb.loader_pb2 import Head

HEADERS_BYTES: Final = 1 << 20  # more than the headers of all the files that are being written


@dataclass(frozen=True)
class CachedAdapter:
    version: str
    path: Path
    pages: int
    rank: int
    vocab: int
    text_files: tuple[TextFile, ...]
    base_model_name: str | None
    head: Head
    expert_pages: float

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
                packed.head,
                directory.expert_pages,
            )


class DiskCache:
    def __init__(self, cache_dir: Path, base: Base, dtype: torch.dtype, capacity: int | None) -> None:
        self.space, self.dtype = DiskSpace(cache_dir, capacity), dtype
        layout = (FORMAT, str(dtype), base.identity)
        self._layout = hashlib.sha256(repr(layout).encode()).hexdigest()[:16]

    def find(self, version: str) -> CachedAdapter | None:
        path = self._path(version)
        with suppress(OSError):
            os.utime(path)
        try:
            return CachedAdapter.read(version, path)
        except DamagedFileError:
            return None

    def store(self, version: str, pages: Pages, adapter: Adapter) -> CachedAdapter:
        space, path = self.space, self._path(version)
        size = pages.elements.nbytes + sum(map(len, adapter.text.values()))
        with space.writing(), ExitStack() as cleanup:
            with space.exclusive():
                spare, _ = space.make_room(size, evict=False)
                file = cleanup.enter_context(space.partial_file(size)) if spare >= 0 else None
            if file is None:
                # Packing may still refuse the adapter, so finish it before anything is evicted for it.
                pages = pages._replace(progress=iter([len(pages.finish())]))
                with space.room_for(size) as spare:
                    file = cleanup.enter_context(space.partial_file(size))
            write_packed(file.fileno(), pages, adapter)
            packed = CachedAdapter.read(version, path, Path(file.name))
            with space.room_for(0) if spare < HEADERS_BYTES else space.exclusive():  # `size` left out the header
                if not path.exists():  # else another launcher was quicker, and its file may already be locked
                    os.rename(file.name, path)
        return packed

    def _path(self, version: str) -> Path:
        return self.space.packed / f"{version}-{self._layout}{PACKED_SUFFIX}"
