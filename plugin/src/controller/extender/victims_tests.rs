//! Tests of the choice of victims.

use std::time::Instant;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::super::fixtures::{SLICE, borrowing, bounded_cluster, cluster, need, node, pod, running, summary};
use super::*;

/// A pod of the node `a`, whose label `app` is the first letter of its name.
fn lesser(name: &str, priority: i32, slices: u64, cards: &[u8]) -> Value {
    let mut pod = running(name, slices, "a", cards);
    pod["spec"]["priority"] = priority.into();
    pod["metadata"]["labels"] = json!({"app": name[..1], "tier": "x"});
    pod
}

fn hope(name: &str, priority: i32, slices: u64, cards: usize) -> Hope {
    let mut pod = pod(name, need(slices, cards));
    pod["spec"]["priority"] = priority.into();
    Hope { claim: summary(&pod).claim, nodes: ["a".into(), "b".into()].into(), since: Instant::now() }
}

/// The victims for 20 slices at priority 9, on two cards of 30.
fn victims(pods: &[Value], budgets: &[Disruptions]) -> Option<String> {
    let choice = choose(&cluster(&[node("a", &[30, 30])], pods), &hope("new", 9, 20, 1), budgets)?;
    let mut names: Vec<_> = choice.victims.iter().map(|victim| &*victim.id.name).collect();
    names.sort_unstable();
    Some(names.join(" "))
}

#[test]
fn the_least_important_go_first_and_then_the_fewest() {
    let pods = |single| [lesser("p1", 1, 15, &[0]), lesser("p2", 1, 15, &[0]), lesser("q", single, 30, &[1])];
    assert_eq!([1, 2].map(|single| victims(&pods(single), &[]).unwrap()), ["q", "p1 p2"]);
    assert_eq!(victims(&[lesser("equal", 9, 15, &[0, 1])], &[]), None);
}

#[test]
fn a_borrower_evicts_only_from_cards_of_its_size_and_also_for_the_bound_on_limits() {
    let pods =
        [lesser("small", 0, 20, &[0]), borrowing(lesser("p", 1, 4, &[1]), 30), lesser("q", 1, 10, &[1])];
    let mut new = hope("new", 9, 4, 1);
    new.claim.need.limit = Some(SLICE.times(24));
    let choice = choose(&bounded_cluster(Some(1.5), &[node("a", &[20, 30])], &pods), &new, &[]).unwrap();
    assert_eq!(choice.victims.iter().map(|victim| &victim.id.name).collect::<Vec<_>>(), ["p"]);
}

#[test]
fn a_disruption_budget_is_respected_across_victims() {
    let pods = [lesser("p1", 1, 15, &[0]), lesser("p2", 1, 15, &[0]), lesser("q", 5, 30, &[1])];
    let budget = |app, allowed| Disruptions {
        namespace: "team".into(),
        selector: [("app", app)].into_iter().collect(),
        allowed,
    };
    assert_eq!([2, 1].map(|allowed| victims(&pods, &[budget("p", allowed)]).unwrap()), ["p1 p2", "q"]);
    assert_eq!(victims(&pods, &[budget("p", 1), budget("q", 0)]), None);
}

#[test]
fn the_room_is_kept_from_all_but_more_important_pods_and_nobody_else_is_evicted_for_it() {
    let pods = [lesser("p", 1, 20, &[0]), lesser("q", 2, 20, &[1])];
    let (mut cluster, first, now) =
        (cluster(&[node("a", &[30, 30])], &pods), hope("first", 9, 30, 1), Instant::now());
    let choice = choose(&cluster, &first, &[]).unwrap();
    cluster.keep("a", Claim { plan: Some(choice.plan), ..first.claim.clone() }, now);
    cluster.evicted("a", "p");
    assert_eq!(choose(&cluster, &first, &[]).unwrap().victims, []);
    assert_eq!(choose(&cluster, &hope("second", 9, 30, 1), &[]).unwrap().victims[0].id.name, "q");

    cluster.remove_pod(&summary(&pods[0]));
    let fits = |cluster: &Cluster, name, priority| {
        let claim = hope(name, priority, 20, 1).claim;
        cluster.rooms_for(&cluster.node("a").unwrap().rooms, &claim.tenant).fit(claim.need)
    };
    assert_eq!(
        [("first", 9), ("peer", 9), ("above", 10)].map(|(name, priority)| fits(&cluster, name, priority)),
        [true, false, true]
    );
    cluster.expire(now + std::time::Duration::from_secs(360));
    assert!(fits(&cluster, "peer", 9));
}

