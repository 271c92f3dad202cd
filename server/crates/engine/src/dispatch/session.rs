//! A worker's connection to this server.

use std::{
    collections::BTreeSet,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::{Stream, StreamExt, future::try_join_all, stream};
use runlog_common::{
    codec::decode,
    error::{Error, Result},
    kv::KeyRange,
    names,
};
use runlog_kernel::{
    Command, Reply, Report, ReportStatus,
    state::{
        call::LeaseToken,
        group::ALGORITHM_PREFIX,
        index::WorkerSessionRecord,
        keys::{self, RunKey},
    },
};
use runlog_proto::{
    limits::{KEEP_ALIVE, MAX_SILENCE},
    v1,
};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{deltas::DeltaQueue, lease::parse_lease, outbox::OutboxItem, workers::Worker};
use crate::{
    Caller, Engine, ResponseStream, build_shutdown_error, catch_panic, policy::Registration,
    run_until_cancelled, service::input::list_result_upload_ids,
};

const GRANT_PAGE_SIZE: usize = 256;
/// The minimum interval between revocation checks, since each checks all of a worker's leases.
const REVOCATION_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// Dropping this ends the session. The worker's leases remain valid.
pub struct WorkerSession {
    pub connection: Arc<WorkerConnection>,
    _registration: Registration,
}

pub struct WorkerConnection {
    engine: Arc<Engine>,
    caller: Caller,
    pub worker: Arc<Worker>,
    /// Cancelled when the worker asks to drain.
    pub drain_token: CancellationToken,
    close_token: CancellationToken,
    /// The number of results that have arrived and have no receipt yet.
    pending_result_count: AtomicUsize,
}

pub fn build_receipt(lease: String, reply: Reply) -> v1::Receipt {
    let (status, error) = match reply {
        Reply::Status(ReportStatus::Stale) => (v1::ReceiptStatus::Stale, String::new()),
        Reply::Status(ReportStatus::Rejected(error)) => {
            (v1::ReceiptStatus::Refused, names::truncate_text(&error, 1024))
        }
        _ => (v1::ReceiptStatus::Accepted, String::new()),
    };
    v1::Receipt { lease, status: status.into(), error }
}

impl Engine {
    pub async fn work(
        self: &Arc<Self>,
        caller: &Caller,
        mut requests: impl Stream<Item = Result<v1::WorkRequest>> + Send + Unpin + 'static,
    ) -> Result<ResponseStream<v1::WorkResponse>> {
        let mut first_request = receive_request(&mut requests).await?;
        let mut hello = first_request
            .hello
            .take()
            .ok_or_else(|| Error::invalid("hello", "the first message must have one"))?;
        // A built-in worker that a reload has replaced must not declare its old commands again.
        if caller.is_built_in && first_request.drain {
            hello.tools.clear();
        }
        let groups = hello.groups.iter().map(|group| group.name.clone());
        let algorithms = Vec::from_iter(groups.filter(|name| name.starts_with(ALGORITHM_PREFIX)));
        let session = self.open_worker_session(caller, hello).await?;
        let connection = session.connection.clone();
        if !algorithms.is_empty() {
            self.spawn(connection.clone().retry_parked_runs(algorithms));
        }
        session.connection.spawn(connection.receive_requests(first_request, requests));
        let later_responses = stream::try_unfold(session, |session| async {
            let response =
                timeout(KEEP_ALIVE, session.connection.worker.outbox.wait_for_response()).await;
            Ok(response
                .unwrap_or_else(|_| Ok(Some(v1::WorkResponse::default())))?
                .map(|response| (response, session)))
        });
        Ok(stream::once(async { Ok(v1::WorkResponse::default()) }).chain(later_responses).boxed())
    }

    pub(crate) async fn open_worker_session(
        self: &Arc<Self>,
        caller: &Caller,
        hello: v1::Hello,
    ) -> Result<WorkerSession> {
        let held_leases = hello
            .leases
            .iter()
            .map(|lease| parse_lease(caller, lease))
            .collect::<Result<Vec<_>>>()?;
        if self.drain_token.is_cancelled() && !caller.is_built_in {
            return Err(build_shutdown_error());
        }
        let worker_registration = self.store_declarations(caller, &hello).await?;
        let registration = self.register_tool_rules(caller, &hello.tools).await?;
        let (worker, new_queues) = self.workers.add_worker(worker_registration);
        if hello.caches_tool_lists {
            worker.outbox.enable_tool_lists();
        }
        new_queues.into_iter().for_each(|queue| self.start_dispatcher(queue));
        let secrets = held_leases.iter().map(|token| token.secret).collect();
        held_leases.into_iter().for_each(|token| worker.acquire_extra_slot().bind_lease(token));
        let (drain_token, close_token, pending_result_count) = Default::default();
        let connection = Arc::new(WorkerConnection {
            engine: self.clone(),
            caller: caller.clone(),
            worker,
            drain_token,
            close_token,
            pending_result_count,
        });
        connection.spawn(connection.clone().run_lifecycle(secrets));
        connection.spawn(connection.clone().watch_revocations());
        Ok(WorkerSession { connection, _registration: registration })
    }

    /// Executes `build_command(run)` for each run in which `worker_id` may hold leases.
    async fn execute_for_granted_runs(
        &self,
        worker_id: &str,
        build_command: impl Fn(RunKey) -> Command,
    ) -> Result<()> {
        let mut grant_range = KeyRange::from_prefix(&keys::grants_prefix(worker_id));
        while grant_range.begin < grant_range.end {
            let mut commands = Vec::new();
            for (key, _) in self.db.read_page(&mut grant_range, GRANT_PAGE_SIZE).await? {
                let (tenant, id): (String, String) = keys::unpack_suffix(&grant_range, &key)?;
                commands.push(self.execute_command(build_command(RunKey::new(tenant, id))));
            }
            try_join_all(commands).await?;
        }
        Ok(())
    }

    /// On a store that only one process can open, the built-in workers of earlier processes are
    /// certainly dead, so their leases are expired immediately.
    pub(crate) async fn expire_stale_leases(&self) -> Result<()> {
        let mut worker_range = KeyRange::from_prefix(&keys::workers_prefix());
        while !self.db.store.is_shared() && worker_range.begin < worker_range.end {
            for (key, value) in self.db.read_page(&mut worker_range, GRANT_PAGE_SIZE).await? {
                let worker_id: Arc<str> =
                    keys::unpack_suffix::<String>(&worker_range, &key)?.into();
                let session_record: WorkerSessionRecord = decode(&value)?;
                if session_record.is_built_in {
                    self.execute_for_granted_runs(&worker_id, |run| Command::ExpireWorkerLeases {
                        run,
                        worker_id: worker_id.clone(),
                    })
                    .await?;
                }
                if !self.workers.is_connected(&worker_id) {
                    self.delete_session_record(&worker_id, session_record.session).await?;
                }
            }
        }
        Ok(())
    }

    async fn delete_session_record(&self, worker_id: &str, session: u64) -> Result<()> {
        let key = keys::extend(&keys::workers_prefix(), worker_id);
        let transaction = self.db.run_transaction(|buffer| {
            if buffer
                .read::<WorkerSessionRecord>(&key)?
                .is_some_and(|session_record| session_record.session == session)
            {
                buffer.clear(key.clone());
            }
            Ok(())
        });
        transaction.await
    }

    /// Whether a worker is still connected.
    pub fn has_workers(&self) -> bool {
        !self.workers.is_empty()
    }
}

async fn receive_request(
    requests: &mut (impl Stream<Item = Result<v1::WorkRequest>> + Unpin),
) -> Result<v1::WorkRequest> {
    let request = timeout(MAX_SILENCE, requests.next()).await.ok().flatten();
    request.unwrap_or_else(|| {
        Err(Error::Unavailable("the worker has closed its stream or timed out".into()))
    })
}

impl WorkerConnection {
    /// Runs `task` until the session ends. If it fails, the stream fails too.
    fn spawn(self: &Arc<Self>, task: impl Future<Output = Result<()>> + Send + 'static) {
        let connection = self.clone();
        self.engine.spawn(async move {
            let task = async { catch_panic(task).await.map_err(Error::Unavailable)? };
            if let Some(Err(error)) = run_until_cancelled(&connection.close_token, task).await {
                connection.worker.outbox.fail(error);
            }
        });
    }

    /// Runs the session's lifecycle: resends lost tasks, accepts new tasks, and waits for the last
    /// results.
    async fn run_lifecycle(self: Arc<Self>, held_secrets: BTreeSet<u64>) -> Result<()> {
        let (engine, worker, held_secrets) = (&self.engine, &self.worker, Arc::new(held_secrets));
        // Before any new grant, so that no task is sent twice.
        let build_resend_command = |run| Command::ResendTasks {
            run,
            worker_id: worker.id.clone(),
            session: worker.session,
            held_secrets: held_secrets.clone(),
        };
        engine.execute_for_granted_runs(&worker.id, build_resend_command).await?;
        worker.set_accepting(!self.drain_token.is_cancelled());
        // The built-in worker drains only on request, since it has no other server to connect to.
        let is_server_draining = async {
            if self.caller.is_built_in {
                std::future::pending().await
            } else {
                engine.drain_token.cancelled().await
            }
        };
        let is_server_draining =
            run_until_cancelled(&self.drain_token, is_server_draining).await.is_some();
        worker.set_accepting(false);
        while !(worker.is_idle() || is_server_draining && engine.db.store.is_shared()) {
            worker.became_idle.notified().await;
        }
        self.wait_for_pending_results().await;
        if is_server_draining {
            return Err(build_shutdown_error());
        }
        worker.outbox.finish();
        Ok(())
    }

    /// Waits until every received result has its receipt.
    async fn wait_for_pending_results(&self) {
        while self.pending_result_count.load(SeqCst) > 0 {
            sleep(Duration::from_millis(2)).await;
        }
    }

    /// Retries parked runs, since a new member of `groups` may have fixed code. In a rolling deploy
    /// an old member may park them again, so they are also retried when a member disconnects.
    async fn retry_parked_runs(self: Arc<Self>, groups: Vec<String>) {
        let retry = async || {
            for group in groups.clone() {
                let request = v1::RetryParkedRequest { group, run_id: String::new() };
                if let Err(error) = self.engine.retry_parked(&self.caller, request).await {
                    tracing::warn!(%error, "an algorithm's parked runs were not retried");
                }
            }
        };
        retry().await;
        self.close_token.cancelled().await;
        drop(timeout(KEEP_ALIVE, self.wait_for_pending_results()).await);
        retry().await;
    }

    /// Watches the worker's notification key, to detect leases that other servers have revoked.
    async fn watch_revocations(self: Arc<Self>) -> Result<()> {
        let (notification_key, db) =
            (keys::worker_notification_key(&self.worker.id), &self.engine.db);
        let mut last_version = None;
        for round in 0u64.. {
            let version = db.get(&notification_key).await?;
            if round == 0 || version != last_version {
                for token in self.worker.list_leases() {
                    self.send_report(token, Report::Check).await;
                }
                sleep(REVOCATION_CHECK_INTERVAL).await;
            }
            last_version = version;
            db.store.wait_for_change(&notification_key, last_version.as_ref()).await;
        }
        Ok(())
    }

    async fn receive_requests(
        self: Arc<Self>,
        mut request: v1::WorkRequest,
        mut requests: impl Stream<Item = Result<v1::WorkRequest>> + Unpin,
    ) -> Result<()> {
        let mut deltas =
            DeltaQueue::new(self.engine.clone(), self.caller.clone(), self.worker.clone());
        loop {
            if request.hello.is_some() {
                return Err(Error::invalid("hello", "only the first message may have one"));
            }
            self.handle_request(request, &mut deltas).await?;
            self.worker.outbox.wait_for_capacity().await;
            let mut next = pin!(receive_request(&mut requests));
            request = loop {
                tokio::select! {
                    biased;
                    () = deltas.wait_until_due() => deltas.commit_due_deltas().await,
                    request = &mut next => break request?,
                }
            };
        }
    }

    async fn submit_result(
        self: &Arc<Self>,
        lease: String,
        token: LeaseToken,
        outcome: Option<v1::task_result::Outcome>,
    ) -> Result<()> {
        let (tenant, upload_ids) =
            (token.run.tenant.clone(), list_result_upload_ids(outcome.as_ref()));
        let reservation = self.engine.reserve_uploads(&tenant, &upload_ids).await?;
        let report = self.engine.parse_task_result(&tenant, outcome).await?;
        let connection = self.clone();
        let callback = move |reply: Result<Reply>| {
            drop(reservation);
            if reply.is_ok() && !upload_ids.is_empty() {
                let engine = connection.engine.clone();
                connection
                    .engine
                    .spawn(async move { engine.delete_uploads(&tenant, &upload_ids).await });
            }
            match reply {
                Ok(reply) => {
                    connection.worker.outbox.push(OutboxItem::Receipt(build_receipt(lease, reply)))
                }
                // The worker reconnects, and resends the result.
                Err(error @ Error::Unavailable(_)) => connection.worker.outbox.fail(error),
                // Resending would not help, and failing the stream would affect the worker's other
                // tasks.
                Err(error) => {
                    let rejection = Reply::Status(ReportStatus::Rejected(error.to_string()));
                    connection
                        .worker
                        .outbox
                        .push(OutboxItem::Receipt(build_receipt(lease, rejection)));
                }
            }
            connection.pending_result_count.fetch_sub(1, SeqCst);
        };
        self.engine.submit_command(Command::Report { token, report }, Box::new(callback)).await;
        Ok(())
    }

    async fn handle_request(
        self: &Arc<Self>,
        request: v1::WorkRequest,
        deltas: &mut DeltaQueue,
    ) -> Result<()> {
        self.worker.record_heartbeat();
        for lease in request.renew {
            self.send_report(parse_lease(&self.caller, &lease)?, Report::Renew).await;
        }
        deltas.push_deltas(request.deltas).await?;
        for v1::TaskResult { lease, outcome } in request.results {
            deltas.finish_lease(&lease).await;
            let token = parse_lease(&self.caller, &lease)?;
            self.pending_result_count.fetch_add(1, SeqCst);
            self.worker.release_lease(token.secret);
            if let Some(v1::task_result::Outcome::PayloadId(_)) = outcome {
                // This can wait for memory, and must not delay the worker's other results and
                // renewals.
                let connection = self.clone();
                self.engine.spawn(async move {
                    if let Err(error) = connection.submit_result(lease, token, outcome).await {
                        connection.worker.outbox.fail(error);
                    }
                });
            } else {
                self.submit_result(lease, token, outcome).await?;
            }
        }
        if request.drain {
            self.worker.set_accepting(false);
            self.drain_token.cancel();
        }
        Ok(())
    }

    /// Submits a `report` that has no receipt. A failure is ignored, since a later report
    /// supersedes it.
    async fn send_report(&self, token: LeaseToken, report: Report) {
        let (worker, secret) = (self.worker.clone(), token.secret);
        let callback = move |reply| {
            if matches!(reply, Ok(Reply::Status(ReportStatus::Stale))) {
                worker.revoke_lease(secret);
            }
        };
        self.engine.submit_command(Command::Report { token, report }, Box::new(callback)).await;
    }
}

impl Drop for WorkerSession {
    fn drop(&mut self) {
        let WorkerConnection { engine, worker, close_token, caller, .. } = &*self.connection;
        close_token.cancel();
        worker.outbox.finish();
        // The next process uses a built-in worker's session record to find its remaining leases.
        let should_keep_record = caller.is_built_in && !worker.is_idle();
        engine.workers.remove_worker(worker);
        if !should_keep_record && tokio::runtime::Handle::try_current().is_ok() {
            let connection = self.connection.clone();
            // A stale session record is harmless.
            engine.spawn(async move {
                drop(
                    connection
                        .engine
                        .delete_session_record(&connection.worker.id, connection.worker.session)
                        .await,
                )
            });
        }
    }
}
