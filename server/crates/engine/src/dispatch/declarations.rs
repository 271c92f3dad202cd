//! Validates a worker's hello, and stores its declarations.

use std::collections::BTreeSet;

use bytes::Bytes;
use runlog_agent::{
    MemorySettings, ToolSettings, ValidatorSettings, format_group_queue, format_guard_queue,
    format_model_queue, resolve_lease_ttl_ms,
};
use runlog_common::{
    codec::encode,
    error::{Error, Result},
    names,
};
use runlog_config::Api;
use runlog_kernel::{
    ALGORITHM_SOURCE, CLIENT_SOURCE, ENGINE_SOURCE,
    state::{
        group::{ALGORITHM_PREFIX, Group},
        index::WorkerSessionRecord,
        keys,
    },
};
use runlog_proto::{ids, v1};
use runlog_tool_catalog::ToolStatus;

use super::workers::WorkerRegistration;
use crate::{
    Caller, Engine,
    service::{groups, input},
};

const DEFAULT_CAPACITY: u32 = 256;
const MAX_CAPACITY: u32 = 100_000;
const MAX_DECLARATIONS: usize = 1_000;
const DEFAULT_GROUP_ATTEMPTS: u32 = 8;

fn default_if_zero(value: u32, default: u32) -> u32 {
    if value == 0 { default } else { value }
}

