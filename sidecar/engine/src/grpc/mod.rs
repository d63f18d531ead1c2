//! The Open Inference Protocol over gRPC. It is a caller like any other, and sends only tensors: nothing
//! from the network is ever unpickled, and it can load no model.

mod health;
mod link;
mod request;
mod service;
mod tensors;

#[allow(clippy::all, missing_docs)]
mod protocol {
    tonic::include_proto!("inference");
}

use std::io;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tokio::sync::oneshot;
use tonic::codec::CompressionEncoding;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic_health::pb::health_server::HealthServer;

use self::protocol::grpc_inference_service_server::GrpcInferenceServiceServer;
use self::request::MAX_MESSAGE;
use self::service::Service;

/// How long the last replies get to leave.
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

/// A running gRPC server.
pub struct Gateway {
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl Gateway {
    /// Serves the engine at `socket` to the callers of `listener`.
    pub fn start(listener: TcpListener, socket: PathBuf) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
        let ((stop, stopped), (close, closed)) = (oneshot::channel(), oneshot::channel::<()>());
        let serve = async move {
            let service = Arc::new(Service::new(socket));
            let inference = GrpcInferenceServiceServer::from_arc(service.clone())
                .max_decoding_message_size(MAX_MESSAGE)
                .accept_compressed(CompressionEncoding::Gzip)
                .accept_compressed(CompressionEncoding::Deflate);
            let health = HealthServer::from_arc(service)
                .accept_compressed(CompressionEncoding::Gzip)
                .accept_compressed(CompressionEncoding::Deflate);
            let routes = Server::builder().add_service(inference).add_service(health);
            let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
            let closed = async { drop(closed.await) };
            let server = tokio::spawn(routes.serve_with_incoming_shutdown(incoming, closed));
            let _ = stopped.await;
            drop(close);
            let _ = tokio::time::timeout(FLUSH_PATIENCE, server).await;
        };
        Ok(Self {
            stop,
            thread: thread::Builder::new().name("grpc".into()).spawn(move || runtime.block_on(serve))?,
        })
    }

    /// Sends the replies that it has, and stops.
    pub fn shut_down(self) {
        drop(self.stop);
        let _ = self.thread.join();
    }
}
