//! Collects the results that a restarted run and its descendants reuse.

use std::collections::{HashMap, HashSet};

use runlog_agent::{Action, NewChild};
use runlog_common::error::{Error, Result};
use runlog_kernel::{
    identify_child, identify_request,
    replay::{LoggedEvent, Replayer},
    state::keys::RunKey,
};
use runlog_proto::{
    Json,
    catalog::{Payload, ResultKept, ToolRepeated},
};

use super::{
    new_log::NewLog,
    source::{Disposition, SourceEvent, SourceRun, remove_spend},
};
use crate::{Engine, db::run_cpu_bound};

#[derive(Default)]
struct Collector {
    results: Vec<ResultKept>,
    /// What earlier retries have kept, by the run and seq of its event.
    earlier_results: Vec<((String, u64), ResultKept)>,
    /// Those that they have used, which are in their logs as ordinary results.
    used_positions: HashSet<(String, u64)>,
    /// The children that are repeated, with their key prefixes.
    pending_children: Vec<(RunKey, String)>,
}

impl Engine {
    /// Appends a `runlog.result.kept` to `log` for each result of `root` and of its repeated
    /// descendants.
    pub(super) async fn append_kept_results(
        &self,
        root: &SourceRun,
        log: &mut NewLog,
    ) -> Result<()> {
        let mut collector = Collector::default();
        run_cpu_bound(root.count_data_bytes(), || collector.collect_run(root, ""))?;
        let mut visited_runs = HashSet::new();
        while let Some((key, prefix)) = collector.pending_children.pop() {
            // An imported log can name any run as its child.
            if visited_runs.insert(key.clone()) {
                let child = self.load_source_run(key).await?;
                run_cpu_bound(child.count_data_bytes(), || collector.collect_run(&child, &prefix))?;
            }
        }
        let Collector { results, earlier_results, used_positions, .. } = collector;
        let unused_results =
            earlier_results.into_iter().filter(|(position, _)| !used_positions.contains(position));
        for result in results.into_iter().chain(unused_results.map(|(_, result)| result)) {
            log.push_payload(&Payload::ResultKept(result));
        }
        Ok(())
    }
}

/// Returns the children that the algorithm of `source` has requested: a built-in one's by tag, and
/// an external one's by the id of the request.
fn list_requested_children(source: &SourceRun) -> Result<HashMap<String, NewChild>> {
    let (events, mut children) = (&source.events[..source.end_index], HashMap::new());
    if source.definition.is_external {
        for SourceEvent { event, payload } in events {
            if let Payload::ChildRequested(child) = payload {
                let (agent, input, tag) = (child.agent.clone(), child.input.clone(), None);
                let child = NewChild { run_id: String::new(), agent, input, tag, deadline_s: None };
                children.insert(event.id.clone(), child);
            }
        }
    } else if events.iter().any(|source| matches!(source.payload, Payload::ChildStarted(_))) {
        let events =
            Vec::from_iter(events.iter().map(|SourceEvent { event, payload }| LoggedEvent {
                seq: event.seq,
                id: &event.id,
                cause: &event.causation_id,
                source: &event.source,
                payload,
                data_bytes: event.data.len(),
            }));
        let mut replayer = Replayer::new(&source.definition, &source.key.id, false, &events);
        for event in &events {
            for action in replayer.apply_event(event)? {
                if let Action::StartChild(child) = action {
                    children.entry(child.tag.clone().unwrap_or_default()).or_insert(child);
                }
            }
        }
    }
    Ok(children)
}

impl Collector {
    fn collect_run(&mut self, source: &SourceRun, prefix: &str) -> Result<()> {
        let (definition, children) = (&*source.definition, list_requested_children(source)?);
        for (index, SourceEvent { event, payload }) in source.events.iter().enumerate() {
            self.track_earlier_result(source, prefix, event.seq, payload);
            let Some(disposition) = source.get_disposition(index) else { continue };
            let key = match payload {
                // A client has started it, and may do so again.
                Payload::ChildStarted(_) if event.causation_id.is_empty() => None,
                Payload::ChildStarted(child) => {
                    let tag = child.tag.as_ref().filter(|_| !definition.is_external);
                    let request = children.get(tag.unwrap_or(&event.causation_id));
                    request.map(|request| identify_child(definition, prefix, request))
                }
                _ => identify_request(definition, prefix, payload),
            };
            let Some(key) = key else { continue };
            let result = match disposition {
                Disposition::Keep(index) => {
                    let result = &source.events[index].payload;
                    Some(remove_spend(result).unwrap_or_else(|| result.clone()))
                }
                Disposition::Resolved(result) => Some(*result),
                Disposition::Repeat { may_have_effect } => {
                    if let Payload::ChildStarted(child) = payload {
                        let child_key = source.key.with_id(&*child.child_run_id);
                        self.pending_children.push((child_key, key.clone()));
                    }
                    may_have_effect.then_some(Payload::ToolRepeated(ToolRepeated {}))
                }
            };
            match result {
                Some(result) => {
                    let data = Json::encode(&result)
                        .map_err(|error| Error::invalid("a result to keep", error))?;
                    self.results.push(ResultKept {
                        key,
                        event_type: result.event_type().into(),
                        data,
                    });
                }
                None if definition.file.algorithm.is_dataflow() => {}
                // Equal requests take their results in order, so this one must not get a later one's.
                None => self.results.push(ResultKept {
                    key,
                    event_type: String::new(),
                    data: Json::null(),
                }),
            }
        }
        Ok(())
    }

    fn track_earlier_result(
        &mut self,
        source: &SourceRun,
        prefix: &str,
        seq: u64,
        event: &Payload,
    ) {
        let Some(scope) = &source.record.reuse else { return };
        match event {
            Payload::ResultKept(kept) => {
                let kept = ResultKept { key: [prefix, &kept.key].concat(), ..kept.clone() };
                self.earlier_results.push(((source.key.id.to_string(), seq), kept));
            }
            Payload::ResultReused(reused) => {
                self.used_positions.insert((scope.run_id.clone(), reused.seq));
            }
            _ => {}
        }
    }
}
