//! A host with one worker, which serves every model, every validator and three tools: `pay` is at
//! most once, `read` is at least once, and `gated` requires approval.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use runlog_agent::{
    AgentFile, Definition, ModelSettings, ResolvedDefinition, ToolRules, ToolSettings,
    ValidatorSettings,
};
use runlog_common::{error::Result, hash::hash_text, names};
use runlog_config::{
    Config, Limits, ProviderConfig,
    guards::{Analysis, AnalysisRequest, Guard},
};
use runlog_proto::{Json, v1};
use xxhash_rust::xxh3::xxh3_64;

use super::TENANT;
use crate::{
    Host, ReadOnlyHost, SlotRequest, SlotReservation,
    state::{
        TransactionBuffer, blob,
        call::ClockId,
        keys::{self, RunKey},
    },
};

pub const WORKER_ID: &str = "worker";
pub const WORKER_SESSION: u64 = 1;
const DEFAULT_MODEL: &str = "test/one";

/// A deterministic random number generator.
#[derive(Clone, Copy)]
pub struct Rng(pub u64);

impl Rng {
    pub fn generate(&mut self) -> u64 {
        self.0 = xxh3_64(&self.0.to_le_bytes());
        self.0
    }

    pub fn choose<'a, T>(&mut self, items: &'a [T]) -> Option<&'a T> {
        items.get(self.generate() as usize % items.len().max(1))
    }
}

pub struct TestHost {
    pub clock: ClockId,
    /// If false, calls are queued.
    pub has_free_slot: bool,
    pub rng: Rng,
    config: Config,
    definitions: BTreeMap<String, Arc<Definition>>,
}

fn declare_tool(name: &str) -> v1::ToolDeclaration {
    let mut declaration = v1::ToolDeclaration { name: name.into(), ..Default::default() };
    match name {
        "pay" => {}
        "read" => declaration.set_delivery(v1::Delivery::AtLeastOnce),
        "gated" => declaration.requires_approval = true,
        _ => panic!("the test worker has no tool {name:?}"),
    }
    declaration
}

impl TestHost {
    pub fn new() -> Self {
        Self {
            clock: ClockId { server_id: 1, offset_ms: 0 },
            has_free_slot: true,
            rng: Rng(0),
            config: Config::default(),
            definitions: BTreeMap::new(),
        }
    }

    pub fn set_config(&mut self, yaml: &str) {
        self.config = Config::parse(yaml, Path::new(".")).expect("the configuration is valid");
    }

    /// Resolves `file` and its child agents, which must be inline, and stores their definitions.
    pub fn resolve_agent(
        &mut self,
        buffer: &mut TransactionBuffer,
        file: &AgentFile,
    ) -> Result<Arc<Definition>> {
        let requirements = file.get_requirements();
        let model = file.model.as_deref().unwrap_or(DEFAULT_MODEL);
        let mut resolved = ResolvedDefinition {
            file: Json::parse(&file.json).expect("an agent file is stored as JSON"),
            model: Some(model.into()),
            fallback_models: file.fallback_models.clone(),
            ..ResolvedDefinition::default()
        };
        let fallback_models = file.fallback_models.iter().map(String::as_str);
        for name in requirements.other_models.iter().copied().chain([model]).chain(fallback_models)
        {
            resolved.models.insert(name.into(), self.resolve_model(name)?);
        }
        for &name in &requirements.tools {
            if resolved.tools.iter().all(|tool| tool.spec.name != name) {
                let settings = ToolSettings::from_declaration(&declare_tool(name), false)?;
                resolved.tools.push(settings.with_overrides(self.config.tools.get(name)));
            }
        }
        for declaration in &requirements.internal_tools {
            resolved.tools.push(ToolSettings::from_declaration(declaration, false)?);
        }
        for &name in &requirements.validators {
            let declaration = v1::ValidatorDeclaration { name: name.into(), ..Default::default() };
            let settings = ValidatorSettings::from_declaration(&declaration, false);
            let settings = settings.with_overrides(self.config.validators.get(name));
            resolved.validators.insert(name.into(), settings);
        }
        for child in &requirements.agents {
            let child_file = child.parse_inline(&file.name).expect("the child agent is inline")?;
            let hash = self.resolve_agent(buffer, &child_file)?.hash.clone();
            resolved.agents.insert(child.agent.key().into(), hash);
        }
        resolved.fragments =
            ResolvedDefinition::build_fragments(&resolved.tools, &requirements.prompts);
        let text = serde_json::to_string(&resolved).expect("a definition is serializable");
        let definition = Arc::new(Definition::from_stored(&hash_text(&text), &text)?);
        blob::write(buffer, keys::definition_key(TENANT, &definition.hash), &text);
        self.definitions.insert(definition.hash.clone(), definition.clone());
        Ok(definition)
    }

    pub fn get_definition(&self, hash: &str) -> Arc<Definition> {
        self.definitions[hash].clone()
    }
}

impl ReadOnlyHost for TestHost {
    fn load_definition(
        &self,
        _: &mut TransactionBuffer,
        _: &str,
        hash: &str,
    ) -> Result<Arc<Definition>> {
        Ok(self.get_definition(hash))
    }

    fn get_limits(&self, tenant: &str) -> &Limits {
        self.config.limits.get_limits(tenant)
    }

    fn get_provider(&self, name: &str) -> Option<&ProviderConfig> {
        self.config.providers.get(name)
    }

    fn is_queue_allowed(&self, _: &str, _: &str) -> bool {
        true
    }

    fn get_tool_rules(&self, _: &str, settings: &ToolSettings) -> ToolRules {
        let policy = self.config.tools.get(&settings.spec.name);
        let rule = policy.and_then(|policy| policy.requires_approval.as_ref());
        let approval_condition = rule.and_then(|rule| rule.get_condition()).cloned();
        ToolRules { approval_condition, ..ToolRules::default() }
            .merge_stricter(&settings.clone().with_overrides(policy))
    }

    fn find_tool_denial_reason(
        &self,
        _: &mut TransactionBuffer,
        _: &str,
        _: &str,
    ) -> Option<String> {
        None
    }

    fn is_redaction_enabled(&self) -> bool {
        false
    }

    fn get_guards(&self) -> &[Arc<Guard>] {
        &[]
    }

    fn resolve_model(&self, model: &str) -> Result<ModelSettings> {
        ModelSettings::new(model, self.get_provider(names::split_model(model)?.0))
    }
}

impl Host for TestHost {
    fn as_read_only(&self) -> &dyn ReadOnlyHost {
        self
    }

    fn server_id(&self) -> u64 {
        self.clock.server_id
    }

    fn get_clock_id(&self) -> ClockId {
        self.clock
    }

    fn generate_random(&mut self) -> u64 {
        self.rng.generate()
    }

    fn reserve_slot(&mut self, _: &SlotRequest) -> Option<SlotReservation> {
        self.has_free_slot.then(|| SlotReservation {
            worker_id: WORKER_ID.into(),
            worker_name: WORKER_ID.into(),
            session: WORKER_SESSION,
            slot_index: 0,
        })
    }

    fn is_rate_limited(&self, _: &str, _: &str, _: &str) -> bool {
        false
    }

    fn is_connected(&self, _: &str) -> bool {
        true
    }

    fn is_watched(&self, _: &RunKey) -> bool {
        false
    }

    fn is_awaited(&self, _: &RunKey) -> bool {
        false
    }

    fn analyze_text(&mut self, _: AnalysisRequest) -> Option<Arc<Analysis>> {
        unreachable!("the test host has no guards")
    }
}
