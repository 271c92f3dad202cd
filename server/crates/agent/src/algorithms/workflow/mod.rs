//! `workflow`: a graph of calls. Each starts when its dependencies have completed.

mod definition;
mod map;
mod node_results;

use indexmap::IndexMap;
use runlog_common::error::{Error, Result, try_collect_all};
use runlog_config::expression::{References, Scope};
use runlog_proto::{
    Json,
    catalog::{MapStarted, NodeFailed, NodeSkipped, Outcome, Payload, ToolError, error_type},
    limits::MAX_OUTCOME_BYTES,
};
use serde_json::{Value, json};

pub use self::definition::Workflow;
use self::{
    definition::{Node, OnError},
    map::{MapNode, MapTotals},
    node_results::NodeCompletion,
};
use crate::{
    Algorithm, Context, EventRef, Requirements,
    runtime::{calls, chat},
};

/// Map results above this size are omitted from the run's value, and must be read in pages.
const MAX_INLINE_RESULT_BYTES: usize = MAX_OUTCOME_BYTES / 4;

const LAYOUT_VERSION: u8 = 1;

/// The first element of an entry's key. The second is a node index.
#[derive(Clone, Copy)]
enum KeyPrefix {
    /// The number of incomplete nodes.
    RemainingNodes,
    /// The number of this node's incomplete dependencies.
    PendingDependencies,
    /// The completion of a map node or, in a run without a layout version, of any node.
    Completion,
    MapProgress,
    /// Keyed by page: the completed items of an incomplete page.
    OpenPage,
    /// Keyed by page: the seq of its results event.
    ResultsPage,
    /// Keyed by page of nodes instead of node index: their completion seqs.
    CompletionSeqs,
}

impl Algorithm for Workflow {
    fn validate_and_init(&mut self) -> Result<()> {
        self.index_and_validate()
    }

    fn find_map_item<'a>(&self, name: &'a str) -> Option<(&'a str, u32)> {
        let (node_id, index) = name.split_once(':')?;
        Some((node_id, index.parse().ok()?))
    }

    fn is_dataflow(&self) -> bool {
        true
    }

    fn is_invalid_reply(&self, reply: &Payload) -> bool {
        let node_index = parse_event_target(reply).and_then(|(id, ..)| self.index_by_id.get(id));
        node_index.is_some_and(|index| self.nodes[*index].call().extract_result(reply).is_err())
    }

    fn get_requirements(&self) -> Requirements<'_> {
        let mut requirements = Requirements::default();
        self.nodes
            .iter()
            .for_each(|node| node.call().add_requirements(node.format_path(), &mut requirements));
        requirements
    }

    fn reduce(&self, cx: &mut Context, event: &EventRef) -> Result<()> {
        if let Payload::RunStarted(_) = event.payload {
            cx.set_layout_version(LAYOUT_VERSION);
            let mut roots = (0..self.nodes.len())
                .filter(|node_index| self.dependencies[*node_index].is_empty());
            roots.try_for_each(|node_index| self.start_node(cx, node_index))?;
            return self.set_remaining_nodes(cx, self.nodes.len());
        }
        let Some((id, index, is_completion)) = parse_event_target(event.payload) else {
            return Ok(());
        };
        let Some(&node_index) = self.index_by_id.get(id) else { return Ok(()) };
        let (node, map) =
            (&self.nodes[node_index], MapNode { node: &self.nodes[node_index], node_index });
        let totals = match (event.payload, index) {
            (Payload::MapStarted(start_event), _) => {
                let shared_seq = (start_event.shared != Json::empty_object()).then_some(event.seq);
                return self.evaluate_items(cx, &map, shared_seq);
            }
            (Payload::MapItems(page), _) => map.handle_items_page(cx, event.seq, page)?,
            (Payload::MapResults(page), _) => map.handle_results_page(cx, event.seq, page)?,
            (_, Some(_)) if !is_completion => return map.start_next_item(cx),
            _ if !is_completion => None,
            (completion, index) => match (node.call().extract_result(completion), index) {
                (Err(failure), _) if node.on_error == OnError::Fail => {
                    cx.finish_run(calls::prefix_failure(
                        &format!("node {}", format_call_name(node, index)),
                        failure,
                    ));
                    None
                }
                (result, Some(index)) => {
                    return map.handle_item_completion(cx, index, event.seq, result.ok());
                }
                (_, None) => {
                    return self.complete_node(cx, node_index, NodeCompletion::Event(event.seq));
                }
            },
        };
        totals.map_or(Ok(()), |totals| {
            self.complete_node(cx, node_index, NodeCompletion::Map(totals))
        })
    }
}

