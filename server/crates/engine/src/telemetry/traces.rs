//! Which runs are traced, and the export of their spans over OTLP. The standard `OTEL_*` variables
//! configure both.

use std::{
    collections::HashMap,
    env, fs,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context as _, ensure};
use opentelemetry::{
    Context, InstrumentationScope, KeyValue,
    propagation::TextMapPropagator,
    trace::{SpanContext, SpanKind, TraceContextExt, TraceFlags},
};
use opentelemetry_otlp::WithTonicConfig;
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    propagation::TraceContextPropagator,
    resource::EnvResourceDetector,
    trace::{BatchSpanProcessor, Config, SamplingDecision, SpanData, SpanExporter, SpanProcessor},
};
use runlog_kernel::{Span, state::trace::Trace};
use runlog_proto::{TRACEPARENT_KEY, TRACESTATE_KEY};
use tonic::transport::{Certificate, ClientTlsConfig};

use super::span::convert_span;

/// The size that W3C Trace Context requires propagating. A header is stored in each run record, so
/// a longer one is dropped.
const MAX_HEADER_BYTES: usize = 512;
/// The timeout for exporting the remaining spans at process exit.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);

static TRACER: OnceLock<Tracer> = OnceLock::new();

struct Tracer {
    config: Config,
    processor: BatchSpanProcessor,
    scope: InstrumentationScope,
}

fn read_env_var(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The setting for traces, or else the one for all signals.
fn read_otlp_env_var(setting: &str) -> Option<String> {
    read_env_var(&format!("OTEL_EXPORTER_OTLP_TRACES_{setting}"))
        .or_else(|| read_env_var(&format!("OTEL_EXPORTER_OTLP_{setting}")))
}

/// Starts exporting spans, if the environment sets an endpoint. An invalid setting only disables
/// the export.
pub fn enable_export() {
    let has_value = |name, value| {
        read_env_var(name).is_some_and(|actual_value| actual_value.eq_ignore_ascii_case(value))
    };
    let is_disabled =
        has_value("OTEL_SDK_DISABLED", "true") || has_value("OTEL_TRACES_EXPORTER", "none");
    let Some(endpoint) = read_otlp_env_var("ENDPOINT").filter(|_| !is_disabled) else { return };
    match Tracer::new(&endpoint) {
        Ok(tracer) => drop(TRACER.set(tracer)),
        Err(error) => tracing::warn!("no spans will be exported: {error:#}"),
    }
}

/// Exports the buffered spans. It blocks, and needs the runtime on which [`enable_export`] was
/// called.
pub fn shut_down() {
    TRACER.get().map(|tracer| tracer.processor.shutdown_with_timeout(SHUTDOWN_TIMEOUT));
}

impl Tracer {
    fn new(endpoint: &str) -> anyhow::Result<Self> {
        let protocol = read_otlp_env_var("PROTOCOL").unwrap_or_else(|| "grpc".into());
        ensure!(
            protocol.eq_ignore_ascii_case("grpc"),
            "OTEL_EXPORTER_OTLP_PROTOCOL is {protocol:?}, and runlog supports only `grpc`"
        );
        let mut exporter = opentelemetry_otlp::SpanExporter::builder().with_tonic();
        if !endpoint.starts_with("http://") {
            exporter = exporter.with_tls_config(match read_otlp_env_var("CERTIFICATE") {
                Some(path) => ClientTlsConfig::new()
                    .ca_certificate(Certificate::from_pem(fs::read(&path).context(path)?)),
                None => ClientTlsConfig::new().with_native_roots(),
            });
        }
        let exporter =
            LoggingExporter { inner: exporter.build()?, is_failing: AtomicBool::new(false) };
        let version = env!("CARGO_PKG_VERSION");
        let resource = Resource::builder()
            .with_service_name("runlog")
            .with_attribute(KeyValue::new("service.version", version))
            .with_detector(Box::new(EnvResourceDetector::new()))
            .with_attributes(
                read_env_var("OTEL_SERVICE_NAME")
                    .map(|service_name| KeyValue::new("service.name", service_name)),
            );
        let mut processor = BatchSpanProcessor::builder(exporter).build();
        processor.set_resource(&resource.build());
        let scope = InstrumentationScope::builder("runlog").with_version(version).build();
        Ok(Self { config: Config::default(), processor, scope })
    }
}

/// Logs the first of each series of export failures, which the library does not log.
#[derive(Debug)]
struct LoggingExporter {
    inner: opentelemetry_otlp::SpanExporter,
    is_failing: AtomicBool,
}

impl SpanExporter for LoggingExporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let result = self.inner.export(batch).await;
        if let (false, Err(error)) = (self.is_failing.swap(result.is_err(), Relaxed), &result) {
            tracing::warn!(%error, "spans are being lost");
        }
        result
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.inner.set_resource(resource);
    }
}

/// Extracts the trace context from `headers`. As W3C Trace Context requires, an invalid one is
/// ignored.
pub fn extract_trace(headers: &http::HeaderMap) -> Option<Box<Trace>> {
    let read_header = |name: &str| {
        let value = headers.get(name).filter(|value| value.len() <= MAX_HEADER_BYTES)?;
        Some((name.to_owned(), value.to_str().ok()?.to_owned()))
    };
    let carrier: HashMap<_, _> =
        [read_header(TRACEPARENT_KEY)?].into_iter().chain(read_header(TRACESTATE_KEY)).collect();
    let context = TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier);
    let span = context.span();
    let caller = Some(span.span_context()).filter(|caller| caller.is_valid())?;
    Some(Box::new(Trace {
        id: u128::from_be_bytes(caller.trace_id().to_bytes()),
        parent_span_id: u64::from_be_bytes(caller.span_id().to_bytes()),
        is_sampled: caller.is_sampled(),
        is_recorded: false,
        state: caller.trace_state().header(),
    }))
}

/// The trace of a run that `caller` starts. The sampler decides here, once for the whole tree.
pub fn start_trace(caller: Option<&Trace>) -> Option<Box<Trace>> {
    let recorded_trace = TRACER.get().and_then(|Tracer { config, .. }| {
        let id = caller.map_or_else(
            || config.id_generator.new_trace_id(),
            |caller_trace| caller_trace.id.into(),
        );
        let context = caller.map(|caller_trace| {
            let flags = TraceFlags::default().with_sampled(caller_trace.is_sampled);
            let span = SpanContext::new(
                id,
                caller_trace.parent_span_id.into(),
                flags,
                true,
                Default::default(),
            );
            Context::new().with_remote_span_context(span)
        });
        let sampling_result =
            config.sampler.should_sample(context.as_ref(), id, "", &SpanKind::Internal, &[], &[]);
        (sampling_result.decision == SamplingDecision::RecordAndSample).then(|| Trace {
            id: u128::from_be_bytes(id.to_bytes()),
            parent_span_id: caller.map_or(0, |caller_trace| caller_trace.parent_span_id),
            is_sampled: true,
            is_recorded: true,
            state: caller.map(|caller_trace| caller_trace.state.clone()).unwrap_or_default(),
        })
    });
    recorded_trace.or_else(|| caller.cloned()).map(Box::new)
}

pub(super) fn export_span(span: Span) {
    if let Some(tracer) = TRACER.get() {
        tracer.processor.on_end(convert_span(span, tracer.scope.clone()));
    }
}
