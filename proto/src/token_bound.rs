//! Upper bounds on a prompt's tokens, which need no tokenizer. Budgets reserve them.

use std::io;

use serde::Serialize;

use crate::model::{Message, PartKind};

/// For the provider's prompt template.
pub const PROMPT_OVERHEAD: u64 = 16;
/// For the provider's instructions on tools or on structured output.
pub const TOOLS_OVERHEAD: u64 = 512;
/// Providers scale a larger image down.
pub const IMAGE_TOKENS: u64 = 50_000;

struct ByteCounter(u64);

impl io::Write for ByteCounter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns the JSON size of `value` as a token bound. No tokenizer produces more tokens than bytes,
/// and the JSON around each message is longer than any template's markers.
pub fn of_json(value: &(impl Serialize + ?Sized)) -> u64 {
    let mut counter = ByteCounter(0);
    serde_json::to_writer(&mut counter, value).map_or(u64::MAX, |()| counter.0)
}

/// Returns the token bound of `messages`, excluding the data of their attachments.
pub fn of_text(messages: &[Message]) -> u64 {
    let data = messages.iter().flat_map(|message| &message.parts).flat_map(|part| &part.data);
    of_json(messages).saturating_sub(data.map(|data| data.len() as u64).sum())
}

/// Returns the token bound of the attachments, or `u64::MAX` if there is a file or audio, whose
/// size does not bound its tokens.
pub fn of_attachments(messages: &[Message]) -> u64 {
    let parts = messages.iter().flat_map(|message| &message.parts);
    let bounds =
        parts.map(|part| if part.kind == PartKind::Image { IMAGE_TOKENS } else { u64::MAX });
    bounds.fold(0, u64::saturating_add)
}
