//! A memory store that a worker serves instead of the server's built-in store.

use std::sync::Arc;

use super::{Failure, TaskContext, handlers::HandlerFuture};
use crate::{
    memory::{MemoryAnswer, MemoryRequested},
    v1,
};

pub(super) type MemoryHandler =
    Arc<dyn Fn(MemoryCall) -> HandlerFuture<MemoryAnswer> + Send + Sync>;

/// One attempt at one memory operation.
#[derive(Debug)]
pub struct MemoryCall {
    pub request: MemoryRequested,
    /// Its `tenant` and `user` are the scope. The operation must access nothing outside it.
    pub context: TaskContext,
    /// Distinguishes this run from a deleted one with the same id.
    pub incarnation: u64,
    /// The seq of the request in the run's log.
    pub seq: u64,
}

/// Serves recall, remember and forget if `runlog.yaml` has `memory: {store: worker}`. By default a
/// write is made at most once. A [retryable](Failure::retryable) failure is retried, if the
/// operation may be repeated.
///
/// ```
/// use runlog_sdk::{Failure, MemoryCall, MemoryStore, memory::{MemoryAnswer, MemoryOp}};
///
/// let blank = MemoryStore::new(|call: MemoryCall| async move {
///     match call.request.op {
///         MemoryOp::Recall => Ok(MemoryAnswer::Recalled { items: Vec::new() }),
///         _ => Err(Failure::new("NotImplementedError", "this store is read-only")),
///     }
/// });
/// ```
#[derive(Clone)]
pub struct MemoryStore {
    pub(super) declaration: v1::MemoryDeclaration,
    pub(super) handler: MemoryHandler,
}

impl MemoryStore {
    pub fn new<F>(function: impl Fn(MemoryCall) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<MemoryAnswer, Failure>> + Send + 'static,
    {
        let handler: MemoryHandler = Arc::new(move |call| Box::pin(function(call)));
        Self { declaration: Default::default(), handler }
    }

    /// Declares that a lost write may be retried with the same idempotency key.
    pub fn at_least_once(mut self) -> Self {
        self.declaration.set_delivery(v1::Delivery::AtLeastOnce);
        self
    }
}
