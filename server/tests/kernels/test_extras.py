"""The kernels that read an adapter's extras: embedding, norms, vectors and head."""

from dataclasses import replace

import pytest
import torch

from lorax_server.kernels.interface import Update
from lorax_server.kernels.reference.kernels import ReferenceKernels
from lorax_server.layout.batch import Lora
from lorax_server.model.decoder import Decoder, State

from .specs import gemma4_spec, gemma_spec, gpt2_spec, llama_spec, olmo_spec, qwen_spec
from .test_attention import attend
from .world import worst_row_error

SIZES = {"hidden": 200, "mlp": 1100, "heads": 3, "kv_heads": 1, "head_size": 40, "vocab": 333}
FAMILIES = pytest.mark.parametrize("family", [llama_spec, gemma_spec, gpt2_spec])
OWN_TOKENS = [*range(0, 333, 3), 333, 334]


def mixed_runs(world, lengths=(2, 1, 3, 2, 2)):
    """The base, plain LoRA, every kind of extra at once, vocabulary layers alone, and a rank above the width."""
    adapters = [0, world.add_adapter(8), world.add_adapter(20, True, OWN_TOKENS, 24)]
    adapters += [world.add_adapter(0, tokens=[7]), world.add_adapter(0, vocabulary_rank=210)]
    return [(slot, 3, length, adapter) for slot, (length, adapter) in enumerate(zip(lengths, adapters, strict=True))]


@FAMILIES
def test_the_embedding_matches_the_reference(target, family):
    world, kernels = target.world(family(**SIZES))
    last_tokens = torch.tensor([9, 8, 334], dtype=torch.int32, device=world.device)
    batch = world.batch(mixed_runs(world), padding=1, tokens=[332, -1, -1, 0, 1, -1, 7, 8, 7, 332])
    got, wanted = (
        each.embed(world.weights.embedding, last_tokens, world.pool, batch) for each in (kernels, ReferenceKernels())
    )
    assert worst_row_error(got, wanted) < target.tolerance
    if family is llama_spec:
        assert torch.equal(got[[0, 1, 2, 7]], world.weights.embedding.table[[332, 9, 8, 8]])


def test_the_embeddings_of_several_shards_add_up_to_the_whole(target):
    world, kernels = target.world(gpt2_spec(**SIZES))
    world.add_adapter(0, tokens=OWN_TOKENS, vocabulary_rank=8)
    batch, whole = world.batch([(0, 0, 2, 0), (1, 5, 4, 1)], tokens=[0, 332, 1, 200, 201, 334]), world.weights.embedding
    parts = [replace(whole, table=whole.table[first : first + 167], first_token=first) for first in (0, 167)]
    last_tokens = batch.counts[0]
    for each in (kernels, ReferenceKernels()):
        got = sum(each.embed(part, last_tokens, world.pool, batch) for part in parts)
        assert worst_row_error(got, ReferenceKernels().embed(whole, last_tokens, world.pool, batch)) < target.tolerance


@pytest.mark.parametrize("family", [llama_spec, gemma_spec, gpt2_spec, gemma4_spec, olmo_spec])
@pytest.mark.parametrize("updated", [True, False])
def test_norms_match_the_reference(target, family, updated):
    world, kernels = target.world(family(**SIZES))
    batch, layer, residual = world.batch(mixed_runs(world)), world.weights.layers[1], world.randn(10, 200) + 0.5
    update = Update(world.randn(10, 200), layer.mixer_output_norm, world.spec.residual_scale, layer.output_scale)
    results = []
    for each in (kernels, ReferenceKernels()):
        results.append(torch.stack([residual, torch.empty_like(residual)]))
        each.add_norm(update if updated else None, results[-1][0], layer.ffn_norm, results[-1][1], world.pool, batch)
    assert worst_row_error(results[0].flatten(0, 1), results[1].flatten(0, 1)) < target.tolerance


@FAMILIES
def test_vectors_and_activations_match_the_reference(target, family):
    world, kernels = target.world(family(**SIZES))
    batch = world.batch(mixed_runs(world)[:3])
    for linear in world.weights.layers[1].linears[::2]:
        x = world.randn(6, linear.inputs)
        got, wanted = (each.linear(x, linear, world.pool, batch) for each in (kernels, ReferenceKernels()))
        assert worst_row_error(got, wanted) < target.tolerance
        assert torch.equal(
            got[:3], kernels.linear(x[:3], linear, world.pool, world.batch([(0, 3, 2, 0), (1, 3, 1, 1)]))
        )


