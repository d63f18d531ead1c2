//! The device plugin: one process a node, offering two resources.
//!
//! The kubelet never says which pod an `Allocate` call is for, but it allocates one pod's containers
//! back to back, sidecar first. So slices, picked by [`preference`], open a [`pairing::Pairing`] with a
//! fresh folder in the [`store`], and each token joins the newest pairing. Before a container starts,
//! [`owners`] checks that guess against the kubelet's own account.
//!
//! Beside that, the [`monitor`] reads the cards, the [`audit`] says who holds their memory, and the
//! [`survey`] turns both into the [`offer`]. Only [`api`] needs the API server, and nothing waits long for it.

mod api;
mod audit;
mod cards;
mod driver;
mod files;
mod handover;
mod health;
mod install;
mod kubelet;
mod metrics;
mod monitor;
mod offer;
mod options;
mod owners;
mod pairing;
mod placement;
mod preference;
mod registration;
mod resource;
mod rivals;
mod selinux;
mod service;
mod slice;
mod store;
mod survey;
mod sweep;
mod trash;

use std::future::pending;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use anyhow::Context;
use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, watch};

use self::api::Api;
use self::audit::Findings;
use self::cards::Card;
use self::driver::Driver;
use self::kubelet::Kubelet;
use self::offer::{Offer, Slicing};
pub use self::options::Options;
use self::resource::Resource;
use self::store::Store;
use crate::scrape;

/// What the plugin's loops and the two resources' services share.
struct Node {
    slicing: Slicing,
    driver: Driver,
    /// The installed copy of this build.
    build: PathBuf,
    kubelet: Kubelet,
    api: Option<Api>,
    store: Mutex<Store>,
    /// The latest reading of the cards, in NVML's order.
    cards: watch::Receiver<Vec<Card>>,
    findings: watch::Sender<Findings>,
    /// It has no cards until the first survey.
    offer: watch::Sender<Offer>,
    /// The resources that the kubelet is watching now.
    registered: watch::Sender<Vec<Resource>>,
    /// Rung to bring the next survey forward.
    stirred: Notify,
}

impl Node {
    fn store(&self) -> MutexGuard<'_, Store> {
        self.store.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Runs the plugin until SIGTERM. It has nothing to save then: it stores what it needs before each reply.
pub async fn run(options: Options) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let (pulse, probed) = watch::channel(Err("the cards have not been read yet".into()));
    let node = Arc::new(start(&options, pulse).await?);
    let probe = get(async move || {
        monitor::check(&probed.borrow(), Instant::now())
            .map_err(|cause| (StatusCode::SERVICE_UNAVAILABLE, cause))
    });
    let probes = Router::new().route("/healthz", probe);
    let scraped = node.clone();
    let metrics = async {
        match options.metrics_port {
            Some(port) => scrape::serve(port, probes, move || metrics::registry(&scraped)).await,
            None => pending().await,
        }
    };
    let until_stopped = async {
        match &node.api {
            Some(api) => api.serve(&node.stirred, terminate.recv()).await,
            None => drop(terminate.recv().await),
        }
    };
    let registered = async {
        tokio::join!(registration::keep(&node, Resource::Slices), registration::keep(&node, Resource::Access))
    };
    tokio::select! {
        result = survey::keep(&node, options.own_pod.as_deref()) => result,
        result = audit::keep(&node, !options.no_audit, options.evict_after) => result,
        result = metrics => result,
        _ = registered => Ok(()),
        () = until_stopped => Ok(()),
    }
}

async fn start(options: &Options, pulse: watch::Sender<monitor::Pulse>) -> anyhow::Result<Node> {
    let driver = Driver::chosen_by(options)?;
    selinux::share(&options.builds_dir, usize::MAX);
    // Deeper down are the pods' own files.
    selinux::share(&options.pods_dir, 1);
    let build = install::install(&options.prefix, &options.builds_dir)?;
    tracing::info!("the shim is in {}", build.display());
    let store = Store::open(&options.pods_dir, &options.builds_dir, &build, options.slice_size)
        .with_context(|| format!("cannot keep pods' folders in {}", options.pods_dir.display()))?;
    let api = match &options.node_name {
        Some(name) => Some(Api::new(name).await?),
        None => None,
    };
    Ok(Node {
        slicing: Slicing { size: options.slice_size, hold_back: options.hold_back.unwrap_or_default() },
        driver,
        build,
        kubelet: Kubelet::new(&options.plugin_dir, &options.pod_resources_dir),
        api,
        store: Mutex::new(store),
        cards: monitor::spawn(options.driver_dir.clone(), options.recover_after, pulse)?,
        findings: watch::Sender::default(),
        offer: watch::Sender::default(),
        registered: watch::Sender::default(),
        stirred: Notify::new(),
    })
}

/// Replaces a channel's value, and wakes its readers only if that changes it. Returns whether it did.
fn update<T: PartialEq>(channel: &watch::Sender<T>, value: T) -> bool {
    channel.send_if_modified(|old| {
        let changed = *old != value;
        *old = value;
        changed
    })
}
