//! Builds the messages of a session's earlier turns from the logs of the session and of its turns.

use std::{
    collections::{BTreeSet, HashMap},
    ops::Range,
};

use futures::future::try_join_all;

use crate::{
    Json,
    catalog::{OutcomeKind, Payload, ToolNotice, ToolRequested, error_type},
    ids,
    model::{Message, Role, ToolCall},
    session::{SessionMessage, SessionReply, SessionSteered},
    tool_result::{build_tool_message, describe_correction},
    v1,
};

/// Only a turn's last calls are included, so that a large map node does not fill every later
/// prompt.
const MAX_CALLS_PER_TURN: usize = 200;
const MAX_RUNS_PER_TURN: usize = 200;
/// A turn may have failed because of a long text, which must not fail the later turns too.
const MAX_FAILED_TURN_TEXT_BYTES: usize = 4 << 10;
const CONCURRENT_TURN_READS: usize = 16;
const ALL_SEQS: Range<u64> = 0..u64::MAX;

const SESSION_TYPES: &[&str] = &[
    "aaa.session.message",
    "runlog.session.steered",
    "runlog.task.redacted",
    "aaa.session.reply",
    "runlog.tool.notice",
];
const TURN_TYPES: &[&str] = &[
    "aaa.tool.requested",
    "aaa.approval.granted",
    "runlog.question.asked",
    "aaa.tool.started",
    "aaa.tool.completed",
    "aaa.tool.failed",
    "aaa.child.completed",
];

/// Reads the logs of one tenant.
pub trait LogReader: Sync {
    type Error: Send;

    /// Returns the events in `seqs` that have one of `types`, with their data. Empty if the run
    /// does not exist.
    fn read_events(
        &self,
        run_id: &str,
        seqs: Range<u64>,
        types: &[&str],
    ) -> impl Future<Output = Result<Vec<v1::Event>, Self::Error>> + Send;
}

/// The level of detail of a history.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Detail {
    /// Every turn, with its tool calls.
    Full,
    /// Only the message and the reply of each successful turn, as in requests logged by store
    /// formats 1 to 3.
    RepliesOnly,
}

#[derive(Debug, Default)]
pub struct Turns {
    pub messages: Vec<Message>,
    /// The seqs of the messages whose turns did not succeed.
    pub failed_seqs: Vec<u64>,
    /// The tools that had a call with an unknown outcome.
    pub uncertain_tools: BTreeSet<String>,
}

enum Entry {
    Turn(Box<Turn>),
    Notice(ToolNotice),
}

struct Turn {
    seq: u64,
    message: SessionMessage,
    steered_messages: Vec<SessionSteered>,
    /// Whether a guard replaced a message's text. If so, nothing derived from the original may be
    /// sent.
    is_redacted: bool,
    is_erased: bool,
    reply: SessionReply,
}

/// A tool call and its result.
struct ToolExchange {
    /// Equal for calls that the same event caused.
    batch_id: String,
    run_id: String,
    seq: u64,
    request: ToolRequested,
    /// Unique in the session.
    id: String,
    has_started: bool,
    is_asked: bool,
    corrected_arguments: Option<Json>,
    result: Option<Payload>,
}

/// Reads the turns of `session_id` whose events are in `seqs`. Each bound of `seqs` must be 0 or
/// lie between two turns.
pub async fn read_turns<R: LogReader>(
    reader: &R,
    session_id: &str,
    seqs: Range<u64>,
    detail: Detail,
) -> Result<Turns, R::Error> {
    let mut entries = list_entries(reader.read_events(session_id, seqs, SESSION_TYPES).await?);
    if detail == Detail::RepliesOnly {
        entries.retain(|entry| matches!(entry, Entry::Turn(turn) if turn.is_success()));
    }
    let mut turns = Turns::default();
    for chunk in entries.chunks(CONCURRENT_TURN_READS) {
        let reads = Vec::from_iter(chunk.iter().map(|entry| read_entry(reader, entry, detail)));
        for entry_turns in try_join_all(reads).await? {
            turns.messages.extend(entry_turns.messages);
            turns.failed_seqs.extend(entry_turns.failed_seqs);
            turns.uncertain_tools.extend(entry_turns.uncertain_tools);
        }
    }
    Ok(turns)
}

