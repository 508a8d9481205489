"""Small forms of the GPU's tests of batch invariance, under the interpreter, and faults that they must find."""

import pytest
import torch

from lorax_server.kernels.lora import shrink
from lorax_server.layout import writer
from lorax_server.layout.batch import Lora

from . import test_attention, test_recurrent
from .specs import gemma_spec, llama_spec, qwen_spec
from .test_linear import mixed_runs
from .world import with_fp8_weight

ONE_HEAD = {"heads": 1, "kv_heads": 1, "head_size": 16, "layers": 1}
ATTENTION_CUTS = [0, 17, 150, 299, 301, 302, 306]  # the prompt has 300 tokens, so generated rows have two splits


def differing_steps(target, change=lambda linear: linear):
    """Steps of a few rows whose bits in a linear are not those of the same rows in a large step."""
    world, kernels = target.world(llama_spec(hidden=32, mlp=640, heads=1, kv_heads=1, layers=1, bias=True))
    runs, layer = mixed_runs(world, [30, 30, 10], ranks=(8, 40)), world.weights.layers[0]
    steps = [(29, [(0, 1)], Lora.NONE), (31, [(1, 2)], Lora.FEW), (28, [(0, 2), (1, 30), (2, 1)], Lora.MANY)]
    differing = []
    for linear in map(change, (*layer.ffn.inputs, layer.ffn.out)):
        x = world.randn(70, linear.inputs)
        together = kernels.linear(x, linear, world.pool, world.batch(runs))
        for first, own, lora in [*steps, (65, [(2, 3)], Lora.MANY)]:
            batch = world.batch([(adapter, 0, rows, adapter) for adapter, rows in own], lora=lora)
            rows = slice(first, first + batch.shape.rows)
            if not torch.equal(kernels.linear(x[rows], linear, world.pool, batch), together[rows]):
                differing.append((linear.module, first))
    return differing


def test_a_linear_with_lora_gives_a_row_the_same_bits_in_any_step(exact_interpreter):
    assert differing_steps(exact_interpreter) == []


def test_an_fp8_linear_does_too(exact_interpreter):
    assert differing_steps(exact_interpreter, lambda it: with_fp8_weight(it, blocked=it.inputs > 128)) == []


def test_a_shrink_whose_split_follows_the_batch_is_found(exact_interpreter, monkeypatch):
    def follows_the_batch(launch, x, *rest):
        monkeypatch.setattr(shrink, "chunk_width", lambda _: 256 if len(x) < 64 else 512)
        shrink.shrink(launch, x, *rest)

    monkeypatch.setattr("lorax_server.kernels.gpu.shrink", follows_the_batch)
    assert differing_steps(exact_interpreter)


@pytest.mark.parametrize("spec", [llama_spec(**ONE_HEAD), gemma_spec(window=200, **ONE_HEAD)], ids=["whole", "window"])
def test_attention_gives_a_row_the_same_bits_in_any_step(exact_interpreter, spec):
    assert test_attention.differing_chunks(exact_interpreter, spec, 300, ATTENTION_CUTS) == []


def test_a_kv_split_that_follows_the_batch_is_found(exact_interpreter, monkeypatch):
    own = writer.split_tokens
    monkeypatch.setattr(writer, "split_tokens", lambda context: own(context) + 64 * (len(context) > 5))
    assert test_attention.differing_chunks(exact_interpreter, llama_spec(**ONE_HEAD), 300, [0, 300, 301, 306])


def test_the_delta_rule_gives_a_row_the_same_bits_in_any_step(exact_interpreter):
    assert test_recurrent.differing_chunks(exact_interpreter, qwen_spec(1, 1), 130, [0, 64, 131, 132, 134], 64) == []


def test_a_scan_off_the_grid_is_found(exact_interpreter):
    assert test_recurrent.differing_chunks(exact_interpreter, qwen_spec(1, 1), 130, [0, 40, 130], 64)
