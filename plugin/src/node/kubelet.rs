//! The kubelet's protocols, and the calls that we make to it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

pub use self::device_plugin::device_plugin_server::{DevicePlugin, DevicePluginServer};
use self::device_plugin::registration_client::RegistrationClient;
pub use self::device_plugin::*;
use self::pod_resources::pod_resources_lister_client::PodResourcesListerClient;
use super::offer::Resource;
use super::owners::Holder;

#[allow(dead_code)]
mod device_plugin {
    tonic::include_proto!("v1beta1");
}

#[allow(dead_code)]
mod pod_resources {
    tonic::include_proto!("v1");
}

const SOCKET: &str = "kubelet.sock";
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// PodResources wraps each id in an entry of its own, so its list can be larger than the one we offer.
const MAX_POD_LIST: usize = 32 << 20;

/// Where the kubelet listens.
pub struct Kubelet {
    pub plugin_dir: PathBuf,
    pub pod_resources_dir: PathBuf,
}

impl Kubelet {
    /// Tells the kubelet to connect to the socket that serves `resource`.
    pub async fn register(&self, resource: Resource) -> anyhow::Result<()> {
        let registrant = Registrant {
            version: "v1beta1".into(),
            socket_name: resource.socket_name().into(),
            resource: resource.name().into(),
            abilities: Some(resource.abilities()),
        };
        let mut client = RegistrationClient::new(connect(&self.plugin_dir).await?);
        client.register(registrant).await.context("the kubelet refused the registration")?;
        Ok(())
    }

    /// Lists the pods that have not ended, with what each holds of ours.
    pub async fn holders(&self) -> anyhow::Result<Vec<Holder>> {
        let channel = connect(&self.pod_resources_dir).await?;
        let mut client = PodResourcesListerClient::new(channel).max_decoding_message_size(MAX_POD_LIST);
        let reply =
            client.list(pod_resources::Everything {}).await.context("the kubelet did not list its pods")?;
        Ok(reply.into_inner().pods.iter().map(holder).collect())
    }
}

fn holder(pod: &pod_resources::Pod) -> Holder {
    let held = |resource: Resource| {
        let devices = pod.containers.iter().flat_map(|container| &container.devices);
        devices
            .filter(|devices| devices.resource == resource.name())
            .flat_map(|devices| devices.ids.clone())
            .collect()
    };
    Holder {
        pod: format!("{}/{}", pod.namespace, pod.name),
        slices: held(Resource::Slices),
        tokens: held(Resource::Access),
    }
}

async fn connect(folder: &Path) -> anyhow::Result<Channel> {
    let path = folder.join(SOCKET);
    let socket = path.clone();
    let dial = tower::service_fn(move |_| {
        let socket = socket.clone();
        async move { UnixStream::connect(socket).await.map(TokioIo::new) }
    });
    // The address only fills in the request's authority: `dial` ignores it.
    let endpoint =
        Endpoint::from_static("http://localhost").connect_timeout(CALL_TIMEOUT).timeout(CALL_TIMEOUT);
    let channel = endpoint.connect_with_connector(dial).await;
    channel.with_context(|| format!("cannot reach the kubelet at {}", path.display()))
}

impl Mount {
    pub fn new(on_host: &Path, in_container: &Path, read_only: bool) -> Self {
        Self {
            on_host: on_host.display().to_string(),
            in_container: in_container.display().to_string(),
            read_only,
        }
    }
}
