//! One process a node: a [`core`] that keeps the cards, the grants and the audit, and the [`device_plugin`],
//! which offers the cards to the kubelet.

mod core;
mod device_plugin;
mod options;

use std::future::pending;
use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use tokio::signal::unix::{SignalKind, signal};

use self::core::{Core, audit, lending, metrics, monitor};
use self::device_plugin::Node;
pub use self::options::Options;
use crate::scrape;

/// Runs the plugin until SIGTERM. It has nothing to save then: it stores what it needs before each reply.
pub async fn run(options: Options) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let core = Arc::new(Core::start(&options).await?);
    let node = Arc::new(Node::new(core.clone(), &options)?);
    core::compute::spawn(core.clone())?;
    let until_stopped = async {
        match &core.api {
            Some(api) => api.serve(&core.stirred, terminate.recv()).await,
            None => drop(terminate.recv().await),
        }
    };
    tokio::select! {
        result = node.serve(options.own_pod.as_deref()) => result,
        result = audit::keep(&core, !options.no_audit, options.evict_after) => result,
        result = lending::keep(&core, &options) => result,
        result = report(options.metrics_port, core.clone(), node.clone()) => result,
        () = until_stopped => Ok(()),
    }
}

/// Serves the metrics and the probes, if there is a port for them.
async fn report(port: Option<u16>, core: Arc<Core>, node: Arc<Node>) -> anyhow::Result<()> {
    let Some(port) = port else { return pending().await };
    let pulse = core.pulse.clone();
    let probe = get(async move || {
        monitor::check(&pulse.borrow(), Instant::now())
            .map_err(|cause| (StatusCode::SERVICE_UNAVAILABLE, cause))
    });
    scrape::serve(port, Router::new().route("/healthz", probe), move || {
        metrics::registry(&core, &node.offers())
    })
    .await
}
