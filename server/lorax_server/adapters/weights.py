"""Turns the bytes of an adapter's weights file into tensors."""

import io
import json
import math
import zipfile
from collections.abc import Mapping
from typing import Any, Final

import torch
from torch import Tensor

from lorax_server.errors import UserError
from lorax_server.model.files import refuse_lfs_pointer

SAFETENSORS: Final = "adapter_model.safetensors"
PICKLE: Final = "adapter_model.bin"
ZIP_MAGIC: Final = b"PK\x03\x04"
MAX_HEADER_BYTES: Final = 100_000_000  # the format's own limit
FLOAT_TYPES: Final = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}


def parse_weights(name: str, content: memoryview) -> dict[str, Tensor]:
    refuse_lfs_pointer(name, content)
    if not content:
        raise UserError(f"{name} is empty; save or copy the adapter again")
    tensors = _parse_pickle(content) if name == PICKLE else _parse_safetensors(content)
    if not tensors:
        raise UserError(
            f"{name} holds no tensors; save the adapter again (under DeepSpeed or FSDP, gather its weights first)"
        )
    # torch has hardly any operations on 8-bit floats.
    return {key: tensor.float() if tensor.element_size() == 1 else tensor for key, tensor in tensors.items()}


def _parse_safetensors(content: memoryview) -> dict[str, Tensor]:
    """Views into `content`. The library would copy every tensor, or map a file that a trainer may truncate."""
    if bytes(content[:4]) == ZIP_MAGIC and bytes(content[8:9]) != b"{":
        raise UserError(f"{SAFETENSORS} was written by torch.save, as an {PICKLE} is; save it as safetensors")
    header_bytes = int.from_bytes(content[:8], "little")
    if header_bytes > MAX_HEADER_BYTES or 8 + header_bytes > len(content):
        raise _unreadable("its header is cut short or is not a safetensors header")
    data = content[8 + header_bytes :]
    try:
        entries = json.loads(bytes(content[8 : 8 + header_bytes]))
        entries.pop("__metadata__", None)
        spans = sorted(entry["data_offsets"] for entry in entries.values())
        if [0, *(end for _, end in spans)] != [*(start for start, _ in spans), len(data)]:
            raise _unreadable("it is truncated, or its length does not match its header")
        types = FLOAT_TYPES.values() if header_bytes % 8 == 0 else ()
        flat = {it: torch.frombuffer(data, dtype=it, count=n) for it in types if (n := len(data) // it.itemsize)}
        return {name: _view(name, entry, data, flat) for name, entry in entries.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError):
        raise _unreadable("its header is malformed") from None


def _view(name: str, entry: dict[str, Any], data: memoryview, flat: Mapping[torch.dtype, Tensor]) -> Tensor:
    """`flat` has all of `data` in each type, if it is aligned. One call on that is the fastest way to a matrix."""
    if (dtype := FLOAT_TYPES.get(entry["dtype"])) is None:
        raise _not_float(name, entry["dtype"])
    (start, end), shape = entry["data_offsets"], entry["shape"]
    if end - start != math.prod(shape) * dtype.itemsize:
        raise _unreadable(f"the bytes of {name!r:.200} do not match its shape")
    if start == end:
        return torch.empty(shape, dtype=dtype)
    first, misplaced = divmod(start, dtype.itemsize)
    if misplaced or dtype not in flat:
        return torch.frombuffer(bytearray(data[start:end]), dtype=dtype).view(shape)
    if len(shape) == 2:
        return flat[dtype].as_strided(shape, (shape[1], 1), first)
    return flat[dtype][first : end // dtype.itemsize].view(shape)


def _parse_pickle(content: memoryview) -> dict[str, Tensor]:
    refusal = UserError(
        f"{PICKLE} is damaged, or holds more than a dictionary of tensors, and code in it is never run; "
        f"save the adapter as {SAFETENSORS}"
    )
    try:
        file = io.BytesIO(content)
        loaded = None if _inflates(file, len(content)) else torch.load(file, map_location="cpu", weights_only=True)
    except Exception:  # a pickle can fail in any way, and torch's advice is to switch the safety off
        raise refusal from None
    if not isinstance(loaded, dict):
        raise refusal
    for name, tensor in loaded.items():
        if not (isinstance(name, str) and isinstance(tensor, Tensor)):
            raise refusal
        if tensor.layout != torch.strided or tensor.is_meta or tensor.nbytes > tensor.untyped_storage().nbytes():
            raise UserError(f"tensor {name!r:.200} in {PICKLE} holds no dense values; save the adapter again")
        if tensor.dtype not in FLOAT_TYPES.values():
            raise _not_float(name, tensor.dtype)
    return {name: tensor.detach() for name, tensor in loaded.items()}


def _inflates(file: io.BytesIO, size: int) -> bool:
    """Whether it is an archive that unpacks to more than `size`, which `torch.save` never writes."""
    unpacked = 0
    if file.read(4) == ZIP_MAGIC:
        with zipfile.ZipFile(file) as archive:
            unpacked = sum(entry.file_size for entry in archive.infolist())
    file.seek(0)
    return unpacked > size


def _unreadable(fault: str) -> UserError:
    return UserError(f"{SAFETENSORS} cannot be read: {fault}; wait until it is fully written, or save it again")


def _not_float(name: str, dtype: object) -> UserError:
    return UserError(f"tensor {name!r:.200} has type {dtype!s:.40}; save the adapter in a floating-point type")
