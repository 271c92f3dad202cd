//! fjall's journal files. Its own parser is private, and truncates the file.
//!
//! A journal is a sequence of batches, followed by zeros if it was preallocated. Integers are
//! little-endian.
//!
//! ```text
//! batch: 1, item count u32, seqno u64, items, 3, XXH3 of the items u64, "FJL\x03"
//! item:  2, value type u8, compression u8, keyspace id u64, key length u16,
//!        value length u32, stored length u32, key, stored value
//! ```

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use bytes::Buf;
use rustix::{
    fs::{SeekFrom, seek},
    io::Errno,
};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    COMMIT_KEY, CommitRecord, FJALL_MAGIC, StoreError, build_corruption_error, classify_read_error,
};

const START_TAG: u8 = 1;
const ITEM_TAG: u8 = 2;
const END_TAG: u8 = 3;
const SECTOR_BYTES: usize = 512;
/// Far more sequence numbers than flushes and compactions can consume while one commit is prepared.
const MAX_SEQNO_GAP: u64 = 1 << 20;

pub struct Journal {
    pub path: PathBuf,
    id: u64,
    file: File,
}

pub struct Batch<'a> {
    pub seqno: u64,
    pub items: Vec<Item<'a>>,
    /// `None` in formats 1 to 3.
    pub record: Option<CommitRecord>,
    pub start: usize,
    pub end: usize,
}

pub struct Item<'a> {
    pub keyspace_id: u64,
    pub key: &'a [u8],
    pub is_tombstone: bool,
    is_compressed: bool,
    value_length: usize,
    stored_value: &'a [u8],
}

/// Opens the journals in `store_path`, oldest first.
pub fn open_journals(store_path: &Path) -> Result<Vec<Journal>, StoreError> {
    let mut journals = Vec::new();
    for entry in fs::read_dir(store_path).map_err(|error| classify_read_error(store_path, error))? {
        let path = entry.map_err(|error| classify_read_error(store_path, error))?.path();
        let id =
            path.file_name().and_then(|name| name.to_str()?.strip_suffix(".jnl")?.parse().ok());
        let Some(id) = id else { continue };
        match File::open(&path) {
            Ok(file) => journals.push(Journal { path, id, file }),
            // An open store deletes the journals that it has flushed.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(classify_read_error(&path, error)),
        }
    }
    journals.sort_by_key(|journal| journal.id);
    Ok(journals)
}

/// Deletes all journals but the last, and truncates that one. The store must be closed, and its
/// tables must contain every commit.
pub fn empty_journals(store_path: &Path) -> Result<(), StoreError> {
    let mut journals = open_journals(store_path)?;
    let Some(active_journal) = journals.pop() else { return Ok(()) };
    let empty_files = || {
        journals.iter().try_for_each(|journal| fs::remove_file(&journal.path))?;
        File::create(&active_journal.path)?.sync_all()
    };
    empty_files().map_err(|error| classify_read_error(store_path, error))
}

impl Journal {
    pub fn get_previous_path(&self) -> Option<PathBuf> {
        self.id.checked_sub(1).map(|id| self.path.with_file_name(format!("{id}.jnl")))
    }

    pub fn build_corrupt_commit_error(&self, offset: usize) -> StoreError {
        build_corruption_error(&self.path, format!("the commit at byte {offset} is corrupt"))
    }

    /// The length of the file without its final hole, which is up to 64 MiB of preallocated space.
    pub fn count_written_bytes(&self) -> Result<u64, StoreError> {
        let mut length = 0;
        loop {
            let hole_offset = match seek(&self.file, SeekFrom::Data(length)) {
                Err(Errno::NXIO) => return Ok(length),
                start => start.and_then(|start| seek(&self.file, SeekFrom::Hole(start))),
            };
            length = hole_offset.map_err(|error| classify_read_error(&self.path, error.into()))?;
        }
    }

