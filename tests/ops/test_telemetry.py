"""Checks metrics with promtool, and traces with a receiver built on `opentelemetry-proto`."""

import json
import secrets
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from support import (
    ROOT,
    RUNLOG,
    TIMEOUT_S,
    CommandError,
    Json,
    check_health,
    find_free_port,
    generate_certificates,
    require_programs,
    run_command,
    run_in_background,
    scrape_metrics,
    wait_until,
)

TRACE_ID, PARENT_SPAN_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = f"00-{TRACE_ID}-{PARENT_SPAN_ID}-01"
CONTENT = "confidential"
FILES = {
    "runlog.yaml": """
        providers:
          demo:
            api: scripted
            script: replies.yaml
            models: {small: {price_in_per_mtok: 1, price_out_per_mtok: 2}}
          slow: {api: scripted, script: replies.yaml, concurrency: 1}
        tools:
          look: {command: [sh, -c, 'echo "$TRACEPARENT" >seen; cat']}
          gated: {command: [cat], requires_approval: true}
        agents: [parent.yaml, child.yaml, careful.yaml, stuck.yaml]""",
    "replies.yaml": f"""
        replies:
          - {{model: stuck, delay_ms: 600000, text: late}}
          - {{model: careful, turn: 1, tool_calls: [{{name: gated, arguments: {{}}}}]}}
          - {{turn: 1, tool_calls: [{{name: look, arguments: {{at: {CONTENT}}}}}]}}
          - {{model: small, until_attempt: 1, error: {{type: RateLimited, message: {CONTENT}}}}}
          - {{text: {CONTENT}, usage: {{prompt_tokens: 100, completion_tokens: 7}}}}""",
    "parent.yaml": "{name: parent, algorithm: workflow, nodes: [{id: only, agent: child}]}",
    "child.yaml": "{name: child, model: demo/small, tools: [look]}",
    "careful.yaml": "{name: careful, model: demo/careful, tools: [gated]}",
    "stuck.yaml": "{name: stuck, model: slow/stuck}",
}


def get_attributes(owner: Span) -> Json:
    values = {item.key: item.value for item in owner.attributes}
    return {key: getattr(value, value.WhichOneof("value")) for key, value in values.items()}


class Receiver(services.TraceServiceServicer):
    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.resource: Json = {}
        self.metadata: Json = {}
        self.server = grpc.server(ThreadPoolExecutor(2))
        services.add_TraceServiceServicer_to_server(self, self.server)
        port = self.server.add_insecure_port("127.0.0.1:0")
        self.variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"}

    def Export(
        self, request: messages.ExportTraceServiceRequest, context: grpc.ServicerContext
    ) -> messages.ExportTraceServiceResponse:
        self.metadata = dict(context.invocation_metadata())
        for batch in request.resource_spans:
            self.resource = get_attributes(batch.resource)
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        return messages.ExportTraceServiceResponse()

    def find_spans(self, name: str) -> list[Span]:
        return [span for span in self.spans if span.name == name]

    def build_span_tree(self, parent: bytes) -> list[tuple[str, list]]:
        children = [span for span in self.spans if span.parent_span_id == parent]
        return [(span.name, self.build_span_tree(span.span_id)) for span in children]


@pytest.fixture
def receiver() -> Iterator[Receiver]:
    receiver = Receiver()
    receiver.server.start()
    yield receiver
    receiver.server.stop(None)


class Environment:
    def __init__(self, directory: Path) -> None:
        self.directory, self.port, self.monitor = directory, find_free_port(), find_free_port()
        for name, text in FILES.items():
            (directory / name).write_text(text)

    def run_cli(self, *arguments: str, **variables: str) -> str:
        return run_command(
            RUNLOG, *arguments, env=variables | {"TMPDIR": str(self.directory)}, cwd=self.directory
        )

    @contextmanager
    def run_server(self, **variables: str) -> Iterator[subprocess.Popen[bytes]]:
        """Runs the server, and then drains it, which exports the last spans."""
        listen = f"--listen 127.0.0.1:{self.port} --monitor-listen 127.0.0.1:{self.monitor}"
        with run_in_background(
            [RUNLOG, "serve", *listen.split()], self.directory / "log", variables
        ) as server:
            wait_until("the server", lambda: check_health(self.monitor, "") == "SERVING")
            yield server
            server.terminate()
            assert server.wait(TIMEOUT_S) == 0


