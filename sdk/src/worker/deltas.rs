//! Buffers the fragments of a streaming reply before they are logged.

use std::{fmt, mem, sync::Arc};

use parking_lot::Mutex;
use runlog_proto::{
    limits::MAX_INLINE_BYTES,
    model::{DeltaKind, ReplyDelta},
};

/// Deltas are only a preview, so an attempt's fragments beyond this size are dropped. The reply's
/// text is counted separately, so that long reasoning cannot suppress it.
const MAX_PREVIEW_BYTES: usize = MAX_INLINE_BYTES;

type DeltaCallback = Arc<dyn Fn(DeltaKind, &str) + Send + Sync>;

/// Receives the fragments of a streaming reply. The default discards them.
#[derive(Clone, Default)]
pub struct DeltaSink(Option<DeltaCallback>);

impl DeltaSink {
    /// A sink that passes the reply's text to `callback`, for testing a provider without a server.
    pub fn new(callback: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self::with_kinds(move |kind, text| {
            if kind == DeltaKind::Text {
                callback(text);
            }
        })
    }

    /// As [`Self::new`], for fragments of every kind.
    pub fn with_kinds(callback: impl Fn(DeltaKind, &str) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(callback)))
    }

    /// Appends `text` to the reply. Fragments that arrive within `delta_window` become one
    /// delta, and all are sent before the result. This does nothing unless the request
    /// has `stream`.
    pub fn push(&self, text: &str) {
        self.push_kind(DeltaKind::Text, text);
    }

    /// As [`Self::push`], for reasoning and tool arguments too, which have their own event types.
    pub fn push_kind(&self, kind: DeltaKind, text: &str) {
        if let Some(callback) = self.0.as_ref().filter(|_| !text.is_empty()) {
            callback(kind, text);
        }
    }
}

impl fmt::Debug for DeltaSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeltaSink").finish_non_exhaustive()
    }
}

/// What a provider has pushed and the session has not yet taken.
#[derive(Clone, Default)]
pub(super) struct DeltaBuffer(Arc<Mutex<DeltaBufferState>>);

#[derive(Default)]
struct DeltaBufferState {
    pending_delta: ReplyDelta,
    text_bytes: usize,
    /// The size of the reasoning and the tool arguments.
    other_bytes: usize,
}

impl DeltaBuffer {
    /// Buffers `text`, and returns whether it is the first pending fragment.
    pub fn push(&self, kind: DeltaKind, text: &str) -> bool {
        let DeltaBufferState { pending_delta, text_bytes, other_bytes } = &mut *self.0.lock();
        let pushed_bytes = if kind == DeltaKind::Text { text_bytes } else { other_bytes };
        if pushed_bytes.saturating_add(text.len()) > MAX_PREVIEW_BYTES {
            // Drops all later fragments too, so that a shorter one does not follow the gap.
            *pushed_bytes = usize::MAX;
            return false;
        }
        let is_first = pending_delta.is_empty();
        *pushed_bytes += pending_delta.push(kind, text);
        is_first
    }

    pub fn take(&self) -> ReplyDelta {
        mem::take(&mut self.0.lock().pending_delta)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reasoning_over_the_preview_limit_does_not_suppress_reply_text() {
        let (buffer, reasoning) = (DeltaBuffer::default(), "r".repeat(MAX_PREVIEW_BYTES - 1));
        assert!(buffer.push(DeltaKind::Reasoning, &reasoning));
        for (kind, text) in
            [(DeltaKind::Reasoning, "over"), (DeltaKind::Reasoning, "."), (DeltaKind::Text, "Yes")]
        {
            assert!(!buffer.push(kind, text));
        }
        assert_eq!(buffer.take(), ReplyDelta { text: "Yes".into(), reasoning, calls: vec![] });
    }
}
