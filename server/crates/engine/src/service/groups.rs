//! Creates, lists and deletes consumer groups, and retries their parked deliveries.

use futures::future::try_join_all;
use runlog_common::{
    codec::{decode, encode},
    error::{Error, ErrorReason, Result},
    kv::{KeyRange, decode_counter},
    names,
};
use runlog_config::WEBHOOK_GROUP_PREFIX;
use runlog_kernel::{
    Command, EventDraft,
    state::{
        TransactionBuffer, blob,
        group::{Group, ParkedDelivery},
        index::ScheduledJob,
        keys::{self, GroupKey, RunKey},
        log::convert_to_timestamp,
        paused_agents,
        run_record::RunRecord,
    },
};
use runlog_proto::{
    catalog::{AlgorithmWoken, Payload},
    v1,
};

use super::listing::{apply_page_token, build_next_page_token};
use crate::{Caller, Engine};

/// Every event is matched against all of a tenant's groups.
const MAX_GROUPS: usize = 256;
const MAX_REGISTRY_BYTES: usize = 64 << 10;
/// These keep users from exhausting the capacity that the tenant's workers need, and one user from
/// exhausting that of all users.
const MAX_TOTAL_USER_SUBSCRIPTIONS: usize = 128;
const MAX_SUBSCRIPTIONS_PER_USER: usize = 8;
const PAGE_SIZE: usize = 256;

/// Adds `groups` to the tenant's registry. A group with an existing name replaces that group and
/// keeps its id.
pub fn register_groups(
    buffer: &mut TransactionBuffer,
    tenant: &str,
    groups: &[Group],
) -> Result<()> {
    let previous_groups = Group::load_all(buffer, tenant)?;
    let mut all_groups = previous_groups.clone();
    for new_group in groups {
        let is_same_group = |existing_group: &&mut Group| {
            if new_group.is_subscription() {
                existing_group.id == new_group.id
            } else {
                existing_group.name == new_group.name
            }
        };
        match all_groups.iter_mut().find(is_same_group) {
            Some(existing_group) => {
                *existing_group = Group { id: existing_group.id, ..new_group.clone() }
            }
            None => all_groups.push(new_group.clone()),
        }
    }
    let encoded_groups = encode(&all_groups);
    if all_groups.len() > MAX_GROUPS || encoded_groups.len() > MAX_REGISTRY_BYTES {
        let message = format!(
            "a tenant may have {MAX_GROUPS} groups and subscriptions, with {MAX_REGISTRY_BYTES} bytes of patterns"
        );
        return Err(Error::Rejected(ErrorReason::LimitReached, message));
    }
    if let Some(user) = groups.iter().find_map(|new_group| new_group.user.as_ref()) {
        let users = || all_groups.iter().filter_map(|group| group.user.as_ref());
        if users().count() > MAX_TOTAL_USER_SUBSCRIPTIONS
            || users().filter(|other_user| *other_user == user).count() > MAX_SUBSCRIPTIONS_PER_USER
            || encoded_groups.len() > MAX_REGISTRY_BYTES / 2
        {
            let message = format!(
                "a user may have {MAX_SUBSCRIPTIONS_PER_USER} subscriptions, and a tenant's users half of its capacity: resume one, or let it expire"
            );
            return Err(Error::Rejected(ErrorReason::LimitReached, message));
        }
    }
    if all_groups != previous_groups {
        paused_agents::store_groups(buffer, tenant, &encoded_groups)?;
    }
    Ok(())
}

pub fn unregister_group(buffer: &mut TransactionBuffer, group: &GroupKey) -> Result<()> {
    let mut all_groups = Group::load_all(buffer, &group.tenant)?;
    all_groups.retain(|other_group| other_group.id != group.id);
    paused_agents::store_groups(buffer, &group.tenant, &encode(&all_groups))?;
    Ok(())
}

fn describe_parked(buffer: &mut TransactionBuffer, delivery: ParkedDelivery) -> Result<v1::Parked> {
    let ParkedDelivery { run, seq, error, parked_at } = delivery;
    let RunRecord { agent, user, .. } = RunRecord::find(buffer, &run)?.unwrap_or_default();
    let parked_at = parked_at.map(convert_to_timestamp);
    Ok(v1::Parked { run_id: run.id.to_string(), seq, error, agent, user, parked_at })
}

impl Engine {
    async fn find_group(&self, caller: &Caller, name: &str) -> Result<GroupKey> {
        names::check_name("group", name)?;
        let all_groups =
            self.db.run_transaction(|buffer| Group::load_all(buffer, &caller.tenant)).await?;
        let group = all_groups.iter().find(|group| group.name == name);
        let group = group.ok_or_else(|| Error::NotFound(format!("there is no group {name:?}")))?;
        Ok(GroupKey { tenant: caller.tenant.clone(), id: group.id })
    }

    pub async fn list_groups(
        &self,
        caller: &Caller,
        _: v1::ListGroupsRequest,
    ) -> Result<v1::ListGroupsResponse> {
        let transaction = self.db.run_transaction(|buffer| {
            let mut all_groups = Group::load_all(buffer, &caller.tenant)?;
            all_groups.retain(|group| !group.is_subscription());
            all_groups.sort_by(|a, b| a.name.cmp(&b.name));
            let groups = all_groups.into_iter().map(|group| {
                let key = GroupKey { tenant: caller.tenant.clone(), id: group.id };
                let [backlog, parked] = [key.backlog_count_key(), key.parked_count_key()]
                    .map(|key| decode_counter(buffer.get(&key).as_deref()).max(0) as u64);
                v1::Group { name: group.name, types: group.patterns, backlog, parked }
            });
            Ok(v1::ListGroupsResponse { groups: groups.collect() })
        });
        transaction.await
    }

