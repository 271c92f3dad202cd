"""The resources that the chart renders, and the values that it rejects."""

import pytest
import yaml

from support import (
    ROOT,
    CommandError,
    Json,
    build_foundationdb_values,
    get_pod_template,
    render_chart,
)

EXISTING_CLUSTER = build_foundationdb_values(clusterFile={"configMap": "shared"})
OPERATOR_CLUSTER = build_foundationdb_values(cluster={"create": True})
INGRESS = {"enabled": True, "host": "runlog.example.com"}


def get_kinds(resources: dict[str, Json]) -> set[str]:
    return {resource["kind"] for resource in resources.values()}


def get_volume(resources: dict[str, Json], name: str) -> Json:
    return next(
        item for item in get_pod_template(resources)["spec"]["volumes"] if item["name"] == name
    )


def test_the_default_is_one_server_on_a_volume_that_outlives_the_release() -> None:
    resources = render_chart()
    spec = resources["Deployment/runlog"]["spec"]
    assert (spec["replicas"], spec["strategy"]) == (1, {"type": "Recreate"})
    assert get_volume(resources, "store")["persistentVolumeClaim"] == {"claimName": "runlog"}
    claim = resources["PersistentVolumeClaim/runlog"]["metadata"]
    assert claim["annotations"] == {"helm.sh/resource-policy": "keep"}
    assert not get_kinds(resources) & {
        "PodDisruptionBudget",
        "ServiceMonitor",
        "FoundationDBCluster",
        "Ingress",
        "NetworkPolicy",
    }


def test_without_cluster_access_pods_roll_only_if_their_format_is_stated() -> None:
    def get_strategy(running_format: int) -> str:
        values = build_foundationdb_values(clusterFile={"configMap": "shared"})
        values["foundationdb"]["runningFormat"] = running_format
        return render_chart(values)["Deployment/runlog"]["spec"]["strategy"]["type"]

    assert [get_strategy(item) for item in [0, 3, 4]] == ["Recreate", "Recreate", "RollingUpdate"]


def test_the_pods_are_labelled_with_the_servers_store_format() -> None:
    store_format = get_pod_template(render_chart())["metadata"]["labels"]["runlog/store-format"]
    source = (ROOT / "server/crates/kernel/src/state/mod.rs").read_text()
    assert f"FORMAT_VERSION: u32 = {store_format};" in source


def test_the_chart_has_the_version_of_the_crates() -> None:
    version = yaml.safe_load((ROOT / "charts/runlog/Chart.yaml").read_text())["appVersion"]
    assert f'\nversion = "{version}"\n' in (ROOT / "Cargo.toml").read_text()


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"replicas": 2}, "the embedded store supports only one replica"),
        ({"autoscaling": {"enabled": True}}, "the embedded store supports only one replica"),
        ({"store": "foundationdb"}, "needs exactly one of"),
        (
            build_foundationdb_values(cluster={"create": True}, clusterFile={"secret": "s"}),
            "exactly one",
        ),
        (EXISTING_CLUSTER | {"store": "embedded"}, "set store=foundationdb"),
        (EXISTING_CLUSTER | {"autoscaling": {"minReplicas": 11}}, "is greater than"),
        ({"store": "postgres"}, "store"),
        ({"replicaCount": 3}, "replicaCount"),
        ({"env": [{"name": "N", "value": 5}]}, "env"),
        ({"config": {"tls": {"cert": "c"}}}, "tls.existingSecret"),
        ({"config": {"auth": {"keys": {"admin": {"tenant": "t"}}}}}, "is reserved by the chart"),
        ({"files": {"runlog.yaml": "{}"}}, "generated from `config`"),
        ({"files": {"agents/a.yaml": "{}"}}, "agents/a.yaml"),
        ({"ingress": {"enabled": True}}, "needs ingress.host"),
        ({"ingress": INGRESS, "networkPolicy": {"enabled": True}}, "networkPolicy.clients"),
        (
            {"serviceMonitor": {"enabled": True}, "networkPolicy": {"enabled": True}},
            "networkPolicy.monitors",
        ),
        ({"workers": {"billing": {"replicas": 2}}}, "image"),
        ({"workers": {"Billing_1": {"image": "i"}}}, "Billing_1"),
        (
            {"workers": {"a": {"image": "i"}}, "config": {"auth": {"keys": {"worker-a": {}}}}},
            "reserved by the chart for workers.a",
        ),
    ],
)
def test_invalid_values_are_rejected_with_the_cause(values: Json, cause: str) -> None:
    with pytest.raises(CommandError, match=cause):
        render_chart(values)


