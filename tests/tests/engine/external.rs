//! Tests an external algorithm that a worker implements directly on the protocol.

use runlog_sdk::{Group, v1};
use runlog_tests::{mock_model, parse_data, read_event_data, read_event_types, with_timeout};
use serde_json::json;

use crate::engine::{Fixture, build_event, sleep_ms};

const AGENT: &str =
    "{name: relay, algorithm: external, model: pseudo/one, tools: [echo], agents: [pseudo]}";

/// Returns the next action for `input_event`: each kind of action in sequence, starting at
/// `acme.go`.
fn build_actions(input_event: &v1::Event) -> Vec<v1::NewEvent> {
    let (event_type, data) = match input_event.r#type.as_str() {
        "acme.go" => (
            "aaa.llm.requested",
            json!({"request": {"messages": [{"role": "user", "content": "[]"}]}}),
        ),
        "aaa.llm.completed" => ("aaa.tool.requested", json!({"call_id": "c1", "name": "echo"})),
        "aaa.tool.completed" => ("runlog.timer.set", json!({"kind": "nap", "delay_ms": 10})),
        "aaa.timer.fired" => {
            ("runlog.child.requested", json!({"agent": "pseudo", "input": {"task": "[]"}}))
        }
        "aaa.child.completed" => (
            "aaa.run.completed",
            json!({"kind": "success", "value": parse_data(input_event)["ledger"]["steps"]}),
        ),
        _ => return Vec::new(),
    };
    vec![build_event("", event_type, &data.to_string())]
}

#[tokio::test]
async fn r12_a_signal_sent_before_the_run_waits_for_it_is_consumed_once() {
    let handler = |input_event: v1::Event, _| async move {
        if input_event.r#type == "aaa.run.started" {
            sleep_ms(300).await;
        }
        Ok(build_actions(&input_event))
    };
    let fixture = Fixture::with_config("", |worker| {
        worker.group(Group::new("aaa.algo.relay", ["*"], handler))
    })
    .await;
    fixture.client.put_agent(mock_model::build_agent_definition(&[])).await.unwrap();
    let run = fixture.client.start("").definition(AGENT).await.unwrap();
    for _ in 0..2 {
        run.append(vec![build_event("go", "acme.go", "")], None).await.unwrap();
    }
    assert_eq!(with_timeout("the run to end", run.result()).await.unwrap().value.as_str(), "1");
    let expected = "run.started acme.go llm.requested llm.completed tool.requested tool.started tool.completed \
                    runlog.timer.set timer.fired runlog.child.requested child.started child.completed run.completed";
    assert_eq!(read_event_types(&run).await.join(" "), expected);
    assert_eq!(read_event_data(&run, "aaa.child.completed").await[0]["outcome"]["kind"], "success");
    assert_eq!(fixture.client.groups().await.unwrap()[0].backlog, 0);
    fixture.verify_store().await;
}
