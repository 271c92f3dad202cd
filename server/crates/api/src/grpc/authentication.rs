//! Identifies the caller of a request by its headers.

use std::sync::Arc;

use http::{HeaderMap, header::AUTHORIZATION};
use runlog_common::error::{Error, Result};
use runlog_engine::{Caller, telemetry::traces};
use runlog_proto::{TENANT_KEY, USER_KEY};

use crate::auth::{Authenticator, build_unauthenticated_error};

#[derive(Clone)]
pub enum Authentication {
    /// Only for the service that the server's built-in worker uses.
    BuiltIn,
    /// Every caller has all permissions.
    Disabled,
    Enabled(Arc<Authenticator>),
}

fn get_header_text<'a>(headers: &'a HeaderMap, name: &str) -> Result<Option<&'a str>> {
    let value = headers.get(name).map(|value| str::from_utf8(value.as_bytes()));
    value.transpose().map_err(|error| Error::invalid(name, error))
}

fn get_bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

impl Authentication {
    pub(crate) async fn identify_caller(&self, headers: &HeaderMap) -> Result<Caller> {
        let credential = match self {
            Self::Enabled(authenticator) => {
                let token = get_bearer_token(headers).ok_or_else(build_unauthenticated_error)?;
                Some(authenticator.authenticate(token).await?)
            }
            Self::BuiltIn | Self::Disabled => None,
        };
        let caller = Caller::from_credential(
            credential,
            get_header_text(headers, TENANT_KEY)?,
            get_header_text(headers, USER_KEY)?,
        )?;
        let trace = traces::extract_trace(headers);
        Ok(Caller { is_built_in: matches!(self, Self::BuiltIn), trace, ..caller })
    }
}
