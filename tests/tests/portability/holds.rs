//! Holds on at-most-once tools across an import and an upgrade.

use std::sync::Arc;

use futures::TryStreamExt;
use parking_lot::Mutex;
use runlog_sdk::{Failure, ModelCall, Provider, Tool, Worker, model::Message, v1};
use runlog_tests::{TestEnvironment, mock_model, wait_for_events};
use serde_json::json;

use crate::portability::{Fixture, released::unpack_archive, wait_for_result_text};

async fn approve_next_call(fixture: &Fixture, run_id: &str, count: usize) -> String {
    let run = fixture.client.run(run_id);
    let request = wait_for_events(&run, "aaa.approval.requested", count).await.pop().unwrap();
    run.approve(request["call_id"].as_str().unwrap()).await.unwrap();
    request["reason"].to_string()
}

#[tokio::test]
async fn e5_a_restored_run_waits_before_a_call_that_its_source_may_have_made() {
    let source =
        Fixture::with_environment(TestEnvironment::with_embedded_store(), |worker| worker).await;
    let turns = json!([[["gated", {}]], [["echo", {"n": 1}]], [["echo", {"n": 2}]]]);
    let original = source.build_start("r", turns).await.unwrap();
    wait_for_events(&original, "aaa.approval.requested", 1).await;
    let backup = source.export_store().await;
    approve_next_call(&source, "r", 1).await;
    wait_for_result_text(&original).await;

    let restored_fixture = Fixture::new().await;
    assert!(restored_fixture.import_text(&backup, &["--resume"]).await.is_ok);
    approve_next_call(&restored_fixture, "r", 2).await;
    wait_for_events(&restored_fixture.client.run("r"), "aaa.approval.requested", 3).await;
    assert_eq!(restored_fixture.get_called_tools(), ["gated"]);

    // The hold is in the log, so it survives a migration that adds no hold itself.
    let migrated_fixture = Fixture::new().await;
    assert!(
        migrated_fixture
            .import_text(&restored_fixture.export_store().await, &["--resume", "--source-stopped"])
            .await
            .is_ok
    );
    assert!(approve_next_call(&restored_fixture, "r", 3).await.contains("restored from a backup"));
    approve_next_call(&migrated_fixture, "r", 4).await;
    for fixture in [restored_fixture, migrated_fixture] {
        assert_eq!(mock_model::get_tool_results(&fixture.client.run("r")).await, [r#"{"n":2}"#]);
        fixture.verify_store().await;
    }
}

#[tokio::test]
async fn migration_retains_unresolved_calls_and_their_holds() {
    let add_tool = |worker: Worker| {
        let declaration = v1::ToolDeclaration { name: "lost".into(), ..Default::default() };
        worker.tool(Tool::raw(declaration, |_, _| async { Err(Failure::abandoned("it broke")) }))
    };
    let source = Fixture::with_environment(TestEnvironment::with_embedded_store(), add_tool).await;
    let target = Fixture::with_environment(TestEnvironment::create(), add_tool).await;
    let definition = mock_model::build_agent_definition(&["lost", "echo"]);
    let settings =
        v1::CreateSessionRequest { session_id: "s".into(), definition, ..Default::default() };
    let session = source.client.create_session(settings).await.unwrap();
    session.send(r#"[[["lost", {}]]]"#).await.unwrap().reply().await.unwrap();
    assert!(
        target
            .import_text(&source.export_store().await, &["--resume", "--source-stopped"])
            .await
            .is_ok
    );

    let list_unresolved_calls = async |fixture: &Fixture| {
        fixture.client.unresolved_calls().try_collect::<Vec<_>>().await.unwrap()
    };
    let calls = list_unresolved_calls(&target).await;
    assert_eq!((calls.len(), &calls), (1, &list_unresolved_calls(&source).await));
    let turn =
        target.client.session("s").send(r#"[[["echo", {}]], [["lost", {}]]]"#).await.unwrap();
    assert_eq!(wait_for_events(&turn.run, "aaa.approval.requested", 1).await[0]["name"], "lost");
    target.client.run("s:t0").resolve_with_no_effect(&calls[0].call_id).await.unwrap();
    assert!(mock_model::get_tool_results(&turn.run).await[0].starts_with("OutcomeUnknown"));
    target.verify_store().await;
}

#[tokio::test]
async fn a_session_of_format_3_gets_its_whole_history_its_holds_and_the_current_agent() {
    let environment = TestEnvironment::with_embedded_store();
    unpack_archive(&environment, "format-3-session.tar.gz", &[]);
    let transcript = Arc::<Mutex<Vec<Message>>>::default();
    let shared_transcript = transcript.clone();
    let recorder = Provider::new("recorder", move |call: ModelCall| {
        shared_transcript.lock().clone_from(&call.messages);
        std::future::ready(mock_model::build_reply(&call.messages))
    });
    let fixture = Fixture::with_environment(environment, |worker| worker.provider(recorder)).await;
    let agent = "{name: clerk, model: recorder/m, system: New., tools: [refund]}";
    fixture.client.put_agent(agent).await.unwrap();
    let turn = fixture.client.session("talk").send(r#"[[["refund", {}]]]"#).await.unwrap();
    wait_for_events(&turn.run, "aaa.approval.requested", 1).await;
    let texts = Vec::from_iter(transcript.lock().iter().map(|message| message.text().to_owned()));
    let expected = [
        "New.",
        "Open a ticket.",
        "",
        "ticket-7781",
        "Done.",
        "Send a refund.",
        "",
        "OutcomeUnknown",
        "[This turn ended as failed",
        "[a message that the guards have not checked]",
        "[This turn ended as blocked]",
        "[[[",
    ];
    let is_expected = texts.iter().zip(expected).all(|(text, prefix)| text.starts_with(prefix));
    assert!(is_expected && texts.len() == expected.len(), "{texts:#?}");
    fixture.verify_store().await;
}
