//! The device plugin: one process a node, offering two resources.
//!
//! The kubelet never says which pod an `Allocate` call is for, but it allocates one pod's containers
//! back to back, sidecar first. So slices open a [`pairing::Pairing`], with a fresh folder in the
//! [`store`], and each token joins the newest pairing. Before a container starts, [`owners`] checks
//! that guess against the kubelet's own account.

mod cards;
mod driver;
mod files;
mod handover;
mod install;
mod kubelet;
mod offer;
mod owners;
mod pairing;
mod placement;
mod registration;
mod service;
mod slice;
mod store;
mod sweep;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Context;
use gpuslice_api::{Bytes, parse_size};

use self::cards::Card;
use self::driver::Driver;
use self::kubelet::Kubelet;
use self::offer::Resource;
use self::store::Store;
use crate::complaint::Complaint;

/// How often a node with no usable card looks again.
const CARD_RETRY: Duration = Duration::from_secs(10);

/// The flags of `gpuslice-plugin node`. Folders have the same path here as on the host.
#[derive(clap::Args)]
pub struct Options {
    /// The size of one slice; the controller must be given the same
    #[arg(long, value_parser = parse_size, default_value = "256Mi")]
    slice_size: Bytes,
    /// Memory to keep back on each card, besides what the driver reserves
    #[arg(long, value_parser = parse_size)]
    hold_back: Option<Bytes>,
    /// Hand over device nodes and the libraries in this folder, instead of asking NVIDIA's runtime
    #[arg(long)]
    driver_dir: Option<PathBuf>,
    /// With --driver-dir, the folder of the host's device nodes
    #[arg(long, default_value = "/dev")]
    device_dir: PathBuf,
    /// The kubelet's folder of device plugin sockets
    #[arg(long, default_value = "/var/lib/kubelet/device-plugins")]
    plugin_dir: PathBuf,
    /// The kubelet's folder with the PodResources socket
    #[arg(long, default_value = "/var/lib/kubelet/pod-resources")]
    pod_resources_dir: PathBuf,
    /// Where pods' folders are kept, on tmpfs
    #[arg(long, default_value = "/run/gpuslice-pods")]
    pods_dir: PathBuf,
    /// Where each build of the shim is kept, on a disk that allows execution
    #[arg(long, default_value = "/var/lib/gpuslice")]
    builds_dir: PathBuf,
    /// The folder with this build's bin/gpuslice and lib/libgpuslice.so
    #[arg(long, default_value = "/usr/local")]
    prefix: PathBuf,
    /// The pod that this plugin runs in, as NAMESPACE/NAME
    #[arg(long)]
    own_pod: Option<String>,
}

/// What the two resources' services and the sweep share.
struct Node {
    cards: Vec<Card>,
    slice_size: Bytes,
    driver: Driver,
    /// The installed copy of this build.
    build: PathBuf,
    kubelet: Kubelet,
    store: Mutex<Store>,
}

impl Node {
    fn store(&self) -> MutexGuard<'_, Store> {
        self.store.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Runs the plugin. It returns only if it cannot start.
pub async fn run(options: Options) -> anyhow::Result<()> {
    let driver = match options.driver_dir {
        Some(libraries) => Driver::in_folder(libraries, options.device_dir)?,
        None => Driver::NvidiaRuntime,
    };
    let cards = wait_for_cards(&driver).await;
    let slices = offer::slices(&cards, options.slice_size, options.hold_back.unwrap_or_default())?;
    let build = install::install(&options.prefix, &options.builds_dir)?;
    let store = Store::open(&options.pods_dir)
        .with_context(|| format!("cannot keep pods' folders in {}", options.pods_dir.display()))?;
    tracing::info!(
        "offering {} slices of {}, with the shim in {}",
        slices.devices.len(),
        options.slice_size,
        build.display()
    );
    let node = Arc::new(Node {
        cards,
        slice_size: options.slice_size,
        driver,
        build,
        kubelet: Kubelet { plugin_dir: options.plugin_dir, pod_resources_dir: options.pod_resources_dir },
        store: Mutex::new(store),
    });
    tokio::join!(
        registration::keep(&node, Resource::Slices, slices),
        registration::keep(&node, Resource::Access, offer::tokens()),
        sweep::keep(&node, options.own_pod.as_deref()),
    );
    Ok(())
}

/// A node without cards, or whose driver is still being installed, is no reason to crash in a loop.
async fn wait_for_cards(driver: &Driver) -> Vec<Card> {
    let mut complaint = Complaint::default();
    loop {
        match cards::discover(driver) {
            Ok(cards) => return cards,
            Err(error) => complaint.raise(format!("offering nothing: {error:#}")),
        }
        tokio::time::sleep(CARD_RETRY).await;
    }
}
