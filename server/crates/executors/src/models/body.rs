//! Assembles a request body from parts that are already in the provider's format. Each turn of a
//! conversation repeats the tools and the earlier messages, so only its new messages are encoded.

use std::hash::{BuildHasher, Hash, RandomState};

use bytes::Bytes;
use quick_cache::{
    DefaultHashBuilder, OptionsBuilder, Weighter,
    sync::{Cache, DefaultLifecycle},
};
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3Default;

use super::{fault::Fault, fields::Object};

const CACHE_BYTES: u64 = 16 << 20;
const ESTIMATED_PART_COUNT: usize = 8192;
/// A part that is larger than one shard is not cached.
const SHARD_COUNT: usize = 4;
const ENTRY_OVERHEAD_BYTES: u64 = 128;

/// The hash of a part's scope, and that of everything that the part is encoded from. The second
/// hash is not cryptographic, so the scope confines a constructed collision to its author.
type PartKey = (u64, u128);

#[derive(Clone)]
struct PartWeighter;

impl Weighter<PartKey, Bytes> for PartWeighter {
    fn weight(&self, _: &PartKey, part: &Bytes) -> u64 {
        ENTRY_OVERHEAD_BYTES + part.len() as u64
    }
}

/// The encoded parts of one provider's recent requests.
pub struct PartCache {
    parts: Cache<PartKey, Bytes, PartWeighter>,
    scope_hasher: RandomState,
}

impl Default for PartCache {
    fn default() -> Self {
        let options = OptionsBuilder::new()
            .shards(SHARD_COUNT)
            .estimated_items_capacity(ESTIMATED_PART_COUNT)
            .weight_capacity(CACHE_BYTES)
            .build()
            .expect("both capacities are set");
        let (hasher, lifecycle) = (DefaultHashBuilder::default(), DefaultLifecycle::default());
        let parts = Cache::with_options(options, PartWeighter, hasher, lifecycle);
        Self { parts, scope_hasher: RandomState::new() }
    }
}

impl PartCache {
    /// Returns the section of the cache that only requests with an equal `scope` share.
    pub fn select_scope(&self, scope: impl Hash) -> CacheScope<'_> {
        CacheScope { cache: self, scope_hash: self.scope_hasher.hash_one(scope) }
    }
}

#[derive(Clone, Copy)]
pub struct CacheScope<'a> {
    cache: &'a PartCache,
    scope_hash: u64,
}

impl CacheScope<'_> {
    /// Returns the JSON of the values of `build_values`, separated by commas. `input` must have
    /// everything that they depend on.
    pub fn get_or_encode<T: IntoIterator<Item = Value>>(
        self,
        input: impl Hash,
        build_values: impl FnOnce() -> Result<T, Fault>,
    ) -> Result<Bytes, Fault> {
        let mut hasher = Xxh3Default::new();
        input.hash(&mut hasher);
        let key = (self.scope_hash, hasher.digest128());
        if let Some(part) = self.cache.parts.get(&key) {
            return Ok(part);
        }
        let part = encode_values(build_values()?);
        self.cache.parts.insert(key, part.clone());
        Ok(part)
    }
}

/// Returns the JSON of `values`, separated by commas.
pub fn encode_values(values: impl IntoIterator<Item = Value>) -> Bytes {
    let mut json = Vec::new();
    for value in values {
        json.extend((!json.is_empty()).then_some(b','));
        serde_json::to_writer(&mut json, &value).expect("serializing a Value is infallible");
    }
    json.into_boxed_slice().into()
}

/// Returns the chunks of a JSON array of `parts`, each of which has any number of values.
pub fn build_array(parts: impl IntoIterator<Item = Bytes>) -> Vec<Bytes> {
    let mut chunks = vec![Bytes::from_static(b"[")];
    for part in parts.into_iter().filter(|part| !part.is_empty()) {
        chunks.extend((chunks.len() > 1).then_some(Bytes::from_static(b",")));
        chunks.push(part);
    }
    chunks.push(Bytes::from_static(b"]"));
    chunks
}

pub struct Body {
    pub fields: Object,
    /// Further fields, each with the chunks of its JSON.
    encoded_fields: Vec<(&'static str, Vec<Bytes>)>,
}

impl Body {
    /// `fields` must not be empty.
    pub fn new(fields: Object) -> Self {
        Self { fields, encoded_fields: Vec::new() }
    }

    /// `name` must be one that `params` cannot set.
    pub fn insert_encoded(&mut self, name: &'static str, chunks: Vec<Bytes>) {
        self.encoded_fields.push((name, chunks));
    }

    /// Adds an array of `parts`, unless they have no value.
    pub fn insert_array_unless_empty(&mut self, name: &'static str, parts: Vec<Bytes>) {
        if parts.iter().any(|part| !part.is_empty()) {
            self.insert_encoded(name, build_array(parts));
        }
    }

    pub fn into_json(self) -> Vec<u8> {
        let fields = serde_json::to_vec(&self.fields).expect("serializing a Map is infallible");
        let (open_object, closing_brace) = fields.split_at(fields.len() - 1);
        let mut chunks = vec![open_object];
        for (name, value_chunks) in &self.encoded_fields {
            chunks.extend([b",\"", name.as_bytes(), b"\":"]);
            chunks.extend(value_chunks.iter().map(|chunk| &chunk[..]));
        }
        chunks.push(closing_brace);
        chunks.concat()
    }

    #[cfg(test)]
    pub fn into_value(self) -> Value {
        serde_json::from_slice(&self.into_json()).unwrap()
    }
}
