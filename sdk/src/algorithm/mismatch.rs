//! Compares the actions of a replay with the logged actions.

use serde::Serialize;
use serde_json::Value;

use crate::{Failure, catalog::Payload};

pub(super) const LOG_MISMATCH: &str = "LogMismatch";
/// How much of two differing values to show, on each side of their first difference.
const EXCERPT_BYTES: usize = 100;
/// The prefix of the marker with which a server's redaction replaces a secret.
const REDACTION_PREFIX: &str = "[REDACTED";
/// [`REDACTION_PREFIX`] in the base64 of an attachment, at each of its three alignments.
const REDACTION_PREFIXES_BASE64: [&str; 3] = ["W1JFREFDVEVE", "tSRURBQ1RFR", "bUkVEQUNURU"];

/// The first difference between the actions of a replay and the logged actions.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Mismatch {
    /// An event's type and a path in its data. Empty if the events are of different types.
    pub place: String,
    /// An excerpt of the logged value.
    pub logged: String,
    /// An excerpt of the replayed value.
    pub replayed: String,
}

impl Mismatch {
    pub fn new(path: impl Into<String>, logged: String, replayed: String) -> Self {
        Self { place: path.into(), logged, replayed }
    }

    /// Returns the first difference between `actions` and `logged`. Ignores the order of object
    /// keys, since a `HashMap` has none, and values that the server has filled in or redacted.
    pub fn between(actions: &[Payload], logged: &[Payload]) -> Option<Self> {
        (0..actions.len().max(logged.len())).find_map(|index| {
            match [logged.get(index), actions.get(index)] {
                [old, new] if old == new => None,
                [Some(old), Some(new)] if old.event_type() == new.event_type() => {
                    let [old_data, new_data] =
                        [&strip_server_fields(old, new), new].map(encode_as_value);
                    let mismatch = compare_values(Some(&old_data), Some(&new_data))?;
                    let path = mismatch.place.trim_start_matches('.');
                    Some(Self { place: format!("{} {path}", old.event_type()), ..mismatch })
                }
                pair => {
                    let [logged, replayed] = pair.map(|action| {
                        let format_action = |action: &Payload| {
                            format!(
                                "{} {}",
                                action.event_type(),
                                format_excerpt(&action.encode(), 0)
                            )
                        };
                        action.map_or("nothing more".into(), format_action)
                    });
                    Some(Self::new("", logged, replayed))
                }
            }
        })
    }
}

/// Fails unless `actions` and `logged`, the actions for the event at `seq`, match.
pub(super) fn check_actions(
    seq: u64,
    actions: &[Payload],
    logged: &[Payload],
) -> Result<(), Failure> {
    let Some(Mismatch { place: location, logged: logged_text, replayed }) =
        Mismatch::between(actions, logged)
    else {
        return Ok(());
    };
    let differs = |index: &usize| {
        let range = *index..index + 1;
        let [own, logged] = [actions, logged].map(|all| all.get(range.clone()).unwrap_or_default());
        Mismatch::between(own, logged).is_some()
    };
    let subject = match (0..logged.len()).find(differs).map(|index| &logged[index]) {
        Some(Payload::ToolRequested(request)) if request.step.is_some() => {
            format!(" at the step {:?}", request.name)
        }
        _ => String::new(),
    };
    let location = if location.is_empty() { location } else { format!(", in {location},") };
    let message = format!(
        "the code no longer matches this run's log{subject}. After event {seq}{location} the log has {logged_text}, \
         but the code gives {replayed}. Deploy code that matches, with the change behind \
         `changed`, and the run resumes"
    );
    Err(Failure::new(LOG_MISMATCH, message).park())
}

/// Data that is too deep for a `Value` is compared as text.
fn encode_as_value(action: &Payload) -> Value {
    serde_json::to_value(action).unwrap_or_else(|_| action.encode().into())
}

