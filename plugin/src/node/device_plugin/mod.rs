//! The device plugin: the front end that offers the node's cards to the kubelet, as two resources.
//!
//! The kubelet never says which pod an `Allocate` call is for, but it allocates one pod's containers
//! back to back, sidecar first. So slices, picked by [`preference`], open a pairing with a fresh folder in
//! the store, and each token joins the newest pairing. Before a container starts, [`owners`] checks that
//! guess against the kubelet's own account. The [`survey`] turns the cards and the audit into the [`offer`].

mod driver;
mod garbage;
mod handover;
mod kubelet;
mod offer;
mod owners;
mod preference;
mod registration;
mod resource;
mod rivals;
mod service;
mod survey;

use std::sync::Arc;

use tokio::sync::watch;

use self::driver::Driver;
use self::kubelet::Kubelet;
use self::offer::Offer;
use self::resource::Resource;
use super::core::Core;
use super::options::Options;
use crate::records::CardOffer;

/// What the plugin's loops and the two resources' services share.
pub struct Node {
    core: Arc<Core>,
    driver: Driver,
    kubelet: Kubelet,
    /// It has no cards until the first survey.
    offer: watch::Sender<Offer>,
    /// The resources that the kubelet is watching now.
    registered: watch::Sender<Vec<Resource>>,
}

impl Node {
    pub fn new(core: Arc<Core>, options: &Options) -> anyhow::Result<Self> {
        Ok(Self {
            core,
            driver: Driver::chosen_by(options)?,
            kubelet: Kubelet::new(&options.plugin_dir, &options.pod_resources_dir),
            offer: watch::Sender::default(),
            registered: watch::Sender::default(),
        })
    }

    pub fn offers(&self) -> Vec<CardOffer> {
        self.offer.borrow().cards.clone()
    }

    /// Serves for ever, unless the slices are too many to offer. `own_pod` is the pod that the plugin runs in.
    pub async fn serve(self: &Arc<Self>, own_pod: Option<&str>) -> anyhow::Result<()> {
        let registered = async {
            tokio::join!(
                registration::keep(self, Resource::Slices),
                registration::keep(self, Resource::Access)
            )
        };
        tokio::select! {
            result = survey::keep(self, own_pod) => result,
            _ = registered => Ok(()),
        }
    }
}
