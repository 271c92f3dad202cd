//! The web console: static files, which call the HTTP API like any other client.

mod assets;

pub use assets::serve_asset;
