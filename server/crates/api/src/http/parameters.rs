//! Extractors of a URL's parameters, whose errors are JSON.

use axum::extract::{FromRequestParts, Path, Query};
use http::{Uri, request::Parts};
use runlog_common::error::Error;
use serde::de::DeserializeOwned;

use super::ApiError;

pub struct PathParameters<T>(pub T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for PathParameters<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        match Path::from_request_parts(parts, state).await {
            Ok(Path(parameters)) => Ok(Self(parameters)),
            Err(rejection) => Err(Error::invalid("path", rejection.body_text()).into()),
        }
    }
}

pub fn parse_query<T: DeserializeOwned>(uri: &Uri) -> Result<T, Error> {
    match Query::try_from_uri(uri) {
        Ok(Query(parameters)) => Ok(parameters),
        Err(rejection) => Err(Error::invalid("query", rejection.body_text())),
    }
}
