//! Forking a run.

use futures::future::BoxFuture;

use crate::{Result, Run, catalog::Budget, client::ensure_id, v1};

/// A builder for a fork. Awaiting it starts the fork.
///
/// ```no_run
/// # async fn example(client: runlog_sdk::Client) -> runlog_sdk::Result<()> {
/// let fork = client.run("ticket-17").fork(5).model("anthropic/claude-haiku-5-5").await?;
/// println!("{}", fork.result().await?.value);
/// # Ok(()) }
/// ```
#[must_use = "a fork starts when this is awaited"]
pub struct ForkRun {
    source_run: Run,
    request: v1::ForkRunRequest,
}

impl Run {
    /// Prepares a new run that begins with this one's events up to and including `at_seq`.
    pub fn fork(&self, at_seq: u64) -> ForkRun {
        let request = v1::ForkRunRequest { run_id: self.id.clone(), at_seq, ..Default::default() };
        ForkRun { source_run: self.clone(), request }
    }
}

impl ForkRun {
    /// The fork's id. Forking at the same point with the same id again gives the same run.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.request.fork_id = id.into();
        self
    }

    /// A stored agent to continue with, instead of the source run's.
    pub fn agent(mut self, name: impl Into<String>) -> Self {
        self.request.agent = name.into();
        self
    }

    /// The text of an agent file to continue with, instead of the source run's.
    pub fn definition(mut self, text: impl Into<String>) -> Self {
        self.request.definition = text.into();
        self
    }

    /// The model for the calls that the fork makes itself.
    pub fn model(mut self, model: impl Into<String>) -> Self {
        self.request.model = model.into();
        self
    }

    /// Each limit that is set overrides the source run's. The copied events count against it.
    pub fn budget(mut self, budget: Budget) -> Self {
        self.request.budget = Some(budget.into());
        self
    }
}

impl IntoFuture for ForkRun {
    type Output = Result<Run>;
    type IntoFuture = BoxFuture<'static, Result<Run>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { source_run: Run { client, .. }, mut request } = self;
        ensure_id(&mut request.fork_id);
        let fork = client.run(&request.fork_id);
        Box::pin(async move { client.call_unary(request).await.map(|_| fork) })
    }
}
