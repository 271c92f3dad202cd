//! No tree spends more than its budget, counting the attempts whose replies were lost.

use anyhow::{Result, ensure};
use runlog_kernel::get_spend;
use runlog_proto::{Money, catalog::Budget};

use super::iter_lineage;
use crate::sim::{
    history::History,
    observer::{RecordedRun, RecordedRuns, get_run_key},
    scenario::{NANOS_PER_INPUT_TOKEN, NANOS_PER_OUTPUT_TOKEN},
};

const STEP_EVENT_TYPES: [&str; 4] =
    ["aaa.llm.completed", "runlog.llm.withheld", "aaa.tool.completed", "aaa.tool.failed"];

pub fn check_budget(history: &History, owner: &RecordedRun, records: &RecordedRuns) -> Result<()> {
    let is_in_tree = |record: &RecordedRun| {
        iter_lineage(records, record).any(|ancestor| std::ptr::eq(ancestor, owner))
    };
    let (mut step_count, mut tokens, mut cost) = (0, 0, Money::default());
    for record in records.values().filter(|record| is_in_tree(record)) {
        for event in record.log.iter().filter(|event| STEP_EVENT_TYPES.contains(&&*event.r#type)) {
            // What a retry keeps does not count against its budget, unlike what a fork copies.
            let is_kept = record.is_copied(event) && !record.run.retry_of.is_empty();
            step_count += u64::from(!is_kept && !record.is_reused(event));
            if record.is_copied(event) {
                let spend = get_spend(&event.payload()?);
                tokens += spend.tokens;
                cost.nanos += spend.cost.nanos;
            }
        }
    }
    for attempt in &history.attempts {
        if records.get(&get_run_key(&attempt.event)).is_some_and(is_in_tree) {
            let usage = attempt.billed_usage;
            tokens += usage.prompt_tokens + usage.completion_tokens;
            cost.nanos += usage.prompt_tokens * NANOS_PER_INPUT_TOKEN
                + usage.completion_tokens * NANOS_PER_OUTPUT_TOKEN;
        }
    }
    let budget = Budget::try_from(owner.run.budget.unwrap_or_default())?;
    ensure!(
        budget.max_steps.is_none_or(|limit| step_count <= limit)
            && budget.max_tokens.is_none_or(|limit| tokens <= limit)
            && budget.max_cost.is_none_or(|limit| cost <= limit),
        "promise 5: its tree took {step_count} steps, {tokens} tokens and {cost} under {budget:?}"
    );
    Ok(())
}
