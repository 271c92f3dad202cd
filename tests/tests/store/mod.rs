//! Conformance tests that run on every `Store` implementation.

mod corruption;
mod image;
mod power_loss;
mod repair;
mod watches;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use runlog_common::kv::{
    Key, KeyRange, MAX_KEY_BYTES, MAX_VALUE_BYTES, Row, Store, StoreError, VERSIONSTAMP_BYTES,
    Write, Writes, decode_counter,
};
use runlog_tests::{fdb, with_timeout};

type SharedStore = Arc<dyn Store>;

macro_rules! conformance {
    ($($case:ident),* $(,)?) => {
        mod embedded {
            $(#[tokio::test(flavor = "multi_thread")]
            async fn $case() {
                let directory = tempfile::tempdir().unwrap();
                super::$case(runlog_store::open_embedded(directory.path()).unwrap()).await;
            })*
        }

        mod foundationdb {
            $(#[tokio::test(flavor = "multi_thread")]
            async fn $case() {
                if let Some(store) = super::open_fdb(&format!("{:x}", rand::random::<u64>())) {
                    super::$case(store).await;
                }
            })*
        }
    };
}

conformance!(
    store_behaves_like_an_ordered_map,
    transaction_reads_a_consistent_snapshot,
    a_changed_key_is_a_conflict,
    scan_conflicts_only_over_the_range_that_it_read,
    counters_never_conflict,
    versionstamps_follow_commit_order,
    limits_are_enforced_and_nothing_is_written,
    change_notifies_its_watcher,
    concurrent_increments_are_not_lost,
    scan_of_a_cleared_range_returns_new_entries,
);

fn open_fdb(prefix: &str) -> Option<SharedStore> {
    fdb::get_cluster_file().map(|file| runlog_store::open_fdb(file, prefix).unwrap())
}

#[tokio::test]
async fn foundationdb_prefixes_isolate_stores() {
    let (Some(first_store), Some(second_store)) = (open_fdb("ab"), open_fdb("abc")) else {
        let description =
            "every test on FoundationDB, and the end-to-end tests use the embedded store";
        return runlog_tests::print_skip(description, fdb::get_skip_reason().unwrap());
    };
    commit_writes(&second_store, build_set("k", "v")).await;
    assert_eq!(scan_range(&first_store, build_range("", "z"), 10).await, []);
}

#[tokio::test]
async fn embedded_store_is_locked_exclusively_and_persists_its_data() {
    let directory = tempfile::tempdir().unwrap();
    let first_store = runlog_store::open_embedded(directory.path()).unwrap();
    commit_writes(&first_store, build_set("k", "v")).await;
    assert!(matches!(runlog_store::open_embedded(directory.path()), Err(StoreError::Locked)));
    drop(first_store);
    assert_eq!(
        get_value(&runlog_store::open_embedded(directory.path()).unwrap(), "k").await,
        Some(build_key("v"))
    );
}

fn build_key(text: &str) -> Key {
    Bytes::copy_from_slice(text.as_bytes())
}

fn build_range(begin: &str, end: &str) -> KeyRange {
    KeyRange { begin: build_key(begin), end: build_key(end) }
}

fn build_single_write(name: &str, write: Write) -> Writes {
    Writes { keys: [(build_key(name), write)].into(), ..Writes::default() }
}

fn build_set(name: &str, value: &str) -> Writes {
    build_single_write(name, Write::Set(build_key(value)))
}

async fn commit_writes(store: &SharedStore, writes: Writes) {
    store.begin_transaction().await.unwrap().commit(writes).await.unwrap();
}

async fn get_value(store: &SharedStore, name: &str) -> Option<Bytes> {
    store.begin_transaction().await.unwrap().get(&[build_key(name)]).await.unwrap().remove(0)
}

async fn scan_range(store: &SharedStore, range: KeyRange, limit: usize) -> Vec<Row> {
    store.begin_transaction().await.unwrap().scan(&range, limit).await.unwrap()
}

