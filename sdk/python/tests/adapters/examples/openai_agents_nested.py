"""Agents as tools, of which one has its own tool."""

from agents import Agent, function_tool
from harness import app, record_effect


@function_tool
def search_glossary(term: str) -> str:
    record_effect(f"search_glossary {term}")
    return "hola"


spanish = Agent(name="Spanish", instructions="Translate to Spanish.", tools=[search_glossary])
french = Agent(name="French", instructions="Translate to French.")
agent = Agent(
    name="Orchestrator",
    instructions="Delegate each translation.",
    tools=[
        spanish.as_tool("to_spanish", "Translates to Spanish."),
        french.as_tool("to_french", "Translates to French."),
    ],
)
app.add_agent(agent)
