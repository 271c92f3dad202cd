//! Erased data remains nowhere: not in a key, a value, a compressed log, a file or a provider.

use std::path::Path;

use runlog_common::kv::KeyRange;
use runlog_kernel::state::compression::decompress;
use runlog_sdk::{Client, Erase, Failure, Group, Guard, Run, Worker, catalog::OutcomeKind, v1};
use runlog_tests::{
    Server, TestEnvironment,
    mocks::model::{API_KEY, MockModel, Reply},
    read_event_data, read_log, wait_until, with_timeout,
};
use serde_json::json;

use crate::tenancy::get_error_reason;

/// The locations that each get their own marker. The last is in a run that is not erased.
const MARKER_LOCATIONS: [&str; 11] = [
    "input", "result", "summary", "answer", "turn", "title", "user", "meta", "prompt", "parked",
    "kept",
];

fn build_marker(location: &str) -> String {
    format!("Zq{location}Xw")
}

fn find_markers(bytes: &[Vec<u8>]) -> Vec<&'static str> {
    let text: Vec<_> = bytes.iter().map(|bytes| String::from_utf8_lossy(bytes)).collect();
    MARKER_LOCATIONS
        .into_iter()
        .filter(|location| text.iter().any(|text| text.contains(&build_marker(location))))
        .collect()
}

/// Kills the server, and returns every key and value, and the decompressed contents of the
/// compressed values.
async fn dump_store(environment: &TestEnvironment, server: &mut Server) -> Vec<Vec<u8>> {
    server.process.kill().await;
    let (store, mut contents) = (environment.open_store(), Vec::new());
    let mut remaining_range = KeyRange { begin: Vec::new().into(), end: vec![0xff].into() };
    while remaining_range.begin < remaining_range.end {
        let rows =
            store.begin_transaction().await.unwrap().scan(&remaining_range, 100).await.unwrap();
        remaining_range.begin = remaining_range.get_scanned_range(&rows, 100).end;
        for (key, value) in rows {
            // A log value begins with its decompressed size, so only a value with a plausible size
            // is decompressed.
            let size = value.first_chunk().map(|size| u32::from_le_bytes(*size));
            let plausible_size = size.filter(|size| *size < 1 << 20);
            contents.extend(plausible_size.and_then(|_| decompress(&value).ok()));
            contents.extend([key.to_vec(), value.to_vec()]);
        }
    }
    contents
}

fn read_files(path: &Path) -> Vec<Vec<u8>> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| read_files(&entry.unwrap().path())).collect(),
        Err(_) => {
            // Most of a journal is unused preallocated space.
            let mut bytes = std::fs::read(path).unwrap();
            bytes.truncate(
                bytes
                    .chunks(4096)
                    .rposition(|page| page != [0; 4096])
                    .map_or(0, |last_page_index| (last_page_index + 1) * 4096),
            );
            vec![bytes]
        }
    }
}

async fn assert_run_succeeds(run: &Run) {
    let outcome = with_timeout("the run to end", run.result()).await.unwrap();
    assert_eq!(outcome.kind, OutcomeKind::Success, "{outcome:?}");
}

/// Creates a session with enough turns for a summary, and a child with a large result and stored
/// provider responses.
async fn create_marked_session(client: &Client) -> Run {
    let definition =
        json!({"name": "a", "model": "script/talker", "system": build_marker("prompt")});
    let session = client.create_session(v1::CreateSessionRequest {
        session_id: "s".into(),
        definition: definition.to_string(),
        title: build_marker("title"),
        user: build_marker("user"),
        meta: json!({"note": build_marker("meta")}).to_string(),
        ..Default::default()
    });
    let session = session.await.unwrap();
    while read_event_data(session.run(), "aaa.session.summary").await.is_empty() {
        assert_run_succeeds(
            &session.send(build_marker("turn") + &" word".repeat(400)).await.unwrap().run,
        )
        .await;
    }
    let child = json!({"name": "b", "model": "keeper/m", "tools": ["big"]}).to_string();
    let child = client.start("").id("c").definition(child).task(build_marker("input")).parent("s");
    assert_run_succeeds(&child.await.unwrap()).await;
    let unrelated_run = client.start("").id("other").definition("{name: o, model: script/other}");
    assert_run_succeeds(&unrelated_run.task(build_marker("kept")).await.unwrap()).await;
    session.run().clone()
}

