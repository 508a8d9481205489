"""Turns the many spellings of a saved tensor's name into a module path and a role."""

import re
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import lru_cache
from typing import Final, NamedTuple

from lorax_server.model.spec import FUSED_EXPERTS, Names
from lorax_server.model.tensor_names import text_name


class Role(Enum):
    A = "lora_A"
    B = "lora_B"
    B_BIAS = "lora_B.bias"
    EMBEDDING_A = "lora_embedding_A"
    EMBEDDING_B = "lora_embedding_B"
    MAGNITUDE = "lora_magnitude_vector"
    TOKEN_ROWS = "trainable_tokens_delta"
    WEIGHT = "weight"  # replaces the base's
    BIAS = "bias"  # likewise
    UNUSED = "unused"  # a module's untrained copy, or state that only training reads
    UNKNOWN = "unknown"

    __hash__ = object.__hash__  # `Enum`'s own is written in Python, and a load calls it five times for each tensor


class TensorName(NamedTuple):
    role: Role
    module: str  # the base's path for it
    trained_as: str  # its path in the model that was trained, which is what the config's patterns saw
    adapter: str | None = None  # the name that PEFT knew the adapter by, where a factor's name keeps it


class Form(Enum):
    """Of LoRA on experts. `experts.py` describes each."""

    FUSED = "fused"
    BY_EXPERT = "by expert"
    LISTED = "listed"
    STACKED = "stacked"


class ExpertModule(NamedTuple):
    experts: str  # the path of all of a layer's
    form: Form
    name: str  # one of EXPERT_PROJECTIONS or FUSED_EXPERTS. In the fused form it is "base_layer" or empty
    number: int | None


EXPERT_PROJECTIONS: Final = "gate_proj", "up_proj", "down_proj"
_NUMBERED_PROJECTIONS: Final = dict(zip(("w1", "w3", "w2"), EXPERT_PROJECTIONS, strict=True))
_APART, _TOGETHER = "|".join(EXPERT_PROJECTIONS), "|".join(FUSED_EXPERTS)
_NUMBER: Final = r"(?P<number>0|[1-9][0-9]{0,8})"
_EXPERT_MODULES: Final = {
    form: re.compile(rf"(?P<experts>.+\.experts){ending}")
    for form, ending in (
        (Form.BY_EXPERT, rf"\.{_NUMBER}\.(?P<name>{_APART})"),
        (Form.LISTED, rf"\.(?P<name>{_TOGETHER})s\.{_NUMBER}"),
        (Form.STACKED, rf"\.(?P<name>{_APART}|{_TOGETHER})"),
        (Form.FUSED, r"(?:\.(?P<name>base_layer))?"),
    )
}
SERVED_FORMS: Final = (
    "PEFT's target_parameters, a pair at each experts.N.gate_proj, up_proj and down_proj, a pair at each of gpt-oss's "
    "experts.gate_up_projs.N and down_projs.N, or 3-D pairs at experts.w1, w3 and w2, or gate_up_proj and down_proj"
)
_EXPERT_NUMBER: Final = re.compile(rf"(\.experts\.(?:(?:{_TOGETHER})s\.)?)[0-9]+(?=\.)")
_NAME: Final = r"(?:\.[^.]+)?"  # the adapter's name, which some tools leave in
_REPLACED: Final = rf"(?:(?:token_adapter\.)?base_layer\.|modules_to_save{_NAME}\.)?"
_ENDINGS: Final = {
    Role.A: rf"lora_A{_NAME}\.weight",
    Role.B: rf"lora_B{_NAME}\.weight",
    Role.B_BIAS: rf"lora_B{_NAME}\.bias",
    Role.EMBEDDING_A: rf"lora_embedding_A{_NAME}",
    Role.EMBEDDING_B: rf"lora_embedding_B{_NAME}",
    Role.MAGNITUDE: rf"lora_magnitude_vector{_NAME}(?:\.weight)?",
    Role.TOKEN_ROWS: rf"token_adapter\.trainable_tokens_delta{_NAME}",
    Role.UNUSED: rf"original_module\..+|lora_velora_embed{_NAME}|lora_monteclora_sampler{_NAME}\.\w+",
    Role.WEIGHT: rf"{_REPLACED}weight",
    Role.BIAS: rf"{_REPLACED}bias",
}
# Tensors that belong to no module of their own. `ModelSpec.bare` has their paths, which end with these names.
_BARE: Final = re.compile(
    rf"(?:\.modules_to_save{_NAME})?\.(A_log|dt_bias|layer_scalar|sinks|scale|per_expert_scale)\Z"
)
_ENDING: Final = re.compile(r"\.(?:" + "|".join(f"(?P<{role.name}>{end})" for role, end in _ENDINGS.items()) + r")\Z")
_FACTOR_OF: Final = re.compile(r"\.lora_[AB]\.([^.]+)\.weight")
# With `bias="all"`, the biases inside a saved block are written a second time, under the name of its trained copy.
_SAVED_BLOCK: Final = re.compile(r"\.modules_to_save\.[^.]+(?=\.[^.]+\.)")
_TINKER_HEAD: Final = "model.unembed_tokens"
REMEMBERED_NAMES: Final = 8192
LONGEST_REMEMBERED: Final = 200  # characters. A stranger's file may have a name of megabytes
_WRAPPERS: Final = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})


