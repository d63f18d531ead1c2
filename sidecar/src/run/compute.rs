//! Priorities and weights among one user's runs. One sidecar does for a card's runs what the node plugin does
//! for its pods. Only those of runs that have a priority or a weight look at the others.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

use gpuslice_api::{CardUuid, Priority};
use gpuslice_compute::{Guest, Host};
use gpuslice_ledger::read_grant;

use crate::pod::Pod;
use crate::runs;

/// How often a run that has neither looks whether it has been given one.
const TICK: Duration = Duration::from_millis(500);

fn has_a_say(grant: &gpuslice_api::Grant) -> bool {
    grant.terms.is_some_and(|terms| terms.priority != Priority::Normal || terms.compute_weight.is_some())
}

/// A card's host is whoever has locked the folder of the first run there that has a say. So nothing is left behind,
/// and another takes over when the host dies.
pub fn serve(mut pod: Pod) {
    let (mut host, mut locks) = (Host::default(), BTreeMap::new());
    loop {
        pod.follow_grant();
        if !has_a_say(&pod.grant) {
            (host, locks) = Default::default();
            std::thread::sleep(TICK);
            continue;
        }
        let guest = |folder| Some(Guest { grant: read_grant(&folder).ok()?, folder });
        let guests: Vec<Guest> = runs::own_folders().filter_map(guest).collect();
        let first_on = |card: CardUuid| {
            let is_there = |guest: &&Guest| has_a_say(&guest.grant) && guest.grant.index_of(card).is_some();
            guests.iter().filter(is_there).map(|guest| guest.folder.root()).min()
        };
        let mut before = std::mem::take(&mut locks);
        for folder in pod.grant.cards().iter().filter_map(|card| first_on(card.uuid)) {
            locks
                .extend(before.remove(folder).or_else(|| lock(folder)).map(|file| (folder.to_owned(), file)));
        }
        drop(before);
        // It fails only for a run that has just ended, or is tried again in the next round.
        let _ = host.round(&guests, |card| first_on(card).is_some_and(|folder| locks.contains_key(folder)));
    }
}

fn lock(folder: &Path) -> Option<File> {
    File::open(folder).ok().filter(|file| file.try_lock().is_ok())
}
