//! What a worker serves: each kind has a declaration and a handler function.

use std::{sync::Arc, time::Duration};

use futures::future::{self, BoxFuture};
use schemars::{JsonSchema, generate::SchemaSettings};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{DeltaSink, Failure, Guard, MemoryStore};
use crate::{
    Client, Json,
    algorithm::InstanceCache,
    catalog::{
        ValidateRequested, Verdict,
        error_type::{INVALID_ARGUMENTS, INVALID_RESULT},
    },
    model::{Message, ModelReply, ModelRequest, Resume},
    run::to_millis,
    v1,
};

pub(super) type HandlerFuture<T> = BoxFuture<'static, Result<T, Failure>>;
/// Maps the data of an `aaa.tool.requested` to the result's JSON.
pub(super) type ToolHandler = Arc<dyn Fn(&str, TaskContext) -> HandlerFuture<String> + Send + Sync>;
pub(super) type ProviderHandler = Arc<dyn Fn(ModelCall) -> HandlerFuture<ModelReply> + Send + Sync>;
pub(super) type ValidatorHandler =
    Arc<dyn Fn(ValidateRequested, TaskContext) -> HandlerFuture<Verdict> + Send + Sync>;
pub(crate) type GroupHandler = Arc<dyn Fn(Delivery) -> HandlerFuture<v1::Handled> + Send + Sync>;

/// The run, tenant, user and attempt of a task.
#[derive(Clone, Debug)]
pub struct TaskContext {
    pub run_id: String,
    pub tenant: String,
    /// The user on whose behalf the run acts, or empty if there is none.
    pub user: String,
    /// The run's `meta`, an object.
    pub meta: Json,
    /// Starts at 1.
    pub attempt: u32,
    /// The same for every attempt at this task, and different for every other task.
    pub idempotency_key: String,
    /// The worker's client, in this task's tenant and trace.
    pub client: Client,
}

impl TaskContext {
    /// Returns the W3C headers `traceparent` and `tracestate` for the task, if the run has them.
    pub fn trace_headers(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let values = self.client.trace_context().into_iter().flatten().map(String::as_str);
        let keys = [runlog_proto::TRACEPARENT_KEY, runlog_proto::TRACESTATE_KEY];
        keys.into_iter().zip(values).filter(|(_, value)| !value.is_empty())
    }
}

/// A function that models can call. By default a call is made at most once.
#[derive(Clone)]
pub struct Tool {
    pub(super) declaration: v1::ToolDeclaration,
    pub(super) handler: ToolHandler,
}

impl std::fmt::Debug for Tool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Tool").field(&self.declaration).finish()
    }
}

