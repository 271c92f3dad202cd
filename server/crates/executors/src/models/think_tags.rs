//! Reasoning that a model writes at the start of its text, as in `<think>…</think>`.

use std::mem;

use runlog_proto::model::DeltaKind;

use super::deltas::OnDelta;

/// Only tags that models emit unprompted. A tag that a prompt requests is part of the answer.
const TAGS: [(&str, &str); 3] =
    [("<think>", "</think>"), ("<thought>", "</thought>"), ("[THINK]", "[/THINK]")];
/// A stream that starts with more whitespace than this is treated as the answer.
const MAX_UNDECIDED_BYTES: usize = 256;

/// Returns the text after the opening tag that `text` begins with, and the closing tag.
fn strip_opening_tag(text: &str) -> Option<(&str, &'static str)> {
    TAGS.iter().find_map(|(opening_tag, closing_tag)| {
        Some((text.trim_start().strip_prefix(opening_tag)?, *closing_tag))
    })
}

/// The offset of the answer in a reply's `text`: 0 if it has no reasoning.
pub fn find_answer_start(text: &str) -> usize {
    let answer = match strip_opening_tag(text) {
        Some((remainder, closing_tag)) => {
            remainder.split_once(closing_tag).map_or("", |(_, answer)| answer)
        }
        None => match find_answer_after_closing_tag(text) {
            Some(answer) => answer,
            None => return 0,
        },
    };
    text.len() - answer.trim_start().len()
}

/// Some chat templates put the opening tag in the prompt. A tag that the text quotes is ignored.
fn find_answer_after_closing_tag(text: &str) -> Option<&str> {
    let (opening_tag, closing_tag) = TAGS[0];
    let (reasoning, answer) = text.split_once(closing_tag)?;
    let is_delimiter = reasoning.ends_with('\n') || answer.starts_with(['\n', '{']);
    let is_quoted = reasoning.contains(opening_tag) || reasoning.matches("```").count() % 2 == 1;
    (is_delimiter && !is_quoted).then_some(answer)
}

/// Divides streamed text into reasoning and answer. A tag may span several fragments.
#[derive(Default)]
pub struct StreamSplitter {
    state: SplitterState,
    /// Text that may be the start of a tag.
    pending: String,
}

#[derive(Clone, Copy, Default)]
enum SplitterState {
    #[default]
    Undecided,
    Reasoning {
        closing_tag: &'static str,
    },
    BeforeAnswer,
    Answer,
}

impl StreamSplitter {
    pub fn push(&mut self, text: &str, on_delta: OnDelta) {
        match self.state {
            SplitterState::Undecided => {
                let text = mem::take(&mut self.pending) + text;
                let is_tag_prefix =
                    TAGS.iter().any(|(opening_tag, _)| opening_tag.starts_with(text.trim_start()));
                if let Some((remainder, closing_tag)) = strip_opening_tag(&text) {
                    self.state = SplitterState::Reasoning { closing_tag };
                    self.push(remainder, on_delta);
                } else if is_tag_prefix && text.len() <= MAX_UNDECIDED_BYTES {
                    self.pending = text;
                } else {
                    self.state = SplitterState::Answer;
                    on_delta(DeltaKind::Text, &text);
                }
            }
            SplitterState::Reasoning { closing_tag } => {
                let text = mem::take(&mut self.pending) + text;
                if let Some((reasoning, remainder)) = text.split_once(closing_tag) {
                    on_delta(DeltaKind::Reasoning, reasoning);
                    self.state = SplitterState::BeforeAnswer;
                    self.push(remainder, on_delta);
                } else {
                    let partial_tag_length = (1..closing_tag.len())
                        .rfind(|length| text.ends_with(&closing_tag[..*length]));
                    let (reasoning, pending) =
                        text.split_at(text.len() - partial_tag_length.unwrap_or(0));
                    on_delta(DeltaKind::Reasoning, reasoning);
                    self.pending = pending.into();
                }
            }
            SplitterState::BeforeAnswer if text.trim_start().is_empty() => {}
            SplitterState::BeforeAnswer => {
                self.state = SplitterState::Answer;
                on_delta(DeltaKind::Text, text.trim_start());
            }
            SplitterState::Answer => on_delta(DeltaKind::Text, text),
        }
    }

    pub fn flush(self, on_delta: OnDelta) {
        let is_reasoning = matches!(self.state, SplitterState::Reasoning { .. });
        on_delta(if is_reasoning { DeltaKind::Reasoning } else { DeltaKind::Text }, &self.pending);
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;
    use runlog_proto::model::ReplyDelta;

    use super::*;

    #[test]
    fn streamed_and_unstreamed_text_split_identically_at_any_fragment_size() {
        for (text, reasoning, answer) in [
            (
                "<think>Use {\"n\": …} if a < b.</think>{\"n\": 3}",
                "Use {\"n\": …} if a < b.",
                "{\"n\": 3}",
            ),
            ("\n<think></think>\n\nYes. <think>x</think>", "", "Yes. <think>x</think>"),
            ("[THINK]é[/THINK]é", "é", "é"),
            ("<think>Cut </thi", "Cut </thi", ""),
            (" <thin", "", " <thin"),
            ("<thinking>a</thinking>", "", "<thinking>a</thinking>"),
            ("Write <think>\na\n</think>\n", "", "Write <think>\na\n</think>\n"),
        ] {
            assert_eq!(&text[find_answer_start(text)..], answer);
            for size in 1..=text.len() {
                let (mut splitter, merged_delta) =
                    (StreamSplitter::default(), Mutex::new(ReplyDelta::default()));
                let on_delta: OnDelta = &|kind, text| _ = merged_delta.lock().push(kind, text);
                for fragment in Vec::from_iter(text.chars()).chunks(size) {
                    splitter.push(&String::from_iter(fragment), on_delta);
                }
                splitter.flush(on_delta);
                let merged_delta = merged_delta.into_inner();
                assert_eq!(
                    (&*merged_delta.reasoning, &*merged_delta.text),
                    (reasoning, answer),
                    "{size}"
                );
            }
        }
    }

    #[test]
    fn lone_closing_tag_ends_reasoning_unless_quoted() {
        let text = "So it is 3.\n</think>\n\n3";
        assert_eq!(&text[find_answer_start(text)..], "3");
        for text in ["It ends with </think>, then the answer.", "Like so:\n```\n</think>\n```"] {
            assert_eq!(find_answer_start(text), 0, "{text}");
        }
    }
}
