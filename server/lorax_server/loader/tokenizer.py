"""Builds the base's tokenizer with transformers, so that the router gives a text the ids that it had in training.

For many families `AutoTokenizer` keeps only the vocabulary of `tokenizer.json`, and supplies the other steps itself.
"""

import codecs
import logging
import tempfile
from pathlib import Path
from typing import Final

from transformers import AutoConfig, AutoTokenizer

from lorax_server.errors import UserError
from lorax_server.model.files import MODEL_CONFIG, TEXT_FILES, TOKENIZER, VOCABULARY_FILES
from lorax_server.pb import loader_pb2 as pb

log = logging.getLogger(__name__)

MAX_CAUSE_CHARACTERS: Final = 400


def build_tokenizer(folder: Path, model_id: str) -> pb.BuiltTokenizer:
    """Empty if transformers cannot build it and the folder's `tokenizer.json` is to be used as it is."""
    try:
        with tempfile.TemporaryDirectory(prefix="lorax-tokenizer-") as copy:
            _copy_data_files(folder, Path(copy))
            return _build(copy, model_id)
    except Exception as error:  # transformers raises many kinds, and tokenizers nothing narrower
        cause = " ".join(str(error).split())[:MAX_CAUSE_CHARACTERS]
        if "trust_remote_code" in cause:
            cause = "its class is the checkpoint's own code, which is never run"
        if not (folder / TOKENIZER).is_file():
            raise UserError(
                f"transformers cannot build a tokenizer from {folder} ({cause}); "
                f"put the model's {TOKENIZER} there, or download the model again"
            ) from error
        log.warning("using %s as it is, since transformers cannot build the tokenizer: %s", TOKENIZER, cause)
        return pb.BuiltTokenizer()


def _copy_data_files(folder: Path, copy: Path) -> None:
    """Leaves behind the checkpoint's code, and the byte-order marks at which transformers fails."""
    for name in (MODEL_CONFIG, *TEXT_FILES, *(name for names in VOCABULARY_FILES for name in names)):
        if "chat_template" not in name and (folder / name).is_file():
            (copy / name).write_bytes((folder / name).read_bytes().removeprefix(codecs.BOM_UTF8))


def _build(folder: str, model_id: str) -> pb.BuiltTokenizer:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    config.name_or_path = model_id  # transformers corrects some checkpoints by their name
    # Some releases warn of Mistral's regex for any model whose config names no transformers version.
    options = {} if config.model_type.startswith(("mistral", "ministral")) else {"fix_mistral_regex": False}
    tokenizer = AutoTokenizer.from_pretrained(
        folder, config=config, trust_remote_code=False, local_files_only=True, **options
    )
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what a class makes when it finds none of its files
        raise ValueError(f"{type(tokenizer).__name__} found no vocabulary")
    named = {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    return pb.BuiltTokenizer(json=tokenizer.backend_tokenizer.to_str().encode(), named_tokens=named)
