//! Lists the workers of a cluster. Each server publishes a snapshot of its own in the store.

use std::collections::BTreeMap;

use runlog_common::{
    error::{Error, Result},
    kv::KeyRange,
};
use runlog_kernel::state::{TransactionBuffer, blob, keys};
use runlog_proto::v1;
use serde::{Deserialize, Serialize};

use super::{HEARTBEAT_TIMEOUT, WorkerRegistry};
use crate::{Engine, policy::MAX_SERVERS};

/// A snapshot is written in one transaction, up to once a second. A larger one is not published.
const MAX_SNAPSHOT_BYTES: usize = 512 << 10;

/// The workers that are connected to one server. The replicas of a deployment serve the same
/// queues, so they are grouped by the full names of those.
#[derive(Serialize, Deserialize)]
pub struct WorkerSnapshot(Vec<(Vec<String>, Vec<WorkerStatus>)>);

#[derive(Serialize, Deserialize)]
struct WorkerStatus {
    /// `TENANT/WORKER_ID`, with an empty tenant if it serves all.
    id: String,
    name: String,
    capacity: u32,
    is_accepting: bool,
    lease_counts_by_tenant: BTreeMap<String, u32>,
}

/// The workers that serve one tenant.
#[derive(Default)]
pub struct TenantWorkers {
    /// By their full ids, each with the full names of its queues.
    pub by_id: BTreeMap<String, v1::ConnectedWorker>,
    /// Whether a server has published no snapshot.
    pub is_partial: bool,
}

impl WorkerRegistry {
    pub fn take_snapshot(&self) -> WorkerSnapshot {
        let workers =
            Vec::from_iter(self.0.lock().workers.values().flat_map(BTreeMap::values).cloned());
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for worker in workers {
            let mut lease_counts_by_tenant = BTreeMap::<String, u32>::new();
            for lease in worker.list_leases() {
                *lease_counts_by_tenant.entry(lease.run.tenant.to_string()).or_default() += 1;
            }
            let queues = Vec::from_iter(worker.queues.iter().map(|(queue, _)| queue.name.clone()));
            let load = worker.load.lock();
            groups.entry(queues).or_default().push(WorkerStatus {
                id: worker.id.to_string(),
                name: worker.name.to_string(),
                capacity: worker.capacity as u32,
                is_accepting: load.is_accepting
                    && load.last_heartbeat_at.elapsed() <= HEARTBEAT_TIMEOUT,
                lease_counts_by_tenant,
            });
        }
        WorkerSnapshot(groups.into_iter().collect())
    }
}

impl WorkerSnapshot {
    /// Writes nothing if the stored snapshot of `server_id` is equal.
    pub fn publish(&self, buffer: &mut TransactionBuffer, server_id: u64) -> Result<()> {
        let key = keys::server_workers_key(server_id);
        let text = serde_json::to_string(self).expect("a snapshot always serializes");
        let text = (text.len() <= MAX_SNAPSHOT_BYTES).then_some(text);
        if blob::find(buffer, &key)? != text {
            blob::remove(buffer, key.clone());
            if let Some(text) = text {
                blob::write(buffer, key, &text);
            }
        }
        Ok(())
    }

    fn load(buffer: &mut TransactionBuffer, server_id: u64) -> Result<Option<Self>> {
        let text = blob::find(buffer, &keys::server_workers_key(server_id))?;
        let snapshot = text.map(|text| serde_json::from_str(&text)).transpose();
        snapshot
            .map_err(|error| Error::Corrupt(format!("the workers of server {server_id}: {error}")))
    }
}

impl TenantWorkers {
    fn add_snapshot(&mut self, tenant: &str, server_id: u64, snapshot: WorkerSnapshot) {
        for (queues, workers) in snapshot.0 {
            for worker in workers {
                let Some((owner, worker_id)) = worker.id.split_once('/') else { continue };
                // A worker that has reconnected is in two snapshots until its old session ends.
                let is_listed = self.by_id.get(&worker.id).is_some_and(|other| other.accepting);
                if is_listed || !["", tenant].contains(&owner) {
                    continue;
                }
                let message = v1::ConnectedWorker {
                    worker_id: worker_id.into(),
                    name: worker.name,
                    shared: owner.is_empty(),
                    built_in: false,
                    capacity: worker.capacity,
                    leases: worker.lease_counts_by_tenant.get(tenant).copied().unwrap_or(0),
                    accepting: worker.is_accepting,
                    queues: queues.clone(),
                    server_id: format!("{server_id:016x}"),
                };
                self.by_id.insert(worker.id, message);
            }
        }
    }
}

impl Engine {
    pub(crate) async fn list_tenant_workers(&self, tenant: &str) -> Result<TenantWorkers> {
        let mut workers = TenantWorkers::default();
        workers.add_snapshot(tenant, self.id, self.workers.take_snapshot());
        if !self.db.store.is_shared() {
            return Ok(workers);
        }
        let transaction = self.db.run_transaction(|buffer| {
            let range = KeyRange::from_prefix(&keys::servers_prefix());
            let mut snapshots = Vec::new();
            for (key, _) in buffer.scan(&range, MAX_SERVERS) {
                let server_id: u64 = keys::unpack_suffix(&range, &key)?;
                if server_id != self.id {
                    snapshots.push((server_id, WorkerSnapshot::load(buffer, server_id)));
                }
            }
            // Errors are checked later, so that all snapshots are fetched in one round.
            Ok(snapshots)
        });
        for (server_id, snapshot) in transaction.await? {
            match snapshot? {
                Some(snapshot) => workers.add_snapshot(tenant, server_id, snapshot),
                None => workers.is_partial = true,
            }
        }
        Ok(workers)
    }
}