/// Returns `logged` without the tool declarations, the session's history and the notices that the
/// server filled in.
fn strip_server_fields(logged: &Payload, replayed: &Payload) -> Payload {
    let mut logged = logged.clone();
    if let (Payload::LlmRequested(old), Payload::LlmRequested(new)) = (&mut logged, replayed) {
        let specs = old.request.tools.iter().map(|full_spec| {
            let mut name_only_specs = new.request.tools.iter().filter(|spec| spec.is_name_alone());
            name_only_specs.find(|spec| spec.name == full_spec.name).unwrap_or(full_spec).clone()
        });
        old.request.tools = specs.collect();
        if old.request.history.is_some() {
            old.request.resume.clone_from(&new.request.resume);
        }
        old.request.history.clone_from(&new.request.history);
        let delta = old.conv.iter_mut().map(|conv| &mut conv.delta);
        for messages in delta.chain([&mut old.request.messages]) {
            messages.retain(|message| !message.is_notice());
        }
        // Logs of store formats 1 to 3 do not mark failed results.
        let old_delta = old.conv.iter_mut().flat_map(|conv| &mut conv.delta);
        let new_delta = new.conv.iter().flat_map(|conv| &conv.delta);
        let messages = old.request.messages.iter_mut().zip(&new.request.messages);
        for (old, new) in messages.chain(old_delta.zip(new_delta)) {
            old.is_error |= new.is_error;
        }
    }
    logged
}

fn compare_values(logged: Option<&Value>, replayed: Option<&Value>) -> Option<Mismatch> {
    let prepend_path = |segment: String, mismatch: Mismatch| Mismatch {
        place: segment + &mismatch.place,
        ..mismatch
    };
    match (logged, replayed) {
        _ if logged == replayed => None,
        (Some(Value::Object(old)), Some(Value::Object(new))) => {
            old.keys().chain(new.keys().filter(|key| !old.contains_key(*key))).find_map(|key| {
                compare_values(old.get(key), new.get(key))
                    .map(|mismatch| prepend_path(format!(".{key}"), mismatch))
            })
        }
        (Some(Value::Array(old)), Some(Value::Array(new))) => (0..old.len().max(new.len()))
            .find_map(|index| {
                compare_values(old.get(index), new.get(index))
                    .map(|difference| prepend_path(format!("[{index}]"), difference))
            }),
        (Some(Value::String(old)), Some(new)) if is_redacted_form(old, new) => None,
        _ => {
            let [old, new] =
                [logged, replayed].map(|value| value.map_or("nothing".into(), Value::to_string));
            let difference = old.bytes().zip(new.bytes()).take_while(|(a, b)| a == b).count();
            Some(Mismatch::new(
                "",
                format_excerpt(&old, difference),
                format_excerpt(&new, difference),
            ))
        }
    }
}

/// Whether `logged` equals `replayed` with some or all of it replaced by redaction markers.
fn is_redacted_form(logged: &str, replayed: &Value) -> bool {
    let Some((prefix, rest)) = logged.split_once(REDACTION_PREFIX) else {
        return REDACTION_PREFIXES_BASE64.iter().any(|marker| logged.contains(marker));
    };
    let Some(text) = replayed.as_str() else {
        return replayed.is_number() || (prefix, rest) == ("", "]");
    };
    // The server rewrites JSON in a string without its white space.
    if let [Ok(old), Ok(new)] = [logged, text].map(serde_json::from_str::<Value>) {
        return compare_values(Some(&old), Some(&new)).is_none();
    }
    let literal_parts = rest
        .split(REDACTION_PREFIX)
        .map(|part| part.split_once(']').map_or(part, |(_, literal_parts)| literal_parts));
    let mut literal_parts: Vec<_> = literal_parts.collect();
    let suffix = literal_parts.pop().unwrap_or_default();
    let inner_text = text.strip_prefix(prefix).and_then(|text| text.strip_suffix(suffix));
    inner_text
        .and_then(|text| {
            literal_parts.into_iter().try_fold(text, |text, part| Some(text.split_once(part)?.1))
        })
        .is_some()
}

