use gpuslice_api::{Bytes, CardGrant, CardUuid, Grant};

use super::*;
use crate::node::core::api::Pod;
use crate::node::core::store::tests::{entry, ids};

fn holder(pod: &str, slices: &str, tokens: &str) -> Holder {
    Holder { pod: pod.into(), slices: ids(slices), tokens: ids(tokens), ..Holder::default() }
}

fn start(token: &str, entries: &[Entry], holders: &[Holder]) -> Result<(), Mismatch> {
    check(Resource::Access, &ids(token), entries, holder_of(Resource::Access, &ids(token), holders)?)
}

/// The API server's view, in which `p` requests two slices.
fn pods(uid: &str, cards: usize, admitted: bool) -> Pods {
    [("p".into(), Pod { uid: uid.into(), slices: 2, cards, admitted, ..Pod::default() })].into()
}

fn uids(entries: &[Entry]) -> Vec<&str> {
    entries.iter().map(|entry| entry.pairing.owner.as_ref().map_or("", |owner| &owner.uid)).collect()
}

#[test]
fn a_pod_that_reuses_an_ended_pods_ids_starts() {
    let entries = [entry("ended", "abc", "1"), entry("new", "ab", "12")];
    let holders = [holder("p", "ab", "12")];
    assert_eq!(check(Resource::Slices, &ids("ab"), &entries, &holders[0]), Ok(()));
    assert_eq!(start("1", &entries, &holders), Ok(()));
}

#[test]
fn a_token_paired_with_a_neighbours_slices_is_stopped_and_the_neighbour_is_not() {
    let entries = [entry("neighbour", "ab", "123"), entry("late", "c", "")];
    let holders = [holder("neighbour", "ab", "1"), holder("bare", "", "2"), holder("late", "c", "3")];
    assert_eq!(start("1", &entries, &holders), Ok(()));
    assert_eq!(start("2", &entries, &holders), Err(Mismatch::NotItsGrant("bare".into())));
    assert_eq!(start("3", &entries, &holders), Err(Mismatch::NotItsGrant("late".into())));
}

#[test]
fn a_pod_with_two_sets_of_slices_is_stopped() {
    let entries = [entry("one", "a", ""), entry("two", "b", "1")];
    assert_eq!(start("1", &entries, &[holder("p", "ab", "1")]), Err(Mismatch::NotItsGrant("p".into())));
}

#[test]
fn what_cannot_be_checked_is_stopped() {
    assert_eq!(start("1", &[entry("f", "a", "1")], &[]), Err(Mismatch::NoHolder));
    assert_eq!(start("1", &[], &[holder("p", "a", "1")]), Err(Mismatch::NoGrant("p".into())));
}

#[test]
fn slices_of_two_cards_start_only_a_pod_that_is_known_to_have_asked_for_two() {
    let shares = [0, 1].map(|number| CardGrant { uuid: CardUuid([number; 16]), bytes: Bytes::mib(256) });
    let entries = [Entry { grant: Grant::new(shares.into()).unwrap(), ..entry("f", "ab", "1") }];
    let holders = [holder("p", "ab", "1")];
    assert_eq!(start("1", &entries, &holders), Err(Mismatch::Unconfirmed("p".into())));
    let split = identify(&entries, &holders, &pods("u", 1, false));
    assert_eq!(start("1", &split, &holders), Err(Mismatch::Shape { pod: "p".into(), asked: 1, given: 2 }));
    let confirmed = identify(&entries, &holders, &pods("u", 2, false));
    let api_server_down = identify(&confirmed, &holders, &Pods::new());
    assert_eq!(start("1", &api_server_down, &holders), Ok(()));
}

#[test]
fn a_new_pod_of_the_same_name_never_takes_the_old_ones_place() {
    let (old, new) = ([holder("p", "ab", "")], [holder("p", "cd", "")]);
    let mut entries = identify(&[entry("old", "ab", "")], &old, &pods("old", 1, false));
    assert_eq!(uids(&identify(&entries, &old, &pods("new", 1, false))), ["old"], "the kubelet lags");
    entries.push(entry("new", "cd", ""));
    assert_eq!(uids(&identify(&entries, &new, &pods("old", 1, true))), ["old", ""], "the watch lags");
    let settled = identify(&entries, &new, &pods("new", 1, false));
    assert_eq!((uids(&settled), settled[0].held, settled[1].held), (vec!["old", "new"], false, true));
}

#[test]
fn a_uid_from_a_stale_watch_is_corrected() {
    let holders = [holder("p", "cd", "")];
    let mistaken = identify(&[entry("new", "cd", "")], &holders, &pods("old", 1, true));
    assert_eq!(uids(&identify(&mistaken, &holders, &pods("new", 1, true))), ["new"]);
}

#[test]
fn an_ended_pods_folder_is_unowned_even_when_its_ids_are_in_use_again() {
    let entries = [entry("reused", "ab", ""), entry("ended", "c", ""), entry("live", "ab", "")];
    assert_eq!(unowned(&entries, &[holder("p", "ab", "")]), ["ended".into(), "reused".into()].into());
}
