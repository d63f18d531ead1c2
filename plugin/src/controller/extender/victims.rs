//! Chooses the pods to evict so that a more important one has room on its cards.

use std::cmp::Reverse;
use std::sync::Arc;

use gpuslice_api::CardUuid;
use kube::core::{Selector, SelectorExt};

use super::card::{Card, Share};
use super::cluster::{Cluster, Hope};
use super::rooms::{Claim, Policy};
use super::tenant::Tenant;
use crate::records::Plan;

type Victims = Vec<Arc<Tenant>>;

/// A PodDisruptionBudget.
pub struct Disruptions {
    pub namespace: String,
    pub selector: Selector,
    pub allowed: usize,
}

pub struct Choice {
    pub node: String,
    /// None, if pods that are leaving anyway make the room.
    pub victims: Victims,
    pub plan: Plan,
}

/// As Kubernetes does, it puts the importance of the most important victim before their number.
fn cost(victims: &Victims) -> (Option<i32>, usize, i64) {
    let priorities = || victims.iter().map(|victim| victim.priority);
    (priorities().max(), victims.len(), priorities().map(i64::from).sum())
}

pub fn choose(cluster: &Cluster, hope: &Hope, budgets: &[Disruptions]) -> Option<Choice> {
    let choices = hope.nodes.iter().filter_map(|name| on_node(cluster, name, &hope.claim, budgets));
    choices.min_by_key(|choice| cost(&choice.victims))
}

fn on_node(cluster: &Cluster, name: &str, pod: &Claim, budgets: &[Disruptions]) -> Option<Choice> {
    let node = cluster.node(name)?;
    let without = |victims: &[Arc<Tenant>]| {
        let rooms = node
            .rooms_without(|uid| node.is_leaving(uid) || victims.iter().any(|victim| victim.id.uid == uid));
        cluster.rooms_for(&rooms, &pod.tenant).into_owned()
    };
    let (mut victims, mut cleared) = (Victims::new(), Vec::<CardUuid>::new());
    while cleared.len() < pod.need.cards {
        let rooms = without(&victims);
        let others = rooms
            .cards()
            .iter()
            .filter(|card| card.is_large_enough(pod.need) && !cleared.contains(&card.uuid));
        let ways = others.filter_map(|card| Some((clear(card, pod, &victims, budgets)?, card.uuid)));
        let (more, card) = ways.min_by_key(|(victims, _)| cost(victims))?;
        victims = more;
        cleared.push(card);
    }
    // A victim of several cards may have made an earlier one needless.
    victims.sort_by_key(|victim| victim.priority);
    for index in (0..victims.len()).rev() {
        let spared = victims.remove(index);
        if !without(&victims).fit(pod.need) {
            victims.insert(index, spared);
        }
    }
    let plan = without(&victims).choose(pod.need, Policy::Pack)?;
    Some(Choice { node: name.into(), victims, plan })
}

/// The `earlier` victims, and those that it takes to make room on this card too.
fn clear(card: &Card, pod: &Claim, earlier: &Victims, budgets: &[Disruptions]) -> Option<Victims> {
    let lesser: Vec<_> =
        card.held.iter().filter(|share| share.tenant.priority < pod.tenant.priority).collect();
    let mut ceilings: Vec<i32> = lesser.iter().map(|share| share.tenant.priority).chain([i32::MIN]).collect();
    ceilings.sort_unstable();
    ceilings.dedup();
    ceilings.into_iter().find_map(|ceiling| {
        let (mut victims, mut short) = (earlier.clone(), pod.need.slices.saturating_sub(card.free));
        let mut excess = card.excess(card.limit(pod.need));
        while short > 0 || !excess.is_zero() {
            let open = lesser.iter().filter(|Share { tenant, .. }| {
                tenant.priority <= ceiling && !victims.contains(tenant) && may_join(tenant, &victims, budgets)
            });
            // The largest, until one is enough. Then the least important and smallest of those.
            let next = open.min_by_key(|Share { tenant, slices, limit }| {
                (Reverse((short.min(*slices), excess.min(*limit))), tenant.priority, *slices, &tenant.id.uid)
            })?;
            (short, excess) = (short.saturating_sub(next.slices), excess - next.limit);
            victims.push(next.tenant.clone());
        }
        Some(victims)
    })
}

/// The API server evicts no pod that two budgets cover.
fn may_join(pod: &Tenant, victims: &Victims, budgets: &[Disruptions]) -> bool {
    let covers = |budget: &Disruptions, pod: &Tenant| {
        budget.namespace == pod.id.namespace && budget.selector.matches(&pod.labels())
    };
    match budgets.iter().filter(|budget| covers(budget, pod)).collect::<Vec<_>>()[..] {
        [] => true,
        [budget] => victims.iter().filter(|victim| covers(budget, victim)).count() < budget.allowed,
        [..] => false,
    }
}

#[cfg(test)]
#[path = "victims_tests.rs"]
mod tests;
