"""What FP8 does to a real model's perplexity. It runs the decoder on the CPU, with the reference kernels."""

import argparse
import math
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from lorax_server.kernels.reference.cpu import CpuKernels
from lorax_server.layout.batch import BatchLayout, Limits
from lorax_server.layout.pages import Pool
from lorax_server.layout.plan import Chunks, Resident, Slots
from lorax_server.layout.writer import write_batch
from lorax_server.model.checkpoint import Checkpoint
from lorax_server.model.config import read_spec
from lorax_server.model.decoder import Decoder, State
from lorax_server.model.sharding import Sharding
from lorax_server.model.weights import Weights

DTYPE, CPU = torch.float32, torch.device("cpu")
# Whether the weights, the linears' inputs, and the KV are FP8.
VARIANTS = {
    "unquantised": (False, False, False),
    "FP8 weights": (True, False, False),
    "FP8 weights and activations": (True, True, False),
    "FP8 KV": (False, False, True),
    "all three": (True, True, True),
}


def perplexity(folder: Path, texts: torch.Tensor, fp8_weights: bool, fp8_inputs: bool, fp8_kv: bool) -> float:
    """`texts` are rows of tokens, each scored by itself."""
    spec = replace(read_spec(folder), made="fp8" if fp8_weights else None, kv_per_element=DTYPE.itemsize**fp8_kv)
    length = texts.shape[1]
    weights = Weights(Sharding(spec), DTYPE, CPU, length, Checkpoint(spec, folder), fp8_inputs)
    weights.load(lambda *_: None)
    limits = Limits(length, 1, 1, length, len(spec.modules), spec.pages, DTYPE)
    slots, pages = Slots(limits), 0
    slots.prompt_tokens[0] = length
    for table in slots.pages:
        table[0] = np.arange(pages, pages := pages + table.shape[1])
    last_tokens, hidden = torch.zeros(1, dtype=torch.int32), torch.empty(length, spec.hidden)
    state = State(Pool.empty(pages, spec.pages, DTYPE, CPU), last_tokens, hidden)

    decoder, layout, zero, losses = Decoder(weights, CpuKernels()), BatchLayout(length, limits), np.zeros(1, int), []
    for tokens in texts:
        base = [Resident.base(limits.modules, spec.vocab)]
        chunks = Chunks(zero, zero, zero + length, zero, zero - 1, zero, tokens.numpy(), base)
        write_batch(buffer := np.zeros(layout.size, np.int32), layout, chunks, slots)
        decoder.forward(layout.batch(torch.from_numpy(buffer), chunks.shape(slots)), state)
        logits = decoder.logits(torch.arange(length - 1)[:, None], state, None)[:, : spec.vocab]
        losses.append(float(F.cross_entropy(logits, tokens[1:])))
    return math.exp(np.mean(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id")
    parser.add_argument("--texts", type=int, default=12, help="passages of Python's language reference (default: 12)")
    parser.add_argument("--tokens", type=int, default=512, help="in each (default: 512)")
    options = parser.parse_args()
    folder = Path(snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    encode = AutoTokenizer.from_pretrained(folder).encode
    passages = (encode(" ".join(text.split()), truncation=True, max_length=options.tokens) for text in topics.values())
    texts = torch.tensor([tokens for tokens in passages if len(tokens) == options.tokens][: options.texts])
    for name, variant in VARIANTS.items():
        print(f"{name:28} {perplexity(folder, texts, *variant):.3f}", flush=True)


if __name__ == "__main__":
    main()
