"""Tools, agents that the server runs, and the client."""

import asyncio
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pydantic
import pytest

import runlog
from runlog import errors, events, v1


class Refund(pydantic.BaseModel):
    order: str
    amount: float


def build_call(name, **arguments):
    return {"name": name, "arguments": arguments}


@pytest.fixture
def refunds(app):
    refunds = []

    @app.tool(requires_approval="arguments.amount > 100")
    def refund(order: str, amount: float) -> Refund:
        """Refunds an order."""
        refunds.append((order, amount, runlog.get_task().user))
        return Refund(order=order, amount=amount)

    app.agent("support", model="openai/gpt-4o", system="Be brief.", tools=[refund], stream=True)
    return refunds


def test_a_model_calls_a_tool(app, refunds, runlog_kit):
    kit = runlog_kit(
        app, replies=[build_call("refund", order="A1", amount=5), "Refunded."], has_prices=True
    )
    outcome = app.run_sync("support", "A1 never came.", user="ann", max_cost=0.5)
    assert (outcome.kind, outcome.text, outcome.ledger.steps) == ("success", "Refunded.", 3)
    assert 0 < outcome.ledger.cost < 0.5
    assert refunds == [("A1", 5.0, "ann")]
    first, second = kit.model.requests
    assert first["tools"][0]["description"] == "Refunds an order."
    assert second["messages"][-1]["content"] == '{"order":"A1","amount":5.0}'


def test_a_call_over_the_threshold_waits_for_approval(app, refunds, runlog_kit):
    calls = [build_call("refund", order=order, amount=500) for order in ("A1", "A2")]
    kit = runlog_kit(app, replies=[calls, "Done."])
    run = kit.start("support", "Refund both.")
    kit.wait_for_event(run, "aaa.approval.requested", 2)
    assert refunds == []
    for event in run.history():
        match event.payload:
            case events.ApprovalRequested(call_id=call_id, arguments={"order": "A1"}):
                run.approve(call_id)
    (waiting,) = run.approvals()
    assert waiting.arguments == {"order": "A2", "amount": 500}
    run.deny(waiting.call_id, "Too late.")
    assert kit.wait(run).text == "Done."
    assert refunds == [("A1", 500.0, "")]


@pytest.mark.parametrize(
    ("condition", "reason"),
    [
        ("user == 'ann' && meta.tier < 2", "requires approval if"),
        ("arguments.missing > 1", "condition failed"),
    ],
)
def test_a_condition_sees_the_run_and_fails_closed(app, runlog_kit, condition, reason):
    app.tool(lambda: None, name="pay", requires_approval=condition)
    app.agent("clerk", model="test/m", tools=["pay"])
    kit = runlog_kit(app, replies=[build_call("pay")])
    run = kit.start("clerk", "Pay.", user="ann", meta={"tier": 1})
    assert reason in kit.wait_for_event(run, "aaa.approval.requested").payload.reason


def test_an_open_run_needs_approval_once_its_condition_has_changed(app, runlog_kit):
    def pay(amount: int):
        pass

    @app.function(tools=[app.tool(pay, requires_approval="arguments.amount > 100")])
    async def pay_twice(ctx: runlog.Context):
        await ctx.call(pay, 50)
        ctx.emit("acme.waiting")
        await ctx.signal("acme.go")
        await ctx.call(pay, 50)

    kit = runlog_kit(app)
    run = kit.start(pay_twice)
    kit.wait_for_event(run, "acme.waiting")
    app.tool(pay, requires_approval="arguments.amount > 10")
    with app:
        run.signal("acme.go")
        assert kit.wait_for_event(run, "aaa.approval.requested").payload.name == "pay"
    app.tool(pay, requires_approval="amount > 10")
    with pytest.raises(errors.InvalidArgumentError, match="there is no variable `amount`"):
        kit.start(pay_twice)


def test_an_exception_of_a_tool_is_shown_to_the_model_and_logged_with_its_traceback(
    app, runlog_kit
):
    def find_order(order: str):
        raise KeyError(order)

    def check_date(day: datetime):
        raise AssertionError("not reached")

    app.agent("support", model="test/m", tools=[find_order, check_date])
    calls = [build_call("find_order", order="A1"), build_call("check_date", day="soon")]
    kit = runlog_kit(app, replies=[calls, "Sorry."])
    run = kit.start("support", "Where is A1?")
    kit.wait(run)
    lookup, check = (message["content"] for message in kit.model.requests[1]["messages"][-2:])
    assert lookup.startswith("KeyError: 'A1'")
    assert check.startswith("InvalidArguments: ")
    failures = {
        event.payload.name: event.payload for event in run.history(types=["aaa.tool.failed"])
    }
    assert "in find_order" in failures["find_order"].error["traceback"]


def test_a_tool_that_times_out_is_cancelled(app, runlog_kit):
    cancelled = set()
    # On a loaded machine, an attempt can time out before its function is called.
    retries = {"at_least_once": True, "max_attempts": 20}

    @app.tool(timeout=0.2, **retries)
    def block_thread():
        if "thread" not in cancelled:
            runlog.get_task().cancelled.wait()
            cancelled.add("thread")

    @app.tool(timeout=timedelta(milliseconds=200), **retries)
    async def block_task():
        try:
            if "task" not in cancelled:
                await asyncio.Event().wait()
        except asyncio.CancelledError:
            cancelled.add("task")
            raise

    app.agent("slow", model="test/m", tools=[block_thread, block_task])
    kit = runlog_kit(
        app, replies=[[build_call("block_thread"), build_call("block_task")], "Gave up."]
    )
    assert kit.run("slow", "Go.").text == "Gave up."
    assert cancelled == {"thread", "task"}


