//! Protocol revisions, servers and tools that are unusable, and changes to the tool list.

use std::process::Stdio;

use runlog_sdk::{Tool, Worker, v1};
use runlog_tests::{
    mock_model,
    mocks::mcp::{CLIENT_SECRET, HttpMcpServer, MESSAGE_LOG_FILE, define_tool},
    process::{Process, get_program_path},
    wait_for_events, wait_until,
};
use serde_json::{Value, json};

use crate::mcp::{
    build_http_config, create_environment, filter_calls,
    fixture::{CURRENT_REVISION, EARLIER_REVISION, Fixture, assert_rejected, configure_stdio},
    read_message_log,
};

/// Configures a stdio mock that also has `tools`, whose results contain `label`.
fn configure_tools(label: &str, tools: &[Value]) -> Value {
    configure_stdio(json!({"MOCK_LABEL": label, "MOCK_TOOLS": json!(tools).to_string()}))
}

/// A stdio mock that fails to start until the file `ready` exists.
fn configure_delayed_server() -> Value {
    let script = "test -e ready && exec \"$0\"; echo not ready >&2";
    json!({"command": ["sh", "-c", script, get_program_path("mock_mcp")]})
}

#[tokio::test]
async fn m11_every_protocol_revision_works_on_both_transports() {
    let (mut servers, mut mocks) = (json!({}), Vec::new());
    for revision in [CURRENT_REVISION, "2025-11-25", EARLIER_REVISION, "2025-03-26", "2024-11-05"] {
        let mock = HttpMcpServer::start(revision).await;
        servers[format!("http-{revision}")] = build_http_config(&mock);
        servers[format!("stdio-{revision}")] = configure_stdio(json!({"MOCK_REVISION": revision}));
        mocks.push(mock);
    }
    servers["strict"] = configure_stdio(json!({"MOCK_STRICT": "1"}));
    for (name, server) in servers.as_object_mut().unwrap() {
        server["prefix"] = format!("{name}_").into();
    }
    let fixture = Fixture::start(json!({"mcp": servers})).await;
    for name in servers.as_object().unwrap().keys() {
        let arguments = json!({"in_two_rounds": name.ends_with(CURRENT_REVISION),
                               "result": {"content": [{"type": "text", "text": name}]}});
        assert_eq!(&fixture.call_tool(&format!("{name}_respond"), arguments).await.unwrap(), name);
    }
}

#[tokio::test]
async fn m12_an_unusable_tool_affects_only_the_runs_that_name_it() {
    let define_dangling_ref_tool =
        |name| json!({"name": name, "inputSchema": {"$ref": "#/$defs/missing"}});
    let tools = [
        define_dangling_ref_tool("dangling"),
        define_dangling_ref_tool("repaired"),
        json!({"name": "no_schema"}),
        json!({"inputSchema": {}}),
        json!({"name": "huge", "inputSchema": {}, "description": "x".repeat(70_000)}),
        define_tool(&"n".repeat(300)),
        define_tool("files/read"),
        define_tool("a/b"),
        define_tool("a_b"),
    ];
    let policy = json!({"repaired": {"parameters": {"type": "object"}}});
    let config = json!({"mcp": {"m": configure_tools("m", &tools)}, "tools": policy});
    let fixture = Fixture::start(config).await;
    for (tool, expected) in [("files_read", "files/read"), ("a_b", "a_b"), ("repaired", "repaired")]
    {
        assert_eq!(fixture.call_tool(tool, json!({})).await.unwrap(), format!("{expected} at m"));
    }
    for (tool, expected) in
        [("dangling", "missing"), ("no_schema", "inputSchema"), ("huge", "over the limit")]
    {
        assert_rejected(fixture.call_tool(tool, json!({})).await, expected);
    }
}

