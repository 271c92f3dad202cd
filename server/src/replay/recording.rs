//! The logs of an export, by run.

use std::{collections::HashMap, io::BufRead};

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use runlog_engine::{
    cloud_event,
    transfer::{DEFINITION_LINE_TYPE, DefinitionData},
};
use runlog_kernel::{replay::LoggedEvent, state::erasure::is_scrubbed};
use runlog_proto::{
    catalog::{Budget, Payload, RunStarted},
    ids, v1,
};
use serde::Deserialize;

pub struct Recording {
    /// By tenant and run id, each in the order of its seqs.
    logs: IndexMap<(String, String), Vec<v1::Event>>,
    /// By definition hash.
    original_definitions: HashMap<String, OriginalDefinition>,
}

/// The fields of a run's stored definition that show which settings its start did not override.
#[derive(Deserialize)]
pub(super) struct OriginalDefinition {
    pub file: OriginalFile,
    pub model: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct OriginalFile {
    pub model: Option<String>,
    pub budget: Option<Budget>,
}

/// A run of a recording, with its descendants.
pub struct Tree<'a> {
    recording: &'a Recording,
    tenant: &'a str,
    pub root: &'a str,
}

/// A run's complete log, from its start event.
pub(super) struct RecordedLog<'a> {
    pub events: &'a [v1::Event],
    pub payloads: Vec<Payload>,
    pub start_event: RunStarted,
    pub original_definition: Option<&'a OriginalDefinition>,
}

impl RecordedLog<'_> {
    pub fn list_logged_events(&self) -> Vec<LoggedEvent<'_>> {
        let events = self.events.iter().zip(&self.payloads);
        events
            .map(|(event, payload)| LoggedEvent {
                seq: event.seq,
                id: &event.id,
                cause: &event.causation_id,
                source: &event.source,
                payload,
                data_bytes: event.data.len(),
            })
            .collect()
    }
}

fn parse_start_event(events: &[v1::Event]) -> Option<RunStarted> {
    let first_event = events.first().filter(|event| event.r#type == "aaa.run.started")?;
    serde_json::from_str(&first_event.data).ok()
}

impl Recording {
    /// Reads CloudEvents, one per line.
    pub fn read(file: impl BufRead) -> Result<Self> {
        let events = cloud_event::read_lines(file).map(|line| Ok(line?.event));
        Self::new(events.collect::<Result<Vec<_>>>()?)
    }

    pub fn new(events: impl IntoIterator<Item = v1::Event>) -> Result<Self> {
        let (mut logs, mut original_definitions) = (IndexMap::<_, Vec<_>>::new(), HashMap::new());
        for event in events {
            if !event.run_id.is_empty() {
                logs.entry((event.tenant.clone(), event.run_id.clone())).or_default().push(event);
            } else if event.r#type == DEFINITION_LINE_TYPE {
                let original_definition = serde_json::from_str(&event.data)
                    .and_then(|DefinitionData { text }| serde_json::from_str(&text))
                    .with_context(|| format!("the definition {}", event.id))?;
                original_definitions.insert(event.id, original_definition);
            }
        }
        ensure!(!logs.is_empty(), "it has no run: make it with `runlog export --whole RUN`");
        for log in logs.values_mut() {
            log.sort_by_key(|event| event.seq);
            log.dedup();
        }
        Ok(Self { logs, original_definitions })
    }

    /// One tree for each run whose parent is not in the recording.
    pub fn trees(&self) -> Result<Vec<Tree<'_>>> {
        let roots = self.logs.iter().filter(|((tenant, _), events)| {
            let parent = parse_start_event(events).and_then(|start_event| start_event.parent);
            parent.is_none_or(|parent| !self.logs.contains_key(&(tenant.clone(), parent)))
        });
        let trees: Vec<_> =
            roots.map(|((tenant, root), _)| Tree { recording: self, tenant, root }).collect();
        ensure!(!trees.is_empty(), "its runs are each other's parents");
        Ok(trees)
    }
}

impl<'a> Tree<'a> {
    fn get_events(&self, run_id: &str) -> Result<&'a [v1::Event]> {
        let Some(events) = self.recording.logs.get(&(self.tenant.to_owned(), run_id.to_owned()))
        else {
            bail!("the file lacks its descendant {run_id:?}: make it with `runlog export --whole`");
        };
        for (seq, event) in (0..).zip(events) {
            ensure!(event.seq == seq, "event {seq} of {run_id:?} is missing, or follows a repeat");
            let is_erased = is_scrubbed(&event.data, ids::is_engine_type(&event.r#type));
            ensure!(!is_erased, "event {seq} of {run_id:?} has been erased");
        }
        Ok(events)
    }

    /// The start event of `run_id`, which must be a child of `parent`.
    pub(super) fn get_child_start(&self, parent: &str, run_id: &str) -> Result<RunStarted> {
        let is_child = |start_event: &RunStarted| start_event.parent.as_deref() == Some(parent);
        let start_event = parse_start_event(self.get_events(run_id)?).filter(is_child);
        start_event.with_context(|| format!("{run_id:?} does not begin as a child of {parent:?}"))
    }

    pub(super) fn load_log(&self, run_id: &str) -> Result<RecordedLog<'a>> {
        let events = self.get_events(run_id)?;
        let start_event =
            parse_start_event(events).with_context(|| format!("{run_id:?} lacks its start"))?;
        ensure!(
            !start_event.agent.is_empty(),
            "{run_id:?} names no agent: another program made it"
        );
        let decode = |event: &v1::Event| {
            event.payload().with_context(|| format!("event {} of {run_id:?}", event.seq))
        };
        let payloads = events.iter().map(decode).collect::<Result<_>>()?;
        let original_definition = self.recording.original_definitions.get(&start_event.definition);
        Ok(RecordedLog { events, payloads, start_event, original_definition })
    }
}
