//! A corrupted data directory fails to open, or fails the reads that the corruption affects.

use std::{collections::BTreeMap, path::Path, process::Command};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IteratorRandom};
use runlog_common::kv::{StoreError, Write, Writes};
use runlog_store::SalvageScope;

use super::{
    SharedStore, build_key, build_set, commit_writes,
    image::{
        ACKNOWLEDGED_FILE, DirectoryImage, FileImage, SECTOR_BYTES, Workload, assert_open_fails,
        find_commit_ends, read_all_rows,
    },
};

/// Sets the number of trials in `seeded_damage_never_hides_a_commit`.
const TRIAL_COUNT_VARIABLE: &str = "RUNLOG_DAMAGE_TRIALS";

/// One store's directory after a kill and after a clean stop.
struct Fixture {
    killed_image: DirectoryImage,
    stopped_image: DirectoryImage,
    workload: Workload,
}

impl Fixture {
    async fn capture_images(directory: &Path, mut workload: Workload) -> Self {
        let store = runlog_store::open_embedded(directory).unwrap();
        workload.run_commits(&store, 30).await;
        let killed_image = DirectoryImage::read_open_store(directory);
        drop(store);
        Self { killed_image, stopped_image: DirectoryImage::read(directory), workload }
    }

    /// A store that has one preallocated journal.
    async fn with_journal_only() -> Self {
        Self::capture_images(tempfile::tempdir().unwrap().path(), Workload::new()).await
    }

    /// A store whose journal was long enough to be emptied when it stopped.
    async fn with_emptied_journal() -> Self {
        let (directory, mut workload) = (tempfile::tempdir().unwrap(), Workload::new());
        let store = runlog_store::open_embedded(directory.path()).unwrap();
        workload.run_commits(&store, 30).await;
        let mut padding = vec![0; 90_000];
        for _ in 0..13 {
            StdRng::seed_from_u64(0).fill(&mut padding[..]);
            let mut writes = Writes::default();
            writes.add_write(build_key("padding"), Write::Set(padding.clone().into()));
            commit_writes(&store, writes).await;
        }
        workload.expected_rows.insert(build_key("padding"), padding.into());
        drop(store);
        let stopped_image = DirectoryImage::read(directory.path());
        assert!(stopped_image.0[Path::new("store/0.jnl")].data.is_empty());
        let store = runlog_store::open_embedded(directory.path()).unwrap();
        assert!(read_all_rows(&store).await.unwrap() == workload.get_rows());
        Self {
            killed_image: DirectoryImage::read_open_store(directory.path()),
            stopped_image,
            workload,
        }
    }

    /// A store that has a compacted table, a flushed table, a sealed journal and an active one.
    async fn with_tables() -> Self {
        let (directory, mut workload) = (tempfile::tempdir().unwrap(), Workload::new());
        workload.run_commits(&runlog_store::open_embedded(directory.path()).unwrap(), 40).await;
        runlog_store::compact_embedded(directory.path()).unwrap();
        workload.run_commits(&runlog_store::open_embedded(directory.path()).unwrap(), 40).await;
        let mut image = DirectoryImage::read(directory.path());
        image.rotate_journal(0);
        let directory = image.write_temporary();
        let store = runlog_store::open_embedded(directory.path()).unwrap();
        let is_flushed = async || (!directory.path().join("store/0.jnl").exists()).then_some(());
        runlog_tests::wait_until("the flush of the sealed journal", is_flushed).await;
        drop(store);
        let mut fixture = Self::capture_images(directory.path(), workload).await;
        fixture.killed_image.rotate_journal(1);
        fixture.stopped_image.rotate_journal(1);
        fixture
    }
}

/// Applies one fault to the file at `path`, and returns its kind.
pub fn apply_fault(image: &mut DirectoryImage, path: &Path, rng: &mut StdRng) -> &'static str {
    let file = image.get_file(path);
    let offset = rng.random_range(0..file.data.len().max(1));
    match if file.data.is_empty() { 0 } else { rng.random_range(0..10) } {
        0 => {
            image.0.remove(path);
            "deletion"
        }
        1..3 => {
            // A journal that ends between two commits has no invalid byte.
            let commit_end = find_commit_ends(&file.data).into_iter().choose(rng);
            let length = commit_end.filter(|_| rng.random()).unwrap_or(offset);
            *file = file.data[..length].to_vec().into();
            "truncation"
        }
        3..6 => {
            file.data.chunks_mut(SECTOR_BYTES).nth(offset / SECTOR_BYTES).unwrap().fill(0);
            "zeroed sector"
        }
        _ => {
            file.data[offset] ^= 1 << rng.random_range(0..8);
            "bit flip"
        }
    }
}

