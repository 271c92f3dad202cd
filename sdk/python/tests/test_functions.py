"""Durable functions. Unless stated, the kit replays each function before each of its events."""

import asyncio
import contextvars
import dataclasses
import functools
import random
import threading
from datetime import timedelta

import pydantic
import pytest
import uvloop

import runlog

DAY_S = 86_400
GUARD = {"name": "cards", "regex": {"card": "[0-9]{16}"}, "action": "redact"}


@dataclasses.dataclass
class Account:
    email: str
    number: int


class Rating(pydantic.BaseModel):
    stars: int


class CardDeclinedError(Exception):
    def __init__(self, code):
        super().__init__(f"declined with {code}")
        self.code = code


def test_steps_sleeps_and_model_calls_run_once_across_replays(app, runlog_kit):
    calls, starts = [], []

    def create_account(email):
        calls.append(email)
        return Account(email, len(calls))

    @app.function
    async def onboard(ctx: runlog.Context, email: str) -> str:
        starts.append(ctx.now())
        account = await ctx.step("create_account", create_account, email)
        await ctx.sleep(DAY_S)
        assert timedelta(days=1) <= ctx.now() - starts[0] < timedelta(days=1, minutes=5)
        return (await ctx.ask(f"Welcome {account}.", model="openai/gpt-4o")).text

    kit = runlog_kit(app, replies=["Hello."])
    assert kit.run(onboard, "ann@example.com").text == "Hello."
    assert calls == ["ann@example.com"]
    assert len(starts) > 1
    assert len(set(starts)) == 1
    ((message,),) = (request["messages"] for request in kit.model.requests)
    assert message["content"] == "Welcome Account(email='ann@example.com', number=1)."


def test_input_is_validated_by_type_hints(app, runlog_kit):
    @app.function
    async def compute_score(ctx: runlog.Context, rating: Rating, weight: int = 1) -> int:
        return rating.stars * weight

    kit = runlog_kit(app)
    assert kit.run(compute_score, {"rating": {"stars": 2}, "weight": 3}).value == 6
    assert kit.run(compute_score, Rating(stars=4)).value == 4
    outcome = kit.run(compute_score, {"rating": {"stars": "many"}})
    assert outcome.kind == "invalid_input"
    assert outcome.reason.startswith("input: rating.stars: ")


@pytest.mark.parametrize("replay", [True, False])
def test_gathered_steps_run_in_parallel(app, runlog_kit, replay):
    barrier, calls = threading.Barrier(3), []

    def square_number(number):
        calls.append(number)
        barrier.wait(timeout=30)
        return number**2

    @app.function
    async def compute_squares(ctx: runlog.Context) -> list[int]:
        squares = await asyncio.gather(*(ctx.step("square", square_number, n) for n in (1, 2, 3)))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(ctx.step("square", square_number, n + 10)) for n in squares]
        await ctx.sleep(1)
        return [task.result() for task in tasks]

    assert runlog_kit(app, replay=replay).run(compute_squares).value == [121, 196, 361]
    assert sorted(calls) == [1, 2, 3, 11, 14, 19]


def test_a_replay_picks_the_same_winners_of_a_race(app, runlog_kit):
    orders = []

    async def finish_randomly(index):
        await asyncio.sleep(random.random() / 20)
        return index

    @app.function
    async def race_steps(ctx: runlog.Context) -> list[int]:
        pending = {asyncio.create_task(ctx.step("run", finish_randomly, n)) for n in range(8)}
        order = []
        while pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            order += [task.result() for task in done]
        orders.append(order)
        for _ in range(3):
            await ctx.sleep(1)
        return order

    outcome = runlog_kit(app).run(race_steps)
    assert len(orders) > 1
    assert orders == [outcome.value] * len(orders)


