"""The tools of an MCP server."""

from fastmcp import FastMCP
from harness import app, record_effect
from pydantic_ai import Agent
from pydantic_ai.mcp import MCPToolset

from runlog.pydantic_ai import RunlogDurability

server = FastMCP("calculator")


@server.tool
def add(a: int, b: int) -> int:
    record_effect(f"add {a} {b}")
    return a + b


agent = Agent(
    "openai:gpt-5.2",
    name="calculator",
    toolsets=[MCPToolset(server)],
    capabilities=[RunlogDurability()],
)
app.add_agent(agent)
