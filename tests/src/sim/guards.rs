//! Guards in the mixed workload: a regex that redacts, and a worker's guard that blocks.

use anyhow::{Result, ensure};
use rand::{RngExt, rngs::StdRng};
use runlog_proto::guard::{Action, Finding, GuardCheck, Stage};
use serde_json::{Value, json};

use super::{
    observer::RecordedRun,
    scenario::{Job, Scenario, build_start_request},
};
use crate::parse_data;

/// No model may receive it.
pub const CARD_NUMBER: &str = "4242424242424242";
/// No tool may receive it.
pub const BLOCKED_ARGUMENT: &str = "forbidden";
/// No logged reply may have it.
const BLOCKED_REPLY: &str = "offensive";
/// A guard analyzes a long text on another thread, which would make a seed nondeterministic.
const MAX_RESULT_BYTES: usize = 32;

/// Applies the guards to every run, and adds a run or a session that triggers each of them.
pub fn add_guards(scenario: &mut Scenario, rng: &mut StdRng) {
    let guards = json!([
        {"name": "cards", "regex": {"card": r"\b\d{16}\b"}, "action": "redact",
         "stages": ["input", "tool_result"]},
        {"name": "screen", "worker": true, "stages": ["tool_call", "output"]},
    ]);
    scenario.update_configs(json!({"guards": guards}), |config, file| {
        config.guards.clone_from(&file.guards)
    });
    for tool in &mut scenario.tools {
        let handler = std::mem::replace(&mut tool.handler, Box::new(|_| Ok(Value::Null)));
        tool.handler = Box::new(move |arguments: &Value| match arguments["lookup"].as_str() {
            Some("card") => Ok(format!("card {CARD_NUMBER}").into()),
            Some(_) => Ok(BLOCKED_REPLY.into()),
            None => handler(arguments).map(|result| {
                let text = result.as_str().unwrap_or_default();
                text[..text.len().min(MAX_RESULT_BYTES)].into()
            }),
        });
    }
    let mut turns = vec![json!([
        ["again", {"lookup": "card"}],
        ["once", {"note": BLOCKED_ARGUMENT}],
        ["once", {"note": CARD_NUMBER}],
    ])];
    // The model's last reply repeats the results of its last turn.
    turns.extend(rng.random_bool(0.5).then(|| json!([["again", {"lookup": "review"}]])));
    let task = Value::from(turns).to_string();
    let start_request = build_start_request("guarded", "loop", &json!({"task": task}));
    let mut job = Job::new("north", rng.random_range(0..8_000), start_request);
    if rng.random_bool(0.5) {
        // The second turn receives the first one as its history.
        job.messages = vec![(task, None), ("[]".into(), None)];
    }
    scenario.jobs.push(job);
}

/// The worker's guard.
pub fn evaluate_check(check: &GuardCheck) -> Finding {
    let blocked_text = if check.stage == Stage::Output { BLOCKED_REPLY } else { BLOCKED_ARGUMENT };
    match check.text.contains(blocked_text) {
        true => Finding::new(Action::Block, blocked_text),
        false => Finding::allow(),
    }
}

/// Nothing that a guard must block or redact is logged as a result, and no tool starts unchecked.
pub fn check_guarded_log(record: &RecordedRun) -> Result<()> {
    let mut allowed_tools = Vec::new();
    for event in &record.log {
        let is_valid = match &*event.r#type {
            "aaa.llm.delta" => false,
            "aaa.llm.completed" => !event.data.contains(BLOCKED_REPLY),
            "aaa.tool.completed" => !event.data.contains(CARD_NUMBER),
            "aaa.tool.started" => allowed_tools.contains(&parse_data(event)["name"]),
            "aaa.guard.verdict" => {
                let mut verdict = parse_data(event);
                if verdict["stage"] == "tool_call" && verdict["action"] == "allow" {
                    allowed_tools.push(verdict["tool"].take());
                }
                true
            }
            _ => true,
        };
        ensure!(is_valid, "{} {} has bypassed a guard", event.r#type, event.id);
    }
    Ok(())
}
