"""OpenAI's and Anthropic's clients and two agent frameworks, against a real model that chooses its own calls."""

import os
import subprocess
from pathlib import Path

from ..harness import serve

MODEL = "ibm-granite/granite-4.0-350m"


def test_the_clients_work_with_nothing_changed_but_the_address(tools, tmp_path):
    flags = [
        "--api-key",
        "a-key",
        "--served-model-name",
        "granite",
        "--pool-memory",
        "256MiB",
        "--host-cache-size",
        "16MiB",
    ]
    with serve(MODEL, tmp_path, *flags) as server:
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "a-key"}
        env |= {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": "a-key", "ANTHROPIC_AUTH_TOKEN": ""}
        env |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "OTEL_SDK_DISABLED": "true"}
        # The conftest.py files here import torch.
        command = [tools / "agents/bin/python", "-m", "pytest", "--noconftest", "--tb=short"]
        done = subprocess.run(
            [*command, Path(__file__).with_name("agent_clients.py")], env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-12000:] + done.stderr[-4000:]
