"""A model that is split over several shards answers as it does in one. On a GPU, two shards share it through gloo."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from .harness import OFFLINE, serve, wait_for
from .processes import children, count_children
from .test_adapters import all_at_once, ask, assert_matches_peft, assert_same_as_alone, served

SPLITS = [("llama", 2), ("llama", 4), ("awq", 2), ("awq", 4), ("gpt2", 2)]


def split(cases, cache, base, count, device="cpu", **options):
    flags = ["--num-shard", count, "--collectives", "gloo", "--max-batch-prefill-tokens", "64"]
    flags += ["--pool-memory", "16MiB", "--host-cache-size", "4MiB"]
    return serve(cases.base(base), cache, *flags, device=device, cwd=cases.folder, env=OFFLINE, **options)


@pytest.mark.parametrize(
    ("base", "count", "device"),
    [
        *((*it, "cpu") for it in SPLITS),
        *(pytest.param(it, 2, "cuda", marks=pytest.mark.gpu) for it in ("llama", "awq")),
        pytest.param("awq", 2, "turing", marks=pytest.mark.gpu),
    ],
)
def test_every_case_matches_peft_in_one_batch_and_alone(cases, tmp_path, base, count, device):
    chosen = served(cases, base)
    with split(cases, tmp_path, base, count, device) as server:
        assert count_children(server, "shard") == count
        together = all_at_once(lambda case: ask(server, case), chosen)
        alone = [ask(server, case) for case in chosen[-3:]]
    for case, answer in zip(chosen, together, strict=True):
        assert_matches_peft(answer, case, device)
    for case, first, second in zip(chosen[-3:], alone, together[-3:], strict=True):
        assert_same_as_alone(second, first, case, device)


def test_ranks_share_grammars_and_damaged_packed_adapters_and_are_restarted_together(cases, tmp_path):
    case = cases["dora-fused"]
    with split(cases, tmp_path, "phi3", 2, forked=False) as server:
        schema = {"type": "json_object", "schema": {"enum": ["north", "south"]}}
        answer = server.generate("the boat", response_format=schema, do_sample=True, max_new_tokens=30)
        assert json.loads(answer["generated_text"]) in ("north", "south")
        assert_matches_peft(ask(server, case), case)

        before = children(server, "shard")
        with ThreadPoolExecutor(1) as pool:
            before[1].suspend()  # the other is then left waiting in a collective
            running = pool.submit(server.post, case.prompt, max_new_tokens=400, ignore_eos_token=True)
            wait_for(lambda: server.metric("lorax_batch_current_size"), 60, server)
            before[1].kill()
            assert running.result().status_code == 424
        wait_for(lambda: server.http.get("/health").status_code == 200, 300, server)
        assert not any(process.is_running() for process in before)

        # Only the last rank reads the end of a packed adapter.
        (packed,) = tmp_path.rglob("*.image")
        content = packed.read_bytes()
        packed.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        assert_matches_peft(ask(server, case), case)
        assert packed.read_bytes() == content
