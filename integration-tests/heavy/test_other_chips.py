"""Every kernel compiles for other chips, and for Hopper in the cases that `test_compiling.py` leaves out."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

COMPILER = Path(__file__).parents[2] / "server/tests/kernels/compile_offline.py"
LINEARS = ["gemma:quantised", "llama3-8b", "gpt2", "half-70b:awq"]
FROM_AMPERE_ON = [*LINEARS, "qwen3.5:mixers", "gemma4:mixers", "gpt-oss:mxfp4"]
MODELS = {"75": LINEARS, "80": FROM_AMPERE_ON, "89": FROM_AMPERE_ON, "90": ["gpt2", "half-70b:awq", "qwen2-7b"]}
MAIN_KERNELS = {"mixers": "rope_kernel", "mxfp4": "grouped_gemm_kernel"}


@cache
def compiled(capability):
    """One process compiles all of a chip's models."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, COMPILER, capability, *MODELS[capability]]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("capability", "model"), [(chip, model) for chip in MODELS for model in MODELS[chip]])
def test_every_kernel_compiles_within_the_chips_shared_memory(capability, model):
    done, variant = compiled(capability), model.partition(":")[2]
    assert done.returncode == 0, done.stderr
    kernels = [(name, int(spare)) for its, name, spare in map(str.split, done.stdout.splitlines()) if its == model]
    names = {name for name, _ in kernels}
    assert {"prefill_kernel", MAIN_KERNELS.get(variant, "gemm_kernel")} <= names
    assert ("dense_kernel" in names) == (variant in ("quantised", "awq"))
    assert ("rescale_kernel" in names) == (model == "gemma:quantised")
    assert [name for name, spare_bytes in kernels if spare_bytes < 0] == []
