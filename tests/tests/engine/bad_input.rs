//! Invalid input returns an error with its cause and location, and changes no state.

use futures::TryStreamExt;
use runlog_sdk::{Worker, v1};
use runlog_tests::mock_model;

use crate::engine::{CallLog, Fixture, create_echo_tool};

fn assert_error_contains(error: impl std::fmt::Display, expected_substrings: &[&str]) {
    let message = error.to_string();
    assert!(
        expected_substrings.iter().all(|substring| message.contains(substring)),
        "{message:?} lacks one of {expected_substrings:?}"
    );
}

#[tokio::test]
async fn malformed_agent_file_is_rejected() {
    let fixture = Fixture::new().await;
    for (file, expected_substrings) in [
        ("name: a\nmodel: p/m\nmax_turn: 3\n", &["max_turn", "line 3"][..]),
        ("name: a\ntools: [one\n", &["line 2"]),
        ("model: p/m\n", &["name"]),
        ("name: a b\n", &["name", "\"a b\""]),
        ("name: a\nalgorithm: magic\n", &["magic", "tool_loop"]),
        ("name: a\nmodel: small\n", &["provider/model"]),
        ("name: a\nmax_turns: 0\n", &["line 2"]),
        ("name: a\nbudget:\n  max_cost: -1\n", &["-1", "line 3"]),
        ("name: a\nbudget: {deadline_s: 0}\n", &["deadline_s"]),
        (&format!("name: a\nsystem: {}", "x".repeat(2 << 20)), &["limit of 1048576"]),
    ] {
        assert_error_contains(
            fixture.client.put_agent(file).await.unwrap_err(),
            expected_substrings,
        );
    }
    assert!(fixture.client.agents().try_next().await.unwrap().is_none());
    fixture
        .client
        .put_agent("\u{feff}name: a\r\n\r\nsystem: |\r\n  one\r\n  two\r\n")
        .await
        .unwrap();
    assert_eq!(
        fixture.client.agent("a").await.unwrap().definition,
        r#"{"name":"a","system":"one\ntwo\n"}"#
    );
}

#[tokio::test]
async fn invalid_start_request_creates_no_run() {
    let fixture = Fixture::new().await;
    fixture.client.put_agent(mock_model::build_agent_definition(&[])).await.unwrap();
    let build_valid_request =
        || v1::StartRunRequest { agent: "pseudo".into(), ..Default::default() };
    let build_inline_request = |tools| v1::StartRunRequest {
        definition: mock_model::build_agent_definition(tools),
        ..Default::default()
    };
    let deeply_nested_json = format!(r#"{{"a":{}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
    for (request, expected_substrings) in [
        (
            v1::StartRunRequest { agent: "nobody".into(), ..build_valid_request() },
            &["no agent \"nobody\""][..],
        ),
        (
            v1::StartRunRequest { input: "{\n\"task\": oops}".into(), ..build_valid_request() },
            &["input", "line 2"],
        ),
        (
            v1::StartRunRequest { input: "[]".into(), ..build_valid_request() },
            &["input", "not a JSON object"],
        ),
        (
            v1::StartRunRequest { input: deeply_nested_json, ..build_valid_request() },
            &["100001 levels", "limit of 100"],
        ),
        (v1::StartRunRequest { input: " ".repeat(5 << 20), ..build_valid_request() }, &["4194304"]),
        (v1::StartRunRequest { run_id: "a/b\n".into(), ..build_valid_request() }, &["run id"]),
        (
            v1::StartRunRequest { model: "typo/m".into(), ..build_valid_request() },
            &["no provider \"typo\""],
        ),
        (
            v1::StartRunRequest { meta: r#"{"a":{}}"#.into(), ..build_valid_request() },
            &["meta", "\"a\""],
        ),
        (
            v1::StartRunRequest { parent_run_id: "gone".into(), ..build_valid_request() },
            &["no run \"gone\""],
        ),
        (v1::StartRunRequest { payload_id: "spent".into(), ..build_valid_request() }, &["spent"]),
        (build_inline_request(&["missing"]), &["no tool \"missing\""]),
    ] {
        assert_error_contains(
            fixture.client.engine().start_run(request).await.unwrap_err().message(),
            expected_substrings,
        );
    }
    assert!(fixture.client.runs(Default::default()).try_next().await.unwrap().is_none());
}

#[tokio::test]
async fn a_worker_cannot_shadow_the_servers_tools_or_declare_a_broken_schema() {
    let fixture = Fixture::with_config("tools: {own: {command: [cat]}}", |worker| worker).await;
    let get_start_error =
        async |tool| Worker::new(fixture.client.clone()).tool(tool).start().await.err().unwrap();
    assert_error_contains(
        get_start_error(create_echo_tool("own", &CallLog::default())).await,
        &["\"own\" is the server's own tool"],
    );
    for parameters in [r#"{"type":"nonsense"}"#, r#"{"$ref":"file:///etc/hostname"}"#] {
        let declaration = v1::ToolDeclaration {
            parameters: parameters.into(),
            ..crate::engine::build_declaration("broken")
        };
        let tool = runlog_sdk::Tool::raw(declaration, |arguments, _| async { Ok(arguments) });
        assert_error_contains(get_start_error(tool).await, &["parameters of tool \"broken\""]);
    }
}