/// The call id or tag of the call of `node`, or of its item `index`.
fn format_call_name(node: &Node, index: Option<u32>) -> String {
    index.map_or_else(|| node.id.clone(), |index| format!("{}:{index}", node.id))
}

/// The node id and item index that `event` refers to, and whether it completes them.
fn parse_event_target(event: &Payload) -> Option<(&str, Option<u32>, bool)> {
    let (name, is_completion) = match event {
        Payload::NodeFailed(failure) => return Some((&failure.node_id, failure.index, true)),
        Payload::NodeSkipped(skip_event) => (&*skip_event.node_id, true),
        Payload::MapStarted(start_event) => (&*start_event.node_id, false),
        Payload::MapItems(page) => (&*page.node_id, false),
        Payload::MapResults(page) => (&*page.node_id, false),
        Payload::ToolRequested(request) => (&*request.call_id, false),
        Payload::LlmRequested(request) => (&*request.tag, false),
        Payload::ChildStarted(child) => (child.tag.as_deref()?, false),
        payload => (calls::get_completed_call_name(payload)?, true),
    };
    match name.split_once(':') {
        Some((id, index)) => Some((id, Some(index.parse().ok()?), is_completion)),
        None => Some((name, None, is_completion)),
    }
}

/// Records an expression error, which completes the node or item like a failed call.
fn emit_node_failure(cx: &mut Context, node: &Node, index: Option<u32>, message: String) {
    let error = ToolError::new(error_type::EXPRESSION, message);
    cx.emit_event(Payload::NodeFailed(NodeFailed { node_id: node.id.clone(), index, error }));
}

impl Workflow {
    fn start_node(&self, cx: &mut Context, node_index: usize) -> Result<()> {
        let (node, node_id) = (&self.nodes[node_index], self.nodes[node_index].id.clone());
        let should_run = match &node.when {
            Some(when) => {
                when.evaluate_bool(&self.build_scope(cx, Some(node_index), when.references())?)
            }
            None => Ok(true),
        };
        match should_run {
            Err(error) => emit_node_failure(cx, node, None, error),
            Ok(false) => cx.emit_event(Payload::NodeSkipped(NodeSkipped { node_id })),
            Ok(true) => {
                let references = node.call().get_references();
                let scope = self.build_scope(cx, Some(node_index), &references)?;
                if node.over.is_some() {
                    let shared_variables = Value::Object(references.project_scope(&scope)).into();
                    cx.emit_event(Payload::MapStarted(MapStarted {
                        node_id,
                        shared: shared_variables,
                    }));
                } else if let Some(error) = node.call().emit_request(cx, &node_id, &scope, None)? {
                    emit_node_failure(cx, node, None, error);
                }
            }
        }
        Ok(())
    }

    fn evaluate_items(
        &self,
        cx: &mut Context,
        map: &MapNode,
        shared_seq: Option<u64>,
    ) -> Result<()> {
        let Some(over) = &map.node.over else { return Ok(()) };
        let list =
            over.evaluate_json(&self.build_scope(cx, Some(map.node_index), over.references())?);
        let emit_result = list.and_then(|list| {
            map.emit_items(cx, shared_seq, list).map_err(|error| over.format_error(&error))
        });
        if let Err(error) = emit_result {
            emit_node_failure(cx, map.node, None, error);
        }
        Ok(())
    }

    fn complete_node(
        &self,
        cx: &mut Context,
        node_index: usize,
        completion: NodeCompletion,
    ) -> Result<()> {
        completion.save(cx, node_index)?;
        for &dependent in &self.dependents[node_index] {
            if self.decrement_dependencies(cx, dependent)? {
                self.start_node(cx, dependent)?;
            }
        }
        let remaining_count: usize = cx.require_state(KeyPrefix::RemainingNodes as u16)?;
        self.set_remaining_nodes(cx, remaining_count.saturating_sub(1))
    }

