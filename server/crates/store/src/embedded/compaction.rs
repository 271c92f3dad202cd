//! Rewrites the embedded store, so that its files contain no deleted data.

use std::{fs, path::Path};

use fjall::PersistMode;
use runlog_common::kv::StoreError;

use super::{
    database::{EmbeddedDatabase, open_database, to_unavailable_error},
    directory::{self, NEW_STORE_DIRECTORY, OLD_STORE_DIRECTORY, STORE_DIRECTORY, map_io_error},
};

pub fn compact_store(directory: &Path) -> Result<(), StoreError> {
    let _lock = directory::lock_directory(directory)?;
    let copy_result =
        copy_rows(&directory::open_store(directory)?, &directory.join(NEW_STORE_DIRECTORY));
    let swap_stores = || {
        if copy_result.is_ok() {
            fs::rename(directory.join(STORE_DIRECTORY), directory.join(OLD_STORE_DIRECTORY))?;
            directory::finish_swap(directory)?;
        }
        directory::remove_unused_stores(directory)
    };
    swap_stores().map_err(map_io_error(directory))?;
    copy_result
}

/// The commit record is one of the rows, so the copy has the same last commit.
fn copy_rows(source: &EmbeddedDatabase, target: &Path) -> Result<(), StoreError> {
    let (database, keys) = open_database(target)?;
    let mut ingestion = keys.start_ingestion().map_err(to_unavailable_error)?;
    for row in source.keyspace.iter() {
        let (key, value) = row.into_inner().map_err(|error| source.diagnose_any_key(error))?;
        ingestion.write(key, value).map_err(to_unavailable_error)?;
    }
    ingestion.finish().map_err(to_unavailable_error)?;
    source.copy_version_to(&database).map_err(to_unavailable_error)?;
    database.persist(PersistMode::SyncAll).map_err(to_unavailable_error)
}
