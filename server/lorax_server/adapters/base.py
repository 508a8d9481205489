"""What the loader knows of the base model that adapters must fit."""

import hashlib
import json
from functools import cached_property
from pathlib import Path

from lorax_server.errors import UserError
from lorax_server.model.checkpoint import Checkpoint
from lorax_server.model.config import read_spec
from lorax_server.model.files import TEXT_FILES, TOKENIZER, weight_files


class Base:
    def __init__(self, folder: Path, weights: Path | None, ranks: int = 1) -> None:
        """Without the folder of its `weights`, adapters can be checked and sized but not served."""
        self.spec, self.ranks = read_spec(folder), ranks
        self._weights, self._stamps = weights, _stamps(weights) if weights else []
        self.text = {name: (folder / name).read_bytes() for name in TEXT_FILES if (folder / name).is_file()}

    @cached_property
    def identity(self) -> str:
        """Changes with anything of the base that a packed adapter is made from."""
        text = [(name, hashlib.sha256(content).digest()) for name, content in self.text.items()]
        return hashlib.sha256(repr((self.spec, self.ranks, self._stamps, text)).encode()).hexdigest()

    def checkpoint(self) -> Checkpoint | None:
        """Opened for each adapter that needs it, so that what was read does not stay in the loader's memory."""
        if self._weights is None:
            return None
        if _stamps(self._weights) != self._stamps:
            raise UserError("it needs the base model's files, which have changed since the start; restart the server")
        return Checkpoint(self.spec, self._weights)

    def has_token(self, token: int, text: str) -> bool:
        return self._token_ids.get(text) == token

    @cached_property
    def _token_ids(self) -> dict[str, int]:
        if TOKENIZER not in self.text:
            return {}
        fields = json.loads(self.text[TOKENIZER])
        vocabulary = fields["model"]["vocab"]
        if not isinstance(vocabulary, dict):  # a Unigram model lists its pieces with their scores
            vocabulary = {text: token for token, (text, _) in enumerate(vocabulary)}
        return vocabulary | {token["content"]: token["id"] for token in fields.get("added_tokens") or []}


def _stamps(weights: Path) -> list[tuple[str, int, int]]:
    found = [(str(file.resolve()), file.stat()) for file in weight_files(weights) if file.is_file()]
    return [(path, status.st_size, status.st_mtime_ns) for path, status in found]
