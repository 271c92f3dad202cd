//! An agent definition with all references resolved. A run uses the definition that it started
//! with.

use std::{collections::BTreeMap, sync::Arc};

use runlog_common::error::{Error, Result};
use runlog_config::{
    approval::ApprovalCondition,
    guards::{self, Guard, GuardConfig},
    json_schema::Schema,
};
use runlog_proto::{Json, model::ToolSpec};
use serde::{Deserialize, Serialize};

use super::{MemorySettings, ModelSettings, ToolSettings, ValidatorSettings};
use crate::{AgentFile, DefinitionLookup};

/// Below this size, repeating a text in the log is cheaper than storing a reference to it.
const MIN_FRAGMENT_BYTES: usize = 48;

/// Hash prefix of an inline definition, supplied in a start request. It may contain user data, so
/// it is stored separately from registered agents and is deleted with the last run that uses it.
pub const INLINE_HASH_PREFIX: &str = "given-";
/// The definition hash of a scrubbed run.
pub const NO_DEFINITION: &str = "";
/// The definition hash of a run that was imported without its definition.
pub const UNKNOWN_DEFINITION: &str = "unknown";

/// Whether `hash` refers to a definition in the store.
pub fn is_stored(hash: &str) -> bool {
    ![NO_DEFINITION, UNKNOWN_DEFINITION].contains(&hash)
}

pub fn is_inline(hash: &str) -> bool {
    hash.starts_with(INLINE_HASH_PREFIX)
}

/// The stored form of a definition: JSON, keyed by its hash.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ResolvedDefinition {
    pub file: Json,
    /// The agent file's model, or the override from the start request.
    pub model: Option<String>,
    /// The fallbacks of `model`, which is not among them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fallback_models: Vec<String>,
    pub models: BTreeMap<String, ModelSettings>,
    pub tools: Vec<ToolSettings>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub validators: BTreeMap<String, ValidatorSettings>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<MemorySettings>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub guards: Vec<GuardConfig>,
    /// The definition hashes of its possible child agents, by agent key.
    pub agents: BTreeMap<String, String>,
    /// JSON fragments that recur in model requests. The log stores references to them instead.
    pub fragments: Vec<String>,
}

impl ResolvedDefinition {
    /// The model that takes over from `model`, if a call that has changed its model
    /// `fallback_count` times has one left. The agent's model follows the last fallback.
    pub fn find_fallback_model(&self, model: &str, fallback_count: u32) -> Option<&String> {
        if fallback_count as usize >= self.fallback_models.len() {
            return None;
        }
        let mut chain = self.model.iter().chain(&self.fallback_models);
        chain.find(|candidate| *candidate == model)?;
        chain.next().or(self.model.as_ref())
    }

    /// Serializes `tools` and `prompts` as they appear in a model request.
    pub fn build_fragments(tools: &[ToolSettings], prompts: &[&str]) -> Vec<String> {
        let specs: Vec<_> = tools.iter().map(|tool| &tool.spec).collect();
        let prompts = prompts.iter().map(serde_json::to_string);
        let texts = prompts.chain([serde_json::to_string(&specs)]).flatten();
        texts.filter(|text| text.len() >= MIN_FRAGMENT_BYTES).collect()
    }
}

/// The parsed form of a definition, which the kernel uses.
pub struct Definition {
    pub hash: String,
    pub resolved: ResolvedDefinition,
    pub file: AgentFile,
    pub tool_specs: Arc<[ToolSpec]>,
    tools: BTreeMap<String, Tool>,
    /// The index of `tool_specs` in `resolved.fragments`.
    pub tools_fragment_index: Option<usize>,
    /// The index of each prompt in `resolved.fragments`.
    pub prompt_fragment_indexes: BTreeMap<String, usize>,
    pub guards: Vec<Arc<Guard>>,
    /// Whether a worker runs the algorithm.
    pub is_external: bool,
    /// The size of the stored JSON.
    pub size_bytes: usize,
}

pub struct Tool {
    pub settings: ToolSettings,
    pub approval_condition: Option<ApprovalCondition>,
    validator: Schema,
}

impl Definition {
    pub fn from_stored(hash: &str, text: &str) -> Result<Self> {
        let resolved: ResolvedDefinition = serde_json::from_str(text)
            .map_err(|error| Error::Corrupt(format!("definition {hash}: {error}")))?;
        let build_tool = |settings: &ToolSettings| {
            Ok((
                settings.spec.name.clone(),
                Tool {
                    settings: settings.clone(),
                    approval_condition: settings.compile_approval_condition()?,
                    validator: settings.compile_schema()?,
                },
            ))
        };
        let tool_specs: Arc<[ToolSpec]> =
            resolved.tools.iter().map(|settings| settings.spec.clone()).collect();
        let tools_json = serde_json::to_string(&tool_specs).unwrap_or_default();
        let prompts = resolved.fragments.iter().enumerate().filter_map(|(index, fragment)| {
            Some((serde_json::from_str::<String>(fragment).ok()?, index))
        });
        let file = AgentFile::from_stored(resolved.file.as_str())?;
        Ok(Self {
            hash: hash.into(),
            is_external: file.algorithm.get_requirements().is_external,
            file,
            tool_specs,
            tools_fragment_index: resolved.fragments.iter().position(|text| *text == tools_json),
            prompt_fragment_indexes: prompts.collect(),
            tools: resolved.tools.iter().map(build_tool).collect::<Result<_>>()?,
            guards: guards::compile_guards(&resolved.guards)?,
            resolved,
            size_bytes: text.len(),
        })
    }

    /// A placeholder for a missing or unknown definition. Its algorithm emits no actions.
    pub fn new_placeholder(hash: &str) -> Result<Self> {
        let name = if hash == NO_DEFINITION { "erased" } else { hash };
        let file = serde_json::json!({"name": name, "algorithm": "external"}).into();
        let resolved =
            serde_json::to_string(&ResolvedDefinition { file, ..ResolvedDefinition::default() });
        Self::from_stored(hash, &resolved.expect("a definition is always serializable"))
    }

    /// The model from the start request, if it differs from the agent file's.
    pub fn get_model_override(&self) -> Option<&str> {
        self.resolved.model.as_deref().filter(|model| self.file.model.as_deref() != Some(model))
    }

    pub fn get_tool(&self, name: &str) -> Option<&Tool> {
        self.tools.get(name)
    }
}

impl DefinitionLookup for Definition {
    fn model(&self) -> Option<&str> {
        self.resolved.model.as_deref()
    }

    fn tool_specs(&self) -> &Arc<[ToolSpec]> {
        &self.tool_specs
    }

    fn is_valid_call(&self, tool: &str, arguments: &Json) -> bool {
        self.get_tool(tool).is_some_and(|tool| tool.find_argument_error(arguments).is_none())
    }
}

impl Tool {
    /// Validates `arguments`. Returns an error message for the model if they are invalid.
    pub fn find_argument_error(&self, arguments: &Json) -> Option<String> {
        if !arguments.is_object() {
            return Some("the arguments are not a JSON object".into());
        }
        self.validator.find_violation("arguments", arguments.as_str())
    }
}
