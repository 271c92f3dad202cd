//! Inline steps: closures that a durable function runs in its own worker, under a lease.

use std::time::Duration;

use futures::FutureExt;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Context, Pending, context::decode_value, instance::StepFuture};
use crate::{
    Failure, Json, TaskContext,
    catalog::{
        StepOptions,
        error_type::{INVALID_ARGUMENTS, INVALID_RESULT},
    },
    run::to_millis,
};

pub(super) type StepClosure = Box<dyn FnOnce(Json, TaskContext) -> StepFuture + Send>;

/// A step's name and settings. A name converts to a step that runs at most once.
#[derive(Clone, Debug)]
#[must_use]
pub struct Step {
    pub(super) name: String,
    pub(super) call_id: Option<String>,
    pub(super) options: StepOptions,
}

impl Step {
    /// `name` has the form of a tool's name, and holds and the operator's rules apply to it.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), call_id: None, options: StepOptions::default() }
    }

    /// Repeats an attempt that is lost, or whose failure is [retryable](Failure::retryable), with
    /// the same idempotency key.
    pub fn at_least_once(mut self) -> Self {
        self.options.at_least_once = true;
        self
    }

    /// For [`Self::at_least_once`]. The default is 3.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.options.max_attempts = attempts;
        self
    }

    /// Waits for a person's answer first. No lease is held meanwhile.
    pub fn requires_approval(mut self) -> Self {
        self.options.requires_approval = true;
        self
    }

    /// For one attempt. The default is 10 minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout_ms = to_millis(timeout);
        self
    }

    /// The id that approvals name, such as that of a tool call in a model's reply.
    pub fn call_id(mut self, call_id: impl Into<String>) -> Self {
        self.call_id = Some(call_id.into());
        self
    }
}

impl From<&str> for Step {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

impl Context {
    /// Runs `closure` in this worker once the step's start has committed, and logs its result. A
    /// replay returns the logged result instead. The closure may do any I/O, but must not use the
    /// `Context`.
    ///
    /// ```
    /// # use runlog_sdk::{Failure, algorithm::{Context, Step}};
    /// # async fn example(cx: Context) -> Result<(), Failure> {
    /// let read = Step::new("read_orders").at_least_once();
    /// let orders = cx.step(read, async |_| Ok(tokio::fs::read_to_string("orders").await?)).await?;
    /// cx.step("archive", async |_| Ok(tokio::fs::write("archive", orders).await?)).await?;
    /// # Ok(()) }
    /// ```
    pub fn step<T, F>(
        &self,
        step: impl Into<Step>,
        closure: impl FnOnce(TaskContext) -> F + Send + 'static,
    ) -> Pending<Result<T, Failure>>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T, Failure>> + Send + 'static,
    {
        /// It rejects an approver's correction, which the closure could not use.
        #[derive(Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        struct NoArguments {}
        self.step_with(step, NoArguments {}, |_, task| closure(task))
    }

    /// As [`Self::step`], with `arguments` that are logged, shown to approvers, and compared in
    /// replays and holds. They must be a JSON object. The closure gets them as they were approved.
    pub fn step_with<A, T, F>(
        &self,
        step: impl Into<Step>,
        arguments: A,
        closure: impl FnOnce(A, TaskContext) -> F + Send + 'static,
    ) -> Pending<Result<T, Failure>>
    where
        A: Serialize + DeserializeOwned,
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T, Failure>> + Send + 'static,
    {
        let closure: StepClosure = Box::new(|arguments, task| {
            let future = async move {
                let invalid = |error: serde_json::Error| {
                    Failure::new(INVALID_ARGUMENTS, error.to_string()).no_effect()
                };
                let work = closure(arguments.decode().map_err(invalid)?, task);
                Json::encode(&work.await?)
                    .map_err(|error| Failure::new(INVALID_RESULT, error.to_string()))
            };
            future.boxed()
        });
        self.submit_request(
            |actions| {
                let request_id = actions.request_step(step.into(), arguments);
                self.closures.lock().insert(request_id.clone(), closure);
                request_id
            },
            decode_value,
        )
    }
}
