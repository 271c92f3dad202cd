"""`helm install` and `helm upgrade` against a real kube-apiserver."""

import base64
import shutil
from pathlib import Path

import pytest
import yaml

from kubernetes_api import Cluster
from support import CHART, CommandError, Json, build_foundationdb_values


def test_embedded_keeps_its_key_across_upgrades_and_its_volume_after_uninstall(
    cluster: Cluster,
) -> None:
    release = cluster.create_release("embedded")
    release.apply_chart_values("install", {})
    release.assert_pods_are_admitted()
    key, installed = release.get_admin_key(), release.get_deployment()
    assert key.startswith(b"rlk_") and len(key) == 47

    release.apply_chart_values("upgrade", {})
    assert release.get_deployment()["spec"] == installed["spec"]
    release.apply_chart_values("upgrade", {"config": {"limits": {"default": {"max_open_runs": 9}}}})
    assert release.get_deployment()["spec"]["template"] != installed["spec"]["template"]
    assert release.get_admin_key() == key
    with pytest.raises(CommandError, match="supports only one replica"):
        release.apply_chart_values("upgrade", {"replicas": 2})

    release.apply_chart_values(
        "upgrade", build_foundationdb_values(clusterFile={"secret": "fdb"}) | {"replicas": 2}
    )
    assert (release.get_deployment()["spec"]["replicas"], release.get_admin_key()) == (2, key)
    release.run_helm("uninstall", "runlog")
    claim = release.get_resource("/api/v1", "persistentvolumeclaims/runlog")
    assert "deletionTimestamp" not in claim["metadata"]


def test_foundationdb_is_installed_and_upgraded_to_autoscaling(cluster: Cluster) -> None:
    release = cluster.create_release("existing")
    values = build_foundationdb_values(clusterFile={"configMap": "fdb"}) | {"replicas": 3}
    release.apply_chart_values("install", values)
    key = release.get_admin_key()
    extra_values = {"autoscaling": {"enabled": True}, "tls": {"existingSecret": "certificate"}}
    release.apply_chart_values("upgrade", values | extra_values)
    release.assert_pods_are_admitted()
    assert release.get_admin_key() == key
    scaler = release.get_resource("/apis/autoscaling/v2", "horizontalpodautoscalers/runlog")
    budget = release.get_resource("/apis/policy/v1", "poddisruptionbudgets/runlog")
    assert scaler["spec"]["maxReplicas"] == 10
    assert budget["spec"]["selector"] == release.get_deployment()["spec"]["selector"]


def test_ingress_policy_and_workers_are_valid_and_a_worker_keeps_its_key(cluster: Cluster) -> None:
    release = cluster.create_release("workers")
    peers = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "edge"}}}]
    values = {
        "tls": {"existingSecret": "certificate"},
        "ingress": {"enabled": True, "host": "runlog.example.com", "className": "traefik"},
        "networkPolicy": {"enabled": True, "clients": peers, "monitors": peers},
        "workers": {"billing": {"image": "billing:1"}},
    }
    release.apply_chart_values("install", values)
    secret_path = "secrets/runlog-worker-billing"
    secret_data = release.get_resource("/api/v1", secret_path)["data"]
    release.apply_chart_values("upgrade", values | {"workers": {"billing": {"image": "billing:2"}}})
    assert release.get_resource("/api/v1", secret_path)["data"] == secret_data
    assert base64.b64decode(secret_data["key"]) != release.get_admin_key()
    deployment = release.get_resource("/apis/apps/v1", "deployments/runlog-worker-billing")
    pod = deployment["spec"]["template"]
    assert pod["spec"]["containers"][0]["image"] == "billing:2"
    pod["metadata"]["name"] = "worker"
    cluster.send_request("/api/v1/namespaces/workers/pods?dryRun=All", pod)
    for path in ["ingresses/runlog", "ingresses/runlog-grpc", "networkpolicies/runlog"]:
        assert release.get_resource("/apis/networking.k8s.io/v1", path)


def test_format_3_servers_are_stopped_first_and_later_upgrades_roll(
    cluster: Cluster, tmp_path: Path
) -> None:
    # The chart of format 3 always rolled, and gave its pods no format label.
    old_chart = shutil.copytree(CHART, tmp_path / "runlog")
    pod_template = old_chart / "templates/_pod.tpl"
    lines = pod_template.read_text().splitlines(keepends=True)
    pod_template.write_text("".join(line for line in lines if "formatLabel" not in line))
    release = cluster.create_release("format")
    values = build_foundationdb_values(clusterFile={"configMap": "fdb"}) | {"replicas": 3}
    pods_path = "/api/v1/namespaces/format/pods"

    def apply_chart(verb: str, chart: Path = CHART) -> str:
        release.apply_chart_values(verb, values, chart)
        return release.get_deployment()["spec"]["strategy"]["type"]

    def create_pod(name: str, template: Json) -> None:
        cluster.send_request(
            pods_path, template | {"metadata": template["metadata"] | {"name": name}}
        )

    assert apply_chart("install", old_chart) == "RollingUpdate"
    old_template = release.get_deployment()["spec"]["template"]
    assert apply_chart("upgrade") == "Recreate"

    # A second upgrade while an old pod is still draining must not start a new pod beside it.
    create_pod("old", old_template)
    assert apply_chart("upgrade") == "Recreate"

    cluster.send_request(f"{pods_path}/old", method="DELETE")
    create_pod("new", release.get_deployment()["spec"]["template"])
    create_pod("unrelated", old_template | {"metadata": {}})
    assert apply_chart("upgrade") == "RollingUpdate"


@pytest.mark.operator_crd
def test_operator_crd_accepts_the_cluster(cluster: Cluster, pytestconfig: pytest.Config) -> None:
    cluster.create_crd(yaml.safe_load(pytestconfig.getoption("operator_crd").read_text()))
    release = cluster.create_release("operated")

    def get_stored_spec() -> Json:
        api = "/apis/apps.foundationdb.org/v1beta2"
        return release.get_resource(api, "foundationdbclusters/runlog-fdb")["spec"]

    release.apply_chart_values("install", build_foundationdb_values(cluster={"create": True}))
    assert get_stored_spec()["databaseConfiguration"]["redundancy_mode"] == "double"
    pod = get_stored_spec()["processes"]["general"]["podTemplate"]["spec"]
    assert release.get_resource("/api/v1", f"serviceaccounts/{pod['serviceAccountName']}")

    spec = {"processCounts": {"storage": 5}}
    release.apply_chart_values(
        "upgrade", build_foundationdb_values(cluster={"create": True, "spec": spec})
    )
    assert get_stored_spec()["processCounts"] == {"storage": 5}
    with pytest.raises(CommandError, match="processCount"):
        misspelt = {"processCount": {"storage": 5}}
        release.apply_chart_values(
            "upgrade", build_foundationdb_values(cluster={"create": True, "spec": misspelt})
        )
    release.run_helm("uninstall", "runlog")
    assert get_stored_spec()
