"""A safetensors file whose header is parsed once.

The library parses the header each time that it maps a file, and keeps what was read in memory until it is closed. A
mixture of experts has tens of thousands of tensors, and so a header of megabytes.
"""

import json
import mmap
import os
from pathlib import Path
from typing import Final

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorax_server.errors import UserError

DTYPES: Final = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            safe_open(path, "pt")  # which checks the header against the file
            with path.open("rb") as file:
                self._stamp, length = _stamp(file.fileno()), int.from_bytes(file.read(8), "little")
                self.entries, self._start = json.loads(file.read(length)), 8 + length
        except (OSError, ValueError, SafetensorError) as error:
            raise self._unreadable(error) from error
        self.entries.pop("__metadata__", None)

    def map(self) -> memoryview:
        """What is read through it stays in memory until it and its tensors are dropped."""
        try:
            with self.path.open("rb", buffering=0) as file:
                if _stamp(file.fileno()) != self._stamp:
                    raise self._unreadable("it changed while it was being read")
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        except OSError as error:
            raise self._unreadable(error) from error

    def tensor(self, name: str, mapped: memoryview) -> Tensor:
        entry = self.entries[name]
        if (dtype := DTYPES.get(entry["dtype"])) is None:
            raise UserError(f"tensor {name} has type {entry['dtype']}, which is not served; use another checkpoint")
        start, end = (self._start + offset for offset in entry["data_offsets"])
        if start == end:
            return torch.empty(entry["shape"], dtype=dtype)
        content = bytearray(mapped[start:end]) if start % dtype.itemsize else mapped[start:end]
        return torch.frombuffer(content, dtype=dtype).view(entry["shape"])

    def _unreadable(self, cause: object) -> UserError:
        return UserError(f"cannot read {self.path} ({cause}); download or save the model again")


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
