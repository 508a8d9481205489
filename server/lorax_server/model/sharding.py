"""Tensor parallelism: what of each weight a shard holds.

Mixers are cut by heads, and the MLP and each expert by their inner features. So a sublayer's first linears are cut
along their outputs, and its last along its inputs, which leaves each shard a partial sum. The vocabulary layers are cut
by token. Every shard has all of a router.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lorax_server.errors import UserError
from lorax_server.model.layers import Split
from lorax_server.model.spec import ModelSpec


class Cut(NamedTuple):
    """Of a saved module's weight, as `[outputs, inputs]`."""

    rows: slice
    columns: slice
    adds_bias: bool = True  # of the shards that share a sum, only the first does


@dataclass(frozen=True)
class Sharding:
    """Shard `index` of `count`."""

    whole: ModelSpec
    index: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        if self.count == 1:
            return
        cut = {it for layer in self.whole.layers for it in layer.all_projections if it.split is not Split.NONE}
        if uneven := sorted((it.pieces, it.name) for it in cut if not it.divides(self.count)):
            most = min(it.pieces for it in cut if it.split is not Split.KEYS)
            counts = [str(count) for count in range(1, most + 1) if all(it.divides(count) for it in cut)]
            raise UserError(
                f"the model's {uneven[0][1]} has {uneven[0][0]} heads or features, which {self.count} shards cannot "
                f"share; set `--num-shard` to one of {', '.join(counts)}"
            )

    @cached_property
    def spec(self) -> ModelSpec:
        """The model as this shard runs it."""
        return self.whole if self.count == 1 else self.whole.sharded(self.count)

    def span(self, whole: int, own: int, start: int = 0) -> slice:
        """This shard's `own` features of `whole`. If they exceed an even share, its neighbours have the same ones."""
        start += own * (self.index * (whole // own) // self.count)
        return slice(start, start + own)

    def cut(self, module: int) -> Cut:
        whole, own = self.whole.modules[module], self.spec.modules[module]
        start = sum(it.outputs for number, it in self.whole.linears[whole.name].items() if number < module)
        columns = self.span(whole.inputs, own.inputs)
        return Cut(self.span(whole.outputs, own.outputs, start), columns, columns.start == 0)

    def expert_features(self, path: str) -> slice:
        """This shard's inner features of each of the experts at `path`."""
        return self.span(*(spec.experts[path].expert.out.inputs for spec in (self.whole, self.spec)))

    def vector(self, path: str) -> slice:
        return self.span(self.whole.vectors[path], self.spec.vectors[path])

    @property
    def tokens(self) -> slice:
        """The last shard's may run past the vocabulary."""
        each = -(-self.whole.vocab // self.count)
        return slice(self.index * each, (self.index + 1) * each)
