//! Who a pod is, as far as placing it and others depends on that.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use gpuslice_api::Placement;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodName {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

/// A pod's ReplicaSet, Job or other controller, as a hash of its UID. A collision only keeps two pods apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workload(u64);

impl Workload {
    pub fn of(uid: &str) -> Self {
        Self(BuildHasherDefault::<DefaultHasher>::new().hash_one(uid))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tenant {
    pub id: PodName,
    pub workload: Option<Workload>,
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
