//! The scheduler extender: it sees to it that each card's share of a pod comes from one card.
//!
//! Every replica [`follow`]s nodes and pods into a [`cluster`] of small summaries, from which [`answers`]
//! filters and scores. That may lag, so [`bind`] trusts none of it: it asks the API server who the
//! [`leader`] is and what the node holds, chooses among the node's [`rooms`], and writes the plan with the
//! binding. A new leader therefore has nothing to catch up on. [`pending`] looks after pods that wait, and
//! [`preemption`] evicts [`victims`] for them.
//!
//! The scheduler runs in the same pod and calls over loopback. Other schedulers must show a certificate.

mod answers;
mod bind;
mod card;
mod cluster;
mod events;
#[cfg(test)]
mod fixtures;
mod follow;
mod leader;
pub mod overview;
mod pending;
mod placed;
mod preemption;
mod rooms;
mod routes;
mod summary;
mod tenant;
mod unpatched;
mod victims;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, MutexGuard};

use axum::middleware::from_fn_with_state;
use gpuslice_api::Bytes;
use kube::Client;

use self::bind::Turns;
use self::cluster::Cluster;
use self::leader::Leader;
pub use self::placed::{Overreach, Placed};
use self::rooms::Policy;
use super::certificate::Certificate;
use super::metrics::Metrics;
use crate::server;

/// The extender's flags.
#[derive(clap::Args)]
#[group(id = "placement")]
pub struct Options {
    /// How to choose among the cards that have room
    #[arg(long, value_enum, default_value = "pack")]
    policy: Policy,
    /// How many times a card's size the limits of its pods may add up to
    #[arg(long, value_parser = parse_ratio)]
    max_limit_ratio: Option<f64>,
    /// The pod that this replica and its scheduler run in
    #[arg(long, default_value = "")]
    pod_name: String,
    /// The loopback port for that scheduler
    #[arg(long, default_value_t = 19480)]
    extender_port: u16,
    /// A port for other schedulers, which must hold the certificate in the Secret NAME-extender
    #[arg(long)]
    others_port: Option<u16>,
}

impl Options {
    /// An empty picture, for [`run`] to fill.
    pub fn placed(&self, slice_size: Bytes) -> Placed {
        Placed::of(Cluster::new(slice_size, self.max_limit_ratio))
    }
}

fn parse_ratio(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|ratio| *ratio >= 1.0).ok_or("write a number of at least 1")
}

/// What the routes and the loops share.
struct Extender {
    client: Client,
    policy: Policy,
    placed: Placed,
    leader: Leader,
    turns: Turns,
    metrics: Metrics,
}

impl Extender {
    fn cluster(&self) -> MutexGuard<'_, Cluster> {
        self.placed.lock()
    }
}

/// Runs the extender. It returns only if it cannot listen.
pub async fn run(
    client: Client,
    name: &str,
    placed: Placed,
    options: Options,
    metrics: &Metrics,
) -> anyhow::Result<()> {
    let extender = Arc::new(Extender {
        leader: Leader::new(&client, name, &options.pod_name),
        policy: options.policy,
        placed,
        turns: Turns::default(),
        metrics: metrics.clone(),
        client,
    });
    let routes = routes::routes(extender.clone());
    let others = async {
        let Some(port) = options.others_port else { return Ok(()) };
        let certificate = Certificate::Extender { name: format!("{name}-extender") };
        let acceptor = certificate.maintain(extender.client.clone(), None).await;
        let routes = routes.clone().layer(from_fn_with_state((extender.clone(), port), routes::to_leader));
        server::serve(SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)), Some(acceptor), routes).await
    };
    let loops = async {
        tokio::join!(
            follow::nodes(&extender),
            follow::pods(&extender),
            extender.leader.follow(&metrics.leader),
            pending::tend(&extender),
            preemption::serve(&extender),
            unpatched::tell(&extender),
        );
        Ok(())
    };
    let own =
        server::serve(SocketAddr::from((Ipv4Addr::LOCALHOST, options.extender_port)), None, routes.clone());
    tokio::try_join!(own, others, loops).map(drop)
}
