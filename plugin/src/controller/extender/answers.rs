//! What the extender tells the scheduler about nodes, in the types of `k8s.io/kube-scheduler/extender/v1`.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Instant;

use gpuslice_api::Bytes;
use serde::Serialize;

use super::card::{Lack, Need};
use super::cluster::Cluster;
use super::rooms::{Claim, Crowd, MAX_SCORE, Policy, Preference};
use super::summary::{NoCards, PodSummary};

/// With the chart's weight of 2, this outweighs the scheduler's own score for how full a node is.
const APART: u64 = 6;

/// The nodes that have room, and why each other has none.
pub struct Filtered<'a> {
    pub fitting: Vec<&'a str>,
    pub failed: Vec<(&'a str, Rc<str>)>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Score<'a> {
    host: &'a str,
    score: u64,
}

/// The pods that the scheduler would evict from one node. They are passed back unread.
pub type Victims = serde_json::Value;

/// All nodes that lack the same get one reason, as the pod's event lists each distinct reason.
pub fn filter<'a>(cluster: &Cluster, pod: &Claim, names: &[&'a str]) -> Filtered<'a> {
    let need = pod.need;
    let (mut fitting, mut short, mut failed, mut largest) = (Vec::new(), Vec::new(), Vec::new(), None);
    let mut reasons = BTreeMap::<NoCards, Rc<str>>::new();
    for &name in names {
        let node =
            cluster.node(name).ok_or(NoCards::Absent).and_then(|node| node.no_cards().map_or(Ok(node), Err));
        match node.map(|node| cluster.rooms_for(&node.rooms, &pod.tenant)) {
            Ok(rooms) => match rooms.lack(need) {
                None => fitting.push(name),
                Some(lack) => {
                    largest = largest.max(rooms.largest(need.cards).filter(|_| lack == Lack::Room));
                    short.push((name, lack));
                }
            },
            Err(why) => {
                failed.push((name, reasons.entry(why).or_insert_with(|| why.to_string().into()).clone()))
            }
        }
    }
    let among = if pod.tenant.placement.is_choosy() { " among the models that it allows" } else { "" };
    let mut reasons = BTreeMap::<Lack, Rc<str>>::new();
    for (name, lack) in short {
        let new = || (reason(lack, need, largest, cluster.slice_size) + among).into();
        failed.push((name, reasons.entry(lack).or_insert_with(new).clone()));
    }
    Filtered { fitting, failed }
}

/// Why a pod cannot go to the nodes that have this `lack`.
pub fn reason(lack: Lack, need: Need, largest: Option<u64>, slice_size: Bytes) -> String {
    let limit = slice_size.times(need.slices).max(need.limit.unwrap_or_default()).get() >> 20;
    match lack {
        Lack::Room => shortfall(need, largest, slice_size),
        Lack::Size => format!("the pod's memory-limit of {limit}Mi is larger than each card that has room"),
        Lack::Limits => {
            format!(
                "the pod's limit of {limit}Mi would exceed scheduler.maxLimitRatio on each card that has room"
            )
        }
    }
}

/// Says what a pod needs, and the `largest` room that there is on as many cards of one node.
pub fn shortfall(need: Need, largest: Option<u64>, slice_size: Bytes) -> String {
    let size = |slices| format!("{}Mi", slice_size.times(slices).get() >> 20);
    let cards = if need.cards == 1 { "one card".into() } else { format!("each of {} cards", need.cards) };
    let room = match largest {
        Some(slices) => format!("the largest room is {}", size(slices)),
        None if need.cards == 1 => "no node offers one".into(),
        None => "no node has that many".into(),
    };
    format!("the pod needs {} on {cards}, and {room}", size(need.slices))
}

/// If the nodes' cards differ in how crowded they are for the pod, only the least crowded score.
pub fn prioritize<'a>(cluster: &Cluster, pod: &Claim, policy: Policy, names: &[&'a str]) -> Vec<Score<'a>> {
    let preference = Preference::of(&pod.tenant, policy);
    let rate = |host| cluster.rooms_for(&cluster.node(host)?.rooms, &pod.tenant).rate(pod.need, preference);
    let rated: Vec<_> = names.iter().map(|&host| rate(host)).collect();
    let crowds = || rated.iter().flatten().map(|(crowd, _)| *crowd);
    let (least, most) = (crowds().min(), crowds().max());
    let score = |rating: &Option<(Crowd, u64)>| match *rating {
        Some((_, score)) if least == most => score,
        Some((crowd, score)) if Some(crowd) == least => APART + score * (MAX_SCORE - APART) / MAX_SCORE,
        Some(_) | None => 0,
    };
    names.iter().zip(&rated).map(|(&host, rating)| Score { host, score: score(rating) }).collect()
}

