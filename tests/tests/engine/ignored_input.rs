//! A flag or a request field is applied or rejected, and never ignored.

use runlog_sdk::{Code, v1};
use runlog_tests::{TestEnvironment, with_timeout};
use serde_json::json;

use crate::engine::Fixture;

const SCRIPTED_CONFIG: &str = "providers: {demo: {api: scripted, script: replies.yaml}}";

fn write_project(environment: &TestEnvironment, config: &str, replies: &str) {
    environment.write_file("runlog.yaml", format!("{SCRIPTED_CONFIG}\n{config}"));
    environment.write_file("replies.yaml", replies);
    environment.write_file("a.yaml", "{name: a, model: demo/m}");
}

#[tokio::test]
async fn y5_explicit_flag_that_has_no_effect_is_rejected() {
    let environment = TestEnvironment::with_embedded_store();
    let server = environment.start_server().await;
    for (command_line, flag) in [
        ("serve --tenant acme", "--tenant"),
        ("serve --token t", "--token"),
        ("serve --server URL", "--server"),
        ("runs --server URL --data elsewhere", "--data"),
        ("--config other.yaml runs --server URL", "--config"),
        ("runs --server URL --ca-cert ca.pem", "--ca-cert"),
        ("runs --token t", "--token"),
        ("verify --tenant acme", "--tenant"),
        ("compact --tenant acme", "--tenant"),
        ("key k --server URL", "--server"),
        ("bench --data elsewhere", "--data"),
        ("bench --long-turns 10 streams", "--long-turns"),
    ] {
        let command_line = command_line.replace("URL", &server.url);
        let output = environment.run_command(&Vec::from_iter(command_line.split(' '))).await;
        let error = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(2), "{command_line}: {error}");
        assert!(error.contains(&format!("{flag} has no effect")), "{command_line}: {error}");
    }
    // An environment variable is not rejected, since it is set for every command of a shell.
    let mut command = environment.build_command(&["runs", "--server", &server.url]);
    let output = with_timeout("runlog", command.env("RUNLOG_DATA", "elsewhere").output()).await;
    assert!(output.unwrap().status.success());
}

#[tokio::test]
async fn run_is_rejected_if_the_local_server_has_a_different_configuration() {
    let environment = TestEnvironment::with_embedded_store();
    write_project(&environment, "", "replies: [{text: hello}]");
    let _server = environment.start_server().await;
    assert_eq!(environment.get_stdout(&["run", "a.yaml", "evil"]).await.trim(), "hello");
    write_project(
        &environment,
        "guards: [{name: g, denylist: [evil]}]",
        "replies: [{text: hello}]",
    );
    let output = environment.run_command(&["run", "a.yaml", "evil"]).await;
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && error.contains("another configuration"), "{error}");
    assert_eq!(environment.get_stdout(&["runs", "--json"]).await.lines().count(), 1);
}

#[tokio::test]
async fn y5_a_flag_for_an_existing_run_is_compared_even_without_a_task() {
    let environment = TestEnvironment::create();
    write_project(&environment, "", "replies: [{text: hello}]");
    environment
        .get_stdout(&["run", "a.yaml", "hi", "--id", "r", "--max-steps", "5", "--user", "ann"])
        .await;
    environment.get_stdout(&["run", "a.yaml", "--id", "r", "--max-steps", "5"]).await;
    let output = environment.run_command(&["run", "a.yaml", "--id", "r", "--max-steps", "9"]).await;
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && error.contains("another budget"), "{error}");
}