fn format_excerpt(data: &str, center_offset: usize) -> String {
    let start = data.floor_char_boundary(center_offset.saturating_sub(EXCERPT_BYTES));
    let end = data.floor_char_boundary(center_offset + EXCERPT_BYTES);
    let [prefix, suffix] =
        [start > 0, end < data.len()].map(|is_truncated| if is_truncated { "..." } else { "" });
    format!("{prefix}{}{suffix}", &data[start..end])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_note(data: &str) -> Payload {
        Payload::decode("acme.note", data).unwrap()
    }

    #[test]
    fn key_order_is_ignored() {
        assert_eq!(
            check_actions(3, &[build_note(r#"{"a":1,"b":2}"#)], &[build_note(r#"{"b":2,"a":1}"#)]),
            Ok(())
        );
    }

    #[test]
    fn a_log_without_error_flags_matches_code_that_sets_them() {
        let build_request = |is_error: bool| {
            let delta = serde_json::json!([{"role": "tool", "content": "x", "is_error": is_error}]);
            let data = serde_json::json!({"request": {}, "conv": {"prev": "p", "delta": delta}});
            [Payload::decode("aaa.llm.requested", &data.to_string()).unwrap()]
        };
        assert_eq!(Mismatch::between(&build_request(true), &build_request(false)), None);
        assert!(Mismatch::between(&build_request(false), &build_request(true)).is_some());
    }

    #[test]
    fn mismatch_reports_nested_path_and_excerpts() {
        let build_long_note =
            |word| build_note(&format!(r#"{{"a":[{{"b":"{0}{word}{0}"}}]}}"#, "é".repeat(5_000)));
        let Failure { message, park, .. } =
            check_actions(3, &[build_long_note("new")], &[build_long_note("old")]).unwrap_err();
        assert!(park && message.len() < 1_000, "{message}");
        assert!(["acme.note a[0].b", "éoldé", "énewé"].iter().all(|part| message.contains(part)));
    }

    #[test]
    fn extra_or_missing_action_is_a_mismatch() {
        let get_error_message =
            |replayed, logged| check_actions(3, replayed, logged).unwrap_err().message;
        let single_action = [build_note("{}")];
        assert!(
            get_error_message(&single_action, &[])
                .contains("has nothing more, but the code gives acme.note {}")
        );
        assert!(
            get_error_message(&[], &single_action)
                .contains("has acme.note {}, but the code gives nothing more")
        );
    }

    #[test]
    fn redacted_number_json_string_or_attachment_matches() {
        let logged =
            r#"{"n":"[REDACTED:card]","s":"{\"pin\":\"[REDACTED]\"}","d":"W1JFREFDVEVEXQ=="}"#;
        let replayed = r#"{"n":4242424242424242,"s":"{ \"pin\": 1 }","d":"YUBiLmNv"}"#;
        assert_eq!(check_actions(3, &[build_note(replayed)], &[build_note(logged)]), Ok(()));
        assert!(
            check_actions(
                3,
                &[build_note(&replayed.replace("pin", "code"))],
                &[build_note(logged)]
            )
            .is_err()
        );
    }

    #[test]
    fn redaction_marker_matches_only_its_own_span() {
        let logged =
            [build_note(r#"{"to":"[REDACTED:email], cc [REDACTED:email].","pin":"[REDACTED]"}"#)];
        for (recipients, should_match) in [
            ("a@b.example, cc c@d.example.", true),
            ("a@b.example, bcc c@d.example.", false),
            ("a@b.example, cc c@d.example!", false),
        ] {
            let replayed = [build_note(&format!(r#"{{"to":"{recipients}","pin":{{"a":1}}}}"#))];
            assert_eq!(
                Mismatch::between(&replayed, &logged).is_none(),
                should_match,
                "{recipients}"
            );
        }
    }
}
