"""A database connection as a dependency, dynamic instructions and an output type."""

import sqlite3
import time
from dataclasses import dataclass

from harness import app, record_effect
from pydantic import BaseModel, Field
from pydantic_ai import Agent, RunContext

from runlog.pydantic_ai import RunlogDurability


@dataclass
class Dependencies:
    customer_id: int
    database: sqlite3.Connection


class Advice(BaseModel):
    text: str
    block_card: bool
    risk: int = Field(ge=0, le=10)


agent = Agent(
    "anthropic:claude-sonnet-4-5",
    name="bank",
    deps_type=Dependencies,
    output_type=Advice,
    capabilities=[RunlogDurability()],
)


@agent.instructions
async def describe_customer(ctx: RunContext[Dependencies]) -> str:
    return f"You advise customer {ctx.deps.customer_id}. The Unix time is {time.time()}."


@agent.tool
async def get_balance(ctx: RunContext[Dependencies]) -> float:
    """Returns the balance of the customer's account."""
    (balance,) = ctx.deps.database.execute("SELECT 2.5 * ?", [ctx.deps.customer_id]).fetchone()
    record_effect(f"get_balance {balance}")
    return balance


database = sqlite3.connect(":memory:", check_same_thread=False)
app.add_agent(agent, deps=Dependencies(7, database))
