//! Data that released versions stored, which every later version must be able to open.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use futures::{TryStreamExt, future::join_all};
use runlog_common::kv::{KeyRange, Write, Writes};
use runlog_sdk::{Client, Group, Json, Tool, Worker, v1};
use runlog_tests::{
    Server, TestEnvironment, fdb,
    process::{Process, read_lines},
    read_event_data, wait_for_events,
};
use serde_json::{Value, json};

use crate::portability::{parse_json_lines, parse_run_events, run_import, wait_for_result_text};

fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/released").join(name)
}

/// Writes the fixture's configuration to `environment`, and returns it.
fn add_fixture_config(environment: TestEnvironment) -> TestEnvironment {
    for name in ["runlog.yaml", "replies.yaml"] {
        environment.write_file(name, fs::read(get_fixture_path(name)).unwrap());
    }
    environment
}

pub fn unpack_archive(environment: &TestEnvironment, name: &str, members: &[&str]) {
    let mut tar = Command::new("tar");
    tar.arg("-xzf")
        .arg(get_fixture_path(name))
        .args(members)
        .current_dir(environment.resolve_path(""));
    assert!(tar.status().unwrap().success());
}

fn unpack_format(environment: &TestEnvironment, format: u32, members: &[&str]) {
    unpack_archive(environment, &format!("format-{format}.tar.gz"), members);
}

/// Creates an environment with the data directory of `format`, and the export that its own version
/// made of it.
fn load_format(format: u32) -> TestEnvironment {
    let environment = add_fixture_config(TestEnvironment::with_embedded_store());
    unpack_format(&environment, format, &[".runlog", "export.jsonl"]);
    environment
}

pub fn load_format_1() -> TestEnvironment {
    load_format(1)
}

async fn assert_contains_fixture_data(environment: &TestEnvironment, run_count: usize) {
    let mut expected =
        parse_run_events(&fs::read_to_string(environment.resolve_path("export.jsonl")).unwrap());
    // Formats 1 to 3 exported an event's producer as its `source`.
    for event in expected.iter_mut().filter(|event| event.get("producer").is_none()) {
        let [tenant, run_id] = ["tenant", "runid"].map(|name| event[name].as_str().unwrap());
        let source = json!(format!("/tenants/{tenant}/runs/{run_id}"));
        event["producer"] = std::mem::replace(&mut event["source"], source);
    }
    assert!(
        parse_run_events(&environment.get_stdout(&["export"]).await) == expected,
        "the logs have changed"
    );
    let verify_report = parse_json_lines(&environment.get_stdout(&["verify", "--json"]).await);
    assert_eq!(
        verify_report,
        [json!({"runs": run_count, "events": expected.len(), "problems": 0})]
    );
    for (filter, expected) in [
        (["--user", "ann"], &["talk:t1", "gated", "talk:t0", "talk", "answered"][..]),
        (["--status", "budget_exceeded"], &["spent"]),
        (["--tenant", "acme"], &["elsewhere"]),
    ] {
        let listed_runs = parse_json_lines(
            &environment.get_stdout(&["runs", "--json", filter[0], filter[1]]).await,
        );
        assert_eq!(
            Vec::from_iter(listed_runs.iter().map(|run| &run["run_id"])),
            expected,
            "{filter:?}"
        );
    }
    assert_eq!(environment.get_stdout(&["wait", "answered"]).await, "got found\n");
}

async fn finish_open_runs(environment: &TestEnvironment, client: &Client) {
    let declaration = v1::ToolDeclaration { name: "remote".into(), ..Default::default() };
    let remote_tool = Tool::raw(declaration, |_, _| async { Ok(Json::from(json!("from afar"))) });
    let audit_group = Group::new("audit", ["shop.*"], |event: v1::Event, _| async move {
        Ok(vec![v1::NewEvent {
            r#type: "audit.saw".into(),
            data: event.data,
            ..Default::default()
        }])
    });
    let _worker =
        Worker::new(client.clone()).tool(remote_tool).group(audit_group).start().await.unwrap();

    let approvals: Vec<_> = client.approvals().try_collect().await.unwrap();
    assert_eq!(approvals.len(), 3);
    for approval in approvals {
        client.run(approval.run_id).approve(approval.call_id).await.unwrap();
    }
    let waiting_run = client.run("patient");
    assert_eq!(
        wait_for_events(&waiting_run, "audit.saw", 2).await,
        [json!({"n": 1}), json!({"n": 2})]
    );
    waiting_run.signal("shop.paid", json!({})).await.unwrap();
    for (id, expected) in [
        ("gated", "got refunded"),
        ("waiting", "got got refunded"),
        ("flow", "found and refunded"),
        ("queued", "got from afar"),
        ("leased", "got OutcomeUnknown"),
        ("patient", "paid"),
        ("impatient", "overdue"),
    ] {
        let answer = wait_for_result_text(&client.run(id)).await;
        assert!(answer.starts_with(expected), "{id}: {answer}");
    }
    assert_eq!(read_lines(&environment.resolve_path("refunds")).len(), 3);
    assert_eq!(read_event_data(&client.run("leased"), "aaa.tool.started").await.len(), 1);
}

