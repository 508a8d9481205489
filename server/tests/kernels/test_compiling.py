import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

NOT_IN_LLAMA = {f"{name}_kernel" for name in ("rescale", "dense", "reorder", "layer_inputs", "mean_squares")}
NOT_IN_LLAMA |= {"round_inputs_kernel", "prefill_kernel"}
NOT_IN_LLAMA |= {f"delta_{name}_kernel" for name in ("convolve", "solve", "scan", "finish", "step")}
NOT_IN_LLAMA |= {f"{name}_kernel" for name in ("route", "sort_pairs", "list_bands", "expert_shrink", "grouped_gemm")}
NOT_IN_LLAMA |= {"combine_kernel"}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "model", ["gemma:quantised qwen3.5:mixers gemma4:mixers olmo:mixers gpt-oss:mxfp4", "llama3-8b"]
)
def test_every_kernel_compiles_for_hopper_within_its_shared_memory(model):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_offline.py"), "90", *model.split()]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    kernels = [line.split()[1:] for line in output.splitlines()]

    sources = "".join(file.read_text() for file in (Path(__file__).parents[2] / "lorax_server").rglob("*.py"))
    unused = set(re.findall(r"^def (\w+_kernel)\(", sources, re.MULTILINE)) - {name for name, _ in kernels}
    assert unused == (NOT_IN_LLAMA if model == "llama3-8b" else set())
    assert [name for name, spare_bytes in kernels if int(spare_bytes) < 0] == []
