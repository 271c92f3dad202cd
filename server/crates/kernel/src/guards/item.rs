//! A text that guards check, and its location in a model request.

use std::sync::Arc;

use runlog_config::guards::{Guard, Subject};

/// One text of a guard evaluation.
pub struct EvaluationItem {
    pub subject: Subject,
    /// For a text of a model request.
    pub location: Option<TextLocation>,
    /// If set, a block replaces the text with a note that uses this label, and the call continues.
    pub removal_label: Option<&'static str>,
    /// Whether `max_length` skips it, because an algorithm chose its length.
    pub ignores_length: bool,
    /// Whether it has already passed the same guards as a tool result.
    pub has_passed: bool,
    /// Whether it is part of a message that has joined a turn.
    pub is_steered: bool,
    /// Guards that check it besides the run's.
    pub extra_guards: Vec<Arc<Guard>>,
}

impl EvaluationItem {
    pub fn new(subject: Subject) -> Self {
        Self {
            subject,
            location: None,
            removal_label: None,
            ignores_length: false,
            has_passed: false,
            is_steered: false,
            extra_guards: Vec::new(),
        }
    }
}

/// The index of a message among the new messages of a request, and a field of it.
pub type TextLocation = (usize, MessageField);

/// A text in a message. The numbers are indexes in its `parts` or `tool_calls`.
#[derive(Clone, Copy, PartialEq)]
pub enum MessageField {
    Content,
    Name,
    AttachmentData(usize),
    AttachmentName(usize),
    AttachmentUrl(usize),
    Arguments(usize),
}
