"""Runtime context, parallel tools and a structured response."""

from dataclasses import dataclass

from harness import app, record_effect
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime, tool

from runlog.langchain import RunlogMiddleware


@dataclass
class UserContext:
    user_id: str


@dataclass
class Report:
    summary: str


@tool
def get_location(runtime: ToolRuntime[UserContext]) -> str:
    """Returns the user's city."""
    record_effect(f"get_location {runtime.context.user_id}")
    return "Oslo"


@tool
async def get_weather(city: str) -> str:
    """Returns the weather in a city."""
    record_effect(f"get_weather {city}")
    return "fog"


agent = create_agent(
    "openai:gpt-5.2",
    tools=[get_location, get_weather],
    system_prompt="You report the weather.",
    context_schema=UserContext,
    response_format=ToolStrategy(Report),
    middleware=[RunlogMiddleware()],
)
app.add_agent(agent, name="weather", deps=UserContext("u1"))
