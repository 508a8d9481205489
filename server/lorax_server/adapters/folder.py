"""Finds and reads the files of a PEFT folder, which a trainer may be rewriting at that moment."""

import hashlib
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Final, NamedTuple

from lorax_server.adapters.config import CONFIG, is_classifier
from lorax_server.adapters.scratch import Allocate, fresh
from lorax_server.adapters.weights import PICKLE, SAFETENSORS
from lorax_server.adapters.workers import spread
from lorax_server.errors import UserError
from lorax_server.model.files import EMBEDDER_FILES, MODEL_CONFIG, TEXT_FILES, refuse_lfs_pointer

HEAD_FILES: Final[tuple[str, ...]] = (MODEL_CONFIG, *EMBEDDER_FILES)
MAX_JSON_BYTES: Final = 256 << 20
MAX_PEEK_BYTES: Final = 4 << 20  # of a config that is parsed before its load has been given memory
JSON_EXPANSION: Final = 8  # parsed, a tokenizer takes about this many times its file's size
HASH_CHUNK_BYTES: Final = 1 << 20  # versions depend on it, so it must never change

CONVERT: Final = "convert it to PEFT's, or merge it into the base and serve that with --model-id"
# By the name of the weights: whose they are, and the nearest thing that works.
OTHER_TOOLS: Final = {
    r"(\d+_)?adapters\.(safetensors|npz)": ("MLX", CONVERT),
    r".*\.gguf": ("llama.cpp", "name the PEFT folder that it was converted from"),
    r"pytorch_lora_weights\.(safetensors|bin)": ("diffusers", "it is for an image model, so name a language model's"),
    r"pytorch_adapter\.bin|adapter\.safetensors": ("AdapterHub's adapters", "train a LoRA with PEFT instead"),
    r"adapter_(\d+|model)\.pt": ("torchtune", f"name the folder where it also wrote {SAFETENSORS}"),
    r"lit_model\.pth\.lora": ("LitGPT", CONVERT),
    r"lora\.safetensors": ("mistral-finetune", CONVERT),
    r".*\.nemo": ("NeMo", CONVERT),
    r"model\.lora_weights\.npy": ("TensorRT-LLM", "name the PEFT folder that it was converted from"),
}


