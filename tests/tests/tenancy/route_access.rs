//! Calls every HTTP route that is not an RPC with no credential, with each wrong scope, as another
//! user and as another tenant. `rpc_access` has the RPCs.

use std::collections::BTreeSet;

use reqwest::RequestBuilder;
use runlog_proto::transcode::find_method;
use runlog_sdk::v1;
use runlog_tests::{Server, read_log, wait_for_events, wait_until, with_timeout};
use serde_json::{Value, json};

use crate::{
    http_api::{
        build_get, build_post, build_rpc, fetch_json, fetch_status,
        mcp_client::{build_session_call, build_session_cancel, build_task_request},
        send_request,
    },
    tenancy::{Fixture, TENANT_SCOPES, start_worker_and_put_agent},
};

/// The prefix of the ids of ann's resources.
const OWNER_MARKER: &str = "anns";
const QUESTION_TASK: &str = r#"[[["ask_user", {"question": "anns question"}]]]"#;

/// An HTTP status, and a substring of the body.
type ExpectedResponse = (u16, &'static str);

/// Takes the prefix of the id of a run, a chat or an agent.
type BuildRequest = Box<dyn Fn(&Server, &str) -> RequestBuilder>;

struct RouteCase {
    /// As in the OpenAPI document.
    path: &'static str,
    /// The scopes of which each alone suffices.
    scopes: &'static [&'static str],
    other_user: ExpectedResponse,
    other_tenant: ExpectedResponse,
    owner: ExpectedResponse,
    build_request: BuildRequest,
}

fn build_chat_post(server: &Server, chat_id: &str) -> RequestBuilder {
    let message =
        json!({"id": "anns-message", "role": "user", "parts": [{"type": "text", "text": "[]"}]});
    build_post(server, "v1/agents/pseudo/chat").json(&json!({"id": chat_id, "messages": [message]}))
}

fn build_task_case(method: &'static str, params: Value, owner_text: &'static str) -> RouteCase {
    RouteCase {
        path: "/mcp",
        scopes: &[],
        other_user: (200, "-32602"),
        other_tenant: (200, "-32602"),
        owner: (200, owner_text),
        build_request: Box::new(move |server, id| {
            let mut params = params.clone();
            params["taskId"] = format!("{id}-run").into();
            build_task_request(server, method, params)
        }),
    }
}

