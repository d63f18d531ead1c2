//! Nodes and pods for the extender's tests. Card N has the UUID whose every byte is N.

use std::collections::BTreeMap;

use gpuslice_api::{Bytes, CardUuid};
use serde_json::{Value, json};

use super::card::Need;
use super::cluster::Cluster;
use super::rooms::Claim;
use super::summary::{NodeSummary, PodSummary};
use crate::records::{CardOffer, NodeRecord, Plan};

pub const SLICE: Bytes = Bytes::mib(256);

pub fn need(slices: u64, cards: usize) -> Need {
    Need { slices, cards, limit: None }
}

pub fn plan(cards: &[u8]) -> Plan {
    Plan(cards.iter().map(|number| CardUuid([*number; 16])).collect())
}

pub fn record(offers: &[u64]) -> NodeRecord {
    let offer = |(number, slices): (u8, &u64)| CardOffer {
        uuid: CardUuid([number; 16]),
        slices: *slices,
        whole: *slices,
        used: 0,
        model: format!("Model {number}"),
        note: None,
    };
    NodeRecord::new(SLICE, (0..).zip(offers).map(offer).collect(), BTreeMap::new())
}

pub fn node(name: &str, offers: &[u64]) -> Value {
    listed(name, &record(offers))
}

pub fn listed(name: &str, record: &NodeRecord) -> Value {
    json!({"metadata": {"name": name, "annotations": {NodeRecord::ANNOTATION: record.encode()}}})
}

/// A pod as the webhook leaves it. Its UID is its name.
pub fn pod(name: &str, need: Need) -> Value {
    let annotations = json!({
        "gpuslice.io/memory": SLICE.times(need.slices).quantity(),
        "gpuslice.io/cards": need.cards.to_string(),
    });
    let limits = json!({"gpuslice.io/slices": (need.slices * need.cards as u64).to_string()});
    json!({
        "metadata": {"name": name, "namespace": "team", "uid": name, "annotations": annotations},
        "spec": {"initContainers": [{"name": "gpuslice", "resources": {"limits": limits}}]},
    })
}

/// The claim of a pod with no wishes.
pub fn claim(slices: u64, cards: usize) -> Claim {
    summary(&pod("new", need(slices, cards))).claim
}

pub fn running(name: &str, slices: u64, node: &str, cards: &[u8]) -> Value {
    let mut pod = pod(name, need(slices, cards.len()));
    pod["metadata"]["annotations"][Plan::ANNOTATION] = plan(cards).to_string().into();
    pod["spec"]["nodeName"] = node.into();
    pod["status"] = json!({"phase": "Running", "startTime": "2026-01-01T00:00:00Z"});
    pod
}

pub fn summary(pod: &Value) -> PodSummary {
    PodSummary::of(serde_json::from_value(pod.clone()).unwrap()).unwrap()
}

pub fn node_summary(node: &Value) -> NodeSummary {
    NodeSummary::of(serde_json::from_value(node["metadata"].clone()).unwrap())
}

/// The pod with a `memory-limit` of so many slices.
pub fn borrowing(mut pod: Value, limit: u64) -> Value {
    pod["metadata"]["annotations"]["gpuslice.io/memory-limit"] = SLICE.times(limit).quantity().into();
    pod
}

pub fn cluster(nodes: &[Value], pods: &[Value]) -> Cluster {
    bounded_cluster(None, nodes, pods)
}

pub fn bounded_cluster(max_limit_ratio: Option<f64>, nodes: &[Value], pods: &[Value]) -> Cluster {
    let mut cluster = Cluster::new(SLICE, max_limit_ratio);
    cluster.replace_nodes(nodes.iter().map(node_summary).collect());
    cluster.replace_pods(pods.iter().map(summary).collect());
    cluster
}
