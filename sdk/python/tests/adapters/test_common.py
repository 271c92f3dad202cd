"""The behaviour that all adapters share, tested with the same agent in each framework."""

import asyncio
import base64
import runpy
import shutil
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import agents
import pydantic_ai
import pytest
from helpers import build_call, get_last_text, wait_for_approval
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.chat_models import init_chat_model
from langgraph.runtime import get_runtime

import runlog
from runlog.errors import UnsupportedFeatureError
from runlog.langchain import RunlogMiddleware
from runlog.openai_agents import RunlogModel
from runlog.pydantic_ai import RunlogDurability

PNG_BASE64 = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(16)).decode()


class PydanticAi:
    @staticmethod
    def build_agent(tools=(), approved_tools=(), name="support", **settings):
        tools = [pydantic_ai.Tool(tool, requires_approval=tool in approved_tools) for tool in tools]
        return pydantic_ai.Agent(
            "openai:gpt-5.2",
            name=name,
            instructions="Be brief.",
            tools=tools,
            model_settings=settings,
            capabilities=[RunlogDurability()],
        )

    @staticmethod
    def bind_deps(function):
        async def use_deps(ctx: pydantic_ai.RunContext) -> str:
            return function(ctx.deps)

        return use_deps

    @staticmethod
    async def run_agent(agent, prompt):
        return (await agent.run(prompt)).output


class OpenAiAgents:
    @staticmethod
    def build_agent(tools=(), approved_tools=(), name="support", **settings):
        tools = [agents.function_tool(t, needs_approval=t in approved_tools) for t in tools]
        return agents.Agent(
            name=name,
            instructions="Be brief.",
            model=RunlogModel("openai/gpt-5.2"),
            tools=tools,
            model_settings=agents.ModelSettings(**settings),
        )

    @staticmethod
    def bind_deps(function):
        async def use_deps(wrapper: agents.RunContextWrapper) -> str:
            return function(wrapper.context)

        return use_deps

    @staticmethod
    async def run_agent(agent, prompt):
        return (await agents.Runner.run(agent, prompt)).final_output


class LangChain:
    @staticmethod
    def build_agent(tools=(), approved_tools=(), name="support", **settings):
        for tool in tools:
            tool.__doc__ = tool.__doc__ or tool.__name__
        approvals = HumanInTheLoopMiddleware({tool.__name__: True for tool in approved_tools})
        return create_agent(
            init_chat_model("openai:gpt-4.1" if settings else "openai:gpt-5.2", **settings),
            name=name,
            system_prompt="Be brief.",
            tools=tools,
            middleware=[approvals, RunlogMiddleware()],
        )

    @staticmethod
    def bind_deps(function):
        async def use_deps() -> str:
            return function(get_runtime().context)

        return use_deps

    @staticmethod
    async def run_agent(agent, prompt):
        return (await agent.ainvoke({"messages": [prompt]}))["messages"][-1].content


@pytest.fixture(params=[PydanticAi, OpenAiAgents, LangChain])
def framework(request):
    return request.param


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund(refunds):
    def refund(amount: int) -> str:
        """Refunds an amount."""
        refunds.append(amount)
        return f"refunded {amount}"

    return refund


def test_corrected_arguments_reach_the_tool_and_the_model(
    app, runlog_kit, framework, refund, refunds
):
    app.add_agent(framework.build_agent([refund], approved_tools=[refund]))
    kit = runlog_kit(app, replies=[build_call("refund", amount=500), "Refunded."])
    run = kit.start("support", "Refund 500.")
    run.approve(kit.wait_for_event(run, "aaa.approval.requested").data["call_id"], {"amount": 80})
    assert (kit.wait(run).text, refunds) == ("Refunded.", [80])
    assert '{"amount":80}' in kit.model.requests[-1]["messages"][-1]["content"]


