//! Copies every row with a valid checksum from a corrupt data directory, which is not modified, to
//! a new one. The copy may contain partial transactions, so it is only suitable for verification
//! and export.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use lsm_tree::{
    CompressionType, InternalValue, ValueType,
    merge::Merger,
    table::{
        Block, DataBlock,
        block::{BlockType, Header, decoder::ParsedItem},
    },
};

use super::{
    COMMIT_KEY, CommitRecord, KEYSPACE_NAME, StoreError,
    acknowledged::{self, AcknowledgedCommit},
    check_store, classify_read_error, journal, tables,
};
use crate::embedded::{
    database::to_unavailable_error,
    directory::{self, STORE_DIRECTORY},
};

/// The id that fjall gives the first keyspace.
const DEFAULT_KEYSPACE_ID: u64 = 1;

type Rows = Box<dyn Iterator<Item = lsm_tree::Result<InternalValue>>>;
type RowsByKey = BTreeMap<Vec<u8>, InternalValue>;

/// Which intact commits of the journals to copy.
#[derive(Clone, Copy, PartialEq)]
pub enum SalvageScope {
    AllCommits,
    /// If the tables are intact, this gives an earlier state with whole transactions only.
    BeforeFirstGap,
}

/// The data that could not be recovered.
#[derive(Default)]
pub struct SalvageReport {
    /// Each damaged file, with the cause.
    pub damaged_files: Vec<(PathBuf, String)>,
    /// Acknowledged commits that are in no journal, and newer than every table that was read.
    pub missing_commit_count: u64,
    /// Whether every row of every acknowledged commit is known to have been read.
    pub is_complete: bool,
}

impl SalvageReport {
    /// Records a corruption error and returns `None`. Any other error is propagated.
    fn record_corruption<T>(
        &mut self,
        result: Result<T, StoreError>,
    ) -> Result<Option<T>, StoreError> {
        match result {
            Err(StoreError::Corrupt { path, cause }) => {
                if self.damaged_files.iter().all(|(recorded_path, _)| *recorded_path != path) {
                    self.damaged_files.push((path, cause));
                }
                Ok(None)
            }
            result => result.map(Some),
        }
    }
}

/// The intact data blocks of a table file. They are found without its index, which may be damaged.
struct TableBlocks {
    path: PathBuf,
    offsets: Vec<u64>,
    compression: CompressionType,
}

impl TableBlocks {
    fn scan_file(path: &Path) -> Result<Self, StoreError> {
        let bytes = fs::read(path).map_err(|error| classify_read_error(path, error))?;
        let (mut offsets, mut compression, mut next_offset) =
            (Vec::new(), CompressionType::None, 0);
        for offset in memchr::memmem::find_iter(&bytes, &lsm_tree::file::MAGIC_BYTES) {
            let Some(header) =
                parse_block_header(&bytes[offset..]).filter(|_| offset >= next_offset)
            else {
                continue;
            };
            let data_start = offset + Header::serialized_len();
            next_offset = data_start + header.data_length as usize;
            let checksum = bytes.get(data_start..next_offset).map(xxhash_rust::xxh3::xxh3_128);
            if header.block_type == BlockType::Data && checksum == Some(header.checksum.into_u128())
            {
                offsets.push(offset as u64);
                if header.data_length != header.uncompressed_length {
                    compression = CompressionType::Lz4;
                }
            }
        }
        Ok(Self { path: path.into(), offsets, compression })
    }

