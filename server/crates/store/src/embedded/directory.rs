//! The embedded store's data directory: its lock, and the steps that create or open it.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io,
    os::unix::fs::DirBuilderExt,
    path::Path,
};

use runlog_common::kv::{StoreError, Writes};

use super::{
    database::{EmbeddedDatabase, flush_keyspaces, open_database, to_unavailable_error},
    integrity::{
        self,
        acknowledged::{self, AcknowledgedCommit, AcknowledgedFile},
    },
};

/// fjall's directory.
pub const STORE_DIRECTORY: &str = "store";
/// The copy that a compaction makes, and the directory that it replaces.
pub const NEW_STORE_DIRECTORY: &str = "store.new";
pub const OLD_STORE_DIRECTORY: &str = "store.old";
/// Exists while a store is being created, which distinguishes an interrupted creation from an
/// incomplete copy.
const CREATION_MARKER_FILE: &str = "creating";
const LOCK_FILE: &str = "lock";

pub fn map_io_error(path: &Path) -> impl Fn(io::Error) -> StoreError {
    move |error| StoreError::Unavailable(format!("{}: {error}", path.display()))
}

/// Holds a lock until it is dropped.
pub struct DirectoryLock(File);

impl Drop for DirectoryLock {
    /// Closing is not enough: a child process shares the file from its `fork` to its `exec`.
    fn drop(&mut self) {
        drop(self.0.unlock());
    }
}

fn try_lock(file: File, path: &Path) -> Result<DirectoryLock, StoreError> {
    match file.try_lock() {
        Ok(()) => Ok(DirectoryLock(file)),
        Err(TryLockError::WouldBlock) => Err(StoreError::Locked),
        Err(TryLockError::Error(error)) => Err(map_io_error(path)(error)),
    }
}

fn open_lock_file(directory: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(directory.join(LOCK_FILE))
}

/// Locks `directory` for this process, and creates it if it does not exist.
pub fn lock_directory(directory: &Path) -> Result<DirectoryLock, StoreError> {
    // Logs contain prompts and results, which other users of the machine should not read.
    let create_result = DirBuilder::new().recursive(true).mode(0o700).create(directory);
    let file =
        create_result.and_then(|()| open_lock_file(directory)).map_err(map_io_error(directory))?;
    try_lock(file, directory)
}

/// Locks `directory` without changing it. No process has it open if it has no lock file.
pub fn lock_existing(directory: &Path) -> Result<Option<DirectoryLock>, StoreError> {
    match File::open(directory.join(LOCK_FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        file => try_lock(file.map_err(map_io_error(directory))?, directory).map(Some),
    }
}

/// Opens the store in a locked `directory`. A corrupt store is rejected before any file is
/// modified.
pub fn open_store(directory: &Path) -> Result<EmbeddedDatabase, StoreError> {
    let (store_path, io_error) = (directory.join(STORE_DIRECTORY), map_io_error(directory));
    finish_swap(directory).map_err(&io_error)?;
    let acknowledged = AcknowledgedCommit::read(directory)?;
    let is_missing = matches!(acknowledged, AcknowledgedCommit::Missing);
    let path_exists = |name| directory.join(name).try_exists().map_err(&io_error);
    if is_missing && (!path_exists(STORE_DIRECTORY)? || path_exists(CREATION_MARKER_FILE)?) {
        return create_store(directory);
    }
    // An earlier instance can still be closing, in this process or in one that is exiting.
    lock_existing(&store_path)?;
    let intact_store = integrity::check_store(&store_path, acknowledged.get_commit_number())?;
    if is_missing && intact_store.last_commit > 0 {
        return Err(acknowledged::build_missing_file_error(directory));
    }

    if let Some((path, length)) = &intact_store.torn_journal {
        tracing::warn!(path = %path.display(), offset = length, "dropping a partly written commit");
        let journal = File::options().write(true).open(path);
        journal.and_then(|journal| journal.set_len(*length)).map_err(&io_error)?;
    }
    remove_unused_stores(directory)
        .and_then(|()| open_lock_file(&store_path))
        .map_err(&io_error)?;
    // This syncs the journal, so a commit that a killed process wrote and did not sync is on disk.
    let database = open_database(&store_path)?;
    // Formats 1 to 3 have no commit records. Their rows go to tables, which precede commit 1.
    let has_no_record = intact_store.last_commit == 0;
    if has_no_record {
        flush_keyspaces(&database.0).map_err(to_unavailable_error)?;
    }
    let file = AcknowledgedFile::open(directory, &acknowledged, intact_store.last_commit);
    let embedded_database = EmbeddedDatabase::new(store_path, database, file.map_err(&io_error)?)?;
    if has_no_record {
        embedded_database.commit_writes(&mut Writes::default())?;
    }
    Ok(embedded_database)
}

fn create_store(directory: &Path) -> Result<EmbeddedDatabase, StoreError> {
    let (store_path, io_error) = (directory.join(STORE_DIRECTORY), map_io_error(directory));
    let prepare_directory = || {
        File::create(directory.join(CREATION_MARKER_FILE))?;
        File::open(directory)?.sync_all()?;
        remove_if_present(&store_path)
    };
    prepare_directory().map_err(&io_error)?;
    let database = open_database(&store_path)?;
    let file = AcknowledgedFile::create(directory, CREATION_MARKER_FILE).map_err(&io_error)?;
    EmbeddedDatabase::new(store_path, database, file)
}

/// Completes a compaction that has renamed `store`, which it does once its copy is complete.
pub fn finish_swap(directory: &Path) -> io::Result<()> {
    let [store_path, new_path, old_path] =
        [STORE_DIRECTORY, NEW_STORE_DIRECTORY, OLD_STORE_DIRECTORY]
            .map(|name| directory.join(name));
    if old_path.try_exists()? && new_path.try_exists()? && !store_path.try_exists()? {
        fs::rename(new_path, store_path)?;
        File::open(directory)?.sync_all()?;
    }
    Ok(())
}

/// Removes the leftover directories of an interrupted compaction.
pub fn remove_unused_stores(directory: &Path) -> io::Result<()> {
    remove_if_present(&directory.join(NEW_STORE_DIRECTORY))?;
    remove_if_present(&directory.join(OLD_STORE_DIRECTORY))
}

fn remove_if_present(directory: &Path) -> io::Result<()> {
    if directory.try_exists()? { fs::remove_dir_all(directory) } else { Ok(()) }
}