class Stamp(NamedTuple):
    """What `stat` says of a file. While it holds, the file is taken to be unchanged."""

    path: str
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, path: Path | str, status: os.stat_result) -> "Stamp":
        return cls(str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def is_settled(self) -> bool:
        """File times move in ticks, so a write in the same tick as the last would leave the stamp as it is."""
        tick_ns = 2_000_000_000 if self.ctime_ns % 1_000_000_000 == 0 else 20_000_000
        return abs(time.time_ns() - self.ctime_ns) > tick_ns


@dataclass(frozen=True)
class Content:
    version: str
    config: bytes
    weights: memoryview
    text: dict[str, bytes]
    head_files: dict[str, bytes]  # a classifier's config.json, or sentence-transformers' files


def needed_files(exists: Callable[[str], bool], listing: Callable[[], Iterable[str]]) -> list[str]:
    """The config, the weights, then any files for its text and its head. `listing` gives the folder's entries."""
    weights = next(filter(exists, (SAFETENSORS, PICKLE)), None)
    if weights is None and not exists("config.json"):
        _refuse_other_tools(listing())
    if not exists(CONFIG):
        steps = [int(found[1]) for name in listing() if (found := re.fullmatch(r"checkpoint-([0-9]+)", name))]
        if steps:
            raise UserError(
                f"there is no {CONFIG}, only a trainer's checkpoint-N folders; "
                f"name one of them, such as checkpoint-{max(steps)}"
            )
        if exists("config.json"):
            raise UserError(f"there is no {CONFIG}: this is a whole model; serve it with --model-id")
        raise UserError(f"there is no {CONFIG}; name the folder that PEFT's save_pretrained wrote")
    if weights is None:
        raise UserError(f"there is no {SAFETENSORS} or {PICKLE}; wait until it is written, or save the adapter again")
    return [CONFIG, weights, *filter(exists, TEXT_FILES + HEAD_FILES)]


def _refuse_other_tools(names: Iterable[str]) -> None:
    for name in sorted(names):
        for pattern, (tool, remedy) in OTHER_TOOLS.items():
            if re.fullmatch(pattern, name):
                raise UserError(f"{name!r:.100} is in the format of {tool}, and only PEFT's is read; {remedy}")


def check_text_size(name: str, size: int) -> None:
    if size > MAX_JSON_BYTES:
        raise UserError(f"{name} is over {MAX_JSON_BYTES >> 20} MiB, so it is not what it should be; save it again")


class Folder:
    """A PEFT folder as it was when this object was made. Reading a file that has changed since is an error."""

    def __init__(
        self, path: Path, follow: Callable[[Path], Path] = Path.resolve, recorded_version: str | None = None
    ) -> None:
        """`follow` resolves a file's links, and may refuse where they lead. A stored folder has a recorded version."""
        self.recorded_version = recorded_version
        names = needed_files(lambda name: os.path.lexists(path / name), lambda: os.listdir(path))
        self.weights_name = names[1]
        self._targets: dict[str, Path] = {}
        self.stamps: dict[str, Stamp] = {}
        for name in names:
            if name != MODEL_CONFIG or self._is_classifier():
                self._add(name, path / name, follow(path / name))
        self.settled = all(stamp.is_settled() for stamp in self.stamps.values())

    def _add(self, name: str, path: Path, target: Path) -> None:
        with _reading(name):
            status = target.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UserError(f"{name} is not a regular file; save the adapter again")
        self._targets[name], self.stamps[name] = target, Stamp.of(path, status)

    def _is_classifier(self) -> bool:
        """Only then is config.json read. Some trainers save or link the base's beside any adapter."""
        return self.stamps[CONFIG].size <= MAX_PEEK_BYTES and is_classifier(self._read_text_file(CONFIG))

    @property
    def weights_bytes(self) -> int:
        return self.stamps[self.weights_name].size

    @property
    def memory_bytes(self) -> int:
        """An estimate of what reading and parsing its files takes. Unpickling copies the weights twice."""
        text_bytes = sum(stamp.size for stamp in self.stamps.values()) - self.weights_bytes
        return self.weights_bytes * (3 if self.weights_name == PICKLE else 1) + text_bytes * JSON_EXPANSION

    def read(self, allocate: Allocate = fresh) -> Content:
        """Reads and hashes in one pass, so the version is the hash of the very bytes that are served.

        State directories record versions, so the hash of a folder that could be stored must never change.
        """
        config = self._read_text_file(CONFIG)
        text = {name: self._read_text_file(name) for name in TEXT_FILES if name in self.stamps}
        head_files = {name: self._read_text_file(name) for name in HEAD_FILES if name in self.stamps}
        weights = allocate(self.weights_bytes)
        with self._open(self.weights_name) as descriptor:

            def read_chunk(start: int) -> bytes:
                rest = chunk = weights[start : start + HASH_CHUNK_BYTES]
                while rest:
                    if not (count := os.preadv(descriptor, [rest], start + len(chunk) - len(rest))):
                        raise _changed(self.weights_name)
                    rest = rest[count:]
                return hashlib.sha256(chunk).digest()

            digests = spread(read_chunk, range(0, len(weights), HASH_CHUNK_BYTES))
        digests += [name.encode() + hashlib.sha256(content).digest() for name, content in (text | head_files).items()]
        if self.weights_name != SAFETENSORS:  # the name says how the bytes are read, and so whether they are refused
            digests.append(self.weights_name.encode())
        version = hashlib.sha256(b"".join([hashlib.sha256(config).digest(), *digests])).hexdigest()
        if self.recorded_version not in (None, version):
            raise UserError(
                f"its files in the state directory are damaged or were edited: they have version {version[:12]}, and "
                f"were stored as {self.recorded_version!s:.12}; restore them from a backup, or push the adapter again"
            )
        return Content(version, config, weights, text, head_files)

    def _read_text_file(self, name: str) -> bytes:
        check_text_size(name, self.stamps[name].size)
        with self._open(name) as descriptor, open(descriptor, "rb", closefd=False) as file:
            content = file.read()
        refuse_lfs_pointer(name, content)
        return content

    @contextmanager
    def _open(self, name: str) -> Iterator[int]:
        stamp = self.stamps[name]
        with _reading(name):
            descriptor = os.open(self._targets[name], os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                yield descriptor
                if Stamp.of(stamp.path, os.fstat(descriptor)) != stamp:
                    raise _changed(name)
            finally:
                os.close(descriptor)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{name} cannot be read ({error.strerror}); check the file and its permissions") from None


def _changed(name: str) -> UserError:
    return UserError(f"{name} changed while it was being read; try again once it is fully written")