async fn assert_interrupted_erasure_leaves_no_marker(environment: TestEnvironment, delete: bool) {
    let model = MockModel::start(|request| match request.index {
        0 => request.build_response(&Reply::call("big", "{}")),
        _ => request.build_response(&Reply::text(&build_marker("answer"))),
    });
    let model = model.await;
    environment.write_file("big", build_marker("result") + &" filler".repeat(100_000));
    let summary = json!({"contains": "Messages to summarize", "text": build_marker("summary")});
    environment
        .write_file("replies.yaml", json!({"replies": [summary, {"text": "fine"}]}).to_string());
    let config = json!({
        "providers": {
            "script": {"api": "scripted", "script": "replies.yaml", "models": {"talker": {"max_input_tokens": 4000}}},
            "keeper": {"api": "openai-responses", "base_url": model.base_url(), "api_key_env": "KEY", "store": true},
        },
        "tools": {"big": {"command": ["cat", "big"]}},
    });
    environment.write_file("runlog.yaml", config.to_string());
    let mut server = environment.start_server_with(|command| _ = command.env("KEY", API_KEY)).await;
    let client = server.create_client();
    let failing_handler = |_, _| async { Err(Failure::new("Refused", build_marker("parked"))) };
    let group = Group::new("audit", ["aaa.session.*"], failing_handler).max_attempts(1);
    let worker = Worker::new(client.clone()).group(group).start().await.unwrap();
    let session = create_marked_session(&client).await;
    wait_until("a parked event", async || {
        (client.groups().await.unwrap()[0].parked == 1).then_some(())
    })
    .await;
    drop(worker);
    let ledger = session.state().await.unwrap().ledger;
    assert_eq!(find_markers(&dump_store(&environment, &mut server).await), MARKER_LOCATIONS);
    assert_eq!(model.count_stored_responses(), 2);
    server.restart().await;

    // The provider fails partway through the erasure, and then the server is killed.
    assert_eq!(get_error_reason(session.erase(Erase::default()).await), "RUN_OPEN");
    model.allow_deletions(Some(1));
    let request =
        v1::EraseRunRequest { run_id: "s".into(), delete, force: true, reason: "asked".into() };
    let erase_status = client.engine().erase_run(request).await.unwrap_err();
    assert!(erase_status.message().contains("did not delete"), "{erase_status}");
    environment.verify_store(&server).await;
    assert!(find_markers(&dump_store(&environment, &mut server).await).contains(&"answer"));
    model.allow_deletions(None);
    server.restart().await;
    wait_until("the erasure to finish by itself", async || match session.state().await {
        Ok(run) => run.user.is_empty().then_some(()),
        Err(error) => (error.code() == runlog_sdk::Code::NotFound).then_some(()),
    })
    .await;

    assert_eq!(model.count_stored_responses(), 0);
    let groups = client.groups().await.unwrap();
    assert_eq!((groups[0].backlog, groups[0].parked), (0, 0));
    if !delete {
        let events = read_log(&session).await;
        assert_eq!(session.state().await.unwrap().ledger, ledger);
        assert_eq!(read_event_data(&session, "aaa.run.erased").await[0]["reason"], "asked");
        assert_eq!(
            read_event_data(&client.run("c"), "aaa.run.erased").await[0]["provider_state"],
            2
        );
        assert_eq!(session.erase(Erase::default()).await.unwrap(), v1::Erased::default());
        assert_eq!(read_log(&session).await, events);
    }
    environment.verify_store(&server).await;
    assert_eq!(find_markers(&dump_store(&environment, &mut server).await), ["kept"]);

    if environment.resolve_path(".runlog").exists() {
        assert!(find_markers(&read_files(&environment.resolve_path(".runlog"))).len() > 1);
        let original_contents = dump_store(&environment, &mut server).await;
        environment.get_stdout(&["compact"]).await;
        assert!(dump_store(&environment, &mut server).await == original_contents);
        assert!(
            find_markers(&read_files(&environment.resolve_path(".runlog")))
                .iter()
                .all(|location| *location == "kept")
        );
        environment.get_stdout(&["verify"]).await;
    }
}

