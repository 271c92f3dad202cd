//! The workflow definition in an agent file, and its validation.

use std::collections::BTreeMap;

use runlog_common::{
    bounds::check_count,
    error::{Error, Result},
    names,
};
use runlog_config::expression::{Expression, References, Template};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    parameters,
    runtime::{calls::with_call, graph},
};

/// Low enough that all nodes can start in one decision.
const MAX_NODES: usize = 500;
/// The maximum length of a map node's list.
pub const MAX_ITEMS: usize = 100_000;
const MAX_PARALLEL_CALLS: usize = 5_000;
const VARIABLES: &[&str] = &["input", "task", "results"];
const ITEM_VARIABLES: &[&str] = &["input", "task", "results", "item", "index"];

parameters! {
    /// A graph of calls. Each starts when its dependencies have completed.
    pub struct Workflow {
        pub(super) nodes: Vec<Node>,
        /// A node's id, or a template over `input`, `task` and `results`. The default is all results.
        pub(super) output: Option<Template>,
        #[serde(skip)]
        pub(super) index_by_id: BTreeMap<String, usize>,
        /// For each node, the indexes of its dependencies and of its dependents.
        #[serde(skip)]
        pub(super) dependencies: Vec<Vec<usize>>,
        #[serde(skip)]
        pub(super) dependents: Vec<Vec<usize>>,
    }
}

with_call! {
    /// One of `tool`, `prompt` and `agent`. Its expressions can read `input`, `task`, and the
    /// `results` of its direct and transitive dependencies.
    pub struct Node {
        pub id: String,
        /// The nodes that it depends on.
        #[serde(default)]
        after: Vec<String>,
        /// If this is false, the node is skipped and its result is null.
        pub when: Option<Expression>,
        #[serde(default)]
        pub on_error: OnError,
        /// A list. The call is made for each `item`, which has an `index`.
        pub over: Option<Expression>,
        /// The maximum number of items in progress at once. The default is 8.
        pub max_parallel: Option<usize>,
    }
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnError {
    /// The run fails.
    #[default]
    Fail,
    /// The result of the node, or of the item, is null.
    Continue,
}

impl Node {
    pub fn format_path(&self) -> String {
        format!("nodes.{}", self.id)
    }
}

impl Workflow {
    pub(super) fn index_and_validate(&mut self) -> Result<()> {
        if !self.nodes.is_empty() {
            check_count("the number of nodes", self.nodes.len(), MAX_NODES)?;
        }
        self.nodes.iter().try_for_each(|node| names::check_name("a node's id", &node.id))?;
        let edges =
            self.nodes.iter().map(|node| (&*node.id, node.after.iter().map(|id| &**id).collect()));
        self.dependencies = graph::resolve_dependencies(&edges.collect::<Vec<_>>())
            .map_err(|error| Error::invalid("nodes", error))?;
        self.dependents = vec![Vec::new(); self.nodes.len()];
        for (node_index, node) in self.nodes.iter().enumerate() {
            self.index_by_id.insert(node.id.clone(), node_index);
            self.dependencies[node_index]
                .iter()
                .for_each(|dependency| self.dependents[*dependency].push(node_index));
        }
        (0..self.nodes.len()).try_for_each(|node_index| self.check_node(node_index))?;
        let Some(output) = &self.output else { return Ok(()) };
        if let Some(id) = output.as_plain_text().filter(|id| !self.index_by_id.contains_key(*id)) {
            return Err(Error::invalid("output", format_args!("there is no node {id:?}")));
        }
        self.check_references(
            "output",
            output.references(),
            VARIABLES,
            &self.find_visible_nodes(None),
        )
    }

    fn check_node(&self, node_index: usize) -> Result<()> {
        let (node, visibility_mask) =
            (&self.nodes[node_index], self.find_visible_nodes(Some(node_index)));
        let (path, call) = (node.format_path(), node.call());
        if call.count_targets() != 1 {
            return Err(Error::invalid(&path, "give one of `tool`, `prompt` and `agent`"));
        }
        call.validate_fields(&path)?;
        if let Some(count) = node.max_parallel {
            let path = format!("{path}.max_parallel");
            node.over.as_ref().ok_or_else(|| Error::invalid(&path, "it needs `over`"))?;
            let max_count = if call.agent.is_some() { MAX_ITEMS } else { MAX_PARALLEL_CALLS };
            check_count(&path, count, max_count)?;
        }
        for (field, expression) in [("when", &node.when), ("over", &node.over)] {
            if let Some(expression) = expression {
                self.check_references(
                    &format!("{path}.{field}"),
                    expression.references(),
                    VARIABLES,
                    &visibility_mask,
                )?;
            }
        }
        let variables = if node.over.is_some() { ITEM_VARIABLES } else { VARIABLES };
        self.check_references(&path, &call.get_references(), variables, &visibility_mask)
    }

    fn check_references(
        &self,
        path: &str,
        references: &References,
        variables: &[&str],
        visibility_mask: &[bool],
    ) -> Result<()> {
        references.check_variables(path, variables)?;
        for id in references
            .children
            .get("results")
            .into_iter()
            .flat_map(|results| results.children.keys())
        {
            let message = match self.index_by_id.get(id) {
                Some(node_index) if visibility_mask[*node_index] => continue,
                Some(_) => format!("it reads the result of {id:?}, so add that to `after`"),
                None => format!("it reads the result of {id:?}, and there is no such node"),
            };
            return Err(Error::invalid(path, message));
        }
        Ok(())
    }

    /// A mask of the nodes whose results are always available to `node`, or to the output if it is
    /// `None`.
    pub(super) fn find_visible_nodes(&self, node: Option<usize>) -> Vec<bool> {
        node.map_or_else(
            || vec![true; self.nodes.len()],
            |node_index| graph::find_ancestors(&self.dependencies, node_index),
        )
    }
}
