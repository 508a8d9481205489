"""A pool with random adapters in scattered pages, and batches over it. Every other element of the pool is NaN."""

import random
from dataclasses import replace

import numpy as np
import torch

from lorax_server.adapters.adapter import Adapter, ExpertPair, Factors, Rows
from lorax_server.adapters.packing import Layout
from lorax_server.layout.batch import BatchLayout, Limits
from lorax_server.layout.fp8_weight import BLOCK, Fp8Weight
from lorax_server.layout.packed_weight import NF4_VALUES, Packed
from lorax_server.layout.pages import Pool
from lorax_server.layout.plan import Chunks, Resident, Slots
from lorax_server.layout.writer import write_batch
from lorax_server.model.sharding import Sharding
from lorax_server.model.weights import Weights
from lorax_server.shard.residents import resident_in


class World:
    def __init__(self, spec, dtype, device, pages=600, rows=512, slots=64, positions=1024):
        torch.manual_seed(0)
        self.spec, self.dtype, self.device = spec, dtype, torch.device(device)
        self.limits = Limits(rows, slots, 2 * slots, positions, len(spec.modules), spec.pages, dtype)
        self.pool = Pool.empty(pages, spec.pages, dtype, self.device)
        self.poison(slice(None))
        self.free = random.Random(0).sample(range(pages), pages)
        self.slots = Slots(self.limits)
        self.slots.prompt_tokens[:] = positions  # until `admit` says otherwise
        self.weights = Weights(Sharding(spec), dtype, self.device, positions)
        for weight in self.weights.tensors:
            weight.normal_(0, weight.shape[1] ** -0.5 if weight.ndim == 2 else 1)
        self.heads = [layer.heads for layer in self.weights.layers]
        # Adapter 0 is the base model.
        self.adapters, self.residents = [Adapter({}, spec.vocab)], [Resident.base(len(spec.modules), spec.vocab)]

    def poison(self, pages):
        self.pool.pages.view(torch.int32)[pages] = -1

    def copy_of_pool(self):
        return replace(self.pool, pages=self.pool.pages.clone())

    def randn(self, *shape):
        return torch.randn(*shape, device=self.device).to(self.dtype)

    def take(self, count):
        return [self.free.pop() for _ in range(count)]

    def random_factors(self, rank, inputs, outputs):
        a, b = self.randn(rank, inputs) * inputs**-0.5, self.randn(outputs, rank) * rank**-0.5
        return Factors(a.cpu(), b.cpu())

    def expert_factors(self, experts, ranks, shared):
        """With `shared`, the experts share the factors that are as wide as the model, and gate and up share an A."""
        found = []
        for projection, rank in zip(experts.projections, ranks, strict=True):
            counts = [
                1 if shared and it == self.spec.hidden else experts.count
                for it in (projection.inputs, projection.outputs)
            ]
            a = self.randn(counts[0], rank, projection.inputs).cpu() * projection.inputs**-0.5
            a = found[0].a if shared and len(found) == 1 else a
            found.append(
                ExpertPair(a, self.randn(counts[1], projection.outputs, rank).cpu(), rank**-0.5) if rank else None
            )
        return tuple(found)

    def add_adapter(self, rank, vectors=False, tokens=(), vocabulary_rank=0, expert_ranks=None, shared=False):
        """`rank` is a number, or a function of the layer and the projection's name that may give 0."""
        spec, factors, widths = self.spec, {}, dict(self.spec.vectors)
        vocab, (embedding, head) = max([spec.vocab, *(t + 1 for t in tokens)]), (spec.names.embedding, spec.names.head)
        for path in spec.linears:
            (widths[path], inputs), (*_, layer, name) = spec.shapes[path], path.split(".")
            if r := rank(int(layer), name) if callable(rank) else rank:
                factors[path] = self.random_factors(r, inputs, widths[path])
        if vocabulary_rank:
            factors[embedding] = self.random_factors(vocabulary_rank, vocab, spec.hidden)
            factors[head] = self.random_factors(vocabulary_rank, spec.hidden, vocab)
        widths = widths | {embedding: spec.hidden, head: vocab} if vectors else {}
        pairs = {path: tuple(0.5 * self.randn(2, width).cpu()) for path, width in widths.items()}
        pairs |= {path: (pairs[path][0], None) for path in spec.vectors if vectors and path not in spec.biased}
        ids, size = torch.tensor(tokens), spec.hidden**-0.5
        rows = {path: Rows(ids, size * self.randn(len(ids), spec.hidden).cpu()) for path in (embedding, head) if tokens}
        experts = {
            path: self.expert_factors(it, expert_ranks, shared) for path, it in spec.experts.items() if expert_ranks
        }
        return self.upload(Adapter(factors, vocab, pairs, rows, experts=experts))

    def upload(self, adapter):
        self.adapters.append(adapter)
        spec, packed = self.spec, Layout(self.spec, adapter).pack(self.dtype)
        pieces = packed.finish().split(spec.pages.page_elements)
        pages = self.take(len(pieces))
        for page, piece in zip(pages, pieces, strict=True):
            self.pool.pages[page, : len(piece)] = piece
        self.residents.append(resident_in(pages, packed.directory, spec))
        return len(self.residents) - 1

    def admit(self, slot, prompt_tokens, total_tokens):
        blocks = -(-total_tokens // self.spec.pages.block_tokens)
        counts = [blocks * group.lanes for group in self.spec.pages.kv_groups] + [self.slots.pages[-1].shape[1]]
        for table, count in zip(self.slots.pages, counts, strict=False):
            table[slot, :count] = self.take(count)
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

    def batch(self, runs, padding=0, lora=None, tokens=None, **snapshots):
        chunks = replace(self.chunks(runs, tokens), **snapshots)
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
    levels, groups = (
        16 if coding in ("int4", "fp4", "nf4") else 256,
        torch.arange(inputs, device=device) // packed.group,
    )
    codes = torch.randint(levels, (outputs, inputs), device=device).byte()
    zeros = torch.randint(levels, (outputs, int(groups[-1]) + 1), device=device)
    scales = ((torch.rand(zeros.shape, device=device) + 1) * inputs**-0.5 / levels).bfloat16().float()
    if coding == "fp8":
        codes[codes & 127 == 127], zeros = 0, zeros * 0  # NaN
    values = (codes.view(torch.float8_e4m3fn) if coding == "fp8" else codes).double()
    if coding == "fp4":  # a sign, two bits of exponent and one of mantissa
        exponent, mantissa, zeros, scales = values // 2 % 4, values % 2, zeros * 0, scales.log2().round().exp2()
        values = (1 - values // 8 * 2) * torch.where(
            exponent > 0, (1 + mantissa / 2) * 2 ** (exponent - 1), mantissa / 2
        )
    if coding == "nf4":  # its scales use every bit of a float32
        values, zeros = torch.tensor(NF4_VALUES, device=device).double()[codes.long()], zeros * 0
        scales = (torch.rand(zeros.shape, device=device) + 1) * inputs**-0.5
    packed.fill(0, codes, scales, zeros)
    meant = (values - zeros[:, groups]) * scales[:, groups]
    return replace(linear, weight=packed), meant if order is None else meant[:, order.argsort()]


def with_fp8_weight(linear, blocked=False, static=False):
    outputs, inputs = linear.weight.shape
    weight = Fp8Weight.empty(outputs, inputs, inputs // BLOCK if blocked else 1, static, linear.weight.device)
    weight.codes.copy_(torch.randn(outputs, inputs, device=linear.weight.device) * 60)
    weight.scales.uniform_(0.5, 1.5).mul_(inputs**-0.5 / 60)
    if static:  # so narrow a range that some inputs saturate
        weight.input_gain.fill_(150.1)
        weight.scales.div_(150.1)
    return replace(linear, weight=weight)


def worst_row_error(got, wanted):
    got, wanted = got.double().flatten(1), wanted.double().flatten(1)
    assert got.isfinite().all()
    return float(((got - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
