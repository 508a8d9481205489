"""Reads `adapter_config.json`. The tensors say what is targeted; the config says how to read them."""

import json
import logging
import math
import subprocess
import sys
from dataclasses import dataclass
from typing import Any, Final

from lorax_server.adapters import match_patterns
from lorax_server.errors import UserError

log = logging.getLogger(__name__)

CONFIG: Final = "adapter_config.json"
CLASSIFIERS: Final = ("SEQ_CLS", "TOKEN_CLS")  # values of `task_type`
EMBEDDER: Final = "FEATURE_EXTRACTION"
PEFT_DEFAULT: Final = 8  # of both `r` and `lora_alpha`
PATTERN_SECONDS: Final = 5.0
MAX_NAME_LENGTH: Final = 300
MAX_WORDS: Final = 16  # in a parameter's path

PLAIN_LORA: Final = "use an adapter trained as LoRA or DoRA"
REFUSED: Final = {
    "alora_invocation_tokens": "an activated LoRA applies to only part of a prompt, which is not supported",
    "layer_replication": "it changes the base's stack of layers, which all adapters share",
    "use_qalora": "QA-LoRA pools its input, which is not supported",
    "use_bdlora": "block-diagonal factors are not supported",
    "arrow_config": "routing between adapters is not supported",
    "kasa_config": "KaSA truncates the base's weights, which all adapters share",
}
HARMLESS_INITS: Final = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
CONVERTIBLE_INITS: Final = ("pissa", "olora", "corda", "astra", "lora_ga")
# Fields that are read below, or that only chose which tensors exist or how they were trained.
KNOWN: Final = frozenset(REFUSED) | {
    *("peft_type", "task_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"),
    *("use_dora", "lora_bias", "trainable_token_indices", "target_parameters"),
    *("lora_B_layout", "lora_A_layout", "lora_roles", "lora_gate_up_rows", "unsloth_fused_expert_lora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("ensure_weight_tying", "fan_in_fan_out", "lora_dropout", "inference_mode", "qalora_group_size"),
    *("velora_config", "monteclora_config", "eva_config", "corda_config", "loftq_config", "lora_ga_config"),
    *("megatron_config", "megatron_core", "auto_mapping", "revision", "peft_version", "base_model_name_or_path"),
}


@dataclass(frozen=True)
class Setting:
    """A number that patterns may override for some modules: the first pattern to match the whole path wins."""

    field: str
    default: float
    overrides: dict[str, float]

    def of(self, paths: list[str]) -> list[float]:
        if not self.overrides or not paths:
            return [self.default] * len(paths)
        try:
            answer = subprocess.run(
                [sys.executable, "-I", "-S", match_patterns.__file__],
                input=json.dumps([list(self.overrides), paths, PATTERN_SECONDS]).encode(),
                capture_output=True,
                timeout=PATTERN_SECONDS,
                check=True,
            )
        except subprocess.SubprocessError:
            raise UserError(
                f"the keys of {self.field} in {CONFIG} take too much time or memory to match; simplify them"
            ) from None
        if isinstance(matches := json.loads(answer.stdout), str):
            raise _invalid(f"{self.field} key", matches, "a regular expression")
        values = list(self.overrides.values())
        return [self.default if index is None else values[index] for index in matches]


@dataclass(frozen=True)
class LoraConfig:
    rank: Setting
    alpha: Setting
    rank_stabilised: bool
    dora: bool
    b_bias: bool
    trained_tokens: object  # as the file has it
    base_model_name: str | None
    target_parameters: frozenset[str]
    fields: dict[str, Any]  # all of the file, in which trainers leave marks of their layouts

    def targets_parameter(self, path: str) -> bool:
        words = path.split(".")[-MAX_WORDS:]
        return any(".".join(words[first:]) in self.target_parameters for first in range(len(words)))

    def pattern_key(self, module: str) -> str:
        """What PEFT matches patterns with. A module that is no `Linear`, such as a router, goes by its weight."""
        return weight if self.targets_parameter(weight := f"{module}.weight") else module

    def scale(self, alpha: float, rank: int) -> float:
        return alpha / (math.sqrt(rank) if self.rank_stabilised else rank)

    def token_indices(self, path: str) -> list[int]:
        """The tokens whose trained rows are saved for the module at `path`, in the order of those rows."""
        indices = self.trained_tokens
        if isinstance(indices, dict):
            indices = next((ids for ending, ids in indices.items() if path.endswith(ending)), None)
        if not isinstance(indices, list) or not indices or any(type(index) is not int for index in indices):
            raise _invalid(
                "trainable_token_indices", self.trained_tokens, f"list the tokens of {path!r}'s trained rows"
            )
        return indices


def parse_json(name: str, content: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(content)  # given bytes, it detects a byte-order mark
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is not valid JSON ({error}); save it again") from None
    if not isinstance(fields, dict):
        raise UserError(f"{name} does not hold a JSON object; save it again")
    return fields


def is_classifier(content: bytes) -> bool:
    """False for a broken config, which `parse_config` reports."""
    try:
        return parse_json(CONFIG, content).get("task_type") in CLASSIFIERS
    except UserError:
        return False


def parse_config(content: bytes) -> LoraConfig:
    fields = parse_json(CONFIG, content)
    _refuse_other_maths(fields)
    if unknown := [name for name, value in fields.items() if value and name not in KNOWN]:
        log.warning("ignoring unknown fields of %s: %.300r", CONFIG, unknown)
    for switch in ("use_rslora", "use_dora", "lora_bias"):
        if fields.get(switch) not in (None, True, False):
            raise _invalid(switch, fields[switch], "true or false")
    if fields.get("use_dora") and fields.get("lora_bias"):
        raise UserError(f"{CONFIG} sets both use_dora and lora_bias, which PEFT does not combine; unset one")
    parameters = fields.get("target_parameters") or []
    if not isinstance(parameters, list) or not all(isinstance(it, str) for it in parameters):
        raise _invalid("target_parameters", parameters, "a list of names")
    return LoraConfig(
        rank=_setting(fields, "r", "rank_pattern"),
        alpha=_setting(fields, "lora_alpha", "alpha_pattern"),
        rank_stabilised=bool(fields.get("use_rslora")),
        dora=bool(fields.get("use_dora")),
        b_bias=bool(fields.get("lora_bias")),
        trained_tokens=fields.get("trainable_token_indices"),
        base_model_name=_base_model_name(fields.get("base_model_name_or_path")),
        target_parameters=frozenset(parameters),
        fields=fields,
    )


def _base_model_name(name: object) -> str | None:
    """JSON can spell a lone surrogate, which protobuf would refuse."""
    return name[:MAX_NAME_LENGTH].encode(errors="replace").decode() if name and isinstance(name, str) else None


def _refuse_other_maths(fields: dict[str, Any]) -> None:
    if (kind := fields.get("peft_type")) != "LORA":
        raise UserError(f"{CONFIG} has peft_type {kind!r:.80}, and only 'LORA' is served; {PLAIN_LORA}")
    for name, reason in REFUSED.items():
        # PEFT switches a feature on for any `*_config` that is present, even one with all its defaults.
        if fields.get(name) or (name.endswith("_config") and fields.get(name) is not None):
            raise UserError(f"{CONFIG} sets {name}: {reason}; {PLAIN_LORA}")

    init = fields.get("init_lora_weights")
    folded = init.lower() if isinstance(init, str) else init
    if folded in HARMLESS_INITS:
        return
    cause = f"{CONFIG} has init_lora_weights {init!r:.80}"
    if str(folded).startswith(CONVERTIBLE_INITS):
        raise UserError(
            f"{cause}, so it was trained against rewritten base weights; save it as plain LoRA by passing "
            "path_initial_model_for_weight_conversion to save_pretrained"
        )
    certainty = "was" if folded == "loftq" else "may have been"
    raise UserError(f"{cause}, so it {certainty} trained against rewritten base weights; {PLAIN_LORA}")


def _setting(fields: dict[str, Any], name: str, pattern_field: str) -> Setting:
    overrides = fields.get(pattern_field) or {}
    if not isinstance(overrides, dict):
        raise _invalid(pattern_field, overrides, "an object that maps patterns to numbers")
    numbers = {key: _number(pattern_field, value) for key, value in overrides.items()}
    return Setting(pattern_field, _number(name, fields.get(name, PEFT_DEFAULT)), numbers)


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e30:
        raise _invalid(name, value, "a finite number")
    return value


def _invalid(name: str, value: object, expected: str) -> UserError:
    return UserError(f"{CONFIG} has {name} {value!r:.80}; make it {expected}")
