//! Assembles a conversation from requests that each contain only its newest messages.

use std::{collections::HashMap, fmt::Display, sync::Arc};

use runlog_proto::history::LogReader;

use super::{
    Failure,
    cache::{TranscriptCache, TranscriptKey},
    history,
    tool_lists::ToolList,
};
use crate::{
    Json,
    catalog::{LlmCompleted, LlmRequested, error_type::FATAL},
    guard, ids,
    model::{Message, ModelRequest, ModelResponse, Resume, Role, ToolSpec, count_leading_system},
    v1,
};

#[derive(Default)]
pub(super) struct Transcript {
    pub messages: Arc<Vec<Message>>,
    /// The provider's state id for the transcript as of its last reply.
    pub resume: Option<Resume>,
    /// The seq of the last request.
    pub seq: u64,
    /// The approximate memory usage.
    pub bytes: usize,
    non_system_count: usize,
    schemas: Schemas,
}

/// What a request with `conv.same_schemas` takes from the previous one.
#[derive(Default)]
pub(super) struct Schemas {
    tools: Arc<[ToolSpec]>,
    response: Option<Json>,
}

impl From<&ModelRequest> for Schemas {
    fn from(request: &ModelRequest) -> Self {
        Self { tools: request.tools.clone(), response: request.response_schema.clone() }
    }
}

impl Schemas {
    fn estimate_bytes(&self) -> usize {
        let tools = self.tools.iter();
        tools.map(|tool| tool.description.len() + tool.parameters.as_str().len()).sum::<usize>()
            + self.response.as_ref().map_or(0, |schema| schema.as_str().len())
    }
}

/// A model task's request, and its complete transcript.
pub(super) struct AssembledRequest {
    /// Its `messages` are empty.
    pub request: ModelRequest,
    pub transcript: Transcript,
    /// The provider's state id for a prefix of `transcript`.
    pub resume: Option<Resume>,
    /// The request that this one continues, and the length of its transcript if that is a prefix
    /// of `transcript`.
    pub previous: Option<(TranscriptKey, Option<usize>)>,
}

impl AssembledRequest {
    /// `data` is the data of the task's event, which `key` identifies. `tools` are those that it
    /// omits.
    pub async fn build(
        cache: &TranscriptCache,
        reader: &impl LogReader<Error: Display>,
        key: &TranscriptKey,
        data: &str,
        tools: Option<ToolList>,
    ) -> Result<Self, Failure> {
        let LlmRequested { mut request, conv, .. } =
            serde_json::from_str(data).map_err(invalid_transcript_failure)?;
        if let Some(tools) = tools {
            request.tools = tools.map_err(invalid_transcript_failure)?;
        }
        let mut messages =
            history::build_initial_messages(cache, reader, &key.tenant, &mut request).await?;
        let (mut transcript, mut previous) = (Transcript::default(), None);
        if let Some(conv) = conv {
            let key = TranscriptKey { request: conv.prev, ..key.clone() };
            transcript = Transcript::load(cache, reader, key.clone()).await?;
            if conv.same_schemas {
                request.tools = transcript.schemas.tools.clone();
                request.response_schema = transcript.schemas.response.clone();
            }
            // A replacement cannot be undone by truncation.
            previous = Some((key, (!conv.replaces_system).then_some(transcript.messages.len())));
            messages = conv.delta;
            if conv.replaces_system {
                transcript.replace_system(&mut messages);
            }
        }
        transcript.extend(messages);
        let resume = transcript.resume.clone().or_else(|| request.resume.clone());
        Ok(Self { request, transcript, resume, previous })
    }
}

/// Returns the request of a model task's `event`, with the whole transcript in `messages`. The
/// server uses it for `ReadTranscript`. A [`Worker`](super::Worker) assembles transcripts itself.
#[doc(hidden)]
pub async fn assemble_request(
    reader: &impl LogReader<Error: Display>,
    event: &v1::Event,
) -> Result<ModelRequest, Failure> {
    let (tenant, run_id) = (event.tenant.clone(), event.run_id.clone());
    // The cache lasts for one call, so it cannot confuse two incarnations.
    let key = TranscriptKey { incarnation: 0, tenant, run_id, request: event.id.clone() };
    let AssembledRequest { request, transcript, resume, .. } =
        AssembledRequest::build(&TranscriptCache::new(0), reader, &key, &event.data, None).await?;
    let messages = Arc::unwrap_or_clone(transcript.messages);
    Ok(ModelRequest { messages, resume, history: None, ..request })
}

impl Transcript {
    pub fn extend(&mut self, messages: impl IntoIterator<Item = Message>) {
        let all_messages = Arc::make_mut(&mut self.messages);
        for message in messages {
            self.bytes += estimate_message_bytes(&message);
            self.non_system_count += usize::from(message.role != Role::System);
            all_messages.push(message);
        }
    }

    /// Removes the messages after the first `length`.
    pub fn truncate(&mut self, length: usize) {
        for message in Arc::make_mut(&mut self.messages).drain(length..) {
            self.bytes -= estimate_message_bytes(&message);
            self.non_system_count -= usize::from(message.role != Role::System);
        }
    }

    /// Moves the leading system messages of `delta` to the start, instead of the present ones.
    fn replace_system(&mut self, delta: &mut Vec<Message>) {
        let new_messages = Vec::from_iter(delta.drain(..count_leading_system(delta)));
        self.bytes += new_messages.iter().map(estimate_message_bytes).sum::<usize>();
        let old_count = count_leading_system(&self.messages);
        for message in Arc::make_mut(&mut self.messages).splice(..old_count, new_messages) {
            self.bytes -= estimate_message_bytes(&message);
        }
        // The provider's state has the old ones.
        self.resume = None;
    }

