"""The files of a transformers checkpoint, some of which an adapter has too. It imports nothing slow."""

import json
from pathlib import Path
from typing import Final

from lorax_server.errors import UserError

MODEL_CONFIG: Final = "config.json"
WEIGHTS: Final = "model.safetensors"
INDEX: Final = "model.safetensors.index.json"
TOKENIZER: Final = "tokenizer.json"
# transformers builds a tokenizer from any one of these sets.
VOCABULARY_FILES: Final = ((TOKENIZER,), ("tokenizer.model",), ("vocab.json", "merges.txt"))
# An adapter may have its own of each. Their order is part of its version.
TEXT_FILES: Final[tuple[str, ...]] = (
    *(TOKENIZER, "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"),
    "generation_config.json",
)
LFS_POINTER: Final = b"version https://git-lfs"


def refuse_lfs_pointer(name: str, content: bytes | memoryview) -> None:
    if content[: len(LFS_POINTER)] == LFS_POINTER:
        raise UserError(f"{name} is a Git LFS pointer, not the file itself; run `git lfs pull` in that folder")


def indexed_names(folder: Path) -> list[str]:
    try:
        names = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        names = []
    if not names or not all(isinstance(name, str) for name in names):
        raise UserError(f"{folder / INDEX} is not a valid index; download or save the model again")
    return names


def weight_files(folder: Path) -> list[Path]:
    """As in transformers, a single file comes before an index."""
    single = (folder / WEIGHTS).exists() or not (folder / INDEX).exists()
    return [folder / name for name in ([WEIGHTS] if single else indexed_names(folder))]


def unsupported(field: str, value: object, supported: str) -> UserError:
    return UserError(
        f"the model's config.json has {field} {value!r}, which this server does not run; "
        f"use a model with one of: {supported}"
    )
