"""The tools of an MCP server."""

import asyncio

from fastmcp import FastMCP
from harness import app, record_effect
from langchain.agents import create_agent
from langchain.mcp import MCPAdapter

from runlog.langchain import RunlogMiddleware

server = FastMCP("calculator")


@server.tool
def add(a: int, b: int) -> int:
    record_effect(f"add {a} {b}")
    return a + b


tools = asyncio.run(MCPAdapter(server).list_tools())
agent = create_agent("openai:gpt-5.2", tools=tools, middleware=[RunlogMiddleware()])
app.add_agent(agent, name="calculator")
