//! The device plugin protocol, for one resource.

use std::sync::Arc;

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::kubelet::ABILITIES;
use super::kubelet::{
    Abilities, Choices, DeviceList, DevicePlugin, Handovers, Nothing, Selection, Selections,
};
use super::resource::Resource;
use super::{Node, handover, owners, preference, survey};
use crate::node::core::pairing::Ids;

/// Our end of one of the kubelet's watches on the device list.
pub type Watch = mpsc::Sender<Result<DeviceList, Status>>;

type Reply<T> = Result<Response<T>, Status>;

pub struct Service {
    pub node: Arc<Node>,
    pub resource: Resource,
    /// Where new watches go to be answered.
    pub watches: mpsc::UnboundedSender<Watch>,
}

#[tonic::async_trait]
impl DevicePlugin for Service {
    type ListAndWatchStream = ReceiverStream<Result<DeviceList, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Nothing>) -> Reply<Abilities> {
        Ok(Response::new(ABILITIES))
    }

    async fn list_and_watch(&self, _: Request<Nothing>) -> Reply<Self::ListAndWatchStream> {
        let (watch, lists) = mpsc::channel(1);
        self.watches.send(watch).map_err(|_| Status::unavailable("the plugin is registering again"))?;
        Ok(Response::new(lists.into()))
    }

    /// An error here fails the pod for good.
    async fn get_preferred_allocation(&self, request: Request<Choices>) -> Reply<Selections> {
        let mut containers = Vec::new();
        for choice in request.into_inner().containers {
            let ids = match self.resource {
                Resource::Slices => preference::slices(&self.node, choice).await.map_err(refusal)?,
                Resource::Access => preference::tokens(self.node.core.store().entries(), choice),
            };
            containers.push(Selection { ids });
        }
        Ok(Response::new(Selections { containers }))
    }

    /// So does one here.
    async fn allocate(&self, request: Request<Selections>) -> Reply<Handovers> {
        let hand_over = match self.resource {
            Resource::Slices => handover::for_slices,
            Resource::Access => handover::for_token,
        };
        self.node.core.stirred.notify_one();
        let selections = request.into_inner().containers.into_iter();
        let handovers =
            selections.map(|selection| hand_over(&self.node, selection.ids.into_iter().collect()));
        Ok(Response::new(Handovers { containers: handovers.collect::<Result<_, _>>().map_err(refusal)? }))
    }

    /// An error here keeps the container from starting, and the kubelet tries again.
    async fn pre_start_container(&self, request: Request<Selection>) -> Reply<Nothing> {
        self.check(&request.into_inner().ids.into_iter().collect()).await.map_err(refusal)?;
        Ok(Response::new(Nothing {}))
    }
}

impl Service {
    async fn check(&self, ids: &Ids) -> anyhow::Result<()> {
        let node = &self.node;
        let holders = node.kubelet.holders().await?;
        let holder = owners::holder_of(self.resource, ids, &holders)?;
        let is_new = owners::entry_of(holder, node.core.store().entries())
            .is_some_and(|own| own.pairing.owner.is_none());
        if let Some(api) = node.core.api.as_ref().filter(|_| is_new) {
            api.pods_once(|pods| pods.contains_key(&holder.pod)).await;
            // A list from before that wait might put a newer pod's entry down to an older pod.
            survey::identify(node, &node.kubelet.holders().await?)?;
        }
        Ok(owners::check(self.resource, ids, node.core.store().entries(), holder)?)
    }
}

/// The kubelet shows the message in the pod's status and events.
fn refusal(error: anyhow::Error) -> Status {
    let message = format!("gpuslice: {error:#}");
    tracing::warn!("{message}");
    Status::failed_precondition(message)
}
