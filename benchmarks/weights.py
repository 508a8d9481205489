"""Writes random models and adapters. `Workspace.make` runs this, with its order on standard input.

Numbers are drawn on the GPU where there is one and streamed into many files at once, so the disk sets the pace.
That is why the safetensors header is written here: the library wants a whole file's tensors in memory first.
"""

import copy
import hashlib
import json
import math
import os
import re
import shutil
import sys
import threading
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path

import torch
import transformers
from reference import Adapter, Workspace
from shapes import AWQ, SHAPES, Shape, model_config

CHUNK_ELEMENTS = 2**23
ELEMENT_BYTES = 2
CODE_STD = 6.5  # of one random code less another
FP4_STD = 2.93  # of a random e2m1 code
FP8_STD = 50  # of the e4m3 codes, whose largest is 448
THOUGHT = ["<think>", "</think>"]  # the last tokens of the vocabulary
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]


class Kind(Enum):
    """What a tensor holds. A file has them in this order."""

    CODES = "qweight", "qzeros"  # random bits, as int32
    BLOCKS = ("_blocks",)  # MXFP4's: random bits, as bytes
    EXPONENTS = ("_scales",)
    NORMAL = ()
    SCALES = ("scales",)
    FP8_SCALES = ("weight_scale",)
    FP8 = ("weight",)  # only beside its scales

    @classmethod
    def of(cls, name: str, names: Container[str]) -> "Kind":
        kind = next((kind for kind in cls if name.endswith(kind.value)), cls.NORMAL)
        return cls.NORMAL if kind is cls.FP8 and f"{name}_scale" not in names else kind

    @property
    def dtype(self) -> tuple[str, int]:
        """Its name in a header, and its bytes."""
        others = {Kind.CODES: ("I32", 4), Kind.BLOCKS: ("U8", 1), Kind.EXPONENTS: ("U8", 1), Kind.FP8: ("F8_E4M3", 1)}
        return others.get(self, ("BF16", 2))


@dataclass(frozen=True)
class WeightFile:
    """Its matrices, quantised or not, have deviation `std`."""

    path: Path
    tensors: dict[str, tuple[int, ...]]
    std: float
    given: dict[str, torch.Tensor] = field(default_factory=dict)  # small ones that are not drawn, and come last

    def sizes(self, kind: Kind) -> dict[str, int]:
        """In bytes."""
        each, tensors = kind.dtype[1], self.tensors
        return {name: math.prod(shape) * each for name, shape in tensors.items() if Kind.of(name, tensors) is kind}

    @property
    def size(self) -> int:
        return sum(sum(self.sizes(kind).values()) for kind in Kind) + sum(it.nbytes for it in self.given.values())

    def header(self) -> bytes:
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        start = 0
        for kind in Kind:
            for name, size in self.sizes(kind).items():
                dtype = kind.dtype[0]
                entries[name] = {"dtype": dtype, "shape": self.tensors[name], "data_offsets": [start, start + size]}
                start += size
        for name, tensor in self.given.items():
            entries[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [start, start + tensor.nbytes]}
            start += tensor.nbytes
        text = json.dumps(entries).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text


def seed_of(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "little")


class Writer:
    def __init__(self) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.thread = threading.local()

    def write(self, file: WeightFile) -> None:
        if not hasattr(self.thread, "buffer"):
            self.thread.buffer = torch.empty(CHUNK_ELEMENTS, dtype=torch.bfloat16, pin_memory=self.device == "cuda")
        generator = torch.Generator(self.device).manual_seed(seed_of(f"{file.path.parent.name}/{file.path.name}"))
        with file.path.open("wb") as out:
            out.write(file.header())
            for kind in Kind:
                elements = sum(file.sizes(kind).values()) // ELEMENT_BYTES
                for start in range(0, elements, CHUNK_ELEMENTS):
                    chunk = self.thread.buffer[: min(CHUNK_ELEMENTS, elements - start)]
                    drawn = torch.empty(len(chunk), dtype=torch.bfloat16, device=self.device)
                    if kind is Kind.NORMAL:
                        drawn.normal_(0, file.std, generator=generator)
                    elif kind in (Kind.CODES, Kind.BLOCKS):
                        drawn.view(torch.uint8).random_(generator=generator)
                    elif kind is Kind.EXPONENTS:
                        drawn.view(torch.uint8).fill_(127 + round(math.log2(file.std / FP4_STD)))
                    elif kind is Kind.FP8:
                        codes = drawn.new_empty(2 * len(chunk)).normal_(0, FP8_STD, generator=generator)
                        drawn = codes.to(torch.float8_e4m3fn).view(torch.bfloat16)
                    else:
                        drawn.fill_(file.std / (FP8_STD if kind is Kind.FP8_SCALES else CODE_STD))
                    out.write(chunk.copy_(drawn).view(torch.uint8).numpy().data)
            for tensor in file.given.values():
                out.write(tensor.flatten().view(torch.uint8).numpy().data)


