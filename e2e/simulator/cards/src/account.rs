//! One card's account, exact without a lock.
//!
//! A process raises its figure by swapping a record (sequence number, slot, new figure) into `latest`.
//! The swap succeeds only if nobody raised anything since the process added up the card, so that sum is
//! true: the card is never overfilled, and the peak never counts two figures that did not coexist.
//! Whoever reads `latest` first copies the record into its slot, so its author may stop at any point.
//! A process lowers its figure in place.

use std::sync::atomic::Ordering::SeqCst;

use crate::layout::{Account, Layout};
use crate::{hold, life};

const FIGURE_BITS: u32 = 21;
const SLOT_BITS: u32 = 11;
const FIGURE: u64 = (1 << FIGURE_BITS) - 1;
const _: () = assert!(crate::MAX_PROCESSES == 1 << SLOT_BITS);

/// The largest card, in MiB, that a record can describe.
pub(crate) const MAX_MIB: u64 = FIGURE;

fn record(after: u64, slot: usize, mib: u64) -> u64 {
    let sequence = (after >> (FIGURE_BITS + SLOT_BITS)) + 1;
    (sequence << SLOT_BITS | slot as u64) << FIGURE_BITS | mib
}

impl Account {
    /// Makes sure that the latest record has reached its slot, and returns it.
    fn settle(&self) -> u64 {
        loop {
            let latest = self.latest.load(SeqCst);
            let held = &self.held[(latest >> FIGURE_BITS) as usize % crate::MAX_PROCESSES];
            let seen = held.load(SeqCst);
            if seen & !FIGURE == latest & !FIGURE {
                return latest;
            }
            if self.latest.load(SeqCst) == latest {
                let _ = held.compare_exchange(seen, latest, SeqCst, SeqCst);
            }
        }
    }

    pub fn held_mib(&self, slot: usize) -> u64 {
        self.held[slot].load(SeqCst) & FIGURE
    }

    /// What the living hold, with the record that was the latest throughout the count.
    pub fn used_mib(&self, layout: &Layout, card: usize) -> (u64, u64) {
        loop {
            let latest = self.settle();
            // In this order, a block whose exporter lets go meanwhile is never counted twice.
            let inherited: u64 = hold::inherited(layout, card).iter().map(|&(_, mib)| mib).sum();
            let used = inherited + life::living(layout).map(|slot| self.held_mib(slot)).sum::<u64>();
            if self.latest.load(SeqCst) == latest {
                return (used, latest);
            }
        }
    }

    /// Adds to a slot's figure, unless that would take the card past `capacity`.
    pub fn raise(&self, layout: &Layout, card: usize, slot: usize, mib: u64, capacity: u64) -> bool {
        loop {
            let (used, latest) = self.used_mib(layout, card);
            if used.saturating_add(mib) > capacity {
                layout.troubles[card].refusals.fetch_add(1, SeqCst);
                return false;
            }
            let next = record(latest, slot, self.held_mib(slot) + mib);
            if self.latest.compare_exchange(latest, next, SeqCst, SeqCst).is_ok() {
                self.settle();
                if self.peak_mib.load(SeqCst) < used + mib {
                    self.peak_mib.fetch_max(used + mib, SeqCst);
                }
                return true;
            }
        }
    }

    pub fn lower(&self, slot: usize, mib: u64) {
        let before = self.held[slot].fetch_sub(mib, SeqCst);
        assert!(before & FIGURE >= mib, "gave back {mib} MiB of {}", before & FIGURE);
    }

    /// Wipes what a dead process left in a slot, so that the next owner does not inherit it.
    pub fn clear_if_dead(&self, layout: &Layout, slot: usize) {
        self.settle();
        let seen = self.held[slot].load(SeqCst);
        if seen & FIGURE != 0 && !life::is_alive(layout, slot) {
            let _ = self.held[slot].compare_exchange(seen, seen & !FIGURE, SeqCst, SeqCst);
        }
    }
}
