//! Applies a step's result to its function before the result has committed.

use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use runlog_proto::limits::MAX_INLINE_BYTES;
use tokio::time::Instant;

use super::{
    Event,
    instance::{CachedInstance, InstanceCache, Slot, StepOutput},
};
use crate::{
    Failure, Json,
    catalog::{EarlyResult, Payload, ToolCompleted},
    run::to_millis,
    v1,
};

/// How long a step's result waits for the function's reaction. A crash meanwhile loses the result.
const REACTION_TIMEOUT: Duration = Duration::from_millis(50);

pub(super) struct StepAttempt {
    pub result_id: String,
    pub request_seq: u64,
    pub run_id: String,
    pub call_id: String,
    pub name: String,
    pub meta: Json,
    /// By the server's clock.
    pub started_at_ms: u64,
    pub received_at: Instant,
    /// The log may get the result in another form.
    pub is_provisional: bool,
    pub incarnation: u64,
    pub instance_cache: Arc<InstanceCache>,
    pub slot: Slot,
}

impl StepAttempt {
    pub async fn finish(self: Box<Self>, result: Result<Json, Failure>) -> StepOutput {
        let value = result.map_err(|mut failure| {
            failure.park = false;
            failure
        })?;
        let can_react = !self.is_provisional
            && !self.instance_cache.is_replay_forced
            && value.as_str().len() <= MAX_INLINE_BYTES;
        let reaction = if can_react { self.collect_reaction(&value).await } else { None };
        Ok((value, reaction))
    }

    /// After `None`, the result is delivered as usual. If the code has failed, that delivery parks
    /// the run.
    async fn collect_reaction(self: Box<Self>, value: &Json) -> Option<v1::Reaction> {
        let mut cached = self.slot.try_lock().ok()?;
        let previous_stamp =
            cached.as_deref().and_then(CachedInstance::get_stamp_if_uncontended)?;
        let mut instance = cached.take()?;
        let time_ms = self.started_at_ms + to_millis(self.received_at.elapsed());
        let completed = ToolCompleted {
            call_id: self.call_id,
            name: self.name,
            result: value.clone(),
            early: Some(EarlyResult { request_seq: self.request_seq, time_ms }),
            corrected_arguments: None,
        };
        let result = Event {
            id: self.result_id,
            seq: self.request_seq,
            run_id: self.run_id,
            time: UNIX_EPOCH + Duration::from_millis(time_ms),
            meta: self.meta,
            payload: Payload::ToolCompleted(completed),
        };
        let handled =
            instance.handle_early(result, Instant::now() + REACTION_TIMEOUT).await.ok()?;
        match instance.has_finished() {
            true => self.instance_cache.remove_slot(self.incarnation),
            false => *cached = Some(instance),
        }
        Some(v1::Reaction { previous_stamp, time_ms, handled: Some(handled) })
    }
}
