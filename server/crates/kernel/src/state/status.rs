//! A run's status key, from which other runs learn that it is paused or has ended.

use std::sync::Arc;

use runlog_common::{codec::decode, error::Result};
use runlog_proto::catalog::PauseReason;

use super::{TransactionBuffer, keys::RunKey, run_record::RunRecord};

impl RunKey {
    pub fn has_ended(&self, buffer: &mut TransactionBuffer) -> bool {
        buffer.get(&self.status_key()).is_some_and(|value| value.is_empty())
    }
}

impl RunRecord {
    /// Returns the id and the reason of the outermost paused run among `run` and its ancestors.
    pub fn find_pause(
        &self,
        buffer: &mut TransactionBuffer,
        run: &RunKey,
    ) -> Result<Option<(Arc<str>, PauseReason)>> {
        let mut pause = self.pause.map(|reason| (run.id.clone(), reason));
        for ancestor in self.ancestors.iter().rev() {
            let value = buffer.get(&run.with_id(ancestor.id.clone()).status_key());
            if let Some(value) = value.filter(|value| !value.is_empty()) {
                pause = Some((ancestor.id.clone(), decode(&value)?));
            }
        }
        Ok(pause)
    }
}
