//! Durable functions: a future that is polled once for each event of its run.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{self, Poll, Wake, Waker},
};

use futures::{
    FutureExt,
    future::{self, BoxFuture},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::Instant;

use super::{
    Actions, Context, Event,
    instance::{StateMachine, StepContinuation, StepOutput},
    program::{MachineFactory, build_group},
};
use crate::{
    Failure, Group, Json, TaskContext,
    catalog::{Outcome, OutcomeKind, Payload},
};

/// The event types that a function can await, besides signals.
const AWAITABLE_TYPES: &[&str] = &[
    "aaa.run.started",
    "aaa.llm.completed",
    "aaa.llm.failed",
    "aaa.tool.completed",
    "aaa.tool.failed",
    "aaa.validate.completed",
    "aaa.child.completed",
    "aaa.timer.fired",
    "runlog.algorithm.woken",
];

pub(super) fn list_event_types() -> Vec<String> {
    AWAITABLE_TYPES.iter().map(ToString::to_string).collect()
}

/// A running durable function. An `Err` parks the run.
type FunctionFuture = BoxFuture<'static, Result<Outcome, Failure>>;
type Function = Arc<dyn Fn(Context, &Json) -> FunctionFuture + Send + Sync>;

impl Group {
    /// Serves the runs of `agent`, whose file has `algorithm: external`, with a durable function.
    ///
    /// The function is given the run's input, and a run whose input is not an `I` ends as
    /// `invalid_input`. Its value ends the run as `success`, and its failure as `failed`. A panic,
    /// or a failure made with [`Failure::park`], parks the run instead.
    ///
    /// It may await only futures from its [`Context`], and must get the time, random values and all
    /// other input from there too.
    pub fn durable<I, O, F>(
        agent: &str,
        function: impl Fn(Context, I) -> F + Send + Sync + 'static,
    ) -> Self
    where
        I: DeserializeOwned,
        O: Serialize + 'static,
        F: Future<Output = Result<O, Failure>> + Send + 'static,
    {
        let function: Function = Arc::new(move |cx: Context, input: &Json| match input.decode() {
            Ok(input) => function(cx, input).map(convert_to_outcome).boxed(),
            Err(error) => {
                let reason = format!("input: {error}");
                cx.finish(Outcome::because(OutcomeKind::InvalidInput, reason)).boxed()
            }
        });
        let factory = MachineFactory::Native(Box::new(move || {
            Box::new(DurableFunction { function: function.clone(), execution: None })
        }));
        build_group(agent, list_event_types(), true, factory)
    }
}

fn convert_to_outcome<O: Serialize>(result: Result<O, Failure>) -> Result<Outcome, Failure> {
    match result {
        Ok(value) => Ok(Outcome::success(Json::encode(&value)?)),
        Err(failure) if failure.park => Err(failure),
        Err(failure) => Ok(Outcome::because(OutcomeKind::Failed, failure.to_string())),
    }
}

struct DurableFunction {
    function: Function,
    execution: Option<(Context, FunctionFuture, Arc<WakeFlag>)>,
}

struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

impl StateMachine for DurableFunction {
    fn apply_event<'a>(
        &'a mut self,
        event: Event,
        actions: &'a mut Actions,
        _: Option<Instant>,
    ) -> BoxFuture<'a, Result<(), Failure>> {
        future::ready(self.resume_function(event, actions)).boxed()
    }

    fn has_step(&self, request_id: &str) -> bool {
        self.execution.as_ref().is_some_and(|(cx, ..)| cx.closures.lock().contains_key(request_id))
    }

    fn start_step(
        &mut self,
        request_id: &str,
        arguments: Json,
        context: TaskContext,
        continuation: StepContinuation,
    ) -> Option<BoxFuture<'static, StepOutput>> {
        let closure = self.execution.as_ref()?.0.closures.lock().remove(request_id)?;
        Some(closure(arguments, context).then(continuation).boxed())
    }
}

/// A closure that has captured the `Context` would otherwise keep itself alive.
impl Drop for DurableFunction {
    fn drop(&mut self) {
        if let Some((cx, ..)) = &self.execution {
            drop(mem::take(&mut *cx.closures.lock()));
        }
    }
}

impl DurableFunction {
    fn resume_function(&mut self, event: Event, actions: &mut Actions) -> Result<(), Failure> {
        let cx =
            self.execution.as_ref().map_or_else(|| Context::new(&event), |(cx, ..)| cx.clone());
        cx.reaction.lock().now = event.time;
        // In a replay, a step's result arrives without a call of its closure.
        if let Some(request_id) = event.answers() {
            cx.closures.lock().remove(request_id);
        }
        mem::swap(&mut cx.reaction.lock().actions, actions);
        match &event.payload {
            Payload::RunStarted(run_started) => {
                let function_future = (self.function)(cx.clone(), &run_started.input);
                self.execution =
                    Some((cx.clone(), function_future, Arc::new(WakeFlag(true.into()))));
            }
            _ => cx.mailbox.lock().deliver_event(event),
        }
        let poll_result = self.poll_until_blocked();
        mem::swap(&mut cx.reaction.lock().actions, actions);
        match poll_result {
            Poll::Ready(outcome) => actions.finish(outcome?),
            Poll::Pending if actions.has_finished() || cx.mailbox.lock().is_awaited() => {}
            Poll::Pending => {
                let message = "the function awaits something that is not from its Context, and \
                              that no event can complete: use Context::sleep, and put I/O in a step";
                return Err(Failure::new("NotDurable", message));
            }
        }
        Ok(())
    }

    /// Polls until the function needs another event.
    fn poll_until_blocked(&mut self) -> Poll<Result<Outcome, Failure>> {
        let Some((_, function_future, wake_flag)) = &mut self.execution else {
            return Poll::Pending;
        };
        let waker = Waker::from(wake_flag.clone());
        // Tokio's budget would make its channels and locks yield at other points in a replay.
        let mut function_future = tokio::task::unconstrained(function_future);
        let mut poll_result = Poll::Pending;
        while poll_result.is_pending() && wake_flag.0.swap(false, SeqCst) {
            poll_result = function_future.poll_unpin(&mut task::Context::from_waker(&waker));
        }
        poll_result
    }
}
