//! Compares the store with the kubelet's account of which pod holds which devices.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::offer::Resource;
use super::pairing::Ids;
use super::store::Entry;

/// A pod that has not ended, with all that its containers hold.
pub struct Holder {
    /// Its namespace and name.
    pub pod: String,
    pub slices: Ids,
    pub tokens: Ids,
}

/// Why a container may not start.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Mismatch {
    #[error("the kubelet lists no pod that holds these devices; ordinary init containers cannot use a card")]
    NoHolder,
    #[error("the grant of {0} is gone, as after a reboot of the node; delete the pod and create it again")]
    NoGrant(String),
    #[error(
        "{0} was paired with slices that are not exactly its own; ask for a budget with the annotation \
         gpuslice.io/memory, and leave the gpuslice.io resources to the webhook"
    )]
    NotItsGrant(String),
}

/// Checks that the folder which was given with these devices is the one made for their pod's slices.
pub fn check(resource: Resource, ids: &Ids, entries: &[Entry], holders: &[Holder]) -> Result<(), Mismatch> {
    let has = |slices: &Ids, tokens: &Ids| {
        !ids.is_empty() && ids.is_subset(if resource == Resource::Slices { slices } else { tokens })
    };
    let holder =
        holders.iter().find(|holder| has(&holder.slices, &holder.tokens)).ok_or(Mismatch::NoHolder)?;
    let given = entries.iter().rfind(|entry| has(&entry.pairing.slices, &entry.pairing.tokens));
    let given = given.ok_or_else(|| Mismatch::NoGrant(holder.pod.clone()))?;
    match entry_of(holder, entries) {
        Some(own) if own.folder == given.folder => Ok(()),
        _ => Err(Mismatch::NotItsGrant(holder.pod.clone())),
    }
}

/// The folders that belong to none of these pods.
pub fn unowned(entries: &[Entry], holders: &[Holder]) -> BTreeSet<PathBuf> {
    let held: BTreeSet<&String> = holders.iter().flat_map(|holder| &holder.slices).collect();
    let mut reused = BTreeSet::new();
    let mut unowned = BTreeSet::new();
    for Entry { folder, pairing } in entries.iter().rev() {
        if !pairing.slices.iter().all(|id| held.contains(id) && !reused.contains(id)) {
            unowned.insert(folder.clone());
        }
        reused.extend(&pairing.slices);
    }
    unowned
}

fn entry_of<'a>(holder: &Holder, entries: &'a [Entry]) -> Option<&'a Entry> {
    let newest = entries.iter().rfind(|entry| !entry.pairing.slices.is_disjoint(&holder.slices));
    newest.filter(|entry| entry.pairing.slices == holder.slices)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::pairing::Pairing;

    /// Each character is an id.
    fn ids(text: &str) -> Ids {
        text.chars().map(String::from).collect()
    }

    fn entry(folder: &str, slices: &str, tokens: &str) -> Entry {
        let mut pairing = Pairing::new(0, ids(slices));
        pairing.tokens = ids(tokens);
        Entry { folder: folder.into(), pairing }
    }

    fn holder(pod: &str, slices: &str, tokens: &str) -> Holder {
        Holder { pod: pod.into(), slices: ids(slices), tokens: ids(tokens) }
    }

    #[test]
    fn a_pod_that_reuses_an_ended_pods_ids_starts() {
        let entries = [entry("ended", "abc", "1"), entry("new", "ab", "12")];
        let holders = [holder("p", "ab", "12")];
        assert_eq!(check(Resource::Slices, &ids("ab"), &entries, &holders), Ok(()));
        assert_eq!(check(Resource::Access, &ids("1"), &entries, &holders), Ok(()));
    }

    #[test]
    fn a_token_paired_with_a_neighbours_slices_is_stopped_and_the_neighbour_is_not() {
        let entries = [entry("neighbour", "ab", "123"), entry("late", "c", "")];
        let holders = [holder("neighbour", "ab", "1"), holder("bare", "", "2"), holder("late", "c", "3")];
        let start = |token| check(Resource::Access, &ids(token), &entries, &holders);
        assert_eq!(start("1"), Ok(()));
        assert_eq!(start("2"), Err(Mismatch::NotItsGrant("bare".into())));
        assert_eq!(start("3"), Err(Mismatch::NotItsGrant("late".into())));
    }

    #[test]
    fn a_pod_with_two_sets_of_slices_is_stopped() {
        let entries = [entry("one", "a", ""), entry("two", "b", "1")];
        let result = check(Resource::Access, &ids("1"), &entries, &[holder("p", "ab", "1")]);
        assert_eq!(result, Err(Mismatch::NotItsGrant("p".into())));
    }

    #[test]
    fn what_cannot_be_checked_is_stopped() {
        assert_eq!(check(Resource::Access, &ids("1"), &[entry("f", "a", "1")], &[]), Err(Mismatch::NoHolder));
        assert_eq!(
            check(Resource::Access, &ids("1"), &[], &[holder("p", "a", "1")]),
            Err(Mismatch::NoGrant("p".into()))
        );
    }

    #[test]
    fn an_ended_pods_folder_is_unowned_even_when_its_ids_are_in_use_again() {
        let entries = [entry("reused", "ab", ""), entry("ended", "c", ""), entry("live", "ab", "")];
        assert_eq!(unowned(&entries, &[holder("p", "ab", "")]), ["ended".into(), "reused".into()].into());
    }
}