/// Continues the session, runs a stored agent, and erases a user's data.
async fn exercise_sessions_agents_and_erasure(environment: &TestEnvironment) {
    assert_eq!(
        environment.get_stdout(&["chat", "clerk", "three", "--session", "talk"]).await,
        "third: three\n"
    );
    assert_eq!(environment.get_stdout(&["run", "lead", "delegate"]).await, "got got found\n");
    environment.get_stdout(&["erase", "--user", "ann", "--force", "--delete"]).await;
    environment.get_stdout(&["erase", "scrubbed", "--delete"]).await;
    assert_eq!(environment.get_stdout(&["runs", "--user", "ann"]).await, "");
}

/// Finishes a plan and a workflow that are partly complete.
async fn finish_partly_complete_runs(client: &Client) {
    let client = client.for_tenant("halfway");
    for approval in client.approvals().try_collect::<Vec<_>>().await.unwrap() {
        client.run(approval.run_id).approve(approval.call_id).await.unwrap();
    }
    assert_eq!(wait_for_result_text(&client.run("chain")).await, "found and refunded");
    wait_for_result_text(&client.run("plan")).await;
    let children = read_event_data(&client.run("plan"), "aaa.child.completed").await;
    assert_eq!(children.len(), 3);
    for (child, expected) in children.iter().zip(["got found", "got refunded", "got found"]) {
        assert!(child["outcome"].to_string().contains(expected), "{child}");
    }
}

/// Finishes a function whose worker was killed during its second inline step.
async fn finish_inline_steps(environment: &TestEnvironment, server: &Server) {
    let mut command = environment.build_program_command("test_worker");
    command.args([&*server.url, "w4", "15000", "steps"]).stdout(Stdio::null());
    let _worker = Process::spawn(&mut command);
    let run = server.create_client().run("steps");
    assert_eq!(wait_for_result_text(&run).await, "success");
    let failures = read_event_data(&run, "aaa.tool.failed").await;
    assert_eq!(
        Vec::from_iter(failures.iter().map(|data| &data["error"]["type"])),
        ["OutcomeUnknown"]
    );
    assert_eq!(
        Vec::from_iter(environment.read_effects().iter().map(|words| &*words[0])),
        ["third"]
    );
}

/// Lists and continues the runs of the tenant `operated`, which use what format 4 added.
async fn finish_operated_runs(environment: &TestEnvironment, server: &Server) {
    let run_command = async |arguments: &str| {
        let flags = ["--json", "--tenant", "operated", "--server", &server.url];
        parse_json_lines(
            &environment.get_stdout(&Vec::from_iter(arguments.split(' ').chain(flags))).await,
        )
    };
    for (arguments, field, expected) in [
        ("runs --label team=blue", "run_id", json!(["asking"])),
        ("runs --status paused", "run_id", json!(["exhausted", "paused"])),
        ("runs --label schedule=yearly", "status", json!(["success"])),
        ("runs --status budget_exceeded", "run_id", json!(["original"])),
        ("schedules", "paused", json!([true])),
        ("usage --user cat", "steps", json!([1])),
    ] {
        let rows = run_command(arguments).await;
        assert_eq!(
            Value::from_iter(rows.iter().map(|row| row[field].clone())),
            expected,
            "{arguments}"
        );
    }
    let question = run_command("questions").await.remove(0);
    run_command(&format!("answer asking {} A1", question["call_id"].as_str().unwrap())).await;
    run_command("resume paused").await;
    run_command("budget exhausted --max-steps 9").await;
    let client = server.create_client().for_tenant("operated");
    for approval in client.approvals().try_collect::<Vec<_>>().await.unwrap() {
        client.run(approval.run_id).approve(approval.call_id).await.unwrap();
    }
    wait_for_events(&client.run("desk"), "aaa.session.reply", 2).await;
    let original = run_command("runs --status budget_exceeded").await.remove(0);
    for (id, expected) in [
        ("asking", "got A1"),
        ("paused", "got refunded"),
        ("exhausted", "got found"),
        ("forked", "got found"),
        (original["retried_by"].as_str().unwrap(), "got found"),
        ("desk:t0", "got refunded"),
        ("desk:t1", "got found"),
    ] {
        assert_eq!(wait_for_result_text(&client.run(id)).await, expected, "{id}");
    }
}

async fn open_and_finish(environment: &TestEnvironment, format: u32, run_count: usize) {
    assert_contains_fixture_data(environment, run_count).await;
    let server = environment.start_server().await;
    finish_open_runs(environment, &server.create_client()).await;
    if format > 1 {
        finish_partly_complete_runs(&server.create_client()).await;
    }
    if format > 3 {
        finish_inline_steps(environment, &server).await;
        finish_operated_runs(environment, &server).await;
    }
    environment.verify_store(&server).await;
    exercise_sessions_agents_and_erasure(environment).await;
    environment.verify_store(&server).await;
}

#[tokio::test]
async fn data_directory_of_each_format_opens_intact_and_its_open_runs_finish() {
    let formats = [(1, 19), (2, 23), (3, 23), (4, 34)];
    join_all(formats.map(|(format, run_count)| async move {
        open_and_finish(&load_format(format), format, run_count).await
    }))
    .await;
}