#[tokio::test]
async fn m12_an_unavailable_server_affects_only_the_runs_that_need_it() {
    let mock = HttpMcpServer::start(EARLIER_REVISION).await;
    let cases = [
        (json!({"command": ["./missing"]}), "cannot start"),
        (json!({"command": ["sh", "-c", "echo no token >&2; exit 1"]}), "no token"),
        (json!({"command": ["sleep", "600"], "startup_timeout_s": 0.2}), "startup_timeout_s"),
        (json!({"command": [get_program_path("mock_mcp")], "only": ["x"]}), "not in the tool list"),
        (json!({"url": mock.url(), "api_key_env": "WRONG"}), "[redacted]"),
        (json!({"url": mock.url(), "api_key_env": "UNSET"}), "UNSET is not set"),
    ];
    let hanging_server =
        json!({"command": ["sleep", "600"], "startup_timeout_s": 600, "prefix": "hung_"});
    let mut servers = json!({"good": configure_stdio(json!({})), "hung": hanging_server});
    for (index, (server, _)) in cases.iter().enumerate() {
        servers[format!("s{index}")] = server.clone();
        servers[format!("s{index}")]["prefix"] = format!("s{index}_").into();
    }
    let fixture = Fixture::start(json!({"mcp": servers})).await;
    assert_eq!(fixture.call_tool("write", json!({})).await.unwrap(), "Done.");
    for (index, (_, expected)) in cases.iter().enumerate() {
        let outcome = fixture.call_tool(&format!("s{index}_x"), json!({})).await;
        assert_rejected(outcome.clone(), &format!("mcp.s{index}"));
        assert_rejected(outcome, expected);
    }
    let log = std::fs::read_to_string(&fixture.server.log_path).unwrap();
    assert!(log.contains("no token") && !log.contains("wrong-secret"), "{log}");
}

#[tokio::test]
async fn m12_unresponsive_server_does_not_block_other_tools() {
    let hanging_server = json!({"command": ["sleep", "600"], "startup_timeout_s": 600});
    let servers = json!({"good": configure_stdio(json!({})), "hung": hanging_server});
    let fixture = Fixture::start(json!({"mcp": servers, "tools": {"echo": {"command": ["cat"]}}}));
    let fixture = fixture.await;
    let declaration = v1::ToolDeclaration { name: "remote".into(), ..Default::default() };
    let tool = Tool::raw(declaration, async |arguments, _| Ok(arguments));
    let _worker = Worker::new(fixture.client.clone()).tool(tool).start().await.unwrap();
    for (tool, expected) in [("write", "Done."), ("echo", "{}"), ("remote", "{}")] {
        assert_eq!(fixture.call_tool(tool, json!({})).await.unwrap(), expected);
    }
}

#[tokio::test]
async fn m12_a_server_is_used_once_it_is_available_and_a_call_waits_for_it() {
    let policy = json!({"write": {"requires_approval": true}});
    let config = json!({"mcp": {"m": configure_delayed_server()}, "tools": policy});
    let mut fixture = Fixture::start(config).await;
    assert_rejected(fixture.call_tool("write", json!({})).await, "not ready");
    let ready_file = fixture.environment.write_file("ready", "");
    let run = fixture.start_run(json!([[["write", {}]]])).await.unwrap();
    let approval = wait_for_events(&run, "aaa.approval.requested", 1).await.remove(0);

    std::fs::remove_file(&ready_file).unwrap();
    fixture.server.restart().await;
    run.approve(approval["call_id"].as_str().unwrap()).await.unwrap();
    fixture.environment.write_file("ready", "");
    assert_eq!(mock_model::get_tool_results(&run).await, ["Done."]);
    fixture.verify_store().await;
}

#[tokio::test]
async fn m12_the_tool_list_follows_notifications_while_a_call_is_in_flight() {
    for revision in [CURRENT_REVISION, EARLIER_REVISION] {
        let server = configure_stdio(json!({"MOCK_REVISION": revision, "MOCK_LABEL": "m"}));
        let fixture = Fixture::start(json!({"mcp": {"m": server}})).await;
        let in_flight_run = fixture.start_run(json!([[["read", {"n": 0}]]])).await.unwrap();
        wait_for_events(&in_flight_run, "aaa.tool.started", 1).await;
        for tools in [vec![define_tool("added")], vec![]] {
            fixture.call_tool("set_tools", json!({"tools": tools})).await.unwrap();
            // Unlike a start or ListTools, ListQueues does not ask the server for its tools.
            wait_until("the new list", async || {
                let response =
                    fixture.client.engine().list_queues(v1::ListQueuesRequest::default()).await;
                let queues = response.unwrap().into_inner().queues;
                let has_tool = queues.iter().any(|queue| queue.name == "added");
                (has_tool != tools.is_empty()).then_some(())
            })
            .await;
            match (fixture.call_tool("added", json!({})).await, tools.is_empty()) {
                (outcome, true) => assert_rejected(outcome, "there is no tool"),
                (outcome, false) => assert_eq!(outcome.unwrap(), "added at m"),
            }
        }
        fixture.call_tool("read", json!({"n": 1})).await.unwrap();
        assert_eq!(mock_model::get_tool_results(&in_flight_run).await, ["Done."]);
        assert_eq!(filter_calls(&read_message_log(&fixture.environment), "read").len(), 2);
        fixture.verify_store().await;
    }
}