    /// Opens the file for each block, since a store may have more tables than a process may open.
    fn read_block(&self, offset: u64) -> lsm_tree::Result<Vec<InternalValue>> {
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(offset))?;
        let block = Block::from_reader(&mut io::BufReader::new(file), self.compression)?;
        let block = DataBlock::new(block);
        Ok(block.iter().map(|row| row.materialize(block.as_slice())).collect())
    }

    /// The number in the newest commit record. Its key sorts last, so it is in the last blocks.
    fn read_last_commit(&self) -> lsm_tree::Result<u64> {
        let mut last_commit = 0;
        for offset in self.offsets.iter().rev() {
            let rows = self.read_block(*offset)?;
            let newest_index = rows.iter().position(|row| *row.key.user_key == *COMMIT_KEY);
            let record = newest_index.and_then(|index| CommitRecord::decode(&rows[index].value));
            last_commit = record.map_or(last_commit, |record| record.number);
            if newest_index != Some(0) {
                break;
            }
        }
        Ok(last_commit)
    }

    fn into_rows(mut self) -> Rows {
        Box::new(std::mem::take(&mut self.offsets).into_iter().flat_map(move |offset| {
            match self.read_block(offset) {
                Ok(rows) => rows.into_iter().map(Ok).collect(),
                Err(error) => vec![Err(error)],
            }
        }))
    }
}

fn parse_block_header(mut bytes: &[u8]) -> Option<Header> {
    lsm_tree::coding::Decode::decode_from(&mut bytes).ok()
}

pub fn salvage_store(
    source: &Path,
    target: &Path,
    scope: SalvageScope,
) -> Result<SalvageReport, StoreError> {
    let _source_lock = directory::lock_existing(source)?;
    let (store_path, mut report) = (source.join(STORE_DIRECTORY), SalvageReport::default());
    let acknowledged_commit = report.record_corruption(AcknowledgedCommit::read(source))?;
    let is_file_missing = matches!(acknowledged_commit, Some(AcknowledgedCommit::Missing));
    let acknowledged_commit =
        acknowledged_commit.and_then(|stored_commit| stored_commit.get_commit_number());
    let names =
        report.record_corruption(tables::read_keyspace_names(&store_path))?.unwrap_or_default();
    let keyspace_id = names.into_iter().find(|(_, name)| name == KEYSPACE_NAME);
    let keyspace_id = keyspace_id.map_or(DEFAULT_KEYSPACE_ID, |(id, _)| id);

    let previous_error_count = report.damaged_files.len();
    let tables = find_table_blocks(&store_path, keyspace_id, &mut report)?;
    let are_tables_intact = report.damaged_files.len() == previous_error_count;
    let mut flushed_commit = 0;
    for table in &tables {
        flushed_commit = flushed_commit.max(table.read_last_commit().map_err(convert_table_error)?);
    }
    // Replaying a flushed commit could restore a key whose deletion is lost, so it is used only if
    // a table is corrupt.
    let skipped_commit = if are_tables_intact { flushed_commit } else { 0 };
    let selection = JournalFilter { keyspace_id, flushed_commit, skipped_commit, scope };
    let (journal_rows, commits) = read_journals(&store_path, selection, &mut report)?;
    let last_commit =
        commits.last().copied().max(acknowledged_commit).unwrap_or(0).max(flushed_commit);
    let journal_commit_count = commits.range(flushed_commit + 1..).count() as u64;
    report.missing_commit_count = last_commit - flushed_commit - journal_commit_count;
    if is_file_missing && last_commit > 0 {
        report.record_corruption::<()>(Err(acknowledged::build_missing_file_error(source)))?;
    }
    report.record_corruption(check_store(&store_path, acknowledged_commit))?;
    // Without the last commit number, completeness is known only if no file is corrupt.
    report.is_complete = match acknowledged_commit {
        Some(_) => are_tables_intact && report.missing_commit_count == 0,
        None => report.damaged_files.is_empty(),
    };

    let mut sources: Vec<Rows> = tables.into_iter().map(TableBlocks::into_rows).collect();
    sources.push(Box::new(journal_rows.into_values().map(Ok)));
    write_newest_rows(Merger::new(sources), target)?;
    Ok(report)
}

fn convert_table_error(error: lsm_tree::Error) -> StoreError {
    to_unavailable_error(error.into())
}

