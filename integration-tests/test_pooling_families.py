"""On every family, pooled outputs match PEFT's: whole and in tiny chunks, after a prefix hit, and on two shards."""

import random

import numpy as np
import pytest
import torch
import transformers

from lorax_server.pb import shard_pb2 as pb

from .harness import Case
from .heads import AUTO, save_adapter
from .in_process import Shards
from .tiny_models import BASES, QUANTISED, VOCAB, build_base, edit_tensors

PROMPT = [1, *random.Random(0).choices(range(4, VOCAB), k=80)]  # longer than a delta net's tile, and than every window
SHARDED = {"qwen3_5", "gemma4-small", "qwen3_moe"}
FAMILIES = [name for name, base in BASES.items() if not (base.quantised or base.fused)]


def pool(driver, requests, poolings, chunk_tokens, cache_prefixes=False):
    """Runs the prompts side by side, and returns each one's outputs."""
    grid, outputs = driver.info.chunk_grid, [b""] * len(requests)
    for request in requests:
        request.position = driver.prefix_end(request.case) if request.case.name in driver.prefixes else 0
    while running := [request for request in requests if request.position < len(PROMPT)]:
        step = pb.Step()
        for request in running:
            start, end = request.position, min(request.position + -(-chunk_tokens // grid) * grid, len(PROMPT))
            if not request.seated:
                driver.admit(step, request)
                step.admissions[-1].pooling.CopyFrom(poolings[request.slot])
            driver.reserve(step, request, end)
            if cache_prefixes and start < driver.prefix_end(request.case) <= end:
                driver.cache_prefix(step, request)
            step.MergeFrom(pb.Step(chunk_slots=[request.slot], chunk_starts=[start], chunk_lengths=[end - start]))
            step.MergeFrom(pb.Step(chunk_samples=[False], tokens=PROMPT[start:end]))
            step.pooled_slots.extend([request.slot] * (end > poolings[request.slot].start))
            request.position = end
        for slot, values in zip(step.pooled_slots, driver.ask(step=step).step.pooled, strict=True):
            outputs[slot] += values
        for request in running:
            driver.free_behind_windows(request)
    driver.run(requests, new_tokens=0)  # which only takes their pages away
    return [np.frombuffer(values, np.float32) for values in outputs]


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_and_labels_match_peft(cases, tmp_path, family):
    assert_matches_peft(cases.base(family), cases.base(family), tmp_path, 2 if family in SHARDED else 1)


def without_head(tensors):
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items() if name != "lm_head.weight"}


@pytest.mark.parametrize(("name", "has_head"), [*((name, True) for name in QUANTISED), ("w4a16", False)])
def test_on_a_quantised_base_they_match_peft_on_the_rounded_weights(tmp_path, name, has_head):
    torch.manual_seed(0)
    with torch.no_grad():
        build_base(BASES[name], tmp_path / "base").save_pretrained(tmp_path / "dense")
    if not has_head:
        edit_tensors(without_head, "model.safetensors")(tmp_path / "base")
    assert_matches_peft(tmp_path / "base", tmp_path / "dense", tmp_path, 1)


@torch.no_grad()
def assert_matches_peft(base, dense, tmp_path, shard_count):
    """`base` is served, and PEFT runs on `dense`."""
    ids, last = torch.tensor([PROMPT]), len(PROMPT) - 1
    states = save_adapter(dense, tmp_path / "embedder", "FEATURE_EXTRACTION")(input_ids=ids).last_hidden_state[0]
    wanted = {"embedder": states[last]}
    if type(transformers.AutoConfig.from_pretrained(dense)) in AUTO["SEQ_CLS"]._model_mapping:
        wanted["classifier"] = save_adapter(dense, tmp_path / "classifier", "SEQ_CLS")(input_ids=ids).logits[0]
    served = [Case(name, "", base, str(tmp_path / name), "", PROMPT, [], [], None) for name in wanted]
    at_last = [pb.Pooling(kind=kind, start=last) for kind in (pb.Pooling.SUM, pb.Pooling.LABELS)]

    def script(driver):
        means = [pool(driver, driver.requests(served[:1]), [pb.Pooling()], tokens)[0] for tokens in (len(PROMPT), 7)]
        first = pool(driver, driver.requests(served), at_last, len(PROMPT), cache_prefixes=True)
        hits = pool(driver, driver.requests(served), at_last, len(PROMPT))
        assert driver.hit_tokens >= 64 * len(served)
        return [total / len(PROMPT) for total in means] + first + hits

    shards = Shards(served, tmp_path / "cache", shard_count)
    for outputs in shards.threads.each(lambda shard: script(shards.drivers[shard])):
        for got, right in zip(outputs, [states.mean(0)] * 2 + [*wanted.values()] * 2, strict=True):
            np.testing.assert_allclose(got, right.numpy(), rtol=0, atol=1e-4 * max(1, float(right.abs().max())))
