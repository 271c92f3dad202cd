//! Prevents tool calls whose arguments contain a placeholder from redaction or a guard.

use runlog_common::{kv::Key, names, names::MAX_NAME_BYTES};
use runlog_config::{guards::Guard, redaction::PLACEHOLDER_PREFIXES};
use runlog_proto::{Json, guard::Action};

use crate::step::run::Run;

impl Run<'_, '_> {
    /// Whether anything may have put a placeholder in the run's texts.
    pub(super) fn may_have_placeholders(&self) -> bool {
        let may_redact =
            |guard: &Guard| guard.get_action() == Action::Redact || guard.config.worker;
        self.transition.host.as_read_only().is_redaction_enabled()
            || self.iter_guards().any(|guard| guard.is_enforced() && may_redact(guard))
    }

    fn build_redaction_key(&self, guard: &Guard) -> Key {
        self.key.verdict_key(&format!("redacted:{}", guard.config.name))
    }

    /// Records that `guard` has replaced text in this run.
    pub(super) fn record_redaction(&mut self, guard: &Guard) {
        if guard.config.replacement.is_some() {
            self.transition.buffer.write(self.build_redaction_key(guard), &());
        }
    }

    /// A placeholder that occurs in `arguments`. A replacement without brackets, such as `***`, also
    /// occurs in ordinary text, so it counts only once its guard has redacted text in this run.
    pub(super) fn find_placeholder(&mut self, arguments: &Json) -> Option<String> {
        if !self.may_have_placeholders() {
            return None;
        }
        let decoded_text =
            arguments.as_str().contains("\\u00").then(|| arguments.to_canonical_text());
        let text = decoded_text.as_deref().unwrap_or(arguments.as_str());
        if let Some(start) = PLACEHOLDER_PREFIXES.iter().find_map(|prefix| text.find(prefix)) {
            let placeholder = text[start..].split_inclusive(']').next().unwrap_or_default();
            return Some(names::truncate_text(placeholder, MAX_NAME_BYTES));
        }
        let guards: Vec<_> =
            self.iter_guards().filter(|guard| guard.is_enforced()).cloned().collect();
        guards.iter().find_map(|guard| {
            let replacement = guard.config.replacement.as_deref()?.trim();
            let quoted_replacement = serde_json::json!(replacement).to_string();
            let is_present = !replacement.is_empty()
                && text.contains(&quoted_replacement[1..quoted_replacement.len() - 1]);
            let is_placeholder = is_present
                && (replacement.starts_with(['[', '<', '{'])
                    || self.transition.buffer.get(&self.build_redaction_key(guard)).is_some());
            is_placeholder.then(|| replacement.to_owned())
        })
    }
}
