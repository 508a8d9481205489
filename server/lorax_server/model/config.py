"""Reads a checkpoint's `config.json` into a `ModelSpec`. transformers knows the old spellings and the defaults."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

# The first config class takes seconds to import. Here, the loader and the shard spend them side by side, not in turn.
from transformers import AutoConfig, LlamaConfig  # noqa: F401

from lorax_server.errors import UserError
from lorax_server.model.families import FAMILIES, unsupported
from lorax_server.model.files import MODEL_CONFIG
from lorax_server.model.spec import ModelSpec, Quantisation

FLOAT_FORMATS = ("float-quantized", "naive-quantized")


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
        return replace(FAMILIES[family](AutoConfig.for_model(**fields)), quantisation=quantisation)
    except UserError:
        raise
    except Exception as error:  # transformers raises many kinds for a malformed config
        raise UserError(f"{file} is not a valid {family} config ({error}); correct it") from error


def read_quantisation(fields: dict[str, Any] | None) -> Quantisation | None:
    if not fields:
        return None

    def one_of(where: dict[str, Any], field: str, *served: object) -> object:
        """The first is also the default."""
        value = served[0] if where.get(field) is None else where[field]
        value = value.lower() if isinstance(value, str) else value
        if value not in served:
            raise unsupported(f"quantization_config {field}", value, ", ".join(map(str, served)))
        return value

    match fields.get("quant_method"):
        case "awq":
            for field, served in (("bits", 4), ("version", "gemm"), ("format", "gemm"), ("zero_point", True)):
                one_of(fields, field, served)
            return Quantisation("awq", fields.get("group_size"))
        case "gptq":
            one_of(fields, "bits", 4, 8)
            one_of(fields, "is_marlin_format", False)
            layouts = {one_of(fields, field, "gptq", "gptq_v2") for field in ("checkpoint_format", "format")}
            return Quantisation("gptq", fields.get("group_size"), zeros_less_one="gptq_v2" not in layouts)
        case "fp8" | "fbgemm_fp8":
            height, width = fields.get("weight_block_size") or (None, None)
            return Quantisation("fp8", width, height)
        case "compressed-tensors":
            one_of(fields, "transform_config", {})
            one_of(fields.get("sparsity_config") or {}, "format", "dense")
            group = height = None
            for scheme in (fields.get("config_groups") or {}).values():
                weights = scheme.get("weights") or {}
                if one_of(weights, "type", "int", "float") == "int":
                    one_of({"format": scheme.get("format") or fields.get("format")}, "format", "pack-quantized")
                    one_of(weights, "num_bits", 4, 8)
                else:
                    one_of(weights, "num_bits", 8)
                    one_of({"format": scheme.get("format") or fields.get("format")}, "format", *FLOAT_FORMATS)
                height, group = weights.get("block_structure") or (height, weights.get("group_size") or group)
            return Quantisation("compressed-tensors", group, height)
        case other:
            raise unsupported("quant_method", other, "awq, gptq, compressed-tensors, fp8, or unquantised weights")
