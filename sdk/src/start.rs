//! Starting a run.

use futures::future::BoxFuture;
use serde::Serialize;

use crate::{
    Client, Error, Result, Run,
    catalog::{Budget, Outcome},
    client::{ensure_id, rpc},
    v1,
};

/// Short, so that a start that fails after waiting still has part of its retry timeout left.
const INITIAL_WAIT_MS: u64 = 1_000;

/// A builder for a run. Awaiting it starts the run.
///
/// ```no_run
/// # use runlog_sdk::{Client, catalog::Budget};
/// # async fn example(client: Client) -> runlog_sdk::Result<()> {
/// let budget = Budget { max_steps: Some(20), ..Budget::default() };
/// let run = client.start("support").id("ticket-17").task("Refund A1.").budget(budget).await?;
/// # Ok(()) }
/// ```
#[must_use = "a run starts when this is awaited"]
pub struct StartRun {
    client: Client,
    request: v1::StartRunRequest,
    error: Option<Error>,
}

impl Client {
    /// Prepares a run of the stored agent `agent`. Awaiting it starts the run.
    pub fn start(&self, agent: impl Into<String>) -> StartRun {
        StartRun::new(self.clone(), agent.into())
    }
}

impl StartRun {
    fn new(client: Client, agent: String) -> Self {
        Self { client, request: v1::StartRunRequest { agent, ..Default::default() }, error: None }
    }

    /// Sets the input to `{"task": task}`.
    pub fn task(self, task: impl AsRef<str>) -> Self {
        #[derive(Serialize)]
        struct Input<'a> {
            task: &'a str,
        }
        self.input(Input { task: task.as_ref() })
    }

    /// The input, which must serialize to a JSON object.
    pub fn input(mut self, input: impl Serialize) -> Self {
        self.request.input = self.encode_json(input);
        self
    }

    /// The run's id. Starting the same id again, with the same agent and input, gives the same run.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.request.run_id = id.into();
        self
    }

    /// The text of an agent file, used for this run alone instead of the stored agent.
    pub fn definition(mut self, text: impl Into<String>) -> Self {
        self.request.agent.clear();
        self.request.definition = text.into();
        self
    }

    /// Replaces the agent's model.
    pub fn model(mut self, model: impl Into<String>) -> Self {
        self.request.model = model.into();
        self
    }

    /// Each limit that is set overrides the agent's.
    pub fn budget(mut self, budget: Budget) -> Self {
        self.request.budget = Some(budget.into());
        self
    }

    /// The priority of the run's calls and of its children's, when calls have to wait.
    pub fn priority(mut self, priority: crate::catalog::Priority) -> Self {
        self.request.set_priority(priority.into());
        self
    }

    /// The user on whose behalf the run acts.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.request.user = user.into();
        self
    }

    /// An object of strings, numbers and booleans that the run's events, tasks and children carry.
    pub fn meta(mut self, meta: impl Serialize) -> Self {
        self.request.meta = self.encode_json(meta);
        self
    }

    /// Adds an indexed label, by which [`Client::runs`] finds the run. Children inherit it.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.request.labels.insert(key.into(), value.into());
        self
    }

    /// Makes the run a child of the open run `run_id`.
    pub fn parent(mut self, run_id: impl Into<String>) -> Self {
        self.request.parent_run_id = run_id.into();
        self
    }

    /// The parent's label for this child.
    pub fn tag(mut self, tag: impl Into<String>) -> Self {
        self.request.tag = tag.into();
        self
    }

    /// Starts the run and waits for its outcome. A short run needs only one request.
    pub async fn result(mut self) -> Result<Outcome> {
        self.request.wait_ms = INITIAL_WAIT_MS;
        match self.send_request().await? {
            (_, Some(outcome)) => outcome.try_into().map_err(Error::malformed_response),
            (run, None) => run.result().await,
        }
    }

    async fn send_request(self) -> Result<(Run, Option<v1::Outcome>)> {
        let Self { client, mut request, error } = self;
        error.map_or(Ok(()), Err)?;
        ensure_id(&mut request.run_id);
        let id = request.run_id.clone();
        let response = client.call_with_payloads(request, rpc!(start_run)).await?;
        Ok((Run { client, id }, response.run.and_then(|run| run.outcome)))
    }

    fn encode_json(&mut self, value: impl Serialize) -> String {
        let json = serde_json::to_string(&value);
        json.map_err(|error| self.error = Some(Error::invalid_argument(error))).unwrap_or_default()
    }
}

impl IntoFuture for StartRun {
    type Output = Result<Run>;
    type IntoFuture = BoxFuture<'static, Result<Run>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { Ok(self.send_request().await?.0) })
    }
}
