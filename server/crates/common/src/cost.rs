//! Meters computation in estimated nanoseconds of CPU time. The same work has the same cost on every
//! server, so a limit on it keeps the kernel deterministic where a clock would not.

use std::cell::Cell;

use runlog_proto::Json;
use serde_json::Value;

use crate::error::Error;

pub type Nanos = u64;
pub const MILLISECOND: Nanos = 1_000_000;
/// To read, parse or copy one byte of JSON.
pub const BYTE_NANOS: Nanos = 2;
/// To allocate one value of a JSON tree.
pub const VALUE_NANOS: Nanos = 128;
/// A value takes about 100 bytes of memory, and as little as two bytes of text.
const MAX_DECODED_VALUES: u64 = 2_000_000;

thread_local! {
    /// Thread-local, since libraries pass no state to callbacks. Metered code never changes
    /// threads.
    static SPENT_NANOS: Cell<Nanos> = const { Cell::new(0) };
    static LIMIT_NANOS: Cell<Nanos> = const { Cell::new(Nanos::MAX) };
}

#[derive(Debug, thiserror::Error)]
#[error("it needs more computation than is allowed")]
pub struct QuotaExceeded;

impl From<QuotaExceeded> for Error {
    fn from(error: QuotaExceeded) -> Self {
        Self::Invalid(error.to_string())
    }
}

/// Adds `cost` to the meter. Call this before the work, and skip the work on an error.
pub fn charge_cost(cost: Nanos) -> Result<(), QuotaExceeded> {
    let spent_nanos = SPENT_NANOS.get().saturating_add(cost);
    SPENT_NANOS.set(spent_nanos);
    if spent_nanos > LIMIT_NANOS.get() { Err(QuotaExceeded) } else { Ok(()) }
}

/// Restores the enclosing meter, also after a panic.
struct MeterGuard {
    spent_nanos: Nanos,
    limit_nanos: Nanos,
}

impl Drop for MeterGuard {
    fn drop(&mut self) {
        SPENT_NANOS.set(self.spent_nanos.saturating_add(SPENT_NANOS.get()));
        LIMIT_NANOS.set(self.limit_nanos);
    }
}

/// Runs `operation`, and returns its result and cost. If the cost exceeds `quota`, some work was
/// skipped and the caller must discard the result. Enclosing quotas also apply.
pub fn run_with_quota<T>(quota: Nanos, operation: impl FnOnce() -> T) -> (T, Nanos) {
    let outer_meter =
        MeterGuard { spent_nanos: SPENT_NANOS.replace(0), limit_nanos: LIMIT_NANOS.get() };
    let remaining_nanos = match outer_meter.limit_nanos {
        Nanos::MAX => Nanos::MAX,
        limit => limit.saturating_sub(outer_meter.spent_nanos),
    };
    LIMIT_NANOS.set(quota.min(remaining_nanos));
    (operation(), SPENT_NANOS.get())
}

/// At least the number of values in a JSON text, and at most one more for each empty container.
fn count_values(text: &str) -> u64 {
    let (mut count, mut is_in_string, mut bytes) = (1, false, text.bytes());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => is_in_string = !is_in_string,
            b',' | b'[' | b'{' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
}

/// Decodes `text` into a tree, unless that would take too much memory.
pub fn decode_text(text: &str) -> Result<Value, String> {
    charge_cost(text.len() as u64 * BYTE_NANOS).map_err(|error| error.to_string())?;
    let count = count_values(text);
    if count > MAX_DECODED_VALUES {
        return Err(format!("{count} JSON values is over the limit of {MAX_DECODED_VALUES}"));
    }
    charge_cost(count * VALUE_NANOS).map_err(|error| error.to_string())?;
    serde_json::from_str(text).map_err(|error| error.to_string())
}

pub fn decode_json(json: &Json) -> Result<Value, String> {
    decode_text(json.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outer_quota_limits_and_includes_inner_cost() {
        let run_inner = || run_with_quota(1_000, || [60, 60].map(|cost| charge_cost(cost).is_ok()));
        assert_eq!(run_with_quota(100, run_inner), (([true, false], 120), 120));
        assert!(charge_cost(Nanos::MAX).is_ok(), "no quota remains");
        assert_eq!(run_with_quota(100, || charge_cost(100).is_ok()), (true, 100));
    }

    #[test]
    fn value_limit_ignores_punctuation_in_strings() {
        assert_eq!(count_values(r#"{"a":[1,2],"b":"\",[{"}"#), 5);
        let commas = ",".repeat(MAX_DECODED_VALUES as usize);
        assert!(decode_text(&format!("\"{commas}\"")).is_ok());
        let error = decode_text(&format!("[{}0]", commas.replace(',', "0,"))).unwrap_err();
        assert!(error.contains("over the limit of 2000000"), "{error}");
    }
}
