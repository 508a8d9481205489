"""An adapter once it is checked against the base: what it changes, by module path, however it was saved."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from lorax_server.pb.loader_pb2 import Head


@dataclass(frozen=True)
class Factors:
    """One module's update, `scale * b @ a`. An embedding's inputs are the tokens."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float = 1.0

    @property
    def rank(self) -> int:
        return self.a.shape[-2]


@dataclass(frozen=True, eq=False)
class LazyStack:
    """Stands in for a tensor of all the experts, and puts together only those that are asked for.

    Such a tensor would be one more copy of an adapter that may take gigabytes.
    """

    shape: tuple[int, ...]
    read: Callable[[slice], Tensor]

    def __getitem__(self, experts: slice) -> Tensor:
        return self.read(experts)


Stack = Tensor | LazyStack


@dataclass(frozen=True)
class ExpertPair:
    """The `Factors` of one projection of a layer's experts. A first axis of 1 is a factor that they all share."""

    a: Stack  # [experts or 1, rank, inputs]
    b: Stack  # [experts or 1, outputs, rank]
    scale: float = 1.0

    @property
    def rank(self) -> int:
        return self.a.shape[1]


@dataclass(frozen=True)
class Rows:
    """Stand in for rows of a vocabulary layer, or extend it."""

    ids: Tensor  # [count], rising
    values: Tensor  # [count, hidden]


ExpertFactors = tuple[ExpertPair | None, ...]  # of gate, up and down. Gate and up may have the very same A
Vectors = tuple[Tensor | None, Tensor | None]  # FIRST and SECOND of `extras.py`


@dataclass(frozen=True)
class Adapter:
    factors: dict[str, Factors]
    vocab: int
    vectors: dict[str, Vectors] = field(default_factory=dict)
    rows: dict[str, Rows] = field(default_factory=dict)
    features: tuple[str, ...] = ()  # what it uses that factors do not express, in PEFT's words, such as "use_dora"
    added_tokens: dict[int, str] = field(default_factory=dict)  # those that the base's tokenizer lacks
    text: dict[str, bytes] = field(default_factory=dict)  # its tokenizer and template files that are not the base's
    base_model_name: str | None = None  # as its config gives it, which need not be the base that is served
    experts: dict[str, ExpertFactors] = field(default_factory=dict)  # by the paths of `ModelSpec.experts`
    head: Head = field(default_factory=Head)

    @property
    def rank(self) -> int:
        of_experts = (pair.rank for own in self.experts.values() for pair in own if pair)
        return max((*(pair.rank for pair in self.factors.values()), *of_experts), default=0)
