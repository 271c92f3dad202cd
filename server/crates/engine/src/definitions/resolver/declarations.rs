//! Finds the declaration of each tool, provider, validator and memory store that an agent
//! references.

use std::collections::BTreeMap;

use bytes::Bytes;
use runlog_agent::{
    MemorySettings, ValidatorSettings, format_memory_queue, format_model_queue, format_tool_queue,
    format_validator_queue,
};
use runlog_common::{
    codec::decode,
    error::{Error, ErrorReason, Result, try_collect_all},
    names,
};
use runlog_config::Api;
use runlog_kernel::state::{
    group::{ALGORITHM_PREFIX, Group},
    keys,
};
use runlog_proto::{catalog::ASK_USER_TOOL, v1};
use runlog_tool_catalog::ToolStatus;

use super::Resolver;

fn build_undeclared_error(kind: &str, name: &str, hint: &str) -> Error {
    Error::Rejected(ErrorReason::Undeclared, format!("there is no {kind} {name:?}: {hint}"))
}

/// Rejects `name` if `section` has `misspellings` of it, since their restrictions would not apply
/// to it.
fn check_entry_spelling<'a>(
    section: &str,
    name: &str,
    mut misspellings: impl Iterator<Item = &'a String>,
) -> Result<()> {
    match misspellings.next() {
        Some(entry) => Err(Error::Invalid(format!(
            "{section}.{entry} in runlog.yaml matches nothing; did you mean {name:?}?"
        ))),
        None => Ok(()),
    }
}

