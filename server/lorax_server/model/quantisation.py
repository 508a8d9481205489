"""How a checkpoint says that it was quantised: its `quantization_config`, as plain data."""

from dataclasses import dataclass
from typing import Any

from lorax_server.model.files import unsupported

FLOAT_FORMATS = ("float-quantized", "naive-quantized")


@dataclass(frozen=True)
class Quantisation:
    method: str  # "awq", "gptq", "compressed-tensors" or "fp8"
    group: int | None = None  # inputs that share a scale
    block_outputs: int | None = None  # and outputs that do
    zeros_less_one: bool = False  # as GPTQ's first format saves them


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