/// Asserts that every read returns the committed value, or an error that names `file`. Returns true
/// if no read failed.
async fn check_reads(store: &SharedStore, workload: &Workload, file: &str) -> bool {
    let (transaction, mut errors) = (store.begin_transaction().await.unwrap(), Vec::new());
    for (key, value) in &workload.expected_rows {
        match transaction.get(std::slice::from_ref(key)).await {
            Ok(values) => {
                assert!(values == [Some(value.clone())], "{file}: wrong value of {key:?}")
            }
            Err(error) => errors.push(error),
        }
    }
    match read_all_rows(store).await {
        Ok(rows) => assert!(rows == workload.get_rows(), "{file}: a scan gave wrong rows"),
        Err(error) => errors.push(error),
    }
    for error in &errors {
        assert!(error.to_string().contains(file), "{file}: {error}");
    }
    errors.is_empty()
}

/// Asserts that a salvage modifies no source file, and that it reports damage if it loses a row.
async fn check_salvage(directory: &Path, workload: &Workload, file: &str) {
    let (original_image, target) = (DirectoryImage::read(directory), tempfile::tempdir().unwrap());
    let report = runlog_store::salvage_embedded(directory, target.path(), SalvageScope::AllCommits);
    let report = report.unwrap();
    assert!(
        DirectoryImage::read(directory) == original_image,
        "{file}: the salvage changed a file"
    );
    let rows = read_all_rows(&runlog_store::open_embedded(target.path()).unwrap()).await.unwrap();
    let has_data = file.ends_with(".jnl") || file.contains("keyspaces/1/tables");
    let is_complete = rows == workload.get_rows();
    assert!(is_complete || has_data && !report.damaged_files.is_empty(), "{file}: rows were lost");
    assert!(is_complete || !report.is_complete, "{file}: the loss was not reported");
    assert!(!is_complete || !file.ends_with(".jnl") || report.missing_commit_count == 0, "{file}");
    for (key, value) in rows.iter().filter(|(key, _)| key.windows(5).any(|part| part == b"event")) {
        assert!(workload.expected_rows[key] == value, "{file}: wrong salvaged value of {key:?}");
    }
}

/// Opens a directory whose `file` is damaged, and returns the outcome.
async fn check_damaged_image(
    image: &DirectoryImage,
    workload: &Workload,
    file: &str,
) -> &'static str {
    let directory = image.write_temporary();
    check_salvage(directory.path(), workload, file).await;
    let original_image = DirectoryImage::read(directory.path());
    match runlog_store::open_embedded(directory.path()) {
        Ok(store) if check_reads(&store, workload, file).await => "complete",
        Ok(store) => {
            assert!(store.verify_files().await.unwrap_err().to_string().contains(file));
            "read error"
        }
        Err(error) => {
            let StoreError::Corrupt { path, cause } = &error else { panic!("{file}: {error}") };
            // No file records the name of the last journal, so the error names the previous one.
            let is_last_journal = file.ends_with(".jnl")
                && path.extension().is_some_and(|extension| extension == "jnl")
                && !image.0.contains_key(Path::new(file));
            assert!(
                path.ends_with(file) || cause.contains(file) || is_last_journal,
                "{file}: {error}"
            );
            let mut final_image = DirectoryImage::read(directory.path());
            final_image.0.retain(|path, _| original_image.0.contains_key(path) || path != "lock");
            assert!(final_image == original_image, "{file}: the failed open changed a file");
            "refused"
        }
    }
}

