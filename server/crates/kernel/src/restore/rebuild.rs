//! Rebuilds a run's state from its log alone.

use std::sync::Arc;

use runlog_agent::{Definition, EventRef};
use runlog_common::error::Result;
use runlog_proto::catalog::Payload;

use crate::{
    ReadOnlyHost, Transition,
    state::{TransactionBuffer, keys::RunKey, log::Envelope, run_record::RunRecord},
    step::{decision::finish_if_invalid, host::OfflineHost, run::Run},
};

/// Folds `events` into `record`, and applies them to the algorithm as the kernel did. Its decisions
/// are discarded, because the log contains them. The events must be readable through `buffer`.
pub fn rebuild_record(
    buffer: &mut TransactionBuffer,
    host: &dyn ReadOnlyHost,
    definition: Arc<Definition>,
    key: &RunKey,
    record: RunRecord,
    events: &[(Envelope, Payload)],
) -> Result<RunRecord> {
    let mut host = OfflineHost(host);
    let mut transition = Transition::new(buffer, &mut host, 0);
    let mut run = transition.open_run_with_definition(key.clone(), record, definition);
    for (envelope, payload) in events {
        run.fold_event(envelope, payload)?;
        run.replay_event(envelope, payload)?;
    }
    Ok(std::mem::take(run.flush_record()))
}

impl Run<'_, '_> {
    /// Updates the algorithm's state with an event that has just been folded, if the event was
    /// applied originally.
    pub(super) fn replay_event(&mut self, event: &Envelope, payload: &Payload) -> Result<()> {
        let is_unapplied = self.record.next_unapplied_seq.is_some_and(|seq| seq <= event.seq);
        if !self.is_open() || is_unapplied {
            return Ok(());
        }
        let actions = self.run_algorithm(&EventRef { seq: event.seq, id: &event.id, payload });
        finish_if_invalid(actions).map(drop)
    }
}
