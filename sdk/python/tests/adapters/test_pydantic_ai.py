import asyncio
from dataclasses import dataclass

import pytest
from fastmcp import FastMCP
from helpers import build_call, get_last_text, wait_for_approval
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryImage,
    FunctionToolset,
    ModelRetry,
    NativeOutput,
    RunContext,
    ToolReturn,
)
from pydantic_ai.capabilities import AbstractCapability, ModelFallback, WebSearch, durable_operation
from pydantic_ai.direct import model_request
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.messages import ModelRequest
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.providers.openai import OpenAIProvider

import runlog
from runlog.errors import UnsupportedFeatureError
from runlog.pydantic_ai import RunlogDurability


class City(BaseModel):
    name: str


def build_agent(model="openai:gpt-5.2", capabilities=(), **options):
    return Agent(model, name="agent", capabilities=[*capabilities, RunlogDurability()], **options)


def test_capability_supplies_the_model(app, runlog_kit):
    agent = Agent(name="support", capabilities=[RunlogDurability(model="test/small:7b")])
    app.add_agent(agent)
    kit = runlog_kit(app, replies=["Hi."])
    assert kit.run(agent, "Go.").text == "Hi."
    assert kit.model.requests[0]["model"] == "test/small:7b"


def test_agent_is_unchanged_outside_a_durable_function():
    agent = build_agent(TestModel(), tools=[lambda: "result"])
    assert "result" in asyncio.run(agent.run("Go.")).output


def test_agent_without_the_capability_is_rejected(app):
    with pytest.raises(TypeError, match="RunlogDurability"):
        app.add_agent(Agent(TestModel(), name="agent"))


def test_model_instance_keeps_its_name_and_settings(app, runlog_kit):
    app.add_agent(build_agent(OpenAIChatModel("gpt-4.1", settings={"seed": 7})))
    kit = runlog_kit(app, replies=["Hi."])
    assert kit.run("agent", "Go.").text == "Hi."
    request = kit.model.requests[0]
    assert (request["model"], request["params"]) == ("openai/gpt-4.1", {"seed": 7})


def test_custom_base_url_is_rejected(app):
    model = OpenAIChatModel("local", provider=OpenAIProvider(base_url="http://127.0.0.1:1/v1"))
    with pytest.raises(UnsupportedFeatureError, match="custom base URL"):
        app.add_agent(build_agent(model))


@pytest.mark.parametrize(
    ("options", "feature"),
    [
        ({"capabilities": [WebSearch()]}, "WebSearch"),
        ({"model_settings": {"extra_headers": {"a": "b"}}}, "extra_headers"),
        ({"model_settings": {"openai_previous_response_id": "auto"}}, "previous_response_id"),
    ],
)
def test_unsupported_feature_is_rejected_by_name(app, runlog_kit, options, feature):
    app.add_agent(build_agent(**options))
    kit = runlog_kit(app)
    assert feature in kit.run("agent", "Go.").reason
    assert kit.model.requests == []


def test_settings_use_the_names_of_the_provider(app, runlog_kit):
    settings = {"stop_sequences": ["END"], "max_tokens": 9, "timeout": 5}
    app.add_agent(build_agent("anthropic:claude-sonnet-4-5", model_settings=settings), name="a")
    app.add_agent(build_agent(model_settings={**settings, "thinking": "low"}), name="b")
    kit = runlog_kit(app, replies=["One.", "Two."])
    assert [kit.run(name, "Go.").text for name in "ab"] == ["One.", "Two."]
    assert [request["params"] for request in kit.model.requests] == [
        {"stop_sequences": ["END"], "max_tokens": 9},
        {"stop": ["END"], "max_tokens": 9, "reasoning_effort": "low"},
    ]


def test_output_types(app, runlog_kit):
    app.add_agent(build_agent(output_type=City), name="tool")
    app.add_agent(build_agent(output_type=NativeOutput(City)), name="native")
    kit = runlog_kit(app, replies=[build_call("final_result", name="Oslo"), '{"name": "Oslo"}'])
    for name in ("tool", "native"):
        assert kit.run(name, "Go.").value["output"] == {"name": "Oslo"}
    tool_request, native_request = kit.model.requests
    assert tool_request["params"] == {"tool_choice": "required"}
    assert native_request["response_schema"]["required"] == ["name"]


def test_fallback_model_answers_after_a_failure(app, runlog_kit):
    app.add_agent(build_agent(capabilities=[ModelFallback("anthropic:claude-sonnet-4-5")]))
    kit = runlog_kit(app, replies=[runlog.ModelError("no credit", type="FatalError"), "Hi."])
    assert kit.run("agent", "Go.").text == "Hi."
    assert kit.model.requests[1]["model"] == "anthropic/claude-sonnet-4-5"


