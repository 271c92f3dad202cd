//! The last step of a run's erasure: deletes its data outside the log.

use runlog_agent::{NO_DEFINITION, is_inline};
use runlog_common::{Millis, error::Result, kv::KeyRange};
use runlog_kernel::{
    ENGINE_SOURCE,
    state::{
        TransactionBuffer, blob,
        erasure::ErasureProgress,
        index::ScheduledJob,
        keys::{self, RunKey},
        log::{self, Envelope, StoredData, StoredEvent},
        run_record::RunRecord,
        session::Session,
    },
};
use runlog_proto::catalog::{Payload, RunErased};

use crate::{Engine, definitions::cache::build_cache_key};

fn build_erased_event(
    run: &RunKey,
    seq: u64,
    time: Millis,
    erasure: &ErasureProgress,
) -> StoredEvent {
    let ErasureProgress {
        event_count: events,
        blob_count: blobs,
        provider_state_count: provider_state,
        ..
    } = *erasure;
    let reason = erasure.options.reason.clone();
    let payload = Payload::RunErased(RunErased { reason, events, blobs, provider_state });
    let envelope = Envelope {
        seq,
        id: format!("{}:erased", run.id),
        event_type: payload.event_type().to_owned().into(),
        source: ENGINE_SOURCE.into(),
        time,
        cause: String::new(),
        cause_seq: None,
    };
    StoredEvent::new(envelope, StoredData::Inline(payload.encode().into()), Vec::new())
}

impl Engine {
    pub(super) fn finalize_erasure(
        &self,
        buffer: &mut TransactionBuffer,
        run: &RunKey,
        erasure: &ErasureProgress,
        now: Millis,
    ) -> Result<()> {
        let record = RunRecord::load(buffer, run)?;
        self.release_definition(buffer, run, &record.definition_hash)?;
        let timer_key = record
            .timer_due_at
            .map(|due_at| keys::timer_index_key(due_at, &ScheduledJob::FireRunTimers(run.clone())));
        let index_keys = record.list_index_keys(run, record.definition_hash == NO_DEFINITION);
        index_keys.into_iter().chain(timer_key).for_each(|key| buffer.clear(key));
        record.clear_unresolved_calls(buffer, run);
        // Retention, which sets `keep_forks`, leaves usage as it is.
        if !record.user.is_empty() && !erasure.options.keep_forks {
            let prefix = keys::erased_run_users_prefix(&run.tenant);
            buffer.set(keys::extend(&prefix, &record.user), Default::default());
        }
        if erasure.options.delete {
            buffer.clear_range(run.key_range());
            return Ok(());
        }
        buffer.clear_range(run.key_range().with_start(run.log_range_from(0).end));
        log::append_events(buffer, run, &[build_erased_event(run, record.next_seq, now, erasure)]);
        // Retained fields are listed explicitly, so that a field added later is erased by default.
        let RunRecord { incarnation, agent, ancestors, budget, started_at, end, ledger, .. } =
            record;
        let retained_record = RunRecord {
            incarnation,
            agent,
            ancestors,
            budget,
            started_at,
            end,
            ledger,
            next_seq: record.next_seq + 1,
            definition_hash: NO_DEFINITION.into(),
            session: record
                .session
                .map(|session| Session { turn_count: session.turn_count, ..Session::default() }),
            parent_completion_seq: record.parent_completion_seq,
            in_child_listing: record.in_child_listing,
            is_erased: true,
            fork: record.fork,
            ..RunRecord::default()
        };
        retained_record
            .list_index_keys(run, true)
            .into_iter()
            .for_each(|key| buffer.set(key, Default::default()));
        retained_record.store(buffer, run);
        Ok(())
    }

    /// Deletes a definition that was passed inline at the run's start, unless another run also uses
    /// it.
    fn release_definition(
        &self,
        buffer: &mut TransactionBuffer,
        run: &RunKey,
        hash: &str,
    ) -> Result<()> {
        if !is_inline(hash) || buffer.get(&run.definition_use_key(hash)).is_none() {
            return Ok(());
        }
        buffer.clear(run.definition_use_key(hash));
        for child_hash in self.definitions.load(buffer, &run.tenant, hash)?.resolved.agents.values()
        {
            self.release_definition(buffer, run, child_hash)?;
        }
        let uses_range = KeyRange::from_prefix(&keys::definition_uses_prefix(&run.tenant, hash));
        if buffer.scan(&uses_range, 1).is_empty() && !buffer.has_missed() {
            blob::remove(buffer, keys::definition_key(&run.tenant, hash));
            self.definitions.definition_cache.remove(&build_cache_key(&run.tenant, hash));
        }
        Ok(())
    }
}