#[tokio::test]
async fn seeded_damage_never_hides_a_commit() {
    let trial_count: u64 =
        std::env::var(TRIAL_COUNT_VARIABLE).map_or(60, |text| text.parse().unwrap());
    let fixtures = [
        Fixture::with_tables().await,
        Fixture::with_journal_only().await,
        Fixture::with_emptied_journal().await,
    ];
    let mut outcome_counts = BTreeMap::<_, u32>::new();
    for seed in 0..trial_count {
        let mut rng = StdRng::seed_from_u64(seed);
        let Fixture { killed_image, stopped_image, workload } =
            &fixtures[[1, 0, 2, 0][seed as usize % 4]];
        let mut image = if rng.random() { killed_image.clone() } else { stopped_image.clone() };
        // Half of the trials choose among all files, and half among those that hold rows.
        let min_length = if rng.random() { 0 } else { 8 * SECTOR_BYTES };
        let paths = image.0.iter().filter(|(_, file)| file.data.len() >= min_length);
        let path = paths.choose(&mut rng).unwrap().0.clone();
        let fault = apply_fault(&mut image, &path, &mut rng);
        println!("seed {seed}: {fault} in {}", path.display());
        let outcome = check_damaged_image(&image, workload, path.to_str().unwrap()).await;
        *outcome_counts.entry((fault, outcome)).or_default() += 1;
    }
    println!("{outcome_counts:#?}");
}

#[tokio::test]
async fn commits_after_an_emptied_journal_replace_older_values() {
    let Fixture { stopped_image, workload, .. } = Fixture::with_emptied_journal().await;
    let directory = stopped_image.write_temporary();
    let Fixture { killed_image, workload, .. } =
        Fixture::capture_images(directory.path(), workload).await;
    assert_eq!(check_damaged_image(&killed_image, &workload, "no file").await, "complete");
}

#[tokio::test]
async fn zeroed_journal_sector_is_rejected() {
    let Fixture { killed_image, stopped_image, .. } = Fixture::with_journal_only().await;
    for image in [killed_image, stopped_image] {
        let length = *find_commit_ends(&image.0[Path::new("store/0.jnl")].data).last().unwrap();
        for offset in [0, length / 2, length - 1] {
            let mut image = image.clone();
            let mut sectors = image.get_file("store/0.jnl").data.chunks_mut(SECTOR_BYTES);
            sectors.nth(offset / SECTOR_BYTES).unwrap().fill(0);
            assert_open_fails(&image, "store/0.jnl");
        }
    }
}

/// fjall's batch checksum excludes the header, which has the sequence number.
#[tokio::test]
async fn a_bit_flip_in_a_batch_header_hides_no_commit() {
    let Fixture { mut stopped_image, workload, .. } = Fixture::with_tables().await;
    let last_start =
        find_commit_ends(&stopped_image.get_file("store/2.jnl").data).into_iter().nth_back(1);
    for (file, start) in [("store/1.jnl", 0), ("store/2.jnl", last_start.unwrap())] {
        for bit in [0, 1, 8, 40, 41, 42, 43, 44, 45, 46, 47, 48, 70, 103] {
            let mut image = stopped_image.clone();
            image.get_file(file).data[start + bit / 8] ^= 1 << (bit % 8);
            assert_ne!(check_damaged_image(&image, &workload, file).await, "read error");
        }
    }
}

#[tokio::test]
async fn missing_file_or_directory_is_rejected() {
    let Fixture { stopped_image, workload, .. } = Fixture::with_tables().await;
    for path in stopped_image.0.keys() {
        let (mut image, file) = (stopped_image.clone(), path.to_str().unwrap());
        image.0.remove(path);
        // Lock files are empty, and only the newest manifest of a keyspace is read.
        let manifest_id = path.file_name().unwrap().to_str().unwrap().strip_prefix('v');
        let is_unused = manifest_id
            .and_then(|id| id.parse::<u8>().ok())
            .is_some_and(|id| stopped_image.0[&path.with_file_name("current")].data[0] != id);
        let expected = if is_unused || path.ends_with("lock") { "complete" } else { "refused" };
        assert_eq!(check_damaged_image(&image, &workload, file).await, expected, "{file}");
    }
    for directory in ["store", "store/keyspaces", "store/keyspaces/1", "store/keyspaces/1/tables"] {
        let mut image = stopped_image.clone();
        image.0.retain(|path, _| !path.starts_with(directory));
        assert_open_fails(&image, directory);
    }
}

