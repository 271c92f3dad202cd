//! Random commands preserve the invariants that the harness asserts, and every run ends.

use std::{
    collections::BTreeSet,
    panic::{AssertUnwindSafe, catch_unwind},
};

use runlog_common::error::Error;
use runlog_proto::model::{Message, Role, ToolCall};
use serde_json::json;

use super::harness::{Harness, LEASE_TTL, Output, Rng, SECOND, Task, WORKER_ID};
use crate::{Command, Failure, Report};

const SEED_COUNT: u64 = 64;
const COMMAND_COUNT: usize = 40;
const CONFIG: &str = "tools: {gated: {approval_expiry_s: 20}, pay: {timeout_s: 25}}";
const AGENTS: [&str; 4] = [
    "tools: [pay, read, gated]",
    "algorithm: supervisor\nextra_tools: [pay, read, gated]\nworkers: {w: {tools: [pay, read]}}",
    "algorithm: workflow\nnodes: [{id: each, over: '[1, 2, 3]', max_parallel: 2, on_error: continue,
       input: go, agent: {tools: [pay, read, gated], budget: {max_steps: 6}}}]",
    "algorithm: self_consistency\nn: 5",
];
const BUDGETS: [&str; 4] = ["{}", "{max_steps: 9}", "{max_tokens: 20000}", "{deadline_s: 40}"];

struct Scenario {
    harness: Harness,
    rng: Rng,
    /// The tasks for duplicate reports.
    reported_tasks: Vec<Task>,
    /// The tasks for late reports.
    expired_tasks: Vec<Task>,
}

impl Scenario {
    fn start(seed: u64) -> Self {
        let mut harness = Harness::with_config(CONFIG);
        let mut rng = Rng(seed);
        let (agent, budget) = (rng.choose(&AGENTS).unwrap(), rng.choose(&BUDGETS).unwrap());
        harness.start_run(&format!("{agent}\nbudget: {budget}")).assert_ok();
        Self { harness, rng, reported_tasks: Vec::new(), expired_tasks: Vec::new() }
    }

    fn choose_index(&mut self, count: usize) -> Option<usize> {
        (self.rng.generate() as usize).checked_rem(count)
    }

    /// Returns `None` if the chosen kind of command has no possible target.
    fn apply_random_command(&mut self) -> Option<Output> {
        Some(match self.rng.generate() % 40 {
            0..18 => {
                let index = self.choose_index(self.harness.tasks.len())?;
                let task = self.harness.tasks.remove(index);
                self.reported_tasks.push(task.clone());
                self.send_random_report(&task)
            }
            18..20 => {
                let task = self.rng.choose(&self.reported_tasks)?.clone();
                self.send_random_report(&task)
            }
            20..22 => {
                let task = self.rng.choose(&self.expired_tasks)?.clone();
                self.send_random_report(&task)
            }
            22..25 => {
                let run = self.rng.choose(&self.harness.tasks)?.token.run.clone();
                let tasks = self.harness.tasks.iter().filter(|task| task.token.run == run);
                self.expired_tasks.extend(tasks.cloned());
                self.harness.apply(Command::ExpireWorkerLeases { run, worker_id: WORKER_ID.into() })
            }
            25..28 => self.harness.advance_clock(self.rng.generate() % (LEASE_TTL + 5 * SECOND)),
            28..33 => {
                let request_count = self.harness.list_call_ids("approval.requested").len();
                let index = self.choose_index(request_count)?;
                match self.rng.generate() % 3 {
                    0 => self.harness.deny_approval(index),
                    _ => self.harness.grant_approval(index),
                }
            }
            33..35 => {
                let index = self.choose_index(self.harness.list_call_ids("tool.failed").len())?;
                let result = self.rng.choose(&[None, Some(json!("paid"))])?.clone();
                self.harness.resolve_call(index, result)
            }
            35 => {
                self.harness.host.has_free_slot = false;
                return None;
            }
            36..38 => self.harness.dispatch_queued_calls(),
            38 => self.harness.set_timer("random", self.rng.generate() % LEASE_TTL),
            _ => {
                let run_id = self.rng.choose(&self.harness.runs)?.key.id.clone();
                self.harness.cancel_run(&run_id)
            }
        })
    }

    fn send_random_report(&mut self, task: &Task) -> Output {
        let report = match self.rng.generate() % 12 {
            0 => Report::Renew,
            1 => Report::Abandoned("shutdown".into()),
            2 => Report::Failure(Failure { retryable: true, ..Failure::new("Error", "transient") }),
            _ if task.get_name() == "model" => {
                let message = self.generate_model_message();
                return self.harness.send_model_reply(task, message);
            }
            3 => Report::Invalid("not JSON".into()),
            _ => Report::Value(json!("result").into()),
        };
        self.harness.send_report(task, report)
    }

    fn generate_model_message(&mut self) -> Message {
        let mut message = Message::new(Role::Assistant, "Answer: 42");
        for _ in 0..self.rng.generate() % 5 {
            let name = self.rng.choose(&["pay", "read", "gated", "delegate_w"]).unwrap();
            message.tool_calls.push(ToolCall::new(*name, json!({"task": "x"})));
        }
        message
    }

    /// Denies every approval and answers every task, until the root run ends.
    fn finish_run(&mut self) {
        let harness = &mut self.harness;
        harness.dispatch_queued_calls().assert_ok();
        for _ in 0..200 {
            if !harness.get_root().is_open() {
                return;
            }
            match harness.tasks.first().map(|task| task.get_name().to_owned()).as_deref() {
                Some("model") => harness.reply_with_text("Answer: 42").assert_ok(),
                Some(name) => harness.complete_task(name, json!("result")).assert_ok(),
                None => {
                    for index in 0..harness.list_call_ids("approval.requested").len() {
                        assert_ok_or_rejected(harness.deny_approval(index));
                    }
                    if harness.tasks.is_empty() {
                        harness.advance_clock(LEASE_TTL).assert_ok();
                    }
                }
            }
        }
        panic!("the root run does not end");
    }
}

fn assert_ok_or_rejected(output: Output) {
    if !matches!(output.reply, Err(Error::Rejected(..))) {
        output.assert_ok();
    }
}

#[test]
fn random_commands_preserve_the_invariants() {
    let mut event_types = BTreeSet::new();
    for seed in 0..SEED_COUNT {
        let mut scenario = Scenario::start(seed);
        let result = catch_unwind(AssertUnwindSafe(|| {
            for _ in 0..COMMAND_COUNT {
                scenario.apply_random_command().into_iter().for_each(assert_ok_or_rejected);
            }
            scenario.finish_run();
        }));
        let runs = &scenario.harness.runs;
        let format_log =
            || Vec::from_iter(runs.iter().flat_map(|run| run.format_events(0))).join(" ");
        assert!(result.is_ok(), "seed {seed} failed after these events: {}", format_log());
        let events = runs.iter().flat_map(|run| &run.events);
        event_types.extend(events.map(|(envelope, _)| envelope.event_type.to_string()));
    }
    for expected_type in [
        "aaa.approval.granted",
        "aaa.budget.exceeded",
        "aaa.child.completed",
        "aaa.tool.stale_result",
        "runlog.llm.attempt_failed",
        "runlog.tool.interrupted",
        "runlog.tool.resolved",
    ] {
        assert!(event_types.contains(expected_type), "{expected_type} is not in {event_types:?}");
    }
}
