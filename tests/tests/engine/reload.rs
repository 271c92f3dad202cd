//! SIGHUP replaces the configuration of a running server.

use runlog_sdk::{Client, Run};
use runlog_tests::{
    TestEnvironment, mock_model,
    process::{get_program_path, is_running},
    read_event_data, read_event_types, wait_for_events, wait_until, with_timeout,
};
use serde_json::{Value, json};

use crate::engine::Fixture;

impl Fixture {
    async fn reload_config(&self, config: &Value) {
        self.environment.write_file("runlog.yaml", config.to_string());
        let report = self.server.reload().await;
        assert!(report.contains("reloaded"), "{report}");
    }

    async fn start_tool_call(&self, tool: &str) -> Run {
        mock_model::start_run(&self.client, &[tool], json!([[[tool, {}]]])).await
    }

    async fn call_tool(&self, tool: &str) -> String {
        mock_model::get_tool_results(&self.start_tool_call(tool).await).await.remove(0)
    }
}

fn build_command(script: &str) -> Value {
    json!({"command": ["sh", "-c", script]})
}

#[tokio::test]
async fn a_call_in_flight_finishes_while_new_calls_use_the_new_file() {
    let slow_command = build_command("until [ -e release ]; do sleep 0.02; done; echo old");
    let config = json!({"tools": {"version": slow_command, "removed": build_command("true")}});
    let fixture = Fixture::with_config(&config.to_string(), |worker| worker).await;
    let old_run = fixture.start_tool_call("version").await;
    wait_for_events(&old_run, "aaa.tool.started", 1).await;
    fixture.call_tool("echo").await;

    let config = json!({"tools": {
        "version": build_command("echo new"),
        "added": build_command("echo added"),
        "echo": {"requires_approval": true},
    }});
    for _ in 0..2 {
        fixture.reload_config(&config).await;
    }
    assert_eq!(fixture.call_tool("version").await, "new");
    assert_eq!(fixture.call_tool("added").await, "added");
    wait_for_events(&fixture.start_tool_call("echo").await, "aaa.approval.requested", 1).await;
    let start =
        fixture.client.start("").definition(mock_model::build_agent_definition(&["removed"]));
    assert_eq!(super::get_error_reason(start.await), "UNDECLARED");

    fixture.environment.write_file("release", "");
    assert_eq!(mock_model::get_tool_results(&old_run).await, ["old"]);
    assert_eq!(read_event_data(&old_run, "aaa.tool.started").await.len(), 1);
    fixture.verify_store().await;
}

#[tokio::test]
async fn shutdown_ends_a_call_of_a_replaced_configuration_after_the_grace_period() {
    let environment = TestEnvironment::create();
    let replies = "replies: [{turn: 1, tool_calls: [{name: wait, arguments: {}}]}, {text: done}]";
    environment.write_file("replies.yaml", replies);
    let config = json!({
        "providers": {"s": {"api": "scripted", "script": "replies.yaml"}},
        "tools": {"wait": build_command("sleep 600")},
    });
    environment.write_file("runlog.yaml", config.to_string());
    let mut server =
        environment.start_server_with(|command| _ = command.args(["--grace", "0.1"])).await;
    let start = server.create_client().start("").definition("{name: a, model: s/m, tools: [wait]}");
    wait_for_events(&start.id("r").task("Go.").await.unwrap(), "aaa.tool.started", 1).await;
    assert!(server.reload().await.contains("reloaded"));
    server.process.terminate();
    assert!(server.process.wait().await.success());
    assert!(environment.get_stdout(&["events", "r"]).await.contains("OutcomeUnknown"));
}

async fn ask_agent(client: &Client) -> (String, Value) {
    let run = client.start("a").task("Go.").await.unwrap();
    let outcome = with_timeout("the run", run.result()).await.unwrap();
    let text = outcome.value.decode::<Value>().unwrap()["text"].as_str().unwrap().into();
    (text, read_event_data(&run, "aaa.llm.completed").await.remove(0)["cost"].take())
}

