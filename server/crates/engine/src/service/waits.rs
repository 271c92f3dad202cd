//! Reports what an open run is waiting for.

use std::collections::BTreeMap;

use runlog_agent::split_queue;
use runlog_common::{codec::decode, error::Result, kv::entry_kind::EntryKind};
use runlog_kernel::state::{
    TransactionBuffer,
    call::{Call, Phase, Work},
    index::Timer,
    keys::RunKey,
    run_record::RunRecord,
};
use runlog_proto::{catalog::PauseReason, v1};

use super::runs::read_run;
use crate::Engine;

/// Bounds the cost of one read, for each kind of entry.
const MAX_ENTRIES: usize = 256;

/// Returns the kind and the name of the wait of `call`. A paused call has none of its own.
fn describe_call(call: &Call) -> Option<(&'static str, String)> {
    let name = match &call.work {
        Work::Tool(tool) => &*tool.name,
        Work::Model(model) => &*model.model,
        Work::Delivery(delivery) => &*delivery.group,
        Work::Validation(validator) => &**validator,
        Work::Memory(_) => "memory",
        Work::Check(_) => "guard",
    };
    let (kind, name) = match &call.phase {
        Phase::Ready | Phase::Paused(_) => return None,
        Phase::AwaitingBudget(owner) => ("budget", &**owner),
        Phase::AwaitingApproval => ("approval", name),
        Phase::AwaitingAnswer => ("answer", name),
        Phase::Queued { queue, .. } if matches!(call.work, Work::Check(_)) => {
            ("worker", split_queue(queue).2)
        }
        Phase::Queued { .. } => ("worker", name),
        Phase::Leased(_) => ("result", name),
        Phase::Backoff => ("backoff", name),
        Phase::Parked => ("parked", name),
        Phase::AwaitingOrder => ("earlier_call", name),
    };
    Some((kind, name.into()))
}

fn list_waits(
    buffer: &mut TransactionBuffer,
    key: &RunKey,
    record: &RunRecord,
) -> Result<Vec<v1::Wait>> {
    let mut counts = BTreeMap::<_, u32>::new();
    for kind in [EntryKind::Request, EntryKind::Delivery, EntryKind::Timer] {
        for (_, value) in record.entries.scan(buffer, key, &kind.to_key_range(), MAX_ENTRIES) {
            let wait = match kind {
                EntryKind::Timer => Some(("timer", decode::<Timer>(&value)?.kind)),
                _ => describe_call(&decode(&value)?),
            };
            wait.into_iter().for_each(|wait| *counts.entry(wait).or_default() += 1);
        }
    }
    if record.open_child_count > 0 {
        counts.insert(("children", String::new()), record.open_child_count);
    }
    if counts.is_empty() && record.open_call_count == 0 && record.next_unapplied_seq.is_none() {
        counts.insert(("signal", String::new()), 1);
    }
    let build_wait =
        |((kind, name), count): ((&str, _), _)| v1::Wait { kind: kind.into(), name, count };
    Ok(counts.into_iter().map(build_wait).collect())
}

impl Engine {
    pub(crate) async fn load_run_with_waits(&self, key: &RunKey) -> Result<v1::Run> {
        let transaction = self.db.run_transaction(|buffer| {
            let (mut run, record) = read_run(buffer, key)?;
            if record.end.is_some() {
                return Ok(run);
            }
            let pause = match record.is_restored {
                true => Some((record.get_root_id(key).clone(), PauseReason::Import)),
                false => {
                    run.waiting_for = list_waits(buffer, key, &record)?;
                    record.find_pause(buffer, key)?
                }
            };
            if let Some((owner, reason)) = pause {
                (run.paused, run.pause_reason) = (true, reason.to_string());
                let kind = if reason == PauseReason::Budget { "budget" } else { "resume" };
                run.waiting_for.retain(|wait| wait.kind != kind || *wait.name != *owner);
                let wait = v1::Wait { kind: kind.into(), name: owner.to_string(), count: 1 };
                run.waiting_for.insert(0, wait);
            }
            Ok(run)
        });
        transaction.await
    }
}
