//! A guard that a worker serves.

use std::sync::Arc;

use super::{Failure, TaskContext, handlers::HandlerFuture};
use crate::{
    guard::{Finding, GuardCheck},
    v1,
};

pub(super) type GuardHandler =
    Arc<dyn Fn(GuardCheck, TaskContext) -> HandlerFuture<Finding> + Send + Sync>;

/// Checks text for the guard of this name in `runlog.yaml`, which must have `worker: true`. A lost
/// attempt or a [retryable](Failure::retryable) failure is retried.
///
/// ```
/// use runlog_sdk::{Guard, guard::{Action, Finding}};
///
/// let quiet = Guard::new("quiet", |check, _| async move {
///     Ok(match check.text.contains("!!") {
///         true => Finding::new(Action::Block, "shouting"),
///         false => Finding::allow(),
///     })
/// });
/// ```
#[derive(Clone)]
pub struct Guard {
    pub(super) declaration: v1::GuardDeclaration,
    pub(super) handler: GuardHandler,
}

impl Guard {
    pub fn new<F>(
        name: impl Into<String>,
        function: impl Fn(GuardCheck, TaskContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Finding, Failure>> + Send + 'static,
    {
        let declaration = v1::GuardDeclaration { name: name.into(), capacity: 0 };
        Self { declaration, handler: Arc::new(move |check, task| Box::pin(function(check, task))) }
    }
}
