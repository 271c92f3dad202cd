//! Read-only checks of the embedded store's files, before fjall opens them.
//!
//! fjall's recovery deletes data that it cannot parse: it truncates a journal at the first
//! undecodable byte, and removes a keyspace whose manifest is missing. So every commit includes its
//! number, a separate file stores the last acknowledged number, and this module requires the tables
//! and journals together to contain every commit up to that number.

pub mod acknowledged;
pub mod journal;
pub mod salvage;
pub mod tables;

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use bytes::Buf;
use runlog_common::kv::StoreError;

use self::journal::Journal;

/// The fjall keyspace that contains all keys.
pub const KEYSPACE_NAME: &str = "keys";
/// Sorts after every tuple, so no scan of the engine's keys includes it.
pub const COMMIT_KEY: &[u8] = b"\xff\xff\xff\xffcommit";
/// The content of fjall's `version` file, and the last bytes of each batch in a journal.
const FJALL_MAGIC: &[u8] = b"FJL\x03";

/// The value that each commit writes to [`COMMIT_KEY`].
#[derive(Clone, Copy)]
pub struct CommitRecord {
    /// Commits are numbered from 1, without gaps.
    pub number: u64,
    /// A lower bound on the batch's sequence number, which fjall's checksum does not cover.
    pub min_seqno: u64,
}

impl CommitRecord {
    pub fn encode(self) -> Vec<u8> {
        [self.number.to_le_bytes(), self.min_seqno.to_le_bytes()].concat()
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        Some(Self { number: bytes.try_get_u64_le().ok()?, min_seqno: bytes.try_get_u64_le().ok()? })
    }
}

/// The state of a store that has every acknowledged commit.
pub struct IntactStore {
    /// 0 for a store without commit records: a new one, or one of formats 1 to 3.
    pub last_commit: u64,
    /// A journal that ends in a partial commit, and its length without that commit.
    pub torn_journal: Option<(PathBuf, u64)>,
}

pub fn build_corruption_error(path: &Path, cause: impl ToString) -> StoreError {
    StoreError::Corrupt { path: path.into(), cause: cause.to_string() }
}

/// Distinguishes corruption from errors that are unrelated to the file's content, such as a missing
/// permission.
pub fn classify_read_error(path: &Path, error: io::Error) -> StoreError {
    match error.kind() {
        io::ErrorKind::NotFound => build_corruption_error(path, "the file is missing"),
        io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidInput => {
            build_corruption_error(path, "the file is truncated")
        }
        _ if rustix::io::Errno::from_io_error(&error) == Some(rustix::io::Errno::IO) => {
            build_corruption_error(path, error)
        }
        _ => StoreError::Unavailable(format!("{}: {error}", path.display())),
    }
}

/// Checks fjall's directory `store_path`. It reads the journals, the manifests and each table's
/// metadata. A table's other blocks have checksums, which are compared when the block is read.
pub fn check_store(
    store_path: &Path,
    acknowledged_commit: Option<u64>,
) -> Result<IntactStore, StoreError> {
    let version_path = store_path.join("version");
    if fs::read(&version_path).map_err(|error| classify_read_error(&version_path, error))?
        != FJALL_MAGIC
    {
        return Err(build_corruption_error(
            &version_path,
            "the file does not name fjall's format 3",
        ));
    }
    let mut flushed_commit = 0;
    for (keyspace_id, name) in tables::read_keyspace_names(store_path)? {
        for entry in tables::read_manifest(store_path, keyspace_id)? {
            if name != KEYSPACE_NAME {
                tables::check_checksum(&entry.path, entry.checksum)?;
            }
            flushed_commit = flushed_commit.max(tables::read_last_commit(&entry.open()?)?);
        }
    }
    check_journals(
        store_path,
        journal::open_journals(store_path)?,
        flushed_commit,
        acknowledged_commit,
    )
}

/// Checks the journals of a store that is open. No commit may be in progress.
pub fn check_open_journals(
    store_path: &Path,
    keyspace: &fjall::Keyspace,
    acknowledged_commit: u64,
) -> Result<(), StoreError> {
    // Open the journals first, since fjall deletes a journal once the tables contain its commits.
    let journals = journal::open_journals(store_path)?;
    let flushed_commit = find_flushed_commit(keyspace)?;
    check_journals(store_path, journals, flushed_commit, Some(acknowledged_commit)).map(drop)
}

/// The last commit that the tables of an open store contain.
pub fn find_flushed_commit(keyspace: &fjall::Keyspace) -> Result<u64, StoreError> {
    let mut flushed_commit = 0;
    for table in tables::list_tables(keyspace) {
        flushed_commit = flushed_commit.max(tables::read_last_commit(&table)?);
    }
    Ok(flushed_commit)
}

/// The tables contain the commits up to `flushed_commit`, and the journals must contain the rest.
fn check_journals(
    store_path: &Path,
    journals: Vec<Journal>,
    flushed_commit: u64,
    acknowledged_commit: Option<u64>,
) -> Result<IntactStore, StoreError> {
    let Some(active_journal) = journals.last() else {
        return Err(build_corruption_error(
            &store_path.join("*.jnl"),
            "every journal file is missing",
        ));
    };
    let mut intact_store = IntactStore { last_commit: flushed_commit, torn_journal: None };
    let mut last_seqno = None;
    for journal in &journals {
        let (bytes, mut offset) = (journal.read_bytes()?, 0);
        while let Some(batch) =
            journal::parse_batch(&bytes, offset).filter(|batch| batch.is_valid_after(last_seqno))
        {
            let commit_number = batch.record.map_or(0, |record| record.number);
            if commit_number > intact_store.last_commit + 1 {
                let range =
                    format!("commits {} to {}", intact_store.last_commit + 1, commit_number - 1);
                return Err(match journal.get_previous_path().filter(|_| offset == 0) {
                    Some(previous_path) => build_corruption_error(
                        &previous_path,
                        format!("the file is missing or truncated, and no table holds {range}"),
                    ),
                    None => build_corruption_error(
                        &journal.path,
                        format!("{range} are neither before byte {offset} nor in a table"),
                    ),
                });
            }
            intact_store.last_commit = intact_store.last_commit.max(commit_number);
            (offset, last_seqno) = (batch.end, Some(batch.seqno));
        }
        if journal::is_zero(&bytes[offset..]) {
            continue;
        }
        // A commit is synced before the next is written, so only the very last can be torn.
        let may_be_torn = journal.path == active_journal.path
            && journal::find_batch(&bytes, offset + 1).is_none()
            && (acknowledged_commit.is_some() || journal::has_unwritten_part(&bytes, offset));
        if !may_be_torn {
            return Err(journal.build_corrupt_commit_error(offset));
        }
        intact_store.torn_journal = Some((journal.path.clone(), offset as u64));
    }
    match acknowledged_commit {
        Some(acknowledged_commit) if acknowledged_commit > intact_store.last_commit => {
            let cause = format!(
                "commit {acknowledged_commit} was acknowledged, but the last intact commit is {}: \
                 the end of this file is corrupt or truncated, or the next journal is missing",
                intact_store.last_commit
            );
            Err(build_corruption_error(&active_journal.path, cause))
        }
        _ => Ok(intact_store),
    }
}