/// Both stores have the same keys and values, so the copy is what the release wrote to a cluster.
#[tokio::test]
async fn rows_of_format_3_are_upgraded_on_foundationdb_and_their_open_runs_finish() {
    let Some(environment) = TestEnvironment::try_for_cluster("an upgrade on FoundationDB") else {
        return;
    };
    let (environment, source) = (add_fixture_config(environment), load_format(3));
    unpack_format(&environment, 3, &["export.jsonl"]);
    let (source_store, store) = (source.open_store(), environment.open_store());
    let transaction = source_store.begin_transaction().await.unwrap();
    let rows = transaction.scan(&KeyRange::from_prefix(&[]), 1_000_000).await.unwrap();
    let keys = rows.into_iter().map(|(key, value)| (key, Write::Set(value))).collect();
    let writes = Writes { keys, ..Default::default() };
    store.begin_transaction().await.unwrap().commit(writes).await.unwrap();
    open_and_finish(&environment, 3, 23).await;
}

#[tokio::test]
#[ignore = "requires grpcurl, and RUNLOG_TEST_FORMAT_3_BINARY: a release with FoundationDB support"]
async fn store_that_a_format_3_server_wrote_on_foundationdb_is_upgraded_and_its_open_runs_finish() {
    let released_binary = std::env::var_os("RUNLOG_TEST_FORMAT_3_BINARY")
        .expect("RUNLOG_TEST_FORMAT_3_BINARY is the absolute path of a format 3 `runlog`");
    let environment = TestEnvironment::with_fdb(fdb::require_cluster_file());
    let mut write_store = environment.build_store_command(get_fixture_path("write-store"));
    let mut write_store = Process::spawn(write_store.arg(&released_binary).arg("3"));
    assert!(write_store.wait().await.success(), "write-store failed");
    open_and_finish(&environment, 3, 23).await;

    let mut released_verify = environment.build_store_command(released_binary);
    let output = released_verify.arg("verify").output().await.unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && stderr.contains("format 4"), "{stderr}");
}

#[tokio::test]
async fn data_directory_migrates_to_another_store_and_its_open_runs_finish() {
    let (backup, environment) = (
        load_format_1().get_stdout(&["export"]).await,
        add_fixture_config(TestEnvironment::create()),
    );
    let expected_totals = json!({"runs": 19, "paused_runs": 9, "agents": 2, "groups": 1});
    run_import(&environment, &backup, &[]).await.assert_totals(expected_totals);
    run_import(&environment, &backup, &[])
        .await
        .assert_totals(json!({"present_runs": 19, "paused_runs": 9}));
    assert!(
        environment.get_stdout(&["export"]).await == backup,
        "the copy's export is not the same"
    );
    unpack_format(&environment, 1, &["export.jsonl"]);
    assert_contains_fixture_data(&environment, 19).await;

    let server = environment.start_server().await;
    run_import(&environment, &backup, &["--resume", "--source-stopped"])
        .await
        .assert_totals(json!({"present_runs": 19, "resumed_runs": 9}));
    environment.verify_store(&server).await;
    finish_open_runs(&environment, &server.create_client()).await;
    run_import(&environment, &backup, &["--resume", "--source-stopped"])
        .await
        .assert_totals(json!({"present_runs": 19}));
    exercise_sessions_agents_and_erasure(&environment).await;
    environment.verify_store(&server).await;
}

#[tokio::test]
async fn export_without_definitions_imports_and_runs_of_stored_agents_continue() {
    let environment = add_fixture_config(TestEnvironment::create());
    unpack_format(&environment, 1, &["export.jsonl"]);
    let export = fs::read_to_string(environment.resolve_path("export.jsonl")).unwrap();
    run_import(&environment, &export, &[])
        .await
        .assert_totals(json!({"runs": 19, "paused_runs": 9, "agents": 2}));
    assert_contains_fixture_data(&environment, 19).await;

    // The other runs were started with inline definitions.
    let resume_result = run_import(&environment, &export, &["--resume", "--source-stopped"]).await;
    let expected_totals =
        json!({"runs": 6, "present_runs": 13, "resumed_runs": 4, "paused_runs": 5, "problems": 5});
    resume_result.assert_totals(expected_totals);
    assert!(
        resume_result.stderr.contains(r#"run "flow" stays paused: the file lacks its definition"#)
    );
    for approval in parse_json_lines(&environment.get_stdout(&["approvals", "--json"]).await) {
        let [run_id, call_id] = ["run_id", "call_id"].map(|key| approval[key].as_str().unwrap());
        environment.get_stdout(&["approve", run_id, call_id]).await;
    }
    assert_eq!(environment.get_stdout(&["wait", "gated"]).await, "got refunded\n");
    assert_eq!(environment.get_stdout(&["wait", "waiting"]).await, "got got refunded\n");
    environment.get_stdout(&["erase", "flow", "--force"]).await;
    exercise_sessions_agents_and_erasure(&environment).await;
    environment.get_stdout(&["verify"]).await;
}