@pytest.fixture
def environment(tmp_path: Path) -> Environment:
    return Environment(tmp_path)


def test_promtool_accepts_the_metrics_and_the_alerts(environment: Environment) -> None:
    require_programs("promtool")
    with environment.run_server():
        environment.run_cli("run", "parent", "go")
        stuck = [environment.run_cli("run", "stuck", "go", "--detach").strip() for _ in range(2)]
        environment.run_cli("run", "child", "go", "--model", 'demo/a "quoted\\" é')
        metrics = scrape_metrics(environment.monitor)
        for run_id in stuck:
            environment.run_cli("cancel", run_id)
    run_command("promtool", "check", "metrics", stdin=metrics)
    assert 'runlog_queue_depth{queue="server.model/slow"} 1\n' in metrics
    run_command("promtool", "check", "rules", ROOT / "examples/alerts.yaml")
    manual = (ROOT / "docs/observability.md").read_text()
    names = {line.split()[2] for line in metrics.splitlines() if line.startswith("# TYPE")}
    assert len(names) > 15 and [name for name in names if f"`{name}`" not in manual] == []


def test_the_public_port_gives_no_metrics_and_the_monitor_port_no_runs(
    environment: Environment,
) -> None:
    key = secrets.token_hex()
    config = {"RUNLOG_CONFIG": str(ROOT / "examples/compose/runlog.yaml")}
    with environment.run_server(RUNLOG_ADMIN_KEY=key, **config):
        flags = f"--token {key} --server 127.0.0.1:"
        assert (
            environment.run_cli(*f"run hello hi {flags}{environment.port}".split())
            == "You said: hi\n"
        )
        with pytest.raises(CommandError):
            environment.run_cli(*f"runs {flags}{environment.monitor}".split())
        with pytest.raises(HTTPError):
            scrape_metrics(environment.port)
        assert "runlog_open_runs 0" in scrape_metrics(environment.monitor)


def test_a_run_with_a_child_is_one_trace_from_the_caller_to_the_tool(
    environment: Environment, receiver: Receiver
) -> None:
    settings = {
        "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment.name=test",
        "OTEL_EXPORTER_OTLP_HEADERS": "team=agents",
    }
    with environment.run_server(**receiver.variables, **settings):
        environment.run_cli("run", "parent", CONTENT, TRACEPARENT=TRACEPARENT, TRACESTATE="acme=1")
    calls = [(name, []) for name in ["chat small", "execute_tool look", *["chat small"] * 2]]
    assert receiver.build_span_tree(bytes.fromhex(PARENT_SPAN_ID)) == [
        ("invoke_agent parent", [("invoke_agent child", calls)])
    ]
    assert [(s.trace_id.hex(), s.trace_state) for s in receiver.spans] == [(TRACE_ID, "acme=1")] * 6
    assert not any(CONTENT.encode() in span.SerializeToString() for span in receiver.spans)
    assert receiver.resource["service.name"] == "runlog"
    assert receiver.resource["deployment.environment.name"] == "test"
    assert receiver.metadata["team"] == "agents"

    [tool], [child] = (
        receiver.find_spans("execute_tool look"),
        receiver.find_spans("invoke_agent child"),
    )
    assert (
        environment.directory / "seen"
    ).read_text() == f"00-{TRACE_ID}-{tool.span_id.hex()}-01\n"
    assert get_attributes(tool)["gen_ai.tool.name"] == "look"
    assert get_attributes(child)["gen_ai.agent.name"] == "child"
    assert child.start_time_unix_nano <= tool.start_time_unix_nano <= child.end_time_unix_nano
    _, failed_span, successful_span = receiver.find_spans("chat small")
    assert failed_span.status.code == Status.STATUS_CODE_ERROR
    assert get_attributes(failed_span)["error.type"] == "RateLimited"
    assert (successful_span.kind, successful_span.status.code) == (
        Span.SPAN_KIND_CLIENT,
        Status.STATUS_CODE_UNSET,
    )
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "demo",
        "gen_ai.request.model": "small",
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 7,
        "runlog.attempt": 2,
    }
    assert {key: get_attributes(successful_span)[key] for key in expected} == expected


