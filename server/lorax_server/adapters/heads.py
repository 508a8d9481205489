"""What an adapter makes of the final hidden states besides tokens: a classifier's outputs, or an embedding."""

from collections.abc import Mapping
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from lorax_server.adapters.adapter import Rows
from lorax_server.adapters.base import Base
from lorax_server.adapters.checks import OTHER_BASE, Saved, is_finite
from lorax_server.adapters.config import CLASSIFIERS, CONFIG, EMBEDDER, LoraConfig
from lorax_server.adapters.names import Role, normalise
from lorax_server.adapters.tokenizer import padding_token, parse_bounded
from lorax_server.errors import UserError
from lorax_server.layout.pooling import MAX_LABELS, MAX_TOKEN_LABELS
from lorax_server.model.embedder import default_head, head_in
from lorax_server.model.files import MODEL_CONFIG, MODULES, TOKENIZER_CONFIG
from lorax_server.model.tensor_names import HEAD_MODULES
from lorax_server.pb.loader_pb2 import Classifier, Head

MAX_LABEL_LENGTH: Final = 256
ACTIVATIONS: Final = {
    "regression": Classifier.NONE,
    "single_label_classification": Classifier.SOFTMAX,
    "multi_label_classification": Classifier.SIGMOID,
}


class OwnHead(NamedTuple):
    described: Head
    rows: Rows | None = None  # a classifier's weight. It is packed in place of the language-model head's first rows
    lacks_body: bool = False  # it was trained on the model without a head, so its paths lack their first word


GENERATING: Final = OwnHead(Head())


def split_head(
    tensors: Mapping[str, Tensor], config: LoraConfig, files: Mapping[str, bytes], base: Base
) -> tuple[Mapping[str, Tensor], OwnHead]:
    """The tensors that are not the head's, and the head. `files` has the folder's small files."""
    task = config.fields.get("task_type")
    suspects = {name: normalise(name) for name in tensors if "score." in name or "classifier." in name}
    of_head = {name: found.role for name, found in suspects.items() if found.module in HEAD_MODULES}
    if task in CLASSIFIERS:
        saved = {role: Saved(name, name, tensors[name]) for name, role in of_head.items()}
        saved.pop(Role.UNUSED, None)
        classifier, rows = _classifier(saved, task == "TOKEN_CLS", files, base)
        rest = {name: tensor for name, tensor in tensors.items() if name not in of_head}
        return rest, OwnHead(Head(headless=True, classifier=classifier), rows)
    if of_head:
        raise UserError(
            f"tensor {next(iter(of_head))!r:.200} is a classifier's head, but {CONFIG} has task_type {task!r:.80}; "
            f"make it {' or '.join(CLASSIFIERS)}"
        )
    layers = base.spec.names.layers.partition(".")[2]
    lacks_body = any(name.removeprefix("base_model.model.").startswith(f"{layers}.") for name in tensors)
    head = Head()
    if MODULES in files:
        head = head_in({TOKENIZER_CONFIG: base.text.get(TOKENIZER_CONFIG, b"{}"), **files}, base.spec.hidden)
    elif base.head.WhichOneof("kind"):
        head.CopyFrom(base.head)
    elif task == EMBEDDER or (lacks_body and task is None):
        head = default_head(base.spec.hidden)
    elif lacks_body:
        raise UserError(
            f"its tensors are for `{layers}`, which the base model lacks unless it is loaded without its head, but "
            f"{CONFIG} has task_type {task!r:.80}; to embed with it, save or push the whole SentenceTransformer, or "
            f"make that {EMBEDDER}"
        )
    head.headless = lacks_body
    return tensors, OwnHead(head, lacks_body=lacks_body)


