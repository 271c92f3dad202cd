//! The kernel's interface to the server that runs it.

use std::sync::Arc;

use runlog_agent::{Definition, ModelSettings, ToolRules, ToolSettings};
use runlog_common::error::Result;
use runlog_config::{
    Limits, ProviderConfig,
    guards::{Analysis, AnalysisRequest, Guard},
};

use crate::state::{TransactionBuffer, call::ClockId, index::AttemptKind, keys::RunKey};

/// The definitions, configuration and current policy. It is all that restoring, verifying or
/// inspecting a run needs.
pub trait ReadOnlyHost {
    fn load_definition(
        &self,
        buffer: &mut TransactionBuffer,
        tenant: &str,
        hash: &str,
    ) -> Result<Arc<Definition>>;
    fn get_limits(&self, tenant: &str) -> &Limits;
    fn get_provider(&self, name: &str) -> Option<&ProviderConfig>;
    /// Whether the current policy lets the tenant use what `queue` serves.
    fn is_queue_allowed(&self, tenant: &str, queue: &str) -> bool;
    /// What the current policy and the connected workers require of calls to a tool.
    fn get_tool_rules(&self, tenant: &str, settings: &ToolSettings) -> ToolRules;
    /// Returns the reason why the current policy denies the tenant `tool`, if it does.
    fn find_tool_denial_reason(
        &self,
        buffer: &mut TransactionBuffer,
        tenant: &str,
        tool: &str,
    ) -> Option<String>;
    /// Whether commands are redacted before they arrive.
    fn is_redaction_enabled(&self) -> bool;
    /// The currently configured guards of all tenants.
    fn get_guards(&self) -> &[Arc<Guard>];
    /// The current settings of a model that a run's definition may lack.
    fn resolve_model(&self, model: &str) -> Result<ModelSettings>;
}

/// What applying a command also needs: the clock, randomness, workers and watchers.
pub trait Host {
    fn as_read_only(&self) -> &dyn ReadOnlyHost;
    fn server_id(&self) -> u64;
    /// The clock that provided the transition's time.
    fn get_clock_id(&self) -> ClockId;
    fn generate_random(&mut self) -> u64;
    /// Reserves a slot on a connected worker, if one is free.
    fn reserve_slot(&mut self, request: &SlotRequest) -> Option<SlotReservation>;
    /// Whether a rate limit applies to a call in `queue`, which must then wait in that queue for its
    /// [`crate::Admission`]. `model` has no provider prefix, and is empty for other calls.
    fn is_rate_limited(&self, queue: &str, model: &str, tenant: &str) -> bool;
    fn is_connected(&self, worker_id: &str) -> bool;
    fn is_watched(&self, run: &RunKey) -> bool;
    fn is_awaited(&self, run: &RunKey) -> bool;
    /// Returns `None` if the analysis is too expensive to compute now. The host then discards the
    /// transition, and applies its command again with the result.
    fn analyze_text(&mut self, request: AnalysisRequest) -> Option<Arc<Analysis>>;
}

/// The host of a transition that applies no command, and so starts no run, timer or lease.
pub struct OfflineHost<'a>(pub &'a dyn ReadOnlyHost);

impl Host for OfflineHost<'_> {
    fn as_read_only(&self) -> &dyn ReadOnlyHost {
        self.0
    }

    fn server_id(&self) -> u64 {
        unreachable!("an offline transition sets no timer")
    }

    fn get_clock_id(&self) -> ClockId {
        unreachable!("an offline transition grants no lease")
    }

    fn generate_random(&mut self) -> u64 {
        unreachable!("an offline transition is deterministic")
    }

    fn reserve_slot(&mut self, _: &SlotRequest) -> Option<SlotReservation> {
        None
    }

    fn is_rate_limited(&self, _: &str, _: &str, _: &str) -> bool {
        false
    }

    fn is_connected(&self, _: &str) -> bool {
        false
    }

    fn is_watched(&self, _: &RunKey) -> bool {
        false
    }

    fn is_awaited(&self, _: &RunKey) -> bool {
        false
    }

    fn analyze_text(&mut self, request: AnalysisRequest) -> Option<Arc<Analysis>> {
        Some(request.analyze().into())
    }
}

/// A request for a worker slot for one call.
pub struct SlotRequest<'a> {
    pub queue: &'a str,
    pub tenant: &'a str,
    pub root: &'a str,
    pub attempt_kind: AttemptKind,
    /// Whether the call was queued. A new call must not be leased before queued calls.
    pub has_waited: bool,
    /// The id of the worker to use if it has a free slot, whatever its load.
    pub preferred_worker: Option<&'a str>,
}

pub struct SlotReservation {
    pub worker_id: Arc<str>,
    pub worker_name: Arc<str>,
    pub session: u64,
    /// The host's index of the slot. The host releases every slot that no effect refers to.
    pub slot_index: usize,
}
