//! In-process RPCs on behalf of an HTTP request's caller.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use axum::extract::FromRequestParts;
use futures::future::BoxFuture;
use http::{Request, Response, request::Parts};
use runlog_config::Scope;
use runlog_engine::Caller;
pub use runlog_proto::v1::engine_server::Engine as Rpc;
use runlog_proto::v1::engine_server::EngineServer;
use tonic::{Status, body::Body};
use tower::Service;

use super::{ApiError, HttpState};
use crate::grpc::Api;

/// A method of [`Rpc`].
pub type RpcMethod<'a, R, T> =
    fn(&'a Api, tonic::Request<R>) -> BoxFuture<'a, Result<tonic::Response<T>, Status>>;

/// An extractor that authenticates the request, before its body is read. Each of its calls is
/// authorized and rate-limited as one that arrives over gRPC.
#[derive(Clone)]
pub struct Client {
    caller: Caller,
    api: Arc<Api>,
}

impl Client {
    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    /// Gives its calls `scopes` in addition to those of the caller's credential.
    pub fn add_scopes(&mut self, scopes: &[Scope]) {
        if let Some(credential) = &mut self.caller.credential {
            Arc::make_mut(credential).scopes.extend(scopes);
        }
    }

    /// Calls `method` without encoding its messages.
    pub async fn call_rpc<'a, R, T>(
        &'a self,
        method: RpcMethod<'a, R, T>,
        message: R,
    ) -> Result<T, Status> {
        let mut request = tonic::Request::new(message);
        request.extensions_mut().insert(self.caller.clone());
        Ok(method(&self.api, request).await?.into_inner())
    }
}

impl FromRequestParts<HttpState> for Client {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &HttpState) -> Result<Self, ApiError> {
        let caller = state.service.authentication.identify_caller(&parts.headers).await?;
        Ok(Self { caller, api: state.service.api.clone() })
    }
}

impl Service<Request<Body>> for Client {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        request.extensions_mut().insert(self.caller.clone());
        EngineServer::from_arc(self.api.clone()).call(request)
    }
}
