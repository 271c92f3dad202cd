//! The workers that are connected to this server, and their free capacity.

mod list;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use runlog_kernel::{
    LeasedTask, ReplyPosition, SlotRequest, SlotReservation,
    state::{call::LeaseToken, index::AttemptKind},
};
use runlog_proto::v1;
use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;

use super::outbox::{Outbox, OutboxItem};

/// A worker that has sent nothing for this long may be frozen, and is granted no tasks.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(2_500);

#[derive(Default)]
pub struct WorkerRegistry(Mutex<RegistryState>);

#[derive(Default)]
struct RegistryState {
    /// By worker id and session.
    workers: BTreeMap<Arc<str>, BTreeMap<u64, Arc<Worker>>>,
    /// By queue name and tenant. An empty tenant means all tenants.
    queues: BTreeMap<String, BTreeMap<Arc<str>, ServedQueue>>,
}

/// A queue and the workers that serve it, each with the queue's index in `Worker::queues`.
struct ServedQueue {
    queue: Arc<Queue>,
    workers: Vec<(Arc<Worker>, usize)>,
}

pub struct Queue {
    pub name: String,
    /// Empty if its workers serve all tenants.
    pub tenant: Arc<str>,
    /// Calls in this queue are waiting for capacity, so new calls must not take it.
    pub is_starved: AtomicBool,
    pub poll_requested: Notify,
    pub close_token: CancellationToken,
}

/// One session of one worker.
pub struct Worker {
    pub id: Arc<str>,
    pub name: Arc<str>,
    pub session: u64,
    pub outbox: Outbox,
    capacity: usize,
    queues: Vec<(Arc<Queue>, usize)>,
    load: Mutex<Load>,
    /// The worker's leases, by secret. Cleared on disconnect, since each slot references the
    /// worker.
    held_leases: Mutex<BTreeMap<u64, (LeaseToken, Slot)>>,
    /// Notified when the worker has no slots in use.
    pub became_idle: Notify,
}

struct Load {
    is_accepting: bool,
    last_heartbeat_at: Instant,
    slot_count: usize,
    slot_counts_by_queue: Vec<usize>,
    retry_count: usize,
    has_last_attempt: bool,
}

/// One unit of a worker's capacity, which is released on drop.
pub struct Slot {
    worker: Arc<Worker>,
    queue_index: Option<usize>,
    attempt_kind: AttemptKind,
    is_revoked: bool,
    /// For a model call's first attempt, if its deltas may be previewed: where they start, and the
    /// time of the grant.
    reply_start: Option<(ReplyPosition, Instant)>,
}

/// The parameters of a new worker session.
pub struct WorkerRegistration {
    pub id: Arc<str>,
    pub name: Arc<str>,
    pub session: u64,
    pub tenant: Arc<str>,
    pub capacity: usize,
    /// Each queue's name and capacity.
    pub queues: Vec<(String, usize)>,
}

impl WorkerRegistry {
    /// Adds a worker, which accepts no calls yet. Also returns the queues that had no worker
    /// before.
    pub fn add_worker(&self, registration: WorkerRegistration) -> (Arc<Worker>, Vec<Arc<Queue>>) {
        let WorkerRegistration { id, name, session, tenant, capacity, queues } = registration;
        let mut registry = self.0.lock();
        let mut new_queues = Vec::new();
        let mut get_or_add_queue = |(name, capacity): (String, usize)| {
            let by_tenant = registry.queues.entry(name.clone()).or_default();
            let served_queue = by_tenant.entry(tenant.clone()).or_insert_with(|| {
                let (is_starved, poll_requested, close_token) =
                    (AtomicBool::new(true), Notify::new(), CancellationToken::new());
                let queue = Arc::new(Queue {
                    name,
                    tenant: tenant.clone(),
                    is_starved,
                    poll_requested,
                    close_token,
                });
                new_queues.push(queue.clone());
                ServedQueue { queue, workers: Vec::new() }
            });
            (served_queue.queue.clone(), capacity)
        };
        let queues: Vec<_> = queues.into_iter().map(&mut get_or_add_queue).collect();
        let slot_counts_by_queue = vec![0; queues.len()];
        let load = Mutex::new(Load {
            is_accepting: false,
            last_heartbeat_at: Instant::now(),
            slot_count: 0,
            slot_counts_by_queue,
            retry_count: 0,
            has_last_attempt: false,
        });
        let (outbox, held_leases, became_idle) = Default::default();
        let worker = Arc::new(Worker {
            id,
            name,
            session,
            outbox,
            capacity,
            queues,
            load,
            held_leases,
            became_idle,
        });
        for (index, (queue, _)) in worker.queues.iter().enumerate() {
            registry
                .find_served_queue(queue)
                .into_iter()
                .for_each(|served_queue| served_queue.workers.push((worker.clone(), index)));
        }
        registry.workers.entry(worker.id.clone()).or_default().insert(session, worker.clone());
        (worker, new_queues)
    }