#[tokio::test]
async fn m12_a_start_finds_a_tool_that_was_added_without_a_notification() {
    let mock = HttpMcpServer::start(EARLIER_REVISION).await;
    let fixture = Fixture::start(json!({"mcp": {"m": build_http_config(&mock)}})).await;
    fixture.call_tool("set_tools", json!({"tools": [define_tool("added")]})).await.unwrap();
    assert_eq!(fixture.call_tool("added", json!({})).await.unwrap(), "added at ");
}

#[tokio::test]
async fn m12_a_command_without_a_server_starts_only_the_mcp_servers_that_it_needs() {
    let unused_server = json!({"command": ["touch", "started"], "prefix": "unused_"});
    let servers = json!({"m": configure_stdio(json!({})), "unused": unused_server});
    let environment = create_environment(json!({"mcp": servers}), &["write"]);
    assert_eq!(environment.get_stdout(&["run", "a", "Go."]).await.trim(), "Done.");
    assert!(!environment.resolve_path("started").exists());
}

#[tokio::test]
async fn m12_a_resumed_run_starts_the_mcp_server_of_its_queued_call() {
    let policy = json!({"write": {"requires_approval": true}});
    let environment = create_environment(
        json!({"mcp": {"m": configure_stdio(json!({}))}, "tools": policy}),
        &["write"],
    );
    let mut command = environment.build_command(&["run", "a", "Go.", "--id", "r"]);
    let mut first_process = Process::spawn(command.stderr(Stdio::null()));
    wait_until("the MCP server", async || {
        environment.resolve_path(MESSAGE_LOG_FILE).exists().then_some(())
    })
    .await;
    let approval: Value = wait_until("the approval", async || {
        serde_json::from_str(&environment.get_stdout(&["approvals", "--json"]).await).ok()
    })
    .await;
    first_process.kill().await;
    environment.get_stdout(&["approve", "r", approval["call_id"].as_str().unwrap()]).await;
    assert_eq!(environment.get_stdout(&["wait", "r"]).await.trim(), "Done.");
}

#[tokio::test]
async fn m13_a_prefix_separates_equal_names_and_a_conflict_affects_only_that_name() {
    let search_tools = [define_tool("search")];
    let [mut server_a, mut server_b, mut server_c, mut server_d] =
        ["a", "b", "c", "d"].map(|label| configure_tools(label, &search_tools));
    (server_a["prefix"], server_b["prefix"]) = ("a_".into(), "b_".into());
    (server_b["only"], server_b["tenants"]) = (json!(["search"]), json!(["acme"]));
    (server_c["only"], server_d["only"]) = (json!(["search", "write"]), json!(["search"]));
    let fixture = Fixture::start(
        json!({"mcp": {"a": server_a, "b": server_b, "c": server_c, "d": server_d}}),
    )
    .await;
    fixture.list_tools().await;
    assert_eq!(fixture.call_tool("a_search", json!({})).await.unwrap(), "search at a");
    assert_eq!(fixture.call_tool("write", json!({})).await.unwrap(), "Done.");
    assert_rejected(fixture.call_tool("search", json!({})).await, "mcp.c and mcp.d both provide");
    assert_rejected(fixture.call_tool("b_search", json!({})).await, "there is no tool");

    let acme_client = fixture.client.for_tenant("acme");
    let _model_worker = Worker::new(acme_client.clone())
        .provider(mock_model::create_provider())
        .start()
        .await
        .unwrap();
    let run = mock_model::start_run(&acme_client, &["b_search"], json!([[["b_search", {}]]])).await;
    assert_eq!(mock_model::get_tool_results(&run).await, ["search at b"]);
}

fn configure_oauth(mock: &HttpMcpServer, issuer: &str, secret_variable: &str) -> Value {
    let oauth = json!({"issuer": issuer, "client_id": "runlog", "scopes": ["read", "write"],
                       "client_secret_env": secret_variable});
    json!({"mcp": {"m": {"url": mock.url(), "oauth": oauth}}})
}

