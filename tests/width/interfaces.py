"""Executes a case through each interface."""

import base64
import json
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from http.client import HTTPConnection
from importlib.resources import files
from pathlib import Path
from typing import Any

import grpc
import runlog
from google.protobuf import descriptor_pb2, json_format, message_factory
from grpc_tools import protoc

from inputs import dump_json

PROTO_DIRECTORY = Path(__file__).parents[2] / "proto"
JSON_FIELDS = set((PROTO_DIRECTORY / "json_fields.txt").read_text().split())
POLL_INTERVAL_S = 0.005
UPLOAD_CHUNK_BYTES = 1 << 20

Message = dict[str, Any]
Call = tuple[str, Message]
"""An RPC, and its request in the JSON of the HTTP API, except that `chunk` is bytes.

Every page is read, and `GetBulkOperation` is repeated until the operation ends. In an SDK,
`WatchRun` with `previews` stands for `tokens`, and returns the joined text. An empty `payload_id`
stands for that of the preceding response.
"""
Result = tuple[float, list[Any]]
"""The duration in seconds, and the responses as JSON values."""


@dataclass
class Case:
    expected: Any
    """The responses must contain each string of this JSON value."""
    calls: Sequence[Call]
    commands: Sequence[Sequence[str]] = ()
    """The equivalent of `calls` in the CLI."""
    stdin: str = ""
    join_chunks: Callable[[list[Any]], Any] | None = None
    """Converts the responses of `calls` to a JSON value."""
    read_effects: Callable[[], Any] | None = None
    """Reads what the case has changed. Its result is checked instead of the responses."""


def parse_line(line: str) -> Any:
    return json.loads(line) if line.startswith("{") else line


def encode_bytes(data: bytes) -> str:
    return base64.b64encode(data).decode()


def split_upload(rpc: str, data: bytes) -> list[Message]:
    offsets = range(0, len(data), UPLOAD_CHUNK_BYTES)
    chunks: list[Message] = [{"chunk": data[i : i + UPLOAD_CHUNK_BYTES]} for i in offsets]
    return [*chunks, {"last": True}] if rpc == "ImportRuns" else chunks


class Http:
    def __init__(self, address: str) -> None:
        self.connection = HTTPConnection(address)

    def send_request(self, rpc: str, request: Message) -> list[Message]:
        if rpc == "WatchRun":
            previews = dump_json(request.get("previews", False))
            self.connection.request(
                "GET", f"/v1/runs/{request['run_id']}/events?previews={previews}"
            )
        else:
            body = request.get("chunk") or dump_json(request).encode()
            self.connection.request(
                "POST", f"/v1/{rpc}", body, {"content-type": "application/json"}
            )
        response = self.connection.getresponse()
        content = response.read()
        if response.status != 200 or b"\nevent: error\n" in content:
            raise RuntimeError(f"{rpc}: {content[-500:]!r}")
        if response.headers["content-type"] == "application/json":
            return [json.loads(content)]
        lines = content.split(b"\n")
        # The last is the event `end`.
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")][:-1]

    def call(self, rpc: str, **request: Any) -> list[Message]:
        responses = self.send_request(rpc, request)
        while True:
            page = responses[-1]
            if page.get("next_page_token"):
                request["page_token"] = page["next_page_token"]
            elif page.get("more"):
                request["from_seq"] = page["next_seq"]
            elif rpc == "GetBulkOperation" and "ended_at" not in page["operation"]:
                time.sleep(POLL_INTERVAL_S)
            else:
                return responses
            responses += self.send_request(rpc, request)

    def execute(self, case: Case) -> Result:
        responses: list[Message] = []
        start = time.perf_counter()
        for rpc, request in case.calls:
            responses += self.call(
                rpc, **request | (responses[-1] if "payload_id" in request else {})
            )
        return time.perf_counter() - start, responses