def test_a_token_stream_retracts_a_failed_attempt(app, runlog_kit):
    @app.provider("flaky")
    async def reply(call: runlog.ModelCall) -> str:
        if runlog.get_task().attempt == 1:
            call.push_text("Wrong")
            raise runlog.ModelError("the connection broke", retryable=True)
        call.push_reasoning("Hm.")
        call.push_text("Hel")
        return "Hello"

    app.agent("greeter", model="flaky/m", stream=True)
    tokens = list(runlog_kit(app).start("greeter", "Hi.").tokens())
    assert [(token.kind, token.text) for token in tokens[:2]] == [("text", "Wrong"), ("reset", "")]
    assert "".join(token.text for token in tokens[2:] if token.kind == "text") == "Hello"
    assert [token.text for token in tokens if token.kind == "reasoning"] == ["Hm."]


def test_an_outcome_without_an_answer_raises_for_its_text(app, refunds, runlog_kit):
    kit = runlog_kit(app, replies=lambda _: build_call("refund", order="A1", amount=1))
    outcome = kit.run("support", "Loop.", max_steps=3)
    assert outcome.kind == "budget_exceeded"
    with pytest.raises(runlog.RunFailedError, match="ended as budget_exceeded"):
        _ = outcome.text


def test_a_session_remembers_its_turns(app, refunds, runlog_kit):
    kit = runlog_kit(app, replies=lambda request: str(len(request["messages"])))
    with app:
        session = app.client.open_session("support", session_id="ann")
        assert [session.send(text).result().text for text in ("One.", "Two.")] == ["2", "4"]
        session.close()
        assert [s.turns for s in kit.client.list_sessions(include_closed=True)] == [2]


def test_errors_have_a_class_and_a_reason(app, refunds, runlog_kit):
    client = runlog_kit(app, replies=["Hi."]).client
    app.run_sync("support", "One.", run_id="first")
    with pytest.raises(errors.AlreadyExistsError) as raised:
        app.run_sync("support", "Two.", run_id="first")
    assert raised.value.reason == "RUN_EXISTS"
    with pytest.raises(errors.NotFoundError):
        client.for_tenant("other").get_run("first")
    with pytest.raises(ValueError, match="user must be a non-empty string"):
        client.for_user(None)
    with pytest.raises(errors.NotFoundError):
        next(client.attach("missing").events())
    with pytest.raises(errors.InvalidArgumentError, match="ListRunsRequest"):
        list(client.list_runs(page_size=-1))
    with pytest.raises(TypeError, match="max_costs"):
        app.run_sync("support", "One.", max_costs=1)


def test_listings_follow_their_pages_and_an_export_can_be_imported(
    app, refunds, runlog_kit, tmp_path
):
    client = runlog_kit(app, replies=lambda _: "Hi.").client
    since = datetime.now(UTC) - timedelta(hours=1)
    run_ids = {app.run_sync("support", "Hi.", meta={"n": index}).run_id for index in range(5)}
    runs = list(client.list_runs(page_size=2, since=since))
    assert {run.run_id for run in runs} == run_ids
    assert all(run.started_at > since and run.meta["n"] in range(5) for run in runs)

    export = "".join(response.text for response in client.export_runs()).encode()
    chunks = [export[start : start + 100] for start in range(0, len(export), 100)]
    requests = [
        *(v1.ImportRunsRequest(chunk=chunk) for chunk in chunks),
        v1.ImportRunsRequest(last=True),
    ]
    with runlog.Client(data=tmp_path / "copy") as copy:
        assert sum(response.runs for response in copy.import_runs(requests)) == 5
        assert copy.write_payload([v1.WritePayloadRequest(chunk=b"{}")]).payload_id


def test_the_async_client_subscribes_and_tools_run_on_the_callers_loop(app, runlog_kit):
    loops = []

    @app.tool
    async def record_loop():
        loops.append(asyncio.get_running_loop())

    app.agent("support", model="test/m", tools=[record_loop])
    runlog_kit(app, replies=[build_call("record_loop"), "Done."])

    async def main():
        async with app:
            responses = app.async_client.subscribe(["aaa.run.completed"])
            assert (await anext(responses)).events == []
            run = await app.start("support", "Go.")
            assert [token.text async for token in run.tokens()] == ["Done."]
            while not (received := (await anext(responses)).events):
                pass
            await responses.aclose()
            assert received[0].payload.value["text"] == "Done."
            assert loops == [asyncio.get_running_loop()]
            with pytest.raises(RuntimeError, match="would block the event loop"):
                app.run_sync("support", "Go.")

    asyncio.run(main())


def test_the_clients_have_a_method_for_every_rpc():
    service = (Path(__file__).parents[3] / "proto/runlog/v1/engine.proto").read_text()
    rpcs = set(re.findall(r"^  rpc (\w+)", service, re.MULTILINE)) - {"Work"}
    for client_class in (runlog.Client, runlog.AsyncClient):
        methods = {name.title().replace("_", "") for name in dir(client_class)}
        assert len(rpcs) > 30
        assert rpcs <= methods


def test_declarations_are_checked(app):
    def first():
        pass

    def second():
        pass

    app.tool(first)
    with pytest.raises(ValueError, match="the tool name 'first' is taken"):
        app.tool(second, name="first")
    with pytest.raises(TypeError, match="no option 'require_approval'"):
        app.tool(require_approval=True)
    with pytest.raises(TypeError, match="must be `async def second"):
        app.function(second)
    with pytest.raises(TypeError, match="not an agent of Pydantic AI"):
        app.add_agent(object())
    app.agent("support", model="test/m", sistem="Be brief.")
    with pytest.raises(errors.InvalidArgumentError, match="sistem"):
        app.run_sync("support", "Hi.")
