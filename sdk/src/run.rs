//! Watching and controlling one run.

use std::time::Duration;

use serde::Serialize;

use crate::{
    Client, Error, Result,
    catalog::Outcome,
    client::{ensure_id, generate_random_id, require_field, rpc},
    retry::RetryState,
    v1,
};

/// A proxy may never report that it lost the server, so each `WaitRun` call has a timeout.
const WAIT_RUN_TIMEOUT: Duration = Duration::from_secs(60);

/// A handle to a run. It holds no state, and dropping it does not affect the run.
///
/// ```no_run
/// # use runlog_sdk::{Client, catalog::Payload};
/// use futures::TryStreamExt;
///
/// # async fn example(client: Client) -> Result<(), Box<dyn std::error::Error>> {
/// let run = client.run("ticket-17");
/// let mut events = run.events(0);
/// while let Some(event) = events.try_next().await? {
///     if let Payload::ApprovalRequested(call) = event.payload()? {
///         run.deny(call.call_id, "Refunds are closed today.").await?;
///     }
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Run {
    pub(crate) client: Client,
    pub(crate) id: String,
}

impl Client {
    /// Returns a handle to the run `id`, without calling the server.
    pub fn run(&self, id: impl Into<String>) -> Run {
        Run { client: self.clone(), id: id.into() }
    }
}

impl Run {
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Returns the run's current state.
    pub async fn state(&self) -> Result<v1::Run> {
        let request = v1::GetRunRequest { run_id: self.id.clone() };
        require_field(self.client.call_unary(request).await?.run)
    }

    /// Waits for the run to end, and returns it with its outcome and ledger.
    pub async fn wait(&self) -> Result<v1::Run> {
        let wait_ms = to_millis(WAIT_RUN_TIMEOUT);
        loop {
            let (generation, mut engine) = self.client.get_connection();
            let request = v1::WaitRunRequest { run_id: self.id.clone(), wait_ms };
            let run = match engine.wait_run(request).await {
                Ok(response) => require_field(response.into_inner().run)?,
                // A proxy may terminate every long request. Only the failure of a short call counts
                // against the client's retry timeout.
                Err(status) => {
                    RetryState::default()
                        .wait_for_retry(&self.client, generation, status.into())
                        .await?;
                    self.state().await?
                }
            };
            if run.outcome.is_some() {
                return Ok(run);
            }
        }
    }

    /// Waits for the run's outcome. An unsuccessful outcome is returned as `Ok`.
    pub async fn result(&self) -> Result<Outcome> {
        require_field(self.wait().await?.outcome)?.try_into().map_err(Error::malformed_response)
    }

    /// Ends the run and its descendants. On a run that has ended it changes nothing.
    pub async fn cancel(&self, reason: impl Into<String>) -> Result<v1::Run> {
        let request = v1::CancelRunRequest { run_id: self.id.clone(), reason: reason.into() };
        require_field(self.client.call_unary(request).await?.run)
    }

    /// Ends the run with `outcome`.
    pub async fn complete(&self, outcome: Outcome) -> Result<v1::Run> {
        let outcome = Some(outcome.into());
        let request = v1::CompleteRunRequest { run_id: self.id.clone(), outcome };
        require_field(self.client.call_unary(request).await?.run)
    }

    /// Sends the run a user-defined event, whose `data` must serialize to a JSON object. Returns
    /// the stored event, or `None` if `event_type` is an approval decision or a cancellation.
    pub async fn signal(
        &self,
        event_type: impl Into<String>,
        data: impl Serialize,
    ) -> Result<Option<v1::Event>> {
        let request = v1::SignalRequest {
            run_id: self.id.clone(),
            r#type: event_type.into(),
            data: serde_json::to_string(&data).map_err(Error::invalid_argument)?,
            id: generate_random_id(),
            payload_id: String::new(),
        };
        match self.client.call_with_payloads(request, rpc!(signal)).await?.event {
            Some(event) => Ok(Some(self.client.resolve_claim(event).await?)),
            None => Ok(None),
        }
    }

    /// Appends user-defined `events` atomically, and returns them as stored. With `expected_seq`,
    /// the first new event must get that seq.
    pub async fn append(
        &self,
        mut events: Vec<v1::NewEvent>,
        expected_seq: Option<u64>,
    ) -> Result<Vec<v1::Event>> {
        events.iter_mut().for_each(|event| ensure_id(&mut event.id));
        let request = v1::AppendRequest { run_id: self.id.clone(), events, expected_seq };
        let mut stored_events = Vec::new();
        for event in self.client.call_with_payloads(request, rpc!(append)).await?.events {
            stored_events.push(self.client.resolve_claim(event).await?);
        }
        Ok(stored_events)
    }

    /// Records `aaa.timer.fired` with this `kind` after `delay`, unless the run ends first.
    pub async fn set_timer(&self, kind: impl Into<String>, delay: Duration) -> Result<()> {
        let (run_id, kind, id) = (self.id.clone(), kind.into(), generate_random_id());
        let request = v1::SetTimerRequest { run_id, kind, delay_ms: to_millis(delay), id };
        self.client.call_unary(request).await.map(drop)
    }

    /// Approves the pending tool call `call_id`.
    pub async fn approve(&self, call_id: impl Into<String>) -> Result<()> {
        let request = v1::ResolveApprovalRequest {
            call_id: call_id.into(),
            granted: true,
            ..Default::default()
        };
        self.resolve_approval(request).await.map(drop)
    }

    /// Approves the pending tool call `call_id` with `arguments` instead of its own.
    pub async fn approve_with(
        &self,
        call_id: impl Into<String>,
        arguments: impl Serialize,
    ) -> Result<()> {
        let arguments = serde_json::to_string(&arguments).map_err(Error::invalid_argument)?;
        let request = v1::ResolveApprovalRequest {
            call_id: call_id.into(),
            granted: true,
            arguments,
            ..Default::default()
        };
        self.resolve_approval(request).await.map(drop)
    }

    /// Denies the pending tool call `call_id`. `reason` is sent to the model.
    pub async fn deny(&self, call_id: impl Into<String>, reason: impl Into<String>) -> Result<()> {
        let request = v1::ResolveApprovalRequest {
            call_id: call_id.into(),
            reason: reason.into(),
            ..Default::default()
        };
        self.resolve_approval(request).await.map(drop)
    }

    /// Sends `request` for this run. The response says whether the same decision was recorded
    /// earlier, and who made it.
    pub async fn resolve_approval(
        &self,
        request: v1::ResolveApprovalRequest,
    ) -> Result<v1::ResolveApprovalResponse> {
        let request = v1::ResolveApprovalRequest { run_id: self.id.clone(), ..request };
        self.client.call_unary(request).await
    }
}

/// Rounds up, because the protocol treats 0 as unset.
pub(crate) fn to_millis(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}
