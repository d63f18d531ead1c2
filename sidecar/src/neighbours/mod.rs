//! The other runs of this user on the same cards. They find each other by their folders, so no daemon is needed.

mod home;
mod leader;

use std::io::{self, Write};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use gpuslice_api::{Allowance, Bytes, CardUuid, Folder, Grant};
use gpuslice_ledger::{Reader, Summary, now, read_grant};
use gpuslice_lending::LEASE;

pub use self::leader::{offer_to_lead, resign, stir};
use crate::cards::Card;
use crate::pod::Pod;
use crate::{runs, stage};

/// A run with no process on a card and no sidecar for this long has been killed whole.
const ABANDONED_AFTER: Duration = Duration::from_secs(10);

/// A run, seen from outside.
pub struct Neighbour {
    pub folder: Folder,
    pub grant: Grant,
    /// There is none if it cannot be read.
    pub ledger: Option<Summary>,
}

/// This user's runs that have any card which `matters`, in a steady order.
pub fn on(matters: impl Fn(CardUuid) -> bool) -> Vec<Neighbour> {
    static READER: LazyLock<Mutex<Reader>> = LazyLock::new(Mutex::default);
    let look = |folder: Folder| {
        let grant =
            read_grant(&folder).ok().filter(|grant| grant.cards().iter().any(|card| matters(card.uuid)))?;
        let mut reader = READER.lock().unwrap_or_else(PoisonError::into_inner);
        let ledger = reader.read(&folder.ledger_file(), grant.cards().len()).ok();
        let is_abandoned = ledger.as_ref().is_some_and(|ledger| {
            ledger.sidecar_silence > Some(ABANDONED_AFTER)
                && ledger.snapshot.processes.iter().all(|process| process.is_leaving())
        });
        (!is_abandoned).then_some(Neighbour { folder, grant, ledger })
    };
    let mut found: Vec<Neighbour> = runs::own_folders().filter_map(look).collect();
    found.sort_by(|a, b| a.folder.root().cmp(b.folder.root()));
    found
}

/// Makes a new run wait for a budget that may be lent, and warns if a card cannot honour it.
pub fn join(folder: &Folder, grant: &Grant, cards: &[Card]) -> Result<()> {
    let mut others = on(|card| grant.index_of(card).is_some());
    others.retain(|other| other.folder.root() != folder.root());
    for (index, share) in grant.cards().iter().enumerate() {
        let here = || others.iter().filter_map(|other| Some((other, other.grant.index_of(share.uuid)?)));
        if here().any(|(other, _)| other.grant.is_arbitrated()) {
            stage::amend(folder, |grant| {
                grant.allow(index, Allowance::awaited(share.bytes, now() + LEASE));
                Ok(())
            })?;
        }
        let total = cards.iter().find(|card| card.uuid == share.uuid).map_or(Bytes::ZERO, |card| card.total);
        let promised = |counts: fn(&Neighbour) -> bool| -> Bytes {
            here()
                .filter(|(other, _)| counts(other))
                .map(|(other, index)| other.grant.bounds(index).memory)
                .sum()
        };
        // Telling which runs have only just ended is slow, so it is done only if it could matter.
        if promised(|_| true) + share.bytes > total && promised(is_going) + share.bytes > total {
            let _ = writeln!(
                io::stderr(),
                "gpuslice: your other runs are promised {} of the {total} of card {}, so it cannot honour a budget of {} \
                 as well; to take turns, give each run a smaller --memory and a --memory-limit",
                promised(is_going),
                share.uuid,
                share.bytes
            );
        }
    }
    Ok(())
}

fn is_going(run: &Neighbour) -> bool {
    Pod::open(run.folder.clone())
        .is_ok_and(|pod| pod.ledger.sidecar_silence().is_none() || runs::has_members(&pod))
}
