//! `external`: a worker in the group `aaa.algo.<name>` receives the run's events and returns new
//! ones.

use runlog_common::error::{Error, Result};

use crate::{Agent, Algorithm, Context, EventRef, Requirements, parameters};

const ANY_MODEL: &str = "*";

parameters! {
    /// What the worker may request, in addition to the agent's `model`.
    pub struct External {
        /// `*` stands for every model that the tenant may use.
        #[serde(default)]
        models: Vec<String>,
        #[serde(default)]
        tools: Vec<String>,
        #[serde(default)]
        #[schemars(with = "Vec<String>")]
        agents: Vec<Agent>,
        #[serde(default)]
        validators: Vec<String>,
        /// Whether the worker may request memory operations.
        #[serde(default)]
        memory: bool,
    }
}

impl Algorithm for External {
    fn validate_and_init(&mut self) -> Result<()> {
        match self.agents.iter().any(Agent::is_inline) {
            true => Err(Error::invalid(
                "agents",
                "a worker requests agents by name, so none may be inline",
            )),
            false => Ok(()),
        }
    }

    fn get_requirements(&self) -> Requirements<'_> {
        Requirements {
            other_models: self
                .models
                .iter()
                .map(String::as_str)
                .filter(|model| *model != ANY_MODEL)
                .collect(),
            allows_any_model: self.models.iter().any(|model| model == ANY_MODEL),
            tools: self.tools.iter().map(String::as_str).collect(),
            agents: self.agents.iter().map(|agent| agent.with_path("agents")).collect(),
            validators: self.validators.iter().map(String::as_str).collect(),
            uses_memory: self.memory,
            is_external: true,
            ..Requirements::default()
        }
    }

    fn reduce(&self, _: &mut Context, _: &EventRef) -> Result<()> {
        Ok(())
    }
}
