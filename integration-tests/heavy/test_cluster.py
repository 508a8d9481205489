"""The chart on a real API server. It knows its own kinds; custom_kinds.yaml tells it of the others."""

import json

import pytest
import yaml

from ..manual import NEED_A_CLOUD, blocks
from .cluster import start_cluster
from .helm import EXAMPLES, Helm


@pytest.fixture(scope="module")
def cluster(tools, tmp_path_factory):
    with start_cluster(tools / "kubernetes/bin", tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture
def helm(tools, cluster):
    return Helm(tools, cluster.kubeconfig)


def succeeds(result) -> str:
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("example", EXAMPLES)
def test_what_is_rendered_passes_a_server_side_dry_run(cluster, helm, example):
    applied = cluster.dry_run(helm.template(example)).stdout
    assert applied.count("(server dry run)") == len(helm.render(example)) >= 4


def test_the_values_in_the_docs_pass_at_each_step(cluster, helm):
    steps = [block for page in NEED_A_CLOUD for block in blocks(page, "yaml")]
    values = {}
    for step in steps:
        values |= yaml.safe_load(step)
        cluster.dry_run(helm.template(values=values, release="lorax"))
    objects = helm.render(values=values, release="lorax")
    assert all(objects.one(kind, "lorax") for kind in ("Deployment", "Service", "ServiceAccount", "Gateway"))


@pytest.mark.parametrize("release", ["1.0", "true", "a" * 53])
def test_any_release_name_gives_valid_objects(cluster, helm, release):
    cluster.dry_run(helm.template("all-features", release=release))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("startupProbe:", "startUpProbe:"), ("targetPorts:", "ports:"), ("FailOpen", "Open"), ("port: 80,", "port: 0,")],
)
def test_the_dry_run_can_fail(cluster, helm, right, wrong):
    manifests = helm.template("all-features")
    assert right in manifests
    assert cluster.dry_run(manifests.replace(right, wrong), check=False).returncode == 1


def test_the_pods_meet_the_restricted_standard_unless_they_chown(cluster, helm):
    cluster.kubectl("create", "namespace", "strict")
    cluster.kubectl("label", "namespace/strict", "pod-security.kubernetes.io/warn=restricted")
    cluster.dry_run(helm.template("all-features", {"chownVolumes": False}, namespace="strict"))
    assert "PodSecurity" in cluster.dry_run(helm.template("all-features", namespace="strict"), check=False).stderr


def test_a_release_grows_and_is_removed_and_its_pushed_adapters_stay(cluster, helm):
    where = ["--namespace", "life", "demo"]
    notes = succeeds(helm.run("install", "--create-namespace", *where, values={"gateway": {"enabled": True}}))
    assert "no registry has the image lorax-server:" in notes and "asks for no key" in notes
    updates = {"adapterUpdates": {"enabled": True, "persistence": {"enabled": True}}}
    updates |= {"secrets": {"apiKey": {"name": "keys"}}, "monitoring": {"enabled": True}}
    metrics_keys = set()
    for _ in range(2):
        assert "WARNING" not in succeeds(helm.run("upgrade", *where, example="lorax-stock", values=updates))
        metrics_keys.add(
            cluster.kubectl("get", "-n", "life", "secret/demo-lorax-metrics", "-o=jsonpath={.data}").stdout
        )
    assert len(metrics_keys) == 1, "running pods would be left with an old key"
    succeeds(helm.bare("uninstall", *where))
    left = cluster.kubectl("get", "--namespace=life", "--output=name", "deployments,services,pvc").stdout
    assert left.split() == ["persistentvolumeclaim/demo-lorax-state"]
    succeeds(helm.run("install", *where, values=updates))


def test_the_picker_may_watch_its_pool_and_nothing_that_is_secret(cluster, helm):
    notes = succeeds(helm.run("install", "--create-namespace", "--namespace=whole", "demo", example="all-features"))
    assert "WARNING" not in notes

    def may(*action):
        account = "--as=system:serviceaccount:whole:demo-lorax-picker"
        return cluster.kubectl("auth", "can-i", "--namespace=whole", account, *action, check=False).stdout.strip()

    assert [may("watch", "pods"), may("watch", "inferencepools"), may("get", "secrets")] == ["yes", "yes", "no"]


@pytest.mark.parametrize(("real", "said"), [("ReadWriteOnce", "ReadWriteMany"), ("ReadWriteMany", "ReadWriteOnce")])
def test_a_claim_that_exists_is_asked_whether_it_is_shared(cluster, helm, real, said):
    spec = {"accessModes": [real], "resources": {"requests": {"storage": "1Gi"}}}
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": real.lower()}, "spec": spec}
    cluster.kubectl("create", "--filename=-", stdin=json.dumps(claim))
    persistence = {"enabled": True, "existingClaim": real.lower(), "accessMode": said}
    values = {"deployment": {"replicas": 2}, "adapterUpdates": {"enabled": True, "persistence": persistence}}
    values["secrets"] = {"adminKey": {"name": "keys"}}
    result = helm.run("install", "--dry-run=server", "demo", values=values)
    if real == "ReadWriteMany":
        succeeds(result)
    else:
        assert "several replicas" in result.stderr