/// Reads the tables that the manifest lists. Without a manifest, it reads every table file.
fn find_table_blocks(
    store_path: &Path,
    keyspace_id: u64,
    report: &mut SalvageReport,
) -> Result<Vec<TableBlocks>, StoreError> {
    let mut paths = Vec::new();
    if let Some(entries) =
        report.record_corruption(tables::read_manifest(store_path, keyspace_id))?
    {
        for entry in entries {
            report.record_corruption(tables::check_checksum(&entry.path, entry.checksum))?;
            paths.push(entry.path);
        }
    } else {
        let directory = tables::build_keyspace_path(store_path, keyspace_id).join("tables");
        let list_result = fs::read_dir(&directory)
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
            .map_err(|error| classify_read_error(&directory, error));
        paths = report.record_corruption(list_result)?.unwrap_or_default();
    }
    let scan_results =
        paths.iter().map(|path| report.record_corruption(TableBlocks::scan_file(path)));
    scan_results.filter_map(Result::transpose).collect()
}

/// Which rows of the journals to copy.
struct JournalFilter {
    keyspace_id: u64,
    flushed_commit: u64,
    /// The commits up to this one are skipped.
    skipped_commit: u64,
    scope: SalvageScope,
}

/// The newest version of each selected key, and the numbers of all intact commits.
fn read_journals(
    store_path: &Path,
    JournalFilter { keyspace_id, flushed_commit, skipped_commit, scope }: JournalFilter,
    report: &mut SalvageReport,
) -> Result<(RowsByKey, BTreeSet<u64>), StoreError> {
    let (mut rows, mut commits) = (BTreeMap::new(), BTreeSet::new());
    let (mut last_commit, mut is_after_gap) = (flushed_commit, false);
    for journal in report.record_corruption(journal::open_journals(store_path))?.unwrap_or_default()
    {
        let (bytes, mut offset) =
            (report.record_corruption(journal.read_bytes())?.unwrap_or_default(), 0);
        while let Some(batch) = journal::find_batch(&bytes, offset) {
            if batch.start > offset {
                report.record_corruption::<()>(Err(journal.build_corrupt_commit_error(offset)))?;
            }
            let commit_number = batch.record.map(|record| record.number);
            let is_skipped = skipped_commit > 0 && commit_number <= Some(skipped_commit);
            let follows_gap = commit_number
                .map_or(batch.start > offset, |commit_number| commit_number > last_commit + 1);
            is_after_gap |= follows_gap && !is_skipped;
            (offset, last_commit) = (batch.end, last_commit.max(commit_number.unwrap_or(0)));
            commits.extend(commit_number);
            if is_skipped || is_after_gap && scope == SalvageScope::BeforeFirstGap {
                continue;
            }
            let seqno = batch.record.map_or(batch.seqno, |record| record.min_seqno);
            for item in batch.items.iter().filter(|item| item.keyspace_id == keyspace_id) {
                let Some(value) = item.decode_value() else { continue };
                let kind = if item.is_tombstone { ValueType::Tombstone } else { ValueType::Value };
                let row = InternalValue::from_components(item.key, value, seqno, kind);
                rows.insert(item.key.to_vec(), row);
            }
        }
    }
    Ok((rows, commits))
}

/// `rows` is sorted by key, and the versions of a key from the newest to the oldest.
fn write_newest_rows(rows: Merger<Rows>, target: &Path) -> Result<(), StoreError> {
    let _lock = directory::lock_directory(target)?;
    let database = directory::open_store(target)?;
    let mut ingestion = database.keyspace.start_ingestion().map_err(to_unavailable_error)?;
    let mut previous_key = None;
    for row in rows {
        let InternalValue { key, value } = row.map_err(convert_table_error)?;
        if previous_key.as_ref() >= Some(&key.user_key) {
            continue;
        }
        previous_key = Some(key.user_key.clone());
        if !key.is_tombstone() && *key.user_key != *COMMIT_KEY {
            ingestion.write(key.user_key, value).map_err(to_unavailable_error)?;
        }
    }
    ingestion.finish().map_err(to_unavailable_error)
}
