"""A tiny base, adapter folders for it, and a reader of packed adapters that shares no code with the writer."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import grpc
import pytest
import torch
from safetensors.torch import save, save_file

from lorax_server.adapters.packed_file import PackedAdapter
from lorax_server.pb import loader_pb2 as pb

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
# Widths that are not multiples of a tile's.
BASE_CONFIG = {
    "model_type": "llama",
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 8,
    "tie_word_embeddings": True,
}
TOKENIZER = {"added_tokens": [{"id": 7, "content": "</s>"}], "model": {"vocab": {str(i): i for i in range(7)}}}
EMBEDDING = torch.linspace(-1, 1, 8 * 96).view(8, 96)
# Only those that some adapter in these tests needs.
BASE_WEIGHTS = {
    "model.embed_tokens.weight": EMBEDDING,
    "model.norm.weight": torch.ones(96),
    "model.layers.0.self_attn.q_proj.weight": torch.eye(96),
}
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def base_files(**config) -> dict[str, bytes]:
    return {
        "config.json": json.dumps(BASE_CONFIG | config).encode(),
        "tokenizer.json": json.dumps(TOKENIZER).encode(),
        "model.safetensors": save(BASE_WEIGHTS),
    }


def write_files(folder: Path, files: dict[str, bytes]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def lora(module=Q, rank=4, inputs=96, outputs=96, seed=0) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return {
        f"{module}.lora_A.weight": torch.randn(rank, inputs, generator=generator),
        f"{module}.lora_B.weight": torch.randn(outputs, rank, generator=generator),
    }


def adapter_files(seed=0, prefix="") -> dict[str, bytes]:
    config = json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8}).encode()
    return {prefix + CONFIG: config, prefix + WEIGHTS: save(lora(seed=seed))}


def write_adapter(folder: Path, tensors=None, **config) -> Path:
    write_files(folder, {CONFIG: json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8} | config).encode()})
    save_file(lora() if tensors is None else tensors, folder / WEIGHTS)
    return folder


def read_factors(path, spec, dtype=torch.float32) -> dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]]:
    """Each module's padded A and B, put together tile by tile as tiles.py describes."""
    with PackedAdapter(path) as packed:
        data = bytearray(packed.pages * packed.page_bytes)
        for page in range(packed.pages):
            packed.read_page(page, memoryview(data)[page * packed.page_bytes :])
        directory = packed.directory.strips.reshape(len(spec.layers), -1, 6).tolist()
    tiles = torch.frombuffer(data, dtype=dtype).view(-1, 16, 64)

    def factor(count, first, last, quarters, features):
        across = -(-features // 64)
        starts = [*range(first, first + (count - 1) * across, across), last]
        *whole, shared = (torch.cat(list(tiles[start : start + across]), 1) for start in starts)
        own = shared[[row for row in range(16) if quarters >> row // 4 & 1]]
        return torch.cat([*whole, own, own.new_zeros(16 - len(own), across * 64)])

    return {
        (layer, index): (
            factor(count, a, last_a, quarters, it.inputs),
            factor(count, b, last_b, quarters, it.outputs).T,
        )
        for layer, row in enumerate(directory)
        for index, (count, a, b, last_a, last_b, quarters) in enumerate(row)
        if count and (it := spec.layers[0].projections[index])
    }


@dataclass
class Client:
    """Calls a loader over its socket."""

    stub: object
    base: Path
    cache_dir: Path
    hub_cache: Path

    def configure(self, **settings) -> "Client":
        defaults = {"model_path": str(self.base), "cache_dir": str(self.cache_dir), "hub_cache": str(self.hub_cache)}
        self.stub.Configure(pb.ConfigureRequest(**defaults | {"dtype": "float32"} | settings))
        return self

    def resolve(self, adapter, source="local", **fields) -> pb.ResolvedAdapter:
        return self.stub.Resolve(pb.ResolveRequest(id=str(adapter), source=source, **fields), timeout=60)

    def fetch(self, model, **fields) -> list[pb.FetchModelEvent]:
        request = pb.FetchModelRequest(model_id=str(model), hub_cache=str(self.hub_cache), **fields)
        return list(self.stub.FetchModel(request, timeout=120))


def refusal(call, *arguments, code=grpc.StatusCode.FAILED_PRECONDITION, **fields) -> str:
    """The error's message without the adapter's id, in which a test might find its words by chance."""
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **fields)
    assert raised.value.code() == code, raised.value.details()
    message, named = re.subn(r"^adapter '.*?': ", "", raised.value.details())
    assert named == (call.__name__ == "resolve")
    return message
