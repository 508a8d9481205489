"""Gets a base model ready on disk. Everything that can be checked is checked before the weights are downloaded."""

import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final

from lorax_server.errors import UserError
from lorax_server.loader.address import Address, is_bucket_url
from lorax_server.loader.bucket import BucketFolder
from lorax_server.loader.errors import NotFoundError
from lorax_server.loader.hub import OPERATOR_HINT, Repo, hub_cache, is_offline
from lorax_server.loader.remote import Commit, Remote, is_plain_path
from lorax_server.model.config import read_spec
from lorax_server.model.embedder import head_of_base
from lorax_server.model.files import (
    EMBEDDER_FILES,
    INDEX,
    MODEL_CONFIG,
    MODELOPT_CONFIG,
    TEXT_FILES,
    TOKENIZER,
    VOCABULARY_FILES,
    WEIGHTS,
    indexed_files,
    read_index,
    refuse_lfs_pointer,
)
from lorax_server.model.spec import ModelSpec
from lorax_server.model.suitability import checked_sharding
from lorax_server.model.tensor_names import check_index
from lorax_server.pb import loader_pb2 as pb
from lorax_server.pb.shard_pb2 import Progress

log = logging.getLogger(__name__)

LOOK_UP_SECONDS: Final = 20.0
LOOK_UP_SECONDS_IF_CACHED: Final = 3.0

Exists = Callable[[str], bool]


def fetch_model(request: pb.FetchModelRequest, with_weights: bool = True) -> Iterator[pb.FetchModelEvent]:
    if request.weights_override:
        with_weights = False
        override = _existing_folder(request.weights_override, "--weights-cache-override")
        _require_weights(override, _in(override))
        if not _in(override)(MODEL_CONFIG):  # the shard reads both from one folder
            raise UserError(
                f"--weights-cache-override {override} has no {MODEL_CONFIG}; copy the model's {MODEL_CONFIG} there"
            )
        _check_weights(override, read_spec(override))
    if os.path.isdir(request.model_id) or request.model_id.startswith(("/", ".", "~")):
        folder = _existing_folder(request.model_id, "--model-id")
        _check_folder(folder, with_weights)
        yield _ready(request, folder)
    else:
        yield from _fetch_remote(request, with_weights)


def has_weights(folder: Path) -> bool:
    try:
        _check_weights(folder, read_spec(folder))
    except UserError:
        return False
    return True


def _ready(
    request: pb.FetchModelRequest, folder: Path, sha: str | None = None, pipeline_tag: str | None = None
) -> pb.FetchModelEvent:
    head = head_of_base(folder, read_spec(folder).hidden, request.embeds)
    return pb.FetchModelEvent(ready=pb.FetchedModel(path=str(folder), sha=sha, pipeline_tag=pipeline_tag, head=head))


def _remote(request: pb.FetchModelRequest) -> Remote:
    cache = hub_cache(request.hub_cache)
    if request.source == "s3" or is_bucket_url(request.model_id):
        if request.revision:
            raise UserError("a model in a bucket has no revisions; remove --revision")
        return BucketFolder.at(Address.of(request.model_id, "s3", os.environ), os.environ, cache)
    revision, token = request.revision or "main", request.token or None
    return Repo(id=request.model_id, revision=revision, cache=cache, token=token, token_hint=OPERATOR_HINT)


def _fetch_remote(request: pb.FetchModelRequest, with_weights: bool) -> Iterator[pb.FetchModelEvent]:
    repo = _remote(request)
    cached = repo.cached_snapshot()
    if cached and not _is_complete(cached, with_weights):
        cached = None
    try:
        commit = repo.look_up(LOOK_UP_SECONDS_IF_CACHED if cached else LOOK_UP_SECONDS, MODEL_CONFIG)
    except UserError as error:
        if cached is None:
            raise
        if not is_offline():
            log.warning("using the cached copy of %s, because %s", repo.id, error)
        _check_folder(cached, with_weights)
        yield _ready(request, cached, cached.name)
        return

    folder = repo.snapshot(commit)
    for done, total in _download(repo, commit, request, with_weights):
        yield pb.FetchModelEvent(progress=Progress(phase="downloading", done=done, total=total, in_bytes=True))
    _check_folder(folder, with_weights)
    if with_weights or not (cached and has_weights(cached)):  # else a start without the source would lose its copy
        repo.remember(commit)
    yield _ready(request, folder, commit.sha, commit.pipeline_tag)


