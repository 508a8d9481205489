"""A pool with random adapters in scattered pages, and batches over it. Every other element of the pool is NaN."""

import random
from dataclasses import replace

import numpy as np
import torch

from lorax_server.adapters.adapter import Adapter, Factors, Rows
from lorax_server.adapters.packing import Layout
from lorax_server.kernels.batch import BatchLayout, Limits, max_cells
from lorax_server.kernels.operands import Pool
from lorax_server.kernels.packed import Packed
from lorax_server.kernels.plan import Chunks, Resident, Slots, write_batch
from lorax_server.model.decoder import layer_heads
from lorax_server.model.parts import Part
from lorax_server.model.spec import Attention, ModelSpec, Names, Projection, Rope
from lorax_server.model.weights import Weights
from lorax_server.shard.residents import resident_in


def rope(turned, theta=1e4):
    return Rope(tuple(theta ** (-2 * pair / turned) for pair in range(turned // 2)))


def llama_spec(hidden=128, mlp=256, heads=4, kv_heads=2, head_size=32, layers=2, vocab=384, bias=False):
    def group(inputs, **outputs):
        return tuple(Projection(name, inputs, width, bias) for name, width in outputs.items())

    queries, keys = heads * head_size, kv_heads * head_size
    return ModelSpec(
        *(hidden, heads, kv_heads, head_size, vocab, 32768, (Attention(rope(head_size)),) * layers),
        group(hidden, q=queries, k=keys, v=keys),
        group(queries, o=hidden),
        group(hidden, gate=mlp, up=mlp),
        group(mlp, down=hidden),
        norm_eps=1e-5,
    )


def gemma_spec(window=40, **sizes):
    """Every switch that Gemma 2 or 3 has, and a head of which only a part turns."""
    spec = llama_spec(**sizes)
    names = Names(query_norm="q_norm", key_norm="k_norm", attention_output_norm="norm1", mlp_output_norm="norm2")
    kinds = (Attention(rope(spec.head_size)), Attention(rope(spec.head_size // 4 * 2), window))[-spec.layers :]
    switches = {"norm_offset": 1.0, "embedding_scale": 3.0, "score_scale": 0.2, "score_cap": 5.0, "logit_cap": 2.0}
    return replace(spec, attention=kinds, names=names, activation="gelu_tanh", **switches)


def phi3_spec(**sizes):
    """With LongRoPE's second set of angles."""
    spec = llama_spec(**sizes)
    long = replace(rope(spec.head_size), gain=1.2, long_frequencies=rope(spec.head_size, 1e6).frequencies)
    return replace(spec, attention=(Attention(long),) * spec.layers, short_positions=180)


def gpt2_spec(**sizes):
    spec = llama_spec(bias=True, **sizes)
    return replace(
        spec,
        positions=1024,
        attention=(Attention(Rope()),) * spec.layers,
        qkv=tuple(replace(part, name="qkv") for part in spec.qkv),
        gate_up=spec.gate_up[:1],
        layer_norms=True,
        activation="gelu_tanh",
        names=Names(position_embedding="places"),
    )


class World:
    def __init__(self, spec, dtype, device, pages=600, rows=512, slots=64, blocks=64):
        torch.manual_seed(0)
        self.spec, self.dtype, self.device = spec, dtype, torch.device(device)
        self.limits = Limits(rows, slots, 2 * slots, blocks, spec.modules)
        self.cells = max_cells(self.limits)
        self.pool = Pool(
            torch.full((pages, spec.page_elements), torch.nan, dtype=dtype, device=device), spec.block_tokens
        )
        self.free = random.Random(0).sample(range(pages), pages)
        self.slots = Slots(slots, blocks, spec.block_tokens)
        self.slots.prompt_tokens[:] = blocks * spec.block_tokens  # until `admit` says otherwise
        self.weights = Weights(Part(spec), dtype, self.device)
        for weight in self.weights.tensors:
            weight.normal_(0, weight.shape[1] ** -0.5 if weight.ndim == 2 else 1)
        self.heads = layer_heads(self.weights, blocks * spec.block_tokens)
        # Adapter 0 is the base model.
        self.adapters = [Adapter({}, spec.vocab)]
        self.residents = [Resident(np.empty((0, self.limits.modules, 4), np.int32), spec.vocab)]

    def randn(self, *shape):
        return torch.randn(*shape, device=self.device).to(self.dtype)

    def take(self, count):
        return [self.free.pop() for _ in range(count)]

    def random_factors(self, rank, inputs, outputs):
        a, b = self.randn(rank, inputs) * inputs**-0.5, self.randn(outputs, rank) * rank**-0.5
        return Factors(a.cpu(), b.cpu())

    def add_adapter(self, rank, vectors=False, tokens=(), vocabulary_rank=0):
        """`rank` is a number, or a function of the layer and the projection's name that may give 0."""
        spec, factors, widths = self.spec, {}, dict(self.spec.norms)
        vocab, (embedding, head) = max([spec.vocab, *(t + 1 for t in tokens)]), (spec.names.embedding, spec.names.head)
        for path, parts in spec.linears.items():
            first, widths[path] = parts[min(parts)], sum(part.outputs for part in parts.values())
            if r := rank(min(parts) // len(spec.projections), first.name) if callable(rank) else rank:
                factors[path] = self.random_factors(r, first.inputs, widths[path])
        if vocabulary_rank:
            factors[embedding] = self.random_factors(vocabulary_rank, vocab, spec.hidden)
            factors[head] = self.random_factors(vocabulary_rank, spec.hidden, vocab)
        widths = widths | {embedding: spec.hidden, head: vocab} if vectors else {}
        pairs = {path: tuple(0.5 * self.randn(2, width).cpu()) for path, width in widths.items()}
        pairs |= {path: (pairs[path][0], None) for path in spec.norms if vectors and not spec.layer_norms}
        ids, size = torch.tensor(tokens), spec.hidden**-0.5
        rows = {path: Rows(ids, size * self.randn(len(ids), spec.hidden).cpu()) for path in (embedding, head) if tokens}
        self.adapters.append(Adapter(factors, vocab, pairs, rows))

        packed = Layout(spec, self.adapters[-1]).pack(self.dtype)
        pieces = packed.finish().split(spec.page_elements)
        pages = self.take(len(pieces))
        for page, piece in zip(pages, pieces, strict=True):
            self.pool.pages[page, : len(piece)] = piece
        self.residents.append(resident_in(pages, packed.directory, spec))
        return len(self.residents) - 1

    def admit(self, slot, prompt_tokens, total_tokens):
        blocks = -(-total_tokens // self.spec.block_tokens)
        self.slots.pages[slot, :blocks] = self.take(blocks)
        self.slots.prompt_tokens[slot] = prompt_tokens
        self.slots.long_rope[slot] = prompt_tokens > (self.spec.short_positions or prompt_tokens)

    def chunks(self, runs, tokens=None):
        """`runs` are (slot, start, length, adapter), sorted by adapter."""
        slots, starts, lengths, adapters = np.array(runs).T
        used, adapters = np.unique(adapters, return_inverse=True)
        tokens = np.zeros(lengths.sum(), np.int64) if tokens is None else np.array(tokens)
        residents = [self.residents[adapter] for adapter in used]
        return Chunks(
            slots, starts, lengths, lengths.cumsum() - lengths, np.arange(len(runs)), adapters, tokens, residents
        )

    def batch(self, runs, padding=0, lora=None, tokens=None):
        chunks = self.chunks(runs, tokens)
        layout = BatchLayout(chunks.rows + padding, self.limits)
        buffer = np.full(layout.size, 1 << 28, np.int32)  # a stale entry that is followed leads far out of bounds
        write_batch(buffer, layout, chunks, self.slots)
        shape = chunks.shape(self.slots)._replace(rows=chunks.rows + padding, lora=lora or chunks.lora())
        return layout.batch(torch.from_numpy(buffer).to(self.device), shape)


def with_packed_weight(linear, coding, group, shuffled=False):
    """Random codes. Also returns what they mean, worked out without the packed layout."""
    (outputs, inputs), device = linear.weight.shape, linear.weight.device
    order = torch.randperm(inputs) if shuffled else None
    packed = Packed.empty(outputs, inputs, coding, group, order, device)
    levels, groups = 16 if coding == "int4" else 256, torch.arange(inputs, device=device) // packed.group
    codes = torch.randint(levels, (outputs, inputs), device=device).byte()
    zeros = torch.randint(levels, (outputs, int(groups[-1]) + 1), device=device)
    scales = ((torch.rand(zeros.shape, device=device) + 1) * inputs**-0.5 / levels).bfloat16().float()
    if coding == "fp8":
        codes[codes & 127 == 127], zeros = 0, zeros * 0  # NaN
    packed.fill(0, codes, scales, zeros)
    values = (codes.view(torch.float8_e4m3fn) if coding == "fp8" else codes).double()
    meant = (values - zeros[:, groups]) * scales[:, groups]
    return replace(linear, weight=packed), meant if order is None else meant[:, order.argsort()]


def worst_row_error(got, wanted):
    got, wanted = got.double().flatten(1), wanted.double().flatten(1)
    assert got.isfinite().all()
    return float(((got - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
