//! Measures the depth and age of each queue. Queues have no counters, because every transition would have
//! to write them, so this counts their keys.

use std::time::Duration;

use runlog_common::{error::Result, kv::KeyRange};
use runlog_kernel::state::keys::{self, RunKey};

use crate::{Engine, telemetry::Backlog};

const PAGE_SIZE: usize = 1_000;
/// Once this many calls are counted, further backlogs report their age and a depth of 1.
const MAX_COUNTED_CALLS: usize = 50_000;
const MAX_BACKLOGS: usize = 1_000;

impl Engine {
    /// Measures the backlogs in `remaining_range`, a subrange of [`keys::queues_range`], for
    /// `tenant_filter` or all tenants. Each is counted up to about `max_depth`.
    pub(crate) async fn measure_backlogs(
        &self,
        mut remaining_range: KeyRange,
        tenant_filter: Option<&str>,
        max_depth: usize,
    ) -> Result<Vec<Backlog>> {
        let now = self.now();
        let (mut backlogs, mut call_count) = (Vec::<Backlog>::new(), 0);
        let mut current_range =
            KeyRange { begin: remaining_range.begin.clone(), end: remaining_range.begin.clone() };
        while remaining_range.begin < remaining_range.end && backlogs.len() < MAX_BACKLOGS {
            let page_size = if call_count < MAX_COUNTED_CALLS { PAGE_SIZE } else { 1 };
            for (key, _) in self.db.read_page(&mut remaining_range, page_size).await? {
                if let Some(backlog) = backlogs.last_mut().filter(|_| current_range.contains(&key))
                {
                    (backlog.depth, call_count) = (backlog.depth + 1, call_count + 1);
                    // Each lane has its own order.
                    let (.., queued_at) = RunKey::parse_queued_call_key(&key)?;
                    let age = Duration::from_millis(now.saturating_sub(queued_at));
                    backlog.age = backlog.age.max(age);
                    continue;
                }
                let (queue, tenant, queued_at) = RunKey::parse_queued_call_key(&key)?;
                let prefix = keys::queue_prefix(&queue);
                let tenant_range =
                    KeyRange::from_prefix(&keys::extend(&prefix, tenant_filter.unwrap_or(&tenant)));
                if tenant_range.contains(&key) {
                    let age = Duration::from_millis(now.saturating_sub(queued_at));
                    backlogs.push(Backlog { queue, depth: 1, age });
                    (current_range, call_count) = (tenant_range, call_count + 1);
                } else if key < tenant_range.begin {
                    remaining_range = remaining_range.with_start(tenant_range.begin);
                } else {
                    remaining_range =
                        remaining_range.with_start(KeyRange::from_prefix(&prefix).end);
                }
            }
            if call_count >= MAX_COUNTED_CALLS
                || backlogs.last().is_some_and(|backlog| backlog.depth >= max_depth)
            {
                remaining_range = remaining_range.with_start(current_range.end.clone());
            }
        }
        Ok(backlogs)
    }
}