    pub fn remove_worker(&self, worker: &Worker) {
        worker.set_accepting(false);
        let mut registry = self.0.lock();
        for (queue, _) in &worker.queues {
            let Some(by_tenant) = registry.queues.get_mut(&queue.name) else { continue };
            if let Some(served_queue) = by_tenant.get_mut(&queue.tenant) {
                served_queue
                    .workers
                    .retain(|(other_worker, _)| other_worker.session != worker.session);
                if served_queue.workers.is_empty() {
                    served_queue.queue.close_token.cancel();
                    by_tenant.remove(&queue.tenant);
                }
            }
            if by_tenant.is_empty() {
                registry.queues.remove(&queue.name);
            }
        }
        if let Some(sessions) = registry.workers.get_mut(&worker.id) {
            sessions.remove(&worker.session);
            if sessions.is_empty() {
                registry.workers.remove(&worker.id);
            }
        }
        drop(registry);
        let held_leases = std::mem::take(&mut *worker.held_leases.lock());
        drop(held_leases);
    }

    pub fn find_session(&self, worker_id: &str, session: u64) -> Option<Arc<Worker>> {
        self.0.lock().workers.get(worker_id)?.get(&session).cloned()
    }

    pub fn is_connected(&self, worker_id: &str) -> bool {
        self.0.lock().workers.contains_key(worker_id)
    }

    /// Whether a connected worker serves `queue` for `tenant`.
    pub fn is_served(&self, queue: &str, tenant: &str) -> bool {
        let registry = self.0.lock();
        registry
            .queues
            .get(queue)
            .is_some_and(|by_tenant| by_tenant.contains_key(tenant) || by_tenant.contains_key(""))
    }

    pub fn count_workers(&self) -> usize {
        self.0.lock().workers.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().workers.is_empty()
    }

    pub fn revoke_lease(&self, worker_id: &str, secret: u64) {
        let sessions = self.0.lock().workers.get(worker_id).cloned().unwrap_or_default();
        sessions.values().for_each(|worker| worker.revoke_lease(secret));
    }

    pub fn report_ended_run(&self, worker_id: &str, incarnation: u64) {
        let sessions = self.0.lock().workers.get(worker_id).cloned().unwrap_or_default();
        sessions.values().for_each(|worker| worker.outbox.push(OutboxItem::EndedRun(incarnation)));
    }

    pub fn notify_dispatchers(&self) {
        self.0
            .lock()
            .queues
            .values()
            .flat_map(BTreeMap::values)
            .for_each(|served_queue| served_queue.queue.poll_requested.notify_one());
    }

    /// Reserves a slot at the least loaded worker that can accept `request`.
    pub fn reserve_slot(&self, request: &SlotRequest) -> Option<Slot> {
        let registry = self.0.lock();
        let by_tenant = registry.queues.get(request.queue)?;
        let served_queue = by_tenant.get(request.tenant).or_else(|| by_tenant.get(""))?;
        let eligible = served_queue.workers.iter().filter_map(|(worker, index)| {
            let load = worker.load.lock();
            let eligible = worker.get_free_capacity(&load, *index, request.attempt_kind) > 0
                && (request.has_waited || !worker.has_starved_queue(&load));
            eligible.then_some((load.slot_count, worker, *index))
        });
        let (_, worker, index) = eligible.min_by_key(|(slot_count, worker, _)| {
            (request.preferred_worker != Some(&*worker.id), *slot_count)
        })?;
        Some(worker.acquire_slot(Some(index), request.attempt_kind))
    }

    /// How many calls of `attempt_kind` the workers of `queue` can accept.
    pub fn get_free_capacity(&self, queue: &Queue, attempt_kind: AttemptKind) -> usize {
        let get_capacity = |(worker, index): &(Arc<Worker>, usize)| {
            worker.get_free_capacity(&worker.load.lock(), *index, attempt_kind)
        };
        self.0
            .lock()
            .find_served_queue(queue)
            .map_or(0, |served_queue| served_queue.workers.iter().map(get_capacity).sum())
    }
}

impl RegistryState {
    fn find_served_queue(&mut self, queue: &Queue) -> Option<&mut ServedQueue> {
        self.queues.get_mut(&queue.name)?.get_mut(&queue.tenant)
    }
}

impl Worker {
    fn get_free_capacity(
        &self,
        load: &Load,
        queue_index: usize,
        attempt_kind: AttemptKind,
    ) -> usize {
        if !load.is_accepting
            || load.last_heartbeat_at.elapsed() > HEARTBEAT_TIMEOUT
            || !self.outbox.is_accepting()
        {
            return 0;
        }
        let free_slot_count = self.capacity.saturating_sub(load.slot_count);
        let free_slot_count = free_slot_count
            .min(self.queues[queue_index].1.saturating_sub(load.slot_counts_by_queue[queue_index]));
        match attempt_kind {
            AttemptKind::First => free_slot_count,
            _ if load.has_last_attempt => 0,
            AttemptKind::Retry => free_slot_count,
            AttemptKind::Last => free_slot_count.min(usize::from(load.retry_count == 0)),
        }
    }

