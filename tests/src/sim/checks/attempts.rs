//! Checks that workers' attempts match the log and respect each tool's delivery guarantee.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use runlog_proto::{
    catalog::{Payload, ToolStarted, error_type},
    ids,
    v1::{self, ReceiptStatus, task::Kind, task_result::Outcome},
};

use super::copies;
use crate::{
    parse_data,
    sim::{
        Simulation,
        environment::Millis,
        guards::CARD_NUMBER,
        history::{Attempt, History},
        observer::{RecordedRun, RecordedRuns},
        servers::EPOCH,
    },
};

/// A worker that is connected for this long has received all tasks that were granted to it before.
const MAX_DELIVERY_MS: Millis = 2_500;

pub fn check_attempts(
    sim: &Simulation,
    history: &History,
    records: &RecordedRuns,
    record: &RecordedRun,
) -> Result<()> {
    let mut attempts_by_call: BTreeMap<(u64, &str), Vec<&Attempt>> = BTreeMap::new();
    for attempt in &history.attempts {
        let Attempt { event, task, .. } = attempt;
        if (&event.tenant, &event.run_id) == (&record.run.tenant, &record.run.run_id)
            && !matches!(task.kind, Some(Kind::Guard(_)))
        {
            let group = if let Some(Kind::Group(group)) = &task.kind { &*group.name } else { "" };
            attempts_by_call.entry((event.seq, group)).or_default().push(attempt);
        }
    }
    attempts_by_call.values().try_for_each(|attempts| check_receipts(record, attempts))?;
    let mut keys = BTreeSet::new();
    for request in record.filter_by_type("aaa.tool.requested") {
        let attempts = attempts_by_call.get(&(request.seq, "")).map_or(&[][..], Vec::as_slice);
        if let Some(result) = find_kept_result(record, &request.id) {
            copies::check_kept_result(records, record, request, result)?;
            continue;
        }
        let starts = record
            .filter_by_type("aaa.tool.started")
            .filter(|start_event| start_event.causation_id == request.id);
        let starts = starts.map(|start| Ok((start, serde_json::from_str(&start.data)?)));
        let call = ToolCall { record, request, attempts, starts: starts.collect::<Result<_>>()? };
        call.check_result()?;
        let Some((_, first_start)) = call.iter_new_starts().next() else { continue };
        ensure!(
            keys.insert(first_start.idempotency_key.clone()),
            "promise 4: two calls share a key"
        );
        call.check_key(&first_start.idempotency_key)?;
        let tool = sim.scenario.find_tool(&first_start.name).map(|tool| &tool.declaration);
        if let Some(tool) = tool.filter(|tool| tool.delivery() != v1::Delivery::AtLeastOnce) {
            let is_repeated = copies::is_repeated_call(records, record, request);
            call.check_at_most_once(tool.requires_approval || is_repeated)?;
            call.check_not_lost(sim, history)?;
        }
    }
    Ok(())
}

/// Returns the result of the request `id`, if `record` has it from another run.
fn find_kept_result<'a>(record: &'a RecordedRun, id: &str) -> Option<&'a v1::Event> {
    let result = record.find_event(&ids::result_of(id));
    result.filter(|result| record.is_copied(result) || record.is_reused(result))
}

fn get_idempotency_key(task: &v1::Task) -> Option<&str> {
    match task.kind.as_ref()? {
        Kind::Tool(v1::ToolTask { idempotency_key, .. })
        | Kind::Step(v1::StepTask { idempotency_key, .. })
        | Kind::Memory(v1::MemoryTask { idempotency_key }) => Some(idempotency_key),
        _ => None,
    }
}

/// No two calls share an idempotency key, even if one is in a fork or a retry of the other's run.
pub fn check_keys_are_unique(history: &History) -> Result<()> {
    let mut calls_by_key = BTreeMap::new();
    for Attempt { task, event, .. } in &history.attempts {
        let call = (&event.tenant, &event.run_id, event.seq);
        if let Some(key) = get_idempotency_key(task) {
            let first_call = *calls_by_key.entry(key).or_insert(call);
            ensure!(first_call == call, "promise 4: {first_call:?} and {call:?} share a key");
        }
    }
    Ok(())
}

