"""Every kernel compiles for Hopper. `heavy/test_other_chips.py` checks the other chips in the same way.

LORAX_EVERY_VARIANT=1 compiles all the variants, and not only those that `variants.py` chooses.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# By model, the first chip that serves it.
MODELS = dict.fromkeys(["gemma:quantised", "llama3-8b", "gpt2", "half-70b:awq", "qwen2-7b", "olmo:mixers"], 75)
MODELS |= dict.fromkeys(["qwen3.5:mixers", "gemma4:mixers", "gpt-oss:mxfp4", "qwen3-moe:mixers"], 80)
MODELS |= {"llama3-8b:fp8": 89}
DELTA_NET = {f"delta_{name}_kernel" for name in ("convolve", "solve", "scan", "finish", "step")}
EXPERTS = {
    f"{name}_kernel" for name in ("route", "sort_pairs", "list_bands", "expert_shrink", "grouped_gemm", "combine")
}
# The kernels that only some models launch.
ONLY_IN = {
    "dense_kernel": {"gemma:quantised", "half-70b:awq"},
    "reorder_kernel": {"gemma:quantised"},
    "rescale_kernel": {"gemma:quantised"},
    "layer_inputs_kernel": {"gemma4:mixers"},
    "mean_squares_kernel": {"olmo:mixers"},
    "round_inputs_kernel": {"llama3-8b:fp8"},
}
ONLY_IN |= {name: {"qwen3.5:mixers"} for name in DELTA_NET}
ONLY_IN |= {name: {"gpt-oss:mxfp4", "qwen3-moe:mixers"} for name in EXPERTS}


def kernels_for(capability):
    sources = "".join(file.read_text() for file in (HERE.parents[1] / "lorax_server").rglob("*.py"))
    names = set(re.findall(r"^def (\w+_kernel)\(", sources, re.MULTILINE))
    names -= {name for name, models in ONLY_IN.items() if min(map(MODELS.get, models)) > capability}
    names -= {"hopper_prefill_kernel"} if capability != 90 else set()
    return names - {"expand_kernel"} if capability < 80 else names


def assert_every_kernel_compiles_and_fits(capability):
    """Returns the kernels that each model launches."""
    models = [model for model, first in MODELS.items() if first <= capability]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, HERE / "compile_offline.py", str(capability), *models]
    command += ["--every"] if os.environ.get("LORAX_EVERY_VARIANT") else []
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    launched, spare = json.loads(done.stdout).values()

    too_large = [it for it in spare if it["shared_bytes"] < 0 or it["tensor_columns"] < 0]
    assert not too_large, too_large
    missing_or_extra = {it["name"] for it in spare} ^ kernels_for(capability)
    assert not missing_or_extra, missing_or_extra
    for name, expected in ONLY_IN.items():
        assert {model for model in models if name in launched[model]} == expected & set(models), name
    return launched


@pytest.mark.timeout(1800)
def test_every_kernel_compiles_for_hopper_within_its_shared_memory():
    launched = assert_every_kernel_compiles_and_fits(90)
    assert kernels_for(90) - set(launched["llama3-8b"]) == {*ONLY_IN, "prefill_kernel"}
    # Hopper's own prefill takes neither FP8 KV nor a head of 512.
    plain = {model for model, names in launched.items() if "prefill_kernel" in names}
    assert plain == {"half-70b:awq", "llama3-8b:fp8", "gemma4:mixers"}
