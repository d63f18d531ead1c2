//! Binds a pod, after checking its node again against the API server and not against the watches.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::{ListParams, PostParams};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::{Mutex as Queue, OwnedMutexGuard};
use tokio::time::{sleep, timeout};

use super::Extender;
use super::answers::reason;
use super::card::Lack;
use super::rooms::{Claim, Claims, Preference, Rooms};
use super::summary::{ApiPod, NoCards, NodeSummary, PodSummary, UNFINISHED, pod_resource};
use crate::records::Plan;

/// How long a pod waits for the kubelet to admit another that it could be taken for.
const PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(10);
/// Less than the scheduler's `httpTimeout`, so that the pod's event has our message.
const DEADLINE: Duration = Duration::from_secs(25);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Order {
    pod_name: String,
    pod_namespace: String,
    #[serde(rename = "PodUID")]
    pod_uid: String,
    node: String,
}

#[derive(Debug, thiserror::Error)]
pub enum BindError {
    #[error("this replica does not lead")]
    NotLeader,
    #[error("the pod is gone, is bound already, or requests no slices")]
    NotWaiting,
    #[error(transparent)]
    NoCards(#[from] NoCards),
    #[error("another pod took the room first: {0}")]
    NoRoom(String),
    #[error("the node has yet to admit another pod of as many slices")]
    Confusable,
    #[error(transparent)]
    Api(#[from] kube::Error),
    #[error("the API server did not answer in time")]
    Timeout,
}

/// The binds of one node go one at a time, in order. Those of different nodes do not wait for each other.
#[derive(Default)]
pub struct Turns(Mutex<HashMap<String, Weak<Queue<()>>>>);

impl Turns {
    fn take(&self, node: &str) -> impl Future<Output = OwnedMutexGuard<()>> + use<> {
        let mut queues = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        queues.retain(|_, queue| queue.strong_count() > 0);
        let queue = queues.get(node).and_then(Weak::upgrade).unwrap_or_default();
        queues.insert(node.into(), Arc::downgrade(&queue));
        queue.lock_owned()
    }
}

pub async fn bind(extender: &Extender, order: &Order) -> Result<(), BindError> {
    timeout(DEADLINE, attempt(extender, order)).await.unwrap_or(Err(BindError::Timeout))
}

async fn attempt(extender: &Extender, order: &Order) -> Result<(), BindError> {
    let began = Instant::now();
    let pods = Api::<ApiPod>::namespaced_with(extender.client.clone(), &order.pod_namespace, &pod_resource());
    let pod = pods.get_opt(&order.pod_name).await?.and_then(PodSummary::of);
    let pod = pod.filter(|pod| pod.id.uid == order.pod_uid && pod.node.is_none());
    let claim = pod.ok_or(BindError::NotWaiting)?.claim;

    let _turn = extender.turns.take(&order.node).await;
    while began.elapsed() < PATIENCE && seems_confusable(extender, order, &claim) {
        sleep(POLL).await;
    }
    let plan = choose(extender, &read_rooms(extender, order).await?, &claim)?;
    // The API server copies the annotation to the pod in the same write, and only if the UID is still this one.
    let binding = json!({
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": order.pod_name, "uid": order.pod_uid, "annotations": {Plan::ANNOTATION: plan.to_string()}},
        "target": {"kind": "Node", "name": order.node},
    });
    let claim = Claim { plan: Some(plan), started: false, ..claim };
    extender.cluster().send(&order.node, &order.pod_uid, claim, Instant::now());
    let result = pods.create_subresource("binding", &order.pod_name, &PostParams::default(), &binding).await;
    // After any other error it may yet take effect.
    if matches!(&result, Err(kube::Error::Api(status)) if (400..500).contains(&status.code)) {
        extender.cluster().unsend(&order.node, &order.pod_uid);
    }
    Ok(result.map(|IgnoredAny| ())?)
}

fn seems_confusable(extender: &Extender, order: &Order, pod: &Claim) -> bool {
    let rooms =
        extender.cluster().node(&order.node).map(|node| node.rooms_without(|uid| uid == order.pod_uid));
    rooms.is_some_and(|rooms| matches!(choose(extender, &rooms, pod), Err(BindError::Confusable)))
}

/// Reads with no resource version see every earlier write, an earlier leader's bindings too.
async fn read_rooms(extender: &Extender, order: &Order) -> Result<Rooms, BindError> {
    // Taken first: a binding leaves these when the watch shows it, which may be after the list was made.
    let mut claims = Claims::new();
    if let Some(node) = extender.cluster().node(&order.node) {
        claims.extend(node.sent().map(|(uid, claim)| (uid.clone(), claim.clone())));
    }
    let nodes = Api::<Node>::all(extender.client.clone());
    let pods = Api::<ApiPod>::all_with(extender.client.clone(), &pod_resource());
    let on_node = ListParams::default().fields(&format!("spec.nodeName={},{UNFINISHED}", order.node));
    let (leads, node, pods) =
        tokio::try_join!(extender.leader.is_us(), nodes.get_metadata(&order.node), pods.list(&on_node))?;
    if !leads {
        return Err(BindError::NotLeader);
    }
    claims.extend(pods.items.into_iter().filter_map(PodSummary::of).map(|pod| (pod.id.uid, pod.claim)));
    claims.remove(&order.pod_uid);
    let cluster = extender.cluster();
    Ok(Rooms::of(&NodeSummary::of(node.metadata).record(cluster.slice_size)?, &claims)
        .bounded(cluster.max_limit_ratio))
}

fn choose(extender: &Extender, rooms: &Rooms, pod: &Claim) -> Result<Plan, BindError> {
    let (need, rooms) = (pod.need, extender.cluster().rooms_for(rooms, &pod.tenant));
    match rooms.choose(need, Preference::of(&pod.tenant, extender.policy)) {
        Some(plan) if rooms.would_confuse(need, &plan) => Err(BindError::Confusable),
        Some(plan) => Ok(plan),
        None => {
            let lack = rooms.lack(need).unwrap_or(Lack::Room);
            Err(BindError::NoRoom(reason(
                lack,
                need,
                rooms.largest(need.cards),
                extender.cluster().slice_size,
            )))
        }
    }
}

#[cfg(test)]
#[path = "bind_tests.rs"]
mod tests;
