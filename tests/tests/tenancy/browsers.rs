//! Tests what protects a browser's user: where a credential is accepted, the refusal of cross-site
//! requests, and the console's security policy.

use std::path::Path;

use prost::Message;
use reqwest::StatusCode;
use runlog_sdk::v1;
use runlog_tests::TestEnvironment;
use serde_json::json;

use crate::{
    http_api::{build_get, build_post, build_rpc, fetch_json, fetch_status},
    tenancy::{Fixture, start_gated_run, start_worker_and_put_agent},
};

fn create_http_builder() -> reqwest::ClientBuilder {
    reqwest::Client::builder().no_proxy()
}

#[tokio::test]
async fn authentication_requires_a_known_key_in_a_header() {
    let Fixture { server, environment: _environment } = Fixture::new(json!({})).await;
    let build_caller_request = || build_rpc(&server, "GetCaller", &json!({}));
    assert_eq!(fetch_status(build_get(&server, "")).await, 200);
    let response = build_caller_request().send().await.unwrap();
    assert_eq!(response.status(), StatusCode::UNAUTHORIZED);
    assert_eq!(response.headers()["www-authenticate"], "Bearer");
    assert_eq!(fetch_status(build_caller_request().bearer_auth("unknown")).await, 401);
    assert_eq!(fetch_status(build_caller_request().header("cookie", "token=ann")).await, 401);
    assert_eq!(fetch_status(build_rpc(&server, "GetCaller?token=ann", &json!({}))).await, 401);
    assert_eq!(
        fetch_json(build_caller_request().bearer_auth("ann").header("host", "runlog.example"))
            .await,
        json!({
            "subject": "ann", "tenant": "acme", "user": "ann", "any_tenant": false,
            "scopes": ["run", "read", "approve"],
        })
    );
}

#[tokio::test]
async fn without_authentication_only_a_loopback_host_is_served() {
    let environment = TestEnvironment::with_embedded_store();
    let server = environment.start_server().await;
    for (host, expected_status) in [
        ("localhost:7470", 200),
        ("127.0.0.1", 200),
        ("[::1]:7470", 200),
        ("rebound.example:7470", 403),
        ("localhost.example", 403),
        ("127.0.0.1.example", 403),
        ("not a host", 403),
    ] {
        for request in [build_get(&server, ""), build_rpc(&server, "ListRuns", &json!({}))] {
            assert_eq!(fetch_status(request.header("host", host)).await, expected_status, "{host}");
        }
    }
    let http2_client = create_http_builder()
        .http2_prior_knowledge()
        .resolve("rebound.example", ([127, 0, 0, 1], 0).into());
    let http2_client = http2_client.build().unwrap();
    assert_eq!(fetch_status(http2_client.get(&server.url)).await, 200);
    assert_eq!(
        fetch_status(http2_client.get(server.url.replace("127.0.0.1", "rebound.example"))).await,
        403
    );
}

#[tokio::test]
async fn another_site_cannot_write_with_or_without_authentication() {
    let (fixture, environment) =
        (Fixture::new(json!({})).await, TestEnvironment::with_embedded_store());
    for server in [&fixture.server, &environment.start_server().await] {
        let client = server.create_client().with_token("acme");
        let _worker = start_worker_and_put_agent(&client).await;
        let (run, _) = start_gated_run(&client, "r").await;
        let build_cancel =
            || build_rpc(server, "CancelRun", &json!({"run_id": "r"})).bearer_auth("acme");
        for (name, value) in [
            ("origin", "https://other.example"),
            ("origin", "http://127.0.0.1:1"),
            ("origin", "null"),
            ("sec-fetch-site", "cross-site"),
            ("sec-fetch-site", "same-site"),
        ] {
            assert_eq!(
                fetch_status(build_cancel().header(name, value)).await,
                403,
                "{name}: {value}"
            );
        }
        // Requests that a form, a link and a script can send without a CORS preflight.
        let form = build_post(server, "v1/CancelRun").header("content-type", "text/plain");
        assert_eq!(fetch_status(form.bearer_auth("acme").body(r#"{"run_id": "r"}"#)).await, 415);
        assert_eq!(
            fetch_status(build_get(server, "v1/CancelRun?run_id=r").bearer_auth("acme")).await,
            405
        );
        let message = v1::CancelRunRequest { run_id: "r".into(), ..Default::default() };
        let frame = [vec![0, 0, 0, 0, message.encoded_len() as u8], message.encode_to_vec()];
        for (builder, content_type) in [
            (create_http_builder(), "application/grpc"),
            (create_http_builder().http2_prior_knowledge(), "text/plain"),
        ] {
            let url = format!("{}/runlog.v1.Engine/CancelRun", server.url);
            let request = builder.build().unwrap().post(url).header("content-type", content_type);
            assert_eq!(fetch_status(request.bearer_auth("acme").body(frame.concat())).await, 404);
        }
        assert_eq!(run.state().await.unwrap().status, "running");

        let response = fetch_json(build_cancel().header("origin", &server.url)).await;
        assert_eq!(response["run"]["status"], "cancelled");
    }
}

#[tokio::test]
async fn every_file_is_served_under_a_strict_policy() {
    let environment = TestEnvironment::with_embedded_store();
    let server = environment.start_server().await;
    let root =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../server/crates/api/src/console/assets");
    let (mut paths, client) = (vec![root.clone()], create_http_builder().build().unwrap());
    while let Some(path) = paths.pop() {
        let name = path.strip_prefix(&root).unwrap().to_str().unwrap();
        if path.is_dir() {
            paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if !name.ends_with(".d.ts") {
            let build_request = || client.get(format!("{}/{name}", server.url));
            let response = build_request().send().await.unwrap();
            let headers = response.headers().clone();
            let policy = headers["content-security-policy"].to_str().unwrap();
            assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"));
            assert_eq!(response.text().await.unwrap(), std::fs::read_to_string(&path).unwrap());
            let conditional_response =
                build_request().header("if-none-match", &headers["etag"]).send().await.unwrap();
            assert_eq!(conditional_response.status(), StatusCode::NOT_MODIFIED);
        }
    }
    assert_eq!(fetch_status(build_get(&server, "js/none.js")).await, 404);
}
