//! Priorities, spend limits and the usage journal.

use runlog_common::{codec::decode, kv::KeyRange};
use runlog_proto::catalog::{Budget, Priority};
use serde_json::json;

use super::harness::{Harness, LEASE_TTL, ROOT_ID, SECOND};
use crate::{
    Admission, Command, ReadOnlyHost, StartCommand,
    state::{index::QueuedCall, keys, spend_limits::SpendAccount, usage::UsageEntry},
};

const LIMITS: &str = "limits: {default: {monthly_tokens: 100}}";
const PARENT: &str = "{algorithm: workflow, nodes: [{id: a, agent: {name: child}}]}";

/// Returns the model, the steps and the tokens of each item of the journal.
fn read_journal(harness: &Harness) -> Vec<(String, u64, u64)> {
    let rows = harness.store.scan(&KeyRange::from_prefix(&keys::usage_journal_prefix()), 100);
    let items = rows.iter().flat_map(|(_, value)| decode::<UsageEntry>(value).unwrap().items);
    items.map(|item| (item.model, item.spend.steps, item.spend.tokens)).collect()
}

fn is_fully_reserved(harness: &Harness) -> bool {
    let account = SpendAccount { tenant: "test", user_hash: None };
    let limits = harness.host.get_limits(account.tenant);
    let statuses =
        harness.store.read(|buffer| Ok(account.read_limits(buffer, limits, harness.now)));
    statuses[0].is_fully_reserved()
}

#[test]
fn child_is_queued_with_the_priority_of_its_parent() {
    let mut harness = Harness::new();
    harness.host.has_free_slot = false;
    let start = StartCommand { priority: Some(Priority::Low), ..harness.build_start(PARENT) };
    harness.apply(Command::Start(start.into())).assert_ok();
    let rows = harness.store.scan(&keys::queues_range(), 10);
    let call: QueuedCall = decode(&rows[0].1).unwrap();
    assert_ne!(&*call.run.id, ROOT_ID);
    assert_eq!((call.lane.priority, &*call.lane.model), (Priority::Low, "one"));
    let start = StartCommand { priority: Some(Priority::High), ..harness.build_start(PARENT) };
    harness.apply(Command::Start(start.into())).assert_error("another priority");
}

#[test]
fn steps_write_no_usage_until_the_run_waits_or_ends() {
    let mut harness = Harness::new();
    harness.start_tool_calls(&["read"]).assert_ok();
    harness.complete_task("read", json!("text")).assert_ok();
    harness.reply_with_calls(&["gated"]).assert_ok();
    assert_eq!(read_journal(&harness), []);
    harness.advance_clock(LEASE_TTL).assert_events("");
    assert_eq!(read_journal(&harness), [("test/one".into(), 2, 30), (String::new(), 1, 0)]);
    harness.deny_approval(0).assert_ok();
    harness.reply_with_text("Done.").assert_ok();
    let (items, ledger) = (read_journal(&harness), harness.get_root().record.ledger);
    assert_eq!(items.iter().map(|item| item.1).sum::<u64>(), ledger.steps);
    assert_eq!(items.iter().map(|item| item.2).sum::<u64>(), ledger.tokens);
}

#[test]
fn call_under_a_spend_limit_needs_admission_and_holds_a_reservation_while_in_flight() {
    let mut harness = Harness::with_config(LIMITS);
    harness.start_run("budget: {max_steps: 5}").assert_ok();
    harness.admit_queued_calls(&Admission::Deferred).assert_events("");
    harness.advance_clock(2 * SECOND).assert_events("");
    assert!(harness.tasks.is_empty() && !is_fully_reserved(&harness));
    harness.dispatch_queued_calls().assert_ok();
    assert!(is_fully_reserved(&harness));
    harness.advance_clock(LEASE_TTL).assert_events("llm.attempt_failed/ExecutionAbandoned");
    assert!(!is_fully_reserved(&harness));
    harness.dispatch_queued_calls().assert_ok();
    harness.reply_with_text("Done.").assert_events("llm.completed run.completed/success");
    assert!(!is_fully_reserved(&harness));
}

#[test]
fn spend_limit_ends_a_whole_tree_but_only_the_turn_of_a_session() {
    let exhausted = Admission::Exhausted { reason: "the limit".into() };
    let mut harness = Harness::with_config(LIMITS);
    harness.start_run(PARENT).assert_ok();
    harness.admit_queued_calls(&exhausted).assert_ok();
    assert_eq!(harness.get_root().record.get_status(), "budget_exceeded");

    let mut harness = Harness::with_config(LIMITS);
    harness.start_session(Budget::default()).assert_ok();
    harness.send_message(PARENT, "a", "Hello.").assert_ok();
    harness.admit_queued_calls(&exhausted).assert_ok();
    let statuses = Vec::from_iter(harness.runs.iter().map(|run| run.record.get_status()));
    assert_eq!(statuses, ["running", "budget_exceeded", "cancelled"]);
}
