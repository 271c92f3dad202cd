//! Export and import. Besides the runs' events, a file has the following line types, which have no
//! `runid`.

mod export;
mod import;
pub mod repair;
mod schedules;
mod snapshot;
mod tenant_resources;
mod tree_builder;
mod trees;
mod usage;

use std::sync::Arc;

use runlog_common::error::{Error, Result};
use runlog_proto::v1;
use serde::{Deserialize, Serialize};

use crate::maintenance::cloud_event::CloudEvent;

/// The first and last lines, which distinguish a complete file from a truncated one.
const BEGIN_LINE_TYPE: &str = "runlog.export.begin";
const END_LINE_TYPE: &str = "runlog.export.end";
/// A stored agent's file.
const AGENT_LINE_TYPE: &str = "runlog.agent";
const GROUP_LINE_TYPE: &str = "runlog.group";
const MEMORY_LINE_TYPE: &str = "runlog.memory";
const USAGE_LINE_TYPE: &str = "runlog.usage";
const SCHEDULE_LINE_TYPE: &str = "runlog.schedule";
/// Precedes a run's events, and holds the state that they do not record.
const RUN_LINE_TYPE: &str = "runlog.run";
/// A definition that the tree's runs use, with its hash as the id. Repeated for each tree, so that
/// trees are self-contained.
pub const DEFINITION_LINE_TYPE: &str = "runlog.definition";
/// Follows the last run of a tree.
const TREE_LINE_TYPE: &str = "runlog.tree";

/// The definition is a string, so that a tool that reformats the line cannot change its hash.
#[derive(Serialize, Deserialize)]
pub struct DefinitionData {
    pub text: Arc<str>,
}

#[derive(Serialize, Deserialize)]
struct TreeData {
    runs: usize,
}

fn write_line(
    text: &mut String,
    tenant: &str,
    line_type: &str,
    id: &str,
    data: &impl Serialize,
) -> Result<()> {
    let data = serde_json::to_string(data).expect("line data always serializes");
    CloudEvent::new_without_run(tenant, id, line_type, &data).map(|line| line.write_line(text))
}

/// Runs `future` in a separate task, so that a stalled reader does not block a transaction.
fn spawn_detached<T: Send + 'static>(
    future: impl Future<Output = Result<T>> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let task = tokio::spawn(future);
    async { task.await.unwrap_or_else(|error| Err(Error::Unavailable(error.to_string()))) }
}

fn parse_line_data<T: serde::de::DeserializeOwned>(line: &v1::Event) -> Result<T> {
    let invalid_data_error = |error| Error::invalid(&format!("the data of {}", line.r#type), error);
    serde_json::from_str(&line.data).map_err(invalid_data_error)
}
