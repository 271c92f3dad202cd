//! A ledger, as commands print it.

use std::fmt;

use runlog_sdk::v1;
use serde::Serialize;

use super::output::format_count;

/// The output form of a ledger.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Spend {
    pub steps: u64,
    pub tokens: u64,
    pub cost: f64,
}

impl From<Option<v1::Ledger>> for Spend {
    fn from(ledger: Option<v1::Ledger>) -> Self {
        let v1::Ledger { steps, tokens, cost } = ledger.unwrap_or_default();
        Self { steps, tokens, cost }
    }
}

impl fmt::Display for Spend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (steps, tokens) =
            (format_count(self.steps, "step"), format_count(self.tokens, "token"));
        write!(f, "{steps}, {tokens}, ${:.4}", self.cost)
    }
}
