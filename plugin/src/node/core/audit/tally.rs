//! Adds up one reading: what each pod really holds, and what nobody's budget explains.

use std::collections::BTreeMap;

use gpuslice_api::{Bounds, Bytes, CardUuid};
use gpuslice_ledger::{Loan, Note, Summary, Usage};

use super::process::Process;
use crate::node::core::cards::Card;
use crate::node::core::slice::Slicing;
use crate::node::core::store::Entry;

/// A card's total is a few MiB more than its processes' figures, for each of them and for none.
const UNLISTED_EACH: Bytes = Bytes::mib(16);
const UNLISTED_ALWAYS: Bytes = Bytes::mib(64);
/// How far the shim's estimate of what the driver takes for one process may fall short.
const ESTIMATE_ERROR: Bytes = Bytes::mib(256);

#[derive(Default)]
pub struct Findings {
    /// Whether processes were mapped to pods at all.
    pub looked: bool,
    pub cards: Vec<CardFindings>,
    pub pods: Vec<PodFindings>,
}

pub struct CardFindings {
    pub card: Card,
    /// What processes outside our pods hold.
    pub strangers: Bytes,
    /// That, and what pods hold beyond their limits.
    pub outside: Bytes,
}

pub struct PodFindings {
    pub entry: Entry,
    /// The pod's own word, or what is wrong with it.
    pub ledger: Result<Summary, String>,
    /// Its cards, and then any other on which it holds memory.
    pub shares: Vec<Share>,
    /// Its processes that are on a card and not in the ledger, by NVML's pid.
    pub unenforced: BTreeMap<u32, Process>,
}

#[derive(Clone, Copy)]
pub struct Share {
    pub uuid: CardUuid,
    pub budget: Bytes,
    pub loan: Loan,
    /// What the ledger says, if it can be read.
    pub usage: Option<Usage>,
    /// What the driver says.
    pub audited: Bytes,
    pub is_over: bool,
}

impl Findings {
    pub fn outside(&self) -> BTreeMap<CardUuid, Bytes> {
        self.cards.iter().map(|found| (found.card.uuid, found.outside)).collect()
    }

    /// Whether both leave each card with the same to offer.
    pub fn offers_as(&self, other: &Self, slicing: Slicing) -> bool {
        let terms =
            |found: &CardFindings| (found.card.condition.clone(), slicing.count(&found.card, found.outside));
        self.cards.iter().map(terms).eq(other.cards.iter().map(terms))
    }
}

/// `ledgers` go with `entries`, and `seen` has the processes that were found, by NVML's pid.
pub fn tally(
    cards: &[Card],
    entries: Vec<Entry>,
    ledgers: Vec<Result<Summary, String>>,
    seen: &BTreeMap<u32, Process>,
) -> Findings {
    let held_by = |entry: Option<usize>, card: &Card| -> Bytes {
        let own = card
            .processes
            .iter()
            .filter(|listed| seen.get(&listed.pid).is_some_and(|found| found.entry == entry));
        own.map(|listed| listed.bytes).sum()
    };
    let pods = entries.into_iter().zip(ledgers).enumerate().map(|(index, (entry, ledger))| {
        let audited = cards.iter().map(|card| (card.uuid, held_by(Some(index), card))).collect();
        let own = seen.iter().filter(|(_, process)| process.entry == Some(index));
        PodFindings {
            shares: shares(&entry, &ledger, audited, tolerance(&ledger, own.clone().count())),
            unenforced: unenforced(own, &ledger),
            entry,
            ledger,
        }
    });
    let pods: Vec<PodFindings> = pods.collect();
    let cards = cards.iter().map(|card| of_card(card, held_by(None, card), &pods)).collect();
    Findings { looked: true, cards, pods }
}

/// Older drivers tell a container nothing of its own processes, so the shim estimates. A ledger cannot claim
/// that for more processes than the pod has `on_cards`.
fn tolerance(ledger: &Result<Summary, String>, on_cards: usize) -> Bytes {
    let slots = ledger.iter().flat_map(|summary| &summary.snapshot.processes);
    ESTIMATE_ERROR.times(slots.filter(|slot| slot.notes.has(Note::Estimated)).count().min(on_cards) as u64)
}

fn shares(
    entry: &Entry,
    ledger: &Result<Summary, String>,
    mut audited: BTreeMap<CardUuid, Bytes>,
    tolerance: Bytes,
) -> Vec<Share> {
    let share = |uuid, bounds: Bounds, usage: Option<Usage>, audited| {
        let allowed = if bounds.limit.is_zero() { Bytes::ZERO } else { bounds.limit + tolerance };
        let loan = Loan::of(bounds, usage.map_or(audited, |usage| usage.used));
        Share { uuid, budget: bounds.memory, loan, usage, audited, is_over: audited > allowed }
    };
    let granted = entry.grant.cards().iter().enumerate().map(|(index, card)| {
        let usage = ledger.as_ref().ok().and_then(|summary| summary.cards.get(index).copied());
        share(card.uuid, entry.grant.bounds(index), usage, audited.remove(&card.uuid).unwrap_or_default())
    });
    let mut shares: Vec<Share> = granted.collect();
    let others = audited.into_iter().filter(|(_, bytes)| !bytes.is_zero());
    shares.extend(others.map(|(uuid, bytes)| share(uuid, Bounds::default(), None, bytes)));
    shares
}

/// Containers have pids of their own, so each slot vouches for one process with its pid.
fn unenforced<'a>(
    own: impl Iterator<Item = (&'a u32, &'a Process)>,
    ledger: &Result<Summary, String>,
) -> BTreeMap<u32, Process> {
    let mut slots: Vec<u32> =
        ledger.iter().flat_map(|summary| &summary.snapshot.processes).map(|slot| slot.pid).collect();
    let mut is_vouched_for =
        |pid| slots.iter().position(|slot| *slot == pid).map(|at| slots.swap_remove(at)).is_some();
    own.filter(|(_, process)| !is_vouched_for(process.own_pid))
        .map(|(pid, process)| (*pid, process.clone()))
        .collect()
}

/// NVML's list leaves out managed memory, and may be of no use at all. So the card's total is what counts, less
/// what pods are listed with or, up to their limits, say that they hold.
fn of_card(card: &Card, listed_strangers: Bytes, pods: &[PodFindings]) -> CardFindings {
    let shares = || pods.iter().flat_map(|pod| &pod.shares).filter(|share| share.uuid == card.uuid);
    let of_pods =
        shares().map(|share| share.audited.max(share.usage.unwrap_or_default().used.min(share.loan.limit)));
    let slots =
        pods.iter().filter(|pod| pod.entry.grant.index_of(card.uuid).is_some()).flat_map(|pod| &pod.ledger);
    let processes = card.processes.len().max(slots.map(|summary| summary.snapshot.processes.len()).sum());
    let unlisted = UNLISTED_ALWAYS + UNLISTED_EACH.times(processes as u64);
    let strangers = listed_strangers.max(card.used - of_pods.sum() - unlisted);
    let outside = strangers + shares().map(|share| share.audited - share.loan.limit).sum();
    CardFindings { card: card.clone(), strangers, outside }
}
