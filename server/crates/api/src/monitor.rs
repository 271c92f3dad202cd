//! The monitor port: gRPC health and `/metrics`, without TLS or authentication. Kubernetes probes
//! support neither, so nothing else is served here.

use std::sync::Arc;

use axum::routing::get;
use http::header::CONTENT_TYPE;
use runlog_engine::{Engine, telemetry::metrics};
use tokio::sync::Mutex;
use tonic::service::Routes;

/// The health service name that reports whether the process responds, regardless of the store's
/// status.
pub const LIVENESS_SERVICE: &str = "liveness";
const PROMETHEUS_CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub fn build_routes(health_routes: Routes, engine: Arc<Engine>) -> Routes {
    // Scrapes are serialized, so that concurrent scrapes load the store no more than one does.
    let engine = Arc::new(Mutex::new(engine));
    let handle_scrape = async move || {
        let gauges = engine.lock().await.read_gauges().await;
        (
            [(CONTENT_TYPE, PROMETHEUS_CONTENT_TYPE)],
            metrics::render_process_metrics() + &gauges.render_metrics(),
        )
    };
    health_routes.into_axum_router().route("/metrics", get(handle_scrape)).into()
}
