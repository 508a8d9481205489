"""Writes the requests for embeddings and classification."""

import json
from collections.abc import Sequence
from typing import Any

from lorax.errors import ValidationError


def native_body(arguments: dict[str, Any]) -> bytes:
    """`arguments` are the method's: `inputs`, and then its `parameters`."""
    if not arguments["inputs"]:
        raise ValidationError("`inputs` must not be empty")
    parameters = _given(arguments, "inputs")
    return json.dumps({"inputs": arguments["inputs"]} | ({"parameters": parameters} if parameters else {})).encode()


def openai_body(arguments: dict[str, Any]) -> bytes:
    """`arguments` are the method's, with `texts`, `adapter_id` and any other `fields`."""
    texts: Sequence[str] = arguments["texts"]
    if isinstance(texts, str):
        raise ValidationError("`texts` must be a list; put the one text in brackets")
    fields = {"model": arguments["adapter_id"], "input": list(texts)} | _given(
        arguments, "texts", "adapter_id", "fields"
    )
    return json.dumps(fields | arguments["fields"]).encode()


def _given(arguments: dict[str, Any], *others: str) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None and name not in ("self", *others)}
