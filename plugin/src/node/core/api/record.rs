//! Writes the node's record, for the extender.

use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use tokio::time::{sleep, timeout};

use super::{Api, RETRY, call};
use crate::complaint::Complaint;
use crate::records::NodeRecord;

/// The Node may have been made anew. A patch that changes nothing stores nothing.
const REFRESH: Duration = Duration::from_secs(60);
const WITHDRAW_PATIENCE: Duration = Duration::from_secs(2);
/// How long the plugin serves on without a record, for the pods that were bound just before it went.
const LAST_CALL: Duration = Duration::from_secs(1);

impl Api {
    /// The first write has no record yet, and so clears that of a plugin which was killed.
    pub(super) async fn keep_record(&self) {
        let (mut records, mut complaint) = (self.record.subscribe(), Complaint::default());
        loop {
            let record = records.borrow_and_update().clone();
            match self.annotate(record.as_ref()).await {
                Ok(()) => {
                    complaint.clear();
                    drop(timeout(REFRESH, records.changed()).await);
                }
                Err(error) => {
                    complaint.raise(format!("cannot publish the cards on the node {}: {error:#}", self.node));
                    sleep(RETRY).await;
                }
            }
        }
    }

    /// The kubelet fails a pod that arrives while no plugin runs, so the extender is told to send none.
    pub(super) async fn withdraw_record(&self) {
        match timeout(WITHDRAW_PATIENCE, self.annotate(None)).await {
            Ok(Ok(())) => sleep(LAST_CALL).await,
            _ => tracing::warn!("the annotation {} stays on the node {}", NodeRecord::ANNOTATION, self.node),
        }
    }

    async fn annotate(&self, record: Option<&NodeRecord>) -> anyhow::Result<()> {
        let patch = Patch::Merge(NodeRecord::patch(record));
        let nodes = kube::Api::<Node>::all(self.client.clone());
        call(nodes.patch_metadata(&self.node, &PatchParams::default(), &patch)).await.map(drop)
    }
}
