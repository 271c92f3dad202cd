"""The table of features. Each has a function that stores the data for one case, and returns it."""

import base64
import itertools
import json
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from inputs import dump_json, generate_document, generate_records, generate_text
from interfaces import Call, Case, Http, Message, parse_line

RAW_INTERFACES = ("gRPC", "HTTP")
WORKER_INTERFACES = ("Python", "TypeScript")
RPC_INTERFACES = (*RAW_INTERFACES, *WORKER_INTERFACES, "TypeScript, fetch")
ALL_INTERFACES = (*RAW_INTERFACES, "CLI", *WORKER_INTERFACES, "TypeScript, fetch")
TIMEOUT_MS = 30_000
MAP_NODE = {"id": "items", "over": "input.records", "max_parallel": 1000, "on_error": "continue"}
AGENTS: dict[str, Message] = {
    "identity": {"algorithm": "workflow", "nodes": [], "output": {"input": "${input}"}},
    "idle": {"algorithm": "fsm", "initial": "a", "terminal": ["b"]}
    | {"transitions": {"a": {"my.end": "b"}}},
    "echo": {"model": "test/echo", "stream": True},
    "approvals": {"algorithm": "workflow", "nodes": [MAP_NODE | {"tool": "guarded"}]},
    "remember": {"model": "test/done", "write_back": True},
    "recall": {"model": "test/done", "recall": {}},
}
id_counter = itertools.count()


def generate_id() -> str:
    return f"id-{next(id_counter):06}"


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_MS / 1000
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition is still false after {TIMEOUT_MS} ms")
        time.sleep(0.005)


def build_start(agent: str, run_input: Message, **fields: Any) -> Call:
    """The call waits for the outcome, unless `fields` replaces `wait_ms`."""
    return "StartRun", {"agent": agent, "input": run_input, "wait_ms": TIMEOUT_MS, **fields}


class Server(Http):
    """Stores the data that a case needs. This is not timed."""

    def __init__(self, address: str) -> None:
        super().__init__(address)
        self.address = address

    def call_concurrently(self, calls: Iterable[Call]) -> None:
        def execute_batch(batch: list[Call]) -> None:
            Http(self.address).execute(Case(None, batch))

        calls, thread_count = list(calls), 16
        with ThreadPoolExecutor(thread_count) as pool:
            list(pool.map(execute_batch, (calls[i::thread_count] for i in range(thread_count))))

    def start_run(self, agent: str, run_input: Message | None = None, **fields: Any) -> str:
        run_id = generate_id()
        self.call("StartRun", agent=agent, run_id=run_id, input=run_input, **fields)
        return run_id

    def list_items(self, rpc: str, field: str, **request: Any) -> list[Message]:
        return [item for page in self.call(rpc, **request) for item in page[field]]

    def list_statuses(self, labels: Message) -> list[str]:
        runs = self.list_items("ListRuns", "runs", labels=labels, page_size=500)
        return [f"{run['run_id']} {run['status']}" for run in runs]


@cache
def store_log(server: Server, event_count: int) -> tuple[str, list[Message]]:
    run_id, records = server.start_run("idle"), generate_records(event_count)
    for index in range(0, event_count, 500):
        events = [{"type": "my.note", "data": record} for record in records[index : index + 500]]
        server.call("Append", run_id=run_id, events=events)
    server.call("Signal", run_id=run_id, type="my.end")
    return run_id, records


def store_runs(server: Server, agent: str, count: int, **fields: Any) -> tuple[Message, list[str]]:
    """Returns the labels that select the runs, and their ids."""
    group = generate_id()
    labels, run_ids = {"group": group}, [f"{group}-{index}" for index in range(count)]
    server.call_concurrently(
        build_start(agent, {"task": generate_text()}, run_id=run_id, labels=labels, **fields)
        for run_id in run_ids
    )
    return labels, run_ids


@cache
def store_ended_runs(server: Server, count: int) -> tuple[Message, list[str]]:
    return store_runs(server, "echo", count)


def store_approvals(server: Server, count: int) -> tuple[str, list[Message]]:
    run_id = server.start_run("approvals", {"records": generate_records(count)})
    list_approvals = partial(server.list_items, "ListApprovals", "approvals", run_id=run_id)
    wait_until(lambda: len(list_approvals()) == count)
    return run_id, list_approvals()


store_inbox = cache(store_approvals)


def join_bytes(responses: list[Message]) -> Any:
    return json.loads(b"".join(base64.b64decode(response["chunk"]) for response in responses))