impl Engine {
    /// Stores the declarations in `hello`, and makes this the worker's only session for task
    /// grants.
    pub(crate) async fn store_declarations(
        &self,
        caller: &Caller,
        hello: &v1::Hello,
    ) -> Result<WorkerRegistration> {
        let config = self.config();
        names::check_label("worker_id", &hello.worker_id)?;
        names::check_label("name", &hello.name)?;
        let declaration_count = hello.tools.len()
            + hello.providers.len()
            + hello.groups.len()
            + hello.validators.len()
            + hello.guards.len();
        if hello.worker_id.is_empty() || declaration_count > MAX_DECLARATIONS && !caller.is_built_in
        {
            return Err(Error::invalid(
                "hello",
                format_args!("it needs a worker_id, and at most {MAX_DECLARATIONS} declarations"),
            ));
        }
        let capacity = default_if_zero(hello.capacity, DEFAULT_CAPACITY).min(MAX_CAPACITY);
        // Each queue's name, capacity and the declaration to store.
        let mut served_queues: Vec<(String, u32, Option<Bytes>)> = Vec::new();
        for tool in &hello.tools {
            let settings = ToolSettings::from_declaration(tool, caller.is_built_in)?;
            let json = Bytes::from(settings.to_json());
            let catalog = &self.definitions.built_in_tools;
            if caller.is_built_in {
                catalog.declare_command(&tool.name, &json);
            } else if matches!(catalog.read().get_status(&tool.name), ToolStatus::Declared(_)) {
                return Err(Error::invalid(
                    "tools",
                    format_args!("{:?} is the server's own tool", tool.name),
                ));
            }
            served_queues.push((settings.queue, tool.capacity, Some(json)));
        }
        for v1::ProviderDeclaration { name, capacity } in &hello.providers {
            names::check_name("provider name", name)?;
            let is_built_in =
                config.providers.get(name).is_some_and(|config| !matches!(config.api, Api::Worker));
            if is_built_in && !caller.is_built_in {
                let message = format!(
                    "{name:?} is the server's own, unless runlog.yaml gives it `api: worker`"
                );
                return Err(Error::invalid("providers", message));
            }
            served_queues.push((
                format_model_queue(caller.is_built_in, name),
                *capacity,
                Some(Bytes::new()),
            ));
        }
        // The built-in worker's groups are those of the webhooks, which are registered separately.
        let declared_groups = if caller.is_built_in { &[] } else { &*hello.groups };
        if caller.serves_all_tenants() && !declared_groups.is_empty() {
            return Err(Error::invalid(
                "groups",
                "a group is one tenant's: a pool cannot serve it",
            ));
        }
        for validator in &hello.validators {
            names::check_name("validator name", &validator.name)?;
            let validator_config = config.validators.get(&validator.name);
            if validator_config.is_some_and(|config| config.is_built_in()) && !caller.is_built_in {
                let message = format!("{:?} is the server's own validator", validator.name);
                return Err(Error::invalid("validators", message));
            }
            let settings = ValidatorSettings::from_declaration(validator, caller.is_built_in);
            served_queues.push((
                settings.queue.clone(),
                validator.capacity,
                Some(encode(&settings)),
            ));
        }
        for v1::GuardDeclaration { name, capacity } in &hello.guards {
            names::check_name("guard name", name)?;
            // A tenant that served a configured guard would be checking its own content.
            let is_pool_only = config.auth.is_some()
                && config
                    .guards
                    .iter()
                    .any(|guard| guard.name == *name && !guard.tenants_may_serve);
            if is_pool_only && !caller.serves_all_tenants() {
                let message =
                    format!("only the shared pool may serve {name:?}: see `tenants_may_serve`");
                return Err(Error::invalid("guards", message));
            }
            served_queues.push((format_guard_queue(name), *capacity, None));
        }
        if let Some(store) = &hello.memory {
            if config.memory.is_built_in() && !caller.is_built_in {
                let message =
                    "the server keeps it, unless runlog.yaml has `memory: {store: worker}`";
                return Err(Error::invalid("memory", message));
            }
            let settings = MemorySettings::from_declaration(store, caller.is_built_in);
            served_queues.push((settings.queue.clone(), store.capacity, Some(encode(&settings))));
        }
        let groups = declared_groups
            .iter()
            .map(|group| self.build_group(group))
            .collect::<Result<Vec<_>>>()?;
        served_queues.extend(
            hello
                .groups
                .iter()
                .map(|group| (format_group_queue(&group.name), group.capacity, None)),
        );
        let mut unique_queues = BTreeSet::new();
        if let Some((queue, ..)) =
            served_queues.iter().find(|(queue, ..)| !unique_queues.insert(queue))
        {
            return Err(Error::invalid("hello", format_args!("it declares {queue} twice")));
        }

        // The worker chooses its id, so the id is namespaced by tenant.
        let tenant = if caller.serves_all_tenants() { "".into() } else { caller.tenant.clone() };
        let (id, session) = (format!("{tenant}/{}", hello.worker_id), self.generate_random_u64());
        let transaction = self.db.run_transaction(|buffer| {
            for (queue, _, declaration) in served_queues.iter().filter(|_| !caller.is_built_in) {
                let key = keys::declaration_key(&tenant, queue);
                if let Some(declaration) = declaration
                    .as_ref()
                    .filter(|new_declaration| buffer.get(&key).as_ref() != Some(new_declaration))
                {
                    buffer.set(key, declaration.clone());
                }
            }
            if !groups.is_empty() {
                groups::register_groups(buffer, &tenant, &groups)?;
            }
            buffer.write(
                keys::extend(&keys::workers_prefix(), &id),
                &WorkerSessionRecord { session, is_built_in: caller.is_built_in },
            );
            Ok(())
        });
        transaction.await?;
        let queues = served_queues.into_iter().map(|(queue, queue_capacity, _)| {
            (queue, default_if_zero(queue_capacity, capacity) as usize)
        });
        Ok(WorkerRegistration {
            id: id.into(),
            name: if hello.name.is_empty() { &*hello.worker_id } else { &*hello.name }.into(),
            session,
            tenant,
            capacity: capacity as usize,
            queues: queues.collect(),
        })
    }

    pub(crate) fn build_group(&self, group: &v1::GroupDeclaration) -> Result<Group> {
        names::check_name("group name", &group.name)?;
        input::check_patterns(&group.types)?;
        let sources = [ENGINE_SOURCE, ALGORITHM_SOURCE, CLIENT_SOURCE];
        let is_reserved =
            ids::is_engine_type(&group.name) || sources.contains(&group.name.as_str());
        if is_reserved && !group.name.starts_with(ALGORITHM_PREFIX) {
            let message =
                format!("{:?} is reserved; to serve `aaa.llm`, declare a provider", group.name);
            return Err(Error::invalid("group name", message));
        }
        Ok(Group {
            id: self.generate_random_u64(),
            name: group.name.clone(),
            patterns: group.types.clone(),
            max_attempts: default_if_zero(group.max_attempts, DEFAULT_GROUP_ATTEMPTS),
            lease_ttl_ms: resolve_lease_ttl_ms(group.lease_ttl_ms),
            user: None,
            receives_signals: group.signals,
            timeout_ms: group.timeout_ms,
        })
    }
}