@pytest.mark.parametrize(
    "loop_factory", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"]
)
def test_asyncio_timers_are_durable(app, runlog_kit, loop_factory):
    @app.function
    async def run_timers(ctx: runlog.Context) -> list[object]:
        started_at, results = ctx.now(), []
        try:
            async with asyncio.timeout(3 * DAY_S):
                await ctx.signal("acme.paid")
        except TimeoutError:
            results.append("timeout")
        await asyncio.sleep(DAY_S)
        results.append(await asyncio.wait_for(ctx.step("add", sum, [1, 2]), DAY_S))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ctx.sleep(30 * DAY_S), DAY_S)
        with ctx.use_local_timers():
            await asyncio.sleep(0.001)
        return [*results, (ctx.now() - started_at).days]

    kit = runlog_kit(app)
    with asyncio.Runner(loop_factory=loop_factory) as runner:
        assert runner.run(kit.run_async(run_timers)).unwrap() == ["timeout", 3, 5]


def test_a_signal_is_not_consumed_by_a_wait_that_timed_out(app, runlog_kit):
    @app.function
    async def collect_signals(ctx: runlog.Context) -> int:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ctx.signal("acme.rated"), DAY_S)
        ctx.emit("acme.reminded", {"count": 1})
        return (await ctx.signal("acme.rated", Rating)).stars

    kit = runlog_kit(app)
    run = kit.start(collect_signals)
    kit.advance_time(DAY_S / 2)
    assert not list(run.history(types=["acme.*"]))
    kit.advance_time(DAY_S / 2)
    assert kit.wait_for_event(run, "acme.reminded").data == {"count": 1}
    run.signal("acme.rated", Rating(stars=5))
    assert kit.wait(run).value == 5


def test_an_exception_of_a_step_has_its_type_in_a_replay_and_for_the_caller(app, runlog_kit):
    def charge_card():
        raise CardDeclinedError(51)

    @app.function
    async def place_order(ctx: runlog.Context) -> None:
        try:
            await ctx.step("charge", charge_card)
        except CardDeclinedError as error:
            await ctx.sleep(error.code)
            raise

    outcome = runlog_kit(app).run(place_order)
    assert (outcome.kind, outcome.reason) == ("failed", "CardDeclinedError: declined with 51")
    with pytest.raises(CardDeclinedError) as raised:
        outcome.unwrap()
    assert raised.value.code == 51
    assert "in charge_card" in str(raised.value.__cause__)


@pytest.mark.parametrize("error", [CardDeclinedError(51), runlog.ToolError("busy")], ids=repr)
def test_an_exception_keeps_its_class_where_a_guard_drops_its_details(app, runlog_kit, error):
    def raise_error():
        raise error

    @app.function
    async def catch_error(ctx: runlog.Context) -> list[object]:
        with pytest.raises(type(error)) as raised:
            await ctx.step("fail", raise_error)
        return [str(raised.value), getattr(raised.value, "type", None), raised.value.__cause__]

    kit = runlog_kit(app, config={"guards": [GUARD]})
    assert kit.run(catch_error).unwrap() == [str(error), getattr(error, "type", None), None]


def test_a_task_group_cancels_its_other_waits_after_a_failure(app, runlog_kit):
    @app.function
    async def run_group(ctx: runlog.Context) -> str:
        result = "no failure"
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(ctx.signal("acme.never"))
                group.create_task(ctx.step("divide", divmod, 1, 0))
        except* ZeroDivisionError:
            result = "caught"
        await ctx.sleep(1)
        return result

    assert runlog_kit(app).run(run_group).value == "caught"


def test_a_retryable_exception_of_an_at_least_once_step_is_retried(app, runlog_kit):
    keys = []

    def fetch_page():
        keys.append(runlog.get_task().idempotency_key)
        if runlog.get_task().attempt == 1:
            raise runlog.ToolError("busy", retryable=True)
        return "page"

    @app.function
    async def crawl_page(ctx: runlog.Context) -> str:
        return await ctx.step("fetch", fetch_page, at_least_once=True)

    assert runlog_kit(app).run(crawl_page).value == "page"
    assert keys == [keys[0]] * 2


