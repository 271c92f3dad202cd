//! Tests the CLI with real processes, in a directory with a scripted model and shell tools.

use std::{
    fs,
    path::PathBuf,
    process::{Output, Stdio},
};

use runlog_sdk::{Client, Failure, Group, Worker};
use runlog_tests::{TIMEOUT, TestEnvironment, fdb, process::read_lines, wait_until, with_timeout};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
};

const CONFIG: &str = "
providers:
  demo: {api: scripted, script: replies.yaml}
tools:
  note: {command: [sh, -c, 'echo x >> notes; echo noted']}
  refund: {command: [sh, -c, 'echo x >> refunds; echo refunded'], requires_approval: true}
  slow:
    command: [sh, -c, 'echo x >> slow; until [ -e go ]; do sleep 0.02; done; echo finished']
    delivery: at_least_once
    lease_ttl_s: 2
";
const REPLIES: &str = "
replies:
  - {after: user, contains: refund, tool_calls: [{name: refund, arguments: {order: A1}}]}
  - {after: user, contains: slowly, tool_calls: [{name: note, arguments: {}}]}
  - {after: tool, contains: noted, tool_calls: [{name: slow, arguments: {}}]}
  - {after: user, contains: fail, error: {type: FatalError, message: \"no\\e[2J\"}}
  - {text: 'got {{last}}'}
";
const AGENT: &str = "{name: a, algorithm: tool_loop, model: demo/m, tools: [note, refund, slow]}";

struct Project(TestEnvironment);

impl Project {
    /// Uses the embedded store.
    fn new() -> Self {
        Self::with_environment(TestEnvironment::with_embedded_store())
    }

    fn with_environment(environment: TestEnvironment) -> Self {
        environment.write_file("runlog.yaml", CONFIG);
        environment.write_file("replies.yaml", REPLIES);
        environment.write_file("a.yaml", AGENT);
        Self(environment)
    }

    fn count_lines(&self, name: &str) -> usize {
        read_lines(&self.0.resolve_path(name)).len()
    }

    /// Spawns `runlog` with `command_line` split at spaces.
    fn spawn_command(&self, command_line: &str) -> Child {
        let mut command = self.0.build_command(&command_line.split(' ').collect::<Vec<_>>());
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    async fn run_successfully(&self, command_line: &str) -> String {
        wait_for_stdout(self.spawn_command(command_line)).await
    }

    async fn run_with_json_output(&self, command_line: &str) -> Vec<Value> {
        parse_json_lines(&self.run_successfully(&format!("{command_line} --json")).await)
    }

    /// Asserts that the command exits with `exit_code` and no standard output. Returns its standard
    /// error.
    async fn run_expecting_failure(&self, command_line: &str, exit_code: i32) -> String {
        let output = wait_for_output(self.spawn_command(command_line)).await;
        assert_eq!(
            (output.status.code(), &*output.stdout),
            (Some(exit_code), &[][..]),
            "{command_line}"
        );
        String::from_utf8(output.stderr).unwrap()
    }

    /// Starts a server, and returns its process and URL.
    async fn start_server(&self) -> (Child, String) {
        let mut server = self.spawn_command("serve --listen 127.0.0.1:0");
        let url = read_stderr_after_prefix(&mut server, "listening on ").await;
        (server, url)
    }

    /// Spawns a `run` whose last tool call blocks until the file `go` exists.
    async fn start_blocked_run(&self) -> Child {
        let run = self.spawn_command("run a.yaml slowly --id slow");
        wait_until("the tool", async || (self.count_lines("slow") > 0).then_some(())).await;
        run
    }

    fn get_socket_path(&self) -> PathBuf {
        let server_records = parse_json_lines(
            &fs::read_to_string(self.0.resolve_path(".runlog/holder.json")).unwrap(),
        );
        server_records[0]["socket"].as_str().unwrap().into()
    }
}

async fn wait_for_output(child: Child) -> Output {
    with_timeout("runlog to exit", child.wait_with_output()).await.unwrap()
}

/// Asserts that `child` exits successfully, and returns its standard output.
async fn wait_for_stdout(child: Child) -> String {
    let output = wait_for_output(child).await;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Returns the remainder of the next line of standard error that begins with `prefix`.
async fn read_stderr_after_prefix(child: &mut Child, prefix: &str) -> String {
    let mut lines = BufReader::with_capacity(1, child.stderr.as_mut().unwrap()).lines();
    let mut skipped_lines = Vec::new();
    while let Some(stderr_line) = with_timeout(prefix, lines.next_line()).await.unwrap() {
        match stderr_line.strip_prefix(prefix) {
            Some(remainder) => return remainder.into(),
            None => skipped_lines.push(stderr_line),
        }
    }
    panic!("no line begins with {prefix:?}: {skipped_lines:?}");
}

/// Returns the `RUN CALL_ID` of the next approval request that `child` prints.
async fn read_approval_request(child: &mut Child) -> String {
    read_stderr_after_prefix(child, "answer with `runlog approve ")
        .await
        .split('`')
        .next()
        .unwrap()
        .into()
}

fn send_signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_raw(child.id().unwrap() as i32).unwrap(), signal).unwrap();
}

fn parse_json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|json_line| serde_json::from_str(json_line).unwrap()).collect()
}

