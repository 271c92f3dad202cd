"""One tool that always requires approval, and one that requires it for some arguments."""

from harness import app, record_effect
from pydantic_ai import Agent, ApprovalRequired, DeferredToolRequests, RunContext

from runlog.pydantic_ai import RunlogDurability

agent = Agent(
    "openai:gpt-5.2",
    name="files",
    output_type=[str, DeferredToolRequests],
    capabilities=[RunlogDurability()],
)


@agent.tool
def write_file(ctx: RunContext[None], path: str) -> str:
    if path.startswith(".") and not ctx.tool_call_approved:
        raise ApprovalRequired
    record_effect(f"write_file {path}")
    return "written"


@agent.tool_plain(requires_approval=True)
def delete_file(path: str) -> str:
    record_effect(f"delete_file {path}")
    return "deleted"


app.add_agent(agent)
