"""Reads a checkpoint's `config.json` into a `ModelSpec`. transformers knows the old spellings and the defaults."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

# The first config class takes seconds to import. Here, the loader and the shard spend them side by side, not in turn.
from transformers import AutoConfig, LlamaConfig  # noqa: F401

from lorax_server.errors import UserError
from lorax_server.model.families import FAMILIES
from lorax_server.model.files import MODEL_CONFIG, MODELOPT_CONFIG, unsupported
from lorax_server.model.quantisation import Quantisation, read_modelopt_file, read_quantisation
from lorax_server.model.spec import ModelSpec


def read_spec(folder: Path) -> ModelSpec:
    """Reads no weights, so a model can be refused before its weights are downloaded."""
    file = folder / MODEL_CONFIG
    fields = _read_json(file)
    family = fields.get("model_type") if isinstance(fields, dict) else None
    if not isinstance(family, str) or family not in FAMILIES:
        raise unsupported("model_type", family, ", ".join(FAMILIES))
    try:
        quantisation = _take_quantisation(fields, folder)
        spec = replace(FAMILIES[family](AutoConfig.for_model(**fields)), quantisation=quantisation)
        _ = spec.pages  # which checks that the layers can share a pool
        return spec
    except UserError:
        raise
    except Exception as error:  # transformers raises many kinds for a malformed config
        raise UserError(f"{file} is not a valid {family} config ({error}); correct it") from error


def _read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_text(encoding="utf-8-sig"), object_hook=_special_float)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {file} ({error}); point --model-id at a transformers model") from error


def _special_float(fields: dict[str, Any]) -> object:
    """JSON has no infinity, so transformers saves it as `{"__float__": "Infinity"}`."""
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields


def _take_quantisation(fields: dict[str, Any], folder: Path) -> Quantisation | None:
    """Early compressed-tensors used another name. As in transformers, a wrapper's may be in its text config."""
    described = (
        fields.pop("quantization_config", None)
        or fields.get("compression_config")
        or (fields.get("text_config") or {}).get("quantization_config")
    )
    if (folder / MODELOPT_CONFIG).exists() and (described or {}).get("quant_method") in (None, "modelopt"):
        return read_modelopt_file(_read_json(folder / MODELOPT_CONFIG))
    return read_quantisation(described)
