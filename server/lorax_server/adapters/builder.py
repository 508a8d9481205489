"""From a folder to a cached packed adapter: read and hash, check, pack, store."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Final

import torch

from lorax_server.adapters.adapter import Adapter
from lorax_server.adapters.base import Base
from lorax_server.adapters.cache import CachedAdapter, DiskCache
from lorax_server.adapters.checks import non_finite
from lorax_server.adapters.config import parse_config
from lorax_server.adapters.fitting import fit
from lorax_server.adapters.folder import Content, Folder
from lorax_server.adapters.packing import Layout, NotFinite, Pages
from lorax_server.adapters.scratch import Allocate, Scratch, fresh
from lorax_server.adapters.text import own_text
from lorax_server.adapters.weights import parse_weights
from lorax_server.errors import UserError
from lorax_server.sizes import size_text

REMEMBERED_VERSIONS: Final = 16_384
# Weights files being built at once. Each takes about twice its size in memory.
BUILD_BUDGET_BYTES: Final = 2 << 30
# Scratch memory fits an adapter of this rank on every projection: its file in float32, and its packed adapter.
SCRATCH_RANK: Final = 16
MAX_SCRATCH_BYTES: Final = 512 << 20


def adapter_in(folder: Folder, content: Content, base: Base) -> Adapter:
    """Its tensors may be views of `content`."""
    config = parse_config(content.config)
    adapter = fit(parse_weights(folder.weights_name, content.weights), config, own_text(content.text, base), base)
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
        """`max_bytes` bounds the memory for one weights file, and for one packed adapter."""
        self.base, self.cache, self._max_bytes = base, cache, max_bytes
        self._lock = threading.Condition()
        self._versions: OrderedDict[Hashable, str] = OrderedDict()
        self._running: dict[Hashable, Future[CachedAdapter]] = {}
        self._building_bytes = 0
        elements = SCRATCH_RANK * base.spec.layers * sum(p.inputs + p.outputs for p in base.spec.projections)
        self._scratch = Scratch(min(MAX_SCRATCH_BYTES, elements * (4 + cache.dtype.itemsize) + (1 << 20)))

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

        return self._once(identity, find_or_build)

    def check_size(self, what: str, size: int) -> None:
        if size > self._max_bytes:
            raise UserError(
                f"{what} takes {size_text(size)}, and this server has the memory to load {size_text(self._max_bytes)}; "
                "use a smaller adapter, or give the server more memory"
            )

    def store(self, version: str, adapter: Adapter, allocate: Allocate = fresh) -> CachedAdapter:
        layout = Layout(self.base.spec, adapter, self.base.ranks)
        size = layout.elements * self.cache.dtype.itemsize
        self.check_size("the adapter", size)
        self.cache.check_fits(size)
        return self.cache.store(version, pack_checked(layout, adapter, self.cache.dtype, allocate), adapter)

    def build(self, folder: Folder) -> CachedAdapter:
        self.check_size(folder.weights_name, folder.weights_bytes)
        with self.budget(folder.weights_bytes), self._scratch.borrow() as allocate:
            content = folder.read(allocate)

            def find_or_store() -> CachedAdapter:
                found = self.cache.find(content.version)
                return found or self.store(content.version, adapter_in(folder, content, self.base), allocate)

            return self._once(content.version, find_or_store)

    def _once(self, key: Hashable, work: Callable[[], CachedAdapter]) -> CachedAdapter:
        mine: Future[CachedAdapter] = Future()
        with self._lock:
            running = self._running.setdefault(key, mine)
        if running is not mine:
            return running.result()
        try:
            packed = work()
        except BaseException as error:
            mine.set_exception(error)
            raise
        else:
            mine.set_result(packed)
            return packed
        finally:
            with self._lock:
                del self._running[key]
            del mine, running  # an error's traceback holds this frame: a cycle would keep the weights in memory

    @contextmanager
    def budget(self, size: int) -> Iterator[None]:
        size = min(size, BUILD_BUDGET_BYTES * 3 // 4)  # a huge adapter leaves room for small ones to pass it
        with self._lock:
            self._lock.wait_for(lambda: self._building_bytes + size <= BUILD_BUDGET_BYTES)
            self._building_bytes += size
        try:
            yield
        finally:
            with self._lock:
                self._building_bytes -= size
                self._lock.notify_all()
