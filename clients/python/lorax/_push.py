"""Turns an adapter, in whatever form its owner holds it, into the parts of an upload.

torch, PEFT and safetensors are imported only for a caller who hands us their objects.
"""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final, Protocol, TypeAlias

from lorax.errors import ValidationError


class Model(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...


class PeftConfig(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


Source: TypeAlias = str | os.PathLike[str] | Model | Mapping[str, Any]
Config: TypeAlias = PeftConfig | Mapping[str, Any]

TEXT_FILES: Final = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "generation_config.json",
)
EMBEDDER_FILES: Final = (
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
CLASSIFIERS: Final = ("SEQ_CLS", "TOKEN_CLS")  # their labels are in the model's config.json


def files(adapter: Source, config: Config | None, peft_name: str | None) -> Mapping[str, bytes | Path]:
    if isinstance(adapter, Mapping) != (config is not None):
        raise ValidationError("a state dict needs its `config`, such as a `LoraConfig`; a folder or model has its own")
    if not isinstance(adapter, str | os.PathLike | Mapping):
        return _of_model(adapter, peft_name)
    if peft_name is not None:
        raise ValidationError("`peft_name` chooses among a live model's adapters; leave it out")
    if isinstance(adapter, Mapping):
        assert config is not None
        return {"config": _config_json(config), "weights": _safetensors(adapter)}
    return _of_folder(Path(adapter).expanduser())


def _of_folder(folder: Path) -> Mapping[str, bytes | Path]:
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    pickled = folder / "adapter_model.bin"
    if not weights.is_file() and pickled.is_file():
        weights = pickled
    for file in (config, weights):
        if not file.is_file():
            raise ValidationError(f"there is no {file}; give a folder that PEFT's `save_pretrained` wrote")
    names = *TEXT_FILES, *(["config.json"] if _is_classifier(config) else EMBEDDER_FILES)
    own = {name: folder / name for name in names if (folder / name).is_file()}
    return {"config": config, "weights": _converted(pickled) if weights is pickled else weights, **own}


def _is_classifier(config: Path) -> bool:
    """False for a broken file, which the server reports."""
    try:
        return json.loads(config.read_bytes())["task_type"] in CLASSIFIERS
    except (ValueError, LookupError, TypeError):
        return False


def _converted(pickled: Path) -> bytes:
    """Older versions of PEFT saved with `torch.save`, and a push takes only safetensors."""
    try:
        import torch
    except ImportError as error:
        raise ValidationError(f"{pickled} must be converted to be pushed; install torch and safetensors") from error
    return _safetensors(torch.load(pickled, map_location="cpu", weights_only=True))


def _of_model(model: Any, peft_name: str | None) -> Mapping[str, bytes]:
    # torch.compile and DistributedDataParallel each keep the model as their only child.
    while inner := [child for name, child in getattr(model, "_modules", {}).items() if name in ("_orig_mod", "module")]:
        model = inner[0]
    if any(kind.__name__ == "SentenceTransformer" for kind in type(model).__mro__):
        # The adapter comes first: without one, the save would write the whole model.
        return {**_of_model(getattr(model[0], "auto_model", model[0]), peft_name), **_of_embedder(model)}
    if not getattr(model, "peft_config", None):
        kind = type(model).__name__
        raise ValidationError(f"this {kind} has no adapter; give a PEFT model, its folder, or a state dict and config")
    if peft_name is None:
        active = model.active_adapters  # a property in PEFT, a method in transformers
        peft_name, *others = active() if callable(active) else active
        if others:
            raise ValidationError(f"{[peft_name, *others]} are all active; choose one with `peft_name`")
    if peft_name not in model.peft_config:
        raise ValidationError(f"the model has no adapter {peft_name!r}, only {list(model.peft_config)}")

    from peft import get_peft_model_state_dict

    config = model.peft_config[peft_name].to_dict() | {"inference_mode": True}
    tensors = get_peft_model_state_dict(model, adapter_name=peft_name)
    labels = {"config.json": model.config.to_json_string().encode()} if config["task_type"] in CLASSIFIERS else {}
    return {"config": _config_json(config), "weights": _safetensors(tensors), **labels}


def _of_embedder(model: Any) -> Mapping[str, bytes]:
    """Its tokenizer, prompts and pooling."""
    with tempfile.TemporaryDirectory(prefix="lorax-push-") as folder:
        model.save(folder, create_model_card=False)
        saved = {name: Path(folder, name) for name in (*TEXT_FILES, *EMBEDDER_FILES)}
        return {name: file.read_bytes() for name, file in saved.items() if file.is_file()}


def _config_json(config: Config) -> bytes:
    fields = dict(config) if isinstance(config, Mapping) else config.to_dict()
    # Sets are sorted so that equal adapters get equal versions.
    return json.dumps(fields, indent=2, sort_keys=True, default=sorted).encode()


def _safetensors(tensors: Mapping[str, Any]) -> bytes:
    """A copy, so that training may go on while it is sent. It also parts tied weights, which the format refuses."""
    if not tensors:
        raise ValidationError("the state dict is empty")
    if all(hasattr(tensor, "detach") for tensor in tensors.values()):
        from safetensors.torch import save as save_torch

        return save_torch({name: it.detach().to("cpu", copy=True).contiguous() for name, it in tensors.items()})
    if all(hasattr(tensor, "__array_interface__") for tensor in tensors.values()):
        from safetensors.numpy import save as save_numpy

        return save_numpy({name: it.copy(order="C") for name, it in tensors.items()})
    raise ValidationError("a state dict's values must be all torch tensors or all NumPy arrays")
