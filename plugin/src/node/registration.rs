//! Keeps one resource registered with the kubelet, across the kubelet's restarts.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, bail};
use tokio::net::UnixListener;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::Server;

use super::Node;
use super::kubelet::{DeviceList, DevicePluginServer};
use super::offer::Resource;
use super::service::Service;
use crate::complaint::Complaint;

const RETRY: Duration = Duration::from_millis(500);
/// How long the kubelet gets to ask for the devices, once it has accepted the registration.
const WATCH_TIMEOUT: Duration = Duration::from_secs(10);

/// Offers `devices` for ever.
pub async fn keep(node: &Arc<Node>, resource: Resource, devices: DeviceList) {
    let mut complaint = Complaint::default();
    loop {
        let Err(error) = serve(node, resource, &devices, &mut complaint).await;
        complaint.raise(format!("{} is not registered: {error:#}", resource.name()));
        sleep(RETRY).await;
    }
}

/// Serves one kubelet. Its watch closes when it exits or drops us, which is the sign to start again:
/// a new kubelet deletes every plugin's socket.
async fn serve(
    node: &Arc<Node>,
    resource: Resource,
    devices: &DeviceList,
    complaint: &mut Complaint,
) -> anyhow::Result<Infallible> {
    let socket = node.kubelet.plugin_dir.join(resource.socket_name());
    let listener = listen(&socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
    let (watches, mut new_watches) = mpsc::unbounded_channel();
    let service = DevicePluginServer::new(Service { node: node.clone(), resource, watches });
    let server = Server::builder().serve_with_incoming(service, UnixListenerStream::new(listener));
    let session = async {
        node.kubelet.register(resource).await?;
        let watch = timeout(WATCH_TIMEOUT, new_watches.recv()).await.ok().flatten();
        let watch = watch.context("the kubelet did not ask for the devices")?;
        if watch.send(Ok(devices.clone())).is_ok() {
            tracing::info!("{} is registered", resource.name());
            complaint.clear();
            watch.closed().await;
        }
        bail!("the kubelet hung up")
    };
    tokio::select! {
        result = server => {
            result?;
            bail!("{} was closed", socket.display())
        }
        result = session => result,
    }
}

fn listen(socket: &Path) -> io::Result<UnixListener> {
    match fs::remove_file(socket) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => UnixListener::bind(socket),
    }
}
