//! Diagnostics on standard error, as text or as one JSON object per line.

use std::{
    io,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use tracing_subscriber::EnvFilter;

static IS_JSON: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    /// One object per line
    Json,
}

pub fn init_logging(format: LogFormat) {
    let filter = EnvFilter::try_from_env("RUNLOG_LOG").unwrap_or_else(|_| "warn".into());
    // rmcp logs MCP server responses, which can contain a key. Its errors are returned to the
    // caller anyway.
    let filter = ["rmcp=off", concat!(module_path!(), "=info")]
        .into_iter()
        .fold(filter, |filter, directive| {
            filter.add_directive(directive.parse().expect("a valid directive"))
        });
    let subscriber = tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false);
    let subscriber = subscriber.with_writer(io::stderr).log_internal_errors(false);
    IS_JSON.store(format == LogFormat::Json, Relaxed);
    match format {
        LogFormat::Text => subscriber.init(),
        LogFormat::Json => subscriber.json().flatten_event(true).init(),
    }
}

pub fn is_json() -> bool {
    IS_JSON.load(Relaxed)
}

/// Logs `text` in place of printing it. The filter always enables this module.
pub fn log_diagnostic(text: &str) {
    match text.split_once(": ") {
        Some(("error", text)) => tracing::error!("{text}"),
        Some(("warning", text)) => tracing::warn!("{text}"),
        _ => tracing::info!("{text}"),
    }
}
