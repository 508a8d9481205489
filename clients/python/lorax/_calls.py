"""What each method sends and how its answer is read. Nothing here does I/O, so both clients share it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, Generic, TypeVar
from urllib.parse import quote

import httpx

from lorax import _chat, _pooling, _push
from lorax.errors import LoraxError, UnknownError, ValidationError, parse_error
from lorax.types import (
    Adapter,
    ChatMessage,
    ChatResponse,
    ChatStreamResponse,
    Classification,
    ClassifyResponse,
    EmbedResponse,
    MergedAdapters,
    Parameters,
    PushedAdapter,
    Request,
    Response,
    ResponseFormat,
    StreamResponse,
)

T = TypeVar("T")

# The server answers a push only after checking and packing it, which takes long for gigabytes.
PUSH_SECONDS: Final = 600


@dataclass(frozen=True)
class Call(Generic[T]):
    method: str
    path: str
    parse: Callable[[Any, httpx.Headers], T]
    body: bytes | None = None
    files: Mapping[str, bytes | Path] = field(default_factory=dict)
    least_timeout: float = 0

    def read(self, response: httpx.Response, content: bytes) -> T:
        """The meaning of a successful answer, or of one event of a stream."""
        payload = _parsed(content)
        if _is_error(payload):
            raise failure(response, content)
        try:
            return self.parse(payload, response.headers)
        except (LookupError, TypeError, ValueError) as error:
            message = f"this is not a LoRAX server's answer; check `base_url`: {_excerpt(content)}"
            raise UnknownError(message, response.status_code) from error


def failure(response: httpx.Response, content: bytes) -> LoraxError:
    payload = _parsed(content)
    if not _is_error(payload):  # such as a gateway's page
        payload = {"error": _excerpt(content) or response.reason_phrase}
    return parse_error(response.status_code, payload, response.headers)


def _parsed(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        return None


def _is_error(payload: Any) -> bool:
    return isinstance(payload, dict) and "error" in payload


def _excerpt(content: bytes) -> str:
    return content[:300].decode(errors="replace").strip()


def _json(request: Request) -> bytes:
    # Leaving defaults out keeps our newer fields away from servers that lack them.
    return json.dumps(request.model_dump(by_alias=True, exclude_defaults=True)).encode()


def _generation(arguments: dict[str, Any], *, stream: bool) -> bytes:
    stop = arguments["stop_sequences"]
    fields = {name: value for name, value in arguments.items() if name in Parameters.model_fields}
    parameters = Parameters(**fields, stop=[stop] if isinstance(stop, str) else stop or [])
    return _json(Request(inputs=arguments["prompt"], parameters=parameters, stream=stream))


def _versioned(payload: Any, headers: httpx.Headers) -> dict[str, Any]:
    return {**payload, "adapter_version": headers.get("x-adapter-version")}


def _adapter_path(name: str) -> str:
    if name in ("", ".", ".."):  # a URL cannot hold these, and would name another route
        raise ValidationError(f"{name!r} cannot be an adapter's name")
    return f"/adapters/{quote(name, safe='')}"


# These become the clients' methods. `self` is there so that their signatures read as such.


def generate(
    self: object,
    prompt: str,
    adapter_id: str | None = None,
    adapter_source: str | None = None,
    merged_adapters: MergedAdapters | None = None,
    api_token: str | None = None,
    do_sample: bool = False,
    max_new_tokens: int | None = None,
    ignore_eos_token: bool = False,
    best_of: int | None = None,
    repetition_penalty: float | None = None,
    return_full_text: bool = False,
    seed: int | None = None,
    stop_sequences: list[str] | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    truncate: int | None = None,
    typical_p: float | None = None,
    watermark: bool = False,
    response_format: dict[str, Any] | ResponseFormat | None = None,
    decoder_input_details: bool = False,
    return_k_alternatives: int | None = None,
    details: bool = True,
    *,
    frequency_penalty: float | None = None,
    presence_penalty: float | None = None,
    apply_chat_template: bool = False,
    cache_salt: str | None = None,
    split_special_tokens: bool | None = None,
) -> Call[Response]:
    """Continue `prompt`, with the base model unless `adapter_id` or `merged_adapters` names another.

    The arguments are the `parameters` of the server's `/generate`, where `stop_sequences` is called `stop`. Decoding is
    greedy unless `do_sample`, a temperature or a filter asks for sampling. `api_token` is for the adapter's source.
    Requests share cached prefixes only if they have the same key and the same `cache_salt`.
    """
    body = _generation(locals(), stream=False)
    return Call("POST", "", lambda payload, headers: Response(**_versioned(payload[0], headers)), body)


def generate_stream(
    self: object,
    prompt: str,
    adapter_id: str | None = None,
    adapter_source: str | None = None,
    merged_adapters: MergedAdapters | None = None,
    api_token: str | None = None,
    do_sample: bool = False,
    max_new_tokens: int | None = None,
    ignore_eos_token: bool = False,
    repetition_penalty: float | None = None,
    return_full_text: bool = False,
    seed: int | None = None,
    stop_sequences: list[str] | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    truncate: int | None = None,
    typical_p: float | None = None,
    watermark: bool = False,
    response_format: dict[str, Any] | ResponseFormat | None = None,
    details: bool = True,
    return_k_alternatives: int | None = None,
    *,
    frequency_penalty: float | None = None,
    presence_penalty: float | None = None,
    apply_chat_template: bool = False,
    cache_salt: str | None = None,
    split_special_tokens: bool | None = None,
) -> Call[StreamResponse]:
    """Like `generate`, one token at a time. Closing the iterator cancels the request."""
    body = _generation(locals(), stream=True)
    return Call("POST", "", lambda payload, headers: StreamResponse(**_versioned(payload, headers)), body)


def chat(
    self: object,
    messages: str | Sequence[Mapping[str, Any] | ChatMessage],
    adapter_id: str | None = None,
    *,
    adapter_source: str | None = None,
    api_token: str | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    seed: int | None = None,
    stop_sequences: list[str] | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    tool_choice: str | Mapping[str, Any] | None = None,
    response_format: dict[str, Any] | ResponseFormat | None = None,
    reasoning_effort: str | None = None,
    thinking_token_budget: int | None = None,
    **fields: Any,
) -> Call[ChatResponse]:
    """Answer a conversation, or one user's message, with the base model unless `adapter_id` names an adapter.

    This is the server's `/v1/chat/completions`, and `fields` may be any other of its fields. Unlike `generate`, it
    samples as the model's `generation_config.json` says unless `temperature` is 0.
    """
    return Call("POST", "/v1/chat/completions", _chat.response, _chat.body(locals(), stream=False))


def chat_stream(
    self: object,
    messages: str | Sequence[Mapping[str, Any] | ChatMessage],
    adapter_id: str | None = None,
    *,
    adapter_source: str | None = None,
    api_token: str | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    seed: int | None = None,
    stop_sequences: list[str] | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    tool_choice: str | Mapping[str, Any] | None = None,
    response_format: dict[str, Any] | ResponseFormat | None = None,
    reasoning_effort: str | None = None,
    thinking_token_budget: int | None = None,
    **fields: Any,
) -> Call[ChatStreamResponse]:
    """Like `chat`, one token at a time, and then the whole answer. Closing the iterator cancels the request."""
    return Call("POST", "/v1/chat/completions", _chat.Stream().read, _chat.body(locals(), stream=True))


def embed(
    self: object,
    inputs: str,
    adapter_id: str | None = None,
    *,
    adapter_source: str | None = None,
    api_token: str | None = None,
    dimensions: int | None = None,
    prompt_name: str | None = None,
) -> Call[EmbedResponse]:
    """Embed a text, with the base model unless `adapter_id` names an adapter.

    `prompt_name` is one of the model's sentence-transformers prompts, such as "query".
    """
    return Call("POST", "/embed", lambda payload, _: EmbedResponse(**payload), _pooling.native_body(locals()))


def embed_many(
    self: object,
    texts: Sequence[str],
    adapter_id: str | None = None,
    *,
    dimensions: int | None = None,
    prompt_name: str | None = None,
    **fields: Any,
) -> Call[list[list[float]]]:
    """Like `embed`, for several texts. This is the server's `/v1/embeddings`, and `fields` may be any other of its."""
    body = _pooling.openai_body(locals())
    return Call("POST", "/v1/embeddings", lambda payload, _: _pooling.vectors(payload), body)


