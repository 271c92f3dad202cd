//! A fork, a retry or an import has its source's events and results, and executes none of them again.

use anyhow::{Context, Result, ensure};
use runlog_proto::{ids, v1};
use serde_json::Value;

use super::find_root;
use crate::{
    parse_data,
    sim::{
        copies::{EXPORT_TENANT, is_imported},
        history::History,
        observer::{RecordedRun, RecordedRuns},
    },
};

/// Returns the run whose log `record` begins with, or that it retries.
pub fn find_source<'a>(records: &'a RecordedRuns, record: &RecordedRun) -> Option<&'a RecordedRun> {
    let v1::Run { tenant, run_id, retry_of, forked_from, .. } = &record.run;
    let (tenant, source_id) = match &record.run {
        run if is_imported(run) => (EXPORT_TENANT, run_id),
        _ if retry_of.is_empty() => (&**tenant, forked_from),
        _ => (&**tenant, retry_of),
    };
    records.get(&(tenant.into(), source_id.clone())).filter(|_| record.copied_count > 0)
}

pub fn check_copied_logs(history: &History, records: &RecordedRuns) -> Result<()> {
    for record in records.values().filter(|record| record.copied_count > 0) {
        let v1::Run { tenant, run_id, .. } = &record.run;
        check_copied_log(records, record).with_context(|| format!("the copy {tenant}/{run_id}"))?;
    }
    for import in &history.imports {
        let record = &records[&import.key];
        ensure!(
            record.copied_count >= import.source_length,
            "promise 1: {:?} had {} events before its export, and {} were imported",
            import.key,
            import.source_length,
            record.copied_count
        );
        let was_open = record.filter_new_events().any(|event| event.r#type == "aaa.run.completed");
        let mut holds = record.filter_by_type("runlog.tools.held").map(parse_data);
        let is_held = holds.any(|hold| hold["tools"].is_null());
        ensure!(
            is_held == (was_open && !import.source_stopped),
            "promise 4: {:?} has is_held={is_held} after source_stopped={}",
            import.key,
            import.source_stopped
        );
    }
    Ok(())
}

fn check_copied_log(records: &RecordedRuns, record: &RecordedRun) -> Result<()> {
    let source = find_source(records, record).context("its source does not exist")?;
    let copied_events = &record.log[..record.copied_count as usize];
    if is_imported(&record.run) {
        for (copy, original) in copied_events.iter().zip(&source.log) {
            let expected = v1::Event { tenant: copy.tenant.clone(), ..original.clone() };
            ensure!(*copy == expected, "promise 1: {original:?} was imported as {copy:?}");
        }
    } else if record.run.retry_of.is_empty() {
        let prefix_length = record.run.forked_at_seq as usize + 1;
        ensure!(copied_events.len() >= prefix_length, "it lacks events before its fork point");
        for (copy, original) in copied_events[..prefix_length].iter().zip(&source.log) {
            ensure!(
                copy.r#type == original.r#type || copy.r#type == "runlog.event.omitted",
                "{original:?} was copied as {copy:?}"
            );
        }
        let extra_event = copied_events[prefix_length..]
            .iter()
            .find(|event| ids::request_of(&event.id).is_none());
        ensure!(extra_event.is_none(), "it has copied {extra_event:?} from after its fork point");
    }
    Ok(())
}

/// Returns what the tool `request` of `record` returned, or what a person resolved it with.
fn find_tool_result(record: &RecordedRun, request: &v1::Event) -> Option<Value> {
    let mut results = record.log.iter().filter(|event| {
        event.causation_id == request.id
            && ["aaa.tool.completed", "runlog.tool.resolved"].contains(&&*event.r#type)
    });
    results.next().map(|result| parse_data(result)["result"].take())
}

/// Checks that `result`, which `record` has copied or reused, is that of the original call.
pub fn check_kept_result(
    records: &RecordedRuns,
    record: &RecordedRun,
    request: &v1::Event,
    result: &v1::Event,
) -> Result<()> {
    if result.r#type != "aaa.tool.completed" {
        return Ok(());
    }
    let describe_call = |event: &v1::Event| {
        let mut data = parse_data(event);
        (data["name"].take(), data["arguments"].take())
    };
    let is_original = |source: &RecordedRun, original: &v1::Event| {
        describe_call(original) == describe_call(request)
            && find_tool_result(source, original) == find_tool_result(record, request)
    };
    let has_original = if record.is_copied(result) {
        // A copied request keeps its seq.
        let source = find_source(records, record).context("its source does not exist")?;
        source.log.get(request.seq as usize).is_some_and(|original| is_original(source, original))
    } else {
        let root = find_root(records, record);
        let earlier_roots =
            Vec::from_iter(std::iter::successors(find_source(records, root), |run| {
                find_source(records, run)
            }));
        records.values().any(|source| {
            earlier_roots.iter().any(|root| std::ptr::eq(*root, find_root(records, source)))
                && source.filter_by_type("aaa.tool.requested").any(|call| is_original(source, call))
        })
    };
    ensure!(has_original, "promise 3: the kept result {} is not its original's", result.id);
    Ok(())
}

/// Whether `record` retries the tool `request`, whose original may have had an effect.
pub fn is_repeated_call(records: &RecordedRuns, record: &RecordedRun, request: &v1::Event) -> bool {
    let source = find_source(records, record)
        .filter(|_| !record.run.retry_of.is_empty() && record.is_copied(request));
    source.is_some_and(|source| {
        let original_id = &source.log[request.seq as usize].id;
        let has_event = |event_type| {
            source.filter_by_type(event_type).any(|event| event.causation_id == *original_id)
        };
        has_event("aaa.tool.started") && !has_event("runlog.tool.resolved")
    })
}