def convert_payloads(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return [convert_payloads(item, convert) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: convert(item) if name in JSON_FIELDS else convert_payloads(item, convert)
        for name, item in value.items()
    }


class Grpc:
    """The time excludes the conversion of payloads to and from JSON text."""

    def __init__(self, address: str, directory: Path) -> None:
        output = directory / "descriptors.bin"
        includes = [f"-I{PROTO_DIRECTORY}", f"-I{files('grpc_tools') / '_proto'}"]
        options = ["--include_imports", f"--descriptor_set_out={output}"]
        protoc.main(["protoc", *includes, *options, "runlog/v1/engine.proto"])
        descriptors = descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes())
        self.classes = message_factory.GetMessages(list(descriptors.file))
        self.channel = grpc.insecure_channel(address)

    def build_requests(self, rpc: str, request: Message) -> list[Any]:
        request_class = self.classes[f"runlog.v1.{rpc}Request"]
        if "chunk" in request:
            return [request_class(**fields) for fields in split_upload(rpc, request["chunk"])]
        fields = convert_payloads(request, dump_json)
        if "action" in fields:
            fields["action"] = f"BULK_ACTION_{fields['action'].upper()}"
        return [request_class(**fields)]

    def call(self, rpc: str, requests: list[Any]) -> Iterator[Any]:
        path, request = f"/runlog.v1.Engine/{rpc}", requests[0]
        codec = type(request).SerializeToString, self.classes[f"runlog.v1.{rpc}Response"].FromString
        service = request.DESCRIPTOR.file.pool.FindServiceByName("runlog.v1.Engine")
        method = service.methods_by_name[rpc]
        if method.client_streaming:
            yield from self.channel.stream_stream(path, *codec)(iter(requests))
            return
        if method.server_streaming:
            yield from self.channel.unary_stream(path, *codec)(request)
            return
        while True:
            yield (page := self.channel.unary_unary(path, *codec)(request))
            if getattr(page, "next_page_token", ""):
                request.page_token = page.next_page_token
            elif getattr(page, "more", False):
                request.from_seq = page.next_seq
            elif rpc == "GetBulkOperation" and not page.operation.HasField("ended_at"):
                time.sleep(POLL_INTERVAL_S)
            else:
                return

    def execute(self, case: Case) -> Result:
        calls = [(rpc, self.build_requests(rpc, request)) for rpc, request in case.calls]
        responses: list[Any] = []
        start = time.perf_counter()
        for rpc, requests in calls:
            if responses and hasattr(responses[-1], "payload_id"):
                requests[0].payload_id = responses[-1].payload_id
            responses += self.call(rpc, requests)
        duration_s = time.perf_counter() - start
        return duration_s, convert_payloads(
            [*map(json_format.MessageToDict, responses)], json.loads
        )


class Cli:
    def __init__(self, executable: Path, url: str) -> None:
        self.command = [str(executable), "--server", url]

    def execute(self, case: Case) -> Result:
        start, output = time.perf_counter(), b""
        for arguments in case.commands:
            process = subprocess.run(
                [*self.command, *arguments],
                input=case.stdin.encode(),
                capture_output=True,
                check=False,
            )
            if process.returncode:
                raise RuntimeError(f"{arguments[:2]}: {process.stderr.decode()[-500:]}")
            output += process.stdout
        return time.perf_counter() - start, [*map(parse_line, output.decode().split("\n"))]


def convert_python_value(value: Any) -> Any:
    if isinstance(value, bytes):
        return encode_bytes(value)
    return getattr(value, "__dict__", None) or str(value)


class PythonSdk:
    def __init__(self, client: runlog.Client) -> None:
        self.client = client

    def call(self, rpc: str, request: Message) -> list[Any]:
        client, v1 = self.client, runlog.v1
        match rpc, request:
            case "WatchRun", {"run_id": run_id, "previews": True}:
                return ["".join(token.text for token in client.attach(run_id).tokens())]
            case "ReadEvents", {"run_id": run_id}:
                return list(client.attach(run_id).history(types=request.get("types", ())))
            case "GetBulkOperation", {"operation_id": operation_id}:
                return [client.wait_for_bulk_operation(operation_id)]
            case "ImportRuns", {"chunk": data}:
                request = {"requests": [v1.ImportRunsRequest(**f) for f in split_upload(rpc, data)]}
            case _, {"filter": fields}:
                request = request | {"filter": v1.RunFilter(**fields)}
            case _, {"settings": fields}:
                request = request | {"settings": v1.ScheduleSettings(**fields)}
        response = getattr(client, re.sub(r"(?<=.)([A-Z])", r"_\1", rpc).lower())(**request)
        return list(response) if isinstance(response, Iterator) else [response]

    def execute(self, case: Case) -> Result:
        start = time.perf_counter()
        responses = [item for rpc, request in case.calls for item in self.call(rpc, request)]
        duration_s = time.perf_counter() - start
        return duration_s, json.loads(json.dumps(responses, default=convert_python_value))


class TypeScriptSdk:
    """`process` runs driver.mts, and `transport` is `native` or `fetch`."""

    def __init__(self, process: subprocess.Popen[bytes], transport: str) -> None:
        assert process.stdin and process.stdout
        self.stdin, self.stdout, self.transport = process.stdin, process.stdout, transport

    def execute(self, case: Case) -> Result:
        request = json.dumps([self.transport, case.calls], default=encode_bytes)
        self.stdin.write(f"{request}\n".encode())
        self.stdin.flush()
        duration_s, responses = json.loads(self.stdout.readline())
        return duration_s, responses


Interface = Grpc | Http | Cli | PythonSdk | TypeScriptSdk
