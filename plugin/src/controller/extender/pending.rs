//! Looks after pods that wait for room, in two cases that the scheduler leaves.
//!
//! When no node has enough slices in all, it never asks the extender, so its event gives no sizes. Those
//! pods get an event of ours. And when a pod ends, its watch may be ahead of ours: it asks at once, is
//! refused, and would not ask again for five minutes. A change to the refused pod makes it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use kube::Api;
use kube::api::{DynamicObject, Patch, PatchParams};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::Extender;
use super::answers::shortfall;
use super::cluster::Cluster;
use super::events::{timestamp, warn};
use super::leader::Holder;
use super::summary::pod_resource;
use super::tenant::PodName;
use crate::complaint::Complaint;

const PERIOD: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);
/// The most writes of each kind in one period.
const MAX_WRITES: usize = 20;
/// How soon a pod may get another event, if the figures have changed.
const UPDATE: Duration = Duration::from_secs(30);
/// How often the scheduler tries a pod by itself, and so how often an event is repeated.
const REPEAT: Duration = Duration::from_secs(300);
const RETRY_ANNOTATION: &str = "placement.gpuslice.io/retried";

/// Each starved pod's last event, by UID.
type Told = HashMap<String, (String, Instant)>;

pub async fn tend(extender: &Extender) {
    let (mut told, mut complaint) = (Told::new(), Complaint::default());
    loop {
        sleep(PERIOD).await;
        let now = Instant::now();
        extender.cluster().expire(now);
        let retries = retries(&mut extender.cluster(), now);
        let leads = extender.leader.last_seen() == Holder::Us && extender.cluster().is_whole();
        let notices = if leads { notices(&extender.cluster(), &mut told, now) } else { Vec::new() };
        let writes = async {
            let mut failure = None;
            for pod in &retries {
                failure = retry(extender, pod).await.err().or(failure);
            }
            for (pod, note) in &notices {
                failure = warn(&extender.client, pod, "NoRoom", note).await.err().or(failure);
            }
            failure
        };
        match timeout(TIMEOUT, writes).await.unwrap_or_else(|elapsed| Some(elapsed.into())) {
            Some(error) => complaint.raise(format!("cannot look after a Pending pod: {error}")),
            None => complaint.clear(),
        }
    }
}

/// Takes out the refused pods for which room has come since.
fn retries(cluster: &mut Cluster, now: Instant) -> Vec<PodName> {
    cluster.refused.retain(|_, (_, _, at)| now < *at + REPEAT);
    let Some(oldest) = cluster.refused.values().map(|(_, _, at)| *at).min() else { return Vec::new() };
    let changed: Vec<_> =
        cluster.nodes().map(|(_, node)| node).filter(|node| node.changed >= oldest).collect();
    let due = (cluster.refused.values())
        .filter(|(_, need, at)| changed.iter().any(|node| node.changed >= *at && node.rooms.fit(*need)));
    let due: Vec<PodName> = due.map(|(pod, ..)| pod.clone()).take(MAX_WRITES).collect();
    due.iter().for_each(|pod| drop(cluster.refused.remove(&pod.uid)));
    due
}

fn notices(cluster: &Cluster, told: &mut Told, now: Instant) -> Vec<(PodName, String)> {
    told.retain(|uid, (_, at)| cluster.starved.contains_key(uid) && now < *at + REPEAT);
    let (mut roomiest, mut notices) = (HashMap::new(), Vec::new());
    for (uid, (pod, need)) in &cluster.starved {
        let last = told.get(uid);
        if notices.len() == MAX_WRITES || last.is_some_and(|(_, at)| now < *at + UPDATE) {
            continue;
        }
        let best = *roomiest.entry(need.cards).or_insert_with(|| {
            cluster.nodes().filter_map(|(name, node)| Some((node.rooms.largest(need.cards)?, name))).max()
        });
        let mut note = shortfall(*need, best.map(|(slices, _)| slices), cluster.slice_size);
        match best {
            Some((slices, node)) if slices >= need.slices => {
                note += &format!(", on {node}, which the scheduler ruled out or has yet to try");
            }
            Some((1.., node)) => note += &format!(", on {node}"),
            _ => {}
        }
        if last.is_none_or(|(said, _)| *said != note) {
            told.insert(uid.clone(), (note.clone(), now));
            notices.push((pod.clone(), note));
        }
    }
    notices
}

/// Through the status, which takes annotations too, so that the controller needs no right to edit pods.
async fn retry(extender: &Extender, pod: &PodName) -> anyhow::Result<()> {
    let pods =
        Api::<DynamicObject>::namespaced_with(extender.client.clone(), &pod.namespace, &pod_resource());
    let patch = json!({"metadata": {"uid": pod.uid, "annotations": {RETRY_ANNOTATION: timestamp()}}});
    pods.patch_status(&pod.name, &PatchParams::default(), &Patch::Merge(patch)).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{cluster, need, node, pod, running, summary};
    use super::*;

    #[test]
    fn a_refused_pod_is_retried_once_when_room_comes_and_not_before() {
        let [large, small] =
            [("large", 20), ("small", 4)].map(|(name, slices)| running(name, slices, "a", &[0]));
        let mut cluster =
            cluster(&[node("a", &[30]), node("ruled-out", &[30])], &[large.clone(), small.clone()]);
        let (waiting, now) = (summary(&pod("p", need(16, 1))), Instant::now());
        cluster.refused.insert("p".into(), (waiting.id.clone(), waiting.claim.need, now));
        cluster.remove_pod(&summary(&small));
        assert_eq!(retries(&mut cluster, now), []);
        cluster.remove_pod(&summary(&large));
        assert_eq!([retries(&mut cluster, now), retries(&mut cluster, now)], [vec![waiting.id], vec![]]);
    }

    #[test]
    fn a_starved_pod_is_told_the_largest_room_and_again_only_when_that_is_news() {
        let mut starved = pod("p", need(40, 1));
        let message = "0/2 nodes are available: 2 Insufficient gpuslice.io/slices.";
        starved["status"] = json!({"conditions": [{"reason": "Unschedulable", "message": message}]});
        let mut cluster = cluster(&[node("a", &[30]), node("b", &[8])], &[starved, pod("new", need(40, 1))]);
        let (mut told, now) = (Told::new(), Instant::now());
        let mut notes = |cluster: &Cluster, after| -> Vec<String> {
            notices(cluster, &mut told, now + after).into_iter().map(|(_, note)| note).collect()
        };
        let first = "the pod needs 10240Mi on one card, and the largest room is 7680Mi, on a";
        assert_eq!(notes(&cluster, Duration::ZERO), [first]);
        assert!(notes(&cluster, UPDATE).is_empty());
        assert_eq!(notes(&cluster, REPEAT), [first]);
        cluster.set_pod(summary(&running("q", 30, "a", &[0])));
        assert!(notes(&cluster, REPEAT + PERIOD).is_empty());
        assert!(notes(&cluster, REPEAT + UPDATE)[0].ends_with("2048Mi, on b"));
    }
}
