"""TRL's GRPO trainer, its async client and verifiers' training client, against a server with no flag about logprobs."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import peft
import pytest
import torch
import transformers

from ..harness import serve
from .conftest import EXAMPLES, MODEL


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    flags = ["--allow-adapter-updates", "--state-dir", tmp_path_factory.mktemp("state"), "--max-total-tokens", 512]
    flags += ["--pool-memory", "256MiB", "--host-cache-size", "64MiB"]
    with serve(MODEL, tmp_path_factory.mktemp("cache"), *flags, cwd=folder) as running:
        running.folder = folder
        yield running


def run(python, script, server, *arguments, **variables):
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1", **variables}
    command = [python, Path(__file__).with_name(script), server.url, *arguments]
    done = subprocess.run(command, cwd=server.folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stdout[-3000:]}{done.stderr[-6000:]}{server}"
    print(done.stdout)
    return done.stdout


def test_trl_trains_on_logprobs_that_agree_with_its_own(tools, served):
    # The checkers have `datasets` and `aiohttp`, which TRL needs.
    path = os.pathsep.join(map(str, [tools / "trl", EXAMPLES.parent]))
    run(tools / "checkers/bin/python", "trl_clients.py", served, PYTHONPATH=path)
    stored = {adapter["id"] for adapter in served.http.get("/adapters").json()["adapters"]}
    assert {"trl-policy-v3", "async-v1"} <= stored and "trl-policy-v2" not in stored


def test_verifiers_gets_the_logprobs_that_it_sampled_with(tools, served):
    folder = shutil.copytree(EXAMPLES / "pirate", served.folder / "pirate")
    served.http.post("/load_lora_adapter", json={"lora_name": "policy", "lora_path": str(folder)}).raise_for_status()
    printed = run(tools / "verifiers/bin/python", "verifiers_client.py", served, MODEL, "policy")
    prompt, tokens, logprobs = json.loads(printed.splitlines()[-1])

    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        logits = peft.PeftModel.from_pretrained(base, folder)(torch.tensor([prompt + tokens])).logits[0, -9:-1]
    assert logprobs == pytest.approx((logits / 0.7).log_softmax(-1)[range(8), tokens].tolist(), abs=1e-3)
