use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use async_trait::async_trait;
use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use runlog_common::kv::{Key, KeyRange, Row, Store, StoreError, Transaction, Writes};
use runlog_proto::memory::{MemoryEntry, MemoryItem};
use serde_json::{Value, json};

use super::*;

/// Wraps a store or a transaction, and counts the keys that are read through it.
struct ReadCounting<T>(T, Arc<AtomicUsize>);

#[async_trait]
impl Store for ReadCounting<Arc<dyn Store>> {
    async fn begin_transaction(&self) -> Result<Box<dyn Transaction>, StoreError> {
        Ok(Box::new(ReadCounting(self.0.begin_transaction().await?, self.1.clone())))
    }

    async fn wait_for_change(&self, key: &Key, last_value: Option<&Bytes>) {
        self.0.wait_for_change(key, last_value).await;
    }

    fn is_shared(&self) -> bool {
        self.0.is_shared()
    }
}

#[async_trait]
impl Transaction for ReadCounting<Box<dyn Transaction>> {
    async fn get(&self, keys: &[Key]) -> Result<Vec<Option<Bytes>>, StoreError> {
        self.1.fetch_add(keys.len(), Relaxed);
        self.0.get(keys).await
    }

    async fn scan(&self, range: &KeyRange, limit: usize) -> Result<Vec<Row>, StoreError> {
        let rows = self.0.scan(range, limit).await?;
        self.1.fetch_add(rows.len(), Relaxed);
        Ok(rows)
    }

    fn add_read_conflict(&self, key: &Key) {
        self.0.add_read_conflict(key);
    }

    async fn commit(self: Box<Self>, writes: Writes) -> Result<(), StoreError> {
        self.0.commit(writes).await
    }
}

struct Fixture {
    db: Db,
    scope: Scope,
    read_key_count: Arc<AtomicUsize>,
    _directory: tempfile::TempDir,
}

impl Fixture {
    async fn new() -> Self {
        let (directory, read_key_count) =
            (tempfile::tempdir().unwrap(), Arc::<AtomicUsize>::default());
        let store = ReadCounting(
            runlog_store::open_embedded(directory.path()).unwrap(),
            read_key_count.clone(),
        );
        let db = Db::new(Arc::new(store));
        db.check_format().await.unwrap();
        Self { db, scope: Scope::new("t", "ann"), read_key_count, _directory: directory }
    }

    async fn send_request(&self, request: Value) -> Result<MemoryAnswer> {
        handle_request(&self.db, &self.scope, serde_json::from_value(request).unwrap(), 1, |_| {
            Ok(())
        })
        .await
    }

    async fn remember_facts(&self, texts: impl IntoIterator<Item = String>) {
        let entries: Vec<_> = texts.into_iter().map(MemoryEntry::fact).collect();
        for entries in entries.chunks(MAX_ENTRIES) {
            self.send_request(json!({"op": "remember", "entries": entries})).await.unwrap();
        }
    }

    async fn recall_items(&self, mut request: Value) -> Vec<MemoryItem> {
        request["op"] = "recall".into();
        let Ok(MemoryAnswer::Recalled { items }) = self.send_request(request).await else {
            panic!()
        };
        items
    }

    async fn recall_ids(&self, request: Value) -> String {
        let mut ids: Vec<_> =
            self.recall_items(request).await.into_iter().map(|item| item.id).collect();
        ids.sort();
        ids.concat()
    }

    async fn count_stored_keys(&self, tenant: &str, user: Option<&str>) -> usize {
        self.db.read_page(&mut build_key_range(tenant, user), 1_000).await.unwrap().len()
    }
}

#[tokio::test]
async fn recall_scores_match_full_scan() {
    let (fixture, mut rng) = (Fixture::new().await, StdRng::seed_from_u64(1));
    let mut generate_words = |max_length: usize| -> Vec<String> {
        let length = rng.random_range(1..max_length);
        (0..length).map(|_| format!("w{}", 60 / rng.random_range(1..60))).collect()
    };
    let memories: std::collections::BTreeSet<_> = (0..300).map(|_| generate_words(20)).collect();
    fixture.remember_facts(memories.iter().map(|words| words.join(" "))).await;
    for _ in 0..20 {
        let query = std::collections::BTreeSet::from_iter(generate_words(5));
        let idf = |word| {
            let document_count =
                memories.iter().filter(|words| words.contains(word)).count() as f64;
            (
                word,
                (1.0 + (memories.len() as f64 - document_count + 0.5) / (document_count + 0.5))
                    .ln(),
            )
        };
        let idfs: Vec<_> = query.iter().map(idf).collect();
        let score = |words: &Vec<String>| {
            let score_term = |(word, idf): &(&String, f64)| {
                let count = words.iter().filter(|other_word| other_word == word).count() as f64;
                idf * count * 2.2 / (count + 1.2 * (0.25 + 0.75 * words.len() as f64 / 16.0))
            };
            idfs.iter().map(score_term).sum::<f64>()
        };
        let mut expected: Vec<_> =
            memories.iter().map(score).filter(|value| *value > 0.0).collect();
        expected.sort_by(|a, b| b.total_cmp(a));
        let query = Vec::from_iter(query.clone()).join(", ").to_uppercase();
        let items = fixture.recall_items(json!({"query": query, "k": 7})).await;
        assert_eq!(items.len(), expected.len().min(7), "{query}");
        for (item, expected) in items.iter().zip(expected) {
            assert!((item.score.unwrap() - expected).abs() < 1e-4, "{query}: {item:?} {expected}");
        }
    }
}

