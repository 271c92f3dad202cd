"""Priorities and usage."""

from runlog import v1


def test_priority_and_labels_reach_runs_and_sessions(app, runlog_kit):
    app.agent("support", model="test/m")
    kit = runlog_kit(app, replies=lambda _: "Done.")
    assert kit.start("support", "Go.", priority="low").get_state().priority == "low"
    session = kit.client.open_session("support", priority="high", labels={"plan": "pro"})
    state = session.send("Go.").get_state()
    assert (state.priority, state.labels) == ("high", {"plan": "pro"})


def test_usage_is_summed_by_user(app, runlog_kit, scripts):
    app.agent("support", model="openai/gpt-4o")
    kit = runlog_kit(app, replies=lambda _: "Done.", has_prices=True)
    ledgers = [kit.run("support", "Go.", user=user).ledger for user in ("ann", "ann", "bob")]

    def list_rows() -> dict[str, v1.UsageRow]:
        return {row.user: row for row in kit.client.list_usage(["user"])}

    scripts.wait_until(lambda: sum(row.steps for row in list_rows().values()) == 3)
    rows = list_rows()
    assert (rows["ann"].steps, rows["ann"].tokens) == (2, 2 * ledgers[0].tokens)
    assert (rows["bob"].cost, rows["bob"].agent) == (ledgers[2].cost, None)
