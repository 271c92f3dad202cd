//! Running one task on the user's runtime.

use std::{
    any::Any,
    collections::HashMap,
    mem,
    panic::AssertUnwindSafe,
    sync::{Arc, LazyLock},
    time::Duration,
};

use futures::FutureExt;
use parking_lot::RwLock;
use prost::Message as _;
use runlog_proto::limits::{MAX_INLINE_BYTES, MAX_MESSAGE_BYTES};
use tokio::{runtime::Handle, task::AbortHandle};
use tokio_util::task::TaskTracker;

use super::{
    Delivery, DeltaSink, Failure, ModelCall, TaskContext,
    cache::{TranscriptCache, TranscriptKey},
    deltas::DeltaBuffer,
    guard::GuardHandler,
    handlers::{GroupHandler, ProviderHandler, ToolHandler, ValidatorHandler, encode_result},
    memory::{MemoryCall, MemoryHandler},
    reports::ReportQueue,
    tool_lists::ToolList,
    transcript::{AssembledRequest, Schemas, Transcript, log_read_failure},
};
use crate::{
    Client, Error, Json,
    algorithm::{Code, InstanceCache},
    catalog::error_type::INVALID_RESULT,
    ids, payload_memory,
    v1::{self, task::Kind, task_result::Outcome},
};

/// Half of the message limit, to allow for the rest of a `WorkRequest`.
const MAX_RESULT_BYTES: usize = MAX_MESSAGE_BYTES / 2;

pub(super) type Lease = Arc<str>;

pub(super) struct TaskCompletion {
    pub outcome: Outcome,
    /// To be cached if the result is accepted.
    pub transcript: Option<Box<(TranscriptKey, Transcript)>>,
}

impl From<Outcome> for TaskCompletion {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, transcript: None }
    }
}

#[derive(Default)]
pub(super) struct Handlers {
    pub tools: RwLock<HashMap<String, ToolHandler>>,
    pub providers: HashMap<String, ProviderHandler>,
    pub validators: HashMap<String, ValidatorHandler>,
    pub guards: HashMap<String, GuardHandler>,
    pub memory: Option<MemoryHandler>,
    pub groups: HashMap<String, GroupHandler>,
    pub algorithms: Vec<Code>,
}

pub(super) struct Executor {
    pub client: Client,
    pub handlers: Handlers,
    pub transcripts: TranscriptCache,
    pub instance_cache: Arc<InstanceCache>,
    pub runtime: Handle,
    pub tasks: TaskTracker,
    pub reports: Arc<ReportQueue>,
    pub is_memory_limited: bool,
    pub delta_window: Duration,
}

/// Reports a task's completion exactly once, on drop, even if the task was cancelled.
struct CompletionReporter {
    lease: Lease,
    reports: Arc<ReportQueue>,
    completion: Option<TaskCompletion>,
}

impl CompletionReporter {
    fn report_completion(mut self, completion: TaskCompletion) {
        self.completion = Some(completion);
    }

    fn create_delta_sink(&self) -> DeltaSink {
        let (lease, reports, buffer) =
            (self.lease.clone(), self.reports.clone(), DeltaBuffer::default());
        DeltaSink::with_kinds(move |kind, fragment| {
            if buffer.push(kind, fragment) {
                reports.push_delta_buffer(lease.clone(), buffer.clone());
            }
        })
    }
}

impl Drop for CompletionReporter {
    fn drop(&mut self) {
        let build_abandoned = || Outcome::Abandoned("the task was stopped".into()).into();
        let completion = self.completion.take().unwrap_or_else(build_abandoned);
        self.reports.push_completion(self.lease.clone(), completion);
    }
}

impl Executor {
    pub fn spawn_task(
        self: &Arc<Self>,
        lease: Lease,
        task: v1::Task,
        tools: Option<ToolList>,
    ) -> AbortHandle {
        let reporter =
            CompletionReporter { lease, reports: self.reports.clone(), completion: None };
        let executor = self.clone();
        let task_future = async move {
            // Boxed inside the task, since a large future would be copied several times while it is
            // spawned.
            let execution =
                AssertUnwindSafe(Box::pin(executor.execute_task(task, tools, &reporter)));
            let completion =
                execution.catch_unwind().await.unwrap_or_else(|panic| Err(convert_panic(&*panic)));
            reporter.report_completion(
                completion.unwrap_or_else(|failure| failure.into_outcome().into()),
            );
        };
        let task = match self.is_memory_limited {
            true => self.tasks.spawn_on(payload_memory::run_with_limit(task_future), &self.runtime),
            false => self.tasks.spawn_on(task_future, &self.runtime),
        };
        task.abort_handle()
    }

