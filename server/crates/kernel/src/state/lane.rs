//! Lanes divide a tenant's part of a queue, so that a call is never behind one that has a lower
//! priority or that waits for another model's rate limit.

use runlog_proto::catalog::Priority;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lane {
    pub priority: Priority,
    /// The model's name without its provider. Empty for other calls.
    pub model: String,
    /// Whether another model can take over its calls.
    pub has_fallback: bool,
}

impl Lane {
    /// The lane's element of a queue key. The default lane has none, like all keys of formats 1
    /// to 3.
    pub fn to_key_element(&self) -> Option<String> {
        let priority = match self.priority {
            Priority::High => 'h',
            Priority::Normal => 'n',
            Priority::Low => 'l',
        };
        let has_fallback = u8::from(self.has_fallback);
        (*self != Self::default()).then(|| format!("{priority}{has_fallback}{}", self.model))
    }
}
