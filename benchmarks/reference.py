"""The reference adapters, as plain data, and where they and a shape's model lie in a work folder."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from shapes import SHAPES, Shape

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
DELTA_NET = ("in_proj_qkv", "in_proj_z", "out_proj")
ALL_PROJECTIONS = (*ATTENTION, *DELTA_NET, "gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Adapter:
    """The name seeds the weights, so no two are equal."""

    name: str
    rank: int
    targets: tuple[str, ...] = ALL_PROJECTIONS  # those of them that the model has


RANK_16 = [Adapter(f"r16-{index}", 16) for index in range(32)]
RANK_256 = Adapter("r256-0", 256)
MIXES: dict[str, list[Adapter]] = {
    "none": [],
    "1xr16": RANK_16[:1],
    "1xr256": [RANK_256],
    "8xr16": RANK_16[:8],
    "32xr16": RANK_16,
    "mixed": [
        Adapter("r8-0", 8),
        Adapter("r8-1", 8),
        *RANK_16[:2],
        *(Adapter(f"r{rank}-0", rank) for rank in (32, 64, 128)),
        RANK_256,
    ],
}
EVERY_MIX = list(dict.fromkeys(adapter for mix in MIXES.values() for adapter in mix))
DENSE_MIXES, EXPERT_MIXES = [mix for mix in MIXES if mix != "8xr16"], ["none", "1xr16", "8xr16"]
# In place of `mixed`, since a rank of 256 on every expert takes 13 GB.
MIXED_ON_EXPERTS = [
    *(Adapter(f"r{rank}-0", rank) for rank in (1, 4, 8, 24)),
    Adapter("attention-0", 64, ATTENTION),
    Adapter("down-0", 32, ("down_proj",)),
    *RANK_16[:2],
]


@dataclass(frozen=True)
class Workspace:
    """One shape's files. What is there already is reused."""

    root: Path
    shape: Shape

    @staticmethod
    def add_options(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--shape", choices=SHAPES, default="llama3-8b", help="the tiny ones run on a CPU")
        parser.add_argument(
            "--work",
            type=Path,
            default=Path(tempfile.gettempdir()) / "lorax-benchmark",
            help="folder for weights and the disk cache, kept between runs (default: %(default)s)",
        )

    @classmethod
    def from_options(cls, options: argparse.Namespace) -> "Workspace":
        return cls(options.work.resolve() / options.shape, SHAPES[options.shape])

    @property
    def plain(self) -> "Workspace":
        """That of the same model in 16 bits, or this one."""
        return Workspace(self.root.with_name(self.shape.plain), SHAPES[self.shape.plain]) if self.shape.plain else self

    @property
    def model_folder(self) -> Path:
        return (self.plain if self.shape.quantize else self).root / "model"

    @property
    def model_id(self) -> str:
        return self.shape.hub_id or str(self.model_folder)

    @property
    def adapter_root(self) -> Path:
        return self.plain.root / "adapters"

    @property
    def projections_file(self) -> Path:
        return self.root / "projections.json"

    def projections(self, targets: Sequence[str] = ALL_PROJECTIONS) -> dict[str, list[int]]:
        """The outputs and inputs of each, by its path."""
        every = json.loads(self.projections_file.read_text())
        return {path: widths for path, widths in every.items() if path.rpartition(".")[2] in targets}

    def elements(self, adapter: Adapter) -> int:
        return adapter.rank * sum(map(sum, self.projections(adapter.targets).values()))

    def arithmetic(self, adapter: Adapter | None) -> float:
        """The multiplications for one token: of an adapter, or of the projections that adapters target."""
        experts, top_k = self.shape.experts
        return sum(
            (adapter.rank * (outputs + inputs) if adapter else outputs * inputs)
            * (top_k / experts if ".experts." in path else 1)
            for path, (outputs, inputs) in self.projections(adapter.targets if adapter else ALL_PROJECTIONS).items()
        )

    @property
    def mixed(self) -> list[Adapter]:
        """Eight adapters of unlike sizes."""
        return MIXED_ON_EXPERTS if self.shape.experts[0] else MIXES["mixed"]

    def folder(self, adapter: Adapter) -> Path:
        return self.adapter_root / adapter.name

    def id(self, adapter: Adapter | None) -> str | None:
        """What requests call it. None is the base model."""
        return str(self.folder(adapter)) if adapter else None

    def ids(self, adapters: Iterable[Adapter]) -> list[str]:
        return [str(self.folder(adapter)) for adapter in adapters]

    def make(self, adapters: Iterable[Adapter]) -> None:
        """Writes what is missing, in another process, so that the GPU is free again when the server starts."""
        for folder in (self.root, self.adapter_root):
            folder.mkdir(parents=True, exist_ok=True)
        missing = [adapter for adapter in dict.fromkeys(adapters) if not self.folder(adapter).exists()]
        model = not self.shape.hub_id and not self.model_folder.exists()
        if not model and not missing and self.projections_file.exists():
            return
        print(f"Making {'the model and ' * model}{len(missing)} adapters in {self.root}", flush=True)
        began = time.perf_counter()
        order = {"root": str(self.root), "shape": self.shape.name, "model": model}
        order["adapters"] = [asdict(adapter) for adapter in missing]
        maker = [sys.executable, str(Path(__file__).with_name("weights.py"))]
        if subprocess.run(maker, input=json.dumps(order), text=True).returncode:
            sys.exit("The weights could not be made; the cause is above.")
        print(f"Made in {time.perf_counter() - began:.1f} s", flush=True)
