//! Traverses the child agents that an agent may start.

use std::collections::BTreeMap;

use runlog_agent::{AgentFile, ChildAgent};
use runlog_common::error::{Error, ErrorReason, Result, try_collect_all};

use super::Resolver;
use crate::definitions::cache::HashedAgentFile;

const MAX_NESTING_DEPTH: usize = 16;

/// Prefixes `error` with `path`, its location in an agent file.
fn add_error_path(path: &str, error: Error) -> Error {
    match error {
        Error::Invalid(cause) => Error::invalid(path, cause),
        Error::NotFound(cause) => {
            Error::Rejected(ErrorReason::Undeclared, format!("{path}: {cause}"))
        }
        Error::Rejected(reason, cause) => Error::Rejected(reason, format!("{path}: {cause}")),
        other => other,
    }
}

impl Resolver<'_> {
    /// Maps the key of each of `children` to the result of `resolve`, whose last argument says
    /// whether the child is defined inline.
    pub(super) fn resolve_children(
        &mut self,
        parent: &AgentFile,
        children: &[ChildAgent],
        resolve: impl Fn(&mut Self, &HashedAgentFile, bool) -> Result<String>,
    ) -> Result<BTreeMap<String, String>> {
        let results = children.iter().map(|child| {
            let hash = self
                .resolve_child(parent, child, &resolve)
                .map_err(|error| add_error_path(&child.path, error))?;
            Ok((child.agent.key().to_owned(), hash))
        });
        try_collect_all(results)
    }

    fn resolve_child(
        &mut self,
        parent: &AgentFile,
        child: &ChildAgent,
        resolve: impl Fn(&mut Self, &HashedAgentFile, bool) -> Result<String>,
    ) -> Result<String> {
        let (name, inline_file) =
            (child.agent.key(), child.parse_inline(&parent.name).transpose()?);
        if self.ancestor_names.iter().any(|ancestor| ancestor == name) {
            return Err(Error::Invalid(format!("the agent {name:?} would contain itself")));
        }
        if self.ancestor_names.len() > MAX_NESTING_DEPTH {
            return Err(Error::Invalid(format!(
                "agents may nest {MAX_NESTING_DEPTH} deep, and no more"
            )));
        }
        let is_inline = inline_file.is_some();
        let agent_file = match (inline_file, self.resolved_agents.get(name)) {
            (Some(file), _) => HashedAgentFile::new(file),
            (None, Some(result)) => return result.clone(),
            (None, None) => self.engine.load_agent(self.buffer, self.tenant, name)?,
        };
        self.ancestor_names.push(name.into());
        let result = resolve(self, &agent_file, is_inline);
        self.ancestor_names.pop();
        self.resolved_agents.insert(name.into(), result.clone());
        result
    }
}
