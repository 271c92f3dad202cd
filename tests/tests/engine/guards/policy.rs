//! An open run is subject to its initial guards and to the currently configured ones.

use std::sync::{Arc, Mutex};

use runlog_sdk::{
    ModelCall, Provider, Run, Worker,
    catalog::OutcomeKind,
    model::{Message, ModelReply, Role},
};
use runlog_tests::{mock_model, read_event_data, wait_for_events, wait_until};
use serde_json::json;

use super::{AGENT, GuardFixture, create_mirror_provider, read_verdict_fields};
use crate::engine::{Fixture, wait_for_outcome_kind};

async fn restart_with_config(fixture: &mut Fixture, config: &str) {
    fixture.environment.write_file("runlog.yaml", config);
    fixture.server.restart().await;
}

/// Starts a run whose call to `gated` waits for approval, and which then calls `echo`.
async fn start_gated_run(fixture: &Fixture, gated_text: &str, echo_text: &str) -> Run {
    let turns = json!([[["gated", {"a": gated_text}]], [["echo", {"a": echo_text}]]]);
    let run = mock_model::start_run(&fixture.client, &["gated", "echo"], turns).await;
    wait_for_events(&run, "aaa.approval.requested", 1).await;
    run
}

async fn approve_call(run: &Run) {
    let request = read_event_data(run, "aaa.approval.requested").await.remove(0);
    run.approve(request["call_id"].as_str().unwrap()).await.unwrap();
}

#[tokio::test]
async fn added_guard_applies_to_a_previously_admitted_call() {
    let mut fixture = Fixture::new().await;
    let run = start_gated_run(&fixture, "evil", "a secret").await;
    let guards = "guards:
      - {name: calls, stages: [tool_call], denylist: [evil]}
      - {name: results, stages: [tool_result], denylist: [secret], action: redact}
      - {name: others, max_length: 0, tenants: [other]}";
    restart_with_config(&mut fixture, guards).await;
    approve_call(&run).await;
    assert_eq!(mock_model::get_tool_results(&run).await, [r#"{"a":"a [REDACTED]"}"#]);
    assert_eq!(read_event_data(&run, "aaa.tool.failed").await[0]["error"]["type"], "Blocked");
    assert_eq!(fixture.get_calls(), ["echo"]);
    fixture.verify_store().await;
}

#[tokio::test]
async fn guard_of_a_fork_applies_to_a_call_that_awaited_approval() {
    let mut fixture = Fixture::new().await;
    let run = start_gated_run(&fixture, "evil", "fine").await;
    let guards = "guards: [{name: calls, stages: [tool_call], denylist: [evil]}]";
    restart_with_config(&mut fixture, guards).await;
    let request_seq = runlog_tests::read_log(&run).await.last().unwrap().seq;
    let fork = run.fork(request_seq).await.unwrap();
    wait_for_events(&fork, "aaa.approval.requested", 2).await;
    approve_call(&fork).await;
    mock_model::get_tool_results(&fork).await;
    assert_eq!(fixture.get_calls(), ["echo"]);
    assert_eq!(read_event_data(&fork, "aaa.tool.failed").await[0]["error"]["type"], "Blocked");
    fixture.verify_store().await;
}

#[tokio::test]
async fn guard_of_a_fork_applies_to_a_request_that_was_redacted() {
    let redacting_guard = "{name: secrets, denylist: [secret], action: redact}";
    let GuardFixture { base: mut fixture, prompts, worker: _worker } =
        GuardFixture::with_guards(&format!("[{redacting_guard}]")).await;
    let run = fixture.client.start("").definition(AGENT).task("evil secret").await.unwrap();
    assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::Success);
    let log = runlog_tests::read_log(&run).await;
    let redaction = log.iter().find(|event| event.r#type == "runlog.llm.redacted").unwrap();
    assert_eq!(
        wait_for_outcome_kind(&run.fork(redaction.seq).await.unwrap()).await,
        OutcomeKind::Success
    );
    assert_eq!(*prompts.lock().unwrap(), [["evil [REDACTED]"]; 2]);

    let config = format!("guards: [{redacting_guard}, {{name: harm, denylist: [evil]}}]");
    restart_with_config(&mut fixture, &config).await;
    let fork = run.fork(redaction.seq).await.unwrap();
    assert_eq!(wait_for_outcome_kind(&fork).await, OutcomeKind::Blocked);
    assert_eq!(prompts.lock().unwrap().len(), 2);
    fixture.verify_store().await;
}

#[tokio::test]
async fn both_versions_of_a_changed_guard_apply_and_an_unchanged_guard_applies_once() {
    let build_config = |phrase: &str| {
        format!(
            "guards: [{{name: words, stages: [tool_call], denylist: [{phrase}]}},
                      {{name: size, stages: [tool_call], max_length: 99}}]"
        )
    };
    let mut fixture = Fixture::with_config(&build_config("old"), |worker| worker).await;
    let run = start_gated_run(&fixture, "new", "old").await;
    restart_with_config(&mut fixture, &build_config("new")).await;
    approve_call(&run).await;
    mock_model::get_tool_results(&run).await;
    assert_eq!(fixture.get_calls(), [""; 0]);
    let guards = ["words", "size", "words", "words", "size", "words"];
    assert_eq!(read_verdict_fields(&run, "guard").await, json!(guards));
    let actions = ["allow", "allow", "block", "block", "allow", "allow"];
    assert_eq!(read_verdict_fields(&run, "action").await, json!(actions));
    fixture.verify_store().await;
}

#[tokio::test]
async fn added_guard_applies_to_a_queued_model_call() {
    let GuardFixture { base: mut fixture, prompts, worker } = GuardFixture::with_guards("[]").await;
    worker.drain(runlog_tests::TIMEOUT).await;
    let run = fixture.client.start("").definition(AGENT).task("my secret").await.unwrap();
    restart_with_config(&mut fixture, "guards: [{name: g, denylist: [secret], action: redact}]")
        .await;
    let _worker = Worker::new(fixture.client.clone())
        .provider(create_mirror_provider(&prompts))
        .start()
        .await
        .unwrap();
    assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::Success);
    assert_eq!(*prompts.lock().unwrap(), [["my [REDACTED]"]]);
    fixture.verify_store().await;
}