    /// Whether the worker's free capacity is reserved for calls that are already queued.
    fn has_starved_queue(&self, load: &Load) -> bool {
        let has_capacity = |queue_index: usize| {
            load.slot_counts_by_queue[queue_index] < self.queues[queue_index].1
        };
        self.queues.iter().enumerate().any(|(queue_index, (queue, _))| {
            queue.is_starved.load(SeqCst) && has_capacity(queue_index)
        })
    }

    fn acquire_slot(
        self: &Arc<Self>,
        queue_index: Option<usize>,
        attempt_kind: AttemptKind,
    ) -> Slot {
        let mut load = self.load.lock();
        load.slot_count += 1;
        queue_index.inspect(|queue_index| load.slot_counts_by_queue[*queue_index] += 1);
        load.retry_count += usize::from(attempt_kind == AttemptKind::Retry);
        load.has_last_attempt |= attempt_kind == AttemptKind::Last;
        Slot {
            worker: self.clone(),
            queue_index,
            attempt_kind,
            is_revoked: false,
            reply_start: None,
        }
    }

    /// Acquires a slot for a lease that the worker already holds, regardless of capacity.
    pub fn acquire_extra_slot(self: &Arc<Self>) -> Slot {
        self.acquire_slot(None, AttemptKind::First)
    }

    pub fn set_accepting(&self, is_accepting: bool) {
        self.load.lock().is_accepting = is_accepting;
        self.notify_starved_queues();
    }

    pub fn record_heartbeat(&self) {
        let elapsed =
            std::mem::replace(&mut self.load.lock().last_heartbeat_at, Instant::now()).elapsed();
        if elapsed > HEARTBEAT_TIMEOUT {
            self.notify_starved_queues();
        }
    }

    fn notify_starved_queues(&self) {
        self.queues
            .iter()
            .filter(|(queue, _)| queue.is_starved.load(SeqCst))
            .for_each(|(queue, _)| queue.poll_requested.notify_one());
    }

    pub fn is_idle(&self) -> bool {
        self.load.lock().slot_count == 0
    }

    /// Releases the slot of a finished task.
    pub fn release_lease(&self, secret: u64) {
        let held_lease = self.held_leases.lock().remove(&secret);
        drop(held_lease);
    }

    /// Tells the worker to stop the task with `secret`, if it still holds that lease.
    pub fn revoke_lease(&self, secret: u64) {
        if let Some((token, slot)) = self.held_leases.lock().get_mut(&secret) {
            slot.is_revoked = true;
            self.outbox.push(OutboxItem::Revoked(token.to_text()));
        }
    }

    /// Whether the worker has the lease `token`, and this server knows of no revocation.
    pub fn holds_lease(&self, token: &LeaseToken) -> bool {
        let held_leases = self.held_leases.lock();
        let held_lease = held_leases.get(&token.secret);
        held_lease.is_some_and(|(held_token, slot)| held_token == token && !slot.is_revoked)
    }

    pub fn take_reply_start(&self, secret: u64) -> Option<(ReplyPosition, Instant)> {
        self.held_leases.lock().get_mut(&secret)?.1.reply_start.take()
    }

    pub fn list_leases(&self) -> Vec<LeaseToken> {
        self.held_leases.lock().values().map(|(token, _)| token.clone()).collect()
    }
}

impl Slot {
    pub fn to_reservation(&self, slot_index: usize) -> SlotReservation {
        let Worker { id, name, session, .. } = &*self.worker;
        SlotReservation {
            worker_id: id.clone(),
            worker_name: name.clone(),
            session: *session,
            slot_index,
        }
    }

    /// Keeps this slot for as long as the worker holds the lease `token`.
    pub fn bind_lease(self, token: LeaseToken) {
        let worker = self.worker.clone();
        let mut held_leases = worker.held_leases.lock();
        if !worker.outbox.is_closed() {
            held_leases.insert(token.secret, (token, self));
        }
    }

    pub fn assign_task(mut self, token: LeaseToken, task: Box<LeasedTask>) {
        let v1::Task { kind, event, attempt, .. } = &task.message;
        if let (Some(v1::task::Kind::Model(model)), Some(event)) = (kind, event)
            && !model.provisional
            && *attempt == 1
        {
            let position = ReplyPosition {
                incarnation: token.incarnation,
                request: event.id.clone(),
                attempt: *attempt,
                next_seq: event.seq + 1,
                last_delta_number: 0,
            };
            self.reply_start = Some((position, Instant::now()));
        }
        let worker = self.worker.clone();
        self.bind_lease(token);
        worker.outbox.push(OutboxItem::Task(task));
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut load = self.worker.load.lock();
        load.slot_count -= 1;
        self.queue_index.inspect(|queue_index| load.slot_counts_by_queue[*queue_index] -= 1);
        load.retry_count -= usize::from(self.attempt_kind == AttemptKind::Retry);
        load.has_last_attempt &= self.attempt_kind != AttemptKind::Last;
        if load.slot_count == 0 && !load.is_accepting {
            self.worker.became_idle.notify_one();
        }
        drop(load);
        self.worker.notify_starved_queues();
    }
}
