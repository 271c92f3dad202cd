//! Guarantee 6: open runs obey the current policy, and each turn of a session has the current
//! agent.

use anyhow::{Result, ensure};

use crate::{
    parse_data,
    sim::{
        Simulation,
        history::History,
        observer::{RecordedRun, get_run_key},
    },
};

pub fn check_policy(sim: &Simulation, history: &History, record: &RecordedRun) -> Result<()> {
    let (Some(change), Some(lengths)) =
        (&sim.scenario.policy_change, &history.log_lengths_at_change)
    else {
        return Ok(());
    };
    let run_key = get_run_key(&record.log[0]);
    let length = lengths.get(&run_key).copied();
    let is_after_change = |seq| seq >= length.unwrap_or(record.copied_count);
    for start in
        record.filter_by_type("aaa.tool.started").filter(|start| is_after_change(start.seq))
    {
        let tool = parse_data(start)["name"].as_str().unwrap_or_default().to_owned();
        let entry = change.config.tools.get(&tool);
        let mut grants = record.filter_by_type("aaa.approval.granted");
        ensure!(
            entry
                .and_then(|entry| entry.requires_approval.as_ref())
                .is_none_or(|rule| !rule.is_always_required())
                || grants
                    .any(|grant| grant.causation_id == start.causation_id && grant.seq < start.seq),
            "promise 6: {} started without the approval that the current policy requires",
            start.id
        );
    }
    let prompt = record.filter_by_type("aaa.llm.requested").next();
    match prompt.map(|request| request.data.contains(change.marker)) {
        Some(true) => ensure!(length.is_none(), "promise 6: it has not kept its definition"),
        Some(false) => {
            ensure!(
                !history.turns_after_change.contains(&run_key),
                "promise 6: it has an old agent"
            )
        }
        None => {}
    }
    Ok(())
}
