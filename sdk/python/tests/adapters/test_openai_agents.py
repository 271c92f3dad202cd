import asyncio
import sys
from pathlib import Path

import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    ModelProvider,
    ModelSettings,
    OpenAIChatCompletionsModel,
    RunConfig,
    Runner,
    WebSearchTool,
    function_tool,
    input_guardrail,
)
from agents.mcp import MCPServerStdio
from agents.tool_context import ToolContext
from helpers import build_call, get_last_text, wait_for_approval
from openai import AsyncOpenAI

from runlog.errors import UnsupportedFeatureError
from runlog.openai_agents import RunlogModel

MCP_SERVER_SOURCE = """
from mcp.server import MCPServer

server = MCPServer("billing")

@server.tool()
def charge(amount: int) -> str:
    with open("charges", "a") as file:
        print(amount, file=file)
    if amount < 0:
        raise ValueError("negative amount")
    return "charged"

@server.tool()
def close_account() -> str:
    return "closed"

server.run()
"""


@pytest.mark.parametrize(
    ("fields", "feature"),
    [
        ({"tools": [WebSearchTool()]}, "WebSearchTool"),
        ({"model_settings": ModelSettings(top_logprobs=2)}, "ModelSettings.top_logprobs"),
        ({"prompt": {"id": "stored"}}, "`prompt`"),
    ],
)
def test_unsupported_feature_is_rejected_by_name(app, runlog_kit, fields, feature):
    app.add_agent(Agent(name="agent", **fields))
    with pytest.raises(UnsupportedFeatureError, match=feature):
        runlog_kit(app).run("agent", "Go.").unwrap()


def test_model_instance_is_rejected_unless_replaced(app, runlog_kit):
    target = Agent(name="target", model=OpenAIChatCompletionsModel("gpt-4.1", AsyncOpenAI()))
    with pytest.raises(UnsupportedFeatureError, match="OpenAIChatCompletionsModel"):
        app.add_agent(target)
    triage = Agent(name="triage", handoffs=[target])
    app.add_agent(triage)
    app.add_agent(triage, name="replaced", model="test/model")
    kit = runlog_kit(app, replies=[build_call("transfer_to_target")] * 2 + ["Hi."])
    assert "of the agent 'target' would bypass the server" in kit.run("triage", "Go.").reason
    assert kit.run("replaced", "Go.").text == "Hi."


def test_handoff_target_uses_its_own_model(app, runlog_kit):
    target = Agent(name="target", model="litellm/anthropic/claude-sonnet-4-5")
    app.add_agent(Agent(name="Triage agent", model="gpt-4.1", handoffs=[target]))
    kit = runlog_kit(app, replies=[build_call("transfer_to_target"), "Hi."])
    assert kit.run("Triage_agent", "Go.").text == "Hi."
    models = [request["model"] for request in kit.model.requests]
    assert models == ["openai/gpt-4.1", "anthropic/claude-sonnet-4-5"]


@pytest.mark.parametrize("model", [RunlogModel("test/small"), "test/small"])
def test_guardrail_agent_runs_beside_the_main_agent(app, runlog_kit, model):
    checker = Agent(name="checker", instructions="Check.", model=model)

    @input_guardrail
    async def check_input(wrapper, agent, input):
        verdict = (await Runner.run(checker, input)).final_output
        return GuardrailFunctionOutput(output_info=None, tripwire_triggered=verdict == "Bad.")

    def choose_reply(request):
        is_check = request["model"] == "test/small"
        return request["messages"][-1]["content"] if is_check else "Answer."

    app.add_agent(Agent(name="agent", input_guardrails=[check_input]))
    kit = runlog_kit(app, replies=choose_reply)
    assert kit.run("agent", "Good.").text == "Answer."
    assert len(kit.model.requests) == 2
    assert kit.run("agent", "Bad.").reason.startswith("InputGuardrailTripwireTriggered")


def test_agent_in_a_tool_shares_the_budget_or_is_rejected(app, runlog_kit):
    @function_tool(failure_error_function=None)
    async def research() -> str:
        return (await Runner.run(Agent(name="nested"), "Research.")).final_output

    agent = Agent(name="agent", tools=[research])
    app.add_agent(agent)
    app.add_agent(agent, name="marked", tool_options={"research": {"runs_agent": True}})
    call = build_call("research")
    kit = runlog_kit(app, replies=[call, call, "Found.", "Done.", call])
    assert "runs_agent" in kit.run("agent", "Go.").reason
    outcome = kit.run("marked", "Go.")
    assert (outcome.text, outcome.ledger.steps) == ("Done.", 3)
    assert kit.run("marked", "Go.", max_steps=1).kind == "budget_exceeded"


