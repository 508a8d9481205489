"""Turns the many spellings of a saved tensor's name into a module path and a role."""

import re
from enum import Enum
from typing import Final, NamedTuple

from lorax_server.model.spec import Names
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


class TensorName(NamedTuple):
    role: Role
    module: str  # the base's path for it
    trained_as: str  # its path in the model that was trained, which is what the config's patterns saw
    adapter: str | None = None  # the name that PEFT knew the adapter by, where a factor's name keeps it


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
_BARE: Final = re.compile(rf"(?:\.modules_to_save{_NAME})?\.(A_log|dt_bias|layer_scalar)\Z")
_ENDING: Final = re.compile(r"\.(?:" + "|".join(f"(?P<{role.name}>{end})" for role, end in _ENDINGS.items()) + r")\Z")
_FACTOR_OF: Final = re.compile(r"\.lora_[AB]\.([^.]+)\.weight")
# With `bias="all"`, the biases inside a saved block are written a second time, under the name of its trained copy.
_SAVED_BLOCK: Final = re.compile(r"\.modules_to_save\.[^.]+(?=\.[^.]+\.)")
_TINKER_HEAD: Final = "model.unembed_tokens"
_WRAPPERS: Final = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})


def normalise(name: str) -> TensorName:
    name = ".".join(word for word in name.split(".") if word not in _WRAPPERS).removeprefix("base_model.model.")
    name = _SAVED_BLOCK.sub("", name)
    ending = _ENDING.search(name)  # the leftmost match, so the longest ending
    if ending is None and (bare := _BARE.search(name)):
        trained_as = f"{name[: bare.start()]}.{bare[1]}"
        return TensorName(Role.WEIGHT, text_name(trained_as), trained_as)
    if ending is None or ending.lastgroup is None:
        return TensorName(Role.UNKNOWN, name, name)
    trained_as = name[: ending.start()]
    named, module = _FACTOR_OF.fullmatch(ending[0]), text_name(trained_as)
    module = Names.head if module == _TINKER_HEAD else module
    return TensorName(Role[ending.lastgroup], module, trained_as, named[1] if named else None)
