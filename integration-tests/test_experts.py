"""Mixtures of experts in real servers, and in 16 bits. `test_families.py` and `test_sharding.py` have their cases too.

In 16 bits a router may decide a close call the other way, which changes logprobs by far more than rounding does. So an
answer that differs from the recorded one must be PEFT's answer with some close calls reversed, and with nothing else.
"""

import random
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import peft
import pytest
import torch

from .adapter_cases import CONFIG, NEW_TOKENS, WEIGHTS, set_config
from .harness import OFFLINE, serve
from .in_process import Shards
from .routing import explain
from .test_adapters import PEFT_TOLERANCE, all_at_once, ask, assert_matches_peft, assert_same_as_alone, served
from .test_families import CROWDABLE, HYBRID_TOLERANCE, crowd_out, on_gpu
from .tiny_models import BASES, EXACT, EXPERT_BASES, TEXT, auto_class, edit_tensors

ALTERNATIVES = 5
# The widest lead, in a router's logits, that rounding may reverse. Their spread is 2. On a CPU, bfloat16 reverses
# leads of up to 0.03.
CLOSE = {"cuda": 0.15, "float16": 0.03}


class Answer(NamedTuple):
    tokens: list[int]
    alternatives: list[dict[int, float]]

    @classmethod
    def of(cls, body):
        tokens = body["details"]["tokens"][:NEW_TOKENS]
        return cls(
            [it["id"] for it in tokens], [{o["id"]: o["logprob"] for o in it["alternative_tokens"]} for it in tokens]
        )


def reference(cases, case):
    """What the answer was recorded with: dense weights, and the adapter in PEFT's layout."""

    def original(folder):
        return kept if (kept := cases.folder / "originals" / Path(folder).name).exists() else folder

    model = auto_class(BASES[case.base.name]).from_pretrained(original(case.base), **EXACT)
    return peft.PeftModel.from_pretrained(model, original(case.adapter), torch_device="cpu") if case.adapter else model


def is_as_recorded(answer, case, tolerance):
    pairs = zip(answer.alternatives, case.tokens, case.logprobs, strict=True)
    return answer.tokens == case.tokens and all(
        abs(found[token] - wanted) <= tolerance for found, token, wanted in pairs
    )


def explained(cases, case, answer, device):
    """PEFT is fed the served tokens, so the whole answer is compared even where it has left the recorded one."""
    text = case.prompt_ids + answer.tokens[:-1]
    return explain(reference(cases, case).eval(), text, answer.alternatives, PEFT_TOLERANCE[device], CLOSE[device])


def assert_differ_only_by_close_calls(cases, answers, device):
    """Prints each difference with its cause, which `pytest -rP` shows."""
    unexplained = []
    for case, answer in answers:
        if not is_as_recorded(answer, case, PEFT_TOLERANCE[device]):
            found = explained(cases, case, answer, device)
            cause = f"{list(found.swaps)}, by leads of up to {found.widest:.3f}" if found.swaps else "none"
            print(f"{case.name} differs. Close calls reversed: {cause}. Logprobs are then within {found.error:.3f}")
            unexplained += [case.name] * (found.error > HYBRID_TOLERANCE[device])  # as it covers the alternatives too
    assert not unexplained


def in_16_bits(chosen, cache):
    [driver] = Shards(chosen, cache, dtype="bfloat16").drivers
    driver.alternatives = ALTERNATIVES
    return [(it.case, Answer(it.tokens, it.alternatives)) for it in driver.run(driver.requests(chosen), NEW_TOKENS)]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_in_bfloat16_close_calls_explain_each_difference_and_no_wrong_adapter(cases, tmp_path):
    answers = in_16_bits(served(cases, "qwen3_moe"), tmp_path)
    assert_differ_only_by_close_calls(cases, answers, "cuda")

    # As if the server had read B in the wrong packing, or had left out the LoRA on the experts.
    case = cases["qwen3_moe-unsloth-grouped"]
    for name, fault in {"misread": lambda it: it, "ignored": torch.zeros_like}.items():
        folder = shutil.copytree(case.adapter, tmp_path / name)
        set_config(lora_B_layout="rank_major", unsloth_fused_expert_lora=None)(folder)
        edit_tensors(lambda tensors, fault=fault: {k: fault(t) if ".experts." in k else t for k, t in tensors.items()})(
            folder
        )
        [(_, wrong)] = in_16_bits([replace(case, adapter=str(folder))], tmp_path)
        assert explained(cases, case, wrong, "cuda").error > HYBRID_TOLERANCE["cuda"], name


def fill_the_pool(server):
    """With prompts whose cached blocks push out the idle adapters."""
    rng, evictions = random.Random(0), server.metric("lorax_adapter_evictions_total", tier="device")
    for _ in range(200):
        server.generate(" ".join(rng.choices(TEXT.split(), k=120)), max_new_tokens=1)
        if server.metric("lorax_adapter_evictions_total", tier="device") > evictions:
            return
    pytest.fail("no adapter was evicted")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("base", "device", "count"),
    [
        ("qwen3_moe", "cpu", 1),
        *(on_gpu(base, "cuda", count) for count in (1, 2) for base in EXPERT_BASES),
        *(on_gpu(base, "float16", 1) for base in ("qwen3_moe", "mixtral-awq")),
    ],
)
def test_a_server_with_a_small_pool_matches_peft_alone_and_under_load(cases, tmp_path, base, device, count):
    chosen, new_tokens = served(cases, base), 200 if device != "cpu" and count == 1 else 40
    flags = ["--pool-memory", "8MiB" if device == "cpu" else "4MiB", "--host-cache-size", "1MiB"]
    flags += ["--max-batch-prefill-tokens", "64", *CROWDABLE]
    flags += ["--allow-adapter-updates", "--state-dir", tmp_path / "state"]
    flags += ["--num-shard", count, "--collectives", "gloo"] if count > 1 else []
    options = {"max_new_tokens": new_tokens, "ignore_eos_token": True, "return_k_alternatives": ALTERNATIVES}
    with serve(cases.base(base), tmp_path / "cache", *flags, device=device, cwd=cases.folder, env=OFFLINE) as server:

        def at_once():
            return list(zip(chosen, all_at_once(lambda case: ask(server, case, new_tokens), chosen), strict=True))

        alone = {case.name: server.generate(case.prompt, adapter_id=case.adapter, **options) for case in chosen}
        loaded = at_once()
        fill_the_pool(server)
        loaded += at_once()
        last, before = chosen[-1], server.metric("lorax_preemptions_total")
        for _ in range(10):  # on a GPU, the streams can end before the others arrive
            loaded += crowd_out(server, last, chosen[:-1], new_tokens)
            if server.metric("lorax_preemptions_total") > before:
                break
        else:
            pytest.fail(f"{last.name} was never preempted")
        files = {
            it: (Path(last.adapter) / name).read_bytes() for it, name in (("config", CONFIG), ("weights", WEIGHTS))
        }
        assert server.http.put("/adapters/pushed", files=files).status_code == 200
        loaded.append((last, ask(server, replace(last, adapter="pushed"), new_tokens)))

    for case, answer in loaded:
        assert_same_as_alone(answer, alone[case.name], case, device)
    if device == "cpu":
        for case in chosen:
            assert_matches_peft(alone[case.name], case)
    else:
        assert_differ_only_by_close_calls(cases, [(case, Answer.of(alone[case.name])) for case in chosen], device)