fn join_keys(object: &Value) -> String {
    object.as_object().unwrap().keys().cloned().collect::<Vec<_>>().join(" ")
}

fn get_field_values<'a>(objects: &'a [Value], key: &str) -> Vec<&'a Value> {
    objects.iter().map(|object| &object[key]).collect()
}

#[tokio::test]
async fn run_prints_only_its_result_and_is_idempotent_by_id() {
    let project = Project::with_environment(TestEnvironment::create());
    assert_eq!(project.run_successfully("apply a.yaml").await, "a\n");
    for command_line in ["run a hi --id r", "run a hi --id r", "run a --id r", "wait r"] {
        assert_eq!(project.run_successfully(command_line).await, "got hi\n", "{command_line}");
    }
    project.run_expecting_failure("run a other --id r", 1).await;
    let [outcome] = &project.run_with_json_output("wait r").await[..] else {
        panic!("expected exactly one line")
    };
    assert_eq!(join_keys(outcome), "run_id kind value reason ledger");
    assert_eq!(join_keys(&outcome["ledger"]), "steps tokens cost");
    assert_eq!(outcome["value"], json!({"text": "got hi", "turns": 1}));
}

#[tokio::test]
async fn unsuccessful_outcome_exits_1_and_escapes_its_reason() {
    let project = Project::with_environment(TestEnvironment::create());
    let stderr = project.run_expecting_failure("run a.yaml fail --id r", 1).await;
    assert!(stderr.contains("ended failed") && stderr.contains(r"no\u001b[2J"), "{stderr}");
    assert!(
        project
            .run_expecting_failure("run a.yaml refund --deadline 50ms", 1)
            .await
            .contains("ended timeout")
    );
    let output =
        wait_for_output(project.spawn_command("run a.yaml slowly --max-steps 1 --json")).await;
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(
        parse_json_lines(str::from_utf8(&output.stdout).unwrap())[0]["kind"],
        "budget_exceeded"
    );
}

#[tokio::test]
async fn killed_run_resumes_when_the_command_is_repeated() {
    let project = Project::new();
    let mut first_process = project.start_blocked_run().await;
    let socket = project.get_socket_path();
    first_process.kill().await.unwrap();
    project.0.write_file("go", "");

    // A command that awaits no run executes no run.
    assert_eq!(project.run_with_json_output("runs").await[0]["status"], "running");
    assert_eq!(project.count_lines("slow"), 1);
    assert!(!socket.parent().unwrap().exists());

    assert_eq!(project.run_successfully("run a.yaml slowly --id slow").await, "got finished\n");
    assert_eq!((project.count_lines("notes"), project.count_lines("slow")), (1, 2));
    assert_eq!(project.run_with_json_output("verify").await[0]["problems"], 0);
}

#[tokio::test]
async fn commands_connect_to_the_process_that_locks_the_data_directory() {
    let project = Project::new();
    let mut run = project.spawn_command("run a.yaml refund --id r");
    let call = read_approval_request(&mut run).await;
    let call_id = call.strip_prefix("r ").unwrap();
    let approvals = project.run_with_json_output("approvals").await;
    let requested_at = approvals[0]["requested_at"].as_str().unwrap();
    let expected_approval = json!({
        "run_id": "r", "call_id": call_id, "name": "refund", "arguments": {"order": "A1"},
        "reason": "this tool requires approval", "agent": "a", "user": null,
        "requested_at": requested_at, "expires_at": null,
    });
    assert_eq!(approvals, [expected_approval]);
    assert_eq!(project.run_successfully("run a.yaml hi").await, "got hi\n");
    assert!(
        project
            .run_expecting_failure("serve --listen 127.0.0.1:0", 1)
            .await
            .contains("holds .runlog")
    );
    assert!(
        project.run_expecting_failure("run a.yaml hi --detach", 1).await.contains("needs a server")
    );

    project.run_successfully(&format!("approve {call}")).await;
    assert_eq!(wait_for_stdout(run).await, "got refunded\n");
    assert_eq!(project.count_lines("refunds"), 1);
}

