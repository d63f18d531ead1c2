//! The replies to `GetPreferredAllocation`.
//!
//! The kubelet's own idea of what is free cannot be taken alone: a PodResources call that meets an `Allocate`
//! in progress can make it forget those ids, and give them out twice.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::time::timeout;

use super::Node;
use super::kubelet::Choice;
use super::kubelet::Holder;
use crate::node::core::api::{Pod, Pods};
use crate::node::core::placement::{self, Rooms};
use crate::node::core::slice;
use crate::node::core::store::Entry;

/// The kubelet admits no other pod meanwhile.
const LIST_PATIENCE: Duration = Duration::from_secs(2);

/// Picks slices as the pod that is being admitted needs them. If no cards have room it is an error, since the
/// kubelet would otherwise pick at random.
pub async fn slices(node: &Node, choice: Choice) -> anyhow::Result<Vec<String>> {
    ensure!(choice.required.is_empty(), "only one container of a pod may request slices");
    let count = usize::try_from(choice.count)?;
    let holders = timeout(LIST_PATIENCE, node.kubelet.holders()).await.ok().and_then(Result::ok);
    let holders = holders.as_deref().map(Vec::as_slice);
    let candidate = |pods: &Pods| candidate(pods, holders, node.core.store().entries(), count).cloned();
    let pods = match &node.core.api {
        Some(api) => api.pods_once(|pods| candidate(pods).is_some()).await,
        None => Pods::new(),
    };
    let pod = candidate(&pods).unwrap_or(Pod { slices: count, cards: 1, ..Pod::default() });
    let waiting = waiting(&pods, node.core.store().entries()).map(|(_, other)| other);
    let waiting: Vec<&Pod> = waiting.filter(|other| other.uid != pod.uid).collect();

    let held: BTreeSet<&String> =
        holders.unwrap_or_default().iter().flat_map(|holder| &holder.slices).collect();
    let mut free = BTreeMap::<_, Vec<String>>::new();
    for id in choice.free.into_iter().filter(|id| !held.contains(id)) {
        free.entry(slice::card_of(&id)?).or_default().push(id);
    }
    // The slices of a pod that has just ended are free for the kubelet even on a card that offers none.
    let offer = node.offer.borrow();
    let rooms = offer.cards.iter().map(|card| {
        let taken = held.iter().filter(|id| slice::card_of(id) == Ok(card.uuid)).count();
        let left = usize::try_from(card.slices).unwrap_or(0).saturating_sub(taken);
        (card.uuid, free.get(&card.uuid).map_or(0, Vec::len).min(left))
    });
    let rooms: Rooms = rooms.collect();
    let share = pod.share().unwrap_or(count);
    let cards = placement::choose(&rooms, &pod, &waiting).with_context(|| {
        format!(
            "the pod needs {} on each of {} cards, and a budget is never split; this node's cards have {} free",
            node.core.slicing.size.times(share as u64),
            pod.cards,
            rooms.values().map(|room| node.core.slicing.size.times(*room as u64).to_string()).collect::<Vec<_>>().join(", ")
        )
    })?;
    Ok(cards.iter().flat_map(|card| free.remove(card).unwrap_or_default().into_iter().take(share)).collect())
}

/// The pods that request slices and have none yet.
fn waiting<'a>(pods: &'a Pods, entries: &[Entry]) -> impl Iterator<Item = (&'a String, &'a Pod)> + use<'a> {
    let owners = entries.iter().filter_map(|entry| entry.pairing.owner.as_ref());
    let given: BTreeSet<String> = owners.map(|owner| owner.uid.clone()).collect();
    pods.iter().filter(move |(_, pod)| !pod.admitted && !given.contains(&pod.uid))
}

/// The pod that `count` slices are for. The kubelet lists a pod from just before it admits it, so that is the
/// one that it lists with none. Without a list, it is the oldest that waits for that many.
fn candidate<'a>(
    pods: &'a Pods,
    holders: Option<&[Holder]>,
    entries: &[Entry],
    count: usize,
) -> Option<&'a Pod> {
    let is_next = |name: &String| {
        holders.is_none_or(|holders| {
            holders.iter().any(|holder| holder.pod == *name && holder.slices.is_empty())
        })
    };
    let matching = waiting(pods, entries).filter(|(name, pod)| pod.slices == count && is_next(name));
    matching.map(|(_, pod)| pod).min_by_key(|pod| pod.created)
}

/// Picks tokens that are in no pairing, or else in the oldest.
pub fn tokens(entries: &[Entry], choice: Choice) -> Vec<String> {
    let last_use: BTreeMap<&String, u64> = entries
        .iter()
        .flat_map(|entry| entry.pairing.tokens.iter().map(|id| (id, entry.pairing.serial)))
        .collect();
    let mut free = choice.free;
    free.sort_by_key(|id| (!choice.required.contains(id), last_use.get(id).copied()));
    free.truncate(choice.count.try_into().unwrap_or(0));
    free
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::core::store::tests::{entry, ids};

    #[test]
    fn of_pods_with_one_count_the_one_that_the_kubelet_is_admitting_is_meant() {
        let pod = |name: &str, created, slices| {
            (name.to_owned(), Pod { uid: name.into(), created, slices, ..Pod::default() })
        };
        let pods = [pod("done", 1, 2), pod("unsent", 2, 2), pod("next", 3, 2), pod("larger", 0, 4)].into();
        let holders = [("done", "ab"), ("next", ""), ("larger", "")].map(|(pod, slices)| Holder {
            pod: pod.into(),
            slices: ids(slices),
            ..Holder::default()
        });
        let meant = |holders, count| candidate(&pods, holders, &[], count).map(|pod| pod.uid.as_str());
        assert_eq!(meant(Some(&holders), 2), Some("next"));
        assert_eq!(meant(Some(&holders), 3), None);
        assert_eq!(meant(None, 2), Some("done"));
    }

    #[test]
    fn a_token_that_the_kubelet_forgot_it_gave_is_not_given_again() {
        let choice = Choice { free: ids("123").into_iter().collect(), required: Vec::new(), count: 1 };
        assert_eq!(tokens(&[entry("f", "a", "12")], choice), ["3"]);
    }
}
