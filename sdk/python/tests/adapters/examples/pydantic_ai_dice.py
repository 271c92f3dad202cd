"""Function tools with and without the run context, called in parallel."""

import random

from harness import app, record_effect
from pydantic_ai import Agent, RunContext

from runlog.pydantic_ai import RunlogDurability

agent = Agent(
    "openai:gpt-5.2",
    name="dice",
    deps_type=str,
    instructions="Roll a die, and tell the player by name whether the guess was right.",
    capabilities=[RunlogDurability()],
)


@agent.tool_plain
def roll_die() -> int:
    """Rolls a die with six sides."""
    record_effect("roll_die")
    return random.randint(1, 6)


@agent.tool
def get_player_name(ctx: RunContext[str]) -> str:
    """Returns the name of the player."""
    record_effect(f"get_player_name {ctx.deps}")
    return ctx.deps


app.add_agent(agent, deps="Mira")
