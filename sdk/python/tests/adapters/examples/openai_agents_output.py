"""An output type, dynamic instructions and an output guardrail."""

import time

from agents import Agent, GuardrailFunctionOutput, function_tool, output_guardrail
from harness import app, record_effect
from pydantic import BaseModel


class Meeting(BaseModel):
    title: str
    attendees: list[str]


@function_tool
def list_team(team: str) -> list[str]:
    record_effect(f"list_team {team}")
    return ["Ola", "Kim"]


@output_guardrail
def require_attendees(wrapper, agent, meeting: Meeting) -> GuardrailFunctionOutput:
    return GuardrailFunctionOutput(output_info=None, tripwire_triggered=not meeting.attendees)


agent = Agent(
    name="Calendar",
    model="gpt-5.2",
    instructions=lambda wrapper, agent: f"Extract the meeting. The Unix time is {time.time()}.",
    tools=[list_team],
    output_type=Meeting,
    output_guardrails=[require_attendees],
)
app.add_agent(agent)
