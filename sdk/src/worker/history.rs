//! Loads a session's earlier turns, which a request references but does not contain.

use std::{fmt::Display, ops::Range};

use futures::{TryStreamExt, future};
use runlog_proto::{
    history::{Detail, LogReader, read_turns},
    limits::MAX_INLINE_BYTES,
};

use super::{
    Failure,
    cache::{TranscriptCache, TranscriptKey},
    transcript::{invalid_transcript_failure, log_read_failure},
};
use crate::{
    Client, Code, Error,
    model::{Message, ModelRequest, count_leading_system},
    payload_memory, v1,
};

impl LogReader for Client {
    type Error = Error;

    async fn read_events(
        &self,
        run_id: &str,
        seqs: Range<u64>,
        types: &[&str],
    ) -> Result<Vec<v1::Event>, Error> {
        let events = self.run(run_id).read(seqs.start, types);
        let events = events.try_take_while(|event| future::ok(event.seq < seqs.end));
        match events.and_then(reserve_event).try_collect().await {
            Err(error) if error.code() == Code::NotFound => Ok(Vec::new()),
            events => events,
        }
    }
}

/// Waits until the current task may hold `event`. The download of a longer one has reserved it.
async fn reserve_event(event: v1::Event) -> Result<v1::Event, Error> {
    if event.data.len() <= MAX_INLINE_BYTES {
        payload_memory::grow_input(event.data.len()).await;
    }
    Ok(event)
}

/// Returns the initial messages of a conversation: those of `request`, with the turns of its
/// history inserted after the leading system messages. Reads only the turns that are not in
/// `cache`.
pub(super) async fn build_initial_messages(
    cache: &TranscriptCache,
    reader: &impl LogReader<Error: Display>,
    tenant: &str,
    request: &mut ModelRequest,
) -> Result<Vec<Message>, Failure> {
    let mut messages = std::mem::take(&mut request.messages);
    let Some(history) = &request.history else { return Ok(messages) };
    let detail = if history.full_messages > 0 { Detail::Full } else { Detail::RepliesOnly };
    let key = TranscriptKey {
        incarnation: u64::from_str_radix(&history.incarnation, 16)
            .map_err(invalid_transcript_failure)?,
        tenant: tenant.into(),
        run_id: history.session_id.clone(),
        request: format!("{detail:?}"),
    };
    let mut turns =
        cache.take(&key).filter(|turns| turns.seq <= history.next_seq).unwrap_or_default();
    if turns.seq < history.next_seq {
        let read_future =
            read_turns(reader, &history.session_id, turns.seq..history.next_seq, detail);
        turns.extend(read_future.await.map_err(log_read_failure)?.messages);
        turns.seq = history.next_seq;
    }
    if turns.messages.len() < history.messages {
        return Err(invalid_transcript_failure("the session lacks a turn"));
    }
    if let Some(resume) = request.resume.as_mut().filter(|own| own.covered == history.messages) {
        resume.covered = turns.messages.len();
    }
    let system_count = count_leading_system(&messages);
    messages.splice(system_count..system_count, turns.messages.iter().cloned());
    cache.insert(key, turns);
    Ok(messages)
}
