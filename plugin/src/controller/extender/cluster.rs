//! Every node's rooms, kept up to date one change at a time so that a filter only looks them up.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpuslice_api::Bytes;

use super::card::Need;
use super::rooms::{Claim, Claims, Rooms};
use super::summary::{NoCards, NodeSummary, PodSummary};
use super::tenant::{PodName, Tenant};
use crate::records::NodeRecord;

/// How long after it was sent a binding may still take effect: the API server's limit on a request.
const IN_FLIGHT: Duration = Duration::from_secs(60);
/// How long room is kept for a pod that no longer asks for it. The scheduler asks every five minutes.
const KEEP: Duration = Duration::from_secs(360);

pub struct Cluster {
    pub slice_size: Bytes,
    /// How many times a card's size its pods' limits may add up to.
    pub max_limit_ratio: Option<f64>,
    nodes: HashMap<String, Node>,
    /// Unbound pods that the scheduler found [`PodSummary::starved`], by UID.
    pub starved: HashMap<String, (PodName, Need)>,
    /// Unbound pods for which the last filter left no node, by UID.
    pub refused: HashMap<String, (PodName, Need, Instant)>,
    /// Annotated pods that the webhook never saw, by UID.
    pub unpatched: HashMap<String, PodName>,
    /// Unbound pods for which preemption might make room, by UID.
    pub hopes: HashMap<String, Hope>,
    kept: HashMap<String, Kept>,
    has_nodes: bool,
    has_pods: bool,
}

pub struct Hope {
    pub claim: Claim,
    pub nodes: BTreeSet<String>,
    pub since: Instant,
}

/// Room that was made for a pod.
struct Kept {
    node: String,
    claim: Claim,
    since: Instant,
}

pub struct Node {
    record: Result<NodeRecord, NoCards>,
    max_limit_ratio: Option<f64>,
    claims: Claims,
    /// Bindings that this replica sent and the watch has not shown yet, by UID.
    sent: HashMap<String, (Claim, Instant)>,
    pub rooms: Rooms,
    /// The lowest priority among its pods, so that a filter need not read them all.
    lowest: i32,
    pub changed: Instant,
}

impl Node {
    fn new(max_limit_ratio: Option<f64>) -> Self {
        let (claims, sent, rooms) = Default::default();
        Self {
            record: Err(NoCards::Absent),
            max_limit_ratio,
            claims,
            sent,
            rooms,
            lowest: i32::MAX,
            changed: Instant::now(),
        }
    }

    pub fn no_cards(&self) -> Option<NoCards> {
        self.record.as_ref().err().copied()
    }

    pub fn is_leaving(&self, uid: &str) -> bool {
        self.claims.get(uid).is_some_and(|claim| claim.tenant.terminating)
    }

    pub fn sent(&self) -> impl Iterator<Item = (&String, &Claim)> {
        self.sent.iter().map(|(uid, (claim, _))| (uid, claim))
    }

    /// The rooms that it would have without some pods.
    pub fn rooms_without(&self, is_gone: impl Fn(&str) -> bool) -> Rooms {
        let claims = self.claims.iter().chain(self.sent()).filter(|(uid, _)| !is_gone(uid));
        self.record
            .as_ref()
            .map(|record| Rooms::of(record, claims).bounded(self.max_limit_ratio))
            .unwrap_or_default()
    }

    fn edit(&mut self, change: impl FnOnce(&mut Self)) {
        change(self);
        self.sent.retain(|uid, _| !self.claims.contains_key(uid));
        self.rooms = self.rooms_without(|_| false);
        self.lowest = self.claims.values().map(|claim| claim.tenant.priority).min().unwrap_or(i32::MAX);
        self.changed = Instant::now();
    }
}

impl Cluster {
    pub fn new(slice_size: Bytes, max_limit_ratio: Option<f64>) -> Self {
        let (nodes, starved, refused, unpatched, hopes, kept) = Default::default();
        Self {
            slice_size,
            max_limit_ratio,
            nodes,
            starved,
            refused,
            unpatched,
            hopes,
            kept,
            has_nodes: false,
            has_pods: false,
        }
    }

