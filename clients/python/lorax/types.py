"""The bodies of requests and answers."""

import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Annotated, Any, Final, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, model_validator

from lorax.errors import ValidationError

ADAPTER_SOURCES: Final = ["hub", "local", "s3", "gcs", "pbase"]
MERGE_STRATEGIES: Final = ["linear", "ties", "dare_linear", "dare_ties", "cat"]
MAJORITY_SIGN_METHODS: Final = ["total", "frequency"]


def _must(rule: str, holds: Callable[[Any], object]) -> AfterValidator:
    """A check of one field that lets None pass. Rules say what is allowed, so that NaN breaks them all."""

    def check(value: Any, info: ValidationInfo) -> Any:
        if value is not None and not holds(value):
            raise ValidationError(f"`{info.field_name}` must {rule}, but is {value!r}")
        return value

    return AfterValidator(check)


def _one_of(choices: Sequence[str]) -> AfterValidator:
    return _must(f"be one of {', '.join(choices)}", lambda value: value in choices)


_NOT_EMPTY: Final = _must("not be empty", len)
_POSITIVE: Final = _must("be above 0", lambda value: 0 < value < math.inf)
_NOT_NEGATIVE: Final = _must("be 0 or more", lambda value: 0 <= value < math.inf)
_PENALTY: Final = _must("be from -2 to 2", lambda value: -2 <= value <= 2)


class MergedAdapters(BaseModel):
    """Several adapters that answer as one."""

    ids: Annotated[list[str], _NOT_EMPTY]
    weights: Annotated[list[float], _must("be finite", lambda weights: all(map(math.isfinite, weights)))]
    merge_strategy: Annotated[str | None, _one_of(MERGE_STRATEGIES)] = None
    density: Annotated[float | None, _must("be from 0 to 1", lambda value: 0 <= value <= 1)] = None
    majority_sign_method: Annotated[str | None, _one_of(MAJORITY_SIGN_METHODS)] = None

    @model_validator(mode="after")
    def _weighs_each_adapter(self) -> "MergedAdapters":
        if len(self.weights) != len(self.ids):
            raise ValidationError(f"there are {len(self.ids)} `ids` but {len(self.weights)} `weights`; give one each")
        return self


class ResponseFormatType(str, Enum):
    json_object = "json_object"
    json_schema = "json_schema"
    text = "text"


class ResponseFormat(BaseModel):
    """Holds the answer to the JSON Schema `schema`, or with none to any JSON object."""

    model_config = ConfigDict(use_enum_values=True, populate_by_name=True, extra="allow")  # the server names strays

    type: ResponseFormatType
    schema_spec: dict[str, Any] | None = Field(default=None, alias="schema")


class Parameters(BaseModel):
    adapter_id: str | None = None
    adapter_source: Annotated[str | None, _one_of(ADAPTER_SOURCES)] = None
    merged_adapters: MergedAdapters | None = None
    api_token: str | None = Field(default=None, repr=False)
    do_sample: bool = False
    max_new_tokens: int | None = None
    ignore_eos_token: bool = False
    repetition_penalty: Annotated[float | None, _POSITIVE] = None
    frequency_penalty: Annotated[float | None, _PENALTY] = None
    presence_penalty: Annotated[float | None, _PENALTY] = None
    return_full_text: bool = False
    stop: list[str] = []
    seed: Annotated[int | None, _NOT_NEGATIVE] = None
    temperature: Annotated[float | None, _NOT_NEGATIVE] = None
    top_k: Annotated[int | None, _POSITIVE] = None
    top_p: Annotated[float | None, _must("be above 0 and at most 1", lambda value: 0 < value <= 1)] = None
    truncate: Annotated[int | None, _POSITIVE] = None
    typical_p: Annotated[float | None, _must("be between 0 and 1", lambda value: 0 < value < 1)] = None
    best_of: Annotated[int | None, _POSITIVE] = None
    watermark: bool = False
    details: bool = False
    decoder_input_details: bool = False
    return_k_alternatives: Annotated[int | None, _POSITIVE] = None
    response_format: ResponseFormat | None = None
    apply_chat_template: bool = False
    cache_salt: str | None = Field(default=None, repr=False)
    split_special_tokens: bool | None = None

    @model_validator(mode="after")
    def _fields_agree(self) -> "Parameters":
        if self.adapter_id is not None and self.merged_adapters is not None:
            raise ValidationError("give `adapter_id` or `merged_adapters`, not both")
        if (self.best_of or 1) > 1:
            if self.seed is not None:
                raise ValidationError("a `best_of` above 1 takes no `seed`, which would make its samples equal")
            if not self.do_sample and {self.temperature, self.top_k, self.top_p, self.typical_p} == {None}:
                raise ValidationError("a `best_of` above 1 needs sampling; pass `do_sample=True`")
        return self


