//! A real model behind llama.cpp's server, and a real MCP server. See docs/testing.md.

use std::{env, path::PathBuf, process::Stdio};

use runlog_proto::session::turn_run_id;
use runlog_sdk::catalog::OutcomeKind;
use runlog_tests::{
    TestEnvironment,
    process::{Process, find_free_port, find_in_path, read_lines},
    read_event_data, wait_until, with_timeout,
};
use serde_json::{Value, json};
use tokio::{process::Command, sync::Mutex};

const APIS: [&str; 3] = ["openai-chat", "openai-responses", "anthropic"];
const TASK: &str = "Call git_status with repo_path demo.";
/// With a status longer than that of a clean repository, the small model calls the tool again.
const INIT_REPOSITORY_SCRIPT: &str = "git init -q -b main demo && git -C demo -c commit.gpgsign=false \
    -c user.name=Ann -c user.email=ann@example.com commit -q --allow-empty -m Start";
/// Runs `mcp-server-git` and records its input. If `$FREEZE` is set, it suspends that process
/// before it forwards a tool's result.
const GIT_SERVER_WRAPPER: &str = r#"tee -a asked | mcp-server-git | while IFS= read -r line; do
    case $line in *'Repository status'*) [ -z "$FREEZE" ] || kill -STOP "$FREEZE";; esac
    printf '%s\n' "$line"
done"#;

/// Serialises the tests, since two concurrent models would slow each other down.
static MODEL_LOCK: Mutex<()> = Mutex::const_new(());

/// Returns the path in `RUNLOG_TEST_GGUF`. Panics if a prerequisite of these tests is missing.
fn get_model_path() -> PathBuf {
    for program_name in ["llama-server", "mcp-server-git"] {
        assert!(find_in_path(program_name).is_some(), "{program_name} must be on PATH");
    }
    let path = env::var_os("RUNLOG_TEST_GGUF").map(PathBuf::from);
    let path = path.expect("RUNLOG_TEST_GGUF must be the path of a GGUF model file");
    assert!(path.is_file(), "RUNLOG_TEST_GGUF: {} is not a file", path.display());
    path
}

/// Creates an environment with a git repository and a provider for each API, and starts the model
/// server.
async fn create_environment(model: PathBuf, should_suspend: bool) -> (TestEnvironment, Process) {
    let (environment, port) = (TestEnvironment::create(), find_free_port().to_string());
    let mut init_command = Command::new("sh");
    assert!(
        init_command
            .args(["-c", INIT_REPOSITORY_SCRIPT])
            .current_dir(environment.resolve_path(""))
            .status()
            .await
            .unwrap()
            .success()
    );

    let mut llama = Command::new("llama-server");
    llama.arg("-m").arg(model).args(["--host", "127.0.0.1", "--port", &port, "--jinja"]);
    llama.args(["-c", "2048", "-np", "1", "-t", "1"]).stdout(Stdio::null());
    let llama = Process::spawn(
        llama.stderr(std::fs::File::create(environment.resolve_path("llama")).unwrap()),
    );
    let find_ready_line = async || {
        read_lines(&environment.resolve_path("llama"))
            .into_iter()
            .find(|line| line.contains("listening on"))
    };
    wait_until("llama-server to listen", find_ready_line).await;

    let base_url = format!("http://127.0.0.1:{port}/v1");
    let build_provider = |api| (api, json!({"api": api, "base_url": base_url, "lease_ttl_s": 3}));
    let suspended_pid =
        llama.0.id().filter(|_| should_suspend).map(|pid| pid.to_string()).unwrap_or_default();
    let git_server =
        json!({"command": ["sh", "-c", GIT_SERVER_WRAPPER], "env": {"FREEZE": suspended_pid}});
    let config = json!({"providers": Value::from_iter(APIS.map(build_provider)), "mcp": {"git": git_server}});
    environment.write_file("runlog.yaml", config.to_string());
    (environment, llama)
}

fn build_agent_definition(api: &str, stream: bool, tools: &[&str], max_tokens: u32) -> String {
    json!({"name": "live", "algorithm": "tool_loop", "model": format!("{api}/small"), "tools": tools,
           "stream": stream, "max_turns": 2,
           "params": {"temperature": 0, "max_tokens": max_tokens}})
    .to_string()
}

