//! Resolves an agent, and the tools, models and agents that it references, into a run's immutable
//! definition.

mod children;
mod declarations;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;
use futures::{FutureExt, future::join_all};
use parking_lot::Mutex;
use runlog_agent::{
    AgentFile, Definition, INLINE_HASH_PREFIX, ModelSettings, ResolvedDefinition, ToolSettings,
};
use runlog_common::{
    error::{Error, Result},
    hash::hash_text,
    names,
};
use runlog_kernel::state::{ReadSet, TransactionBuffer, keys};
use runlog_proto::{Json, ids};

use super::cache::{HashedAgentFile, build_cache_key, write_definition_text};
use crate::{Engine, LoadedConfig};

const NO_TOOLS: &BTreeSet<String> = &BTreeSet::new();
const MAX_DEFINITION_BYTES: usize = 6 << 20;

/// A reference to a stored agent, or an agent file passed inline with the start.
pub enum AgentRef<'a> {
    Name(&'a str),
    Inline(Arc<HashedAgentFile>),
}

impl AgentRef<'_> {
    pub fn name(&self) -> &str {
        match self {
            Self::Name(name) => name,
            Self::Inline(agent_file) => &agent_file.file.name,
        }
    }
}

/// Resolves one agent and the agents that it references.
struct Resolver<'a> {
    engine: &'a Engine,
    config: Arc<LoadedConfig>,
    buffer: &'a mut TransactionBuffer,
    tenant: &'a str,
    ancestor_names: Vec<String>,
    /// The prefix of each definition hash.
    hash_prefix: &'static str,
    /// Results by agent name, so that an agent with many references is resolved once.
    resolved_agents: BTreeMap<String, Result<String>>,
    new_definitions: NewDefinitions,
    /// The tools that nothing provides yet.
    missing_tools: BTreeSet<String>,
    optional_tools: &'a BTreeSet<String>,
}

/// New definitions by input key, to be cached once they are committed.
type NewDefinitions = Vec<(String, Arc<Definition>)>;

impl Engine {
    pub(crate) async fn resolve_definition(
        &self,
        tenant: &str,
        agent: &AgentRef<'_>,
        model: Option<&str>,
    ) -> Result<Arc<Definition>> {
        self.resolve_with_optional_tools(tenant, agent, model, NO_TOOLS).await
    }

    /// Like [`Engine::resolve_definition`], but omits the `optional_tools` that have been removed.
    pub(crate) async fn resolve_with_optional_tools(
        &self,
        tenant: &str,
        agent: &AgentRef<'_>,
        model: Option<&str>,
        optional_tools: &BTreeSet<String>,
    ) -> Result<Arc<Definition>> {
        let mut searched_tools = BTreeSet::new();
        let ((definition, new_definitions), read_set) = loop {
            let missing_tools = Mutex::new(BTreeSet::new());
            let transaction = self.db.run_transaction(|buffer| {
                let resolution = self.resolve_in_transaction(
                    buffer,
                    tenant,
                    agent,
                    model,
                    optional_tools,
                    &mut missing_tools.lock(),
                )?;
                let should_cache = matches!(agent, AgentRef::Name(_)) && !buffer.has_missed();
                Ok((resolution, should_cache.then(|| buffer.to_read_set())))
            });
            let result = transaction.await;
            let mut names = missing_tools.into_inner();
            names.retain(|name| searched_tools.insert(name.clone()));
            if names.is_empty() {
                break result?;
            }
            // An MCP server may be starting, or may have added a tool since its tools were last
            // listed.
            let catalog = &self.definitions.built_in_tools;
            let searches = join_all(names.iter().map(|name| catalog.search_servers(name)));
            self.run_until_drain(searches.map(Ok)).await?;
        };
        if let Some(read_set) = read_set {
            self.definitions.read_set_cache.insert(build_cache_key(tenant, agent.name()), read_set);
        }
        for (input_key, definition) in new_definitions {
            self.definitions
                .definition_cache
                .insert(build_cache_key(tenant, &definition.hash), definition.clone());
            self.definitions.definition_cache.insert(input_key, definition);
        }
        Ok(definition)
    }