def test_on_foundationdb_servers_are_stateless_and_scalable() -> None:
    fixed = render_chart(EXISTING_CLUSTER | {"replicas": 3})
    assert fixed["Deployment/runlog"]["spec"]["replicas"] == 3
    assert get_volume(fixed, "store") == {"name": "store", "emptyDir": {}}
    assert get_volume(fixed, "cluster-file")["configMap"]["name"] == "shared"
    assert fixed["PodDisruptionBudget/runlog"]["spec"]["maxUnavailable"] == 1
    assert not get_kinds(fixed) & {"PersistentVolumeClaim", "HorizontalPodAutoscaler"}

    scaled = render_chart(EXISTING_CLUSTER | {"autoscaling": {"enabled": True}})
    assert "replicas" not in scaled["Deployment/runlog"]["spec"]
    assert scaled["HorizontalPodAutoscaler/runlog"]["spec"]["scaleTargetRef"]["name"] == "runlog"


def test_the_cluster_file_is_the_one_that_the_operator_writes() -> None:
    resources = render_chart(OPERATOR_CLUSTER)
    assert "FoundationDBCluster/runlog-fdb" in resources
    assert get_volume(resources, "cluster-file")["configMap"] == {
        "name": "runlog-fdb-config",
        "items": [{"key": "cluster-file", "path": "fdb.cluster"}],
    }


@pytest.mark.parametrize("values", [{}, OPERATOR_CLUSTER])
def test_root_filesystems_are_read_only_and_the_grace_period_covers_the_drain(values: Json) -> None:
    resources = render_chart(values | {"drainSeconds": 600})
    server = get_pod_template(resources)["spec"]
    assert {"name": "RUNLOG_GRACE", "value": "600s"} in server["containers"][0]["env"]
    assert server["terminationGracePeriodSeconds"] >= 610
    for spec in [server, resources["Pod/runlog-test"]["spec"]]:
        assert spec["securityContext"]["runAsNonRoot"]
        for container in spec["containers"] + spec.get("initContainers", []):
            assert container["securityContext"]["readOnlyRootFilesystem"]


def test_pods_roll_when_their_files_change_and_not_otherwise() -> None:
    changes = [{}, {"config": {"agents": ["a"]}}, {"files": {"a": "1"}}, {"files": {"a": "2"}}]
    pods = [get_pod_template(render_chart(values)) for values in changes]
    assert len({pod["metadata"]["annotations"]["checksum/config"] for pod in pods}) == len(changes)
    assert get_pod_template(render_chart()) == pods[0]


def test_file_contents_are_preserved() -> None:
    texts = ["{{last}}\n", "\ufeffa: 1\r\n", "  indented\n\n", "---\nno end", "", "é: '#'\n"]
    files = {f"z{number}": text for number, text in enumerate(texts)}
    assert render_chart({"files": files})["ConfigMap/runlog"]["data"].items() >= files.items()


def test_secrets_are_given_by_reference() -> None:
    resources = render_chart(
        {
            "auth": {"existingSecret": "mine", "key": "token"},
            "tls": {"existingSecret": "certificate"},
            "envFrom": [{"secretRef": {"name": "providers"}}],
        }
    )
    assert "Secret" not in get_kinds(resources)
    server = get_pod_template(resources)["spec"]["containers"][0]
    reference = {"secretKeyRef": {"name": "mine", "key": "token"}}
    assert {"name": "RUNLOG_ADMIN_KEY", "valueFrom": reference} in server["env"]
    assert server["envFrom"] == [{"secretRef": {"name": "providers"}}]
    test_secret = resources["Pod/runlog-test"]["spec"]["volumes"][-1]["secret"]
    assert [item["key"] for item in test_secret["items"]] == ["ca.crt"]


