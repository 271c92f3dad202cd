//! Routes a listener's requests to gRPC or to the HTTP routes.

use std::{convert::Infallible, sync::Arc};

use futures::{TryFutureExt, future::Either};
use http::{Request, Response, Version, header::CONTENT_TYPE};
use runlog_engine::Engine;
use tonic::{body::Body, service::Routes};
use tower::{ServiceExt, service_fn, util::BoxCloneService};

use super::{HttpState, build_router};
use crate::grpc;

pub type ListenerService = BoxCloneService<Request<Body>, Response<Body>, Infallible>;

/// Serves `service` and `other_grpc_routes` over gRPC, and any other request with the HTTP routes.
pub fn build_listener_service(
    service: grpc::Service,
    other_grpc_routes: Routes,
    engine: Arc<Engine>,
) -> ListenerService {
    let grpc_routes = other_grpc_routes.add_service(service.clone()).prepare();
    let http_routes = build_router(HttpState { service, engine });
    BoxCloneService::new(service_fn(move |request: Request<Body>| {
        if is_grpc(&request) {
            return Either::Left(grpc_routes.clone().oneshot(request));
        }
        let response = http_routes.clone().oneshot(request);
        Either::Right(response.map_ok(|response| response.map(Body::new)))
    }))
}

/// tonic checks neither the HTTP version nor the content type, but they prevent calls from web
/// pages: a browser uses HTTP/2 only over TLS, and requires a CORS preflight for this content type.
fn is_grpc(request: &Request<Body>) -> bool {
    let content_type = request.headers().get(CONTENT_TYPE);
    request.version() == Version::HTTP_2
        && content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"))
}
