//! Tests unary calls, uploads, errors and the OpenAPI document.

use std::{collections::BTreeSet, convert::Infallible};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use futures::stream;
use reqwest::{Body, RequestBuilder};
use runlog_proto::{limits::MAX_MESSAGE_BYTES, transcode::get_service};
use runlog_tests::{Server, with_timeout};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{
    Fixture, GATED_TASK, SseReader, build_get, build_post, build_rpc, fetch_json, fetch_status,
    send_request,
};

fn build_raw_call(server: &Server, name: &str, body: impl Into<Body>) -> RequestBuilder {
    build_post(server, &format!("v1/{name}")).header("content-type", "application/json").body(body)
}

/// Sends the headers of a request with `content_length`, and then only `body`.
async fn send_partial_request(
    server: &Server,
    name: &str,
    content_length: usize,
    body: &str,
) -> TcpStream {
    let mut connection =
        TcpStream::connect(server.url.trim_start_matches("http://")).await.unwrap();
    let request = format!(
        "POST /v1/{name} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n\
         content-length: {content_length}\r\nconnection: close\r\n\r\n{body}"
    );
    connection.write_all(request.as_bytes()).await.unwrap();
    connection
}

async fn read_response_text(mut connection: TcpStream) -> String {
    let mut text = String::new();
    with_timeout("the response", connection.read_to_string(&mut text)).await.unwrap();
    text
}