    /// Whether both nodes and pods have been listed.
    pub fn is_whole(&self) -> bool {
        self.has_nodes && self.has_pods
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name)
    }

    /// A node's rooms as one pod may use them.
    pub fn rooms_for<'a>(&self, rooms: &'a Rooms, pod: &Tenant) -> Cow<'a, Rooms> {
        let kept = self.kept.values().map(|kept| &kept.claim);
        rooms.seen_by(
            pod,
            kept.filter(|claim| claim.tenant.priority >= pod.priority && claim.tenant.id != pod.id),
        )
    }

    /// Notes nodes that would take a pod if only their cards had room.
    pub fn hope<'a>(&mut self, pod: &PodSummary, names: impl Iterator<Item = &'a str>, now: Instant) {
        let has_lesser = |name: &&str| {
            pod.may_preempt && self.node(name).is_some_and(|node| node.lowest < pod.claim.tenant.priority)
        };
        let mut nodes: Vec<String> = names.filter(has_lesser).map(String::from).collect();
        if !nodes.is_empty() {
            // The scheduler may name only a sample, without the node that earlier victims are still leaving.
            let is_clearing = |name: &&String| {
                self.node(name).is_some_and(|node| node.claims.keys().any(|uid| node.is_leaving(uid)))
            };
            nodes.extend(self.kept.get(&pod.id.uid).map(|kept| &kept.node).filter(is_clearing).cloned());
            let new = || Hope { claim: pod.claim.clone(), nodes: BTreeSet::new(), since: now };
            self.hopes.entry(pod.id.uid.clone()).or_insert_with(new).nodes.extend(nodes);
        }
    }

    /// Keeps the room of `claim`'s plan from pods that are no more important, until its pod is bound or gone.
    pub fn keep(&mut self, node: &str, claim: Claim, now: Instant) {
        self.kept.insert(claim.tenant.id.uid.clone(), Kept { node: node.into(), claim, since: now });
    }

    /// Ends all preemption for a pod.
    pub fn release(&mut self, uid: &str) {
        self.hopes.remove(uid);
        if let Some(kept) = self.kept.remove(uid) {
            self.edit(&kept.node, |_| {});
        }
    }

    /// Notes an eviction before the watch shows it, so that no other pod is evicted for the same room.
    pub fn evicted(&mut self, node: &str, uid: &str) {
        self.edit(node, |node| {
            node.claims
                .get_mut(uid)
                .into_iter()
                .for_each(|claim| Arc::make_mut(&mut claim.tenant).terminating = true);
        });
    }

    pub fn nodes(&self) -> impl Iterator<Item = (&String, &Node)> {
        self.nodes.iter()
    }

    pub fn set_node(&mut self, node: NodeSummary) {
        let (name, record) = (node.name.clone(), node.record(self.slice_size));
        if self.node(&name).map_or(&Err(NoCards::Absent), |known| &known.record) != &record {
            self.edit(&name, |node| node.record = record);
        }
    }

    pub fn remove_node(&mut self, name: &str) {
        self.edit(name, |node| node.record = Err(NoCards::Absent));
    }

    pub fn replace_nodes(&mut self, nodes: Vec<NodeSummary>) {
        let listed: HashSet<&String> = nodes.iter().map(|node| &node.name).collect();
        let gone: Vec<String> = self.nodes.keys().filter(|name| !listed.contains(name)).cloned().collect();
        gone.iter().for_each(|name| self.remove_node(name));
        nodes.into_iter().for_each(|node| self.set_node(node));
        self.has_nodes = true;
    }

    pub fn set_pod(&mut self, pod: PodSummary) {
        let uid = pod.id.uid.clone();
        self.starved.remove(&uid);
        if let Some(node) = pod.node {
            self.refused.remove(&uid);
            self.release(&uid);
            if self.node(&node).and_then(|node| node.claims.get(&uid)) != Some(&pod.claim) {
                self.edit(&node, |node| drop(node.claims.insert(uid, pod.claim)));
            }
        } else if pod.starved {
            self.starved.insert(uid, (pod.id, pod.claim.need));
        }
    }

    pub fn remove_pod(&mut self, pod: &PodSummary) {
        self.starved.remove(&pod.id.uid);
        self.refused.remove(&pod.id.uid);
        self.release(&pod.id.uid);
        if let Some(node) = &pod.node {
            self.edit(node, |node| drop((node.claims.remove(&pod.id.uid), node.sent.remove(&pod.id.uid))));
        }
    }

    /// Bindings that were sent stay, as the list may be older than they are.
    pub fn replace_pods(&mut self, pods: Vec<PodSummary>) {
        let listed: HashSet<&String> = pods.iter().map(|pod| &pod.id.uid).collect();
        for node in self.nodes.values_mut() {
            if node.claims.keys().any(|uid| !listed.contains(uid)) {
                node.edit(|node| node.claims.retain(|uid, _| listed.contains(uid)));
            }
        }
        self.starved.clear();
        pods.into_iter().for_each(|pod| self.set_pod(pod));
        self.has_pods = true;
    }

    /// Counts a binding from before it is sent, until the watch shows it or it can no longer take effect.
    pub fn send(&mut self, node: &str, uid: &str, claim: Claim, now: Instant) {
        self.release(uid);
        self.edit(node, |node| drop(node.sent.insert(uid.into(), (claim, now))));
    }

    /// For a binding that the API server turned down.
    pub fn unsend(&mut self, node: &str, uid: &str) {
        self.edit(node, |node| drop(node.sent.remove(uid)));
    }

    /// Drops the bindings that never took effect, and the nodes of which nothing is left.
    pub fn expire(&mut self, now: Instant) {
        let lapsed =
            self.kept.iter().filter(|(_, kept)| now >= kept.since + KEEP).map(|(uid, _)| uid.clone());
        lapsed.collect::<Vec<_>>().iter().for_each(|uid| self.release(uid));
        let is_live = |(_, at): &(Claim, Instant)| now < *at + IN_FLIGHT;
        self.nodes.retain(|_, node| {
            if !node.sent.values().all(is_live) {
                node.edit(|node| node.sent.retain(|_, sent| is_live(sent)));
            }
            node.no_cards() != Some(NoCards::Absent) || !node.claims.is_empty() || !node.sent.is_empty()
        });
    }

    fn edit(&mut self, name: &str, change: impl FnOnce(&mut Node)) {
        self.nodes.entry(name.into()).or_insert_with(|| Node::new(self.max_limit_ratio)).edit(change);
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{cluster, need, node, node_summary, pod, running, summary};
    use super::*;

    fn room(cluster: &Cluster) -> Option<u64> {
        cluster.node("a")?.rooms.largest(1)
    }

    #[test]
    fn a_terminating_pod_counts_until_it_is_gone() {
        let mut terminating = running("p", 10, "a", &[0]);
        terminating["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z".into();
        let mut cluster = cluster(&[node("a", &[30])], &[terminating.clone()]);
        assert_eq!(room(&cluster), Some(20));
        cluster.remove_pod(&summary(&terminating));
        assert_eq!(room(&cluster), Some(30));
    }

    #[test]
    fn pods_count_whether_they_or_their_node_came_first() {
        let mut cluster = cluster(&[], &[running("p", 10, "a", &[0])]);
        cluster.expire(Instant::now());
        cluster.set_node(node_summary(&node("a", &[30])));
        assert_eq!(room(&cluster), Some(20));
    }

    #[test]
    fn a_new_list_drops_what_went_while_the_watch_was_down() {
        let mut cluster = cluster(&[node("a", &[30]), node("b", &[30])], &[running("p", 10, "a", &[0])]);
        cluster.replace_pods(vec![summary(&running("q", 4, "a", &[0]))]);
        cluster.replace_nodes(vec![node_summary(&node("a", &[30]))]);
        cluster.expire(Instant::now());
        assert_eq!((room(&cluster), cluster.nodes().count()), (Some(26), 1));
    }

    #[test]
    fn a_sent_binding_counts_once_until_the_watch_shows_it_or_it_is_too_late() {
        let (mut cluster, now) = (cluster(&[node("a", &[30])], &[]), Instant::now());
        let [shown, lost] =
            [("shown", 10), ("lost", 4)].map(|(name, slices)| running(name, slices, "a", &[0]));
        cluster.send("a", "shown", summary(&shown).claim, now);
        cluster.send("a", "lost", summary(&lost).claim, now);
        cluster.replace_pods(vec![summary(&pod("shown", need(10, 1)))]);
        assert_eq!(room(&cluster), Some(16));
        cluster.set_pod(summary(&shown));
        cluster.expire(now + IN_FLIGHT / 2);
        assert_eq!(room(&cluster), Some(16));
        cluster.expire(now + IN_FLIGHT);
        assert_eq!(room(&cluster), Some(20));
    }
}