#[tokio::test]
async fn y10_single_tenant_export_prints_a_notice() {
    let environment = TestEnvironment::create();
    write_project(&environment, "", "replies: [{text: hello}]");
    environment.get_stdout(&["run", "a.yaml", "hi", "--tenant", "globex"]).await;
    let mut command = environment.build_command(&["export"]);
    let output =
        with_timeout("runlog", command.env("RUNLOG_TENANT", "acme").output()).await.unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(
        stderr.contains(r#"only the tenant "acme""#) && stderr.contains("RUNLOG_TENANT"),
        "{stderr}"
    );
    assert!(!String::from_utf8(output.stdout).unwrap().contains("globex"));
}

#[tokio::test]
async fn s13_a_run_without_a_server_raises_its_limit_on_open_files() {
    let environment = TestEnvironment::create();
    write_project(
        &environment,
        "tools: {limit: {command: [sh, -c, ulimit -n]}}",
        "replies: [{text: unused}]",
    );
    environment.write_file(
        "a.yaml",
        "{name: a, algorithm: workflow, nodes: [{id: n, tool: limit}], output: n}",
    );
    let runlog = environment.build_command(&[]);
    let mut shell = tokio::process::Command::new("sh");
    shell.args(["-c", r#"ulimit -Sn 256 && ulimit -Hn && exec "$0" run a.yaml"#]);
    shell.arg(runlog.as_std().get_program()).current_dir(environment.resolve_path("")).env_clear();
    shell.envs(runlog.as_std().get_envs().filter_map(|(name, value)| Some((name, value?))));
    let output = with_timeout("runlog", shell.output()).await.unwrap();
    let stdout = String::from_utf8(output.stdout).unwrap();
    let limits: Vec<u64> = stdout.lines().map(|line| line.parse().unwrap_or(u64::MAX)).collect();
    assert_eq!(limits[1], limits[0].min(65_536), "{stdout}");
}

#[tokio::test]
async fn y5_request_field_that_cannot_be_applied_is_rejected() {
    let fixture = Fixture::new().await;
    let parent = fixture.build_hanging_run().user("ann").meta(json!({"team": 1})).await.unwrap();
    let start_child = || fixture.build_hanging_run().parent(parent.id());
    for builder in [start_child().user("bob"), start_child().meta(json!({"team": 2}))] {
        assert_eq!(builder.await.err().unwrap().code(), Code::InvalidArgument);
    }
    start_child().user("ann").await.unwrap();

    let mut engine = fixture.client.engine();
    let initial_request =
        v1::SubscribeRequest { types: vec!["acme.*".into()], ..Default::default() };
    let mut responses = engine.subscribe(initial_request.clone()).await.unwrap().into_inner();
    let cursor = responses.message().await.unwrap().unwrap().cursor;
    let resume_request = v1::SubscribeRequest { cursor, ..initial_request.clone() };
    engine.subscribe(resume_request.clone()).await.unwrap();
    for request in [
        v1::SubscribeRequest { types: vec!["other.*".into()], ..resume_request.clone() },
        v1::SubscribeRequest { ttl_ms: 5_000, ..resume_request },
        v1::SubscribeRequest { ttl_ms: u64::MAX, ..initial_request },
    ] {
        assert_eq!(engine.subscribe(request).await.unwrap_err().code(), Code::InvalidArgument);
    }

    let export_request =
        v1::ExportRunsRequest { run_ids: vec![parent.id().into()], all_tenants: true };
    assert_eq!(engine.export_runs(export_request).await.unwrap_err().code(), Code::InvalidArgument);

    let hello = v1::Hello { worker_id: "w".into(), ..Default::default() };
    let hello_with_lease = Some(v1::Hello { leases: vec!["held".into()], ..hello.clone() });
    let acquire_request = v1::AcquireTaskRequest { hello: hello_with_lease, wait_ms: 1 };
    assert_eq!(
        engine.acquire_task(acquire_request).await.unwrap_err().code(),
        Code::InvalidArgument
    );

    let request = v1::WorkRequest { hello: Some(hello), ..Default::default() };
    let requests = futures::stream::iter([request.clone(), request]);
    let requests = futures::StreamExt::chain(requests, futures::stream::pending());
    let mut responses = engine.work(requests).await.unwrap().into_inner();
    let rejection = with_timeout("an error status", async {
        loop {
            if let Err(status) = responses.message().await {
                break status;
            }
        }
    });
    assert_eq!(rejection.await.code(), Code::InvalidArgument);
}
