"""Moves a shard's cut of saved quantised modules into one `Packed` weight, without decoding them."""

import math
from collections.abc import Sequence

import torch

from lorax_server.layout.packed_weight import NARROWEST_PLANE, Packed
from lorax_server.model.quantised import SavedLinear
from lorax_server.model.sharding import Cut


def room_for(modules: Sequence[SavedLinear], cuts: Sequence[Cut], device: torch.device) -> Packed | None:
    """`None` if the modules differ in coding or in the order of their inputs, or their groups are too ragged."""
    groups, orders = zip(*(it.group_of[cuts[0].columns].sort(stable=True) for it in modules), strict=True)
    if len({it.coding for it in modules}) > 1 or not all(torch.equal(order, orders[0]) for order in orders):
        return None
    group = math.gcd(*(int(start) + 1 for of in groups for start in of.diff().nonzero()))
    if group % NARROWEST_PLANE:
        return None
    order = orders[0] if (orders[0].diff() < 0).any() else None
    outputs = sum(cut.rows.stop - cut.rows.start for cut in cuts)
    return Packed.empty(outputs, len(orders[0]), modules[0].coding, group, order, device)


def pack(modules: Sequence[SavedLinear], cuts: Sequence[Cut], into: Packed) -> None:
    first, device = 0, into.codes.device
    for module, (rows, columns, _) in zip(modules, cuts, strict=True):
        codes = module.codes(rows, columns, device)
        groups = module.group_of[columns].sort().values[:: into.group]
        scales, zeros = (it[rows].to(device)[:, groups] for it in module.scales_and_zeros())
        into.fill(first, codes if into.order is None else codes[:, into.order], scales, zeros)
        first += len(codes)
