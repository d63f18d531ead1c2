//! The Prometheus endpoint of either part.

use std::net::Ipv4Addr;

use anyhow::Context;
use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};

use crate::server;

/// Serves `others` and `/metrics` on every address, from what `registry` gives at each scrape. Returns only if it fails.
pub async fn serve(
    port: u16,
    others: Router,
    registry: impl Fn() -> prometheus::Result<Registry> + Clone + Send + Sync + 'static,
) -> anyhow::Result<()> {
    let scrape = move || async move {
        match registry().and_then(|registry| TextEncoder::new().encode_to_string(&registry.gather())) {
            Ok(text) => Ok(([(CONTENT_TYPE, TEXT_FORMAT)], text)),
            Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
        }
    };
    let routes = others.route("/metrics", get(scrape));
    server::serve((Ipv4Addr::UNSPECIFIED, port).into(), None, routes).await.context("cannot serve metrics")
}
