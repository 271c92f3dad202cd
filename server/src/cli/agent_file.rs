//! Reads the agent files that a command names.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, ensure};
use runlog_sdk::limits::MAX_INLINE_BYTES;

pub fn read_agent_file(path: &Path) -> Result<String> {
    let read_contents = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_INLINE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= MAX_INLINE_BYTES, "over the limit of {MAX_INLINE_BYTES} bytes");
        ensure!(!bytes.is_empty(), "the file is empty");
        String::from_utf8(bytes).context("not UTF-8 text")
    };
    read_contents().with_context(|| path.display().to_string())
}

/// Returns the contents of the file `agent`, or `None` if `agent` is the name of a stored agent.
pub fn read_definition(agent: &str) -> Result<Option<String>> {
    Some(Path::new(agent)).filter(|path| is_agent_file_path(path)).map(read_agent_file).transpose()
}

/// A mistyped path must be reported as a missing file. A bare name is never treated as a path.
fn is_agent_file_path(agent: &Path) -> bool {
    match agent.extension().map(|extension| extension.to_ascii_lowercase()) {
        _ if agent.components().count() > 1 => true,
        Some(extension) => {
            extension == "yaml" || extension == "yml" || extension == "json" || agent.is_file()
        }
        None => false,
    }
}
