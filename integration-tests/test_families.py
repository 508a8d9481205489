"""Every family and its adapters give PEFT's answers, however the steps are cut and whatever is cached or preempted.

A server takes long to start. So on the CPU each base runs in this process, and only one with a delta net and one with
windows also meet the real scheduler. On the GPU every base gets a server.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from .adapter_cases import NEW_TOKENS
from .harness import OFFLINE, serve
from .in_process import STATE, WINDOW, Shards
from .test_adapters import PEFT_TOLERANCE, all_at_once, ask, assert_matches_peft, assert_same_as_alone, served
from .tiny_models import BASES, CLASSIC_BASES, HYBRID_BASES

OTHER_BASES = [name for name in BASES if name != "llama"]  # test_adapters.py has Llama
SCHEDULED = ("qwen3_5", "gemma4-small")
TINY_CHUNK = 7  # rounded up to the chunk grid
SLOTS = 8
# With drafts, the streams that fill the slots would end before anything could preempt them.
CROWDABLE = ["--max-num-seqs", SLOTS, "--speculative-tokens", 0]
# The hybrid bases are deeper, and have longer prompts. transformers' own bfloat16 moves their logprobs by up to 0.33,
# and its float16 by up to 0.07.
HYBRID_TOLERANCE = PEFT_TOLERANCE | {"cuda": 0.5, "float16": 0.1}


@pytest.fixture(scope="module", params=OTHER_BASES)
def shards(request, cases, tmp_path_factory):
    return Shards(served(cases, request.param), tmp_path_factory.mktemp("cache"))


def test_each_case_alone_matches_peft(shards):
    assert len(shards.cases) >= 2
    shards.assert_match_peft(lambda it: [it.run([request], NEW_TOKENS)[0] for request in it.requests(shards.cases)])


def test_all_cases_at_once_match_peft(shards):
    shards.assert_match_peft(lambda driver: driver.run(driver.requests(shards.cases), NEW_TOKENS))


def test_drafts_change_no_answer(shards):
    shards.assert_match_peft(lambda driver: driver.speculate(shards.cases, NEW_TOKENS))


def test_tiny_chunks_change_no_answer(shards):
    shards.assert_match_peft(lambda driver: driver.run(driver.requests(shards.cases), 3, TINY_CHUNK))
    assert min(len(case.prompt_ids) for case in shards.cases) > max(TINY_CHUNK, shards.info.chunk_grid)


@pytest.mark.parametrize("chunk_tokens", [None, TINY_CHUNK])
def test_prefix_hits_change_no_answer(shards, chunk_tokens):
    """A snapshot is taken in the middle of a whole prompt, and at the end of a tiny chunk."""

    def script(driver):
        driver.hit_tokens = 0
        first = driver.run(driver.requests(shards.cases), 2, chunk_tokens, cache_prefixes=True)
        hits = driver.run(driver.requests(shards.cases[::-1] * 2), 3)
        driver.forget_prefixes()
        return first + hits

    shards.assert_match_peft(script)
    [driver] = shards.drivers
    assert driver.hit_tokens == 2 * sum(map(driver.prefix_end, shards.cases))
    long_prompts = [case for case in shards.cases if case.tier in ("hybrid", "experts") or case.name.endswith("-long")]
    assert all(map(driver.prefix_end, long_prompts)), "a prompt is too short for a hit"


def test_preemption_changes_no_answer(shards):
    """The replays start from nothing in one chunk, from nothing in tiny chunks, and from a cached prefix."""

    def script(driver):
        requests = driver.run(driver.requests(shards.cases), 3)
        driver.run(requests, 9)
        driver.run(requests, 10, TINY_CHUNK, cache_prefixes=True)
        driver.run(requests, NEW_TOKENS)
        driver.forget_prefixes()
        return requests

    shards.assert_match_peft(script)


def test_the_cache_groups_are_those_of_the_layers(shards):
    [driver], text = shards.drivers, BASES[shards.cases[0].base.name].text
    driver.run(driver.requests(shards.cases), NEW_TOKENS)
    kinds = {group.kind for group in shards.info.cache_groups}
    assert (STATE in kinds) == ("linear_num_key_heads" in text)
    assert (WINDOW in kinds) == bool(text.get("sliding_window")) == (driver.freed_window_blocks > 0)


def test_one_base_is_in_several_files(cases):
    assert len(list(cases.base("llama3").glob("*.safetensors"))) > 1


def crowd_out(server, case, others, new_tokens):
    """Fills every slot with `case`, and then sends the others, which are starved and so preempt some of it."""
    started = threading.Barrier(SLOTS + 1, timeout=120)

    def stream():
        events = server.stream(case.prompt, adapter_id=case.adapter, max_new_tokens=new_tokens, ignore_eos_token=True)
        first = list(islice(events, 5))
        started.wait()
        return {"details": {"tokens": [event["token"] for event in [*first, *events]]}}

    with ThreadPoolExecutor(SLOTS) as pool:
        streams = [pool.submit(stream) for _ in range(SLOTS)]
        started.wait()
        answers = all_at_once(lambda other: ask(server, other, new_tokens), others)
    return [*zip(others, answers, strict=True), *((case, it.result()) for it in streams)]


def assert_near_peft(answer, case, tolerance):
    """In 16 bits a close second may win. The answers then part, and are compared up to that token and no further."""
    assert answer["details"]["prompt_tokens"] == len(case.prompt_ids), case.name
    for token, expected, logprob in zip(answer["details"]["tokens"], case.tokens, case.logprobs, strict=False):
        found = {other["id"]: other["logprob"] for other in token["alternative_tokens"]}
        assert found.get(expected) == pytest.approx(logprob, abs=tolerance), case.name
        if token["id"] != expected:
            assert token["logprob"] - found[expected] < tolerance, case.name
            break


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("base", "device", "count"),
    [
        *((base, "cpu", 1) for base in SCHEDULED),
        *(on_gpu(base, "cuda", count) for count in (1, 2) for base in HYBRID_BASES),
        *(on_gpu(base, "float16", 1) for base in SCHEDULED),
    ],
)
def test_a_server_matches_peft_and_answers_under_load_as_alone(cases, tmp_path, base, device, count):
    chosen = served(cases, base)
    new_tokens = 200 if device != "cpu" and count == 1 else 40  # only graphs make steps quick
    flags = ["--pool-memory", "32MiB", "--host-cache-size", "0"]
    flags += ["--max-batch-prefill-tokens", "64", *CROWDABLE]
    flags += ["--num-shard", count, "--collectives", "gloo"] if count > 1 else []
    options = {"max_new_tokens": new_tokens, "ignore_eos_token": True, "return_k_alternatives": 5}
    with serve(cases.base(base), tmp_path, *flags, device=device, cwd=cases.folder, env=OFFLINE) as server:
        alone = {case.name: server.generate(case.prompt, adapter_id=case.adapter, **options) for case in chosen}
        loaded = []
        for case in chosen[1:2] if device == "cpu" else chosen:
            before = server.metric("lorax_preemptions_total")
            for _ in range(5):  # on a GPU, the streams can end before the others arrive
                loaded += crowd_out(server, case, [other for other in chosen if other is not case], new_tokens)
                if server.metric("lorax_preemptions_total") > before:
                    break
            else:
                pytest.fail(f"{case.name} was never preempted")
        assert server.metric("lorax_prefix_hit_tokens_total") > 0
    for case in chosen:
        if device == "cpu":
            assert_matches_peft(alone[case.name], case)
        else:
            assert_near_peft(alone[case.name], case, HYBRID_TOLERANCE[device])
    for case, answer in loaded:
        assert_same_as_alone(answer, alone[case.name], case, device)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "float16", "turing"])
@pytest.mark.parametrize("base", [name for name in CLASSIC_BASES if name != "llama"])
def test_the_cases_of_each_classic_base_match_peft_alone_and_together(cases, tmp_path, device, base):
    flags = ["--pool-memory", "32MiB", "--host-cache-size", "0", "--max-batch-prefill-tokens", "64"]
    with serve(cases.base(base), tmp_path, *flags, device=device, cwd=cases.folder, env=OFFLINE) as server:
        chosen = served(cases, base)
        alone = [ask(server, case, 30) for case in chosen]
        together = all_at_once(lambda case: ask(server, case, 30), chosen)
    for case, first, second in zip(chosen, alone, together, strict=True):
        assert_matches_peft(first, case, device)
        assert_same_as_alone(second, first, case, device)
