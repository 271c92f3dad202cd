//! Classifies the errors that providers report: by status and code first, and then by wording.

use std::time::Duration;

use http::{HeaderMap, header::RETRY_AFTER};
use jiff::{Timestamp, fmt::rfc2822};
use serde_json::Value;

use super::{
    fault::{Fault, FaultKind},
    fields::{read_array, read_text},
};

/// Caps the provider's retry delay so that it fits in a `Duration`. The kernel applies a lower cap.
const MAX_RETRY_AFTER_S: f64 = 3600.0;

/// The JSON pointers at which an error may have a machine-readable code.
const CODE_POINTERS: [&str; 6] = [
    "/type",
    "/code",
    "/status",
    "/details/error_code",
    "/innererror/code",
    "/metadata/error_type",
];

/// Substrings of codes that determine the kind regardless of the status. The first match applies.
const KIND_BY_CODE: &[(&[&str], FaultKind)] = &[
    // Often sent as 429, but a retry cannot succeed.
    (
        &["insufficient_quota", "current_quota", "billing", "spend_limit", "usage_limit"],
        FaultKind::Fatal,
    ),
    // Groq reports the model's own malformed output as 400.
    (&["tool_use_failed", "output_parse_failed", "json_validate_failed"], FaultKind::Unusable),
    (&["context_length", "context_size", "request_too_large"], FaultKind::ContextOverflow),
    (
        &["content_filter", "content_policy", "policy_violation", "bio_policy"],
        FaultKind::ContentFiltered,
    ),
    (&["previous_response_not_found"], FaultKind::StateNotFound),
    (&["invalid_encrypted_content"], FaultKind::StaleReasoning),
    (&["image", "data_residency"], FaultKind::Fatal),
];

/// Maps substrings of codes to an equivalent HTTP status, for an error in a 200 response.
const STATUS_BY_CODE: &[(&[&str], u16)] = &[
    (&["rate_limit", "too_many_requests", "resource_exhausted"], 429),
    (&["authentication", "invalid_api_key"], 401),
    (&["permission"], 403),
    (&["not_found"], 404),
    (&["too_large"], 413),
    (&["invalid", "policy", "badrequest", "bad_request", "unsupported"], 400),
    (&["server", "internal", "api_error", "overloaded", "unavailable", "timeout", "upstream"], 500),
];

const QUOTA_PHRASES: &[&str] =
    &["spend limit", "spending limit", "spending cap", "credit balance", "insufficient balance"];
const CONTENT_FILTER_PHRASES: &[&str] =
    &["content_filter", "content_policy", "content management policy"];
const OVERFLOW_PHRASES: &[&str] = &[
    "context_length",
    "context length",
    "context window",
    "context size",
    "context limit",
    "input length",
    "input token count",
    "input tokens exceed",
    "`inputs` tokens",
    "prompt is too long",
    "prompt too long",
    "input is too long",
    "prompt token count",
    "maximum prompt length",
    "maximum model length",
    "model token limit",
    "too many tokens",
    "reduce the length of the messages",
    "exceeds the maximum number of tokens",
];

/// The parts of an error that describe it. Other fields can echo the request, and are ignored.
struct ErrorDescription {
    /// In lower case, each followed by a space.
    codes: String,
    message: String,
}

impl ErrorDescription {
    fn from_body(body: &Value) -> Self {
        let error = unwrap_error(body);
        let codes = CODE_POINTERS.iter().filter_map(|pointer| error.pointer(pointer)?.as_str());
        let codes = codes.filter(|code| !["", "error"].contains(code));
        let mut codes: String = codes.map(|code| code.to_lowercase() + " ").collect();
        let messages = [&error["message"], &error["error"], &error["detail"], error];
        let message = messages.into_iter().find_map(Value::as_str);
        let mut message = message.map_or_else(|| error.to_string(), String::from);
        // OpenRouter's own message says only that the upstream provider failed.
        let inner = match &error["metadata"]["raw"] {
            Value::Null => return Self { codes, message },
            Value::String(raw) => Self::from_body(&parse_or_quote(raw.trim_start_matches("data:"))),
            raw => Self::from_body(raw),
        };
        codes += &inner.codes;
        message += &format!(": {}", inner.message);
        Self { codes, message }
    }

