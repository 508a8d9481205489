"""Every base and its adapters give PEFT's answers when cut into shards.

Shards are threads here, which start at once. `test_shards.py` runs a few bases in real processes.
"""

import pytest
import torch

from lorax_server.adapters import fitting

from . import adapter_cases
from .harness import Case
from .in_process import Shards
from .test_adapters import served
from .tiny_models import BASES, CLASSIC_BASES, VOCAB, Base, build_base, decoder

# The tiny delta nets have two key heads.
SPLITS = [(base, 2) for base in BASES] + [(base, 4) for base in CLASSIC_BASES]
SPLITS += [("gemma4-large", 4), ("olmo3", 4), ("qwen3_moe", 4), ("gpt_oss-mxfp4", 4)]


@pytest.mark.parametrize(("base", "count"), [split for split in SPLITS if split[0] != "llama"])
def test_the_cases_of_each_base_match_peft_on_several_shards(cases, tmp_path, monkeypatch, base, count):
    # So that DoRA reads these small weights in several pieces, as it reads real ones.
    monkeypatch.setattr(fitting, "BLOCK_ROWS", 20)
    monkeypatch.setattr(fitting, "READ_ROWS", 60)
    shards = Shards(served(cases, base), tmp_path, count)
    assert any(case.adapter is None for case in shards.cases)

    def script(driver):
        own, requests, exchanges = shards.threads.own, driver.requests(shards.cases), set()
        for request in requests:
            own.exchanges = 0
            driver.run([request], 1, cache_prefixes=True)
            exchanges.add(own.exchanges)
        assert len(exchanges) == 1, "an adapter needs more exchanges between shards than the base does"
        return driver.run(requests, 2) + driver.speculate(shards.cases, 6)

    shards.assert_match_peft(script)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_vocabulary_may_divide_unevenly_and_grow_into_the_last_shards_padding(tmp_path):
    shape = {"hidden_size": 160, "intermediate_size": 200, "num_attention_heads": 5, "num_key_value_heads": 1}
    (case,) = (it for it in adapter_cases.CASES if it.name == "added-tokens-lora")
    assert VOCAB % 5
    torch.manual_seed(0)
    with torch.no_grad():
        model = build_base(Base(decoder("llama", **shape)), tmp_path / "base")
        record = adapter_cases.build_case(case, model, tmp_path)
    record |= {"base": tmp_path / "base", "adapter": str(tmp_path / record["adapter"])}
    shards = Shards([Case(**record)], tmp_path, 5)
    shards.assert_match_peft(lambda driver: driver.run(driver.requests(shards.cases), adapter_cases.NEW_TOKENS))
