"""A durable LangChain agent. Kill it at any moment, and run it again."""

import runlog
from langchain.agents import create_agent
from runlog.langchain import RunlogChatModel, RunlogMiddleware


def refund(order: str, amount: float) -> str:
    """Refunds an order."""
    print(f"Refunding {amount:.2f}")
    return f"Order {order} has been refunded"


agent = create_agent(
    # `demo` replies from replies.yaml. With OPENAI_API_KEY set, try openai/gpt-6.1-sol.
    RunlogChatModel(model="demo/any"),
    name="support",
    system_prompt="You handle complaints.",
    tools=[refund],
    middleware=[RunlogMiddleware()],
)
app = runlog.App()
app.add_agent(agent)

if __name__ == "__main__":
    print(app.run_sync(agent, "Order A1 never came.", run_id="langchain", max_steps=12).text)