impl Resolver<'_> {
    pub(super) fn resolve_validators(
        &mut self,
        names: &[&str],
    ) -> Result<BTreeMap<String, ValidatorSettings>> {
        let settings =
            names.iter().map(|name| Ok((name.to_string(), self.resolve_validator(name)?)));
        try_collect_all(settings)
    }

    fn resolve_validator(&mut self, name: &str) -> Result<ValidatorSettings> {
        names::check_name("validator", name)?;
        let config = self.config.clone();
        let policy = config.validators.get(name);
        if policy.is_none() {
            let entries = config.validators.iter();
            let unmatched_entries = entries.filter(|(entry, policy)| {
                !policy.is_built_in()
                    && names::is_misspelling(entry, name)
                    && self.find_declaration(&format_validator_queue(false, entry)).is_none()
            });
            check_entry_spelling("validators", name, unmatched_entries.map(|(entry, _)| entry))?;
        }
        let declared_settings = if policy.is_some_and(|policy| policy.is_built_in()) {
            let declaration = v1::ValidatorDeclaration { name: name.into(), ..Default::default() };
            Some(ValidatorSettings::from_declaration(&declaration, true))
        } else {
            self.find_declaration(&format_validator_queue(false, name))
                .map(|settings| decode(&settings))
                .transpose()?
        };
        let declared_settings =
            declared_settings.filter(|_| self.config.is_validator_allowed(self.tenant, name));
        let hint = "add it under `validators` in runlog.yaml, or start a worker that serves it";
        Ok(declared_settings
            .ok_or_else(|| build_undeclared_error("validator", name, hint))?
            .with_overrides(policy))
    }

    pub(super) fn resolve_memory(&mut self) -> Result<MemorySettings> {
        let policy = &self.config.clone().memory;
        let declared_settings = match policy.is_built_in() {
            true => Some(MemorySettings::from_declaration(&Default::default(), true)),
            false => self
                .find_declaration(&format_memory_queue(false))
                .map(|settings| decode(&settings))
                .transpose()?,
        };
        let hint = "start the worker that serves it";
        Ok(declared_settings
            .ok_or_else(|| build_undeclared_error("memory store", "worker", hint))?
            .with_overrides(policy))
    }

    /// Returns the declaration of `tool`, or `None` for an optional tool that has been removed.
    pub(super) fn find_tool(&mut self, tool: &str) -> Result<Option<Bytes>> {
        let Self { engine, tenant, .. } = *self;
        let declaration = self.get_tool_declaration(tool);
        if declaration.is_err() && self.optional_tools.contains(tool) {
            let status = engine.definitions.built_in_tools.read().get_status(tool);
            if status == ToolStatus::Absent || !self.config.is_tool_allowed(tenant, tool) {
                return Ok(None);
            }
        }
        match (declaration?, engine.find_misspelt_entry(self.buffer, tenant, tool)) {
            (_, Some((entry, message))) => {
                // An MCP server whose tools have not been listed yet may have a tool of that name.
                self.missing_tools.insert(entry);
                Err(Error::Rejected(ErrorReason::Undeclared, message))
            }
            (declaration, None) => Ok(Some(declaration)),
        }
    }

    /// A tool that an algorithm implements itself is never dispatched, so no rule could apply to
    /// it.
    pub(super) fn check_unrestricted(&self, algorithm_tool: &str) -> Result<()> {
        if self.config.tools.get(algorithm_tool).is_some_and(|entry| entry.is_restrictive()) {
            let message = match algorithm_tool {
                ASK_USER_TOOL => "the agent sets `ask_user`, and that tool takes no policy",
                _ => "it names a supervisor's delegation: restrict the worker's tools instead",
            };
            return Err(Error::invalid(&format!("tools.{algorithm_tool} in runlog.yaml"), message));
        }
        Ok(())
    }

    fn get_tool_declaration(&mut self, tool: &str) -> Result<Bytes> {
        names::check_name("tool", tool)?;
        let hint = "add it to runlog.yaml, or start a worker that serves it";
        if !self.config.is_tool_allowed(self.tenant, tool) {
            return Err(build_undeclared_error("tool", tool, hint));
        }
        let catalog = self.engine.definitions.built_in_tools.read();
        if let ToolStatus::Declared(settings) = catalog.get_status(tool) {
            return Ok(settings);
        }
        // A worker's declaration outlives the worker, so the tool may have moved to an MCP server.
        let queue = format_tool_queue(false, tool);
        let may_have_moved = catalog.is_awaiting_first_attempt(tool)
            && !self.engine.workers.is_served(&queue, self.tenant);
        self.find_declaration(&queue).filter(|_| !may_have_moved).ok_or_else(|| {
            self.missing_tools.insert(tool.into());
            build_undeclared_error(
                "tool",
                tool,
                catalog.explain_absence(tool).as_deref().unwrap_or(hint),
            )
        })
    }

    /// The declaration of `queue` by the tenant's workers, or else by the shared pool.
    fn find_declaration(&mut self, queue: &str) -> Option<Bytes> {
        let [tenant_declaration, pool_declaration] =
            [self.tenant, ""].map(|tenant| self.buffer.get(&keys::declaration_key(tenant, queue)));
        tenant_declaration.or(pool_declaration)
    }

    pub(super) fn check_provider(&mut self, model: &str) -> Result<()> {
        let provider = names::split_model(model)?.0;
        let config = self.config.clone();
        let provider_config = config.providers.get(provider);
        if provider_config.is_none() {
            let entries = config.providers.iter();
            let unmatched_entries = entries.filter(|(entry, config)| {
                matches!(config.api, Api::Worker)
                    && names::is_misspelling(entry, provider)
                    && self.find_declaration(&format_model_queue(false, entry)).is_none()
            });
            check_entry_spelling("providers", provider, unmatched_entries.map(|(entry, _)| entry))?;
        }
        let is_declared = provider_config.is_some_and(|config| !matches!(config.api, Api::Worker))
            || self.find_declaration(&format_model_queue(false, provider)).is_some();
        let is_declared = is_declared && self.config.is_provider_allowed(self.tenant, provider);
        let hint = "add it under `providers` in runlog.yaml, or start a worker that serves it";
        if is_declared { Ok(()) } else { Err(build_undeclared_error("provider", provider, hint)) }
    }

    pub(super) fn check_algorithm_worker(&mut self, agent: &str) -> Result<()> {
        let is_declared = Group::load_all(self.buffer, self.tenant)?
            .iter()
            .any(|group| group.get_algorithm_agent() == Some(agent));
        let name = format!("{ALGORITHM_PREFIX}{agent}");
        if is_declared {
            Ok(())
        } else {
            Err(build_undeclared_error("group", &name, "start the worker that runs this algorithm"))
        }
    }
}
