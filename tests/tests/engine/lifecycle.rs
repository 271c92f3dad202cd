//! Runs start once, keep their definition, and end once.

use std::time::Duration;

use futures::TryStreamExt;
use runlog_sdk::{
    catalog::{Budget, Outcome, OutcomeKind},
    v1,
};
use runlog_tests::{mock_model, read_event_data, read_event_types, read_log, wait_for_events};
use serde_json::json;

use crate::engine::{Fixture, get_error_reason, wait_for_outcome_kind};

#[tokio::test]
async fn a_tool_loop_logs_each_step_and_counts_it() {
    let fixture = Fixture::new().await;
    let run =
        mock_model::start_run(&fixture.client, &["echo"], json!([[["echo", {"n": 1}]]])).await;
    assert_eq!(mock_model::get_tool_results(&run).await, [r#"{"n":1}"#]);
    let expected = "run.started llm.requested llm.completed tool.requested tool.started tool.completed \
                    llm.requested llm.completed run.completed";
    assert_eq!(read_event_types(&run).await.join(" "), expected);
    let (events, requests) =
        (read_log(&run).await, read_event_data(&run, "aaa.llm.requested").await);
    assert_eq!(requests[1]["conv"]["prev"], events[1].id);
    assert_eq!(requests[1]["request"]["messages"], json!([]));
    assert_eq!(requests[1]["request"]["tools"][0]["name"], "echo");
    assert_eq!(
        run.state().await.unwrap().ledger,
        Some(v1::Ledger { steps: 3, tokens: 30, cost: 0.0 })
    );
    fixture.verify_store().await;
}

#[tokio::test]
async fn start_with_the_same_id_is_idempotent() {
    let fixture = Fixture::new().await;
    let starts = (0..8).map(|_| fixture.build_hanging_run().id("r1").into_future());
    let run = futures::future::try_join_all(starts).await.unwrap().remove(0);
    assert_eq!(read_event_data(&run, "aaa.llm.requested").await.len(), 1);
    assert_eq!(
        get_error_reason(fixture.build_hanging_run().id("r1").task("[]").await),
        "RUN_EXISTS"
    );
    assert!(fixture.client.for_tenant("other").run("r1").state().await.is_err());
}

#[tokio::test]
async fn a_run_keeps_the_definition_that_it_started_with() {
    let mut fixture = Fixture::new().await;
    fixture.client.put_agent(mock_model::build_agent_definition(&["gated", "echo"])).await.unwrap();
    let turns = json!([[["gated", {}]], [["echo", {}]]]).to_string();
    let old_run = fixture.client.start("pseudo").task(&turns).await.unwrap();
    let approvals = wait_for_events(&old_run, "aaa.approval.requested", 1).await;
    fixture.client.put_agent(mock_model::build_agent_definition(&[])).await.unwrap();
    fixture.server.restart().await;
    old_run.approve(approvals[0]["call_id"].as_str().unwrap()).await.unwrap();
    assert_eq!(mock_model::get_tool_results(&old_run).await, ["{}"]);
    let new_run = fixture.client.start("pseudo").task(&turns).await.unwrap();
    assert!(mock_model::get_tool_results(&new_run).await[0].starts_with("UnknownTool"));
    fixture.verify_store().await;
}

#[tokio::test]
async fn each_start_uses_the_current_agent_definition() {
    let fixture = Fixture::new().await;
    let turns = json!([[["echo", {}]]]).to_string();
    for tools in [&["echo"][..], &[], &["echo"]] {
        fixture.client.put_agent(mock_model::build_agent_definition(tools)).await.unwrap();
        // The later starts use the cached definition.
        for _ in 0..3 {
            let run = fixture.client.start("pseudo").task(&turns).await.unwrap();
            assert_eq!(
                mock_model::get_tool_results(&run).await[0].starts_with("UnknownTool"),
                tools.is_empty()
            );
        }
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn a_start_can_wait_for_the_outcome() {
    let fixture = Fixture::new().await;
    let build_request = |id: &str, tool: &str, wait_ms| v1::StartRunRequest {
        run_id: id.into(),
        definition: mock_model::build_agent_definition(&[tool]),
        input: json!({"task": json!([[[tool, {}]]]).to_string()}).to_string(),
        wait_ms,
        ..Default::default()
    };
    for (request, expected_status) in [
        (build_request("quick", "echo", 120_000), "success"),
        (build_request("slow", "hang", 50), "running"),
    ] {
        let response = fixture.client.engine().start_run(request).await.unwrap().into_inner();
        assert!(response.created);
        assert_eq!(response.run.unwrap().status, expected_status);
    }
    let budget = Budget { deadline_s: Some(1.5), ..Budget::default() };
    let outcome = fixture.build_hanging_run().budget(budget).result().await.unwrap();
    assert_eq!(outcome.kind, OutcomeKind::Timeout);
}

#[tokio::test]
async fn a_cancel_stops_the_call_and_a_second_appends_nothing() {
    let fixture = Fixture::new().await;
    let run = fixture.start_idle_run().await;
    assert_eq!(run.cancel("enough").await.unwrap().status, "cancelled");
    assert_eq!(wait_for_events(&run, "aaa.tool.fenced", 1).await[0]["reason"], "the run ended");
    let original_log = read_log(&run).await;
    run.cancel("again").await.unwrap();
    assert_eq!(read_log(&run).await, original_log);
    assert_eq!(run.result().await.unwrap().reason.as_deref(), Some("enough"));
    fixture.verify_store().await;
}

#[tokio::test]
async fn a_client_completes_a_run_once() {
    let fixture = Fixture::new().await;
    let (run, outcome) = (fixture.start_idle_run().await, Outcome::success(json!({"n": 1})));
    assert_eq!(
        get_error_reason(run.complete(Outcome::because(OutcomeKind::Timeout, "forged")).await),
        "INVALID"
    );
    run.complete(outcome.clone()).await.unwrap();
    run.complete(outcome.clone()).await.unwrap();
    assert_eq!(get_error_reason(run.complete(Outcome::success(json!(2))).await), "RUN_ENDED");
    assert_eq!(run.result().await.unwrap(), outcome);
    fixture.verify_store().await;
}

#[tokio::test]
async fn deadlines_and_timers_survive_a_restart() {
    let mut fixture = Fixture::new().await;
    let deadline_run = fixture
        .build_hanging_run()
        .budget(Budget { deadline_s: Some(1.0), ..Budget::default() })
        .await
        .unwrap();
    let timer_run = fixture.start_idle_run().await;
    timer_run.set_timer("never", Duration::from_secs(86_400)).await.unwrap();
    timer_run.set_timer("second", Duration::from_millis(900)).await.unwrap();
    timer_run.set_timer("first", Duration::ZERO).await.unwrap();
    fixture.server.restart().await;
    assert_eq!(wait_for_outcome_kind(&deadline_run).await, OutcomeKind::Timeout);
    assert_eq!(
        read_event_data(&deadline_run, "aaa.timer.fired").await,
        [json!({"kind": "deadline"})]
    );
    let fired_timers = wait_for_events(&timer_run, "aaa.timer.fired", 2).await;
    assert!(
        fired_timers.contains(&json!({"kind": "first"}))
            && fired_timers.contains(&json!({"kind": "second"}))
    );
    assert_eq!(get_error_reason(timer_run.set_timer("deadline", Duration::ZERO).await), "INVALID");
    fixture.verify_store().await;
    timer_run.cancel("").await.unwrap();
    fixture.verify_store().await;
}

#[tokio::test]
async fn run_without_a_final_reply_ends_at_max_turns() {
    let fixture = Fixture::new().await;
    let agent = format!("name: short\nmodel: {}\ntools: [echo]\nmax_turns: 2", mock_model::MODEL);
    let turns = json!([[["echo", {}]], [["echo", {}]]]).to_string();
    let run = fixture.client.start("").definition(agent).task(turns).await.unwrap();
    assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::NoSolution);
    assert_eq!(fixture.get_calls(), ["echo"]);
}

#[tokio::test]
async fn runs_are_listed_newest_first_by_filter_and_page() {
    let fixture = Fixture::new().await;
    let mut start_times = Vec::new();
    for n in 0..5 {
        let run = fixture
            .build_hanging_run()
            .id(format!("r{n}"))
            .user(["ann", "bob"][n % 2])
            .await
            .unwrap();
        start_times.push(run.state().await.unwrap().started_at);
        crate::engine::sleep_ms(3).await;
    }
    fixture.client.run("r2").cancel("").await.unwrap();
    let list_run_ids = async |filter| {
        let runs = fixture.client.runs(v1::ListRunsRequest { page_size: 2, ..filter });
        runs.map_ok(|run| run.run_id).try_collect::<Vec<_>>().await.unwrap().join(" ")
    };
    let default_request = v1::ListRunsRequest::default;
    assert_eq!(list_run_ids(default_request()).await, "r4 r3 r2 r1 r0");
    assert_eq!(
        list_run_ids(v1::ListRunsRequest { status: "cancelled".into(), ..default_request() }).await,
        "r2"
    );
    assert_eq!(
        list_run_ids(v1::ListRunsRequest {
            status: "running".into(),
            user: "ann".into(),
            ..default_request()
        })
        .await,
        "r4 r0"
    );
    assert_eq!(
        list_run_ids(v1::ListRunsRequest {
            agent: "pseudo".into(),
            since: start_times[3],
            ..default_request()
        })
        .await,
        "r4 r3"
    );
    assert_eq!(
        list_run_ids(v1::ListRunsRequest { agent: "other".into(), ..default_request() }).await,
        ""
    );
}