def classify_texts(
    self: object, texts: Sequence[str], adapter_id: str | None = None, **fields: Any
) -> Call[list[Classification]]:
    """Give each text a label, with a SEQ_CLS adapter. `fields` may be any other of the server's `/classify`."""
    body = _pooling.openai_body(locals())
    return Call("POST", "/classify", lambda payload, _: [Classification(**it) for it in payload["data"]], body)


def classify(
    self: object,
    inputs: str,
    adapter_id: str | None = None,
    *,
    adapter_source: str | None = None,
    api_token: str | None = None,
) -> Call[ClassifyResponse]:
    """Find a text's entities, with a TOKEN_CLS adapter."""
    body = _pooling.native_body(locals())
    return Call("POST", "/classify", lambda payload, _: ClassifyResponse(entities=payload), body)


def classify_batch(
    self: object,
    inputs: list[str],
    adapter_id: str | None = None,
    *,
    adapter_source: str | None = None,
    api_token: str | None = None,
) -> Call[list[ClassifyResponse]]:
    """Like `classify`, for several texts."""
    body = _pooling.native_body(locals())
    return Call("POST", "/classify_batch", lambda payload, _: [ClassifyResponse(entities=it) for it in payload], body)


def list_adapters(self: object) -> Call[list[Adapter]]:
    """The adapters that the server holds."""
    return Call("GET", "/adapters", lambda payload, _: [Adapter(**entry) for entry in payload["adapters"]])


def push_adapter(
    self: object, name: str, adapter: _push.Source, config: _push.Config | None = None, *, peft_name: str | None = None
) -> Call[PushedAdapter]:
    """Store an adapter as `name`, in place of any that had the name. It is ready to serve when this returns.

    `adapter` is a PEFT folder, a live PEFT model or SentenceTransformer, or a state dict together with its `config`. Of
    a model with several adapters, the one called `peft_name` is sent, or else the active one.
    """
    path, files = _adapter_path(name), _push.files(adapter, config, peft_name)
    return Call("PUT", path, lambda payload, _: PushedAdapter(**payload), files=files, least_timeout=PUSH_SECONDS)


def delete_adapter(self: object, name: str) -> Call[None]:
    """Remove a pushed adapter. Requests that are using it finish."""
    return Call("DELETE", _adapter_path(name), lambda *_: None)
