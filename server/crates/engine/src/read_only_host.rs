//! The kernel's access to the engine's definitions, configuration and policy.

use std::{ops::Deref, sync::Arc};

use runlog_agent::{Definition, ModelSettings, ToolRules, ToolSettings};
use runlog_common::{error::Result, names};
use runlog_config::{Limits, ProviderConfig, guards::Guard};
use runlog_kernel::{ReadOnlyHost, state::TransactionBuffer};

use crate::{Engine, LoadedConfig};

/// An engine and one snapshot of its configuration. `E` is a reference or an `Arc`.
pub struct EngineHost<E> {
    engine: E,
    config: Arc<LoadedConfig>,
}

impl<E: Deref<Target = Engine>> EngineHost<E> {
    pub fn new(engine: E) -> Self {
        Self { config: engine.config(), engine }
    }

    pub fn get_config(&self) -> &LoadedConfig {
        &self.config
    }
}

impl Engine {
    pub(crate) fn create_host(&self) -> EngineHost<&Self> {
        EngineHost::new(self)
    }
}

impl<E: Deref<Target = Engine>> ReadOnlyHost for EngineHost<E> {
    fn load_definition(
        &self,
        buffer: &mut TransactionBuffer,
        tenant: &str,
        hash: &str,
    ) -> Result<Arc<Definition>> {
        self.engine.definitions.load(buffer, tenant, hash)
    }

    fn get_limits(&self, tenant: &str) -> &Limits {
        self.config.limits.get_limits(tenant)
    }

    fn get_provider(&self, name: &str) -> Option<&ProviderConfig> {
        self.config.providers.get(name)
    }

    fn is_queue_allowed(&self, tenant: &str, queue: &str) -> bool {
        self.engine.is_queue_allowed(tenant, queue)
    }

    fn get_tool_rules(&self, tenant: &str, settings: &ToolSettings) -> ToolRules {
        self.engine.get_tool_rules(tenant, settings)
    }

    fn find_tool_denial_reason(
        &self,
        buffer: &mut TransactionBuffer,
        tenant: &str,
        tool: &str,
    ) -> Option<String> {
        self.engine.find_tool_denial_reason(buffer, tenant, tool)
    }

    fn is_redaction_enabled(&self) -> bool {
        self.config.redactor.is_some()
    }

    fn get_guards(&self) -> &[Arc<Guard>] {
        &self.config.compiled_guards
    }

    fn resolve_model(&self, model: &str) -> Result<ModelSettings> {
        ModelSettings::new(model, self.config.providers.get(names::split_model(model)?.0))
    }
}
