"""Labels and schedules."""

import pytest

from runlog import v1


@pytest.fixture
def client(app, runlog_kit):
    app.agent("support", model="openai/gpt-4o")
    runlog_kit(app, replies=["Done.", "Done."])
    return app.client


def test_a_run_is_found_by_its_label(app, client):
    for order in ("A1", "B2"):
        app.run_sync("support", "Go.", run_id=order, labels={"order": order})
    runs = client.list_runs(labels={"order": "A1"})
    assert [(run.run_id, run.labels) for run in runs] == [("A1", {"order": "A1"})]


def test_a_schedule_is_stored_paused_and_triggered(app, client):
    app.run_sync("support", "Go.")
    settings = v1.ScheduleSettings(
        cron="@yearly", agent="support", input={"task": "Go."}, overlap="queue"
    )
    assert client.put_schedule("yearly", settings=settings).schedule.next_fire_at.month == 1
    client.pause_schedule("yearly")
    run = client.trigger_schedule("yearly").run
    assert client.wait_run(run.run_id).run.status == "success"
    (schedule,) = client.list_schedules()
    assert (schedule.paused, schedule.last_run_id) == (True, run.run_id)
    stored_settings = client.get_schedule("yearly").schedule.settings
    assert (stored_settings.input, stored_settings.overlap) == ({"task": "Go."}, "queue")
