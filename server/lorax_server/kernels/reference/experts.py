"""A mixture of experts, an expert at a time."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lorax_server.kernels.interface import SWIGLU_ALPHA, SWIGLU_LIMIT, ExpertLinear, Mixture
from lorax_server.kernels.reference.extras import OwnExtras, rows_with_extras
from lorax_server.layout.batch import Batch
from lorax_server.layout.packed_weight import Packed
from lorax_server.layout.pages import Pool

Gemm = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def gated(first: Tensor, second: Tensor | None, activation: str) -> Tensor:
    """In float32."""
    first = first.float()
    if activation == "clamped_swiglu" and second is not None:
        first = first.clamp(max=SWIGLU_LIMIT)
        return first * (SWIGLU_ALPHA * first).sigmoid() * (second.float().clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)
    first = F.silu(first) if activation == "silu" else F.gelu(first, approximate="tanh")
    return first if second is None else first * second


def choose(logits: Tensor, mixture: Mixture) -> tuple[Tensor, Tensor]:
    """Each row's experts, the likeliest first, and their weights."""
    logits = logits[:, : mixture.experts].float()
    chosen = logits.nan_to_num(-torch.inf).sort(descending=True, stable=True).indices[:, : mixture.top_k]
    weights = logits.gather(1, chosen).softmax(1) if mixture.renormalise else logits.softmax(1).gather(1, chosen)
    return chosen, weights if mixture.scales is None else weights * mixture.scales[chosen]


def experts(
    x: Tensor, logits: Tensor, mixture: Mixture, shared: Tensor | None, pool: Pool, batch: Batch, gemm: Gemm
) -> Tensor:
    chosen, weights = choose(logits, mixture)
    chosen[batch.column("padding") > 0] = -1
    results, adapters = x.new_zeros(*chosen.shape, x.shape[1]), list(rows_with_extras(len(x), pool, batch.buffer))
    for expert in sorted(set(chosen.flatten().tolist()) - {-1}):
        rows, slots = (chosen == expert).nonzero().unbind(1)
        present = [(own, adapter) for listed, adapter in adapters if (own := torch.isin(rows, listed)).any()]
        inner = expert_linear(x[rows], mixture.gate_up, expert, present, gemm)
        results[rows, slots] = expert_linear(inner, mixture.down, expert, present, gemm)
    total = (results.float() * weights[..., None]).sum(1)
    return (total if shared is None else total + shared * logits[:, -1:].float().sigmoid()).to(x.dtype)


def expert_linear(
    x: Tensor, linear: ExpertLinear, expert: int, adapters: list[tuple[Tensor, OwnExtras]], gemm: Gemm
) -> Tensor:
    outputs = slice(expert * linear.slices * linear.width, (expert + 1) * linear.slices * linear.width)
    weight = linear.weight.dense(x.dtype, outputs) if isinstance(linear.weight, Packed) else linear.weight[outputs]
    slices = gemm(x, weight, None if linear.bias is None else linear.bias[outputs]).split(linear.width, 1)
    for own, adapter in adapters:
        for index, y in enumerate(slices):
            if factors := adapter.expert_factors(linear.factors, index, expert, x.shape[1], linear.width):
                y[own] += F.linear(x[own], factors[0]) @ factors[1]
    return slices[0] if linear.activation is None else gated(slices[0], slices[1], linear.activation).to(x.dtype)
