from . import shard_pb2 as _shard_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FetchModelRequest(_message.Message):
    __slots__ = ("model_id", "revision", "hub_cache", "token", "weights_override", "source", "start", "device", "embeds")
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    HUB_CACHE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_OVERRIDE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    EMBEDS_FIELD_NUMBER: _ClassVar[int]
    model_id: str
    revision: str
    hub_cache: str
    token: str
    weights_override: str
    source: str
    start: _shard_pb2.StartRequest
    device: _shard_pb2.Device
    embeds: bool
    def __init__(self, model_id: _Optional[str] = ..., revision: _Optional[str] = ..., hub_cache: _Optional[str] = ..., token: _Optional[str] = ..., weights_override: _Optional[str] = ..., source: _Optional[str] = ..., start: _Optional[_Union[_shard_pb2.StartRequest, _Mapping]] = ..., device: _Optional[_Union[_shard_pb2.Device, _Mapping]] = ..., embeds: bool = ...) -> None: ...

class FetchModelEvent(_message.Message):
    __slots__ = ("progress", "ready")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    progress: _shard_pb2.Progress
    ready: FetchedModel
    def __init__(self, progress: _Optional[_Union[_shard_pb2.Progress, _Mapping]] = ..., ready: _Optional[_Union[FetchedModel, _Mapping]] = ...) -> None: ...

class FetchedModel(_message.Message):
    __slots__ = ("path", "sha", "pipeline_tag", "tokenizer", "head")
    PATH_FIELD_NUMBER: _ClassVar[int]
    SHA_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_TAG_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    path: str
    sha: str
    pipeline_tag: str
    tokenizer: BuiltTokenizer
    head: Head
    def __init__(self, path: _Optional[str] = ..., sha: _Optional[str] = ..., pipeline_tag: _Optional[str] = ..., tokenizer: _Optional[_Union[BuiltTokenizer, _Mapping]] = ..., head: _Optional[_Union[Head, _Mapping]] = ...) -> None: ...

class Head(_message.Message):
    __slots__ = ("headless", "classifier", "embedder", "cannot_embed")
    HEADLESS_FIELD_NUMBER: _ClassVar[int]
    CLASSIFIER_FIELD_NUMBER: _ClassVar[int]
    EMBEDDER_FIELD_NUMBER: _ClassVar[int]
    CANNOT_EMBED_FIELD_NUMBER: _ClassVar[int]
    headless: bool
    classifier: Classifier
    embedder: Embedder
    cannot_embed: str
    def __init__(self, headless: bool = ..., classifier: _Optional[_Union[Classifier, _Mapping]] = ..., embedder: _Optional[_Union[Embedder, _Mapping]] = ..., cannot_embed: _Optional[str] = ...) -> None: ...

class Classifier(_message.Message):
    __slots__ = ("per_token", "labels", "bias", "activation", "pad_token")
    class Activation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        SOFTMAX: _ClassVar[Classifier.Activation]
        SIGMOID: _ClassVar[Classifier.Activation]
        NONE: _ClassVar[Classifier.Activation]
    SOFTMAX: Classifier.Activation
    SIGMOID: Classifier.Activation
    NONE: Classifier.Activation
    PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    PAD_TOKEN_FIELD_NUMBER: _ClassVar[int]
    per_token: bool
    labels: _containers.RepeatedScalarFieldContainer[str]
    bias: _containers.RepeatedScalarFieldContainer[float]
    activation: Classifier.Activation
    pad_token: int
    def __init__(self, per_token: bool = ..., labels: _Optional[_Iterable[str]] = ..., bias: _Optional[_Iterable[float]] = ..., activation: _Optional[_Union[Classifier.Activation, str]] = ..., pad_token: _Optional[int] = ...) -> None: ...

