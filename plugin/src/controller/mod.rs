//! The admission webhooks.
//!
//! [`plan`] reads a pod and decides what it gets, or why it is refused. [`inject`] applies the plan, and
//! [`admission`] answers the API server. All three are pure. [`certificate`] and [`server`] do the I/O.

mod admission;
mod certificate;
mod containers;
#[cfg(test)]
mod golden;
mod inject;
mod plan;
mod pod;
mod refusal;
mod server;

use std::net::SocketAddr;

use anyhow::Context;
use gpuslice_api::{Bytes, parse_size};
use serde_json::{Map, Value};

/// The flags of `gpuslice-plugin controller`.
#[derive(clap::Args)]
pub struct Options {
    /// The address to serve HTTPS on
    #[arg(long, default_value = "0.0.0.0:8443")]
    listen: SocketAddr,
    /// The name of the Service, the Secret and the two webhook configurations
    #[arg(long, default_value = "gpuslice")]
    name: String,
    #[command(flatten)]
    injection: Injection,
}

/// What the operator chose for every annotated pod.
#[derive(clap::Args, Clone)]
struct Injection {
    /// The size of one slice; the node plugin must be given the same
    #[arg(long, value_parser = parse_size, default_value = "256Mi")]
    slice_size: Bytes,
    /// The image of the sidecar
    #[arg(long)]
    image: String,
    /// Its pull policy
    #[arg(long, default_value = "IfNotPresent")]
    image_pull_policy: String,
    /// A Secret, in each pod's own namespace, to pull it with; may be repeated
    #[arg(long)]
    image_pull_secret: Vec<String>,
    /// The sidecar's requests and limits, as JSON
    #[arg(long, value_parser = json_object, default_value = "{}")]
    sidecar_resources: Map<String, Value>,
    /// The port on which each sidecar serves /metrics
    #[arg(long, default_value_t = 19477)]
    metrics_port: u16,
}

fn json_object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
}

/// Runs the controller. It listens, and so is ready, only once the API server trusts its certificate.
pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = kube::Client::try_default().await.context("cannot find the API server")?;
    let acceptor = certificate::maintain(client, options.name).await;
    server::serve(options.listen, acceptor, admission::routes(options.injection)).await
}
