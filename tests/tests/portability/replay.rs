//! `runlog replay`, on runs that were recorded with another process's tools.

use runlog_tests::{TestEnvironment, process::read_lines, wait_for_events};
use serde_json::json;

use crate::portability::{parse_json_lines, wait_for_result_text};

const CONFIG: &str = "
providers: {s: {api: scripted, script: replies.yaml}}
tools:
  refund: {command: [sh, -c, 'echo x >> calls; echo secret'], requires_approval: true}
  broken: {command: [sh, -c, 'echo x >> calls; exit 1'], description: 'It fails. Arguments: none.'}
guards: [{name: words, denylist: [secret], action: redact}]
redaction:
";
const REPLIES: &str = r#"
replies:
  - {model: text, turn: 1, text: "Action: broken\nAction Input: {}"}
  - {model: text, text: 'Final Answer: none'}
  - {model: m, turn: 1, tool_calls: [{name: refund, arguments: {}}, {name: refund, arguments: {}}, {name: broken, arguments: {}}]}
  - {model: m, turn: 2, tool_calls: [{name: remember, arguments: {text: paid}}]}
  - {text: 'got {{last}}'}
"#;
const CHILD_AGENT: &str = "{name: clerk, model: s/m, system: Be brief., tools: [refund, broken], \
                     recall: {}, write_back: true, memory_tools: [remember]}";
const PARENT_AGENT: &str = "{name: desk, algorithm: fsm, initial: a, transitions: {a: {go: b}}, \
                    terminal: [b], on_enter: {b: {agent: clerk}}}";

fn create_environment() -> TestEnvironment {
    let environment = TestEnvironment::create();
    environment.write_file("runlog.yaml", CONFIG);
    environment.write_file("replies.yaml", REPLIES);
    environment
}

/// Creates an environment that has only `export`: no store and no configuration file.
fn create_offline_environment(export: &str) -> TestEnvironment {
    let environment = TestEnvironment::with_embedded_store();
    environment.write_file("run.jsonl", export);
    environment
}

