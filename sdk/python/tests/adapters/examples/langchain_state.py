"""A tool that updates custom state with a command, and a tool that reads the state."""

from harness import app, record_effect
from langchain.agents import AgentState, create_agent
from langchain.messages import ToolMessage
from langchain.tools import ToolRuntime, tool
from langgraph.types import Command

from runlog.langchain import RunlogMiddleware


class ProfileState(AgentState):
    user_name: str


@tool
def load_profile(runtime: ToolRuntime) -> Command:
    """Loads the user's profile."""
    record_effect("load_profile")
    message = ToolMessage("loaded", tool_call_id=runtime.tool_call_id)
    return Command(update={"user_name": "Mira", "messages": [message]})


@tool
def greet_user(runtime: ToolRuntime) -> str:
    """Greets the user."""
    record_effect(f"greet_user {runtime.state.get('user_name')}")
    return "greeted"


agent = create_agent(
    "openai:gpt-5.2",
    tools=[load_profile, greet_user],
    state_schema=ProfileState,
    middleware=[RunlogMiddleware()],
)
app.add_agent(agent, name="greeter")