impl Tool {
    /// A tool whose parameters are the schema of `A`, doc comments included.
    pub fn new<A, R, F>(
        name: impl Into<String>,
        description: impl Into<String>,
        function: impl Fn(A, TaskContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        A: DeserializeOwned + JsonSchema,
        R: Serialize,
        F: Future<Output = Result<R, Failure>> + Send + 'static,
    {
        // Providers handle `$ref` and `$schema` inconsistently, so both are omitted.
        let settings = SchemaSettings::draft2020_12().with(|settings| {
            settings.inline_subschemas = true;
            settings.meta_schema = None;
        });
        let mut schema = settings.into_generator().into_root_schema_for::<A>();
        schema.remove("title");
        let declaration = v1::ToolDeclaration {
            name: name.into(),
            description: description.into(),
            parameters: schema.to_value().to_string(),
            ..Default::default()
        };
        Self::from_declaration(declaration, function)
    }

    /// A tool whose declaration is known only at run time.
    pub fn raw<F>(
        declaration: v1::ToolDeclaration,
        function: impl Fn(Json, TaskContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Json, Failure>> + Send + 'static,
    {
        Self::from_declaration(declaration, function)
    }

    fn from_declaration<A: DeserializeOwned, R: Serialize, F>(
        declaration: v1::ToolDeclaration,
        function: impl Fn(A, TaskContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<R, Failure>> + Send + 'static,
    {
        #[derive(Deserialize)]
        struct ToolRequestData<A> {
            arguments: A,
        }
        let handler = move |data: &str, context| -> HandlerFuture<String> {
            let result_future = match serde_json::from_str(data) {
                Ok(ToolRequestData { arguments }) => function(arguments, context),
                Err(error) => {
                    let failure = Failure::new(INVALID_ARGUMENTS, error.to_string());
                    return Box::pin(future::err(failure.no_effect()));
                }
            };
            Box::pin(async move { encode_result(&result_future.await?) })
        };
        Self { declaration, handler: Arc::new(handler) }
    }

    /// Declares that a lost attempt may be retried with the same idempotency key.
    pub fn at_least_once(mut self) -> Self {
        self.declaration.set_delivery(v1::Delivery::AtLeastOnce);
        self
    }

    /// Makes each call wait for human approval.
    pub fn requires_approval(mut self) -> Self {
        self.declaration.requires_approval = true;
        self
    }

    /// Makes a call wait for human approval unless `condition`, a CEL expression over `arguments`,
    /// `user` and `meta`, gives false.
    pub fn requires_approval_if(mut self, condition: impl Into<String>) -> Self {
        self.declaration.approval_condition = condition.into();
        self
    }

    /// Makes a run's calls to sequential tools one at a time, in the order of their requests.
    pub fn sequential(mut self) -> Self {
        self.declaration.sequential = true;
        self
    }

    /// The timeout of one attempt. The default is 10 minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.declaration.timeout_ms = to_millis(timeout);
        self
    }
}

pub(super) fn encode_result(result: &impl Serialize) -> Result<String, Failure> {
    serde_json::to_string(result).map_err(|error| Failure::new(INVALID_RESULT, error.to_string()))
}

/// One attempt at a model call.
#[derive(Debug)]
pub struct ModelCall {
    pub context: TaskContext,
    /// The id of the `aaa.llm.requested` event.
    pub request_id: String,
    /// The id of the request whose conversation this one continues.
    pub previous_request_id: Option<String>,
    /// Distinguishes this run from a deleted one with the same id. Include it in cache keys.
    pub incarnation: u64,
    /// The model name without the provider prefix.
    pub model: String,
    /// The reply must not exceed this many tokens: a budget reservation depends on it.
    pub max_output_tokens: Option<u64>,
    /// A longer prompt must not be sent: respond with [`ModelReply::required_input_tokens`].
    pub max_input_tokens: Option<u64>,
    /// Its `messages` are empty.
    pub request: ModelRequest,
    /// The whole transcript. A clone that outlives the call makes the next turn copy it.
    pub messages: Arc<Vec<Message>>,
    /// The provider's state id for a prefix of the transcript, if it returned one.
    pub resume: Option<Resume>,
    pub deltas: DeltaSink,
}

/// Serves the models `<name>/*`.
///
/// ```
/// use runlog_sdk::{ModelCall, Provider, model::{Message, ModelReply, Role}};
///
/// let echo = Provider::new("echo", |call: ModelCall| async move {
///     let text = call.messages.last().map_or("", Message::text);
///     call.deltas.push(text);
///     let mut reply = ModelReply::default();
///     reply.response.message = Message::new(Role::Assistant, text);
///     Ok(reply)
/// });
/// ```
#[derive(Clone)]
pub struct Provider {
    pub(super) declaration: v1::ProviderDeclaration,
    pub(super) handler: ProviderHandler,
}

impl Provider {
    pub fn new<F>(
        name: impl Into<String>,
        function: impl Fn(ModelCall) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<ModelReply, Failure>> + Send + 'static,
    {
        let declaration = v1::ProviderDeclaration { name: name.into(), capacity: 0 };
        Self { declaration, handler: Arc::new(move |call| Box::pin(function(call))) }
    }
}

/// Validates candidates. A lost attempt is retried, and a failure counts as a rejection.
///
/// ```
/// use runlog_sdk::{Validator, catalog::Verdict};
///
/// let short = Validator::new("short", |request, _| async move {
///     Ok(match request.candidate.chars().count() {
///         ..=280 => Verdict::accept(),
///         length => Verdict::reject(format!("{length} characters is over 280")),
///     })
/// });
/// ```
#[derive(Clone)]
pub struct Validator {
    pub(super) declaration: v1::ValidatorDeclaration,
    pub(super) handler: ValidatorHandler,
}

impl Validator {
    pub fn new<F>(
        name: impl Into<String>,
        function: impl Fn(ValidateRequested, TaskContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Verdict, Failure>> + Send + 'static,
    {
        let declaration = v1::ValidatorDeclaration { name: name.into(), ..Default::default() };
        Self {
            declaration,
            handler: Arc::new(move |request, task| Box::pin(function(request, task))),
        }
    }
}

/// One attempt to deliver one event to a group.
pub(crate) struct Delivery {
    pub event: v1::Event,
    pub task: v1::GroupTask,
    pub incarnation: u64,
    pub context: TaskContext,
    pub instance_cache: Arc<InstanceCache>,
}

/// Membership of a consumer group. Each matching event goes to one member, in order within its run.
#[derive(Clone)]
pub struct Group {
    pub(crate) declaration: v1::GroupDeclaration,
    pub(crate) handler: GroupHandler,
    pub(crate) code: Option<crate::algorithm::Code>,
}

impl Group {
    /// In a pattern, `*` matches any text. The events that `function` returns are appended to the
    /// run in the commit that acknowledges the event.
    pub fn new<F>(
        name: impl Into<String>,
        patterns: impl IntoIterator<Item: Into<String>>,
        function: impl Fn(v1::Event, TaskContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Vec<v1::NewEvent>, Failure>> + Send + 'static,
    {
        let types = patterns.into_iter().map(Into::into).collect();
        let declaration = v1::GroupDeclaration { name: name.into(), types, ..Default::default() };
        let handler: GroupHandler = Arc::new(move |Delivery { event, context, .. }| {
            let events = function(event, context);
            Box::pin(async { Ok(v1::Handled { events: events.await?, ..Default::default() }) })
        });
        Self { declaration, handler, code: None }
    }

    /// For one attempt at one event. The worker renews the lease of a handler that hangs, so only
    /// this ends it. The default is 10 minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.declaration.timeout_ms = to_millis(timeout);
        self
    }
}

macro_rules! impl_capacity_setter {
    ($($served:ty),*) => {$(
        impl $served {
            /// The maximum number of concurrent tasks for this handler. The default is the worker's
            /// capacity.
            pub fn capacity(mut self, tasks: u32) -> Self {
                self.declaration.capacity = tasks;
                self
            }
        }
    )*};
}
impl_capacity_setter!(Tool, Guard, MemoryStore, Provider, Validator, Group);

macro_rules! impl_attempt_setters {
    ($($served:ty),*) => {$(
        impl $served {
            /// How long a lease lasts without renewal before the attempt is lost. The default is 15
            /// seconds.
            pub fn lease_ttl(mut self, ttl: Duration) -> Self {
                self.declaration.lease_ttl_ms = to_millis(ttl);
                self
            }

            /// The default is 8 for a group, and otherwise 3.
            pub fn max_attempts(mut self, attempts: u32) -> Self {
                self.declaration.max_attempts = attempts;
                self
            }
        }
    )*};
}
impl_attempt_setters!(Tool, MemoryStore, Validator, Group);
