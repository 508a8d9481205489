"""Reads a stream's tokens out of its bytes."""

from collections.abc import Iterator
from typing import Generic, TypeVar

import httpx

from lorax._calls import Call
from lorax.errors import IncompleteGenerationError
from lorax.types import ChatStreamResponse, StreamResponse

E = TypeVar("E", bound=StreamResponse | ChatStreamResponse)


class Events(Generic[E]):
    def __init__(self, call: Call[E], response: httpx.Response) -> None:
        self._call, self._response = call, response
        self._rest = b""
        self._finished = False

    def feed(self, chunk: bytes) -> Iterator[E]:
        # Not `iter_lines`, which also splits at U+2028 and others that a model may write.
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and not line.rstrip().endswith(b"[DONE]"):
                event = self._call.read(self._response, line.removeprefix(b"data:"))
                whole = event.generated_text if isinstance(event, StreamResponse) else event.response
                self._finished = whole is not None
                yield event

    def end(self) -> None:
        if not self._finished:
            raise IncompleteGenerationError("the stream ended before its last token; the server may have stopped")
