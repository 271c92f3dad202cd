//! The network interfaces of an engine: gRPC, HTTP, authentication, TLS, the console and monitoring.

pub mod auth;
mod console;
pub mod grpc;
pub mod http;
pub mod monitor;
pub mod tls;
