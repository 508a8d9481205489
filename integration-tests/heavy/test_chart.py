"""What the chart renders, and what it refuses."""

import json

import pytest
import yaml

from .helm import CHART, EXAMPLES, Helm

UPDATES = {"enabled": True, "persistence": {"enabled": True}}
ADMIN = {"secrets": {"adminKey": {"name": "keys"}}}
SCALING = {"autoscaling": {"enabled": True}, "monitoring": {"enabled": True}}


@pytest.fixture
def helm(tools):
    return Helm(tools)


def with_args(*args, **more):
    return {"deployment": {"args": [dict(zip(("name", "value"), arg, strict=False)) for arg in args]}} | more


def with_env(name, value, **more):
    return {"deployment": {"env": [{"name": name, "value": value}]}} | more


@pytest.mark.parametrize("example", EXAMPLES)
def test_lint_passes(helm, example):
    result = helm.run("lint", "--strict", example=example)
    assert result.returncode == 0 and "WARNING" not in result.stdout, result.stdout


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"deployment": {"image": {"repository": "ghcr.io/predibase/lorax"}}}, ["LoRAX's image", "make image"]),
        ({"deployment": {"image": {"repository": "mirror.example/predibase/lorax"}}}, ["LoRAX's image"]),
        ({"adapterUpdates": {"enabled": True}}, ["persistent storage", "adapterUpdates.persistence.enabled"]),
        ({"adapterUpdates": UPDATES, "deployment": {"replicas": 2}}, ["several replicas", "ReadWriteMany"]),
        ({"adapterUpdates": UPDATES}, ["needs a key", "secrets.adminKey.name"]),
        (with_env("KEYS_FILE", "/a", secrets={"keysFile": {"name": "keys"}}), ["secrets.keysFile"]),
        ({"adapterUpdates": UPDATES, **SCALING}, ["several replicas", "adapterUpdates.persistence.accessMode"]),
        ({"cache": {"persistence": {"enabled": True}}, **SCALING}, ["cache.persistence.accessMode"]),
        ({"adapterUpdates": UPDATES, "deployment": {"updateStrategy": {"type": "RollingUpdate"}}}, ["second pod"]),
        ({"cache": {"persistence": {"existingClaim": "models"}}}, ["cache.persistence.enabled"]),
        (with_args(["--allow-adapter-updates"]), ["--allow-adapter-updates in deployment.args", "adapterUpdates"]),
        (with_args(["--state-dir=/data/state"]), ["--state-dir in deployment.args"]),
        (with_env("ALLOW_ADAPTER_UPDATES", True), ["ALLOW_ADAPTER_UPDATES in deployment.env"]),
        (with_env("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True"), ["adapterUpdates.enabled"]),
        (with_args(["-p", 9000]), ["-p in deployment.args", "service.port"]),
        (with_env("PORT", "80"), ["service.port"]),
        (with_args(["--model", "a/b"], modelId="c/d"), ["--model in deployment.args", "modelId"]),
        (with_args(["--api-key", "old"], secrets={"apiKey": {"name": "keys"}}), ["secrets.apiKey"]),
        ({"autoscaling": {"enabled": True}}, ["no metrics", "monitoring.enabled"]),
        (SCALING | {"autoscaling": {"enabled": True, "minReplicas": 5}}, ["autoscaling.maxReplicas"]),
        ({"deployment": {"replica": 2}}, ["schema", "replica"]),
        ({"deployment": {"args": ["--eager"]}}, ["schema", "/deployment/args/0"]),
        ({"cache": {"persistence": {"size": "100GB"}}}, ["schema", "/cache/persistence/size"]),
        ({"secrets": {"hubToken": "hf_pasted"}}, ["schema", "/secrets/hubToken"]),
    ],
)
def test_values_that_could_not_work_are_refused_with_a_remedy(helm, values, words):
    result = helm.run("template", "demo", values=values)
    assert result.returncode == 1
    assert all(word in result.stderr for word in words), result.stderr


def test_flags_and_variables_arrive_as_they_were_written(helm):
    odd = 'a: "b" #c\n{{ d }}'
    values = with_args(["--a", 1000000], ["--b", False], ["--c", 0], ["--d", ""], ["--e"], ["--f", [odd, 0.5]])
    values["deployment"]["env"] = [{"name": "PORT", "value": 8000}, {"name": "DEVICE", "value": "auto"}]
    values["deployment"]["env"] += [{"name": "N", "value": 20000000}, {"name": "API_KEY", "value": ""}]
    container = helm.render(values=values | {"secrets": {"apiKey": {"name": "keys"}}}).container
    assert container["args"][1:] == ["--a", "1000000", "--b", "false", "--c", "0", "--d", "--e", "--f", odd, "0.5"]
    assert container["env"] == [
        {"name": "API_KEY", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "api-key"}}},
        {"name": "LORAX_HOSTNAME", "value": "0.0.0.0"},
        {"name": "PORT", "value": "8000"},
        {"name": "DEVICE", "value": "auto"},
        {"name": "N", "value": "20000000"},
    ]


def test_the_users_probes_and_resources_are_not_mixed_with_ours(helm):
    probe = {"exec": {"command": ["true"]}}
    values = {"deployment": {"livenessProbe": probe, "resources": {"limits": {"memory": "4Gi"}}}}
    container = helm.render(values=values).container
    assert container["livenessProbe"] == probe
    assert container["resources"] == {"requests": {"cpu": "2"}, "limits": {"memory": "4Gi", "nvidia.com/gpu": "1"}}
    without = helm.render("lorax-stock", {"gpu": {"enabled": False}})
    assert "nvidia.com/gpu" not in json.dumps(without.pod)