    /// Runs on the user's runtime, since dropping a durable function runs the user's code.
    pub fn drop_instances(&self, incarnations: Vec<u64>) {
        let cache = self.instance_cache.clone();
        self.runtime.spawn(async move {
            incarnations.into_iter().for_each(|incarnation| cache.remove_slot(incarnation));
        });
    }

    async fn execute_task(
        &self,
        task: v1::Task,
        tools: Option<ToolList>,
        reporter: &CompletionReporter,
    ) -> Result<TaskCompletion, Failure> {
        let (Some(event), Some(kind)) = (task.event, task.kind) else {
            return Err(Failure::abandoned("this worker does not support the kind of the task"));
        };
        let mut client = self.client.for_tenant(&event.tenant);
        if !task.traceparent.is_empty() {
            client = client.with_trace(task.traceparent, task.tracestate);
        }
        // While the lease is valid, a server outage must lose neither the attempt nor its result.
        let retrying_client = client.with_patience(Duration::MAX);
        let event = retrying_client.resolve_claim(event).await.map_err(log_read_failure)?;
        let context = |idempotency_key| TaskContext {
            run_id: event.run_id.clone(),
            tenant: event.tenant.clone(),
            user: task.user,
            meta: parse_meta(&event),
            attempt: task.attempt,
            idempotency_key,
            client,
        };
        let build_idempotency_key =
            |group: &str| format!("{:016x}:{group}:{}", task.incarnation, event.seq);
        match kind {
            Kind::Tool(tool) => {
                let handler = get_handler(&self.handlers.tools.read(), &tool.name)?.clone();
                let value = handler(&event.data, context(tool.idempotency_key)).await?;
                Ok(build_value_outcome(&retrying_client, value).await?.into())
            }
            Kind::Model(model) => {
                let context = context(build_idempotency_key(&event.id));
                // Boxed, so that its size is not copied for every other kind of task.
                let call =
                    self.call_model(model, tools, event, task.incarnation, context, reporter);
                let (value, transcript) = Box::pin(call).await?;
                let outcome = build_value_outcome(&retrying_client, value).await?;
                Ok(TaskCompletion { outcome, transcript })
            }
            Kind::Validator(validator) => {
                let handler = get_handler(&self.handlers.validators, &validator.name)?;
                let request = serde_json::from_str(&event.data)?;
                let verdict =
                    handler(request, context(build_idempotency_key("aaa.validate"))).await?;
                Ok(build_value_outcome(&retrying_client, encode_result(&verdict)?).await?.into())
            }
            Kind::Guard(guard) => {
                let handler = get_handler(&self.handlers.guards, &guard.name)?;
                let check = serde_json::from_str(&event.data)?;
                let finding = handler(check, context(build_idempotency_key(&event.id))).await?;
                Ok(build_value_outcome(&retrying_client, encode_result(&finding)?).await?.into())
            }
            Kind::Memory(memory) => {
                let handler = self
                    .handlers
                    .memory
                    .as_ref()
                    .ok_or_else(|| missing_handler_failure("memory"))?;
                let response = handler(MemoryCall {
                    request: serde_json::from_str(&event.data)?,
                    context: context(memory.idempotency_key),
                    incarnation: task.incarnation,
                    seq: event.seq,
                });
                Ok(build_value_outcome(&retrying_client, encode_result(&response.await?)?)
                    .await?
                    .into())
            }
            Kind::Group(group) => {
                let handler = get_handler(&self.handlers.groups, &group.name)?;
                let context = context(build_idempotency_key(&group.name));
                let (incarnation, instance_cache) = (task.incarnation, self.instance_cache.clone());
                let handled =
                    handler(Delivery { event, task: group, incarnation, context, instance_cache })
                        .await?;
                Ok(Outcome::Handled(upload_events(&retrying_client, handled).await?).into())
            }
            Kind::Step(mut step) => {
                let delivery = Delivery {
                    context: context(mem::take(&mut step.idempotency_key)),
                    event,
                    task: step.group.take().unwrap_or_default(),
                    incarnation: task.incarnation,
                    instance_cache: self.instance_cache.clone(),
                };
                Ok(Box::pin(self.run_step(delivery, &step, &retrying_client)).await?.into())
            }
        }
    }

    async fn run_step(
        &self,
        delivery: Delivery,
        step: &v1::StepTask,
        client: &Client,
    ) -> Result<Outcome, Failure> {
        let group = &delivery.task.name;
        let agent = group.strip_prefix(ids::ALGORITHM_PREFIX).unwrap_or_default();
        let code = self.handlers.algorithms.iter().find(|code| code.is_for(agent));
        let code = code.ok_or_else(|| missing_handler_failure(group))?;
        let (value, reaction) = code.0.run_step(delivery, step).await?;
        let value = value.to_string();
        // A reaction that cannot be sent must not lose the value. The result's delivery reports why.
        if let Some(mut reaction) = reaction
            && let Some(handled) = reaction.handled.take()
            && let Ok(handled) = upload_events(client, handled).await
            && value.len() + handled.encoded_len() <= MAX_RESULT_BYTES
        {
            reaction.handled = Some(handled);
            return Ok(Outcome::Step(v1::StepResult { value, reaction: Some(reaction) }));
        }
        build_value_outcome(client, value).await
    }

