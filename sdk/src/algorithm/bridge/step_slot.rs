//! Starts the reaction to a step's result on the thread that reports the result.
//!
//! The function then receives it without a round trip through the worker's thread.

use std::{
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use futures::future::{BoxFuture, MaybeDone};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::{
    Failure, Json,
    algorithm::instance::{StepContinuation, StepOutput},
};

pub(super) struct StepSlot {
    runtime: Handle,
    state: Mutex<State>,
}

struct State {
    /// Taken when the closure ends.
    continuation: Option<StepContinuation>,
    /// What `continuation` has returned.
    future: Option<MaybeDone<BoxFuture<'static, StepOutput>>>,
    /// That of the task which awaits the output.
    waker: Waker,
}

impl StepSlot {
    pub fn new(runtime: Handle, continuation: StepContinuation) -> Self {
        let (continuation, waker) = (Some(continuation), Waker::noop().clone());
        Self { runtime, state: Mutex::new(State { continuation, future: None, waker }) }
    }

    /// Polls the continuation once, on behalf of the task. If that completes it, the caller must
    /// wake the returned waker.
    pub fn set_result(&self, result: Result<Json, Failure>) -> Option<Waker> {
        let _runtime_guard = self.runtime.enter();
        let State { continuation, future, waker } = &mut *self.state.lock();
        let future = future.insert(MaybeDone::Future(continuation.take()?(result)));
        Pin::new(future).poll(&mut Context::from_waker(waker)).is_ready().then(|| waker.clone())
    }

    pub fn poll_output(&self, cx: &mut Context) -> Poll<StepOutput> {
        let mut state = self.state.lock();
        let Some(future) = &mut state.future else {
            state.waker.clone_from(cx.waker());
            return Poll::Pending;
        };
        let mut future = Pin::new(future);
        ready!(future.as_mut().poll(cx));
        Poll::Ready(future.take_output().expect("the output is taken once"))
    }
}