#[tokio::test]
async fn an_oauth_token_is_reused_until_it_is_revoked_or_expires() {
    for revision in [CURRENT_REVISION, EARLIER_REVISION] {
        let mock = HttpMcpServer::start(revision).await;
        let fixture = Fixture::start(configure_oauth(&mock, mock.issuer(), "SECRET")).await;
        let call_write = async || fixture.call_tool("write", json!({})).await.unwrap();
        assert_eq!([call_write().await, call_write().await], ["Done."; 2]);
        let expected = json!([{"grant_type": "client_credentials", "client_id": "runlog",
            "client_secret": CLIENT_SECRET, "scope": "read write", "resource": mock.url()}]);
        assert_eq!(json!(mock.token_requests()), expected);

        mock.revoke_token(3);
        assert_eq!(call_write().await, "Done.");
        assert_eq!(filter_calls(&mock.messages(), "write").len(), 3);

        // The mock would still accept the token, so only the client's clock can cause a request.
        let token_count = mock.token_requests().len();
        wait_until("a new token", async || {
            assert_eq!(call_write().await, "Done.");
            (mock.token_requests().len() > token_count).then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn the_client_secret_goes_only_to_the_configured_issuer_and_into_no_error() {
    let mock = HttpMcpServer::start(EARLIER_REVISION).await;
    let other_issuer = format!("{}/other", mock.issuer());
    let fixture = Fixture::start(configure_oauth(&mock, &other_issuer, "SECRET")).await;
    assert_rejected(fixture.call_tool("write", json!({})).await, "issuer");
    assert_eq!(mock.token_requests().len(), 0);

    let fixture = Fixture::start(configure_oauth(&mock, mock.issuer(), "WRONG")).await;
    assert_rejected(fixture.call_tool("write", json!({})).await, "invalid_client: [redacted]");
}

#[tokio::test]
async fn runlog_tools_lists_sources_policies_and_problems() {
    let mut server = configure_tools("m", &[define_tool("drop-table")]);
    server["only"] = json!(["drop-table", "read", "missing"]);
    let mut delayed_server = configure_delayed_server();
    delayed_server["prefix"] = "late_".into();
    let tools = json!({
        "echo": {"command": ["cat"], "requires_approval": true},
        "private": {"command": ["cat"], "tenants": ["acme"]},
        "drop_table": {"requires_approval": true},
    });
    let environment = create_environment(
        json!({"mcp": {"m": server, "late": delayed_server}, "tools": tools}),
        &[],
    );
    let output = environment.get_stdout(&["tools", "--json"]).await;
    let rows = output.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let expected = [
        ("late_*", json!(["mcp", "late", null, null]), Some("not ready")),
        ("drop-table", json!(["mcp", "m", "at_most_once", false]), None),
        ("drop_table", json!([null, null, null, null]), Some("the nearest is \"drop-table\"")),
        ("echo", json!(["command", null, "at_most_once", true]), None),
        ("missing", json!(["mcp", "m", null, null]), Some("not in the tool list")),
        ("private", json!(["command", null, "at_most_once", false]), Some("`tenants`")),
        ("read", json!(["mcp", "m", "at_least_once", false]), None),
    ];
    assert_eq!(rows.clone().count(), expected.len(), "{output}");
    for (row, (name, fields, problem)) in rows.zip(expected) {
        let (delivery, approval) =
            (&row["policy"]["delivery"], &row["policy"]["requires_approval"]);
        assert_eq!(row["name"], name);
        assert_eq!(json!([row["source"], row["mcp_server"], delivery, approval]), fields, "{row}");
        assert_eq!(row["available"], problem.is_none(), "{row}");
        assert!(
            problem.is_none_or(|text| row["problem"].as_str().unwrap().contains(text)),
            "{row}"
        );
    }
    let table = environment.get_stdout(&["tools"]).await;
    assert!(table.contains("at_most_once, requires_approval"), "{table}");
    assert!(table.contains("at_most_once, sequential"), "{table}");
}

#[tokio::test]
async fn the_tool_list_is_paged_and_shows_whether_a_worker_is_connected() {
    let names = Vec::from_iter((0..450).map(|index| format!("t{index:03}")));
    let mcp_tools = Vec::from_iter(names.iter().step_by(2).map(|name| define_tool(name)));
    let fixture = Fixture::start(json!({"mcp": {"m": configure_tools("m", &mcp_tools)}})).await;
    let worker = names.iter().skip(1).step_by(2).fold(
        Worker::new(fixture.client.clone()),
        |builder, name| {
            let declaration = v1::ToolDeclaration { name: name.clone(), ..Default::default() };
            builder.tool(Tool::raw(declaration, async |arguments, _| Ok(arguments)))
        },
    );
    let worker = worker.start().await.unwrap();
    let mut tools = fixture.list_tools().await;
    tools.retain(|tool| tool.name.starts_with('t'));
    assert_eq!(Vec::from_iter(tools.iter().map(|tool| tool.name.clone())), names);
    assert!(tools.iter().all(|tool| tool.available));
    drop(worker);
    wait_until("the worker to disconnect", async || {
        let tools = fixture.list_tools().await;
        tools.iter().all(|tool| tool.available == (tool.source != "worker")).then_some(())
    })
    .await;
}
