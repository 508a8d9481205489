"""Faults that the start must find, each planted in the CPU's kernels."""

import pytest
import torch
import transformers

from lorax_server.adapters import packing, workers
from lorax_server.errors import UserError
from lorax_server.kernels.reference.cpu import CpuKernels

from .test_families import SHAPE, saved
from .test_startup import started

DELTA = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Attention comes only in its last layer."""
    fields = SHAPE | DELTA | {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "head_dim": 32}
    fields |= {"max_position_embeddings": 256}
    return saved(fields, tmp_path_factory.mktemp("hybrid"), transformers.AutoModelForCausalLM).folder


def plant(monkeypatch, name, change):
    """`change` gets the kernel's result and its arguments."""
    right = getattr(CpuKernels, name)
    monkeypatch.setattr(CpuKernels, name, lambda self, *arguments: change(right(self, *arguments), *arguments))


def test_right_kernels_pass(hybrid):
    assert started(hybrid).deterministic


@pytest.mark.parametrize("name", ["embed", "linear", "attend", "delta_rule", "head_gemm"])
def test_a_wrong_kernel_stops_the_start_by_name(hybrid, monkeypatch, name):
    plant(monkeypatch, name, lambda result, *_: result * 0.8)
    with pytest.raises(UserError, match=f"the self-test failed: the kernel `{name}` differs from its reference by 20%"):
        started(hybrid)


def test_a_lost_lora_term_stops_the_start(hybrid, monkeypatch):
    monkeypatch.setattr(CpuKernels, "add_lora", lambda *_: None)
    with pytest.raises(UserError, match="the kernel `linear`"):
        started(hybrid)


def test_a_lost_term_of_the_head_stops_the_start(hybrid, monkeypatch):
    monkeypatch.setattr(CpuKernels, "finish_logits", lambda _, logits, *rest: logits)
    with pytest.raises(UserError, match="the kernel `finish_logits`"):
        started(hybrid)


def test_state_that_is_not_stored_stops_the_start(hybrid, monkeypatch):
    def forgetful(result, qkvz, ba, heads, pool, batch):
        start = batch.host["scans"]["state"]
        pool.pages[batch.tables[start[0] :][: pool.layout.state_pages(torch.float32).count] if len(start) else []] = 0
        return result

    plant(monkeypatch, "delta_rule", forgetful)
    with pytest.raises(UserError, match="the kernel `delta_rule`"):
        started(hybrid)


def test_a_result_that_is_wrong_only_in_a_full_step_stops_the_start(hybrid, monkeypatch):
    plant(monkeypatch, "attend", lambda result, *_: -result if len(result) == 512 else result)
    with pytest.raises(UserError, match="in a full step differs from its result alone"):
        started(hybrid)


def test_rounding_that_follows_the_step_is_served_but_not_called_deterministic(hybrid, monkeypatch):
    plant(monkeypatch, "attend", lambda result, *_: result * 1.002 if len(result) == 512 else result)
    events = []
    assert not started(hybrid, events).deterministic
    assert any("may vary" in event.notice for event in events)


def test_it_starts_when_several_threads_pack_its_adapters_as_they_do_for_a_large_model(hybrid, monkeypatch):
    monkeypatch.setattr(packing, "RUN_ELEMENTS", 4096)
    monkeypatch.setattr(workers, "THREADS", 2)
    assert started(hybrid).deterministic
