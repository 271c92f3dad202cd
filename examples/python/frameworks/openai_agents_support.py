"""A durable agent of the OpenAI Agents SDK. Kill it at any moment, and run it again."""

import runlog
from agents import Agent, function_tool


@function_tool
def refund(order: str, amount: float) -> str:
    """Refunds an order."""
    print(f"Refunding {amount:.2f}")
    return f"Order {order} has been refunded"


agent = Agent(name="support", instructions="You handle complaints.", tools=[refund])
app = runlog.App()
# `demo` replies from replies.yaml. With OPENAI_API_KEY set, remove `model`.
app.add_agent(agent, model="demo/any")

if __name__ == "__main__":
    print(app.run_sync(agent, "Order A1 never came.", run_id="openai-agents", max_steps=12).text)
