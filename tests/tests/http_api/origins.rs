//! Tests CORS and the key `http`.

use reqwest::Method;
use serde_json::json;

use super::{Fixture, build_get, build_request, build_rpc, fetch_status, send_request};

const ORIGIN: &str = "https://app.example.com";

#[tokio::test]
async fn only_a_listed_origin_passes_cors_until_a_reload_removes_it() {
    let fixture = Fixture::new(json!({"http": {"allowed_origins": [ORIGIN]}})).await;
    let server = &fixture.server;
    let build_preflight = |path: &str| {
        build_request(Method::OPTIONS, &server.url, path)
            .header("access-control-request-method", "POST")
            .header("access-control-request-headers", "authorization,content-type")
    };
    for path in ["v1/StartRun", "v1/runs/r/events", "v1/agents/pseudo/chat", "mcp"] {
        let response = send_request(build_preflight(path).header("origin", ORIGIN)).await;
        assert_eq!(response.status(), 204, "{path}");
        assert_eq!(response.headers()["access-control-allow-origin"], ORIGIN);
        assert_eq!(
            response.headers()["access-control-allow-headers"],
            "authorization,content-type"
        );
    }
    let build_call =
        || build_rpc(server, "ListRuns", &json!({})).header("sec-fetch-site", "cross-site");
    for (request, expected_status) in
        [(build_call(), 200), (build_get(server, "v1/runs/r/events"), 404)]
    {
        let response = send_request(request.header("origin", ORIGIN)).await;
        assert_eq!(response.status(), expected_status);
        assert_eq!(response.headers()["access-control-allow-origin"], ORIGIN);
        assert_eq!(response.headers()["vary"], "origin");
    }
    for origin in [
        "http://app.example.com",
        "https://app.example.com.example",
        "https://app.example.com:8443",
        "null",
    ] {
        for request in
            [build_preflight("v1/StartRun"), build_call(), build_get(server, "v1/runs/r/events")]
        {
            let response = send_request(request.header("origin", origin)).await;
            assert_eq!(response.status(), 403, "{origin}");
            assert!(!response.headers().contains_key("access-control-allow-origin"));
        }
    }
    let rebound_call = build_call().header("origin", ORIGIN).header("host", "rebound.example");
    assert_eq!(fetch_status(rebound_call).await, 403);
    assert_eq!(
        fetch_status(build_get(server, "").header("sec-fetch-site", "cross-site")).await,
        200
    );

    for (config, expected_report, expected_status) in [
        (json!({"allowed_origins": ["*"]}), "\"*\" is not an origin", 200),
        (json!({"allowed_origins": ["https://*.example.com"]}), "is not an origin", 200),
        (
            json!({"allowed_origins": ["https://App.example.com:443/"]}),
            "as \"https://app.example.com\"",
            200,
        ),
        (
            json!({"mcp_agents": {"a": {"input_schema": {"type": "array"}}}}),
            "`type` must be `object`",
            200,
        ),
        (json!({}), "reloaded", 403),
    ] {
        fixture.environment.write_file("runlog.yaml", json!({"http": config}).to_string());
        let report = server.reload().await;
        assert!(report.contains(expected_report), "{report}");
        assert_eq!(fetch_status(build_call().header("origin", ORIGIN)).await, expected_status);
    }
}
