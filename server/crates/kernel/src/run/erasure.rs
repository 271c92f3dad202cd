//! The kernel's part of an erasure: the tombstone, and the index of runs that use an inline
//! definition.

use std::collections::BTreeSet;

use runlog_agent::is_inline;
use runlog_common::{
    codec::decode,
    error::{Error, ErrorReason, Result},
    kv::entry_kind::EntryKind,
};

use crate::{
    MAX_WORK_UNITS, Reply, Transition,
    state::{
        call::{Call, CallKey},
        erasure::{EraseOptions, ErasureProgress, ErasureStage},
        keys::{self, RunKey},
        run_record::RunRecord,
    },
    step::run::{CLIENT_SOURCE, Run},
};

impl Transition<'_> {
    pub(crate) fn begin_erasure(
        &mut self,
        key: &RunKey,
        incarnation: u64,
        options: &EraseOptions,
    ) -> Result<Reply> {
        match RunRecord::find(self.buffer, key)? {
            Some(record) if record.incarnation == incarnation => {
                self.with_run(key, |run| run.begin_erasure(options))
            }
            _ => Ok(Reply::Done),
        }
    }

    /// Checks that no erasure has removed a new run's definitions since they were cached, and
    /// records the use of its inline definitions so that no erasure removes them.
    pub(crate) fn retain_definitions(&mut self, run: &RunKey, hash: &str) -> Result<()> {
        let (mut pending_hashes, mut visited_hashes, mut are_all_stored) =
            (vec![hash.to_owned()], BTreeSet::new(), true);
        while let Some(hash) = pending_hashes.pop() {
            are_all_stored &=
                self.buffer.get_hot_key(&keys::definition_key(&run.tenant, &hash)).is_some();
            if is_inline(&hash) {
                self.buffer.set(run.definition_use_key(&hash), Default::default());
            }
            match self.host.as_read_only().load_definition(self.buffer, &run.tenant, &hash) {
                Ok(definition) => {
                    let agent_hashes = definition.resolved.agents.values();
                    pending_hashes.extend(
                        agent_hashes
                            .filter(|hash| visited_hashes.insert(hash.to_string()))
                            .cloned(),
                    );
                }
                Err(_) if !are_all_stored => {}
                Err(error) => return Err(error),
            }
        }
        let message = "an erasure has just removed this definition: try again";
        if are_all_stored {
            Ok(())
        } else {
            Err(Error::Rejected(ErrorReason::DefinitionGone, message.into()))
        }
    }
}

impl Run<'_, '_> {
    /// Sets the tombstone, ends the run, and drops as many calls as fit in a transition. Afterwards
    /// the run accepts no reports, and engine events are stored scrubbed.
    fn begin_erasure(&mut self, options: &EraseOptions) -> Result<Reply> {
        let previous_erasure =
            self.transition.buffer.read::<ErasureProgress>(&self.key.erasure_key())?;
        if previous_erasure
            .is_none_or(|previous_erasure| options.delete && !previous_erasure.options.delete)
        {
            let (options, stage) = (options.clone(), ErasureStage::Log(0));
            let erasure = ErasureProgress {
                options,
                stage,
                event_count: 0,
                blob_count: 0,
                provider_state_count: 0,
            };
            self.transition.buffer.write(self.key.erasure_key(), &erasure);
        }
        self.record.is_erased = true;
        self.cancel_run("the run is being erased", CLIENT_SOURCE)?;
        let calls = [EntryKind::Request, EntryKind::Delivery]
            .map(|kind| self.list_entries(kind, MAX_WORK_UNITS / 2));
        let has_more = calls.iter().any(|calls| calls.len() == MAX_WORK_UNITS / 2);
        for (_, value) in calls.concat() {
            let call: Call = decode(&value)?;
            match call.key {
                CallKey::Delivery(group) => self.drop_deliveries(group)?,
                key @ CallKey::Request(_) => {
                    self.drop_call(call)?;
                    self.remove_call(key);
                }
            }
        }
        Ok(if has_more { Reply::HasMore } else { Reply::Done })
    }
}