    pub fn set_schemas(&mut self, schemas: Schemas) {
        self.bytes = self.bytes - self.schemas.estimate_bytes() + schemas.estimate_bytes();
        self.schemas = schemas;
    }

    pub fn add_reply(&mut self, ModelResponse { message, state_id, .. }: ModelResponse) {
        self.extend([message]);
        self.resume = state_id.map(|state_id| Resume { state_id, covered: self.non_system_count });
    }

    /// The transcript that ends with the reply to `key.request`, from the cache or else the log.
    async fn load(
        cache: &TranscriptCache,
        reader: &impl LogReader<Error: Display>,
        key: TranscriptKey,
    ) -> Result<Self, Failure> {
        match cache.take(&key) {
            Some(transcript) => Ok(transcript),
            None => Box::pin(Self::rebuild(cache, reader, key)).await,
        }
    }

    /// Rebuilds the transcript from the log. If several workers share a run's turns, an earlier
    /// turn is often cached, and only the log after it is read.
    async fn rebuild(
        cache: &TranscriptCache,
        reader: &impl LogReader<Error: Display>,
        mut key: TranscriptKey,
    ) -> Result<Self, Failure> {
        let mut from_seq = cache.find_latest_seq(&key).unwrap_or(0);
        let mut log = read_model_events(reader, &key.run_id, from_seq).await?;
        let (mut turns, mut last_seq) = (Vec::new(), None);
        let mut schemas = None;
        let mut transcript = loop {
            if let Some(cached_transcript) = cache.take(&key) {
                break cached_transcript;
            }
            if from_seq > 0 && !log.contains_key(&key.request) {
                from_seq = 0;
                log = read_model_events(reader, &key.run_id, from_seq).await?;
            }
            // Removing the events guarantees termination if the chain has a cycle.
            let original_request = log.remove(&key.request);
            let request = log.remove(&guard::redacted_id(&key.request)).or(original_request);
            let Some(((seq, request), (_, reply))) =
                request.zip(log.remove(&ids::result_of(&key.request)))
            else {
                return Err(invalid_transcript_failure(format_args!(
                    "{} is not an answered request",
                    key.request
                )));
            };
            last_seq.get_or_insert(seq);
            let mut request: LlmRequested =
                serde_json::from_str(&request).map_err(invalid_transcript_failure)?;
            let LlmCompleted { mut response, state_id, .. } =
                serde_json::from_str(&reply).map_err(invalid_transcript_failure)?;
            response.state_id = state_id.or(response.state_id);
            if request.conv.as_ref().is_none_or(|conv| !conv.same_schemas) {
                schemas.get_or_insert_with(|| Schemas::from(&request.request));
            }
            let Some(conv) = request.conv else {
                let initial_messages = history::build_initial_messages(
                    cache,
                    reader,
                    &key.tenant,
                    &mut request.request,
                );
                turns.push((initial_messages.await?, false, response));
                break Self::default();
            };
            turns.push((conv.delta, conv.replaces_system, response));
            key.request = conv.prev;
        };
        for (mut messages, replaces_system, response) in turns.into_iter().rev() {
            if replaces_system {
                transcript.replace_system(&mut messages);
            }
            transcript.extend(messages);
            transcript.add_reply(response);
        }
        if let Some(schemas) = schemas {
            transcript.set_schemas(schemas);
        }
        transcript.seq = last_seq.unwrap_or(transcript.seq);
        Ok(transcript)
    }
}

/// The seq and data of a run's model requests and replies, by event id.
async fn read_model_events(
    reader: &impl LogReader<Error: Display>,
    run_id: &str,
    from_seq: u64,
) -> Result<HashMap<String, (u64, String)>, Failure> {
    let types = ["aaa.llm.requested", "runlog.llm.redacted", "aaa.llm.completed"];
    let events =
        reader.read_events(run_id, from_seq..u64::MAX, &types).await.map_err(log_read_failure)?;
    Ok(events.into_iter().map(|event| (event.id, (event.seq, event.data))).collect())
}

/// The log could not be read, so the task's function was never called.
pub(crate) fn log_read_failure(error: impl Display) -> Failure {
    Failure::new("LogUnreadable", error.to_string()).retryable().unbilled().no_effect()
}

pub(super) fn invalid_transcript_failure(cause: impl Display) -> Failure {
    Failure::new(FATAL, format!("the conversation cannot be assembled: {cause}")).unbilled()
}

fn estimate_message_bytes(message: &Message) -> usize {
    /// A message's own fields, its ids and a vector's spare capacity.
    const OVERHEAD_BYTES: usize = 2 * size_of::<Message>();
    let get_length = |text: &Option<String>| text.as_ref().map_or(0, String::len);
    let calls = message.tool_calls.iter();
    let calls = calls.map(|call| {
        OVERHEAD_BYTES + call.arguments.as_str().len() + get_length(&call.raw_arguments)
    });
    let parts = message
        .parts
        .iter()
        .map(|part| OVERHEAD_BYTES + get_length(&part.data) + get_length(&part.url));
    let opaque = message.opaque.iter().map(|opaque| opaque.data.as_str().len());
    OVERHEAD_BYTES + message.text().len() + calls.chain(parts).chain(opaque).sum::<usize>()
}
