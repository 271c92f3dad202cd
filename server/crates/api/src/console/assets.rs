//! The console's static files, embedded in the binary.

use std::{collections::HashMap, sync::LazyLock};

use axum::response::{IntoResponse, Response};
use http::{HeaderMap, StatusCode, Uri, header};
use runlog_common::hash::hash_text;

/// The path and the text of each file under `assets/`.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/assets.rs"));

struct Asset {
    text: &'static str,
    media_type: &'static str,
    etag: String,
}

static ASSETS: LazyLock<HashMap<&str, Asset>> = LazyLock::new(|| {
    let assets = FILES.iter().map(|&(path, text)| {
        let media_type = match path.rsplit('.').next() {
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/html; charset=utf-8",
        };
        (path, Asset { text, media_type, etag: format!("\"{}\"", hash_text(text)) })
    });
    assets.collect()
});

pub async fn serve_asset(uri: Uri, request_headers: HeaderMap) -> Response {
    let path = uri.path().strip_prefix('/').filter(|path| !path.is_empty());
    let Some(asset) = ASSETS.get(path.unwrap_or("index.html")) else {
        return (StatusCode::NOT_FOUND, "There is no such page. The console is at /.\n")
            .into_response();
    };
    // The browser revalidates every request, so it never mixes files of two versions.
    let cache_headers = [(header::ETAG, &*asset.etag), (header::CACHE_CONTROL, "no-cache")];
    if request_headers
        .get(header::IF_NONE_MATCH)
        .is_some_and(|cached_etag| *cached_etag == asset.etag)
    {
        return (StatusCode::NOT_MODIFIED, cache_headers).into_response();
    }
    (cache_headers, [(header::CONTENT_TYPE, asset.media_type)], asset.text).into_response()
}