    fn look_up_code<T: Copy>(&self, table: &[(&[&str], T)]) -> Option<T> {
        table.iter().find(|(parts, _)| contains_any(&self.codes, parts)).map(|(_, value)| *value)
    }

    fn classify_kind(&self, status: u16) -> FaultKind {
        if matches!(status, 401 | 403) {
            return FaultKind::Auth;
        }
        if let Some(kind) = self.look_up_code(KIND_BY_CODE) {
            return kind;
        }
        let message = self.message.to_lowercase();
        let mentions = |phrases: &[&str]| contains_any(&message, phrases);
        match status {
            429 if mentions(QUOTA_PHRASES) => FaultKind::Fatal,
            429 => FaultKind::RateLimited,
            413 => FaultKind::ContextOverflow,
            // llama.cpp has used 500 for this.
            400 | 422 | 500 if mentions(OVERFLOW_PHRASES) => FaultKind::ContextOverflow,
            501 | 505 => FaultKind::Fatal,
            408 | 409 | 425 | 498.. => FaultKind::Transient,
            _ if mentions(CONTENT_FILTER_PHRASES) => FaultKind::ContentFiltered,
            400 | 404 if mentions(&["previous_response", "previous response"]) => {
                FaultKind::StateNotFound
            }
            400 if mentions(&["signature"]) && mentions(&["thinking", "corrupted"]) => {
                FaultKind::StaleReasoning
            }
            _ => FaultKind::Fatal,
        }
    }
}

impl Fault {
    pub fn from_status(status: u16, headers: &HeaderMap, body: &str) -> Self {
        let body = parse_or_quote(body);
        let description = ErrorDescription::from_body(&body);
        let should_retry = headers.get("x-should-retry").and_then(|value| value.to_str().ok());
        let kind = match (description.classify_kind(status), should_retry) {
            (FaultKind::Transient | FaultKind::RateLimited, Some("false")) => FaultKind::Fatal,
            (kind, _) => kind,
        };
        Self {
            retry_after: parse_retry_after(headers, Timestamp::now())
                .or_else(|| read_retry_delay(&body)),
            // After a gateway timeout, the upstream model may still have processed the request.
            may_be_billed: matches!(status, 504 | 524),
            ..Self::unbilled(kind, format!("HTTP {status}: {}", description.message))
        }
    }

    /// Classifies an error in a response with status 200.
    pub fn from_body(error: &Value) -> Self {
        let description = ErrorDescription::from_body(error);
        let mut reported_status =
            ["code", "status", "status_code"].into_iter().filter_map(|field| {
                error[field]
                    .as_u64()
                    .or_else(|| read_text(&error[field]).parse().ok())?
                    .try_into()
                    .ok()
            });
        let reported_status = reported_status.find(|status| (400..600).contains(status));
        let status = reported_status.or_else(|| description.look_up_code(STATUS_BY_CODE));
        let is_unknown_code = status.is_none() && !description.codes.is_empty();
        let kind = match description.classify_kind(status.unwrap_or(500)) {
            FaultKind::Transient if is_unknown_code => FaultKind::Unusable,
            kind => kind,
        };
        Self::billed(kind, description.message)
    }
}

pub fn contains_any(text: &str, parts: &[&str]) -> bool {
    parts.iter().any(|part| text.contains(part))
}

pub fn parse_or_quote(body: &str) -> Value {
    serde_json::from_str(body).unwrap_or_else(|_| body.trim().into())
}

