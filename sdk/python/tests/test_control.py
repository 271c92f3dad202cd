"""Pausing, budget changes, retries and bulk operations."""

from functools import partial

import pytest

import runlog
from runlog import v1


@pytest.fixture
def charges(app):
    charges = []

    @app.tool
    def charge(order: str) -> str:
        """Charges an order."""
        charges.append(order)
        return "charged"

    app.agent("billing", model="openai/gpt-4o", tools=[charge])
    return charges


REPLIES = [{"name": "charge", "arguments": {"order": "A1"}}, "Done."]


def test_a_retry_keeps_the_finished_calls(app, charges, runlog_kit):
    kit = runlog_kit(app, replies=REPLIES)
    outcome = app.run_sync("billing", "Charge A1.", max_steps=2)
    assert outcome.kind == "budget_exceeded"
    original = kit.client.attach(outcome.run_id)
    retry = original.retry()
    assert (retry.result().text, charges) == ("Done.", ["A1"])
    assert original.get_state().retried_by == retry.id == original.retry().id
    assert kit.wait_for_event(original, "runlog.run.retried").payload.run_id == retry.id


def test_a_raised_budget_continues_a_paused_run(app, charges, runlog_kit):
    kit = runlog_kit(app, replies=REPLIES)
    run = kit.start("billing", "Charge A1.", max_steps=1, on_exhausted="pause")
    kit.wait_for_event(run, "runlog.run.paused")
    assert (run.get_state().pause_reason, charges) == ("budget", [])
    run.pause()
    run.update_budget(max_steps=3)
    assert [wait.kind for wait in run.get_state().waiting_for] == ["resume"]

    response = kit.client.start_bulk_operation(
        action="resume", filter=v1.RunFilter(status="paused")
    )
    assert (run.result().text, charges) == ("Done.", ["A1"])
    operation = kit.client.wait_for_bulk_operation(response.operation.operation_id)
    assert operation.run_ids == [run.id]
    assert [item.operation_id for item in kit.client.bulk_operations()] == [operation.operation_id]
    assert kit.wait_for_event(run, "runlog.budget.changed").payload.budget["max_steps"] == 3


def test_a_pause_holds_the_next_call_until_a_resume(app, runlog_kit):
    @app.function
    async def ship_order(ctx: runlog.Context) -> int:
        await ctx.sleep(86_400)
        return await ctx.step("send", int, "7")

    kit = runlog_kit(app)
    run = kit.start(ship_order)
    kit.wait_for_event(run, "runlog.timer.set")
    run.pause()
    kit.advance_time(2 * 86_400)
    assert run.get_state().pause_reason == "operator"
    assert [event.type for event in run.history(types=["aaa.tool.*"])] == ["aaa.tool.requested"]
    run.resume()
    assert kit.wait(run).value == 7


def test_a_misspelled_limit_is_rejected(app):
    run = app.client.attach("first")
    for call in (run.update_budget, run.retry, partial(run.fork, 1)):
        with pytest.raises(TypeError, match="max_costs"):
            call(max_costs=1)
    with pytest.raises(TypeError, match="max_costs"):
        app.client.open_session("support", max_costs=1)


def test_a_retried_function_keeps_its_steps_and_its_clock(app, runlog_kit):
    effects = []

    @app.function
    async def ship_order(ctx: runlog.Context) -> str:
        for name in ("pack", "send"):
            await ctx.step(name, effects.append, f"{name} at {ctx.now()}")
        return "shipped"

    kit = runlog_kit(app)
    outcome = kit.run(ship_order, max_steps=1)
    assert outcome.kind == "budget_exceeded"
    assert kit.wait(kit.client.attach(outcome.run_id).retry()).value == "shipped"
    assert [effect.split()[0] for effect in effects] == ["pack", "send"]
