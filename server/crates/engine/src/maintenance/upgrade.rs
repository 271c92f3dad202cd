//! Converts the data of formats 1 to 3 that format 4 stores differently.

use runlog_common::{
    codec::decode,
    error::{Result, try_collect_all},
    kv::{Key, KeyRange},
};
use runlog_kernel::state::{
    TransactionBuffer,
    call::{Call, CallKey},
    keys::{self, RunKey},
    log,
    pending_input::{InputKind, PendingInput},
    run_record::RunRecord,
};

const PAGE_SIZE: usize = 100;

/// Adds the first page of the approval requests in `range` to the time-ordered listings. Returns
/// the key at which the next page begins. It is idempotent.
pub fn index_approvals(buffer: &mut TransactionBuffer, range: &KeyRange) -> Result<Key> {
    buffer.clear_range(keys::user_approvals_range());
    let rows = buffer.scan(range, PAGE_SIZE);
    try_collect_all::<_, ()>(
        rows.iter().map(|(key, value)| index_approval(buffer, key, decode(value)?)),
    )?;
    Ok(range.get_scanned_range(&rows, PAGE_SIZE).end)
}

fn index_approval(
    buffer: &mut TransactionBuffer,
    key: &Key,
    mut approval: PendingInput,
) -> Result<()> {
    let (_, tenant, run_id, call_id): (u16, String, String, String) = keys::unpack(key)?;
    let run = RunKey::new(tenant, run_id);
    let record = RunRecord::load(buffer, &run)?;
    let call =
        record.entries.get(buffer, &run, &CallKey::Request(approval.request_seq).to_entry_key());
    approval.expires_at =
        call.map(|call| decode::<Call>(&call)).transpose()?.and_then(|call| call.timer_due_at);
    approval.requested_at = log::read_event(buffer, &run, approval.seq)?.envelope.time;
    approval.store(buffer, InputKind::Approval, (&run, &record), &call_id);
    Ok(())
}
