//! A paused tree starts no tool call.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::iter_lineage;
use crate::sim::{
    history::History,
    observer::{RecordedRuns, get_run_key},
};

/// The subscription delivers a tenant's events in commit order.
pub fn check_pauses(history: &History, records: &RecordedRuns) -> Result<()> {
    for (tenant, events) in &history.subscription_events {
        let mut paused_ids = BTreeSet::new();
        for event in events {
            match &*event.r#type {
                "runlog.run.paused" => _ = paused_ids.insert(&event.run_id),
                "runlog.run.resumed" => _ = paused_ids.remove(&event.run_id),
                "aaa.tool.started" => ensure!(
                    iter_lineage(records, &records[&get_run_key(event)])
                        .all(|record| !paused_ids.contains(&record.run.run_id)),
                    "{} started in {tenant}/{} while {paused_ids:?} were paused",
                    event.id,
                    event.run_id
                ),
                _ => {}
            }
        }
    }
    Ok(())
}
