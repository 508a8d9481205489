"""A safetensors checkpoint, in one file or several, read by the names and shapes that the decoder uses."""

import math
from collections.abc import Callable
from copy import copy
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from lorax_server.errors import UserError
from lorax_server.model.files import weight_files
from lorax_server.model.fp8 import MADE_SCHEME, MadeFp8
from lorax_server.model.nf4 import BLOCK, MadeNf4, Nf4
from lorax_server.model.quantisation import BITSANDBYTES, Quantisation
from lorax_server.model.quantised import ALL, Awq, Fp8, Gptq, PackQuantized, SavedLinear
from lorax_server.model.safetensors_file import SafetensorsFile
from lorax_server.model.spec import ModelSpec
from lorax_server.model.tensor_names import (
    decoder_names,
    fused_names,
    has_weight,
    is_by_expert,
    is_headless,
    missing_tensor,
    refuse_leftovers,
)


class Checkpoint:
    """Safe on many threads. A file is mapped anew for each tensor, so what was read does not stay in memory."""

    def __init__(self, spec: ModelSpec, folder: Path) -> None:
        self.spec, self.folder = spec, folder
        self._map: Callable[[SafetensorsFile], memoryview] = SafetensorsFile.map
        self._saved: dict[str, tuple[SafetensorsFile, str]] = {}
        for file in map(SafetensorsFile, weight_files(folder, spec.names.needs)):
            self._saved |= {name: (file, saved) for name, saved in decoder_names(spec, file.entries).items()}
        # The embedding then stands in for the head, so that every kernel can run. The router lets nothing generate.
        self.headless = is_headless(spec, {name: saved for name, (_, saved) in self._saved.items()})

    def keeping_files(self) -> "Checkpoint":
        """A copy that maps each file once, for a reader of many small tensors."""
        keeping = copy(self)
        keeping._map = cache(SafetensorsFile.map)
        return keeping

    def is_by_expert(self, path: str) -> bool:
        return is_by_expert(self._saved, path)

    def has(self, path: str) -> bool:
        return has_weight(self._saved, path)

    def is_tied(self) -> bool:
        """Whether the head is the embedding. As in transformers, a saved head that differs from it counts."""
        tables = self.spec.names.embedding, self.spec.names.head
        if self.spec.tied_head and all(map(self.has, tables)):
            return torch.equal(*map(self.weight, tables))
        return self.spec.tied_head or self.headless

    def refuse_leftovers(self) -> None:
        read = self.keeping_files()._read
        refuse_leftovers(self.spec, self.folder, self._saved, is_zero=lambda name: not read(name).any())

    def quantised(self, path: str) -> SavedLinear | None:
        def read(suffix: str) -> Tensor | None:
            return self._read(f"{path}.{suffix}") if f"{path}.{suffix}" in self._saved else None

        scheme, shape = self.spec.quantisation, self.spec.shape(path)
        if self.spec.made == "nf4" and path in self.spec.linears:
            return MadeNf4(path, lambda _: self._dense(path), shape[0], shape[1], Quantisation(BITSANDBYTES))
        of_expert = path in self.spec.expert_shapes and path not in self.spec.bare
        if self.spec.made == "fp8" and (of_expert or path in self.spec.linears) and path not in self.spec.delicate:
            return MadeFp8(path, lambda _: self._dense(path), shape[0], shape[1], MADE_SCHEME)
        kind = scheme and len(shape) == 2 and _format_of(lambda suffix: f"{path}.{suffix}" in self._saved, scheme)
        return kind(path, read, shape[0], shape[1], scheme) if kind and scheme else None

    def fused_quantised(self, path: str) -> dict[str, Tensor]:
        """What is saved for a fused tensor of experts, by the words that `SavedLinear` reads. Empty if it is dense."""
        words = fused_names(self.spec, path)
        if not any(name in self._saved for name in words.keys() - {path}):
            return {}
        found, count = {}, self.spec.shape(path)[0]
        for name, word in words.items():
            if name not in self._saved:
                raise missing_tensor(self.folder, name)
            found[word] = tensor = self._read(name)
            if tensor.ndim < 3 or len(tensor) != count:
                raise UserError(
                    f"tensor {name} has shape {list(tensor.shape)}, which does not fit {count} experts; "
                    "use the config that was saved with these weights"
                )
        return found

    def weight(self, path: str, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        """Dense, with a linear's as `[outputs, inputs]`. A tied model may be saved under either name of its table."""
        tied = [self.spec.names.embedding, self.spec.names.head]
        if (self.spec.tied_head or self.headless) and path in tied and not self.has(path):
            path = tied[1 - tied.index(path)]
        if saved := self.quantised(path):
            # DoRA reads a few rows at a time. Where no block spans two rows, the others need not be quantised too.
            if self.spec.made and saved.inputs % BLOCK == 0:
                own = self._dense(path)[rows]
                saved, rows = type(saved)(path, lambda _: own, len(own), saved.inputs, saved.scheme), ALL
            return saved.dense(rows, columns)
        tensor = self._dense(path)
        return tensor[(rows, columns)[: tensor.ndim]]

    def _dense(self, path: str) -> Tensor:
        name, shape = path if path in self.spec.bare else f"{path}.weight", self.spec.shape(path)
        transposed = self.spec.saved_transposed and path in self.spec.linears
        return self._floats(name, shape[::-1]).T if transposed else self._floats(name, shape)

    def kv_scales(self, attention: str) -> list[float]:
        """Those that were calibrated for FP8 keys and values, or else 1. Of scales by head, the largest serves all."""

        def scale(kind: str) -> float:
            own = f"{kind}_scale", f"{kind}_proj.{kind}_scale", f"{kind}_proj.output_scale", "kv_scale"
            saved = (float(self._read(name).max()) for it in own if (name := f"{attention}.{it}") in self._saved)
            return next((it for it in saved if 0 < it < math.inf), 1.0)

        return [scale("k"), scale("v")]

    def bias(self, path: str) -> Tensor:
        return self._floats(f"{path}.bias", self.spec.shapes[path][:1])

    def _floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._saved:
            raise missing_tensor(self.folder, name)
        tensor = self._read(name)
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise UserError(f"tensor {name} is {tensor.dtype}, with no scale; use the config that was saved with it")
        if tensor.shape != shape:
            raise UserError(
                f"tensor {name} has shape {list(tensor.shape)}, but the model's config.json implies {list(shape)}; "
                "use the config that was saved with these weights"
            )
        return tensor

    def _read(self, name: str) -> Tensor:
        file, saved = self._saved[name]
        return file.tensor(saved, self._map(file))


def _format_of(has: Callable[[str], bool], scheme: Quantisation) -> type[SavedLinear] | None:
    """`None` for a module that was left as it was."""
    if has("qweight"):
        return Awq if scheme.method == "awq" else Gptq
    if has("weight_quant_state"):
        return Nf4
    if has("weight_packed"):
        return PackQuantized
    return Fp8 if has("weight_scale") or has("weight_scale_inv") else None
