//! Exports and imports a tenant's resources other than runs: agents, consumer groups and memories.
//! An import adds those that are missing, and replaces none.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use runlog_agent::AgentFile;
use runlog_common::{
    error::{Error, Result},
    hash::hash_text,
    kv::Key,
};
use runlog_config::WEBHOOK_GROUP_PREFIX;
use runlog_kernel::state::{group::Group, keys};
use runlog_proto::{ids, v1};
use serde::{Deserialize, Serialize};

use super::{AGENT_LINE_TYPE, GROUP_LINE_TYPE, MEMORY_LINE_TYPE, parse_line_data, write_line};
use crate::{
    Caller, Engine, ResponseStream, definitions::cache, maintenance::cloud_event::CloudEvent,
    memory::backup, service::groups,
};

#[derive(Serialize, Deserialize)]
struct GroupData {
    types: Vec<String>,
    signals: bool,
    max_attempts: u32,
    lease_ttl_ms: u64,
    #[serde(default)]
    timeout_ms: u64,
}

impl Engine {
    pub(super) fn export_tenant_resources(
        self: &Arc<Self>,
        caller: &Caller,
        logs_only: bool,
    ) -> ResponseStream<String> {
        let agents = self.export_agents(caller.clone());
        if logs_only {
            return agents;
        }
        let (engine, tenant) = (self.clone(), caller.tenant.clone());
        let groups = stream::once(async move { engine.export_groups(&tenant).await });
        let schedules = self.export_schedules(caller.tenant.clone());
        let usage = self.export_usage(caller.tenant.clone());
        agents
            .chain(groups)
            .chain(schedules)
            .chain(usage)
            .chain(self.export_memory(caller.tenant.clone()))
            .boxed()
    }

    fn export_agents(self: &Arc<Self>, caller: Caller) -> ResponseStream<String> {
        let initial_state = (self.clone(), caller.clone(), Some(String::new()));
        let pages = stream::try_unfold(initial_state, |(engine, caller, token)| async move {
            let Some(page_token) = token else { return Ok::<_, Error>(None) };
            let page = engine.list_agents(&caller, v1::ListAgentsRequest { page_token }).await?;
            let token = Some(page.next_page_token).filter(|token| !token.is_empty());
            Ok(Some((stream::iter(page.names).map(Ok::<_, Error>), (engine, caller, token))))
        });
        let engine = self.clone();
        let export_agent = move |name: String| {
            let (engine, tenant) = (engine.clone(), caller.tenant.clone());
            async move {
                let agent = engine
                    .db
                    .run_transaction(|buffer| engine.load_agent(buffer, &tenant, &name))
                    .await?;
                let mut text = String::new();
                CloudEvent::new_without_run(&tenant, &name, AGENT_LINE_TYPE, &agent.file.json)?
                    .write_line(&mut text);
                Ok(text)
            }
        };
        pages.try_flatten().and_then(export_agent).boxed()
    }

    async fn export_groups(&self, tenant: &str) -> Result<String> {
        let (all_groups, mut text) = (
            self.db.run_transaction(|buffer| Group::load_all(buffer, tenant)).await?,
            String::new(),
        );
        // The configuration file creates the groups of its webhooks.
        let is_exported = |group: &Group| {
            !group.is_subscription() && !group.name.starts_with(WEBHOOK_GROUP_PREFIX)
        };
        for group in all_groups.into_iter().filter(is_exported) {
            let Group {
                name,
                patterns: types,
                receives_signals: signals,
                max_attempts,
                lease_ttl_ms,
                timeout_ms,
                ..
            } = group;
            write_line(
                &mut text,
                tenant,
                GROUP_LINE_TYPE,
                &name,
                &GroupData { types, signals, max_attempts, lease_ttl_ms, timeout_ms },
            )?;
        }
        Ok(text)
    }

    fn export_memory(self: &Arc<Self>, tenant: Arc<str>) -> ResponseStream<String> {
        let initial_state = (self.clone(), tenant, Key::new());
        let pages = stream::try_unfold(initial_state, |(engine, tenant, start_key)| async move {
            let page = engine
                .db
                .run_transaction(|buffer| backup::read_page(buffer, &tenant, &start_key))
                .await?;
            let Some((memories, next_key)) = page else { return Ok(None) };
            let mut text = String::new();
            for memory in &memories {
                // Several users and namespaces can have a memory with this id.
                let data = serde_json::to_string(memory).expect("a memory always serializes");
                let line =
                    CloudEvent::new_without_run(&tenant, memory.id(), MEMORY_LINE_TYPE, &data)?;
                line.with_scope(&ids::stable_id("", &[&data], 16)).write_line(&mut text);
            }
            Ok(Some((text, (engine, tenant, next_key))))
        });
        pages.boxed()
    }

    /// Referenced agents may come later in the file, so references are not checked.
    pub(super) async fn import_agent(&self, line: &v1::Event) -> Result<bool> {
        let file = AgentFile::parse_exported(&line.data)?;
        let (key, hash) =
            (keys::extend(&keys::agents_prefix(&line.tenant), &file.name), hash_text(&file.json));
        let transaction = self.db.run_transaction(|buffer| {
            let is_new =
                !self.config().agent_files.contains_key(&file.name) && buffer.get(&key).is_none();
            if is_new {
                cache::write_definition_text(buffer, &line.tenant, &hash, &file.json);
                buffer.write(key.clone(), &hash);
            }
            Ok(is_new)
        });
        transaction.await
    }

    pub(super) async fn import_group(&self, line: &v1::Event) -> Result<bool> {
        let GroupData { types, signals, max_attempts, lease_ttl_ms, timeout_ms } =
            parse_line_data(line)?;
        let name = line.id.clone();
        let declaration = v1::GroupDeclaration {
            name,
            types,
            signals,
            max_attempts,
            lease_ttl_ms,
            timeout_ms,
            capacity: 0,
        };
        let group = [self.build_group(&declaration)?];
        let transaction = self.db.run_transaction(|buffer| {
            let is_new = Group::load_all(buffer, &line.tenant)?
                .iter()
                .all(|existing_group| existing_group.name != line.id);
            is_new
                .then(|| groups::register_groups(buffer, &line.tenant, &group))
                .transpose()
                .map(|_| is_new)
        });
        transaction.await
    }
}
