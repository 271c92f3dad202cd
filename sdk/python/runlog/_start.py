"""The options of a run's start."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from . import v1
from ._serialization import Duration, convert_to_milliseconds


class BudgetOptions(TypedDict, total=False):
    """Limits for a run and all its descendants. Each replaces the agent's."""

    max_steps: int
    max_tokens: int
    max_cost: float
    """In dollars."""
    deadline: Duration
    """Counted from the start of the run."""
    on_exhausted: Literal["end", "pause"]
    """With `pause`, an exhausted run waits for `update_budget` instead of ending."""


class StartOptions(BudgetOptions, total=False):
    run_id: str
    """Starting the same id again, with the same agent and input, continues that run."""
    model: str
    """Replaces the agent's model."""
    user: str
    """On whose behalf the run acts."""
    priority: Literal["high", "normal", "low"]
    """The order in which waiting calls are served. Children inherit it."""
    meta: Mapping[str, str | float | bool]
    """Carried by the run's events, tasks and children."""
    labels: Mapping[str, str]
    """Indexed pairs by which `list_runs` finds the run. Children inherit them."""


def build_budget(options: Mapping[str, Any]) -> v1.Budget:
    """`options` are `BudgetOptions`. A misspelled limit raises, since it would not be enforced."""
    if unknown := options.keys() - BudgetOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    budget = v1.Budget(
        max_steps=options.get("max_steps"),
        max_tokens=options.get("max_tokens"),
        max_cost=options.get("max_cost"),
        on_exhausted=options.get("on_exhausted", "unspecified"),
    )
    if "deadline" in options:
        budget.deadline_s = convert_to_milliseconds(options["deadline"], "deadline") / 1000
    return budget


def build_input(input: object) -> object:
    if isinstance(input, str):
        return {"task": input}
    return {} if input is None else input


def build_start_request(agent: str, input: object, options: StartOptions) -> dict[str, Any]:
    """The arguments of `start_run`, which refuses an option that does not exist."""
    request = dict(options)
    limits = {name: request.pop(name) for name in options.keys() & BudgetOptions.__optional_keys__}
    return {"agent": agent, "input": build_input(input), "budget": build_budget(limits), **request}