/// The scheduler picks victims by a node's total, so it may go on only where the cards have room already and
/// something else is short. If that is nowhere, we choose the victims ourselves, on one of its nodes.
pub fn preempt(cluster: &mut Cluster, pod: &PodSummary, candidates: &mut BTreeMap<String, Victims>) {
    let has_room = |name: &str| {
        cluster
            .node(name)
            .is_some_and(|node| cluster.rooms_for(&node.rooms, &pod.claim.tenant).fit(pod.claim.need))
    };
    let short: Vec<String> =
        candidates.extract_if(.., |name, _| !has_room(name)).map(|(name, _)| name).collect();
    if candidates.is_empty() {
        cluster.hope(pod, short.iter().map(String::as_str), Instant::now());
    } else {
        cluster.hopes.remove(&pod.id.uid);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::fixtures::{
        borrowing, bounded_cluster, claim, cluster, listed, need, node, plan, pod, record, running, summary,
    };
    use super::*;
    use crate::records::NodeRecord;

    #[test]
    fn each_node_that_is_left_out_gets_its_reason() {
        let listing = |name, text: String| json!({"metadata": {"name": name, "annotations": {NodeRecord::ANNOTATION: text}}});
        let mut coarse = record(&[30]);
        coarse.slice_size = Bytes::mib(1024);
        let nodes = [
            node("free", &[30]),
            node("split", &[12, 12]),
            node("small", &[8]),
            listing("newer", r#"{"version":2}"#.into()),
            listing("coarse", coarse.encode()),
        ];
        let names = ["free", "split", "small", "newer", "coarse", "unknown"];
        let Filtered { fitting, failed } = filter(&cluster(&nodes, &[]), &claim(16, 1), &names);
        let failed = BTreeMap::from_iter(failed);
        assert_eq!(fitting, ["free"]);
        assert_eq!(&*failed["split"], "the pod needs 4096Mi on one card, and the largest room is 3072Mi");
        assert_eq!(failed["small"], failed["split"]);
        for (name, cause) in
            [("newer", "cannot read"), ("coarse", "sliceSize"), ("unknown", "offers no cards")]
        {
            assert!(failed[name].contains(cause), "{name}");
        }
    }

    #[test]
    fn too_few_cards_are_named_as_the_cause() {
        let failed = filter(&cluster(&[node("a", &[30, 30])], &[]), &claim(4, 3), &["a"]).failed;
        assert_eq!(&*failed[0].1, "the pod needs 1024Mi on each of 3 cards, and no node has that many");
    }

    #[test]
    fn the_scheduler_preempts_only_where_the_cards_have_room_and_otherwise_we_do() {
        let mut cluster =
            cluster(&[node("full", &[20]), node("roomy", &[20])], &[running("p", 10, "full", &[0])]);
        let mut urgent = pod("urgent", need(20, 1));
        urgent["spec"]["priority"] = 1.into();
        let mut ask = |pod: &serde_json::Value, names: &[&str]| {
            let mut candidates = names.iter().map(|name| (name.to_string(), json!({}))).collect();
            preempt(&mut cluster, &summary(pod), &mut candidates);
            (candidates.into_keys().collect::<String>(), cluster.hopes.len())
        };
        assert_eq!(ask(&urgent, &["full"]), (String::new(), 1));
        assert_eq!(ask(&urgent, &["full", "roomy"]), ("roomy".into(), 0));
        urgent["spec"]["preemptionPolicy"] = "Never".into();
        assert_eq!(ask(&urgent, &["full"]), (String::new(), 0));
    }

    #[test]
    fn a_pod_that_chooses_a_model_is_told_of_the_room_on_that_model() {
        let cluster = cluster(&[node("a", &[30, 8])], &[]);
        let failed = |key: &str| {
            let mut pod = pod("p", need(16, 1));
            pod["metadata"]["annotations"][format!("gpuslice.io/{key}")] = "model 1".into();
            filter(&cluster, &summary(&pod).claim, &["a"]).failed
        };
        assert!(failed("card-models")[0].1.ends_with("room is 2048Mi among the models that it allows"));
        assert!(failed("avoid-card-models").is_empty());
    }

    #[test]
    fn a_borrower_needs_a_card_as_large_as_its_limit_and_within_the_bound() {
        let mut released = record(&[90]);
        released.cards[0].whole = 0;
        let nodes = [
            node("small", &[20]),
            node("bound", &[30]),
            node("mixed", &[20, 30]),
            listed("released", &released),
        ];
        let pods = [borrowing(running("p", 4, "bound", &[0]), 30)];
        let cluster = bounded_cluster(Some(1.5), &nodes, &pods);
        let names = ["small", "bound", "mixed", "released"];
        let new = summary(&borrowing(pod("new", need(4, 1)), 24)).claim;
        let Filtered { fitting, failed } = filter(&cluster, &new, &names);
        let failed = BTreeMap::from_iter(failed);
        assert_eq!(fitting, ["mixed"]);
        assert_eq!(cluster.node("mixed").unwrap().rooms.choose(new.need, Policy::Pack), Some(plan(&[1])));
        assert_eq!(
            &*failed["small"],
            "the pod's memory-limit of 6144Mi is larger than each card that has room"
        );
        assert!(failed["released"] == failed["small"] && failed["bound"].contains("scheduler.maxLimitRatio"));
        let takes = |slices| filter(&cluster, &claim(slices, 1), &names).fitting.contains(&"bound");
        assert_eq!([15, 16].map(takes), [true, false]);
    }

    /// The node that scores best for the pod under `pack`, of two with a card of 30 slices and so many in use.
    fn best(new: &serde_json::Value, pods: &[serde_json::Value], used: [u64; 2]) -> &'static str {
        let nodes = [("a", used[0]), ("b", used[1])].map(|(name, used)| {
            let mut record = record(&[30]);
            record.cards[0].used = used;
            listed(name, &record)
        });
        let scores = prioritize(&cluster(&nodes, pods), &summary(new).claim, Policy::Pack, &["a", "b"]);
        assert_ne!(scores[0].score, scores[1].score);
        scores.iter().max_by_key(|score| score.score).unwrap().host
    }

    #[test]
    fn borrowers_are_packed_until_they_would_compete_and_then_go_where_least_is_asked_and_used() {
        let on = |name, node, limit| borrowing(running(name, 4, node, &[0]), limit);
        let new = borrowing(pod("new", need(4, 1)), 15);
        assert_eq!(best(&new, &[on("p", "a", 15)], [15, 0]), "a");
        assert_eq!(best(&new, &[on("p", "a", 16)], [0, 0]), "b");
        let crowded = [on("p", "a", 20), on("q", "a", 20), on("r", "b", 30)];
        assert_eq!([[0, 0], [0, 30]].map(|used| best(&new, &crowded, used)), ["b", "a"]);
        // What a pod does not lend is as good as used.
        assert_eq!(best(&new, &[running("p", 20, "a", &[0]), on("q", "b", 20)], [0, 0]), "b");
        let mut packed = new.clone();
        packed["metadata"]["annotations"]["gpuslice.io/placement"] = "pack".into();
        assert_eq!(best(&packed, &crowded, [30, 0]), "a");
    }

    #[test]
    fn urgent_pods_avoid_each_other_and_no_others_do() {
        let urgent = |mut pod: serde_json::Value| {
            pod["metadata"]["annotations"]["gpuslice.io/priority"] = "high".into();
            pod
        };
        let (new, held) = (pod("new", need(4, 1)), running("p", 20, "a", &[0]));
        assert_eq!(best(&urgent(new.clone()), &[urgent(held.clone())], [0, 0]), "b");
        assert_eq!(best(&new, &[urgent(held.clone())], [0, 0]), "a");
        assert_eq!(best(&urgent(new), &[held], [0, 0]), "a");
    }

    #[test]
    fn a_replica_goes_to_a_card_without_its_siblings_unless_it_asks_to_be_packed() {
        let replica = |mut pod: serde_json::Value, placement: Option<&str>| {
            let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "r", "uid": "r", "controller": true});
            pod["metadata"]["ownerReferences"] = json!([owner]);
            if let Some(placement) = placement {
                pod["metadata"]["annotations"]["gpuslice.io/placement"] = placement.into();
            }
            pod
        };
        let siblings =
            [("p", "a"), ("q", "b")].map(|(name, node)| replica(running(name, 20, node, &[0]), None));
        let cluster = cluster(&[node("a", &[30]), node("b", &[30, 10, 30])], &siblings);
        let place = |placement| {
            let new = summary(&replica(pod("new", need(4, 1)), placement)).claim;
            let scores = prioritize(&cluster, &new, Policy::Pack, &["a", "b"]);
            let plan =
                cluster.node("b").unwrap().rooms.choose(new.need, Preference::of(&new.tenant, Policy::Pack));
            (scores[1].score >= scores[0].score + APART, plan.unwrap().0[0].0[0])
        };
        assert_eq!([None, Some("spread")].map(place), [(true, 1), (true, 2)]);
        assert!(!place(Some("pack")).0);
    }
}
