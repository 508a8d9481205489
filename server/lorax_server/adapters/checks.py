"""Checks an adapter's tensors against the base and the config. Every one is known, or refused by name."""

from collections.abc import Iterator, Mapping
from typing import Final, NamedTuple

import torch
from torch import Tensor

from lorax_server.adapters.adapter import Adapter
from lorax_server.adapters.base import Base
from lorax_server.adapters.config import CONFIG, PLAIN_LORA
from lorax_server.adapters.names import EXPERT_PROJECTIONS, SERVED_FORMS, Role, expert_module, normalise_all
from lorax_server.errors import UserError

OTHER_BASE: Final = "use an adapter that was trained on this base model"
LINEAR_ROLES: Final = frozenset({Role.A, Role.B, Role.B_BIAS, Role.MAGNITUDE, Role.WEIGHT})
EMBEDDING_ROLES: Final = frozenset({Role.EMBEDDING_A, Role.EMBEDDING_B, Role.MAGNITUDE, Role.TOKEN_ROWS, Role.WEIGHT})


class Saved(NamedTuple):
    name: str  # as spelt in the file
    trained_as: str
    tensor: Tensor

    def shaped(self, *expected: int) -> Tensor:
        if self.tensor.shape != expected or not all(expected):
            raise UserError(
                f"tensor {self.name!r:.200} has shape {list(self.tensor.shape)}, "
                f"but this base needs {list(expected)}; {OTHER_BASE}"
            )
        return self.tensor


Module = dict[Role, Saved]


def by_module(
    tensors: Mapping[str, Tensor], base: Base, lacks_body: bool
) -> tuple[dict[str, Module], dict[str, Module]]:
    """Groups the tensors by module, the experts' apart, and leaves out those that serving never reads."""
    modules: dict[str, Module] = {}
    of_experts: dict[str, Module] = {}
    adapters, names = set(), normalise_all(tensors, base.spec.names)
    for (name, tensor), (role, path, trained_as, adapter) in zip(tensors.items(), names, strict=True):
        if adapter:
            adapters.add(adapter)
        if role is Role.UNUSED:
            continue
        if lacks_body:
            path = f"{base.spec.names.layers.partition('.')[0]}.{path}"
        if path == base.spec.names.embedding and _is_for_tied_head(role, tensor, base):
            path = base.spec.names.head
        is_expert = (role is Role.A or role is Role.B) and (path in of_experts or _is_expert(path, base))
        if not is_expert:
            _check_role(path, role, name, base)
        module = (of_experts if is_expert else modules).setdefault(path, {})
        first = module.setdefault(role, Saved(name, trained_as, tensor))
        if first.name != name and not torch.equal(first.tensor, tensor):
            raise UserError(
                f"tensors {first.name!r:.200} and {name!r:.200} mean the same but hold different values; "
                "save one adapter to a folder"
            )
    if len(adapters) > 1:
        raise UserError(f"the tensors are of several adapters, {sorted(adapters)!r:.200}; save one adapter to a folder")
    return modules, of_experts


def _is_for_tied_head(role: Role, tensor: Tensor, base: Base) -> bool:
    """Tinker's converter gives a tied head's factors the embedding's name. They keep a linear's roles and shapes."""
    spec = base.spec
    if not spec.tied_head or spec.hidden == spec.vocab:
        return False
    if role is Role.A:
        return tensor.shape[1:] == (spec.hidden,)
    return role is Role.B and tensor.shape[:1] == (spec.vocab,)


def _is_expert(path: str, base: Base) -> bool:
    place = expert_module(path)
    return bool(place and (experts := base.spec.experts.get(place.experts)) and (place.number or 0) < experts.count)


