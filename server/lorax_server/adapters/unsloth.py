"""Tells from an adapter's config how B is packed for fused experts. Unsloth has used two ways, with equal shapes.

PEFT's way, `rank_major`, gives expert e the columns e, e + E, e + 2E and so on. In `grouped_by_expert`, each expert's
columns lie together.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Final

from lorax_server.adapters.config import CONFIG
from lorax_server.errors import UserError

RANK_MAJOR, GROUPED = "rank_major", "grouped_by_expert"
DETAIL: Final = "unsloth_fused_expert_lora"
REMEDY: Final = (
    f'put "lora_B_layout": "{GROUPED}" in {CONFIG} if it was trained with the fused expert kernels of Unsloth up to '
    f'2026.9.5, and "lora_B_layout": "{RANK_MAJOR}" if not'
)


def groups_by_expert(fields: Mapping[str, Any], parameter: str) -> bool:
    """What is said of this parameter comes before what is said of all."""
    tops = [fields, _inside(fields, "auto_mapping")]
    details = [_inside(it, DETAIL) for it in tops]
    listings = [_inside(it, "parameters") for it in details]
    own = [_inside(each, name) for each in listings for name in each if name.rpartition(".")[2] == parameter]
    for places in (own, tops + details):
        _stated(places, "lora_A_layout", GROUPED)
    if layout := _stated(own, "lora_B_layout", RANK_MAJOR, GROUPED) or _stated(
        tops + details, "lora_B_layout", RANK_MAJOR, GROUPED
    ):
        return layout == GROUPED
    if tops[1].get("unsloth_fixed"):
        raise UserError(f"Unsloth saved it, and did not record how lora_B is packed for the experts; {REMEDY}")
    return False


def _inside(fields: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    return found if isinstance(found := fields.get(name), dict) else {}


def _stated(places: Iterable[Mapping[str, Any]], field: str, *known: str) -> str | None:
    values = [it[field] for it in places if it.get(field) is not None]
    for value in values:
        if value not in known:
            raise UserError(f"{CONFIG} has {field} {value!r:.80}, which is not served; it must be {' or '.join(known)}")
    if len(set(values)) > 1:
        raise UserError(f"{CONFIG} gives {field} two different values; remove the wrong one")
    return values[0] if values else None
