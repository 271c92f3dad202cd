//! Writes zeros ahead of the end of fjall's journal.
//!
//! fjall creates a journal as a sparse file, so a commit that reaches a new block must also sync the
//! file system's metadata. That takes about as long again as the commit's own data.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path};

use super::integrity::journal;

const FILL_BYTES: usize = 256 << 10;
/// A larger commit gains less from its shorter sync than it costs to write its blocks twice.
const MAX_COMMIT_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct ZeroFill {
    /// An estimate of the zeros that commits have not yet overwritten.
    remaining_bytes: usize,
}

impl ZeroFill {
    /// Call before a commit of about `commit_bytes`, while no other is in progress.
    pub fn prepare_commit(&mut self, store_path: &Path, commit_bytes: usize) -> io::Result<()> {
        self.remaining_bytes = self.remaining_bytes.saturating_sub(commit_bytes);
        if self.remaining_bytes > 0 || commit_bytes > MAX_COMMIT_BYTES {
            return Ok(());
        }
        self.remaining_bytes = FILL_BYTES;
        let Some(journal) = journal::open_journals(store_path).map_err(io::Error::other)?.pop()
        else {
            return Ok(());
        };
        let hole_offset = journal.count_written_bytes().map_err(io::Error::other)?;
        let file = File::options().read(true).write(true).open(&journal.path)?;
        // A journal that fjall has recovered has no hole, and ends at `hole_offset`. Writing back
        // what was read changes no content, even if the file system reports a wrong offset.
        let mut bytes = vec![0; FILL_BYTES];
        let byte_count = file.read_at(&mut bytes, hole_offset)?;
        file.write_all_at(&bytes[..byte_count], hole_offset)
    }
}
