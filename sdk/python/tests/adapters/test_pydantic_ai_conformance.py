"""Pydantic AI's conformance suite for durable engines, with its model behind a real server."""

import asyncio

import pytest
from pydantic_ai import messages as ai
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun
from pydantic_ai.models import ModelRequestParameters, ModelResolutionContext
from pydantic_ai.tools import ToolDefinition

from runlog.pydantic_ai import RunlogDurability

RESULT_EVENT_TYPES = ["aaa.llm.completed", "aaa.tool.completed"]


def convert_message(message):
    """The suite's models read only the prompts and the number of responses."""
    if message["role"] == "assistant":
        return ai.ModelResponse([ai.TextPart(message["content"] or "")])
    return ai.ModelRequest([ai.UserPromptPart(message["content"])])


class RunlogEngine:
    name = "runlog"

    def __init__(self, app, runlog_kit):
        self.app = app
        config = {"providers": {"function": {}}}
        # Each recovery is a replay. Further replays would repeat the suite's own observations.
        self.kit = runlog_kit(app, replies=self.call_suite_model, config=config, replay=False)

    def durability(self):
        return RunlogDurability()

    async def call_suite_model(self, request):
        model = self.agent.model
        if (model_id := request["model"].partition("/")[2]) != model.model_name:
            context = ModelResolutionContext(agent=self.agent, deps=None)
            model = await self.agent.root_capability.resolve_model_id(context, model_id=model_id)
        messages = [convert_message(m) for m in request["messages"] if m["role"] != "system"]
        tools = [
            ToolDefinition(name=tool["name"], parameters_json_schema=tool["parameters"])
            for tool in request["tools"]
        ]
        response = await model.request(messages, None, ModelRequestParameters(function_tools=tools))
        calls = [{"name": c.tool_name, "arguments": c.args_as_dict()} for c in response.tool_calls]
        return calls or response.text

    async def wait_for_run(self, run):
        outcome = await asyncio.to_thread(self.kit.wait, run)
        try:
            output = outcome.text
        except Exception as error:  # noqa: BLE001 (the suite inspects it)
            output = error
        units = [event.data.get("name", "model") for event in run.history(types=RESULT_EVENT_TYPES)]
        failed = [event.data["name"] for event in run.history(types=["aaa.tool.failed"])]
        return EngineRun(run.id, output, units=units, failed=failed)

    async def run(self, agent, prompt):
        self.agent = agent
        self.app.add_agent(agent)
        run = await self.app.start(agent, prompt)
        return await self.wait_for_run(self.kit.client.attach(run.id))

    async def recover(self, run, *, after=None):
        """A fork has a copy of the log's prefix, which a new instance replays."""
        source = self.kit.client.attach(run.id)
        results = list(source.history(types=RESULT_EVENT_TYPES))
        return await self.wait_for_run(source.fork(results[(after or len(results)) - 1].seq))


class TestRunlogEngine(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    async def engine(self, app, runlog_kit, monkeypatch):
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")
        yield RunlogEngine(app, runlog_kit)
        await asyncio.to_thread(app.close)
