"""A long batch, killed twice.

LORAX_BATCH_LINES  its length. Set it to 100000 after a change to launcher/src/batch; that takes three core-minutes
"""

import json
import os
import subprocess
from collections import Counter

import psutil

from ..harness import OFFLINE, launcher_path, serve, wait_for

LINES = int(os.environ.get("LORAX_BATCH_LINES") or 5000)
RESULT_BYTES = 400  # less than any result takes


def test_each_custom_id_comes_exactly_once_and_memory_stays_small(cases, tmp_path):
    models = [None, *(case.adapter for case in cases.of("core") if case.adapter and not case.refuse_word)][:3]
    requests, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    with requests.open("w") as file:
        for n in range(LINES):
            body = {"model": models[n % len(models)], "prompt": [3 + n % 100], "max_tokens": 1, "temperature": 0}
            print(json.dumps({"custom_id": f"line-{n}", "url": "/v1/completions", "body": body}), file=file)
    results.touch()

    flags = ["--adapter-root", cases.folder, "--pool-memory", "64MiB", "--max-num-seqs", "256"]
    with serve(cases.base(), tmp_path / "cache", *flags, env=OFFLINE | {"LOG_LEVEL": "warn"}) as server:
        command = [launcher_path(), "run-batch", "-i", requests, "-o", results, "--url", server.url]
        for size in (RESULT_BYTES * LINES // 3, RESULT_BYTES * LINES * 2 // 3):
            run = subprocess.Popen(command)
            try:
                wait_for(lambda run=run, size=size: results.stat().st_size > size or run.poll() is not None, 900)
                assert run.poll() is None
                memory = psutil.Process(run.pid).memory_info()
            finally:
                run.kill()
                run.wait()
            assert memory.rss - memory.shared < 32 << 20
            assert results.read_bytes().count(b"\n") < LINES
        subprocess.run(command, check=True)

    with results.open("rb") as file:
        seen = Counter((it["custom_id"], it["response"]["status_code"]) for it in map(json.loads, file))
    assert seen == {(f"line-{n}", 200): 1 for n in range(LINES)}
