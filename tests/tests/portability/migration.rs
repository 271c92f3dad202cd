//! Tests the migration of runs from one live store to another.

use futures::{TryStreamExt, future::try_join_all};
use runlog_sdk::{Erase, Group, algorithm::Context, catalog::Budget};
use runlog_tests::{
    TestEnvironment, mock_model, read_event_data, read_event_types, read_log, wait_for_events,
    wait_until,
};
use serde_json::{Value, json};

use crate::portability::{
    Fixture, get_error_reason, parse_json_lines, parse_run_events, wait_for_result_text,
};

async fn create_source_fixture() -> Fixture {
    Fixture::with_environment(TestEnvironment::with_embedded_store(), |worker| worker).await
}

async fn approve_all(fixture: &Fixture) {
    for approval in fixture.client.approvals().try_collect::<Vec<_>>().await.unwrap() {
        fixture.client.run(approval.run_id).approve(approval.call_id).await.unwrap();
    }
}

#[tokio::test]
async fn paused_run_is_inactive_accepts_newer_imports_and_continues_when_resumed() {
    let (source_fixture, target_fixture) = (create_source_fixture().await, Fixture::new().await);
    let turns = json!([[["gated", {"n": 1}]], [["gated", {"n": 2}]], [["echo", {"n": 3}]]]);
    let budget = Budget { max_steps: Some(7), max_tokens: Some(50_000), ..Budget::default() };
    let original = source_fixture.build_start("r", turns).budget(budget).await.unwrap();
    let approval = wait_for_events(&original, "aaa.approval.requested", 1).await.remove(0);
    let early_export = source_fixture.export_store().await;
    target_fixture
        .import_text(&early_export, &[])
        .await
        .assert_totals(json!({"runs": 1, "paused_runs": 1}));

    let imported_run = target_fixture.client.run("r");
    assert!(imported_run.state().await.unwrap().paused);
    assert_eq!(
        get_error_reason(imported_run.approve(approval["call_id"].as_str().unwrap()).await),
        "RUN_PAUSED"
    );
    assert_eq!(get_error_reason(imported_run.signal("acme.note", json!({})).await), "RUN_PAUSED");
    assert_eq!(
        get_error_reason(target_fixture.build_start("child", json!([])).parent("r").await),
        "RUN_PAUSED"
    );
    assert_eq!(read_log(&imported_run).await, read_log(&original).await);
    target_fixture.verify_store().await;

    approve_all(&source_fixture).await;
    wait_for_events(&original, "aaa.approval.requested", 2).await;
    let late_export = source_fixture.export_store().await;
    target_fixture
        .import_text(&late_export, &[])
        .await
        .assert_totals(json!({"runs": 1, "paused_runs": 1}));
    target_fixture
        .import_text(&early_export, &["--resume", "--source-stopped"])
        .await
        .assert_totals(json!({"present_runs": 1, "resumed_runs": 1}));
    approve_all(&target_fixture).await;
    assert_eq!(mock_model::get_tool_results(&imported_run).await, [r#"{"n":3}"#]);
    assert_eq!(target_fixture.get_called_tools(), ["gated", "echo"]);
    assert_eq!(imported_run.state().await.unwrap().ledger.unwrap().steps, 7);

    approve_all(&source_fixture).await;
    wait_for_result_text(&original).await;
    let diverged_result =
        target_fixture.import_text(&source_fixture.export_store().await, &[]).await;
    diverged_result.assert_totals(json!({"problems": 1}));
    assert!(
        diverged_result.stderr.contains("exists already, with another log"),
        "{diverged_result:?}"
    );
    target_fixture.verify_store().await;
}

#[tokio::test]
async fn in_flight_call_is_retried_only_if_at_least_once_and_with_the_same_key() {
    let (source_fixture, target_fixture) = (create_source_fixture().await, Fixture::new().await);
    for tool in ["hang", "repeatable"] {
        source_fixture.build_start(tool, json!([[[tool, {}]]])).await.unwrap();
        wait_until("the call", async || {
            source_fixture.get_called_tools().contains(&tool.into()).then_some(())
        })
        .await;
    }
    target_fixture
        .import_text(&source_fixture.export_store().await, &["--resume", "--source-stopped"])
        .await
        .assert_totals(json!({"runs": 2, "resumed_runs": 2}));
    assert!(
        mock_model::get_tool_results(&target_fixture.client.run("hang")).await[0]
            .starts_with("OutcomeUnknown")
    );
    let retried_call =
        wait_until("the repeat", async || target_fixture.calls.lock().first().cloned()).await;
    assert_eq!(
        (target_fixture.get_called_tools().len(), retried_call),
        (1, source_fixture.calls.lock()[1].clone())
    );
    target_fixture.verify_store().await;
}

#[tokio::test]
async fn imported_approval_is_requested_again() {
    let (source_fixture, target_fixture) = (create_source_fixture().await, Fixture::new().await);
    let original = source_fixture.build_start("r", json!([[["gated", {}]]])).await.unwrap();
    wait_for_events(&original, "aaa.approval.requested", 1).await;
    approve_all(&source_fixture).await;
    wait_for_result_text(&original).await;
    // This stores the definition in the target.
    wait_for_result_text(&target_fixture.build_start("other", json!([])).await.unwrap()).await;
    let mut lines = parse_run_events(&source_fixture.export_store().await);
    lines.truncate(
        1 + lines.iter().position(|line| line["type"] == "aaa.approval.granted").unwrap(),
    );
    let text: String = lines.iter().map(|line| format!("{line}\n")).collect();

    target_fixture
        .import_text(&text, &["--resume", "--source-stopped"])
        .await
        .assert_totals(json!({"runs": 1, "resumed_runs": 1}));
    let imported_run = target_fixture.client.run("r");
    assert_eq!(read_event_types(&imported_run).await.last().unwrap(), "approval.requested");
    assert!(target_fixture.get_called_tools().is_empty());
    approve_all(&target_fixture).await;
    assert_eq!(mock_model::get_tool_results(&imported_run).await, ["{}"]);
    target_fixture.verify_store().await;
}

#[tokio::test]
async fn paused_tree_ends_only_from_its_root_and_erased_runs_stay_erased() {
    let (source_fixture, target_fixture) = (create_source_fixture().await, Fixture::new().await);
    let root = source_fixture.build_start("top", json!([[["hang", {}]]])).await.unwrap();
    wait_for_result_text(
        &source_fixture.build_start("done", json!([])).parent("top").await.unwrap(),
    )
    .await;
    source_fixture.build_start("open", json!([[["hang", {}]]])).parent("top").await.unwrap();
    let tree_export = source_fixture.environment.get_stdout(&["export", "open", "--whole"]).await;
    target_fixture
        .import_text(&tree_export, &[])
        .await
        .assert_totals(json!({"runs": 3, "paused_runs": 2}));

    let force_options = Erase { force: true, ..Erase::default() };
    assert_eq!(get_error_reason(target_fixture.client.run("open").cancel("").await), "RUN_PAUSED");
    assert_eq!(
        get_error_reason(target_fixture.client.run("open").erase(force_options).await),
        "RUN_PAUSED"
    );
    target_fixture.client.run("done").erase(Erase::default()).await.unwrap();
    root.signal("acme.more", json!({})).await.unwrap();
    target_fixture
        .import_text(&source_fixture.export_store().await, &[])
        .await
        .assert_totals(json!({"present_runs": 3, "paused_runs": 2}));
    assert_eq!(
        read_event_types(&target_fixture.client.run("done")).await.last().unwrap(),
        "run.erased"
    );
    target_fixture.client.run("top").cancel("").await.unwrap();
    assert_eq!(wait_for_result_text(&target_fixture.client.run("open")).await, "cancelled");
    target_fixture.verify_store().await;

    let (second_target, export) = (Fixture::new().await, target_fixture.export_store().await);
    second_target.import_text(&export, &[]).await.assert_totals(json!({"runs": 3}));
    assert!(second_target.export_store().await == export);
    second_target.verify_store().await;
}

#[tokio::test]
async fn changing_tree_is_exported_as_a_consistent_snapshot() {
    let (source_fixture, target_fixture) = (create_source_fixture().await, Fixture::new().await);
    let map = json!({"id": "all", "over": "input.items", "max_parallel": 8, "input": "[[[\"echo\", {}]]]",
                     "agent": {"model": mock_model::MODEL, "tools": ["echo"]}});
    let agent = json!({"name": "wide", "algorithm": "workflow", "nodes": [map]}).to_string();
    let run = source_fixture
        .client
        .start("")
        .definition(agent)
        .id("wide")
        .input(json!({"items": vec![0; 40]}));
    let (run, mut exports) = (run.await.unwrap(), Vec::new());
    while exports.is_empty() || run.state().await.unwrap().outcome.is_none() {
        exports.push(source_fixture.export_store().await);
    }
    // An import rejects a parent and a child that are inconsistent.
    for export in exports.iter().take(4) {
        let import_result = target_fixture.import_text(export, &[]).await;
        assert!(import_result.is_ok, "{import_result:?}");
    }
    let middle_export = &exports[exports.len() / 2];
    assert!(
        target_fixture.import_text(middle_export, &["--resume", "--source-stopped"]).await.is_ok
    );
    // An `echo` call that is in flight at the export has an unknown outcome, which holds later
    // `echo` calls in the tree.
    runlog_tests::with_timeout("the run to end", async {
        while target_fixture.client.run("wide").state().await.unwrap().outcome.is_none() {
            approve_all(&target_fixture).await;
        }
    })
    .await;
    assert_eq!(wait_for_result_text(&target_fixture.client.run("wide")).await, "success");
    assert_eq!(
        read_event_data(&target_fixture.client.run("wide"), "aaa.child.completed").await.len(),
        40
    );
    target_fixture.verify_store().await;
}

#[tokio::test]
async fn tree_larger_than_a_transaction_is_migrated_and_forked() {
    let (source_fixture, target_fixture) = (create_source_fixture().await, Fixture::new().await);
    let run = source_fixture
        .build_start("large", json!([[["bulk", {"n": 6_000_000}]], [["gated", {}]]]))
        .await
        .unwrap();
    let children = (0..3).map(|n| {
        source_fixture.build_start(&format!("c{n}"), json!([])).parent("large").into_future()
    });
    for child in try_join_all(children).await.unwrap() {
        wait_for_result_text(&child).await;
    }
    wait_for_events(&run, "aaa.approval.requested", 1).await;
    let export = source_fixture.export_store().await;
    target_fixture
        .import_text(&export, &[])
        .await
        .assert_totals(json!({"runs": 4, "paused_runs": 1}));
    assert!(target_fixture.export_store().await == export);

    let imported_run = target_fixture.client.run("large");
    let fork = imported_run.fork(imported_run.state().await.unwrap().next_seq - 1).await.unwrap();
    approve_all(&target_fixture).await;
    assert_eq!(
        (mock_model::get_tool_results(&fork).await, target_fixture.get_called_tools()),
        (vec!["{}".into()], vec!["gated".into()])
    );
    target_fixture.verify_store().await;
}

#[tokio::test]
async fn memories_and_tenants_without_runs_are_migrated() {
    let (source_fixture, target_fixture) = (create_source_fixture().await, Fixture::new().await);
    let agent =
        json!({"name": "p", "model": mock_model::MODEL, "memory_tools": ["remember", "recall"]});
    let call_tools = async |fixture: &Fixture, user: &str, calls: Vec<Value>| {
        let run = fixture.client.start("").definition(agent.to_string()).user(user);
        mock_model::get_tool_results(&run.task(json!([calls]).to_string()).await.unwrap()).await
    };
    let build_remember_call = |text: String| json!(["remember", {"text": text}]);
    call_tools(
        &source_fixture,
        "ann",
        (0..70).map(|n| build_remember_call(format!("note{n} of ann"))).collect(),
    )
    .await;
    call_tools(&source_fixture, "bob", vec![build_remember_call("note1 of bob".into())]).await;
    source_fixture.client.for_tenant("acme").put_agent("name: idle").await.unwrap();

    let export = source_fixture.export_store().await;
    let skipped_count = parse_json_lines(&export).len() - ["begin", "agent", "end"].len();
    target_fixture
        .import_text(&export, &["--tenant", "acme"])
        .await
        .assert_totals(json!({"agents": 1, "skipped_lines": skipped_count}));
    target_fixture
        .import_text(&export, &[])
        .await
        .assert_totals(json!({"runs": 2, "memories": 71}));
    target_fixture.import_text(&export, &[]).await.assert_totals(json!({"present_runs": 2}));
    let recall_result =
        call_tools(&target_fixture, "bob", vec![json!(["recall", {"query": "note1"}])])
            .await
            .remove(0);
    assert!(
        recall_result.contains("of bob") && !recall_result.contains("of ann"),
        "{recall_result}"
    );
}

#[tokio::test]
async fn durable_function_continues_after_a_migration_and_after_a_fork() {
    let function = |cx: Context, _: Value| async move {
        let echo_result: Value = cx.call("echo", json!({"n": 1})).await?;
        let signal_data: Value = cx.signal("acme.go").await?;
        Ok(json!({"text": format!("{echo_result} {signal_data}")}))
    };
    let add_function = |worker: runlog_sdk::Worker| worker.group(Group::durable("f", function));
    let source_fixture =
        Fixture::with_environment(TestEnvironment::with_embedded_store(), add_function).await;
    let target_fixture = Fixture::with_environment(TestEnvironment::create(), add_function).await;
    let builder =
        source_fixture.client.start("").definition("{name: f, algorithm: external, tools: [echo]}");
    wait_for_events(&builder.id("r").await.unwrap(), "aaa.tool.completed", 1).await;
    target_fixture
        .import_text(&source_fixture.export_store().await, &["--resume", "--source-stopped"])
        .await
        .assert_totals(json!({"runs": 1, "resumed_runs": 1}));

    let imported_run = target_fixture.client.run("r");
    let fork = imported_run.fork(3).await.unwrap();
    for (run, n) in [(imported_run, 2), (fork, 3)] {
        run.signal("acme.go", json!({"n": n})).await.unwrap();
        assert_eq!(wait_for_result_text(&run).await, format!(r#"{{"n":1}} {{"n":{n}}}"#));
    }
    assert!(target_fixture.get_called_tools().is_empty());
    target_fixture.verify_store().await;
}
