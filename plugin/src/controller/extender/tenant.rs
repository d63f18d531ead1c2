//! Who a pod is, as far as placing it and others depends on that.

use std::collections::BTreeMap;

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
    /// That of its PriorityClass, which decides preemption.
    pub priority: i32,
    /// Whether its `gpuslice.io/priority` is `high`.
    pub is_urgent: bool,
    pub lends: bool,
    pub terminating: bool,
    /// As `NAME=VALUE` between commas, which takes far less memory than a map.
    pub labels: String,
}

impl Tenant {
    pub fn labels(&self) -> BTreeMap<String, String> {
        let pairs = self.labels.split(',').filter_map(|pair| pair.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    }
}
