//! The configuration in force, which a reload replaces as a whole.

use std::{collections::BTreeMap, ops::Deref, sync::Arc};

use quick_cache::sync::Cache;
use runlog_common::error::Result;
use runlog_config::{
    Config,
    guards::{self, Guard},
    redaction::Redactor,
};

use crate::{
    Engine,
    definitions::cache::{HashedAgentFile, read_agent_files},
};

const TOOL_NAME_CACHE_SIZE: usize = 4_096;

/// A configuration, with everything that the engine derives from it.
pub struct LoadedConfig {
    file: Arc<Config>,
    /// The number of earlier configurations in this process. It is a part of cache keys.
    pub(crate) generation: u64,
    pub(crate) redactor: Option<Redactor>,
    pub(crate) compiled_guards: Vec<Arc<Guard>>,
    /// The agents under `agents`, by name. Every tenant has them.
    pub(crate) agent_files: BTreeMap<String, Arc<HashedAgentFile>>,
    /// By tool name: the restrictive entries under `tools` that have a similar name.
    pub(crate) similar_entries: Cache<String, Arc<[String]>>,
}

impl LoadedConfig {
    pub(crate) fn new(file: Arc<Config>, generation: u64) -> Result<Self> {
        Ok(Self {
            generation,
            redactor: file.redaction.as_ref().map(Redactor::new).transpose()?,
            compiled_guards: guards::compile_guards(&file.guards)?,
            agent_files: read_agent_files(&file)?,
            similar_entries: Cache::new(TOOL_NAME_CACHE_SIZE),
            file,
        })
    }

    pub fn file(&self) -> &Arc<Config> {
        &self.file
    }
}

impl Deref for LoadedConfig {
    type Target = Config;

    fn deref(&self) -> &Config {
        &self.file
    }
}

impl Engine {
    /// A snapshot of the configuration. A later call may return a different one.
    pub fn config(&self) -> Arc<LoadedConfig> {
        self.current_config.borrow().clone()
    }

    /// Applies the checks of a server's start to `file`, and changes nothing.
    pub async fn load_config(&self, file: Arc<Config>) -> Result<LoadedConfig> {
        self.check_tenant_references(&file).await?;
        LoadedConfig::new(file, self.config().generation + 1)
    }

    /// Puts `config` in force on this server. [`Engine::store_configured_resources`] then applies
    /// the part that the cluster shares.
    pub fn replace_config(&self, config: LoadedConfig) {
        self.current_config.send_replace(Arc::new(config));
    }
}
