"""The server, started as the rendered pod would start it, passes its probes and `helm test`."""

import base64
import json
import signal
from pathlib import Path

import pytest

from kubelet import Pod
from support import (
    ROOT,
    RUNLOG,
    TIMEOUT_S,
    CommandError,
    Json,
    build_foundationdb_values,
    find_free_port,
    generate_certificates,
    get_pod_template,
    render_chart,
    require_programs,
    run_command,
    run_in_background,
    scrape_metrics,
    wait_until,
)

EXPECTED_OUTPUT = "runlog answers: ping\n"


def build_secret(entries: dict[str, str]) -> Json:
    return {
        "data": {key: base64.b64encode(text.encode()).decode() for key, text in entries.items()}
    }


def create_pods(resources: dict[str, Json], directory: Path) -> tuple[Pod, Pod]:
    server = Pod(get_pod_template(resources)["spec"], resources, directory / "server")
    test_pod = Pod(resources["Pod/runlog-test"]["spec"], resources, directory / "test")
    test_pod.map_service(resources["Service/runlog"], server)
    return server, test_pod


def wait_for_probe(server: Pod, probe: str, status: str) -> None:
    wait_until(f"{probe} to be {status}", lambda: server.run_probe(probe) == status)


def test_the_default_pod_serves_only_its_key_logs_json_and_drains(tmp_path: Path) -> None:
    server, test_pod = create_pods(render_chart(), tmp_path)
    with server.start() as process:
        for probe in ["startup", "liveness", "readiness"]:
            wait_for_probe(server, probe, "SERVING")
        assert test_pod.run_to_completion() == EXPECTED_OUTPUT
        with pytest.raises(CommandError, match="bearer token"):
            test_pod.run_to_completion(RUNLOG_TOKEN="")
        # As `kubectl exec` would.
        run_command(RUNLOG, "verify", env=server.build_environment())
        process.terminate()
        assert process.wait(TIMEOUT_S) == 0
    lines = [json.loads(line) for line in server.log.read_text().splitlines()]
    expected_fields = {"message": "a run ended", "tenant": "helm-test", "outcome": "success"}
    assert any(line.items() >= expected_fields.items() for line in lines)
    assert server.build_environment()["RUNLOG_ADMIN_KEY"] not in server.log.read_text()


def test_with_tls_and_the_users_own_key_and_files(tmp_path: Path) -> None:
    files = ["hello.yaml", "replies.yaml"]
    values = {
        "tls": {"existingSecret": "certificate"},
        "auth": {"existingSecret": "mine"},
        "config": {
            "providers": {"demo": {"api": "scripted", "script": "replies.yaml"}},
            "agents": ["hello.yaml"],
            "limits": {"default": {"daily_tokens": 50_000_000}},
        },
        "files": {name: (ROOT / "examples/compose" / name).read_text() for name in files},
    }
    resources = render_chart(values) | {
        "Secret/certificate": build_secret(generate_certificates(tmp_path)),
        "Secret/mine": build_secret({"key": "a-key-from-a-file-with-its-line-break\n"}),
    }
    server, test_pod = create_pods(resources, tmp_path)
    with server.start():
        wait_for_probe(server, "readiness", "SERVING")
        assert test_pod.build_environment()["RUNLOG_SERVER"].startswith("https://")
        assert test_pod.run_to_completion() == EXPECTED_OUTPUT
        assert (
            run_command(RUNLOG, "run", "hello", "hi", env=test_pod.build_environment())
            == "You said: hi\n"
        )


def test_a_worker_serves_its_tenant_with_a_restricted_key(tmp_path: Path) -> None:
    command = [
        "sh",
        "-c",
        'exec "$0" "$RUNLOG_SERVER" worker 8000',
        str(RUNLOG.with_name("test_worker")),
    ]
    resources = render_chart(
        {"workers": {"my-tools": {"image": "i", "command": command, "tenant": "acme"}}}
    )
    server, test_pod = create_pods(resources, tmp_path)
    spec = resources["Deployment/runlog-worker-my-tools"]["spec"]["template"]["spec"]
    worker = Pod(spec, resources, tmp_path / "worker")
    worker.map_service(resources["Service/runlog"], server)
    agent = tmp_path / "agent.yaml"
    agent.write_text("{name: caller, model: pseudo/one, tools: [once]}")
    with server.start(), worker.start() as process:
        wait_until("the worker", lambda: process.poll() or "ready" in worker.log.read_text())
        run_command(RUNLOG, "apply", agent, env=worker.build_environment())
        arguments = ["run", "caller", '[[["once", {"label": "it"}]]]', "--tenant", "acme"]
        assert run_command(RUNLOG, *arguments, env=test_pod.build_environment()) == '["did it"]\n'
        with pytest.raises(CommandError, match="scope"):
            run_command(RUNLOG, *arguments, env=worker.build_environment())


@pytest.mark.parametrize(("key", "cause"), [("", "is not set"), ("hunter2", "20 or more")])
def test_weak_key_fails_startup(key: str, cause: str, tmp_path: Path) -> None:
    server, _ = create_pods(render_chart(), tmp_path)
    with pytest.raises(CommandError) as error_info:
        server.run_to_completion(RUNLOG_ADMIN_KEY=key)
    line = json.loads(str(error_info.value))
    assert line["level"] == "ERROR" and "keys.admin" in line["message"] and cause in line["message"]
    assert "hunter2" not in line["message"]


@pytest.mark.foundationdb
def test_foundationdb_outage_fails_only_the_readiness_probe(tmp_path: Path) -> None:
    require_programs("fdbserver", "fdbcli")
    address = f"127.0.0.1:{find_free_port()}"
    connection = f"before:test@{address}\n"
    (tmp_path / "fdb.cluster").write_text(connection)
    fdbserver = f"fdbserver -p {address} -C fdb.cluster --knob-min-available-space-ratio 0.001"

    def run_fdbcli(command: str) -> None:
        run_command("fdbcli", "-C", "fdb.cluster", "--no-status", "--exec", command, cwd=tmp_path)

    # The operator's ConfigMap is empty at first.
    config_map_data = {"cluster-file": ""}
    resources = render_chart(build_foundationdb_values(cluster={"create": True}))
    server, test_pod = create_pods(
        resources | {"ConfigMap/runlog-fdb-config": {"data": config_map_data}}, tmp_path
    )
    with run_in_background(fdbserver.split(), tmp_path / "fdb.log") as database:
        with server.start_init_container() as initialization:
            wait_until("the init container to wait", lambda: "waiting" in server.log.read_text())
            config_map_data["cluster-file"] = connection
            server.write_volumes()
            run_fdbcli("configure new single memory")
            assert initialization.wait(TIMEOUT_S) == 0
        with server.start():
            wait_for_probe(server, "readiness", "SERVING")
            assert test_pod.run_to_completion() == EXPECTED_OUTPUT

            run_fdbcli("coordinators description=after")
            writable_copy = Path(server.build_environment()["RUNLOG_FDB"])
            wait_until(
                "the cluster file to be updated", lambda: "after:" in writable_copy.read_text()
            )

            database.send_signal(signal.SIGSTOP)
            wait_for_probe(server, "readiness", "NOT_SERVING")
            assert server.run_probe("liveness") == server.run_probe("startup") == "SERVING"
            assert "\nrunlog_store_up 0\n" in scrape_metrics(server.get_port("monitor"))
            database.send_signal(signal.SIGCONT)
            wait_for_probe(server, "readiness", "SERVING")
            assert test_pod.run_to_completion() == EXPECTED_OUTPUT
