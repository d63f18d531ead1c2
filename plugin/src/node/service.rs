//! The device plugin protocol, for one resource.

use std::sync::Arc;

use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status};

use super::kubelet::{
    Abilities, Choices, DeviceList, DevicePlugin, Handovers, Nothing, Selection, Selections,
};
use super::offer::Resource;
use super::{Node, handover, owners, placement};

/// Our end of one of the kubelet's watches on the device list.
pub type Watch = mpsc::UnboundedSender<Result<DeviceList, Status>>;

type Reply<T> = Result<Response<T>, Status>;

pub struct Service {
    pub node: Arc<Node>,
    pub resource: Resource,
    /// Where new watches go to be answered.
    pub watches: mpsc::UnboundedSender<Watch>,
}

#[tonic::async_trait]
impl DevicePlugin for Service {
    type ListAndWatchStream = UnboundedReceiverStream<Result<DeviceList, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Nothing>) -> Reply<Abilities> {
        Ok(Response::new(self.resource.abilities()))
    }

    async fn list_and_watch(&self, _: Request<Nothing>) -> Reply<Self::ListAndWatchStream> {
        let (watch, lists) = mpsc::unbounded_channel();
        self.watches.send(watch).map_err(|_| Status::unavailable("the plugin is registering again"))?;
        Ok(Response::new(lists.into()))
    }

    async fn get_preferred_allocation(&self, request: Request<Choices>) -> Reply<Selections> {
        let containers = request.into_inner().containers.into_iter().map(|choice| {
            let (free, required) = (choice.free.into_iter().collect(), choice.required.into_iter().collect());
            Selection { ids: placement::best_fit(&free, &required, choice.count.try_into().unwrap_or(0)) }
        });
        Ok(Response::new(Selections { containers: containers.collect() }))
    }

    /// An error here fails the pod for good.
    async fn allocate(&self, request: Request<Selections>) -> Reply<Handovers> {
        let hand_over = match self.resource {
            Resource::Slices => handover::for_slices,
            Resource::Access => handover::for_token,
        };
        let selections = request.into_inner().containers.into_iter();
        let handovers =
            selections.map(|selection| hand_over(&self.node, selection.ids.into_iter().collect()));
        Ok(Response::new(Handovers { containers: handovers.collect::<Result<_, _>>().map_err(refusal)? }))
    }

    /// An error here keeps the container from starting, and the kubelet tries again.
    async fn pre_start_container(&self, request: Request<Selection>) -> Reply<Nothing> {
        let ids = request.into_inner().ids.into_iter().collect();
        let holders = self.node.kubelet.holders().await.map_err(refusal)?;
        owners::check(self.resource, &ids, self.node.store().entries(), &holders).map_err(refusal)?;
        Ok(Response::new(Nothing {}))
    }
}

/// The kubelet shows the message in the pod's status and events.
fn refusal(error: impl Into<anyhow::Error>) -> Status {
    let message = format!("gpuslice: {:#}", error.into());
    tracing::warn!("{message}");
    Status::failed_precondition(message)
}
