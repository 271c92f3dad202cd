"""Helpers for subprocesses, ports, polling and chart rendering."""

import os
import shutil
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import grpc
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "charts/runlog"
RUNLOG = Path(os.environ.get("RUNLOG_TEST_PROGRAM", ROOT / "target/debug/runlog_under_test"))
# Long enough for a loaded machine. A test that reaches it has hung.
TIMEOUT_S = 120

Json = dict[str, Any]
Command = Sequence[str | Path]
T = TypeVar("T")


def require_programs(*programs: str) -> None:
    """Skips the test if one of `programs` is not on PATH."""
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"not on PATH: {', '.join(missing)}")


def build_environment(variables: dict[str, str] | None) -> dict[str, str]:
    """Inherits no variable that could refer to a real cluster, collector or provider."""
    inherited = {
        name: os.environ[name] for name in ["PATH", "LD_LIBRARY_PATH"] if name in os.environ
    }
    return inherited | {"KUBECONFIG": os.devnull} | (variables or {})


class CommandError(Exception):
    """A command or request failed. The message is its error output."""


def run_command(
    *command: str | Path,
    env: dict[str, str] | None = None,
    cwd: Path | None = None,
    stdin: str = "",
) -> str:
    process = subprocess.run(
        command,
        env=build_environment(env),
        cwd=cwd,
        input=stdin,
        capture_output=True,
        check=False,
        text=True,
        timeout=TIMEOUT_S,
    )
    if process.returncode != 0:
        raise CommandError(process.stderr or process.stdout)
    return process.stdout


@contextmanager
def run_in_background(
    command: Command, log: Path, env: dict[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs `command` in the directory of `log`, and prints the end of `log` afterwards."""
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=build_environment(env), cwd=log.parent, stdout=output, stderr=output
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(log.name, log.read_text()[-3000:], sep="\n")


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(description: str, check: Callable[[], T]) -> T:
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := check()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.1)
    return value


def check_health(port: int, service: str) -> str:
    """Checks health as a kubelet does, without TLS or a credential."""
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        try:
            status = health_pb2_grpc.HealthStub(channel).Check(request, timeout=10).status
        except grpc.RpcError as error:
            return error.code().name
        return health_pb2.HealthCheckResponse.ServingStatus.Name(status)


def scrape_metrics(port: int) -> str:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=TIMEOUT_S) as response:
        return response.read().decode()


def generate_certificates(directory: Path) -> dict[str, str]:
    """Returns the entries of a TLS Secret for `localhost`, signed by a new CA."""
    require_programs("openssl")
    request_command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    authority = "-subj /CN=authority -keyout ca.key -out ca.crt"
    leaf = "-subj /CN=localhost -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key"
    extensions = "-addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE"
    for command in [f"{request_command} {authority}", f"{request_command} {leaf} {extensions}"]:
        run_command(*command.split(), cwd=directory)
    return {name: (directory / name).read_text() for name in ["ca.crt", "tls.crt", "tls.key"]}


def render_chart(values: Json | None = None, release: str = "runlog") -> dict[str, Json]:
    """Returns the chart's resources, by `Kind/name`."""
    require_programs("helm")
    text = run_command(
        "helm", "template", release, CHART, "--values", "-", stdin=yaml.dump(values or {})
    )
    resources = filter(None, yaml.safe_load_all(text))
    return {f"{item['kind']}/{item['metadata']['name']}": item for item in resources}


def build_foundationdb_values(**source: Json) -> Json:
    """Returns chart values for the given `clusterFile` or `cluster`."""
    return {"store": "foundationdb", "foundationdb": source}


def get_pod_template(resources: dict[str, Json]) -> Json:
    return resources["Deployment/runlog"]["spec"]["template"]