fn unwrap_error(body: &Value) -> &Value {
    // Gemini wraps its error in a list.
    let body = body.get(0).unwrap_or(body);
    body.get("error").filter(|error| error.is_object()).unwrap_or(body)
}

/// Gemini reports the retry delay in the body, as in `"retryDelay": "7s"`.
fn read_retry_delay(body: &Value) -> Option<Duration> {
    let mut details = read_array(&unwrap_error(body)["details"]).iter();
    let parse_seconds =
        |detail: &Value| read_text(&detail["retryDelay"]).strip_suffix('s')?.parse().ok();
    to_retry_delay(details.find_map(parse_seconds)?)
}

fn to_retry_delay(seconds: f64) -> Option<Duration> {
    (seconds > 0.0).then(|| Duration::from_secs_f64(seconds.min(MAX_RETRY_AFTER_S)))
}

fn parse_retry_after(headers: &HeaderMap, now: Timestamp) -> Option<Duration> {
    let get_header = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let parse_milliseconds = || Some(get_header("retry-after-ms")?.parse::<f64>().ok()? / 1000.0);
    let parse_seconds = || {
        let text = get_header(RETRY_AFTER.as_str())?;
        let parse_date_delay = || Some(rfc2822::parse(text).ok()?.timestamp().duration_since(now));
        text.parse().ok().or_else(|| Some(parse_date_delay()?.as_secs_f64()))
    };
    to_retry_delay(parse_milliseconds().or_else(parse_seconds)?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn retry_after_is_parsed_and_capped() {
        let now = "2030-01-01T00:00:00Z".parse().unwrap();
        for (name, value, seconds) in [
            ("retry-after", "2", Some(2.0)),
            ("retry-after", "1.5", Some(1.5)),
            ("retry-after", "Tue, 01 Jan 2030 00:00:07 GMT", Some(7.0)),
            ("retry-after", "Mon, 31 Dec 2029 00:00:00 GMT", None),
            ("retry-after", "soon", None),
            ("retry-after", "NaN", None),
            ("retry-after", "-1", None),
            ("retry-after", "1e99", Some(MAX_RETRY_AFTER_S)),
            ("retry-after-ms", "250", Some(0.25)),
        ] {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            assert_eq!(
                parse_retry_after(&headers, now),
                seconds.map(Duration::from_secs_f64),
                "{value}"
            );
        }
    }

    #[test]
    fn error_is_classified_by_status_and_body() {
        for (status, body, kind) in [
            (429, "too many tokens a minute", FaultKind::RateLimited),
            (429, r#"{"error":{"code":"insufficient_quota"}}"#, FaultKind::Fatal),
            (529, "Overloaded", FaultKind::Transient),
            (502, "<html>Bad gateway</html>", FaultKind::Transient),
            (403, "", FaultKind::Auth),
            (400, r#"{"error":{"code":"content_filter"}}"#, FaultKind::ContentFiltered),
            (400, r#"{"error":{"code":"context_length_exceeded"}}"#, FaultKind::ContextOverflow),
            (400, "prompt is too long: 210000 tokens > 200000 maximum", FaultKind::ContextOverflow),
            (400, "request exceeds the available context size", FaultKind::ContextOverflow),
            (400, "Previous response with id 'resp_1' not found.", FaultKind::StateNotFound),
            (400, "Invalid `signature` in `thinking` block", FaultKind::StaleReasoning),
            (404, "no such model", FaultKind::Fatal),
        ] {
            let fault = Fault::from_status(status, &HeaderMap::new(), body);
            assert!(fault.is_rejection(kind), "{fault:?}");
        }
        assert!(Fault::from_status(504, &HeaderMap::new(), "").may_be_billed);
    }

    #[test]
    fn error_in_200_response_is_classified_by_body() {
        for (error, kind) in [
            (json!({"type": "overloaded_error", "message": "m"}), FaultKind::Transient),
            (json!({"code": "rate_limit_exceeded", "message": "m"}), FaultKind::RateLimited),
            (json!({"type": "invalid_request_error", "message": "m"}), FaultKind::Fatal),
            (json!({"code": 401, "message": "m"}), FaultKind::Auth),
            (
                json!({"code": "context_length_exceeded", "message": "m"}),
                FaultKind::ContextOverflow,
            ),
            (json!("m"), FaultKind::Transient),
        ] {
            assert_eq!(Fault::from_body(&error), Fault::billed(kind, "m"));
        }
    }

    #[test]
    fn status_and_code_take_precedence_over_wording() {
        let build_error =
            |code: &str, message: &str| json!({"error": {"code": code, "message": message}});
        let echoed_input_error =
            json!({"error": {"message": "Bad field.", "input": "prompt is too long"}});
        let spend_limit_error = json!({"error": {"type": "rate_limit_error", "message": "Stopped.",
                                     "details": {"error_code": "enforced_spend_limit_reached"}}});
        for (status, body, kind) in [
            (
                400,
                build_error("tool_use_failed", "The context window tool failed."),
                FaultKind::Unusable,
            ),
            (400, build_error("json_validate_failed", "Adjust the prompt."), FaultKind::Unusable),
            (
                400,
                build_error("", "Range of input length should be [1, 30720]"),
                FaultKind::ContextOverflow,
            ),
            (
                400,
                build_error("", "Please reduce the length of the messages."),
                FaultKind::ContextOverflow,
            ),
            (400, echoed_input_error, FaultKind::Fatal),
            (503, build_error("", "The content_filter service is down."), FaultKind::Transient),
            (429, build_error("", "This would exceed your monthly spend limit."), FaultKind::Fatal),
            (429, spend_limit_error, FaultKind::Fatal),
            (
                429,
                build_error("", "Quota per minute exceeded. Check billing."),
                FaultKind::RateLimited,
            ),
            (500, build_error("failed_to_download_image", "No."), FaultKind::Fatal),
            (498, build_error("capacity_exceeded", "The flex tier is full."), FaultKind::Transient),
        ] {
            let fault = Fault::from_status(status, &HeaderMap::new(), &body.to_string());
            assert_eq!(fault.kind, kind, "{body}");
        }
    }

    #[test]
    fn code_in_200_response_is_retried_without_limit_only_if_known_transient() {
        for (code, kind) in [
            ("server_error", FaultKind::Transient),
            ("vector_store_timeout", FaultKind::Transient),
            ("empty_image_file", FaultKind::Fatal),
            ("image_too_large", FaultKind::Fatal),
            ("data_residency_mismatch", FaultKind::Fatal),
            ("bio_policy", FaultKind::ContentFiltered),
            ("a_future_code", FaultKind::Unusable),
        ] {
            assert_eq!(
                Fault::from_body(&json!({"code": code, "message": "m"})).kind,
                kind,
                "{code}"
            );
        }
    }

    #[test]
    fn gateway_error_is_classified_and_described_by_inner_error() {
        let inner = json!({"error": {"code": "context_length_exceeded", "message": "Too big."}});
        for raw in [json!(inner.to_string()), json!(format!("data: {inner}\n\n")), inner] {
            let body = json!({"error": {"message": "Upstream failed", "metadata": {"raw": raw}}});
            let fault = Fault::from_status(400, &HeaderMap::new(), &body.to_string());
            let message = "HTTP 400: Upstream failed: Too big.";
            assert_eq!(fault, Fault::unbilled(FaultKind::ContextOverflow, message));
        }
    }

    #[test]
    fn retry_delay_in_body_is_used() {
        let body = json!([{"error": {"message": "m", "details": [{}, {"retryDelay": "7s"}]}}]);
        let fault = Fault::from_status(429, &HeaderMap::new(), &body.to_string());
        assert_eq!(fault.retry_after, Some(Duration::from_secs(7)));
    }
}
