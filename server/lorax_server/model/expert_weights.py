"""Fills a layer's stacked experts from a checkpoint, which has modules for each expert or tensors fused over all."""

from torch import Tensor

from lorax_server.model.checkpoint import Checkpoint
from lorax_server.model.quantised import ALL
from lorax_server.model.spec import FUSED_EXPERTS


def fill_gate_up(path: str, inner: slice, weight: Tensor, bias: Tensor | None, checkpoint: Checkpoint) -> None:
    experts, fused = checkpoint.spec.experts[path], f"{path}.{FUSED_EXPERTS[0]}"

    def halves(saved: Tensor) -> Tensor:
        """One expert's outputs, as its gate's and then its up's."""
        both = saved.unflatten(0, (-1, 2)).transpose(0, 1) if experts.inputs_first else saved.unflatten(0, (2, -1))
        return both[:, inner]

    each = weight.view(experts.count, 2, -1, weight.shape[1])
    if checkpoint.is_by_expert(path):
        checkpoint = checkpoint.keeping_files()
        for number, own in enumerate(each):
            for half, projection in zip(own, experts.expert.inputs, strict=True):
                half.copy_(checkpoint.weight(f"{path}.{number}.{projection.name}", inner))
    else:
        for own, saved in zip(each, checkpoint.weight(fused), strict=True):
            own.copy_(halves(saved.T if experts.inputs_first else saved))
    if bias is not None:
        for own, saved in zip(bias.view(experts.count, 2, -1), checkpoint.weight(f"{fused}_bias"), strict=True):
            own.copy_(halves(saved))


def fill_down(path: str, inner: slice, weight: Tensor, bias: Tensor | None, checkpoint: Checkpoint) -> None:
    """Of the shards that share the sum, only the first has the bias."""
    experts, fused = checkpoint.spec.experts[path], f"{path}.{FUSED_EXPERTS[1]}"
    each = weight.view(experts.count, -1, weight.shape[1])
    if checkpoint.is_by_expert(path):
        checkpoint = checkpoint.keeping_files()
        for number, own in enumerate(each):
            own.copy_(checkpoint.weight(f"{path}.{number}.{experts.expert.out.name}", ALL, inner))
    else:
        for own, saved in zip(each, checkpoint.weight(fused), strict=True):
            own.copy_((saved.T if experts.inputs_first else saved)[:, inner])
    if bias is not None:
        bias.copy_(checkpoint.weight(f"{fused}_bias").flatten() * (inner.start == 0))