    pub fn read_bytes(&self) -> Result<Vec<u8>, StoreError> {
        let mut bytes = vec![0; self.count_written_bytes()? as usize];
        let read_result = self.file.read_exact_at(&mut bytes, 0);
        read_result.map(|()| bytes).map_err(|error| classify_read_error(&self.path, error))
    }
}

impl Batch<'_> {
    /// Whether `seqno` is plausible after `previous_seqno`. With a corrupt one, fjall would skip the
    /// batch as already flushed, or let it hide later writes.
    pub fn is_valid_after(&self, previous_seqno: Option<u64>) -> bool {
        let is_in_bounds = |record: CommitRecord| {
            self.seqno.checked_sub(record.min_seqno).is_some_and(|gap| gap < MAX_SEQNO_GAP)
        };
        Some(self.seqno) > previous_seqno && self.record.is_none_or(is_in_bounds)
    }
}

impl Item<'_> {
    pub fn decode_value(&self) -> Option<Vec<u8>> {
        match self.is_compressed {
            true => lz4_flex::block::decompress(self.stored_value, self.value_length).ok(),
            false => Some(self.stored_value.to_vec()),
        }
    }
}

fn parse_item<'a>(rest: &mut &'a [u8]) -> Option<Item<'a>> {
    let mut header = rest.split_off(..21)?.strip_prefix(&[ITEM_TAG])?;
    let (is_tombstone, is_compressed) = (header.get_u8() != 0, header.get_u8() != 0);
    let (keyspace_id, key_length) = (header.get_u64_le(), header.get_u16_le().into());
    let (value_length, stored_length) =
        (header.get_u32_le() as usize, header.get_u32_le() as usize);
    let (key, stored_value) = (rest.split_off(..key_length)?, rest.split_off(..stored_length)?);
    Some(Item { keyspace_id, key, is_tombstone, is_compressed, value_length, stored_value })
}

/// Parses the batch at `start`, if it is complete and its checksum matches.
pub fn parse_batch(bytes: &[u8], start: usize) -> Option<Batch<'_>> {
    let mut rest = bytes.get(start..)?.strip_prefix(&[START_TAG])?;
    let (item_count, seqno) = (rest.try_get_u32_le().ok()?, rest.try_get_u64_le().ok()?);
    let body = rest;
    let items = (0..item_count).map(|_| parse_item(&mut rest)).collect::<Option<Vec<_>>>()?;
    let body = &body[..body.len() - rest.len()];
    rest = rest.strip_prefix(&[END_TAG])?;
    let checksum = rest.try_get_u64_le().ok()?;
    let end = bytes.len() - rest.strip_prefix(FJALL_MAGIC)?.len();
    let record = items.last().filter(|item| item.key == COMMIT_KEY);
    let record = record.and_then(|item| CommitRecord::decode(item.stored_value));
    (xxh3_64(body) == checksum).then_some(Batch { seqno, items, record, start, end })
}

/// Finds the first intact batch that starts at or after `offset`.
pub fn find_batch(bytes: &[u8], offset: usize) -> Option<Batch<'_>> {
    memchr::memchr_iter(START_TAG, bytes.get(offset..)?)
        .find_map(|index| parse_batch(bytes, offset + index))
}

pub fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(SECTOR_BYTES).all(|sector| *sector == [0; SECTOR_BYTES][..sector.len()])
}

/// Whether the invalid last batch, at `start`, lacks its end or a whole sector, as a torn write
/// does. A batch with a flipped bit lacks neither.
pub fn has_unwritten_part(bytes: &[u8], start: usize) -> bool {
    let end = bytes.iter().rposition(|byte| *byte != 0).map_or(start, |index| index + 1);
    let (first_sector, rest) =
        bytes[start..end].split_at(start.next_multiple_of(SECTOR_BYTES).min(end) - start);
    !bytes[start..end].ends_with(FJALL_MAGIC)
        || !first_sector.is_empty() && is_zero(first_sector)
        || rest.chunks(SECTOR_BYTES).any(is_zero)
}