    /// Like [`Engine::resolve_definition`], but uses the cached read set. The result is valid only
    /// if that read set is still current.
    pub(crate) fn resolve_from_cache(
        &self,
        tenant: &str,
        agent: &AgentRef<'_>,
        model: Option<&str>,
    ) -> Option<(Arc<Definition>, ReadSet)> {
        let AgentRef::Name(name) = agent else { return None };
        let read_set = self.definitions.read_set_cache.get(&build_cache_key(tenant, name))?;
        let resolution = TransactionBuffer::from_read_set(&read_set).try_run(|buffer| {
            self.resolve_in_transaction(
                buffer,
                tenant,
                agent,
                model,
                NO_TOOLS,
                &mut BTreeSet::new(),
            )
        });
        let (definition, new_definitions) = resolution?.ok()?;
        new_definitions.is_empty().then_some((definition, read_set))
    }

    fn resolve_in_transaction(
        &self,
        buffer: &mut TransactionBuffer,
        tenant: &str,
        agent: &AgentRef<'_>,
        model: Option<&str>,
        optional_tools: &BTreeSet<String>,
        missing_tools: &mut BTreeSet<String>,
    ) -> Result<(Arc<Definition>, NewDefinitions)> {
        let agent_file = match agent {
            AgentRef::Name(name) => self.load_agent(buffer, tenant, name)?,
            AgentRef::Inline(agent_file) => agent_file.clone(),
        };
        let mut resolver = Resolver::new(self, buffer, tenant, &agent_file.file);
        resolver.hash_prefix =
            if matches!(agent, AgentRef::Inline(_)) { INLINE_HASH_PREFIX } else { "" };
        resolver.optional_tools = optional_tools;
        let definition = resolver.resolve_agent(&agent_file, model, &[]);
        *missing_tools = resolver.missing_tools;
        Ok((definition?, resolver.new_definitions))
    }

    /// Checks that the agents and validators that `file` references exist, and form no cycle. Tools
    /// and providers are not checked, since their workers are often deployed later.
    pub(crate) fn check_agent_references(
        &self,
        buffer: &mut TransactionBuffer,
        tenant: &str,
        file: &AgentFile,
    ) -> Result<()> {
        Resolver::new(self, buffer, tenant, file).check_references(file)
    }
}

impl<'a> Resolver<'a> {
    fn new(
        engine: &'a Engine,
        buffer: &'a mut TransactionBuffer,
        tenant: &'a str,
        root: &AgentFile,
    ) -> Self {
        let (resolved_agents, new_definitions, missing_tools) = Default::default();
        Self {
            engine,
            config: engine.config(),
            buffer,
            tenant,
            ancestor_names: vec![root.name.clone()],
            hash_prefix: "",
            resolved_agents,
            new_definitions,
            missing_tools,
            optional_tools: NO_TOOLS,
        }
    }

    fn check_references(&mut self, file: &AgentFile) -> Result<()> {
        let requirements = file.algorithm.get_requirements();
        self.resolve_validators(&requirements.validators)?;
        let check_child = |this: &mut Self, agent_file: &HashedAgentFile, _: bool| {
            this.check_references(&agent_file.file).map(|()| String::new())
        };
        self.resolve_children(file, &requirements.agents, check_child).map(drop)
    }

