//! All that the plugin does with the API server: it watches the node's [`pods`], writes the node's
//! [`record`], and sends [`notices`]. Each goes on trying by itself, so that an outage holds up nothing else.

mod notices;
mod pods;
mod record;

use std::time::Duration;

use anyhow::Context;
use prometheus::IntCounter;
use tokio::sync::{Mutex, Notify, mpsc, watch};

pub use self::notices::{Action, END_GRACE, Notice};
pub use self::pods::{Pod, Pods};
use super::update;
use crate::records::NodeRecord;

const RETRY: Duration = Duration::from_secs(1);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// How many notices may wait for the API server. Later ones are only logged.
const MAX_NOTICES: usize = 256;

pub struct Api {
    client: kube::Client,
    node: String,
    pods: watch::Sender<Pods>,
    record: watch::Sender<Option<NodeRecord>>,
    outbox: mpsc::Sender<Notice>,
    unsent: Mutex<mpsc::Receiver<Notice>>,
    pub evictions: IntCounter,
}

impl Api {
    /// It makes no call yet.
    pub async fn new(node: &str) -> anyhow::Result<Self> {
        let (outbox, unsent) = mpsc::channel(MAX_NOTICES);
        Ok(Self {
            client: kube::Client::try_default().await.context("cannot find the API server")?,
            node: node.into(),
            pods: watch::Sender::default(),
            record: watch::Sender::default(),
            outbox,
            unsent: Mutex::new(unsent),
            evictions: IntCounter::new(
                "evictions_total",
                "Pods evicted for staying over their limits, or for keeping an owner's memory.",
            )?,
        })
    }

    /// Works until `stop`, and then takes the node's record back. It rings `stirred` when the pods change.
    pub async fn serve<T>(&self, stirred: &Notify, stop: impl Future<Output = T>) {
        let record = async {
            tokio::select! {
                () = self.keep_record() => {}
                _ = stop => self.withdraw_record().await,
            }
        };
        tokio::select! {
            () = record => {}
            () = self.watch_pods(stirred) => {}
            () = self.send_notices() => {}
        }
    }

    /// The node's pods that request slices, as last seen.
    pub fn pods(&self) -> Pods {
        self.pods.borrow().clone()
    }

    /// Has the record written, if it is new.
    pub fn publish(&self, record: NodeRecord) {
        update(&self.record, Some(record));
    }

    /// Has a notice sent.
    pub fn send(&self, notice: Notice) {
        drop(self.outbox.try_send(notice));
    }
}

/// Gives a call a deadline. The client's own is long enough for a watch.
async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> anyhow::Result<T> {
    Ok(tokio::time::timeout(CALL_TIMEOUT, request).await.context("the API server did not answer")??)
}