#[tokio::test]
async fn m2_an_added_judge_gets_no_sampling_parameter_and_finishes_after_its_removal() {
    let (params, release_signal) =
        (Arc::new(Mutex::new(Vec::new())), tokio::sync::watch::Sender::new(false));
    let (recorded_params, release_receiver) = (params.clone(), release_signal.subscribe());
    let judge = Provider::new("court", move |call: ModelCall| {
        recorded_params.lock().unwrap().push(json!(call.request.params));
        let mut release_receiver = release_receiver.clone();
        async move {
            release_receiver.wait_for(|release_signal| *release_signal).await?;
            let mut reply = ModelReply::default();
            let verdict = json!({"violation": true, "categories": ["harm"]}).to_string();
            reply.response.message = Message::new(Role::Assistant, verdict);
            Ok(reply)
        }
    });
    let mut fixture = Fixture::with_config("", |worker| worker.provider(judge)).await;
    let run = start_gated_run(&fixture, "evil", "fine").await;
    let judge = "{model: court/m, policies: {harm: Evil.}}";
    let config = format!("guards: [{{name: j, stages: [tool_call], llm_judge: {judge}}}]");
    restart_with_config(&mut fixture, &config).await;
    approve_call(&run).await;
    assert_eq!(wait_until("the judge", async || params.lock().unwrap().pop()).await, json!({}));

    restart_with_config(&mut fixture, "").await;
    release_signal.send_replace(true);
    mock_model::get_tool_results(&run).await;
    assert_eq!(read_verdict_fields(&run, "categories").await, json!([["harm"]]));
    assert_eq!(fixture.get_calls(), ["echo"]);
    fixture.verify_store().await;
}
