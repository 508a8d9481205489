"""Reads a checkpoint's `config.json` into a `ModelSpec`. transformers knows the old spellings and the defaults."""

import json
from dataclasses import replace
from pathlib import Path

# The first config class takes seconds to import. Here, the loader and the shard spend them side by side, not in turn.
from transformers import AutoConfig, LlamaConfig  # noqa: F401

from lorax_server.errors import UserError
from lorax_server.model.families import FAMILIES
from lorax_server.model.files import MODEL_CONFIG, unsupported
from lorax_server.model.quantisation import read_quantisation
from lorax_server.model.spec import ModelSpec


def read_spec(folder: Path) -> ModelSpec:
    """Needs only `config.json`, so a model can be refused before its weights are downloaded."""
    file = folder / MODEL_CONFIG
    try:
        fields = json.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {file} ({error}); point --model-id at a transformers model") from error
    family = fields.get("model_type") if isinstance(fields, dict) else None
    if not isinstance(family, str) or family not in FAMILIES:
        raise unsupported("model_type", family, ", ".join(FAMILIES))
    try:
        # Early compressed-tensors used the second name.
        quantisation = read_quantisation(fields.pop("quantization_config", None) or fields.get("compression_config"))
        spec = replace(FAMILIES[family](AutoConfig.for_model(**fields)), quantisation=quantisation)
        _ = spec.pages  # which checks that the layers can share a pool
        return spec
    except UserError:
        raise
    except Exception as error:  # transformers raises many kinds for a malformed config
        raise UserError(f"{file} is not a valid {family} config ({error}); correct it") from error
