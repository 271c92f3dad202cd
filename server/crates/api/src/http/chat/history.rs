//! A chat's past messages, in pages from the newest to the oldest.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};
use runlog_proto::{
    catalog::Payload,
    model::{self, Role},
    session::turn_run_id,
    v1,
};
use serde::Serialize;
use tonic::Status;

use super::{
    log_reader,
    parts::{FilePart, MessageMetadata, Part},
    turn::Turn,
};
use crate::http::Client;

/// A page covers about this many events of the session's log, in which a turn has at least four.
const PAGE_EVENT_COUNT: u64 = 200;
/// A page ends early once its user messages and their attachments have this size.
const MAX_PAGE_BYTES: usize = 8 << 20;
const CONCURRENT_TURN_READS: usize = 8;
const TURN_START_TYPE: &str = "aaa.session.message";
const EVENT_TYPES: &[&str] =
    &[TURN_START_TYPE, "runlog.session.queued", "runlog.session.steered", "runlog.task.redacted"];

#[derive(Default, Serialize)]
pub struct Page {
    /// Oldest first.
    messages: Vec<Message>,
    /// Selects the messages before these. Empty if there are none.
    next_page_token: String,
}

#[derive(Serialize)]
struct Message {
    id: String,
    role: Role,
    parts: Vec<Part>,
    #[serde(skip_serializing_if = "Option::is_none")]
    metadata: Option<MessageMetadata>,
}

struct UserMessage {
    nonce: String,
    text: String,
    attachments: Vec<model::Part>,
    /// The turn that it started or joined. `None` while it is queued.
    turn_index: Option<u64>,
}

/// Returns the page that ends before the turn at `before_seq`, or else the newest page.
pub async fn read_page(
    client: Client,
    session: v1::Run,
    before_seq: Option<u64>,
) -> Result<Page, Status> {
    let (chat_id, end_seq) = (session.run_id, session.next_seq.min(before_seq.unwrap_or(u64::MAX)));
    let (mut start_seq, mut events) = (end_seq, Vec::<v1::Event>::new());
    while start_seq > 0 && !events.iter().any(is_turn_start) {
        let from_seq = start_seq.saturating_sub(PAGE_EVENT_COUNT);
        let earlier_events = read_events(&client, &chat_id, from_seq, start_seq).await?;
        events.splice(..0, earlier_events);
        start_seq = from_seq;
    }
    let first_seq = load_latest_turns(&client, &mut events).await?;
    let has_older_turns = start_seq > 0 || events.iter().any(|event| event.seq < first_seq);
    let (mut turns, mut queued_messages) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for message in list_user_messages(events, first_seq) {
        match message.turn_index {
            Some(index) => turns.entry(index).or_default().push(Message::from(message)),
            None => queued_messages.push(Message::from(message)),
        }
    }
    let mut reads = Vec::new();
    for (index, messages) in turns {
        reads.push(append_reply(client.clone(), turn_run_id(&chat_id, index), messages));
    }
    let mut messages: Vec<Message> =
        stream::iter(reads).buffered(CONCURRENT_TURN_READS).try_concat().await?;
    // A message that is queued at the end of an older page is delivered in a newer one.
    if before_seq.is_none() {
        messages.append(&mut queued_messages);
    }
    let next_page_token = if has_older_turns { first_seq.to_string() } else { String::new() };
    Ok(Page { messages, next_page_token })
}

fn is_turn_start(event: &v1::Event) -> bool {
    event.r#type == TURN_START_TYPE
}

/// Fetches the claimed data of as many of the last turns as fit in a page, and returns the seq at
/// which the first of them starts.
async fn load_latest_turns(client: &Client, events: &mut [v1::Event]) -> Result<u64, Status> {
    let (mut first_seq, mut byte_count) = (0, 0);
    for event in events.iter_mut().rev() {
        log_reader::resolve_claim(client, event).await?;
        byte_count += event.data.len();
        if is_turn_start(event) {
            first_seq = event.seq;
            if byte_count >= MAX_PAGE_BYTES {
                break;
            }
        }
    }
    Ok(first_seq)
}

async fn read_events(
    client: &Client,
    chat_id: &str,
    mut from_seq: u64,
    end_seq: u64,
) -> Result<Vec<v1::Event>, Status> {
    let mut events = Vec::new();
    loop {
        let page = log_reader::read_page(client, chat_id, from_seq, EVENT_TYPES).await?;
        events.extend(page.events.into_iter().filter(|event| event.seq < end_seq));
        if !page.more || page.next_seq >= end_seq {
            return Ok(events);
        }
        from_seq = page.next_seq;
    }
}

/// Returns the messages that joined a turn from `first_seq` on or are still queued, in the form
/// that the input guards have left. A message that answered a question is that call's output.
fn list_user_messages(events: Vec<v1::Event>, first_seq: u64) -> Vec<UserMessage> {
    // By the seq that `runlog.task.redacted` refers to.
    let mut messages = BTreeMap::new();
    for event in events {
        let (seq, turn_index, nonce, text, attachments) = match event.payload() {
            Ok(Payload::SessionQueued(queued)) => {
                (event.seq, None, queued.nonce, queued.text, queued.attachments)
            }
            Ok(Payload::SessionMessage(message)) => {
                if let Some(queued_seq) = message.queued_seq {
                    messages.remove(&queued_seq);
                }
                (event.seq, Some(message.turn), message.nonce, message.text, message.attachments)
            }
            Ok(Payload::SessionSteered(steered)) => {
                messages.remove(&steered.queued_seq);
                let turn_index = Some(steered.turn);
                (steered.queued_seq, turn_index, steered.nonce, steered.text, steered.attachments)
            }
            Ok(Payload::TaskRedacted(task)) => {
                if let Some(UserMessage { text, attachments, .. }) = messages.get_mut(&task.seq) {
                    *text = task.text;
                    *attachments = task.attachments.unwrap_or_default();
                }
                continue;
            }
            _ => continue,
        };
        let is_erased = event.data.starts_with(r#"{"$erased":true"#);
        if !is_erased && (turn_index.is_none() || event.seq >= first_seq) {
            messages.insert(seq, UserMessage { nonce, text, attachments, turn_index });
        }
    }
    messages.into_values().collect()
}

async fn append_reply(
    client: Client,
    run_id: String,
    mut messages: Vec<Message>,
) -> Result<Vec<Message>, Status> {
    if let Some(turn) = Turn::find(client, run_id.clone()).await? {
        let (parts, metadata) = (turn.parts.into_list(), turn.metadata);
        messages.push(Message { id: run_id, role: Role::Assistant, parts, metadata });
    }
    Ok(messages)
}

impl From<UserMessage> for Message {
    fn from(UserMessage { nonce, text, attachments, .. }: UserMessage) -> Self {
        let mut parts = Vec::from_iter(attachments.into_iter().map(build_file_part));
        parts.extend((!text.is_empty()).then(|| Part::from_text(text)));
        Self { id: nonce, role: Role::User, parts, metadata: None }
    }
}

fn build_file_part(model::Part { media_type, data, url, name, .. }: model::Part) -> Part {
    let url =
        url.unwrap_or_else(|| format!("data:{media_type};base64,{}", data.unwrap_or_default()));
    Part::File(FilePart { media_type, url, filename: name })
}
