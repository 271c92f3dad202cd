//! The kernel: a pure, synchronous function from stored state, a command and the time to writes and
//! effects. It does not depend on gRPC, tokio or any store. It may execute many times for one
//! command, and only the execution whose writes commit has an effect.

mod budget;
mod call;
mod guards;
pub mod replay;
pub mod restore;
mod run;
pub mod state;
mod step;

pub use budget::{reservation::check_models_have_prices, token_bounds::calculate_token_bound};
pub use call::{
    fallback::MAX_WAIT_BEFORE_FALLBACK_MS,
    leased_task::{LeasedTask, OmittedTools, find_leased_task},
};
pub use run::{
    lifecycle::limit_outcome_size,
    resolutions::Resolution,
    restored::UNLIMITED_SCAN,
    reuse::{identify_child, identify_request},
    sessions::TurnPlan,
};
pub use step::{
    ApplyResult, apply_command,
    command::{
        Admission, Command, ControlAction, Delta, EventDraft, Failure, GrantResult, HandlerResult,
        Reaction, Reply, ReplyPosition, Report, ReportStatus, StartCommand,
    },
    effect::{Effect, LogUpdate, RateFeedback, RunCompletion, TelemetryEvent},
    fold::get_spend,
    host::{Host, ReadOnlyHost, SlotRequest, SlotReservation},
    reduce::MAX_ACTIONS,
    run::{ALGORITHM_SOURCE, CLIENT_SOURCE, ENGINE_SOURCE},
    span::{AttributeValue, Span, SpanKind},
};
use step::{Followup, MAX_WORK_UNITS, Transition};