/// Returns whether the replay succeeds, and its standard output and error.
async fn run_replay(
    environment: &TestEnvironment,
    agents: &[&str],
    extra_args: &[&str],
) -> (bool, String) {
    let agent_flags = agents.iter().enumerate().map(|(index, agent)| {
        format!("--agent={}", environment.write_file(&format!("{index}.yaml"), agent).display())
    });
    let agent_flags: Vec<_> = agent_flags.collect();
    let args = ["replay", "run.jsonl"].into_iter().chain(agent_flags.iter().map(String::as_str));
    let output =
        environment.run_command(&Vec::from_iter(args.chain(extra_args.iter().copied()))).await;
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

async fn assert_replay_fails(environment: &TestEnvironment, agents: &[&str], expected: &str) {
    let (is_success, output_text) = run_replay(environment, agents, &[]).await;
    assert!(!is_success && output_text.contains(expected), "{agents:?}: {output_text}");
}

#[tokio::test]
async fn a_run_with_a_signal_approvals_failures_guards_and_memory_is_a_regression_test() {
    let environment = create_environment();
    let server = environment.start_server().await;
    let client = server.create_client();
    for agent in [CHILD_AGENT, PARENT_AGENT] {
        client.put_agent(agent).await.unwrap();
    }
    let run = client.start("desk").id("r").task("a secret for ann@shop.example").await.unwrap();
    run.signal("go", json!({})).await.unwrap();
    let child = wait_for_events(&run, "aaa.child.started", 1).await.remove(0);
    let child = client.run(child["child_run_id"].as_str().unwrap());
    let approvals = wait_for_events(&child, "aaa.approval.requested", 2).await;
    child.approve(approvals[0]["call_id"].as_str().unwrap()).await.unwrap();
    child.deny(approvals[1]["call_id"].as_str().unwrap(), "no").await.unwrap();
    wait_for_result_text(&run).await;
    let export = environment.get_stdout(&["export", "--whole", "r", "--server", &server.url]).await;

    environment.write_file("run.jsonl", &export);
    let expected_match = (true, "r: the same (12 decisions in 2 runs)\n".into());
    assert_eq!(run_replay(&environment, &[], &["--server", &server.url]).await, expected_match);
    assert_eq!(read_lines(&environment.resolve_path("calls")).len(), 2);

    let offline_environment =
        create_offline_environment(&format!("\u{feff}{}", export.replace('\n', "\r\n\r\n")));
    assert_eq!(
        run_replay(&offline_environment, &[PARENT_AGENT, CHILD_AGENT], &[]).await,
        expected_match
    );
    assert!(!offline_environment.resolve_path(".runlog").exists());
    let (is_success, output_text) = run_replay(
        &offline_environment,
        &[PARENT_AGENT, &CHILD_AGENT.replace("brief", "kind")],
        &[],
    )
    .await;
    let expected = format!(
        "r: differs after event 2 (aaa.memory.completed) of its descendant {}
  agent:    clerk
  in:       aaa.llm.requested request.messages[0].content
  recorded: \"Be brief.\"
  now:      \"Be kind.\"\n",
        child.id()
    );
    assert_eq!((is_success, output_text), (false, expected));
    for (pattern, replacement, expected) in [
        ("refund, broken", "refund", "request.tools[1].name"),
        ("recall: {}", "max_turns: 9", "recorded: aaa.memory.requested"),
        ("system:", "max_turns: 2, system:", "now:      aaa.run.completed"),
        ("system:", "budget: {max_steps: 3}, system:", "a limit of 3"),
        ("write_back: true", "write_back: false", "in:       write_back"),
    ] {
        assert_replay_fails(
            &offline_environment,
            &[PARENT_AGENT, &CHILD_AGENT.replace(pattern, replacement)],
            expected,
        )
        .await;
    }
    assert_replay_fails(
        &offline_environment,
        &[&PARENT_AGENT.replace("go:", "leave:"), CHILD_AGENT],
        "after event 1 (go)",
    )
    .await;

    assert_replay_fails(&offline_environment, &[PARENT_AGENT], "there is no agent \"clerk\"").await;
    assert_replay_fails(
        &offline_environment,
        &["{name: desk, algorithm: external}"],
        "its code is not here",
    )
    .await;
    let create_environment_without = |excluded_text: &str| {
        let remaining_lines = export.lines().filter(|line| !line.contains(excluded_text));
        create_offline_environment(&Vec::from_iter(remaining_lines).join("\n"))
    };
    let child_run_filter = format!(r#""runid":"{}""#, child.id());
    assert_replay_fails(
        &create_environment_without(&child_run_filter),
        &[PARENT_AGENT, CHILD_AGENT],
        "the file lacks its descendant",
    )
    .await;
    assert_replay_fails(
        &create_environment_without("aaa.approval.denied"),
        &[PARENT_AGENT, CHILD_AGENT],
        "is missing",
    )
    .await;
    assert_replay_fails(
        &create_environment_without("specversion"),
        &[],
        "run.jsonl: it has no run",
    )
    .await;
    assert_replay_fails(&create_offline_environment("\n{"), &[], "run.jsonl: line 2").await;
    run.erase(Default::default()).await.unwrap();
    let erased_export = environment.get_stdout(&["export", "r", "--server", &server.url]).await;
    assert_replay_fails(
        &create_offline_environment(&erased_export),
        &[PARENT_AGENT, CHILD_AGENT],
        "has been erased",
    )
    .await;
}

#[tokio::test]
async fn each_run_of_a_file_is_replayed_with_the_tools_that_its_prompt_describes() {
    let environment = create_environment();
    environment.write_file(
        "a.yaml",
        "{name: a, algorithm: react, model: s/other, tools: [broken, refund]}",
    );
    environment.get_stdout(&["apply", "a.yaml"]).await;
    environment.get_stdout(&["run", "a", "hi", "--id", "r", "--model", "s/text"]).await;
    environment.get_stdout(&["chat", "a", "hi", "--session", "s", "--model", "s/text"]).await;
    environment.get_stdout(&["chat", "a", "again", "--session", "s"]).await;
    environment.write_file("run.jsonl", environment.get_stdout(&["export"]).await);
    let (is_success, output_text) = run_replay(&environment, &[], &["--json"]).await;
    let run_counts = Vec::from_iter(
        parse_json_lines(&output_text).into_iter().map(|report| report["runs"].clone()),
    );
    assert_eq!((is_success, run_counts), (true, vec![json!(3), json!(1)]), "{output_text}");
    let (is_success, output_text) =
        run_replay(&environment, &[], &["--model", "s/new", "--json"]).await;
    assert!(
        !is_success && parse_json_lines(&output_text)[1]["difference"]["replayed"] == r#""s/new""#,
        "{output_text}"
    );
}

#[tokio::test]
async fn replay_compares_the_agent_budget_limit_and_not_the_start_override() {
    let environment = create_environment();
    let build_agent = |max_steps| {
        format!(
            "{{name: a, algorithm: react, model: s/text, tools: [broken], budget: {{max_steps: {max_steps}}}}}"
        )
    };
    environment.write_file("a.yaml", build_agent(1));
    environment.get_stdout(&["run", "a.yaml", "hi", "--id", "raised", "--max-steps", "9"]).await;
    assert!(
        !environment
            .run_command(&["run", "a.yaml", "hi", "--id", "stopped"])
            .await
            .status
            .success()
    );
    environment.write_file("run.jsonl", environment.get_stdout(&["export"]).await);
    let (is_success, output_text) = run_replay(&environment, &[&build_agent(1)], &[]).await;
    assert!(is_success, "{output_text}");
    assert_replay_fails(
        &environment,
        &[&build_agent(2)],
        "ended under a limit of 1\n  now:      a limit of 2\nraised: the same",
    )
    .await;
}

#[tokio::test]
async fn a_fork_replays_as_any_run_does() {
    let environment = create_environment();
    environment.write_file("a.yaml", "{name: a, algorithm: react, model: s/text, tools: [broken]}");
    environment.get_stdout(&["run", "a.yaml", "hi", "--id", "r"]).await;
    let events = parse_json_lines(&environment.get_stdout(&["events", "r", "--json"]).await);
    let result = events.iter().find(|event| event["type"] == "aaa.tool.failed").unwrap();
    environment.get_stdout(&["fork", "r", "--at", &result["seq"].to_string(), "--id", "f"]).await;
    environment.write_file("run.jsonl", environment.get_stdout(&["export", "f"]).await);
    let output_text = environment.get_stdout(&["replay", "run.jsonl", "--agent", "a.yaml"]).await;
    assert_eq!(output_text, "f: the same (4 decisions in 1 run)\n");
}
