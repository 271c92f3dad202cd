//! Agent file parsing.

use runlog_common::{
    bounds::check_budget,
    error::{Error, Result},
    names,
};
use runlog_config::yaml;
use runlog_proto::{
    catalog::{ASK_USER_TOOL, Budget},
    session::OnBusy,
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use super::ask_user::{AskUser, AskUserField};
use crate::{Algorithm, Requirements, algorithms::parse_algorithm};

const MAX_FILE_BYTES: usize = 1 << 20;
const MAX_FALLBACK_MODELS: usize = 8;

pub struct AgentFile {
    /// The whole file as JSON, which is how it is stored.
    pub json: String,
    pub name: String,
    pub algorithm_name: String,
    pub model: Option<String>,
    pub fallback_models: Vec<String>,
    pub budget: Budget,
    pub write_back: bool,
    pub ask_user: Option<AskUser>,
    pub on_busy: OnBusy,
    pub algorithm: Box<dyn Algorithm>,
}

/// An agent file, or a part of one.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Yaml(&'a str),
    Json(&'a str),
    Value(&'a Value),
}

impl Source<'_> {
    pub fn parse<T: DeserializeOwned>(self) -> Result<T> {
        match self {
            Self::Yaml(text) => yaml::parse(text),
            Self::Json(text) => serde_json::from_str(text).map_err(|error| error.to_string()),
            Self::Value(value) => {
                serde_path_to_error::deserialize(value).map_err(|error| error.to_string())
            }
        }
        .map_err(Error::Invalid)
    }
}

/// The fields that every algorithm has.
#[derive(Deserialize)]
struct CommonFields {
    name: String,
    #[serde(default = "crate::algorithms::get_default_algorithm")]
    algorithm: String,
    model: Option<String>,
    #[serde(default)]
    fallback_models: Vec<String>,
    budget: Option<Budget>,
    #[serde(default)]
    write_back: bool,
    ask_user: Option<AskUserField>,
    on_busy: Option<OnBusy>,
}

/// Whether the setting `key` restricts a run, so that omitting it is more permissive.
fn is_restriction(key: &str) -> bool {
    key.starts_with("max_")
        || [
            "as_of",
            "budget",
            "deadline_s",
            "filters",
            "output_schema",
            "schema",
            "timeout_s",
            "validator",
            "when",
        ]
        .contains(&key)
}

fn check_fallback_models(models: &[String]) -> Result<()> {
    let invalid_error = |cause: String| Error::invalid("fallback_models", cause);
    if models.len() > MAX_FALLBACK_MODELS {
        return Err(invalid_error(format!("at most {MAX_FALLBACK_MODELS} are allowed")));
    }
    for (index, model) in models.iter().enumerate() {
        names::split_model(model).map_err(|error| invalid_error(error.to_string()))?;
        if models[..index].contains(model) {
            return Err(invalid_error(format!("{model:?} is listed twice")));
        }
    }
    Ok(())
}

impl AgentFile {
    /// Parses and validates user-supplied YAML or JSON.
    pub fn parse(text: &str) -> Result<Self> {
        let file = Self::parse_exported(text)?;
        let document = Source::Json(&file.json).parse()?;
        yaml::check_nulls(&document, |key, _| !is_restriction(key)).map_err(Error::Invalid)?;
        // YAML reads `system: 1` as text, but the stored JSON has a number, which no run could load.
        Self::from_source(Source::Value(&document), || Ok(file.json))
    }

    /// As [`AgentFile::parse`], but accepts a null restriction, which an older store may have.
    pub fn parse_exported(text: &str) -> Result<Self> {
        names::check_length("agent file", text, MAX_FILE_BYTES)?;
        let file = Self::from_source(Source::Yaml(text), || {
            Ok(yaml::parse::<Value>(text).map_err(Error::Invalid)?.to_string())
        })?;
        names::check_length("agent file, as JSON", &file.json, 2 * MAX_FILE_BYTES)?;
        Ok(file)
    }

    /// Parses the [`AgentFile::json`] of a previously validated file.
    pub fn from_stored(json: &str) -> Result<Self> {
        Self::from_source(Source::Json(json), || Ok(json.to_owned()))
    }

    /// Parses an inline definition nested in another. `name` is its default name.
    pub fn parse_nested(fields: &Map<String, Value>, name: &str) -> Result<Self> {
        let mut fields = fields.clone();
        fields.entry("name").or_insert(name.into());
        let value = Value::Object(fields);
        Self::from_source(Source::Value(&value), || Ok(value.to_string()))
    }

    /// The requirements of the algorithm, and of the fields that every algorithm has.
    pub fn get_requirements(&self) -> Requirements<'_> {
        let mut requirements = self.algorithm.get_requirements();
        if let Some(ask_user) = &self.ask_user {
            requirements.tools.retain(|name| *name != ASK_USER_TOOL);
            requirements.internal_tools.push(ask_user.build_declaration());
        }
        requirements
    }

    fn from_source(source: Source, build_json: impl FnOnce() -> Result<String>) -> Result<Self> {
        let CommonFields {
            name,
            algorithm,
            model,
            fallback_models,
            budget,
            write_back,
            ask_user,
            on_busy,
        } = source.parse()?;
        names::check_name("name", &name)?;
        model.as_deref().map(names::split_model).transpose()?;
        check_fallback_models(&fallback_models)?;
        let budget = budget.unwrap_or_default();
        check_budget(&budget)?;
        let parsed_algorithm = parse_algorithm(&algorithm, source)?;
        let ask_user = ask_user.map_or(Ok(None), |field| AskUser::from_field(field, &algorithm))?;
        Ok(Self {
            json: build_json()?,
            name,
            algorithm_name: algorithm,
            model,
            fallback_models,
            budget,
            write_back,
            ask_user,
            on_busy: on_busy.unwrap_or_default(),
            algorithm: parsed_algorithm,
        })
    }
}