def normalise(name: str) -> TensorName:
    name = ".".join(word for word in name.split(".") if word not in _WRAPPERS).removeprefix("base_model.model.")
    name = _SAVED_BLOCK.sub("", name)
    ending = _ENDING.search(name)  # the leftmost match, so the longest ending
    if ending is None and (bare := _BARE.search(name)):
        trained_as = f"{name[: bare.start()]}.{bare[1]}"
        return TensorName(Role.WEIGHT, text_name(trained_as), trained_as)
    if ending is None or ending.lastgroup is None:
        return TensorName(Role.UNKNOWN, text_name(name), name)
    trained_as = name[: ending.start()]
    named, module = _FACTOR_OF.fullmatch(ending[0]), text_name(trained_as)
    module = Names.head if module == _TINKER_HEAD else module
    parent, _, last = module.rpartition(".")
    if last in _NUMBERED_PROJECTIONS and ".experts" in parent:
        module = f"{parent}.{_NUMBERED_PROJECTIONS[last]}"
    elif last == "linear" and parent.endswith(".router"):  # Unsloth's gpt-oss
        module = parent
    return TensorName(Role[ending.lastgroup], module, trained_as, named[1] if named else None)


def _in_base(name: str, base: Names) -> TensorName:
    found = normalise(name)
    return found._replace(module=base.respelt(found.module), role=found.role if base.needs(name) else Role.UNUSED)


_remembered = lru_cache(REMEMBERED_NAMES)(_in_base)


def normalise_all(names: Iterable[str], base: Names) -> Iterator[TensorName]:
    """In the base's spelling.

    Adapters of one base have the same names. One may have 60,000, most of which differ only in an expert's number.
    """
    for name in names:
        normalised = _remembered if len(name) <= LONGEST_REMEMBERED else _in_base
        if number := _EXPERT_NUMBER.search(name):
            first = f"{number[1]}0"
            role, module, trained_as, adapter = normalised(name.replace(number[0], first, 1), base)
            change = first, number[0], 1
            yield TensorName(role, module.replace(*change), trained_as.replace(*change), adapter)
        else:
            yield normalised(name, base)


def expert_module(path: str) -> ExpertModule | None:
    for form, pattern in _EXPERT_MODULES.items():
        if found := pattern.fullmatch(path):
            number = found["number"] if "number" in pattern.groupindex else None
            return ExpertModule(found["experts"], form, found["name"] or "", int(number) if number else None)
    return None
