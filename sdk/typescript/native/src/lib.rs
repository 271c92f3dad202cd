//! The part of the TypeScript SDK that is `runlog-sdk`. `../src/native.ts` declares its types.
//!
//! Values cross the boundary as JSON text. Rust threads only queue callbacks on the event loop, so
//! JavaScript that blocks the loop loses no lease.

#![allow(unsafe_code, reason = "the `napi` macro generates it")]

pub mod client;
pub mod operation;
pub mod worker;

use napi::{Status, threadsafe_function::ThreadsafeFunction};

/// Most of a step's allocations are freed by another thread, which is slow in glibc and musl.
#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A JavaScript function that any thread may call. It does not keep the event loop alive.
pub type Callback<T> = ThreadsafeFunction<T, (), T, Status, false, true>;

/// The JavaScript error's `code` is `Closing` for an instance that has been stopped.
fn convert_error(error: runlog_sdk::Error) -> napi::Error {
    let is_stopped = error.code() == runlog_sdk::Code::NotFound;
    let status = if is_stopped { Status::Closing } else { Status::InvalidArg };
    napi::Error::new(status, error.to_string())
}
