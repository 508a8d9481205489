"""Schemathesis makes valid and invalid requests from our OpenAPI document. None may get a 500 or hang.

LORAX_FUZZ_SEED and LORAX_FUZZ_EXAMPLES make a different or a longer run.
"""

import json
import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path

from ..harness import serve, token_ids

CHECKS = ["not_a_server_error", "status_code_conformance", "content_type_conformance", "response_schema_conformance"]
GENERATING = ["/", "/generate", "/generate_stream", "/v1/completions", "/v1/chat/completions"]
GENERATING += ["/v1/responses", "/v1/messages", "/v1/messages/count_tokens"]


def test_no_request_breaks_the_server_or_the_document(tools, cases, tmp_path):
    # Generated adapter ids can reach only this folder. `no_cloud` has sent the buckets to a dead loopback port.
    work, case = tmp_path / "work", cases["rank-3"]
    shutil.copytree(case.adapter, work / "adapter")
    env = {"HF_HUB_OFFLINE": "1", "HF_ENDPOINT": os.environ["AWS_ENDPOINT_URL"], "HF_HOME": str(tmp_path / "hub")}
    flags = ["--adapter-root", work, "--huggingface-hub-cache", tmp_path / "hub"]
    flags += ["--allow-adapter-updates", "--state-dir", tmp_path / "state"]
    # A short context keeps the largest honest request well inside the deadline.
    flags += ["--max-total-tokens", 384, "--pool-memory", "64MiB", "--host-cache-size", "16MiB"]

    with serve(cases.base(), tmp_path / "cache", *flags, env=env, cwd=work) as server:
        command = [tools / "checkers/bin/schemathesis", "run", f"{server.url}/api-doc/openapi.json", "--no-color"]
        command += ["--checks", ",".join(CHECKS), "--request-timeout", "60", "--max-redirects", "0"]
        command += ["--seed", os.environ.get("LORAX_FUZZ_SEED", "1"), "--generation-database", "none"]
        command += ["--max-examples", os.environ.get("LORAX_FUZZ_EXAMPLES", "30"), "--suppress-health-check", "all"]
        command += ["--no-shrink", "--output-sanitize", "false"]
        command += ["--exclude-path", "/pause"]  # it would hold every request after it
        hooks = {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("schemathesis_hooks.py"))}
        done = subprocess.run(command, env=os.environ | hooks | {"FUZZ_ADAPTER": str(work / "adapter")}, cwd=tmp_path)
        assert done.returncode == 0, str(server)

        answers = Counter(tuple(json.loads(line)[:2]) for line in (tmp_path / "answers.jsonl").read_text().splitlines())
        print(answers.total(), "requests:", sorted(answers.items()))
        assert [path for path in GENERATING if answers[f"POST {path}", 200] < 20] == []
        assert "panicked" not in server.output and "Traceback" not in server.output, str(server)
        answer = server.generate(case.prompt, adapter_id="./adapter", max_new_tokens=4)
        assert token_ids(answer) == case.tokens[:4]