    /// Returns the result's JSON and, if the result is a cacheable reply, the transcript that
    /// includes it.
    async fn call_model(
        &self,
        task: v1::ModelTask,
        tools: Option<ToolList>,
        event: v1::Event,
        incarnation: u64,
        context: TaskContext,
        reporter: &CompletionReporter,
    ) -> Result<(String, Option<Box<(TranscriptKey, Transcript)>>), Failure> {
        let handler = get_handler(&self.handlers.providers, &task.provider)?;
        let key = TranscriptKey {
            incarnation,
            tenant: event.tenant,
            run_id: event.run_id,
            request: event.id,
        };
        let AssembledRequest { request, mut transcript, resume, previous } =
            AssembledRequest::build(&self.transcripts, &context.client, &key, &event.data, tools)
                .await?;
        drop(event.data);
        payload_memory::resize_input(transcript.bytes).await;
        // A built-in algorithm repeats its schemas, so keeping them would only fill the cache.
        let schemas =
            event.source.starts_with(ids::ALGORITHM_PREFIX).then(|| Schemas::from(&request));
        let reply = handler(ModelCall {
            context,
            request_id: key.request.clone(),
            previous_request_id: previous.as_ref().map(|(key, _)| key.request.clone()),
            incarnation,
            model: task.model,
            max_output_tokens: Some(task.max_output_tokens).filter(|&tokens| tokens > 0),
            max_input_tokens: Some(task.max_input_tokens).filter(|&tokens| tokens > 0),
            messages: transcript.messages.clone(),
            resume,
            deltas: if request.stream {
                reporter.create_delta_sink()
            } else {
                DeltaSink::default()
            },
            request,
        })
        .await;
        let mut reply = match reply {
            Ok(reply) if !reply.may_be_retried() && !task.provisional => reply,
            // The log may get another reply than this one, so the next turn reads it from there.
            result => {
                if let Some((previous, Some(inherited_count))) = previous {
                    transcript.truncate(inherited_count);
                    self.transcripts.insert(previous, transcript);
                }
                return Ok((encode_result(&result?)?, None));
            }
        };
        let value = encode_result(&reply)?;
        transcript.seq = event.seq;
        transcript.set_schemas(schemas.unwrap_or_default());
        reply.response.normalize_message(&key.request);
        transcript.add_reply(reply.response);
        Ok((value, Some(Box::new((key, transcript)))))
    }
}

fn get_handler<'a, H>(handlers: &'a HashMap<String, H>, name: &str) -> Result<&'a H, Failure> {
    handlers.get(name).ok_or_else(|| missing_handler_failure(name))
}

fn missing_handler_failure(name: &str) -> Failure {
    Failure::abandoned(format!("this worker does not serve {name}"))
}

fn parse_meta(event: &v1::Event) -> Json {
    static EMPTY: LazyLock<Json> = LazyLock::new(Json::empty_object);
    let meta = Some(&event.meta).filter(|meta| !meta.is_empty());
    meta.and_then(|meta| Json::parse(meta).ok()).unwrap_or_else(|| EMPTY.clone())
}

async fn build_value_outcome(client: &Client, value: String) -> Result<Outcome, Failure> {
    if value.len() <= MAX_INLINE_BYTES {
        return Ok(Outcome::Value(value));
    }
    Box::pin(client.upload_payload(value))
        .await
        .map(Outcome::PayloadId)
        .map_err(invalid_result_failure)
}

/// Uploads the events that do not fit a message.
async fn upload_events(client: &Client, mut handled: v1::Handled) -> Result<v1::Handled, Failure> {
    client.upload_oversized_fields(&mut handled.events).await.map_err(invalid_result_failure)?;
    match handled.encoded_len() {
        ..=MAX_RESULT_BYTES => Ok(handled),
        bytes => {
            let message =
                format!("{bytes} bytes of events is over the limit of {MAX_RESULT_BYTES}");
            Err(Failure::new(INVALID_RESULT, message))
        }
    }
}

fn invalid_result_failure(error: Error) -> Failure {
    Failure::new(INVALID_RESULT, error.to_string())
}

pub(crate) fn convert_panic(panic: &(dyn Any + Send)) -> Failure {
    let string_message = panic.downcast_ref::<String>().map(String::as_str);
    let message = string_message.or_else(|| panic.downcast_ref::<&str>().copied());
    Failure::new("Panic", message.unwrap_or("the task panicked"))
}
