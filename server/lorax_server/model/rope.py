"""The tables of RoPE."""

import torch

from lorax_server.kernels.interface import RopeTables
from lorax_server.model.layers import Rope


def rope_tables(rope: Rope, positions: int, device: torch.device) -> RopeTables | None:
    """In float32 throughout, as the models were trained."""
    if not rope.frequencies:
        return None
    sets = [rope.frequencies] if rope.long_frequencies is None else [rope.frequencies, rope.long_frequencies]
    position = torch.arange(positions, device=device)
    angles = position.float()[:, None] * torch.tensor(sets, device=device)[:, None]
    gains = 1 + rope.query_growth * (position // rope.growth_positions).float().log1p() if rope.query_growth else None
    return RopeTables(torch.stack([angles.cos(), angles.sin()], 2) * rope.gain, rope.rotary_dim, gains)
