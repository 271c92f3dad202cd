//! Reads the manifests and table files of fjall's keyspaces, without opening the keyspaces.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Cursor},
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Buf;
use lsm_tree::{AbstractTree, Cache, Checksum, Slice, Table};
use runlog_common::kv::KeyRange;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use super::{
    COMMIT_KEY, CommitRecord, KEYSPACE_NAME, StoreError, build_corruption_error,
    classify_read_error,
};

/// The keyspace in which fjall lists the others.
const META_KEYSPACE_ID: u64 = 0;
const CHECKSUM_MISMATCH: &str = "the file's checksum does not match its content";

/// A table file that a manifest lists.
pub struct ManifestEntry {
    pub path: PathBuf,
    pub checksum: Checksum,
    level: u8,
}

pub fn build_keyspace_path(store_path: &Path, keyspace_id: u64) -> PathBuf {
    store_path.join("keyspaces").join(keyspace_id.to_string())
}

fn classify_table_error(path: &Path, error: lsm_tree::Error) -> StoreError {
    match error {
        lsm_tree::Error::Io(error) => classify_read_error(path, error),
        _ => build_corruption_error(path, "the table is corrupt or truncated"),
    }
}

impl ManifestEntry {
    /// Reads the same blocks as fjall does when it opens the table at this level.
    pub fn open(&self) -> Result<Table, StoreError> {
        let (path, cache) = (self.path.clone(), Arc::new(Cache::with_capacity_bytes(0)));
        let (pin_filter, pin_index) = (self.level < 1, self.level < 2);
        Table::recover(path, self.checksum, 0, 0, cache, None, pin_filter, pin_index)
            .map_err(|error| classify_table_error(&self.path, error))
    }
}

/// Lists a keyspace's tables. `current` names the manifest and has its checksum, which fjall ignores.
pub fn read_manifest(
    store_path: &Path,
    keyspace_id: u64,
) -> Result<Vec<ManifestEntry>, StoreError> {
    let directory = build_keyspace_path(store_path, keyspace_id);
    let current_path = directory.join("current");
    let pointer =
        fs::read(&current_path).map_err(|error| classify_read_error(&current_path, error))?;
    let Some(mut pointer) = pointer.get(..24) else {
        return Err(build_corruption_error(&current_path, "the file is truncated"));
    };
    let path = directory.join(format!("v{}", pointer.get_u64_le()));
    let build_mismatch_error = |cause| {
        build_corruption_error(&path, format!("{cause}, or {} is corrupt", current_path.display()))
    };
    let manifest = fs::read(&path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => build_mismatch_error("the file is missing"),
        _ => classify_read_error(&path, error),
    })?;
    if xxh3_128(&manifest) != pointer.get_u128_le() {
        return Err(build_mismatch_error(CHECKSUM_MISMATCH));
    }
    parse_manifest(&manifest, &directory.join("tables"))
        .ok_or_else(|| build_corruption_error(&path, "the manifest has an unknown format"))
}

fn parse_manifest(manifest: &[u8], tables_directory: &Path) -> Option<Vec<ManifestEntry>> {
    let archive = sfa::Reader::from_reader(&mut Cursor::new(manifest)).ok()?;
    let mut rest = manifest.get(archive.toc().section(b"tables")?.pos() as usize..)?;
    let mut entries = Vec::new();
    for level in 0..rest.try_get_u8().ok()? {
        for _run in 0..rest.try_get_u8().ok()? {
            for _table in 0..rest.try_get_u32_le().ok()? {
                // The id, the type of checksum, the checksum and a base sequence number.
                let mut fields = rest.split_off(..8 + 1 + 16 + 8)?;
                let (id, _) = (fields.get_u64_le(), fields.get_u8());
                let checksum = Checksum::from_raw(fields.get_u128_le());
                entries.push(ManifestEntry {
                    path: tables_directory.join(id.to_string()),
                    checksum,
                    level,
                });
            }
        }
    }
    Some(entries)
}

/// Maps the id of each keyspace to its name.
pub fn read_keyspace_names(store_path: &Path) -> Result<BTreeMap<u64, String>, StoreError> {
    let mut names = BTreeMap::new();
    for entry in read_manifest(store_path, META_KEYSPACE_ID)? {
        check_checksum(&entry.path, entry.checksum)?;
        for row in entry.open()?.iter() {
            let row = row.map_err(|error| classify_table_error(&entry.path, error))?;
            if let Some(Ok(id)) = row.key.user_key.strip_prefix(b"n").map(<[u8; 8]>::try_from) {
                names.insert(u64::from_be_bytes(id), String::from_utf8_lossy(&row.value).into());
            }
        }
    }
    if !names.values().any(|name| name == KEYSPACE_NAME) {
        let cause = format!("the keyspace {KEYSPACE_NAME:?} is not listed");
        return Err(build_corruption_error(
            &build_keyspace_path(store_path, META_KEYSPACE_ID),
            cause,
        ));
    }
    Ok(names)
}

/// The tables of an open keyspace. Their files are not deleted while the result exists.
pub fn list_tables(keyspace: &fjall::Keyspace) -> Vec<Table> {
    keyspace.tree.current_version().iter_tables().cloned().collect()
}

/// The number in the table's newest commit record, or 0 if it has none.
pub fn read_last_commit(table: &Table) -> Result<u64, StoreError> {
    if !table.metadata.key_range.contains_key(COMMIT_KEY) {
        return Ok(0);
    }
    let key = Slice::from(COMMIT_KEY);
    let row = table.range(key.clone()..=key).next().transpose();
    let row = row.map_err(|error| classify_table_error(&table.path, error))?;
    Ok(row.and_then(|row| CommitRecord::decode(&row.value)).map_or(0, |record| record.number))
}

/// Reads a whole table file, and compares it with the checksum from its manifest.
pub fn check_checksum(path: &Path, expected: Checksum) -> Result<(), StoreError> {
    let mut hasher = Xxh3Default::new();
    File::open(path)
        .and_then(|file| io::copy(&mut io::BufReader::with_capacity(1 << 18, file), &mut hasher))
        .map_err(|error| classify_read_error(path, error))?;
    match hasher.digest128() == expected.into_u128() {
        true => Ok(()),
        false => Err(build_corruption_error(path, CHECKSUM_MISMATCH)),
    }
}

/// Checks in full the tables that overlap `range`, in key order, up to the first failure.
pub fn check_tables(keyspace: &fjall::Keyspace, range: &KeyRange) -> Result<(), StoreError> {
    let mut tables = list_tables(keyspace);
    tables.retain(|table| {
        let key_range = &table.metadata.key_range;
        **key_range.max() >= *range.begin && **key_range.min() < *range.end
    });
    tables.sort_by_key(|table| table.metadata.key_range.min().clone());
    tables.iter().try_for_each(|table| check_checksum(&table.path, table.checksum()))
}
