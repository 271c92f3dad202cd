//! A run's distributed trace context. Span ids are derived, so any server can end any span.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    pub id: u128,
    /// The span of the caller or of the parent run, or 0.
    pub parent_span_id: u64,
    pub is_sampled: bool,
    /// Whether the run has its own spans. If not, the caller's context is only propagated.
    pub is_recorded: bool,
    /// The caller's `tracestate`.
    pub state: String,
}

impl Trace {
    /// Returns the context for work within the span `span_id`.
    pub fn with_parent_span(&self, span_id: u64) -> Self {
        Self {
            parent_span_id: if self.is_recorded { span_id } else { self.parent_span_id },
            ..self.clone()
        }
    }

    /// The W3C header.
    pub fn format_traceparent(&self) -> String {
        format!(
            "00-{:032x}-{:016x}-{:02x}",
            self.id,
            self.parent_span_id,
            u8::from(self.is_sampled)
        )
    }
}

/// Derives a span id from `parts`. It is never 0, which means no span.
pub fn derive_span_id(parts: &[u64]) -> u64 {
    let hash = parts.iter().fold(Sha256::new(), |hash, part| hash.chain_update(part.to_be_bytes()));
    hash.finalize().iter().take(8).fold(0, |id, byte| id << 8 | u64::from(*byte)).max(1)
}
