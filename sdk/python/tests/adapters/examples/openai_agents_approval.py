"""A tool whose predicate requires approval for some arguments."""

from agents import Agent, function_tool
from harness import app, record_effect


async def is_large_refund(wrapper, arguments, call_id) -> bool:
    return arguments["amount"] > 100


@function_tool(needs_approval=is_large_refund)
async def refund(amount: int) -> str:
    record_effect(f"refund {amount}")
    return "refunded"


agent = Agent(name="Support", tools=[refund])
app.add_agent(agent)