class Embedder(_message.Message):
    __slots__ = ("mode", "normalise", "width", "dimensions", "prompts", "default_prompt", "excludes_prompt", "max_tokens", "lower_case", "as_chat", "add_generation_prompt")
    class Mode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        LAST_TOKEN: _ClassVar[Embedder.Mode]
        MEAN: _ClassVar[Embedder.Mode]
        MEAN_SQRT_LENGTH: _ClassVar[Embedder.Mode]
        WEIGHTED_MEAN: _ClassVar[Embedder.Mode]
        MAX: _ClassVar[Embedder.Mode]
    LAST_TOKEN: Embedder.Mode
    MEAN: Embedder.Mode
    MEAN_SQRT_LENGTH: Embedder.Mode
    WEIGHTED_MEAN: Embedder.Mode
    MAX: Embedder.Mode
    class PromptsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODE_FIELD_NUMBER: _ClassVar[int]
    NORMALISE_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_PROMPT_FIELD_NUMBER: _ClassVar[int]
    EXCLUDES_PROMPT_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOWER_CASE_FIELD_NUMBER: _ClassVar[int]
    AS_CHAT_FIELD_NUMBER: _ClassVar[int]
    ADD_GENERATION_PROMPT_FIELD_NUMBER: _ClassVar[int]
    mode: Embedder.Mode
    normalise: bool
    width: int
    dimensions: int
    prompts: _containers.ScalarMap[str, str]
    default_prompt: str
    excludes_prompt: bool
    max_tokens: int
    lower_case: bool
    as_chat: bool
    add_generation_prompt: bool
    def __init__(self, mode: _Optional[_Union[Embedder.Mode, str]] = ..., normalise: bool = ..., width: _Optional[int] = ..., dimensions: _Optional[int] = ..., prompts: _Optional[_Mapping[str, str]] = ..., default_prompt: _Optional[str] = ..., excludes_prompt: bool = ..., max_tokens: _Optional[int] = ..., lower_case: bool = ..., as_chat: bool = ..., add_generation_prompt: bool = ...) -> None: ...

class BuildTokenizerRequest(_message.Message):
    __slots__ = ("model_path", "model_id")
    MODEL_PATH_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    model_path: str
    model_id: str
    def __init__(self, model_path: _Optional[str] = ..., model_id: _Optional[str] = ...) -> None: ...

