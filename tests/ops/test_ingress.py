"""Traefik, configured only by the installed chart, passes gRPC and SSE to a local server."""

import base64
import json
import urllib.request
from pathlib import Path

import pytest
import yaml

from kubelet import Pod
from kubernetes_api import Cluster, Release
from support import (
    RUNLOG,
    TIMEOUT_S,
    CommandError,
    Json,
    find_free_port,
    get_pod_template,
    require_programs,
    run_command,
    run_in_background,
    wait_until,
)

AGENT = "{name: caller, model: pseudo/one, tools: [once]}"


def create_server(release: Release, address: str, directory: Path) -> Pod:
    """Returns the release's pod, which is the Service's only endpoint."""
    items = filter(None, yaml.safe_load_all(release.run_helm("get", "manifest", "runlog")))
    resources = {f"{item['kind']}/{item['metadata']['name']}": item for item in items}
    server = Pod(get_pod_template(resources)["spec"], resources, directory)
    port = server.get_port("grpc")
    server.replacements["0.0.0.0:7470"] = f"{address}:{port}"
    endpoints: Json = {
        "metadata": {"name": "runlog", "labels": {"kubernetes.io/service-name": "runlog"}},
        "addressType": "IPv4",
        "ports": [{"name": "grpc", "port": port}],
        "endpoints": [{"addresses": [address], "conditions": {"ready": True, "serving": True}}],
    }
    path = f"/apis/discovery.k8s.io/v1/namespaces/{release.namespace}/endpointslices"
    release.cluster.send_request(path, endpoints)
    return server


def is_reachable(env: dict[str, str]) -> bool:
    try:
        run_command(RUNLOG, "runs", env=env)
    except CommandError:
        return False
    return True


@pytest.mark.ingress
def test_clients_workers_and_sse_pass_through_traefik(
    cluster: Cluster, pytestconfig: pytest.Config, tmp_path: Path
) -> None:
    require_programs("traefik")
    release, ca_path = cluster.create_release("ingress"), str(cluster.directory / "ca.crt")
    certificate = {
        name: base64.b64encode((cluster.directory / name).read_bytes()).decode()
        for name in ["tls.crt", "tls.key"]
    }
    secret = {"metadata": {"name": "certificate"}, "data": certificate}
    cluster.send_request("/api/v1/namespaces/ingress/secrets", secret)
    ingress = {"enabled": True, "host": "localhost", "existingSecret": "certificate"}
    release.apply_chart_values("install", {"ingress": ingress})
    server = create_server(release, pytestconfig.getoption("pod_address"), tmp_path / "server")

    port, token = find_free_port(), release.get_admin_key().decode()
    url, provider = f"https://localhost:{port}", "--providers.kubernetesingress"
    traefik = f"""traefik --entrypoints.websecure.address=127.0.0.1:{port}
        --global.checknewversion=false --global.sendanonymoususage=false
        {provider}.endpoint={cluster.url} {provider}.token={cluster.token}
        {provider}.certauthfilepath={ca_path}"""
    env = {"RUNLOG_SERVER": url, "RUNLOG_TOKEN": token, "SSL_CERT_FILE": ca_path}
    worker_log, agent_path = tmp_path / "worker.log", tmp_path / "agent.yaml"
    agent_path.write_text(AGENT)
    # Traefik prefers a non-empty KUBECONFIG to its flags.
    controller = run_in_background(traefik.split(), tmp_path / "traefik.log", {"KUBECONFIG": ""})
    with server.start(), controller:
        wait_until("the Ingress", lambda: is_reachable(env))
        worker = [RUNLOG.with_name("test_worker"), url, "worker", "8000"]
        with run_in_background(worker, worker_log, env):
            wait_until("the worker", lambda: "ready" in worker_log.read_text())
            task = json.dumps([[["once", {"label": "it", "until": "released"}]]])
            run_command(RUNLOG, "run", agent_path, task, "--id", "first", "--detach", env=env)

            headers = {"Authorization": f"Bearer {token}"}
            request = urllib.request.Request(f"{url}/v1/runs/first/events", headers=headers)
            with cluster.opener.open(request, timeout=TIMEOUT_S) as events:
                # The tool returns only after this event has arrived, which buffering would prevent.
                assert any(b"aaa.tool.started" in line for line in events)
                (tmp_path / "released").touch()
                assert b"aaa.run.completed" in events.read()
            assert run_command(RUNLOG, "wait", "first", env=env) == '["did it"]\n'
