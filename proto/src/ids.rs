//! Event ids and type patterns.

use sha2::{Digest, Sha256};

use crate::Json;

/// The prefix of every id that the engine derives.
const ENGINE_PREFIX: &str = "rl_";
const CHILD_PREFIX: &str = "child-";
/// The prefix of an external algorithm's group name. The agent's name follows it.
pub const ALGORITHM_PREFIX: &str = "aaa.algo.";
/// The segments that the engine appends after a `:` to derive an event id from a run id or a
/// request id.
const ENGINE_SEGMENTS: &[&str] = &[
    "approval",
    "attempt",
    "budget",
    "cancel",
    "childstarted",
    "completed",
    "deadline",
    "decision",
    "erased",
    "fired",
    "guard",
    "reply",
    "result",
    "started",
    "summary",
    "turn",
];

/// Returns a deterministic id for an event caused by `cause`. A client that retries gets the same
/// id, so the event is stored once.
pub fn caused(cause: &str, event_type: &str, data: &Json) -> String {
    stable_id("", &[cause, event_type, data.as_str()], 26)
}

/// Returns the id of the event at index `ordinal` among those that the engine derives from `cause`.
pub fn derived(cause: &str, ordinal: u32) -> String {
    stable_id(ENGINE_PREFIX, &[cause, &ordinal.to_string()], 16)
}

/// `prefix`, then the first `length` digits, in Crockford's base 32, of the SHA-256 of `parts`
/// with a zero byte after each. At most 26 digits.
pub fn stable_id(prefix: &str, parts: &[&str], length: usize) -> String {
    const DIGITS: &[u8; 32] = b"0123456789ABCDEFGHJKMNPQRSTVWXYZ";
    let hash = parts
        .iter()
        .fold(Sha256::new(), |hasher, part| hasher.chain_update(part).chain_update([0]));
    let hash = hash.finalize();
    let get_digit = |index: usize| {
        let byte_pair = u16::from_be_bytes([hash[index * 5 / 8], hash[index * 5 / 8 + 1]]);
        char::from(DIGITS[usize::from(byte_pair >> (11 - index * 5 % 8)) & 31])
    };
    let mut id = String::with_capacity(prefix.len() + length);
    id.push_str(prefix);
    id.extend((0..length).map(get_digit));
    id
}

/// Returns the id of the result event of `request`.
pub fn result_of(request: &str) -> String {
    [request, ":result"].concat()
}

/// Returns the id of the request whose result event has the id `result`.
pub fn request_of(result: &str) -> Option<&str> {
    result.strip_suffix(":result")
}

/// Returns the number of the attempt at `request` that the event `id` belongs to. Such an id is
/// `<request>:attempt:<number>`, perhaps with further segments, or `<request>:summary:<number>`. A
/// call that is never retried omits the number.
pub fn parse_attempt_number(id: &str, request: &str) -> Option<u32> {
    let mut segments = id.strip_prefix(request)?.split(':').skip(1);
    if !matches!(segments.next()?, "attempt" | "summary") {
        return None;
    }
    segments.next().map_or(Some(1), |number| number.parse().ok())
}

/// Returns the id of the event that notifies a parent that its child `run_id` has ended.
pub fn end_of_child(run_id: &str) -> String {
    [CHILD_PREFIX, run_id].concat()
}

/// Returns the id of the tool call at `index` in the reply to `request`.
pub fn call_id(request: &str, index: usize) -> String {
    format!("call_{request}_{index}")
}

/// Whether `id` has a format that is reserved for the engine.
pub fn is_engine_id(id: &str) -> bool {
    id.starts_with(ENGINE_PREFIX)
        || id.starts_with(CHILD_PREFIX)
        || id.split(':').skip(1).any(|segment| ENGINE_SEGMENTS.contains(&segment))
}

/// Returns the id of the event at `index` among those that an external algorithm returns for the
/// event at `cause_seq`.
pub fn format_action_id(cause_seq: u64, index: usize) -> String {
    format!("do-{cause_seq}-{index}")
}

/// The inverse of [`format_action_id`].
pub fn parse_action_id(id: &str) -> Option<(u64, usize)> {
    let (cause_seq, index) = id.strip_prefix("do-")?.split_once('-')?;
    Some((cause_seq.parse().ok()?, index.parse().ok()?))
}

/// Whether `id` needs a key for deduplication. The reserved formats are unique by construction.
pub fn is_indexed(id: &str) -> bool {
    !is_engine_id(id) && parse_action_id(id).is_none()
}

/// Whether only the engine may append events of this type.
pub fn is_engine_type(event_type: &str) -> bool {
    event_type.starts_with("aaa.") || event_type.starts_with("runlog.")
}

/// Whether `event_type` matches `pattern`, in which `*` matches any text.
pub fn matches(pattern: &str, event_type: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else { return pattern == event_type };
    let (middle_pattern, suffix) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner_text = event_type.strip_prefix(prefix).and_then(|text| text.strip_suffix(suffix));
    inner_text
        .and_then(|text| {
            middle_pattern
                .split('*')
                .try_fold(text, |text, segment| Some(text.split_once(segment)?.1))
        })
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The vectors in docs/events.md, which were computed with an independent SHA-256
    /// implementation.
    #[test]
    fn ids_match_the_documented_vectors() {
        let parse_json = |text| Json::parse(text).unwrap();
        assert_eq!(
            caused("r1:started", "acme.seen", &parse_json("{}")),
            "20207YVX8K3BMG334FAB0M5WQ5"
        );
        assert_eq!(
            caused("e1", "acme.paid", &parse_json(r#"{ "sum": 1.50, "to": "é" }"#)),
            "JG8921YJ0SE91F51A3QGRXVN5Y"
        );
        assert_eq!(derived("r1:started", 0), "rl_0NRM1DTNKRZJPSVY");
    }

    #[test]
    fn is_engine_id_matches_only_reserved_formats() {
        for id in ["x:result", "r:completed", "x:attempt:1", "child-7", &derived("x", 0)] {
            assert!(is_engine_id(id), "{id}");
        }
        for id in ["result", "order:17", "x:results", &caused("a", "b", &Json::null())] {
            assert!(!is_engine_id(id), "{id}");
        }
    }

    #[test]
    fn parse_attempt_number_reads_only_attempt_ids() {
        for (id, expected) in [
            ("a:1:attempt:2", Some(2)),
            ("a:1:attempt:12:d3", Some(12)),
            ("a:1:summary:4", Some(4)),
            ("a:1:attempt", Some(1)),
            ("a:1:result", None),
            ("a:1:attempt:x", None),
            ("b:attempt:2", None),
        ] {
            assert_eq!(parse_attempt_number(id, "a:1"), expected, "{id}");
        }
    }

    #[test]
    fn wildcard_matches_any_text() {
        for (pattern, expected) in [
            ("*", true),
            ("acme.*", true),
            ("*.paid", true),
            ("a*.*.p*d", true),
            ("acme.order.paid", true),
            ("acme.order", false),
            ("acme.order.paid*d", false),
            ("*paid*order*", false),
        ] {
            assert_eq!(matches(pattern, "acme.order.paid"), expected, "{pattern}");
        }
    }
}
