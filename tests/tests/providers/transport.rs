//! Addresses, proxies, compression and timeouts.

use std::{convert::Infallible, io::Write, time::Duration};

use axum::{body::Body, http::header, response::IntoResponse};
use flate2::{Compression, write::GzEncoder};
use futures::{StreamExt, stream};
use runlog_tests::{
    mocks::model::{Api, build_error_response},
    read_event_data,
};

use super::*;

#[tokio::test]
async fn built_in_providers_need_no_entry_and_reach_loopback_without_the_proxy() {
    let mock = MockModel::start(|request| request.build_response(&Reply::text("Hi."))).await;
    let proxy = MockModel::start(|_| build_error_response(400, "This is the proxy.")).await;
    let (environment, providers) =
        (TestEnvironment::create(), ["openai", "gemini", "openrouter", "anthropic"]);
    let server = environment
        .start_server_with(|command| {
            for prefix in providers.map(str::to_uppercase) {
                command.env(format!("{prefix}_BASE_URL"), mock.base_url());
                command.env(format!("{prefix}_API_KEY"), API_KEY);
            }
            let proxy_url = proxy.base_url().replace("/v1", "");
            command.env("HTTP_PROXY", proxy_url).env_remove("NO_PROXY").env_remove("no_proxy");
        })
        .await;
    let fixture = Fixture { mock, server, environment };
    for provider in providers {
        fixture.run_expecting_success(provider, json!({"tools": []})).await;
    }
    let apis = Vec::from_iter(fixture.mock.requests().iter().map(|request| request.api));
    assert_eq!(apis, [Api::OpenaiChat, Api::OpenaiChat, Api::OpenaiChat, Api::Anthropic]);
    assert!(proxy.requests().is_empty() && proxy.rejections().is_empty());
}

#[tokio::test]
async fn a_compressed_reply_is_read() {
    let fixture = Fixture::new(|request| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        write!(encoder, "{}", Reply::text("Unpacked.").build_body(request)).unwrap();
        let headers =
            [(header::CONTENT_TYPE, "application/json"), (header::CONTENT_ENCODING, "gzip")];
        (headers, encoder.finish().unwrap()).into_response()
    })
    .await;
    for api in APIS {
        let (_, outcome) = fixture.run_to_completion(api, json!({})).await;
        assert_eq!(outcome.value.decode::<Value>().unwrap()["text"], "Unpacked.", "{api}");
    }
}

#[tokio::test]
async fn timeout_s_ends_a_request_that_gets_only_keep_alives() {
    let set_timeout = |config: &mut Value| {
        for api in APIS {
            config["providers"][api]["timeout_s"] = 0.3.into();
            config["providers"][api]["max_attempts"] = 1.into();
        }
    };
    let fixture = Fixture::with_config(set_timeout, |request| {
        let (media_type, keep_alive) = match request.api {
            Api::OpenaiChat => ("text/event-stream", ": processing\n\n"),
            Api::OpenaiResponses => ("application/json", "\n"),
            _ => ("text/event-stream", "event: ping\ndata: {\"type\": \"ping\"}\n\n"),
        };
        let body = stream::repeat(keep_alive).then(async |text| {
            tokio::time::sleep(Duration::from_millis(20)).await;
            Ok::<_, Infallible>(text)
        });
        ([(header::CONTENT_TYPE, media_type)], Body::from_stream(body)).into_response()
    })
    .await;
    for api in APIS {
        let (run, reason) = fixture.run_expecting_failure(api, json!({})).await;
        assert_eq!(reason, "TransientError: the reply was not complete after `timeout_s` (300ms)");
        assert_eq!(read_event_data(&run, "aaa.llm.failed").await[0]["error"]["retryable"], true);
    }
}