class _Options(BaseModel):
    parameters: Parameters | None = None
    stream: bool = False

    @model_validator(mode="after")
    def _streams_one_answer(self) -> "_Options":
        if self.stream and self.parameters and (self.parameters.best_of or 1) > 1:
            raise ValidationError("a `best_of` above 1 cannot be streamed")
        return self


class Request(_Options):
    inputs: Annotated[str, _NOT_EMPTY]


class BatchRequest(_Options):
    inputs: Annotated[list[str], _NOT_EMPTY]


class InputToken(BaseModel):
    id: int
    text: str
    logprob: float | None = None  # the first token has none


class AlternativeToken(BaseModel):
    id: int
    text: str
    logprob: float


class Token(BaseModel):
    id: int
    text: str
    logprob: float
    special: bool  # such as an end token, which is no part of the generated text
    alternative_tokens: list[AlternativeToken] | None = None


class FinishReason(str, Enum):
    Length = "length"
    EndOfSequenceToken = "eos_token"
    StopSequence = "stop_sequence"


class BestOfSequence(BaseModel):
    """A sample that lost."""

    generated_text: str
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None = None
    prefill: list[InputToken]
    tokens: list[Token]


class Details(BaseModel):
    finish_reason: FinishReason
    prompt_tokens: int
    generated_tokens: int
    seed: int | None = None
    prefill: list[InputToken]  # empty without `decoder_input_details`
    tokens: list[Token]
    best_of_sequences: list[BestOfSequence] | None = None


class Response(BaseModel):
    generated_text: str
    details: Details | None = None
    adapter_version: str | None = None  # the hash of the weights that answered


class StreamDetails(BaseModel):
    finish_reason: FinishReason
    prompt_tokens: int
    generated_tokens: int
    seed: int | None = None


class StreamResponse(BaseModel):
    """One token. Only the last has `generated_text` and `details`."""

    token: Token
    generated_text: str | None = None
    details: StreamDetails | None = None
    adapter_version: str | None = None


class FunctionCall(BaseModel):
    name: str
    arguments: str  # JSON, unless the call was cut short


class ToolCall(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(BaseModel):
    """The assistant's. It can be sent back as it is, in the next call's `messages`."""

    role: Literal["assistant"] = "assistant"
    content: str | None = None  # None if there are only calls
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []


class ChatUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    reasoning_tokens: int = 0


class ChatResponse(BaseModel):
    message: ChatMessage
    finish_reason: Literal["stop", "length", "tool_calls"]
    usage: ChatUsage
    adapter_version: str | None = None


class ChatStreamResponse(BaseModel):
    """What one token adds. Only the last event has `response`, which is the whole answer, calls included."""

    content: str = ""
    reasoning: str = ""
    response: ChatResponse | None = None


class Adapter(BaseModel):
    id: str
    version: str
    rank: int
    bytes: int  # its share of the pool
    tier: Literal["device", "host", "disk"]  # the fastest that holds it
    base_model_name: str | None = None  # what its config names, which need not be the model that is served
    merged: bool = False  # then `id` joins its parts' ids, and is no `adapter_id`
    expert_bytes: int | None = None  # of `bytes`, what a step reads only for the experts that it chooses


class PushedAdapter(BaseModel):
    name: str
    version: str


class DeployedModel(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    model_id: str
    sha: str


class EmbedResponse(BaseModel):
    embeddings: list[float] | None


class ClassifyResponse(BaseModel):
    entities: list[dict[str, Any]] | None


class Classification(BaseModel):
    label: str
    probs: list[float]  # for each of the classifier's labels: its probability, or a regression's value
