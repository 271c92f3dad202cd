//! The API of a durable function.

use std::{
    collections::HashMap,
    pin::pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::future::{self, Either};
use parking_lot::Mutex;
use runlog_proto::tool_result::build_tool_message;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Actions, Event, Pending, Prompt,
    mailbox::{Mailbox, Topic},
    step::StepClosure,
};
use crate::{
    Failure, Json,
    catalog::{
        ASK_USER_TOOL, ChildCompleted, Outcome, OutcomeKind, Payload, Question, Verdict,
        error_type::INVALID_RESULT,
    },
    model::{Message, ModelResponse, ToolCall},
};

/// A durable function's only interface for input and side effects.
///
/// A request is made when its method is called, not when it is awaited, so requests that are made
/// together run in parallel. Combine them with anything that polls in a fixed order: `join!`,
/// `join_all`, `future::select`, `buffered`, or `tokio::select!` with `biased;`.
///
/// ```
/// use futures::future::{Either, select, try_join_all};
/// use runlog_sdk::{Failure, Json, algorithm::Context};
/// use serde_json::json;
///
/// #[derive(serde::Deserialize)]
/// struct Trip {
///     airlines: Vec<String>,
/// }
///
/// async fn cheapest(cx: Context, trip: Trip) -> Result<Option<u64>, Failure> {
///     let quote = |airline| cx.call::<u64>("quote", json!({"airline": airline}));
///     let quotes = try_join_all(trip.airlines.iter().map(quote));
///     match select(quotes, cx.signal::<Json>("acme.withdrawn")).await {
///         Either::Left((quotes, _)) => Ok(quotes?.into_iter().min()),
///         Either::Right(_) => Ok(None),
///     }
/// }
/// # runlog_sdk::Group::durable("cheapest", cheapest);
/// ```
#[derive(Clone)]
pub struct Context {
    pub(super) reaction: Arc<Mutex<Reaction>>,
    /// The steps that have not started, by the id of their request.
    pub(super) closures: Arc<Mutex<HashMap<String, StepClosure>>>,
    pub(super) mailbox: Arc<Mutex<Mailbox>>,
    run_id: Arc<str>,
    meta: Json,
}

/// The state of the function's reaction to the current event.
pub(super) struct Reaction {
    pub actions: Actions,
    pub now: SystemTime,
    changes: HashMap<String, bool>,
}

/// A model's reply.
#[derive(Clone, Debug)]
pub struct Reply {
    /// The id of its request, for [`Prompt::after`].
    pub request: String,
    pub response: ModelResponse,
}

impl Reply {
    pub fn text(&self) -> &str {
        self.response.message.text()
    }

    pub fn tool_calls(&self) -> &[ToolCall] {
        &self.response.message.tool_calls
    }
}

impl Context {
    pub(super) fn new(start_event: &Event) -> Self {
        let reaction = Reaction {
            actions: Actions::default(),
            now: start_event.time,
            changes: HashMap::new(),
        };
        let (run_id, meta) = (start_event.run_id.as_str().into(), start_event.meta.clone());
        Self {
            reaction: Arc::new(Mutex::new(reaction)),
            closures: Arc::default(),
            mailbox: Arc::default(),
            run_id,
            meta,
        }
    }

    pub fn run_id(&self) -> &str {
        &self.run_id
    }

    /// The run's `meta`, an object, with its `user` if it has one.
    pub fn meta(&self) -> &Json {
        &self.meta
    }

    /// The time of the latest event that was delivered to the function.
    pub fn now(&self) -> SystemTime {
        self.reaction.lock().now
    }

    /// Calls a model. The server retries retryable errors, so a failure is final.
    pub fn ask(&self, prompt: impl Into<Prompt>) -> Pending<Result<Reply, Failure>> {
        let decode_result = |event: Event| {
            let request = event.answers().unwrap_or_default().into();
            match event.payload {
                Payload::LlmCompleted(reply) => Ok(Reply { request, response: reply.response }),
                other => Err(convert_to_failure(other)),
            }
        };
        self.submit_request(|actions| actions.ask(prompt), decode_result)
    }

    /// Calls one of the agent's `tools`, with its approvals and its delivery guarantee.
    pub fn call<T: DeserializeOwned>(
        &self,
        tool: &str,
        arguments: impl Serialize,
    ) -> Pending<Result<T, Failure>> {
        self.submit_request(|actions| actions.call(tool, arguments), decode_value)
    }

    /// Asks a person, and returns the answer. No worker is held meanwhile. The agent must set
    /// `ask_user`. A question that expires is a failure of the type `QuestionExpired`.
    pub fn ask_user(&self, question: impl Into<Question>) -> Pending<Result<String, Failure>> {
        self.call(ASK_USER_TOOL, question.into())
    }