/// Of one call's attempts, only the one with a valid lease has its result applied and gets an
/// `Accepted` receipt.
fn check_receipts(record: &RecordedRun, attempts: &[&Attempt]) -> Result<()> {
    let id = &attempts[0].event.id;
    let leases: BTreeSet<_> = attempts.iter().map(|attempt| &attempt.task.lease).collect();
    ensure!(leases.len() == attempts.len(), "promise 4: one attempt at {id} was run twice");
    let is_delivery = matches!(attempts[0].task.kind, Some(Kind::Group(_)));
    ensure!(
        is_delivery || find_kept_result(record, id).is_none(),
        "promise 4: {id} was executed, though its result was kept"
    );
    let result = record.find_event(&ids::result_of(id)).map(parse_data).unwrap_or_default();
    let mut handled_count = 0;
    for Attempt { task, outcome, receipt, worker, .. } in attempts {
        let attempt_number = task.attempt;
        ensure!(*receipt != Some(ReceiptStatus::Refused), "a valid result for {id} was refused");
        let is_accepted = *receipt == Some(ReceiptStatus::Accepted);
        let was_applied = match (&task.kind, outcome) {
            (Some(Kind::Tool(_) | Kind::Step(_)), Some(Outcome::Value(_) | Outcome::Step(_))) => {
                let is_last =
                    record.find_event(&format!("{id}:attempt:{}", attempt_number + 1)).is_none();
                is_last && result.get("result").is_some()
            }
            (Some(Kind::Model(_)), Some(Outcome::Value(_))) => {
                let list_data = |event_type| {
                    let payloads = record.filter_by_type(event_type).map(parse_data);
                    payloads.filter(|data| data["request"] == **id)
                };
                let is_withheld = list_data("runlog.llm.withheld").next().is_some()
                    && list_data("runlog.llm.attempt_failed")
                        .all(|failure| failure["attempt"] != attempt_number);
                is_withheld || result["response"]["model"] == *attempt_number.to_string()
            }
            (_, Some(Outcome::Handled(_))) => {
                handled_count += usize::from(is_accepted);
                continue;
            }
            _ => continue,
        };
        ensure!(
            receipt.is_none() || is_accepted == was_applied,
            "promise 3: {worker} has {receipt:?} for attempt {attempt_number} at {id}, whose lease {}",
            if was_applied { "was valid" } else { "was not valid" }
        );
    }
    ensure!(
        handled_count <= 1,
        "promise 3: a group's handling of {id} was accepted {handled_count} times"
    );
    Ok(())
}

struct ToolCall<'a> {
    record: &'a RecordedRun,
    request: &'a v1::Event,
    starts: Vec<(&'a v1::Event, ToolStarted)>,
    attempts: &'a [&'a Attempt],
}

/// Whether the tool may have had an effect without reporting it.
fn has_unknown_outcome(failure: &v1::Event) -> bool {
    let error = &parse_data(failure)["error"]["type"];
    *error == error_type::OUTCOME_UNKNOWN || *error == error_type::TIMEOUT
}

/// Returns when `event` was recorded, by a clock that may be skewed.
fn get_event_time(event: &v1::Event) -> Millis {
    let time = event.time.unwrap_or_default();
    (time.seconds as u64 * 1_000 + time.nanos as u64 / 1_000_000).saturating_sub(EPOCH)
}

impl<'a> ToolCall<'a> {
    fn iter_new_starts(&self) -> impl Iterator<Item = &(&'a v1::Event, ToolStarted)> {
        self.starts.iter().filter(|(event, _)| !self.record.is_copied(event))
    }

    fn find_result(&self) -> Option<&v1::Event> {
        self.record.find_event(&ids::result_of(&self.request.id))
    }

