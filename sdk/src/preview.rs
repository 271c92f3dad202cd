//! The text of streaming replies.

use std::collections::BTreeMap;

use crate::{RunUpdate, catalog::Payload, ids, v1};

/// Folds a run's previews and `aaa.llm.delta` events into one text per request, in which each
/// fragment appears once. The text of a failed attempt is dropped, since the next attempt may
/// produce different text.
#[derive(Debug, Default)]
pub struct Previews {
    by_request: BTreeMap<String, Preview>,
}

#[derive(Debug, Default)]
struct Preview {
    attempt: u32,
    text: String,
    /// The length of the prefix of `text` that delta events contain.
    logged_length: usize,
}

impl Preview {
    /// Writes `fragment` at `offset` bytes after the logged text of `attempt`. Returns `None` if
    /// that text was known already.
    fn merge_fragment(
        &mut self,
        request: &str,
        attempt: u32,
        offset: usize,
        fragment: &str,
    ) -> Option<PreviewChange> {
        let mut dropped = false;
        if attempt != self.attempt {
            dropped = !self.text.is_empty();
            *self = Self { attempt, ..Self::default() };
        }
        let start = self.logged_length + offset;
        let known_text = self.text.get(start..)?;
        let added = match fragment.strip_prefix(known_text) {
            Some(added) => {
                self.text.push_str(added);
                added
            }
            None if known_text.starts_with(fragment) => "",
            // A server was killed, and the worker did not send the previewed deltas again.
            None => {
                self.text.replace_range(start.., fragment);
                dropped = true;
                &self.text
            }
        };
        (dropped || !added.is_empty()).then(|| PreviewChange {
            request: request.into(),
            dropped,
            added: added.into(),
        })
    }
}

/// The change that an event or a preview made to the text of `request`.
#[derive(Debug, PartialEq, Eq)]
pub struct PreviewChange {
    pub request: String,
    /// Whether the previous text was discarded.
    pub dropped: bool,
    /// The appended text.
    pub added: String,
}

impl Previews {
    /// Applies the next item of [`Run::watch`](crate::Run::watch).
    pub fn apply_update(&mut self, update: &RunUpdate) -> Option<PreviewChange> {
        match update {
            RunUpdate::Event(event) => self.apply(event),
            RunUpdate::Preview(preview) if preview.kind() == v1::PreviewKind::Text => {
                let v1::Preview { request, attempt, offset, text, .. } = preview;
                let preview = self.by_request.entry(request.clone()).or_default();
                preview.merge_fragment(request, *attempt, *offset as usize, text)
            }
            RunUpdate::Preview(_) => None,
        }
    }

