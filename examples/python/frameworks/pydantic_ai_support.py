"""A durable Pydantic AI agent. Kill it at any moment, and run it again."""

import runlog
from pydantic_ai import Agent
from runlog.pydantic_ai import RunlogDurability


def refund(order: str, amount: float) -> str:
    """Refunds an order."""
    print(f"Refunding {amount:.2f}")
    return f"Order {order} has been refunded"


agent = Agent(
    name="support",
    instructions="You handle complaints.",
    tools=[refund],
    # `demo` replies from replies.yaml. With OPENAI_API_KEY set, try openai/gpt-6.1-sol.
    capabilities=[RunlogDurability(model="demo/any")],
)
app = runlog.App()
app.add_agent(agent)

if __name__ == "__main__":
    print(app.run_sync(agent, "Order A1 never came.", run_id="pydantic-ai", max_steps=12).text)