def join_lines(responses: list[Message]) -> Any:
    return [*map(parse_line, "".join(page.get("text", "") for page in responses).split("\n"))]


def build_start_case(server: Server, kilobytes: int, interface: str) -> Case:
    document = generate_document(kilobytes)
    command = ["run", "identity", "--json", "--input", dump_json(document)]
    return Case(document, [build_start("identity", document)] * 10, [command] * 10)


def build_upload_case(server: Server, kilobytes: int, interface: str) -> Case:
    run_id, document = server.start_run("idle"), generate_document(kilobytes)
    signal = {"run_id": run_id, "type": "my.note"}
    calls: list[Call] = [("Signal", signal | {"data": document})]
    if interface in RAW_INTERFACES:
        chunk = dump_json(document).encode()
        calls = [("WritePayload", {"chunk": chunk}), ("Signal", signal | {"payload_id": ""})]

    def read_payload() -> Any:
        (event,) = server.list_items("ReadEvents", "events", run_id=run_id, types=["my.note"])
        return join_bytes(server.call("ReadPayload", run_id=run_id, seq=event["seq"]))

    return Case(document, calls, read_effects=read_payload)


@cache
def store_large_event(server: Server, kilobytes: int) -> Message:
    run_id, chunk = server.start_run("idle"), dump_json(generate_document(kilobytes)).encode()
    (upload,) = server.call("WritePayload", chunk=chunk)
    (response,) = server.call("Signal", run_id=run_id, type="my.note", **upload)
    return {"run_id": run_id, "seq": response["event"]["seq"]}


def build_download_case(server: Server, kilobytes: int, interface: str) -> Case:
    event, document = store_large_event(server, kilobytes), generate_document(kilobytes)
    if interface in RAW_INTERFACES:
        return Case(document, [("ReadPayload", event)], join_chunks=join_bytes)
    run_id = event["run_id"]
    return Case(document, [("ReadEvents", {"run_id": run_id})], [["events", run_id, "--json"]])


def build_log_case(rpc: str, options: list[str], server: Server, count: int, _: str) -> Case:
    run_id, records = store_log(server, count)
    return Case(records, [(rpc, {"run_id": run_id})], [["events", run_id, "--json", *options]])


def build_transcript_case(server: Server, count: int, interface: str) -> Case:
    texts, provider = [generate_text(30) for _ in range(count + 1)], generate_id()
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": next(roles), "content": text} for text in texts]
    hello = {"worker_id": generate_id(), "providers": [{"name": provider}]}
    # This declares the provider.
    server.call("AcquireTask", hello=hello, wait_ms=1)
    server.start_run("echo", {"messages": messages}, model=f"{provider}/m")
    lease = server.call("AcquireTask", hello=hello, wait_ms=TIMEOUT_MS)[0]["task"]["lease"]
    return Case(texts, [("ReadTranscript", {"lease": lease})], join_chunks=join_bytes)


def build_token_case(agent: str, server: Server, count: int, interface: str) -> Case:
    run_id, text = generate_id(), generate_text(count)
    agent = agent.format(interface.lower())
    start = build_start(agent, {"task": text}, run_id=run_id, wait_ms=0)
    calls = [start, ("WatchRun", {"run_id": run_id, "previews": True})]
    return Case(text if agent == "echo" else f"{text} ", calls, [["run", agent, text]])


def build_signal_case(server: Server, count: int, interface: str) -> Case:
    run_id, records = server.start_run("idle"), generate_records(count)
    return Case(
        records,
        [("Signal", {"run_id": run_id, "type": "my.note", "data": record}) for record in records],
        [["signal", run_id, "my.note", dump_json(record)] for record in records],
        read_effects=partial(server.call, "ReadEvents", run_id=run_id),
    )


def build_inbox_case(server: Server, count: int, interface: str) -> Case:
    run_id, approvals = store_inbox(server, count)
    expected = [approval["arguments"] for approval in approvals]
    return Case(
        expected, [("ListApprovals", {"run_id": run_id})], [["approvals", run_id, "--json"]]
    )


def build_denial_case(server: Server, count: int, interface: str) -> Case:
    run_id, approvals = store_approvals(server, count)
    reasons = {approval["call_id"]: generate_text() for approval in approvals}
    requests = [{"run_id": run_id, "call_id": id, "reason": text} for id, text in reasons.items()]
    return Case(
        reasons,
        [("ResolveApproval", request) for request in requests],
        [["deny", run_id, call_id, "--reason", text] for call_id, text in reasons.items()],
        read_effects=partial(server.call, "ReadEvents", run_id=run_id),
    )