#[tokio::test]
async fn filters_and_as_of_apply_before_top_k_limit() {
    let fixture = Fixture::new().await;
    fixture.remember_facts((0..100).map(|index| format!("lives lives {index}"))).await;
    let entries = json!([
        {"id": "a", "text": "Ann lives in Oslo", "kind": "profile", "time": "2020-01-01", "until": "2024-06-01T02:00:00+02:00"},
        {"id": "b", "text": "Ann's family lives in 東京", "kind": "profile", "time": "2024-06-01", "meta": {"sure": true}},
    ]);
    fixture.send_request(json!({"op": "remember", "entries": entries})).await.unwrap();
    let build_profile_query =
        |as_of| json!({"query": "lives", "filters": {"kind": "profile"}, "as_of": as_of});
    assert_eq!(fixture.recall_ids(build_profile_query(None)).await, "ab");
    assert_eq!(fixture.recall_ids(build_profile_query(Some("2019-12-31"))).await, "");
    assert_eq!(fixture.recall_ids(build_profile_query(Some("2024-05-31T23:59:59Z"))).await, "a");
    assert_eq!(fixture.recall_ids(build_profile_query(Some("2024-06-01"))).await, "b");
    assert_eq!(fixture.recall_ids(json!({"query": "lives", "filters": {"sure": true}})).await, "b");
    assert_eq!(fixture.recall_ids(json!({"query": "ann"})).await, "ab");
    assert_eq!(fixture.recall_ids(json!({"query": "東京へ"})).await, "b");
    assert_eq!(fixture.recall_ids(json!({"query": "ＯＳＬＯ"})).await, "a");
    let invalid_kind_result =
        fixture.send_request(json!({"op": "recall", "filters": {"kind": "Profile"}})).await;
    assert!(
        invalid_kind_result.unwrap_err().to_string().starts_with("filters.kind: unknown variant")
    );
}

#[tokio::test]
async fn duplicate_overwrites_and_forget_deletes_all_keys() {
    let fixture = Fixture::new().await;
    fixture.remember_facts(["Likes  tea", " ", "likes tea\n"].map(String::from)).await;
    let items = fixture.recall_items(json!({"query": "tea"})).await;
    assert_eq!(items.len(), 1);
    let tenant_key_count = fixture.count_stored_keys("t", None).await;
    assert_eq!([fixture.count_stored_keys("t", Some("ann")).await, tenant_key_count], [6, 6]);
    for (tenant, user) in [("t", Some("an")), ("t", Some("")), ("", None)] {
        assert_eq!(fixture.count_stored_keys(tenant, user).await, 0);
    }
    let forget_request = json!({"op": "forget", "ids": [items[0].id, items[0].id, "other"]});
    assert_eq!(
        fixture.send_request(forget_request).await.unwrap(),
        MemoryAnswer::Forgotten { deleted: 1 }
    );
    assert_eq!(fixture.count_stored_keys("t", None).await, 0);
}

#[tokio::test]
async fn invalid_entry_is_reported_and_nothing_is_stored() {
    let fixture = Fixture::new().await;
    for (invalid_entry, expected_error) in [
        (json!({"text": "x", "time": "soon"}), "entry 1: time: expected a time"),
        (json!({"text": "x".repeat(9_000)}), "entry 1: text: 9000 bytes is over the limit of 8192"),
    ] {
        let result = fixture
            .send_request(json!({"op": "remember", "entries": [{"text": "good"}, invalid_entry]}))
            .await;
        assert!(result.unwrap_err().to_string().starts_with(expected_error));
    }
    assert_eq!(fixture.count_stored_keys("t", None).await, 0);
}

#[tokio::test]
async fn selective_query_read_count_is_independent_of_store_size() {
    let fixture = Fixture::new().await;
    fixture
        .remember_facts((0..3).map(|index| format!("the zebra{} order", " zebra".repeat(index))))
        .await;
    let count_reads_after_insert = async |orders: std::ops::Range<usize>| {
        fixture.remember_facts(orders.map(|index| format!("the order n{index}"))).await;
        fixture.read_key_count.store(0, Relaxed);
        // One rare word, and two that every memory contains.
        let items = fixture.recall_items(json!({"query": "where is the zebra order?"})).await;
        let contains_rare_word: Vec<_> =
            items.iter().map(|item| item.text.contains("zebra")).collect();
        assert_eq!(contains_rare_word, [true, true, true, false, false]);
        fixture.read_key_count.load(Relaxed)
    };
    let (small_store_reads, large_store_reads) =
        (count_reads_after_insert(0..100).await, count_reads_after_insert(100..1_000).await);
    assert!(
        small_store_reads == large_store_reads && large_store_reads < 50,
        "{small_store_reads}, {large_store_reads}"
    );
}
