"""Human-in-the-loop middleware that interrupts one of two tools."""

from harness import app, record_effect
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.checkpoint.memory import InMemorySaver

from runlog.langchain import RunlogMiddleware


def read_email(email_id: str) -> str:
    """Returns the text of an email."""
    record_effect(f"read_email {email_id}")
    return "Lunch?"


def send_email(recipient: str) -> str:
    """Sends an email."""
    record_effect(f"send_email {recipient}")
    return "sent"


agent = create_agent(
    "openai:gpt-5.2",
    tools=[read_email, send_email],
    checkpointer=InMemorySaver(),
    middleware=[
        HumanInTheLoopMiddleware({"send_email": True, "read_email": False}),
        RunlogMiddleware(),
    ],
)
app.add_agent(agent, name="email")
