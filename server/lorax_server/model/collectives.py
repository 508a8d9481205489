"""What the shards of a tensor-parallel model exchange. With one shard, nothing."""

from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Collectives:
    shards: int = 1

    def sum(self, partial: Tensor) -> Tensor:
        """The same bits on every shard, and in a step of any size."""
        if self.shards <= 2:  # two numbers have one sum
            return self.exact_sum(partial)
        # An all-reduce's order of summation follows the size of the message.
        first, *others = self.gather(partial)
        total = first.float()
        for other in others:
            total += other
        return total.to(partial.dtype)

    def mean(self, own: Tensor) -> Tensor:
        return own if self.shards == 1 else self.sum(own) / self.shards

    def exact_sum(self, partial: Tensor) -> Tensor:
        """In place, for a sum whose order does not matter."""
        if self.shards > 1:
            dist.all_reduce(partial)
        return partial

    def gather(self, own: Tensor) -> Tensor:
        """`[shards, *own.shape]`"""
        gathered = own.new_empty(self.shards, *own.shape)
        dist.all_gather_into_tensor(gathered.flatten(0, 1), own.contiguous())
        return gathered