#[tokio::test]
async fn waiting_command_takes_over_the_data_directory_when_the_local_server_exits() {
    for (signal, exit_code) in [(Signal::KILL, None), (Signal::INT, Some(130))] {
        let project = Project::new();
        let mut local_server = project.spawn_command("run a.yaml refund --id r");
        read_approval_request(&mut local_server).await;
        let mut wait_process = project.spawn_command("wait r");
        let call = read_approval_request(&mut wait_process).await;
        send_signal(&local_server, signal);
        assert_eq!(wait_for_output(local_server).await.status.code(), exit_code);

        project.run_successfully(&format!("deny {call} --reason closed")).await;
        assert!(wait_for_stdout(wait_process).await.contains("closed"));
        assert_eq!(project.count_lines("refunds"), 0);
        assert!(!project.0.resolve_path(".runlog/holder.json").exists());
    }
}

#[tokio::test]
async fn interrupted_local_server_drains_its_in_flight_call() {
    let project = Project::new();
    let mut run = project.start_blocked_run().await;
    send_signal(&run, Signal::INT);
    read_stderr_after_prefix(&mut run, "waiting for the calls in flight").await;
    project.0.write_file("go", "");
    assert_eq!(wait_for_output(run).await.status.code(), Some(130));
    assert_eq!(project.run_successfully("wait slow").await, "got finished\n");
    assert_eq!(project.count_lines("slow"), 1);
}

