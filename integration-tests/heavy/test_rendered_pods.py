"""The real launcher, started with the arguments and variables that the chart renders."""

import json
from pathlib import Path

import pytest
import torch

from ..harness import START_SECONDS, token_ids
from ..pods import hub_with, running
from .helm import Helm

SECRETS = {"lorax": {"hub-token": "hf_secret", "api-key": "for-users", "admin-key": "for-admins"}}
SECRETS["demo-lorax-metrics"] = {"metrics-key": "for-scrapers"}
NOT_ROUTED = {"/metrics", "/diagnostics", "/live", "/ping", "/startup"}
NOT_ROUTED |= {"/pause", "/resume", "/is_paused", "/reset_prefix_cache"}  # each acts on one replica


@pytest.fixture
def helm(tools):
    return Helm(tools)


def answers_as_peft_does(pod, case, **parameters):
    answer = pod.generate(case.prompt, max_new_tokens=len(case.tokens), ignore_eos_token=True, **parameters)
    return token_ids(answer) == case.tokens


@pytest.mark.parametrize(
    ("example", "model"),
    [("default", "HuggingFaceTB/SmolLM2-135M-Instruct"), ("lorax-stock", "mistralai/Mistral-7B-Instruct-v0.1")],
)
def test_the_pod_is_live_at_once_and_ready_when_it_can_answer(helm, cases, tmp_path, example, model):
    with hub_with(model, cases.base()) as hub, running(helm.render(example).container, tmp_path, hub.url) as pod:
        told = pod.probe_until_ready()
        assert 503 in told["startup"] and 503 in told["readiness"] and 503 not in told["liveness"]
        assert answers_as_peft_does(pod, cases["llama-base"])
        assert set(hub.authorisations) == {None}
    assert pod.process.returncode == 0
    assert all(json.loads(line) for line in pod.output.splitlines())


def test_a_push_to_one_replica_reaches_another_and_keys_come_from_secrets(helm, cases, tmp_path):
    objects, case = helm.render("all-features"), cases["rank-16"]
    (tmp_path / "state/lost+found").mkdir(parents=True)
    (volume,) = (volume["secret"] for volume in objects.pod["volumes"] if "secret" in volume)
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys" / volume["items"][0]["path"]).write_text('[alice]\nkey = "for-alice"\nadapters = ["pushed"]')
    with (
        hub_with("meta-llama/Llama-3.1-8B-Instruct", cases.base(), "hf_secret") as hub,
        running(objects.container, tmp_path, hub.url, SECRETS) as first,
        running(objects.container, tmp_path, hub.url, SECRETS) as second,
    ):
        for pod in (first, second):
            pod.probe_until_ready()
            assert pod.post("Hello").status_code == 401 and pod.http.get("/metrics").status_code == 200
            pod.http.headers["Authorization"] = "Bearer for-users"
        folder = Path(case.adapter)
        files = {"config": (folder / "adapter_config.json").read_bytes()}
        files["weights"] = (folder / "adapter_model.safetensors").read_bytes()
        assert first.http.put("/adapters/pushed", files=files).status_code == 403
        pushed = first.http.put("/adapters/pushed", files=files, headers={"Authorization": "Bearer for-admins"})
        assert pushed.status_code == 200, pushed.text
        assert answers_as_peft_does(second, case, adapter_id="pushed")
        assert list((tmp_path / "state").rglob("*.safetensors"))
        assert second.http.get("/v1/models/pushed", headers={"Authorization": "Bearer for-alice"}).status_code == 200
        scraped = objects.picker_config["plugins"][-1]["parameters"]["path"].replace("$(METRICS_KEY)", "for-scrapers")
        del second.http.headers["Authorization"]
        assert 'running_lora_adapters="pushed"' in second.http.get(scraped).text
        assert "pushed" not in second.http.get("/metrics").text

        pool, service = (rule["matches"] for rule in objects.one("HTTPRoute")["spec"]["rules"])
        paths = set(first.http.get("/api-doc/openapi.json").json()["paths"])
        assert {match["path"]["value"] for match in pool} <= paths
        assert {path for path in paths if not any(matches(path, **m["path"]) for m in service)} == NOT_ROUTED & paths


def matches(path, type, value):
    return path == value or (type == "PathPrefix" and path.startswith(f"{value}/"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_pod_that_was_promised_a_gpu_does_not_crawl_on_the_cpu(helm, cases, tmp_path):
    container = helm.render(values={"modelId": "acme/base"}).container
    with hub_with("acme/base", cases.base()) as hub, running(container, tmp_path, hub.url, overrides={}) as pod:
        assert pod.process.wait(START_SECONDS) == 1
    assert "cannot use the GPU" in pod.output