def build_session_case(server: Server, count: int, interface: str) -> Case:
    session, texts = {"session_id": generate_id()}, [generate_text(30) for _ in range(count)]
    calls = [("SendMessage", session | {"text": text}) for text in texts]
    return Case(
        texts,
        [("CreateSession", session | {"agent": "echo"}), *calls],
        [["chat", "echo", "--json"]],
        stdin="\n".join(texts),
    )


def build_search_case(server: Server, count: int, interface: str) -> Case:
    labels, run_ids = store_ended_runs(server, count)
    command = ["runs", "--json", "--limit", "0", "--label", f"group={labels['group']}"]
    return Case(run_ids, [("ListRuns", {"labels": labels})], [command])


@cache
def store_usage(server: Server, count: int) -> list[str]:
    users = [f"user-{index}" for index in range(count)]
    server.call_concurrently(build_start("echo", {"task": "Hello"}, user=user) for user in users)
    wait_until(lambda: len(server.list_items("ListUsage", "rows", by=["user"])) >= count)
    return users


def build_usage_case(server: Server, count: int, interface: str) -> Case:
    command = ["usage", "--json", "--by", "user"]
    return Case(store_usage(server, count), [("ListUsage", {"by": ["user"]})], [command])


def build_fork_case(server: Server, count: int, interface: str) -> Case:
    (run_id, records), fork_id = store_log(server, count), generate_id()
    (last_event,) = server.list_items("ReadEvents", "events", run_id=run_id, types=["my.end"])
    at_seq = last_event["seq"] - 1
    return Case(
        records,
        [("ForkRun", {"run_id": run_id, "at_seq": at_seq, "fork_id": fork_id})],
        [["fork", run_id, "--at", str(at_seq), "--id", fork_id, "--detach"]],
        read_effects=partial(server.call, "ReadEvents", run_id=fork_id),
    )


def build_control_case(server: Server, count: int, interface: str) -> Case:
    labels, run_ids = store_runs(server, "idle", count, wait_ms=0)
    actions = list(itertools.product(run_ids, ["pause", "resume", "cancel"]))
    return Case(
        [f"{run_id} cancelled" for run_id in run_ids],
        [(f"{action.title()}Run", {"run_id": run_id}) for run_id, action in actions],
        [[action, run_id] for run_id, action in actions],
        read_effects=partial(server.list_statuses, labels),
    )


def build_bulk_case(server: Server, count: int, interface: str) -> Case:
    labels, run_ids = store_runs(server, "idle", count, wait_ms=0)
    operation = {"operation_id": generate_id()}
    start = operation | {"action": "cancel", "filter": {"labels": labels}}
    return Case(
        [f"{run_id} cancelled" for run_id in run_ids],
        [("StartBulkOperation", start), ("GetBulkOperation", operation)],
        [["cancel", "--label", f"group={labels['group']}"]],
        read_effects=partial(server.list_statuses, labels),
    )


def build_schedule_case(server: Server, count: int, interface: str) -> Case:
    records = {generate_id(): record for record in generate_records(count)}
    settings = {"agent": "identity", "cron": "0 2 29 2 *"}
    calls = [
        ("PutSchedule", {"name": name, "settings": settings | {"input": record}})
        for name, record in records.items()
    ]
    commands = [
        ["schedules", "put", name, "identity", "--cron", settings["cron"], "--input", dump_json(r)]
        for name, r in records.items()
    ]
    return Case(
        records,
        calls,
        commands,
        read_effects=lambda: [server.call("GetSchedule", name=name) for name in records],
    )


