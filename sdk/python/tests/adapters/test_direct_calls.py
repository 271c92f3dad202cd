"""A framework's model calls that would bypass the server. The provider is a mock transport."""

import asyncio
import subprocess
import sys

import agents
import httpx2
import openai
import pydantic_ai
import pytest
from helpers import build_call, get_last_text
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import runlog
from runlog.pydantic_ai import RunlogDurability

COMPLETION = {
    "id": "c1",
    "object": "chat.completion",
    "created": 1,
    "model": "gpt-4.1",
    "choices": [
        {
            "index": 0,
            "finish_reason": "stop",
            "message": {"role": "assistant", "content": "Direct."},
        }
    ],
}


async def ask_pydantic_ai(http_client, **options):
    model = OpenAIChatModel("gpt-4.1", provider=OpenAIProvider(http_client=http_client))
    return (await pydantic_ai.Agent(model, name="nested", **options).run("Go.")).output


async def ask_openai_agents(http_client):
    model = agents.OpenAIChatCompletionsModel(
        "gpt-4.1", openai.AsyncOpenAI(http_client=http_client)
    )
    return (await agents.Runner.run(agents.Agent("nested", model=model), "Go.")).final_output


async def ask_langchain(http_client):
    return (await ChatOpenAI(model="gpt-4.1", http_async_client=http_client).ainvoke("Go.")).content


@pytest.fixture
def provider_requests():
    return []


@pytest.fixture
def http_client(provider_requests):
    def answer_request(request):
        provider_requests.append(request)
        return httpx2.Response(200, json=COMPLETION)

    return httpx2.AsyncClient(transport=httpx2.MockTransport(answer_request))


@pytest.mark.parametrize("ask_provider", [ask_pydantic_ai, ask_openai_agents, ask_langchain])
def test_direct_call_needs_permission_and_a_step_or_a_tool(
    app, runlog_kit, ask_provider, http_client, provider_requests
):
    @app.tool
    async def ask(is_allowed: bool) -> str:
        if not is_allowed:
            return await ask_provider(http_client)
        with runlog.allow_direct_model_calls():
            return await ask_provider(http_client)

    @app.function
    async def call_from(ctx: runlog.Context, caller: str, is_allowed: bool) -> str:
        if caller == "step":
            return await ctx.step("ask", ask, is_allowed)
        return await (ctx.call(ask, is_allowed) if caller == "tool" else ask(is_allowed))

    @app.provider("proxy")
    async def answer_call(call: runlog.ModelCall) -> str:
        return await ask_provider(http_client)

    app.agent("proxied", model="proxy/m")
    kit = runlog_kit(app, replay=False)
    for caller, is_allowed in [("body", False), ("body", True), ("step", False), ("tool", False)]:
        reason = kit.run(call_from, {"caller": caller, "is_allowed": is_allowed}).reason
        assert "would bypass the server" in reason or "inside a step" in reason
    assert provider_requests == []

    for caller in ("step", "tool"):
        assert kit.run(call_from, {"caller": caller, "is_allowed": True}).text == "Direct."
    assert kit.run("proxied", "Go.").text == "Direct."
    assert asyncio.run(ask_provider(http_client)) == "Direct."
    assert len(provider_requests) == 4


def test_nested_agent_without_the_capability_cannot_exceed_the_budget(
    app, runlog_kit, http_client, provider_requests
):
    async def delegate_task() -> str:
        return await ask_pydantic_ai(http_client)

    async def delegate_directly() -> str:
        with runlog.allow_direct_model_calls():
            return await ask_pydantic_ai(http_client, capabilities=[RunlogDurability()])

    tools, capabilities = [delegate_task, delegate_directly], [RunlogDurability()]
    agent = pydantic_ai.Agent("openai:gpt-5.2", name="a", tools=tools, capabilities=capabilities)
    app.add_agent(agent, tool_options={"delegate_task": {"runs_agent": True}})
    replies = [build_call("delegate_task"), build_call("delegate_directly"), "Done."]
    kit = runlog_kit(app, replies=replies)
    assert "give the agent `capabilities=[RunlogDurability()]`" in kit.run(agent, "Go.").reason
    assert provider_requests == []
    assert (kit.run(agent, "Go.").text, get_last_text(kit)) == ("Done.", "Direct.")


def test_requests_that_the_user_has_disabled_stay_disabled(
    app, runlog_kit, http_client, monkeypatch
):
    monkeypatch.setattr("pydantic_ai.models.ALLOW_MODEL_REQUESTS", False)

    @app.function
    async def ask(ctx: runlog.Context) -> str:
        with runlog.allow_direct_model_calls():
            return await ctx.step("ask", ask_pydantic_ai, http_client)

    assert "ALLOW_MODEL_REQUESTS is False" in runlog_kit(app).run(ask).reason


def test_a_run_imports_no_framework():
    source = """if True:
        import runlog, sys
        app = runlog.App()

        @app.function
        async def do_nothing(ctx): ...

        assert app.run_sync(do_nothing).kind == "success"
        assert not {"agents", "langchain_core", "pydantic_ai"} & {*sys.modules}
    """
    subprocess.run([sys.executable, "-c", source], check=True)
