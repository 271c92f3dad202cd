//! The limit on the open files of this process.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Each model call and each client uses a socket, and the usual soft limit is only 1,024 files.
pub fn raise_open_file_limit() {
    const TARGET_LIMIT: u64 = 65_536;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let target_limit = TARGET_LIMIT.min(maximum.unwrap_or(u64::MAX));
    let current = current.map(|current| current.max(target_limit));
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current, maximum }) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
}