    fn check_result(&self) -> Result<()> {
        let Some(Payload::ToolCompleted(completion)) =
            self.find_result().map(|result| result.payload()).transpose()?
        else {
            return Ok(());
        };
        if let Some(answer) =
            self.record.find_event(&format!("{}:decision:answer", self.request.id))
        {
            ensure!(
                self.attempts.is_empty()
                    && parse_data(answer)["text"] == completion.result.to_text(),
                "promise 3: the result of the question {} is not its answer",
                self.request.id
            );
            return Ok(());
        }
        let last_attempt =
            self.attempts.iter().find(|attempt| attempt.task.attempt as usize == self.starts.len());
        let is_source_of_result = |attempt: &&Attempt| match &attempt.outcome {
            // The kernel converts a memory store's answer to a tool's result.
            Some(Outcome::Value(_)) if matches!(attempt.task.kind, Some(Kind::Memory(_))) => true,
            Some(Outcome::Value(value) | Outcome::Step(v1::StepResult { value, .. })) => {
                value.replace(CARD_NUMBER, "[REDACTED]") == completion.result.as_str()
            }
            _ => false,
        };
        ensure!(
            last_attempt.is_some_and(is_source_of_result),
            "promise 3: the result of {} did not come from its last attempt",
            self.request.id
        );
        Ok(())
    }

    fn check_key(&self, key: &str) -> Result<()> {
        let is_logged_key_equal =
            self.iter_new_starts().all(|(_, start)| start.idempotency_key == key);
        let is_task_key_equal =
            self.attempts.iter().all(|attempt| get_idempotency_key(&attempt.task) == Some(key));
        ensure!(
            is_logged_key_equal && is_task_key_equal,
            "promise 4: the idempotency key of {} changed",
            self.request.id
        );
        Ok(())
    }

    fn check_at_most_once(&self, needs_approval: bool) -> Result<()> {
        let (id, start_seq) = (&self.request.id, self.starts[0].0.seq);
        let call_count = self.attempts.len().max(self.starts.len());
        ensure!(
            call_count == 1,
            "promise 4: the at-most-once call {id} was made {call_count} times"
        );
        // An approval in a copied log was for the source's call.
        let mut earlier_events =
            self.record.filter_new_events().filter(|event| event.seq < start_seq);
        let is_approved = earlier_events
            .any(|event| event.r#type == "aaa.approval.granted" && event.causation_id == *id);
        ensure!(
            is_approved || !needs_approval,
            "promise 4: {id} was started without the approval that it needed"
        );
        Ok(())
    }

    /// A call may be lost without having run only if its worker could not be reached.
    fn check_not_lost(&self, sim: &Simulation, history: &History) -> Result<()> {
        let Some(failure) = self.find_result().filter(|result| has_unknown_outcome(result)) else {
            return Ok(());
        };
        let (id, faults, (start, tool_started)) =
            (&self.request.id, &sim.environment.faults, &self.starts[0]);
        ensure!(
            !(faults.has_only_store_faults() && sim.scenario.policy_change.is_none())
                || parse_data(failure)["error"]["type"] == error_type::TIMEOUT,
            "store faults alone made {} lose its lease on {id}",
            tool_started.worker
        );
        let (from, to) = (
            get_event_time(start) + faults.skew_ms,
            get_event_time(failure).saturating_sub(faults.skew_ms),
        );
        let mut connected_intervals =
            history.connected_intervals.get(&tool_started.worker).into_iter().flatten();
        let reachable_interval = connected_intervals.find(|interval| {
            interval.end <= to && interval.start.max(from) + MAX_DELIVERY_MS <= interval.end
        });
        ensure!(
            !self.attempts.is_empty() || reachable_interval.is_none(),
            "{id} was granted to {} at {from} ms and lost without having run, though that worker \
             was connected during {reachable_interval:?}",
            tool_started.worker
        );
        Ok(())
    }
}
