"""A real kube-apiserver, which has no node, and Helm releases in it."""

import base64
import json
import secrets
import ssl
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from support import (
    CHART,
    TIMEOUT_S,
    CommandError,
    Json,
    find_free_port,
    generate_certificates,
    require_programs,
    run_command,
    run_in_background,
    wait_until,
)

CRD_PATH = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


class Cluster:
    def __init__(self, directory: Path) -> None:
        self.directory, self.port, self.token = directory, find_free_port(), secrets.token_hex()
        self.url = f"https://localhost:{self.port}"
        tls_context = ssl.create_default_context(cadata=generate_certificates(directory)["ca.crt"])
        tls_context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        handlers = [
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPSHandler(context=tls_context),
        ]
        self.opener = urllib.request.build_opener(*handlers)

    def send_request(self, path: str, body: Json | None = None, method: str | None = None) -> Json:
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        data = json.dumps(body).encode() if body else None
        try:
            request = urllib.request.Request(self.url + path, data, headers, method=method)
            with self.opener.open(request, timeout=TIMEOUT_S) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise CommandError(error.read().decode()) from error

    def has_resource(self, path: str) -> bool:
        try:
            return bool(self.send_request(path))
        except (OSError, CommandError):
            return False

    def create_crd(self, definition: Json) -> None:
        self.send_request(CRD_PATH, definition)
        spec = definition["spec"]
        path = f"/apis/{spec['group']}/{spec['versions'][-1]['name']}"
        wait_until(path, lambda: self.has_resource(path))

    def create_release(self, namespace: str) -> "Release":
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.send_request("/api/v1/namespaces", {"metadata": {"name": namespace, "labels": labels}})
        return Release(self, namespace)


class Release:
    """A release named `runlog`, in its own namespace."""

    def __init__(self, cluster: Cluster, namespace: str) -> None:
        self.cluster, self.namespace = cluster, namespace

    def run_helm(self, *arguments: str | Path, stdin: str = "") -> str:
        env = {
            "HOME": str(self.cluster.directory),
            "HELM_KUBEAPISERVER": self.cluster.url,
            "HELM_KUBECAFILE": str(self.cluster.directory / "ca.crt"),
            "HELM_KUBETOKEN": self.cluster.token,
        }
        return run_command("helm", *arguments, "--namespace", self.namespace, env=env, stdin=stdin)

    def apply_chart_values(self, verb: str, values: Json, chart: Path = CHART) -> None:
        self.run_helm(verb, "runlog", chart, "--values", "-", stdin=yaml.dump(values))

    def get_resource(self, api: str, path: str) -> Json:
        return self.cluster.send_request(f"{api}/namespaces/{self.namespace}/{path}")

    def get_deployment(self) -> Json:
        return self.get_resource("/apis/apps/v1", "deployments/runlog")

    def get_admin_key(self) -> bytes:
        return base64.b64decode(self.get_resource("/api/v1", "secrets/runlog-auth")["data"]["key"])

    def assert_pods_are_admitted(self) -> None:
        """Asserts that both pods are valid, and meet the `restricted` Pod Security Standard."""
        server = self.get_deployment()["spec"]["template"]
        server["metadata"]["name"] = "server"
        for pod in [server, yaml.safe_load(self.run_helm("get", "hooks", "runlog"))]:
            self.cluster.send_request(f"/api/v1/namespaces/{self.namespace}/pods?dryRun=All", pod)


@contextmanager
def run_cluster(directory: Path) -> Iterator[Cluster]:
    require_programs("helm", "etcd", "kube-apiserver")
    cluster = Cluster(directory)
    (directory / "tokens").write_text(f"{cluster.token},admin,admin,system:masters\n")
    clients, peers = (f"http://127.0.0.1:{find_free_port()}" for _ in range(2))
    etcd = f"""etcd --data-dir etcd --unsafe-no-fsync
        --listen-client-urls {clients} --advertise-client-urls {clients} --listen-peer-urls {peers}
        --initial-advertise-peer-urls {peers} --initial-cluster default={peers}"""
    server = f"""kube-apiserver --etcd-servers {clients} --token-auth-file tokens
        --bind-address 127.0.0.1 --secure-port {cluster.port}
        --advertise-address 127.0.0.1 --endpoint-reconciler-type none
        --tls-cert-file tls.crt --tls-private-key-file tls.key
        --service-account-key-file tls.crt --service-account-signing-key-file tls.key
        --service-account-issuer {cluster.url} --service-cluster-ip-range 10.0.0.0/24
        --disable-admission-plugins ServiceAccount"""
    with (
        run_in_background(etcd.split(), directory / "etcd.log"),
        run_in_background(server.split(), directory / "api.log") as api,
    ):
        wait_until(
            "the API", lambda: api.poll() or cluster.has_resource("/api/v1/namespaces/default")
        )
        assert api.poll() is None
        yield cluster
