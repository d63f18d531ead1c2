//! The kubelet's protocols, and the calls that we make to it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status};

pub use self::device_plugin::device_plugin_server::{DevicePlugin, DevicePluginServer};
use self::device_plugin::registration_client::RegistrationClient;
pub use self::device_plugin::*;
use self::pod_resources::Everything;
use self::pod_resources::pod_resources_lister_client::PodResourcesListerClient;
use super::resource::Resource;
use crate::node::core::pairing::Ids;

#[allow(dead_code)]
mod device_plugin {
    tonic::include_proto!("v1beta1");
}

#[allow(dead_code)]
mod pod_resources {
    tonic::include_proto!("v1");
}

const SOCKET: &str = "kubelet.sock";
const DRA_DRIVER: &str = "gpu.nvidia.com";
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const RATE_PAUSE: Duration = Duration::from_millis(20);
/// PodResources wraps each id in an entry of its own, so its list can be larger than the one we offer.
const MAX_POD_LIST: usize = 32 << 20;

/// What both of our resources ask of the kubelet.
pub const ABILITIES: Abilities = Abilities { pre_start: true, preferred_allocation: true };

/// Where the kubelet listens.
pub struct Kubelet {
    pub plugin_dir: PathBuf,
    pod_resources_dir: PathBuf,
    /// The last list of pods, and when it was asked for. Callers take turns with it.
    latest: Mutex<Option<(Instant, Arc<Vec<Holder>>)>>,
}

/// A pod that has not ended, with all that its containers hold.
#[derive(Default)]
pub struct Holder {
    /// Its namespace and name.
    pub pod: String,
    pub slices: Ids,
    pub tokens: Ids,
    pub foreign: Vec<Foreign>,
}

/// A device of another plugin's.
#[derive(Clone)]
pub struct Foreign {
    pub resource: String,
    pub id: String,
}

/// An open line to the kubelet, on which to register.
pub struct Registrar(RegistrationClient<Channel>);

impl Registrar {
    /// Tells the kubelet to connect to the socket that serves `resource`.
    pub async fn register(mut self, resource: Resource) -> anyhow::Result<()> {
        let registrant = Registrant {
            version: "v1beta1".into(),
            socket_name: resource.socket_name().into(),
            resource: resource.name().into(),
            abilities: Some(ABILITIES),
        };
        self.0.register(registrant).await.map(drop).context("the kubelet refused the registration")
    }
}

impl Kubelet {
    pub fn new(plugin_dir: &Path, pod_resources_dir: &Path) -> Self {
        Self {
            plugin_dir: plugin_dir.into(),
            pod_resources_dir: pod_resources_dir.into(),
            latest: Mutex::default(),
        }
    }

    pub async fn registrar(&self) -> anyhow::Result<Registrar> {
        Ok(Registrar(RegistrationClient::new(connect(&self.plugin_dir).await?)))
    }

    /// Lists the pods that have not ended, with what each holds. The list is newer than this call, and
    /// containers that start together share one.
    pub async fn holders(&self) -> anyhow::Result<Arc<Vec<Holder>>> {
        let called = Instant::now();
        let mut latest = self.latest.lock().await;
        if let Some((_, holders)) = latest.as_ref().filter(|(asked, _)| *asked > called) {
            return Ok(holders.clone());
        }
        let asked = Instant::now();
        let reply = self.ask(|mut lister| async move { lister.list(Everything {}).await }).await;
        let holders =
            Arc::new(reply.context("the kubelet did not list its pods")?.pods.iter().map(holder).collect());
        *latest = Some((asked, Arc::clone(&holders)));
        Ok(holders)
    }

    /// The healthy devices of other plugins.
    pub async fn foreign_offers(&self) -> anyhow::Result<Vec<Foreign>> {
        let reply =
            self.ask(|mut lister| async move { lister.get_allocatable_resources(Everything {}).await }).await;
        Ok(foreign(reply.context("the kubelet did not list its devices")?.devices.iter()))
    }

    /// PodResources refuses more than 100 calls a second, from all of its callers together.
    async fn ask<T, F>(&self, call: impl Fn(PodResourcesListerClient<Channel>) -> F) -> anyhow::Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let channel = connect(&self.pod_resources_dir).await?;
        let lister = PodResourcesListerClient::new(channel).max_decoding_message_size(MAX_POD_LIST);
        let deadline = Instant::now() + CALL_TIMEOUT;
        loop {
            match call(lister.clone()).await {
                Err(status) if status.code() == Code::ResourceExhausted && Instant::now() < deadline => {
                    tokio::time::sleep(RATE_PAUSE).await;
                }
                reply => return Ok(reply?.into_inner()),
            }
        }
    }
}

fn holder(pod: &pod_resources::Pod) -> Holder {
    let devices = || pod.containers.iter().flat_map(|container| &container.devices);
    let held = |resource: Resource| {
        devices()
            .filter(|devices| devices.resource == resource.name())
            .flat_map(|devices| devices.ids.clone())
            .collect()
    };
    Holder {
        pod: format!("{}/{}", pod.namespace, pod.name),
        slices: held(Resource::Slices),
        tokens: held(Resource::Access),
        foreign: foreign(devices()).into_iter().chain(claimed(pod)).collect(),
    }
}

/// The cards that a pod has through NVIDIA's DRA driver, which calls the card of /dev/nvidia3 `gpu-3`.
fn claimed(pod: &pod_resources::Pod) -> impl Iterator<Item = Foreign> {
    let claims = pod.containers.iter().flat_map(|container| &container.claims);
    claims.flat_map(|claim| &claim.devices).filter(|device| device.driver == DRA_DRIVER).filter_map(
        |device| {
            let id = format!("nvidia{}", device.name.strip_prefix("gpu-")?);
            Some(Foreign { resource: format!("a ResourceClaim of {DRA_DRIVER}"), id })
        },
    )
}

fn foreign<'a>(devices: impl Iterator<Item = &'a pod_resources::Devices>) -> Vec<Foreign> {
    let others = devices.filter(|devices| Resource::ALL.iter().all(|ours| ours.name() != devices.resource));
    let each = |devices: &'a pod_resources::Devices| {
        devices.ids.iter().map(|id| Foreign { resource: devices.resource.clone(), id: id.clone() })
    };
    others.flat_map(each).collect()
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

#[cfg(test)]
mod tests {
    use super::pod_resources::{Claim, Claimed, Container, Pod};
    use super::*;

    #[test]
    fn a_card_that_nvidias_dra_driver_gave_is_foreign_and_another_makers_is_not() {
        let devices = [("gpu.nvidia.com", "gpu-3"), ("gpu.example.com", "gpu-0")];
        let devices = devices.map(|(driver, name)| Claimed { driver: driver.into(), name: name.into() });
        let container = Container { claims: vec![Claim { devices: devices.into() }], ..Container::default() };
        let foreign = holder(&Pod { containers: vec![container], ..Pod::default() }).foreign;
        assert_eq!(foreign.iter().map(|device| &device.id).collect::<Vec<_>>(), ["nvidia3"]);
    }
}
