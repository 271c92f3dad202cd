//! Pausing, resuming and retrying runs, one at a time or by filter, and changing their budgets.

use std::time::Duration;

use futures::{TryStreamExt, future::BoxFuture};

use crate::{
    Client, Items, Result, Run,
    catalog::Budget,
    client::{ensure_id, require_field},
    listing::paginate,
    streams::stream_batches,
    v1,
};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// A builder for a retry. Awaiting it starts the retry, or returns the one that exists.
///
/// ```no_run
/// # async fn example(client: runlog_sdk::Client) -> runlog_sdk::Result<()> {
/// let retry = client.run("nightly").retry().await?;
/// println!("{}", retry.result().await?.value);
/// # Ok(()) }
/// ```
#[must_use = "a retry starts when this is awaited"]
pub struct RetryRun {
    client: Client,
    request: v1::RetryRunRequest,
}

/// A handle to a bulk operation. Dropping it does not affect the operation.
///
/// ```no_run
/// # use runlog_sdk::v1;
/// # async fn example(client: runlog_sdk::Client) -> runlog_sdk::Result<()> {
/// let request = v1::StartBulkOperationRequest {
///     action: v1::BulkAction::Retry.into(),
///     filter: Some(v1::RunFilter { agent: "enrich".into(), ..Default::default() }),
///     ..Default::default()
/// };
/// let operation = client.start_bulk_operation(request).await?.wait().await?;
/// println!("{} runs retried", operation.applied_runs);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct BulkOperation {
    client: Client,
    id: String,
}

impl Run {
    /// Stops the run and its descendants from starting calls. Attempts in flight finish.
    pub async fn pause(&self) -> Result<v1::Run> {
        let request = v1::PauseRunRequest { run_id: self.id.clone() };
        require_field(self.client.call_unary(request).await?.run)
    }

    /// Continues a paused run. On any other it changes nothing.
    pub async fn resume(&self) -> Result<v1::Run> {
        let request = v1::ResumeRunRequest { run_id: self.id.clone() };
        require_field(self.client.call_unary(request).await?.run)
    }

    /// Replaces each limit that `changes` sets, and resumes the run if its budget has paused it.
    pub async fn update_budget(&self, changes: Budget) -> Result<v1::Run> {
        let request =
            v1::UpdateBudgetRequest { run_id: self.id.clone(), budget: Some(changes.into()) };
        require_field(self.client.call_unary(request).await?.run)
    }

    /// Prepares a new run that keeps this one's finished calls and children, and repeats the rest.
    pub fn retry(&self) -> RetryRun {
        let request = v1::RetryRunRequest { run_id: self.id.clone(), ..Default::default() };
        RetryRun { client: self.client.clone(), request }
    }
}

impl RetryRun {
    /// The model for the calls that the retry makes itself.
    pub fn model(mut self, model: impl Into<String>) -> Self {
        self.request.model = model.into();
        self
    }

    /// Each limit that is set overrides the original's. Only new calls count against it.
    pub fn budget(mut self, budget: Budget) -> Self {
        self.request.budget = Some(budget.into());
        self
    }
}

impl IntoFuture for RetryRun {
    type Output = Result<Run>;
    type IntoFuture = BoxFuture<'static, Result<Run>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { client, request } = self;
        Box::pin(async move {
            let retry = require_field(client.call_unary(request).await?.run)?;
            Ok(client.run(retry.run_id))
        })
    }
}

impl Client {
    /// Starts to pause, resume, retry or cancel the runs that match a filter.
    pub async fn start_bulk_operation(
        &self,
        mut request: v1::StartBulkOperationRequest,
    ) -> Result<BulkOperation> {
        ensure_id(&mut request.operation_id);
        let operation = self.bulk_operation(&request.operation_id);
        self.call_unary(request).await.map(|_| operation)
    }

    /// Returns a handle to the operation `id`, without calling the server.
    pub fn bulk_operation(&self, id: impl Into<String>) -> BulkOperation {
        BulkOperation { client: self.clone(), id: id.into() }
    }

    /// The operations that are in progress, or have ended within a day.
    pub fn bulk_operations(&self) -> Items<v1::BulkOperation> {
        paginate!(self, v1::ListBulkOperationsRequest::default(), operations)
    }

    /// The agents whose new runs start paused.
    pub async fn paused_agents(&self) -> Result<Vec<String>> {
        let request = v1::ListBulkOperationsRequest::default();
        Ok(self.call_unary(request).await?.paused_agents)
    }
}

impl BulkOperation {
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Returns the operation's progress.
    pub async fn state(&self) -> Result<v1::BulkOperation> {
        let request = v1::GetBulkOperationRequest { operation_id: self.id.clone() };
        require_field(self.client.call_unary(request).await?.operation)
    }

    /// Polls the operation's progress. The last item is its final state.
    pub fn watch(&self) -> Items<v1::BulkOperation> {
        stream_batches(Some((self.clone(), MIN_POLL_INTERVAL)), |next_poll| async move {
            let Some((operation, interval)) = next_poll else { return Ok(None) };
            tokio::time::sleep(interval).await;
            let state = operation.state().await?;
            let next_poll =
                state.ended_at.is_none().then(|| (operation, MAX_POLL_INTERVAL.min(interval * 2)));
            Ok(Some((vec![state], next_poll)))
        })
    }

    /// Waits for the operation to end, and returns its final state.
    pub async fn wait(&self) -> Result<v1::BulkOperation> {
        self.watch().try_fold(Default::default(), |_, state| std::future::ready(Ok(state))).await
    }
}
