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

use super::kubelet::DevicePluginServer;
use super::resource::Resource;
use super::service::{Service, Watch};
use super::{Node, offer};
use crate::complaint::Complaint;

const RETRY: Duration = Duration::from_millis(100);
/// How long the kubelet gets to ask for the devices, once it has accepted the registration.
const WATCH_TIMEOUT: Duration = Duration::from_secs(10);

/// Offers `resource` for ever, from when the node has a card.
pub async fn keep(node: &Arc<Node>, resource: Resource) {
    let mut complaint = Complaint::default();
    drop(node.offer.subscribe().wait_for(|offer| !offer.cards.is_empty()).await);
    loop {
        let Err(error) = serve(node, resource, &mut complaint).await;
        if node.registered.send_if_modified(|all| all.extract_if(.., |one| *one == resource).count() > 0) {
            node.core.stirred.notify_one();
        }
        complaint.raise(format!("{} is not registered: {error:#}", resource.name()));
        sleep(RETRY).await;
    }
}

/// Serves one kubelet. Its watch closes when it exits or drops us, which is the sign to start again.
async fn serve(
    node: &Arc<Node>,
    resource: Resource,
    complaint: &mut Complaint,
) -> anyhow::Result<Infallible> {
    // A new kubelet deletes every plugin's socket and then listens, so ours is made only once it answers.
    let registrar = node.kubelet.registrar().await?;
    let socket = node.kubelet.plugin_dir.join(resource.socket_name());
    let listener = listen(&socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
    let (watches, mut new_watches) = mpsc::unbounded_channel();
    let service = DevicePluginServer::new(Service { node: node.clone(), resource, watches });
    let server = Server::builder().serve_with_incoming(service, UnixListenerStream::new(listener));
    let session = async {
        registrar.register(resource).await?;
        let watch = timeout(WATCH_TIMEOUT, new_watches.recv()).await.ok().flatten();
        let watch = watch.context("the kubelet did not ask for the devices")?;
        tracing::info!("{} is registered", resource.name());
        complaint.clear();
        node.registered.send_modify(|all| all.push(resource));
        node.core.stirred.notify_one();
        feed(node, resource, &watch).await;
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

/// Sends the list, and again whenever it changes, until the watch closes.
async fn feed(node: &Node, resource: Resource, watch: &Watch) {
    let mut offers = node.offer.subscribe();
    loop {
        let list = match resource {
            Resource::Slices => offers.borrow_and_update().slices.clone(),
            Resource::Access => offer::tokens(),
        };
        if watch.send(Ok(list)).await.is_err() {
            return;
        }
        tokio::select! {
            () = watch.closed() => return,
            _ = offers.changed(), if resource == Resource::Slices => {}
        }
    }
}

fn listen(socket: &Path) -> io::Result<UnixListener> {
    match fs::remove_file(socket) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => UnixListener::bind(socket),
    }
}
