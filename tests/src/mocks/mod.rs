//! Mock model providers and MCP servers, each on its own loopback port.

pub mod mcp;
pub mod metered;
pub mod model;

use axum::Router;
use tokio::{net::TcpListener, task::JoinHandle};

/// An HTTP server that stops accepting connections when it is dropped.
struct HttpServer {
    url: String,
    task: JoinHandle<()>,
}

impl HttpServer {
    async fn start(router: Router) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        Self { url, task: tokio::spawn(async { axum::serve(listener, router).await.unwrap() }) }
    }
}

impl Drop for HttpServer {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Returns the items of a JSON array, or an empty slice for any other value.
pub fn get_items(value: &serde_json::Value) -> &[serde_json::Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
