//! Compares the store with the kubelet's account of which pod holds which devices.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::kubelet::Holder;
use super::resource::Resource;
use crate::node::core::api::Pods;
use crate::node::core::pairing::{Ids, Owner};
use crate::node::core::store::Entry;

/// Why a container may not start.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Mismatch {
    #[error(
        "the kubelet lists no pod that holds these devices; an init container can use a card only if an app container does"
    )]
    NoHolder,
    #[error("the grant of {0} is gone from the node; delete the pod and create it again")]
    NoGrant(String),
    #[error(
        "{0} was paired with slices that are not exactly its own; ask for a budget with the annotation \
         gpuslice.io/memory, and leave the gpuslice.io resources to the webhook"
    )]
    NotItsGrant(String),
    #[error(
        "{pod} asked for {asked} cards and was given slices of {given}, as can happen while the node's plugin \
         cannot reach the API server; delete the pod and create it again"
    )]
    Shape { pod: String, asked: usize, given: usize },
    #[error(
        "{0} was given slices of several cards, and waits for the API server to confirm that it asked for them"
    )]
    Unconfirmed(String),
}

/// The pod that holds these devices.
pub fn holder_of<'a>(resource: Resource, ids: &Ids, holders: &'a [Holder]) -> Result<&'a Holder, Mismatch> {
    holders.iter().find(|holder| has(resource, ids, &holder.slices, &holder.tokens)).ok_or(Mismatch::NoHolder)
}

fn has(resource: Resource, ids: &Ids, slices: &Ids, tokens: &Ids) -> bool {
    !ids.is_empty() && ids.is_subset(if resource == Resource::Slices { slices } else { tokens })
}

/// Checks that the folder which was given with these devices is the one made for their pod's slices, and
/// that those are on as many cards as the pod asked for.
pub fn check(resource: Resource, ids: &Ids, entries: &[Entry], holder: &Holder) -> Result<(), Mismatch> {
    let pod = holder.pod.clone();
    let given =
        entries.iter().rfind(|entry| has(resource, ids, &entry.pairing.slices, &entry.pairing.tokens));
    let Some(entry) = given else { return Err(Mismatch::NoGrant(pod)) };
    if entry_of(holder, entries).is_none_or(|own| own.folder != entry.folder) {
        return Err(Mismatch::NotItsGrant(pod));
    }
    match (&entry.pairing.owner, entry.grant.cards().len()) {
        (Some(owner), given) if owner.cards != given => {
            Err(Mismatch::Shape { pod, asked: owner.cards, given })
        }
        (None, 2..) => Err(Mismatch::Unconfirmed(pod)),
        _ => Ok(()),
    }
}

/// The entries again, with their pods named and their terms as annotated. The kubelet gives only names, and a name can pass to a new pod
/// before or after the API server's news of that arrives. So a UID goes to one entry only, and stays
/// there unless the kubelet has itself reported on another pod of that name.
pub fn identify(entries: &[Entry], holders: &[Holder], pods: &Pods) -> Vec<Entry> {
    let is_taken =
        |uid| entries.iter().filter_map(|entry| entry.pairing.owner.as_ref()).any(|owner| owner.uid == uid);
    let owned: Vec<_> =
        holders.iter().filter_map(|holder| Some((entry_of(holder, entries)?, holder))).collect();
    let identify = |entry: &Entry| {
        let mut entry = Entry { held: false, ..entry.clone() };
        if let Some((_, holder)) = owned.iter().find(|(own, _)| own.folder == entry.folder) {
            (entry.pod, entry.held) = (Some(holder.pod.clone()), true);
            let pod = pods.get(&holder.pod).filter(|pod| pod.slices == holder.slices.len());
            if let Some(pod) =
                pod.filter(|pod| !is_taken(&*pod.uid) && (pod.admitted || entry.pairing.owner.is_none()))
            {
                entry.pairing.owner = Some(Owner { uid: pod.uid.clone(), cards: pod.cards });
            }
            let own =
                pod.filter(|pod| entry.pairing.owner.as_ref().is_some_and(|owner| owner.uid == pod.uid));
            entry.pairing.terms =
                entry.pairing.terms.map(|last| own.and_then(|pod| pod.terms).unwrap_or(last));
        }
        entry
    };
    entries.iter().map(identify).collect()
}

/// The folders that belong to none of these pods.
pub fn unowned(entries: &[Entry], holders: &[Holder]) -> BTreeSet<PathBuf> {
    let held: BTreeSet<&String> = holders.iter().flat_map(|holder| &holder.slices).collect();
    let mut reused = BTreeSet::new();
    let mut unowned = BTreeSet::new();
    for Entry { folder, pairing, .. } in entries.iter().rev() {
        if !pairing.slices.iter().all(|id| held.contains(id) && !reused.contains(id)) {
            unowned.insert(folder.clone());
        }
        reused.extend(&pairing.slices);
    }
    unowned
}

/// The entry that was made for exactly this pod's slices.
pub fn entry_of<'a>(holder: &Holder, entries: &'a [Entry]) -> Option<&'a Entry> {
    let newest = entries.iter().rfind(|entry| !entry.pairing.slices.is_disjoint(&holder.slices));
    newest.filter(|entry| entry.pairing.slices == holder.slices)
}

#[cfg(test)]
mod tests;