    /// Executes a tool call from a model's reply, and returns the tool message with its result or
    /// its failure.
    ///
    /// ```
    /// # use runlog_sdk::{Failure, algorithm::{Context, Prompt}};
    /// # async fn example(cx: Context) -> Result<(), Failure> {
    /// let mut reply = cx.ask(Prompt::from("Where is order A1?").tools(["lookup"])).await?;
    /// while !reply.tool_calls().is_empty() {
    ///     let calls = reply.tool_calls().iter().map(|call| cx.call_for_model(call));
    ///     let results = futures::future::join_all(calls).await;
    ///     reply = cx.ask(Prompt::after(reply.request, results).tools(["lookup"])).await?;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn call_for_model(&self, call: &ToolCall) -> impl Future<Output = Message> + use<> {
        let decode_result = |event: Event| build_tool_message(&event.payload).unwrap_or_default();
        self.submit_request(|actions| actions.call_for_model(call), decode_result)
    }

    /// Runs one of the agent's `agents` as a child, and returns its value. Any outcome but
    /// `success` is a failure whose type is the outcome's kind.
    pub fn child<T: DeserializeOwned>(
        &self,
        agent: &str,
        input: impl Serialize,
    ) -> Pending<Result<T, Failure>> {
        self.submit_request(|actions| actions.child(agent, input), decode_value)
    }

    /// Checks `candidate` with one of the agent's `validators`. A validator failure is returned as
    /// a rejection.
    pub fn validate(
        &self,
        validator: &str,
        candidate: &str,
        context: impl Serialize,
    ) -> Pending<Verdict> {
        let decode_result = |event: Event| match event.payload {
            Payload::ValidateCompleted(completion) => completion.verdict,
            other => Verdict::reject(convert_to_failure(other).to_string()),
        };
        self.submit_request(
            |actions| actions.validate(validator, candidate, context),
            decode_result,
        )
    }

    /// Returns the data of the oldest unconsumed signal of `event_type`, even one sent before this
    /// call. A signal whose data is not a `T` is also consumed, and returns a failure.
    pub fn signal<T: DeserializeOwned>(&self, event_type: &str) -> Pending<Result<T, Failure>> {
        Pending::new(&self.mailbox, Topic::Signal(event_type.into()), decode_value)
    }

    /// Waits for `delay` on a server-side timer, which survives worker restarts.
    pub fn sleep(&self, delay: Duration) -> Pending<()> {
        self.submit_request(|actions| actions.sleep(delay), drop)
    }

    /// Returns the output of `operation`, or `None` if `duration` elapses first.
    pub fn timeout<F: Future>(
        &self,
        duration: Duration,
        operation: F,
    ) -> impl Future<Output = Option<F::Output>> + use<F> {
        let timer = self.sleep(duration);
        async move {
            match future::select(pin!(operation), timer).await {
                Either::Left((output, _)) => Some(output),
                Either::Right(_) => None,
            }
        }
    }

    /// Logs an event of a user-defined type.
    pub fn emit(&self, event_type: &str, data: impl Serialize) {
        self.with_actions(|actions| actions.emit(event_type, data));
    }

    /// Ends the run with an outcome of any kind. The future never returns.
    pub fn finish<T>(&self, outcome: Outcome) -> future::Pending<T> {
        self.with_actions(|actions| actions.finish(outcome));
        future::pending()
    }

    /// Versions a code change for open runs. Returns false for a run that passed this point under
    /// older code, and true for any other. A run always gets the same result for a `label`.
    ///
    /// ```
    /// # async fn example(cx: runlog_sdk::algorithm::Context) {
    /// let prompt = if cx.changed("shorter") { "Sum up in a line." } else { "Sum up." };
    /// # }
    /// ```
    pub fn changed(&self, label: &str) -> bool {
        let Reaction { actions, changes, .. } = &mut *self.reaction.lock();
        *changes.entry(label.into()).or_insert_with(|| actions.changed(label))
    }

    /// As [`Actions::record`]: `create_value` is called once, and every replay returns the same
    /// value.
    pub fn record<T: Serialize + DeserializeOwned>(&self, create_value: impl FnOnce() -> T) -> T {
        self.with_actions(|actions| actions.record(create_value))
    }

    /// Does not hold the lock while `action_fn` runs, because user code in it may call `now`.
    fn with_actions<T>(&self, action_fn: impl FnOnce(&mut Actions) -> T) -> T {
        let mut actions = std::mem::take(&mut self.reaction.lock().actions);
        let value = action_fn(&mut actions);
        self.reaction.lock().actions = actions;
        value
    }

    pub(super) fn submit_request<T>(
        &self,
        action_fn: impl FnOnce(&mut Actions) -> String,
        decode_result: fn(Event) -> T,
    ) -> Pending<T> {
        Pending::new(&self.mailbox, Topic::Response(self.with_actions(action_fn)), decode_result)
    }
}

/// Decodes the value of a tool result, a child outcome or a signal.
pub(super) fn decode_value<T: DeserializeOwned>(event: Event) -> Result<T, Failure> {
    let value = match event.payload {
        Payload::ToolCompleted(completion) => completion.result,
        Payload::ChildCompleted(child) if child.outcome.kind == OutcomeKind::Success => {
            child.outcome.value
        }
        Payload::Other { data, .. } => data,
        other => return Err(convert_to_failure(other)),
    };
    let to_invalid_result =
        |error| Failure::new(INVALID_RESULT, format!("event {}: {error}", event.seq));
    value.decode().map_err(to_invalid_result)
}

fn convert_to_failure(payload: Payload) -> Failure {
    match payload {
        Payload::LlmFailed(failure) => {
            Failure::new(failure.error.error_type, failure.error.message)
        }
        Payload::ToolFailed(failure) => Failure::from_error(failure.error),
        Payload::ChildCompleted(ChildCompleted { outcome, .. }) => {
            Failure::new(outcome.kind.to_string(), outcome.reason.unwrap_or_default())
        }
        other => Failure::new(INVALID_RESULT, format!("an unexpected {}", other.event_type())),
    }
}
