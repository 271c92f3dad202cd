//! Invariants of each log, under any faults.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use runlog_proto::{ids, v1};

use crate::{
    parse_data,
    sim::{
        copies::is_imported,
        observer::{RecordedRun, RecordedRuns},
        workload::{ECHO, NOTE},
    },
};

const REQUEST_TYPES: [&str; 3] =
    ["aaa.llm.requested", "aaa.tool.requested", "aaa.validate.requested"];
/// A write-back has its result after the end of its run.
const MEMORY_RESULT_TYPES: [&str; 2] = ["aaa.memory.completed", "aaa.memory.failed"];
const RESULT_TYPES: [&str; 5] = [
    "aaa.llm.completed",
    "aaa.llm.failed",
    "aaa.tool.completed",
    "aaa.tool.failed",
    "aaa.validate.completed",
];

pub fn check_log(record: &RecordedRun, records: &RecordedRuns) -> Result<()> {
    let completions: Vec<_> = record.filter_by_type("aaa.run.completed").collect();
    ensure!(completions.len() == 1, "promise 3: it has {} completions", completions.len());
    let mut earlier_ids = BTreeSet::new();
    for (seq, event) in (0..).zip(&record.log) {
        let (id, event_type) = (event.id.as_str(), event.r#type.as_str());
        ensure!(event.seq == seq, "its log has a gap at {seq}");
        ensure!(earlier_ids.insert(id), "promise 3: it has two events {id}");
        let is_result = RESULT_TYPES.contains(&event_type);
        let request = ids::request_of(id).filter(|request| earlier_ids.contains(request));
        let needs_request = is_result || MEMORY_RESULT_TYPES.contains(&event_type);
        ensure!(
            needs_request == request.is_some(),
            "promise 3: {id} is not the result of a request"
        );
        let is_work =
            is_result || REQUEST_TYPES.contains(&event_type) || event_type == "aaa.tool.started";
        ensure!(!is_work || seq < completions[0].seq, "it has {event_type} {id} after its end");
    }
    check_parent_and_children(record, records)?;
    check_echoes(record)
}

fn check_parent_and_children(
    RecordedRun { run, .. }: &RecordedRun,
    records: &RecordedRuns,
) -> Result<()> {
    let get_related_run = |id: &str| {
        let related_run = records.get(&(run.tenant.clone(), id.into()));
        related_run.with_context(|| format!("promise 2: the related run {id} does not exist"))
    };
    for start_event in get_related_run(&run.run_id)?.filter_by_type("aaa.child.started") {
        get_related_run(parse_data(start_event)["child_run_id"].as_str().unwrap_or_default())?;
    }
    if run.parent_run_id.is_empty() {
        return Ok(());
    }
    let parent = get_related_run(&run.parent_run_id)?;
    let find_child_events = |event_type| -> Vec<_> {
        parent
            .filter_by_type(event_type)
            .map(parse_data)
            .filter(|event_data| event_data["child_run_id"] == *run.run_id)
            .collect()
    };
    let (starts, completions) =
        (find_child_events("aaa.child.started"), find_child_events("aaa.child.completed"));
    ensure!(
        starts.len() == 1
            && completions.len() == 1
            && completions[0]["outcome"]["kind"] == *run.status,
        "promise 2: it ended as {}, and its parent has {starts:?} and {completions:?}",
        run.status
    );
    Ok(())
}

/// A group handles a run's events in order, and what its handler returns is stored once.
fn check_echoes(record: &RecordedRun) -> Result<()> {
    // An import has its source's backlog. A fork or a retry delivers only its new events.
    let filter_events = |event_type| {
        let events = record.filter_by_type(event_type);
        events.filter(|event| is_imported(&record.run) || !record.is_copied(event))
    };
    let note_seqs: Vec<_> = filter_events(NOTE).map(|note| Some(note.seq)).collect();
    let echo = |echo: &v1::Event| parse_data(echo)["seq"].as_u64();
    let echoed_seqs: Vec<_> = filter_events(ECHO).map(echo).collect();
    ensure!(
        note_seqs == echoed_seqs,
        "expected a group to handle {note_seqs:?}, but it handled {echoed_seqs:?}"
    );
    Ok(())
}
