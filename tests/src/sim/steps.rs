//! An external algorithm that makes its calls as inline steps, one at a time. Its stamp is the number
//! of events that it has seen, and so is the id of each call, which shows a reaction to a wrong state.

use anyhow::{Result, ensure};
use runlog_proto::v1::{self, task_result::Outcome};
use serde_json::{Value, json};

use super::{
    observer::RecordedRun,
    scenario::build_event,
    workload::{NOTE, build_tools},
};
use crate::parse_data;

pub const AGENT: &str = "stepper";
/// Notes cause no request, but race with the steps' results.
pub const EVENT_TYPES: [&str; 4] =
    ["aaa.run.started", "aaa.tool.completed", "aaa.tool.failed", NOTE];

/// Requests the next of the input's `calls`, with the settings of the tool of that name.
pub fn request_next_step(events: &[v1::Event]) -> Vec<v1::NewEvent> {
    if events.last().is_some_and(|event| event.r#type == NOTE) {
        return Vec::new();
    }
    let result_count = events.iter().filter(|event| event.r#type != NOTE).count() - 1;
    let call = parse_data(&events[0])["input"]["calls"][result_count].clone();
    if call.is_null() {
        return vec![build_event("", "aaa.run.completed", json!({"kind": "success"}))];
    }
    let mut tools = build_tools().into_iter().map(|tool| tool.declaration);
    let step = tools.find(|tool| call[0] == tool.name).map_or(Value::Null, |tool| {
        json!({
            "at_least_once": tool.delivery() == v1::Delivery::AtLeastOnce,
            "requires_approval": tool.requires_approval,
            "timeout_ms": tool.timeout_ms,
            "max_attempts": tool.max_attempts,
        })
    });
    let call_id = events.len().to_string();
    let request = json!({"call_id": call_id, "name": call[0], "arguments": call[1], "step": step});
    vec![build_event("", "aaa.tool.requested", request)]
}

/// Adds the reaction to a step's `value`. `events` may have more than the algorithm has seen.
pub fn add_reaction(value: String, task: &v1::StepTask, mut events: Vec<v1::Event>) -> Outcome {
    let previous_stamp = task.group.as_ref().map_or(0, |group| group.stamp);
    // A fork or an import has no stamp until its algorithm has handled an event.
    if previous_stamp == 0 {
        return Outcome::Value(value);
    }
    events.truncate(previous_stamp as usize);
    events.push(v1::Event { r#type: "aaa.tool.completed".into(), ..Default::default() });
    let handled = v1::Handled {
        events: request_next_step(&events),
        stamp: events.len() as u64,
        ..Default::default()
    };
    let reaction =
        v1::Reaction { previous_stamp, time_ms: task.started_at_ms, handled: Some(handled) };
    Outcome::Step(v1::StepResult { value, reaction: Some(reaction) })
}

/// Each result has one reaction, which has seen exactly the events up to that result.
pub fn check_reactions(record: &RecordedRun) -> Result<()> {
    if record.run.agent != AGENT {
        return Ok(());
    }
    let seen_events = record.log.iter().filter(|event| EVENT_TYPES.contains(&&*event.r#type));
    let causes = (1..).zip(seen_events).filter(|(_, event)| event.r#type != NOTE);
    let expected =
        Vec::from_iter(causes.map(|(count, event)| (json!(count.to_string()), &event.id)));
    let requests = record.filter_by_type("aaa.tool.requested");
    let actual = Vec::from_iter(
        requests.map(|event| (parse_data(event)["call_id"].take(), &event.causation_id)),
    );
    ensure!(
        expected.starts_with(&actual) && expected.len() <= actual.len() + 1,
        "promise 2: expected the steps {expected:?}, but it has {actual:?}"
    );
    Ok(())
}