/// Lists the cases in an order in which the owner can make each request.
fn list_route_cases(question_key: &str) -> Vec<RouteCase> {
    let responses = json!({"inputResponses": {question_key: {"action": "decline"}}});
    vec![
        build_task_case("tasks/get", json!({}), "anns question"),
        build_task_case("tasks/update", responses, "complete"),
        build_task_case("tasks/cancel", json!({}), "complete"),
        RouteCase {
            path: "/mcp",
            scopes: &[],
            other_user: (200, "anns-agent"),
            other_tenant: (200, r#""tools":[{"name":"pseudo""#),
            owner: (200, "anns-agent"),
            build_request: Box::new(|server, _| {
                build_task_request(server, "tools/list", json!({}))
            }),
        },
        RouteCase {
            path: "/mcp",
            scopes: &[],
            other_user: (200, "taskId"),
            other_tenant: (200, "-32602"),
            owner: (200, "taskId"),
            build_request: Box::new(|server, id| {
                let params = json!({"name": format!("{id}-agent"), "arguments": {"task": "[]"}});
                build_task_request(server, "tools/call", params)
            }),
        },
        RouteCase {
            path: "/v1/runs/{id}/events",
            scopes: &["read"],
            other_user: (404, "NOT_FOUND"),
            other_tenant: (404, "NOT_FOUND"),
            owner: (200, "anns question"),
            build_request: Box::new(|server, id| {
                build_get(server, &format!("v1/runs/{id}-run/events"))
            }),
        },
        RouteCase {
            path: "/v1/agents/{name}/chat/{id}",
            scopes: &["read", "chat"],
            other_user: (200, r#""messages":[]"#),
            other_tenant: (200, r#""messages":[]"#),
            owner: (200, r#""role":"user""#),
            build_request: Box::new(|server, id| {
                build_get(server, &format!("v1/agents/pseudo/chat/{id}-chat"))
            }),
        },
        RouteCase {
            path: "/v1/agents/{name}/chat/{id}/stream",
            scopes: &["read", "chat"],
            other_user: (204, ""),
            other_tenant: (204, ""),
            owner: (200, "text-delta"),
            build_request: Box::new(|server, id| {
                build_get(server, &format!("v1/agents/pseudo/chat/{id}-chat/stream"))
            }),
        },
        RouteCase {
            path: "/v1/agents/{name}/chat/{id}/cancel",
            scopes: &["chat"],
            other_user: (404, "NOT_FOUND"),
            other_tenant: (404, "NOT_FOUND"),
            owner: (204, ""),
            build_request: Box::new(|server, id| {
                build_post(server, &format!("v1/agents/pseudo/chat/{id}-chat/cancel"))
                    .json(&json!({"messageId": format!("{id}-chat:t0")}))
            }),
        },
        // Another tenant gets its own chat with that id.
        RouteCase {
            path: "/v1/agents/{name}/chat",
            scopes: &["chat"],
            other_user: (409, "RUN_EXISTS"),
            other_tenant: (200, "text-delta"),
            owner: (200, "text-delta"),
            build_request: Box::new(|server, id| build_chat_post(server, &format!("{id}-chat"))),
        },
    ]
}

async fn fetch_text(request: RequestBuilder) -> (u16, String) {
    let response = send_request(request).await;
    (response.status().as_u16(), with_timeout("the body", response.text()).await.unwrap())
}

#[tokio::test]
async fn each_route_rejects_unauthorized_callers() {
    let fixture =
        Fixture::new(json!({"http": {"mcp_agents": {"pseudo": {}, "anns-agent": {}}}})).await;
    let (server, acme, ann) =
        (&fixture.server, fixture.create_client("acme"), fixture.create_client("ann"));
    let _workers = (
        start_worker_and_put_agent(&acme).await,
        start_worker_and_put_agent(&fixture.create_client("globex")).await,
    );
    let agent =
        json!({"name": "anns-agent", "model": runlog_tests::mock_model::MODEL, "ask_user": true});
    acme.put_agent(agent.to_string()).await.unwrap();
    let run = ann.start("anns-agent").id("anns-run").task(QUESTION_TASK).await.unwrap();
    let questions = wait_for_events(&run, "runlog.question.asked", 1).await;
    let cases =
        list_route_cases(&format!("anns-run/{}", questions[0]["call_id"].as_str().unwrap()));
    fetch_text(build_chat_post(server, "anns-chat").bearer_auth("ann")).await;
    let read_logs = async || (read_log(&run).await, read_log(&ann.run("anns-chat")).await);
    wait_for_events(&ann.run("anns-chat"), "aaa.session.reply", 1).await;
    let original_logs = read_logs().await;

    let document = fetch_json(build_get(server, "v1/openapi.json")).await;
    let paths = document["paths"].as_object().unwrap().keys().map(String::as_str);
    let paths = paths.filter(|path| find_method(path.trim_start_matches("/v1/")).is_none());
    assert_eq!(
        BTreeSet::from_iter(paths.chain(["/mcp"])),
        cases.iter().map(|case| case.path).collect()
    );

    for RouteCase { path, scopes, other_user, other_tenant, owner, build_request } in &cases {
        let build_owned_request = || build_request(server, OWNER_MARKER);
        assert_eq!(fetch_status(build_owned_request()).await, 401, "{path}");
        assert_eq!(fetch_status(build_owned_request().bearer_auth("unknown")).await, 401, "{path}");
        for key in TENANT_SCOPES.split(' ') {
            let status = fetch_status(build_owned_request().bearer_auth(key)).await;
            let expected_status = if scopes.contains(&key) { owner.0 } else { 403 };
            assert_eq!(status, expected_status, "{path} with {key}");
        }
        for (key, header, value) in
            [("bob", "runlog-user", "ann"), ("globex", "runlog-tenant", "acme")]
        {
            let request = build_owned_request().bearer_auth(key).header(header, value);
            assert_eq!(fetch_status(request).await, 403, "{path} by {key}");
        }
        let chat_user = if scopes.contains(&"chat") { other_user } else { &(403, "DENIED") };
        for (key, (expected_status, expected_text)) in
            [("bob", other_user), ("bob-chat", chat_user), ("globex", other_tenant)]
        {
            let (status, text) = fetch_text(build_owned_request().bearer_auth(key)).await;
            assert!(
                status == *expected_status && text.contains(expected_text),
                "{path} by {key}: {status} {text}"
            );
            assert!(!text.contains("anns question"), "{path} by {key}: {text}");
        }
    }
    assert_eq!(read_logs().await, original_logs);
    for RouteCase { path, owner: (expected_status, expected_text), build_request, .. } in &cases {
        let (status, text) =
            fetch_text(build_request(server, OWNER_MARKER).bearer_auth("ann")).await;
        assert!(
            status == *expected_status && text.contains(expected_text),
            "{path}: {status} {text}"
        );
    }

    // Only the owner can cancel a request, even if another caller has the session's id.
    let call = build_session_call(server, "session", r#"[[["gated", {}]]]"#).bearer_auth("ann");
    let _response = send_request(call).await;
    let run_id = wait_until("the approval", async || {
        let response = ann.engine().list_approvals(v1::ListApprovalsRequest::default()).await;
        response.unwrap().into_inner().approvals.pop().map(|approval| approval.run_id)
    })
    .await;
    for (key, expected_status) in [("bob", "running"), ("globex", "running"), ("ann", "cancelled")]
    {
        assert_eq!(
            fetch_status(build_session_cancel(server, "session").bearer_auth(key)).await,
            202
        );
        let request = build_rpc(server, "GetRun", &json!({"run_id": run_id})).bearer_auth("ann");
        assert_eq!(fetch_json(request).await["run"]["status"], expected_status, "{key}");
    }
}
