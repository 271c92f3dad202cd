//! The settings for calls to a memory store.

use runlog_common::{bounds::seconds_to_millis, error::Result};
use runlog_config::MemoryConfig;
use runlog_proto::{memory::MemoryOp, v1};
use serde::{Deserialize, Serialize};

use super::settings::{ToolSettings, format_queue, resolve_lease_ttl_ms};
use crate::definition::memory_tools;

const DEFAULT_TIMEOUT_MS: u64 = 20_000;
const DEFAULT_ATTEMPTS: u32 = 3;

pub fn format_memory_queue(is_built_in: bool) -> String {
    format_queue(is_built_in, "memory", "store")
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemorySettings {
    pub queue: String,
    /// Whether a write may be retried.
    pub at_least_once: bool,
    pub timeout_ms: u64,
    pub lease_ttl_ms: u64,
    pub max_attempts: u32,
}

impl MemorySettings {
    pub fn from_declaration(store: &v1::MemoryDeclaration, is_built_in: bool) -> Self {
        Self {
            queue: format_memory_queue(is_built_in),
            at_least_once: is_built_in || store.delivery() == v1::Delivery::AtLeastOnce,
            timeout_ms: DEFAULT_TIMEOUT_MS,
            lease_ttl_ms: resolve_lease_ttl_ms(store.lease_ttl_ms),
            max_attempts: if store.max_attempts == 0 {
                DEFAULT_ATTEMPTS
            } else {
                store.max_attempts
            },
        }
    }

    /// Applies the overrides in `policy`, which take precedence over the declaration.
    pub fn with_overrides(self, policy: &MemoryConfig) -> Self {
        Self {
            timeout_ms: policy.timeout_s.map_or(self.timeout_ms, seconds_to_millis),
            max_attempts: policy.max_attempts.unwrap_or(self.max_attempts),
            ..self
        }
    }

    /// Builds the settings of the tool that exposes `op` to a model.
    pub fn build_tool_settings(&self, op: MemoryOp) -> Result<ToolSettings> {
        let Self { timeout_ms, lease_ttl_ms, max_attempts, .. } = *self;
        let declaration = v1::ToolDeclaration {
            timeout_ms,
            lease_ttl_ms,
            max_attempts,
            ..memory_tools::build_declaration(op)
        };
        let (queue, at_least_once) = (self.queue.clone(), self.is_retryable(op));
        Ok(ToolSettings {
            queue,
            at_least_once,
            ..ToolSettings::from_declaration(&declaration, false)?
        })
    }

    pub fn is_retryable(&self, op: MemoryOp) -> bool {
        self.at_least_once || op == MemoryOp::Recall
    }
}