def test_runner_is_unchanged_outside_a_durable_function():
    class FailingProvider(ModelProvider):
        def get_model(self, model_name):
            raise LookupError(model_name)

    run = Runner.run(
        Agent(name="agent", model="own"),
        "Go.",
        run_config=RunConfig(model_provider=FailingProvider()),
    )
    with pytest.raises(LookupError, match="own"):
        asyncio.run(run)


def test_approval_in_a_streamed_nested_agent(app, runlog_kit):
    refunds, events = [], []

    @function_tool(needs_approval=True)
    def refund(amount: int) -> str:
        refunds.append(amount)
        return "refunded"

    nested = Agent(name="nested", tools=[refund])
    tool = nested.as_tool("delegate", "Delegates.", on_stream=events.append)
    app.add_agent(Agent(name="agent", tools=[tool]))
    replies = [build_call("delegate", input="Go."), build_call("refund", amount=5), "Ok.", "Done."]
    kit = runlog_kit(app, replies=replies)
    run = kit.start("agent", "Go.")
    approval = wait_for_approval(kit, run)
    assert (approval.name, refunds) == ("refund", [])
    run.approve(approval.call_id)
    assert (kit.wait(run).text, get_last_text(kit), refunds) == ("Done.", "Ok.", [5])
    assert events


def test_coerced_argument_cannot_bypass_the_approval_predicate(app, runlog_kit):
    async def is_protected(wrapper, arguments, call_id):
        return arguments["account"] == 1

    @function_tool(needs_approval=is_protected)
    def close_account(account: int) -> str:
        return "closed"

    app.add_agent(Agent(name="agent", tools=[close_account]))
    malformed_call = {**build_call("close_account"), "raw_arguments": '{"account": '}
    kit = runlog_kit(app, replies=[malformed_call, build_call("close_account", account="1")])
    assert wait_for_approval(kit, kit.start("agent", "Go.")).arguments == {"account": "1"}
    assert get_last_text(kit).startswith("InvalidArguments: ")


@pytest.mark.parametrize(("delay_s", "expected_text"), [(0, "Failed: reset"), (60, "timed out")])
def test_repeat_of_a_failed_call_is_held(app, runlog_kit, delay_s, expected_text):
    charges = []

    @function_tool(timeout=0.5, failure_error_function=lambda wrapper, error: f"Failed: {error}")
    async def charge(amount: int) -> str:
        charges.append(amount)
        await asyncio.sleep(delay_s)
        raise ConnectionError("reset")

    app.add_agent(Agent(name="agent", tools=[charge]))
    kit = runlog_kit(app, replies=[build_call("charge", amount=5)] * 2 + ["Done."])
    run = kit.start("agent", "Go.")
    approval = wait_for_approval(kit, run)
    assert expected_text in get_last_text(kit)
    run.deny(approval.call_id)
    assert (kit.wait(run).text, charges) == ("Done.", [5])


def test_instrumented_tool_works_outside_a_durable_function(app, runlog_kit):
    @function_tool
    def divide(divisor: int) -> float:
        return 1 / divisor

    app.add_agent(Agent(name="agent", tools=[divide]))
    assert runlog_kit(app, replies=["Hi."]).run("agent", "Go.").text == "Hi."
    context = ToolContext(None, tool_name="divide", tool_call_id="1", tool_arguments="{}")
    assert asyncio.run(divide.on_invoke_tool(context, '{"divisor": 2}')) == 0.5
    assert "error occurred" in asyncio.run(divide.on_invoke_tool(context, '{"divisor": 0}'))


def test_mcp_calls_run_once_and_are_held_for_approval(app, runlog_kit):
    replies = [build_call("charge", amount=amount) for amount in (5, -1, -1)]
    kit = runlog_kit(app, replies=[*replies, build_call("close_account"), "Done."])

    async def run_agent():
        parameters = {"command": sys.executable, "args": ["-c", MCP_SERVER_SOURCE]}
        server = MCPServerStdio(
            parameters,
            client_session_timeout_seconds=60,
            require_approval={"close_account": "always"},
        )
        async with server, app:
            app.add_agent(Agent(name="agent", mcp_servers=[server]))
            run = kit.client.attach((await app.start("agent", "Go.")).id)
            run.deny((await asyncio.to_thread(wait_for_approval, kit, run)).call_id)
            await asyncio.to_thread(kit.wait_for_event, run, "aaa.approval.requested", 2)
            (approval,) = run.approvals()
            assert approval.name == "close_account"
            run.approve(approval.call_id)
            return await asyncio.to_thread(kit.wait, run)

    assert asyncio.run(run_agent()).text == "Done."
    assert Path("charges").read_text().split() == ["5", "-1"]
    assert "charged" in kit.model.requests[1]["messages"][-1]["content"]
    assert "closed" in get_last_text(kit)
