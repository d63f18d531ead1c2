//! The node's pods that request slices, cut down to what the plugin needs.

use std::collections::BTreeMap;
use std::time::Duration;

use gpuslice_api::names::SLICES_RESOURCE;
use gpuslice_api::{CardUuid, Terms};
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use kube::api::ListParams;
use kube::runtime::watcher;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::Api;
use crate::count;
use crate::mirror::{Change, mirror};
use crate::node::core::update;
use crate::records::{Plan, cards_asked, placement};

/// The kubelet and the watch hear of a pod at about the same time, in either order.
const WATCH_PATIENCE: Duration = Duration::from_millis(500);
/// Long, since a guess strands a pod of several cards, and takes room that is planned for others. It is under
/// the 30 s that the kubelet gives `PreStartContainer`.
const LIST_PATIENCE: Duration = Duration::from_secs(20);
/// Whole pods are large, so a list is read a few at a time.
const PAGE: u32 = 32;

/// By NAMESPACE/NAME. Those that have ended are left out.
pub type Pods = BTreeMap<String, Pod>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    pub uid: String,
    /// In seconds.
    pub created: i64,
    /// What it requests, on all its cards together.
    pub slices: usize,
    pub cards: usize,
    /// Empty if the extender did not place it.
    pub plan: Vec<CardUuid>,
    /// Whether it rules out some cards, so that no others than the planned ones will do.
    pub is_choosy: bool,
    /// There are none if its annotations for them cannot be read, as after an edit that no webhook saw.
    pub terms: Option<Terms>,
    /// Whether the kubelet has reported on it.
    pub admitted: bool,
    pub terminating: bool,
}

impl Pod {
    /// How many slices it needs of each card.
    pub fn share(&self) -> Option<usize> {
        self.slices.checked_div(self.cards).filter(|share| share * self.cards == self.slices)
    }

    fn of(pod: &core::Pod) -> Option<Self> {
        let (spec, status) = (pod.spec.as_ref()?, pod.status.as_ref());
        let containers = spec.init_containers.iter().flatten().chain(&spec.containers);
        let mut limits = containers.filter_map(|container| container.resources.as_ref()?.limits.as_ref());
        let slices =
            count::parse(&limits.find_map(|limits| limits.get(SLICES_RESOURCE))?.0)?.try_into().ok()?;
        let ended = matches!(status.and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"));
        (!ended).then(|| Self {
            uid: pod.uid().unwrap_or_default(),
            created: pod.creation_timestamp().map_or(0, |time| time.0.as_second()),
            slices,
            cards: cards_asked(pod.annotations()),
            plan: Plan::of(pod.annotations()).map_or(Vec::new(), |Plan(cards)| cards),
            is_choosy: placement(pod.annotations()).is_choosy(),
            terms: terms(pod.annotations()),
            admitted: status.is_some_and(|status| status.start_time.is_some()),
            terminating: pod.metadata.deletion_timestamp.is_some(),
        })
    }
}

fn terms(annotations: &BTreeMap<String, String>) -> Option<Terms> {
    let mut terms = Terms::default();
    for key in Terms::KEYS {
        annotations.get(&key.annotation()).map_or(Ok(()), |text| terms.set(key, text)).ok()?;
    }
    if cards_asked(annotations) > 1 {
        (terms.lend, terms.memory_limit) = (Some(terms.lends()), None);
    }
    Some(terms)
}

/// A pod's name, and the pod unless it is to be left out.
type Sighting = (String, Option<Pod>);

fn sighting(pod: core::Pod) -> Sighting {
    (format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any()), Pod::of(&pod))
}

fn note(pods: &mut Pods, (name, pod): Sighting) {
    match pod {
        Some(pod) => pods.insert(name, pod),
        None => pods.remove(&name),
    };
}

impl Api {
    pub(super) async fn watch_pods(&self, stirred: &Notify) {
        let config = watcher::Config::default().fields(&self.on_this_node()).page_size(PAGE);
        let mut pods = Pods::new();
        let apply = |change: Change<Sighting>| {
            match change {
                Change::Set(seen) => note(&mut pods, seen),
                Change::Remove((name, _)) => drop(pods.remove(&name)),
                Change::Replace(all) => {
                    pods = all.into_iter().filter_map(|(name, pod)| Some((name, pod?))).collect()
                }
            }
            if update(&self.pods, pods.clone()) {
                stirred.notify_one();
            }
        };
        let api = kube::Api::all(self.client.clone());
        mirror("pods of this node", api, config, |pod| Some(sighting(pod)), apply).await;
    }

    /// The pods once they are `enough`, or as they are once the API server has answered or failed to. A watch
    /// can lag far behind the kubelet's after an outage, so it is not waited for long before the API server
    /// is asked outright.
    pub async fn pods_once(&self, enough: impl FnMut(&Pods) -> bool) -> Pods {
        let ask = async {
            sleep(WATCH_PATIENCE).await;
            let (pods, here) =
                (kube::Api::all(self.client.clone()), ListParams::default().fields(&self.on_this_node()));
            if let Ok(Ok(list)) = timeout(LIST_PATIENCE, pods.list(&here)).await {
                self.pods.send_modify(|pods| list.into_iter().for_each(|pod| note(pods, sighting(pod))));
            }
        };
        let mut watched = self.pods.subscribe();
        let watch = async { drop(watched.wait_for(enough).await) };
        tokio::select! {
            () = watch => {}
            () = ask => {}
        }
        self.pods()
    }

    fn on_this_node(&self) -> String {
        format!("spec.nodeName={}", self.node)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(annotations: Value, slices: &str, phase: &str) -> Option<Pod> {
        let sidecar = json!({"name": "gpuslice", "resources": {"limits": {SLICES_RESOURCE: slices}}});
        let pod = json!({
            "metadata": {"annotations": annotations},
            "spec": {"initContainers": [sidecar], "containers": []},
            "status": {"phase": phase},
        });
        Pod::of(&serde_json::from_value(pod).unwrap())
    }

    #[test]
    fn a_pod_is_read_as_the_webhook_and_the_extender_leave_it() {
        let plan = vec![CardUuid([1; 16]), CardUuid([2; 16])];
        let annotations =
            json!({"gpuslice.io/cards": " 2", Plan::ANNOTATION: Plan(plan.clone()).to_string()});
        assert_eq!(
            read(annotations, "1k", "Pending"),
            Some(Pod {
                slices: 1000,
                cards: 2,
                plan,
                terms: Some(Terms { lend: Some(false), ..Terms::default() }),
                ..Pod::default()
            })
        );
    }

    #[test]
    fn a_plan_or_terms_that_cannot_be_read_are_none_and_an_ended_pod_is_left_out() {
        let pod = read(json!({Plan::ANNOTATION: "0,1", "gpuslice.io/priority": "first"}), "8", "Pending");
        assert_eq!(pod, Some(Pod { slices: 8, cards: 1, ..Pod::default() }));
        assert_eq!(read(json!({}), "8", "Failed"), None);
    }
}
