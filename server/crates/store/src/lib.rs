//! The two implementations of [`Store`]: the embedded store and FoundationDB.

pub mod conflicts;
mod embedded;
#[cfg(feature = "fdb")]
mod fdb;
pub mod watchers;

use std::{path::Path, sync::Arc};

pub use embedded::integrity::salvage::{SalvageReport, SalvageScope};
use runlog_common::kv::{Store, StoreError};

/// Opens the embedded store in `directory`, creating it if necessary. Blocks.
pub fn open_embedded(directory: &Path) -> Result<Arc<dyn Store>, StoreError> {
    Ok(Arc::new(embedded::EmbeddedStore::open(directory)?))
}

/// Removes deleted and overwritten data from the files in `directory`. Blocks.
pub fn compact_embedded(directory: &Path) -> Result<(), StoreError> {
    embedded::compaction::compact_store(directory)
}

/// Whether `directory` has, or once had, an embedded store.
pub fn is_data_directory(directory: &Path) -> bool {
    directory.join(embedded::directory::STORE_DIRECTORY).exists()
        || embedded::integrity::acknowledged::build_file_path(directory).exists()
}

/// Copies the intact rows of the embedded store in `source` to a new one in `target`. Blocks.
pub fn salvage_embedded(
    source: &Path,
    target: &Path,
    scope: SalvageScope,
) -> Result<SalvageReport, StoreError> {
    embedded::integrity::salvage::salvage_store(source, target, scope)
}

/// Uses the keys under `prefix` in a FoundationDB cluster. It connects at the first transaction.
pub fn open_fdb(cluster_file: &Path, prefix: &str) -> Result<Arc<dyn Store>, StoreError> {
    #[cfg(feature = "fdb")]
    return Ok(Arc::new(fdb::FdbStore::open(cluster_file, prefix)?));
    #[cfg(not(feature = "fdb"))]
    Err(StoreError::Unavailable(format!(
        "cannot open {prefix:?} in {}: this runlog was built without `--features fdb`",
        cluster_file.display()
    )))
}

/// Stops FoundationDB's client thread. Call it once, just before the process exits.
pub fn shut_down() {
    #[cfg(feature = "fdb")]
    fdb::stop_network();
}
