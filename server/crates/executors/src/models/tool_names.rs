//! The names under which tools are offered to a provider.

use std::borrow::Cow;

use runlog_proto::ids;

const MAX_WIRE_NAME_BYTES: usize = 64;

/// Converts a tool name to a form that every provider accepts: at most 64 letters, digits, `_` and
/// `-`.
pub fn to_wire_name(name: &str) -> Cow<'_, str> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    if name.chars().all(is_allowed) && (1..=MAX_WIRE_NAME_BYTES).contains(&name.len()) {
        return name.into();
    }
    let hash = ids::stable_id("_", &[name], 6);
    let sanitized_chars = name.chars().map(|c| if is_allowed(c) { c } else { '_' });
    sanitized_chars.take(MAX_WIRE_NAME_BYTES - hash.len()).chain(hash.chars()).collect()
}