def test_trace_continues_after_a_restart(environment: Environment, receiver: Receiver) -> None:
    with environment.run_server(**receiver.variables):
        environment.run_cli("run", "careful", "go", "--id", "r", "--detach")
        approval = wait_until("an approval", lambda: environment.run_cli("approvals", "--json"))
    with environment.run_server(**receiver.variables):
        environment.run_cli("approve", "r", json.loads(approval)["call_id"])
        environment.run_cli("wait", "r")
    calls = [(name, []) for name in ["chat careful", "execute_tool gated", "chat careful"]]
    assert receiver.build_span_tree(b"") == [("invoke_agent careful", calls)]
    assert len({span.trace_id for span in receiver.spans}) == 1


def test_each_turn_of_a_session_joins_its_own_callers_trace_over_tls(
    environment: Environment, tmp_path: Path
) -> None:
    entries, receiver = generate_certificates(tmp_path), Receiver()
    pair = (entries["tls.key"].encode(), entries["tls.crt"].encode())
    port = receiver.server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    receiver.server.start()
    variables = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"https://localhost:{port}",
        "OTEL_EXPORTER_OTLP_CERTIFICATE": "ca.crt",
        "OTEL_SERVICE_NAME": "desk",
    }
    # With no server, the command executes the turn and exports its spans itself.
    for trace in ["1" * 32, "2" * 32]:
        context = {"TRACEPARENT": f"00-{trace}-{PARENT_SPAN_ID}-01"}
        environment.run_cli(*["chat", "child", "hi", "--session", "s"], **variables, **context)
    receiver.server.stop(None)
    turns = receiver.find_spans("invoke_agent child")
    assert [span.trace_id.hex() for span in turns] == ["1" * 32, "2" * 32]
    assert {get_attributes(span)["gen_ai.conversation.id"] for span in turns} == {"s"}
    assert receiver.resource["service.name"] == "desk"


@pytest.mark.parametrize(
    "variables",
    [
        {"TRACEPARENT": f"00-{TRACE_ID}-{PARENT_SPAN_ID}-00"},
        {"TRACEPARENT": TRACEPARENT, "OTEL_TRACES_SAMPLER": "always_off"},
        {"TRACEPARENT": TRACEPARENT, "OTEL_SDK_DISABLED": "true"},
    ],
)
def test_a_run_that_is_not_sampled_only_propagates_its_context(
    environment: Environment, receiver: Receiver, variables: dict[str, str]
) -> None:
    environment.run_cli(
        "run", "child", "go", "--model", "demo/any", **receiver.variables, **variables
    )
    assert receiver.spans == []
    assert (environment.directory / "seen").read_text().strip() == variables["TRACEPARENT"]


@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        ({"OTEL_BSP_SCHEDULE_DELAY": "50"}, "spans are being lost"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}, "supports only `grpc`"),
    ],
)
def test_unusable_collector_logs_a_warning_and_fails_no_run(
    environment: Environment, receiver: Receiver, variables: dict[str, str], warning: str
) -> None:
    receiver.server.stop(None).wait()
    with environment.run_server(**receiver.variables, **variables):
        assert environment.run_cli("run", "child", "go", "--model", "demo/any") == f"{CONTENT}\n"
        wait_until("the warning", lambda: warning in (environment.directory / "log").read_text())
