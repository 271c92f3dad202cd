//! Child agents: references to stored agents by name, or inline definitions.

use std::{borrow::Cow, fmt::Write};

use indexmap::IndexMap;
use runlog_common::{
    bounds::check_count,
    error::{Error, Result},
    hash::hash_text,
    names,
};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{AgentFile, AnyDefinition, Source};

const MAX_MEMBERS: usize = 256;

#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Agent {
    /// The agent's name or, for an inline agent, a hash that cannot collide with a name.
    key: String,
    inline: Option<Map<String, Value>>,
}

/// A child agent and its path in the parent's file.
pub struct ChildAgent<'a> {
    pub path: String,
    pub agent: &'a Agent,
}

impl TryFrom<Value> for Agent {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        match value {
            Value::String(key) => {
                names::check_name("agent", &key).map(|()| Self { key, inline: None })
            }
            Value::Object(fields) => {
                let file = AgentFile::parse_nested(&fields, "inline");
                let file = file.map_err(|error| Error::invalid("in the inline agent", error))?;
                Ok(Self { key: format!("#{}", hash_text(&file.json)), inline: Some(fields) })
            }
            _ => Err(Error::Invalid("expected an agent's name or its definition".into())),
        }
    }
}

impl Agent {
    /// The agent's key in the run's definition.
    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn is_inline(&self) -> bool {
        self.inline.is_some()
    }

    pub fn with_path(&self, path: impl Into<String>) -> ChildAgent<'_> {
        ChildAgent { path: path.into(), agent: self }
    }
}

impl ChildAgent<'_> {
    /// Parses an inline agent's file. The default name is derived from `parent` and the child's
    /// path.
    pub fn parse_inline(&self, parent: &str) -> Option<Result<AgentFile>> {
        let suffix = self.path.split_once('.').map_or(&*self.path, |(_, suffix)| suffix);
        let name = names::truncate_text(&format!("{parent}.{suffix}"), names::MAX_NAME_BYTES);
        Some(AgentFile::parse_nested(self.agent.inline.as_ref()?, &name))
    }
}

impl JsonSchema for Agent {
    fn schema_name() -> Cow<'static, str> {
        "Agent".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "description": "The name of a stored agent, or a definition.",
            "anyOf": [{"type": "string"}, generator.subschema_for::<AnyDefinition>()],
        })
    }
}

/// One of the agents that a model can select.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Member {
    pub agent: Agent,
    pub description: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct DescribedAgent {
    agent: Agent,
    /// Tells the model when to select this agent.
    #[serde(default)]
    description: String,
}

impl TryFrom<Value> for Member {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        if value.get("agent").is_some() {
            let DescribedAgent { agent, description } = Source::Value(&value).parse()?;
            return Ok(Self { agent, description });
        }
        let description = value["description"].as_str().unwrap_or_default().into();
        Ok(Self { agent: value.try_into()?, description })
    }
}

impl JsonSchema for Member {
    fn schema_name() -> Cow<'static, str> {
        "Member".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let schemas =
            [generator.subschema_for::<Agent>(), generator.subschema_for::<DescribedAgent>()];
        json_schema!({"anyOf": schemas})
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Members(
    #[schemars(with = "std::collections::BTreeMap<String, Member>")] pub IndexMap<String, Member>,
);

impl Members {
    pub fn validate_names(&self, path: &str) -> Result<()> {
        check_count(&format!("the number of {path}"), self.0.len(), MAX_MEMBERS)?;
        self.0.keys().try_for_each(|name| names::check_name(path, name))
    }

    pub fn list_children(&self, path: &str) -> Vec<ChildAgent<'_>> {
        self.0
            .iter()
            .map(|(name, member)| member.agent.with_path(format!("{path}.{name}")))
            .collect()
    }

    /// Formats one line per member, for a prompt.
    pub fn format_list(&self) -> String {
        self.0.iter().fold(String::new(), |mut text, (name, member)| {
            let separator = if member.description.is_empty() { "" } else { ": " };
            write!(text, "\n- {name}{separator}{}", member.description).ok();
            text
        })
    }
}
