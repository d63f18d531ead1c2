//! The control plane: the admission [`webhook`]s, and the [`extender`] that the scheduler in the same pod
//! calls.
//!
//! Both read the few fields of a [`pod`] that they need, and decide in pure functions. Every replica
//! serves the webhooks. Only the one whose scheduler leads binds pods.

mod certificate;
mod extender;
mod metrics;
mod pod;
mod webhook;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;

use self::certificate::Certificate;
pub use self::extender::overview;
use self::metrics::Metrics;
use crate::{scrape, server};

/// The flags of `gpuslice-plugin controller`.
#[derive(clap::Args)]
pub struct Options {
    /// The address to serve the webhooks on
    #[arg(long, default_value = "0.0.0.0:8443")]
    listen: SocketAddr,
    /// The name of the Service, the Secret, the Lease and the two webhook configurations
    #[arg(long, default_value = "gpuslice")]
    name: String,
    /// The port of the controller's own /metrics
    #[arg(long, default_value_t = 19479)]
    own_metrics_port: u16,
    /// How long a certificate that the controller makes is valid; it is renewed with a third of that left
    #[arg(long, value_parser = humantime::parse_duration, default_value = "8760h")]
    certificate_lifetime: Duration,
    /// Serve the certificate that cert-manager keeps in this Secret, and neither make nor publish one
    #[arg(long)]
    certificate_secret: Option<String>,
    #[command(flatten)]
    injection: webhook::Injection,
    #[command(flatten)]
    placement: extender::Options,
}

/// Runs the controller. It returns only if it cannot start.
pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = kube::Client::try_default().await.context("cannot find the API server")?;
    let metrics = Metrics::new()?;
    let registry = metrics.registry.clone();
    let placed = options.placement.placed(options.injection.slice_size);
    let surroundings = Arc::new(webhook::Surroundings::new(placed.clone()));
    let following = async {
        surroundings.follow(&client).await;
        Ok(())
    };
    // It listens, and so is ready, only once it knows the namespaces and the API server trusts its certificate.
    let webhooks = async {
        let certificate = match options.certificate_secret {
            Some(secret) => Certificate::CertManager { secret },
            None => {
                Certificate::Webhooks { name: options.name.clone(), lifetime: options.certificate_lifetime }
            }
        };
        let acceptor = certificate.maintain(client.clone(), Some(metrics.certificate_expiry.clone())).await;
        surroundings.listed().await;
        server::serve(
            options.listen,
            Some(acceptor),
            webhook::routes(options.injection, &surroundings, &metrics),
        )
        .await
    };
    tokio::try_join!(
        webhooks,
        following,
        extender::run(client.clone(), &options.name, placed, options.placement, &metrics),
        scrape::serve(options.own_metrics_port, axum::Router::new(), move || Ok(registry.clone())),
    )?;
    Ok(())
}
