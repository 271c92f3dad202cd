//! Content hashes.

use runlog_proto::ids;

/// Identifies `text` by its content. The value is part of stored keys.
pub fn hash_text(text: &str) -> String {
    ids::stable_id("", &[text], 26)
}
