//! The file that stores the number of the last acknowledged commit.
//!
//! It is overwritten after each commit's sync and before the acknowledgement, and is synced only
//! when the store closes. So it is exact after the process is killed, and a lower bound after a
//! power loss. It is never ahead of the journal on disk.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use bytes::Buf;
use xxhash_rust::xxh3::xxh3_64;

use super::{StoreError, build_corruption_error, classify_read_error};

const FILE_NAME: &str = "acknowledged";
const FILE_BYTES: usize = 16;

pub enum AcknowledgedCommit {
    /// The directory is new, or of formats 1 to 3.
    Missing,
    /// The checksum does not match, as after a torn write.
    Unknown,
    Commit(u64),
}

pub struct AcknowledgedFile {
    file: File,
    last_commit: u64,
    is_synced: bool,
}

pub fn build_file_path(directory: &Path) -> PathBuf {
    directory.join(FILE_NAME)
}

pub fn build_missing_file_error(directory: &Path) -> StoreError {
    build_corruption_error(&build_file_path(directory), "the file is missing")
}

fn encode_commit(commit: u64) -> Vec<u8> {
    let number = commit.to_le_bytes();
    [number, xxh3_64(&number).to_le_bytes()].concat()
}

impl AcknowledgedCommit {
    pub fn read(directory: &Path) -> Result<Self, StoreError> {
        let path = build_file_path(directory);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::Missing),
            bytes => bytes.map_err(|error| classify_read_error(&path, error))?,
        };
        // No write changes the length, so a power loss cannot either.
        if bytes.len() != FILE_BYTES {
            let cause = format!("the file has {} bytes, not {FILE_BYTES}", bytes.len());
            return Err(build_corruption_error(&path, cause));
        }
        let commit = bytes.as_slice().get_u64_le();
        Ok(if bytes == encode_commit(commit) { Self::Commit(commit) } else { Self::Unknown })
    }

    pub fn get_commit_number(&self) -> Option<u64> {
        match self {
            Self::Commit(commit) => Some(*commit),
            Self::Missing | Self::Unknown => None,
        }
    }
}

impl AcknowledgedFile {
    /// Creates the file atomically, by renaming the file `temporary_name` in the same directory.
    pub fn create(directory: &Path, temporary_name: &str) -> io::Result<Self> {
        let temporary_path = directory.join(temporary_name);
        let file = File::create(&temporary_path)?;
        file.write_all_at(&encode_commit(0), 0)?;
        file.sync_all()?;
        fs::rename(temporary_path, build_file_path(directory))?;
        File::open(directory)?.sync_all()?;
        Ok(Self { file, last_commit: 0, is_synced: true })
    }

    /// Opens the file, whose content is `stored_commit`, and updates it to `last_commit`.
    pub fn open(
        directory: &Path,
        stored_commit: &AcknowledgedCommit,
        last_commit: u64,
    ) -> io::Result<Self> {
        let mut acknowledged_file = match stored_commit {
            AcknowledgedCommit::Missing => Self::create(directory, "acknowledged.new")?,
            _ => {
                let file = File::options().write(true).open(build_file_path(directory))?;
                Self { file, last_commit, is_synced: true }
            }
        };
        if stored_commit.get_commit_number() != Some(last_commit) {
            acknowledged_file.record_commit(last_commit)?;
        }
        Ok(acknowledged_file)
    }

    pub fn last_commit(&self) -> u64 {
        self.last_commit
    }

    /// The commit must be on disk already.
    pub fn record_commit(&mut self, commit: u64) -> io::Result<()> {
        (self.last_commit, self.is_synced) = (commit, false);
        self.file.write_all_at(&encode_commit(commit), 0)
    }
}

impl Drop for AcknowledgedFile {
    fn drop(&mut self) {
        if !self.is_synced
            && let Err(error) = self.file.sync_data()
        {
            tracing::warn!(%error, "cannot sync the file {FILE_NAME:?} of the data directory");
        }
    }
}
