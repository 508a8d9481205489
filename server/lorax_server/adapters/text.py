"""An adapter's own tokenizer and template files: which to keep, and which tokens they add to the base's."""

import json
from collections.abc import Mapping
from typing import Any

from lorax_server.adapters.base import Base
from lorax_server.adapters.tokenizer import padding_token, parse_bounded
from lorax_server.errors import UserError
from lorax_server.model.files import TOKENIZER, TOKENIZER_CONFIG


def own_text(files: Mapping[str, bytes], base: Base, with_suffix: bool) -> dict[str, bytes]:
    """The files that differ from the base's. Of `tokenizer.json`, only the differences are kept."""
    own = {name: content for name, content in files.items() if content != base.text.get(name)}
    if TOKENIZER in own and (reduced := base.tokenizer.reduce(own.pop(TOKENIZER), with_suffix)):
        return {TOKENIZER: reduced} | own
    is_asked = with_suffix and TOKENIZER not in files and _sets_prefix_space(own) and not _sets_prefix_space(base.text)
    if is_asked and base.tokenizer.lacks_prefix_space():
        raise UserError(
            f"its {TOKENIZER_CONFIG} sets `add_prefix_space`, but it has no {TOKENIZER} to follow; save the "
            "tokenizer that it was trained with there"
        )
    return own


def _sets_prefix_space(files: Mapping[str, bytes]) -> bool:
    return bool(parse_bounded(TOKENIZER_CONFIG, files.get(TOKENIZER_CONFIG, b"{}")).get("add_prefix_space"))


def added_tokens(text: Mapping[str, bytes], base: Base) -> dict[int, str]:
    """By id. A reserved token that was given new text counts too."""
    listed: dict[int, str] = {}
    for name, content in text.items():
        try:
            listed |= _listed_in(name, content)
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
            raise UserError(f"{name} does not list its added tokens properly; save it again or remove it") from None
    tokens = {token: str(piece) for token, piece in sorted(listed.items())}
    return {token: piece for token, piece in tokens.items() if not base.tokenizer.has_token(token, piece)}


def check_tokens_have_rows(tokens: Mapping[int, str], text: Mapping[str, bytes], vocab: int) -> None:
    """Trainers often add a padding token and never resize for it. No request needs that one."""
    padding = padding_token(text.get(TOKENIZER_CONFIG, b"{}"))
    for token, piece in tokens.items():
        if token >= vocab and piece != padding:
            raise UserError(
                f"the adapter's tokenizer has added tokens with no weights, such as {piece!r:.80}: its id is {token}, "
                f"and there are {vocab} rows; save the adapter with save_embedding_layers=True"
            )


def _listed_in(name: str, content: bytes) -> dict[int, Any]:
    match name:
        case "tokenizer.json":
            return {token["id"]: token["content"] for token in json.loads(content).get("added_tokens", [])}
        case "added_tokens.json":
            return {int(token): piece for piece, token in parse_bounded(name, content).items()}
        case "tokenizer_config.json":
            entries = parse_bounded(name, content).get("added_tokens_decoder") or {}
            return {int(token): entry["content"] for token, entry in entries.items()}
    return {}