    /// Decrements the pending dependency count of `node_index`. Returns whether it reached zero.
    fn decrement_dependencies(&self, cx: &mut Context, node_index: usize) -> Result<bool> {
        let (key, dependency_count) = (
            (KeyPrefix::PendingDependencies as u16, node_index),
            self.dependencies[node_index].len(),
        );
        if dependency_count == 1 {
            return Ok(true);
        }
        let pending_count = cx.get_state(key)?.unwrap_or(dependency_count);
        if pending_count > 1 {
            cx.set_state(key, &(pending_count - 1))
        } else {
            cx.remove_state(key)
        }
        Ok(pending_count <= 1)
    }

    /// Stores `remaining_count`, and finishes the run if it is zero.
    fn set_remaining_nodes(&self, cx: &mut Context, remaining_count: usize) -> Result<()> {
        cx.set_state(KeyPrefix::RemainingNodes as u16, &remaining_count);
        if remaining_count > 0 {
            return Ok(());
        }
        let output_node = match &self.output {
            Some(output) => output.as_plain_text().map(|id| self.index_by_id[id]),
            None if chat::is_conversation(cx)? => self.nodes.len().checked_sub(1),
            None => None,
        };
        let value = match (output_node, &self.output) {
            (Some(node_index), _) => self.read_result(cx, node_index, MAX_INLINE_RESULT_BYTES)?,
            (None, Some(output)) => {
                let scope = self.build_scope(cx, None, output.references())?;
                output.render_value(&scope).map_err(|error| Error::invalid("output", error))?.into()
            }
            (None, None) => calls::encode_value(&self.read_results(
                cx,
                0..self.nodes.len(),
                MAX_INLINE_RESULT_BYTES,
            )?)?,
        };
        cx.finish_run(Outcome::success(value));
        Ok(())
    }

    /// Builds the scope for an expression of `node`, or of the output if it is `None`.
    fn build_scope(
        &self,
        cx: &mut Context,
        node: Option<usize>,
        references: &References,
    ) -> Result<Scope> {
        let mut scope = calls::build_input_scope(cx, references)?;
        if let Some(result_references) = references.children.get("results") {
            let node_indexes: Vec<usize> = if result_references.uses_whole_value {
                let visibility_mask = self.find_visible_nodes(node);
                (0..self.nodes.len()).filter(|node_index| visibility_mask[*node_index]).collect()
            } else {
                // Validation guarantees that these nodes are visible.
                result_references.children.keys().map(|id| self.index_by_id[id]).collect()
            };
            let results = self.read_results(cx, node_indexes.into_iter(), usize::MAX)?;
            scope.insert("results".into(), calls::decode_value(&calls::encode_value(&results)?)?);
        }
        Ok(scope)
    }

    fn read_results(
        &self,
        cx: &mut Context,
        nodes: impl Iterator<Item = usize>,
        max_inline_bytes: usize,
    ) -> Result<IndexMap<&str, Json>> {
        let results = nodes.map(|node_index| {
            Ok((&*self.nodes[node_index].id, self.read_result(cx, node_index, max_inline_bytes)?))
        });
        try_collect_all(results)
    }

    fn read_result(
        &self,
        cx: &mut Context,
        node_index: usize,
        max_inline_bytes: usize,
    ) -> Result<Json> {
        let node = &self.nodes[node_index];
        match NodeCompletion::load(cx, node_index)? {
            NodeCompletion::Event(seq) => Ok(node.call().extract_result(&cx.read_payload(seq)?).unwrap_or_default()),
            NodeCompletion::Map(MapTotals { item_count, failed_count, result_bytes }) if result_bytes > max_inline_bytes => {
                Ok(json!({"items": item_count, "failed": failed_count, "pages": "runlog.map.results"}).into())
            }
            NodeCompletion::Map(totals) => calls::encode_value(&MapNode { node, node_index }.read_all_results(cx, totals)?),
        }
    }
}
