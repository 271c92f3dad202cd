//! The invariants that the harness asserts after each command.

use std::collections::BTreeSet;

use runlog_common::{
    error::Result,
    kv::{KeyRange, Row, entry_kind::EntryKind},
};
use runlog_proto::catalog::{Budget, Ledger, Payload};

use super::{
    Harness, TENANT,
    host::WORKER_ID,
    snapshot::{RunSnapshot, read_calls},
};
use crate::{
    restore::rebuild_record,
    state::{
        TransactionBuffer,
        call::{Phase, Work},
        keys,
        pending_input::{InputKind, PendingInput},
        run_record::RunRecord,
    },
};

impl Harness {
    pub(super) fn assert_invariants(&mut self) {
        // A transition can defer cleanup to a timer that is due immediately.
        let is_idle = self.find_next_timer().is_none_or(|(due_at, _)| due_at > self.now);
        for run in &self.runs {
            assert_log_is_valid(run);
            assert_one_result_per_request(run);
            self.assert_at_most_once_calls_start_once(run);
            self.assert_budget_is_respected(run);
            self.assert_parent_agrees(run);
            if is_idle && !run.is_open() {
                self.assert_no_work_remains(run);
            }
        }
        self.assert_indexes_match_runs();
        for index in 0..self.runs.len() {
            self.assert_rebuild_matches(index);
        }
    }

    fn assert_at_most_once_calls_start_once(&self, run: &RunSnapshot) {
        let definition = self.host.get_definition(&run.record.definition_hash);
        let mut started_requests = BTreeSet::new();
        for (envelope, payload) in &run.events {
            if let Payload::ToolStarted(started) = payload
                && definition
                    .get_tool(&started.name)
                    .is_none_or(|tool| !tool.settings.at_least_once)
            {
                assert!(started_requests.insert(&envelope.cause), "{} is a repeat", envelope.id);
            }
        }
    }

    fn assert_budget_is_respected(&self, run: &RunSnapshot) {
        if !run.record.has_budget_limit() {
            return;
        }
        let RunRecord { budget, account, ledger, .. } = &run.record;
        let subtree =
            self.runs.iter().filter(|other| other.key == run.key || other.is_descendant_of(run));
        let calls = subtree.flat_map(|member| &member.calls);
        let reserved_total = calls.fold(Ledger::default(), |sum, call| sum + call.reservation);
        assert_eq!(account.reserved, reserved_total, "the reservations of {}", run.key);
        for total in [*ledger, account.spent + account.reserved] {
            assert!(is_within_budget(total, budget), "{total:?} of {} exceeds {budget:?}", run.key);
        }
    }

    fn assert_parent_agrees(&self, run: &RunSnapshot) {
        let Some(parent) = run.record.ancestors.last() else { return };
        let completions = self.get_run(&parent.id).list_event_data("child.completed");
        let count = completions.iter().filter(|data| data["child_run_id"] == *run.key.id).count();
        assert_eq!(count, usize::from(!run.is_open()), "completions of {} in its parent", run.key);
    }

    fn assert_no_work_remains(&self, run: &RunSnapshot) {
        let RunSnapshot { key, record, calls, .. } = run;
        assert!(calls.is_empty(), "{key} has ended with calls: {calls:?}");
        assert_eq!(record.open_child_count, 0, "{key} has ended with open children");
        assert_eq!(record.timer_due_at, None, "{key} has ended with a timer");
        assert_eq!(record.account.reserved, Ledger::default(), "{key} has a reservation");
        assert_eq!(record.account.waiter_count, 0, "{key} has budget waiters");
        let grant = self.store.read(|buffer| Ok(buffer.get(&key.grant_key(WORKER_ID))));
        assert_eq!(grant, None, "{key} has ended and is in the grant index");
    }

    /// Asserts that each index has exactly the keys that the runs' calls and records imply.
    fn assert_indexes_match_runs(&self) {
        let mut expected_keys = BTreeSet::new();
        let mut ranges =
            vec![keys::queues_range(), KeyRange::from_prefix(&keys::approvals_prefix(TENANT))];
        ranges.push(KeyRange::from_prefix(&keys::pending_inputs_prefix()));
        for RunSnapshot { key, calls, record, .. } in &self.runs {
            ranges.push(KeyRange::from_prefix(&key.budget_waiters_prefix()));
            ranges.push(KeyRange::from_prefix(&key.paused_calls_prefix()));
            for call in calls {
                if let (Phase::AwaitingApproval | Phase::AwaitingAnswer, Work::Tool(tool)) =
                    (&call.phase, &call.work)
                {
                    let is_question = matches!(call.phase, Phase::AwaitingAnswer);
                    let kind = if is_question { InputKind::Question } else { InputKind::Approval };
                    let input_key = kind.build_key(key, &tool.call_id);
                    let input = self.store.read(|buffer| buffer.read::<PendingInput>(&input_key));
                    expected_keys
                        .extend(input.expect("it is stored").list_listing_keys(kind, key, record));
                }
                expected_keys.extend(match (&call.phase, &call.work) {
                    (Phase::Queued { queue, queued_at, lane }, _) => {
                        Some(key.queued_call_key(queue, lane, *queued_at, call.key))
                    }
                    (Phase::AwaitingApproval, Work::Tool(tool)) => {
                        Some(key.approval_key(&tool.call_id))
                    }
                    (Phase::Paused(owner), _) => {
                        let prefix = key.with_id(owner.clone()).paused_calls_prefix();
                        Some(keys::extend(&prefix, (&*key.id, call.seq)))
                    }
                    (Phase::AwaitingBudget(owner), _) => {
                        let prefix = key.with_id(owner.clone()).budget_waiters_prefix();
                        Some(keys::extend(&prefix, (&*key.id, call.seq)))
                    }
                    _ => None,
                });
            }
        }
        let rows = ranges.iter().flat_map(|range| self.store.scan(range, usize::MAX));
        assert_eq!(rows.map(|(key, _)| key).collect::<BTreeSet<_>>(), expected_keys);
        let expected_timers =
            self.runs.iter().filter_map(|run| Some((run.record.timer_due_at?, run.key.clone())));
        assert_eq!(BTreeSet::from_iter(self.list_timers()), expected_timers.collect());
    }

