//! The tower service, which authenticates each request before it is routed to its RPC.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use futures::future::BoxFuture;
use runlog_engine::Engine;
use runlog_proto::v1::engine_server::{EngineServer, SERVICE_NAME};
use tonic::{body::Body, server::NamedService};
use tower::ServiceExt;

use super::{Api, Authentication, PrepareHook, convert_error};

/// It has no type parameter, so that only this crate compiles the code of each RPC.
#[derive(Clone)]
pub struct Service {
    pub(crate) api: Arc<Api>,
    pub(crate) authentication: Authentication,
}

impl Service {
    pub fn new(
        engine: Arc<Engine>,
        prepare_hook: Option<PrepareHook>,
        authentication: Authentication,
    ) -> Self {
        Self { api: Arc::new(Api { engine, prepare_hook }), authentication }
    }

    pub fn with_authentication(self, authentication: Authentication) -> Self {
        Self { authentication, ..self }
    }

    pub(crate) fn has_authentication(&self) -> bool {
        matches!(self.authentication, Authentication::Enabled(_))
    }
}

impl NamedService for Service {
    const NAME: &'static str = SERVICE_NAME;
}

impl tower::Service<http::Request<Body>> for Service {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let (Self { api, authentication }, (mut parts, body)) =
            (self.clone(), request.into_parts());
        Box::pin(async move {
            match authentication.identify_caller(&parts.headers).await {
                Ok(caller) => parts.extensions.insert(caller),
                Err(error) => return Ok(convert_error(error).into_http()),
            };
            EngineServer::from_arc(api).oneshot(http::Request::from_parts(parts, body)).await
        })
    }
}
