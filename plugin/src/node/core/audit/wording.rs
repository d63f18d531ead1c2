//! What `kubectl describe pod` shows. Names come from the pod, so they are cut short and quoted.

use std::cmp::Reverse;
use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::{Blocker, LedgerError};

use super::tally::PodFindings;

/// How many cards or processes a message names.
const NAMED: usize = 3;
const MAX_NAME: usize = 32;

pub fn refused(pod: &PodFindings, count: u64) -> String {
    let mut shares: Vec<_> = pod.shares.iter().filter_map(|share| Some((share, share.usage?))).collect();
    shares.sort_by_key(|(_, usage)| Reverse(usage.peak));
    let cards = list(shares.iter().map(|(share, usage)| {
        let (uuid, budget) = (share.uuid, share.loan.limit);
        format!("{} of {budget} on {uuid} (peak {}, contexts {})", usage.used, usage.peak, usage.context)
    }));
    let slots =
        pod.ledger.iter().flat_map(|summary| &summary.snapshot.processes).filter(|slot| slot.state.is_some());
    let mut slots: Vec<_> =
        slots.map(|slot| (slot.cards.iter().map(|card| card.total).sum::<Bytes>(), slot)).collect();
    slots.sort_by_key(|(bytes, _)| Reverse(*bytes));
    let holders =
        list(slots.iter().map(|(bytes, slot)| format!("{} {bytes}", process(&slot.command, slot.pid))));
    let holders = if holders.is_empty() { holders } else { format!(": {holders}") };
    // A pod of an earlier build does not record the size.
    let last =
        pod.ledger.as_ref().ok().map(|summary| summary.counters.last_refused).filter(|last| !last.is_zero());
    let requests = match (count, last) {
        (1, Some(last)) => format!("1 request for GPU memory, of {last}, was"),
        (1, None) => "1 request for GPU memory was".into(),
        (_, Some(last)) => format!("{count} requests for GPU memory, the last of {last}, were"),
        (_, None) => format!("{count} requests for GPU memory were"),
    };
    format!(
        "{requests} refused as out of memory. The pod now holds {cards}{holders}.{} Raise the \
         annotation gpuslice.io/memory, or run `gpuslice status` in the pod for more.",
        hindrances(pod)
    )
}

/// Why reclaim could not help, as far as the ledger still shows it.
fn hindrances(pod: &PodFindings) -> String {
    let slots = pod.ledger.iter().flat_map(|summary| &summary.snapshot.processes);
    let holders: Vec<_> = slots.filter(|slot| slot.state.is_some() && !slot.total().is_zero()).collect();
    if holders.len() == 1 {
        return " No other process holds memory that could be reclaimed.".into();
    }
    let blocked = list(holders.iter().filter(|slot| !slot.blockers.is_empty()).map(|slot| {
        let causes: Vec<_> = slot.blockers.iter().map(Blocker::name).collect();
        format!("{} for {}", process(&slot.command, slot.pid), causes.join(" and "))
    }));
    if blocked.is_empty() { blocked } else { format!(" Reclaim cannot park {blocked}.") }
}

pub fn unenforced(pod: &PodFindings) -> String {
    let processes = list(pod.unenforced.values().map(|found| process(&found.name, found.own_pid)));
    let cause = match &pod.ledger {
        Ok(_) => {
            "Static and musl programs do not load libgpuslice.so; run `gpuslice doctor` in the container."
                .into()
        }
        Err(damage) => format!("The pod's ledger {damage}; delete the pod and create it again."),
    };
    format!("The GPU budget is not enforced on {processes}. {cause}")
}

pub fn over_budget(pod: &PodFindings, evict_after: Option<Duration>) -> String {
    let outlook = evict_after.map_or_else(
        || "Its neighbours on the card may run out of memory.".into(),
        |grace| format!("It is evicted if that lasts {grace:?}."),
    );
    format!("The pod holds {}. {outlook}", excess(pod))
}

pub fn evicted(pod: &PodFindings) -> String {
    format!("Evicted for holding {}.", excess(pod))
}

/// What is wrong with a ledger, without the host's path to it.
pub fn damage(error: LedgerError) -> String {
    match error {
        LedgerError::Unreadable { cause, .. } => format!("cannot be read ({cause})"),
        LedgerError::Length { length, .. } => format!("was cut or grown to {length} bytes"),
        _ => "was overwritten".into(),
    }
}

fn excess(pod: &PodFindings) -> String {
    let over = pod.shares.iter().filter(|share| share.is_over);
    list(over.map(|share| {
        let bound = if share.loan.limit > share.budget { "limit" } else { "budget" };
        format!("{} of {}, where its {bound} is {}", share.audited, share.uuid, share.loan.limit)
    }))
}

/// Only the program is named: its arguments may be secrets, and events have more readers than the pod.
fn process(command: &str, pid: u32) -> String {
    let program = command.split(' ').next().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
    format!("{:?} (pid {pid})", program.chars().take(MAX_NAME).collect::<String>())
}

fn list(items: impl Iterator<Item = String>) -> String {
    let mut items = items.fuse();
    let named = items.by_ref().take(NAMED).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