def test_per_layer_inputs_match_the_reference(target):
    world, kernels = target.world(gemma4_spec(**SIZES))
    last_tokens = torch.tensor([9, 8, 330], dtype=torch.int32, device=world.device)
    batch = world.batch(mixed_runs(world), tokens=[332, -1, -1, 0, 1, -1, 7, 8, 7, 332])
    (_, embedding), (gate,) = world.weights.layer_embedding, world.weights.layers[1].injection.inputs
    projected, x, results = world.randn(10, 48), world.randn(10, 200), []
    for each in (kernels, ReferenceKernels()):
        inputs = each.layer_inputs(projected.clone(), embedding, last_tokens, world.pool, batch)
        results.append((inputs, each.linear(x, gate, world.pool, batch, inputs[:, 1])))
    assert max(map(worst_row_error, *results)) < 2 * target.tolerance


@pytest.mark.parametrize("family", [gemma_spec, olmo_spec])
def test_an_adapters_query_and_key_norms_match_the_reference(target, family):
    world, kernels = target.world(family(**SIZES))
    runs = [(slot, 0, length, adapter) for slot, _, length, adapter in mixed_runs(world)]
    for slot in range(len(runs)):
        world.admit(slot, 3, 3)
    batch, qkv = world.batch(runs), world.randn(10, 200)
    got, wanted = (attend(each, qkv, world.heads[1], world.pool, batch) for each in (kernels, ReferenceKernels()))
    assert worst_row_error(got, wanted) < target.tolerance


def logits(kernels, hidden, rows, head, pool, buffer):
    x = kernels.gather(hidden, rows)
    return kernels.finish_logits(kernels.head_gemm(x, head), x, rows, head, pool, buffer)


@pytest.mark.parametrize("family", [llama_spec, gemma_spec, olmo_spec])
def test_logits_match_the_reference(target, family):
    world, kernels = target.world(family(**SIZES))
    runs, listed = mixed_runs(world), [9, 0, 3, 6, 5, 2, 8, 4, 4, 1, 7, 3, 0, 0, 9, 2, 5, 8]
    hidden, rows = world.randn(10, 200), torch.tensor(listed, dtype=torch.int32, device=world.device)[:, None]
    batch, head = world.batch(runs), world.weights.head
    got, wanted = (logits(each, hidden, rows, head, world.pool, batch.buffer) for each in (kernels, ReferenceKernels()))
    plain = logits(kernels, hidden, rows, head, world.pool, None)

    assert got.dtype == torch.float32
    for index, row in enumerate(listed):
        vocab = 335 if row in (3, 4, 5) else 333
        assert worst_row_error(got[None, index, :vocab], wanted[None, index, :vocab]) < (
            target.tolerance if row > 2 else 1e-5
        )
        assert torch.equal(got[index, :333], plain[index, :333]) == (row <= 2)


@pytest.mark.parametrize("family", [llama_spec, gemma_spec, gpt2_spec, gemma4_spec, olmo_spec, qwen_spec])
def test_extras_in_a_step_change_no_bit_of_any_other_row(gpu, family):
    spec = family(hidden=2048, mlp=4096, heads=16, kv_heads=4, head_size=128, vocab=32000)
    world, kernels = gpu.world(spec, pages=8000)
    runs = [(slot, 0, *rest) for slot, _, *rest in mixed_runs(world, (5, 30, 40, 9, 60))]
    for slot in range(len(runs)):
        world.admit(slot, 60, 60)
    decoder, last_tokens = (
        Decoder(world.weights, kernels),
        torch.zeros(64, dtype=torch.int32, device="cuda"),
    )
    state = State(world.pool, last_tokens, world.randn(512, spec.hidden))

    def logits(runs, lora=None):
        batch = world.batch(runs, lora=lora, tokens=[token * 3 for _, _, length, _ in runs for token in range(length)])
        decoder.forward(batch, state)
        rows = torch.arange(batch.shape.rows, dtype=torch.int32, device="cuda")[:, None]
        return decoder.logits(rows, state, batch.buffer if runs[-1][-1] > 1 else None)[:, : spec.vocab]

    together = logits(runs, Lora.MANY).split([length for _, _, length, _ in runs])
    assert [torch.equal(logits([run]), part) for run, part in zip(runs, together, strict=True)] == [True] * len(runs)
