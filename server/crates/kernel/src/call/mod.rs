//! A call's lifecycle from request to result, and the rules of each kind of call.

mod approval;
mod deliveries;
mod deltas;
mod dispatch;
pub mod external;
pub mod fallback;
pub mod kind;
pub mod leased_task;
mod leases;
pub mod limits;
mod memory;
pub mod model_calls;
mod ordering;
pub mod params;
mod pending_input;
mod questions;
mod reports;
mod steps;
pub mod tool_calls;
mod validations;

use self::{
    deliveries::DeliveryCall, kind::CallKind, memory::MemoryCall, model_calls::ModelCall,
    tool_calls::ToolCall, validations::ValidationCall,
};
use crate::{
    guards::GuardCheckCall,
    state::call::{Call, Work},
};

fn get_call_kind(call: &Call) -> &'static dyn CallKind {
    match call.work {
        Work::Tool(_) => &ToolCall,
        Work::Model(_) => &ModelCall,
        Work::Delivery(_) => &DeliveryCall,
        Work::Validation(_) => &ValidationCall,
        Work::Memory(_) => &MemoryCall,
        Work::Check(_) => &GuardCheckCall,
    }
}
