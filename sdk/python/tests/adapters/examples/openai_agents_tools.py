"""Synchronous and asynchronous function tools, called in parallel."""

from agents import Agent, function_tool
from harness import app, record_effect
from pydantic import BaseModel


class Forecast(BaseModel):
    city: str
    conditions: str


@function_tool
def get_weather(city: str) -> Forecast:
    """Returns the forecast for a city."""
    record_effect(f"get_weather {city}")
    return Forecast(city=city, conditions="fog")


@function_tool(timeout=30)
async def get_time(city: str) -> str:
    """Returns the local time in a city."""
    record_effect(f"get_time {city}")
    return "09:00"


agent = Agent(name="Travel assistant", tools=[get_weather, get_time])
app.add_agent(agent)