def test_model_call_is_streamed_and_charged(app, runlog_kit, framework, refund):
    app.add_agent(framework.build_agent([refund], temperature=0.5))
    kit = runlog_kit(app, replies=[build_call("refund", amount=5), "Refunded."], has_prices=True)
    run = kit.start("support", "Refund 5.")
    outcome = kit.wait(run)
    assert (outcome.text, outcome.ledger.steps) == ("Refunded.", 3)
    assert outcome.ledger.cost > 0
    assert "".join(token.text for token in run.tokens()) == "Refunded."
    request = kit.model.requests[1]
    assert [(message["role"], message["content"] or "") for message in request["messages"]] == [
        ("system", "Be brief."),
        ("user", "Refund 5."),
        ("assistant", ""),
        ("tool", "refunded 5"),
    ]
    assert request["params"]["temperature"] == 0.5
    assert request["tools"][0]["description"] == "Refunds an amount."
    (completed,) = run.history(types=["aaa.tool.completed"])
    assert (completed.data["name"], completed.data["result"]) == ("refund", "refunded 5")


def test_budget_ends_the_run(app, runlog_kit, framework, refund, refunds):
    app.add_agent(framework.build_agent([refund]), budget={"max_steps": 4})
    kit = runlog_kit(app, replies=lambda request: build_call("refund", amount=1))
    assert kit.run("support", "Go.").kind == "budget_exceeded"
    assert len(kit.model.requests) + len(refunds) == 4


def test_model_option_and_start_request_replace_the_model(app, runlog_kit, framework):
    app.add_agent(framework.build_agent(), model="test/declared")
    kit = runlog_kit(app, replies=["One.", "Two."])
    kit.run("support", "Go.")
    kit.run("support", "Go.", model="test/requested")
    models = [request["model"] for request in kit.model.requests]
    assert models == ["test/declared", "test/requested"]


def test_tools_run_in_parallel(app, runlog_kit, framework):
    barrier = asyncio.Barrier(3)

    async def wait_for_others(index: int) -> str:
        await asyncio.wait_for(barrier.wait(), 30)
        return f"result {index}"

    app.add_agent(framework.build_agent([wait_for_others]))
    calls = [build_call("wait_for_others", index=index) for index in range(3)]
    kit = runlog_kit(app, replies=[calls, "Done."])
    assert kit.run("support", "Go.").text == "Done."
    results = [message["content"] for message in kit.model.requests[1]["messages"][-3:]]
    assert results == ["result 0", "result 1", "result 2"]


def test_log_has_each_message_and_tool_schema_once(app, runlog_kit, framework, refund):
    app.add_agent(framework.build_agent([refund]))
    replies = [*(build_call("refund", amount=amount) for amount in range(10, 16)), "Done."]
    kit = runlog_kit(app, replies=replies, replay=False)
    run = kit.start("support", "Refund all.")
    assert kit.wait(run).text == "Done."
    logged_requests = str([event.data for event in run.history(types=["aaa.llm.requested"])])
    for text in ("Be brief.", "Refund all.", "Refunds an amount.", "refunded 10", "refunded 15"):
        assert logged_requests.count(text) == 1, text


def test_approval_flag_holds_the_call(app, runlog_kit, framework, refund, refunds):
    app.add_agent(framework.build_agent([refund], approved_tools=[refund]))
    kit = runlog_kit(app, replies=[build_call("refund", amount=500), "Done."])
    run = kit.start("support", "Go.")
    approval = wait_for_approval(kit, run)
    assert (approval.name, approval.arguments, refunds) == ("refund", {"amount": 500}, [])
    run.approve(approval.call_id)
    assert (kit.wait(run).text, refunds) == ("Done.", [500])


def test_denial_is_reported_to_the_model(app, runlog_kit, framework, refund, refunds):
    app.add_agent(framework.build_agent([refund], approved_tools=[refund]))
    kit = runlog_kit(app, replies=[build_call("refund", amount=500), "Denied."])
    run = kit.start("support", "Go.")
    run.deny(wait_for_approval(kit, run).call_id, "too much")
    assert (kit.wait(run).text, refunds) == ("Denied.", [])
    assert get_last_text(kit).startswith("ApprovalDenied: ")
    assert "too much" in get_last_text(kit)


