"""One server for all the clients, with keys, updates and a limit that a test can reach."""

import json
import shutil
from contextlib import ExitStack, contextmanager

import pytest

from ..harness import OFFLINE, serve, wait_for

API_KEY, ADMIN_KEY = "a-key", "an-admin-key"
LIMIT = 4


@pytest.fixture(scope="package")
def server(cases, tmp_path_factory):
    # The tiny tokenizer spells tools out almost letter by letter, so they need a longer context.
    base = shutil.copytree(cases.base(), tmp_path_factory.mktemp("base") / "llama")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))

    flags = ["--adapter-root", cases.folder, "--pool-memory", "128MiB", "--host-cache-size", "64MiB"]
    flags += ["--api-key", API_KEY, "--admin-key", ADMIN_KEY, "--max-concurrent-requests", LIMIT]
    flags += ["--allow-adapter-updates", "--state-dir", tmp_path_factory.mktemp("state"), "--served-model-name", "tiny"]
    with serve(base, tmp_path_factory.mktemp("cache"), *flags, env=OFFLINE) as running:
        running.api_key, running.admin_key = API_KEY, ADMIN_KEY
        running.http.headers["Authorization"] = f"Bearer {API_KEY}"
        yield running


@pytest.fixture
def full(server):
    """Within this context, the base model has as many requests as the server takes, each of a million tokens."""

    @contextmanager
    def filled():
        body = {"model": "tiny", "prompt": ["the"] * 2000, "max_tokens": 500, "ignore_eos": True, "stream": True}
        with ExitStack() as streams:
            for _ in range(LIMIT):
                streams.enter_context(server.http.stream("POST", "/v1/completions", json=body)).raise_for_status()
            yield
        wait_for(lambda: server.metric("lorax_batch_current_size") + server.metric("lorax_queue_length") == 0, 60)

    return filled