#[test]
fn while_its_victims_leave_a_pod_evicts_nobody_on_another_node() {
    let pods = [lesser("p", 1, 30, &[0]), running("q", 30, "b", &[0])];
    let (mut cluster, now) = (cluster(&[node("a", &[30]), node("b", &[30])], &pods), Instant::now());
    let mut urgent = summary(&pod("urgent", need(30, 1)));
    urgent.claim = hope("urgent", 9, 30, 1).claim;
    cluster.keep("a", urgent.claim.clone(), now);
    cluster.evicted("a", "p");
    cluster.hope(&urgent, ["b"].into_iter(), now);
    assert_eq!(choose(&cluster, &cluster.hopes["urgent"], &[]).unwrap().victims, []);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(16), cases: 256, failure_persistence: None, ..ProptestConfig::default() })]

    /// On two nodes of four cards, beside a search of every set of victims.
    #[test]
    fn a_pod_that_could_fit_does_with_no_needless_victim(
        wishes in prop::collection::vec((0..2usize, 0..4usize, 1..3usize, 6..24u64, 0..4i32), 24),
        (slices, cards, priority) in (8..31u64, 1..4usize, 1..4i32),
    ) {
        let (mut free, mut pods, mut held) = ([[30u64; 4]; 2], Vec::new(), Vec::new());
        for (at, first, count, size, rank) in wishes {
            let on: Vec<u8> = (first..4).take(count).map(|card| card as u8).collect();
            if on.iter().all(|card| free[at][usize::from(*card)] >= size) {
                on.iter().for_each(|card| free[at][usize::from(*card)] -= size);
                let mut pod = lesser(&held.len().to_string(), rank, size, &on);
                pod["spec"]["nodeName"] = ["a", "b"][at].into();
                pods.push(pod);
                held.push((at, on, size, rank));
            }
        }
        let fits = |at: usize, gone: &[usize]| {
            let freed = |card| gone.iter().map(|pod| &held[*pod]).filter(|pod| pod.0 == at && pod.1.contains(&card)).map(|pod| pod.2).sum::<u64>();
            (0..4u8).filter(|card| free[at][usize::from(*card)] + freed(*card) >= slices).count() >= cards
        };
        let best = (0..2).flat_map(|at| {
            let lesser: Vec<usize> = (0..held.len()).filter(|pod| held[*pod].0 == at && held[*pod].3 < priority).collect();
            let set = move |bits: usize| (0..lesser.len()).filter(|bit| bits >> bit & 1 == 1).map(|bit| lesser[bit]).collect::<Vec<_>>();
            (0..1 << set(usize::MAX).len()).map(set).filter(move |gone| fits(at, gone))
        });
        let best = best.map(|gone| (gone.iter().map(|pod| held[*pod].3).max(), gone.len())).min();

        let cluster = cluster(&[node("a", &[30; 4]), node("b", &[30; 4])], &pods);
        let choice = choose(&cluster, &hope("new", priority, slices, cards), &[]);
        prop_assert_eq!(choice.as_ref().map(|choice| cost(&choice.victims).0), best.map(|best| best.0));
        if let (Some(choice), Some((_, fewest))) = (choice, best) {
            let at = usize::from(choice.node == "b");
            let gone: Vec<usize> = choice.victims.iter().map(|victim| victim.id.name.parse().unwrap()).collect();
            prop_assert!(fits(at, &gone) && (cards > 1 || gone.len() == fewest));
            for spared in &gone {
                prop_assert!(!fits(at, &gone.iter().copied().filter(|pod| pod != spared).collect::<Vec<_>>()));
            }
        }
    }
}
