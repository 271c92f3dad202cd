//! Serves an algorithm's tasks. Each needs the run's state, from the cache, a snapshot or the log.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use tokio::time::Instant;

use super::{
    Code,
    instance::{CachedInstance, StateMachine, StepContinuation, StepOutput, Target},
    replay_buffer::is_subscribed_to,
    step_attempt::StepAttempt,
};
use crate::{
    Failure, Group, Run,
    catalog::ToolRequested,
    client::rpc,
    ids, v1,
    worker::{Delivery, log_read_failure},
};

type BoxedMachine = Box<dyn StateMachine>;
/// It gets the run and its tenant.
type ForeignFactory = dyn Fn(&Run, &str) -> BoxedMachine + Send + Sync;

pub(crate) struct Program {
    pub(super) group: v1::GroupDeclaration,
    pub(super) factory: MachineFactory,
}

pub(super) enum MachineFactory {
    /// It needs no server, so it can also replay an export.
    Native(Box<dyn Fn() -> BoxedMachine + Send + Sync>),
    Foreign(Box<ForeignFactory>),
}

/// The group that runs the machines of `agent`.
pub(super) fn build_group(
    agent: &str,
    types: Vec<String>,
    signals: bool,
    factory: MachineFactory,
) -> Group {
    let name = [ids::ALGORITHM_PREFIX, agent].concat();
    let declaration = v1::GroupDeclaration { name, types, signals, ..Default::default() };
    let program = Arc::new(Program { group: declaration.clone(), factory });
    let code = Some(Code(program.clone()));
    let handler = move |delivery: Delivery| -> BoxFuture<'static, _> {
        let (program, run_id) = (program.clone(), delivery.event.run_id.clone());
        Box::pin(async move {
            let handled = program.handle(delivery).await;
            if let Some(failure) = handled.as_ref().err().filter(|failure| failure.park) {
                tracing::error!(run_id, group = program.group.name, %failure, "a run is parked");
            }
            handled
        })
    };
    Group { declaration, handler: Arc::new(handler), code }
}

/// On a step's failure, `park` tells the server that the closure was not called.
fn mark_step_not_started(mut failure: Failure) -> Failure {
    failure.abandoned = false;
    failure.park()
}

impl Program {
    async fn handle(&self, delivery: Delivery) -> Result<v1::Handled, Failure> {
        let Delivery { event, task, incarnation, context, instance_cache } = delivery;
        let run = context.client.with_patience(Duration::MAX).run(&event.run_id);
        let slot = instance_cache.get_slot(incarnation);
        let mut cached = slot.lock().await;
        if instance_cache.is_replay_forced {
            // A request that was made late exists only in the instance that asked for this delivery.
            cached.take_if(|instance| !instance.machine.expects_delivery());
        }
        let seq = event.seq;
        let mut instance = self
            .load_instance(Target::Before(seq), cached.take(), &task, &run, &event.tenant)
            .await?;
        // During a deploy, the group's patterns may be those of other code.
        let event = is_subscribed_to(&self.group, &event).then_some(event);
        let handled = instance.handle(seq, event, run.id()).await?;
        match instance.has_finished() {
            true => instance_cache.remove_slot(incarnation),
            false => *cached = Some(instance),
        }
        Ok(handled)
    }

    /// Runs the step that `delivery.event` requests. Returns its value, and if possible the
    /// function's reaction, which then shares the value's commit.
    pub(crate) async fn run_step(&self, delivery: Delivery, step: &v1::StepTask) -> StepOutput {
        let Delivery { event: request, task, incarnation, context, instance_cache } = delivery;
        let received_at = Instant::now();
        let run = context.client.with_patience(Duration::MAX).run(&request.run_id);
        let ToolRequested { call_id, name, arguments, .. } = serde_json::from_str(&request.data)
            .map_err(|error| mark_step_not_started(error.into()))?;
        let slot = instance_cache.get_slot(incarnation);
        let mut cached = slot.lock().await;
        let loaded = self
            .load_instance(Target::Step(&request), cached.take(), &task, &run, &request.tenant)
            .await;
        let instance = cached.insert(loaded.map_err(mark_step_not_started)?);
        let attempt = Box::new(StepAttempt {
            result_id: ids::result_of(&request.id),
            request_seq: request.seq,
            run_id: request.run_id,
            call_id,
            name,
            meta: context.meta.clone(),
            started_at_ms: step.started_at_ms,
            received_at,
            is_provisional: step.provisional,
            incarnation,
            instance_cache: instance_cache.clone(),
            slot: slot.clone(),
        });
        let continuation: StepContinuation = Box::new(|result| Box::pin(attempt.finish(result)));
        let output = instance.machine.start_step(&request.id, arguments, context, continuation);
        drop(cached);
        output.expect("the instance has the step").await
    }

    /// The run's state at `target`.
    async fn load_instance(
        &self,
        target: Target<'_>,
        mut cached: Option<Box<CachedInstance>>,
        task: &v1::GroupTask,
        run: &Run,
        tenant: &str,
    ) -> Result<Box<CachedInstance>, Failure> {
        match cached.take_if(|instance| instance.is_at(target, task.stamp)) {
            Some(instance) => Ok(instance),
            // Boxed, since this future is large and most tasks do not need it.
            None => Box::pin(self.replay_to(target, cached, task, run, tenant)).await,
        }
    }

    async fn replay_to(
        &self,
        target: Target<'_>,
        cached: Option<Box<CachedInstance>>,
        task: &v1::GroupTask,
        run: &Run,
        tenant: &str,
    ) -> Result<Box<CachedInstance>, Failure> {
        if let Some(mut instance) = cached {
            // Other members have had events since. If this fails, it may be only because the
            // cached attempt lost to one of theirs, which a full replay decides.
            if task.snapshot_seq.is_none_or(|snapshot| snapshot < instance.next_seq)
                && instance.can_catch_up(target)
                && instance.catch_up(target, run, &self.group).await.is_ok()
            {
                return Ok(instance);
            }
        }
        let mut instance = Box::new(CachedInstance::new(match &self.factory {
            MachineFactory::Native(build) => build(),
            MachineFactory::Foreign(build) => build(run, tenant),
        }));
        if task.snapshot_seq.is_some() {
            let request = v1::ReadSnapshotRequest { run_id: run.id.clone() };
            let stored =
                run.client.call(request, rpc!(read_snapshot)).await.map_err(log_read_failure)?;
            // A later one means that this attempt has lost its lease.
            if stored.seq < target.get_seq() {
                instance.restore_snapshot(&stored);
            }
        }
        if instance.next_seq < target.get_seq() || matches!(target, Target::Step(_)) {
            instance.catch_up(target, run, &self.group).await?;
        }
        Ok(instance)
    }
}
