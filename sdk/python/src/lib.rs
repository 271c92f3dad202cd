//! `runlog._native`: the part of the Python SDK that is `runlog-sdk`.
//!
//! Values cross the boundary as JSON text. No Rust thread takes the GIL or holds a Python
//! object: Python collects what is queued for it when a file descriptor becomes readable.

mod client;
mod commands;
mod operation;
mod plain_json;
mod waker;
mod worker;

/// Most of a step's allocations are freed by another thread, which is slow in glibc and musl.
#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        client::{Client, Stream},
        operation::{Channel, Operation},
        plain_json::dump_plain_json,
        worker::Worker,
    };
}
