"""A shard's cut of an adapter, made as its base's is (`model/sharding.py`), so that adapters add no collective.

Where a linear is cut along its outputs, so is B. Where it is cut along its inputs, so is A, and the shard's LoRA term
is a partial sum like its base GEMM. Every shard has all of the other factor, and of the vocabulary layers' extras.
"""

from dataclasses import replace

import torch
from torch import Tensor

from lorax_server.adapters.adapter import Adapter, ExpertFactors, Factors, LazyStack, Stack
from lorax_server.model.sharding import Cut, Sharding


def shard_of(adapter: Adapter, sharding: Sharding) -> Adapter:
    if sharding.count == 1:
        return adapter
    whole, factors, vectors = sharding.whole, dict(adapter.factors), dict(adapter.vectors)
    for path, modules in whole.linears.items():
        cuts = [sharding.cut(module) for module in modules]
        if pair := factors.get(path):
            factors[path] = Factors(pair.a[:, cuts[0].columns], _outputs(pair.b, cuts), pair.scale)
        if path in vectors:
            gain, shift = (None if vector is None else _outputs(vector, cuts) for vector in vectors[path])
            vectors[path] = gain, None if shift is None else shift * cuts[0].adds_bias
    for path in factors.keys() & whole.aliases.keys():
        outputs = (spec.modules[whole.aliases[path]].outputs for spec in (whole, sharding.spec))
        factors[path] = replace(factors[path], b=factors[path].b[sharding.span(*outputs)])
    for path in vectors.keys() & whole.vectors.keys():
        weight, bias = (None if vector is None else vector[sharding.vector(path)] for vector in vectors[path])
        vectors[path] = weight, bias
    experts = {path: _of_experts(own, sharding.expert_features(path)) for path, own in adapter.experts.items()}
    return replace(adapter, factors=factors, vectors=vectors, experts=experts)


def _of_experts(factors: ExpertFactors, inner: slice) -> ExpertFactors:
    def cut(stack: Stack, axis: int) -> Stack:
        shape = *stack.shape[:axis], inner.stop - inner.start, *stack.shape[axis + 1 :]
        return LazyStack(shape, lambda experts: stack[experts].narrow(axis, inner.start, shape[axis]))

    *inputs, down = factors
    return *(it and replace(it, b=cut(it.b, 1)) for it in inputs), down and replace(down, a=cut(down.a, 2))


def _outputs(tensor: Tensor, cuts: list[Cut]) -> Tensor:
    return tensor[cuts[0].rows] if len(cuts) == 1 else torch.cat([tensor[cut.rows] for cut in cuts])
