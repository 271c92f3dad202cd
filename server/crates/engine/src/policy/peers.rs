//! What the servers of a cluster exchange through the store: the rules that their workers have
//! declared, a hash of their built-in executors, and a snapshot of their workers.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use runlog_common::{
    codec::decode,
    error::{Error, Result},
    hash::hash_text,
    kv::KeyRange,
};
use runlog_config::{Api, Config};
use runlog_kernel::state::{TransactionBuffer, blob, keys};
use runlog_proto::ids;
use serde::{Deserialize, Serialize};

use super::declarations::RuleTable;
use crate::Engine;

/// These are measured in polls, so that the clocks of different servers are never compared.
const POLLS_PER_HEARTBEAT: u64 = 3;
const POLLS_UNTIL_EXPIRY: u64 = 12;
pub const MAX_SERVERS: usize = 1_000;

/// The value of a server's key. Its rules are stored in a separate blob.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct ServerRecord {
    heartbeat: u64,
    rules_hash: String,
    executors_hash: String,
}

struct Peer {
    record: ServerRecord,
    rules: Arc<RuleTable>,
    /// The poll count at which `record` last changed.
    changed_at_poll: u64,
}

#[derive(Default)]
pub struct Peers {
    poll_count: u64,
    /// The number of the last exchange that succeeded.
    last_exchange: u64,
    by_id: BTreeMap<u64, Peer>,
}

/// Equal on servers that run the same tools, providers, validators and memory store themselves.
fn hash_executors(config: &Config) -> String {
    let tools = config.tools.iter().filter(|(_, tool)| tool.command.is_some());
    let providers = config.providers.iter().filter(|(_, entry)| !matches!(entry.api, Api::Worker));
    let validators = config.validators.iter().filter(|(_, entry)| entry.is_built_in());
    let executors = (
        Vec::from_iter(tools.map(|(name, _)| name)),
        Vec::from_iter(providers.map(|(name, _)| name)),
        Vec::from_iter(validators.map(|(name, _)| name)),
        Vec::from_iter(config.mcp.iter().map(|(name, mcp)| (name, &mcp.prefix, &mcp.only))),
        config.memory.is_built_in(),
    );
    ids::stable_id("", &[&format!("{executors:?}")], 26)
}

impl Peers {
    /// Reads the other live servers, and deletes the keys of the expired ones.
    fn read_live_peers(
        &self,
        buffer: &mut TransactionBuffer,
        local_id: u64,
    ) -> Result<BTreeMap<u64, Peer>> {
        let (range, mut peers) = (KeyRange::from_prefix(&keys::servers_prefix()), BTreeMap::new());
        for (key, value) in buffer.scan(&range, MAX_SERVERS) {
            let (id, record): (u64, ServerRecord) =
                (keys::unpack_suffix(&range, &key)?, decode(&value)?);
            let known_peer = self.by_id.get(&id);
            let unchanged_peer = known_peer.filter(|known_peer| known_peer.record == record);
            let changed_at_poll =
                unchanged_peer.map_or(self.poll_count, |known_peer| known_peer.changed_at_poll);
            if id == local_id {
                continue;
            }
            if self.poll_count - changed_at_poll >= POLLS_UNTIL_EXPIRY {
                buffer.clear(key);
                blob::remove(buffer, keys::server_rules_key(id));
                blob::remove(buffer, keys::server_workers_key(id));
                continue;
            }
            let rules = match known_peer
                .filter(|known_peer| known_peer.record.rules_hash == record.rules_hash)
            {
                Some(known_peer) => known_peer.rules.clone(),
                None => {
                    let Some(text) = blob::find(buffer, &keys::server_rules_key(id))? else {
                        continue;
                    };
                    let corruption_error =
                        |error| Error::Corrupt(format!("the rules of server {id}: {error}"));
                    Arc::new(serde_json::from_str(&text).map_err(corruption_error)?)
                }
            };
            peers.insert(id, Peer { record, rules, changed_at_poll });
        }
        Ok(peers)
    }
}

impl Engine {
    /// Publishes this server's record and reads those of the others. If `is_poll`, returns whether
    /// all servers have the same executors, which is false during a rolling configuration change.
    pub(crate) async fn exchange_with_peers(&self, is_poll: bool) -> Result<bool> {
        if !self.db.store.is_shared() {
            return Ok(true);
        }
        let initial_exchange_count = self.policy.exchange_count.load(SeqCst);
        let mut peers = self.policy.peers.lock().await;
        // Workers that connect concurrently share one exchange.
        if !is_poll && peers.last_exchange > initial_exchange_count {
            return Ok(false);
        }
        let exchange_number = self.policy.exchange_count.fetch_add(1, SeqCst) + 1;
        let rules = serde_json::to_string(&*self.policy.declarations.local_rules.read());
        let rules = rules.expect("rules always serialize");
        let local_record = ServerRecord {
            heartbeat: peers.poll_count / POLLS_PER_HEARTBEAT,
            rules_hash: hash_text(&rules),
            executors_hash: hash_executors(&self.config()),
        };
        let key = keys::extend(&keys::servers_prefix(), self.id);
        let workers = is_poll.then(|| self.workers.take_snapshot());
        // A separate transaction, since a write that depended on every record would conflict.
        let transaction = self.db.run_transaction(|buffer| {
            let stored_record = buffer.read::<ServerRecord>(&key)?;
            if stored_record
                .as_ref()
                .is_none_or(|stored_record| stored_record.rules_hash != local_record.rules_hash)
            {
                blob::remove(buffer, keys::server_rules_key(self.id));
                blob::write(buffer, keys::server_rules_key(self.id), &rules);
            }
            if stored_record.as_ref() != Some(&local_record) {
                buffer.write(key.clone(), &local_record);
            }
            workers.as_ref().map_or(Ok(()), |workers| workers.publish(buffer, self.id))
        });
        // A process that serves a single CLI command has only built-in workers, and would leave a
        // stale record.
        if self.awaited_roots.is_none() {
            transaction.await?;
        }
        peers.by_id =
            self.db.run_transaction(|buffer| peers.read_live_peers(buffer, self.id)).await?;
        peers.last_exchange = exchange_number;
        peers.poll_count += u64::from(is_poll);
        let tables = peers.by_id.values().map(|peer| peer.rules.clone());
        *self.policy.declarations.remote_rules.write() = tables.collect();
        Ok(peers
            .by_id
            .values()
            .all(|peer| peer.record.executors_hash == local_record.executors_hash))
    }
}

#[cfg(test)]
mod tests {
    use runlog_config::yaml;

    use super::*;

    #[test]
    fn executors_hash_depends_on_the_memory_store_and_not_on_its_settings() {
        let hash_config = |text: &str| hash_executors(&yaml::parse::<Config>(text).unwrap());
        assert_ne!(hash_config("{}"), hash_config("{memory: {store: worker}}"));
        assert_eq!(hash_config("{}"), hash_config("{memory: {max_attempts: 5}}"));
    }
}
