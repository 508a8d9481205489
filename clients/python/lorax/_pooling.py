"""Writes the requests for embeddings and classification, and reads the vectors."""

import base64
import json
import struct
from collections.abc import Iterable
from typing import Any

from lorax.errors import ValidationError


def native_body(arguments: dict[str, Any]) -> bytes:
    """`arguments` are the method's: `inputs`, and then its `parameters`."""
    if not (inputs := _plain(arguments["inputs"])):
        raise ValidationError("`inputs` must not be empty")
    parameters = _given(arguments, "inputs")
    return json.dumps({"inputs": inputs} | ({"parameters": parameters} if parameters else {})).encode()


def openai_body(arguments: dict[str, Any]) -> bytes:
    """`arguments` are the method's, with `texts`, `adapter_id` and any other `fields`."""
    texts = _plain(arguments["texts"])
    if isinstance(texts, str):
        raise ValidationError("`texts` must be a list; put the one text in brackets")
    fields = {"model": arguments["adapter_id"], "input": list(texts)} | _given(
        arguments, "texts", "adapter_id", "fields"
    )
    return json.dumps(fields | arguments["fields"]).encode()


def vectors(payload: Any) -> list[list[float]]:
    """In either `encoding_format`."""
    embeddings = [entry["embedding"] for entry in payload["data"]]
    return [_decoded(it) if isinstance(it, str) else it for it in embeddings]


def _decoded(text: str) -> list[float]:
    return [number for (number,) in struct.iter_unpack("<f", base64.b64decode(text))]


def _plain(texts: Any) -> Any:
    """An array, a column or any other collection becomes a list."""
    if hasattr(texts, "tolist"):
        return texts.tolist()
    return list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else texts


def _given(arguments: dict[str, Any], *others: str) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None and name not in ("self", *others)}
