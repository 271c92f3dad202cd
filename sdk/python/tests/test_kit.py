"""Virtual time and the replay mode of the test kit."""

import asyncio
import threading

import pytest

import runlog

DAY_S = 86_400


@pytest.mark.parametrize("replay", [True, False])
def test_time_is_not_skipped_between_steps(app, runlog_kit, monkeypatch, replay):
    monkeypatch.setattr("runlog.testing._MAX_POLL_INTERVAL_MS", 1)

    @app.function
    async def add_numbers(ctx: runlog.Context) -> list[int]:
        started_at, total = ctx.now(), 0
        async with asyncio.timeout(DAY_S):
            for number in range(15):
                total = await ctx.step("add", sum, [total, number])
        return [total, (ctx.now() - started_at).days]

    assert runlog_kit(app, replay=replay).run(add_numbers).unwrap() == [105, 0]


def test_time_is_not_skipped_while_a_step_runs(app, runlog_kit):
    may_finish = threading.Event()

    @app.function
    async def wait_for_step(ctx: runlog.Context) -> bool:
        return await asyncio.wait_for(ctx.step("block", may_finish.wait), DAY_S)

    kit = runlog_kit(app)
    run = kit.start(wait_for_step)
    kit.wait_for_event(run, "aaa.tool.started")
    server = app._connection.embedded_server
    assert [server.skip_time(), server.skip_time(1000)] == [0, 0]
    may_finish.set()
    assert kit.wait(run).unwrap() is True
    assert [server.skip_time(0), server.skip_time(1000)] == [None, 1000]


def test_time_is_not_skipped_after_the_awaited_run_has_ended(app, runlog_kit, monkeypatch):
    @app.function
    async def pause_for(ctx: runlog.Context, delay_s: int) -> None:
        if delay_s:
            await ctx.sleep(delay_s)

    kit = runlog_kit(app)
    sleeping_run = kit.start(pause_for, {"delay_s": DAY_S})
    ended_run = kit.start(pause_for, {"delay_s": 0})
    kit.advance_time(0)
    # The first poll returns just before the run ends.
    responses = iter([runlog.v1.WaitRunResponse(), kit.client.wait_run(ended_run.id)])
    monkeypatch.setattr(kit.client, "wait_run", lambda *args, **kwargs: next(responses))
    assert kit.wait(ended_run).kind == "success"
    kit.advance_time(0)
    assert sleeping_run.get_state().status == "running"


def test_advanced_time_fires_each_timer_on_the_way(app, runlog_kit):
    @app.function
    async def report_daily(ctx: runlog.Context) -> None:
        started_at = ctx.now()
        while True:
            await ctx.sleep(DAY_S)
            ctx.emit("acme.reported", {"day": (ctx.now() - started_at).days})

    kit = runlog_kit(app)
    run = kit.start(report_daily)
    kit.advance_time(3.5 * DAY_S)
    assert [event.data["day"] for event in run.history(types=["acme.*"])] == [1, 2, 3]


def test_time_skips_to_the_expiry_of_an_approval(app, runlog_kit):
    @app.function
    async def checkout(ctx: runlog.Context) -> int:
        started_at = ctx.now()
        with pytest.raises(runlog.ApprovalDeniedError):
            await ctx.step("pay", int)
        return (ctx.now() - started_at).days

    config = {"tools": {"pay": {"requires_approval": True, "approval_expiry_s": 2 * DAY_S}}}
    assert runlog_kit(app, config=config).run(checkout).unwrap() == 2


def test_replay_mode_keeps_a_request_that_follows_an_acknowledgement(app, runlog_kit):
    is_acknowledged, start_times = threading.Event(), []

    @app.function
    async def select_branch(ctx: runlog.Context) -> list[object]:
        async def request_late() -> int:
            await asyncio.to_thread(is_acknowledged.wait, 60)
            return await ctx.step("late", sum, [1, 2])

        start_times.append(ctx.now())
        ctx.emit("acme.waiting")
        return await asyncio.gather(ctx.signal("acme.go"), request_late())

    kit = runlog_kit(app)
    run = kit.start(select_branch)
    kit.wait_for_event(run, "acme.waiting")
    is_acknowledged.set()
    kit.wait_for_event(run, "aaa.tool.completed")
    run.signal("acme.go")
    assert kit.wait(run).unwrap() == [{}, 3]
    assert len(start_times) > 1
