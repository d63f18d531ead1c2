//! Keeps the summaries in step with the API server.

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::Config;

use super::Extender;
use super::summary::{ApiPod, NodeSummary, Sighting, UNFINISHED, pod_resource};
use crate::mirror::{Change, mirror};

pub async fn nodes(extender: &Extender) {
    let api = Api::<PartialObjectMeta<Node>>::all(extender.client.clone());
    let apply = |change| match change {
        Change::Set(node) => extender.cluster().set_node(node),
        Change::Remove(NodeSummary { name, .. }) => extender.cluster().remove_node(&name),
        Change::Replace(nodes) => extender.cluster().replace_nodes(nodes),
    };
    mirror("nodes", api, Config::default(), |node| Some(NodeSummary::of(node.metadata)), apply).await;
}

pub async fn pods(extender: &Extender) {
    let api = Api::<ApiPod>::all_with(extender.client.clone(), &pod_resource());
    let apply = |change| {
        let cluster = &mut *extender.cluster();
        match change {
            Change::Set(Sighting::Holder(pod)) => cluster.set_pod(*pod),
            Change::Remove(Sighting::Holder(pod)) => cluster.remove_pod(&pod),
            Change::Set(Sighting::Unpatched(pod)) => drop(cluster.unpatched.insert(pod.uid.clone(), pod)),
            Change::Remove(Sighting::Unpatched(pod)) => drop(cluster.unpatched.remove(&pod.uid)),
            Change::Replace(all) => {
                let mut holders = Vec::new();
                cluster.unpatched.clear();
                for sighting in all {
                    match sighting {
                        Sighting::Holder(pod) => holders.push(*pod),
                        Sighting::Unpatched(pod) => drop(cluster.unpatched.insert(pod.uid.clone(), pod)),
                    }
                }
                cluster.replace_pods(holders);
            }
        }
        extender.metrics.unpatched.set(cluster.unpatched.len() as i64);
    };
    mirror("pods", api, Config::default().fields(UNFINISHED), Sighting::of, apply).await;
}