def test_tool_runs_with_the_arguments_of_its_task(
    app, runlog_kit, framework, refund, refunds, monkeypatch
):
    """An approver's correction reaches the adapter as `TaskContext.arguments`."""
    corrected_task = SimpleNamespace(arguments={"amount": 100})
    monkeypatch.setattr("runlog._adapters.tools.get_task", lambda: corrected_task)
    app.add_agent(framework.build_agent([refund]))
    kit = runlog_kit(app, replies=[build_call("refund", amount=500), "Done."])
    assert (kit.run("support", "Go.").text, refunds) == ("Done.", [100])


def test_guards_check_prompts_calls_and_results(app, runlog_kit, framework):
    card_number, notes = "4111111111111111", []

    def save_note(text: str) -> str:
        notes.append(text)
        if text == "first":
            raise runlog.ToolError(f"{card_number} is locked")
        return f"saved for {card_number}"

    config = {"guards": [{"name": "cards", "regex": {"card": r"\d{16}"}, "action": "redact"}]}
    replies = [build_call("save_note", text=text) for text in ("first", "second", card_number)]
    app.add_agent(framework.build_agent([save_note]))
    kit = runlog_kit(app, replies=[*replies, "Done."], config=config)
    assert kit.run("support", f"Use {card_number}.").text == "Done."
    assert notes == ["first", "second"]
    messages = kit.model.requests[-1]["messages"]
    texts = [message["content"] for message in messages if message["role"] in ("user", "tool")]
    assert texts[:3] == ["Use [REDACTED].", "[REDACTED] is locked", "saved for [REDACTED]"]
    assert texts[3].startswith("Blocked: ")


def test_tool_options_require_approval_and_retry(app, runlog_kit, framework):
    async def search() -> str:
        if runlog.get_task().attempt == 1:
            raise runlog.ToolError("unavailable", retryable=True)
        return "found"

    options = {"search": {"at_least_once": True, "requires_approval": True}}
    app.add_agent(framework.build_agent([search]), tool_options=options)
    kit = runlog_kit(app, replies=[build_call("search"), "Done."])
    run = kit.start("support", "Go.")
    run.approve(wait_for_approval(kit, run).call_id)
    assert (kit.wait(run).text, get_last_text(kit)) == ("Done.", "found")


def test_replay_restores_the_fields_that_a_tool_changed(app, runlog_kit, framework):
    @dataclass
    class Cart:
        lock: asyncio.Lock = field(default_factory=asyncio.Lock)
        items: list[str] = field(default_factory=list)
        token: str = field(default="", repr=False)

    exited_carts = []

    @asynccontextmanager
    async def open_cart(ctx):
        cart = Cart(items=[ctx.meta["first_item"]])
        yield cart
        exited_carts.append(cart.items)

    def add_item(cart):
        cart.items.append("tea")
        cart.token = "confidential"
        return " ".join(cart.items)

    app.add_agent(framework.build_agent([framework.bind_deps(add_item)]), deps_factory=open_cart)
    kit = runlog_kit(app, replies=[build_call("use_deps"), build_call("use_deps"), "Done."])
    run = kit.start("support", "Go.", meta={"first_item": "milk"})
    assert (kit.wait(run).text, get_last_text(kit)) == ("Done.", "milk tea tea")
    assert exited_carts[-1] == ["milk", "tea", "tea"]
    assert "confidential" not in str([event.data for event in run.history()])


