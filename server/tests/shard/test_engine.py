import copy
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

import pytest
import torch

from lorax_server.adapters.adapter import Adapter, Factors
from lorax_server.adapters.packed_file import PackedAdapter
from lorax_server.layout.plan import Chunks
from lorax_server.model.config import read_spec
from lorax_server.pb import shard_pb2 as pb
from lorax_server.shard import tiers
from lorax_server.shard.startup import start

from ..packed_files import write_packed_file

PROMPT = [5, 9, 2, 77, 31, 8, 8, 60, 1, 44, 3, 90, 17, 21, 6, 70, 12, 13]  # two blocks at most
FIRST_ADAPTER_PAGE = 10


@contextmanager
def running(model):
    """Yields a function that sends a command and returns its report."""
    request = pb.StartRequest(model_path=str(model.folder), pool_bytes=64 << 20, host_cache_bytes=64 << 20)
    engine, _ = start(request, "cpu", lambda event: None)
    commands, reports = SimpleQueue(), SimpleQueue()
    thread = Thread(target=engine.run, args=(iter(commands.get, None), reports.put))
    thread.start()

    def call(**command):
        commands.put(pb.Command(**command))
        return reports.get(timeout=60)

    try:
        yield call
    finally:
        commands.put(None)
        thread.join()


def adapt(model, path, rank):
    """Writes an adapter on the first layer's v_proj, and returns its pages and the model with it merged in."""
    spec = read_spec(model.folder)
    factors = Factors(torch.randn(rank, 72) / 72**0.5, torch.randn(24, rank) / rank**0.5)
    write_packed_file(
        Path(path), spec, Adapter({"model.layers.0.self_attn.v_proj": factors}, spec.vocab), torch.float32
    )
    merged = copy.deepcopy(model)
    merged.model.layers[0].self_attn.v_proj.weight += factors.b @ factors.a
    with PackedAdapter(path) as packed:
        return list(reversed(range(FIRST_ADAPTER_PAGE, FIRST_ADAPTER_PAGE + packed.pages))), merged


def prefill(adapters):
    slots = range(len(adapters))
    return pb.Step(
        id=7,
        admissions=[pb.Admission(slot=slot, adapter=adapters[slot], prompt_tokens=len(PROMPT)) for slot in slots],
        block_groups=[0] * 2 * len(slots),
        block_slots=[slot for slot in slots for _ in range(2)],
        block_indices=[0, 1] * len(slots),
        block_pages=range(2 * len(slots)),
        chunk_slots=slots,
        chunk_starts=[0] * len(slots),
        chunk_lengths=[len(PROMPT)] * len(slots),
        chunk_samples=[True] * len(slots),
        tokens=PROMPT * len(slots),
    )


def assert_next_tokens(result, models):
    best = [model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0).max(0) for model in models]
    assert (result.id, list(result.tokens)) == (7, [int(choice.indices) for choice in best])
    assert list(result.logprobs) == pytest.approx([float(choice.values) for choice in best], abs=1e-4)


@pytest.mark.parametrize("burst_bytes", [tiers.BURST_BYTES, 1], ids=["one-burst", "page-by-page"])
@pytest.mark.parametrize("staged", [True, False])
def test_results_come_in_the_steps_order_whichever_tier_the_adapter_came_through(
    model, tmp_path, monkeypatch, staged, burst_bytes
):
    monkeypatch.setattr(tiers, "BURST_BYTES", burst_bytes)
    path = str(tmp_path / "packed")
    pages, merged = adapt(model, path, 400)
    assert len(pages) > 2
    with running(model) as call:
        if staged:
            assert not call(stage=pb.Stage(adapter=0, packed_path=path, host_pages=sorted(pages))).copy.HasField(
                "error"
            )
            (tmp_path / "packed").unlink()
        assert not call(upload=pb.Upload(adapter=0, packed_path=path, device_pages=pages)).copy.HasField("error")
        assert_next_tokens(call(step=prefill([0, None, 0])).step, [merged, model, merged])


def test_a_rank_too_high_for_one_pass_runs_in_several(model, tmp_path, monkeypatch):
    path, pieces, between = str(tmp_path / "packed"), [], Chunks.between
    monkeypatch.setattr(Chunks, "between", lambda *arguments: pieces.append(arguments) or between(*arguments))
    pages, merged = adapt(model, path, 8000)
    with running(model) as call:
        call(upload=pb.Upload(adapter=3, packed_path=path, device_pages=pages))
        assert_next_tokens(call(step=prefill([3, None, 3, 3])).step, [merged, model, merged, merged])
    assert len(pieces) > 2


def test_a_damaged_packed_adapter_fails_its_copy_and_nothing_else(model, tmp_path):
    path = tmp_path / "packed"
    pages, _ = adapt(model, path, 40)
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    with running(model) as call:
        result = call(stage=pb.Stage(adapter=1, packed_path=str(path), host_pages=pages)).copy
        assert (result.adapter, result.tier, result.damaged) == (1, pb.TIER_HOST, True)
        assert "corrupt" in result.error
        assert_next_tokens(call(step=prefill([None])).step, [model])