    fn assert_rebuild_matches(&mut self, index: usize) {
        let run = &self.runs[index];
        let stored_state = self.store.read(|buffer| read_folded_state(buffer, run, &run.record));
        let mut log_store = self.store.clone();
        log_store.clear_range(&KeyRange::from_prefix(&run.key.entries_prefix()));
        let definition = self.host.get_definition(&run.record.definition_hash);
        let rebuilt_state = log_store.read(|buffer| {
            let initial_record = RunRecord {
                definition_hash: definition.hash.clone(),
                next_unapplied_seq: run.record.next_unapplied_seq,
                ..RunRecord::default()
            };
            let (host, definition) = (&self.host, definition.clone());
            let record =
                rebuild_record(buffer, host, definition, &run.key, initial_record, &run.events)?;
            read_folded_state(buffer, run, &record)
        });
        assert_eq!(rebuilt_state, stored_state, "the rebuilt state of {}", run.key);
    }
}

/// The part of a run's state that its log determines.
#[derive(Debug, PartialEq)]
struct FoldedState {
    record_fields: String,
    open_request_ids: Vec<String>,
    entries: Vec<Row>,
}

fn read_folded_state(
    buffer: &mut TransactionBuffer,
    run: &RunSnapshot,
    record: &RunRecord,
) -> Result<FoldedState> {
    let RunRecord { next_seq, ledger, end, session, open_child_count, notices, .. } = record;
    let record_fields =
        format!("{:?}", (next_seq, ledger, end, session, open_child_count, notices));
    let mut entry_kinds = vec![EntryKind::Child];
    let mut open_request_ids = Vec::new();
    // The end of a run clears its other entries, which the log does not record.
    if run.is_open() {
        entry_kinds.extend([EntryKind::Timer, EntryKind::OrderGroup, EntryKind::Algorithm]);
        open_request_ids
            .extend(read_calls(buffer, &run.key, record)?.into_iter().map(|call| call.id));
    }
    let mut entries = Vec::new();
    for kind in entry_kinds {
        entries.extend(record.entries.scan(buffer, &run.key, &kind.to_key_range(), usize::MAX));
    }
    Ok(FoldedState { record_fields, open_request_ids, entries })
}

fn is_within_budget(total: Ledger, budget: &Budget) -> bool {
    budget.max_steps.is_none_or(|max| total.steps <= max)
        && budget.max_tokens.is_none_or(|max| total.tokens <= max)
        && budget.max_cost.is_none_or(|max| total.cost <= max)
}

/// Asserts dense seqs, unique ids, and one completion if the run has ended.
fn assert_log_is_valid(run: &RunSnapshot) {
    let mut ids = BTreeSet::new();
    let mut completion_seqs = Vec::new();
    for (expected_seq, (envelope, payload)) in (0..).zip(&run.events) {
        assert_eq!(envelope.seq, expected_seq, "the log of {} has a gap", run.key);
        assert!(ids.insert(&envelope.id), "{} has two events with id {:?}", run.key, envelope.id);
        if let Payload::RunCompleted(_) = payload {
            completion_seqs.push(envelope.seq);
        }
    }
    assert_eq!(run.events.len() as u64, run.record.next_seq, "the length of {}", run.key);
    let expected_seqs = Vec::from_iter(run.record.end.map(|end| end.seq));
    assert_eq!(completion_seqs, expected_seqs, "the completions of {}", run.key);
}

fn assert_one_result_per_request(run: &RunSnapshot) {
    let mut open_requests = BTreeSet::new();
    for (envelope, payload) in &run.events {
        match payload {
            Payload::LlmRequested(_)
            | Payload::ToolRequested(_)
            | Payload::ValidateRequested(_) => {
                open_requests.insert(&envelope.id);
            }
            Payload::LlmCompleted(_)
            | Payload::LlmFailed(_)
            | Payload::ToolCompleted(_)
            | Payload::ToolFailed(_)
            | Payload::ValidateCompleted(_) => {
                assert!(open_requests.remove(&envelope.cause), "{} has no request", envelope.id);
            }
            _ => {}
        }
    }
    if run.is_open() {
        assert_eq!(open_requests, run.calls.iter().map(|call| &call.id).collect());
        assert_eq!(open_requests.len(), run.record.open_call_count as usize);
    }
}
