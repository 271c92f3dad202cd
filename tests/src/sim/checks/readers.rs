//! Checks that what clients observed matches the logs.

use anyhow::{Context, Result, ensure};
use runlog_proto::{ids, v1};

use super::previews::check_previews;
use crate::{
    parse_data,
    sim::{
        clients::SUBSCRIBED_TYPES,
        history::History,
        observer::{RecordedRun, RecordedRuns, get_run_key},
    },
};

/// Returns the events of a run that its tenant's subscription must deliver.
pub fn filter_subscribed_events(record: &RecordedRun) -> impl Iterator<Item = &v1::Event> {
    let is_subscribed = |event: &&v1::Event| {
        SUBSCRIBED_TYPES.iter().any(|pattern| ids::matches(pattern, &event.r#type))
    };
    record.filter_new_events().filter(is_subscribed)
}

pub fn check_client_observations(history: &History, records: &RecordedRuns) -> Result<()> {
    for observed_event in
        history.events.iter().chain(history.subscription_events.values().flatten())
    {
        let stored_value = records
            .get(&get_run_key(observed_event))
            .and_then(|record| record.log.get(observed_event.seq as usize));
        let is_same = |stored_value: &v1::Event| {
            stored_value == observed_event
                || observed_event.claimed && stored_value.id == observed_event.id
        };
        ensure!(
            stored_value.is_some_and(is_same),
            "promise 1: a client saw {observed_event:?}, which is not stored"
        );
    }
    for (run, updates) in &history.watches {
        check_previews(history, &records[run], updates)
            .with_context(|| format!("a watch of {run:?}"))?;
    }
    for (run, id) in &history.rejected_events {
        ensure!(
            records[run].find_event(id).is_none(),
            "{run:?} has the event {id}, which was rejected"
        );
    }
    for observed_run in &history.ended_runs {
        let stored_value =
            &records[&(observed_run.tenant.clone(), observed_run.run_id.clone())].run;
        ensure!(
            observed_run.outcome == stored_value.outcome,
            "promise 8: {observed_run:?} is stored as {stored_value:?}"
        );
    }
    for (run, call_id, granted) in &history.approval_decisions {
        let decision_type = if *granted { "aaa.approval.granted" } else { "aaa.approval.denied" };
        let count = records[run]
            .filter_new_events()
            .filter(|event| {
                event.r#type == decision_type && parse_data(event)["call_id"] == **call_id
            })
            .count();
        ensure!(
            count == 1,
            "promise 3: {run:?} has {count} {decision_type} for {call_id}, which was acknowledged"
        );
    }
    for ((tenant, run_id), record) in records {
        let delivered_seqs =
            history.subscription_events[tenant].iter().filter(|event| event.run_id == *run_id);
        let delivered_seqs: Vec<u64> = delivered_seqs.map(|event| event.seq).collect();
        let expected_seqs: Vec<u64> =
            filter_subscribed_events(record).map(|event| event.seq).collect();
        ensure!(
            delivered_seqs == expected_seqs,
            "a subscription delivered {delivered_seqs:?} of {tenant}/{run_id}, not {expected_seqs:?}"
        );
    }
    Ok(())
}
