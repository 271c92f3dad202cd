//! Tests how the tools of a model request reach a worker on the `Work` stream.

use futures::{StreamExt, stream};
use runlog_sdk::v1::{self, task::Kind};
use runlog_tests::with_timeout;
use serde_json::{Value, json};

use crate::engine::{Fixture, build_declaration, sleep_ms};

/// Starts a run with each of `tools`. Returns each task's `tool_list_number`, its `tool_list`, and
/// the `tools` of its event, with each list as the name of its first tool.
async fn receive_tasks(caches_tool_lists: bool, tools: &[&str]) -> Vec<(u32, Value, Value)> {
    let config = "providers: {raw: {api: worker}}";
    let fixture = Fixture::with_config(config, |worker| worker).await;
    let hello = v1::Hello {
        worker_id: "raw".into(),
        providers: vec![v1::ProviderDeclaration { name: "raw".into(), capacity: 0 }],
        tools: vec![build_declaration("a"), build_declaration("b")],
        caches_tool_lists,
        ..Default::default()
    };
    let keep_alives = stream::repeat(()).then(|()| sleep_ms(200)).map(|()| Default::default());
    let requests = stream::iter([v1::WorkRequest { hello: Some(hello), ..Default::default() }]);
    let responses = fixture.client.engine().work(requests.chain(keep_alives)).await.unwrap();
    let mut tasks =
        responses.into_inner().flat_map(|response| stream::iter(response.unwrap().tasks));
    let mut summaries = Vec::new();
    for tool in tools {
        let agent = json!({"name": tool, "model": "raw/m", "tools": [tool]});
        fixture.client.put_agent(agent.to_string()).await.unwrap();
        fixture.client.start(*tool).task("Go.").await.unwrap();
        let task = with_timeout("a task", tasks.next()).await.unwrap();
        let Some(Kind::Model(model)) = task.kind else { panic!("not a model task") };
        let list: Value = serde_json::from_str(&model.tool_list).unwrap_or_default();
        let data: Value = serde_json::from_str(&task.event.unwrap().data).unwrap();
        let event_name = data["request"]["tools"][0]["name"].clone();
        summaries.push((model.tool_list_number, list[0]["name"].clone(), event_name));
    }
    summaries
}

#[tokio::test]
async fn a_worker_that_caches_tool_lists_receives_each_once() {
    let expected = json!([[1, "a", null], [2, "b", null], [1, null, null], [2, null, null]]);
    assert_eq!(json!(receive_tasks(true, &["a", "b", "a", "b"]).await), expected);
}

#[tokio::test]
async fn any_other_worker_receives_the_tools_in_every_event() {
    let expected = json!([[0, null, "a"], [0, null, "a"]]);
    assert_eq!(json!(receive_tasks(false, &["a", "a"]).await), expected);
}
