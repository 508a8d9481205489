"""The files of a transformers checkpoint, some of which an adapter has too. It imports nothing slow."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Final

from lorax_server.errors import UserError

MODEL_CONFIG: Final = "config.json"
WEIGHTS: Final = "model.safetensors"
INDEX: Final = "model.safetensors.index.json"
MODELOPT_CONFIG: Final = "hf_quant_config.json"  # NVIDIA's quantiser may leave no trace in config.json
TOKENIZER: Final = "tokenizer.json"
TOKENIZER_CONFIG: Final = "tokenizer_config.json"
# transformers builds a tokenizer from any one of these sets.
VOCABULARY_FILES: Final = ((TOKENIZER,), ("tokenizer.model",), ("vocab.json", "merges.txt"))
# An adapter may have its own of each. Its version depends on their order.
TEXT_FILES: Final[tuple[str, ...]] = (
    *(TOKENIZER, TOKENIZER_CONFIG, "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"),
    "generation_config.json",
)
# What sentence-transformers saves. An adapter may have these too, and its version depends on their order as well.
MODULES: Final = "modules.json"
POOLING_CONFIG: Final = "1_Pooling/config.json"
TRANSFORMER_CONFIG: Final = "sentence_bert_config.json"
EMBEDDER_CONFIG: Final = "config_sentence_transformers.json"
EMBEDDER_FILES: Final = (MODULES, POOLING_CONFIG, TRANSFORMER_CONFIG, EMBEDDER_CONFIG)
LFS_POINTER: Final = b"version https://git-lfs"


def refuse_lfs_pointer(name: str, content: bytes | memoryview) -> None:
    if content[: len(LFS_POINTER)] == LFS_POINTER:
        raise UserError(f"{name} is a Git LFS pointer, not the file itself; run `git lfs pull` in that folder")


def read_index(folder: Path) -> dict[str, str]:
    """The name of each tensor's file."""
    try:
        files = dict(json.loads((folder / INDEX).read_bytes())["weight_map"].items())
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        files = {}
    if not files or not all(isinstance(name, str) for name in files.values()):
        raise UserError(f"{folder / INDEX} is not a valid index; download or save the model again")
    return files


def indexed_files(folder: Path, needs: Callable[[str], bool]) -> list[str]:
    """Those that hold a tensor which is needed."""
    return sorted({file for tensor, file in read_index(folder).items() if needs(tensor)})


def weight_files(folder: Path, needs: Callable[[str], bool]) -> list[Path]:
    """As in transformers, a single file comes before an index."""
    single = (folder / WEIGHTS).exists() or not (folder / INDEX).exists()
    return [folder / name for name in ([WEIGHTS] if single else indexed_files(folder, needs))]


def unsupported(field: str, value: object, supported: str) -> UserError:
    return UserError(
        f"the model's config.json has {field} {value!r}, which this server does not run; "
        f"use a model with one of: {supported}"
    )
