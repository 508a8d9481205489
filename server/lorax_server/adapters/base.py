"""What the loader knows of the base model that adapters must fit."""

import hashlib
import json
from functools import cached_property
from pathlib import Path

from lorax_server.adapters.tokenizer import BaseTokenizer
from lorax_server.errors import UserError
from lorax_server.model.checkpoint import Checkpoint
from lorax_server.model.config import read_spec
from lorax_server.model.embedder import head_of_base
from lorax_server.model.files import MODEL_CONFIG, TEXT_FILES, TOKENIZER, weight_files
from lorax_server.model.spec import ModelSpec
from lorax_server.model.suitability import quantised_as


class Base:
    def __init__(
        self,
        folder: Path,
        weights: Path | None,
        shards: int = 1,
        tokenizer: bytes = b"",
        quantisation: str = "",
        embeds: bool = False,
    ) -> None:
        """Without the folder of its `weights`, adapters can be checked and sized but not served.

        `tokenizer` is the `tokenizer.json` that transformers built, if it could. `quantisation` is `--quantize`, and
        `embeds` is `--convert embed`.
        """
        self.spec, self.shards = quantised_as(quantisation, read_spec(folder)), shards
        self._weights, self._stamps = weights, _stamps(weights, self.spec) if weights else []
        self.text = {name: (folder / name).read_bytes() for name in TEXT_FILES if (folder / name).is_file()}
        self.tokenizer = BaseTokenizer(tokenizer, self.text.get(TOKENIZER, b""))
        self.config = json.loads((folder / MODEL_CONFIG).read_bytes())
        self.head = head_of_base(folder, self.spec.hidden, embeds)
        self._tokenizer_hash = hashlib.sha256(tokenizer).digest()

    @cached_property
    def identity(self) -> str:
        """Changes with anything of the base that a packed adapter is made from."""
        text = [(name, hashlib.sha256(content).digest()) for name, content in self.text.items()]
        head = self.head.SerializeToString(deterministic=True)
        fields = self.spec, self.config, self.shards, self._stamps, text, self._tokenizer_hash, head
        return hashlib.sha256(repr(fields).encode()).hexdigest()

    def checkpoint(self) -> Checkpoint | None:
        """Opened for each adapter that needs it, so that what was read does not stay in the loader's memory."""
        if self._weights is None:
            return None
        if _stamps(self._weights, self.spec) != self._stamps:
            raise UserError("it needs the base model's files, which have changed since the start; restart the server")
        return Checkpoint(self.spec, self._weights)


def _stamps(weights: Path, spec: ModelSpec) -> list[tuple[str, int, int]]:
    found = [(str(file.resolve()), file.stat()) for file in weight_files(weights, spec.names.needs) if file.is_file()]
    return [(path, status.st_size, status.st_mtime_ns) for path, status in found]