async fn store_behaves_like_an_ordered_map(store: SharedStore) {
    let (mut rng, mut model) = (StdRng::seed_from_u64(7), BTreeMap::<Key, Bytes>::new());
    let generate_key = |rng: &mut StdRng| -> Key {
        (0..rng.random_range(1..4)).map(|_| [0, 1, 0xfe, 0xff][rng.random_range(0..4)]).collect()
    };
    for iteration in 0..100u64 {
        let mut writes = Writes::default();
        for _ in 0..rng.random_range(1..8) {
            let (first_key, second_key) = (generate_key(&mut rng), generate_key(&mut rng));
            let write = match rng.random_range(0..10) {
                0 => {
                    let range = KeyRange {
                        begin: first_key.clone().min(second_key.clone()),
                        end: first_key.max(second_key),
                    };
                    model.retain(|key, _| !range.contains(key));
                    writes.clear_range(range);
                    continue;
                }
                1..3 => Write::Clear,
                3..5 => Write::Add(-3),
                _ => Write::Set(iteration.to_le_bytes().to_vec().into()),
            };
            let new_count = decode_counter(model.get(&first_key).map(|value| &**value)) - 3;
            match &write {
                Write::Clear => model.remove(&first_key),
                Write::Add(_) => {
                    model.insert(first_key.clone(), new_count.to_le_bytes().to_vec().into())
                }
                Write::Set(value) => model.insert(first_key.clone(), value.clone()),
            };
            writes.add_write(first_key, write);
        }
        commit_writes(&store, writes).await;
        let (query_range, limit) = (
            KeyRange { begin: generate_key(&mut rng), end: vec![0xff; 4].into() },
            rng.random_range(1..30),
        );
        let expected =
            model.range(query_range.to_bounds()).take(limit).map(|(k, v)| (k.clone(), v.clone()));
        assert_eq!(
            scan_range(&store, query_range, limit).await,
            expected.collect::<Vec<_>>(),
            "round {iteration}"
        );
    }
}

async fn transaction_reads_a_consistent_snapshot(store: SharedStore) {
    commit_writes(&store, build_set("a", "old")).await;
    let reader = store.begin_transaction().await.unwrap();
    assert_eq!(
        reader.get(&[build_key("b"), build_key("a")]).await.unwrap(),
        [None, Some(build_key("old"))]
    );
    commit_writes(&store, build_set("b", "new")).await;
    assert_eq!(
        reader.scan(&build_range("a", "z"), 10).await.unwrap(),
        [(build_key("a"), build_key("old"))]
    );
}

/// Returns whether a transaction that executed `read` can commit after `concurrent_writes` are
/// committed.
async fn can_commit_after(
    store: &SharedStore,
    read: impl AsyncFn(&dyn runlog_common::kv::Transaction),
    concurrent_writes: Writes,
) -> bool {
    let transaction = store.begin_transaction().await.unwrap();
    transaction.get(&[build_key("unrelated")]).await.unwrap();
    read(&*transaction).await;
    commit_writes(store, concurrent_writes).await;
    commit_writes(store, build_single_write("result", Write::Clear)).await;
    let commit_result = transaction.commit(build_set("result", "written")).await;
    assert!(matches!(commit_result, Ok(()) | Err(StoreError::Conflict)), "{commit_result:?}");
    assert_eq!(get_value(store, "result").await.is_some(), commit_result.is_ok());
    commit_result.is_ok()
}

async fn a_changed_key_is_a_conflict(store: SharedStore) {
    let read = async |transaction: &dyn runlog_common::kv::Transaction| {
        drop(transaction.get(&[build_key("k")]).await.unwrap())
    };
    assert!(!can_commit_after(&store, read, build_set("k", "was absent")).await);
    assert!(
        !can_commit_after(
            &store,
            read,
            Writes { cleared_ranges: vec![build_range("j", "l")], ..Writes::default() }
        )
        .await
    );
    assert!(can_commit_after(&store, read, build_set("k2", "another key")).await);
    assert!(
        !can_commit_after(
            &store,
            async |transaction| transaction.add_read_conflict(&build_key("k")),
            build_set("k", "v")
        )
        .await
    );
}

async fn scan_conflicts_only_over_the_range_that_it_read(store: SharedStore) {
    commit_writes(&store, build_set("q5", "")).await;
    let scan_first = async |transaction: &dyn runlog_common::kv::Transaction| {
        drop(transaction.scan(&build_range("q", "qz"), 1).await.unwrap())
    };
    assert!(can_commit_after(&store, scan_first, build_set("q6", "past the limit")).await);
    assert!(!can_commit_after(&store, scan_first, build_set("q4", "before the first")).await);
    let scan_all = async |transaction: &dyn runlog_common::kv::Transaction| {
        drop(transaction.scan(&build_range("q", "qz"), 99).await.unwrap())
    };
    assert!(!can_commit_after(&store, scan_all, build_set("q9", "at the end")).await);
}

async fn counters_never_conflict(store: SharedStore) {
    let adds = (0..50).map(|_| commit_writes(&store, build_single_write("count", Write::Add(2))));
    futures::future::join_all(adds).await;
    assert_eq!(decode_counter(get_value(&store, "count").await.as_deref()), 100);
}

