"""Whether a model suits the operator's flags and the device. The loader asks too, before it downloads weights."""

from dataclasses import replace

from lorax_server.errors import UserError
from lorax_server.model.quantisation import BITSANDBYTES
from lorax_server.model.sharding import Sharding
from lorax_server.model.spec import ModelSpec
from lorax_server.pb import shard_pb2 as pb

TURING_HEAD_SIZE = 256
NF4 = "bitsandbytes-nf4"


def checked_sharding(spec: ModelSpec, request: pb.StartRequest, before_ampere: bool) -> Sharding:
    """The share of the model that `request` asks for, unless the start could only fail."""
    spec = quantised_as(request.quantisation, spec)
    sharding = Sharding(spec, request.placement.index, request.placement.count or 1)
    if request.max_total_tokens > spec.positions:
        raise UserError(
            f"`--max-total-tokens` is {request.max_total_tokens}, but the model has {spec.positions} positions; "
            "lower it or leave it out"
        )
    if before_ampere:
        _check_turing(request.dtype, spec)
    return sharding


def quantised_as(asked: str, spec: ModelSpec) -> ModelSpec:
    """Follows `--quantize`. compressed-tensors is a container for what several methods make, so it passes for those."""
    found = spec.quantisation.method if spec.quantisation and not spec.quantisation.only_kv else None
    if asked == NF4 and found is None:
        if spec.experts:
            raise UserError(f"`--quantize {NF4}` cannot quantise experts; use a checkpoint that was saved quantised")
        return replace(spec, made="nf4")
    if asked == "fp8" and found is None:
        return replace(spec, made="fp8")
    accepted = [BITSANDBYTES] if asked.startswith(BITSANDBYTES) else [asked, "compressed-tensors"]
    if asked and found not in accepted:
        remedy = f"use a checkpoint that was saved as {asked}"
        remedy += "" if found else f", or pass fp8 or {NF4}, which are made at the start"
        raise UserError(
            f"`--quantize` is {asked}, but the checkpoint is {found or 'not quantised'}; remove the flag, or {remedy}"
        )
    return spec


def _check_turing(dtype: str, spec: ModelSpec) -> None:
    wide = any(it.head_size > TURING_HEAD_SIZE for it in spec.attentions.values())
    kinds = {
        "delta nets": spec.delta_nets,
        "experts": spec.experts,
        f"attention heads wider than {TURING_HEAD_SIZE}": wide,
    }
    if layers := " and ".join(kind for kind, present in kinds.items() if present):
        raise UserError(f"this model has {layers}, which need a GPU from Ampere on; use one, or pass `--device cpu`")
    if dtype == "bfloat16":
        raise UserError("this GPU has no bfloat16; pass `--dtype float16`")
