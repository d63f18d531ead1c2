//! Tells the pods of a card about each other, if their priorities or weights differ from the default.

use std::sync::Arc;
use std::thread;

use gpuslice_api::Folder;
use gpuslice_compute::{Guest, Host};
use tokio::runtime::Handle;

use super::Core;
use super::store::Entry;
use crate::complaint::Complaint;

/// Starts a thread of its own, so that a slow driver or API server does not silence it.
pub fn spawn(core: Arc<Core>) -> std::io::Result<()> {
    let (mut host, mut complaint) = (Host::default(), Complaint::default());
    let (mut pods, runtime) = (core.store().changed.subscribe(), Handle::current());
    let serve = move || {
        loop {
            let guest =
                |entry: &Entry| Guest { folder: Folder::at(&entry.folder), grant: entry.grant.clone() };
            let guests: Vec<Guest> = core.store().entries().iter().map(guest).collect();
            match host.round(&guests, |_| true) {
                Ok(()) if host.is_idle() => {
                    complaint.clear();
                    drop(runtime.block_on(pods.changed()));
                }
                Ok(()) => complaint.clear(),
                Err(error) => complaint.raise(format!("a pod is left to the driver's time slices: {error}")),
            }
        }
    };
    thread::Builder::new().name("compute".into()).spawn(serve).map(drop)
}