@pytest.mark.parametrize("kind", ["with_id", "without_id", "dynamic", "prefixed"])
def test_each_kind_of_toolset_runs_once(app, runlog_kit, kind):
    calls = []

    def draw(ctx: RunContext, size: int) -> ToolReturn:
        calls.append((size, ctx.tool_call_approved))
        if size == 0:
            raise ModelRetry("size must be positive")
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        image = BinaryImage(b"\x89PNG\r\n\x1a\n\xff", media_type="image/png")
        return ToolReturn("drawn", content=[image])

    toolset = FunctionToolset([draw], id="drawing" if kind == "with_id" else None)
    toolsets = {"dynamic": lambda ctx: toolset, "prefixed": toolset.prefixed("art")}
    app.add_agent(build_agent(toolsets=[toolsets.get(kind, toolset)]))
    name = "art_draw" if kind == "prefixed" else "draw"
    kit = runlog_kit(app, replies=[build_call(name, size=0), build_call(name, size=1), "Done."])
    run = kit.start("agent", "Go.")
    approval = wait_for_approval(kit, run)
    assert approval.name == name
    run.approve(approval.call_id)
    assert kit.wait(run).text == "Done."
    assert calls == [(0, False), (1, False), (1, True)]
    assert kit.model.requests[-1]["messages"][-1]["parts"][0]["data"] == "iVBORw0KGgr/"


def test_repeat_of_a_failed_mcp_call_is_held(app, runlog_kit):
    server, charges = FastMCP("billing"), []

    @server.tool
    def charge(amount: int) -> str:
        charges.append(amount)
        raise RuntimeError("connection reset")

    app.add_agent(build_agent(toolsets=[MCPToolset(server)], retries=2))
    kit = runlog_kit(app, replies=[build_call("charge", amount=5)] * 2 + ["Done."], replay=False)
    run = kit.start("agent", "Go.")
    run.deny(wait_for_approval(kit, run).call_id)
    assert (kit.wait(run).text, charges) == ("Done.", [5])


def test_changed_instructions_do_not_repeat_the_transcript(app, runlog_kit):
    agent = build_agent(instructions=lambda ctx: f"This is step {ctx.run_step}.")

    @agent.tool_plain
    def read_page(page: int) -> str:
        return f"text of page {page}"

    app.add_agent(agent)
    kit = runlog_kit(app, replies=[*(build_call("read_page", page=n) for n in range(3)), "Done."])
    run = kit.start("agent", "Go.")
    assert kit.wait(run).text == "Done."
    assert kit.model.requests[-1]["messages"][0]["content"] == "This is step 4."
    logged_requests = str([event.data for event in run.history(types=["aaa.llm.requested"])])
    assert logged_requests.count("text of page 0") == 1


def test_tool_search_reveals_a_deferred_tool(app, runlog_kit):
    agent, calls = build_agent(), []

    @agent.tool_plain(defer_loading=True)
    def convert_currency() -> str:
        """Converts a currency."""
        calls.append("convert_currency")
        return "converted"

    app.add_agent(agent)
    search = build_call("search_tools", queries=["currency"])
    kit = runlog_kit(app, replies=[search, build_call("convert_currency"), "Done."])
    assert (kit.run("agent", "Go.").text, calls) == ("Done.", ["convert_currency"])
    assert [tool["name"] for tool in kit.model.requests[0]["tools"]] == ["search_tools"]


def test_argument_validator_is_not_repeated(app, runlog_kit):
    refunded = set()
    agent = build_agent()

    def validate_order(ctx: RunContext, order: str) -> None:
        if order in refunded:
            raise ModelRetry("already refunded")

    @agent.tool_plain(args_validator=validate_order)
    def refund(order: str) -> str:
        refunded.add(order)
        return "refunded"

    app.add_agent(agent)
    kit = runlog_kit(app, replies=[build_call("refund", order="A1"), "Done."])
    assert (kit.run("agent", "Go.").text, get_last_text(kit)) == ("Done.", "refunded")


def test_durable_operation_can_call_the_model(app, runlog_kit):
    @dataclass
    class Summarizer(AbstractCapability):
        id: str = "summarizer"

        @durable_operation("summarize")
        async def summarize(self, ctx: RunContext, text: str) -> str:
            return (await model_request(ctx.model, [ModelRequest.user_text_prompt(text)])).text

        async def after_run(self, ctx, *, result):
            result.output = await self.summarize(ctx, result.output)
            return result

    app.add_agent(build_agent(capabilities=[Summarizer()]))
    kit = runlog_kit(app, replies=["A long answer.", "Short."])
    assert (kit.run("agent", "Go.").text, get_last_text(kit)) == ("Short.", "A long answer.")


def test_agent_streams_inside_a_durable_function(app, runlog_kit):
    agent = build_agent()

    @app.function
    async def chat(ctx: runlog.Context, task: str) -> str:
        first = await agent.run(task)
        await ctx.sleep(3600)
        async with agent.run_stream("More.", message_history=first.all_messages()) as stream:
            return await stream.get_output()

    kit = runlog_kit(app, replies=["One.", "Two."])
    assert kit.run(chat, "Go.").value == "Two."
    assert [m["content"] for m in kit.model.requests[1]["messages"]] == ["Go.", "One.", "More."]


def test_child_run_delegates_through_a_tool_that_is_not_durable(app, runlog_kit):
    agent, nested_agent = build_agent(), build_agent()

    @agent.tool_plain(durable=False)
    async def delegate_task() -> str:
        return (await nested_agent.run("Help.")).output

    app.add_agent(agent)

    @app.function(agents=[agent])
    async def parent(ctx: runlog.Context, task: str) -> str:
        return (await ctx.child(agent, task))["text"]

    kit = runlog_kit(app, replies=[build_call("delegate_task"), "Helped.", "Done."])
    assert (kit.run(parent, "Go.").value, get_last_text(kit)) == ("Done.", "Helped.")