def test_agent_in_a_tool_is_logged(app, runlog_kit, framework, refund, refunds):
    nested_agent = framework.build_agent([refund], name="refunder")

    async def delegate_task(task: str) -> str:
        return await framework.run_agent(nested_agent, task)

    options = {"delegate_task": {"runs_agent": True}}
    agent = framework.build_agent([delegate_task], approved_tools=[delegate_task])
    app.add_agent(agent, tool_options=options)
    replies = [
        build_call("delegate_task", task="Refund."),
        build_call("refund", amount=5),
        "Ok.",
        "Done.",
    ]
    kit = runlog_kit(app, replies=replies)
    run = kit.start("support", "Go.")
    approval = wait_for_approval(kit, run)
    assert len(kit.model.requests) == 1
    run.approve(approval.call_id)
    assert (kit.wait(run).text, get_last_text(kit), refunds) == ("Done.", "Ok.", [5])


def test_agent_in_a_step_is_rejected(app, runlog_kit, framework):
    nested_agent = framework.build_agent(name="nested")

    async def delegate_task(task: str) -> str:
        return await framework.run_agent(nested_agent, task)

    app.add_agent(framework.build_agent([delegate_task]))
    outcome = runlog_kit(app, replies=[build_call("delegate_task", task="Go.")]).run(
        "support", "Go."
    )
    assert outcome.kind == "failed"
    assert "runs_agent" in outcome.reason


def test_session_turn_has_history_and_attachments(app, runlog_kit, framework):
    app.add_agent(framework.build_agent())
    kit = runlog_kit(app, replies=["One.", "Two."])
    image = {"type": "image", "media_type": "image/png", "data": PNG_BASE64, "detail": "low"}
    with app:
        session = kit.client.open_session("support")
        assert kit.wait(session.send("First.")).text == "One."
        assert kit.wait(session.send("Second.", attachments=[image])).text == "Two."
    messages = kit.model.requests[1]["messages"]
    assert [message["content"] for message in messages] == [
        "Be brief.",
        "First.",
        "One.",
        "Second.",
    ]
    assert messages[-1]["parts"][0].items() >= image.items()


def test_invalid_arguments_are_reported_to_the_model(app, runlog_kit, framework, refund, refunds):
    app.add_agent(framework.build_agent([refund]))
    malformed_call = {**build_call("refund"), "raw_arguments": '{"amount": '}
    replies = [build_call("refund", amount="many"), build_call("refund", amount=1), malformed_call]
    kit = runlog_kit(app, replies=[*replies, "Done."])
    outcome = kit.run("support", "Go.")
    assert (outcome.kind, refunds) == ("success", [1])
    assert kit.model.requests[1]["messages"][-1]["role"] == "tool"


def test_model_failure_fails_the_run(app, runlog_kit, framework):
    app.add_agent(framework.build_agent())
    kit = runlog_kit(app, replies=[runlog.ModelError("no credit", type="FatalError")])
    outcome = kit.run("support", "Go.")
    assert outcome.kind == "failed"
    assert "no credit" in outcome.reason


def test_reserved_parameter_is_rejected_by_name(app, runlog_kit, framework):
    app.add_agent(framework.build_agent(extra_body={"background": True}))
    kit = runlog_kit(app)
    with pytest.raises(UnsupportedFeatureError, match="the parameter 'background'"):
        kit.run("support", "Go.").unwrap()
    assert kit.model.requests == []


def test_unknown_tool_option_is_rejected(app, framework):
    with pytest.raises(TypeError, match=r"tool_options\['refund'\] has the unknown key 'retry'"):
        app.add_agent(framework.build_agent(), tool_options={"refund": {"retry": True}})


@pytest.mark.parametrize("name", ["pydantic_ai", "openai_agents", "langchain"])
def test_published_example_runs(name, tmp_path, capsys):
    examples_directory = Path(__file__).parents[4] / "examples/python/frameworks"
    shutil.copytree(examples_directory, tmp_path, dirs_exist_ok=True)
    runpy.run_path(f"{name}_support.py", run_name="__main__")["app"].close()
    assert capsys.readouterr().out == "Refunding 24.90\nOrder A1 has been refunded.\n"
