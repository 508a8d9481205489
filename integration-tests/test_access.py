"""One server with tenants, on a state directory that the first release wrote.

Users have directories like those in states/, so they must never be edited or regenerated.
"""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from lorax import Client

from .harness import OFFLINE, SMALL, serve, wait_for
from .reference import assert_greedy_answer_of

STATES = Path(__file__).with_name("states")
PROMPT = "the small boat left harbour before dawn and its crew counted nets while gulls circled over cold water"
KEYS = '[alice]\nkey = "alices-secret"\nadapters = ["alice/*"]\nupdates = ["alice/*"]\n'


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("access")
    (home / "keys.toml").write_text(KEYS)
    shutil.copytree(STATES / "41b5f0b", home / "state")
    return home


@pytest.fixture(scope="module")
def server(cases, home):
    flags = ["--keys-file", home / "keys.toml", "--admin-key", "admins-secret", "--adapter-root", home]
    flags += ["--allow-adapter-updates", "--state-dir", home / "state", "--json-output"]
    with serve(cases.base(), home / "cache", *SMALL, *flags, env=OFFLINE | {"LOG_LEVEL": "debug"}) as running:
        running.http.headers["Authorization"] = "Bearer admins-secret"
        yield running


def records(state):
    return {record["name"]: record for record in (json.loads(file.read_text()) for file in state.glob("names/*.json"))}


def folder_of(state, record):
    (folder,) = state.glob(f"folders/*-{record['update']}")
    return folder


def log_lines(server):
    return [json.loads(line) for line in server.output.splitlines()]


def push(server, name, folder, **config):
    files = {"config": json.dumps(json.loads((folder / "adapter_config.json").read_text()) | config).encode()}
    files["weights"] = (folder / "adapter_model.safetensors").read_bytes()
    assert server.http.put(f"/adapters/{name}", files=files).status_code == 200


def test_every_adapter_that_the_release_stored_is_served_at_its_version_and_as_peft_serves_it(server, cases):
    stored = records(STATES / "41b5f0b")
    assert {entry["id"] for entry in server.http.get("/adapters").json()["adapters"]} == {"alice/pushed é", "loaded"}
    prompt_ids = transformers.AutoTokenizer.from_pretrained(cases.base())(PROMPT).input_ids
    for name, record in stored.items():
        response = server.post(PROMPT, adapter_id=name, max_new_tokens=4, ignore_eos_token=True, details=True)
        assert response.headers.get("x-adapter-version") == record["version"], response.text
        base = transformers.AutoModelForCausalLM.from_pretrained(cases.base(), dtype=torch.float32)
        model = peft.PeftModel.from_pretrained(base, folder_of(STATES / "41b5f0b", record)).eval()
        assert_greedy_answer_of(model, prompt_ids, response.json(), name)


def test_a_stored_adapter_whose_weights_were_partly_zeroed_is_refused(server, cases, home):
    push(server, "rotting", Path(cases["rank-16"].adapter))
    with open(
        folder_of(home / "state", records(home / "state")["rotting"]) / "adapter_model.safetensors", "r+b"
    ) as file:
        file.seek(-40 << 10, 2)
        file.write(bytes(40 << 10))
    merge = {"ids": ["rotting", "loaded"], "weights": [1, 1], "merge_strategy": "cat"}
    assert "damaged or were edited" in server.post(PROMPT, merged_adapters=merge).json()["error"]
    # Until then the server has the adapter as it was pushed.
    for packed in [file for file in (home / "cache").rglob("*") if file.is_file() and file.stat().st_size > 40 << 10]:
        packed.unlink()
    response = server.post(PROMPT, adapter_id="rotting", max_new_tokens=1)
    assert response.status_code == 424 and "damaged or were edited" in response.text


def test_a_stored_adapter_cannot_be_named_by_its_folder(server, home):
    assert server.post(PROMPT, adapter_id=server.http.get("/v1/models/loaded").json()["root"]).status_code == 403


def test_an_adapter_that_names_another_base_is_served_and_shown_and_logged_once(server, cases):
    push(server, "stranger", Path(cases["rank-3"].adapter), base_model_name_or_path="org/another")
    for _ in range(2):
        server.generate(PROMPT, adapter_id="stranger", max_new_tokens=1)
    listed = {entry.id: entry for entry in Client(server.url, api_key="admins-secret").list_adapters()}
    assert listed["stranger"].base_model_name == "org/another"
    wait_for(lambda: server.output.count('"adapter":"stranger"') >= 3, 60, server)
    assert [line["base_model_name"] for line in log_lines(server) if "base_model_name" in line] == ["org/another"]


def test_the_sdk_salts_the_cache_and_the_log_names_the_tenant_and_no_key(server):
    def hits(salt):
        before = server.metric("lorax_prefix_hit_tokens_total")
        Client(server.url, api_key="alices-secret").generate(PROMPT, max_new_tokens=1, cache_salt=salt)
        return server.metric("lorax_prefix_hit_tokens_total") > before

    # Kubernetes' endpoint picker can only put its key in the path.
    for method in ("GET", "POST"):
        for key in ("admins-secret", "nobodys-secret"):
            server.http.request(method, f"/metrics/{key}")
    assert [hits("one"), hits("one"), hits("two")] == [False, True, False]
    wait_for(lambda: server.output.count('"tenant":"alice"') == 3, 60, server)
    assert "s-secret" not in server.output
