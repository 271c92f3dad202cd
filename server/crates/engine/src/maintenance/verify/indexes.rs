//! Checks that each index entry matches the run that it refers to.

use bytes::Bytes;
use runlog_common::{
    Millis,
    codec::decode,
    error::{Result, try_collect_all},
    kv::{Key, KeyRange},
};
use runlog_kernel::state::{
    TransactionBuffer,
    call::{Call, CallKey, Phase},
    index::{QueuedCall, ScheduledJob},
    keys::{self, RunKey},
    pending_input::{InputKind, PendingInput},
    run_record::RunRecord,
};
use runlog_proto::v1;

use super::build_problem;
use crate::Engine;

const PAGE_SIZE: usize = 256;

#[derive(Clone, Copy, Debug)]
pub enum Index {
    Queue,
    Timer,
    Approval,
    PendingInput,
    Listing,
}

pub fn list_indexes() -> Vec<(Index, KeyRange)> {
    let [queues, timers, approvals, listings] = keys::index_ranges();
    vec![
        (Index::Queue, queues),
        (Index::Timer, timers),
        (Index::Approval, approvals),
        (Index::PendingInput, KeyRange::from_prefix(&keys::pending_inputs_prefix())),
        (Index::Listing, listings),
    ]
}

fn read_call_phase(
    buffer: &mut TransactionBuffer,
    run: &RunKey,
    call: CallKey,
) -> Result<Option<Phase>> {
    let entry = RunRecord::find(buffer, run)?
        .and_then(|record| record.entries.get(buffer, run, &call.to_entry_key()));
    entry.map(|bytes| decode::<Call>(&bytes).map(|call| call.phase)).transpose()
}

/// Returns the run that the index entry refers to if the entry is stale, and otherwise `None`.
fn check_index_entry(
    buffer: &mut TransactionBuffer,
    index: Index,
    key: &Key,
    value: &Bytes,
) -> Result<Option<RunKey>> {
    let (is_valid, run) = match index {
        Index::Queue => {
            let QueuedCall { run, call, .. } = decode(value)?;
            let phase = read_call_phase(buffer, &run, call)?;
            (
                matches!(phase, Some(Phase::Queued { queue, queued_at, lane }) if run.queued_call_key(&queue, &lane, queued_at, call) == key),
                run,
            )
        }
        Index::Timer => {
            let (_, due_at, job): (u16, Millis, Vec<u8>) = keys::unpack(key)?;
            // A newer server may have scheduled a job that this one cannot decode.
            let Ok(ScheduledJob::FireRunTimers(run)) = decode(&job) else { return Ok(None) };
            (
                RunRecord::find(buffer, &run)?
                    .is_some_and(|record| record.timer_due_at == Some(due_at)),
                run,
            )
        }
        Index::Approval => {
            let (_, tenant, id, _): (u16, String, String, String) = keys::unpack(key)?;
            let (run, pending_approval) = (RunKey::new(tenant, id), decode::<PendingInput>(value)?);
            (
                matches!(
                    read_call_phase(buffer, &run, CallKey::Request(pending_approval.request_seq))?,
                    Some(Phase::AwaitingApproval)
                ),
                run,
            )
        }
        Index::PendingInput => {
            let (_, tenant, kind, _, _, _, id, _): (
                u16,
                String,
                u16,
                u16,
                String,
                Millis,
                String,
                u64,
            ) = keys::unpack(key)?;
            let kind = if kind == InputKind::Approval as u16 {
                InputKind::Approval
            } else {
                InputKind::Question
            };
            let run = RunKey::new(tenant, id);
            let input =
                buffer.read::<PendingInput>(&kind.build_key(&run, &decode::<String>(value)?))?;
            let has_listing_key = |(input, record): (PendingInput, RunRecord)| {
                input.list_listing_keys(kind, &run, &record).contains(key)
            };
            (input.zip(RunRecord::find(buffer, &run)?).is_some_and(has_listing_key), run)
        }
        Index::Listing => {
            let (_, tenant, _, _, _, id): (u16, String, String, String, u64, String) =
                keys::unpack(key)?;
            let run = RunKey::new(tenant, id);
            let has_listing_key = |record: RunRecord| {
                record
                    .list_facets()
                    .into_iter()
                    .any(|(facet, value)| run.listing_key(facet, &value, record.started_at) == key)
            };
            (RunRecord::find(buffer, &run)?.is_some_and(has_listing_key), run)
        }
    };
    Ok((!is_valid).then_some(run))
}

impl Engine {
    /// Checks the next page of `range`, and advances `range` past it.
    pub(super) async fn verify_index(
        &self,
        index: Index,
        range: &mut KeyRange,
    ) -> Result<Vec<v1::Problem>> {
        let transaction = self.db.run_transaction(|buffer| {
            let rows = buffer.scan(range, PAGE_SIZE);
            let stale_entries: Vec<_> = try_collect_all(
                rows.iter().map(|(key, value)| check_index_entry(buffer, index, key, value)),
            )?;
            Ok((range.get_scanned_range(&rows, PAGE_SIZE).end, stale_entries))
        });
        let (next_key, stale_entries) = transaction.await?;
        range.begin = next_key;
        let description = format!("an entry of the {index:?} index does not match it");
        Ok(stale_entries
            .iter()
            .flatten()
            .map(|run| build_problem(run, description.clone()))
            .collect())
    }
}
