from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Tier(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TIER_HOST: _ClassVar[Tier]
    TIER_DEVICE: _ClassVar[Tier]
TIER_HOST: Tier
TIER_DEVICE: Tier

class ProbeRequest(_message.Message):
    __slots__ = ("device", "placement")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    device: str
    placement: Placement
    def __init__(self, device: _Optional[str] = ..., placement: _Optional[_Union[Placement, _Mapping]] = ...) -> None: ...

class Placement(_message.Message):
    __slots__ = ("index", "count", "meeting_file", "gloo")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    MEETING_FILE_FIELD_NUMBER: _ClassVar[int]
    GLOO_FIELD_NUMBER: _ClassVar[int]
    index: int
    count: int
    meeting_file: str
    gloo: bool
    def __init__(self, index: _Optional[int] = ..., count: _Optional[int] = ..., meeting_file: _Optional[str] = ..., gloo: bool = ...) -> None: ...

class Device(_message.Message):
    __slots__ = ("kind", "name", "memory_bytes", "gpu_uuids", "peak_bytes_per_second", "findings_json", "before_ampere")
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    GPU_UUIDS_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    FINDINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    BEFORE_AMPERE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    name: str
    memory_bytes: int
    gpu_uuids: _containers.RepeatedScalarFieldContainer[str]
    peak_bytes_per_second: float
    findings_json: str
    before_ampere: bool
    def __init__(self, kind: _Optional[str] = ..., name: _Optional[str] = ..., memory_bytes: _Optional[int] = ..., gpu_uuids: _Optional[_Iterable[str]] = ..., peak_bytes_per_second: _Optional[float] = ..., findings_json: _Optional[str] = ..., before_ampere: bool = ...) -> None: ...

class StartRequest(_message.Message):
    __slots__ = ("model_path", "dtype", "max_total_tokens", "max_step_tokens", "max_running_requests", "pool_bytes", "host_cache_bytes", "cuda_memory_fraction", "eager", "placement", "quantisation", "fp8_kv")
    MODEL_PATH_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    MAX_TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_STEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_RUNNING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    POOL_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CUDA_MEMORY_FRACTION_FIELD_NUMBER: _ClassVar[int]
    EAGER_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    QUANTISATION_FIELD_NUMBER: _ClassVar[int]
    FP8_KV_FIELD_NUMBER: _ClassVar[int]
    model_path: str
    dtype: str
    max_total_tokens: int
    max_step_tokens: int
    max_running_requests: int
    pool_bytes: int
    host_cache_bytes: int
    cuda_memory_fraction: float
    eager: bool
    placement: Placement
    quantisation: str
    fp8_kv: bool
    def __init__(self, model_path: _Optional[str] = ..., dtype: _Optional[str] = ..., max_total_tokens: _Optional[int] = ..., max_step_tokens: _Optional[int] = ..., max_running_requests: _Optional[int] = ..., pool_bytes: _Optional[int] = ..., host_cache_bytes: _Optional[int] = ..., cuda_memory_fraction: _Optional[float] = ..., eager: bool = ..., placement: _Optional[_Union[Placement, _Mapping]] = ..., quantisation: _Optional[str] = ..., fp8_kv: bool = ...) -> None: ...

class StartEvent(_message.Message):
    __slots__ = ("progress", "notice", "ready")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    progress: Progress
    notice: str
    ready: ShardInfo
    def __init__(self, progress: _Optional[_Union[Progress, _Mapping]] = ..., notice: _Optional[str] = ..., ready: _Optional[_Union[ShardInfo, _Mapping]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("phase", "done", "total", "in_bytes")
    PHASE_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    IN_BYTES_FIELD_NUMBER: _ClassVar[int]
    phase: str
    done: int
    total: int
    in_bytes: bool
    def __init__(self, phase: _Optional[str] = ..., done: _Optional[int] = ..., total: _Optional[int] = ..., in_bytes: bool = ...) -> None: ...

class ShardInfo(_message.Message):
    __slots__ = ("dtype", "vocab_size", "max_total_tokens", "block_tokens", "page_bytes", "device_pages", "host_pages", "slots", "max_step_tokens", "max_step_tokens_while_streaming", "double_cost_position", "max_step_generated_tokens", "deterministic", "weight_bytes", "short_positions", "cache_groups", "chunk_grid", "replay_double_cost_position", "experts", "max_adapter_rank", "headless", "max_step_sampled_tokens", "step_sizes")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_PAGES_FIELD_NUMBER: _ClassVar[int]
    HOST_PAGES_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    MAX_STEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_STEP_TOKENS_WHILE_STREAMING_FIELD_NUMBER: _ClassVar[int]
    DOUBLE_COST_POSITION_FIELD_NUMBER: _ClassVar[int]
    MAX_STEP_GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DETERMINISTIC_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    SHORT_POSITIONS_FIELD_NUMBER: _ClassVar[int]
    CACHE_GROUPS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_GRID_FIELD_NUMBER: _ClassVar[int]
    REPLAY_DOUBLE_COST_POSITION_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_FIELD_NUMBER: _ClassVar[int]
    MAX_ADAPTER_RANK_FIELD_NUMBER: _ClassVar[int]
    HEADLESS_FIELD_NUMBER: _ClassVar[int]
    MAX_STEP_SAMPLED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STEP_SIZES_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    vocab_size: int
    max_total_tokens: int
    block_tokens: int
    page_bytes: int
    device_pages: int
    host_pages: int
    slots: int
    max_step_tokens: int
    max_step_tokens_while_streaming: int
    double_cost_position: int
    max_step_generated_tokens: int
    deterministic: bool
    weight_bytes: int
    short_positions: int
    cache_groups: _containers.RepeatedCompositeFieldContainer[CacheGroup]
    chunk_grid: int
    replay_double_cost_position: int
    experts: Experts
    max_adapter_rank: int
    headless: bool
    max_step_sampled_tokens: int
    step_sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dtype: _Optional[str] = ..., vocab_size: _Optional[int] = ..., max_total_tokens: _Optional[int] = ..., block_tokens: _Optional[int] = ..., page_bytes: _Optional[int] = ..., device_pages: _Optional[int] = ..., host_pages: _Optional[int] = ..., slots: _Optional[int] = ..., max_step_tokens: _Optional[int] = ..., max_step_tokens_while_streaming: _Optional[int] = ..., double_cost_position: _Optional[int] = ..., max_step_generated_tokens: _Optional[int] = ..., deterministic: bool = ..., weight_bytes: _Optional[int] = ..., short_positions: _Optional[int] = ..., cache_groups: _Optional[_Iterable[_Union[CacheGroup, _Mapping]]] = ..., chunk_grid: _Optional[int] = ..., replay_double_cost_position: _Optional[int] = ..., experts: _Optional[_Union[Experts, _Mapping]] = ..., max_adapter_rank: _Optional[int] = ..., headless: bool = ..., max_step_sampled_tokens: _Optional[int] = ..., step_sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class Experts(_message.Message):
    __slots__ = ("count", "top_k", "bytes_each")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    BYTES_EACH_FIELD_NUMBER: _ClassVar[int]
    count: int
    top_k: int
    bytes_each: int
    def __init__(self, count: _Optional[int] = ..., top_k: _Optional[int] = ..., bytes_each: _Optional[int] = ...) -> None: ...

class CacheGroup(_message.Message):
    __slots__ = ("kind", "pages", "window")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FULL: _ClassVar[CacheGroup.Kind]
        WINDOW: _ClassVar[CacheGroup.Kind]
        STATE: _ClassVar[CacheGroup.Kind]
    FULL: CacheGroup.Kind
    WINDOW: CacheGroup.Kind
    STATE: CacheGroup.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    kind: CacheGroup.Kind
    pages: int
    window: int
    def __init__(self, kind: _Optional[_Union[CacheGroup.Kind, str]] = ..., pages: _Optional[int] = ..., window: _Optional[int] = ...) -> None: ...

class Vocabulary(_message.Message):
    __slots__ = ("handle", "spellings", "lengths", "end_tokens")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    SPELLINGS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    END_TOKENS_FIELD_NUMBER: _ClassVar[int]
    handle: int
    spellings: bytes
    lengths: bytes
    end_tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, handle: _Optional[int] = ..., spellings: _Optional[bytes] = ..., lengths: _Optional[bytes] = ..., end_tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Grammar(_message.Message):
    __slots__ = ("handle", "vocabulary", "json_schema", "grammars", "budget")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    JSON_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    GRAMMARS_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    handle: int
    vocabulary: int
    json_schema: str
    grammars: str
    budget: ThinkingBudget
    def __init__(self, handle: _Optional[int] = ..., vocabulary: _Optional[int] = ..., json_schema: _Optional[str] = ..., grammars: _Optional[str] = ..., budget: _Optional[_Union[ThinkingBudget, _Mapping]] = ...) -> None: ...

class ThinkingBudget(_message.Message):
    __slots__ = ("tokens", "opener", "closer", "closing_tokens")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    OPENER_FIELD_NUMBER: _ClassVar[int]
    CLOSER_FIELD_NUMBER: _ClassVar[int]
    CLOSING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    opener: bytes
    closer: bytes
    closing_tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[int] = ..., opener: _Optional[bytes] = ..., closer: _Optional[bytes] = ..., closing_tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Added(_message.Message):
    __slots__ = ("needs_check",)
    NEEDS_CHECK_FIELD_NUMBER: _ClassVar[int]
    needs_check: bool
    def __init__(self, needs_check: bool = ...) -> None: ...

class JsonText(_message.Message):
    __slots__ = ("json_schema", "text")
    JSON_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    json_schema: str
    text: str
    def __init__(self, json_schema: _Optional[str] = ..., text: _Optional[str] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("breach",)
    BREACH_FIELD_NUMBER: _ClassVar[int]
    breach: str
    def __init__(self, breach: _Optional[str] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("step", "stage", "upload", "evict", "poison", "forget")
    STEP_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    EVICT_FIELD_NUMBER: _ClassVar[int]
    POISON_FIELD_NUMBER: _ClassVar[int]
    FORGET_FIELD_NUMBER: _ClassVar[int]
    step: Step
    stage: Stage
    upload: Upload
    evict: Evict
    poison: Poison
    forget: int
    def __init__(self, step: _Optional[_Union[Step, _Mapping]] = ..., stage: _Optional[_Union[Stage, _Mapping]] = ..., upload: _Optional[_Union[Upload, _Mapping]] = ..., evict: _Optional[_Union[Evict, _Mapping]] = ..., poison: _Optional[_Union[Poison, _Mapping]] = ..., forget: _Optional[int] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("step", "copy")
    STEP_FIELD_NUMBER: _ClassVar[int]
    COPY_FIELD_NUMBER: _ClassVar[int]
    step: StepResult
    copy: CopyResult
    def __init__(self, step: _Optional[_Union[StepResult, _Mapping]] = ..., copy: _Optional[_Union[CopyResult, _Mapping]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("id", "admissions", "block_groups", "block_slots", "block_indices", "block_pages", "chunk_slots", "chunk_starts", "chunk_lengths", "chunk_samples", "chunk_drafts", "look_ahead", "tokens", "scorings", "pooled_slots", "restores", "snapshots")
    ID_FIELD_NUMBER: _ClassVar[int]
    ADMISSIONS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_GROUPS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SLOTS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_INDICES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_PAGES_FIELD_NUMBER: _ClassVar[int]
    CHUNK_SLOTS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_STARTS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_LENGTHS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    CHUNK_DRAFTS_FIELD_NUMBER: _ClassVar[int]
    LOOK_AHEAD_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SCORINGS_FIELD_NUMBER: _ClassVar[int]
    POOLED_SLOTS_FIELD_NUMBER: _ClassVar[int]
    RESTORES_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    id: int
    admissions: _containers.RepeatedCompositeFieldContainer[Admission]
    block_groups: _containers.RepeatedScalarFieldContainer[int]
    block_slots: _containers.RepeatedScalarFieldContainer[int]
    block_indices: _containers.RepeatedScalarFieldContainer[int]
    block_pages: _containers.RepeatedScalarFieldContainer[int]
    chunk_slots: _containers.RepeatedScalarFieldContainer[int]
    chunk_starts: _containers.RepeatedScalarFieldContainer[int]
    chunk_lengths: _containers.RepeatedScalarFieldContainer[int]
    chunk_samples: _containers.RepeatedScalarFieldContainer[bool]
    chunk_drafts: _containers.RepeatedScalarFieldContainer[int]
    look_ahead: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    scorings: _containers.RepeatedCompositeFieldContainer[Scoring]
    pooled_slots: _containers.RepeatedScalarFieldContainer[int]
    restores: _containers.RepeatedCompositeFieldContainer[Snapshot]
    snapshots: _containers.RepeatedCompositeFieldContainer[Snapshot]
    def __init__(self, id: _Optional[int] = ..., admissions: _Optional[_Iterable[_Union[Admission, _Mapping]]] = ..., block_groups: _Optional[_Iterable[int]] = ..., block_slots: _Optional[_Iterable[int]] = ..., block_indices: _Optional[_Iterable[int]] = ..., block_pages: _Optional[_Iterable[int]] = ..., chunk_slots: _Optional[_Iterable[int]] = ..., chunk_starts: _Optional[_Iterable[int]] = ..., chunk_lengths: _Optional[_Iterable[int]] = ..., chunk_samples: _Optional[_Iterable[bool]] = ..., chunk_drafts: _Optional[_Iterable[int]] = ..., look_ahead: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., scorings: _Optional[_Iterable[_Union[Scoring, _Mapping]]] = ..., pooled_slots: _Optional[_Iterable[int]] = ..., restores: _Optional[_Iterable[_Union[Snapshot, _Mapping]]] = ..., snapshots: _Optional[_Iterable[_Union[Snapshot, _Mapping]]] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("slot", "position", "pages")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    slot: int
    position: int
    pages: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, slot: _Optional[int] = ..., position: _Optional[int] = ..., pages: _Optional[_Iterable[int]] = ...) -> None: ...

class Scoring(_message.Message):
    __slots__ = ("slot", "start", "targets", "alternatives")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    ALTERNATIVES_FIELD_NUMBER: _ClassVar[int]
    slot: int
    start: int
    targets: _containers.RepeatedScalarFieldContainer[int]
    alternatives: int
    def __init__(self, slot: _Optional[int] = ..., start: _Optional[int] = ..., targets: _Optional[_Iterable[int]] = ..., alternatives: _Optional[int] = ...) -> None: ...

class Admission(_message.Message):
    __slots__ = ("slot", "adapter", "prompt_tokens", "sampling", "grammar", "end_tokens", "history", "long_rope", "pooling")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    END_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    LONG_ROPE_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    slot: int
    adapter: int
    prompt_tokens: int
    sampling: Sampling
    grammar: int
    end_tokens: _containers.RepeatedScalarFieldContainer[int]
    history: _containers.RepeatedScalarFieldContainer[int]
    long_rope: bool
    pooling: Pooling
    def __init__(self, slot: _Optional[int] = ..., adapter: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., grammar: _Optional[int] = ..., end_tokens: _Optional[_Iterable[int]] = ..., history: _Optional[_Iterable[int]] = ..., long_rope: bool = ..., pooling: _Optional[_Union[Pooling, _Mapping]] = ...) -> None: ...

class Pooling(_message.Message):
    __slots__ = ("kind", "start")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        SUM: _ClassVar[Pooling.Kind]
        WEIGHTED_SUM: _ClassVar[Pooling.Kind]
        MAX: _ClassVar[Pooling.Kind]
        LABELS: _ClassVar[Pooling.Kind]
    SUM: Pooling.Kind
    WEIGHTED_SUM: Pooling.Kind
    MAX: Pooling.Kind
    LABELS: Pooling.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    kind: Pooling.Kind
    start: int
    def __init__(self, kind: _Optional[_Union[Pooling.Kind, str]] = ..., start: _Optional[int] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "seed", "raw_logprobs", "min_p", "typical_p", "repetition_penalty", "frequency_penalty", "presence_penalty", "bias_tokens", "bias_values", "min_tokens", "alternatives", "bad_words")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    RAW_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    TYPICAL_P_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    BIAS_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BIAS_VALUES_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ALTERNATIVES_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    seed: int
    raw_logprobs: bool
    min_p: float
    typical_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    bias_tokens: _containers.RepeatedScalarFieldContainer[int]
    bias_values: _containers.RepeatedScalarFieldContainer[float]
    min_tokens: int
    alternatives: int
    bad_words: _containers.RepeatedCompositeFieldContainer[BadWord]
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., seed: _Optional[int] = ..., raw_logprobs: bool = ..., min_p: _Optional[float] = ..., typical_p: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., bias_tokens: _Optional[_Iterable[int]] = ..., bias_values: _Optional[_Iterable[float]] = ..., min_tokens: _Optional[int] = ..., alternatives: _Optional[int] = ..., bad_words: _Optional[_Iterable[_Union[BadWord, _Mapping]]] = ...) -> None: ...

class BadWord(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class StepResult(_message.Message):
    __slots__ = ("id", "tokens", "logprobs", "device_seconds", "idle_seconds", "alternative_counts", "alternative_tokens", "alternative_logprobs", "grammar_errors", "ranks", "pooled", "accepted", "forced")
    class GrammarErrorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    class ForcedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Forced
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Forced, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ALTERNATIVE_COUNTS_FIELD_NUMBER: _ClassVar[int]
    ALTERNATIVE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ALTERNATIVE_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_ERRORS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    FORCED_FIELD_NUMBER: _ClassVar[int]
    id: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    device_seconds: float
    idle_seconds: float
    alternative_counts: _containers.RepeatedScalarFieldContainer[int]
    alternative_tokens: _containers.RepeatedScalarFieldContainer[int]
    alternative_logprobs: _containers.RepeatedScalarFieldContainer[float]
    grammar_errors: _containers.ScalarMap[int, str]
    ranks: _containers.RepeatedScalarFieldContainer[int]
    pooled: _containers.RepeatedScalarFieldContainer[bytes]
    accepted: _containers.RepeatedScalarFieldContainer[int]
    forced: _containers.MessageMap[int, Forced]
    def __init__(self, id: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ..., device_seconds: _Optional[float] = ..., idle_seconds: _Optional[float] = ..., alternative_counts: _Optional[_Iterable[int]] = ..., alternative_tokens: _Optional[_Iterable[int]] = ..., alternative_logprobs: _Optional[_Iterable[float]] = ..., grammar_errors: _Optional[_Mapping[int, str]] = ..., ranks: _Optional[_Iterable[int]] = ..., pooled: _Optional[_Iterable[bytes]] = ..., accepted: _Optional[_Iterable[int]] = ..., forced: _Optional[_Mapping[int, Forced]] = ...) -> None: ...

class Forced(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Stage(_message.Message):
    __slots__ = ("adapter", "packed_path", "host_pages")
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    PACKED_PATH_FIELD_NUMBER: _ClassVar[int]
    HOST_PAGES_FIELD_NUMBER: _ClassVar[int]
    adapter: int
    packed_path: str
    host_pages: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, adapter: _Optional[int] = ..., packed_path: _Optional[str] = ..., host_pages: _Optional[_Iterable[int]] = ...) -> None: ...

class Upload(_message.Message):
    __slots__ = ("adapter", "packed_path", "device_pages")
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    PACKED_PATH_FIELD_NUMBER: _ClassVar[int]
    DEVICE_PAGES_FIELD_NUMBER: _ClassVar[int]
    adapter: int
    packed_path: str
    device_pages: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, adapter: _Optional[int] = ..., packed_path: _Optional[str] = ..., device_pages: _Optional[_Iterable[int]] = ...) -> None: ...

class Evict(_message.Message):
    __slots__ = ("adapter", "tier")
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    adapter: int
    tier: Tier
    def __init__(self, adapter: _Optional[int] = ..., tier: _Optional[_Union[Tier, str]] = ...) -> None: ...

class Poison(_message.Message):
    __slots__ = ("pages",)
    PAGES_FIELD_NUMBER: _ClassVar[int]
    pages: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, pages: _Optional[_Iterable[int]] = ...) -> None: ...

class CopyResult(_message.Message):
    __slots__ = ("adapter", "tier", "error", "damaged")
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_FIELD_NUMBER: _ClassVar[int]
    adapter: int
    tier: Tier
    error: str
    damaged: bool
    def __init__(self, adapter: _Optional[int] = ..., tier: _Optional[_Union[Tier, str]] = ..., error: _Optional[str] = ..., damaged: bool = ...) -> None: ...
