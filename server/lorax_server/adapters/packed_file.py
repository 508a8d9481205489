"""A *packed adapter* is an adapter's file in the disk cache.

prefix      magic, format, length of the header, checksum of the header
header      a checksum for each page, then JSON with the directory, the text files, the head and the base's name
pages       from the next multiple of 4 KiB, as they lie in the pool, shard after shard; the last one may be short
text files  each whole, for the router
"""

import base64
import hashlib
import json
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np
import torch
from zlib_ng.zlib_ng import crc32

from lorax_server.adapters.adapter import Adapter
from lorax_server.adapters.packing import Directory, Pages
from lorax_server.adapters.workers import in_order
from lorax_server.pb.loader_pb2 import Head

FORMAT: Final = 9  # raise it with any change to what the file holds or how, or cached files would be misread
MAGIC: Final = b"LORAXIMG"
PREFIX: Final = struct.Struct("<8sIIII")  # magic, format, pages, header bytes, header checksum
ALIGNMENT: Final = 4096
WRITERS: Final = 3  # the kernel takes one write to a file at a time, so the others can only take checksums


class DamagedFileError(Exception):
    """The packed adapter is missing or corrupt. The file is gone, so resolving the adapter again rebuilds it."""


class TextFile(NamedTuple):
    """As in proto/loader.proto."""

    name: str
    offset: int
    length: int
    checksum: int
    hash: str


def write_packed(descriptor: int, pages: Pages, adapter: Adapter) -> None:
    """No fsync: the checksums catch what a power cut leaves."""
    data, directory = pages.elements.view(torch.uint8).numpy().data, pages.directory
    page_bytes = pages.page_elements * pages.elements.element_size()
    starts = range(0, len(data), page_bytes)
    fields = {
        "shards": pages.shards,
        "page_bytes": page_bytes,
        "data_bytes": len(data),
        "directory": vars(directory) | {"strips": directory.strips.tolist(), "record": directory.record.tolist()},
        "text": [(name, len(it), crc32(it), hashlib.sha256(it).hexdigest()) for name, it in adapter.text.items()],
        "base_model_name": adapter.base_model_name,
        "head": base64.b64encode(adapter.head.SerializeToString()).decode(),
    }
    text = json.dumps(fields, separators=(",", ":")).encode()
    data_start = _data_start(4 * len(starts) + len(text))

    def write_page(start: int) -> int:
        page = data[start : start + page_bytes]
        checksum = crc32(page)
        _write_at(descriptor, page, data_start + start)
        return checksum

    def packed_pages() -> Iterator[int]:
        start = 0
        for elements in pages.progress:
            while start < len(data) and min(start + page_bytes, len(data)) <= elements * pages.elements.itemsize:
                yield start
                start += page_bytes

    os.ftruncate(descriptor, data_start + len(data))
    _write_at(descriptor, memoryview(b"".join(adapter.text.values())), data_start + len(data))
    header = struct.pack(f"<{len(starts)}I", *in_order(write_page, packed_pages(), min(WRITERS, len(starts)))) + text
    prefix = PREFIX.pack(MAGIC, FORMAT, len(starts), len(header), crc32(header))
    _write_at(descriptor, memoryview(prefix + header), 0)


def _write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


def _data_start(header_bytes: int) -> int:
    return -(-(PREFIX.size + header_bytes) // ALIGNMENT) * ALIGNMENT


class PackedAdapter:
    """An open packed adapter. Any method that finds it damaged removes the file and raises `DamagedFileError`."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            raise DamagedFileError(f"the cached packed adapter {path} is missing") from None
        try:
            self._read_header()
        except BaseException:
            self.close()
            raise

    def _read_header(self) -> None:
        size = os.fstat(self._descriptor).st_size
        if size < PREFIX.size:
            raise self._damaged("is truncated")
        magic, format_, pages, header_bytes, checksum = PREFIX.unpack(os.pread(self._descriptor, PREFIX.size, 0))
        header = os.pread(self._descriptor, min(header_bytes, size), PREFIX.size)
        if (magic, format_, checksum) != (MAGIC, FORMAT, crc32(header)):
            raise self._damaged("has a corrupt header")
        try:
            self._checksums = struct.unpack_from(f"<{pages}I", header)
            fields = json.loads(header[4 * pages :])
            self.page_bytes: int = fields["page_bytes"]
            self.data_bytes: int = fields["data_bytes"]
        except (struct.error, ValueError):  # the page count is outside the checksum
            raise self._damaged("has a corrupt header") from None
        self.pages: int = pages // fields["shards"]  # of each shard
        self.base_model_name: str | None = fields["base_model_name"]
        self.head = Head.FromString(base64.b64decode(fields["head"]))
        arrays = {name: np.array(fields["directory"][name], np.int32) for name in ("strips", "record")}
        self.directory = Directory(**fields["directory"] | arrays)
        self._data_start = _data_start(header_bytes)
        self.text_files: list[TextFile] = []
        end = self._data_start + self.data_bytes
        for name, length, *sums in fields["text"]:
            self.text_files.append(TextFile(name, end, length, *sums))
            end += length
        if size != end:
            raise self._damaged("has the wrong length")

    def read_page(self, index: int, into: memoryview, shard: int = 0) -> int:
        """Fills the start of `into` and returns the bytes read. Safe on many threads; releases the GIL."""
        if not 0 <= index < self.pages:
            raise IndexError(f"page {index} of a packed adapter with {self.pages}")
        index += shard * self.pages
        start = index * self.page_bytes
        length = min(self.page_bytes, self.data_bytes - start)
        page = into.cast("B")[:length]
        if len(page) < length:
            raise ValueError(f"a buffer of {len(page)} bytes cannot hold a page of {length}")
        done = 0
        while done < length:
            try:
                count = os.preadv(self._descriptor, [page[done:]], self._data_start + start + done)
            except OSError as error:
                raise self._damaged(f"cannot be read ({error.strerror})") from error
            if count == 0:
                raise self._damaged("is truncated")
            done += count
        if crc32(page) != self._checksums[index]:
            raise self._damaged(f"is corrupt in page {index}")
        return length

    def _damaged(self, fault: str) -> DamagedFileError:
        with suppress(OSError):
            if os.path.samestat(os.fstat(self._descriptor), self.path.stat()):  # spare one that was rebuilt meanwhile
                self.path.unlink()
        return DamagedFileError(f"the cached packed adapter {self.path} {fault}")

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def __enter__(self) -> "PackedAdapter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