#[tokio::test]
async fn payloads_are_json_values_and_match_the_openapi_document() {
    let fixture = Fixture::new(json!({"http": {"console": false}})).await;
    let server = &fixture.server;
    assert_eq!(fetch_status(build_get(server, "")).await, 404);
    let document = fetch_json(build_get(server, "v1/openapi.json")).await;
    let check_schema = |name: &str, instance: &Value| {
        let schema = json!({"$ref": format!("#/components/schemas/{name}"), "components": document["components"]});
        let result = jsonschema::validator_for(&schema).unwrap().validate(instance);
        result.map_err(|error| error.to_string())
    };

    let request = json!({
        "agent": "pseudo", "run_id": "r", "input": {"task": r#"[[["echo", {"n": 1}]]]"#},
        "meta": {"team": "a"}, "labels": {"value": "x"}, "priority": "high",
        "budget": {"max_steps": 9}, "wait_ms": 600_000,
    });
    assert_eq!(check_schema("StartRunRequest", &request), Ok(()));
    assert!(check_schema("StartRunRequest", &json!({"priority": "urgent"})).is_err());
    let response = fixture.call_rpc("StartRun", request).await;
    assert_eq!(check_schema("StartRunResponse", &response), Ok(()));
    let run = &response["run"];
    assert_eq!(run["outcome"]["value"], json!({"text": r#"["{\"n\":1}"]"#, "turns": 2}));
    assert_eq!((&run["meta"], &run["labels"]), (&json!({"team": "a"}), &json!({"value": "x"})));
    assert_eq!((&run["priority"], &run["ledger"]["steps"]), (&json!("high"), &json!(3)));
    let events = fixture.call_rpc("ReadEvents", json!({"run_id": "r"})).await;
    assert_eq!(check_schema("ReadEventsResponse", &events), Ok(()));
    let error = fetch_json(build_rpc(server, "GetRun", &json!({"run_id": "none"}))).await;
    assert_eq!(check_schema("ErrorResponse", &error), Ok(()));

    fixture.client.start("pseudo").id("open").task(GATED_TASK).await.unwrap();
    let data = r#"{"n":12345678901234567890.10,"s":"\u0000"}"#;
    let body =
        format!("\u{feff}{{\"run_id\": \"open\",\r\n\"type\": \"my.note\", \"data\": {data}}}\r\n");
    let text = send_request(build_raw_call(server, "Signal", body)).await.text().await.unwrap();
    assert!(text.contains(&format!(r#""data":{data},"#)), "{text}");
    assert_eq!(fetch_status(build_raw_call(server, "ListRuns", "")).await, 200);

    let paths = document["paths"].as_object().unwrap();
    let omitted_rpcs = get_service().methods().map(|method| method.name().to_owned());
    let omitted_rpcs = omitted_rpcs.filter(|name| !paths.contains_key(&format!("/v1/{name}")));
    assert_eq!(Vec::from_iter(omitted_rpcs), ["Work"]);
    let description = paths["/v1/StartRun"]["post"]["description"].as_str().unwrap();
    assert!(description.starts_with("Starts a run"), "{description}");
    let text = document.to_string();
    let references =
        text.split(r##""$ref":"#"##).skip(1).map(|rest| rest.split('"').next().unwrap());
    for pointer in BTreeSet::from_iter(references) {
        assert!(document.pointer(pointer).is_some_and(Value::is_object), "{pointer}");
    }
}

#[tokio::test]
async fn invalid_request_gets_a_json_error_with_its_cause() {
    let fixture = Fixture::new(json!({})).await;
    let server = &fixture.server;
    let start_request = json!({"agent": "pseudo", "run_id": "r", "input": {"task": "[]"}});
    fixture.call_rpc("StartRun", start_request).await;
    let call_with = |name: &str, body: &str| build_raw_call(server, name, body.to_owned());
    let nested_input = format!(
        r#"{{"agent":"pseudo","input":{{"a":{}{}}}}}"#,
        "[".repeat(100_000),
        "]".repeat(100_000)
    );
    let oversized_chunks = [vec![b' '; MAX_MESSAGE_BYTES], vec![b' ']].map(Ok::<_, Infallible>);
    let oversized_body = Body::wrap_stream(stream::iter(oversized_chunks));
    let invalid = ("INVALID_ARGUMENT", "INVALID");
    let not_found = ("NOT_FOUND", "NOT_FOUND");
    for (request, expected_status, (code, reason), cause) in [
        (call_with("GetRun", r#"{"run_id":"none"}"#), 404, not_found, "no run"),
        (call_with("WatchRun", r#"{"run_id":"none"}"#), 404, not_found, "no run"),
        (
            call_with("StartRun", r#"{"agent":"pseudo","run_id":"r"}"#),
            409,
            ("ALREADY_EXISTS", "RUN_EXISTS"),
            "\"r\"",
        ),
        (call_with("GetRuns", "{}"), 404, not_found, "GetRun\""),
        (call_with("Work", "{}"), 404, not_found, "no RPC \"Work\""),
        (call_with("%FF", "{}"), 400, invalid, "path"),
        (call_with("GetRun", r#"{"run":"r"}"#), 400, invalid, "unknown field \"run\""),
        (call_with("GetRun", r#"{"run_id":"a b"}"#), 400, invalid, "a b"),
        (call_with("GetRun", r#"{"run_id":"#), 400, invalid, "EOF"),
        (call_with("GetRun?run_id=r", "{}"), 400, invalid, "query"),
        (build_raw_call(server, "GetRun", vec![0xff_u8]), 400, invalid, "utf-8"),
        (call_with("StartRun", r#"{"agent":"pseudo","input":"{}"}"#), 400, invalid, "input"),
        (call_with("StartRun", &nested_input), 400, invalid, "over the limit of 100"),
        (build_raw_call(server, "GetRun", oversized_body), 413, invalid, "4194304 bytes"),
        (build_post(server, "v1/GetRun").body("{}"), 415, invalid, "application/json"),
        (build_post(server, "v1/WritePayload").body("{}"), 415, invalid, "octet-stream"),
        (call_with("ImportRuns?resume=yes", ""), 400, invalid, "resume: expected true or false"),
        (call_with("ImportRuns?last=true", ""), 400, invalid, "last"),
        (build_get(server, "v1/GetRun"), 405, invalid, "GET"),
        (build_get(server, "v1/runs/r"), 404, not_found, "no route"),
        (build_get(server, "v1/runs/none/events"), 404, not_found, "no run"),
        (build_get(server, "v1/runs/r/events?from=1"), 400, invalid, "from"),
        (
            build_get(server, "v1/runs/r/events").header("last-event-id", "-1"),
            400,
            invalid,
            "last-event-id",
        ),
        (build_post(server, "mcp").json(&json!({})), 404, not_found, "http.mcp_agents"),
    ] {
        let response = send_request(request).await;
        assert_eq!(response.status(), expected_status, "{cause}");
        let error = response.json::<Value>().await.unwrap()["error"].take();
        assert!(
            error["status"] == expected_status
                && error["code"] == code
                && error["reason"] == reason,
            "{error}"
        );
        assert!(error["message"].as_str().unwrap().contains(cause), "{cause}: {error}");
    }
    let connection = send_partial_request(server, "GetRun", MAX_MESSAGE_BYTES + 1, "").await;
    assert!(read_response_text(connection).await.starts_with("HTTP/1.1 413"));
}

#[tokio::test]
async fn request_over_the_rate_limit_gets_429_with_the_delay() {
    let limits = json!({"default": {"requests_per_s": 0.001, "burst": 2}});
    let fixture = Fixture::new(json!({"limits": limits})).await;
    // `put_agent` was the first request of the burst.
    fixture.call_rpc("ListRuns", json!({})).await;
    let response = send_request(build_rpc(&fixture.server, "ListRuns", &json!({}))).await;
    assert_eq!(response.status(), 429);
    let delay_s: u64 = response.headers()["retry-after"].to_str().unwrap().parse().unwrap();
    let error = response.json::<Value>().await.unwrap()["error"].take();
    assert_eq!(error["reason"], "TENANT_LIMIT");
    assert_eq!(error["metadata"], json!({"limit": "requests_per_s"}));
    assert_eq!(error["retry_after_ms"].as_u64().unwrap().div_ceil(1_000), delay_s);
    assert!(delay_s > 0);
}

#[tokio::test]
async fn uploads_carry_a_large_payload_and_an_export() {
    let fixture = Fixture::new(json!({})).await;
    let server = &fixture.server;
    fixture.client.start("pseudo").id("r").task(GATED_TASK).await.unwrap();
    fixture.wait_for_approval().await;
    let data = json!({"text": "é".repeat(MAX_MESSAGE_BYTES / 2)}).to_string();
    let upload = fetch_json(build_raw_call(server, "WritePayload", data.clone())).await;
    let request = json!({"run_id": "r", "type": "my.note", "payload_id": upload["payload_id"]});
    let event = fixture.call_rpc("Signal", request).await["event"].take();
    assert_eq!((&event["claimed"], &event["data"]), (&json!(true), &json!({"$claim": true})));
    let request = build_rpc(server, "ReadPayload", &json!({"run_id": "r", "seq": event["seq"]}));
    let chunks = SseReader::open(request).await.read_messages().await;
    let decode_chunk =
        |message: &Value| BASE64_STANDARD.decode(message["chunk"].as_str().unwrap()).unwrap();
    assert!(Vec::from_iter(chunks.iter().map(decode_chunk)).concat() == data.as_bytes());

    // The prefix is valid JSON, but the upload is incomplete.
    let mut connection = send_partial_request(server, "WritePayload", 100, "123").await;
    connection.shutdown().await.unwrap();
    assert!(!read_response_text(connection).await.contains("payload_id"));

    let start_request =
        json!({"agent": "pseudo", "run_id": "ended", "input": {"task": "[]"}, "wait_ms": 600_000});
    let run = fixture.call_rpc("StartRun", start_request).await["run"].take();
    let request = build_rpc(server, "ExportRuns", &json!({"run_ids": ["ended"]}));
    let messages = SseReader::open(request).await.read_messages().await;
    let export =
        String::from_iter(messages.iter().map(|message| message["text"].as_str().unwrap()));
    fixture.call_rpc("EraseRun", json!({"run_id": "ended", "delete": true})).await;
    let request = build_raw_call(server, "ImportRuns?resume=true&only_tenant=default", export);
    let progress = SseReader::open(request).await.read_messages().await;
    assert_eq!(progress.iter().map(|message| message["runs"].as_u64().unwrap()).sum::<u64>(), 1);
    let imported_run = fixture.call_rpc("GetRun", json!({"run_id": "ended"})).await["run"].take();
    assert_eq!(imported_run["outcome"], run["outcome"]);

    let request = build_raw_call(server, "ImportRuns", "not JSON\n");
    let last_event = SseReader::open(request).await.read_to_end().await.pop().unwrap();
    assert_eq!(last_event.name.as_deref(), Some("error"));
    assert_eq!(last_event.data.unwrap()["error"]["code"], "INVALID_ARGUMENT");
}
