//! Looks up the current agent files for a replay.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Result, bail};
use runlog_agent::AgentFile;
use runlog_sdk::{Client, Code as Status, algorithm::Code};

pub struct Agents {
    files: BTreeMap<String, Arc<AgentFile>>,
    client: Option<Client>,
    pub(super) code: Vec<Code>,
}

impl Agents {
    /// `client` fetches the agents that were not [added](Self::add). `code` implements external
    /// agents.
    pub fn new(client: Option<Client>, code: Vec<Code>) -> Self {
        Self { files: BTreeMap::new(), client, code }
    }

    /// Adds the agent file in `text`, replacing any other with the same name.
    pub fn add(&mut self, text: &str) -> Result<()> {
        let file = AgentFile::parse_exported(text)?;
        self.files.insert(file.name.clone(), file.into());
        Ok(())
    }

    pub(super) async fn load_file(&mut self, name: &str) -> Result<Arc<AgentFile>> {
        if let Some(client) = self.client.as_ref().filter(|_| !self.files.contains_key(name)) {
            match client.agent(name).await {
                Err(error) if error.code() == Status::NotFound => {}
                agent => self.add(&agent?.definition)?,
            }
        }
        let Some(file) = self.files.get(name) else {
            bail!("there is no agent {name:?}: store it, or give its file");
        };
        Ok(file.clone())
    }
}