#[tokio::test]
async fn a_server_executes_detached_runs_and_stops_on_sigterm() {
    let project = Project::new();
    let (server, url) = project.start_server().await;
    assert_eq!(project.run_successfully("run a.yaml refund --id r --detach").await, "r\n");
    let events =
        project.spawn_command(&format!("events r --follow --from 1 --json --server {url}"));
    let signal_events = project.run_with_json_output(r#"signal r acme.seen {"n":1.50}"#).await;
    project.run_successfully("cancel r --reason enough").await;
    let events = parse_json_lines(&wait_for_stdout(events).await);
    assert_eq!(events[0]["seq"], 1);
    assert!(events.contains(&signal_events[0]));
    assert_eq!(events.last().unwrap()["data"]["kind"], "cancelled");

    // A second server, which has been stopped.
    let other_project = Project::new();
    let (mut stopped_server, stopped_url) = other_project.start_server().await;
    send_signal(&stopped_server, Signal::TERM);
    stopped_server.wait().await.unwrap();
    assert_eq!(
        project.run_with_json_output(&format!("runs --server {stopped_url},{url}")).await.len(),
        1
    );

    assert!(
        project
            .run_expecting_failure(&format!("runs --server {stopped_url}"), 1)
            .await
            .contains(&stopped_url)
    );

    let socket = project.get_socket_path();
    send_signal(&server, Signal::TERM);
    wait_for_stdout(server).await;
    assert!(!socket.exists());
}

#[tokio::test]
async fn a_server_drains_with_a_grace_period_that_overflows_the_clock() {
    let project = Project::new();
    let mut server = project.spawn_command("serve --listen 127.0.0.1:0 --grace 1e19");
    read_stderr_after_prefix(&mut server, "listening on ").await;
    send_signal(&server, Signal::TERM);
    assert_eq!(wait_for_stdout(server).await, "");
}

#[tokio::test]
async fn approval_requests_of_descendants_are_printed() {
    let project = Project::with_environment(TestEnvironment::create());
    let (_server, url) = project.start_server().await;
    let client = Client::connect(url).unwrap();
    let start_run = |id: &str, parent: &str| {
        client.start("").definition(AGENT).task("refund").id(id).parent(parent)
    };
    let mut run = project.spawn_command("run a.yaml refund --id top");
    assert!(read_approval_request(&mut run).await.starts_with("top "));
    start_run("stranger", "").await.unwrap();
    for (id, parent) in [("child", "top"), ("grandchild", "child")] {
        start_run(id, parent).await.unwrap();
        assert!(read_approval_request(&mut run).await.starts_with(id));
    }
    let mut wait_process = project.spawn_command("wait child");
    let mut calls = [
        read_approval_request(&mut wait_process).await,
        read_approval_request(&mut wait_process).await,
    ];
    calls.sort();
    assert!(calls[0].starts_with("child ") && calls[1].starts_with("grandchild "), "{calls:?}");
}

#[tokio::test]
async fn run_listing_applies_filters_and_export_includes_every_tenant() {
    let project = Project::with_environment(TestEnvironment::create());
    project.run_successfully("apply a.yaml").await;
    project.run_successfully("run a hi --id one --user ada").await;
    project.run_expecting_failure("run a fail --id two", 1).await;
    project.run_successfully(r#"run a.yaml hi --id three --tenant acme --meta {"team":"x"}"#).await;
    for (filter, expected_ids) in [
        ("--since 1h", &["two", "one"][..]),
        ("--since 2999-01-01", &[]),
        ("--limit 1", &["two"]),
        ("--status success", &["one"]),
        ("--user ada", &["one"]),
        ("--tenant acme", &["three"]),
    ] {
        assert_eq!(
            get_field_values(
                &project.run_with_json_output(&format!("runs {filter}")).await,
                "run_id"
            ),
            expected_ids,
            "{filter}"
        );
    }

    let parse_events_and_agents = |export: String| {
        let mut lines = parse_json_lines(&export);
        lines.retain(|record| !record["runid"].is_null() || record["type"] == "runlog.agent");
        lines
    };
    let all_records = parse_events_and_agents(project.run_successfully("export").await);
    let mut run_ids = get_field_values(&all_records, "runid");
    run_ids.dedup();
    assert_eq!(run_ids, [&json!("three"), &Value::Null, &json!("two"), &json!("one")]);
    let tenant_records =
        parse_events_and_agents(project.run_successfully("export --tenant acme").await);
    assert_eq!(tenant_records, project.run_with_json_output("events three --tenant acme").await);
    assert_eq!(
        tenant_records,
        parse_json_lines(&project.run_successfully("export three --tenant acme").await)
    );
    let envelope =
        "specversion id source type datacontenttype tenant time producer stream runid seq";
    let extensions = "traceid correlationid causationid aaameta";
    assert_eq!(join_keys(&tenant_records[1]), format!("{envelope} {extensions} data"));
    assert_eq!(tenant_records[1]["aaameta"], r#"{"team":"x"}"#);

    let mut export_process = project.spawn_command("export");
    export_process.stdout = None;
    let output = wait_for_output(export_process).await;
    assert_eq!((output.status.code(), &*output.stderr), (Some(0), &[][..]));
}

#[tokio::test]
async fn parked_events_can_be_listed_and_retried() {
    let project = Project::with_environment(TestEnvironment::create());
    let (_server, url) = project.start_server().await;
    let failing_handler = |_, _| async { Err(Failure::new("Refused", "not today")) };
    let group = Group::new("acme.audit", ["aaa.run.completed"], failing_handler).max_attempts(1);
    let worker = Worker::new(Client::connect(url).unwrap()).group(group).start().await.unwrap();
    project.run_successfully("run a.yaml hi --id r").await;
    let poll_until_parked =
        async { while project.run_with_json_output("groups").await[0]["parked"] != 1 {} };
    with_timeout("the event to be parked", poll_until_parked).await;
    worker.drain(TIMEOUT).await;

    assert!(project.run_successfully("groups parked acme.audit").await.contains("not today"));
    assert_eq!(
        project.run_with_json_output("groups retry acme.audit").await,
        [json!({"retried": 1})]
    );
    project.run_successfully("groups delete acme.audit").await;
    assert_eq!(project.run_successfully("groups").await, "");
}

#[tokio::test]
async fn invalid_input_reports_its_cause_and_starts_no_run() {
    let project = Project::new();
    project.0.write_file("typo.yaml", "name: b\nalgorithm: tool_loop\nmodle: demo/m\n");
    project.0.write_file("huge.yaml", "#".repeat(2 << 20));
    project.0.write_file("wrong.yaml", "\nprovidrs: {}\n");
    let deeply_nested_command =
        format!(r#"run a.yaml --input {{"a":{}{}}}"#, "[".repeat(200), "]".repeat(200));
    for (command_line, exit_code, causes) in [
        ("verify", 1, &["no data directory"][..]),
        ("apply typo.yaml", 1, &["typo.yaml", "modle", "line 3"]),
        ("run typo.yaml hi", 1, &["typo.yaml", "modle"]),
        ("apply huge.yaml", 1, &["huge.yaml", "limit"]),
        ("run missing.yaml hi", 1, &["missing.yaml", "No such file"]),
        ("run nobody hi", 1, &["nobody"]),
        ("run a.yaml --input {", 2, &["--input", "column 1"]),
        ("run a.yaml --input []", 2, &["not a JSON object"]),
        (&deeply_nested_command, 2, &["201 levels"]),
        ("run a.yaml hi --max-cost=-1", 2, &["--max-cost"]),
        ("run a.yaml hi --deadline soon", 2, &["--deadline"]),
        ("runs --config wrong.yaml", 1, &["wrong.yaml", "providrs", "line 2"]),
        ("runs --server ftp://127.0.0.1", 1, &["ftp://127.0.0.1"]),
        ("runs --data d --fdb f", 1, &["--data", "--fdb"]),
        ("runs --fdb-prefix p", 1, &["needs --fdb"]),
        ("wait nothing", 1, &["nothing"]),
        ("events nothing", 1, &["nothing"]),
        ("approvals nothing", 1, &["nothing"]),
        ("export nothing", 1, &["nothing"]),
        ("serve --listen 0.0.0.0:0", 1, &["loopback"]),
    ] {
        let stderr = project.run_expecting_failure(command_line, exit_code).await;
        assert!(causes.iter().all(|cause| stderr.contains(cause)), "{command_line}: {stderr}");
    }
    assert_eq!(project.run_successfully("runs --json").await, "");
    assert_eq!(
        project.run_successfully("export").await.lines().count(),
        2,
        "the export must have only its header and trailer"
    );
}

/// Runs `runlog bench ARGS`, asserts that it succeeds and removes its files, and returns its
/// report.
async fn run_benchmark(args: &str) -> Value {
    let project = Project::with_environment(TestEnvironment::create());
    // The temporary directory may be a memory file system, which the benchmark rejects.
    let disk_directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::os::unix::fs::symlink(&disk_directory, project.0.resolve_path("disk")).unwrap();
    let command_line = format!("bench --runs 8 --concurrency 4 --turns 2 --data-dir disk {args}");
    // The benchmark has its own timeout.
    let output = project.spawn_command(&command_line).wait_with_output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["ok"], true);
    assert_eq!(fs::read_dir(&disk_directory).unwrap().count(), 0);
    report
}

#[tokio::test]
async fn benchmark_checks_its_results_and_removes_its_files() {
    let report = run_benchmark("--latency-runs 2 --long-turns 10").await;
    let store_phase = if fdb::get_skip_reason().is_none() { "bare_commit " } else { "" };
    let phases = format!("{store_phase}warmup latency throughput long_run");
    let other_keys = "fdatasync machine versions";
    assert_eq!(join_keys(&report), format!("peer ok settings steps_per_run {phases} {other_keys}"));
    assert_eq!(report["throughput"]["runs"], 8);
    for phase in ["latency", "throughput"] {
        assert!(report[phase]["p99_ms"].as_f64().unwrap() > 0.0, "{phase}");
    }
    assert!(report["long_run"]["last_tenth_ms_per_step"].is_number());
}

#[tokio::test]
async fn benchmark_scenarios_produce_correct_results() {
    let (waiting_report, queries_report, streams_report, scaling_report, calls_report, ()) = tokio::join!(
        run_benchmark("waiting --size 20 --seconds 1"),
        run_benchmark("queries --size 120"),
        run_benchmark("streams --size 5 --seconds 1"),
        run_benchmark("scaling --size 1"),
        run_benchmark("model-calls --size 2"),
        async {
            if fdb::get_skip_reason().is_none() {
                let servers = &run_benchmark("servers --size 2 --one-worker").await["servers"];
                assert_eq!([&servers[0]["steps"], &servers[1]["steps"]], [8 * 5, 2 * 8 * 5]);
                assert!(servers[1]["per_step"]["writes"].as_f64().unwrap() > 0.0);
            }
        },
    );
    assert_eq!(waiting_report["waiting"]["approved"], 20);
    assert_eq!(queries_report["queries"]["cancel_large"]["runs"], 2);
    assert_eq!(streams_report["streams"]["tokens"], 5 * 50);
    assert_eq!(calls_report["model_calls"]["calls"], 2 * 3);
    for case in ["tool_loop", "children_started", "export", "command_alone"] {
        assert!(scaling_report["scaling"][case]["time_ratio"].is_number(), "{case}");
    }
}
