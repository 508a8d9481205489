"""Matches the names of a checkpoint's tensors with the model's. Names are enough, so an index can be checked too."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import product
from typing import Final

from lorax_server.errors import UserError
from lorax_server.model.quantised import FUSED_SUFFIXES, RANGE_SUFFIXES, WEIGHT_SUFFIXES
from lorax_server.model.spec import FUSED_EXPERTS, ModelSpec, Names

# transformers 4 and 5 nest the language model in opposite orders, and some releases of 5 repeat its name as they save.
_LANGUAGE_MODEL: Final = re.compile(r"(?:model\.)?language_model\.(?:language_model\.|model\.)*")
# bitsandbytes names its tensors as parts of the weight. Here they are named as the module's, like other formats'.
_OF_THE_WEIGHT: Final = re.compile(r"\.weight\.(\w+)(?:\.bitsandbytes__nf4)?$")
HEAD_MODULES: Final = ("score", "classifier")  # a classifier's
_FUSED_ENDINGS: Final = tuple(suffix for each in FUSED_SUFFIXES.values() for suffix in each if suffix)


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
        name = _OF_THE_WEIGHT.sub(r".weight_\1", spec.names.respelt(text_name(spelt)))
        # A model that was saved without its head lacks the first word of each name.
        found[name if name.partition(".")[0] in (body, spec.names.head) else f"{body}.{name}"] = spelt
    return found


def has_weight(names: Collection[str], path: str) -> bool:
    return any(f"{path}.{suffix}" in names for suffix in ("weight", *WEIGHT_SUFFIXES))


def is_headless(spec: ModelSpec, names: Mapping[str, str]) -> bool:
    """Whether it was saved without a head, as embedding models are. `names` is from `decoder_names`.

    A language model that only lost its head still has the first word of each name.
    """
    body, table = spec.names.layers.partition(".")[0], names.get(f"{spec.names.embedding}.weight")
    return not (spec.tied_head or has_weight(names, spec.names.head) or table is None or body in table.split("."))


def is_by_expert(names: Collection[str], path: str) -> bool:
    """Whether each of the experts at `path` is saved as modules of its own."""
    return any(has_weight(names, f"{path}.0.{it}_proj") for it in ("gate", "up", "down"))


def fused_names(spec: ModelSpec, path: str) -> dict[str, str]:
    """The names that a fused tensor of experts has if it is quantised, each with its word in `FUSED_SUFFIXES`."""
    method, experts = spec.quantisation.method if spec.quantisation else "", spec.experts[path.rpartition(".")[0]]
    if method != "mxfp4" and experts.inputs_first:  # no tool writes it, so its layout is not known
        return {}
    return {path + suffix: word for suffix, word in FUSED_SUFFIXES.get(method, {}).items()}


def refuse_leftovers(spec: ModelSpec, model: object, names: Collection[str], is_zero: Callable[[str], bool]) -> None:
    """Every tensor must have a place in the model."""
    bare, by_expert = set(spec.bare), {path for path in spec.experts if is_by_expert(names, path)}
    for path, parameter in product(spec.experts, FUSED_EXPERTS):
        if path in by_expert:
            bare.remove(f"{path}.{parameter}")
        elif words := fused_names(spec, f"{path}.{parameter}"):
            bare.update(words, [f"{path}.{parameter}_activation_scale"])
    for name in sorted(names):
        path, _, suffix = name.rpartition(".")
        placed = suffix == "weight" or (suffix == "bias" and path in spec.biased)
        if spec.quantisation and not placed:
            # AutoGPTQ gives every linear a bias, of zeros where it had none.
            placed = suffix in WEIGHT_SUFFIXES or (suffix == "bias" and is_zero(name))
        placed = placed and (
            path in spec.shapes or (path in spec.expert_shapes and path.rsplit(".", 2)[0] in by_expert)
        )
        if placed or name in bare or (spec.quantisation and suffix in RANGE_SUFFIXES):
            continue
        remedy = "use a text-generation model, with the config that was saved with its weights"
        if path.partition(".")[2] in HEAD_MODULES:
            remedy = (
                "it is a whole classifier, as from AutoModelForSequenceClassification, and only adapters classify "
                "here, so serve the text-generation model that it was trained from, and name a LoRA adapter that PEFT "
                "saved with task_type SEQ_CLS or TOKEN_CLS, unmerged"
            )
        elif not spec.quantisation and (suffix in WEIGHT_SUFFIXES | RANGE_SUFFIXES or suffix.endswith(_FUSED_ENDINGS)):
            remedy = "give config.json the quantiser's settings, as `quantization_config` with a `quant_method`"
        elif name.startswith(tuple(f"{path}." for path in spec.experts)):
            remedy = (
                "if that config was saved with it, its layout is not served: experts are read from a module for each "
                f"projection, or from {' and '.join(FUSED_EXPERTS)}, dense or in MXFP4, FP8 or symmetric W4A16"
            )
        raise UserError(
            f"the model in {model} has a tensor {name:.200}, for which its config.json has no place; {remedy}"
        )


def missing_tensor(model: object, name: str) -> UserError:
    return UserError(f"the model in {model} has no tensor {name}; download or save it again")


def check_index(spec: ModelSpec, model: object, saved: Iterable[str]) -> None:
    """Refuses all that names can show. Shapes, types and values are checked as the weights load."""
    names = decoder_names(spec, saved)
    refuse_leftovers(spec, model, names, is_zero=lambda _: True)
    tables, one_table = (spec.names.embedding, spec.names.head), spec.tied_head or is_headless(spec, names)
    for path in spec.shapes:
        stand_ins = tables if one_table and path in tables else [path]
        if path not in names and not any(has_weight(names, it) for it in stand_ins):
            raise missing_tensor(model, path if path in spec.bare else f"{path}.weight")
    by_expert = {path for path in spec.experts if is_by_expert(names, path)}
    for path in spec.expert_shapes:
        parent, _, last = path.rpartition(".")
        if path not in spec.bare:
            if parent.rpartition(".")[0] in by_expert and not has_weight(names, path):
                raise missing_tensor(model, f"{path}.weight")
        elif parent not in by_expert or last not in FUSED_EXPERTS:
            words = fused_names(spec, path) if last in FUSED_EXPERTS else {}
            for name in words if any(it in names for it in words.keys() - {path}) else [path]:
                if name not in names:
                    raise missing_tensor(model, name)