#[tokio::test]
async fn r16_a_scrub_that_is_interrupted_leaves_no_marker() {
    assert_interrupted_erasure_leaves_no_marker(TestEnvironment::create(), false).await;
}

#[tokio::test]
async fn r16_a_deletion_that_is_interrupted_leaves_no_marker() {
    assert_interrupted_erasure_leaves_no_marker(TestEnvironment::create(), true).await;
}

#[tokio::test]
async fn late_result_is_stale_and_a_shared_definition_is_deleted_with_its_last_run() {
    let environment = TestEnvironment::create();
    let mut server = environment.start_server().await;
    let client = server.create_client();
    let _worker = crate::tenancy::build_worker(&client).start().await.unwrap();
    let acquire_task = async |wait_ms| {
        let (worker_id, tools) =
            (format!("w{wait_ms}"), vec![crate::tenancy::build_declaration("manual")]);
        let hello = Some(v1::Hello { worker_id, tools, ..Default::default() });
        client
            .engine()
            .acquire_task(v1::AcquireTaskRequest { hello, wait_ms })
            .await
            .unwrap()
            .into_inner()
            .task
    };
    acquire_task(1).await;
    let agent = json!({"name": "a", "model": "pseudo/one", "tools": ["manual"], "system": build_marker("prompt")});
    let start_run = |task| client.start("").definition(agent.to_string()).task(task);
    let (leased_run, second_run) =
        (start_run(r#"[[["manual", {}]]]"#).await.unwrap(), start_run("[]").await.unwrap());
    let lease = acquire_task(60_000).await.unwrap().lease;
    leased_run.erase(Erase { force: true, ..Erase::default() }).await.unwrap();
    let outcome = Some(v1::task_result::Outcome::Value(json!(build_marker("result")).to_string()));
    let result = Some(v1::TaskResult { lease, outcome });
    let receipt = client.engine().complete_task(v1::CompleteTaskRequest { result }).await.unwrap();
    assert_eq!(receipt.into_inner().receipt.unwrap().status(), v1::ReceiptStatus::Stale);
    assert_eq!(
        get_error_reason(
            leased_run.signal("my.note", json!({"note": build_marker("input")})).await
        ),
        "RUN_ENDED"
    );
    assert_run_succeeds(&second_run).await;
    assert_eq!(find_markers(&dump_store(&environment, &mut server).await), ["prompt"]);

    server.restart().await;
    environment.verify_store(&server).await;
    second_run.erase(Erase::default()).await.unwrap();
    let third_run = start_run("[]").await.unwrap();
    assert_run_succeeds(&third_run).await;
    third_run.erase(Erase::default()).await.unwrap();
    assert_eq!(find_markers(&dump_store(&environment, &mut server).await), [""; 0]);
}

#[tokio::test]
async fn redacted_and_withheld_text_is_erased_with_its_turn() {
    let environment = TestEnvironment::create();
    environment.write_file(
        "replies.yaml",
        json!({"replies": [{"text": build_marker("answer")}]}).to_string(),
    );
    let config = json!({
        "providers": {"s": {"api": "scripted", "script": "replies.yaml"}},
        "guards": [
            {"name": "words", "stages": ["input"], "denylist": ["secret"], "action": "redact"},
            {"name": "slow", "stages": ["output"], "worker": true, "timeout_s": 600},
        ],
    });
    environment.write_file("runlog.yaml", config.to_string());
    let mut server = environment.start_server().await;
    let check_started = std::sync::Arc::new(tokio::sync::Notify::new());
    let check_notifier = check_started.clone();
    let hanging_guard = Guard::new("slow", move |_, _| {
        check_notifier.notify_one();
        std::future::pending()
    });
    let _worker = Worker::new(server.create_client()).guard(hanging_guard).start().await.unwrap();
    let definition = "{name: a, model: s/m}".into();
    let settings = v1::CreateSessionRequest { definition, ..Default::default() };
    let session = server.create_client().create_session(settings).await.unwrap();
    let turn = session.send(build_marker("turn") + " secret").await.unwrap().run;
    with_timeout("the reply to be held", check_started.notified()).await;
    assert_eq!(find_markers(&dump_store(&environment, &mut server).await), ["answer", "turn"]);
    server.restart().await;
    assert_eq!(read_event_data(session.run(), "runlog.task.redacted").await.len(), 1);
    turn.erase(Erase { force: true, ..Erase::default() }).await.unwrap();
    environment.verify_store(&server).await;
    assert_eq!(find_markers(&dump_store(&environment, &mut server).await), [""; 0]);
}

#[tokio::test]
async fn erasure_deletes_blocked_redacted_and_judge_responses_at_the_provider() {
    let model = MockModel::start(|request| {
        request.build_response(&Reply::text(match request.index {
            0 => "evil",
            1 => "secret",
            _ => r#"{"violation": false}"#,
        }))
    });
    let (model, environment) = (model.await, TestEnvironment::create());
    let judge = json!({"model": "keeper/judge", "policies": {"harm": "Any."}});
    let config = json!({
        "providers": {"keeper": {"api": "openai-responses", "base_url": model.base_url(), "api_key_env": "KEY", "store": true}},
        "guards": [
            {"name": "a", "denylist": ["evil"]},
            {"name": "b", "denylist": ["secret"], "action": "redact"},
            {"name": "c", "stages": ["output"], "llm_judge": judge},
        ],
    });
    environment.write_file("runlog.yaml", config.to_string());
    let server = environment.start_server_with(|command| _ = command.env("KEY", API_KEY)).await;
    let client = server.create_client();
    for expected_kind in [OutcomeKind::Blocked, OutcomeKind::Success] {
        let run = client.start("").definition("{name: a, model: keeper/m}").task("hi").await;
        assert_eq!(
            with_timeout("the run to end", run.unwrap().result()).await.unwrap().kind,
            expected_kind
        );
    }
    assert_eq!(model.count_stored_responses(), 3);
    environment.verify_store(&server).await;
    client.erase_tenant("default", Erase::default()).await.unwrap();
    assert_eq!(model.count_stored_responses(), 0);
}

#[tokio::test]
async fn subscription_continues_after_a_compaction() {
    use futures::TryStreamExt;
    let environment = TestEnvironment::with_embedded_store();
    let mut server = environment.start_server().await;
    let client = server.create_client();
    let _worker = crate::tenancy::start_worker_and_put_agent(&client).await;
    let (run, _) = crate::tenancy::start_gated_run(&client, "r").await;
    let mut notes = client.subscribe(["my.*"]).await.unwrap();
    assert!(!environment.run_command(&["compact"]).await.status.success());
    for n in 0..3 {
        run.signal("my.note", json!({"n": n})).await.unwrap();
        let note = with_timeout("a note", notes.try_next()).await.unwrap().unwrap();
        assert_eq!(runlog_tests::parse_data(&note)["n"], n);
        server.process.kill().await;
        environment.get_stdout(&["compact"]).await;
        // Simulates a crash between the two renames of the compaction.
        std::fs::rename(
            environment.resolve_path(".runlog/store"),
            environment.resolve_path(".runlog/store.new"),
        )
        .unwrap();
        std::fs::create_dir(environment.resolve_path(".runlog/store.old")).unwrap();
        server.restart().await;
    }
}

#[tokio::test]
async fn memory_is_erased_with_its_owner() {
    let environment = TestEnvironment::create();
    environment.write_file("replies.yaml", "replies: [{text: Noted.}]");
    environment.write_file("runlog.yaml", "providers: {s: {api: scripted, script: replies.yaml}}");
    let mut server = environment.start_server().await;
    let client = server.create_client();
    for (user, location) in [(build_marker("user"), "input"), ("bob".into(), "kept")] {
        let builder = client.start("").definition("{name: a, model: s/m, write_back: true}");
        let run = builder.user(user).task(build_marker(location)).await.unwrap();
        runlog_tests::wait_for_events(&run, "aaa.memory.completed", 1).await;
        run.erase(Erase::default()).await.unwrap();
    }
    assert_eq!(
        find_markers(&dump_store(&environment, &mut server).await),
        ["input", "user", "kept"]
    );
    server.restart().await;
    client.erase_user(build_marker("user"), Erase::default()).await.unwrap();
    assert_eq!(find_markers(&dump_store(&environment, &mut server).await), ["kept"]);
    server.restart().await;
    client.erase_tenant("default", Erase::default()).await.unwrap();
    environment.verify_store(&server).await;
    assert_eq!(find_markers(&dump_store(&environment, &mut server).await), [""; 0]);
}
