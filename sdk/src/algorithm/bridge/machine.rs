//! Applies a run's events to an instance in a foreign runtime, and waits for its requests.

use std::{future::poll_fn, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::Notify,
    time::{Instant, timeout, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Bridge,
    commands::Command,
    journal::{CANCELLED_EVENT_TYPE, Journal},
    step_slot::StepSlot,
};
use crate::{
    Failure, Json, Run, TaskContext,
    algorithm::{
        Actions, Event,
        instance::{StateMachine, StepContinuation, StepOutput},
        mismatch,
    },
    catalog::Payload,
    client::rpc,
    v1,
};

/// The server's limit for one acknowledgement, less the event that requests the next delivery.
const MAX_BATCH_ACTIONS: usize = 999;
/// How long a replay waits for a logged request from an idle function, which may be in a thread or
/// on a socket.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// The same, once the function has made another request instead, which suggests changed code.
const DIVERGED_TIMEOUT: Duration = Duration::from_secs(2);

/// Its machine and its running steps share it. The runtime stops it once the last of them is gone.
pub(super) struct Instance {
    id: u64,
    bridge: Bridge,
    journal: Mutex<Journal>,
    updated: Notify,
    run: Run,
    runtime: Handle,
    wake_task: Mutex<Option<AbortOnDropHandle<()>>>,
}

impl Instance {
    /// Changes the journal, and then acts on the change.
    pub fn update<T>(&self, change: impl FnOnce(&mut Journal) -> T) -> T {
        self.apply_change(change, || self.updated.notify_one())
    }

    /// As [`Self::update`], but the task that waits for the change is woken at the bridge's flush.
    pub fn update_and_defer_wakeup<T>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Journal) -> T,
    ) -> T {
        let instance = self.clone();
        let wake = move || instance.updated.notify_one();
        self.apply_change(change, || self.bridge.0.wakeups.schedule_wakeup(wake))
    }

    fn start_deferral(&self) {
        self.bridge.0.wakeups.start_deferral(&self.runtime);
    }

    fn apply_change<T>(&self, change: impl FnOnce(&mut Journal) -> T, wake: impl FnOnce()) -> T {
        let mut journal = self.journal.lock();
        let value = change(&mut journal);
        // Under the lock, so that commands keep the order of their numbers.
        let must_notify =
            !journal.outbox.is_empty() && self.bridge.enqueue(journal.outbox.drain(..));
        let has_action_consumer =
            journal.is_collecting || journal.is_replaying || journal.expects_delivery;
        if !has_action_consumer && journal.is_idle() && journal.has_unsent() {
            journal.expects_delivery = true;
            self.request_delivery();
        }
        // Only a replay waits for anything but idleness, and each wakeup may cost a system call.
        let is_awaited = journal.is_idle() || journal.is_replaying;
        drop(journal);
        if is_awaited {
            wake();
        }
        if must_notify {
            (self.bridge.0.notify)();
        }
        value
    }

    /// Only an acknowledgement can carry requests, so a late one needs an event to acknowledge.
    fn request_delivery(&self) {
        let run = self.run.clone();
        let task = self.runtime.spawn(async move {
            let request = v1::WakeAlgorithmRequest { run_id: run.id.clone() };
            if let Err(error) = run.client.call(request, rpc!(wake_algorithm)).await {
                tracing::debug!(run_id = run.id(), %error, "a function's late request is not sent");
            }
        });
        *self.wake_task.lock() = Some(AbortOnDropHandle::new(task));
    }

    async fn wait_until(&self, condition: impl Fn(&Journal) -> bool) {
        while !condition(&self.journal.lock()) {
            self.updated.notified().await;
        }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.bridge.0.instances.lock().remove(&self.id);
        self.bridge.send(Command::Stop { instance: self.id });
    }
}

pub(super) struct ForeignMachine {
    instance: Arc<Instance>,
    agent: String,
    tenant: String,
}

impl ForeignMachine {
    pub fn new(bridge: &Bridge, agent: &str, run: &Run, tenant: &str) -> Self {
        let id = bridge.generate_id();
        let instance = Arc::new(Instance {
            id,
            bridge: bridge.clone(),
            journal: Mutex::new(Journal::new(id)),
            updated: Notify::new(),
            run: run.clone(),
            runtime: Handle::current(),
            wake_task: Mutex::default(),
        });
        bridge.0.instances.lock().insert(id, Arc::downgrade(&instance));
        Self { instance, agent: agent.into(), tenant: tenant.into() }
    }

