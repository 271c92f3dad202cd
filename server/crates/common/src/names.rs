//! Validation of user-supplied names, which appear in keys, environment variables and terminal
//! output.

use runlog_proto::catalog::Labels;

use crate::error::{Error, Result};

pub const MAX_NAME_BYTES: usize = 128;
const MAX_RUN_ID_BYTES: usize = 200;
const MAX_LABEL_BYTES: usize = 256;
/// Each of a run's labels is an index key, and all are in its record.
const MAX_RUN_LABELS: usize = 16;
const MAX_RUN_LABELS_BYTES: usize = 2 << 10;

/// Validates the name of an agent, tool, provider, group, tenant or event type.
pub fn check_name(field: &str, name: &str) -> Result<()> {
    check_identifier(field, name, MAX_NAME_BYTES, "._-")
}

pub fn check_pattern(pattern: &str) -> Result<()> {
    check_identifier("type pattern", pattern, MAX_NAME_BYTES, "._-*")
}

pub fn check_run_id(id: &str) -> Result<()> {
    check_identifier("run id", id, MAX_RUN_ID_BYTES, "._:@-")
}

/// Validates a free-text identifier, such as a user, tag, event id or worker id. It may be empty.
pub fn check_label(field: &str, label: &str) -> Result<()> {
    check_length(field, label, MAX_LABEL_BYTES)?;
    if label.contains(char::is_control) {
        return Err(Error::invalid(field, format_args!("{label:?} has a control character")));
    }
    Ok(())
}

/// Validates the labels of a run, or of a filter.
pub fn check_run_labels(labels: &Labels) -> Result<()> {
    let byte_count: usize = labels.iter().map(|(key, value)| key.len() + value.len()).sum();
    if labels.len() > MAX_RUN_LABELS || byte_count > MAX_RUN_LABELS_BYTES {
        let message = format!(
            "{} labels with {byte_count} bytes is over the limit of {MAX_RUN_LABELS} labels with \
             {MAX_RUN_LABELS_BYTES} bytes",
            labels.len()
        );
        return Err(Error::invalid("labels", message));
    }
    labels.iter().try_for_each(|(key, value)| {
        check_name("label key", key)?;
        check_label(&format!("labels.{key}"), value)
    })
}

pub fn check_user(user: &str) -> Result<()> {
    if user.is_empty() {
        Err(Error::invalid("user", "it is empty"))
    } else {
        check_label("user", user)
    }
}

/// Splits `model` into the provider and the provider's model name.
pub fn split_model(model: &str) -> Result<(&str, &str)> {
    check_label("model", model)?;
    let parts = model.split_once('/').filter(|(_, name)| !name.is_empty());
    let (provider, name) = parts.ok_or_else(|| {
        Error::invalid("model", format_args!("{model:?} is not of the form provider/model"))
    })?;
    check_name("model's provider", provider)?;
    Ok((provider, name))
}

pub fn check_length(field: &str, text: &str, limit: usize) -> Result<()> {
    match text.len() {
        size if size > limit => {
            Err(Error::invalid(field, format_args!("{size} bytes is over the limit of {limit}")))
        }
        _ => Ok(()),
    }
}

/// `None` if `text` is empty, which is how a request omits a field.
pub fn to_non_empty(text: &str) -> Option<&str> {
    (!text.is_empty()).then_some(text)
}

/// Truncates `text` to at most `limit` bytes.
pub fn truncate_text(text: &str, limit: usize) -> String {
    text[..text.floor_char_boundary(limit)].to_owned()
}

/// The candidate that `name` is most probably a misspelling of. Case, `-` and `_` are ignored. A
/// candidate is similar if it is within a small edit distance, or if one name contains the other.
pub fn find_similar<'a>(
    name: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    /// A shorter name is contained in too many unrelated names.
    const MIN_CONTAINED_BYTES: usize = 3;
    let name = normalize_name(name);
    let measure_distance = |candidate: &'a str| {
        let normalized_candidate = normalize_name(candidate);
        let shorter_length = name.len().min(normalized_candidate.len());
        let distance = strsim::osa_distance(&name, &normalized_candidate);
        let is_contained = shorter_length >= MIN_CONTAINED_BYTES
            && (name.contains(&normalized_candidate) || normalized_candidate.contains(&name));
        (distance <= (shorter_length / 4).min(2) || is_contained).then_some((distance, candidate))
    };
    candidates.into_iter().filter_map(measure_distance).min().map(|(_, candidate)| candidate)
}

/// The end of an error message that names the nearest candidate. Empty if none is similar.
pub fn format_suggestion<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    let suggestion = find_similar(name, candidates);
    suggestion.map(|suggestion| format!("; did you mean {suggestion:?}?")).unwrap_or_default()
}

/// Whether two names differ only as a typing error would make them: in case, in `-` and `_`, or by
/// one letter that is missing or transposed. This is stricter than [`find_similar`], so that
/// `team-a` and `team-b`, or `acme` and `acme-eu`, count as different names.
pub fn is_misspelling(name: &str, other: &str) -> bool {
    const MIN_LETTERS: usize = 4;
    let (normalized_name, normalized_other) = (normalize_name(name), normalize_name(other));
    let get_digits = |name: &str| name.replace(|c: char| !c.is_ascii_digit(), "");
    let has_typo = normalized_name.len().min(normalized_other.len()) >= MIN_LETTERS
        && strsim::osa_distance(&normalized_name, &normalized_other) == 1
        && strsim::hamming(&normalized_name, &normalized_other) != Ok(1)
        && name.split(['-', '_']).count() == other.split(['-', '_']).count()
        && get_digits(&normalized_name) == get_digits(&normalized_other);
    name != other && (normalized_name == normalized_other || has_typo)
}

/// Whether two names differ at most in case, `-` and `_`.
pub fn is_same_ignoring_style(name: &str, other: &str) -> bool {
    normalize_name(name) == normalize_name(other)
}

fn normalize_name(name: &str) -> String {
    name.replace(['-', '_'], "").to_lowercase()
}

fn check_identifier(field: &str, text: &str, limit: usize, punctuation: &str) -> Result<()> {
    check_length(field, text, limit)?;
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || punctuation.contains(c);
    if text.is_empty() || !text.chars().all(is_allowed) {
        let message =
            format!("{text:?} must be one or more letters, digits or any of {punctuation}");
        return Err(Error::invalid(field, message));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn is_misspelling_distinguishes_typos_from_related_names() {
        for other in ["Acme", "ac-me", "amce", "accme"] {
            assert!(is_misspelling("acme", other), "{other}");
        }
        for (name, other) in [
            ("acme", "acme"),
            ("acme", "acme-eu"),
            ("acme", "acme-b"),
            ("team-a", "team-b"),
            ("tenant1", "tenant12"),
        ] {
            assert!(!is_misspelling(name, other), "{name} {other}");
        }
    }

    #[test]
    fn find_similar_returns_the_nearest_plausible_name() {
        let candidates = ["drop-table", "drop_tables", "acme", "tickets_search", "ls"];
        for (name, expected) in [
            ("drop_table", Some("drop-table")),
            ("DropTables", Some("drop_tables")),
            ("Acme", Some("acme")),
            ("amce", Some("acme")),
            ("search", Some("tickets_search")),
            ("refund", None),
            ("rm", None),
            ("tools", None),
        ] {
            assert_eq!(find_similar(name, candidates), expected, "{name}");
        }
    }
}
