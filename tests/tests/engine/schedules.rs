//! Schedules in real time. The simulation covers overlap, faults and several servers.

use futures::TryStreamExt;
use runlog_sdk::{Client, Code, v1};
use runlog_tests::{TestEnvironment, mock_model, read_event_data, wait_until};
use serde_json::{Value, json};

use crate::engine::{Fixture, get_error_reason};

async fn list_scheduled_runs(client: &Client, name: &str) -> Vec<v1::Run> {
    let labels = [("schedule".into(), name.into())].into();
    client.runs(v1::ListRunsRequest { labels, ..Default::default() }).try_collect().await.unwrap()
}

async fn list_rows(environment: &TestEnvironment) -> Vec<Value> {
    let stdout = environment.get_stdout(&["schedules", "--json"]).await;
    stdout.lines().map(|line| line.parse().unwrap()).collect()
}

#[tokio::test]
async fn a_configured_schedule_reports_its_error_fires_and_stays_paused() {
    let config =
        "schedules: {poll: {every: 1s, agent: pseudo, input: {task: '[]'}, priority: low}}";
    let mut fixture = Fixture::with_config(config, |worker| worker).await;
    let schedule = fixture.client.schedule("poll");
    let error = wait_until("the error", async || {
        Some(schedule.state().await.unwrap().error).filter(|error| !error.is_empty())
    });
    assert!(error.await.contains("there is no agent \"pseudo\""));
    fixture.client.put_agent(mock_model::build_agent_definition(&[])).await.unwrap();
    wait_until("two runs", async || {
        (list_scheduled_runs(&fixture.client, "poll").await.len() >= 2).then_some(())
    })
    .await;
    assert_eq!(schedule.delete().await.unwrap_err().code(), Code::InvalidArgument);

    fixture.environment.get_stdout(&["schedules", "pause", "poll"]).await;
    let runs = list_scheduled_runs(&fixture.client, "poll").await;
    assert_eq!(runs[0].priority(), v1::Priority::Low);
    fixture.server.restart().await;
    let row = list_rows(&fixture.environment).await.remove(0);
    assert_eq!(
        [&row["paused"], &row["next_fire_at"], &row["error"], &row["last_run_id"]],
        [&json!(true), &Value::Null, &Value::Null, &json!(runs[0].run_id)]
    );
    assert!(runs[0].meta.contains(row["last_fired_at"].as_str().unwrap()), "{row}");
    fixture.environment.get_stdout(&["schedules", "resume", "poll"]).await;
    wait_until("another run", async || {
        (list_scheduled_runs(&fixture.client, "poll").await.len() > runs.len()).then_some(())
    })
    .await;

    fixture.environment.write_file("runlog.yaml", "");
    assert!(fixture.server.reload().await.contains("reloaded"));
    assert_eq!(schedule.state().await.unwrap_err().code(), Code::NotFound);
    fixture.verify_store().await;
}

#[tokio::test]
async fn a_stored_schedule_is_triggered_exported_and_erased() {
    let fixture = Fixture::new().await;
    fixture.client.put_agent(mock_model::build_agent_definition(&["hang"])).await.unwrap();
    let task = r#"[[["hang",{}]]]"#;
    let flags = "--cron @yearly --timezone Asia/Tokyo --user ann --label team=a --max-steps 9";
    let args = ["schedules", "put", "yearly", "pseudo", task].into_iter().chain(flags.split(' '));
    fixture.environment.get_stdout(&Vec::from_iter(args)).await;
    let row = list_rows(&fixture.environment).await.remove(0);
    assert!(row["next_fire_at"].as_str().unwrap().ends_with("-12-31T15:00:00Z"), "{row}");

    let run_id = fixture.environment.get_stdout(&["schedules", "trigger", "yearly"]).await;
    let (run, schedule) = (fixture.client.run(run_id.trim()), fixture.client.schedule("yearly"));
    let run_start = read_event_data(&run, "aaa.run.started").await.remove(0);
    assert_eq!(run_start["input"], json!({"task": task}));
    assert_eq!(run_start["labels"], json!({"schedule": "yearly", "team": "a"}));
    assert_eq!(run_start["budget"]["max_steps"], 9);
    assert_eq!(get_error_reason(schedule.trigger().await), "RUN_OPEN");
    let repeat = v1::TriggerScheduleRequest { name: "yearly".into(), run_id: run.id().into() };
    fixture.client.engine().trigger_schedule(repeat).await.unwrap();
    run.cancel("").await.unwrap();
    schedule.trigger().await.unwrap();
    assert_eq!(list_scheduled_runs(&fixture.client, "yearly").await.len(), 2);

    let copy = TestEnvironment::create();
    copy.write_file("export.jsonl", fixture.environment.get_stdout(&["export"]).await);
    assert!(copy.get_stdout(&["import", "export.jsonl"]).await.contains("1 schedules (paused)"));
    let copy_server = copy.start_server().await;
    let imported = copy_server.create_client().schedule("yearly").state().await.unwrap();
    assert_eq!(
        (imported.paused, imported.settings),
        (true, schedule.state().await.unwrap().settings)
    );

    for (user, expected_count) in [("bob", 1), ("ann", 0)] {
        fixture.environment.get_stdout(&["erase", "--user", user, "--force"]).await;
        assert_eq!(list_rows(&fixture.environment).await.len(), expected_count);
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn invalid_settings_are_rejected() {
    let fixture = Fixture::new().await;
    let build_settings = |cron: &str, timezone: &str, every_ms| v1::ScheduleSettings {
        cron: cron.into(),
        timezone: timezone.into(),
        every_ms,
        agent: "missing".into(),
        ..Default::default()
    };
    for (settings, expected_message) in [
        (build_settings("", "", 0), "either `cron` or `every`"),
        (build_settings("@daily", "", 1_000), "either `cron` or `every`"),
        (build_settings("", "", 999), "between 1 second"),
        (build_settings("", "", u64::MAX), "between 1 second"),
        (build_settings("", "UTC", 1_000), "it needs `cron`"),
        (build_settings("61 * * * *", "", 0), "cron: \"61 * * * *\""),
        (build_settings("0 0 30 2 *", "", 0), "matches no date"),
        (build_settings("@daily", "Europe/Berln", 0), "not an IANA time zone"),
        (build_settings("@daily", "", 0), "there is no agent"),
    ] {
        let error = fixture.client.schedule("s").put(settings).await.unwrap_err();
        assert!(error.to_string().contains(expected_message), "{error}");
    }
}
