//! Range checks for user-supplied numbers.

use runlog_proto::catalog::Budget;

use crate::error::{Error, Result};

/// 100 years, so that no deadline overflows a timestamp.
const MAX_SECONDS: f64 = 100.0 * 365.0 * 86_400.0;

/// Rejects a `count` outside `1..=max_count`.
pub fn check_count(field: &str, count: usize, max_count: usize) -> Result<()> {
    if (1..=max_count).contains(&count) {
        return Ok(());
    }
    Err(Error::invalid(field, format_args!("{count} is not from 1 to {max_count}")))
}

pub fn check_budget(budget: &Budget) -> Result<()> {
    budget.deadline_s.map_or(Ok(()), |seconds| check_seconds("budget.deadline_s", seconds))
}

pub fn check_seconds(field: &str, seconds: f64) -> Result<()> {
    if seconds > 0.0 && seconds <= MAX_SECONDS {
        return Ok(());
    }
    Err(Error::invalid(field, format_args!("{seconds} must be above 0 and at most 100 years")))
}

pub fn seconds_to_millis(seconds: f64) -> u64 {
    (seconds * 1e3).ceil() as u64
}