    /// Applies the run's next event.
    pub fn apply(&mut self, event: &v1::Event) -> Option<PreviewChange> {
        let build_discard_change = |request: &str, preview: Preview| {
            let change = PreviewChange { request: request.into(), dropped: true, added: "".into() };
            (!preview.text.is_empty()).then_some(change)
        };
        match event.r#type.as_str() {
            "aaa.llm.completed" => {
                self.by_request.remove(ids::request_of(&event.id)?);
                None
            }
            "aaa.llm.failed" => {
                let request = ids::request_of(&event.id)?;
                build_discard_change(request, self.by_request.remove(request)?)
            }
            "aaa.llm.delta" | "runlog.llm.attempt_failed" => match event.payload().ok()? {
                Payload::LlmAttemptFailed(attempt) => build_discard_change(
                    &attempt.request,
                    self.by_request.remove(&attempt.request)?,
                ),
                Payload::LlmDelta(delta) => {
                    let preview = self.by_request.entry(delta.request.clone()).or_default();
                    let change =
                        preview.merge_fragment(&delta.request, delta.attempt, 0, &delta.text);
                    preview.logged_length += delta.text.len();
                    change
                }
                _ => None,
            },
            _ => None,
        }
    }

    /// Returns the current text of the reply to `request`. It is discarded once the request has its
    /// result.
    pub fn text(&self, request: &str) -> &str {
        self.by_request.get(request).map_or("", |preview| &preview.text)
    }

    /// The id and text of each request that has text and no result.
    pub fn open(&self) -> impl Iterator<Item = (&str, &str)> {
        self.by_request.iter().map(|(request, preview)| (request.as_str(), preview.text.as_str()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn build_event(id: &str, event_type: &str, data: serde_json::Value) -> v1::Event {
        let (id, r#type, data) = (id.into(), event_type.into(), data.to_string());
        v1::Event { id, r#type, data, ..Default::default() }
    }

    fn build_delta(request: &str, attempt: u32, text: &str) -> v1::Event {
        let data = json!({"text": text, "tag": "", "request": request, "attempt": attempt});
        build_event("d", "aaa.llm.delta", data)
    }

    #[test]
    fn a_new_attempt_replaces_the_text_of_its_own_request_only() {
        let mut previews = Previews::default();
        for event in
            [build_delta("a", 1, "Hel"), build_delta("b", 1, "Other"), build_delta("a", 1, "lo")]
        {
            assert!(!previews.apply(&event).unwrap().dropped);
        }
        assert_eq!(previews.text("a"), "Hello");
        assert!(previews.apply(&build_delta("a", 2, "Hi")).unwrap().dropped);
        assert_eq!(previews.open().collect::<Vec<_>>(), [("a", "Hi"), ("b", "Other")]);
    }

    /// Applies `steps`, each a preview at an offset or else a delta event. Returns the changes, in
    /// which `!` marks dropped text.
    fn list_changes(steps: &[(Option<u32>, &str)]) -> Vec<String> {
        let mut previews = Previews::default();
        let updates = steps.iter().map(|&(offset, text)| match offset {
            Some(offset) => RunUpdate::Preview(v1::Preview {
                request: "a".into(),
                attempt: 1,
                kind: v1::PreviewKind::Text.into(),
                offset,
                text: text.into(),
                ..Default::default()
            }),
            None => RunUpdate::Event(build_delta("a", 1, text).into()),
        });
        let changes = updates.filter_map(|update| previews.apply_update(&update));
        changes.map(|c| format!("{}{}", if c.dropped { "!" } else { "" }, c.added)).collect()
    }

    #[test]
    fn overlapping_previews_and_deltas_add_each_fragment_once() {
        let before_reconnection = [(Some(0), "é1"), (Some(3), "é2"), (None, "é1"), (Some(3), "é3")];
        let after_reconnection = [(Some(0), "é2"), (Some(3), "é3é4"), (None, "é2é3é4é5")];
        let changes = list_changes(&[&before_reconnection[..], &after_reconnection].concat());
        assert_eq!(changes, ["é1", "é2", "é3", "é4", "é5"]);
    }

    #[test]
    fn logged_text_replaces_a_preview_that_differs() {
        let steps = [(None, "a"), (Some(0), "lost"), (None, "b"), (Some(0), "c")];
        assert_eq!(list_changes(&steps), ["a", "lost", "!ab", "c"]);
    }

    #[test]
    fn failure_drops_the_text_immediately() {
        let failure = json!({
            "tag": "", "request": "a", "attempt": 1, "retry_in_ms": 5,
            "error": {"type": "Cut", "message": "", "retryable": true},
            "possible_spend": {"steps": 0, "tokens": 0, "cost": 0},
        });
        for failure_event in [
            build_event("f", "runlog.llm.attempt_failed", failure),
            build_event("a:result", "aaa.llm.failed", json!({})),
        ] {
            let mut previews = Previews::default();
            previews.apply(&build_delta("a", 1, "Hel"));
            assert!(previews.apply(&failure_event).unwrap().dropped);
            assert_eq!(previews.text("a"), "");
        }
    }
}
