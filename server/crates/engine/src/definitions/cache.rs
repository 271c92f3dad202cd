//! Agent files and definitions, stored and cached by hash.

use std::{collections::BTreeMap, sync::Arc};

use quick_cache::{Weighter, sync::Cache};
use runlog_agent::{AgentFile, Definition, NO_DEFINITION, UNKNOWN_DEFINITION};
use runlog_common::{
    error::{Error, Result},
    hash::hash_text,
    names,
};
use runlog_config::Config;
use runlog_kernel::state::{
    ReadSet, TransactionBuffer, blob,
    keys::{self, RunKey},
    run_record::RunRecord,
};
use runlog_tool_catalog::ToolCatalog;

use crate::Engine;

const CACHE_BYTES: u64 = 64 << 20;

pub struct Definitions {
    pub built_in_tools: Arc<ToolCatalog>,
    file_cache: Cache<String, Arc<HashedAgentFile>, SizeWeighter>,
    /// Only definitions that are in the store, keyed by tenant and by either their hash or their
    /// inputs.
    pub definition_cache: Cache<String, Arc<Definition>, SizeWeighter>,
    /// The read set of the last resolution, by tenant and agent.
    pub read_set_cache: Cache<String, ReadSet, SizeWeighter>,
}

/// An agent file and its hash.
pub struct HashedAgentFile {
    pub hash: String,
    pub file: AgentFile,
}

impl HashedAgentFile {
    pub fn new(file: AgentFile) -> Arc<Self> {
        Arc::new(Self { hash: hash_text(&file.json), file })
    }

    pub fn parse(text: &str) -> Result<Arc<Self>> {
        AgentFile::parse(text).map(Self::new)
    }
}

#[derive(Clone)]
pub struct SizeWeighter;

impl Weighter<String, Arc<HashedAgentFile>> for SizeWeighter {
    fn weight(&self, _: &String, agent: &Arc<HashedAgentFile>) -> u64 {
        4096 + 2 * agent.file.json.len() as u64
    }
}

impl Weighter<String, Arc<Definition>> for SizeWeighter {
    fn weight(&self, _: &String, definition: &Arc<Definition>) -> u64 {
        4096 + definition.size_bytes as u64
    }
}

impl Weighter<String, ReadSet> for SizeWeighter {
    fn weight(&self, _: &String, read_set: &ReadSet) -> u64 {
        4096 + read_set.count_bytes() as u64
    }
}

fn create_cache<T: Clone>() -> Cache<String, T, SizeWeighter>
where
    SizeWeighter: Weighter<String, T>,
{
    let mut options = quick_cache::OptionsBuilder::new();
    // Few shards, since no item may be larger than its shard.
    options.shards(2).estimated_items_capacity(256).weight_capacity(CACHE_BYTES);
    let options = options.build().expect("both capacities are set");
    Cache::with_options(options, SizeWeighter, Default::default(), Default::default())
}

pub fn build_cache_key(tenant: &str, hash: &str) -> String {
    [tenant, "/", hash].concat()
}

/// Reads the files under `agents`. Returns them by agent name.
pub fn read_agent_files(config: &Config) -> Result<BTreeMap<String, Arc<HashedAgentFile>>> {
    let mut agent_files = BTreeMap::new();
    for path in &config.agents {
        let display_path = path.display().to_string();
        let text =
            std::fs::read_to_string(path).map_err(|error| Error::invalid(&display_path, error))?;
        let agent =
            HashedAgentFile::parse(&text).map_err(|error| Error::invalid(&display_path, error))?;
        if let Some(duplicate) = agent_files.insert(agent.file.name.clone(), agent) {
            return Err(Error::invalid(
                &display_path,
                format_args!("another file is also called {:?}", duplicate.file.name),
            ));
        }
    }
    Ok(agent_files)
}

impl Definitions {
    pub fn new(config: &Config) -> Self {
        Self {
            built_in_tools: ToolCatalog::new(config).into(),
            file_cache: create_cache(),
            read_set_cache: create_cache(),
            definition_cache: create_cache(),
        }
    }

    pub fn load(
        &self,
        buffer: &mut TransactionBuffer,
        tenant: &str,
        hash: &str,
    ) -> Result<Arc<Definition>> {
        self.definition_cache.get_or_insert_with(&build_cache_key(tenant, hash), || {
            Ok(Arc::new(match hash {
                NO_DEFINITION | UNKNOWN_DEFINITION => Definition::new_placeholder(hash)?,
                _ => Definition::from_stored(hash, &read_definition_text(buffer, tenant, hash)?)?,
            }))
        })
    }
}

impl Engine {
    /// Loads the definition `hash` for a `record` that an earlier transaction has read. An erasure of
    /// `run` may have removed it since, which is not corruption.
    pub(crate) async fn load_run_definition(
        &self,
        (run, record): (&RunKey, &RunRecord),
        hash: &str,
    ) -> Result<Arc<Definition>> {
        let transaction = self.db.run_transaction(|buffer| {
            record.check_unchanged(buffer, run)?;
            self.definitions.load(buffer, &run.tenant, hash)
        });
        transaction.await
    }

    /// Loads the current version of the agent `name`.
    pub(crate) fn load_agent(
        &self,
        buffer: &mut TransactionBuffer,
        tenant: &str,
        name: &str,
    ) -> Result<Arc<HashedAgentFile>> {
        names::check_name("agent", name)?;
        if let Some(agent) = self.config().agent_files.get(name) {
            return Ok(agent.clone());
        }
        let hash: String =
            buffer.read(&keys::extend(&keys::agents_prefix(tenant), name))?.ok_or_else(|| {
                Error::NotFound(format!("there is no agent {name:?}: store it with `runlog apply`"))
            })?;
        self.definitions.file_cache.get_or_insert_with(&hash, || {
            let file = AgentFile::from_stored(&read_definition_text(buffer, tenant, &hash)?)?;
            Ok(Arc::new(HashedAgentFile { hash: hash.clone(), file }))
        })
    }
}

pub fn read_definition_text(
    buffer: &mut TransactionBuffer,
    tenant: &str,
    hash: &str,
) -> Result<String> {
    let text = blob::find(buffer, &keys::definition_key(tenant, hash))?;
    text.ok_or_else(|| Error::Corrupt(format!("definition {hash} is missing")))
}

/// Stores an agent file or a definition under its hash.
pub fn write_definition_text(buffer: &mut TransactionBuffer, tenant: &str, hash: &str, text: &str) {
    let key = keys::definition_key(tenant, hash);
    if buffer.get(&key).is_none() {
        blob::write(buffer, key, text);
    }
}