def test_a_step_waits_for_approval(app, runlog_kit):
    def pay(amount):
        return amount

    @app.function
    async def pay_twice(ctx: runlog.Context) -> int:
        paid = await ctx.step("pay", pay, 500, requires_approval=True, key="first")
        with pytest.raises(runlog.ApprovalDeniedError):
            await ctx.step("pay", pay, 600, requires_approval=True, key="second")
        return paid

    kit = runlog_kit(app)
    run = kit.start(pay_twice)
    assert kit.wait_for_event(run, "aaa.approval.requested").payload.arguments == {"amount": 500}
    run.approve("first")
    kit.wait_for_event(run, "aaa.approval.requested", 2)
    run.deny("second")
    assert kit.wait(run).unwrap() == 500


def test_a_step_that_exceeds_its_timeout_raises(app, runlog_kit):
    @app.function
    async def exceed_timeout(ctx: runlog.Context) -> None:
        await ctx.step("hang", asyncio.sleep, 600, timeout=0.2)

    with pytest.raises(runlog.ToolTimeoutError):
        runlog_kit(app).run(exceed_timeout).unwrap()


def test_tools_and_children_return_their_declared_types(app, runlog_kit):
    @app.tool
    def open_account(email: str, number: int = 7) -> Account:
        return Account(email, number)

    @app.function
    async def invert_number(ctx: runlog.Context, number: int) -> Rating:
        return Rating(stars=10 // number)

    writer = app.agent("writer", model="test/m")

    @app.function(agents=[invert_number, writer])
    async def parent(ctx: runlog.Context) -> list[object]:
        account = await ctx.call(open_account, "ann@example.com")
        rating = await ctx.child(invert_number, {"number": 2})
        with pytest.raises(ZeroDivisionError):
            await ctx.child(invert_number, {"number": 0})
        return [account.number, rating.stars, (await ctx.child(writer, "Write."))["text"]]

    assert runlog_kit(app, replies=["Text."]).run(parent).unwrap() == [7, 5, "Text."]


def test_a_conversation_logs_only_its_new_messages(app, runlog_kit):
    @app.tool
    def count_stars() -> int:
        """Counts the stars."""
        return 4

    @app.function(model="test/m")
    async def ask_agent(ctx: runlog.Context) -> Rating:
        reply = await ctx.ask("Rate it.", system="Be fair.", tools=[count_stars])
        results = await asyncio.gather(*map(ctx.call_for_model, reply.tool_calls))
        return (await ctx.ask(results, after=reply, response_schema=Rating)).parse(Rating)

    kit = runlog_kit(app, replies=[{"name": "count_stars", "arguments": {}}, '{"stars": 4}'])
    run = kit.start(ask_agent)
    assert kit.wait(run).unwrap() == {"stars": 4}
    first, second = kit.model.requests
    assert (first["model"], first["tools"][0]["description"]) == ("test/m", "Counts the stars.")
    assert [message["role"] for message in second["messages"]] == [
        "system",
        "user",
        "assistant",
        "tool",
    ]
    logged = kit.wait_for_event(run, "aaa.llm.requested", 2).payload
    assert [message["content"] for message in logged.conv["delta"]] == ["4"]


def test_a_failed_model_call_raises(app, runlog_kit):
    @app.function
    async def ask(ctx: runlog.Context) -> str:
        with pytest.raises(runlog.ModelError) as raised:
            await ctx.ask("Hi.", model="test/m")
        return raised.value.type

    kit = runlog_kit(app, replies=[runlog.ModelError("no key", type="AuthError")])
    assert kit.run(ask).unwrap() == "AuthError"


def test_a_recorded_value_is_stable_and_an_unrecorded_one_parks_the_run(app, runlog_kit):
    @app.function
    async def generate_random_number(ctx: runlog.Context, is_recorded: bool) -> None:
        number = ctx.record("number", random.random) if is_recorded else random.random()
        await ctx.step("publish", str, number)
        await ctx.sleep(1)

    @app.function(agents=[generate_random_number])
    async def parent(ctx: runlog.Context) -> None:
        await ctx.child(generate_random_number, {"is_recorded": False})

    kit = runlog_kit(app)
    assert kit.run(generate_random_number, {"is_recorded": True}).kind == "success"
    with pytest.raises(runlog.RunParkedError, match=r"LogMismatch.*publish"):
        kit.run(parent)


def test_a_function_can_park_its_run(app, runlog_kit):
    @app.function
    async def process_request(ctx: runlog.Context) -> None:
        raise runlog.Park("the price list is missing")

    runlog_kit(app)
    with pytest.raises(runlog.RunParkedError, match="the price list is missing"):
        app.run_sync(process_request, run_id="first")
    assert app.client.attach("first").get_state().status == "running"


def test_a_waiter_sees_a_park_after_its_worker_is_replaced(app, runlog_kit):
    @app.function
    async def process_request(ctx: runlog.Context) -> None:
        raise runlog.Park("the price list is missing")

    runlog_kit(app)
    worker = app._run_in_background(app._start_worker())
    with worker.parked_runs.watch_run("first") as waiter:
        app.agent("greeter", model="test/m")
        assert app._run_in_background(app._start_worker()) is not worker
        worker.stopped.result(timeout=30)
        app.start_sync(process_request, run_id="first")
        assert waiter.result(timeout=30).run_id == "first"


@pytest.mark.parametrize("outcome_kind", ["cancelled", "timeout"])
def test_a_waiting_function_is_stopped_when_its_run_ends(app, runlog_kit, outcome_kind):
    stopped = threading.Event()

    @app.function
    async def wait_for_payment(ctx: runlog.Context) -> None:
        ctx.emit("shop.waiting")
        try:
            await ctx.signal("shop.paid")
        finally:
            stopped.set()

    kit = runlog_kit(app, replay=False)
    run = kit.start(wait_for_payment, deadline=DAY_S)
    kit.wait_for_event(run, "shop.waiting")
    assert not stopped.is_set()
    if outcome_kind == "cancelled":
        run.cancel()
    assert kit.wait(run).kind == outcome_kind
    assert stopped.wait(60)


def test_a_function_may_use_threads_and_steps_get_its_context_variables(app, runlog_kit):
    language = contextvars.ContextVar("language")

    @app.function
    async def read_language(ctx: runlog.Context) -> list[object]:
        language.set("nl")
        assert await asyncio.to_thread(runlog.get_context) is ctx
        first = await ctx.step("read", language.get)
        await asyncio.to_thread(threading.Event().wait, 0.1)
        return [first, await ctx.step("check", lambda: runlog.get_context() is None)]

    assert runlog_kit(app).run(read_language).unwrap() == ["nl", True]


def test_misuse_raises_a_clear_error(app, runlog_kit):
    @app.function
    async def misuse_context(ctx: runlog.Context) -> None:
        with pytest.raises(RuntimeError, match="a step cannot use its function's Context"):
            await ctx.step("nested", ctx.sleep, 1)
        with pytest.raises(TypeError, match=r"functools\.partial"):
            await ctx.step("round", round, 1.25, ndigits=1)
        assert await ctx.step("round", functools.partial(round, ndigits=1), 1.25) == 1.2
        with pytest.raises(TypeError, match="needs a function to call"):
            await ctx.step("called", 3)
        with pytest.raises(TypeError, match="type object cannot be restored"):
            await ctx.step("opaque", object)
        with pytest.raises(ValueError, match="name"):
            await ctx.step("two words", int)

    assert runlog_kit(app).run(misuse_context).unwrap() is None


def test_a_value_over_the_limit_fails_the_run(app, runlog_kit):
    @app.function
    async def repeat_text(ctx: runlog.Context, count: int) -> str:
        return "x" * count

    kit = runlog_kit(app)
    assert kit.run(repeat_text, {"count": 2**20 - 2}).kind == "success"
    assert "returned 1048577 bytes" in kit.run(repeat_text, {"count": 2**20 - 1}).reason


def test_a_declaration_after_the_first_run_is_served(app, runlog_kit):
    kit = runlog_kit(app)
    for number in (1, 2):

        async def get_number(ctx: runlog.Context, number: int = number) -> int:
            return number

        assert kit.run(app.function(get_number)).value == number