def empty_model(shape: Shape) -> torch.nn.Module:
    """It has the names and the shapes of the tensors, and no memory."""
    config = {name: value for name, value in model_config(shape).items() if name != "quantization_config"}
    with torch.device("meta"):
        model: torch.nn.Module = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**copy.deepcopy(config))
        )
    return model


def projections(shape: Shape, model: torch.nn.Module) -> dict[str, tuple[int, ...]]:
    """Each expert counts as three linears."""
    found: dict[str, tuple[int, ...]] = {}
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and ".layers." in path:
            found[path] = tuple(module.weight.shape)
        elif path.endswith(".experts"):
            widths = shape.family.get("moe_intermediate_size", shape.mlp), shape.hidden
            each = {"gate_proj": widths, "up_proj": widths, "down_proj": widths[::-1]}
            found |= {f"{path}.{n}.{name}": size for n in range(shape.experts[0]) for name, size in each.items()}
    return found


def expert_tensors(shape: Shape, name: str, size: torch.Size) -> dict[str, tuple[int, ...]]:
    """One of transformers' fused tensors, as its family is published."""
    count, *widths = size
    if shape.mxfp4:
        inputs, outputs = widths
        return {f"{name}_blocks": (count, outputs, inputs // 32, 16), f"{name}_scales": (count, outputs, inputs // 32)}
    if shape.family["model_type"] != "qwen3_moe":
        return {name: tuple(size)}
    path, _, fused = name.rpartition(".")
    parts = ("gate_proj", "up_proj") if fused == "gate_up_proj" else (fused,)
    return {f"{path}.{n}.{part}.weight": (widths[0] // len(parts), widths[1]) for n in range(count) for part in parts}


def awq_tensors(path: str, outputs: int, inputs: int) -> dict[str, tuple[int, ...]]:
    groups = inputs // AWQ["group_size"]
    parts = {"qweight": (inputs, outputs // 8), "qzeros": (groups, outputs // 8), "scales": (groups, outputs)}
    return {f"{path}.{name}": size for name, size in parts.items()}


def small_tensor(name: str, size: torch.Size, shape: Shape) -> torch.Tensor:
    """What is not a matrix gets values that keep the activations near unit size."""
    config = model_config(shape)
    family, generator = config["model_type"], torch.Generator().manual_seed(seed_of(name))
    if name.endswith("conv1d.weight"):
        return torch.randn(size, generator=generator) * size[-1] ** -0.5
    if name.endswith("A_log"):  # some heads forget at once, others over hundreds of tokens
        return torch.linspace(-4, 1, size[0])
    if name.endswith("dt_bias"):
        return torch.full(size, -2.0)
    if name.endswith((".bias", "sinks")):
        return torch.randn(size, generator=generator) * shape.std
    if name.endswith("layer_scalar"):
        return torch.full(size, 0.9)
    if not name.endswith("norm.weight"):
        sys.exit(f"{name} is of no kind that `small_tensor` in weights.py knows; add it there")
    gains = torch.ones(size)
    if name == "model.norm.weight" and config["tie_word_embeddings"]:
        gains[::2] = -1  # or a tied head would always answer with its input token
    elif name.endswith("q_norm.weight") and family == "gemma4_text":
        gains *= size[0] ** -0.5  # its attention has no scale of its own
    adds_one = family in ("gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text") and ".linear_attn." not in name
    return gains - 1 if adds_one else gains


def plan_model(shape: Shape, model: torch.nn.Module, folder: Path) -> list[WeightFile]:
    """Writes the small files, and returns the large ones: the embedding, what else is outside the layers, and each."""
    count, quantised = shape.layers + 2, projections(shape, model) if shape.awq or shape.fp8 else {}
    files = [WeightFile(folder / f"model-{n + 1:05}-of-{count:05}.safetensors", {}, shape.std) for n in range(count)]
    if shape.experts[0]:  # a token then outweighs its context, which keeps the requests' routing apart
        files[0] = replace(files[0], std=1.0)
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and model_config(shape)["tie_word_embeddings"]:
            continue
        layer, path = re.search(r"\.layers\.(\d+)\.", name), name.removesuffix(".weight")
        file = files[2 + int(layer[1]) if layer else 0 if path.endswith("embed_tokens") else 1]
        if path in quantised and shape.fp8:
            file.tensors.update({name: quantised[path], f"{name}_scale": (quantised[path][0], 1)})
        elif path in quantised:
            file.tensors.update(awq_tensors(path, *quantised[path]))
        elif tensor.ndim == 3 and ".experts." in name:
            file.tensors.update(expert_tensors(shape, name, tensor.shape))
        elif tensor.ndim == 2:
            file.tensors[name] = tuple(tensor.shape)
        else:
            file.given[name] = small_tensor(name, tensor.shape, shape).bfloat16()
    index = {
        "metadata": {"total_size": sum(file.size for file in files)},
        "weight_map": {name: file.path.name for file in files for name in (*file.tensors, *file.given)},
    }
    roles = dict(zip(("unk_token", "bos_token", "eos_token"), SPECIAL_TOKENS, strict=True))
    write_json(folder / "model.safetensors.index.json", index)
    write_json(folder / "config.json", model_config(shape))
    write_json(folder / "tokenizer.json", tokenizer(shape.vocab))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **roles})
    (folder / "chat_template.jinja").write_text("{% for it in messages %}{{ it.content }} {% endfor %}<think>")
    return files


def tokenizer(vocab: int) -> dict[str, object]:
    """Every id is a word, so whatever the model samples is detokenised and sent. The first few can spell JSON."""
    words = SPECIAL_TOKENS + [chr(letter) for letter in range(ord(" "), ord("~") + 1)]
    words += [f"w{token}" for token in range(len(words), vocab - len(THOUGHT))] + THOUGHT
    switches = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    added = [*enumerate(SPECIAL_TOKENS), *enumerate(THOUGHT, vocab - len(THOUGHT))]
    return {
        "version": "1.0",
        "added_tokens": [{"id": token, "content": text, **switches} for token, text in added],
        "pre_tokenizer": {"type": "Whitespace"},
        "decoder": {"type": "Fuse"},
        "model": {"type": "WordLevel", "unk_token": "<unk>", "vocab": {text: i for i, text in enumerate(words)}},
    }


def plan_adapter(workspace: Workspace, adapter: Adapter, folder: Path) -> WeightFile:
    tensors: dict[str, tuple[int, ...]] = {}
    adapted = workspace.projections(adapter.targets)
    for path, (outputs, inputs) in adapted.items():
        tensors[f"base_model.model.{path}.lora_A.weight"] = (adapter.rank, inputs)
        tensors[f"base_model.model.{path}.lora_B.weight"] = (outputs, adapter.rank)
    targets = list(dict.fromkeys(path.rpartition(".")[2] for path in adapted))
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none", "target_modules": targets}
    write_json(folder / "adapter_config.json", {**config, "r": adapter.rank, "lora_alpha": adapter.rank})
    return WeightFile(folder / "adapter_model.safetensors", tensors, workspace.shape.std / 2)


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def make(workspace: Workspace, model: bool, adapters: list[Adapter]) -> None:
    # Folders move into place only when they are whole, so an interrupted run leaves nothing to be reused.
    staging = workspace.root / "unfinished"
    shutil.rmtree(staging, ignore_errors=True)
    empty = empty_model(workspace.shape)
    write_json(workspace.projections_file, projections(workspace.shape, empty))
    files = [plan_adapter(workspace, adapter, staging / adapter.name) for adapter in adapters]
    folders = [workspace.folder(adapter) for adapter in adapters]
    if model:
        files += plan_model(workspace.shape, empty, staging / workspace.model_folder.name)
        folders.append(workspace.model_folder)
    needed, free = sum(file.size for file in files), shutil.disk_usage(workspace.root).free
    if needed > free:
        sys.exit(f"{workspace.root} has {free / 1e9:.1f} GB free and needs {needed / 1e9:.1f}; choose another --work")
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        list(pool.map(Writer().write, sorted(files, key=lambda file: -file.size)))
    for folder in folders:
        (staging / folder.name).rename(folder)
    shutil.rmtree(staging, ignore_errors=True)


if __name__ == "__main__":
    order = json.load(sys.stdin)
    torch.set_num_threads(1)
    make(
        Workspace(Path(order["root"]), SHAPES[order["shape"]]),
        order["model"],
        [Adapter(adapter["name"], adapter["rank"], tuple(adapter["targets"])) for adapter in order["adapters"]],
    )
