//! Checks scrubbed runs, and avoids reporting a concurrent erasure as corruption.

use std::sync::Arc;

use runlog_common::error::{Error, Result};
use runlog_kernel::state::{
    erasure::{ErasureProgress, ErasureStage, parse_retained_spend},
    keys::RunKey,
    log,
    run_record::RunRecord,
};
use runlog_proto::catalog::Ledger;

use super::references::RunSnapshot;
use crate::Engine;

const MAX_PAGE_BATCHES: usize = 64;

impl Engine {
    pub(super) async fn check_log(
        self: &Arc<Self>,
        run: &RunKey,
        snapshot: &RunSnapshot,
    ) -> Result<Vec<String>> {
        let record = &snapshot.record;
        let problems = match record.is_erased {
            true => self.check_scrubbed_log(run, record).await,
            false => self.verify_by_replay(run, snapshot).await,
        };
        if problems.as_ref().is_ok_and(Vec::is_empty) {
            return problems;
        }
        // An erasure may have modified the log while it was being read.
        let is_stable = self.db.run_transaction(|buffer| {
            let stage =
                buffer.read::<ErasureProgress>(&run.erasure_key())?.map(|erasure| erasure.stage);
            let is_unchanged = record.check_unchanged(buffer, run).is_ok();
            Ok(is_unchanged && stage.is_none_or(|stage| stage == ErasureStage::Done))
        });
        if is_stable.await? { problems } else { Ok(Vec::new()) }
    }

    async fn check_scrubbed_log(&self, run: &RunKey, record: &RunRecord) -> Result<Vec<String>> {
        let (mut seq, mut ledger) = (0, Ledger::default());
        while seq < record.next_seq {
            let events = self
                .db
                .run_transaction(|buffer| log::read_events(buffer, run, seq, MAX_PAGE_BATCHES))
                .await?;
            if events.is_empty() {
                return Ok(vec![format!("its log lacks event {seq}")]);
            }
            for event in events {
                let is_marker = event.envelope.event_type == "aaa.run.erased";
                let is_expected =
                    if seq + 1 == record.next_seq { is_marker } else { event.is_scrubbed() };
                let (true, log::StoredData::Inline(data)) =
                    (is_expected && event.envelope.seq == seq, &event.data)
                else {
                    return Ok(vec![format!(
                        "event {seq} is missing, or has outlived the erasure"
                    )]);
                };
                let spend = parse_retained_spend(data)
                    .map_err(|error| Error::Corrupt(format!("event {seq}: {error}")))?;
                (seq, ledger) = (seq + 1, ledger + spend);
            }
        }
        let problem = (ledger != record.ledger)
            .then(|| "its record and its log disagree on its ledger".into());
        Ok(problem.into_iter().collect())
    }
}
