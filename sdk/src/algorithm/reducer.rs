//! Algorithms that react to one event at a time, over state that has snapshots.

use std::sync::Arc;

use futures::{
    FutureExt,
    future::{self, BoxFuture},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::Instant;

use super::{
    Actions, Event,
    instance::StateMachine,
    program::{MachineFactory, build_group},
};
use crate::{Failure, Group, Json};

/// Decides what a run does next, from its state and one event. The cost of an event does not depend
/// on the length of the run, on any worker.
///
/// ```
/// use runlog_sdk::{Failure, Group, algorithm::{Actions, Algorithm, Event}, catalog::{Outcome, Payload}};
///
/// /// Pages somebody at every third alert, until the incident is closed.
/// struct Incident;
///
/// impl Algorithm for Incident {
///     type State = u64;
///
///     fn subscriptions(&self) -> Vec<&str> {
///         vec!["acme.alert", "acme.closed"]
///     }
///
///     fn on_event(&self, alerts: &mut u64, event: &Event, actions: &mut Actions) -> Result<(), Failure> {
///         match &event.payload {
///             Payload::Other { event_type, data } if event_type == "acme.alert" => {
///                 *alerts += 1;
///                 if alerts.is_multiple_of(3) {
///                     actions.call("page", data);
///                 }
///             }
///             _ => actions.finish(Outcome::success(serde_json::json!({"alerts": alerts}))),
///         }
///         Ok(())
///     }
/// }
///
/// let group = Group::algorithm("incident", Incident);
/// ```
pub trait Algorithm: Send + Sync + 'static {
    /// A projection of the run's events. Its snapshot is JSON, of at most 512 KiB.
    type State: Default + Serialize + DeserializeOwned + Send;

    /// Increment it when the meaning of the state changes. A snapshot of another version, or one
    /// that does not deserialize, is ignored, and the state is rebuilt from the whole log.
    const VERSION: u32 = 0;

    /// The event types to receive, as patterns in which `*` matches any text.
    fn subscriptions(&self) -> Vec<&str>;

    /// Handles one event. It is also called to replay the events after a snapshot, so it must
    /// depend only on its arguments. An error or a panic parks the run.
    fn on_event(
        &self,
        state: &mut Self::State,
        event: &Event,
        actions: &mut Actions,
    ) -> Result<(), Failure>;
}

impl Group {
    /// Serves the runs of `agent`, whose file has `algorithm: external`, with an [`Algorithm`].
    pub fn algorithm(agent: &str, algorithm: impl Algorithm) -> Self {
        let types = algorithm.subscriptions().into_iter().map(String::from).collect();
        let algorithm = Arc::new(algorithm);
        let factory = MachineFactory::Native(Box::new(move || {
            Box::new(Reducer { algorithm: algorithm.clone(), state: Default::default() })
        }));
        build_group(agent, types, false, factory)
    }
}

struct Reducer<A: Algorithm> {
    algorithm: Arc<A>,
    state: A::State,
}

impl<A: Algorithm> StateMachine for Reducer<A> {
    fn apply_event<'a>(
        &'a mut self,
        event: Event,
        actions: &'a mut Actions,
        _: Option<Instant>,
    ) -> BoxFuture<'a, Result<(), Failure>> {
        future::ready(self.algorithm.on_event(&mut self.state, &event, actions)).boxed()
    }

    fn create_snapshot(&self) -> Option<String> {
        let snapshot = serde_json::to_string(&(A::VERSION, &self.state));
        snapshot.inspect_err(|error| tracing::warn!(%error, "a run's state is not JSON")).ok()
    }

    fn restore_snapshot(&mut self, snapshot: &str) -> bool {
        let state = serde_json::from_str(snapshot).and_then(|(version, state): (u32, Json)| {
            (version == A::VERSION).then(|| state.decode()).transpose()
        });
        let state = state.inspect_err(|error| tracing::warn!(%error, "a snapshot is ignored"));
        state.ok().flatten().map(|state| self.state = state).is_some()
    }
}