def test_metrics_are_scraped_and_never_on_the_public_service() -> None:
    resources = render_chart(
        {"serviceMonitor": {"enabled": True}, "service": {"type": "LoadBalancer"}}
    )
    monitor = resources["ServiceMonitor/runlog"]["spec"]
    public, private = resources["Service/runlog"], resources["Service/runlog-monitor"]
    expected_labels = monitor["selector"]["matchLabels"].items()
    assert expected_labels <= private["metadata"]["labels"].items()
    assert not expected_labels <= public["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] == private["spec"]["ports"][0]["name"]
    assert [port["targetPort"] for port in public["spec"]["ports"]] == ["grpc"]
    test_pod_labels = resources["Pod/runlog-test"]["metadata"]["labels"]
    assert not public["spec"]["selector"].items() <= test_pod_labels.items()


def test_overlays_add_to_lists_and_can_turn_a_setting_off() -> None:
    extra = {"name": "extra", "emptyDir": {}}
    pod = {"spec": {"volumes": [extra], "nodeSelector": {"disk": "ssd"}}}
    container = {"securityContext": {"readOnlyRootFilesystem": False}}
    resources = render_chart({"pod": pod, "container": container})
    spec = get_pod_template(resources)["spec"]
    assert get_volume(resources, "store") and get_volume(resources, "extra") == extra
    assert spec["nodeSelector"] == {"disk": "ssd"}
    assert spec["containers"][0]["securityContext"] == {
        "readOnlyRootFilesystem": False,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
    }


@pytest.mark.parametrize(
    ("tls_secret", "expected"), [("", ["HTTP", "GRPC", "h2c"]), ("s", ["HTTPS", "GRPCS", "https"])]
)
def test_ingresses_use_the_servers_protocols(tls_secret: str, expected: list[str]) -> None:
    nginx = "nginx.ingress.kubernetes.io"
    annotations = {"annotations": {f"{nginx}/proxy-body-size": "9m"}, "grpcAnnotations": {"a": "b"}}
    resources = render_chart(
        {"ingress": INGRESS | annotations, "tls": {"existingSecret": tls_secret}}
    )
    names = ["Ingress/runlog", "Ingress/runlog-grpc", "Service/runlog"]
    http, grpc, service = (resources[name]["metadata"]["annotations"] for name in names)
    assert [
        http[f"{nginx}/backend-protocol"],
        grpc[f"{nginx}/backend-protocol"],
        service["traefik.ingress.kubernetes.io/service.serversscheme"],
    ] == expected
    assert http[f"{nginx}/proxy-buffering"] == "off"
    assert http[f"{nginx}/proxy-body-size"] == grpc[f"{nginx}/proxy-body-size"] == "9m"
    assert (http.get("a"), grpc.get("a")) == (None, "b")
    for name in names[:2]:
        assert resources[name]["spec"]["tls"] == [{"hosts": [INGRESS["host"]]}]


def test_network_policy_admits_only_the_releases_pods_and_the_listed_peers() -> None:
    resources = render_chart({"networkPolicy": {"enabled": True}, "workers": {"a": {"image": "i"}}})
    spec = resources["NetworkPolicy/runlog"]["spec"]
    (rule,) = spec["ingress"]
    (peer,) = rule["from"]
    assert (spec["policyTypes"], rule["ports"]) == (["Ingress"], [{"port": "grpc"}])
    assert spec["podSelector"] == resources["Deployment/runlog"]["spec"]["selector"]
    worker = resources["Deployment/runlog-worker-a"]["spec"]["template"]
    for pod in [worker, resources["Pod/runlog-test"]]:
        assert peer["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()

    client, monitor = ({"podSelector": {"matchLabels": {"app": name}}} for name in "cm")
    egress = [{"ports": [{"port": 443}]}]
    policy = {"enabled": True, "clients": [client], "monitors": [monitor], "egress": egress}
    spec = render_chart({"networkPolicy": policy})["NetworkPolicy/runlog"]["spec"]
    assert spec["ingress"] == [
        {"ports": [{"port": "grpc"}], "from": [peer, client]},
        {"ports": [{"port": "monitor"}], "from": [monitor]},
    ]
    assert (spec["policyTypes"], spec["egress"]) == (["Ingress", "Egress"], egress)


def test_each_worker_has_its_own_pods_and_key_and_no_server_secret() -> None:
    variable = {"name": "MODE", "value": "fast"}
    workers = {
        "a": {"image": "a:1", "replicas": 0, "env": [variable], "drainSeconds": 600},
        "b-2": {"image": "b:1", "existingSecret": "mine", "pod": {"spec": {"hostname": "b"}}},
    }
    resources = render_chart({"workers": workers, "tls": {"existingSecret": "certificate"}})
    first, second = (resources[f"Deployment/runlog-worker-{name}"]["spec"] for name in workers)
    assert (first["replicas"], second["replicas"]) == (0, 1)
    assert first["template"]["spec"]["terminationGracePeriodSeconds"] > 600
    assert variable in first["template"]["spec"]["containers"][0]["env"]
    assert second["template"]["spec"]["hostname"] == "b"
    assert "Secret/runlog-worker-b-2" not in resources
    for spec, secret_name in [(first, "runlog-worker-a"), (second, "mine")]:
        labels, pod = spec["template"]["metadata"]["labels"], spec["template"]["spec"]
        assert not resources["Service/runlog"]["spec"]["selector"].items() <= labels.items()
        references = [
            item["valueFrom"] for item in pod["containers"][0]["env"] if "valueFrom" in item
        ]
        assert references == [{"secretKeyRef": {"name": secret_name, "key": "key"}}]
        assert [item["key"] for item in pod["volumes"][-1]["secret"]["items"]] == ["ca.crt"]
    assert first["selector"] != second["selector"]


def test_long_release_names_are_truncated_without_collisions() -> None:
    first, second = (render_chart(OPERATOR_CLUSTER, "x" * 52 + last) for last in "ab")
    assert not first.keys() & second.keys()
    assert all(len(item["metadata"]["name"]) <= 40 for item in first.values())
