//! Stores the schedules and the webhooks' consumer groups of the configuration file. The server
//! that last started or reloaded determines them for the cluster.

use runlog_agent::resolve_lease_ttl_ms;
use runlog_common::{
    bounds::seconds_to_millis,
    error::Result,
    kv::{Key, KeyRange},
};
use runlog_config::{Config, WebhookConfig, format_webhook_group};
use runlog_kernel::state::{
    TransactionBuffer,
    group::Group,
    keys::{self, ScheduleKey},
};

use crate::{
    Engine,
    schedules::{Schedule, ScheduleSource},
    service::groups::register_groups,
};

const SCHEDULES: &str = "schedules";
const WEBHOOKS: &str = "webhooks";
const PAGE_SIZE: usize = 256;
/// With the backoff of a group, these take about ten minutes.
const DEFAULT_WEBHOOK_ATTEMPTS: u32 = 20;
/// Added to a webhook's timeout, so that the request's own timeout ends an attempt.
const WEBHOOK_TIMEOUT_MARGIN_MS: u64 = 30_000;

fn build_index_key(section: &str, tenant: &str, name: &str) -> Key {
    keys::extend(&keys::configured_resources_prefix(section), (tenant, name))
}

fn delete_schedule(buffer: &mut TransactionBuffer, tenant: &str, name: &str) -> Result<()> {
    let key = ScheduleKey { tenant: tenant.into(), name: name.into() };
    Schedule::find(buffer, &key)?.map_or(Ok(()), Schedule::delete)
}

/// The group gets no more events. Its backlog is kept, in case the webhook was removed by mistake.
fn unsubscribe_webhook(buffer: &mut TransactionBuffer, tenant: &str, name: &str) -> Result<()> {
    let group_name = format_webhook_group(name);
    let mut groups = Group::load_all(buffer, tenant)?;
    groups.retain(|group| group.name == group_name);
    groups.iter_mut().for_each(|group| group.patterns.clear());
    register_groups(buffer, tenant, &groups)
}

impl Engine {
    pub async fn store_configured_resources(&self) -> Result<()> {
        let config = self.config();
        // A process that serves one command may have another file than the servers, or none.
        if self.awaited_roots.is_none() {
            self.remove_unconfigured_resources(&config).await?;
        } else if self.db.store.is_shared() {
            return Ok(());
        }
        for (name, settings) in &config.schedules {
            let (tenant, now) = (settings.get_tenant(), self.now());
            let key = ScheduleKey { tenant: tenant.into(), name: name.clone() };
            let transaction = self.db.run_transaction(|buffer| {
                self.write_schedule(buffer, &key, settings, ScheduleSource::ConfigFile, now)?;
                buffer.set(build_index_key(SCHEDULES, tenant, name), Default::default());
                Ok(())
            });
            transaction.await?;
            self.poll_timers();
        }
        for (name, webhook) in &config.webhooks {
            let (tenant, groups) =
                (webhook.get_tenant(), [self.build_webhook_group(name, webhook)]);
            let transaction = self.db.run_transaction(|buffer| {
                register_groups(buffer, tenant, &groups)?;
                buffer.set(build_index_key(WEBHOOKS, tenant, name), Default::default());
                Ok(())
            });
            transaction.await?;
        }
        Ok(())
    }

    async fn remove_unconfigured_resources(&self, config: &Config) -> Result<()> {
        let get_schedule_tenant = |name: &str| Some(config.schedules.get(name)?.get_tenant());
        self.remove_resources(SCHEDULES, get_schedule_tenant, delete_schedule).await?;
        let get_webhook_tenant = |name: &str| Some(config.webhooks.get(name)?.get_tenant());
        self.remove_resources(WEBHOOKS, get_webhook_tenant, unsubscribe_webhook).await
    }

    /// Applies `remove` to each stored resource of `section` that is not in the tenant that
    /// `get_configured_tenant` returns for its name.
    async fn remove_resources<'a>(
        &self,
        section: &str,
        get_configured_tenant: impl Fn(&str) -> Option<&'a str>,
        remove: fn(&mut TransactionBuffer, &str, &str) -> Result<()>,
    ) -> Result<()> {
        let full_range = KeyRange::from_prefix(&keys::configured_resources_prefix(section));
        let mut range = full_range.clone();
        while range.begin < range.end {
            for (key, _) in self.db.read_page(&mut range, PAGE_SIZE).await? {
                let (tenant, name): (String, String) = keys::unpack_suffix(&full_range, &key)?;
                if get_configured_tenant(&name) == Some(&tenant) {
                    continue;
                }
                let transaction = self.db.run_transaction(|buffer| {
                    if buffer.get(&key).is_some() {
                        remove(buffer, &tenant, &name)?;
                        buffer.clear(key.clone());
                    }
                    Ok(())
                });
                transaction.await?;
            }
        }
        Ok(())
    }

    fn build_webhook_group(&self, name: &str, webhook: &WebhookConfig) -> Group {
        Group {
            id: self.generate_random_u64(),
            name: format_webhook_group(name),
            patterns: webhook.types.clone(),
            max_attempts: webhook.max_attempts.unwrap_or(DEFAULT_WEBHOOK_ATTEMPTS),
            lease_ttl_ms: resolve_lease_ttl_ms(0),
            user: None,
            receives_signals: false,
            timeout_ms: seconds_to_millis(webhook.get_timeout_s()) + WEBHOOK_TIMEOUT_MARGIN_MS,
        }
    }
}