#[tokio::test]
#[ignore = "needs llama.cpp and a model"]
async fn each_adapter_works_with_llama_cpp_streamed_and_not() {
    let model = get_model_path();
    let _lock_guard = MODEL_LOCK.lock().await;
    let (environment, _llama) = create_environment(model, false).await;
    let server = environment.start_server().await;
    let client = server.create_client();
    for (api, stream) in APIS.into_iter().flat_map(|api| [(api, false), (api, true)]) {
        client.put_agent(build_agent_definition(api, stream, &["git_status"], 200)).await.unwrap();
        let run = client.start("live").task(TASK).await.unwrap();
        let outcome = with_timeout("the answer", run.result()).await.unwrap();
        assert_eq!(outcome.kind, OutcomeKind::Success, "{api}, {stream}: {outcome:?}");
        let status = read_event_data(&run, "aaa.tool.completed").await[0]["result"].to_string();
        assert!(status.contains("working tree clean"), "{status}");
        let last_completion = read_event_data(&run, "aaa.llm.completed").await.pop().unwrap();
        assert!(
            last_completion["usage"]["estimated"].is_null()
                && last_completion["usage"]["prompt_tokens"] != 0
        );
        let deltas = read_event_data(&run, "aaa.llm.delta").await;
        let text: String = deltas.iter().filter_map(|delta| delta["text"].as_str()).collect();
        assert_eq!(
            last_completion["response"]["message"]["content"] == text,
            stream,
            "{api}: {text}"
        );

        client.put_agent(build_agent_definition(api, stream, &[], 16)).await.unwrap();
        let run = client.start("live").task("Tell a long story").await.unwrap();
        assert_eq!(
            with_timeout("the story", run.result()).await.unwrap().kind,
            OutcomeKind::NoSolution
        );
        assert_eq!(
            read_event_data(&run, "aaa.llm.completed").await[0]["usage"]["completion_tokens"],
            16
        );
    }
    environment.verify_store(&server).await;
}

#[tokio::test]
#[ignore = "needs llama.cpp and a model"]
async fn killed_run_with_a_real_model_resumes() {
    let model = get_model_path();
    let _lock_guard = MODEL_LOCK.lock().await;
    let (environment, llama) = create_environment(model, true).await;
    environment.write_file(
        "agent.yaml",
        build_agent_definition("openai-chat", true, &["git_status"], 200),
    );
    let arguments = ["run", "agent.yaml", TASK, "--id", "live"];
    let count_calls = || {
        read_lines(&environment.resolve_path("asked"))
            .iter()
            .filter(|line| line.contains("tools/call"))
            .count()
    };

    let mut first_process =
        Process::spawn(environment.build_command(&arguments).stderr(Stdio::null()));
    wait_until("the call", async || (count_calls() > 0).then_some(())).await;
    let has_result =
        async || environment.get_stdout(&["events", "live"]).await.find("aaa.tool.completed");
    wait_until("the call's result", has_result).await;
    first_process.kill().await;
    llama.resume();

    assert!(!environment.get_stdout(&arguments).await.trim().is_empty());
    assert_eq!(count_calls(), 1);
    let server = environment.start_server().await;
    let failures =
        read_event_data(&server.create_client().run("live"), "runlog.llm.attempt_failed").await;
    assert_eq!(failures[0]["error"]["type"], "ExecutionAbandoned");
    environment.verify_store(&server).await;
}

#[tokio::test]
#[ignore = "needs llama.cpp and a model"]
async fn a_real_session_that_is_killed_resumes_and_keeps_its_tool_calls() {
    let model = get_model_path();
    let _lock_guard = MODEL_LOCK.lock().await;
    let (environment, llama) = create_environment(model, true).await;
    environment.write_file(
        "agent.yaml",
        build_agent_definition("openai-chat", true, &["git_status"], 200),
    );
    let arguments = ["chat", "agent.yaml", TASK, "--session", "live"];
    let count_calls = || {
        read_lines(&environment.resolve_path("asked"))
            .iter()
            .filter(|line| line.contains("tools/call"))
            .count()
    };

    let mut first_process =
        Process::spawn(environment.build_command(&arguments).stderr(Stdio::null()));
    wait_until("the call", async || (count_calls() > 0).then_some(())).await;
    let first_turn = turn_run_id("live", 0);
    let has_result =
        async || environment.get_stdout(&["events", &first_turn]).await.find("aaa.tool.completed");
    wait_until("the call's result", has_result).await;
    first_process.kill().await;
    llama.resume();

    // A later call to the tool must not suspend the model again.
    let config = std::fs::read_to_string(environment.resolve_path("runlog.yaml")).unwrap();
    environment.write_file("runlog.yaml", config.replace("\"FREEZE\":", "\"UNUSED\":"));
    assert!(!environment.get_stdout(&arguments).await.trim().is_empty());
    assert_eq!(count_calls(), 1);

    let server = environment.start_server().await;
    let first_turn = server.create_client().run(first_turn);
    let failures = read_event_data(&first_turn, "runlog.llm.attempt_failed").await;
    assert_eq!(failures[0]["error"]["type"], "ExecutionAbandoned");
    let second_turn = server.create_client().session("live").send("Thanks.").await.unwrap();
    with_timeout("the second reply", second_turn.reply()).await.unwrap();
    assert_eq!(second_turn.number, 1);
    // The last prompt of the first turn has the call and its result, and the next one extends it.
    let count_prompt_tokens = |reply: &Value| reply["usage"]["prompt_tokens"].as_u64().unwrap();
    let first_completion = read_event_data(&first_turn, "aaa.llm.completed").await.pop().unwrap();
    let second_completion = read_event_data(&second_turn.run, "aaa.llm.completed").await.remove(0);
    let reply_tokens = first_completion["usage"]["completion_tokens"].as_u64().unwrap();
    assert!(
        count_prompt_tokens(&second_completion)
            > count_prompt_tokens(&first_completion) + reply_tokens,
        "{first_completion} {second_completion}"
    );
    environment.verify_store(&server).await;
}
