"""An agent with two tools: `python support.py`. Kill it at any moment, and run it again."""

import runlog

app = runlog.App()
ORDER_TOTALS = {"A1": 24.90}


@app.tool(at_least_once=True)
def lookup_order(order: str) -> dict[str, object]:
    """Finds an order.

    Args:
        order: The order's id, such as A1.
    """
    return {"total": ORDER_TOTALS[order], "status": "lost in transit"}


@app.tool(requires_approval="arguments.amount > 100")
def refund(order: str, amount: float) -> str:
    """Refunds an order."""
    print(f"Refunding {amount:.2f} with the key {runlog.get_task().idempotency_key}")
    return f"Order {order} has been refunded"


# `demo` replies from replies.yaml. With OPENAI_API_KEY set, try a model such as openai/gpt-6.1-sol.
app.agent(
    "support", model="demo/any", system="You handle complaints.", tools=[lookup_order, refund]
)

if __name__ == "__main__":
    print(app.run_sync("support", "Order A1 never came.", run_id="first", max_steps=12).text)