    async fn apply_and_wait(
        &self,
        event: Event,
        actions: &mut Actions,
        deadline: Option<Instant>,
    ) -> Result<(), Failure> {
        let (instance, logged) = (&*self.instance, actions.take_logged());
        instance.start_deferral();
        instance.update(|journal| journal.is_collecting = true);
        // An early result cannot wait. Its caller has seen that the function is idle.
        if deadline.is_none() {
            instance.wait_until(Journal::is_idle).await;
        }
        instance.update(|journal| {
            journal.is_replaying = logged.is_some();
            journal.apply_event(&event, &self.agent, &self.tenant)
        })?;
        match logged {
            Some(logged) => Box::pin(self.match_logged(event.seq, &logged, actions)).await?,
            None => self.collect(actions, deadline).await?,
        }
        instance.update(|journal| journal.is_collecting = false);
        Ok(())
    }

    /// Waits until the function is suspended, and takes its requests.
    async fn collect(
        &self,
        actions: &mut Actions,
        deadline: Option<Instant>,
    ) -> Result<(), Failure> {
        let suspension = self.instance.wait_until(Journal::is_suspended);
        match deadline {
            Some(deadline) => drop(timeout_at(deadline, suspension).await),
            None => suspension.await,
        }
        self.instance.update(|journal| {
            journal.send_unsent(actions, MAX_BATCH_ACTIONS);
            journal.expects_delivery = journal.has_unsent() || !journal.is_suspended();
            if journal.expects_delivery {
                actions.request_wake();
            }
            journal.failure.clone().map_or(Ok(()), Err)
        })
    }

    /// Waits until the function has made every `logged` request, in any order. Its other requests
    /// stay unsent: the log may have them later.
    async fn match_logged(
        &self,
        seq: u64,
        logged: &[Payload],
        actions: &mut Actions,
    ) -> Result<(), Failure> {
        let instance = &*self.instance;
        for expected in logged {
            loop {
                instance.wait_until(Journal::is_idle).await;
                let limit = {
                    let mut journal = instance.journal.lock();
                    if journal.match_logged(expected, actions) {
                        break;
                    }
                    match journal.has_unsent() {
                        _ if journal.is_finished() => Duration::ZERO,
                        // It may follow from a timer of the runtime, of any length.
                        false if expected.event_type() == CANCELLED_EVENT_TYPE => Duration::MAX,
                        false => REQUEST_TIMEOUT,
                        true => DIVERGED_TIMEOUT,
                    }
                };
                if timeout(limit, instance.updated.notified()).await.is_err() {
                    let journal = instance.journal.lock();
                    journal.failure.clone().map_or(Ok(()), Err)?;
                    let nearest = Vec::from_iter(journal.find_nearest(expected));
                    mismatch::check_actions(seq, &nearest, std::slice::from_ref(expected))?;
                }
            }
        }
        instance.wait_until(Journal::is_idle).await;
        Ok(())
    }
}

/// Cancels the closure if it is dropped before that has finished.
struct RunningStep {
    instance: Arc<Instance>,
    task: u64,
}

impl Drop for RunningStep {
    fn drop(&mut self) {
        let bridge = &self.instance.bridge;
        let slot = bridge.0.step_tasks.lock().remove(&self.task);
        if slot.is_some() {
            bridge.update_queue(|queue| queue.cancel_step(self.task));
        }
    }
}

impl StateMachine for ForeignMachine {
    fn apply_event<'a>(
        &'a mut self,
        event: Event,
        actions: &'a mut Actions,
        deadline: Option<Instant>,
    ) -> BoxFuture<'a, Result<(), Failure>> {
        self.apply_and_wait(event, actions, deadline).boxed()
    }

    fn read_ahead(&mut self, action: &Payload) {
        self.instance.journal.lock().read_ahead(action);
    }

    fn has_step(&self, request_id: &str) -> bool {
        self.instance.journal.lock().get_step(request_id).is_some()
    }

    fn start_step(
        &mut self,
        request_id: &str,
        arguments: Json,
        context: TaskContext,
        continuation: StepContinuation,
    ) -> Option<BoxFuture<'static, StepOutput>> {
        let (handle, requested_arguments) = self.instance.journal.lock().get_step(request_id)?;
        let bridge = &self.instance.bridge;
        let running = RunningStep { instance: self.instance.clone(), task: bridge.generate_id() };
        let slot = Arc::new(StepSlot::new(self.instance.runtime.clone(), continuation));
        bridge.0.step_tasks.lock().insert(running.task, slot.clone());
        let [traceparent, tracestate] = context.client.trace_context().cloned().unwrap_or_default();
        self.instance.start_deferral();
        bridge.send(Command::RunStep {
            instance: self.instance.id,
            handle,
            task: running.task,
            changed: arguments != requested_arguments,
            arguments,
            attempt: context.attempt,
            idempotency_key: context.idempotency_key,
            user: context.user,
            traceparent,
            tracestate,
        });
        Some(Box::pin(async move {
            let _running = running;
            poll_fn(|cx| slot.poll_output(cx)).await
        }))
    }

    fn expects_delivery(&self) -> bool {
        let journal = self.instance.journal.lock();
        journal.expects_delivery || !journal.is_idle()
    }
}
