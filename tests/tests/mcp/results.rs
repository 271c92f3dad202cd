//! Tests how an MCP tool's result is sent to a provider.

use runlog_tests::{
    mocks::{
        get_items,
        model::{MockModel, Reply},
    },
    with_timeout,
};
use serde_json::{Value, json};

use crate::mcp::fixture::{Fixture, configure_stdio};

/// The `tool_result` block that Anthropic's API receives when the tool returns `result`.
async fn send_to_model(result: Value, modalities: &[&str]) -> Value {
    let arguments = json!({"result": result}).to_string();
    let mock = MockModel::start(move |request| match request.index {
        0 => request.build_response(&Reply::call("respond", &arguments)),
        _ => request.build_response(&Reply::text("Done.")),
    })
    .await;
    let provider = json!({"api": "anthropic", "base_url": mock.base_url(),
                          "api_key_env": "MOCK_KEY", "models": {"m": {"modalities": modalities}}});
    let config = json!({"providers": {"p": provider}, "mcp": {"m": configure_stdio(json!({}))}});
    let fixture = Fixture::start(config).await;
    let agent = json!({"name": "a", "model": "p/m", "tools": ["respond"]});
    let run = fixture.client.start("").definition(agent.to_string()).task("Go.").await.unwrap();
    let outcome = with_timeout("the run", run.result()).await.unwrap();
    let request = mock.requests().get(1).unwrap_or_else(|| panic!("{outcome:?}")).body.clone();
    fixture.verify_store().await;
    get_items(&request["messages"]).last().unwrap()["content"][0].clone()
}

#[tokio::test]
async fn m14_the_model_receives_both_the_text_and_the_structured_content() {
    let content = json!([{"type": "text", "text": "Orders A1 and B2."}]);
    let result = json!({"content": content, "structuredContent": {"count": 2}});
    let block = send_to_model(result, &[]).await;
    assert_eq!(block["content"], "Orders A1 and B2.\n{\"count\":2}");
    assert_ne!(block["is_error"], true);
}

#[tokio::test]
async fn m14_an_image_is_sent_once_as_an_image_and_never_as_text() {
    let png = format!("iVBORw0KGgo{}", "A".repeat(400_001));
    let content = json!([{"type": "image", "mimeType": "image/png", "data": png}]);
    let result = json!({"content": content, "structuredContent": {"content": content}});

    let block = send_to_model(result.clone(), &["image"]).await;
    let images = get_items(&block["content"]).iter().filter(|part| part["type"] == "image");
    assert!(Vec::from_iter(images.map(|image| &image["source"]["data"])) == [&json!(png)]);
    assert!(block.to_string().len() < png.len() + 1_000);

    let block = send_to_model(result, &[]).await.to_string();
    assert!(block.len() < 1_000 && block.contains("image/png"), "{} bytes", block.len());
}

#[tokio::test]
async fn a_failed_result_is_marked_as_an_error() {
    let result = json!({"content": [{"type": "text", "text": "Declined."}], "isError": true});
    let block = send_to_model(result, &[]).await;
    assert_eq!(block["is_error"], true);
    assert_eq!(block["content"].as_str().unwrap().lines().next(), Some("ToolError: Declined."));
}
