//! Events on pods, and evictions.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, EvictParams, PostParams, Preconditions};
use tokio::time::sleep;

use super::{Api, RETRY, call};
use crate::complaint::Complaint;

/// The least time between two calls, whatever the pods do.
const PACE: Duration = Duration::from_millis(200);
/// How long a borrower that is ended gets to do that by itself. Its own grace period must not hold up an owner.
pub const END_GRACE: Duration = Duration::from_secs(5);
/// How often an event is tried while the API server is away.
const ATTEMPTS: usize = 120;

/// Something to tell a pod's owner.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    /// NAMESPACE/NAME.
    pub pod: String,
    pub uid: String,
    pub action: Action,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    /// A warning with this reason.
    Warn(&'static str),
    /// An eviction, and a warning if it succeeds.
    Evict,
    /// A deletion, which no disruption budget can refuse. Unlike an eviction, the chart can confine it to this node.
    End,
}

impl Api {
    pub(super) async fn send_notices(&self) {
        let (mut unsent, mut complaint) = (self.unsent.lock().await, Complaint::default());
        while let Some(notice) = unsent.recv().await {
            let sent = match notice.action {
                Action::Warn(reason) => self.warn(&notice, reason).await,
                Action::Evict | Action::End => self.evict(&notice).await,
            };
            if let Err(error) = sent {
                complaint.raise(format!("{:?} failed for {}: {error:#}", notice.action, notice.pod));
            }
            sleep(PACE).await;
        }
    }

    /// A disruption budget may refuse an eviction. The audit asks again for as long as the pod stays over.
    async fn evict(&self, notice: &Notice) -> anyhow::Result<()> {
        let is_due =
            self.pods.borrow().get(&notice.pod).is_some_and(|pod| pod.uid == notice.uid && !pod.terminating);
        if !is_due {
            return Ok(());
        }
        let (namespace, name) = notice.pod.split_once('/').unwrap_or_default();
        let preconditions = Some(Preconditions { uid: Some(notice.uid.clone()), resource_version: None });
        let options = DeleteParams { preconditions, ..DeleteParams::default() };
        let pods = kube::Api::<Pod>::namespaced(self.client.clone(), namespace);
        if notice.action == Action::End {
            // The kubelet then also ends forked children, for whose sake the driver would keep the memory.
            let options = options.grace_period(END_GRACE.as_secs() as u32);
            return call(pods.delete(name, &options)).await.map(|_| self.evictions.inc());
        }
        call(pods.evict(name, &EvictParams { delete_options: Some(options), ..EvictParams::default() }))
            .await?;
        self.evictions.inc();
        self.warn(notice, "GpuBudgetEviction").await
    }

    async fn warn(&self, notice: &Notice, reason: &str) -> anyhow::Result<()> {
        let (namespace, name) = notice.pod.split_once('/').unwrap_or_default();
        let now = Some(Time(Timestamp::now()));
        let event = Event {
            metadata: ObjectMeta { generate_name: Some("gpuslice-".into()), ..ObjectMeta::default() },
            involved_object: ObjectReference {
                api_version: Some("v1".into()),
                kind: Some("Pod".into()),
                namespace: Some(namespace.into()),
                name: Some(name.into()),
                uid: Some(notice.uid.clone()),
                ..ObjectReference::default()
            },
            type_: Some("Warning".into()),
            reason: Some(reason.into()),
            message: Some(notice.message.clone()),
            source: Some(EventSource { component: Some("gpuslice".into()), host: Some(self.node.clone()) }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Event::default()
        };
        let events = kube::Api::<Event>::namespaced(self.client.clone(), namespace);
        let mut attempts = 1..ATTEMPTS;
        loop {
            match call(events.create(&PostParams::default(), &event)).await {
                Err(error) if !is_refusal(&error) && attempts.next().is_some() => sleep(RETRY).await,
                sent => return sent.map(drop),
            }
        }
    }
}

fn is_refusal(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code < 500 && status.code != 429)
}
