//! What a node needs however its cards are offered. Nothing here knows the device plugin protocol.
//!
//! The [`monitor`] reads the cards, the [`store`] keeps each pod's grant and ledger, and the [`audit`] says who
//! holds the cards' memory. [`lending`] runs each card's arbiter. Only [`api`] needs the API server, and nothing waits long for it.

pub mod api;
pub mod audit;
pub mod cards;
pub mod compute;
mod files;
mod health;
pub mod install;
pub mod lending;
pub mod metrics;
pub mod monitor;
pub mod pairing;
pub mod placement;
mod selinux;
pub mod slice;
pub mod store;
pub mod trash;
pub mod usage;

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Context;
use tokio::sync::{Notify, watch};

use self::api::Api;
use self::audit::Findings;
use self::cards::Card;
use self::monitor::Pulse;
use self::slice::Slicing;
use self::store::Store;
use super::options::Options;

/// What the node's loops and its front end share.
pub struct Core {
    pub slicing: Slicing,
    /// The installed copy of this build.
    pub build: PathBuf,
    pub api: Option<Api>,
    store: Mutex<Store>,
    /// The latest reading of the cards, in NVML's order.
    pub cards: watch::Receiver<Vec<Card>>,
    pub pulse: watch::Receiver<Pulse>,
    pub findings: watch::Sender<Findings>,
    /// Rung when what the node can offer may have changed.
    pub stirred: Notify,
}

impl Core {
    pub async fn start(options: &Options) -> anyhow::Result<Self> {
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
        let (beats, pulse) = watch::channel(Err("the cards have not been read yet".into()));
        Ok(Self {
            slicing: Slicing { size: options.slice_size, hold_back: options.hold_back.unwrap_or_default() },
            build,
            api,
            store: Mutex::new(store),
            cards: monitor::spawn(options.driver_dir.clone(), options.recover_after, beats)?,
            pulse,
            findings: watch::Sender::default(),
            stirred: Notify::new(),
        })
    }

    pub fn store(&self) -> MutexGuard<'_, Store> {
        self.store.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Replaces a channel's value, and wakes its readers only if that changes it. Returns whether it did.
pub fn update<T: PartialEq>(channel: &watch::Sender<T>, value: T) -> bool {
    channel.send_if_modified(|old| {
        let changed = *old != value;
        *old = value;
        changed
    })
}