@cache
def store_memories(server: Server, count: int) -> tuple[str, list[str]]:
    """Returns a user, and ten of that user's memories."""
    user, texts = generate_id(), {generate_id(): generate_text() for _ in range(count)}
    server.call_concurrently(
        build_start("remember", {"task": text}, user=user, run_id=id) for id, text in texts.items()
    )
    run_ids = list(texts)[:: count // 10]
    list_events = partial(server.list_items, "ReadEvents", "events", types=["aaa.memory.completed"])
    wait_until(lambda: all(list_events(run_id=run_id) for run_id in run_ids))
    return user, [texts[run_id] for run_id in run_ids]


def build_recall_case(server: Server, count: int, interface: str) -> Case:
    user, texts = store_memories(server, count)
    tasks = {generate_id(): text.rsplit(" ", 2)[0] for text in texts}
    return Case(
        texts,
        [build_start("recall", {"task": task}, user=user, run_id=id) for id, task in tasks.items()],
        [["run", "recall", task, "--user", user, "--id", id] for id, task in tasks.items()],
        read_effects=lambda: [server.call("ReadEvents", run_id=run_id) for run_id in tasks],
    )


def build_export_case(server: Server, count: int, interface: str) -> Case:
    _, run_ids = store_ended_runs(server, count)
    calls = [("ExportRuns", {"run_ids": run_ids})]
    return Case(run_ids, calls, [["export", "--whole", *run_ids]], join_chunks=join_lines)


def build_import_case(server: Server, count: int, interface: str) -> Case:
    (labels, run_ids), group = store_ended_runs(server, count), generate_id()
    text = "".join(page["text"] for page in server.call("ExportRuns", run_ids=run_ids))
    text = text.replace(labels["group"], group)
    return Case(
        [f"{group}-{index} success" for index in range(count)],
        [("ImportRuns", {"chunk": text.encode()})],
        [["import", "-"]],
        stdin=text,
        read_effects=partial(server.list_statuses, {"group": group}),
    )


def build_function_case(name: str, server: Server, count: int, interface: str) -> Case:
    records = generate_records(count)
    start = build_start(f"{interface.lower()}_{name}", {"records": records})
    return Case([f"{record['text']}!" for record in records], [start])


def build_large_step_case(server: Server, kilobytes: int, interface: str) -> Case:
    record = {"text": generate_text(), **generate_document(kilobytes)}
    start = build_start(f"{interface.lower()}_steps", {"records": [record]})
    return Case([f"{record['text']}!", record["records"]], [start])


def build_tool_loop_case(server: Server, count: int, interface: str) -> Case:
    records = generate_records(count)
    start = build_start(
        f"{interface.lower()}_tool_loop", {"task": "\n".join(map(dump_json, records))}
    )
    return Case(
        [f"{record['text']}!" for record in records],
        [start],
        join_chunks=lambda responses: join_lines([responses[0]["run"]["outcome"]["value"]]),
    )


CaseBuilder = Callable[[Server, int, str], Case]
"""Its parameters are the server, the size and the name of the interface."""


@dataclass
class Feature:
    description: str
    """`{}` stands for the size."""
    size: int
    build_case: CaseBuilder
    interfaces: Sequence[str] = ALL_INTERFACES


def build_worker_feature(description: str, size: int, build_case: CaseBuilder) -> Feature:
    return Feature(f"Worker: {description}", size, build_case, WORKER_INTERFACES)


FEATURES = [
    Feature("Start 10 runs with {} kB of input and result", 10, build_start_case),
    Feature("Send a signal of {} kB", 200, build_upload_case, RPC_INTERFACES),
    Feature("Read an event of {} kB", 200, build_download_case),
    Feature("Read {} events", 500, partial(build_log_case, "ReadEvents", [])),
    Feature("Watch {} events", 500, partial(build_log_case, "WatchRun", ["--follow"])),
    Feature("Read a transcript of {} messages", 100, build_transcript_case, RPC_INTERFACES),
    Feature("Stream {} tokens", 500, partial(build_token_case, "echo")),
    Feature("Send {} signals", 5, build_signal_case),
    Feature("List {} approvals", 50, build_inbox_case),
    Feature("Decide {} approvals", 5, build_denial_case),
    Feature("Take {} turns of a session", 10, build_session_case),
    Feature("Find {} runs by label", 50, build_search_case),
    Feature("List the usage of {} users", 50, build_usage_case),
    Feature("Fork {} events", 500, build_fork_case),
    Feature("Pause, resume and cancel {} runs", 2, build_control_case),
    Feature("Cancel {} runs in bulk", 50, build_bulk_case),
    Feature("Put {} schedules", 5, build_schedule_case),
    Feature("Recall 10 times from {} memories", 50, build_recall_case),
    Feature("Export {} runs", 50, build_export_case),
    Feature("Import {} runs", 50, build_import_case),
    build_worker_feature("{} steps in sequence", 20, partial(build_function_case, "steps")),
    build_worker_feature(
        "{} steps in parallel", 50, partial(build_function_case, "parallel_steps")
    ),
    build_worker_feature("a step with {} kB", 50, build_large_step_case),
    build_worker_feature("{} children", 20, partial(build_function_case, "children")),
    build_worker_feature("{} turns of a provider and a tool", 20, build_tool_loop_case),
    build_worker_feature("a provider of {} tokens", 500, partial(build_token_case, "{}_stream")),
]