async fn versionstamps_follow_commit_order(store: SharedStore) {
    let build_stamped_writes = |values: [&str; 2]| Writes {
        versionstamped: values.map(|text| (build_key("feed"), build_key(text))).into(),
        ..Writes::default()
    };
    let earlier_transaction = store.begin_transaction().await.unwrap();
    commit_writes(&store, build_stamped_writes(["1", "2"])).await;
    earlier_transaction.commit(build_stamped_writes(["3", "4"])).await.unwrap();
    let rows = scan_range(&store, build_range("feed", "feee"), 10).await;
    assert_eq!(
        rows.iter().map(|(_, value)| value.clone()).collect::<Vec<_>>(),
        ["1", "2", "3", "4"]
    );
    assert!(rows.iter().all(|(key, _)| key.len() == "feed".len() + VERSIONSTAMP_BYTES));
}

async fn limits_are_enforced_and_nothing_is_written(store: SharedStore) {
    let (longest_key, longest_value) = ("k".repeat(MAX_KEY_BYTES), "v".repeat(MAX_VALUE_BYTES));
    let build_large_writes = |count| {
        let keys = (0..count)
            .map(|n: u32| (build_key(&format!("big{n}")), Write::Set(build_key(&longest_value))));
        Writes { keys: keys.collect(), ..Writes::default() }
    };
    for writes in [
        build_set(&format!("{longest_key}k"), ""),
        build_set("k", &format!("{longest_value}v")),
        build_large_writes(91),
    ] {
        let result = store.begin_transaction().await.unwrap().commit(writes).await;
        assert!(matches!(result, Err(StoreError::TooLarge { .. })), "{result:?}");
    }
    assert_eq!(scan_range(&store, build_range("", "z"), 1).await, []);
    commit_writes(&store, build_set(&longest_key, &longest_value)).await;
    commit_writes(&store, build_large_writes(20)).await;
    assert_eq!(scan_range(&store, build_range("", "z"), 1_000).await.len(), 21);
}

async fn change_notifies_its_watcher(store: SharedStore) {
    let watched_key = build_key("watched");
    commit_writes(&store, build_set("watched", "1")).await;
    with_timeout("a change that was missed", store.wait_for_change(&watched_key, None)).await;
    let change = async {
        tokio::time::sleep(Duration::from_millis(100)).await;
        commit_writes(&store, build_set("watched", "2")).await;
    };
    let last_value = build_key("1");
    with_timeout("a change", async {
        tokio::join!(store.wait_for_change(&watched_key, Some(&last_value)), change)
    })
    .await;
}

async fn concurrent_increments_are_not_lost(store: SharedStore) {
    let increment = async |store: SharedStore| {
        for _ in 0..20 {
            loop {
                let transaction = store.begin_transaction().await.unwrap();
                let old_value = transaction.get(&[build_key("n")]).await.unwrap().remove(0);
                let new_value = (decode_counter(old_value.as_deref()) + 1).to_le_bytes().to_vec();
                if transaction
                    .commit(build_single_write("n", Write::Set(new_value.into())))
                    .await
                    .is_ok()
                {
                    break;
                }
            }
        }
    };
    futures::future::try_join_all((0..4).map(|_| tokio::spawn(increment(store.clone()))))
        .await
        .unwrap();
    assert_eq!(decode_counter(get_value(&store, "n").await.as_deref()), 80);
}

/// The embedded store skips ranges that it has cached as empty.
async fn scan_of_a_cleared_range_returns_new_entries(store: SharedStore) {
    let write_all_keys = |write: Write| Writes {
        keys: (0..5_000).map(|n| (build_key(&format!("q{n:04}")), write.clone())).collect(),
        ..Writes::default()
    };
    commit_writes(&store, write_all_keys(Write::Set(Bytes::new()))).await;
    let earlier_transaction = store.begin_transaction().await.unwrap();
    earlier_transaction.get(&[build_key("q")]).await.unwrap();
    commit_writes(&store, write_all_keys(Write::Clear)).await;
    assert_eq!(scan_range(&store, build_range("q", "r"), 1).await, []);
    assert_eq!(earlier_transaction.scan(&build_range("q", "r"), 1).await.unwrap().len(), 1);
    for name in ["q4000", "q0100"] {
        commit_writes(&store, build_set(name, "")).await;
        assert_eq!(scan_range(&store, build_range("q", "r"), 1).await[0].0, name);
    }
}
