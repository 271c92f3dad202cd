import pytest
from helpers import build_call, get_last_text, wait_for_approval
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    SummarizationMiddleware,
    before_model,
    wrap_model_call,
    wrap_tool_call,
)
from langchain.chat_models import init_chat_model
from langchain.tools import tool
from langchain_core.documents import Document
from langchain_core.language_models import FakeListChatModel, FakeListLLM
from langchain_core.tools import ToolException
from langgraph.types import interrupt
from pydantic import BaseModel

from runlog.errors import UnsupportedFeatureError
from runlog.langchain import RunlogChatModel, RunlogMiddleware


class City(BaseModel):
    name: str


def build_agent(model="openai:gpt-5.2", middleware=(), **options):
    return create_agent(
        model, name="agent", middleware=[*middleware, RunlogMiddleware()], **options
    )


def test_agent_is_unchanged_outside_a_durable_function():
    agent = build_agent(FakeListChatModel(responses=["Hi."]))
    assert agent.invoke({"messages": ["Go."]})["messages"][-1].content == "Hi."


def test_agent_without_the_middleware_is_rejected(app):
    with pytest.raises(TypeError, match="RunlogMiddleware"):
        app.add_agent(create_agent("openai:gpt-5.2", name="agent"))


@pytest.mark.parametrize(
    ("settings", "tools", "feature"),
    [
        ({}, [{"type": "web_search"}], "the provider tool 'web_search'"),
        ({"logprobs": True}, [], "ChatOpenAI.logprobs"),
        ({"base_url": "http://127.0.0.1:1/v1"}, [], "custom base URL"),
    ],
)
def test_unsupported_feature_is_rejected_by_name(app, runlog_kit, settings, tools, feature):
    app.add_agent(build_agent(init_chat_model("openai:gpt-4.1", **settings), tools=tools))
    with pytest.raises(UnsupportedFeatureError, match=feature):
        runlog_kit(app).run("agent", "Go.").unwrap()


def test_later_middleware_cannot_replace_the_model(app, runlog_kit):
    @wrap_model_call
    async def replace_model(request, handler):
        return await handler(request.override(model=FakeListChatModel(responses=["Hi."])))

    middleware = [RunlogMiddleware(), replace_model]
    app.add_agent(create_agent("openai:gpt-5.2", name="agent", middleware=middleware))
    assert "list `RunlogMiddleware` last" in runlog_kit(app).run("agent", "Go.").reason


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("model_class", [FakeListChatModel, FakeListLLM])
def test_own_model_of_a_middleware_is_rejected_before_its_call(app, runlog_kit, model_class, sync):
    model = model_class(responses=["First.", "Second."])

    @before_model
    def ask_own_model(state, runtime):
        model.invoke("Check.")

    app.add_agent(build_agent(middleware=[ask_own_model]), sync=sync)
    reason = runlog_kit(app).run("agent", "Go.").reason
    assert f"{model_class.__name__} would bypass the server" in reason
    assert model.i == 0


def test_provider_strategy_sends_the_schema(app, runlog_kit):
    app.add_agent(build_agent(response_format=City))
    kit = runlog_kit(app, replies=['{"name": "Oslo"}'])
    assert kit.run("agent", "Go.").value["output"] == {"name": "Oslo"}
    request = kit.model.requests[0]
    assert (request["response_schema"]["required"], request["params"]) == (["name"], {})


@pytest.mark.parametrize("mode", ["batched", "per_call"])
@pytest.mark.parametrize("sync", [False, True])
def test_only_the_selected_call_of_a_batch_is_held(app, runlog_kit, mode, sync):
    refunds = []

    def refund(amount: int) -> str:
        """Refunds an amount."""
        refunds.append(amount)
        return "refunded"

    config = {
        "allowed_decisions": ["approve", "reject"],
        "when": lambda request: request.tool_call["args"]["amount"] > 100,
    }
    approvals = HumanInTheLoopMiddleware({"refund": config}, interrupt_mode=mode)
    app.add_agent(build_agent(tools=[refund], middleware=[approvals]), sync=sync)
    calls = [build_call("refund", amount=5), build_call("refund", amount=500)]
    kit = runlog_kit(app, replies=[calls, "Done."])
    run = kit.start("agent", "Go.")
    approval = wait_for_approval(kit, run)
    kit.wait_for_event(run, "aaa.tool.completed")
    assert (approval.arguments, refunds) == ({"amount": 500}, [5])
    run.approve(approval.call_id)
    assert (kit.wait(run).text, refunds) == ("Done.", [5, 500])


def test_interrupt_in_a_tool_is_rejected(app, runlog_kit):
    def ask_user() -> str:
        """Asks the user."""
        return interrupt("Continue?")

    app.add_agent(build_agent(tools=[ask_user]))
    with pytest.raises(UnsupportedFeatureError, match="interrupt"):
        runlog_kit(app, replies=[build_call("ask_user")]).run("agent", "Go.").unwrap()


def test_artifact_keeps_its_type_in_a_replay(app, runlog_kit):
    artifacts = []

    @tool(response_format="content_and_artifact")
    def search():
        """Searches the documents."""
        return "one match", [Document("text")]

    @wrap_tool_call
    async def collect_artifact(request, handler):
        artifacts.append((result := await handler(request)).artifact)
        return result

    app.add_agent(build_agent(tools=[search], middleware=[collect_artifact]))
    kit = runlog_kit(app, replies=[build_call("search"), "Done."])
    assert (kit.run("agent", "Go.").text, get_last_text(kit)) == ("Done.", "one match")
    assert len(artifacts) > 1
    assert all(artifact == [Document("text")] for artifact in artifacts)


def test_repeat_of_a_failed_call_is_held(app, runlog_kit):
    charges = []

    @tool
    def charge(amount: int) -> str:
        """Charges an amount."""
        charges.append(amount)
        raise ToolException("reset")

    charge.handle_tool_error = True
    app.add_agent(build_agent(tools=[charge]))
    kit = runlog_kit(app, replies=[build_call("charge", amount=5)] * 2 + ["Done."])
    run = kit.start("agent", "Go.")
    approval = wait_for_approval(kit, run)
    assert get_last_text(kit) == "reset"
    run.deny(approval.call_id)
    assert (kit.wait(run).text, charges) == ("Done.", [5])


def test_synchronous_tool_runs_a_nested_agent(app, runlog_kit):
    nested_agent = build_agent()

    def research(query: str) -> str:
        """Researches a topic."""
        return nested_agent.invoke({"messages": [query]})["messages"][-1].content

    app.add_agent(build_agent(tools=[research]), tool_options={"research": {"runs_agent": True}})
    kit = runlog_kit(app, replies=[build_call("research", query="Fog?"), "Findings.", "Done."])
    assert (kit.run("agent", "Go.").text, get_last_text(kit)) == ("Done.", "Findings.")


def test_summarization_goes_through_the_server(app, runlog_kit):
    def search(page: int) -> str:
        """Searches."""
        return "match"

    summarizer = SummarizationMiddleware(
        RunlogChatModel(model="test/small"), trigger=("messages", 5), keep=("messages", 2)
    )
    app.add_agent(build_agent(tools=[search], middleware=[summarizer]))
    calls = [build_call("search", page=page) for page in (1, 2)]
    kit = runlog_kit(app, replies=[*calls, "The summary.", "Done."])
    assert kit.run("agent", "Go.").text == "Done."
    assert kit.model.requests[2]["model"] == "test/small"
    assert "The summary." in kit.model.requests[3]["messages"][0]["content"]
