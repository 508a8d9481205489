"""The image's settings and the chart's files, as far as they need no outside program. heavy/ has the rest."""

import json
import re
import shutil
import subprocess

import psutil
import yaml

from .dockerfile import ROOT, stages
from .harness import launcher_path, token_ids
from .pods import hub_with, running

CHART = ROOT / "charts/lorax"
METRIC = re.compile(r"\b(?:lorax_|vllm:)\w+")


def test_a_deployment_written_for_lorax_needs_only_our_image(cases, tmp_path):
    probe = {"httpGet": {"path": "/health", "port": "http"}, "timeoutSeconds": 1}
    container = {
        "args": ["--model-id", "acme/private"],
        "env": [{"name": "PORT", "value": "8000"}, {"name": "HUGGING_FACE_HUB_TOKEN", "value": "hf_secret"}],
        "ports": [{"name": "http", "containerPort": 8000}],
        "readinessProbe": probe,
        "livenessProbe": probe,
    }
    with hub_with("acme/private", cases.base(), "hf_secret") as hub, running(container, tmp_path, hub.url) as pod:
        for statuses in pod.probe_until_ready().values():
            assert 503 in statuses
            assert [None] * 3 not in (statuses[at : at + 3] for at in range(len(statuses))), "three probes timed out"
        case = cases["llama-base"]
        answer = pod.generate(case.prompt, max_new_tokens=len(case.tokens), ignore_eos_token=True)
        assert token_ids(answer) == case.tokens
        assert (tmp_path / "data/models--acme--private").is_dir()
        assert "hf_secret" not in pod.output

        for outside in (tmp_path / "tmp/.cache/lorax", "/etc"):
            assert pod.post("Hello", adapter_id=str(outside)).status_code == 403
        assert (tmp_path / "tmp/.cache/lorax").is_dir()
        assert f"{tmp_path}/data" == psutil.Process(pod.process.pid).environ()["ADAPTER_ROOT"]
        shutil.copytree(cases["rank-16"].adapter, tmp_path / "data/mine")
        assert pod.post("Hello", adapter_id="./mine", max_new_tokens=1).status_code == 200
    assert pod.process.returncode == 0


def test_every_metric_that_the_dashboard_alerts_and_chart_name_is_served(server, cases):
    server.generate("Hello", adapter_id=cases["rank-16"].adapter, max_new_tokens=2, ignore_eos_token=True)
    served = set(re.findall(r"^[\w:]+", server.http.get("/metrics").text, re.MULTILINE))
    named = {file.name: set(METRIC.findall(file.read_text())) for file in CHART.rglob("*") if file.is_file()}
    assert all(named[name] for name in ("dashboard.json", "alerts.yaml", "autoscaler.yaml", "monitoring.yaml"))
    assert {file: names - served for file, names in named.items() if names - served} == {}


def test_each_alert_leads_to_a_heading_in_the_docs():
    (group,) = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
    for rule in group["rules"]:
        page, anchor = rule["annotations"]["runbook"].split("#")
        headings = re.findall(r"^#+ (.*)", (ROOT / page).read_text(), re.MULTILINE)
        assert anchor in [heading.lower().replace(" ", "-") for heading in headings], rule["alert"]


def test_no_two_panels_of_the_dashboard_overlap_or_share_an_id():
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    places = [panel["gridPos"] for panel in panels]
    cells = [(at["x"] + x, at["y"] + y) for at in places for x in range(at["w"]) for y in range(at["h"])]
    assert len(set(cells)) == len(cells) and max(cells)[0] == 23
    assert len({panel["id"] for panel in panels}) == len(panels)


def test_the_chart_asks_for_this_version_of_the_image():
    version = subprocess.run([launcher_path(), "--version"], capture_output=True, text=True, check=True).stdout.split()
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version[-1]


def test_the_image_is_built_from_every_crate_and_with_a_rust_that_can_build_them():
    workspace = (ROOT / "Cargo.toml").read_text()
    kept = set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert set(json.loads(re.search(r"members = (\[.*?\])", workspace)[1])) <= kept
    assert all((ROOT / path).exists() for path in kept)
    for source in (file for path in kept for file in (ROOT / path).glob("src/**/*.rs")):
        for embedded in re.findall(r'include_(?:str|bytes)!\("(.*?)"\)', source.read_text()):
            assert (source.parent / embedded).resolve().relative_to(ROOT).parts[0] in kept, source
    needed = re.search(r'rust-version = "1\.(\d+)', workspace)[1]
    assert int(re.match(r"rust:1\.(\d+)", stages()["rust"][0][1])[1]) >= int(needed)
