//! Decides whether a commit may block its task's thread. On a fast disk, passing it to another
//! thread and back costs more than its sync.

use std::time::{Duration, Instant};

const MAX_COMMIT_BYTES: usize = 256 << 10;
const MAX_COMMIT_DURATION: Duration = Duration::from_millis(5);
/// After a slower commit, none is inline for this many times its duration. So slow commits block
/// the runtime's threads for at most a tenth of the time.
const BACKOFF_FACTOR: u32 = 10;

#[derive(Default)]
pub struct InlineCommitPolicy {
    backoff_deadline: Option<Instant>,
}

impl InlineCommitPolicy {
    pub fn allows_commit(&self, byte_count: usize, now: Instant) -> bool {
        byte_count <= MAX_COMMIT_BYTES && self.backoff_deadline <= Some(now)
    }

    pub fn record_commit(&mut self, started_at: Instant, duration: Duration) {
        if duration > MAX_COMMIT_DURATION {
            let deadline = started_at + duration * BACKOFF_FACTOR;
            self.backoff_deadline = self.backoff_deadline.max(Some(deadline));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_commit_or_one_after_a_slow_commit_is_not_inline() {
        let (mut policy, start) = (InlineCommitPolicy::default(), Instant::now());
        policy.record_commit(start, MAX_COMMIT_DURATION);
        assert!(policy.allows_commit(MAX_COMMIT_BYTES, start));
        assert!(!policy.allows_commit(MAX_COMMIT_BYTES + 1, start));
        policy.record_commit(start, Duration::from_secs(1));
        policy.record_commit(start + Duration::from_secs(1), Duration::from_millis(6));
        assert!(!policy.allows_commit(1, start + Duration::from_secs(9)));
        assert!(policy.allows_commit(1, start + Duration::from_secs(10)));
    }
}
