"""Turns an adapter id into a packed adapter in the disk cache, by way of its source."""

import gc
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Final

import torch

from lorax_server.adapters.base import Base
from lorax_server.adapters.builder import Builder
from lorax_server.adapters.cache import CachedAdapter, DiskCache
from lorax_server.loader.downloads import Downloads
from lorax_server.loader.hub import hub_cache
from lorax_server.loader.merging import resolve_merge
from lorax_server.loader.roots import Roots
from lorax_server.loader.sources import Located, Sources
from lorax_server.pb import loader_pb2 as pb
from lorax_server.sizes import process_memory_bytes

DTYPES: Final = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
MAX_SHARE_OF_MEMORY: Final = 0.25  # for a weights file; its packed adapter may take as much again


class Resolver:
    def __init__(self, settings: pb.ConfigureRequest) -> None:
        torch.set_num_threads(1)  # work is spread by tensor, and a team of threads under each would only contend
        weights = Path(settings.weights_path or settings.model_path)
        base = Base(
            Path(settings.model_path),
            weights,
            settings.shards or 1,
            settings.tokenizer_json,
            settings.quantisation,
            settings.embeds,
        )
        capacity = settings.disk_cache_bytes if settings.HasField("disk_cache_bytes") else None
        cache = DiskCache(Path(settings.cache_dir), base, DTYPES[settings.dtype], capacity)
        self._builder = Builder(base, cache, int(process_memory_bytes() * MAX_SHARE_OF_MEMORY))
        downloads = Downloads(cache.space, self._builder.check_config)
        hub = hub_cache(settings.hub_cache)
        self._sources = Sources(Roots.of_settings(settings, hub), hub, downloads, os.environ, self._builder.check_size)
        gc.freeze()  # a full collection over all that torch and transformers import would double some loads

    def resolve(self, request: pb.ResolveRequest) -> pb.ResolvedAdapter:
        if request.HasField("merge"):
            return _answer(*resolve_merge(request.merge, self._sources, self._builder))
        located = self._sources.locate(request)
        return _answer(self._packed_of(located), [located])

    def _packed_of(self, located: Located) -> CachedAdapter:
        def build() -> CachedAdapter:
            with ExitStack() as download:
                download.enter_context(self._sources.turn_for([located]))
                return self._builder.build(download.enter_context(located.open()), when_read=download.close)

        return build() if located.identity is None else self._builder.remembered(located.identity, build)


def _answer(packed: CachedAdapter, read_from: list[Located]) -> pb.ResolvedAdapter:
    limits = [located.reuse_seconds for located in read_from if located.reuse_seconds is not None]
    return pb.ResolvedAdapter(
        version=packed.version,
        packed_path=str(packed.path),
        pages=packed.pages,
        expert_pages=packed.expert_pages,
        rank=packed.rank,
        vocab_size=packed.vocab,
        text_files=[pb.TextFile(**file._asdict()) for file in packed.text_files],
        base_model_name=packed.base_model_name,
        head=packed.head,
        stamps=[pb.FileStamp(**stamp._asdict()) for located in read_from for stamp in located.stamps],
        reuse_seconds=min(limits, default=None),
    )
