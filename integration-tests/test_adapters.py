"""Adapters give PEFT's answers over HTTP under any load, on the CPU, and on the GPU in each of its ways of computing.

Starting a server takes GPU time, so on each device Llama gets two: a roomy one and a cramped one.
`test_families.py` has the other bases.
"""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from .harness import OFFLINE, logprobs, serve, token_ids

LONG = 100  # tokens: enough for running requests to outgrow the cramped pool
# Of the tiny Llama. Its rank-256 case takes 256 pages, and a request of LONG tokens about 9.
PAGE_ELEMENTS, CRAMPED_POOL_PAGES, CRAMPED_HOST_PAGES = 6144, 280, 200
# On a CPU, bfloat16 moves the cases' logprobs by up to 0.12, and float16 by up to 0.014.
PEFT_TOLERANCE = {"cpu": 1e-3, "cuda": 0.25, "float16": 0.05, "turing": 0.05}


@pytest.fixture(scope="module")
def roomy(device, cases, request, tmp_path_factory):
    if device == "cpu":
        yield request.getfixturevalue("server")
        return
    flags = ["--adapter-root", cases.folder, "--pool-memory", "128MiB", "--host-cache-size", "64MiB"]
    with serve(cases.base(), tmp_path_factory.mktemp("cache"), *flags, device=device, env=OFFLINE) as server:
        yield server


@pytest.fixture(scope="module")
def cramped(device, cases, tmp_path_factory):
    page_kib = PAGE_ELEMENTS * (4 if device == "cpu" else 2) // 1024
    flags = ["--adapter-root", cases.folder, "--max-batch-prefill-tokens", "24"]
    flags += ["--pool-memory", f"{CRAMPED_POOL_PAGES * page_kib}KiB"]
    flags += ["--host-cache-size", f"{CRAMPED_HOST_PAGES * page_kib}KiB"]
    with serve(cases.base(), tmp_path_factory.mktemp("cache"), *flags, device=device, env=OFFLINE) as server:
        yield server


@pytest.fixture(scope="module")
def alone(roomy, cases):
    """Each case's long answer with nothing else running."""
    return {case.name: ask(roomy, case, LONG) for case in served(cases)}


def served(cases, base="llama"):
    return [case for case in cases.all if case.base.name == base and case.tier != "refuse"]


def ask(server, case, new_tokens=None):
    length = new_tokens or len(case.tokens)
    return server.generate(case.prompt, adapter_id=case.adapter, max_new_tokens=length, ignore_eos_token=True)


def all_at_once(call, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(call, items))


def assert_matches_peft(answer, case, device="cpu"):
    length = len(case.tokens)
    assert answer["details"]["prompt_tokens"] == len(case.prompt_ids), case.name
    assert token_ids(answer)[:length] == case.tokens, case.name
    assert logprobs(answer)[:length] == pytest.approx(case.logprobs, abs=PEFT_TOLERANCE[device]), case.name


def assert_same_as_alone(answer, expected, case, device):
    if device == "turing":  # its rounding varies with the load, and only a case's own tokens are clear of ties
        assert_matches_peft(answer, case, device)
        assert len(token_ids(answer)) == len(token_ids(expected)), case.name
        return
    assert token_ids(answer) == token_ids(expected), case.name
    assert logprobs(answer) == pytest.approx(logprobs(expected), abs=1e-4 if device == "cpu" else 0), case.name


def assert_refused(response, case):
    assert (response.status_code, response.json().get("error_type")) == (424, "generation"), case.name
    assert case.adapter in response.json()["error"]
    assert case.refuse_word.lower() in response.json()["error"].replace(case.adapter, "").lower()


def test_info_gives_the_type_and_whether_answers_can_vary(roomy, device):
    info, dtype = roomy.http.get("/info").json(), {"cpu": "float32", "cuda": "bfloat16"}.get(device, "float16")
    assert (info["model_dtype"], info["deterministic"]) == (f"torch.{dtype}", device != "turing")
    assert ("an answer may vary" in roomy.output) == (device == "turing")


def test_each_case_alone_matches_peft(alone, cases, device):
    for case in served(cases):
        assert_matches_peft(alone[case.name], case, device)


def test_all_cases_in_one_batch_answer_as_they_do_alone(roomy, alone, cases, device):
    core, steps_before = served(cases), roomy.metric("lorax_steps_total")
    answers = all_at_once(lambda case: ask(roomy, case, LONG), core)

    steps = roomy.metric("lorax_steps_total") - steps_before
    undrafted = [LONG - answer["details"]["skipped_tokens"] for answer in answers]
    assert max(undrafted) <= steps < sum(undrafted) / 2, "steps were not shared"
    for case, answer in zip(core, answers, strict=True):
        assert_matches_peft(answer, case, device)
    for case, answer in zip(core, answers, strict=True):
        assert_same_as_alone(answer, alone[case.name], case, device)


def test_chunking_preemption_and_eviction_change_no_answer(cramped, alone, cases, device):
    long_prompt = cases["rank-8-qv"]
    ask(cramped, long_prompt, 1)
    assert cramped.metric("lorax_steps_total") >= len(long_prompt.prompt_ids) / 24 > 2, "the prompt was not chunked"

    load = served(cases) * 3
    random.Random(0).shuffle(load)
    answers = all_at_once(lambda case: ask(cramped, case, LONG), load)

    for case, answer in zip(load, answers, strict=True):
        assert_matches_peft(answer, case, device)
    for case, answer in zip(load, answers, strict=True):
        assert_same_as_alone(answer, alone[case.name], case, device)
    assert cramped.metric("lorax_preemptions_total") > 0
    assert cramped.metric("lorax_prefix_hit_tokens_total") > 0
    assert cramped.metric("lorax_adapter_evictions_total", tier="device") > 0
    assert cramped.metric("lorax_adapter_evictions_total", tier="host") > 0


def test_faulty_adapters_are_refused_by_name_and_harm_nobody(roomy, alone, cases, device):
    core, refused = served(cases), cases.of("refuse")
    with ThreadPoolExecutor(len(core)) as pool:
        answers = pool.map(lambda case: ask(roomy, case, LONG), core)
        responses = all_at_once(lambda case: roomy.post(case.prompt, adapter_id=case.adapter), refused)
        for case, response in zip(refused, responses, strict=True):
            assert_refused(response, case)
        for case, answer in zip(core, answers, strict=True):
            assert_same_as_alone(answer, alone[case.name], case, device)