def _download(
    repo: Remote, commit: Commit, request: pb.FetchModelRequest, with_weights: bool
) -> Iterator[tuple[int, int]]:
    exists, folder = commit.sizes.__contains__, repo.snapshot(commit)
    _require_config(repo.id, exists)
    descriptions = [MODEL_CONFIG, MODELOPT_CONFIG, *([INDEX] if with_weights else [])]
    for _ in repo.download(commit, list(filter(exists, descriptions))):
        pass
    spec = read_spec(folder)
    if with_weights:
        checked_sharding(spec, request.start, request.device.before_ampere)
    text = dict.fromkeys([*filter(exists, TEXT_FILES + EMBEDDER_FILES), *_vocabulary_files(repo.id, exists)])
    weights = _weight_files(repo.id, exists, folder, spec) if with_weights else []
    if with_weights and not exists(WEIGHTS):
        check_index(spec, repo.id, read_index(folder))
    yield from repo.download(commit, [*text, *weights])


def _existing_folder(path: str, flag: str) -> Path:
    folder = Path(os.path.expanduser(path)).absolute()
    if not os.path.isdir(folder):
        raise NotFoundError(f"{folder} is not a folder; point {flag} at the one that holds the model's files")
    return folder


def _in(folder: Path) -> Exists:
    return lambda name: os.path.isfile(folder / name)


def _is_complete(folder: Path, with_weights: bool) -> bool:
    has_vocabulary = any(all(map(_in(folder), names)) for names in VOCABULARY_FILES)
    return _in(folder)(MODEL_CONFIG) and has_vocabulary and (not with_weights or has_weights(folder))


def _check_folder(folder: Path, with_weights: bool) -> None:
    _require_config(folder, _in(folder))
    spec = read_spec(folder)
    for name in _vocabulary_files(folder, _in(folder)):
        _check_readable(folder / name)
    if with_weights:
        _check_weights(folder, spec)


def _check_weights(folder: Path, spec: ModelSpec) -> None:
    for name in _weight_files(folder, _in(folder), folder, spec):
        _check_readable(folder / name)


def _check_readable(file: Path) -> None:
    try:
        with file.open("rb") as content:
            refuse_lfs_pointer(str(file), content.read(64))
    except OSError as error:
        raise UserError(f"{file} cannot be read ({error.strerror}); check its permissions") from None


def _require_config(model: object, exists: Exists) -> None:
    if exists(MODEL_CONFIG):
        return
    if exists("adapter_config.json"):
        raise UserError(f"{model} is an adapter; give its base model to --model-id, and name it in `adapter_id`")
    raise UserError(f"{model} has no {MODEL_CONFIG}; point --model-id at a model saved by transformers")


def _vocabulary_files(model: object, exists: Exists) -> tuple[str, ...]:
    for names in VOCABULARY_FILES:
        if all(map(exists, names)):
            return names
    raise UserError(
        f"{model} has no {TOKENIZER}, tokenizer.model, or vocab.json with merges.txt; write one into a copy of the "
        "model with AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)"
    )


def _require_weights(model: object, exists: Exists) -> None:
    if not (exists(WEIGHTS) or exists(INDEX)):
        raise UserError(
            f"{model} has no {WEIGHTS} or {INDEX}, and other formats are not read; "
            "load the model with transformers and write it out with save_pretrained"
        )


def _weight_files(model: object, exists: Exists, folder: Path, spec: ModelSpec) -> list[str]:
    """Only those of the language model. Repositories often hold a vision tower, or the weights in other formats too."""
    _require_weights(model, exists)
    if exists(WEIGHTS):
        return [WEIGHTS]
    names = indexed_files(folder, spec.names.needs)
    if missing := [name for name in names if not (is_plain_path(name) and exists(name))]:
        raise UserError(f"{model} lacks {missing[0]!r:.200}, which {INDEX} lists; download or save the model again")
    return names