    /// `inherited_fallbacks` apply if the agent has no `fallback_models`.
    fn resolve_agent(
        &mut self,
        agent_file: &HashedAgentFile,
        model: Option<&str>,
        inherited_fallbacks: &[String],
    ) -> Result<Arc<Definition>> {
        let (file, config, tenant) = (&agent_file.file, self.config.clone(), self.tenant);
        let requirements = file.get_requirements();
        let model = model.or(file.model.as_deref());
        if requirements.uses_model && model.is_none() {
            return Err(Error::invalid(&file.name, "it has no `model`, and the start gave none"));
        }
        let mut fallback_models = match file.fallback_models.is_empty() {
            true => inherited_fallbacks.to_vec(),
            false => file.fallback_models.clone(),
        };
        fallback_models.retain(|fallback| Some(&**fallback) != model);
        let mut model_names: Vec<&str> =
            model.into_iter().chain(requirements.other_models.iter().copied()).collect();
        let guards = config.guards.iter().filter(|guard| guard.applies_to_tenant(tenant));
        model_names
            .extend(guards.clone().filter_map(|guard| Some(&*guard.llm_judge.as_ref()?.model)));
        model_names.extend(fallback_models.iter().map(String::as_str));
        let mut tool_names = requirements.tools.clone();
        for names in [&mut model_names, &mut tool_names] {
            let mut unique_names = BTreeSet::new();
            names.retain(|name| unique_names.insert(*name));
        }
        // All lookups run before any error is returned, so that one round of reads fetches their
        // keys.
        let providers: Vec<_> =
            model_names.iter().map(|model| self.check_provider(model)).collect();
        let tools: Vec<_> =
            tool_names.iter().filter_map(|name| self.find_tool(name).transpose()).collect();
        let validators = self.resolve_validators(&requirements.validators);
        let uses_memory =
            requirements.uses_memory || !requirements.memory_tools.is_empty() || file.write_back;
        let memory = uses_memory.then(|| self.resolve_memory()).transpose();
        let agents =
            self.resolve_children(file, &requirements.agents, |this, agent_file, is_inline| {
                let inherited_model =
                    model.filter(|_| is_inline && agent_file.file.model.is_none());
                let fallbacks = if inherited_model.is_some() { &fallback_models[..] } else { &[] };
                Ok(this.resolve_agent(agent_file, inherited_model, fallbacks)?.hash.clone())
            });
        if requirements.is_external {
            self.check_algorithm_worker(&file.name)?;
        }
        providers.into_iter().collect::<Result<()>>()?;
        requirements
            .internal_tools
            .iter()
            .try_for_each(|tool| self.check_unrestricted(&tool.name))?;
        let tools = tools.into_iter().collect::<Result<Vec<Bytes>>>()?;
        let (validators, memory, agents) = (validators?, memory?, agents?);

        let tool_declarations = tools.iter().filter_map(|json| str::from_utf8(json).ok());
        let executor_settings = format!("{}{validators:?}{memory:?}", config.generation);
        let agent_parts = [
            self.hash_prefix,
            agent_file.hash.as_str(),
            model.unwrap_or_default(),
            &executor_settings,
        ];
        let parts: Vec<&str> = agent_parts
            .into_iter()
            .chain(fallback_models.iter().map(String::as_str))
            .chain(tool_declarations)
            .chain(agents.values().map(String::as_str))
            .collect();
        let input_key = build_cache_key(self.tenant, &ids::stable_id("from ", &parts, 26));
        if let Some(definition) = self.engine.definitions.definition_cache.get(&input_key)
            && (self.hash_prefix != INLINE_HASH_PREFIX
                || self.buffer.get(&keys::definition_key(self.tenant, &definition.hash)).is_some()
                || self.buffer.has_missed())
        {
            return Ok(definition);
        }
        let corruption_error =
            |error: &dyn std::fmt::Display| Error::Corrupt(format!("agent {}: {error}", file.name));
        let parse_tool = |json: &Bytes| {
            let settings: ToolSettings =
                serde_json::from_slice(json).map_err(|error| corruption_error(&error))?;
            let policy = config.tools.get(&settings.spec.name);
            Ok(settings.with_overrides(policy))
        };
        let algorithm_tools = requirements
            .internal_tools
            .iter()
            .map(|tool| ToolSettings::from_declaration(tool, false));
        let mut tools =
            tools.iter().map(parse_tool).chain(algorithm_tools).collect::<Result<Vec<_>>>()?;
        for (op, store) in requirements.memory_tools.iter().zip(memory.iter().cycle()) {
            let settings = store.build_tool_settings(*op)?;
            let name = settings.spec.name.clone();
            if tools.iter().any(|other_tool| other_tool.spec.name == name) {
                return Err(Error::invalid(
                    "memory_tools",
                    format_args!("{name:?} is a tool already"),
                ));
            }
            tools.push(
                settings
                    .with_overrides(config.tools.get(&name).filter(|tool| tool.command.is_none())),
            );
        }
        let resolve_model = |model: &&str| {
            let provider = config.providers.get(names::split_model(model)?.0);
            Ok((model.to_string(), ModelSettings::new(model, provider)?))
        };
        let resolved_definition = ResolvedDefinition {
            file: Json::parse(&file.json).map_err(|error| Error::invalid(&file.name, error))?,
            model: model.map(String::from),
            fallback_models: fallback_models.clone(),
            models: model_names.iter().map(resolve_model).collect::<Result<_>>()?,
            fragments: ResolvedDefinition::build_fragments(&tools, &requirements.prompts),
            tools,
            validators,
            memory,
            guards: guards.cloned().collect(),
            agents,
        };
        let text = serde_json::to_string(&resolved_definition)
            .map_err(|error| corruption_error(&error))?;
        names::check_length("the agent with its tools", &text, MAX_DEFINITION_BYTES)?;
        let hash = [self.hash_prefix, &hash_text(&text)].concat();
        let definition = Arc::new(Definition::from_stored(&hash, &text)?);
        write_definition_text(self.buffer, self.tenant, &definition.hash, &text);
        self.new_definitions.push((input_key, definition.clone()));
        Ok(definition)
    }
}
