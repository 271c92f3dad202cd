//! In-memory copies of data directories, and a seeded workload whose result is known.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{Read, Write as _},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use runlog_common::kv::{Key, Row, StoreError, Write, Writes};

use super::{SharedStore, build_key, build_range, commit_writes};

pub const SECTOR_BYTES: usize = 512;
pub const ACKNOWLEDGED_FILE: &str = "acknowledged";
/// Larger than the data of any file here. The rest of a longer file is preallocated space.
const MAX_DATA_BYTES: u64 = 2 << 20;

/// A file is `data` followed by zeros, up to `length`.
#[derive(Clone, PartialEq)]
pub struct FileImage {
    pub data: Vec<u8>,
    pub length: u64,
}

impl From<Vec<u8>> for FileImage {
    fn from(data: Vec<u8>) -> Self {
        Self { length: data.len() as u64, data }
    }
}

/// The files of a directory, by relative path.
#[derive(Clone, Default, PartialEq)]
pub struct DirectoryImage(pub BTreeMap<PathBuf, FileImage>);

impl DirectoryImage {
    pub fn read(root: &Path) -> Self {
        let (mut files, mut pending_paths) = (BTreeMap::new(), vec![root.to_owned()]);
        while let Some(path) = pending_paths.pop() {
            if path.is_dir() {
                pending_paths
                    .extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
            } else if let Ok(file) = File::open(&path) {
                let (length, mut data) = (file.metadata().unwrap().len(), Vec::new());
                file.take(MAX_DATA_BYTES).read_to_end(&mut data).unwrap();
                while length > MAX_DATA_BYTES && data.ends_with(&[0; SECTOR_BYTES]) {
                    data.truncate(data.len() - SECTOR_BYTES);
                }
                files.insert(path.strip_prefix(root).unwrap().into(), FileImage { data, length });
            }
        }
        Self(files)
    }

    /// Reads an open store as `kill -9` would leave it: exactly the data that it has written.
    pub fn read_open_store(root: &Path) -> Self {
        loop {
            let image = Self::read(root);
            if image == Self::read(root) {
                return image;
            }
        }
    }

    pub fn write(&self, root: &Path) {
        for (path, FileImage { data, length }) in &self.0 {
            fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            let mut file = File::create(root.join(path)).unwrap();
            file.write_all(data).and_then(|()| file.set_len(*length)).unwrap();
        }
    }

    pub fn write_temporary(&self) -> tempfile::TempDir {
        let directory = tempfile::tempdir().unwrap();
        self.write(directory.path());
        directory
    }

    pub fn get_file(&mut self, path: impl AsRef<Path>) -> &mut FileImage {
        self.0.get_mut(path.as_ref()).unwrap()
    }

    pub fn set_file(&mut self, path: impl Into<PathBuf>, data: impl Into<Vec<u8>>) {
        self.0.insert(path.into(), data.into().into());
    }

    /// Moves the second half of journal `id` to the next file, as fjall does after 64 MB.
    pub fn rotate_journal(&mut self, id: u64) {
        let journal = self.get_file(format!("store/{id}.jnl"));
        let commit_ends = find_commit_ends(&journal.data);
        let second_half = journal.data.split_off(commit_ends[commit_ends.len() / 2]);
        self.set_file(format!("store/{}.jnl", id + 1), second_half);
    }
}

pub fn find_commit_ends(journal: &[u8]) -> Vec<usize> {
    let trailers = journal.windows(4).enumerate().filter(|(_, bytes)| bytes == b"FJL\x03");
    trailers.map(|(index, _)| index + 4).collect()
}

/// Commits that each add an event, replace a run's record, and add or delete a queue entry.
pub struct Workload {
    rng: StdRng,
    commit_count: u32,
    pub expected_rows: BTreeMap<Key, Bytes>,
}

impl Workload {
    pub fn new() -> Self {
        Self { rng: StdRng::seed_from_u64(1), commit_count: 0, expected_rows: BTreeMap::new() }
    }

    pub async fn run_commits(&mut self, store: &SharedStore, count: u32) {
        for commit_index in self.commit_count..self.commit_count + count {
            // fjall compresses journal values of 4 KiB and more.
            let length = if commit_index % 9 == 8 { 5_000 } else { self.rng.random_range(1..900) };
            let event: Bytes = (0..length).map(|_| self.rng.random_range(b'a'..b'e')).collect();
            let (run_index, queue_key) = (
                commit_index % 7,
                build_key(&format!("queue/{}", commit_index / 4 * 2 + commit_index % 2)),
            );
            let mut writes = Writes::default();
            for (key, value) in [
                (build_key(&format!("run/{run_index}/event/{commit_index:04}")), Some(event)),
                (
                    build_key(&format!("run/{run_index}/head")),
                    Some(build_key(&commit_index.to_string())),
                ),
                (queue_key, (commit_index % 4 < 2).then(Bytes::new)),
            ] {
                writes.add_write(key.clone(), value.clone().map_or(Write::Clear, Write::Set));
                match value {
                    Some(value) => self.expected_rows.insert(key, value),
                    None => self.expected_rows.remove(&key),
                };
            }
            commit_writes(store, writes).await;
        }
        self.commit_count += count;
    }

    pub fn get_rows(&self) -> Vec<Row> {
        self.expected_rows.clone().into_iter().collect()
    }
}

pub async fn read_all_rows(store: &SharedStore) -> Result<Vec<Row>, StoreError> {
    store.begin_transaction().await?.scan(&build_range("", "z"), usize::MAX).await
}

/// Asserts that opening and compacting fail with an error that names `file` and `runlog repair`,
/// and modify no file.
pub fn assert_open_fails(image: &DirectoryImage, file: &str) {
    let directory = image.write_temporary();
    let original_image = DirectoryImage::read(directory.path());
    let open_result = runlog_store::open_embedded(directory.path()).map(drop);
    for result in [open_result, runlog_store::compact_embedded(directory.path())] {
        let message = result.expect_err(file).to_string();
        assert!(message.contains(file) && message.contains("runlog repair"), "{file}: {message}");
    }
    assert!(
        DirectoryImage::read(directory.path()) == original_image,
        "{file}: the failed open changed a file"
    );
}
