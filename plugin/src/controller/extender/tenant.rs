//! Who a pod is, as far as placing it and others depends on that.

use gpuslice_api::Placement;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodName {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tenant {
    pub id: PodName,
    /// The UID of its ReplicaSet, Job or other controller.
    pub workload: Option<String>,
    pub placement: Placement,
}
