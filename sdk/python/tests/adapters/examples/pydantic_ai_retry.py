"""A tool and an output validator that ask the model to correct itself."""

from harness import app, record_effect
from pydantic_ai import Agent, ModelRetry

from runlog.pydantic_ai import RunlogDurability

agent = Agent("openai:gpt-5.2", name="directory", retries=2, capabilities=[RunlogDurability()])


@agent.tool_plain
def find_user(full_name: str) -> int:
    """Returns the id of a user."""
    record_effect(f"find_user {full_name}")
    if " " not in full_name:
        raise ModelRetry("Give the first name and the last name.")
    return 42


@agent.output_validator
def require_id(answer: str) -> str:
    if "42" not in answer:
        raise ModelRetry("State the id.")
    return answer


app.add_agent(agent)
