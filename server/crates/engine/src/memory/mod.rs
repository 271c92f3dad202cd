//! The built-in store of long-term memory.

pub(crate) mod backup;
mod index;
mod record;
mod search;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use index::Scope;
pub use index::build_key_range;
use record::MemoryRecord;
use runlog_common::{
    Millis,
    error::{Error, Result},
    names,
};
use runlog_kernel::state::{TransactionBuffer, call::CallKey, keys::RunKey, run_record::RunRecord};
use runlog_proto::{
    catalog::error_type,
    memory::{MemoryAnswer, MemoryOp, MemoryRequested},
};
use runlog_sdk::{Failure, MemoryCall, MemoryStore};

use crate::db::Db;

/// The maximum number of entries or ids in one request.
const MAX_ENTRIES: usize = 1_000;
/// How many words one transaction adds to or removes from the index. One memory may exceed it.
const WORDS_PER_TRANSACTION: usize = 1_000;
const CONCURRENCY: u32 = 64;

/// The call that makes a request. Its tenant and `user` are the request's scope.
pub struct RequestOrigin {
    pub run: RunKey,
    pub user: String,
    pub incarnation: u64,
    pub seq: u64,
}

/// Creates the built-in store, which the built-in worker serves.
pub fn create_store(
    db: Arc<Db>,
    clock: impl Fn() -> Millis + Send + Sync + 'static,
) -> MemoryStore {
    let handler = move |MemoryCall { request, context, incarnation, seq }| {
        let (db, now) = (db.clone(), clock());
        async move {
            let run = RunKey::new(context.tenant, context.run_id);
            let origin = RequestOrigin { run, user: context.user, incarnation, seq };
            execute_request(&db, &origin, request, now).await.map_err(|error| match error {
                Error::Invalid(cause) => Failure::new(error_type::INVALID_ARGUMENTS, cause),
                Error::Unavailable(cause) => Failure::new("Unavailable", cause).retryable(),
                other_error => Failure::new(error_type::FATAL, other_error.to_string()),
            })
        }
    };
    MemoryStore::new(handler).at_least_once().capacity(CONCURRENCY)
}

pub async fn execute_request(
    db: &Db,
    RequestOrigin { run, user, incarnation, seq }: &RequestOrigin,
    request: MemoryRequested,
    now: Millis,
) -> Result<MemoryAnswer> {
    let fence =
        |buffer: &mut TransactionBuffer| check_call_is_open(buffer, run, *incarnation, *seq);
    handle_request(db, &Scope::new(&run.tenant, user), request, now, fence).await
}

/// Prevents a slow write from restoring data that was deleted or erased after its call ended.
fn check_call_is_open(
    buffer: &mut TransactionBuffer,
    run: &RunKey,
    incarnation: u64,
    seq: u64,
) -> Result<()> {
    let record = RunRecord::find(buffer, run)?.filter(|record| record.incarnation == incarnation);
    let call = record
        .and_then(|record| record.entries.get(buffer, run, &CallKey::Request(seq).to_entry_key()));
    call.map(drop).ok_or_else(|| Error::NotFound(format!("{run} no longer waits for this call")))
}

/// `fence` is checked in each transaction that writes.
async fn handle_request(
    db: &Db,
    scope: &Scope,
    request: MemoryRequested,
    now: Millis,
    fence: impl Fn(&mut TransactionBuffer) -> Result<()> + Sync,
) -> Result<MemoryAnswer> {
    let entry_count = request.entries.len().max(request.ids.len());
    if entry_count > MAX_ENTRIES {
        return Err(Error::Invalid(format!(
            "{entry_count} memories is over the limit of {MAX_ENTRIES}"
        )));
    }
    match request.op {
        MemoryOp::Recall => Ok(MemoryAnswer::Recalled {
            items: search::search_memories(db, scope, &request).await?,
        }),
        MemoryOp::Remember => {
            let entries = request.entries.into_iter().enumerate();
            let changes = entries.filter(|(_, entry)| !entry.text.trim().is_empty());
            let changes = changes.map(|(index, entry)| {
                let record = MemoryRecord::new(entry, now);
                let record =
                    record.map_err(|error| Error::invalid(&format!("entry {index}"), error))?;
                Ok((record.id.clone(), Some(record)))
            });
            let changes = changes.collect::<Result<Vec<_>>>()?;
            apply_changes(db, scope, &changes, fence).await?;
            Ok(MemoryAnswer::remembered(changes.into_iter().map(|(id, _)| id).collect()))
        }
        MemoryOp::Forget => {
            request.ids.iter().try_for_each(|id| names::check_label("id", id))?;
            let changes: Vec<_> = request.ids.into_iter().map(|id| (id, None)).collect();
            Ok(MemoryAnswer::Forgotten {
                deleted: apply_changes(db, scope, &changes, fence).await?,
            })
        }
    }
}

/// Sets or deletes the memory of each id in `changes`. Returns how many ids had a memory before.
async fn apply_changes(
    db: &Db,
    scope: &Scope,
    mut changes: &[(String, Option<MemoryRecord>)],
    fence: impl Fn(&mut TransactionBuffer) -> Result<()> + Sync,
) -> Result<usize> {
    let mut replaced_count = 0;
    while !changes.is_empty() {
        let transaction = db.run_transaction(|buffer| {
            fence(buffer)?;
            let (mut applied_count, mut existing_count, mut word_count) = (0, 0, 0);
            while let Some((id, new_record)) =
                changes.get(applied_count).filter(|_| word_count < WORDS_PER_TRANSACTION)
            {
                let old_record = scope.replace_record(buffer, id, new_record.as_ref())?;
                word_count += 1 + old_record
                    .iter()
                    .chain(new_record)
                    .map(MemoryRecord::count_words)
                    .sum::<usize>();
                (applied_count, existing_count) =
                    (applied_count + 1, existing_count + usize::from(old_record.is_some()));
            }
            Ok((applied_count, existing_count))
        });
        let (applied_count, existing_count) = transaction.await?;
        (changes, replaced_count) = (&changes[applied_count..], replaced_count + existing_count);
    }
    Ok(replaced_count)
}