#[tokio::test]
async fn providers_and_agents_change_and_a_bad_file_changes_nothing() {
    let fixture = Fixture::new().await;
    let environment = &fixture.environment;
    let usage = "usage: {prompt_tokens: 1000000, completion_tokens: 0}";
    environment.write_file(
        "replies.yaml",
        format!("replies: [{{model: one, text: first, {usage}}}, {{text: second, {usage}}}]"),
    );
    let build_config = |price: u32| {
        let prices = json!({"price_in_per_mtok": price, "price_out_per_mtok": price});
        let provider = json!({"api": "scripted", "script": "replies.yaml", "models": {"one": prices, "two": prices}});
        json!({"providers": {"s": provider}, "agents": ["a.yaml"]})
    };
    for (model, price, expected_text) in
        [("one", 1, "first"), ("one", 2, "first"), ("two", 2, "second")]
    {
        environment.write_file("a.yaml", format!("{{name: a, model: s/{model}}}"));
        fixture.reload_config(&build_config(price)).await;
        let (text, cost) = ask_agent(&fixture.client).await;
        assert_eq!((&*text, cost.as_f64()), (expected_text, Some(price.into())));
    }

    for (config, expected_message) in [
        ("providers: [", "runlog.yaml"),
        ("agents: [missing.yaml]", "missing.yaml"),
        ("providers: {s: {api: scripted, script: missing.yaml}}", "providers.s"),
        ("schedules: {s: {agent: a}}", "schedules.s"),
        (
            "webhooks: {w: {url: 'http://127.0.0.1:1', types: [aaa.run.complete], secret_env: S}}",
            "did you mean",
        ),
        ("auth: {keys: {k: {key_env: K, tenant: t, scopes: [run]}}}", "needs a restart"),
    ] {
        environment.write_file("runlog.yaml", config);
        let report = fixture.server.reload().await;
        assert!(report.contains("refused") && report.contains(expected_message), "{report}");
    }
    std::fs::remove_file(environment.resolve_path("runlog.yaml")).unwrap();
    assert!(fixture.server.reload().await.contains("refused"));
    assert_eq!(ask_agent(&fixture.client).await.0, "second");

    // A command compares its file with the one that the server has in force.
    fixture.reload_config(&build_config(3)).await;
    environment.get_stdout(&["run", "a", "Go."]).await;
}

#[tokio::test]
async fn an_mcp_server_restarts_only_if_its_entry_changes() {
    let fixture = Fixture::new().await;
    let build_config = |value: &str| json!({"mcp": {"mock": {"command": [get_program_path("mock_mcp")], "env": {"VALUE": value}}}});
    let get_pid = async || {
        let run = fixture.start_tool_call("inspect").await;
        wait_for_events(&run, "aaa.tool.completed", 1).await[0]["result"]["pid"].to_string()
    };
    fixture.reload_config(&build_config("1")).await;
    let first_pid = get_pid().await;
    assert!(is_running(&first_pid), "{first_pid}");
    fixture.reload_config(&build_config("1")).await;
    assert_eq!(get_pid().await, first_pid);

    let hanging_run = fixture.start_tool_call("hang").await;
    wait_for_events(&hanging_run, "aaa.tool.started", 1).await;
    get_pid().await;
    fixture.reload_config(&build_config("2")).await;
    let second_pid = get_pid().await;
    assert!(second_pid != first_pid && is_running(&first_pid));
    assert_eq!(read_event_types(&hanging_run).await.last().unwrap(), "tool.started");
    hanging_run.cancel("").await.unwrap();
    fixture.reload_config(&json!({})).await;
    wait_until("the MCP servers to stop", async || {
        (!is_running(&first_pid) && !is_running(&second_pid)).then_some(())
    })
    .await;
}
