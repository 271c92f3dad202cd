"""Kills each example's worker in each model call, in each tool and in a wait for approval."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from helpers import build_call

import runlog
from runlog._connection import EmbeddedServer
from runlog.testing import ScriptedModel

EXAMPLES_DIRECTORY = Path(__file__).parent / "examples"
# These include the slow modules that a framework imports only at its first run.
PRELOADED_MODULES = {
    "pydantic_ai": ["runlog.pydantic_ai", "pydantic_ai.mcp", "fastmcp.server", "genai_prices.data"],
    "openai_agents": ["runlog.openai_agents"],
    "langchain": [
        *("runlog.langchain", "langchain_openai", "langchain.mcp", "fastmcp.server"),
        "openai.resources.chat.completions",
    ],
}


@dataclass
class Example:
    replies: list
    """By the number of earlier replies in the conversation."""
    effects: list[str]
    output: object = "Done."
    approvals: list[dict] = field(default_factory=list)
    """The arguments of the calls that require approval."""
    nested_replies: dict[str, list] = field(default_factory=dict)
    """The replies for nested agents, by their instructions."""
    dependent_effects: dict[str, str] = field(default_factory=dict)
    """For a tool that is killed before its result is logged, the effect that the run then has."""

    def count_model_calls(self):
        return len(self.replies) + sum(map(len, self.nested_replies.values()))


ADVICE = {"text": "You have 17.5.", "block_card": False, "risk": 1}
MEETING = {"title": "Review", "attendees": ["Ola", "Kim"]}
ADDITIONS = Example(
    [build_call("add", a=1, b=2), build_call("add", a=3, b=4), "Done."], ["add 1 2", "add 3 4"]
)
EXAMPLES = {
    "pydantic_ai_dice": Example(
        [[build_call("roll_die"), build_call("get_player_name")], "Done."],
        ["roll_die", "get_player_name Mira"],
    ),
    "pydantic_ai_bank": Example(
        [build_call("get_balance"), build_call("final_result", **ADVICE)],
        ["get_balance 17.5"],
        output=ADVICE,
    ),
    "pydantic_ai_retry": Example(
        [
            build_call("find_user", full_name="Mira"),
            build_call("find_user", full_name="Mira Holm"),
            "Found.",
            "It is 42.",
        ],
        ["find_user Mira", "find_user Mira Holm"],
        output="It is 42.",
    ),
    "pydantic_ai_approval": Example(
        [
            [build_call("write_file", path="notes"), build_call("delete_file", path="old")],
            build_call("write_file", path=".env"),
            "Done.",
        ],
        ["write_file notes", "delete_file old", "write_file .env"],
        approvals=[{"path": "old"}, {"path": ".env"}],
    ),
    "pydantic_ai_mcp": ADDITIONS,
    "openai_agents_tools": Example(
        [[build_call("get_weather", city="Oslo"), build_call("get_time", city="Oslo")], "Done."],
        ["get_weather Oslo", "get_time Oslo"],
    ),
    "openai_agents_handoff": Example(
        [
            build_call("find_booking", passenger="Mira"),
            build_call("transfer_to_seating"),
            build_call("change_seat", seat="4A"),
            "Done.",
        ],
        ["find_booking Mira", "change_seat QX7 4A"],
        dependent_effects={"find_booking Mira": "change_seat None 4A"},
    ),
    "openai_agents_nested": Example(
        [
            [build_call("to_spanish", input="hello"), build_call("to_french", input="hello")],
            "Done.",
        ],
        ["search_glossary hello"],
        nested_replies={
            "Translate to Spanish.": [build_call("search_glossary", term="hello"), "hola"],
            "Translate to French.": ["bonjour"],
        },
    ),
    "openai_agents_output": Example(
        [build_call("list_team", team="core"), json.dumps(MEETING)],
        ["list_team core"],
        output=MEETING,
    ),
    "openai_agents_approval": Example(
        [[build_call("refund", amount=5), build_call("refund", amount=500)], "Done."],
        ["refund 5", "refund 500"],
        approvals=[{"amount": 500}],
    ),
    "langchain_weather": Example(
        [
            [build_call("get_location"), build_call("get_weather", city="Oslo")],
            build_call("Report", summary="Fog."),
        ],
        ["get_location u1", "get_weather Oslo"],
        output={"summary": "Fog."},
    ),
    "langchain_approval": Example(
        [
            build_call("read_email", email_id="e1"),
            build_call("send_email", recipient="Kim"),
            "Done.",
        ],
        ["read_email e1", "send_email Kim"],
        approvals=[{"recipient": "Kim"}],
    ),
    "langchain_middleware": Example(
        [build_call("divide", a=1, b=0), build_call("divide", a=1, b=2), "Done."],
        ["divide 1 0", "divide 1 2"],
    ),
    "langchain_state": Example(
        [build_call("load_profile"), build_call("greet_user"), "Done."],
        ["load_profile", "greet_user Mira"],
        dependent_effects={"load_profile": "greet_user None"},
    ),
    "langchain_mcp": ADDITIONS,
}


class Job:
    """One run of an example, whose first worker is killed at `kill_point`."""

    def __init__(self, run_id, example_name, kill_point):
        self.run_id, self.example_name, self.kill_point = run_id, example_name, kill_point
        self.example = EXAMPLES[example_name]
        self.effects_path = Path(f"{run_id}.effects").absolute()
        self.effects_path.touch()
        self.model = ScriptedModel(self.choose_reply)
        self.model_calls = []
        self.approved_arguments = []
        self.pid = None
        self.is_killed = False
        self.restart_count = 0
        self.is_forked = threading.Event()

    def choose_reply(self, request):
        messages = request["messages"]
        nested_replies = self.example.nested_replies.get(messages[0]["content"])
        index = sum(message["role"] == "assistant" for message in messages)
        self.model_calls.append((nested_replies and messages[0]["content"], index))
        if self.kill_point == ("model", len(self.model_calls)):
            self.is_forked.wait()
            os.kill(self.pid, signal.SIGKILL)
            self.is_killed = True
        return (nested_replies or self.example.replies)[index]

    def read_effects(self):
        return self.effects_path.read_text().splitlines()

    def execute(self, client, fork_worker):
        kind, target = self.kill_point
        self.pid = fork_worker(self, target if kind == "tool" else None)
        self.is_forked.set()
        deadline = time.monotonic() + 100
        try:
            while time.monotonic() < deadline:
                if not self.restart_count and (self.is_killed or target in self.read_effects()):
                    self.restart_count += 1
                    self.pid = fork_worker(self, None)
                try:
                    if client.wait_run(self.run_id, wait_ms=200).run.outcome:
                        return client.attach(self.run_id).result()
                except runlog.errors.NotFoundError:
                    time.sleep(0.1)
                    continue
                self.handle_approvals(client.attach(self.run_id))
            events = [event.type for event in client.attach(self.run_id).history()]
            raise TimeoutError(f"the run has not ended: {events}")
        finally:
            os.kill(self.pid, signal.SIGKILL)

    def handle_approvals(self, run):
        for approval in list(run.approvals()):
            if self.kill_point[0] == "approval" and not self.is_killed:
                os.kill(self.pid, signal.SIGKILL)
                self.is_killed = True
            self.approved_arguments.append(approval.arguments)
            run.approve(approval.call_id)

    def verify_outcome(self, outcome, run):
        example, (kind, target) = self.example, self.kill_point
        value = outcome.unwrap()
        assert value.get("output", value["text"]) == example.output
        assert self.restart_count == 1
        assert len(set(self.model_calls)) == len(self.model_calls) == example.count_model_calls()
        expected_effects = example.effects
        if target in example.dependent_effects:
            expected_effects = [target, example.dependent_effects[target]]
        effects = Counter(self.read_effects())
        assert effects <= Counter(expected_effects)
        # A parallel call is lost with the killed one, possibly before it has had its effect.
        failures = [event.data["error"]["type"] for event in run.history(types=["aaa.tool.failed"])]
        lost_count = failures.count("OutcomeUnknown")
        assert len(expected_effects) - effects.total() <= lost_count - (kind == "tool")
        if kind != "tool":
            approvals = self.approved_arguments
            if lost_count:
                # A lost call holds its tool, so a parallel call may need a second approval.
                approvals = [arguments for arguments, _ in itertools.groupby(approvals)]
            assert approvals == example.approvals
            assert lost_count == 0 or example.nested_replies or kind == "approval"


def list_kill_points(example):
    kill_points = [("model", number + 1) for number in range(example.count_model_calls())]
    kill_points += [("tool", effect) for effect in example.effects]
    return kill_points + [("approval", None)] * bool(example.approvals)


@pytest.fixture
def server_url(tmp_path):
    providers = {name: {"api": "worker"} for name in ("openai", "anthropic")}
    (tmp_path / "runlog.yaml").write_text(json.dumps({"providers": providers}))
    server = EmbeddedServer([], tmp_path)
    yield server.url
    server.process.kill()
    server.stop()


@pytest.mark.timeout(300)
@pytest.mark.parametrize("framework", PRELOADED_MODULES)
def test_examples_survive_a_kill_at_each_step(framework, server_url, subtests):
    names = [name for name in EXAMPLES if name.startswith(framework)]
    cases = [(name, point) for name in names for point in list_kill_points(EXAMPLES[name])]
    jobs = {f"job{index}": Job(f"job{index}", *case) for index, case in enumerate(cases)}
    app = runlog.App(server_url)

    async def answer_call(call):
        return await jobs[runlog.get_task().run_id].model.answer_call(call)

    app.provider("openai")(answer_call)
    app.provider("anthropic")(answer_call)
    command = [EXAMPLES_DIRECTORY / "harness.py", server_url, *PRELOADED_MODULES[framework]]
    harness = subprocess.Popen(
        [sys.executable, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    harness_lock = threading.Lock()

    def fork_worker(job, kill_at_effect):
        request = {
            "run_id": job.run_id,
            "example": job.example_name,
            "task": "Go.",
            "effects_path": str(job.effects_path),
            "kill_at_effect": kill_at_effect,
        }
        with harness_lock:
            print(json.dumps(request), file=harness.stdin, flush=True)
            return int(harness.stdout.readline())

    # A job spends most of its time waiting for the killed worker's leases to expire.
    with app, harness, ThreadPoolExecutor(6) as pool:
        futures = {job: pool.submit(job.execute, app.client, fork_worker) for job in jobs.values()}
        for job, future in futures.items():
            with subtests.test(example=job.example_name, kill_point=job.kill_point):
                job.verify_outcome(future.result(), app.client.attach(job.run_id))


@pytest.mark.parametrize("framework", PRELOADED_MODULES)
def test_five_examples_change_at_most_three_lines(framework):
    paths = list(EXAMPLES_DIRECTORY.glob(f"{framework}_*.py"))
    assert len(paths) == 5
    for path in paths:
        assert path.stem in EXAMPLES
        lines = path.read_text().splitlines()
        changed_lines = [line for line in lines if re.search(r"(?i)runlog|\bapp\.", line)]
        assert 1 <= len(changed_lines) <= 3, path.name
