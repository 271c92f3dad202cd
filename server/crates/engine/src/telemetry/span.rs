//! Converts the kernel's spans to OpenTelemetry's.

use std::time::{Duration, UNIX_EPOCH};

use opentelemetry::{
    Array, InstrumentationScope, KeyValue, Value,
    trace::{self, SpanContext, Status, TraceFlags},
};
use opentelemetry_sdk::trace::SpanData;
use runlog_kernel::{AttributeValue, Span, SpanKind};

pub fn convert_span(span: Span, instrumentation_scope: InstrumentationScope) -> SpanData {
    let Span { trace, id, name, kind, time_range: [start, end], attributes, error_type, .. } = span;
    let status = if error_type.is_some() { Status::error("") } else { Status::Unset };
    let mut attributes: Vec<_> = attributes.into_iter().map(convert_attribute).collect();
    attributes.extend(error_type.map(|error_type| KeyValue::new("error.type", error_type)));
    let flags = TraceFlags::SAMPLED;
    let state = trace.state.parse().unwrap_or_default();
    SpanData {
        span_context: SpanContext::new(trace.id.into(), id.into(), flags, false, state),
        parent_span_id: trace.parent_span_id.into(),
        parent_span_is_remote: false,
        span_kind: match kind {
            SpanKind::Internal => trace::SpanKind::Internal,
            SpanKind::Client => trace::SpanKind::Client,
            SpanKind::Consumer => trace::SpanKind::Consumer,
        },
        name: name.into(),
        start_time: UNIX_EPOCH + Duration::from_millis(start),
        // `start` may come from another server's clock.
        end_time: UNIX_EPOCH + Duration::from_millis(end.max(start)),
        attributes,
        dropped_attributes_count: 0,
        events: Default::default(),
        links: Default::default(),
        status,
        instrumentation_scope,
    }
}

fn convert_attribute((key, value): (&'static str, AttributeValue)) -> KeyValue {
    let value = match value {
        AttributeValue::Text(text) => text.into(),
        AttributeValue::TextList(texts) => {
            Value::Array(Array::String(texts.into_iter().map(Into::into).collect()))
        }
        AttributeValue::Integer(integer) => integer.into(),
        AttributeValue::Float(float) => float.into(),
    };
    KeyValue::new(key, value)
}
