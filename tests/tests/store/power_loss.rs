//! After a power loss, the store opens with every acknowledged commit.
//!
//! A synced write is intact. Each sector that was written since is absent, present or arbitrary,
//! and a file that grew may have any length from its synced one on.

use std::path::Path;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use runlog_common::kv::Row;

use super::{
    build_set, commit_writes,
    corruption::read_released_image,
    get_value,
    image::{
        ACKNOWLEDGED_FILE, DirectoryImage, FileImage, SECTOR_BYTES, Workload, find_commit_ends,
        read_all_rows,
    },
};

const JOURNAL_FILE: &str = "store/0.jnl";
/// Sets the number of trials for each commit in `a_torn_commit_is_dropped`.
const TRIAL_COUNT_VARIABLE: &str = "RUNLOG_POWER_LOSS_TRIALS";

/// Damages the part of `journal` that follows `synced_length`.
fn tear_journal(
    journal: &mut FileImage,
    synced_length: usize,
    has_garbage: bool,
    rng: &mut StdRng,
) {
    let mut start = synced_length;
    while start < journal.data.len() {
        let end = (start + 1).next_multiple_of(SECTOR_BYTES).min(journal.data.len());
        match rng.random_range(0..6) {
            0 => journal.data[start..end].fill(0),
            1 if has_garbage => rng.fill(&mut journal.data[start..end]),
            _ => {}
        }
        start = end;
    }
    if rng.random_ratio(1, 3) {
        journal.data.truncate(rng.random_range(synced_length..=journal.data.len()));
    }
    journal.length = if rng.random() { 64 << 20 } else { journal.data.len() as u64 };
}

/// Adds the files of a flush that has not yet replaced its keyspace's `current`.
fn add_partial_flush(image: &mut DirectoryImage) {
    image.set_file("store/keyspaces/1/tables/9", *b"LSM");
    image.set_file("store/keyspaces/1/v9", []);
    image.set_file("store/keyspaces/1/.tmpAbc123", [9]);
}

/// Opens `image`, and asserts that the store accepts and persists a commit. Returns the rows from
/// before that commit.
async fn recover_rows(image: &DirectoryImage) -> Vec<Row> {
    let directory = image.write_temporary();
    let store = runlog_store::open_embedded(directory.path()).unwrap();
    let rows = read_all_rows(&store).await.unwrap();
    commit_writes(&store, build_set("~later", "")).await;
    drop(store);
    let store = runlog_store::open_embedded(directory.path()).unwrap();
    assert!(
        get_value(&store, "~later").await.is_some() && read_all_rows(&store).await.unwrap() == rows
    );
    rows
}

#[tokio::test]
async fn a_torn_commit_is_dropped() {
    let trial_count = std::env::var(TRIAL_COUNT_VARIABLE).map_or(3, |text| text.parse().unwrap());
    let (directory, mut workload) = (tempfile::tempdir().unwrap(), Workload::new());
    workload.run_commits(&runlog_store::open_embedded(directory.path()).unwrap(), 20).await;
    runlog_store::compact_embedded(directory.path()).unwrap();
    let store = runlog_store::open_embedded(directory.path()).unwrap();
    let mut history =
        vec![(DirectoryImage::read_open_store(directory.path()), workload.get_rows())];
    for _ in 0..20 {
        workload.run_commits(&store, 1).await;
        history.push((DirectoryImage::read_open_store(directory.path()), workload.get_rows()));
    }

    let (mut rng, mut dropped_count) = (StdRng::seed_from_u64(1), 0);
    for index in (1..history.len()).flat_map(|index| std::iter::repeat_n(index, trial_count)) {
        let ((synced_image, acknowledged_rows), (written_image, later_rows)) =
            (&history[index - 1], &history[index]);
        let mut image = written_image.clone();
        // Commits do not sync this file, so it may be of any earlier commit, or torn.
        let earlier_image = &history[rng.random_range(0..index)].0;
        let file = image.get_file(ACKNOWLEDGED_FILE);
        *file = earlier_image.0[Path::new(ACKNOWLEDGED_FILE)].clone();
        let is_torn = rng.random_ratio(1, 5);
        if is_torn {
            file.data[8..].fill(0);
        }
        let synced_length = synced_image.0[Path::new(JOURNAL_FILE)].data.len();
        tear_journal(image.get_file(JOURNAL_FILE), synced_length, !is_torn, &mut rng);
        if rng.random_ratio(1, 4) {
            add_partial_flush(&mut image);
        }
        let rows = recover_rows(&image).await;
        assert!(rows == *acknowledged_rows || rows == *later_rows, "commit {index}");
        dropped_count += usize::from(rows == *acknowledged_rows);
    }
    println!("{dropped_count} of {} unacknowledged commits were dropped", 20 * trial_count);
    assert!(dropped_count > 0);
}

#[tokio::test]
async fn a_torn_commit_of_a_released_store_is_dropped() {
    let released_image = read_released_image(3);
    let expected = recover_rows(&released_image).await;
    let journal = &released_image.0[Path::new(JOURNAL_FILE)].data;
    let commit_ends = find_commit_ends(journal);
    let longest_commit = commit_ends.windows(2).max_by_key(|ends| ends[1] - ends[0]).unwrap();
    let mut torn_commit = journal[longest_commit[0]..longest_commit[1]].to_vec();
    // One whole sector in the middle is unwritten, which fjall reports as `ChecksumMismatch`.
    let sector_start = (journal.len() + torn_commit.len() / 2) / SECTOR_BYTES * SECTOR_BYTES;
    torn_commit[sector_start - journal.len()..][..SECTOR_BYTES].fill(0);
    let mut image = released_image.clone();
    image.set_file(JOURNAL_FILE, [&journal[..], &torn_commit].concat());
    assert!(recover_rows(&image).await == expected);
}

#[tokio::test]
async fn interrupted_creation_is_restarted() {
    let directory = tempfile::tempdir().unwrap();
    drop(runlog_store::open_embedded(directory.path()).unwrap());
    let mut created_image = DirectoryImage::read(directory.path());
    created_image.0.remove(Path::new(ACKNOWLEDGED_FILE));
    for file_count in 0..=created_image.0.len() {
        let mut image =
            DirectoryImage(created_image.0.clone().into_iter().take(file_count).collect());
        image.set_file("creating", []);
        assert_eq!(recover_rows(&image).await, []);
    }
}

#[tokio::test]
async fn an_interrupted_compaction_loses_nothing() {
    let (directory, mut workload) = (tempfile::tempdir().unwrap(), Workload::new());
    workload.run_commits(&runlog_store::open_embedded(directory.path()).unwrap(), 10).await;
    let original_image = DirectoryImage::read(directory.path());
    runlog_store::compact_embedded(directory.path()).unwrap();
    let compacted_image = DirectoryImage::read(directory.path());
    let rename_store = |image: &DirectoryImage, name: &str| {
        let rename = |path: &Path| match path.strip_prefix("store") {
            Ok(relative_path) => Path::new(name).join(relative_path),
            Err(_) => path.to_owned(),
        };
        image.0.iter().map(|(path, file)| (rename(path), file.clone())).collect::<Vec<_>>()
    };
    for (old_name, new_name) in
        [("store", "store.new"), ("store.old", "store.new"), ("store.old", "store")]
    {
        let files =
            [rename_store(&original_image, old_name), rename_store(&compacted_image, new_name)]
                .concat();
        assert!(
            recover_rows(&DirectoryImage(files.into_iter().collect())).await == workload.get_rows()
        );
    }
}
