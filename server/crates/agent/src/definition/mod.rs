//! A run's definition: its agent, and the settings of everything that the agent calls.

pub mod ask_user;
pub mod file;
mod memory;
pub mod memory_input;
pub mod memory_tools;
mod model;
mod prices;
mod resolved;
mod settings;

pub use memory::{MemorySettings, format_memory_queue};
pub use model::ModelSettings;
pub use prices::{BillableFeatures, MaxRates, Prices, TIER_OPTION_NAMES, TierOptions};
pub use resolved::{
    Definition, INLINE_HASH_PREFIX, NO_DEFINITION, ResolvedDefinition, UNKNOWN_DEFINITION,
    is_inline, is_stored,
};
pub use settings::{
    ToolRules, ToolSettings, ValidatorSettings, format_group_queue, format_guard_queue,
    format_model_queue, format_tool_queue, format_validator_queue, resolve_lease_ttl_ms,
    resolve_timeout_ms, split_queue,
};