fn is_scrubbed(event: &v1::Event) -> bool {
    event.data.starts_with(r#"{"$erased":true"#)
}

/// Returns `None` for a scrubbed event whose fields were removed.
fn decode_payload(event: &v1::Event) -> Option<Payload> {
    Payload::decode(&event.r#type, &event.data).ok()
}

fn list_entries(events: Vec<v1::Event>) -> Vec<Entry> {
    let (mut entries, mut redactions) = (Vec::new(), HashMap::new());
    // A notice that arrives during a turn follows that turn.
    let (mut open_message, mut notices) = (None, Vec::new());
    let mut steered_messages = Vec::new();
    for event in events {
        match decode_payload(&event) {
            Some(Payload::SessionMessage(message)) => open_message = Some((event.seq, message)),
            Some(Payload::SessionSteered(message)) => steered_messages.push(message),
            Some(Payload::TaskRedacted(task)) => _ = redactions.insert(task.seq, task),
            Some(Payload::ToolNotice(notice)) => notices.push(Entry::Notice(notice)),
            Some(Payload::SessionReply(reply))
                if let Some((seq, message)) = open_message.take() =>
            {
                let turn = Turn {
                    seq,
                    message,
                    steered_messages: std::mem::take(&mut steered_messages),
                    is_redacted: false,
                    is_erased: is_scrubbed(&event),
                    reply,
                };
                entries.push(Entry::Turn(turn.into()));
            }
            _ => {}
        }
        if open_message.is_none() {
            entries.append(&mut notices);
        }
    }
    for entry in &mut entries {
        let Entry::Turn(turn) = entry else { continue };
        let first_message = (turn.seq, &mut turn.message.text, &mut turn.message.attachments);
        let later_messages = turn
            .steered_messages
            .iter_mut()
            .map(|message| (message.queued_seq, &mut message.text, &mut message.attachments));
        for (seq, text, attachments) in later_messages.chain([first_message]) {
            let Some(task) = redactions.remove(&seq) else { continue };
            (*text, turn.is_redacted) = (task.text, true);
            if let Some(redacted_attachments) = task.attachments {
                *attachments = redacted_attachments;
            }
        }
    }
    entries
}

async fn read_entry<R: LogReader>(
    reader: &R,
    entry: &Entry,
    detail: Detail,
) -> Result<Turns, R::Error> {
    let turn = match entry {
        Entry::Turn(turn) => turn,
        Entry::Notice(ToolNotice { run_id, seq, omits_result }) => {
            let events =
                reader.read_events(run_id, *seq..seq + 1, &["runlog.tool.resolved"]).await?;
            let messages = events.iter().filter_map(|event| match decode_payload(event)? {
                Payload::ToolResolved(resolution) => Some(resolution.to_message(*omits_result)),
                _ => None,
            });
            return Ok(Turns { messages: messages.collect(), ..Turns::default() });
        }
    };
    let (mut exchanges, mut is_complete) = (Vec::new(), true);
    if detail == Detail::Full && !turn.is_erased {
        (exchanges, is_complete) = read_exchanges(reader, &turn.reply.run_id).await?;
    }
    let uncertain_exchanges = exchanges.iter().filter(|exchange| exchange.is_uncertain());
    Ok(Turns {
        uncertain_tools: uncertain_exchanges
            .map(|exchange| exchange.request.name.clone())
            .collect(),
        failed_seqs: Vec::from_iter((!turn.is_success()).then_some(turn.seq)),
        messages: turn.build_messages(exchanges, is_complete),
    })
}

/// Returns the last calls of `run_id` and its descendants, and whether the list is complete. A
/// child's calls are inserted at its parent's `aaa.child.completed`.
async fn read_exchanges<R: LogReader>(
    reader: &R,
    run_id: &str,
) -> Result<(Vec<ToolExchange>, bool), R::Error> {
    let (mut stack, mut exchanges) = (vec![Step::Run(run_id.into())], Vec::new());
    let mut run_count = 0;
    while exchanges.len() < MAX_CALLS_PER_TURN && run_count < MAX_RUNS_PER_TURN {
        match stack.pop() {
            Some(Step::Call(exchange)) => exchanges.push(*exchange),
            Some(Step::Run(run_id)) => {
                run_count += 1;
                stack.extend(list_steps(reader.read_events(&run_id, ALL_SEQS, TURN_TYPES).await?));
            }
            None => break,
        }
    }
    exchanges.reverse();
    Ok((exchanges, stack.is_empty()))
}

enum Step {
    Call(Box<ToolExchange>),
    Run(String),
}

fn list_steps(events: Vec<v1::Event>) -> Vec<Step> {
    let (mut steps, mut indexes) = (Vec::new(), HashMap::new());
    for event in events.into_iter().filter(|event| !is_scrubbed(event)) {
        let Some(payload) = decode_payload(&event) else { continue };
        match payload {
            Payload::ToolRequested(request) => {
                // A workflow's call ids are node names, which every turn repeats.
                let id = match is_from_model(&request) {
                    true => request.call_id.clone(),
                    false => ids::stable_id("call_", &[&event.run_id, &event.id], 26),
                };
                let batch_id = format!("{}/{}", event.run_id, event.causation_id);
                indexes.insert(event.id, steps.len());
                let exchange = ToolExchange {
                    batch_id,
                    run_id: event.run_id,
                    seq: event.seq,
                    request,
                    id,
                    has_started: false,
                    is_asked: false,
                    corrected_arguments: None,
                    result: None,
                };
                steps.push(Step::Call(exchange.into()));
            }
            Payload::ChildCompleted(child) => steps.push(Step::Run(child.child_run_id)),
            payload => {
                let step = indexes.get(&event.causation_id).map(|index| &mut steps[*index]);
                match (step, payload) {
                    (Some(Step::Call(call)), Payload::ToolStarted(_)) => call.has_started = true,
                    (Some(Step::Call(call)), Payload::QuestionAsked(_)) => call.is_asked = true,
                    (Some(Step::Call(call)), Payload::ApprovalGranted(decision)) => {
                        call.corrected_arguments =
                            decision.arguments.or(call.corrected_arguments.take());
                    }
                    (Some(Step::Call(call)), result) => call.result = Some(result),
                    _ => {}
                }
            }
        }
    }
    steps
}

fn is_from_model(request: &ToolRequested) -> bool {
    request.call_id.starts_with("call_rl_")
}

impl ToolExchange {
    fn is_uncertain(&self) -> bool {
        match &self.result {
            Some(Payload::ToolFailed(failure)) => {
                [error_type::OUTCOME_UNKNOWN, error_type::TIMEOUT]
                    .contains(&&*failure.error.error_type)
            }
            Some(_) => false,
            None => self.has_started,
        }
    }

    fn build_result_message(&self) -> Message {
        let logged_message = self.result.as_ref().and_then(build_tool_message);
        let message = logged_message.unwrap_or_else(|| {
            let text = match self.has_started {
                true => "OutcomeUnknown: the turn ended during the call, which may or may not have taken effect",
                false if self.is_asked => "NotAnswered: the turn ended before the user answered",
                false => "NotStarted: the turn ended before the call was made",
            };
            let correction = self.corrected_arguments.as_ref().map(describe_correction);
            let text = correction.map_or(text.into(), |line| format!("{line}\n{text}"));
            let name = Some(self.request.name.clone());
            Message { is_error: true, name, ..Message::new(Role::Tool, text) }
        });
        Message { tool_call_id: Some(self.id.clone()), ..message }
    }
}

impl Turn {
    fn is_success(&self) -> bool {
        self.reply.kind == OutcomeKind::Success
    }

    fn build_call(&self, exchange: &ToolExchange) -> ToolCall {
        let ToolRequested { name, arguments, .. } = &exchange.request;
        let is_oversized =
            !self.is_success() && arguments.as_str().len() > MAX_FAILED_TURN_TEXT_BYTES;
        // A template or the user's code may have copied the original message into the arguments.
        let is_unchecked = self.is_redacted && !is_from_model(&exchange.request);
        let arguments = match is_oversized || is_unchecked || !arguments.is_object() {
            true => Json::empty_object(),
            false => arguments.clone(),
        };
        ToolCall { id: exchange.id.clone(), ..ToolCall::new(name, arguments) }
    }

    fn build_messages(&self, exchanges: Vec<ToolExchange>, is_complete: bool) -> Vec<Message> {
        let mut messages = vec![Message::from(self.message.clone())];
        if !is_complete {
            messages.push(Message::new(
                Role::Assistant,
                "[Earlier tool calls of this turn are omitted.]",
            ));
        }
        let mut steered_messages = self.steered_messages.iter().peekable();
        for batch in exchanges.chunk_by(|a, b| a.batch_id == b.batch_id) {
            let precedes_batch = |message: &&SessionSteered| {
                message.run_id == batch[0].run_id && message.request_seq < batch[0].seq
            };
            while let Some(message) = steered_messages.next_if(precedes_batch) {
                messages.push(message.to_message());
            }
            let tool_calls = batch.iter().map(|exchange| self.build_call(exchange)).collect();
            messages.push(Message { tool_calls, ..Message::default() });
            messages.extend(batch.iter().map(ToolExchange::build_result_message));
        }
        messages.extend(steered_messages.map(SessionSteered::to_message));
        let SessionReply { text, kind, reason, .. } = &self.reply;
        if self.is_success() {
            messages.push(Message::new(Role::Assistant, text));
            return messages;
        }
        let reason = reason.as_ref().filter(|_| !self.is_redacted);
        let reason = reason.map(|reason| format!(": {reason}")).unwrap_or_default();
        let outcome_text = format!("[This turn ended as {kind}{reason}]\n{text}");
        messages.push(Message::new(Role::Assistant, outcome_text.trim_end()));
        messages.iter_mut().for_each(truncate_message);
        messages
    }
}

fn truncate_message(message: &mut Message) {
    let Some(text) = &mut message.content else { return };
    if text.len() > MAX_FAILED_TURN_TEXT_BYTES {
        let length = text.len();
        text.truncate(text.floor_char_boundary(MAX_FAILED_TURN_TEXT_BYTES));
        text.push_str(&format!("\n[Shortened from {length} bytes.]"));
    }
    if !std::mem::take(&mut message.parts).is_empty() {
        text.push_str("\n[Attachments are omitted.]");
    }
}
