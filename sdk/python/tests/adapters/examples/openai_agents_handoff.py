"""A handoff between agents whose tools share a mutable context."""

from dataclasses import dataclass

from agents import Agent, RunContextWrapper, function_tool
from harness import app, record_effect


@dataclass
class Booking:
    reference: str | None = None


@function_tool
async def find_booking(wrapper: RunContextWrapper[Booking], passenger: str) -> str:
    record_effect(f"find_booking {passenger}")
    wrapper.context.reference = "QX7"
    return "found"


@function_tool
async def change_seat(wrapper: RunContextWrapper[Booking], seat: str) -> str:
    record_effect(f"change_seat {wrapper.context.reference} {seat}")
    return "changed"


seating = Agent[Booking](name="Seating", instructions="Change seats.", tools=[change_seat])
triage = Agent[Booking](
    name="Triage", instructions="Find the booking.", tools=[find_booking], handoffs=[seating]
)
app.add_agent(triage, deps_factory=lambda ctx: Booking())
