"""Synchronous middleware that selects the model and reports tool errors."""

from harness import app, record_effect
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call, wrap_tool_call
from langchain.chat_models import init_chat_model
from langchain.messages import ToolMessage

from runlog.langchain import RunlogMiddleware

small_model, large_model = init_chat_model("openai:gpt-5-mini"), init_chat_model("openai:gpt-5.2")


@wrap_model_call
def select_model(request, handler):
    model = large_model if len(request.messages) > 2 else small_model
    return handler(request.override(model=model))


@wrap_tool_call
def report_errors(request, handler):
    try:
        return handler(request)
    except ZeroDivisionError as error:
        return ToolMessage(f"Check the input: {error}", tool_call_id=request.tool_call["id"])


def divide(a: int, b: int) -> float:
    """Divides a by b."""
    record_effect(f"divide {a} {b}")
    return a / b


agent = create_agent(
    small_model, tools=[divide], middleware=[select_model, report_errors, RunlogMiddleware()]
)
app.add_agent(agent, name="calculator", sync=True)
