//! CORS, and protection from cross-site requests, DNS rebinding and script injection.

use std::net::IpAddr;

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use http::{HeaderValue, Method, StatusCode, Uri, header, uri::Authority};
use runlog_common::error::{Error, ErrorReason};

use super::{ApiError, HttpState};

/// With no Trusted Types policy allowed, the browser refuses to parse any string as markup.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const SECURITY_HEADERS: [(&str, &str); 5] = [
    ("content-security-policy", CONTENT_SECURITY_POLICY),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
];

/// Rejects a disallowed `request`, answers a preflight, and adds headers to every response.
pub async fn check_request(
    State(state): State<HttpState>,
    request: Request,
    next: Next,
) -> Response {
    let allowed_origin = find_allowed_origin(&state, &request);
    let mut response = match find_rejection_reason(&state, &request, allowed_origin.is_some()) {
        Some(reason) => {
            ApiError::from(Error::Rejected(ErrorReason::Denied, reason)).into_response()
        }
        None if allowed_origin.is_some() && request.method() == Method::OPTIONS => {
            build_preflight_response(&request)
        }
        None => next.run(request).await,
    };
    let headers = response.headers_mut();
    for (name, value) in SECURITY_HEADERS {
        headers.insert(name, HeaderValue::from_static(value));
    }
    headers.entry(header::CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
    headers.append(header::VARY, HeaderValue::from_static("origin"));
    if let Some(origin) = allowed_origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
    }
    response
}

/// Returns the request's `Origin`, if `http.allowed_origins` lists it.
fn find_allowed_origin(state: &HttpState, request: &Request) -> Option<HeaderValue> {
    let origin = request.headers().get(header::ORIGIN)?;
    let is_listed =
        state.engine.config().http.allowed_origins.iter().any(|listed| origin == listed);
    is_listed.then(|| origin.clone())
}

fn build_preflight_response(request: &Request) -> Response {
    let headers = [
        (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"),
        (header::ACCESS_CONTROL_MAX_AGE, "600"),
    ];
    let mut response = (StatusCode::NO_CONTENT, headers).into_response();
    // The wildcard does not match `authorization`.
    if let Some(names) = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    response
}

fn find_rejection_reason(
    state: &HttpState,
    request: &Request,
    is_origin_listed: bool,
) -> Option<String> {
    let get_host_header = || request.headers().get(header::HOST)?.as_bytes().try_into().ok();
    let host: Option<Authority> = request.uri().authority().cloned().or_else(get_host_header);
    // DNS rebinding: any site can resolve its own hostname to 127.0.0.1 and become same-origin.
    if !state.service.has_authentication() && !host.as_ref().is_some_and(is_loopback) {
        return Some(
            "without `auth` in runlog.yaml, HTTP is served only at localhost or a loopback address"
                .into(),
        );
    }
    (!is_origin_listed && is_cross_origin(request, host.as_ref())).then(|| {
        match request.headers().get(header::ORIGIN) {
            Some(origin) => format!("the origin {origin:?} is not in `http.allowed_origins`"),
            None => {
                "a request from another site needs an `Origin` in `http.allowed_origins`".into()
            }
        }
    })
}

fn is_loopback(authority: &Authority) -> bool {
    let host = authority.host();
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

/// Browsers send `Sec-Fetch-Site` only to loopback and over TLS. They send `Origin` with every
/// POST, and with every request whose response a script of another origin could read.
fn is_cross_origin(request: &Request, host: Option<&Authority>) -> bool {
    match ["sec-fetch-site", "origin"].map(|name| request.headers().get(name)) {
        // Such as a link to the console.
        [_, None] if request.method().is_safe() => false,
        [Some(fetch_site), _] => fetch_site != "same-origin",
        [None, Some(origin)] => {
            let origin = Uri::try_from(origin.as_bytes()).ok();
            let origin = origin.filter(|origin| origin.scheme().is_some());
            origin.is_none_or(|origin| origin.authority() != host)
        }
        [None, None] => false,
    }
}
