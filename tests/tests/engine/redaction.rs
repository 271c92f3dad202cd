//! Redaction is applied before any data is stored.

use runlog_common::kv::KeyRange;
use runlog_sdk::{Erase, Failure, Json, Tool, catalog::OutcomeKind, v1};
use runlog_tests::{mock_model, read_event_data, read_event_types, read_log, with_timeout};
use serde_json::json;

use crate::engine::{
    Fixture, build_declaration, build_event,
    guards::{PromptLog, create_mirror_provider, read_log_text},
    wait_for_outcome_kind,
};

const EMAIL_ADDRESS: &str = "ann@example.org";

#[tokio::test]
async fn no_input_path_stores_a_secret() {
    let prompts = PromptLog::default();
    let large_tool = Tool::raw(build_declaration("large"), |_, _| async {
        Ok(Json::from(json!([EMAIL_ADDRESS, "x".repeat(1_100_000)])))
    });
    let failing_tool = Tool::raw(build_declaration("failing"), |_, _| async {
        Err(Failure::new("No", EMAIL_ADDRESS))
    });
    let fixture = Fixture::with_config("redaction:", |worker| {
        worker.provider(create_mirror_provider(&prompts)).tool(large_tool).tool(failing_tool)
    })
    .await;

    let turn = json!([[["echo", {"password": "hunter2", "to": EMAIL_ADDRESS}], ["large", {}], ["failing", {}]]]);
    let tool_run =
        mock_model::start_run(&fixture.client, &["echo", "large", "failing"], turn).await;
    let tool_results = mock_model::get_tool_results(&tool_run).await;
    assert!(
        tool_results[0].starts_with("Blocked: the arguments contain [REDACTED]"),
        "{}",
        tool_results[0]
    );
    let arguments = &read_event_data(&tool_run, "aaa.tool.requested").await[0]["arguments"];
    assert_eq!(*arguments, json!({"password": "[REDACTED]", "to": "[REDACTED:email]"}));
    assert_eq!(
        (&tool_results[1][..22], tool_results[2].lines().next().unwrap()),
        (r#"["[REDACTED:email]","x"#, "No: [REDACTED:email]")
    );

    // The model generates the address itself, split across two deltas.
    let definition = "{name: m, model: mirror/m, stream: true, tools: [echo]}".into();
    let settings = v1::CreateSessionRequest { definition, ..Default::default() };
    let session = fixture.client.create_session(settings).await.unwrap();
    let mut turns = Vec::new();
    for text in [EMAIL_ADDRESS, "!gro.elpmaxe@9"] {
        let reply =
            with_timeout("a reply", session.send(text).await.unwrap().reply()).await.unwrap();
        turns.push(fixture.client.run(&reply.run_id));
    }
    assert!(!read_event_types(&turns[1]).await.contains(&"llm.delta".into()));
    let last_prompt = prompts.lock().unwrap().pop().unwrap();
    assert_eq!([&last_prompt[0], &last_prompt[3]], ["[REDACTED:email]", "[REDACTED:email]!"]);

    let start_run = || {
        fixture
            .build_hanging_run()
            .id("open")
            .user("bob@user.org")
            .meta(json!({"cc": EMAIL_ADDRESS}))
    };
    let (open_run, _repeated_start) = (start_run().await.unwrap(), start_run().await.unwrap());
    for _ in 0..2 {
        let data = json!({"name": EMAIL_ADDRESS}).to_string();
        open_run.append(vec![build_event("once", "acme.note", &data)], None).await.unwrap();
    }
    open_run.cancel(EMAIL_ADDRESS).await.unwrap();
    assert_eq!(wait_for_outcome_kind(&open_run).await, OutcomeKind::Cancelled);
    assert_eq!(
        read_event_data(&open_run, "acme.note").await,
        [json!({"name": "[REDACTED:email]"})]
    );
    assert_eq!(
        read_log(&open_run).await[0].meta,
        r#"{"cc":"[REDACTED:email]","user":"bob@user.org"}"#
    );

    for run in turns.iter().chain([&tool_run, session.run(), &open_run]) {
        assert!(!read_log_text(run).await.contains("example.org"), "{}", run.id());
    }
    open_run.erase(Erase { reason: EMAIL_ADDRESS.into(), ..Erase::default() }).await.unwrap();
    assert_eq!(read_event_data(&open_run, "aaa.run.erased").await[0]["reason"], "[REDACTED:email]");
    fixture.verify_store().await;
}

#[tokio::test]
async fn an_upload_and_a_bulk_operation_are_redacted_before_they_are_stored() {
    let environment = runlog_tests::TestEnvironment::with_embedded_store();
    environment.write_file("runlog.yaml", "redaction: {}");
    let mut server = environment.start_server().await;
    let chunks = [r#"{"to": "ann@exam"#, r#"ple.org"}"#];
    let chunks = chunks.map(|chunk| v1::WritePayloadRequest { chunk: chunk.as_bytes().to_vec() });
    server.create_client().engine().write_payload(futures::stream::iter(chunks)).await.unwrap();
    let request = v1::StartBulkOperationRequest {
        action: v1::BulkAction::Cancel.into(),
        filter: Some(v1::RunFilter { agent: "job".into(), ..Default::default() }),
        reason: format!("requested by {EMAIL_ADDRESS}"),
        ..Default::default()
    };
    server.create_client().start_bulk_operation(request).await.unwrap();
    server.process.kill().await;

    let store = runlog_store::open_embedded(&environment.resolve_path(".runlog")).unwrap();
    let full_range = KeyRange::from_prefix(&[]);
    let rows = store.begin_transaction().await.unwrap().scan(&full_range, 1_000).await.unwrap();
    let stored_text: String =
        rows.iter().map(|(_, value)| String::from_utf8_lossy(value)).collect();
    assert!(
        stored_text.contains(r#"{"to":"[REDACTED:email]"}"#)
            && stored_text.contains("requested by [REDACTED:email]")
            && !stored_text.contains(EMAIL_ADDRESS)
    );
}
