//! Model properties inferred from a provider's rejections. They are cached per run, so that one
//! run's input cannot affect another. An evicted entry costs a few extra requests.

use quick_cache::sync::Cache;
use runlog_sdk::ModelCall;

use super::{
    adjustments::Adjustments,
    fault::{Fault, FaultKind},
};

const CACHE_CAPACITY: usize = 4096;
/// The limit per call. Unlike attempts during an outage, each of these is billed.
const MAX_UNUSABLE_REPLIES: u32 = 5;

/// A run's incarnation and id, and a model name or a request id.
type CacheKey = (u64, String, String);

pub struct ModelTraitsCache {
    traits: Cache<CacheKey, ModelTraits>,
    unusable_counts: Cache<CacheKey, u32>,
}

#[derive(Clone, Copy, Default)]
pub struct ModelTraits {
    pub adjustments: Adjustments,
    /// Set for a model without `max_input_tokens`, once it has rejected a prompt as too long.
    pub window_tokens: Option<u64>,
}

impl Default for ModelTraitsCache {
    fn default() -> Self {
        Self { traits: Cache::new(CACHE_CAPACITY), unusable_counts: Cache::new(CACHE_CAPACITY) }
    }
}

fn build_key(call: &ModelCall, subject: &str) -> CacheKey {
    (call.incarnation, call.context.run_id.clone(), subject.into())
}

impl ModelTraitsCache {
    pub fn get_traits(&self, call: &ModelCall) -> ModelTraits {
        self.traits.get(&build_key(call, &call.model)).unwrap_or_default()
    }

    pub fn update_traits(&self, call: &ModelCall, change: impl FnOnce(&mut ModelTraits)) {
        let mut traits = self.get_traits(call);
        change(&mut traits);
        self.traits.insert(build_key(call, &call.model), traits);
    }

    /// Makes `fault` fatal once `call` has had `MAX_UNUSABLE_REPLIES` unusable replies.
    pub fn limit_unusable_replies(&self, fault: Fault, call: &ModelCall) -> Fault {
        if fault.kind != FaultKind::Unusable {
            return fault;
        }
        let key = build_key(call, &call.request_id);
        let count = self.unusable_counts.get(&key).unwrap_or(0) + 1;
        self.unusable_counts.insert(key, count);
        if count < MAX_UNUSABLE_REPLIES {
            return fault;
        }
        let message = format!("{count} replies were unusable; the last: {}", fault.message);
        Fault { kind: FaultKind::Fatal, message, ..fault }
    }
}