def test_the_pod_is_placed_named_and_given_time_as_gke_needs(helm):
    objects = helm.render("all-features")
    assert objects.pod["nodeSelector"]["cloud.google.com/gke-accelerator"] == "nvidia-l4"
    assert {"nvidia.com/gpu", "cloud.google.com/gke-spot", "team"} == {t["key"] for t in objects.pod["tolerations"]}
    account = objects.one("ServiceAccount", objects.pod["serviceAccountName"])
    assert account["metadata"]["annotations"]["iam.gke.io/gcp-service-account"].startswith("lorax@")
    sleep, seconds = objects.container["lifecycle"]["preStop"]["exec"]["command"]
    assert sleep == "sleep" and objects.pod["terminationGracePeriodSeconds"] > int(seconds) + 90
    assert "replicas" not in objects.one("Deployment")["spec"], "an upgrade would undo the autoscaler's work"
    metrics = [metric["pods"] for metric in objects.one("HorizontalPodAutoscaler")["spec"]["metrics"]]
    targets = {metric["metric"]["name"]: metric["target"]["averageValue"] for metric in metrics}
    assert targets["prometheus.googleapis.com|lorax_queue_length|gauge"] == "8"


def test_a_volume_that_is_not_shared_never_has_two_pods(helm):
    strategy = helm.render(values=ADMIN | {"adapterUpdates": UPDATES}).one("Deployment")["spec"]["strategy"]
    assert strategy["rollingUpdate"]["maxSurge"] == 0
    assert helm.render(values=ADMIN | {"adapterUpdates": UPDATES, "deployment": {"updateStrategy": strategy}})


def test_each_selector_finds_its_own_pods_and_each_reference_its_object(helm):
    objects = helm.render("all-features", {"service": {"name": "front"}})
    labels = {d["metadata"]["name"]: d["spec"]["template"]["metadata"]["labels"] for d in objects.all("Deployment")}

    def selected(kind, name="demo-lorax"):
        selector = objects.one(kind, name)["spec"]["selector"]
        return [name for name, has in labels.items() if selector.get("matchLabels", selector).items() <= has.items()]

    for kind in ("Deployment", "InferencePool", "PodMonitoring", "PodDisruptionBudget"):
        assert selected(kind) == selected("Service", "front") == ["demo-lorax"]
    picker = objects.one("InferencePool")["spec"]["endpointPickerRef"]
    assert selected("Service", picker["name"]) == ["demo-lorax-picker"]
    assert objects.one("Service", picker["name"])["spec"]["ports"][0]["port"] == picker["port"]["number"]

    route = objects.one("HTTPRoute")["spec"]
    assert objects.one("Gateway", route["parentRefs"][0]["name"])
    backends = {(ref["kind"], ref["name"]) for rule in route["rules"] for ref in rule["backendRefs"]}
    assert all(objects.one(*backend) for backend in backends)
    for kind in ("HealthCheckPolicy", "GCPBackendPolicy"):
        targets = [policy["spec"]["targetRef"] for policy in objects.all(kind)]
        assert {(target["kind"], target["name"]) for target in targets} == backends
    claims = {v["persistentVolumeClaim"]["claimName"] for v in objects.pod["volumes"] if "persistentVolumeClaim" in v}
    assert claims == {"trained", *(claim["metadata"]["name"] for claim in objects.all("PersistentVolumeClaim"))}


def test_the_picker_weighs_the_adapter(helm):
    def weights(example):
        config = helm.render(example).picker_config
        weights = {use["pluginRef"]: use["weight"] for use in config["schedulingProfiles"][0]["plugins"]}
        assert [*weights, "metrics-data-source"] == [plugin["type"] for plugin in config["plugins"]]
        return weights

    usual, fewer = weights("all-features"), weights("other-cluster")
    assert usual["lora-affinity-scorer"] > 0 and set(usual) - set(fewer) == {"prefix-cache-scorer"}


def test_with_keys_the_server_prometheus_and_the_picker_share_a_metrics_key(helm):
    def reference(container):
        (variable,) = (variable for variable in container["env"] if variable["name"] == "METRICS_KEY")
        return variable["valueFrom"]["secretKeyRef"]

    made, own = helm.render("all-features"), helm.render("other-cluster")
    secret = reference(made.container)
    assert list(made.one("Secret", secret["name"])["data"]) == [secret["key"]]
    (endpoint,) = made.one("PodMonitoring")["spec"]["endpoints"]
    assert endpoint["authorization"]["credentials"]["secret"] == reference(made.picker) == secret
    assert made.one("Role", "demo-lorax-metrics")["rules"][0]["resourceNames"] == [secret["name"]]

    (endpoint,) = own.one("PodMonitor")["spec"]["podMetricsEndpoints"]
    assert endpoint["authorization"]["credentials"] == reference(own.picker) == reference(own.container)
    assert reference(own.container)["name"] == "scraping" and not own.all("Secret")
    assert "METRICS_KEY" not in helm.template(values={"monitoring": {"enabled": True}, "gateway": {"enabled": True}})


@pytest.mark.parametrize(
    ("example", "kind", "job"),
    [("all-features", "Rules", "demo-lorax"), ("other-cluster", "PrometheusRule", "default/demo-lorax")],
)
def test_a_releases_alerts_are_the_files_for_its_own_job(helm, example, kind, job):
    expected = (CHART / "files/alerts.yaml").read_text().replace('job="lorax"', f'job="{job}"')
    assert helm.render(example).one(kind)["spec"] == yaml.safe_load(expected)


def test_the_dashboard_reaches_its_config_map_unchanged(helm):
    data = helm.render("all-features").one("ConfigMap", "demo-lorax-dashboard")["data"]
    assert data["lorax.json"] == (CHART / "files/dashboard.json").read_text()