class BuiltTokenizer(_message.Message):
    __slots__ = ("json", "named_tokens")
    class NamedTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    JSON_FIELD_NUMBER: _ClassVar[int]
    NAMED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    json: bytes
    named_tokens: _containers.ScalarMap[str, str]
    def __init__(self, json: _Optional[bytes] = ..., named_tokens: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ConfigureRequest(_message.Message):
    __slots__ = ("model_path", "dtype", "cache_dir", "disk_cache_bytes", "adapter_roots", "hub_cache", "weights_path", "shards", "named_roots_only", "state_dir", "tokenizer_json", "quantisation", "embeds")
    MODEL_PATH_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    CACHE_DIR_FIELD_NUMBER: _ClassVar[int]
    DISK_CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_ROOTS_FIELD_NUMBER: _ClassVar[int]
    HUB_CACHE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_PATH_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    NAMED_ROOTS_ONLY_FIELD_NUMBER: _ClassVar[int]
    STATE_DIR_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_JSON_FIELD_NUMBER: _ClassVar[int]
    QUANTISATION_FIELD_NUMBER: _ClassVar[int]
    EMBEDS_FIELD_NUMBER: _ClassVar[int]
    model_path: str
    dtype: str
    cache_dir: str
    disk_cache_bytes: int
    adapter_roots: _containers.RepeatedScalarFieldContainer[str]
    hub_cache: str
    weights_path: str
    shards: int
    named_roots_only: bool
    state_dir: str
    tokenizer_json: bytes
    quantisation: str
    embeds: bool
    def __init__(self, model_path: _Optional[str] = ..., dtype: _Optional[str] = ..., cache_dir: _Optional[str] = ..., disk_cache_bytes: _Optional[int] = ..., adapter_roots: _Optional[_Iterable[str]] = ..., hub_cache: _Optional[str] = ..., weights_path: _Optional[str] = ..., shards: _Optional[int] = ..., named_roots_only: bool = ..., state_dir: _Optional[str] = ..., tokenizer_json: _Optional[bytes] = ..., quantisation: _Optional[str] = ..., embeds: bool = ...) -> None: ...

class ConfigureResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResolveRequest(_message.Message):
    __slots__ = ("id", "source", "token", "trusted", "merge", "version")
    ID_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    TRUSTED_FIELD_NUMBER: _ClassVar[int]
    MERGE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    id: str
    source: str
    token: str
    trusted: bool
    merge: Merge
    version: str
    def __init__(self, id: _Optional[str] = ..., source: _Optional[str] = ..., token: _Optional[str] = ..., trusted: bool = ..., merge: _Optional[_Union[Merge, _Mapping]] = ..., version: _Optional[str] = ...) -> None: ...

class Merge(_message.Message):
    __slots__ = ("parts", "weights", "strategy", "density", "majority_sign_method")
    PARTS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    DENSITY_FIELD_NUMBER: _ClassVar[int]
    MAJORITY_SIGN_METHOD_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedCompositeFieldContainer[ResolveRequest]
    weights: _containers.RepeatedScalarFieldContainer[float]
    strategy: str
    density: float
    majority_sign_method: str
    def __init__(self, parts: _Optional[_Iterable[_Union[ResolveRequest, _Mapping]]] = ..., weights: _Optional[_Iterable[float]] = ..., strategy: _Optional[str] = ..., density: _Optional[float] = ..., majority_sign_method: _Optional[str] = ...) -> None: ...

class ResolvedAdapter(_message.Message):
    __slots__ = ("version", "packed_path", "pages", "rank", "stamps", "reuse_seconds", "vocab_size", "text_files", "base_model_name", "head", "expert_pages")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PACKED_PATH_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    STAMPS_FIELD_NUMBER: _ClassVar[int]
    REUSE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FILES_FIELD_NUMBER: _ClassVar[int]
    BASE_MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    EXPERT_PAGES_FIELD_NUMBER: _ClassVar[int]
    version: str
    packed_path: str
    pages: int
    rank: int
    stamps: _containers.RepeatedCompositeFieldContainer[FileStamp]
    reuse_seconds: float
    vocab_size: int
    text_files: _containers.RepeatedCompositeFieldContainer[TextFile]
    base_model_name: str
    head: Head
    expert_pages: float
    def __init__(self, version: _Optional[str] = ..., packed_path: _Optional[str] = ..., pages: _Optional[int] = ..., rank: _Optional[int] = ..., stamps: _Optional[_Iterable[_Union[FileStamp, _Mapping]]] = ..., reuse_seconds: _Optional[float] = ..., vocab_size: _Optional[int] = ..., text_files: _Optional[_Iterable[_Union[TextFile, _Mapping]]] = ..., base_model_name: _Optional[str] = ..., head: _Optional[_Union[Head, _Mapping]] = ..., expert_pages: _Optional[float] = ...) -> None: ...

class TextFile(_message.Message):
    __slots__ = ("name", "offset", "length", "checksum", "hash")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    HASH_FIELD_NUMBER: _ClassVar[int]
    name: str
    offset: int
    length: int
    checksum: int
    hash: str
    def __init__(self, name: _Optional[str] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ..., checksum: _Optional[int] = ..., hash: _Optional[str] = ...) -> None: ...

class FileStamp(_message.Message):
    __slots__ = ("path", "inode", "size", "mtime_ns", "ctime_ns")
    PATH_FIELD_NUMBER: _ClassVar[int]
    INODE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    MTIME_NS_FIELD_NUMBER: _ClassVar[int]
    CTIME_NS_FIELD_NUMBER: _ClassVar[int]
    path: str
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    def __init__(self, path: _Optional[str] = ..., inode: _Optional[int] = ..., size: _Optional[int] = ..., mtime_ns: _Optional[int] = ..., ctime_ns: _Optional[int] = ...) -> None: ...