    pub async fn delete_group(
        &self,
        caller: &Caller,
        request: v1::DeleteGroupRequest,
    ) -> Result<v1::DeleteGroupResponse> {
        let config = self.config();
        let webhook_name = request.name.strip_prefix(WEBHOOK_GROUP_PREFIX);
        let webhook = webhook_name.and_then(|name| config.webhooks.get(name));
        if webhook.is_some_and(|webhook| *webhook.get_tenant() == *caller.tenant) {
            let message = "it is the group of a webhook: remove that from runlog.yaml first";
            return Err(Error::invalid("name", message));
        }
        let (group, now) = (self.find_group(caller, &request.name).await?, self.now());
        let transaction = self.db.run_transaction(|buffer| {
            self.schedule_job(buffer, now, &ScheduledJob::DropGroup(group.clone()));
            unregister_group(buffer, &group)
        });
        transaction.await?;
        self.scheduler.schedule_poll(now);
        Ok(v1::DeleteGroupResponse {})
    }

    /// Drops one page of a deleted group's deliveries. Returns true if none remain.
    pub(crate) async fn drop_delivery_page(&self, group: &GroupKey) -> Result<bool> {
        let build_command = |run| Command::DropDeliveries { run, group: group.id };
        let mut range = KeyRange::from_prefix(&group.runs_prefix());
        Ok(self.execute_for_run_page(group, &mut range, build_command).await? == 0)
    }

    /// Executes `build_command(run)` for each run in the next page of `range`. Returns the run
    /// count.
    async fn execute_for_run_page(
        &self,
        group: &GroupKey,
        range: &mut KeyRange,
        build_command: impl Fn(RunKey) -> Command,
    ) -> Result<u64> {
        let mut commands = Vec::new();
        for (key, _) in self.db.read_page(range, PAGE_SIZE).await? {
            let id: String = keys::unpack_suffix(range, &key)?;
            commands
                .push(self.execute_command(build_command(RunKey::new(group.tenant.clone(), id))));
        }
        Ok(try_join_all(commands).await?.len() as u64)
    }

    pub async fn read_snapshot(
        &self,
        caller: &Caller,
        request: v1::ReadSnapshotRequest,
    ) -> Result<v1::ReadSnapshotResponse> {
        let run = caller.build_run_key(&request.run_id)?;
        let transaction = self.db.run_transaction(|buffer| {
            let snapshot = blob::find(buffer, &run.snapshot_key())?.unwrap_or_default();
            let seq = RunRecord::load(buffer, &run)?.snapshot_seq.unwrap_or_default();
            Ok(v1::ReadSnapshotResponse { snapshot, seq })
        });
        transaction.await
    }

    pub async fn wake_algorithm(
        &self,
        caller: &Caller,
        request: v1::WakeAlgorithmRequest,
    ) -> Result<v1::WakeAlgorithmResponse> {
        let run = caller.build_run_key(&request.run_id)?;
        let transaction = self.db.run_transaction(|buffer| {
            let record = RunRecord::load(buffer, &run)?;
            let definition = self.definitions.load(buffer, &run.tenant, &record.definition_hash)?;
            Ok(record.session.is_none() && definition.is_external)
        });
        if transaction.await? {
            let payload = Payload::AlgorithmWoken(AlgorithmWoken {});
            let draft = EventDraft { id: String::new(), cause: String::new(), payload };
            self.append_drafts(run, vec![draft], None).await?;
        }
        Ok(v1::WakeAlgorithmResponse {})
    }

    pub async fn list_parked(
        &self,
        caller: &Caller,
        request: v1::ListParkedRequest,
    ) -> Result<v1::ListParkedResponse> {
        let group = self.find_group(caller, &request.group).await?;
        let range =
            apply_page_token(KeyRange::from_prefix(&group.parked_prefix()), &request.page_token)?;
        let transaction = self.db.run_transaction(|buffer| {
            let rows = buffer.scan(&range, PAGE_SIZE);
            let parked = rows.iter().map(|(_, value)| describe_parked(buffer, decode(value)?));
            Ok(v1::ListParkedResponse {
                parked: parked.collect::<Result<_>>()?,
                next_page_token: build_next_page_token(&rows, PAGE_SIZE),
            })
        });
        transaction.await
    }

    pub async fn retry_parked(
        &self,
        caller: &Caller,
        request: v1::RetryParkedRequest,
    ) -> Result<v1::RetryParkedResponse> {
        let group = self.find_group(caller, &request.group).await?;
        let build_command = |run| Command::RetryParked { run, group: group.id };
        let mut retry_count = 0;
        if request.run_id.is_empty() {
            let mut range = KeyRange::from_prefix(&group.parked_prefix());
            while range.begin < range.end {
                retry_count += self.execute_for_run_page(&group, &mut range, build_command).await?;
            }
        } else {
            let run = caller.build_run_key(&request.run_id)?;
            if self.db.get(&keys::extend(&group.parked_prefix(), &*run.id)).await?.is_some() {
                self.try_execute_command(build_command(run)).await?;
                retry_count = 1;
            }
        }
        Ok(v1::RetryParkedResponse { retried: retry_count })
    }
}
