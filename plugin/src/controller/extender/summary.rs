//! The little that the extender keeps of a node or a pod.

use gpuslice_api::names::{ANNOTATION_PREFIX, SLICES_RESOURCE};
use gpuslice_api::{Bytes, Priority};
use k8s_openapi::api::core::v1;
use kube::ResourceExt;
use kube::api::{ApiResource, Object, ObjectMeta};
use serde::Deserialize;

use super::card::Need;
use super::rooms::Claim;
use super::tenant::{PodName, Tenant, Workload};
use crate::controller::pod::{Container, Spec};
use crate::layout::SIDECAR;
use crate::records::{NodeRecord, Plan, cards_asked, placement, terms};

/// Selects the pods that may hold slices. One that is terminating still does.
pub const UNFINISHED: &str = "status.phase!=Succeeded,status.phase!=Failed";

/// A pod from the API server, of which most is skipped unread.
pub type ApiPod = Object<Spec, Status>;

pub fn pod_resource() -> ApiResource {
    ApiResource::erase::<v1::Pod>(&())
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    start_time: Option<String>,
    nominated_node_name: String,
    conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Condition {
    reason: String,
    message: String,
}

/// A pod that requests slices.
pub struct PodSummary {
    pub id: PodName,
    pub node: Option<String>,
    pub claim: Claim,
    /// Whether the scheduler found nodes short of slices in all. It does not ask the extender about those.
    pub starved: bool,
    /// Its policy allows that, and the scheduler is not preempting for it already.
    pub may_preempt: bool,
    /// Why the scheduler last left it Pending.
    pub verdict: Option<String>,
}

impl PodSummary {
    pub fn of(pod: ApiPod) -> Option<Self> {
        let total = pod.spec.all_containers().map(Container::slices).fold(0, u64::saturating_add);
        if total == 0 {
            return None;
        }
        let cards = cards_asked(pod.annotations());
        let terms = terms(pod.annotations());
        let need = Need { slices: total.div_ceil(cards as u64), cards, limit: terms.memory_limit };
        let plan = Plan::of(pod.annotations());
        let placement = placement(pod.annotations());
        let controller = pod.owner_references().iter().find(|owner| owner.controller == Some(true));
        let workload = controller.map(|owner| Workload::of(&owner.uid));
        let labels =
            pod.labels().iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(",");
        let (priority, terminating) = (pod.spec.priority, pod.metadata.deletion_timestamp.is_some());
        let status = pod.status.unwrap_or_default();
        let starved = |it: &Condition| {
            it.reason == "Unschedulable" && it.message.contains(&format!("Insufficient {SLICES_RESOURCE}"))
        };
        let ObjectMeta { namespace, name, uid, .. } = pod.metadata;
        let id = PodName { namespace: namespace?, name: name?, uid: uid? };
        let (is_urgent, lends) = (terms.priority == Priority::High, terms.lends());
        let tenant =
            Tenant { id: id.clone(), workload, placement, priority, is_urgent, lends, terminating, labels };
        Some(Self {
            id,
            node: Some(pod.spec.node_name).filter(|node| !node.is_empty()),
            claim: Claim { need, plan, started: status.start_time.is_some(), tenant: tenant.into() },
            may_preempt: pod.spec.preemption_policy.as_deref() != Some("Never")
                && status.nominated_node_name.is_empty()
                && !terminating,
            verdict: status
                .conditions
                .iter()
                .find(|it| ["Unschedulable", "SchedulingGated"].contains(&&*it.reason))
                .map(|it| it.message.clone()),
            starved: status.conditions.iter().any(starved),
        })
    }
}

/// What the extender keeps of any pod.
pub enum Sighting {
    Holder(Box<PodSummary>),
    /// It has an annotation of ours, and was created while the webhook was not installed.
    Unpatched(PodName),
}

impl Sighting {
    pub fn of(pod: ApiPod) -> Option<Self> {
        let is_annotated = pod.annotations().keys().any(|name| name.starts_with(ANNOTATION_PREFIX));
        let has_sidecar = pod.spec.init_containers.iter().any(|container| container.name == SIDECAR);
        let requests_slices = pod.spec.all_containers().any(|container| container.slices() > 0);
        if is_annotated && !has_sidecar && !requests_slices {
            let ObjectMeta { namespace, name, uid, .. } = pod.metadata;
            return Some(Self::Unpatched(PodName { namespace: namespace?, name: name?, uid: uid? }));
        }
        PodSummary::of(pod).map(|pod| Self::Holder(pod.into()))
    }
}

/// Why a node has no cards to choose from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum NoCards {
    #[error("the node's gpuslice plugin offers no cards")]
    Absent,
    #[error("the node's gpuslice plugin lists its cards in a form that this controller cannot read")]
    Unreadable,
    #[error("the node's gpuslice plugin has another sliceSize than the controller")]
    SliceSize,
}

pub struct NodeSummary {
    pub name: String,
    record: Result<NodeRecord, NoCards>,
}

impl NodeSummary {
    pub fn of(node: ObjectMeta) -> Self {
        let text =
            node.annotations.as_ref().and_then(|all| all.get(NodeRecord::ANNOTATION)).ok_or(NoCards::Absent);
        let record = text.and_then(|text| NodeRecord::decode(text).or(Err(NoCards::Unreadable)));
        Self { name: node.name.unwrap_or_default(), record }
    }

    /// Its record, if its slices are the size that the webhook counts in.
    pub fn record(self, slice_size: Bytes) -> Result<NodeRecord, NoCards> {
        Some(self.record?).filter(|record| record.slice_size == slice_size).ok_or(NoCards::SliceSize)
    }
}
