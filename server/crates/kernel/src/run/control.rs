//! The actions that an operator applies to one run.

use runlog_common::error::Result;
use runlog_proto::{
    catalog::{PauseReason, Payload, RunPaused, RunRetried},
    ids,
};

use crate::{
    ControlAction, Reply,
    step::run::{CLIENT_SOURCE, EventOrigin, Run},
};

impl Run<'_, '_> {
    pub fn apply_control_action(
        &mut self,
        action: &ControlAction,
        by: Option<String>,
    ) -> Result<Reply> {
        let first_seq = self.record.next_seq;
        match action {
            ControlAction::Pause => {
                self.check_open()?;
                let pause = RunPaused { reason: PauseReason::Operator, message: None, by };
                self.pause_run(pause, CLIENT_SOURCE)?;
            }
            ControlAction::Resume => {
                self.check_can_resume()?;
                self.resume_run(by)?;
            }
            ControlAction::UpdateBudget(changes) => self.update_budget(*changes, by)?,
            ControlAction::RecordRetry(run_id) => {
                if self.record.retried_by.is_none() && !self.record.is_erased {
                    let payload = Payload::RunRetried(RunRetried { run_id: run_id.clone() });
                    self.record_control_event(payload, CLIENT_SOURCE)?;
                }
            }
        }
        Ok(if self.record.next_seq > first_seq { Reply::Updated } else { Reply::Done })
    }

    /// Records an event that has no cause, and updates the listings that it changes.
    pub fn record_control_event(&mut self, payload: Payload, source: &'static str) -> Result<()> {
        let id = ids::derived(&format!("{}/control", self.key.id), self.record.next_seq as u32);
        let old_facets = self.record.list_facets();
        self.record_event(EventOrigin::new(id, "", source), payload)?;
        self.update_listings(&old_facets);
        Ok(())
    }
}