/// Simulates `cp -r` reading the journal of a running server before the file `acknowledged`.
#[tokio::test]
async fn inconsistent_copy_is_rejected() {
    let Fixture { mut stopped_image, .. } = Fixture::with_journal_only().await;
    let directory = stopped_image.write_temporary();
    commit_writes(&runlog_store::open_embedded(directory.path()).unwrap(), build_set("later", ""))
        .await;
    stopped_image.set_file(
        ACKNOWLEDGED_FILE,
        std::fs::read(directory.path().join(ACKNOWLEDGED_FILE)).unwrap(),
    );
    assert_open_fails(
        &stopped_image,
        "commit 31 was acknowledged, but the last intact commit is 30",
    );
}

#[tokio::test]
async fn verify_finds_damage_to_the_journal_of_an_open_store() {
    let directory = tempfile::tempdir().unwrap();
    let store = runlog_store::open_embedded(directory.path()).unwrap();
    Workload::new().run_commits(&store, 10).await;
    store.verify_files().await.unwrap();
    let journal = std::fs::File::options().write(true).open(directory.path().join("store/0.jnl"));
    std::io::Write::write_all(&mut journal.unwrap(), &[0; SECTOR_BYTES]).unwrap();
    assert!(store.verify_files().await.unwrap_err().to_string().contains("store/0.jnl"));
}

#[tokio::test]
async fn damage_in_a_table_fails_the_writes_that_read_it() {
    let Fixture { mut stopped_image, .. } = Fixture::with_tables().await;
    let table = "store/keyspaces/1/tables/0";
    stopped_image.get_file(table).data[100] ^= 1;
    assert_compaction_fails(&stopped_image, table);
    let directory = stopped_image.write_temporary();
    let store = runlog_store::open_embedded(directory.path()).unwrap();
    let mut add_writes = Writes::default();
    add_writes.add_write(build_key("run/0/event/0000"), Write::Add(1));
    let clear_writes =
        Writes { cleared_ranges: vec![super::build_range("run/0", "run/1")], ..Writes::default() };
    for writes in [add_writes, clear_writes] {
        let error = store.begin_transaction().await.unwrap().commit(writes).await.unwrap_err();
        assert!(error.to_string().contains(table), "{error}");
    }
    commit_writes(&store, build_set("unaffected", "")).await;
}

fn assert_compaction_fails(image: &DirectoryImage, file: &str) {
    let directory = image.write_temporary();
    let error = runlog_store::compact_embedded(directory.path()).unwrap_err();
    assert!(error.to_string().contains(file), "{error}");
    assert!(!directory.path().join("store.new").exists());
    assert!(DirectoryImage::read(directory.path()).0[Path::new(file)] == image.0[Path::new(file)]);
}

pub fn read_released_image(format: u32) -> DirectoryImage {
    let archive =
        format!("{}/fixtures/released/format-{format}.tar.gz", env!("CARGO_MANIFEST_DIR"));
    let directory = tempfile::tempdir().unwrap();
    let tar = Command::new("tar").args(["-xzf", &archive, "-C"]).arg(directory.path()).status();
    assert!(tar.unwrap().success());
    DirectoryImage::read(&directory.path().join(".runlog"))
}

/// These have neither commit numbers nor the file `acknowledged`.
#[tokio::test]
async fn damaged_store_of_a_released_version_is_rejected() {
    for format in 1..=3 {
        let released_image = read_released_image(format);
        let length = released_image.0[Path::new("store/0.jnl")].data.len();
        let mut image = released_image.clone();
        image.get_file("store/0.jnl").data[length / 2..][..SECTOR_BYTES].fill(0);
        assert_open_fails(&image, "store/0.jnl");
        let mut image = released_image.clone();
        image.get_file("store/0.jnl").data[length - 20] ^= 1;
        assert_open_fails(&image, "store/0.jnl");
        for file in ["store/keyspaces/0/current", "store/keyspaces/1/current", "store/version"] {
            let mut image = released_image.clone();
            image.0.remove(Path::new(file));
            assert_open_fails(&image, file);
        }

        // After the first open, a truncation between two commits is also detected.
        let directory = released_image.write_temporary();
        drop(runlog_store::open_embedded(directory.path()).unwrap());
        let mut image = DirectoryImage::read(directory.path());
        let journal = image.get_file("store/0.jnl");
        *journal = FileImage::from(journal.data[..find_commit_ends(&journal.data)[1]].to_vec());
        assert_open_fails(&image, "store/0.jnl");
    }
}
