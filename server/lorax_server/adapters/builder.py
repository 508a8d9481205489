"""From a folder to a cached packed adapter: read and hash, check, pack, store."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Final

import torch

from lorax_server.adapters.adapter import Adapter
from lorax_server.adapters.base import Base
from lorax_server.adapters.budget import Budget
from lorax_server.adapters.cache import CachedAdapter, DiskCache
from lorax_server.adapters.cancellation import SingleFlight
from lorax_server.adapters.checks import non_finite
from lorax_server.adapters.config import CONFIG, parse_config
from lorax_server.adapters.fitting import fit
from lorax_server.adapters.folder import JSON_EXPANSION, Content, Folder, check_text_size
from lorax_server.adapters.heads import split_head
from lorax_server.adapters.packing import Layout, NotFinite, Pages
from lorax_server.adapters.scratch import Allocate, Scratch, fresh
from lorax_server.adapters.text import own_text
from lorax_server.adapters.weights import parse_weights
from lorax_server.errors import UserError
from lorax_server.model.files import refuse_lfs_pointer
from lorax_server.sizes import size_text

REMEMBERED_VERSIONS: Final = 16_384
# For the files that are being read, and again for the pages that are being packed. More would make no load faster.
MAX_BUDGET_BYTES: Final = 2 << 30
# Scratch memory fits an adapter of this rank on every projection: its file in float32, and its packed adapter.
SCRATCH_RANK: Final = 16
MAX_SCRATCH_BYTES: Final = 512 << 20


def adapter_in(folder: Folder, content: Content, base: Base) -> Adapter:
    """Its tensors may be views of `content`."""
    config = parse_config(content.config)
    saved = parse_weights(folder.weights_name, content.weights)
    tensors, head = split_head(saved, config, content.text | content.head_files, base)
    text = own_text(content.text, base, with_suffix=bool(head.described.WhichOneof("kind")))
    adapter = fit(tensors, config, text, base, head)
    return replace(adapter, base_model_name=config.base_model_name)


def pack_checked(layout: Layout, adapter: Adapter, dtype: torch.dtype, allocate: Allocate = fresh) -> Pages:
    """Its progress fails with the name of a tensor that is not finite."""
    pages = layout.pack(dtype, allocate)

    def progress() -> Iterator[int]:
        try:
            yield from pages.progress
        except NotFinite:
            raise non_finite(adapter, dtype) from None

    return pages._replace(progress=progress())


class Builder:
    """Safe on many threads. Callers that want the same thing at once share one piece of work, and its error."""

    def __init__(self, base: Base, cache: DiskCache, max_bytes: int) -> None:
        """`max_bytes` bounds one weights file, one packed adapter, and the loads of usual size that run at once."""
        self.base, self.cache, self._max_bytes = base, cache, max_bytes
        self._lock = threading.Lock()
        self._versions: OrderedDict[Hashable, str] = OrderedDict()
        self._once = SingleFlight[CachedAdapter]()
        # The packed size is known only once the files are read. With one budget, two loads could wait for each other.
        self._reading, self._packing = (Budget(min(MAX_BUDGET_BYTES, max_bytes // 2)) for _ in range(2))
        elements = SCRATCH_RANK * sum(it.inputs + it.outputs for it in base.spec.modules)
        wanted = elements * (4 + cache.dtype.itemsize) + (1 << 20)
        self._scratch = Scratch(min(wanted, MAX_SCRATCH_BYTES, max_bytes // 4))

    def remembered(self, identity: Hashable, build: Callable[[], CachedAdapter]) -> CachedAdapter:
        """`identity` always means the same content, so `build` runs only while the cache lacks its packed adapter."""

        def find_or_build() -> CachedAdapter:
            with self._lock:
                version = self._versions.get(identity)
            packed = (self.cache.find(version) if version else None) or build()
            with self._lock:
                self._versions[identity] = packed.version
                self._versions.move_to_end(identity)
                if len(self._versions) > REMEMBERED_VERSIONS:
                    self._versions.popitem(last=False)
            return packed

        return self._once.run(identity, find_or_build)

    def check_size(self, what: str, size: int) -> None:
        if size > self._max_bytes:
            raise UserError(
                f"{what} takes {size_text(size)}, and this server has the memory to load {size_text(self._max_bytes)}; "
                "use a smaller adapter, or give the server more memory"
            )

    def check_config(self, file: Path) -> None:
        """Refuses what can be refused without the weights."""
        check_text_size(CONFIG, size := file.stat().st_size)
        with self.reading(size * JSON_EXPANSION):
            refuse_lfs_pointer(CONFIG, content := file.read_bytes())
            parse_config(content)

    def reading(self, size: int, is_merge: bool = False) -> AbstractContextManager[None]:
        """Waits until `size` bytes of memory may be used for an adapter's files and tensors."""
        return self._reading.take(size, is_merge)

    def store(
        self, version: str, adapter: Adapter, allocate: Allocate = fresh, is_merge: bool = False
    ) -> CachedAdapter:
        layout = Layout(self.base.spec, adapter, self.base.shards)
        size = layout.elements * self.cache.dtype.itemsize
        self.check_size("the adapter", size)
        self.cache.space.check_fits("the adapter", size)
        with self._packing.take(size, is_merge):
            return self.cache.store(version, pack_checked(layout, adapter, self.cache.dtype, allocate), adapter)

    def build(self, folder: Folder, when_read: Callable[[], None] = lambda: None) -> CachedAdapter:
        """`when_read` is called once the files are no longer needed, so that a download can give up its room."""
        self.check_size(folder.weights_name, folder.weights_bytes)
        with self.reading(folder.memory_bytes), self._scratch.borrow() as allocate:
            content = folder.read(allocate)
            when_read()

            def find_or_store() -> CachedAdapter:
                found = self.cache.find(content.version)
                return found or self.store(content.version, adapter_in(folder, content, self.base), allocate)

            return self._once.run(content.version, find_or_store)
