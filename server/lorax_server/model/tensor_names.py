"""Matches the names of a checkpoint's tensors with the model's. Names are enough, so an index can be checked too."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Final

from lorax_server.errors import UserError
from lorax_server.model.quantised import UNUSED_SUFFIXES, WEIGHT_SUFFIXES
from lorax_server.model.spec import ModelSpec, Names

# transformers 4 and 5 nest the language model in opposite orders, and some releases of 5 repeat its name as they save.
_LANGUAGE_MODEL: Final = re.compile(r"(?:model\.)?language_model\.(?:language_model\.|model\.)*")


def text_name(name: str) -> str:
    """What a module of a multimodal model's language model is called in the language model alone."""
    if not (parent := _LANGUAGE_MODEL.match(name)):
        return name
    rest = name[parent.end() :]
    return rest if rest.partition(".")[0] == Names.head else f"model.{rest}"


def decoder_names(spec: ModelSpec, saved: Iterable[str]) -> dict[str, str]:
    """The saved names that text needs, each under the decoder's name for it."""
    body, found = spec.names.layers.partition(".")[0], {}
    for spelt in filter(spec.names.needs, saved):
        name = spec.names.respelt(text_name(spelt))
        # A model that was saved without its head lacks the first word of each name.
        found[name if name.partition(".")[0] in (body, spec.names.head) else f"{body}.{name}"] = spelt
    return found


def has_weight(names: Collection[str], path: str) -> bool:
    return any(f"{path}.{suffix}" in names for suffix in ("weight", *WEIGHT_SUFFIXES))


def is_by_expert(names: Collection[str], path: str) -> bool:
    """Whether each of the experts at `path` is saved as modules of its own."""
    return has_weight(names, f"{path}.0.down_proj")


def refuse_leftovers(spec: ModelSpec, model: object, names: Iterable[str], is_zero: Callable[[str], bool]) -> None:
    """Every tensor must have a place in the model."""
    for name in sorted(names):
        path, _, suffix = name.rpartition(".")
        placed = suffix == "weight" or (suffix == "bias" and path in spec.biased)
        if spec.quantisation and not placed:
            # AutoGPTQ gives every linear a bias, of zeros where it had none.
            placed = suffix in WEIGHT_SUFFIXES or (suffix == "bias" and is_zero(name))
        placed = placed and (path in spec.shapes or path in spec.expert_shapes)
        if placed or name in spec.bare or (spec.quantisation and suffix in UNUSED_SUFFIXES):
            continue
        remedy = "use a text-generation model, with the config that was saved with its weights"
        if not spec.quantisation and suffix in WEIGHT_SUFFIXES | UNUSED_SUFFIXES:
            remedy = "give config.json the quantiser's settings, as `quantization_config` with a `quant_method`"
        raise UserError(
            f"the model in {model} has a tensor {name:.200}, for which its config.json has no place; {remedy}"
        )


def missing_tensor(model: object, name: str) -> UserError:
    return UserError(f"the model in {model} has no tensor {name}; download or save it again")


def check_index(spec: ModelSpec, model: object, saved: Iterable[str]) -> None:
    """Refuses all that names can show. Shapes, types and values are checked as the weights load."""
    names = decoder_names(spec, saved)
    refuse_leftovers(spec, model, names, is_zero=lambda _: True)
    tables = spec.names.embedding, spec.names.head
    for path in spec.shapes:
        stand_ins = tables if spec.tied_head and path in tables else [path]
        if path not in names and not any(has_weight(names, it) for it in stand_ins):
            raise missing_tensor(model, path if path in spec.bare else f"{path}.weight")
    for path in spec.expert_shapes:
        if path in spec.bare:
            if path not in names and not is_by_expert(names, path.rpartition(".")[0]):
                raise missing_tensor(model, path)
        elif is_by_expert(names, path.rsplit(".", 2)[0]) and not has_weight(names, path):
            raise missing_tensor(model, f"{path}.weight")
