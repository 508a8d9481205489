"""How a checkpoint says that it was quantised: its `quantization_config`, as plain data."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from lorax_server.errors import UserError
from lorax_server.model.files import MODELOPT_CONFIG, unsupported

METHODS = "awq, gptq, compressed-tensors, fp8, modelopt, mxfp4, bitsandbytes, or unquantised weights"
BITSANDBYTES = "bitsandbytes"
MXFP4_GROUP = 32
USUAL_GROUP = 128  # what transformers takes where a config gives no size
FLOAT_FORMATS = ("float-quantized", "naive-quantized")

# GPTQ's first format stores each zero point less one, so a zero point of 0 underflows. Writers differ on what follows:
#   "borrowing"  one is subtracted from every field of the packed word at once, so a 0 borrows from the next field
#   "wrapping"   each field wraps around by itself
#   "unknown"    either of those, or as in AutoGPTQ, where the underflow overwrites the rest of the word
# "exact" is the second format, which stores zero points as they are.
ZeroPoints = Literal["exact", "borrowing", "wrapping", "unknown"]
LAST_BORROWING_GPTQMODEL = (7, 7, 0)
# How the inputs of FP8 weights are to be scaled as they are rounded to FP8: by a saved scale, or by each token's own.
Activations = Literal["static", "dynamic"]
ACTIVATION_SCHEMES: dict[str, Activations] = {"static": "static", "dynamic": "dynamic"}  # any other leaves inputs alone
MODELOPT_ALGORITHMS: dict[str, Activations] = {"fp8": "static", "fp8_per_channel_per_token": "dynamic"}


@dataclass(frozen=True)
class Quantisation:
    method: str  # one of METHODS. ModelOpt's FP8 is "fp8"
    # Each module may have any of these sizes.
    groups: tuple[int, ...] = ()  # inputs that share a scale
    block_outputs: tuple[int, ...] = ()  # and outputs that do
    zero_points: ZeroPoints = "exact"
    activations: Activations | None = None
    only_kv: bool = False  # the weights are dense, and only scales for keys and values were saved


def read_quantisation(fields: dict[str, Any] | None) -> Quantisation | None:
    if not fields:
        return None

    def one_of(where: dict[str, Any], field: str, *served: object) -> object:
        """The first value that is served is also the default."""
        value = served[0] if where.get(field) is None else where[field]
        value = value.lower() if isinstance(value, str) else value
        if value not in served:
            raise unsupported(f"quantization_config {field}", value, ", ".join(map(str, served)))
        return value

    match fields.get("quant_method") or (BITSANDBYTES if fields.get("load_in_4bit") else None):
        case "bitsandbytes":
            one_of(fields, "load_in_8bit", False)
            one_of({"bnb_4bit_quant_type": "fp4"} | fields, "bnb_4bit_quant_type", "nf4")
            return Quantisation(BITSANDBYTES)
        case "awq":
            for field, served in (("bits", 4), ("version", "gemm"), ("format", "gemm"), ("zero_point", True)):
                one_of(fields, field, served)
            return Quantisation("awq", _sizes(fields.get("group_size", USUAL_GROUP)))
        case "gptq":
            one_of(fields, "bits", 4, 8)
            one_of(fields, "is_marlin_format", False)
            layouts = {one_of(fields, field, "gptq", "gptq_v2") for field in ("checkpoint_format", "format")}
            zero_points = "exact" if "gptq_v2" in layouts else _first_format_zero_points(fields.get("meta"))
            return Quantisation("gptq", _sizes(fields.get("group_size", USUAL_GROUP)), zero_points=zero_points)
        case "fp8" | "fbgemm_fp8":
            height, width = fields.get("weight_block_size", [USUAL_GROUP] * 2) or (None, None)
            named_scheme = str(fields.get("activation_scheme") or "dynamic").lower()
            return Quantisation("fp8", _sizes(width), _sizes(height), activations=ACTIVATION_SCHEMES.get(named_scheme))
        case "modelopt":
            return _modelopt(fields, partial(unsupported, "quantization_config quant_algo"))
        case "mxfp4":
            return Quantisation("mxfp4", _sizes(MXFP4_GROUP))
        case "compressed-tensors":
            one_of(fields, "transform_config", {})
            one_of(fields.get("sparsity_config") or {}, "format", "dense")
            blocks = []
            asked: set[Activations | None] = set()
            # A group without weights describes attention, whose KV scales are read by name.
            schemes = [it for it in (fields.get("config_groups") or {}).values() if it.get("weights")]
            for scheme in schemes:
                weights = scheme["weights"]
                if one_of(weights, "type", "int", "float") == "int":
                    one_of({"format": scheme.get("format") or fields.get("format")}, "format", "pack-quantized")
                    one_of(weights, "num_bits", 4, 8)
                else:
                    one_of(weights, "num_bits", 8)
                    one_of({"format": scheme.get("format") or fields.get("format")}, "format", *FLOAT_FORMATS)
                    asked.add(_fp8_activations(scheme.get("input_activations") or {}))
                blocks.append(weights.get("block_structure") or (None, weights.get("group_size")))
            heights, groups = _sizes(*(height for height, _ in blocks)), _sizes(*(width for _, width in blocks))
            # A token's own scale serves as well as a saved one, so it settles it where groups of modules differ.
            activations = None if None in asked else min(filter(None, asked), default=None)
            return Quantisation("compressed-tensors", groups, heights, activations=activations, only_kv=not schemes)
        case other:
            raise unsupported("quant_method", other, METHODS)


def _sizes(*stated: int | None) -> tuple[int, ...]:
    """A size of -1 means one scale for all."""
    return tuple(sorted({size for size in stated if size and size > 0}))


def read_modelopt_file(fields: object) -> Quantisation:
    def refusal(algorithm: object, served: str) -> UserError:
        return UserError(
            f"the model's {MODELOPT_CONFIG} has quant_algo {algorithm!r}, which this server does not run; "
            f"use a model with one of: {served}, or delete that file if these weights are not quantised"
        )

    return _modelopt(fields, refusal)


def _modelopt(fields: object, refusal: Callable[[object, str], UserError]) -> Quantisation:
    named = fields.get("quantization", fields) if isinstance(fields, dict) else None
    named = named if isinstance(named, dict) else {}
    saved = named.get("quant_algo", "none")  # null where only KV is quantised
    algorithm = "fp8" if saved is None else str(saved).lower()
    if algorithm not in MODELOPT_ALGORITHMS:
        raise refusal(algorithm, ", ".join(MODELOPT_ALGORITHMS))
    return Quantisation("fp8", activations=MODELOPT_ALGORITHMS[algorithm], only_kv=saved is None)


def _fp8_activations(inputs: dict[str, Any]) -> Activations | None:
    if (inputs.get("type"), inputs.get("num_bits")) != ("float", 8):
        return None
    return "dynamic" if inputs.get("dynamic") else "static"


def _first_format_zero_points(meta: object) -> ZeroPoints:
    """GPTQModel and Optimum record their versions in `meta.quantizer`, as one "name:version" or a list of them."""
    writers = str(meta.get("quantizer")) if isinstance(meta, dict) else ""
    if not (found := re.search(r"\bgptqmodel:(\d+)\.(\d+)\.(\d+)", writers, re.IGNORECASE)):
        return "unknown"
    return "borrowing" if tuple(map(int, found.groups())) <= LAST_BORROWING_GPTQMODEL else "wrapping"