def _check_role(path: str, role: Role, name: str, base: Base) -> None:
    spec, tensor = base.spec, f"tensor {name!r:.200}"
    if any(f"{path}.".startswith(f"{it}.") for it in spec.experts):
        is_lora = role in (Role.A, Role.B) or (role is Role.UNKNOWN and "lora_" in path)
        if not is_lora:
            raise UserError(
                f"{tensor} changes experts by more than lora_A and lora_B; train them with plain LoRA alone"
            )
        if not expert_module(path):
            raise UserError(f"{tensor} is LoRA on experts in a layout that is not served; save it as {SERVED_FORMS}")
    if role is Role.UNKNOWN:
        raise UserError(f"{tensor} does not belong to LoRA; {PLAIN_LORA}")
    if path in spec.fixed and role is not Role.WEIGHT:  # a saved copy may still equal the base's
        raise changes_fixed(name, path, base)
    if path not in spec.shapes and path not in spec.aliases:
        raise UserError(f"{tensor} is for {path!r:.200}, which the base model lacks; {OTHER_BASE}")
    if role is Role.BIAS:
        if path not in spec.biased:
            raise UserError(f"{tensor} is a bias for {path!r}, which has none in the base model; {OTHER_BASE}")
        return
    kind, roles = "a linear module", LINEAR_ROLES
    if path in spec.vectors:
        kind, roles = "a norm" if path in spec.norms else "a vector", frozenset({Role.WEIGHT})
    elif path in spec.aliases:
        kind, roles = "a slice of a fused module", frozenset({Role.A, Role.B})
    elif path == spec.names.embedding and spec.embedding_norm_eps is not None:
        # With trainable tokens PEFT leaves out the norm, for every token.
        kind, roles = "a normed embedding", EMBEDDING_ROLES - {Role.TOKEN_ROWS}
    elif path == spec.names.embedding:
        kind, roles = "an embedding", EMBEDDING_ROLES
    elif path == spec.names.head:
        roles |= {Role.TOKEN_ROWS}
    if role not in roles:
        raise UserError(f"{tensor} does not apply to {path!r}, which is {kind}; {PLAIN_LORA}")


def changes_fixed(name: str, path: str, base: Base) -> UserError:
    what = "the position embedding" if path == base.spec.names.position_embedding else repr(path)
    return UserError(
        f"tensor {name!r:.200} changes {what}, which all adapters share; train without it, or merge the adapter into "
        "its base and serve that with --model-id"
    )


def factor_pair(module: Module) -> tuple[Saved, Saved] | None:
    on_embedding = Role.EMBEDDING_A in module or Role.EMBEDDING_B in module
    roles = (Role.EMBEDDING_A, Role.EMBEDDING_B) if on_embedding else (Role.A, Role.B)
    if roles[0] in module and roles[1] in module:
        return module[roles[0]], module[roles[1]]
    missing = [role for role in roles if role not in module]
    for role in (*roles, Role.B_BIAS, Role.MAGNITUDE):
        if role in module:
            raise UserError(
                f"tensor {module[role].name!r:.200} has no matching {missing[0].value}; save the adapter again"
            )
    return None


def checked_factors(a: Saved, b: Saved, configured: float, inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
    rank = a.tensor.shape[0] if a.tensor.ndim == 2 and a.tensor.shape[0] else int(configured)
    factors = a.shaped(rank, inputs), b.shaped(outputs, rank)
    if rank != configured:
        raise wrong_rank(a, rank, configured)
    return factors


def wrong_rank(a: Saved, rank: int, configured: float) -> UserError:
    return UserError(
        f"tensor {a.name!r:.200} has rank {rank}, but r and rank_pattern in {CONFIG} give {configured}; "
        "use the config that was saved with these weights"
    )


def is_finite(tensor: Tensor) -> bool:
    low, high = torch.aminmax(tensor)  # both are NaN if any element is
    return abs(low.item()) + abs(high.item()) < float("inf")


def non_finite(adapter: Adapter, dtype: torch.dtype) -> UserError:
    """Finds the culprit, once a scan of the packed adapter has shown that there is one."""
    name = str(dtype).removeprefix("torch.")
    for what, tensor, scale in _tensors(adapter):
        if not is_finite(tensor):
            return UserError(f"{what} holds NaN or infinity; use a checkpoint from before it diverged")
        if not is_finite((tensor.float() * scale).to(dtype)):
            return UserError(
                f"{what} overflows to infinity once scaled and cast to {name}; "
                "check lora_alpha, or serve with a wider --dtype"
            )
    return UserError(f"the adapter overflows to infinity in {name}; serve with a wider --dtype")


def _tensors(adapter: Adapter) -> Iterator[tuple[str, Tensor, float]]:
    for path, pair in adapter.factors.items():
        yield f"tensor '{path}.lora_A.weight'", pair.a, 1.0
        yield f"tensor '{path}.lora_B.weight'", pair.b, pair.scale
    for path, pairs in adapter.experts.items():
        for name, own in zip(EXPERT_PROJECTIONS, pairs, strict=True):
            for role, stack, scale in ((Role.A, own.a, 1.0), (Role.B, own.b, own.scale)) if own else ():
                for number in range(stack.shape[0]):
                    yield f"the {role.value} of '{path}.{number}.{name}'", stack[number : number + 1], scale
    for path, vectors in adapter.vectors.items():
        yield from ((f"a weight, bias or magnitude of {path!r}", it, 1.0) for it in vectors if it is not None)
    for path, rows in adapter.rows.items():
        yield f"a row of {path!r}", rows.values, 1.0
