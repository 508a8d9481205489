"""Every kernel compiles for other chips, and for Hopper in the cases that `test_compiling.py` leaves out."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

COMPILER = Path(__file__).parents[2] / "server/tests/kernels/compile_offline.py"


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("capability", "model", "weights"),
    [
        *((capability, "gemma", "quantised") for capability in ("75", "80", "89")),
        *((capability, "llama3-8b", "") for capability in ("75", "80", "89")),
        *((capability, "gpt2", "") for capability in ("75", "80", "89", "90")),
        *((capability, "half-70b", "awq") for capability in ("75", "80", "89", "90")),
        *((capability, model, "mixers") for capability in ("80", "89") for model in ("qwen3.5", "gemma4")),
        ("90", "qwen2-7b", ""),
    ],
)
def test_every_kernel_compiles_within_the_chips_shared_memory(capability, model, weights):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, COMPILER, capability, f"{model}:{weights}"]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    kernels = [line.split() for line in output.splitlines()]
    assert {"prefill_kernel", "rope_kernel" if weights == "mixers" else "gemm_kernel"} <= {name for name, _ in kernels}
    assert any(name == "dense_kernel" for name, _ in kernels) == (weights in ("quantised", "awq"))
    assert any(name == "rescale_kernel" for name, _ in kernels) == (model == "gemma")
    assert [name for name, spare_bytes in kernels if int(spare_bytes) < 0] == []
