"""Writes a chat's request, and adds its stream up."""

import json
from typing import Any, Final

import httpx
from pydantic import BaseModel

from lorax.errors import ValidationError
from lorax.types import ChatMessage, ChatResponse, ChatStreamResponse

# The SDK's names for the server's fields. They are those of `generate`.
RENAMED: Final = {"adapter_id": "model", "max_new_tokens": "max_tokens", "stop_sequences": "stop"}


def body(arguments: dict[str, Any], *, stream: bool) -> bytes:
    """`arguments` are those of `chat`."""
    given = {RENAMED.get(name, name): value for name, value in arguments.items() if name not in ("self", "fields")}
    if unread := {"logprobs", "n", "return_token_ids", "stream", "stream_options"} & arguments["fields"].keys():
        raise ValidationError(f"`chat` and `chat_stream` have no place for `{min(unread)}`; use the `openai` package")
    fields = {name: value for name, value in given.items() if value is not None} | arguments["fields"]
    if isinstance(fields.get("messages"), str):
        fields["messages"] = [{"role": "user", "content": fields["messages"]}]
    if stream:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps(fields, default=_plain).encode()


def _plain(value: object) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True, exclude_none=True)
    raise ValidationError(f"a {type(value).__name__} cannot be sent as JSON")


def response(payload: Any, headers: httpx.Headers) -> ChatResponse:
    usage = payload["usage"]
    usage = usage | (usage.get("prompt_tokens_details") or {}) | (usage.get("completion_tokens_details") or {})
    return ChatResponse(**payload["choices"][0], usage=usage, adapter_version=headers.get("x-adapter-version"))


class Stream:
    """Reads the chunks of one answer, in order."""

    def __init__(self) -> None:
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[Any] = []
        self._finish_reason: str | None = None

    def read(self, chunk: Any, headers: httpx.Headers) -> ChatStreamResponse:
        if not chunk["choices"]:  # the usage, which comes last
            content, reasoning = "".join(self._content) or (None if self._calls else ""), "".join(self._reasoning)
            message = ChatMessage(content=content, reasoning=reasoning or None, tool_calls=self._calls)
            choice = {"message": message, "finish_reason": self._finish_reason}
            return ChatStreamResponse(response=response(chunk | {"choices": [choice]}, headers))
        delta, self._finish_reason = chunk["choices"][0]["delta"], chunk["choices"][0]["finish_reason"]
        for piece in delta.get("tool_calls", ()):
            if piece["index"] == len(self._calls):
                self._calls.append(piece)
            else:
                self._calls[piece["index"]]["function"]["arguments"] += piece["function"]["arguments"]
        event = ChatStreamResponse(content=delta.get("content") or "", reasoning=delta.get("reasoning") or "")
        self._content.append(event.content)
        self._reasoning.append(event.reasoning)
        return event
