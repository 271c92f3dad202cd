//! Checks the text that watchers received against the text that workers streamed.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use runlog_proto::{catalog::Payload, ids, v1};
use runlog_sdk::{Previews, RunUpdate};

use crate::sim::{history::History, observer::RecordedRun};

/// Checks the `updates` of one watcher of `record`, across its reconnections.
pub fn check_previews(
    history: &History,
    record: &RecordedRun,
    updates: &[RunUpdate],
) -> Result<()> {
    let run = &record.run;
    let find_streamed_text = |request: &str, attempt: u32| {
        let mut attempts = history.attempts.iter();
        let attempt = attempts.find(|candidate| {
            let v1::Event { tenant, run_id, id, .. } = &candidate.event;
            (tenant, run_id, &**id, candidate.task.attempt)
                == (&run.tenant, &run.run_id, request, attempt)
        });
        Some(attempt?.deltas.concat())
    };
    let (mut merged_texts, mut logged_texts) = (Previews::default(), BTreeMap::new());
    let (mut failed_attempts, mut ended_requests) = (BTreeSet::new(), BTreeSet::new());
    for update in updates {
        let (request, attempt, offset, text) = match update {
            RunUpdate::Preview(v1::Preview { request, attempt, offset, text, .. }) => {
                ensure!(
                    !ended_requests.contains(request.as_str())
                        && !failed_attempts.contains(&(request.clone(), *attempt)),
                    "{update:?} followed the end of its attempt"
                );
                (request.clone(), *attempt, *offset as usize, text.clone())
            }
            RunUpdate::Event(event) => match event.payload() {
                Ok(Payload::LlmDelta(delta)) if !record.is_copied(event) => {
                    (delta.request, delta.attempt, 0, delta.text)
                }
                payload => {
                    if let Ok(Payload::LlmAttemptFailed(failure)) = payload {
                        failed_attempts.insert((failure.request, failure.attempt));
                    } else if ["aaa.llm.completed", "aaa.llm.failed"].contains(&&*event.r#type) {
                        ended_requests.extend(ids::request_of(&event.id));
                    }
                    merged_texts.apply(event);
                    continue;
                }
            },
        };
        let streamed_text = find_streamed_text(&request, attempt)
            .with_context(|| format!("no worker began the attempt of {update:?}"))?;
        let logged_text: &mut String = logged_texts.entry((request.clone(), attempt)).or_default();
        let range = logged_text.len() + offset..logged_text.len() + offset + text.len();
        ensure!(
            streamed_text.get(range.clone()) == Some(&text),
            "{update:?} is not at {range:?} in {streamed_text:?}"
        );
        if let RunUpdate::Event(_) = update {
            logged_text.push_str(&text);
        }
        let is_retracted = merged_texts.apply_update(update).is_some_and(|change| change.dropped);
        let merged_text = merged_texts.text(&request);
        ensure!(
            !is_retracted
                && merged_text.len() >= range.end
                && streamed_text.starts_with(merged_text),
            "after {update:?}, a watcher has {merged_text:?} of {streamed_text:?}"
        );
    }
    Ok(())
}