def _classifier(
    saved: dict[Role, Saved], per_token: bool, files: Mapping[str, bytes], base: Base
) -> tuple[Classifier, Rows]:
    if others := [it.name for role, it in saved.items() if role not in (Role.WEIGHT, Role.BIAS)]:
        raise UserError(f"tensor {others[0]!r:.200} is LoRA on the head; train with the head in modules_to_save")
    if Role.WEIGHT not in saved:
        raise UserError(
            f"the task_type in {CONFIG} is a classifier's, but no `score.weight` was saved; train with the head in "
            "modules_to_save, or correct task_type"
        )
    if saved[Role.WEIGHT].tensor.ndim != 2:
        raise UserError(f"tensor {saved[Role.WEIGHT].name!r:.200} is not a matrix; {OTHER_BASE}")
    count, most = len(saved[Role.WEIGHT].tensor), MAX_TOKEN_LABELS if per_token else MAX_LABELS
    if count > most:
        raise UserError(f"its head has {count:,} labels; use one with {most:,} at most")
    weight = saved[Role.WEIGHT].shaped(count, base.spec.hidden)
    bias = saved[Role.BIAS].shaped(count).float().tolist() if Role.BIAS in saved else []
    if bad := [it.name for it in saved.values() if not is_finite(it.tensor)]:
        raise UserError(f"tensor {bad[0]!r:.200} holds NaN or infinity; use a checkpoint from before it diverged")

    own = parse_bounded(MODEL_CONFIG, files[MODEL_CONFIG]) if MODEL_CONFIG in files else {}
    classifier = Classifier(
        per_token=per_token,
        labels=_labels(own, count),
        bias=bias,
        activation=_activation(own, count),
        pad_token=_pad_token(own, files, base),
    )
    return classifier, Rows(torch.arange(count), weight)


def _labels(config: dict[str, Any], count: int) -> list[str]:
    """transformers leaves them out of a config while they are its defaults."""
    if not (named := config.get("id2label")):
        return [f"LABEL_{index}" for index in range(count)]
    if not isinstance(named, dict) or named.keys() != {str(index) for index in range(count)}:
        raise UserError(
            f"id2label in its {MODEL_CONFIG} does not name labels 0 to {count - 1}, which its head has; save the "
            "trained model's config there"
        )
    # JSON can spell a lone surrogate, which protobuf would refuse.
    labels = [str(named[str(index)]).encode(errors="replace").decode() for index in range(count)]
    if max(map(len, labels)) > MAX_LABEL_LENGTH:
        raise UserError(f"a label in its {MODEL_CONFIG} has more than {MAX_LABEL_LENGTH} characters; shorten it")
    return labels


def _activation(config: dict[str, Any], count: int) -> Classifier.Activation:
    """With one output and no `problem_type`, transformers trains a regression."""
    problem = config.get("problem_type") or ("regression" if count == 1 else "single_label_classification")
    if not isinstance(problem, str) or problem not in ACTIVATIONS:
        raise UserError(f"its {MODEL_CONFIG} has problem_type {problem!r:.80}; make it one of {', '.join(ACTIVATIONS)}")
    return Classifier.SIGMOID if count == 1 and problem != "regression" else ACTIVATIONS[problem]


def _pad_token(own: dict[str, Any], files: Mapping[str, bytes], base: Base) -> int | None:
    """The one that its `own` config names, or else the base's, which PEFT loads it with.

    A batch cannot be trained without one, so transformers' Trainer and most scripts take the tokenizer's. So does this,
    unless `own` records that there was none. It matters where texts end with that token, as with Qwen3-Embedding.
    """
    configs = [text if isinstance(text := it.get("text_config"), dict) else it for it in (own, base.config)]
    for config in configs:
        if type(token := config.get("pad_token_id")) is int:
            return token if 0 <= token < 2**32 else None
    if "pad_token_id" in configs[0]:
        return None
    text = padding_token(files.get(TOKENIZER_CONFIG) or base.text.get(TOKENIZER_CONFIG, b"{}"))
    return None if text is None else base.tokenizer.id_of(text)
